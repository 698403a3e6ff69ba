"""Calls as models really write them. The slips are those that vLLM's and llama.cpp's parsers forgive."""

import json
from unittest.mock import Mock

import pytest

from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.reader import Reader
from quantserve.text.tools import FORMATS, choose_thought_format
from quantserve.text.tools.search import Enforced

STRING = {"type": "string"}
TOOLS = {
    "get_sky": {"properties": {"city": STRING, "unit": STRING, "days": {"type": "array"}}, "required": ["city"]},
    "now": {"properties": {}},
    "run": {"properties": {"input": {}, "args": {}, "id": {"type": "integer"}, "dry": {"type": "boolean"}}},
}
OSLO, LIMA = ("get_sky", {"city": "Oslo"}), ("get_sky", {"city": "Lima"})
IN_CELSIUS, NOW = ("get_sky", {"city": "Oslo", "unit": "C"}), ("now", {})
JSON, OTHER_JSON = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in (OSLO, LIMA))
CITY, UNIT = "<parameter=city>\nOslo\n</parameter>\n", "<parameter=unit>\nC\n</parameter>\n"
FUNCTION = f"<function=get_sky>\n{CITY}</function>"
CALL, OTHER_CALL = (FORMATS["qwen3_coder"].render(*each) for each in (OSLO, LIMA))
INVOKE = '<invoke name="get_sky">\n<parameter name="city">Oslo</parameter>\n</invoke>'
GLM_CITY = "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"


def parse(family, text, thinking=Thinking.NO, is_cut=False, **options):
    """Reasoning, content and calls, which must not depend on where the text is split."""

    def parse_pieces(pieces):
        parser = AnswerParser(thinking, FORMATS[family], TOOLS, **options)
        parts = [*map(parser.push, pieces), parser.push("", last=True, is_cut=is_cut)]
        calls = []
        for piece in (piece for part in parts for piece in part.calls):
            calls += [[piece.name, ""]] if piece.name else []
            calls[piece.index][1] += piece.arguments
        return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls

    reasoning, content, calls = whole = parse_pieces([text])
    assert parse_pieces(text) == whole
    for cut in range(1, len(text)):
        assert parse_pieces([text[:cut], text[cut:]]) == whole, cut
    return reasoning, content, [(name, loaded(arguments)) for name, arguments in calls]


def loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def deepseek(body):
    marks = FORMATS["deepseek_v3"]
    return marks.opener + marks.before + body.replace("<sep>", FORMATS["deepseek_v31"].after_name) + marks.after


def with_arguments(arguments):
    return hermes(f'{{"name": "get_sky", "arguments": {arguments}}}')


