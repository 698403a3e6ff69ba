"""Where an answer begins and ends, for each kind of token and tokenizer. The truth is transformers."""

import json

import pytest
import torch
from transformers import AutoTokenizer, StopStringCriteria

from quantserve.api.options import ChatOptions
from quantserve.text.tokenizer import load_tokenizer
from tests.support.scripted import HELLO, events_of, scripted_server
from tests.support.tokenizers import END, TEMPLATES, save_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_tokenizer(folder, sentencepiece=request.param == "sentencepiece")
    with scripted_server(folder) as running:
        running.reference = AutoTokenizer.from_pretrained(folder)
        yield running


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    save_tokenizer(folder, TEMPLATES["qwen3_coder"])
    with scripted_server(folder) as running:
        running.folder = folder
        yield running


def chat(running, **body):
    """The choice, which must be the same when it is streamed."""
    [choice] = running.http.post(CHAT, json={"messages": HELLO, **body}).json()["choices"]
    events, _ = events_of(running.http.post(CHAT, json={"messages": HELLO, "stream": True, **body}))
    streamed = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    assert streamed == (choice["message"]["content"] or "")
    return choice


@pytest.mark.parametrize(
    "text", ["the end", " the end", "\nthe end", "<s>the end", "日本 is", "a<|image_pad|>b", "<think>"]
)
def test_a_chat_is_the_new_tokens_decoded_and_a_completion_continues_its_prompt(served, text):
    served.engine.say(text)
    answer, decode = served.engine.script, served.reference.decode
    assert chat(served)["message"]["content"] == decode(answer, skip_special_tokens=True)

    prompt = served.reference.encode("is")
    [choice] = served.http.post(COMPLETIONS, json={"prompt": "is", "max_tokens": 50}).json()["choices"]
    assert "is" + choice["text"] == decode(prompt + answer, skip_special_tokens=True)


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|", "e<|im_start|>", "start|>", "he", "no", "<|im_start|>x"])
def test_a_stop_string_ends_the_answer_at_the_token_where_transformers_ends_it(served, stop):
    served.engine.say("the<|im_start|>is not")
    script = served.engine.script
    stops_here = StopStringCriteria(served.reference, [stop])
    lengths = range(1, len(script) + 1)
    expected = next((n for n in lengths if stops_here(torch.tensor([script[:n]]), None)), len(script))
    choice = chat(served, stop=stop, return_token_ids=True)
    assert (choice["token_ids"], choice["finish_reason"]) == (script[:expected], "stop")
    assert "<" not in choice["message"]["content"]


@pytest.mark.parametrize(
    ("said", "stop", "reasoning", "content"),
    [
        ("Question: a sum.</think>Four. Question: next", " Question:", "Question: a sum.", "Four."),
        ("One.\nTwo.\n</think>\n\nFour.\nFive.", "\n", "One.\nTwo.", "Four."),
        ("Hm.</think>Four. Quest", " Question:", "Hm.", "Four. Quest"),
        ("Hm.</think>Four.", "think", "Hm.", "Four."),
        ("Hm.</think>Four.", "</think>", "Hm.", ""),
        ("Hm.<|im_start|>user", "<|im_start|>", "Hm.", ""),
    ],
)
@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_only_a_stop_string_of_markup_can_end_the_reasoning(thinker, said, stop, reasoning, content, tools):
    thinker.engine.say(said)
    choice = chat(thinker, stop=stop, tools=tools)
    message = choice["message"]
    assert (message["reasoning"], message["content"] or "", choice["finish_reason"]) == (reasoning, content, "stop")


def test_reasoning_that_is_left_in_the_content_stops_like_content(thinker):
    with scripted_server(thinker.folder, ChatOptions(reasoning_parser="none")) as running:
        running.engine.say("One. Two.</think>Four.")
        assert chat(running, stop=" Two")["message"]["content"] == "One."


def entry(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "single_word": False} | flags


@pytest.mark.parametrize(
    ("config", "special_tokens_map"),
    [
        ({"added_tokens_decoder": {"400": entry("<|new|>", special=True)}}, {}),
        ({"added_tokens_decoder": {"400": entry("<|new|>", special=False, rstrip=True)}}, {}),
        ({"added_tokens_decoder": {"1": entry("<|im_start|>", special=True, rstrip=True)}}, {}),
        ({"added_tokens_decoder": {"344": entry("<|unflagged|>", special=True)}}, {}),
        ({"extra_special_tokens": ["is"]}, {}),
        ({"extra_special_tokens": {"image_token": "is"}}, {}),
        ({"additional_special_tokens": ["is"]}, {}),
        ({}, {"eos_token": "<|im_start|>"}),
        ({"added_tokens_decoder": {}}, {"eos_token": "<|im_start|>"}),
    ],
)
def test_tokens_that_are_declared_beside_tokenizer_json_mean_what_they_mean_to_transformers(
    tmp_path, config, special_tokens_map
):
    save_tokenizer(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    saved["added_tokens"].append({"id": 344, **entry("<|unflagged|>", special=False)})
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special_tokens_map))

    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    text = f"<|im_start|> It is <|new|> and <|unflagged|> here{END}"
    ids = ours.encode(text)
    assert ids == theirs.encode(text)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.end_ids == {theirs.eos_token_id}


@pytest.mark.parametrize("config", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_llamas_config_decides_where_a_space_goes(tmp_path, config):
    save_tokenizer(tmp_path, sentencepiece=True)
    config = config | {"tokenizer_class": "LlamaTokenizer", "eos_token": END, "unk_token": "<s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    text = f"the end{END}\nthe other"
    assert ours.encode(text) == theirs.encode(text)
    word = theirs.convert_tokens_to_ids("▁the")
    assert ours.opening_bytes(word).decode() == theirs.decode([word])
