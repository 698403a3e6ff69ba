"""Read adapters on a thread of their own, so that the streams of the others go on."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor, wait

from quantserve.checkpoint import fetch_checkpoint
from quantserve.errors import CheckpointError
from quantserve.models.adapters.pack import AdapterPacker
from quantserve.models.adapters.slots import AdapterSlots, SlotContents
from quantserve.plan import Plan


class AdapterLoader:
    def __init__(self, plan: Plan, slots: AdapterSlots) -> None:
        self._adapters = plan.adapters
        self._slots = slots
        self._packers = {name: AdapterPacker(adapter, plan.checkpoint) for name, adapter in plan.adapters.items()}
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._reading: dict[int, tuple[str, Future[SlotContents]]] = {}  # by slot
        self._held: dict[int, str] = {}
        self._digests: dict[str, bytes] = {}  # of each one's first load, which is the one that is verified

    def load(self, name: str, slot: int, wait_seconds: float) -> bool | CheckpointError:
        """As `RankCalls.load_adapter`."""
        if slot in self._reading and self._reading[slot][0] != name:
            self._reading.pop(slot)[1].cancel()  # its requests have gone
        if self._held.get(slot) == name:
            return True
        if slot not in self._reading:
            self._reading[slot] = name, self._thread.submit(self._read, name)
        _, reading = self._reading[slot]
        if not wait([reading], wait_seconds).done:
            return False
        del self._reading[slot]
        try:
            self._slots.fill(slot, reading.result())
        except CheckpointError as error:
            return error
        self._held[slot] = name
        return True

    def _read(self, name: str) -> SlotContents:
        adapter = self._adapters[name]
        fetch_checkpoint(adapter.checkpoint)  # which compares the headers, and a sample of each tensor
        contents = self._slots.read(adapter, self._packers[name])
        digest = contents.digest()
        if self._digests.setdefault(name, digest) != digest:
            message = "Its files differ from those that it was first loaded from. Put them back, or restart the server."
            raise CheckpointError.of("checkpoint_differs", message)
        return contents
