"""A tokenizer.model with no tokenizer.json, against SentencePiece itself and transformers."""

import io
import json
import shutil

import pytest
import sentencepiece
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.errors import CheckpointError
from quantserve.text.template import load_chat_template
from quantserve.text.tokenizer import load_tokenizer
from tests.support.published import PUBLISHED
from tests.support.tokenizers import CORPUS

MISTRAL = PUBLISHED / "mistral_common/data/mistral_instruct_tokenizer_240323.model.v3"
PARTS = [*" ".join(CORPUS).split(), " ", "    ", "\n", "\t", "====", "...", "12345", "🦊", "語"]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(MISTRAL, folder / "tokenizer.model")
    return folder, load_tokenizer(folder), sentencepiece.SentencePieceProcessor(str(MISTRAL))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PARTS)).map("".join))
def test_text_is_cut_as_in_training(mistral, rest):
    _, tokenizer, reference = mistral
    text = f"A{rest}"  # transformers puts no second space before one that opens the text
    assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_it_is_not_taken_for_llama_3s(mistral):
    folder, tokenizer, reference = mistral
    assert tokenizer.end_ids == {reference.eos_id()}
    assert load_chat_template(folder, tokenizer) is None


@pytest.mark.parametrize(
    "config",
    [
        {"add_bos_token": True, "legacy": True},
        {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": False},
        {"add_bos_token": True, "added_tokens_decoder": {"32768": {"content": "<|im_end|>", "special": True}}},
    ],
)
def test_marks_and_the_config_count_as_in_transformers(tmp_path, config):
    shutil.copy(MISTRAL, tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **config}))
    text = "Hello[INST]the cat</s> is here<|im_end|>again"
    assert load_tokenizer(tmp_path).encode(text) == transformers.LlamaTokenizer.from_pretrained(tmp_path).encode(text)


@pytest.mark.parametrize(("kind", "cause"), [("unigram", "another type than BPE"), ("bpe", "normalizes text")])
def test_other_kinds_are_refused_by_name(tmp_path, kind, cause):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, model_type=kind, vocab_size=99, hard_vocab_limit=False
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    with pytest.raises(CheckpointError, match=cause):
        load_tokenizer(tmp_path)
