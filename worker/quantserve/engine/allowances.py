"""How much of a step one client's request may take, over all its choices, while others' streams wait for that step."""

from __future__ import annotations

from collections.abc import Hashable

from quantserve.engine.sequence import Sequence
from quantserve.engine.work import Work
from quantserve.plan.capacity import Capacity

# An allowance is the work of so many steps full of plain rows, so ordinary prompts and choices never meet it.
_STEPS = 1.5
LEAST_WORK = 5 * 10**8  # about 15 ms of one core. Cutting a small model's steps shorter would gain nothing


class Allowances:
    """What each request has spent in the step that is being scheduled. Its last chunk may overdraw a little."""

    def __init__(self, work: Work, capacity: Capacity, running: list[Sequence]) -> None:
        self._work = work
        self._allowance = max(int(_STEPS * capacity.step_tokens * work.row), LEAST_WORK)
        self._decode_rows = 1 + capacity.draft_tokens
        self._running = running  # the scheduler's own list
        self._spent: dict[Hashable, int] = {}
        self._decoding: set[Hashable] | None = None  # found only when somebody meets the allowance

    def begin_step(self) -> None:
        self._spent.clear()
        self._decoding = None

    def take_decode(self, sequence: Sequence) -> bool:
        """Pay for its next token and any drafts, if its request can."""
        if self.is_spent(sequence):
            return False
        self._spend(sequence, sequence.scheduled, rows=self._decode_rows, samples=self._decode_rows)
        return True

    def take_prefill(self, sequence: Sequence, rows: int) -> None:
        end = sequence.scheduled + rows
        self._spend(sequence, end, rows=rows, samples=1 if end == len(sequence.tokens) else 0)

    def is_spent(self, sequence: Sequence) -> bool:
        return self._left(sequence) <= 0 and self._others_decode(sequence)

    def affordable(self, sequence: Sequence, rows: int) -> int:
        """How many of a prefill's next `rows` its request can pay for."""
        context = sequence.scheduled + rows // 2  # of their middle one
        reading = self._work.of_chunk(context)
        # With fewer rows than that, a chunk would do little but read its context again.
        most = max(self._left(sequence) - reading, reading) // self._row_work(sequence, context)
        if most < rows and self._others_decode(sequence):
            return most
        return rows

    def _left(self, sequence: Sequence) -> int:
        return self._allowance - self._spent.get(_request_of(sequence), 0)

    def _spend(self, sequence: Sequence, context: int, *, rows: int, samples: int) -> None:
        work = self._work.of_chunk(context) + rows * self._row_work(sequence, context) + samples * self._work.sample
        if sequence.scores is not None:
            work += samples * self._work.report
        request = _request_of(sequence)
        self._spent[request] = self._spent.get(request, 0) + work

    def _row_work(self, sequence: Sequence, context: int) -> int:
        work = self._work.of_row(context)
        if sequence.scores is not None and sequence.scores.needs_every_row:
            work += self._work.sample + self._work.report
        return work

    def _others_decode(self, sequence: Sequence) -> bool:
        if self._decoding is None:
            self._decoding = {_request_of(each) for each in self._running if len(each.tokens) - each.scheduled <= 1}
        return any(request != _request_of(sequence) for request in self._decoding)


def _request_of(sequence: Sequence) -> Hashable:
    return sequence if sequence.group is None else sequence.group
