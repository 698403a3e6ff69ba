"""One turn of the engine: schedule steps, hand them to the ranks, and deliver what comes back."""

from __future__ import annotations

import time
from collections import deque

from quantserve.engine.constraints import Constraint
from quantserve.engine.messages import EngineStats, Outbox, Output, Request
from quantserve.engine.scheduler import Scheduler, Step
from quantserve.engine.sequence import NonFiniteLogits, Sequence
from quantserve.engine.speculation import Speculator
from quantserve.engine.step import Ranks, StepResult, Work
from quantserve.errors import QuantServeError


class EngineCore:
    """Single-threaded. `depth` is how many steps may be in flight."""

    def __init__(
        self, ranks: Ranks, scheduler: Scheduler, stats: EngineStats, depth: int, speculator: Speculator | None = None
    ) -> None:
        self.ranks = ranks
        self.scheduler = scheduler
        self.stats = stats
        self._depth = depth
        self._speculator = speculator
        self._sequences: dict[int, Sequence] = {}
        self._outputs: list[Output] = []
        self.max_model_len = scheduler.capacity.max_model_len
        self._in_flight: deque[Step] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        sequence = self._sequences[request.id] = Sequence(request, self.max_model_len, constraint)
        self.scheduler.waiting.append(sequence)
        self._count()

    def cancel(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)
            self._count()

    def flush(self, publish: Outbox) -> None:
        outputs, self._outputs = self._outputs, []
        publish(outputs)

    def turn(self, publish: Outbox) -> None:
        began = time.perf_counter()
        while len(self._in_flight) < self._depth and (step := self.scheduler.schedule()):
            if self._speculator is not None:
                self._speculator.add_drafts(step)
            for sequence, work in step:
                if work.samples and sequence.constraint is not None:
                    self._add_masks(sequence, work)
            self.ranks.submit([work for _, work in step])
            self._in_flight.append(step)
        self._count()
        if self._in_flight:
            self._deliver(self._in_flight.popleft(), self.ranks.result())
            self.stats.steps += 1
            self.stats.step_seconds += time.perf_counter() - began
        self.flush(publish)

    def _add_masks(self, sequence: Sequence, work: Work) -> None:
        """Walk the grammar along the drafts, and drop them from the first one that it forbids."""
        constraint = sequence.constraint
        assert constraint is not None
        try:
            masks = [constraint.allowed()]
            for draft in work.tokens[len(work.tokens) - work.samples + 1 :]:
                if not masks[-1][draft // 8] >> draft % 8 & 1 or draft in work.sampling.stop_token_ids:
                    break
                constraint.advance(draft)
                masks.append(constraint.allowed())
            if len(masks) > 1:
                constraint.rollback(len(masks) - 1)
        except QuantServeError as error:
            self._end(sequence.request, Output(sequence.request.id, error=error))
            return
        if dropped := work.samples - len(masks):
            del work.tokens[-dropped:]
            work.samples -= dropped
            sequence.scheduled -= dropped
        work.masks = masks

    def _deliver(self, step: Step, result: StepResult) -> None:
        self.stats.kernel_seconds += result.kernel_seconds
        row = 0
        for index, (sequence, work) in enumerate(step):
            sampled = result.tokens[row : row + work.samples]
            row += work.samples
            sequence.steps_in_flight -= 1
            sequence.samples_in_flight -= work.samples > 0
            if sequence.ended:
                continue
            try:
                output = sequence.absorb(work, sampled, result, index)
            except QuantServeError as error:
                self.stats.nonfinite_logits += isinstance(error, NonFiniteLogits)
                self._end(sequence.request, Output(sequence.request.id, error=error))
                continue
            if output is None:
                continue
            if work.samples > 1 and self._speculator is not None:
                self._speculator.judge(work.samples - 1, len(output.token_ids) - 1)
            if output.finish_reason:
                self._end(sequence.request, output)
            else:
                self._outputs.append(output)

    def _end(self, request: Request, output: Output) -> None:
        # Freed first, so that whoever sees the last output also sees the counts without it.
        self.cancel(request.id)
        self._outputs.append(output)

    def _count(self) -> None:
        stats, scheduler = self.stats, self.scheduler
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.used_blocks = scheduler.pool.total - scheduler.pool.available
