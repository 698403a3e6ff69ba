import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from quantserve.text.stream import TextStream

seeded = settings(derandomize=True, deadline=None, max_examples=100)
PIECES = st.sampled_from([" the", "is", " ", "\n", "a", "ab", "🦊", "é", "日本", "\ufffd", "<think>", "Paris"])
TEXT = st.lists(PIECES, max_size=10).map("".join)


def streamed(tokenizer, ids, stop=(), prompt=None):
    stream = TextStream(tokenizer, prompt or tokenizer.encode("a"), stop)
    return "".join(map(stream.push, ids)) + stream.finish(), stream.stopped


def one_token_a_byte(tokenizer, text):
    by_bytes = {tokenizer.token_bytes(token): token for token in range(260)}
    return [by_bytes[bytes([byte])] for byte in text.encode()]


@seeded
@given(TEXT)
def test_an_answer_is_what_the_library_decodes_after_the_prompt(folder, tokenizer, text):
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(text, add_special_tokens=False)
    for prompt in (tokenizer.encode("the"), [tokenizer.special["<s>"]]):
        assert library.decode(prompt) + streamed(tokenizer, ids, prompt=prompt)[0] == library.decode(prompt + ids)


@seeded
@given(TEXT, st.lists(st.lists(PIECES, min_size=1, max_size=2).map("".join), max_size=3))
def test_the_cut_into_tokens_changes_nothing(tokenizer, text, stops):
    ids = tokenizer.encode(text, add_special_tokens=False)
    text, _ = streamed(tokenizer, ids)
    answer, stopped = streamed(tokenizer, ids, stops)
    assert (answer, stopped) == streamed(tokenizer, one_token_a_byte(tokenizer, text), stops)
    assert stopped == any(stop in text for stop in stops)
    assert not any(stop in answer for stop in stops)
    assert any(text.startswith(answer + stop) for stop in stops) if stopped else answer == text


@pytest.mark.parametrize(("text", "pieces"), [("🦊", ["", "", "", "🦊"]), ("\ufffda", ["", "", "\ufffd", "a"])])
def test_only_an_unfinished_character_is_held_back(tokenizer, text, pieces):
    stream = TextStream(tokenizer, tokenizer.encode("a"))
    assert [stream.push(token) for token in one_token_a_byte(tokenizer, text)] == pieces


def test_an_unfinished_character_is_flushed_at_the_end(tokenizer):
    assert streamed(tokenizer, one_token_a_byte(tokenizer, "a🦊")[:-1])[0] == "a\ufffd"


def test_special_and_padding_ids_add_nothing(tokenizer):
    assert streamed(tokenizer, [tokenizer.special["<s>"], 5000]) == ("", False)
