"""Each family's calls and reasoning, with no flag: from a request to its prompt, and from tokens to the answer."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel
from transformers import PreTrainedTokenizerFast

from quantserve.api.options import ChatOptions
from quantserve.engine.messages import Output
from quantserve.engine.token_rules import RuledAnswer
from quantserve.replica.backend.choice import Choice
from quantserve.replica.backend.prepare import CompletionMaker
from quantserve_proto import inference_pb2 as pb
from tests.support import dialects, published
from tests.support.families import ARGUMENTS, FAMILIES, PARAMETERS, TOOLS
from tests.support.grammars import VOCABULARY, allowed
from tests.support.scripted import HELLO, scripted_replica, scripted_server
from tests.support.tokenizers import END

USER = pb.Message(role="user", content="Hello")
WEATHER = {"name": "weather", "parameters_json": json.dumps(PARAMETERS)}


class Model:
    """The backend's steps before and after the engine."""

    def __init__(self, folder, family, **options):
        self.folder, self.family = folder, family
        chat = ChatOptions(default_chat_template_kwargs=family.variables, **options)
        self.replica = scripted_replica(folder, chat=chat)
        self.replica.engine.max_model_len = 8192
        self.tokenizer = self.replica.tokenizer
        self._maker = CompletionMaker(self.replica, chat, self.replica.generation, self.replica.variants[None])

    def prepare(self, messages=(USER,), tools=(WEATHER,), **fields):
        return self._maker.make(pb.GenerateRequest(messages=messages, tools=tools, **fields), [])

    def prompt(self, *messages, **fields):
        return self.tokenizer.decode(self.prepare(*messages, **fields).prompt_ids, skip_special_tokens=False)

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def answer(self, completion, tokens, resumed=0):
        choice = Choice(completion, 0, self.tokenizer)
        choice.resume(tokens[:resumed])
        assert choice.read(Output(0, tokens[resumed:]))
        return choice

    def message(self, text, messages=(USER,)):
        """What a client sends back of an answer, and a result for each of its calls."""
        choice = self.answer(self.prepare(messages), self.tokens(text + self.family.after_calls))
        calls = [pb.ToolCall(id=choice.call_id(c), name=c.name, arguments_json=c.arguments) for c in choice.calls]
        said = pb.Message(role="assistant", content=choice.text, reasoning=choice.reasoning, tool_calls=calls)
        return [said, *(pb.Message(role="tool", tool_call_id=call.id, content="Rain.") for call in calls)]

    def passes(self, completion, text):
        """Whether the grammar allows it, with each mark as its own token."""
        constraint = self.replica.grammars.start(completion.grammar)
        text, marks = text.encode(), [mark.encode() for mark in self.family.marks]
        while text:  # as a model does, it takes the longest token that is allowed
            spelled = {self.tokenizer.token_bytes(token): token for token in allowed(constraint)}
            longest = max((raw for raw in spelled if text.startswith(raw)), key=len, default=b"")
            if not longest or (text.startswith(tuple(marks)) and longest not in marks):
                return False
            constraint.advance(spelled[longest])
            text = text.removeprefix(longest)
        return not self.tokenizer.end_ids.isdisjoint(allowed(constraint))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("family")
            assert FAMILIES[name].save_tokenizer(folder) <= VOCABULARY
            made[name] = Model(folder, FAMILIES[name])
        return made[name]

    return model


@pytest.fixture(params=FAMILIES)
def model(request, models):
    return models(request.param)


def outline(choice):
    return choice.reasoning, choice.text, [json.loads(call.arguments) for call in choice.calls], choice.finish_reason


def test_an_answer_is_the_same_in_tokens_and_in_single_bytes(model):
    family, completion = model.family, model.prepare()
    by_byte = {model.tokenizer.token_bytes(token): token for token in range(260)}
    answers = {
        family.calls: ("Hm.", "", ARGUMENTS[: family.most_calls], "tool_calls"),
        f"{family.answer_opener}Rain <in> Łódź.": ("Hm.", "Rain <in> Łódź.", [], "stop"),
    }
    for text, expected in answers.items():
        in_bytes = [by_byte[bytes([byte])] for byte in (family.thought + text).encode()]
        for tokens in model.tokens(family.thought + text), in_bytes:
            assert outline(model.answer(completion, [*tokens, *model.tokens(family.after_calls)])) == expected


