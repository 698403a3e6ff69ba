"""Small tokenizers with the classes, flags and stages of each family's published ones, against AutoTokenizer."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from quantserve.text.template import load_chat_template
from quantserve.text.tokenizer import load_tokenizer
from tests.support.published import template
from tests.support.tokenizers import save_tokenizer

CHAT = [
    {"role": "user", "content": " the cat\n"},
    {"role": "assistant", "content": "is here"},
    {"role": "user", "content": "the end"},
]


def start(folder, sentencepiece):
    save_tokenizer(folder, sentencepiece=sentencepiece)
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def finish(folder, inner, model_type, chat, **config):
    inner.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template(chat)}))
    return load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


def phi3(folder):
    """Its marks swallow the white space after them, and the text that follows gets a space."""
    inner = start(folder, sentencepiece=True)
    marks = ("<|user|>", "<|assistant|>", "<|end|>")
    inner.add_special_tokens(["<|endoftext|>", *(AddedToken(name, rstrip=True, normalized=False) for name in marks)])
    inner.post_processor = processors.TemplateProcessing(single="$A")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": False}
    return finish(folder, inner, "phi3", "phi3_5", bos_token="<s>", eos_token="<|endoftext|>", **config)


def deepseek(folder):
    """A byte-level vocabulary under Llama's class, with a BOS that only the config asks for."""
    inner = start(folder, sentencepiece=False)
    inner.post_processor = processors.ByteLevel()
    roles = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
    roles = {role: {"__type": "AddedToken", "content": name, "normalized": True} for role, name in roles.items()}
    config = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_bos_token": True, "unk_token": None}
    return finish(folder, inner, "deepseek_v3", "deepseekv3", **roles, **config)


def gemma(folder, model_type="gemma3", frame="<bos> $A"):
    inner = start(folder, sentencepiece=True)
    inner.add_special_tokens(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"])
    inner.add_special_tokens(["<|turn>", "<turn|>", "<start_of_image>"])
    inner.normalizer = normalizers.Replace(" ", "▁")
    inner.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<bos>", inner.token_to_id("<bos>"))])
    config = {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": {"boi_token": "<start_of_image>"}}
    return finish(folder, inner, model_type, model_type, bos_token="<bos>", eos_token="<eos>", **config)


@pytest.mark.parametrize("family", [phi3, deepseek, gemma])
def test_texts_and_chats_encode_as_in_transformers(tmp_path, family):
    ours, theirs = family(tmp_path)
    text = "the cat<|end|>\n is <s>here é"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text), skip_special_tokens=False) == theirs.decode(theirs.encode(text))
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert load_chat_template(tmp_path, ours).encode(CHAT) == expected


def test_gemma_4_gets_one_bos_though_its_file_adds_none(tmp_path):
    ours, theirs = gemma(tmp_path, "gemma4", frame="$A")
    bare = theirs.encode("the cat")
    assert ours.encode("the cat", add_special_tokens=False) == bare
    assert ours.encode("the cat") == ours.encode("<bos>the cat") == [theirs.bos_token_id, *bare]
    assert ours.with_special_tokens(bare) == [theirs.bos_token_id, *bare]
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert load_chat_template(tmp_path, ours).encode(CHAT) == expected