SLIPS = {
    "hermes": [
        (f"<tool_call>{JSON}", [OSLO]),
        (f"<tool_call>{JSON}<tool_call>{OTHER_JSON}", [OSLO, LIMA]),
        (hermes(f"{JSON}\n{OTHER_JSON}"), [OSLO, LIMA]),
        (hermes(f"[{JSON}, {OTHER_JSON}]"), [OSLO, LIMA]),
        (hermes(f"```json\n{JSON}\n```"), [OSLO]),
        (f"```tool_code\n{JSON}\n```", [OSLO]),
        (hermes(f"{{{JSON}}}"), [OSLO]),
        (hermes(JSON + "}"), [OSLO]),
        (hermes(JSON[:-1]), [OSLO]),
        (hermes(JSON[:-2]), [OSLO]),
        (hermes(JSON.replace('"', "'")), [OSLO]),
        (hermes(JSON.replace("get_sky", "functions.get_sky")), [OSLO]),
        (hermes(JSON.replace("_", "\\_")), [OSLO]),
        (hermes(f'{{"type": "function", "function": {JSON}}}'), [OSLO]),
        (hermes('{"name": "get_sky", "city": "Oslo"}'), [OSLO]),
        *((hermes(JSON.replace("arguments", key)), [OSLO]) for key in ("input", "params")),
        (with_arguments('{"city": "Oslo"}, "unit": "C", "city": "Lima", "note": 1'), [IN_CELSIUS]),
        (hermes('{"name": "get_sky"}, "arguments": {"city": "Oslo"}}'), [OSLO]),
        (hermes(FUNCTION.replace("=city", ' name="city"')), [OSLO]),
        (with_arguments('{}, "city": "Oslo"'), [OSLO]),
        (hermes('{"unit": "C", "arguments": {"city": "Oslo"}, "name": "get_sky"}'), [IN_CELSIUS]),
        (hermes('{"name": "run", "input": {"a": 1}}'), [("run", {"input": {"a": 1}})]),
        (hermes('{"name": "run", "input": "ls", "args": {"a": 1}}'), [("run", {"input": "ls", "args": {"a": 1}})]),
        (hermes('{"name": "run", "args": {"input": "ls"}, "id": "call00001"}'), [("run", {"input": "ls"})]),
        (
            hermes("<function=run><parameter=id>07</parameter><parameter=dry>TRUE</parameter></function>"),
            [("run", {"id": 7, "dry": True})],
        ),
        (hermes('{"name": "now"}') + hermes('{"name": "now", "arguments": null}'), [NOW, NOW]),
        (with_arguments('"{\\"city\\": \\"Oslo\\"}"'), [OSLO]),
        (with_arguments('{city: "Oslo",}'), [OSLO]),
        (with_arguments("{'days': [True, None, 'a\"\\'',]}"), [("get_sky", {"days": [True, None, "a\"'"]})]),
        (
            with_arguments('{"city": "a\n\\d\\users\\_", "a\\_b": 1}'),
            [("get_sky", {"city": "a\n\\d\\users\\_", "a_b": 1})],
        ),
        (JSON, [OSLO]),
        (f"```json\n{JSON}\n```\n```json\n{OTHER_JSON}\n```", [OSLO, LIMA]),
        (f"```xml\n<response>\n{JSON}\n</response>\n```", [OSLO]),
        *((f"<{tag}>\n{JSON}\n</{tag}>", [OSLO]) for tag in ("function_call", "tools")),
        ('<function name="get_sky">{"city": "Oslo"}</function>', [OSLO]),
        (CALL, [OSLO]),
    ],
    "llama3_json": [
        (f"<|python_tag|>{JSON}; {OTHER_JSON}", [OSLO, LIMA]),
        ('{"type": "function", "name": "get_sky", "parameters": {"city": "Oslo"}}', [OSLO]),
        ('{"type": "function", "function": "get_sky", "parameters": {"city": "Oslo"}}', [OSLO]),
        ('<function=get_sky>{"city": "Oslo"}</function>', [OSLO]),
    ],
    "qwen3_coder": [
        (FUNCTION, [OSLO]),
        (f"{FUNCTION}\n</tool_call>\n{OTHER_CALL}", [OSLO, LIMA]),
        (hermes(f"{FUNCTION}\n{FUNCTION}"), [OSLO, OSLO]),
        (f"<tool_call>\n<function=get_sky>\n{CITY}{OTHER_CALL}", [OSLO, LIMA]),
        (f"<tool_call>\n<function=get_sky>\n{CITY}", [OSLO]),
        (hermes(f"<function=get_sky>\n<parameter=city>\nOslo\n{UNIT}</function>"), [IN_CELSIUS]),
        (hermes("<function=get_sky><parameter=city>Oslo<parameter=unit>C</function>"), [IN_CELSIUS]),
        (hermes("<function=get_sky>\n<parameter=days>\n[1]\n</function>"), [("get_sky", {"days": [1]})]),
        (hermes("<function=get_sky>\n<parameter=city>\nOslo"), [OSLO]),
        (hermes(f"<function=get_sky>\n{CITY}</parameter>\n</function>"), [OSLO]),
        (hermes('<function = "get_sky">\n< parameter = "city" >\nOslo\n</ parameter >\n</function>'), [OSLO]),
        (hermes("<function=get_sky\n<parameter=city\nOslo\n</parameter>\n</function>"), [OSLO]),
        (hermes("<function=now</function>"), [NOW]),
        (hermes(JSON), [OSLO]),
    ],
    "glm45": [
        (f"<tool_call>\nget_sky {GLM_CITY}", [OSLO]),
        ("<tool_call>now</tool_call><tool_call>now\n</tool_call>", [NOW, NOW]),
        (f"<tool_call>get_sky\n{GLM_CITY[:-13]}\n<arg_key> unit </arg_key><arg_value>C</tool_call>", [IN_CELSIUS]),
        ("<tool_call>get_sky\n<arg_key>city<arg_value>Oslo</arg_value></tool_call>", [OSLO]),
        ("<tool_call>get_sky<arg_key>city</arg_key>Oslo</arg_value></tool_call>", [OSLO]),
        ('<tool_call>get_sky\n{"city": "Oslo"}\n</tool_call>', [OSLO]),
    ],
    "minimax_m2": [
        (INVOKE.replace(' name="city"', "=city"), [OSLO]),
        (INVOKE, [OSLO]),
        (INVOKE.replace("</parameter>", '</parameter>,<parameter name="unit">C</parameter>'), [IN_CELSIUS]),
        *((f"<minimax:tool_call>{INVOKE.replace(chr(34), quote)}", [OSLO]) for quote in ("'", "")),
        (INVOKE.replace("</parameter>", '\n<parameter name="unit">C'), [IN_CELSIUS]),
        (f"<minimax:tool_call>\n{INVOKE[:-9]}{INVOKE[:-9]}</minimax:tool_call>", [OSLO, OSLO]),
    ],
    "mistral": [
        (f'[TOOL_CALLS] [{JSON[:-1]}, "id": "a1b2c3d4e"}}, {OTHER_JSON}]', [OSLO, LIMA]),
        (f"[TOOL_CALLS]{JSON}[TOOL_CALLS][TOOL_CALLS][{OTHER_JSON}", [OSLO, LIMA]),
        (f" [{JSON}]", [OSLO]),
        ('[TOOL_CALLS]get_sky[ARGS]{"city": "Oslo"}[TOOL_CALLS]get_sky{"city": "Lima"}', [OSLO, LIMA]),
        ('[TOOL_CALLS] get_sky[CALL_ID]a1b2c3d4e[ARGS] {"city": "Oslo"[TOOL_CALLS]now[ARGS]', [OSLO, NOW]),
    ],
    "granite": [
        ('<tool_call>[{"arguments": {"city": "Oslo"}, "name": "get_sky"}]', [OSLO]),  # as Granite 3.1 writes it
        (f"<|tool_call|> [\n  {JSON},\n  {OTHER_JSON}\n]", [OSLO, LIMA]),
        (f"[{JSON}]", [OSLO]),
    ],
    "gemma4": [
        ('call:get_sky{city:<|"|>Oslo<|"|>}', [OSLO]),
        ('<|tool_call>call:get_sky{ <|"|>city<|"|>: <|"|>Oslo<|"|>, unit: "C",}<tool_call|>', [IN_CELSIUS]),
        (
            '<|tool_call>call:get_sky{"city": "Oslo", unit:C<tool_call|><|tool_call>call:now<tool_call|>',
            [IN_CELSIUS, NOW],
        ),
        (
            '<|tool_call>call:run{args:[1e-07,None,007,{a b:<|"|>"}\\n\n<tool_call|><|"|>}],dry:true}',
            [("run", {"args": [1e-7, None, "007", {"a b": '"}\\n\n<tool_call|>'}], "dry": True})],
        ),
    ],
    "deepseek_v3": [
        (deepseek('get_sky<sep>{"city": "Oslo"}'), [OSLO]),
        (deepseek('function<sep>get_sky\n{"city": "Oslo"'), [OSLO]),
        (deepseek("function<sep>now\n```json\n```"), [NOW]),
    ],
    "kimi_k2": [
        ('<|tool_call_begin|> get_sky:7 <|tool_call_argument_begin|> {"city": "Oslo"} <|tool_call_end|>', [OSLO]),
        ("<|tool_calls_section_begin|><|tool_call_begin|>functions.now<|tool_call_argument_begin|>", [NOW]),
    ],
    "phi4_functools": [(f"<|tool_call|>[{JSON}]<|/tool_call|>", [OSLO])],
}


