"""From Anthropic's JSON to the proto's messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from quantserve.api.errors import renaming
from quantserve.api.http.answering import Question
from quantserve.api.http.anthropic import schema
from quantserve.api.http.bodies import json_text, parse
from quantserve.api.http.framing import Json
from quantserve.api.http.generation import generation_fields, structure_names
from quantserve.api.limits import THINKING_SWITCHES, check_input
from quantserve.api.options import ServerOptions
from quantserve.api.packed import Received, pack_if_large
from quantserve.errors import InvalidRequest
from quantserve_proto import inference_pb2 as pb

FIELD_NAMES = {
    "messages": "messages",  # without the index, which counts the proto's messages
    "stop": "stop_sequences",
    "return_stop_string": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "thinking_token_budget": "thinking.budget_tokens",
    "continue_final_message": "messages",
}
# Claude Code's first system block. It is meant for billing, and differs each time, so no prefix would ever be cached.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*\s*")


def read_message(raw: bytes, options: ServerOptions) -> Question:
    body = parse(schema.MessagesRequest, raw, options)
    thinking = body.thinking or schema.Thinking(type="adaptive")
    request = pb.GenerateRequest(
        **generation_fields(body, _json_schema(body)),
        **_conversation(body),
        **_tool_choice(body.tool_choice),
        max_tokens=body.max_tokens,
        thinking_token_budget=thinking.budget_tokens,
    )
    request.stop.extend(body.stop_sequences or ())
    request.return_stop_string = bool(request.stop)
    return Question(
        request=request,
        stream=bool(body.stream),
        hides_reasoning=thinking.display == "omitted",
        field_names=FIELD_NAMES | structure_names(body),
    ).checked(options)


def read_count(raw: bytes, options: ServerOptions) -> Received[pb.TokenizeRequest]:
    body = parse(schema.CountTokensRequest, raw, options)
    request = pb.TokenizeRequest(model=body.model, **_conversation(body))
    with renaming(FIELD_NAMES):
        check_input(request, options)
    return pack_if_large(request)


def _json_schema(body: schema.MessagesRequest) -> str | None:
    given = body.output_config.format if body.output_config else None
    if given and body.output_format:
        raise InvalidRequest("Give output_config.format or output_format, not both.", "output_format")
    given = given or body.output_format
    return json_text(given.schema_) if given else None


def _tool_choice(choice: schema.ToolChoice | None) -> Json:
    if choice is None:
        return {}
    if (choice.type == "tool") != bool(choice.name):
        raise InvalidRequest("tool_choice must have a name if, and only if, its type is tool.", "tool_choice")
    return {
        "tool_choice": {"any": "required", "none": "none"}.get(choice.type),
        "tool_name": choice.name,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _conversation(body: schema.CountTokensRequest) -> Json:
    messages = list(_messages(body))
    final = messages[-1]
    variables = body.chat_template_kwargs or {}
    effort = body.output_config.effort if body.output_config else None
    if body.thinking and body.thinking.type == "disabled":
        effort = "none"
    elif body.thinking:
        variables = dict.fromkeys(THINKING_SWITCHES, True) | variables
    return {
        "messages": messages,
        "tools": list(map(_tool, body.tools or ())),
        "chat_template_kwargs_json": json_text(variables or None),
        "reasoning_effort": effort,
        "continue_final_message": final.role == "assistant" and not final.tool_calls,  # a prefilled answer
    }


def _tool(tool: schema.Tool) -> pb.Tool:
    parameters = json_text(tool.input_schema)
    return pb.Tool(name=tool.name, description=tool.description, parameters_json=parameters, strict=tool.strict)


def _messages(body: schema.CountTokensRequest) -> Iterator[pb.Message]:
    """As in Anthropic's API, messages in a row that have one role are one turn."""
    system = [block.text for block in _blocks(body.system or [])]
    if system := [text for text in system if not _BILLING_HEADER.fullmatch(text)]:
        yield pb.Message(role="system", parts=[pb.Part(text=text) for text in system])
    for role, messages in groupby(body.messages, lambda message: message.role):
        blocks = [block for message in messages for block in _blocks(message.content)]
        if role == "assistant":
            yield _assistants_turn(blocks)
        else:
            yield from _others_turn(role, blocks)


def _blocks(content: str | Sequence[schema.AnyBlock]) -> list[Any]:
    return [schema.Text(type="text", text=content)] if isinstance(content, str) else list(content)


def _assistants_turn(blocks: Sequence[schema.AnyBlock]) -> pb.Message:
    thoughts = [block.thinking for block in blocks if isinstance(block, schema.Thought)]
    turn = pb.Message(role="assistant", reasoning="\n".join(thoughts))
    for block in blocks:
        if isinstance(block, schema.ToolUse):
            turn.tool_calls.add(id=block.id, name=block.name, arguments_json=json_text(block.input))
        elif not isinstance(block, schema.Thought | schema.RedactedThought):
            turn.parts.append(_part(block, "assistant"))
    return turn


def _others_turn(role: str, blocks: Sequence[schema.AnyBlock]) -> Iterator[pb.Message]:
    """A chat template has each result as a message of its own, right after the calls."""
    results = [block for block in blocks if isinstance(block, schema.ToolResult)]
    yield from map(_result, results)
    parts = [_part(block, role) for block in blocks if not isinstance(block, schema.ToolResult)]
    if parts or not results:
        yield pb.Message(role=role, parts=parts)


def _result(result: schema.ToolResult) -> pb.Message:
    parts = [_part(block, "tool") for block in _blocks(result.content or [])]
    if result.is_error:
        parts.insert(0, pb.Part(text="Error:"))  # templates have no other way to say so
    return pb.Message(role="tool", tool_call_id=result.tool_use_id, parts=parts)


def _part(block: schema.AnyBlock, role: str) -> pb.Part:
    if isinstance(block, schema.Text):
        return pb.Part(text=block.text)
    if isinstance(block, schema.Document):
        return pb.Part(text="\n".join(filter(None, [block.title, block.context, block.source.data])))
    if not isinstance(block, schema.Image):
        raise InvalidRequest(f"A message of the role {role} may not have a {block.type} block.", "messages")
    if isinstance(block.source, schema.UrlSource):
        return pb.Part(image_url=block.source.url)
    return pb.Part(image_url=f"data:;base64,{block.source.data}")
