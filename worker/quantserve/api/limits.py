"""What a request may ask for. Both protocols come through here, before any backend sees it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NoReturn

from google.protobuf.message import Message
from pydantic_core import from_json

from quantserve.api.errors import ApiError
from quantserve.api.options import ServerOptions
from quantserve.errors import InvalidRequest
from quantserve.sampling import LOGIT_BIAS, LOGPROBS, PARAMETERS
from quantserve_proto import inference_pb2 as pb

MAX_JSON_VALUES = 1 << 21
MAX_JSON_CONTAINERS = 1 << 17
MAX_LOGPROBS = 1 << 22  # that one request may have reported, alternatives included
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates read the one or the other
_MAX_EMBEDDED_VALUES = 1 << 18  # in JSON that the replica parses again, such as a call's arguments
_MAX_PARTS = 1 << 15  # of all messages, their calls included
_MAX_GRAMMAR_BYTES = 1 << 16
_MAX_WORD_CHARACTERS = 1024
_MAX_NAME_CHARACTERS = 4096
_MOST = {
    "stop": 64,
    "stop_token_ids": 1024,
    "bad_words": 1024,
    "logit_bias": 8192,
    "allowed_token_ids": 1 << 18,
    "choice": 1 << 15,
    "tools": 1024,
    "messages": 16384,
    "token_ids": MAX_JSON_VALUES,
}
_CHAT_ONLY = ("tools", "tool_name", "chat_template_kwargs_json", "continue_final_message", "reasoning_effort")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise too_large(limit)


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request is larger than {limit} bytes (--max-body-bytes).", code="request_too_large")


def check_json_shape(
    text: bytes, options: ServerOptions, param: str | None = None, max_values: int = MAX_JSON_VALUES
) -> None:
    """Refuse JSON that would be costly to parse, without parsing it."""
    structure, strings = _STRING.subn(b"", text, count=max_values // 2)
    brackets = structure.translate(None, _ALL_BUT_BRACKETS)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets[: 2 * MAX_JSON_CONTAINERS])
    if max(depths, default=0) > options.max_json_depth:
        _refuse(f"The JSON is nested more than {options.max_json_depth} deep (--max-json-depth).", param)
    if max(2 * strings, structure.count(b",")) >= max_values or len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise ApiError(413, "The JSON has too many values. Split the request.", code="request_too_large", param=param)


def check_generate(request: pb.GenerateRequest, options: ServerOptions) -> None:
    if bool(request.prompt) + bool(request.messages) + bool(request.token_ids) != 1:
        _refuse("Give exactly one of prompt, messages and token_ids, and not an empty one.", "prompt")
    _check_ranges(request)
    check_answer_size(request, options)
    check_input(request, options)
    _check_words(request)
    _check_structure(request, options)
    _check_tool_choice(request)
    if request.echo and request.messages:
        _refuse("echo needs a prompt, not messages.", "echo")
    if request.HasField("thinking_token_budget") and not request.messages:
        _refuse("thinking_token_budget needs messages.", "thinking_token_budget")


def _check_words(request: pb.GenerateRequest) -> None:
    for name, words in {"stop": request.stop, "bad_words": request.bad_words}.items():
        if any(len(word) > _MAX_WORD_CHARACTERS for word in words):
            _refuse(f"A string in {name} may have at most {_MAX_WORD_CHARACTERS} characters.", name)
    if len(request.cache_salt) > _MAX_WORD_CHARACTERS:
        _refuse(f"cache_salt may have at most {_MAX_WORD_CHARACTERS} characters.", "cache_salt")


def _check_structure(request: pb.GenerateRequest, options: ServerOptions) -> None:
    texts = {"regex": request.regex, "choice": "".join(request.choice), "grammar": request.grammar}
    given = [field.name for field, _ in request.ListFields() if field.name in texts]
    if not given:
        return
    name = given[0]
    if len(given) > 1 or request.json_schema:
        _refuse("Give only one of a JSON schema, a regex, a choice and a grammar.", name)
    if request.tools and request.tool_choice != "none":
        _refuse(f"A {name} leaves no room for tool calls. Set tool_choice to none, or leave one of them out.", name)
    if len(texts[name].encode()) > options.max_schema_bytes:
        _refuse(f"The {name} takes more than {options.max_schema_bytes} bytes (--max-schema-bytes).", name)
    if len(request.grammar.encode()) > _MAX_GRAMMAR_BYTES:
        _refuse(f"A grammar may take at most {_MAX_GRAMMAR_BYTES} bytes.", name)


def _check_tool_choice(request: pb.GenerateRequest) -> None:
    if request.tool_choice not in ("", "auto", "none", "required"):
        _refuse("tool_choice must be auto, none or required.", "tool_choice")
    if request.tool_choice == "required" and not request.tools:
        _refuse("tool_choice is required, but there are no tools.", "tool_choice")
    if request.tool_choice == "none" and request.tool_name:
        _refuse("tool_choice is none, but tool_name asks for a call.", "tool_choice")
    if request.tool_name and all(tool.name != request.tool_name for tool in request.tools):
        _refuse("tool_choice names a tool that is not in tools.", "tool_choice")


def _check_ranges(request: pb.GenerateRequest) -> None:
    for name, parameter in (PARAMETERS | {"logprobs": LOGPROBS}).items():
        if request.HasField(name):  # type: ignore[arg-type]
            parameter.check_for_api(name, getattr(request, name))
    for bias in request.logit_bias.values():
        if not LOGIT_BIAS.least <= bias <= LOGIT_BIAS.most:
            _refuse(f"logit_bias values must be from {LOGIT_BIAS.least} to {LOGIT_BIAS.most}.", "logit_bias")
    if request.HasField("max_tokens") and request.min_tokens > request.max_tokens:
        _refuse("min_tokens may not be more than max_tokens.", "min_tokens")
    if request.HasField("truncate_prompt_tokens") and (kept := request.truncate_prompt_tokens) < 1 and kept != -1:
        _refuse("truncate_prompt_tokens must be 1 or more, or -1 for as many as fit.", "truncate_prompt_tokens")
    if request.truncation_side not in ("", "left", "right"):
        _refuse("truncation_side must be left or right.", "truncation_side")


def check_answer_size(request: pb.GenerateRequest, options: ServerOptions, prompts: int = 1) -> None:
    choices = prompts * (request.n if request.HasField("n") else 1)
    if not 1 <= choices <= options.max_n:
        _refuse(f"n times the number of prompts must be from 1 to {options.max_n} (--max-n).", "n")
    if request.HasField("logprobs") and choices * request.max_tokens * (request.logprobs + 1) > MAX_LOGPROBS:
        remedy = "Lower n, max_tokens or the number of alternatives."
        _refuse(f"A request may ask for at most {MAX_LOGPROBS} log-probabilities. {remedy}", "logprobs")


def check_counts(request: Message) -> None:
    for name, most in _MOST.items():
        if len(getattr(request, name, ())) > most:
            _refuse(f"{name} may have at most {most} entries.", name)


def check_input(request: pb.GenerateRequest | pb.TokenizeRequest, options: ServerOptions) -> None:
    """Check the fields that make up a prompt."""
    if request.prompt and request.messages:
        _refuse("Give prompt or messages, not both.", "prompt")
    if len(request.model) > _MAX_NAME_CHARACTERS:
        _refuse("model is too long to be a model's name.", "model")
    check_counts(request)
    for name in _CHAT_ONLY:
        if getattr(request, name, None) and not request.messages:
            _refuse(f"{name} needs messages.", name)
    if request.reasoning_effort not in ("", *EFFORTS):
        _refuse(f"reasoning_effort must be one of {', '.join(EFFORTS)}.", "reasoning_effort")
    if request.continue_final_message:
        _check_continuing(request)
    _check_messages(request.messages, options)
    _check_object(request.chat_template_kwargs_json, options, "chat_template_kwargs")
    _check_schemas(getattr(request, "json_schema", ""), request.tools, options)


def _check_continuing(request: pb.GenerateRequest | pb.TokenizeRequest) -> None:
    if request.add_generation_prompt:
        _refuse("continue_final_message and add_generation_prompt cannot both be true.", "continue_final_message")
    final = request.messages[-1]
    ends_in_image = bool(final.parts) and final.parts[-1].HasField("image_url")
    if final.role not in ("assistant", "user") or final.tool_calls or ends_in_image:
        _refuse("Only an assistant's or a user's message that ends in text can be continued.", "continue_final_message")


def _check_messages(messages: Sequence[pb.Message], options: ServerOptions) -> None:
    if sum(len(message.parts) + len(message.tool_calls) for message in messages) > _MAX_PARTS:
        _refuse(f"The messages may have at most {_MAX_PARTS} parts and calls in all.", "messages")
    for index, message in enumerate(messages):
        param = f"messages[{index}]"
        if message.role not in _ROLES:
            _refuse(f"{param}.role must be one of {', '.join(_ROLES)}.", f"{param}.role")
        if message.content and message.parts:
            _refuse(f"{param} has both content and parts.", param)
        if message.role not in ("user", "tool") and any(part.HasField("image_url") for part in message.parts):
            _refuse("Only a user's message or a tool's result may have an image.", param)
        for name in ("reasoning", "tool_calls"):
            if message.role != "assistant" and getattr(message, name):
                _refuse(f"Only an assistant's message may have {name}.", f"{param}.{name}")
        for call in message.tool_calls:
            check_json_shape(call.arguments_json.encode(), options, f"{param}.tool_calls", _MAX_EMBEDDED_VALUES)


def _check_schemas(schema: str, tools: Sequence[pb.Tool], options: ServerOptions) -> None:
    tool_bytes = sum(len(tool.parameters_json.encode()) for tool in tools)
    if len(schema.encode()) + tool_bytes > options.max_schema_bytes:
        message = f"The schemas take more than {options.max_schema_bytes} bytes (--max-schema-bytes)."
        _refuse(message, "tools" if tool_bytes > len(schema) else "response_format")
    _check_object(schema, options, "response_format")
    for index, tool in enumerate(tools):
        if not _TOOL_NAME.fullmatch(tool.name):
            _refuse("A tool's name must be 1 to 128 letters, digits or any of _ . : / -", f"tools[{index}]")
        _check_object(tool.parameters_json, options, f"tools[{index}]")
    if len({tool.name for tool in tools}) < len(tools):
        _refuse("Two tools have the same name.", "tools")


def _check_object(text: str, options: ServerOptions, param: str) -> None:
    if not text:
        return
    check_json_shape(text.encode(), options, param, _MAX_EMBEDDED_VALUES)
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        _refuse(f"{param} is not valid JSON: {error}.", param)
    if not isinstance(value, dict):
        _refuse(f"{param} must be a JSON object.", param)


def _refuse(message: str, param: str | None) -> NoReturn:
    raise InvalidRequest(message, param) from None
