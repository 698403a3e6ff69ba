"""No field of a request is dropped: it changes what the engine gets or what comes back, or is refused, or is listed.

The fields come from the OpenAI SDK's types, from our own OpenAPI document and from the proto, so a new one fails here
until it has a sample value.
"""

import base64
import collections.abc
import copy
import dataclasses
import functools
import io
import re
import types
import typing
from pathlib import Path

import grpc
import pytest
import typing_extensions
from google.protobuf import json_format
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from PIL import Image

from quantserve.api.http import app, bodies, generation
from quantserve.errors import GenerationError
from quantserve_proto import inference_pb2 as pb
from quantserve_proto.inference_pb2_grpc import InferenceStub
from tests.support.scripted import HELLO, VISION, scripted_server
from tests.support.tokenizers import TEMPLATES, save_tokenizer

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
POOLING = ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank")  # in tests/pooling/test_served.py
DOCS = (Path(__file__).parents[2] / "docs/api.md").read_text()


def documented_as_empty():
    """From the docs' table: each field, under the name of the object that holds it."""
    table = DOCS.split("### Fields that carry no content")[1].split("\n#")[0]
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("| ")][1:]
    return {
        (owner.strip(" `"), name)
        for owners, names in rows
        for owner in owners.split(",")
        for name in re.findall(r"`(\w+)`", names)
    }


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TOOL = {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": PARAMETERS}}
CONVERSATION = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": picture("red")}}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": [CALL]},
        {"role": "tool", "content": "Done.", "tool_call_id": "1"},
    ],
    "tools": [TOOL, {"type": "function", "function": {"name": "g"}}],
}
SAMPLING = {"seed": 1, "temperature": 0.5, "stream": True, "stream_options": {}}
FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}
INPUT = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"role": "user", "content": [{"type": "input_image", "image_url": picture("red")}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Done."},
    ],
    "tools": [{"type": "function", **TOOL["function"]}, {"type": "function", "name": "g"}],
    "reasoning": {},
    "text": {},
}
BLOCKS = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": picture("red")}}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Done."}]},
    ],
    "tools": [{"name": name, "input_schema": PARAMETERS} for name in "fg"],
    "max_tokens": 500,
    "thinking": {"type": "enabled"},
    "tool_choice": {"type": "auto"},
    "output_config": {},
}
NAMED_TOOL = {"type": "function", "function": {"name": "f"}}
# A field must matter, or be refused, in at least one of its route's requests.
REQUESTS = {
    CHAT: [
        CONVERSATION | SAMPLING | {"logprobs": True},
        CONVERSATION | SAMPLING | {"response_format": FORMAT},
        CONVERSATION | SAMPLING | {"response_format": FORMAT | {"type": "json_object", "json_schema": {}}},
        CONVERSATION | SAMPLING | {"tool_choice": NAMED_TOOL},
    ],
    COMPLETIONS: [{"prompt": "Hi", "max_tokens": 90} | SAMPLING],
    RESPONSES: [INPUT | {"seed": 1}],
    MESSAGES: [BLOCKS | {"seed": 1, "temperature": 0.5}],
    "/tokenize": [CONVERSATION, {"prompt": "Hi"}],
    "/detokenize": [{"tokens": [40]}],
}
SAID = "<think>Hm.</think>one<|im_start|> two "
SAID += '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><tool_call>\n{"name": "g", "arguments": {}}'
# Values to try that differ from the default. Any other field is tried with ANYTHING.
SAMPLES = {
    **{name: [3] for name in ("max_tokens", "max_completion_tokens", "n", "seed", "top_k", "top_logprobs", "index")},
    **{name: [0.25] for name in ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    **{name: [True, False] for name in ("stream", "echo", "ignore_eos", "include_usage")},
    **{name: [True, False] for name in ("add_generation_prompt", "add_special_tokens", "parallel_tool_calls")},
    **{name: [[50]] for name in ("stop_token_ids", "tokens", "token_ids")},
    **{name: [{"type": "object", "properties": {"b": {"const": 1}}}] for name in ("parameters", "schema")},
    **{name: ['{"type": "array"}'] for name in ("parameters_json", "arguments", "arguments_json")},
    "json_schema": ['{"type": "array"}', {"schema": {"type": "string"}}],
    **{name: [3] for name in ("max_output_tokens", "min_tokens", "thinking_token_budget", "budget_tokens")},
    **{name: [True, False] for name in ("include_reasoning", "skip_special_tokens", "keep_special_tokens")},
    **{name: ["none"] for name in ("reasoning_effort", "effort")},
    "stop_sequences": [["two"]],
    "allowed_token_ids": [[50]],
    "display": ["omitted"],
    "include": [["message.output_text.logprobs"]],
    "truncation_side": ["right"],
    "repetition_penalty": [1.5],
    "best_of": [3],
    "priority": [-3],
    "strict": [True],
    "return_token_ids": [True],
    "logprobs": [False, 2],
    "logit_bias": [{"9": 1}],
    "stop": [["two"]],
    "role": ["user", "assistant"],
    "url": [picture("blue")],
    "image_url": [picture("blue")],
    "tool_choice": ["required", "none"],
    "tool_name": ["f"],
    "tool_calls": [[{"function": {"name": "g"}}], [{"name": "g"}]],
    "tools": [[]],
    "messages": [[{"role": "user", "content": "Other"}]],
    "parts": [[{"text": "Other"}]],
    "function": [{"name": "g"}],
    "response_format": [{"type": "json_object"}],
    "stream_options": [{"include_usage": True}],
    "chat_template_kwargs": [{"enable_thinking": False}],
    "chat_template_kwargs_json": ['{"enable_thinking": false}'],
}
# Some fields matter only beside these.
NEEDED_BY_OTHERS = {"truncate_prompt_tokens": 3, "stop": ["two"]}
WITHOUT_IMAGES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hi there", "logprobs": 1},
}
ANYTHING = ["Other", {"text": "Other"}, ["Other"], 7, True]
# What other APIs put in these objects.
FOREIGN = {"images", "input_schema", "documents", "thinking", "schema", "strict", "prefix", "made_up"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    reasoning = "{% for message in messages %}{{ message.reasoning_content }}{% endfor %}"
    save_tokenizer(folder, reasoning + TEMPLATES["hermes"], sentencepiece=True)
    with scripted_server(folder, vision=VISION) as running:
        running.engine.say(SAID)
        running.engine.script += [GenerationError("The script is over.")]  # reached under ignore_eos
        yield running


def given_to_the_engine(served):
    """What the requests since the last call asked of it."""
    requests, served.engine.requests = served.engine.requests, []
    return [
        (request.prompt, dataclasses.asdict(request.sampling), settings, digests, grammar)
        for request in requests
        for settings in [(request.priority, request.rules, request.cache_salt)]
        for digests in [[image.digest for image in request.images]]
        for grammar in [request.grammar and longest_answer(served.engine.grammars.start(request.grammar))]
    ]


def longest_answer(constraint):
    """Stands for a grammar: its masks along one answer."""
    masks = []
    for _ in range(60):
        masks.append(int.from_bytes(constraint.allowed(), "little"))
        constraint.advance(masks[-1].bit_length() - 1)
    return masks


def http_outcome(served, path, body):
    reply = served.http.post(path, json=body)
    if 400 <= reply.status_code < 500:
        return "refused"
    said = re.findall(r'"(?:content|text|name|prompt|delta|token)":"((?:[^"\\]|\\.)*)"', reply.text)
    shape = sorted(set(re.findall(r'"(\w+)":[^n]', reply.text)))
    tokens = re.findall(r'"tokens":\[[\d,]*\]', reply.text) if path == "/tokenize" else None
    return given_to_the_engine(served), sorted("".join(said)), shape, tokens


def objects_in(value, path=()):
    """Each object of a request, by its path. A schema is the user's own, and is passed on whole."""
    if isinstance(value, dict):
        yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("parameters", "schema", "input_schema") and (key, type(child)) != ("input", dict):
                yield from objects_in(child, (*path, key))


def owner_of(path):
    names = [step for step in path if isinstance(step, str)]
    return names[-1] if names else "The request"


def with_field(request, path, name, value):
    changed = copy.deepcopy(request)
    functools.reduce(lambda node, step: node[step], path, changed)[name] = value
    return changed


def declared(kind, owner, fields):
    """Collect the fields of a TypedDict or a pydantic model, at any depth, by the name of the object."""
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind)
    elif isinstance(kind, type) and issubclass(kind, bodies.Object):
        hints = {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    else:
        hints = {}
        origin = typing.get_origin(kind)
        if origin in (typing.Union, types.UnionType, typing.Annotated, list, collections.abc.Iterable):
            for member in typing.get_args(kind):
                declared(member, owner, fields)
    for name, hint in hints.items():
        fields[owner].add(name)
        declared(hint, name, fields)
    return fields


def dropped_fields(requests, fields, outcome_of):
    """Those for which some object takes every sample value with no effect at all. Most that are listed go untried."""
    mattered = collections.defaultdict(bool)
    documented = documented_as_empty()
    for request in requests:
        usual = outcome_of(request)
        assert usual != "refused"
        for path, value in objects_in(request):
            owner = owner_of(path)
            place = (owner, owner_of(path[:-1]), value.get("role"), value.get("type"))
            for name in fields[owner]:
                if (place[1] != "tool_choice" and (owner, name) in documented) or mattered[place, name]:
                    continue
                others = [sample for sample in SAMPLES.get(name, ANYTHING) if sample != value.get(name)]
                outcomes = (outcome_of(with_field(request, path, name, sample)) for sample in others)
                effects = (outcome != usual for outcome in outcomes if outcome != "refused")
                mattered[place, name] = next(effects, True) or any(effects)
    dropped = [(place, name) for (place, name), matters in mattered.items() if not matters]
    return {(parent if parent == "tool_choice" else owner, name) for (owner, parent, *_), name in dropped}


@pytest.mark.parametrize("path", sorted(app.BODIES.keys() - {f"{MESSAGES}/count_tokens", *POOLING}))
def test_no_field_of_a_json_request_is_dropped(served, path):
    fields = declared(app.BODIES[path], "The request", collections.defaultdict(lambda: set(FOREIGN)))
    sdk = {
        CHAT: chat_create_params.CompletionCreateParamsStreaming,
        COMPLETIONS: completion_create_params.CompletionCreateParamsStreaming,
    }
    declared(sdk.get(path), "The request", fields)
    requests = REQUESTS[path]
    if path in (RESPONSES, MESSAGES):  # one function reads these for every route
        fields["The request"] -= generation.GenerationBody.model_fields.keys()
    if path in WITHOUT_IMAGES:
        requests = [*requests, requests[0] | NEEDED_BY_OTHERS | WITHOUT_IMAGES[path]]
    dropped = dropped_fields(requests, fields, functools.partial(http_outcome, served, path))
    if path == "/tokenize":  # it gives the prompt, in which these have no part
        dropped -= {("function", "strict"), ("image_url", "url"), ("content", "image_url")}
    assert dropped <= documented_as_empty()


def test_the_docs_list_every_field_that_is_ignored():
    def ignored(kind):
        return set(kind.ignored).union(*map(ignored, kind.__subclasses__()))

    assert ignored(bodies.Object) <= {name for _, name in documented_as_empty()}


def proto_fields(descriptor, owner, fields):
    for field in descriptor.fields:
        fields[owner].add(field.name)
        if field.message_type:
            proto_fields(field.message_type, field.name, fields)
    return fields


def test_no_field_of_a_grpc_request_is_dropped(served):
    def outcome_of(fields):
        try:
            request = json_format.ParseDict(fields, pb.GenerateRequest())
            deltas = [event.delta for event in InferenceStub(served.channel).Generate(request)]
        except json_format.ParseError:
            return "refused"
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.INTERNAL:
                return "refused"
            deltas = []
        calls = [call.name for delta in deltas for call in delta.tool_calls if call.name]
        return given_to_the_engine(served), sorted("".join(delta.text + delta.stop_string for delta in deltas)), calls

    messages = [
        {"role": "user", "parts": [{"text": "Hi"}]},
        {"role": "assistant", "content": "So.", "tool_calls": [{"name": "f"}]},
        {"role": "tool", "content": "Done."},
    ]
    chat = {"messages": messages, "tools": [{"name": "f"}, {"name": "g"}], "seed": 1}
    fields = proto_fields(pb.GenerateRequest.DESCRIPTOR, "The request", collections.defaultdict(set))
    plain = {"prompt": "Hi there", "seed": 1}
    assert dropped_fields([chat, plain, plain | NEEDED_BY_OTHERS], fields, outcome_of) <= documented_as_empty()


def test_a_grpc_field_from_a_newer_proto_is_refused_at_any_depth(served):
    newer = pb.Message.FromString(pb.Message(role="user", content="Hi").SerializeToString() + b"\xa2\x06\x01x")
    with pytest.raises(grpc.RpcError, match="field 100 of Message"):
        list(InferenceStub(served.channel).Generate(pb.GenerateRequest(messages=[newer])))


def test_a_refusal_names_the_field_with_its_path(served):
    body = with_field(CONVERSATION, ("tools", 1, "function"), "input_schema", PARAMETERS)
    assert served.http.post(CHAT, json=body).json()["error"]["param"] == "tools[1].function.input_schema"
