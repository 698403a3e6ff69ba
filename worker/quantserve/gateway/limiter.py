"""Each key's `maxConcurrent` and `tokensPerMinute`, with the 429s and the headers that OpenAI's clients know."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from quantserve.api.errors import ApiError
from quantserve.api.front import CallContext
from quantserve.gateway.keys import NO_LIMITS, KeyFolder, Limits
from quantserve.gateway.metrics import result_of
from quantserve.gateway.peers import Peers
from quantserve.gateway.usage import KeyUsage, Snapshot, Usage

_LIMITED = "rate_limit_exceeded"
_FREE_ROUTES = frozenset({"/v1/models", "/version", "ListModels", "other"})  # they reach no replica


class Limiter:
    """The gateway's Gate."""

    def __init__(self, keys: KeyFolder | None, usage: Usage, peers: Peers) -> None:
        self._keys = keys
        self._usage = usage
        self._peers = peers

    async def admit(self, call: CallContext) -> None:
        if call.route in _FREE_ROUTES:
            return
        name = call.caller.key_name
        usage = self._usage.of(name)
        limits = self._keys.limits.get(name, NO_LIMITS) if self._keys else NO_LIMITS
        if limits.can_refuse:
            await self._check(call, usage, limits)
        usage.active += 1
        call.cleanup.callback(_release, usage)

    def count(self, call: CallContext, status: int, code: str | None) -> None:
        if call.route not in _FREE_ROUTES:
            result = "limited" if code == _LIMITED else result_of(status)
            self._usage.of(call.caller.key_name).results[result].inc()

    async def _check(self, call: CallContext, usage: KeyUsage, limits: Limits) -> None:
        # Requests that arrive together at several pods see each other, and the earlier ones get the places.
        arrival = time.time_ns()
        usage.arrivals.append(arrival)
        try:
            pods = [*await self._peers.ask(call.caller.key_name), usage.snapshot()]
        finally:
            usage.arrivals.remove(arrival)
        refusals = []
        if limits.tokens_per_minute:
            refusals.append(_check_tokens(call, pods, limits.tokens_per_minute))
        if limits.max_concurrent:
            refusals.append(_check_requests(call, pods, limits.max_concurrent, arrival))
        if refusal := next(filter(None, refusals), None):
            raise refusal


def _check_tokens(call: CallContext, pods: Sequence[Snapshot], limit: int) -> ApiError | None:
    recent = sorted(each for pod in pods for each in pod.tokens)
    used = sum(count for _, count in recent)
    call.reply_headers["x-ratelimit-limit-tokens"] = str(limit)
    call.reply_headers["x-ratelimit-remaining-tokens"] = str(max(limit - used, 0))
    call.reply_headers["x-ratelimit-reset-tokens"] = f"{math.ceil(recent[-1][0]) if recent else 0}s"
    if used < limit:
        return None
    wait = _seconds_until_gone(recent, used - limit + 1)
    message = (
        f"The key {call.caller.key_name} has used {used} tokens in the last minute, and may use {limit} "
        f"(tokensPerMinute). Try again in {wait} s."
    )
    return ApiError(429, message, code=_LIMITED, retry_after=wait)


def _seconds_until_gone(recent: Sequence[tuple[float, int]], tokens: int) -> int:
    """Until so many of the recent tokens have left the window."""
    for seconds, count in recent:
        tokens -= count
        if tokens <= 0:
            return math.ceil(seconds)
    raise AssertionError("there are fewer")


def _check_requests(call: CallContext, pods: Sequence[Snapshot], limit: int, arrival: int) -> ApiError | None:
    earlier = [each for pod in pods for each in pod.arrivals if each < arrival]
    others = sum(pod.active for pod in pods) + len(earlier)
    call.reply_headers["x-ratelimit-limit-requests"] = str(limit)
    call.reply_headers["x-ratelimit-remaining-requests"] = str(max(limit - others - 1, 0))
    if others < limit:
        return None
    message = (
        f"The key {call.caller.key_name} may have {limit} requests in flight (maxConcurrent). "
        "Try again when one has ended."
    )
    return ApiError(429, message, code=_LIMITED, retry_after=1)


def _release(usage: KeyUsage) -> None:
    usage.active -= 1
