"""What a request may ask for. Both protocols come through here, before any backend sees it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NoReturn

from pydantic_core import from_json

from quantserve.api.errors import ApiError
from quantserve.api.options import ServerOptions
from quantserve.errors import InvalidRequest
from quantserve.sampling import LOGIT_BIAS, LOGPROBS, PARAMETERS
from quantserve_proto import inference_pb2 as pb

MAX_JSON_VALUES = 1 << 21
MAX_JSON_CONTAINERS = 1 << 17
_MAX_STOP_CHARACTERS = 1024
_MAX_NAME_CHARACTERS = 4096
_MOST = {"stop": 64, "stop_token_ids": 1024, "logit_bias": 8192, "tools": 1024, "messages": 16384}
_CHAT_ONLY = ("tools", "tool_name", "chat_template_kwargs_json")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The request is larger than {limit} bytes (--max-body-bytes).", code="request_too_large")


def check_json_shape(text: bytes, options: ServerOptions, param: str | None = None) -> None:
    """Refuse JSON that would be costly to parse, without parsing it."""
    structure, strings = _STRING.subn(b"", text, count=MAX_JSON_VALUES // 2)
    brackets = structure.translate(None, _ALL_BUT_BRACKETS)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets[: 2 * MAX_JSON_CONTAINERS])
    if max(depths, default=0) > options.max_json_depth:
        _refuse(f"The JSON is nested more than {options.max_json_depth} deep (--max-json-depth).", param)
    if max(2 * strings, structure.count(b",")) >= MAX_JSON_VALUES or len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise ApiError(413, "The JSON has too many values. Split the request.", code="request_too_large", param=param)


def check_generate(request: pb.GenerateRequest, options: ServerOptions) -> None:
    if bool(request.prompt) + bool(request.messages) + bool(request.token_ids) != 1:
        _refuse("Give exactly one of prompt, messages and token_ids, and not an empty one.", "prompt")
    _check_ranges(request)
    check_choice_count(request.n if request.HasField("n") else 1, options)
    check_input(request, options)
    if any(len(stop) > _MAX_STOP_CHARACTERS for stop in request.stop):
        _refuse(f"A stop string may have at most {_MAX_STOP_CHARACTERS} characters.", "stop")
    if request.echo and request.messages:
        _refuse("echo needs a prompt, not messages.", "echo")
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


def check_choice_count(choices: int, options: ServerOptions) -> None:
    if not 1 <= choices <= options.max_n:
        _refuse(f"n times the number of prompts must be from 1 to {options.max_n} (--max-n).", "n")


def check_input(request: pb.GenerateRequest | pb.TokenizeRequest, options: ServerOptions) -> None:
    """Check the fields that make up a prompt."""
    if request.prompt and request.messages:
        _refuse("Give prompt or messages, not both.", "prompt")
    if len(request.model) > _MAX_NAME_CHARACTERS:
        _refuse("model is too long to be a model's name.", "model")
    for name, most in _MOST.items():
        if len(getattr(request, name, ())) > most:
            _refuse(f"{name} may have at most {most} entries.", name)
    for name in _CHAT_ONLY:
        if getattr(request, name, None) and not request.messages:
            _refuse(f"{name} needs messages.", name)
    _check_messages(request.messages, options)
    _check_object(request.chat_template_kwargs_json, options, "chat_template_kwargs")
    _check_schemas(getattr(request, "json_schema", ""), request.tools, options)


def _check_messages(messages: Sequence[pb.Message], options: ServerOptions) -> None:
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
            check_json_shape(call.arguments_json.encode(), options, f"{param}.tool_calls")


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
    check_json_shape(text.encode(), options, param)
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        _refuse(f"{param} is not valid JSON: {error}.", param)
    if not isinstance(value, dict):
        _refuse(f"{param} must be a JSON object.", param)


def _refuse(message: str, param: str | None) -> NoReturn:
    raise InvalidRequest(message, param) from None