@pytest.mark.parametrize(("family", "text", "calls"), [(family, *each) for family in SLIPS for each in SLIPS[family]])
def test_a_slip_still_gives_the_call(family, text, calls):
    assert parse(family, text) == ("", "", calls)


@pytest.mark.parametrize("family", FORMATS)
def test_the_text_around_calls_is_content(family):
    calls = FORMATS[family].render_all([OSLO, NOW])
    assert parse(family, f"One moment.\n{calls}\n[1] Done.") == ("", "One moment.\n[1] Done.", [OSLO, NOW])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f"A call looks like this:\n```json\n{JSON}\n```"),
        ("hermes", '<tools>{"name": "get_sky", "description": "A tool", "parameters": {"type": "object"}}</tools>'),
        ("hermes", hermes(JSON.replace("get_sky", "other"))),
        ("llama3_json", '{"name": "get_sky"}'),
        ("llama3_json", f'{{"examples": [{JSON}]}} '),
        ("llama3_json", "```c\nint a[] = {1, 2};\n```"),
        ("qwen3_coder", "#include <functional>\nUse <function=get_sky and <tool_call> tags."),
        ("glm45", "<tool_call>now is the tag."),
        ("mistral", "now {"),
        ("gemma4", "Give me a call: now or later."),
        ("phi4_functools", "import functools"),
    ],
)
def test_what_only_looks_like_a_call_is_content(family, text):
    assert parse(family, text) == ("", text, [])


