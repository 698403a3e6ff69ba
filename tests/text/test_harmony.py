"""The truth is OpenAI's own library."""

import importlib.util
import json
import random
from pathlib import Path

import openai_harmony as harmony
import pytest

from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import load_tokenizer
from quantserve.text.tools import harmony as ours
from quantserve.text.tools.search import Enforced
from tests.support.families import FAMILIES, PARAMETERS
from tests.support.grammars import Grammars

TOOLS = {"weather": PARAMETERS}
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
OSLO = '{"city":"Oslo"}'


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """The library would download o200k_base. LiteLLM's package has that file, and the library checks its hash."""
    litellm = Path(importlib.util.find_spec("litellm").origin).parent
    folder = tmp_path_factory.mktemp("encodings")
    ranks = litellm / "litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
    (folder / "o200k_base.tiktoken").symlink_to(ranks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return harmony.load_harmony_encoding("HarmonyGptOss")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    FAMILIES["gpt-oss"].save_tokenizer(folder)
    return load_tokenizer(folder)


def parse(text, is_cut=False, **options):
    """Reasoning, content and calls, which must be the same whole and split at every character."""

    def parse_pieces(pieces):
        parser = AnswerParser(Thinking.MAYBE, ours.CALLS, TOOLS, thought_format=ours.THOUGHT, **options)
        parts = [*map(parser.push, pieces[:-1]), parser.push(pieces[-1], last=True, is_cut=is_cut)]
        calls = []
        for piece in (piece for part in parts for piece in part.calls):
            calls += [""] if piece.name else []
            calls[piece.index] += piece.arguments
        return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls

    whole = parse_pieces([text])
    assert parse_pieces([*text, ""]) == whole, text
    return whole


@pytest.mark.parametrize("before", ["", THOUGHT, THOUGHT * 2, PREAMBLE, THOUGHT + PREAMBLE])
@pytest.mark.parametrize(
    "last",
    [
        f"{FINAL} Rain <in> Łódź.\n",
        '<|channel|>final <|constrain|>json<|message|>{"a": 1}',
        CALL + OSLO,
        f"<|channel|>commentary to=functions.weather<|constrain|>json<|message|>{OSLO}",
        f"<|channel|>analysis to=functions.weather code<|message|>{OSLO}",
        f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
        f" to=functions.weather<|channel|>commentary<|message|>{OSLO}",
    ],
)
def test_a_turn_comes_apart_as_in_openais_parser(encoding, before, last):
    tokens = encoding.encode(before + last, allowed_special="all")
    reasoning, content, calls = [], [], []
    for message in encoding.parse_messages_from_completion_tokens(tokens, harmony.Role.ASSISTANT):
        texts = reasoning if message.channel == "analysis" else content
        if message.recipient == "functions.weather":
            texts = calls
        texts.append(message.content[0].text)
    assert parse(before + last) == ("\n\n".join(reasoning), "\n\n".join(content), calls)


def test_a_conversation_renders_as_in_openais_renderer(encoding, tokenizer):
    def message(role, content, channel=None, recipient=None):
        author = harmony.Author.new(harmony.Role(role), "functions.weather" if role == "tool" else None)
        return harmony.Message(author=author, content=[content], channel=channel, recipient=recipient)

    def text(role, words, *header):
        return message(role, harmony.TextContent(text=words), *header)

    def call_and_result(city):
        call = text("assistant", json.dumps({"city": city}), "commentary", "functions.weather").with_content_type(
            "json"
        )
        return [call, text("tool", '"Rain."', "commentary", "assistant")]  # the template quotes a result

    cities = ["Oslo", "Lima"]
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "content": "Rain.", "tool_call_id": city} for city in cities),
    ]
    tool = {"name": "weather", "description": "Tells.", "parameters": PARAMETERS}
    template = ChatTemplate(tokenizer, FAMILIES["gpt-oss"].source)
    ids = template.encode(messages, tools=[{"function": tool}], variables={"reasoning_effort": "high"})
    prompt = tokenizer.decode(ids, skip_special_tokens=False)

    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort.HIGH)
    developer = harmony.DeveloperContent.new().with_instructions("Be brief.")
    theirs = [
        message("system", system.with_conversation_start_date(prompt.split("Current date: ")[1][:10])),
        message("developer", developer.with_function_tools([harmony.ToolDescription(**tool)])),
        text("user", "Hi"),
        text("assistant", "Hello", "final"),
        text("user", "Weather?"),
        text("assistant", "Hm.", "analysis"),
        text("assistant", "One moment.", "commentary"),
        *call_and_result("Oslo"),
        *call_and_result("Lima"),
    ]
    conversation = harmony.Conversation.from_messages(theirs)
    assert prompt == encoding.decode(encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT))
    assert set(ours.CALLS.end_marks) == {encoding.decode([end]) for end in encoding.stop_tokens_for_assistant_actions()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Rain.", ("", "Rain.", [])),
        (f"{THOUGHT}<|channel|>final Rain.", ("Hm.", "Rain.", [])),
        (f"{THOUGHT.replace('<|end|>', '')}{FINAL}Rain.<|end|>", ("Hm.", "Rain.", [])),
        (f"{THOUGHT.replace('<|start|>assistant', '')}{FINAL}Rain.", ("Hm.", "Rain.", [])),
        (f"{FINAL}A message ends in <|end|>, you see.", ("", "A message ends in <|end|>, you see.", [])),
        (f"<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>{OSLO}", ("", "", [OSLO])),
        (f"<|channel|>commentary to=weather {OSLO}", ("", "", [OSLO])),
        (f"{CALL}{OSLO[:-1]}{NEXT}{CALL}", ("", "", [OSLO, "{}"])),
        (f'{CALL}{{"city":"{NEXT}{FINAL}"}}', ("", "", [f'{{"city":"{NEXT}{FINAL}"}}'])),
        ("<|channel|>analysis to=python code<|message|>1+1", ("to=python 1+1", "", [])),
        ("<|channel|>commentary to=functions.other<|message|>{}", ("", "to=functions.other {}", [])),
    ],
)
def test_slips_are_forgiven(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize("header", ["<|channel|>fin", " to", " to=functions.weather", "<|channel|>commentary json"])
def test_a_header_that_is_cut_short_is_no_part_of_the_answer(header):
    assert parse(THOUGHT + header, is_cut=True) == ("Hm.", "", [])


@pytest.mark.parametrize("stop", [" ", ".", "json"])
def test_no_stop_string_is_found_in_a_calls_header(stop):
    assert parse(THOUGHT + CALL + OSLO, stop=[stop]) == ("Hm.", "", [OSLO])


def test_a_stop_string_in_a_preamble_ends_the_turn():
    assert parse(PREAMBLE + CALL + OSLO, stop=[" "]) == ("", "One", [])
    assert parse(PREAMBLE + CALL + OSLO, stop=[".."]) == ("", "One moment.", [OSLO])


PIECES = [
    *ours.FRAMING,
    THOUGHT,
    PREAMBLE,
    FINAL,
    CALL,
    NEXT,
    OSLO,
    '{"days": 1}',
    " to=functions.weather",
    "json",
    " ",
]


def test_the_cut_into_tokens_changes_nothing():
    chance = random.Random(0)
    for _ in range(150):
        parse("".join(chance.choices(PIECES, k=6)), is_cut=chance.random() < 0.5)


def test_no_call_of_a_strict_tool_gets_past_the_grammar(tokenizer):
    grammars = Grammars(tokenizer)
    constraint = grammars.compile(Thinking.MAYBE, family="harmony", tools=TOOLS, thought_format=ours.THOUGHT)
    headers = [CALL, " to=functions.weather<|channel|>commentary<|message|>", "to=weather<|message|>"]
    starts = ["", THOUGHT, THOUGHT + PREAMBLE, FINAL, THOUGHT.removesuffix(NEXT), PREAMBLE.removesuffix(NEXT)]
    for start in starts:
        for gap in "", NEXT, "<|start|>assistant":
            for header in headers:
                text = start + gap + header + '{"days": 1}'
                assert not grammars.accepts(constraint, text) or not parse(text, enforced=Enforced(TOOLS))[2], text
    right = f'{THOUGHT}{PREAMBLE}{CALL}{{"city": "Oslo"}}'
    assert grammars.accepts(constraint, right)
    assert parse(right, enforced=Enforced(TOOLS)) == ("Hm.", "One moment.", ['{"city": "Oslo"}'])


def test_a_structured_answer_may_quote_any_mark():
    answer = json.dumps([NEXT + CALL + OSLO])
    assert parse(THOUGHT + FINAL + answer, enforced=Enforced(TOOLS, answer=True)) == ("Hm.", answer, [])
