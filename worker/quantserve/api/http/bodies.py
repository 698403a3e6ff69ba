"""Parsing a request's JSON, for every dialect. It checks types; `api.limits` checks values, for gRPC too."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from quantserve.api.http.extras import asks_for_nothing
from quantserve.api.http.framing import Json
from quantserve.api.limits import check_json_shape
from quantserve.api.options import ServerOptions
from quantserve.errors import InvalidRequest
from quantserve.sampling import Parameter

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
# JSON has one kind of number, so a setting may come as 40.0.
Whole = BeforeValidator(lambda value: int(value) if type(value) is float and value.is_integer() else value)
ByType = Field(discriminator="type")
Path = Sequence[str | int]

CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


def bounds(parameter: Parameter) -> Any:
    """Whole numbers are bounded here already, because the proto's fields cannot hold every one."""
    return Field(ge=parameter.least, lt=parameter.most + 1)


def only_tools_of_type(supported: str) -> AfterValidator:
    def check(kind: str | None) -> str | None:
        if kind in (None, supported):
            return kind
        message = "{kind} is not supported. This server has no hosted or built-in tools: give tools of type {supported}"
        raise PydanticCustomError("tool_type", message, {"kind": repr(kind)[:80], "supported": supported})

    return AfterValidator(check)


class Object(BaseModel):
    """A field that it does not declare is refused, unless that carries no content or its value asks for nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True, extra="allow")

    ignored: ClassVar[tuple[str, ...]] = ()  # the fields that carry no content; docs/api.md lists them
    remedies: ClassVar[dict[str, str]] = {}  # for fields that we lack, where there is more to say than to leave it out

    def unsupported(self, path: str, name: str) -> InvalidRequest:
        remedy = self.remedies.get(name, "Leave it out.")
        field = path + name
        return InvalidRequest(f"The parameter {field} is not supported. {remedy}", field, "unsupported_parameter")


class Body(Object):
    ignored: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id", "session_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive"),
        *("stream_interval", "guided_decoding_backend", "cache_control"),
    )

    model: str | None = None


BodyT = TypeVar("BodyT", bound=Body)


def parse(kind: type[BodyT], raw: bytes, options: ServerOptions) -> BodyT:
    check_json_shape(raw, options)
    try:
        body = kind.model_validate_json(raw)
    except ValidationError as error:
        raise _explain(error, raw) from None
    _refuse_extras(body)
    return body


def json_text(value: Json | None) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _refuse_extras(value: Object, path: str = "") -> None:
    for name, extra in (value.model_extra or {}).items():
        if name not in value.ignored and not asks_for_nothing(name, extra):
            raise value.unsupported(path, name)
    for name, child in vars(value).items():
        if isinstance(child, Object):
            _refuse_extras(child, f"{path}{name}.")
        elif isinstance(child, list) and child and isinstance(child[0], Object):
            for index, item in enumerate(child):
                _refuse_extras(item, f"{path}{name}[{index}].")


def _explain(error: ValidationError, raw: bytes) -> InvalidRequest:
    # Of a union's failures, the one that got furthest is the one the client meant.
    fault = max(error.errors(include_url=False, include_input=False), key=lambda fault: len(fault["loc"]))
    try:
        value = json.loads(raw.decode(errors="surrogateescape"))  # unlike pydantic, it reads broken text
    except (ValueError, RecursionError):
        return _refusal([], fault["msg"])
    if fault["type"] != "json_invalid":
        return _refusal(_path_to(fault, value), fault["msg"])
    for path in _broken_texts(value, []):
        return _refusal(path, "It has half of a surrogate pair, or is not UTF-8. Cut text only between characters")
    return _refusal([], fault["msg"])


def _path_to(fault: ErrorDetails, value: Any) -> Path:
    """The fault's location also names the member of each union that it passes through."""
    path: list[str | int] = []
    for step in fault["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    if fault["type"] == "missing":
        path.append(fault["loc"][-1])
    return path


def _broken_texts(value: Any, path: Path) -> Iterator[Path]:
    own_texts = value if isinstance(value, dict) else [value]
    if any(isinstance(text, str) and _is_broken(text) for text in own_texts):
        yield path
    elif isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _broken_texts(child, [*path, step])


def _is_broken(text: str) -> bool:
    return text.encode(errors="replace").decode() != text


def _refusal(path: Path, cause: str) -> InvalidRequest:
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    cause = cause.encode(errors="backslashreplace").decode()
    return InvalidRequest(f"{param or 'The request body'}: {cause}.", param or None)
