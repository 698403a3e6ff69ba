"""Texts and chats, as people save them."""

import json
import tracemalloc

import pytest
import transformers as tf

from quantserve.errors import OptionError, QuantServeError
from quantserve.options import make_options
from quantserve.quality import passages
from quantserve.quality.chats import read_chats
from quantserve.quality.model import open_model
from quantserve.quality.passages import Passages, read_text
from quantserve.text.tokenizer import load_tokenizer
from tests.support.tokenizers import END, save_tokenizer

HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def model(tiny):
    return open_model(make_options(tiny))


def saved(tmp_path, data):
    path = tmp_path / "input"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(sentencepiece, tmp_path, prose, monkeypatch):
    monkeypatch.setattr(passages, "_READ_CHARACTERS", 50)
    save_tokenizer(tmp_path, sentencepiece=sentencepiece)
    text = prose[:2000].replace(". ", ".\n\n  ")
    as_on_windows = "\ufeff" + text.replace("\n", "\r\n")
    (passage,) = read_text(saved(tmp_path, as_on_windows), load_tokenizer(tmp_path), 10_000)
    assert passage.ids == tf.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids


def test_a_special_tokens_name_stays_text(model, tmp_path):
    (passage,) = read_text(saved(tmp_path, f"a {END} b"), model.tokenizer, 100)
    assert model.tokenizer.decode(passage.ids) == f"a {END} b"


def test_memory_does_not_grow_with_the_text(model, tmp_path, prose, monkeypatch):
    monkeypatch.setattr(passages, "_READ_CHARACTERS", 1000)
    peaks = []
    for copies in (1, 1, 10):  # the first fills the tokenizer's caches
        path = saved(tmp_path, prose * copies)
        tracemalloc.start()
        read = Passages(read_text(path, model.tokenizer, 256))
        assert sum(len(passage.ids) for passage in read) == read.tokens > 5000 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("\ufeff \r\n" * 1, "is empty"),
        ("\n" * 100, "is empty"),
        ("café au lait".encode("cp1252"), "not UTF-8"),
        ("Some words".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_text_is_refused(model, tmp_path, data, message):
    with pytest.raises(OptionError, match=message):
        list(read_text(saved(tmp_path, data), model.tokenizer, 8))


def test_a_full_disk_is_named_with_the_remedy(model, text, monkeypatch):
    with open("/dev/full", "w+b") as full:
        monkeypatch.setattr(passages.tempfile, "TemporaryFile", lambda: full)
        with pytest.raises(QuantServeError, match=r"No space left on device.*TMPDIR"):
            Passages(read_text(text, model.tokenizer, 64))
        full.raw.close()


def test_chats_are_encoded_as_transformers_does(model, tiny, tmp_path):
    parts = HELLO | {"content": [{"type": "text", "text": "Hello"}]}
    answered = [HELLO, {"role": "assistant", "content": "Hi there"}]
    lines = [{"messages": [HELLO], "id": 7}, [parts], {"prompt": "Hello"}, {"messages": answered}]
    *asked, last = read_chats(saved(tmp_path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))), model)
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny)
    prompt = tokenizer.apply_chat_template([HELLO], add_generation_prompt=True)["input_ids"]
    assert [(chat.line, chat.ids) for chat in asked] == [(1, prompt), (3, prompt), (5, prompt)]
    assert last.ids[: last.first_scored] == prompt
    assert tokenizer.decode(last.ids[last.first_scored :]) == "Hi there"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not JSON"),
        ('"Hello"', 'a list of "messages"'),
        ('{"messages": []}', 'a list of "messages"'),
        ('{"prompt": "\\ud800"}', "cannot be read"),
        ('[{"prompt": "a"}, {"prompt": "b"}]', "a list of chats"),
        ('[{"role": "human", "content": "a"}]', "role is 'human'"),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', "must be text"),
        ('[{"role": "assistant", "content": "a"}]', "only an answer"),
        ('[{"role": "assistant", "tool_calls": [{}]}]', 'needs a "function"'),
        (json.dumps({"prompt": "word " * 600}), "limit of 512 tokens"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(model, tmp_path, line, message):
    with pytest.raises(OptionError, match=f"line 2: .*{message}"):
        list(read_chats(saved(tmp_path, f"{json.dumps([HELLO])}\n{line}\n"), model))
