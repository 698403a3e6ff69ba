"""The leader's side of the ranks' slots, which grow and shrink with the adapters that are registered."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Concatenate

import numpy as np

from quantserve.engine.adapter_calls import AdapterCalls
from quantserve.engine.control import EngineControl
from quantserve.engine.ranks import Arguments, RankCalls, ReferencePart, Reply
from quantserve.errors import CheckpointError, OutOfMemory, QuantServeError
from quantserve.models.adapters.spec import AdapterSpec, Footprint
from quantserve.plan import Plan
from quantserve.plan.memory import format_bytes

_SPARE_SHARE = 0.5  # of a rank's spare memory. While the pool moves there are two
_FIRST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.5  # each poll lets the steps in flight run out

Footprints = list[Footprint]  # of each rank


class AdapterPool:
    """For one thread at a time, which is not the engine's. Streams go on between its calls to the ranks."""

    def __init__(self, plan: Plan, engine: EngineControl) -> None:
        self.is_serving = False
        self._plan = plan
        self._engine = engine
        self._added: dict[str, Footprints] = {}  # by key
        self._planned = self._measure(None)
        self._slots = plan.adapter_slots
        self._footprints = self._planned

    def add(self, key: str, adapter: AdapterSpec) -> None:
        """Requests may name the key once this returns. If it raises, all is as it was."""
        self._call(AdapterCalls.add, key, adapter)
        try:
            self._added[key] = self._measure([key])
            footprints = self._needed()
            slots = self._slots_that_fit(footprints)  # before reading, which takes as much memory as a slot
            self._call(AdapterCalls.begin_fetch, key)
            self._finish_job()
            self._arrange(slots, footprints)
        except Exception:
            self.remove(key)
            raise

    def remove(self, key: str) -> None:
        """Every request that named the key must have ended, or been cancelled."""
        self._engine.forget_adapter(key)
        self._call(AdapterCalls.remove, key)
        self._added.pop(key, None)
        # Any slot may be in use, for as long as there is an adapter.
        slots = self._slots if self._added or self._plan.adapters else self._plan.adapter_slots
        footprints = self._needed()
        if self._most_slots(footprints) >= slots:
            with suppress(OutOfMemory):  # the larger pool serves as well
                self._arrange(slots, footprints)

    def reference(self, keys: list[str], prompt: list[int]) -> list[np.ndarray]:
        """The prompt's log-probabilities under each adapter."""
        hidden = None
        for stage in range(self._plan.pipeline):
            self._call(AdapterCalls.begin_reference, stage, keys, prompt, hidden, self.is_serving)
            (part,) = self._finish_job()
            hidden = part.hidden
        return part.logprobs

    def _measure(self, keys: list[str] | None) -> Footprints:
        replies = self._call(AdapterCalls.measure, keys)
        _raise_any(replies)
        return [each for each in replies if isinstance(each, Footprint)]

    def _needed(self) -> Footprints:
        footprints = self._planned
        for own in self._added.values():
            footprints = list(map(operator.or_, footprints, own))
        return footprints

    def _slots_that_fit(self, footprints: Footprints) -> int:
        """One for each adapter if there is room. The count doubles, so that the pool seldom moves."""
        adapters = len(self._plan.adapters) + len(self._added)
        wanted = min(1 << (adapters - 1).bit_length(), self._plan.options.max_loras)
        most = self._most_slots(footprints)
        if most < max(self._slots, 1):
            raise self._no_room(footprints)
        return max(self._slots, min(wanted, most))

    def _most_slots(self, footprints: Footprints) -> int:
        most = self._plan.options.max_loras
        for room, needed, present in zip(self._rooms(), footprints, self._footprints, strict=True):
            fitting = room // max(needed.slot_bytes, 1)
            if needed.slot_bytes == present.slot_bytes:  # its pool can stay where it is
                fitting = max(fitting, self._slots)
            most = min(most, fitting)
        return most

    def _rooms(self) -> list[int]:
        return [int(spare * _SPARE_SHARE) for spare in self._call(AdapterCalls.spare_bytes)]

    def _no_room(self, footprints: Footprints) -> CheckpointError:
        options = self._plan.options
        slots = max(self._slots, 1)
        remedies = ["Lower --gpu-memory-utilization" if options.device == "cuda" else "Raise the memory limit"]
        if slots > 1:
            remedies.append("lower --max-loras")
        if not options.lora_modules:
            remedies.append("set slots aside at the start with --enable-lora and --max-lora-rank")
        slot_bytes = max(each.slot_bytes for each in footprints)
        message = (
            f"There is no room for it: a rank needs {slots} x {format_bytes(slot_bytes)} for slots, and half of "
            f"its spare memory is {format_bytes(min(self._rooms()))}. {', or '.join(remedies)}."
        )
        return CheckpointError.of("does_not_fit", message)

    def _arrange(self, slots: int, footprints: Footprints) -> None:
        if (slots, footprints) == (self._slots, self._footprints):
            return
        # If one rank fails they differ, but each still has what is in use. The next change then arranges them all.
        self._footprints = [Footprint()] * len(footprints)
        self._resize(min(slots, self._slots))
        _raise_any(self._call(AdapterCalls.arrange, slots, footprints))
        self._resize(slots)
        self._footprints = footprints

    def _resize(self, slots: int) -> None:
        self._slots = slots
        self._engine.resize_adapters(slots)

    def _finish_job(self) -> list[ReferencePart]:
        pause = _FIRST_POLL_SECONDS
        while not all(self._call(AdapterCalls.wait_for_job, 0 if self.is_serving else _LONGEST_POLL_SECONDS)):
            if self.is_serving:
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
        ended = self._call(AdapterCalls.end_job)
        _raise_any(each.error for each in ended)
        return [each.part for each in ended if each.part]

    def _call(
        self,
        method: Callable[Concatenate[AdapterCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        return self._engine.call_ranks(RankCalls.on_adapters, method.__name__, *arguments, **keywords)


def _raise_any(replies: Iterable[object]) -> None:
    for reply in replies:
        if isinstance(reply, QuantServeError):
            raise reply