def test_an_answer_is_resumed_at_any_token(model):
    family, completion = model.family, model.prepare()
    tokens = model.tokens(family.thought + family.calls + family.after_calls)
    whole = model.answer(completion, tokens)
    arguments = "".join(call.arguments for call in whole.calls)
    for count in range(1, len(tokens), 3):
        begun = Choice(completion, 0, model.tokenizer)
        begun.read(Output(0, tokens[:count]))
        rest = model.answer(completion, tokens, resumed=count)
        assert begun.reasoning + rest.reasoning == "Hm."
        assert "".join(call.arguments for call in [*begun.calls, *rest.calls]) == arguments


def test_what_we_returned_renders_as_the_familys_template_renders_it(model):
    family = model.family
    history = [USER, *model.message(family.thought + family.calls)]
    messages, tools = as_its_maker_documents(family, history), TOOLS
    if family.template == "gptoss":  # whose template fails for a tool with no description
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": ""}}]
    if family.template == "kimi":  # whose tokenizer code sorts their keys
        tools = json.loads(json.dumps(TOOLS, sort_keys=True))
    ours = model.prepare(history, tools=[] if "deepseek" in family.template else [WEATHER]).prompt_ids
    reference = PreTrainedTokenizerFast.from_pretrained(model.folder)
    assert (
        ours == reference.apply_chat_template(messages, tools, add_generation_prompt=True, **family.variables).input_ids
    )
    if family.template != "gptoss":  # which writes the recipient in its other place
        assert family.calls in model.prompt(history)


def as_its_maker_documents(family, history):
    said = history[1]
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
        for call, arguments in zip(said.tool_calls, ARGUMENTS, strict=False)
    ]
    calling = {"role": "assistant", "content": "", "tool_calls": calls}
    messages = [*HELLO, calling, *({"role": "tool", "content": "Rain.", "tool_call_id": call["id"]} for call in calls)]
    match family.template:
        case "gptoss":
            calling["thinking"] = "Hm."
        case "ministral":
            calling["content"] = [{"type": "thinking", "thinking": "Hm."}]
        case "deepseekv3_v2" | "deepseekv3_v5":
            for call in calls:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        case "phi4_mini_reasoning":
            calling["content"] = family.calls
            listed = json.dumps([TOOLS[0]["function"]])
            messages.insert(
                0, {"role": "system", "content": "You are a helpful assistant with some tools.", "tools": listed}
            )
        case _:
            calling["reasoning_content"] = "Hm."
    return messages


def test_grammars_hold_for_calls_and_for_an_answer_after_the_reasoning(model):
    family = model.family
    calls, answer = family.thought + family.calls, family.thought + family.answer_opener
    required = model.prepare(tool_choice="required")
    strict = model.prepare(tools=[WEATHER | {"strict": True}])
    structured = model.prepare(tools=[], json_schema='{"type": "array"}')
    for completion in required, strict:
        assert model.passes(completion, calls)
        assert not model.passes(completion, calls.replace("3", "x"))
        assert model.passes(completion, f"{answer}Hi") == (completion is strict)
        assert outline(model.answer(completion, model.tokens(calls + END)))[2] == ARGUMENTS[: family.most_calls]
    assert model.passes(structured, f"{answer}[1]") and not model.passes(structured, f"{answer}Hi")
    assert outline(model.answer(structured, model.tokens(f"{answer}[1]{END}"))) == ("Hm.", "[1]", [], "stop")

    named = model.answer(model.prepare(tool_name="weather"), model.tokens(calls + END))
    assert outline(named) == ("Hm.", "", ARGUMENTS[:1], "tool_calls")


def test_no_text_of_a_request_becomes_a_mark(model):
    def marks(typed, said):
        call = pb.ToolCall(id=typed, name="weather", arguments_json=json.dumps({typed: typed}))
        messages = [
            pb.Message(role="system", content=said),
            pb.Message(role="user", content=typed),
            pb.Message(role="assistant", reasoning=said, content=said, tool_calls=[call]),
            pb.Message(role="tool", tool_call_id=typed, content=typed),
        ]
        ids = model.prepare(messages, tools=[WEATHER | {"description": typed}]).prompt_ids
        return [token for token in ids if token in model.tokenizer.added.values()]

    family = model.family
    own = family.thought + family.calls if family.template != "gptoss" else ""  # harmony's also frame others' turns
    of_turns = [mark for mark in family.marks if mark not in own]
    assert marks("".join(family.marks), "".join(of_turns)) == marks("Hi", "Hi")


