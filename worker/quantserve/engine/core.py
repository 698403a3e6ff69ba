"""One turn of the engine: schedule steps, hand them to the ranks, and take in what comes back."""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

from quantserve.engine.adapters import AdapterQueue
from quantserve.engine.constraints import Constraint, masks_along
from quantserve.engine.messages import EngineStats, NextTokens, Output, Publish, Request
from quantserve.engine.ranks import Ranks
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.sequence import Sequence
from quantserve.engine.slow_masks import SlowMasks
from quantserve.engine.speculation import Speculator
from quantserve.engine.step import Chunk, Step, StepResult
from quantserve.engine.step_writer import StepWriter
from quantserve.errors import NonFiniteLogits, QuantServeError


class _InFlight(NamedTuple):
    step: Step
    sequences: list[Sequence]  # of its chunks
    constrained: list[Sequence]  # those that sample under a mask


class EngineCore:
    """Single-threaded. `depth` is how many steps may be in flight."""

    def __init__(
        self,
        ranks: Ranks,
        scheduler: Scheduler,
        stats: EngineStats,
        *,
        depth: int = 1,
        speculator: Speculator | None = None,
        adapter_slots: int = 0,
    ) -> None:
        self.ranks = ranks
        self.scheduler = scheduler
        self.stats = stats
        self.max_model_len = scheduler.capacity.max_model_len
        self._depth = depth
        self._speculator = speculator
        self._cache = scheduler.cache
        self._batch = scheduler.batch
        self._has_short_context = scheduler.capacity.short_context > 0
        self._writer = StepWriter(scheduler.cache)
        self._slow_masks = SlowMasks()
        self.adapters = AdapterQueue(ranks, adapter_slots, stats)
        self._sequences: dict[int, Sequence] = {}  # by request id
        self._in_flight: deque[_InFlight] = deque()
        self._outputs: list[Output | NextTokens] = []

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight or self._outputs or self._writer.owes_step)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        sequence = Sequence.of(request, self.scheduler.capacity, constraint)
        self._sequences[request.id] = sequence
        if self.adapters.add(sequence):
            self.scheduler.add(sequence)
        self._count()

    def cancel(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            sequence.ended = True
            if self.adapters.remove(sequence):
                self.scheduler.remove(sequence)
            self._writer.forget(sequence)
            self._slow_masks.forget(sequence)
            self._count()

    def turn(self, publish: Publish) -> None:
        """Submit what can be, and take in the oldest step's result.

        The last turn's outputs are published only once the ranks have their next step. The server then makes text of
        them while the kernels run, instead of taking the interpreter lock from the scheduler.
        """
        began = time.perf_counter()
        if self._slow_masks.pending:
            self._slow_masks.release_ready()
        depth = self._depth
        if self.adapters.has_work:
            depth = 1  # the ranks take a call only while no step is in flight
            if not self._in_flight:
                self.flush(publish)
                self._load_adapters()
        while len(self._in_flight) < depth and ((rows := self.scheduler.schedule()) or self._batch):
            self._submit(rows, publish)
        if not self._in_flight and self._writer.owes_step:
            self._submit({}, publish)
        self._count()
        self.flush(publish)
        if self._in_flight:
            self._collect(began)

    def collect_all(self) -> None:
        """Take in every step that is in flight, so that the ranks can be called."""
        while self._in_flight:
            self._collect(time.perf_counter())

    def _collect(self, began: float) -> None:
        step, sequences, _ = self._in_flight.popleft()
        result = self.ranks.result()
        if step.awaits_masks:
            result = self.ranks.result()
        self._take_in(step, sequences, result)
        if self._in_flight and self._in_flight[0].step.awaits_masks:
            self._send_masks(self._in_flight[0])
        if self._has_short_context:
            self.scheduler.note_outgrown(sequences)
        if sequences or step.decodes:
            self.stats.steps += 1
            self.stats.step_seconds += time.perf_counter() - began
        elif not self._sequences:
            self._cache.audit(running=[])

    def flush(self, publish: Publish) -> None:
        if self._outputs:
            outputs = self._outputs
            self._outputs = []
            publish(outputs)

    def _load_adapters(self) -> None:
        is_idle = not (self.scheduler.running or self.scheduler.waiting)
        ready, failed = self.adapters.load(may_wait=is_idle)
        for sequence in ready:
            self.scheduler.add(sequence)
        for sequence, error in failed.items():
            self._fail(sequence, error)

    def _submit(self, rows: dict[Sequence, int], publish: Publish) -> None:
        drafts = {}
        if self._speculator is not None:
            drafts = self._speculator.propose(rows, self._writer, before_waiting=lambda: self.flush(publish))
        constrained = [
            sequence
            for sequence, count in rows.items()
            if sequence.constraint and len(sequence.tokens) <= sequence.scheduled + count < sequence.max_length
        ]
        masks = None
        errors: dict[Sequence, QuantServeError] = {}
        if all(each.scheduled + rows[each] == len(each.tokens) for each in constrained):  # no token is pending
            masks, errors = self._follow_constraints(constrained, drafts)
        step = self._writer.write(self._batch.write(), rows, drafts, masks)
        self.ranks.submit(step)
        self._in_flight.append(_InFlight(step, list(rows), constrained))
        # They stayed in the step, because other sequences may already share the blocks that it fills for them.
        for sequence, error in errors.items():
            self._fail(sequence, error)

    def _send_masks(self, waiting: _InFlight) -> None:
        """The tokens that they follow have just come, and the ranks are running the step's layers meanwhile."""
        masks, errors = self._follow_constraints([each for each in waiting.constrained if not each.ended], drafts={})
        self.ranks.submit(Step(masks=masks))
        for sequence, error in errors.items():
            self._fail(sequence, error)

    def _follow_constraints(
        self, sequences: list[Sequence], drafts: dict[Sequence, list[int]]
    ) -> tuple[dict[int, list[bytes]], dict[Sequence, QuantServeError]]:
        """The masks of the rows that will be sampled. Drafts are cut off at the first that a grammar forbids."""
        masks = {}
        errors = {}
        for sequence in sequences:
            assert sequence.constraint is not None
            own_drafts = drafts.get(sequence, [])
            try:
                if mask := self._slow_masks.take(sequence):
                    found = [mask.result()]
                else:
                    found = masks_along(sequence.constraint, own_drafts, sequence.stop_token_ids)
            except QuantServeError as error:
                errors[sequence] = error
                continue
            masks[sequence.index] = found
            del own_drafts[len(found) - 1 :]
        return masks, errors

    def _take_in(self, step: Step, sequences: list[Sequence], result: StepResult) -> None:
        self.stats.kernel_seconds += result.kernel_seconds
        row = 0
        if step.decodes is not None:
            row = len(step.decodes.places)
            next_tokens, departures = self._batch.take_in(result.tokens[:row])
            self._outputs.append(next_tokens)
            for sequence, chunk, token in departures:
                self._take_in_chunk(sequence, chunk, [token], result)
        for sequence, chunk in zip(sequences, step.chunks, strict=True):
            self._take_in_chunk(sequence, chunk, result.tokens[row : row + chunk.samples], result)
            row += chunk.samples

    def _take_in_chunk(self, sequence: Sequence, chunk: Chunk, sampled: list[int], result: StepResult) -> None:
        sequence.steps_in_flight -= 1
        if chunk.samples:
            sequence.samples_in_flight -= 1
        if sequence.ended:
            return
        try:
            output = sequence.append_tokens(chunk, sampled, result)
        except QuantServeError as error:
            self._fail(sequence, error)
            return
        if output is None:
            return
        if chunk.samples > 1:
            self._accept_drafts(sequence, drafted=chunk.samples - 1, accepted=len(output.token_ids) - 1)
        if output.finish_reason:
            self.cancel(output.request_id)
        elif sequence.constraint is None:
            self.scheduler.note_sampled(sequence)
        elif sequence.constraint.is_slow and not sequence.samples_in_flight:
            self._slow_masks.start(sequence)
        self._outputs.append(output)

    def _accept_drafts(self, sequence: Sequence, *, drafted: int, accepted: int) -> None:
        assert self._speculator is not None
        self._speculator.count(drafted, accepted)
        self._cache.accept_drafts(sequence, accepted)

    def _fail(self, sequence: Sequence, error: QuantServeError) -> None:
        if isinstance(error, NonFiniteLogits):
            self.stats.nonfinite_logits += 1
        self.cancel(sequence.id)
        self._outputs.append(Output(sequence.id, error=error))

    def _count(self) -> None:
        self.stats.running = len(self.scheduler.running)
        self.stats.waiting = len(self.scheduler.waiting) + self.adapters.waiting
        self.stats.used_blocks = self._cache.used_blocks
