"""Read adapters on a thread of their own, so that the streams of the others go on."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor, wait

from quantserve.checkpoint import Checkpoint, fetch_checkpoint
from quantserve.errors import CheckpointError
from quantserve.models.adapters.pack import AdapterPacker
from quantserve.models.adapters.slots import AdapterSlots, SlotContents
from quantserve.models.adapters.spec import AdapterSpec


class AdapterReader:
    """Reads one adapter as often as it needs a slot, and always the same numbers."""

    def __init__(self, adapter: AdapterSpec, base: Checkpoint, slots: AdapterSlots) -> None:
        self.adapter = adapter
        self._slots = slots
        self._packer = AdapterPacker(adapter, base)
        self._digest: bytes | None = None  # of the first read, which is the one that is verified

    def read(self) -> SlotContents:
        fetch_checkpoint(self.adapter.checkpoint)  # which compares the headers, and a sample of each tensor
        contents = self._slots.read(self.adapter, self._packer)
        digest = contents.digest()
        if self._digest not in (None, digest):
            message = "Its files differ from those that it was first loaded from. Put them back, or restart the server."
            raise CheckpointError.of("checkpoint_differs", message)
        self._digest = digest
        return contents


class AdapterLoader:
    def __init__(self, slots: AdapterSlots) -> None:
        self._slots = slots
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._reading: dict[int, tuple[AdapterReader, Future[SlotContents]]] = {}  # by slot
        self._held: dict[int, AdapterReader] = {}

    def load(self, reader: AdapterReader, slot: int, wait_seconds: float) -> bool | CheckpointError:
        """As `AdapterCalls.load`."""
        if slot in self._reading and self._reading[slot][0] is not reader:
            self._reading.pop(slot)[1].cancel()  # its requests have gone
        if self._held.get(slot) is reader:
            return True
        if slot not in self._reading:
            self._reading[slot] = reader, self._thread.submit(reader.read)
        _, reading = self._reading[slot]
        if not wait([reading], wait_seconds).done:
            return False
        del self._reading[slot]
        try:
            self._slots.fill(slot, reading.result())
        except CheckpointError as error:
            return error
        self._held[slot] = reader
        return True

    def forget(self, reader: AdapterReader) -> None:
        self._held = {slot: each for slot, each in self._held.items() if each is not reader}
        self._reading = {slot: each for slot, each in self._reading.items() if each[0] is not reader}
