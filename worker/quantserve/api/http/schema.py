"""The JSON of requests. It checks types; `api.limits` checks values, for gRPC too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from quantserve.sampling import CHOICES, MAX_TOKENS, PARAMETERS, PRIORITY, SEED, Parameter

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
# JSON has one kind of number, so a setting may come as 40.0.
Whole = BeforeValidator(lambda value: int(value) if type(value) is float and value.is_integer() else value)
Json = dict[str, Any]


def _bounds(parameter: Parameter) -> Any:
    """Whole numbers are bounded here already, because the proto's fields cannot hold every one."""
    return Field(ge=parameter.least, lt=parameter.most + 1)


def _optional_field(parameter: Parameter) -> Any:
    if parameter.kind is int:
        return Annotated[int, _bounds(parameter), Whole] | None, None
    return float | None, None


class Object(BaseModel):
    """It keeps the fields that it does not declare, for `extras` to sort the harmless from the unsupported."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True, extra="allow")


class ContentPart(Object):
    pass


class TextPart(ContentPart):
    type: Literal["text"]
    text: str


class RefusalPart(ContentPart):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Object):
    url: str


class ImagePart(ContentPart):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(Object):
    name: str
    arguments: str | Json | None = None


class ToolCall(Object):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Object):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Object):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Object):
    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Object):
    include_usage: bool | None = None


class Body(Object):
    model: str | None = None


class ConversationBody(Body):
    tools: Items[Tool] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None


if TYPE_CHECKING:
    SamplingBody = Body
else:
    _FIELDS = {name: _optional_field(parameter) for name, parameter in PARAMETERS.items()}
    SamplingBody = create_model("SamplingBody", __base__=Body, **_FIELDS)


class GenerationBody(SamplingBody):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Annotated[int, _bounds(MAX_TOKENS), Whole] | None = None
    max_completion_tokens: Annotated[int, _bounds(MAX_TOKENS), Whole] | None = None
    n: Annotated[int, _bounds(CHOICES), Whole] | None = None
    seed: Annotated[int, _bounds(SEED), Whole] | None = None
    priority: Annotated[int, _bounds(PRIORITY), Whole] | None = None
    logit_bias: Annotated[dict[str, Any], Field(description="Biases from -100 to 100, by token id.")] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[Count] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None


class ChatRequest(GenerationBody, ConversationBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None


class CompletionRequest(GenerationBody):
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
