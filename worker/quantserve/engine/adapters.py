"""Which adapters the ranks hold. A request reaches the scheduler only once its adapter is in a slot."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from quantserve.engine.adapter_calls import AdapterCalls, name_of
from quantserve.engine.messages import EngineStats
from quantserve.engine.ranks import RankCalls, Ranks
from quantserve.engine.sequence import Sequence
from quantserve.errors import AdapterUnavailable, CheckpointError

_LOAD = AdapterCalls.load.__name__
_IDLE_WAIT_SECONDS = 0.02  # for a read, between two looks at the inbox


@dataclass(kw_only=True)
class _Slot:
    index: int
    adapter: str | None = None
    is_loaded: bool = False
    successor: str | None = None  # takes the slot when its users have ended. Until then it gets no new ones
    users: int = 0
    last_used: int = 0


class AdapterQueue:
    """Adapters get slots in the order in which they were asked for, so none starves. The least recently used goes."""

    def __init__(self, ranks: Ranks, slots: int, stats: EngineStats) -> None:
        self.waiting = 0
        self._ranks = ranks
        self._stats = stats
        self._slots = [_Slot(index=index) for index in range(slots)]
        self._queues: dict[str, dict[Sequence, None]] = {}  # each in order of arrival, and never empty
        self._clock = itertools.count(1)

    @property
    def has_work(self) -> bool:
        """Whether `load` would call the ranks, or release a sequence."""
        return bool(self._queues) and any(slot.adapter in self._queues and not slot.successor for slot in self._slots)

    def add(self, sequence: Sequence) -> bool:
        """Whether it may be scheduled at once."""
        name = sequence.request.adapter
        if name is None:
            return True
        for slot in self._slots:
            if slot.adapter == name and slot.is_loaded and not slot.successor and name not in self._queues:
                self._use(slot, sequence)
                return True
        self._queues.setdefault(name, {})[sequence] = None
        self.waiting += 1
        self._assign_slots()
        return False

    def remove(self, sequence: Sequence) -> bool:
        """Whether the scheduler had it."""
        name = sequence.request.adapter
        if name is None:
            return True
        is_scheduled = sequence.adapter_slot >= 0
        if is_scheduled:
            self._slots[sequence.adapter_slot].users -= 1
        elif sequence in self._queues.get(name, {}):
            del self._queues[name][sequence]
            self.waiting -= 1
            if not self._queues[name]:
                del self._queues[name]
        self._assign_slots()
        return is_scheduled

    def resize(self, slots: int) -> None:
        """Any slot that goes must be empty."""
        del self._slots[slots:]
        self._slots += [_Slot(index=index) for index in range(len(self._slots), slots)]
        self._assign_slots()

    def forget(self, name: str) -> None:
        """Empty the slot of an adapter that no request names."""
        for slot in self._slots:
            if slot.adapter == name:
                slot.adapter = None
                slot.is_loaded = False
        self._assign_slots()

    def load(self, *, may_wait: bool) -> tuple[list[Sequence], dict[Sequence, AdapterUnavailable]]:
        """Returns the sequences that may now be scheduled, and those that have failed. No step may be in flight."""
        ready: list[Sequence] = []
        failed: dict[Sequence, AdapterUnavailable] = {}
        for slot in self._slots:
            name = slot.adapter
            if name is None or name not in self._queues or slot.successor:
                continue
            if not slot.is_loaded:
                wait_seconds = _IDLE_WAIT_SECONDS if may_wait and not ready else 0.0
                replies = self._ranks.call(RankCalls.on_adapters, _LOAD, name, slot.index, wait_seconds)
                if error := next((each for each in replies if isinstance(each, CheckpointError)), None):
                    failed |= dict.fromkeys(self._take_queue(name), AdapterUnavailable(name_of(name), str(error)))
                    slot.adapter = None
                    continue
                if not all(replies):
                    continue
                slot.is_loaded = True
                self._stats.adapter_loads += 1
            for sequence in self._take_queue(name):
                self._use(slot, sequence)
                ready.append(sequence)
        self._assign_slots()
        return ready, failed

    def _assign_slots(self) -> None:
        for slot in self._slots:
            if slot.successor not in self._queues:  # its requests were cancelled
                slot.successor = None
        for name in self._queues:
            # One that is being drained waits until it has lost its slot, so that it is never in two.
            if all(slot.adapter != name for slot in self._slots):
                self._promise_slot(name)
        drained = [slot for slot in self._slots if slot.successor and not slot.users]
        for slot in drained:
            slot.adapter = slot.successor
            slot.successor = None
            slot.is_loaded = False
        if drained:
            self._assign_slots()  # for those that have just lost a slot

    def _promise_slot(self, name: str) -> None:
        """The cheapest that is open. A promise moves only from a busy slot to one that has become idle."""
        open_slots = [slot for slot in self._slots if not slot.successor and slot.adapter not in self._queues]
        if not open_slots:
            return
        best = min(open_slots, key=_cost_of_taking)
        promised = next((slot for slot in self._slots if slot.successor == name), None)
        if promised is None:
            best.successor = name
        elif promised.users and not best.users:
            promised.successor = None
            best.successor = name

    def _take_queue(self, name: str) -> list[Sequence]:
        sequences = list(self._queues.pop(name))
        self.waiting -= len(sequences)
        return sequences

    def _use(self, slot: _Slot, sequence: Sequence) -> None:
        sequence.adapter_slot = slot.index
        slot.users += 1
        slot.last_used = next(self._clock)


def _cost_of_taking(slot: _Slot) -> tuple[bool, bool, int]:
    return slot.users > 0, slot.adapter is not None, slot.last_used
