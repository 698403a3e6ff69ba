"""The JSON of requests to /v1/messages."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from quantserve.api.http.bodies import Body, ByType, Count, Items, Object, Whole, bounds, only_tools_of_type
from quantserve.api.http.framing import Json
from quantserve.api.http.generation import GenerationBody
from quantserve.sampling import MAX_TOKENS


class Block(Object):
    ignored: ClassVar[tuple[str, ...]] = ("cache_control", "signature", "parsed_output")


class Text(Block):
    type: Literal["text"]
    text: str


class Base64Source(Object):
    ignored = ("media_type",)  # the file itself says what it is

    type: Literal["base64"]
    data: str


class UrlSource(Object):
    type: Literal["url"]
    url: str


class Image(Block):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ByType]


class TextSource(Object):
    ignored = ("media_type",)

    type: Literal["text"]
    data: str


class Document(Block):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None


class Thought(Block):
    type: Literal["thinking"]
    thinking: str


class RedactedThought(Block):
    """From a history that began with one of Anthropic's models. Nobody else can read it."""

    ignored = (*Block.ignored, "data")

    type: Literal["redacted_thinking"]


class ToolUse(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


Shown = Text | Image | Document


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Shown, ByType]] | None = None
    is_error: bool | None = None


AnyBlock = Shown | Thought | RedactedThought | ToolUse | ToolResult


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[AnyBlock, ByType]]


class Tool(Object):
    ignored = ("cache_control", "eager_input_streaming")

    type: Annotated[str | None, only_tools_of_type("custom")] = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[Count, Whole] | None = None
    display: Literal["summarized", "omitted"] | None = None


class Format(Object):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: Format | None = None


class CountTokensRequest(Body):
    ignored = (*Body.ignored, "inference_geo", "speed")

    messages: Annotated[Items[Message], Field(min_length=1)]
    system: str | Items[Text] | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # its name while it was in beta
    chat_template_kwargs: Json | None = None


class MessagesRequest(CountTokensRequest, GenerationBody):
    remedies = GenerationBody.remedies | {"thread": "This server stores no conversations: send all of the messages."}

    max_tokens: Annotated[int, bounds(MAX_TOKENS), Whole]
    stop_sequences: Items[str] | None = None