@pytest.mark.parametrize("family", ["qwen3_coder", "glm45", "glm47", "minimax_m2"])
@pytest.mark.parametrize(
    "value",
    [
        "<function>\n</function>\n</invoke>\n</tool_call> x",
        'a <parameter=x> <parameter name="x"> <arg_key>x</arg_key> b',
        "<parameter>1</parameter> <arg_value>1</arg_value>!",
        "\n a \n",
    ],
)
def test_a_string_may_quote_a_tag(family, value):
    call = ("get_sky", {"city": value, "days": [value]})
    assert parse(family, FORMATS[family].render(*call)) == ("", "", [call])


@pytest.mark.parametrize("family", FORMATS)
def test_a_call_that_is_cut_short_never_has_other_arguments(family):
    text = FORMATS[family].render(*IN_CELSIUS)
    for end in range(len(text)):
        parser = AnswerParser(Thinking.NO, FORMATS[family], TOOLS)
        calls = parser.push(text[:end], last=True, is_cut=True).calls
        assert not parser.has_whole_call() or json.loads(calls[0].arguments) == IN_CELSIUS[1]


@pytest.mark.parametrize("family", [each for each in FORMATS if FORMATS[each].opener])
def test_a_call_that_is_cut_short_in_its_name_leaves_no_marks(family):
    text = FORMATS[family].render_all([OSLO, LIMA])
    assert parse(family, f"Look.{text[: text.index('_sky')]}", is_cut=True) == ("", "Look.", [])
    parser = AnswerParser(Thinking.NO, FORMATS[family], TOOLS)
    parsed = parser.push(text[: text.rindex("_sky")], last=True, is_cut=True)
    assert (parsed.content, len(parsed.calls)) == ("", 1)


def test_prose_that_is_cut_short_stays():
    assert parse("mistral_v11", f"{FORMATS['mistral_v11'].render(*OSLO)}Done", is_cut=True) == ("", "Done", [OSLO])
    assert parse("hermes", "Use <tool_call> tags to", is_cut=True) == ("", "Use <tool_call> tags to", [])


@pytest.mark.parametrize(("ending", "is_cut"), [("Sorry.", False), ("", True)])
def test_the_one_call_that_is_allowed_ends_the_answer_unless_the_tokens_did(ending, is_cut):
    parser = AnswerParser(Thinking.NO, FORMATS["qwen3_coder"], TOOLS, one_call=True)
    parser.push(f"<function=get_sky>\n{CITY}{ending}", last=is_cut, is_cut=is_cut)
    assert parser.done != is_cut


def test_a_slip_with_two_meanings_is_passed_on():
    arguments = '{"city": "the "old" town"}'
    assert parse("hermes", with_arguments(arguments))[2] == [("get_sky", arguments)]


