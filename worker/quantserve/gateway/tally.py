"""What one request's attempts count for the revisions that they reach."""

from __future__ import annotations

import time

from quantserve.api.errors import ApiError
from quantserve.gateway.canary import is_fault
from quantserve.gateway.revisions import Revisions

_NOT_TAKEN = (429, 503)


class Tally:
    def __init__(self) -> None:
        self.on_canary = False  # the latest attempt
        self.canary_answered = False  # with a token, or in full
        self._revisions: Revisions | None = None  # during an attempt
        self._revision = ""
        self._began = 0.0
        self._refusals: list[tuple[Revisions, str]] = []  # the canary's: errors, if another revision accepts

    def begin(self, revisions: Revisions, revision: str, *, on_canary: bool) -> None:
        self.on_canary = on_canary
        self._revisions = revisions
        self._revision = revision
        self._began = time.monotonic()

    def accepted(self) -> None:
        self._count_refusals(are_errors=not self.on_canary)

    def first_token(self) -> None:
        assert self._revisions is not None
        self.canary_answered |= self.on_canary
        self._revisions.time_first_token(self._revision, time.monotonic() - self._began)

    def succeeded(self) -> None:
        assert self._revisions is not None
        self.canary_answered |= self.on_canary
        self._revisions.time_answer(self._revision, time.monotonic() - self._began)
        self.accepted()
        self.close()

    def failed(self, error: ApiError, *, is_passed_over: bool) -> None:
        """`is_passed_over`: the replica cannot take it, through no fault of the request or the revision."""
        revisions, self._revisions = self._revisions, None
        assert revisions is not None
        if is_fault(error):
            revisions.count(self._revision, is_error=True)
        elif is_passed_over or error.status in _NOT_TAKEN:
            return
        elif self.on_canary:
            self._refusals.append((revisions, self._revision))
        else:
            revisions.count(self._revision, is_error=False)

    def close(self) -> None:
        """The request has ended, perhaps because its client left."""
        if self._revisions:
            self._revisions.count(self._revision, is_error=False)
            self._revisions = None
        self._count_refusals(are_errors=False)

    def _count_refusals(self, *, are_errors: bool) -> None:
        for revisions, revision in self._refusals:
            revisions.count(revision, is_error=are_errors)
        self._refusals.clear()
