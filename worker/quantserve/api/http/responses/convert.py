"""From a request to /v1/responses to the proto's."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_core import to_json

from quantserve.api.http.answering import Question
from quantserve.api.http.bodies import json_text, parse
from quantserve.api.http.framing import Encoded, Json
from quantserve.api.http.generation import ANY_OBJECT, generation_fields, structure_names
from quantserve.api.http.responses import schema
from quantserve.api.options import ServerOptions
from quantserve.errors import InvalidRequest
from quantserve_proto import inference_pb2 as pb

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_MAX_METADATA_BYTES = 1 << 16  # a stream repeats it three times
_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p"),
    *("text", "tools", "tool_choice", "parallel_tool_calls"),
)
_DEFAULTS = {"text": {"format": {"type": "text"}}, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


def read_response(raw: bytes, options: ServerOptions) -> Question:
    body = parse(schema.ResponsesRequest, raw, options)
    if "message.output_text.logprobs" in (body.include or ()):
        raise InvalidRequest(f"include cannot have logprobs. {schema.NO_LOGPROBS}", "include", "unsupported_parameter")
    if len(to_json(body.metadata)) > _MAX_METADATA_BYTES:
        raise InvalidRequest(f"metadata may take at most {_MAX_METADATA_BYTES} bytes.", "metadata")
    request = pb.GenerateRequest(
        **generation_fields(body, _json_schema(body.text)),
        **_tool_fields(body),
        messages=_messages(body),
        max_tokens=body.max_output_tokens,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        thinking_token_budget=body.budget(),
        chat_template_kwargs_json=json_text(body.chat_template_kwargs or None),
    )
    return Question(
        request=request,
        stream=bool(body.stream),
        hides_reasoning=body.include_reasoning is False,
        field_names=_FIELD_NAMES | structure_names(body),
        details=_repeated_fields(body),
    ).checked(options)


def _repeated_fields(body: schema.ResponsesRequest) -> dict[str, Encoded]:
    """Those of the request that a response has too."""
    given = body.model_dump(include=set(_REPEATED), by_alias=True, exclude_unset=True, exclude_none=True)
    return {name: Encoded(to_json(given.get(name, _DEFAULTS.get(name)))) for name in _REPEATED}


def _json_schema(text: schema.Text | None) -> str | None:
    if text is None or text.format is None:
        return None
    kind, given = text.format.type, text.format.schema_
    if (kind == "json_schema") != (given is not None):
        raise InvalidRequest("text.format must have a schema if, and only if, its type is json_schema.", "text.format")
    return ANY_OBJECT if kind == "json_object" else json_text(given)


def _tool_fields(body: schema.ResponsesRequest) -> Json:
    tools, choice = body.tools or [], body.tool_choice
    fields: Json = {"parallel_tool_calls": body.parallel_tool_calls}
    if isinstance(choice, schema.AllowedTools):
        allowed = {tool.name for tool in choice.tools}
        tools = [tool for tool in tools if tool.name in allowed]
        if len(tools) < len(allowed):
            raise InvalidRequest("tool_choice names a tool that is not in tools.", "tool_choice")
        fields["tool_choice"] = choice.mode
    elif isinstance(choice, schema.NamedTool):
        fields["tool_name"] = choice.name
    else:
        fields["tool_choice"] = choice
    return fields | {"tools": list(map(_tool, tools))}


def _tool(tool: schema.Tool) -> pb.Tool:
    parameters = json_text(tool.parameters)
    return pb.Tool(name=tool.name, description=tool.description, parameters_json=parameters, strict=tool.strict)


def _messages(body: schema.ResponsesRequest) -> list[pb.Message]:
    messages = [pb.Message(role="system", content=body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, pb.Message(role="user", content=body.input)]
    for item in body.input:
        if isinstance(item, schema.FunctionCallOutput):
            parts = _parts(item.output)
            messages.append(pb.Message(role="tool", tool_call_id=item.call_id, name=item.name, parts=parts))
        elif isinstance(item, schema.Message) and item.role != "assistant":
            messages.append(pb.Message(role=item.role, parts=_parts(item.content)))
        else:
            _add_to_turn(messages, item)
    return messages


def _add_to_turn(messages: list[pb.Message], item: schema.Message | schema.Thought | schema.FunctionCall) -> None:
    """An assistant's reasoning, text and calls are items of their own here, and one message to a chat template."""
    if not messages or messages[-1].role != "assistant":
        messages.append(pb.Message(role="assistant"))
    turn = messages[-1]
    if isinstance(item, schema.FunctionCall):
        turn.tool_calls.add(id=item.call_id, name=item.name, arguments_json=item.arguments)
    elif isinstance(item, schema.Message):
        turn.parts.extend(_parts(item.content))
    else:
        texts = [turn.reasoning, *(part.text for part in item.content or item.summary or ())]
        turn.reasoning = "\n".join(filter(None, texts))


def _parts(content: str | Sequence[schema.TextPart | schema.RefusalPart | schema.ImagePart]) -> list[pb.Part]:
    return [pb.Part(text=content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: schema.TextPart | schema.RefusalPart | schema.ImagePart) -> pb.Part:
    if isinstance(part, schema.ImagePart):
        if not part.image_url:
            raise InvalidRequest("An input_image has no image_url.", "input")
        return pb.Part(image_url=part.image_url)
    return pb.Part(text=part.text if isinstance(part, schema.TextPart) else part.refusal)