@pytest.mark.parametrize("name", ["gpt-oss", "Kimi K2"])
def test_each_dialect_streams_a_call_that_it_takes_back(models, name):
    model = models(name)
    family, expected = model.family, ARGUMENTS[: model.family.most_calls]
    with scripted_server(model.folder) as server:
        server.engine.say(family.thought + family.calls, family.after_calls)
        with dialects.openai_client(server.url) as client:
            tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
            with client.chat.completions.stream(model="tiny", messages=HELLO, tools=tools) as stream:
                message = stream.get_final_completion().choices[0].message
            assert [call.function.parsed_arguments for call in message.tool_calls] == expected
            tools = [{"type": "function", **TOOLS[0]["function"]}]
            with client.responses.stream(model="tiny", input="Hello", tools=tools) as stream:
                thought, *calls = dialects.outline_of_response(stream.get_final_response())
            assert (thought, [json.loads(call[2]) for call in calls]) == (("reasoning", "Hm."), expected)
        with dialects.anthropic_client(server.url) as client:
            ask = {"model": "tiny", "max_tokens": 500, "tools": [{"name": "weather", "input_schema": PARAMETERS}]}
            with client.messages.stream(messages=HELLO, **ask) as stream:
                thought, *calls = stream.get_final_message().content
            assert (thought.thinking, [call.input for call in calls]) == ("Hm.", expected)
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain."} for call in calls]
            turns = [{"role": "assistant", "content": [thought, *calls]}, {"role": "user", "content": results}]
            client.messages.create(messages=[*HELLO, *turns], **ask)
        history = [USER, *model.message(family.thought + family.calls)]
        assert server.engine.requests[-1].prompt == model.prepare(history).prompt_ids


def test_kimis_ids_count_the_conversations_calls(models):
    model = models("Kimi K2")
    first = model.message(model.family.calls)
    second = model.message(model.family.calls, [USER, *first])
    ids = [f"functions.weather:{number}" for number in range(4)]
    assert [result.tool_call_id for result in [*first[1:], *second[1:]]] == ids
    trimmed = model.message(model.family.calls, [USER, *second])
    assert trimmed[1].tool_call_id == "functions.weather:4"

    expected = model.prompt([USER, *first, *second])
    assert all(f"{id}<|tool_call_argument_begin|>" in expected and f"Return of {id}" in expected for id in ids)
    for said, *results in first, second:  # as another server names them
        for call, result, id in zip(said.tool_calls, results, ["call_a", "functions.weather:0"], strict=True):
            call.id = result.tool_call_id = id
    assert model.prompt([USER, *first, *second]) == expected


def test_gemmas_remark_stays_before_its_calls(models):
    model = models("Gemma 4")
    said = f"{model.family.thought}One moment.{model.family.calls}"
    prompt = model.prompt([USER, *model.message(said)])
    assert f"<|turn>model\n{said}<|tool_response>" in prompt
    assert prompt.endswith("<tool_response|><|channel>thought\n")


def test_gemmas_first_template_keeps_a_remark_and_its_calls_in_one_turn(models):
    gemma = models("Gemma 4")
    model = Model(gemma.folder, gemma.family, chat_template=published.template("gemma4"))
    said = f"One moment.{model.family.calls}"
    assert f"<|turn>model\n{said}<|tool_response>" in model.prompt([USER, *model.message(said)])


def prompt_with(model, parameters):
    return model.prompt(tools=[{"name": "f", "parameters_json": json.dumps(parameters)}])


def test_a_parameter_named_like_a_mark_stays_required_and_in_its_place(models):
    names = ["channel", "message", "start", "zone"]
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}
    assert "".join(f"{name}: string,\n" for name in names) in prompt_with(models("gpt-oss"), parameters)
    assert ",".join(f'{name}:{{type:<|"|>STRING<|"|>}}' for name in names) in prompt_with(models("Gemma 4"), parameters)


class Stop(BaseModel):
    station: str
    platform: int


class Trip(BaseModel):
    stops: list[Stop]


class Forecast(BaseModel):
    unit: Literal["kelvin", "celsius"] | None = None


