"""vLLM's fields that shape the prompt and the text. What a prompt should be comes from transformers."""

import importlib.metadata

import pytest
import transformers

from quantserve.api.options import ChatOptions
from tests.support import published
from tests.support.scripted import HELLO, scripted_server
from tests.support.tokenizers import TEMPLATES, save_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def ask(server, said="ok", path=CHAT, **body):
    """The request that the engine got, and the first choice."""
    server.engine.say(said)
    reply = server.http.post(path, json={"messages": HELLO} | body if path == CHAT else body)
    assert reply.status_code == 200, reply.text
    return server.engine.requests[-1], reply.json()["choices"][0]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "qwen3_5_think"])
def test_prompts_are_those_of_transformers(text_folder, name):
    reference = transformers.AutoTokenizer.from_pretrained(text_folder)
    reference.chat_template = published.template(name)
    begun = [*HELLO, {"role": "assistant", "content": "The capital is "}]
    cases = [
        (begun, {"continue_final_message": True}, {"continue_final_message": True}),
        (HELLO, {"continue_final_message": True}, {"continue_final_message": True}),
        (begun, {"add_generation_prompt": False}, {}),
        (HELLO, {"reasoning_effort": "none"}, {"add_generation_prompt": True, "enable_thinking": False}),
        (HELLO, {"reasoning_effort": "high"}, {"add_generation_prompt": True, "enable_thinking": True}),
    ]
    with scripted_server(text_folder, ChatOptions(chat_template=reference.chat_template)) as server:
        for messages, ours, theirs in cases:
            ids = server.http.post("/tokenize", json={"messages": messages} | ours).json()["tokens"]
            expected = reference.apply_chat_template(messages, tokenize=False, **theirs)
            assert server.tokenizer.decode(ids, skip_special_tokens=False) == expected


def test_a_continued_thought_is_still_reasoning(scripted):
    begun = [*HELLO, {"role": "assistant", "content": "<think>\nLet me"}]
    _, choice = ask(scripted, "see.</think>Four.", messages=begun, continue_final_message=True)
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("see.", "Four.")


def test_a_continued_user_opens_no_thought(scripted):
    begun = [{"role": "user", "content": "<think> is a"}]
    assert ask(scripted, " tag", messages=begun, continue_final_message=True)[1]["message"]["content"] == " tag"


def test_a_template_gets_the_effort_and_the_documents_that_it_reads(text_folder, scripted):
    template = "{{ reasoning_effort }} {{ documents[0].text }} " + TEMPLATES["qwen3_coder"]
    with scripted_server(text_folder, ChatOptions(chat_template=template)) as server:
        request, _ = ask(server, reasoning_effort="none", documents=[{"text": "Notes"}])
        assert server.tokenizer.decode(request.prompt).startswith("none Notes ")
        assert request.rules.budget.tokens == 0, "this template always opens a thought"
    assert scripted.http.post(CHAT, json={"messages": HELLO, "documents": [{"text": "Notes"}]}).status_code == 400


def test_a_budget_holds_without_a_reasoning_parser(text_folder):
    with scripted_server(text_folder, ChatOptions(reasoning_parser="none")) as server:
        request, choice = ask(server, "<think>a</think>b", thinking_token_budget=3)
        assert (request.rules.budget.tokens, choice["message"]["content"]) == (3, "<think>a</think>b")
        assert ask(server, thinking_token_budget=3, guided_regex=".*")[0].rules is None


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_prompt_is_truncated_as_transformers_does(tmp_path, side):
    save_tokenizer(tmp_path, sentencepiece=True)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path, truncation_side=side)
    text = "the cat is on the hill " * 400
    with scripted_server(tmp_path) as server:
        for asked, kept in [(7, 7), (-1, server.engine.max_model_len - 16)]:
            fields = {"truncate_prompt_tokens": asked} | ({"truncation_side": side} if side == "right" else {})
            request, _ = ask(server, path=COMPLETIONS, prompt=text, **fields)
            assert request.prompt == reference(text, truncation=True, max_length=kept).input_ids
        assert ask(server, path=COMPLETIONS, prompt=[5, 6], truncate_prompt_tokens=7)[0].prompt == [5, 6]
        long_chat = {"messages": [{"role": "user", "content": text}], "truncate_prompt_tokens": -1}
        assert len(ask(server, **long_chat, min_tokens=5)[0].prompt) == server.engine.max_model_len - 5


def test_a_bad_word_is_banned_without_the_space_that_sentencepiece_adds(tmp_path):
    save_tokenizer(tmp_path, sentencepiece=True)
    spaced, first, last = transformers.AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids(
        ["▁the", "t", "he"]
    )
    with scripted_server(tmp_path) as server:
        rules = ask(server, bad_words=["the"])[0].rules
    assert not rules.allowed >> spaced & 1 and rules.banned_after[(first,)] == {last}


def test_a_salt_divides_a_keys_cache_and_stays_inside_it(text_folder):
    with scripted_server(text_folder, api_key=("a", "b")) as server:
        salts = []
        for key, salt in [("a", None), ("a", "x"), ("a", "y"), ("b", "x"), ("a", "x")]:
            server.http.headers["authorization"] = f"Bearer {key}"
            salts.append(ask(server, cache_salt=salt)[0].cache_salt)
    assert len(set(salts)) == 4 and salts[1] == salts[4]


@pytest.mark.parametrize(
    ("said", "fields", "message"),
    [
        ("one END two", {"stop": "END", "include_stop_str_in_output": True}, {"content": "one END"}),
        ("a<|im_start|>b", {}, {"content": "ab"}),
        ("a<|im_start|>b", {"skip_special_tokens": False}, {"content": "a<|im_start|>b"}),
        ("<think>a</think>b", {"include_reasoning": False}, {"content": "b"}),
    ],
)
def test_the_text_keeps_or_drops_what_it_is_told_to(scripted, said, fields, message):
    assert ask(scripted, said, **fields)[1]["message"] == {"role": "assistant", "refusal": None} | message


def test_tokens_can_be_named_by_their_ids(scripted):
    _, choice = ask(scripted, "X", logprobs=True, return_tokens_as_token_ids=True)
    assert [each["token"] for each in choice["logprobs"]["content"]] == [f"token_id:{scripted.engine.script[0]}"]


def test_version_is_the_release(scripted):
    assert scripted.http.get("/version").json() == {"version": importlib.metadata.version("quantserve")}