@pytest.mark.parametrize("family", [each for each in FORMATS if FORMATS[each].opener])
def test_a_call_ends_the_thought(family):
    assert parse(family, f"Hm.\n{FORMATS[family].render(*OSLO)}\n", Thinking.ALREADY) == ("Hm.", "", [OSLO])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n{CALL}\n</think>\n\nOne moment.", ("Hm.", "One moment.", [OSLO])),
        (f"Hm.\n{FUNCTION}", ("Hm.", "", [OSLO])),
        (f"{CALL}\nI will wait.", (f"{CALL}\nI will wait.", "", [OSLO])),
        (f"{CALL} or not.</think>Rain.", (f"{CALL} or not.", "Rain.", [])),
        (f"{CALL}</think>{OTHER_CALL}", (CALL, "", [LIMA])),
        (f"{CALL[:50]}</think>Rain.", (CALL[:50], "Rain.", [])),
        ("Use <tool_call> tags.</think>Rain.", ("Use <tool_call> tags.", "Rain.", [])),
        ("<think>\nHm.\n</think>\n</think>\nRain.", ("Hm.", "Rain.", [])),
    ],
)
def test_a_call_in_a_thought_is_told_from_a_draft(text, expected):
    assert parse("qwen3_coder", text, Thinking.ALREADY) == expected


def test_a_draft_is_not_made_because_the_tokens_ran_out():
    assert parse("qwen3_coder", f"{CALL} or", Thinking.ALREADY, is_cut=True)[2] == []


@pytest.mark.parametrize(("thinking", "call"), [(Thinking.NO, FUNCTION), (Thinking.ALREADY, CALL)])
def test_a_call_that_no_grammar_saw_counts_only_if_it_fits(thinking, call):
    wrong = call.replace("city", "unit")
    assert parse("qwen3_coder", call, thinking, enforced=Enforced(TOOLS)) == ("", "", [OSLO])
    reasoning, content, calls = parse("qwen3_coder", wrong, thinking, enforced=Enforced(TOOLS))
    assert (reasoning + content, calls) == (wrong, [])


@pytest.mark.parametrize(
    ("flag", "source", "text", "expected"),
    [
        ("auto", "<think>", "\n<think>Hm.</think>\nRain.", ("Hm.", "Rain.")),
        ("auto", "[THINK]", "[THINK]Hm.[/THINK]Rain.", ("Hm.", "Rain.")),
        ("mistral", "<think>", "<think>Hm.</think>Rain.", ("Hm.", "Rain.")),
        ("granite", "", "Here's my thought process: Hm. Here is my response: Rain.", ("Hm.", "Rain.")),
        ("granite", "", "Here is my answer.", ("", "Here is my answer.")),
        (
            "auto",
            "<|start_of_role|><think><response>",
            "<think>Hm.</think><response>Rain.</response>",
            ("Hm.", "Rain."),
        ),
        ("minimax_m2_append_think", "<think>", "<think>Hm.</think>Rain.", ("", "<think>\nHm.\n</think>\n\nRain.")),
    ],
)
def test_each_familys_reasoning_comes_apart(flag, source, text, expected):
    thought_format = choose_thought_format(flag, source)
    assert parse("hermes", text, Thinking.MAYBE, thought_format=thought_format)[:2] == expected


@pytest.mark.parametrize("family", ["hermes", "llama3_json"])
@pytest.mark.parametrize(
    "text", ["[", "{args: ['}', ", "<function=get_sky><parameter=city>", "<function=get_sky></function>"]
)
def test_a_model_that_repeats_itself_is_read_in_linear_time(monkeypatch, family, text):
    def steps(repeats):
        accept = Mock(wraps=Reader.accept)
        with monkeypatch.context() as patch:
            patch.setattr(Reader, "accept", lambda *arguments: accept(*arguments))
            AnswerParser(Thinking.NO, FORMATS[family], TOOLS, enforced=Enforced(TOOLS)).push(text * repeats, last=True)
        return accept.call_count

    assert steps(300) < 2.5 * steps(150)