def test_nested_parameters_reach_the_model(model):
    stop = Stop.model_json_schema()
    nested = [{"type": "array", "items": stop}, stop | {"type": ["object", "null"]}, {"anyOf": [stop, PARAMETERS]}]
    for parameters in Trip.model_json_schema(), *({"type": "object", "properties": {"to": each}} for each in nested):
        assert "platform" in prompt_with(model, parameters)


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("gpt-oss", '// \ntype f = (_: {\nunit?: "kelvin" | "celsius",\n'),
        ("Gemma 4", '<|"|><|"|>,parameters:{properties:{unit:{enum:[<|"|>kelvin<|"|>,<|"|>celsius<|"|>],nullable:true'),
    ],
)
def test_an_optional_parameter_is_shown_in_the_familys_own_notation(models, name, declared):
    assert declared in prompt_with(models(name), Forecast.model_json_schema())


@pytest.mark.parametrize("name", ["DeepSeek-R1", "DeepSeek-V3.1"])
def test_deepseek_is_told_of_the_tools_and_keeps_its_own_marks_for_results(models, name):
    model = models(name)
    history = [USER, *model.message(model.family.thought + model.family.calls)]
    instructions, turns = model.prompt(history).split("Hello")
    assert json.dumps(TOOLS[0]["function"]) in instructions and model.family.calls[:20] in instructions
    assert turns == model.prompt(history, tools=[]).split("Hello")[1]


@pytest.mark.parametrize(
    ("template", "levels"),
    [
        ("gptoss", {"none": "low", "minimal": "low", "medium": "medium", "max": "high"}),
        ("mistral_medium_3_5", {"none": "none", "low": "high"}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_knows(models, template, levels):
    harmony = models("gpt-oss")
    model = Model(harmony.folder, harmony.family, chat_template=published.template(template))
    form = "Reasoning: {}\n" if template == "gptoss" else '"reasoning_effort": "{}"'
    for asked, known in levels.items():
        assert form.format(known) in model.prompt(reasoning_effort=asked, continue_final_message=template != "gptoss")


@pytest.mark.parametrize(
    ("name", "thought", "answer", "closer"),
    [
        ("gpt-oss", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|>"),
        ("Gemma 4", "<|channel>thought", "Rain", "<channel|>"),
    ],
)
def test_a_budget_closes_a_thought_and_no_answer(models, name, thought, answer, closer):
    model = models(name)

    def allowed_after(text):
        ruled = RuledAnswer(model.prepare(thinking_token_budget=2).rules, VOCABULARY, None)
        for token in model.tokens(text):
            ruled.advance(token)
        return allowed(ruled)

    assert allowed_after(f"{thought}QZ") == model.tokens(closer) != allowed_after(f"{thought}Q")
    assert len(allowed_after(f"{answer}QZQ")) == VOCABULARY


@pytest.mark.parametrize(
    ("options", "reasoning", "content"),
    [({"reasoning_parser": "none"}, "", "Hm.\n\nRain."), ({"reasoning_parser": "qwen3"}, "Hm.", "Rain.")],
)
def test_no_flag_lets_harmonys_headers_into_the_answer(models, options, reasoning, content):
    harmony = models("gpt-oss")
    model = Model(harmony.folder, harmony.family, tool_call_parser="hermes", **options)
    said = model.tokens(f"{model.family.thought}{model.family.answer_opener}Rain.<|return|>")
    assert outline(model.answer(model.prepare(tools=[]), said)) == (reasoning, content, [], "stop")


def test_a_harmony_turn_ends_at_a_call_or_an_answer_whatever_the_template_writes_last(models):
    harmony = models("gpt-oss")
    model = Model(harmony.folder, harmony.family, chat_template=harmony.family.source.replace("<|return|>", "<|end|>"))
    assert model.prepare().sampling.stop_token_ids == set(model.tokens(f"<|call|><|return|>{END}"))


def test_a_prefilled_harmony_answer_goes_on_in_the_final_channel(models):
    model = models("gpt-oss")
    completion = model.prepare([USER, pb.Message(role="assistant", content="It is")], continue_final_message=True)
    assert model.tokenizer.decode(completion.prompt_ids, False).endswith("<|channel|>final<|message|>It is")
    assert outline(model.answer(completion, model.tokens(" to=day.<|return|>"))) == ("", " to=day.", [], "stop")
