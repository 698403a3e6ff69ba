"""Masks that may take longer than a step. Each is computed on another thread, while its sequence sits steps out."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor, wait
from weakref import WeakKeyDictionary

from quantserve.engine.sequence import Sequence
from quantserve.text.grammar_cache import Grammar

_WAIT_SECONDS = 0.001  # most masks of such a grammar are still quick enough for the next step


class SlowMasks:
    def __init__(self) -> None:
        self.pending: dict[Sequence, Future[bytes]] = {}
        self._ready: dict[Sequence, Future[bytes]] = {}
        # One thread for each grammar, so that the choices of one request queue only behind each other.
        self._threads: WeakKeyDictionary[Grammar, ThreadPoolExecutor] = WeakKeyDictionary()

    def start(self, sequence: Sequence) -> None:
        """To the scheduler, the sequence's last token is not sampled until its mask is there."""
        grammar, constraint = sequence.request.grammar, sequence.constraint
        assert grammar is not None and constraint is not None
        thread = self._threads.get(grammar) or self._threads.setdefault(grammar, ThreadPoolExecutor(1, "masks"))
        self.pending[sequence] = thread.submit(constraint.allowed)
        sequence.samples_in_flight += 1

    def release_ready(self) -> None:
        wait(self.pending.values(), _WAIT_SECONDS)
        for sequence in [sequence for sequence, mask in self.pending.items() if mask.done()]:
            self._release(sequence)

    def take(self, sequence: Sequence) -> Future[bytes] | None:
        """Its next mask, if that was started here. After a preemption, it may not be done."""
        if sequence in self.pending:
            self._release(sequence)
        return self._ready.pop(sequence, None)

    def forget(self, sequence: Sequence) -> None:
        if mask := self.take(sequence):
            mask.cancel()

    def _release(self, sequence: Sequence) -> None:
        self._ready[sequence] = self.pending.pop(sequence)
        sequence.samples_in_flight -= 1
