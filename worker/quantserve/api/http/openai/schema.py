"""The JSON of OpenAI's requests."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from quantserve.api.http.bodies import CACHE_HINTS, Body, ByType, Count, Items, Object, Whole, bounds
from quantserve.api.http.framing import Json
from quantserve.api.http.generation import GenerationBody, ReasoningBody
from quantserve.api.http.openai.tool_results import with_plain_result
from quantserve.errors import InvalidRequest
from quantserve.sampling import CHOICES, MAX_TOKENS

SCHEMA_EXAMPLE = '{"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}}'


class ContentPart(Object):
    ignored = ("id", "index", "uuid", "annotations", *CACHE_HINTS)


class TextPart(ContentPart):
    type: Literal["text"]
    text: str


class RefusalPart(ContentPart):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Object):
    ignored = ("detail",)

    url: str


class ImagePart(ContentPart):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(Object):
    ignored = ("parsed_arguments",)

    name: str
    arguments: str | Json | None = None


class ToolCall(Object):
    ignored = ("index", "provider_specific_fields", *CACHE_HINTS)

    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Message(Object):
    # Clients send back the messages that they got, with what their library added.
    ignored = (
        *("id", "index", "type", "status", "timestamp", "metadata"),
        *("parsed", "annotations", "provider_specific_fields", *CACHE_HINTS),
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart | RefusalPart, ByType]] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    _plain_result = model_validator(mode="before")(with_plain_result)


class Function(Object):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Object):
    ignored = CACHE_HINTS

    type: Literal["function"] = "function"
    function: Function


class FormatPart(Object):
    def unsupported(self, path: str, name: str) -> InvalidRequest:
        remedy = f"To give a schema, response_format must be {SCHEMA_EXAMPLE}."
        message = f"The parameter {path}{name} is not supported. {remedy}"
        return InvalidRequest(message, "response_format", "unsupported_parameter")


class JsonSchema(FormatPart):
    ignored = ("name", "title", "description", "strict")

    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(FormatPart):
    ignored = ("strict",)

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Object):
    ignored = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool | None = None


class ConversationBody(Body):
    tools: Items[Tool] | None = None
    documents: Items[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None


class ChoicesBody(GenerationBody):
    stream_options: StreamOptions | None = None
    max_tokens: Annotated[int, bounds(MAX_TOKENS), Whole] | None = None
    max_completion_tokens: Annotated[int, bounds(MAX_TOKENS), Whole] | None = None
    n: Annotated[int, bounds(CHOICES), Whole] | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class ChatRequest(ChoicesBody, ConversationBody, ReasoningBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None


class CompletionRequest(ChoicesBody):
    prompt: str | Items[Count] | Items[str] | Items[Items[Count]]
    max_tokens: Annotated[Count, Whole] | None = 16
    logprobs: Annotated[Count | None, BeforeValidator(lambda value: None if value is False else value)] = None
    echo: bool | None = None


class TokenizeRequest(ConversationBody):
    prompt: str | None = None
    messages: Items[Message] | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(Body):
    tokens: Items[Count]
