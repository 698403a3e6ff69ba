"""vLLM's fields that constrain an answer, on a random model that would write anything."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantserve import Engine
from quantserve.errors import InvalidRequest
from quantserve.text.grammar import GrammarConstraint
from tests.support.answers import NO_THINKING, save_talker
from tests.support.fixtures import EXACT

HELLO = [{"role": "user", "content": "Hello there"}]
SETTINGS = EXACT | {"verify": False, "kv_cache_memory_bytes": "16Mi"}
SUMS_GBNF = 'root ::= sum "="\nsum ::= digit | "(" sum "+" digit ")"\ndigit ::= [0-9]'
SUMS_LARK = 'start: sum "="\nsum: DIGIT | "(" sum "+" DIGIT ")"\nDIGIT: /[0-9]/'
DOUBLING = "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(60))
SUMS = r"(\(*)\d(\+\d\))*="


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_talker(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, **SETTINGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def token(engine):
    def token(text):
        [only] = engine._replica.tokenizer.encode(text, add_special_tokens=False)
        return only

    return token


def answers(engine, **fields):
    return engine.chat(HELLO, **{"n": 4, "seed": 1, "max_tokens": 60} | NO_THINKING | fields)


def thinking(token):
    return {"chat_template_kwargs": {}, "logit_bias": {str(token("<think>")): 100}}


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"(?i)[a-c]{2}/\d+\.|^é$", r"(?i)[a-c]{2}/\d+\.|é"),
        ("regex", "a?", "a?"),
        ("choice", ["yes", 'a "b"', "日本", "yes or no"], 'yes|a "b"|日本|yes or no'),
        ("grammar", SUMS_GBNF, SUMS),
        ("grammar", SUMS_LARK, SUMS),
        ("grammar", r'root ::= "\u00e9ab\u0022\\u0041" [\u00e0-\u00e1] "\U0001F600"', r'éab"\\u0041[àá]😀'),
        ("grammar", 'root ::= "a." # or\n  | "#|"\n\n  | [.|]', r"a\.|#\||[.|]"),
        ("grammar", 'root ::= "a"?', "a?"),
        ("json", {"enum": [1, "a"]}, '1|"a"'),
        ("json", '{"const": [true]}', r"\[true\]"),
    ],
)
def test_an_answer_has_its_form_under_either_name_and_after_a_thought(engine, token, kind, value, pattern):
    new, old = answers(engine, structured_outputs={kind: value}), answers(engine, **{f"guided_{kind}": value})
    thought = answers(engine, structured_outputs={kind: value}, thinking_token_budget=2, **thinking(token))
    assert new == old
    assert all(each.reasoning for each in thought)
    for each in new + thought:
        assert each.finish_reason == "stop" and re.fullmatch(pattern, each.text), each


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a)(b"}, "guided_regex"),
        ({"guided_regex": r"(a)\1"}, "guided_regex"),
        ({"guided_regex": r"[^\s\S]"}, "guided_regex"),
        ({"guided_regex": ""}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_grammar": "start: missing"}, "guided_grammar"),
        ({"guided_grammar": "root ::= " + "(" * 5000}, "guided_grammar"),
        ({"guided_grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "guided_grammar"),
        ({"guided_grammar": "start: text\ntext[max_tokens=3]: /.*/"}, "guided_grammar"),
        ({"guided_grammar": "start: A0\n" + DOUBLING + 'A60: "a"'}, "guided_grammar"),
        ({"guided_grammar": "root ::= A0\n" + DOUBLING.replace(":", " ::=") + 'A60 ::= "a"'}, "guided_grammar"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"guided_regex": "a", "tools": [{"function": {"name": "f"}}]}, "guided_regex"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [9999]}, "allowed_token_ids"),
        ({"bad_words": [""]}, "bad_words"),
        ({"min_tokens": 61}, "min_tokens"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_be_enforced_is_refused_by_its_name(engine, fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        answers(engine, **fields)
    assert refusal.value.param == param


def test_a_dot_in_gbnf_matches_a_line_break(engine, token):
    eager = {"logit_bias": {str(token("\n")): 100}}
    assert {each.text for each in answers(engine, guided_grammar='root ::= "X" . "Y"', **eager)} == {"X\nY"}


def test_a_gbnf_rule_leaves_text_for_what_follows_it(engine, token):
    grammar = 'root ::= start "X"\nstart ::= [A-Z]+'
    eager = {"logit_bias": {str(token("<|im_end|>")): 100, str(token("X")): 50}}
    assert {each.text for each in answers(engine, guided_grammar=grammar, **eager)} == {"XX"}


def test_others_are_answered_while_a_slow_mask_is_computed(engine, monkeypatch):
    expected, allowed = answers(engine, guided_regex="[a-z]{9}"), GrammarConstraint.allowed
    stuck, go_on = threading.Event(), threading.Event()

    def stick_in_the_middle(constraint):
        if len(constraint._tokens) == 2:
            stuck.set()
            assert go_on.wait(60)
        return allowed(constraint)

    monkeypatch.setattr(GrammarConstraint, "allowed", stick_in_the_middle)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(answers, engine, guided_regex="[a-z]{9}")
        assert stuck.wait(60)
        assert {each.text for each in answers(engine, guided_regex="X")} == {"X"}
        go_on.set()
        assert slow.result() == expected


def test_slow_masks_outlast_preemption(folder, engine):
    fields = {"guided_regex": "[a-z]{400}", "n": 12}
    with Engine(folder, **SETTINGS | {"kv_cache_memory_bytes": "512Ki", "max_model_len": 128}) as small:
        assert answers(small, **fields) == answers(engine, **fields)
        assert small._replica.engine.stats.preemptions


def test_only_allowed_tokens_come_and_no_bad_word(engine, token):
    allowed = {"allowed_token_ids": [token(letter) for letter in "XYZ"]}
    free = "".join(each.text + " " for each in answers(engine, **allowed, temperature=2))
    assert set(free) == set("XYZ ") and "XY" in free and "YYX" in free
    ruled = "".join(each.text + " " for each in answers(engine, **allowed, temperature=2, bad_words=["Z", "XY"]))
    assert re.fullmatch("(Y*X* )+", ruled) and set(ruled) == set("XY ")


def test_rules_that_leave_no_token_fail_the_answer(engine):
    with pytest.raises(InvalidRequest, match="No token can come next"):
        answers(engine, guided_choice=["XY"], bad_words=["XY"])


def test_nothing_ends_an_answer_before_min_tokens(engine, token):
    eager = {"logit_bias": {str(token("<|im_end|>")): 100, str(token("X")): 50}}
    assert {each.text for each in answers(engine, **eager)} == {""}
    assert {each.text for each in answers(engine, **eager, min_tokens=5)} == {"XXXXX"}
    assert {each.text for each in answers(engine, allowed_token_ids=[token("X")], stop="X", min_tokens=3)} == {"XXX"}
    assert {each.text for each in answers(engine, guided_choice=["X"], min_tokens=5)} == {"X"}


@pytest.mark.parametrize("budget", [0, 5])
def test_a_thought_ends_at_its_budget(engine, token, budget):
    for each in answers(engine, thinking_token_budget=budget, max_tokens=9, **thinking(token)):
        assert each.token_ids == [token("<think>")] * (1 + budget) + [token("</think>")] + [token("<think>")] * (
            7 - budget
        )


def test_speculation_changes_no_ruled_answer(folder, engine, token):
    fields = {
        "allowed_token_ids": [token(text) for text in ("X", "Y", "<think>", "</think>")],
        "bad_words": ["XXXXY", "YXY"],
        "logit_bias": {str(token("<think>")): 3, str(token("</think>")): -100},
        "chat_template_kwargs": {},
        "thinking_token_budget": 20,
    }
    with Engine(folder, **SETTINGS, speculative_config={"method": "ngram", "num_speculative_tokens": 3}) as drafting:
        assert answers(drafting, **fields) == answers(engine, **fields)
        assert drafting._replica.engine.stats.draft_tokens
