"""Tries a request to the hub again, where the failure may pass."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import constants

from quantserve.checkpoint.sources.hub_errors import causes, is_untrusted, response_of

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

WAITS = (0.5, 1.0, 2.0, 4.0)
_LONGEST_WAIT = 60.0
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def retried(request: Callable[[], Result]) -> Result:
    for wait in WAITS:
        try:
            return request()
        except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
            if not _may_pass(error):
                raise
            seconds = min(max(wait, _asked_wait(error)), _LONGEST_WAIT)
        logger.warning("The hub failed a request. Trying again in %.1f s.", seconds)
        time.sleep(seconds)
    return request()


def _may_pass(error: Exception) -> bool:
    if constants.HF_HUB_OFFLINE or is_untrusted(error):
        return False
    if (response := response_of(error)) is not None:
        return response.status_code in _PASSING_STATUSES
    kinds = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    return bool(kinds & {"TransportError", "ConnectionError", "TimeoutError"})


def _asked_wait(error: Exception) -> float:
    response = response_of(error)
    seconds = "" if response is None else response.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else 0.0
