"""The JSON of a request to /v1/responses."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from quantserve.api.http.bodies import CACHE_HINTS, ByType, Items, Object, Whole, bounds, only_tools_of_type
from quantserve.api.http.framing import Json
from quantserve.api.http.generation import GenerationBody, ReasoningBody
from quantserve.sampling import MAX_TOKENS

STATELESS = "This server stores no responses: send the whole conversation in input, with the earlier output items."
NO_LOGPROBS = "For log-probabilities, use /v1/chat/completions."


class Part(Object):
    ignored = ("id", "index", "annotations", "logprobs", "parsed", "detail", *CACHE_HINTS)
    remedies = {"file_id": "This server stores no files: send a data URL in image_url."}  # noqa: RUF012


class TextPart(Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Part):
    type: Literal["input_image"]
    image_url: str | None = None


Content = str | Items[Annotated[TextPart | RefusalPart | ImagePart, ByType]]


class Item(Object):
    ignored = ("id", "status", "phase", "parsed_arguments", "encrypted_content")


class Message(Item):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Thought(Item):
    type: Literal["reasoning"]
    summary: Items[TextPart] | None = None
    content: Items[TextPart] | None = None


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutput(Item):
    type: Literal["function_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: Content


def _item_type(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


AnyItem = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Thought, Tag("reasoning")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionCallOutput, Tag("function_call_output")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="An item's type must be message, reasoning, function_call or function_call_output. "
        "This server has no hosted tools, and stores no items to refer to",
    ),
]


class Tool(Object):
    ignored = CACHE_HINTS
    remedies = {"function": "Put its name and parameters in the tool itself."}  # noqa: RUF012

    type: Annotated[str, only_tools_of_type("function")]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedTool(Object):
    type: Literal["function"]
    name: Annotated[str, Field(min_length=1)]


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class Format(Object):
    ignored = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")


class Text(Object):
    format: Format | None = None


class Reasoning(Object):
    ignored = ("summary", "generate_summary")

    effort: str | None = None


class ResponsesRequest(GenerationBody, ReasoningBody):
    ignored = (*GenerationBody.ignored, "stream_options", "max_tool_calls", "client_metadata")
    remedies = GenerationBody.remedies | {
        **dict.fromkeys(("previous_response_id", "conversation"), STATELESS),
        "background": "This server stores no responses: wait for the answer, or stream it.",
        "prompt": "This server stores no prompts: send its text in instructions.",
        "top_logprobs": NO_LOGPROBS,
        "messages": "Send them in input.",
        "max_tokens": "Use max_output_tokens.",
        "response_format": "Use text.format.",
    }

    input: Annotated[str | Items[AnyItem], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, bounds(MAX_TOKENS), Whole] | None = None
    tools: Items[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Annotated[NamedTool | AllowedTools, ByType] | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: Items[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None  # a prompt that is too long is refused either way
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None
