"""OpenAI's chat completions and completions, and vLLM's routes beside them. Responses share its error body."""

from __future__ import annotations

from quantserve.api.errors import ApiError
from quantserve.api.http.framing import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
