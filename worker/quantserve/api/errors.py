"""One error type for both protocols: it keeps its meaning from a replica's gRPC to the gateway's HTTP."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from grpc import StatusCode
from grpc.aio import AioRpcError

from quantserve.errors import InvalidRequest, QuantServeError, RankFailure

log = logging.getLogger(__name__)

_GRPC_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
}
_STATUSES = {code: status for status, code in _GRPC_CODES.items() if status != 408}
_LONGEST_MESSAGE = 600  # characters; gRPC drops trailers over 8 KB, and messages may quote the request


class ApiError(QuantServeError):
    """`status` is the HTTP status. A 503 means that another replica, or a later try, may succeed."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "...")
        self.status = status
        self.code = code
        self.param = param and param[:100]
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self)), vars(self)

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InvalidRequest):
            return cls(400, str(error), code=error.code, param=error.param)
        if isinstance(error, RankFailure):
            return cls(503, str(error), code="replica_failed", retry_after=1)
        if isinstance(error, QuantServeError):
            return cls(500, str(error), code="generation_failed")
        log.error("A request failed unexpectedly", exc_info=error)
        return cls(500, "The server failed unexpectedly. Its log has the cause.", code="internal_error")

    @classmethod
    def from_grpc(cls, error: AioRpcError) -> ApiError:
        """The error that a replica raised. A call that failed on the way, such as a lost connection, is a 503."""
        trailers = {key: unquote(value) for key, value in error.trailing_metadata() or ()}
        status = _STATUSES.get(error.code(), 503)
        if status == 429 and "retry-after" not in trailers:
            status = 413
        elif status == 500 and "error-code" not in trailers:
            status = 503
        return cls(
            status,
            error.details() or error.code().name,
            code=trailers.get("error-code"),
            param=trailers.get("error-param"),
            retry_after=int(trailers["retry-after"]) if "retry-after" in trailers else None,
        )

    def drop_tracebacks(self) -> None:
        """For whoever catches it last. The frames hold the request and its images, and refer back to the error.

        Only a full garbage collection would free that cycle, and an idle server runs none.
        """
        error: BaseException | None = self
        while error is not None:
            error.__traceback__ = None
            error = error.__context__

    def grpc_status(self) -> tuple[StatusCode, str, tuple[tuple[str, str], ...]]:
        """The arguments of `context.abort`."""
        trailers = {"error-code": self.code, "error-param": self.param, "retry-after": self.retry_after}
        metadata = tuple((key, quote(str(value), safe="[]")) for key, value in trailers.items() if value is not None)
        return _GRPC_CODES.get(self.status, StatusCode.UNKNOWN), str(self), metadata


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Have errors call a field what the client called it. `names` is keyed by what the checks call it."""
    try:
        yield
    except (ApiError, InvalidRequest) as error:
        field = re.split(r"[.\[]", error.param or "")[0]
        error.param = names.get(field, error.param)
        # A name with no underscore may stand in the message as a plain word.
        error.args = (re.sub(r"[a-z]+(_[a-z]+)+", lambda word: names.get(word[0], word[0]), str(error)),)
        raise


def model_not_found(name: str) -> ApiError:
    message = f"The model {name[:200]!r} is not served here. /v1/models lists those that are."
    return ApiError(404, message, code="model_not_found", param="model")
