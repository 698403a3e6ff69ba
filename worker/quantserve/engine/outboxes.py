"""The way back to each request's caller."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from quantserve.engine.messages import NextTokens, Outbox, Output
from quantserve.errors import QuantServeError, RankFailure


class Outboxes:
    def __init__(self) -> None:
        self._outboxes: dict[int, Outbox] = {}  # by the id of each request that has not ended

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._outboxes

    def open(self, request_id: int, outbox: Outbox) -> None:
        self._outboxes[request_id] = outbox

    def close(self, request_id: int) -> bool:
        """False if it has ended already."""
        return self._outboxes.pop(request_id, None) is not None

    def publish(self, outputs: Sequence[Output | NextTokens]) -> None:
        """Each outbox gets its outputs in one call."""
        batches: dict[Outbox, list[Output]] = defaultdict(list)
        for output in one_by_one(outputs):
            outbox = self._outboxes.get(output.request_id)
            if outbox is None:
                continue
            batches[outbox].append(output)
            if output.finish_reason or output.error:
                self.close(output.request_id)
        for outbox, batch in batches.items():
            outbox(batch)

    def fail_all(self, cause: QuantServeError) -> None:
        self.publish([Output(request_id, error=RankFailure(str(cause))) for request_id in list(self._outboxes)])


def one_by_one(outputs: Iterable[Output | NextTokens]) -> Iterator[Output]:
    for each in outputs:
        if isinstance(each, Output):
            yield each
        else:
            for request_id, token in zip(each.request_ids, each.token_ids, strict=True):
                yield Output(request_id, [token])
