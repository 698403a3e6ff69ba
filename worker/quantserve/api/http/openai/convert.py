"""From OpenAI's JSON to the proto's messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from quantserve.api.http.answering import Question
from quantserve.api.http.bodies import json_text, parse
from quantserve.api.http.generation import ANY_OBJECT, generation_fields, same_fields, structure_names
from quantserve.api.http.openai import schema
from quantserve.api.http.openai.replies import Details
from quantserve.api.limits import check_answer_size, check_counts, check_input
from quantserve.api.options import ServerOptions
from quantserve.api.packed import Received, pack_if_large
from quantserve.errors import InvalidRequest
from quantserve.sampling import LOGPROBS
from quantserve_proto import inference_pb2 as pb


def read_chat(raw: bytes, options: ServerOptions) -> Question:
    body = parse(schema.ChatRequest, raw, options)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    LOGPROBS.check_for_api("top_logprobs", body.top_logprobs or 0)
    choice = body.tool_choice
    if isinstance(choice, schema.Tool):
        _check_named_tool(choice.function, body.tools or [])
    request = pb.GenerateRequest(
        **_generation(body),
        **_conversation(body, body.messages),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tool_choice=choice if isinstance(choice, str) else None,
        tool_name=choice.function.name if isinstance(choice, schema.Tool) else None,
        parallel_tool_calls=body.parallel_tool_calls,
        thinking_token_budget=body.budget(),
    )
    return _question(body, request, hides_reasoning=body.include_reasoning is False).checked(options)


def _check_named_tool(named: schema.Function, tools: list[schema.Tool]) -> None:
    """Some clients repeat the whole tool in tool_choice. Only the one in `tools` counts."""
    if not named.name:
        raise InvalidRequest("tool_choice names no tool.", "tool_choice")
    for listed in (tool.function for tool in tools if tool.function.name == named.name):
        for field in ("description", "parameters"):
            if getattr(named, field) not in (None, getattr(listed, field)):
                raise InvalidRequest(f"tool_choice.function.{field} differs from the tool's in tools.", "tool_choice")


def read_completion(raw: bytes, options: ServerOptions) -> Question:
    body = parse(schema.CompletionRequest, raw, options)
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts: Any = [body.prompt] if is_one else body.prompt
    check_answer_size(pb.GenerateRequest(n=body.n), options, len(prompts))
    if not all(prompts):
        raise InvalidRequest("The prompt is empty.", "prompt")
    request, *more = (pb.GenerateRequest(**{"prompt" if isinstance(p, str) else "token_ids": p}) for p in prompts)
    request.MergeFrom(pb.GenerateRequest(**_generation(body), logprobs=body.logprobs, echo=body.echo))
    return _question(body, request, more).checked(options)


def read_tokenize(raw: bytes, options: ServerOptions) -> Received[pb.TokenizeRequest]:
    body = parse(schema.TokenizeRequest, raw, options)
    if body.prompt is None and not body.messages:
        raise InvalidRequest("Give prompt or messages.", "prompt")
    fields = same_fields(body, "model", "prompt", "add_special_tokens")
    request = pb.TokenizeRequest(**fields, **_conversation(body, body.messages or []))
    check_input(request, options)
    return pack_if_large(request)


def read_detokenize(raw: bytes, options: ServerOptions) -> pb.DetokenizeRequest:
    body = parse(schema.DetokenizeRequest, raw, options)
    request = pb.DetokenizeRequest(model=body.model, token_ids=body.tokens)
    check_counts(request)
    return request


def _question(
    body: schema.ChoicesBody,
    request: pb.GenerateRequest,
    more_prompts: Sequence[pb.GenerateRequest] = (),
    hides_reasoning: bool = False,
) -> Question:
    return Question(
        request=request,
        more_prompts=more_prompts,
        stream=bool(body.stream),
        hides_reasoning=hides_reasoning,
        field_names=structure_names(body),
        details=Details(
            include_usage=bool(body.stream_options and body.stream_options.include_usage),
            token_ids=bool(body.return_token_ids),
            tokens_as_ids=bool(body.return_tokens_as_token_ids),
        ),
    )


def _generation(body: schema.ChoicesBody) -> dict[str, Any]:
    fields = generation_fields(body, _json_schema(body.response_format))
    return fields | {"n": body.n, "max_tokens": body.max_completion_tokens or body.max_tokens}


def _json_schema(response_format: schema.ResponseFormat | None) -> str | None:
    if response_format is None:
        return None
    has_schema = response_format.json_schema is not None and response_format.json_schema.schema_ is not None
    if has_schema and response_format.type != "json_schema":
        raise InvalidRequest(f"To give a schema, response_format must be {schema.SCHEMA_EXAMPLE}.", "response_format")
    if response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return ANY_OBJECT
    if response_format.json_schema is None:
        raise InvalidRequest("response_format of type json_schema needs json_schema.", "response_format")
    return json_text(response_format.json_schema.schema_) or ANY_OBJECT


def _conversation(body: schema.ConversationBody, messages: list[schema.Message]) -> dict[str, Any]:
    tools = [
        pb.Tool(
            name=each.name, description=each.description, parameters_json=json_text(each.parameters), strict=each.strict
        )
        for each in (tool.function for tool in body.tools or ())
    ]
    variables = body.chat_template_kwargs or {}
    if body.documents:
        if variables.get("documents"):
            raise InvalidRequest("documents is in chat_template_kwargs too. Give it once.", "documents")
        variables = variables | {"documents": body.documents}
    return {
        "messages": [_message(message, index) for index, message in enumerate(messages)],
        "tools": tools,
        "chat_template_kwargs_json": json_text(variables or None),
        **same_fields(body, "add_generation_prompt", "continue_final_message", "reasoning_effort"),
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
        text = arguments if isinstance(arguments, str) else json_text(arguments)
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
