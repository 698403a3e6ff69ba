import base64
import json

import pytest
import tiktoken
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.errors import CheckpointError
from quantserve.text.generation import load_generation_defaults
from quantserve.text.template import load_chat_template
from quantserve.text.tokenizer import load_tokenizer
from tests.support.tokenizers import CORPUS, END, save_tokenizer

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def meta(tmp_path_factory):
    """A folder as Meta publishes it, its tokenizer, and tiktoken's reading of the same ranks."""
    folder = tmp_path_factory.mktemp("meta")
    save_tokenizer(folder / "source")
    source = load_tokenizer(folder / "source")
    pieces = [bytes([byte]) for byte in range(256)] + [source.token_bytes(token) for token in range(260, 340)]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    (folder / "tokenizer.model").write_text("".join(f"{base64.b64encode(p).decode()} {r}\n" for p, r in ranks.items()))
    reference = tiktoken.Encoding("meta", pat_str=LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens={})
    return folder, load_tokenizer(folder), reference


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*" ".join(CORPUS).split(), " ", "\n", "I'LL", "12345", "🦊"])).map("".join))
def test_metas_ranks_encode_as_tiktoken_does(meta, text):
    _, tokenizer, reference = meta
    ids = tokenizer.encode(text)
    assert ids == [reference.n_vocab, *reference.encode(text)]
    assert tokenizer.decode(ids) == text


def test_metas_folder_has_the_llama_3_chat_format_and_its_stops(meta):
    folder, tokenizer, reference = meta
    bos, end_of_text, start, end, eom, eot = (reference.n_vocab + offset for offset in (0, 1, 6, 7, 8, 9))

    def header(role):
        return [start, *reference.encode(role), end, *reference.encode("\n\n")]

    ids = load_chat_template(folder, tokenizer).encode([{"role": "user", "content": "Hello"}])
    assert ids == [bos, *header("user"), *reference.encode("Hello"), eot, *header("assistant")]
    assert load_generation_defaults(folder, tokenizer).stop_token_ids == {end_of_text, eom, eot}


@pytest.mark.parametrize("family", ["GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("listed_in", ["added_tokens_decoder", "added_tokens.json"])
def test_a_vocabulary_and_merges_encode_as_in_transformers(tmp_path, family, listed_in):
    import transformers

    save_tokenizer(tmp_path / "source")
    source = tokenizers.Tokenizer.from_file(str(tmp_path / "source/tokenizer.json"))
    source.model.save(str(tmp_path))
    config = {"tokenizer_class": family, "additional_special_tokens": ["<|im_start|>"]}
    config |= dict.fromkeys(("eos_token", "bos_token", "unk_token", "pad_token"), END)
    added = source.get_added_tokens_decoder()
    if listed_in == "added_tokens_decoder":
        config[listed_in] = {index: {"content": each.content, "special": each.special} for index, each in added.items()}
    else:
        (tmp_path / listed_in).write_text(json.dumps({e.content: i for i, e in added.items() if not e.special}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text = f"<|im_start|>{CORPUS[0]}<think> he\u0301llo  1234 I'LL{END}\n"
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(text) == getattr(transformers, family).from_pretrained(tmp_path).encode(text)
    assert tokenizer.end_ids == {source.token_to_id(END)} and "<|im_start|>" in tokenizer.special

    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Other"}))
    with pytest.raises(CheckpointError, match="--tokenizer"):
        load_tokenizer(tmp_path)


def test_byte_order_marks_change_nothing(tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    tokenizer = load_tokenizer(tmp_path)
    assert load_chat_template(tmp_path, tokenizer).encode([{"role": "user", "content": "a"}]) == tokenizer.encode("a")


@pytest.mark.parametrize(
    "config",
    [{"eos_token": {}}, {"added_tokens_decoder": {"x": 1}}, {"chat_template": 5}, {"chat_template": [{"name": "a"}]}],
)
def test_a_misshapen_tokenizer_config_names_the_remedy(tmp_path, config):
    save_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=r"--tokenizer|--chat-template"):
        load_chat_template(tmp_path, load_tokenizer(tmp_path))


def test_no_files_mean_no_tokenizer(tmp_path):
    assert load_tokenizer(tmp_path) is None
    assert load_chat_template(tmp_path, None) is None


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
def test_an_unreadable_tokenizer_names_the_remedy(tmp_path, file):
    (tmp_path / file).write_bytes(b"\n\x0e\n\x05<unk>")
    with pytest.raises(CheckpointError, match="--tokenizer"):
        load_tokenizer(tmp_path)


def test_a_quantizers_saved_truncation_is_ignored(tmp_path):
    save_tokenizer(tmp_path)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert len(load_tokenizer(tmp_path).encode("x" * 50)) == 50


def test_a_long_text_is_refused_only_when_it_is_too_long(tokenizer):
    text = "the cat is here " * 5000
    count = len(tokenizer.encode(text))
    assert not tokenizer.surely_exceeds(text, count)
    assert tokenizer.surely_exceeds(text, count // 2)
