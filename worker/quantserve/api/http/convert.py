"""From a request's JSON to the proto's messages."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from quantserve.api.http import schema
from quantserve.api.http.extras import SCHEMA_EXAMPLE, refuse_extras
from quantserve.api.limits import check_choice_count, check_json_shape
from quantserve.api.options import ServerOptions
from quantserve.errors import InvalidRequest
from quantserve.sampling import LOGIT_BIAS, LOGPROBS, PARAMETERS
from quantserve_proto import inference_pb2 as pb

BodyT = TypeVar("BodyT", bound=schema.Body)

_ANY_OBJECT = '{"type": "object"}'
_SAME_IN_PROTO = ("model", "n", "seed", "priority", "stop_token_ids", "ignore_eos", "add_special_tokens")


def parse(kind: type[BodyT], raw: bytes, options: ServerOptions) -> BodyT:
    check_json_shape(raw, options)
    try:
        body = kind.model_validate_json(raw)
    except ValidationError as error:
        raise _explain(error) from None
    refuse_extras(body)
    return body


def _explain(error: ValidationError) -> InvalidRequest:
    # Of a union's failures, the one that got furthest is the one the client meant.
    fault = max(error.errors(include_url=False, include_input=False), key=lambda fault: len(fault["loc"]))
    path = [step for step in fault["loc"] if isinstance(step, int) or _is_field(step)]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    return InvalidRequest(f"{param or 'The request body'}: {fault['msg']}.", param or None)


def _is_field(step: str) -> bool:
    """A path also names the member of each union that it passes through."""
    return step.isidentifier() and step.islower() and step != "str"


def chat_request(body: schema.ChatRequest) -> pb.GenerateRequest:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    LOGPROBS.check_for_api("top_logprobs", body.top_logprobs or 0)
    choice = body.tool_choice
    if isinstance(choice, schema.Tool):
        _check_named_tool(choice.function, body.tools or [])
    return pb.GenerateRequest(
        **_generation(body),
        **_conversation(body, body.messages),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tool_choice=choice if isinstance(choice, str) else None,
        tool_name=choice.function.name if isinstance(choice, schema.Tool) else None,
        parallel_tool_calls=body.parallel_tool_calls,
    )


def _check_named_tool(named: schema.Function, tools: list[schema.Tool]) -> None:
    """Some clients repeat the whole tool in tool_choice. Only the one in `tools` counts."""
    if not named.name:
        raise InvalidRequest("tool_choice names no tool.", "tool_choice")
    for listed in (tool.function for tool in tools if tool.function.name == named.name):
        for field in ("description", "parameters"):
            if getattr(named, field) not in (None, getattr(listed, field)):
                raise InvalidRequest(f"tool_choice.function.{field} differs from the tool's in tools.", "tool_choice")


def completion_requests(body: schema.CompletionRequest, options: ServerOptions) -> Iterator[pb.GenerateRequest]:
    """One at a time, so that oversized fields are refused before they are copied for every prompt."""
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts: Any = [body.prompt] if is_one else body.prompt
    check_choice_count(len(prompts) * (body.n or 1), options)
    if not all(prompts):
        raise InvalidRequest("The prompt is empty.", "prompt")
    shared = _generation(body) | _same(body, "logprobs", "echo")
    for prompt in prompts:
        yield pb.GenerateRequest(**shared, **{"prompt" if isinstance(prompt, str) else "token_ids": prompt})


def tokenize_request(body: schema.TokenizeRequest) -> pb.TokenizeRequest:
    if body.prompt is None and not body.messages:
        raise InvalidRequest("Give prompt or messages.", "prompt")
    fields = _same(body, "model", "prompt", "add_special_tokens")
    return pb.TokenizeRequest(**fields, **_conversation(body, body.messages or []))


def _same(body: schema.Body, *names: str) -> dict[str, Any]:
    return {name: getattr(body, name) for name in names}


def _generation(body: schema.GenerationBody) -> dict[str, Any]:
    fields = _same(body, *_SAME_IN_PROTO)
    for name, parameter in PARAMETERS.items():
        if (value := getattr(body, name)) is not None:
            fields[name] = parameter.canonical(value)
    return fields | {
        "max_tokens": body.max_completion_tokens or body.max_tokens,
        "logit_bias": _logit_bias(body.logit_bias or {}),
        "stop": [body.stop] if isinstance(body.stop, str) else body.stop,
        "json_schema": _json_schema(body.response_format),
    }


def _logit_bias(biases: dict[str, Any]) -> dict[int, float]:
    least, most = LOGIT_BIAS.least, LOGIT_BIAS.most
    for token, bias in biases.items():
        is_token_id = token.isdecimal() and len(token) < 10
        is_bias = type(bias) in (int, float) and least <= bias <= most
        if not (is_token_id and is_bias):
            raise InvalidRequest(f"logit_bias must map token ids to numbers from {least} to {most}.", "logit_bias")
    return {int(token): bias for token, bias in biases.items()}


def _json_schema(response_format: schema.ResponseFormat | None) -> str | None:
    if response_format is None:
        return None
    has_schema = response_format.json_schema is not None and response_format.json_schema.schema_ is not None
    if has_schema and response_format.type != "json_schema":
        raise InvalidRequest(f"To give a schema, response_format must be {SCHEMA_EXAMPLE}.", "response_format")
    if response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return _ANY_OBJECT
    if response_format.json_schema is None:
        raise InvalidRequest("response_format of type json_schema needs json_schema.", "response_format")
    return _text(response_format.json_schema.schema_) or _ANY_OBJECT


def _conversation(body: schema.ConversationBody, messages: list[schema.Message]) -> dict[str, Any]:
    tools = [
        pb.Tool(
            name=each.name, description=each.description, parameters_json=_text(each.parameters), strict=each.strict
        )
        for each in (tool.function for tool in body.tools or ())
    ]
    return {
        "messages": [_message(message, index) for index, message in enumerate(messages)],
        "tools": tools,
        "chat_template_kwargs_json": _text(body.chat_template_kwargs or None),
        "add_generation_prompt": body.add_generation_prompt,
    }


def _message(message: schema.Message, index: int) -> pb.Message:
    if message.content is None and message.role not in ("assistant", "tool"):
        raise InvalidRequest(f"messages[{index}] has no content.", f"messages[{index}].content")
    if message.reasoning and message.reasoning_content and message.reasoning != message.reasoning_content:
        param = f"messages[{index}].reasoning_content"
        raise InvalidRequest(f"{param} differs from its reasoning. Give one of them.", param)
    converted = pb.Message(
        role=message.role,
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_call_id=message.tool_call_id,
    )
    for call in message.tool_calls or ():
        arguments = call.function.arguments
        text = arguments if isinstance(arguments, str) else _text(arguments)
        converted.tool_calls.add(id=call.id, name=call.function.name, arguments_json=text)
    if isinstance(message.content, list):
        converted.parts.extend(map(_part, message.content))
        if message.refusal:
            converted.parts.add(text=message.refusal)
    else:
        converted.content = "\n".join(filter(None, [message.content, message.refusal]))
    return converted


def _part(part: schema.TextPart | schema.ImagePart | schema.RefusalPart) -> pb.Part:
    if isinstance(part, schema.ImagePart):
        return pb.Part(image_url=part.image_url if isinstance(part.image_url, str) else part.image_url.url)
    return pb.Part(text=part.text if isinstance(part, schema.TextPart) else part.refusal)


def _text(value: schema.Json | None) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
