"""Anthropic's Messages API."""

from __future__ import annotations

import re

from starlette.datastructures import Headers
from starlette.types import Scope

from quantserve.api.errors import ApiError
from quantserve.api.http.framing import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# A replica's refusal reaches the gateway only as text.
_LENGTHS = re.compile(r"is (\d+) tokens, but the prompt has (\d+) and the answer may take (\d+)")


def is_spoken(scope: Scope) -> bool:
    """Both APIs have /v1/models, where only a header tells their clients apart."""
    if scope["path"].startswith("/v1/models"):
        return "anthropic-version" in Headers(scope=scope)
    return scope["path"].startswith("/v1/messages")


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    described: Json = {"type": kind, "message": str(error)}
    if error.code == "context_length_exceeded":
        described["message"] = _too_long(str(error))
    if error.param == "thread":
        described["details"] = {"error_code": "thread_unsupported_request"}  # the SDK then sends the whole history
    return {"type": "error", "error": described}


def _too_long(message: str) -> str:
    """Agents go by Anthropic's own words, to shorten their history or else to lower max_tokens."""
    lengths = _LENGTHS.search(message)
    if lengths is None:
        return f"prompt is too long: {message}"
    context, prompt, answer = map(int, lengths.groups())
    if prompt >= context:
        return f"prompt is too long: {prompt} tokens > {context - 1} maximum. {message}"
    return f"input length and `max_tokens` exceed context limit: {prompt} + {answer} > {context}. {message}"
