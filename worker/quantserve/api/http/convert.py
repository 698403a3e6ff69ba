"""From a request's JSON to the proto's messages."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from quantserve.api.http import schema
from quantserve.api.limits import MAX_LOGPROBS, check_answer_count, check_json_shape
from quantserve.api.options import ServerOptions
from quantserve.errors import InvalidRequest
from quantserve_proto import inference_pb2 as pb

BodyT = TypeVar("BodyT", bound=schema.Body)

# These cannot change the answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive"),
}
# We lack these, or lack them on some route, but clients send them with the value that asks for nothing.
_NEUTRAL = {
    **dict.fromkeys(("best_of", "length_penalty", "repeat_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_tokens", "priority", "top_a", "top_logprobs"), 0),
    **dict.fromkeys(("echo", "continue_final_message", "include_stop_str_in_output"), False),
    **dict.fromkeys(("early_stopping", "use_beam_search", "return_token_strs", "return_tokens_as_token_ids"), False),
    **dict.fromkeys(("include_reasoning", "skip_special_tokens", "spaces_between_special_tokens"), True),
    **dict.fromkeys(("function_call", "tool_choice"), "none"),
    **{name: {} for name in ("chat_template_kwargs", "extra_body", "mm_processor_kwargs", "vllm_xargs")},
    "modalities": ["text"],
    "suffix": "",
    "verbosity": "medium",
}
_ANY_OBJECT = '{"type": "object"}'
_SCHEMA_KEYS = ("schema", "type", "properties", "anyOf", "$ref")
_SAME_IN_PROTO = (
    *("model", "n", "seed", "temperature", "top_p", "min_p", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "add_special_tokens"),
)


def parse(kind: type[BodyT], raw: bytes, options: ServerOptions) -> BodyT:
    check_json_shape(raw, options)
    try:
        body = kind.model_validate_json(raw)
    except ValidationError as error:
        raise _explain(error) from None
    for name, value in (body.model_extra or {}).items():
        if name not in _IGNORED and value not in (None, [], _NEUTRAL.get(name)):
            raise InvalidRequest(f"The parameter {name} is not supported. Leave it out.", name, "unsupported_parameter")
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
    if (body.top_logprobs or 0) > MAX_LOGPROBS:
        raise InvalidRequest(f"top_logprobs must be from 0 to {MAX_LOGPROBS}.", "top_logprobs")
    choice = body.tool_choice
    if isinstance(choice, schema.Tool) and not choice.function.name:
        raise InvalidRequest("tool_choice names no tool.", "tool_choice")
    return pb.GenerateRequest(
        **_generation(body),
        **_conversation(body, body.messages),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tool_choice=choice if isinstance(choice, str) else None,
        tool_name=choice.function.name if isinstance(choice, schema.Tool) else None,
        parallel_tool_calls=body.parallel_tool_calls,
    )


def completion_requests(body: schema.CompletionRequest, options: ServerOptions) -> Iterator[pb.GenerateRequest]:
    """One at a time, so that oversized fields are refused before they are copied for every prompt."""
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts: Any = [body.prompt] if is_one else body.prompt
    check_answer_count(len(prompts) * (body.n or 1), options)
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


def _generation(body: schema.Generation) -> dict[str, Any]:
    return _same(body, *_SAME_IN_PROTO) | {
        "max_tokens": body.max_completion_tokens or body.max_tokens,
        "top_k": body.top_k and max(body.top_k, 0),
        "logit_bias": _logit_bias(body.logit_bias or {}),
        "stop": [body.stop] if isinstance(body.stop, str) else body.stop,
        "json_schema": _json_schema(body.response_format),
    }


def _logit_bias(biases: dict[str, Any]) -> dict[int, float]:
    for token, bias in biases.items():
        if not (token.isdecimal() and len(token) < 10 and type(bias) in (int, float) and abs(bias) <= 100):
            raise InvalidRequest("logit_bias must map token ids to numbers from -100 to 100.", "logit_bias")
    return {int(token): bias for token, bias in biases.items()}


def _json_schema(response_format: schema.ResponseFormat | None) -> str | None:
    if response_format is None:
        return None
    # A schema in the wrong place would otherwise be dropped, and any JSON pass for an answer.
    misplaced = response_format.model_extra or {}
    if response_format.json_schema and response_format.json_schema.schema_ is None:
        misplaced = misplaced | (response_format.json_schema.model_extra or {})
    if any(map(misplaced.get, _SCHEMA_KEYS)):
        example = '{"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}}'
        raise InvalidRequest(f"To give a schema, response_format must be {example}.", "response_format")
    if response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return _ANY_OBJECT
    if response_format.json_schema is None:
        raise InvalidRequest("response_format of type json_schema needs json_schema.", "response_format")
    return _text(response_format.json_schema.schema_) or _ANY_OBJECT


def _conversation(body: schema.Conversation, messages: list[schema.Message]) -> dict[str, Any]:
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
    if isinstance(message.content, str):
        converted.content = message.content
        return converted
    for part in message.content or ():
        if isinstance(part, schema.ImagePart):
            converted.parts.add(image_url=part.image_url if isinstance(part.image_url, str) else part.image_url.url)
        else:
            converted.parts.add(text=part.text)
    return converted


def _text(value: schema.Json | None) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
