"""One rank's adapters: which it knows, the slots that it has for them, and the slow work that admits a new one."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quantserve.engine.adapter_calls import Ended
from quantserve.engine.ranks import ReferencePart
from quantserve.errors import CheckpointError, OutOfMemory, QuantServeError
from quantserve.heap import trim_heap
from quantserve.models.adapters.reference import AdaptedWeights
from quantserve.models.adapters.slots import AdapterSlots, SlotContents
from quantserve.models.adapters.spec import AdapterSpec, Footprint
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.reference import Context, block, run_with_weights
from quantserve.models.reference_weights import Weights
from quantserve.models.run.read_ahead import reading_threads
from quantserve.plan import Plan
from quantserve.runner import host
from quantserve.runner.adapter_loader import AdapterLoader, AdapterReader
from quantserve.runner.device import advising

log = logging.getLogger(__name__)

_MORE_MEMORY = "Lower --gpu-memory-utilization, or on a CPU raise the memory limit"


class _Reader(AdapterReader):
    """Any failure is the adapter's own. Only so does one in a later read fail its requests, and not the rank."""

    def read(self) -> SlotContents:
        try:
            with advising("reading it", "Raise the memory limit"):
                return super().read()
        except CheckpointError:
            raise
        except OutOfMemory as error:
            raise CheckpointError.of("does_not_fit", str(error)) from None
        except Exception as error:
            log.exception("Failed while reading an adapter")
            raise CheckpointError.of("unreadable_file", f"{error!r} while reading it. Please report this.") from None


class RankAdapters:
    """Implements `AdapterCalls`."""

    def __init__(
        self, plan: Plan, index: int, slots: AdapterSlots, *, neighbours: int, forget_steps: Callable[[], None]
    ) -> None:
        """`forget_steps` drops the steps that were recorded with adapters."""
        self._forget_steps = forget_steps
        self._plan = plan
        self._index = index
        self._slots = slots
        self._neighbours = neighbours
        self._device = slots.ops.device
        self._loader = AdapterLoader(slots)
        self._readers: dict[str, AdapterReader] = {}
        self._job: threading.Thread | None = None
        self._ended = Ended()
        for name, adapter in plan.adapters.items():
            self.add(name, adapter)

    def add(self, key: str, adapter: AdapterSpec) -> None:
        self._readers[key] = _Reader(adapter, self._plan.checkpoint, self._slots)

    def measure(self, keys: list[str] | None) -> Footprint | CheckpointError:
        adapters = self._slots.first_adapters if keys is None else [self._readers[key].adapter for key in keys]
        try:
            return self._slots.measure(adapters)
        except CheckpointError as error:
            return error

    def spare_bytes(self) -> int:
        if self._device.type == "cpu":
            return max(0, host.available_memory() - self._slots.ops.promised_bytes()) // self._neighbours
        # What is free within --gpu-memory-utilization belongs to the largest step, which may not have come yet.
        free, total = torch.cuda.mem_get_info(self._device)
        return min(free, int(total * (1 - self._plan.options.gpu_memory_utilization)))

    def begin_fetch(self, key: str) -> None:
        def fetch() -> None:
            reader.read()

        reader = self._readers[key]
        self._begin("reading it", fetch)

    def arrange(self, slots: int, footprints: list[Footprint]) -> QuantServeError | None:
        self._forget_steps()  # even if this rank then fails: recording runs collectives, so all must do it together
        try:
            with advising("making slots for adapters", _MORE_MEMORY):
                self._slots.arrange(slots, footprints[self._index])
        except OutOfMemory as error:
            return error
        return None

    def load(self, key: str, slot: int, wait_seconds: float) -> bool | CheckpointError:
        return self._loader.load(self._readers[key], slot, wait_seconds)

    def begin_reference(
        self, stage: int, keys: list[str], prompt: list[int], hidden: np.ndarray | None, is_serving: bool
    ) -> None:
        share = self._plan.ranks[self._index]
        if share.stage == stage and share.tensor_index == 0:
            adapters = [self._readers[key].adapter for key in keys]
            self._begin("verifying adapters", partial(self._reference, adapters, prompt, hidden, is_serving))

    def wait_for_job(self, wait_seconds: float) -> bool:
        if self._job is None:
            return True
        self._job.join(wait_seconds)
        return not self._job.is_alive()

    def end_job(self) -> Ended:
        ended = self._ended
        self._job = None
        self._ended = Ended()
        return ended

    def remove(self, key: str) -> None:
        self._loader.forget(self._readers.pop(key))

    def _begin(self, doing: str, work: Callable[[], ReferencePart | None]) -> None:
        def run() -> None:
            try:
                with advising(doing, _MORE_MEMORY):
                    self._ended = Ended(part=work())
            except QuantServeError as error:
                self._ended = Ended(error=error)
            except Exception as error:  # a bug, which must not take the base's streams with it
                log.exception("Failed while %s", doing)
                self._ended = Ended(error=QuantServeError(f"{error!r} while {doing}. Please report this."))
            trim_heap()

        # No daemon: Python would end one in the middle of a torch op, which aborts the process.
        self._job = threading.Thread(target=run, name="adapter-job", daemon=False)
        self._job.start()

    def _reference(
        self, adapters: list[AdapterSpec], prompt: list[int], hidden: np.ndarray | None, is_serving: bool
    ) -> ReferencePart:
        """Beside running streams it leaves the GPU to them, and starts no more threads."""
        stage = self._plan.model.stage(self._plan.ranks[self._index].layers)
        device = torch.device("cpu") if is_serving else self._device
        with (
            reading_threads() if device.type == "cpu" and not is_serving else nullcontext() as readers,
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),  # a new thread has GPU 0
        ):
            weights = AdaptedWeights(
                checkpoint=self._plan.checkpoint,
                device=device,
                readers=readers,
                stage=stage,
                adapters=adapters,
                lengths=[len(prompt)] * len(adapters),
            )
            before = None if hidden is None else torch.from_numpy(hidden)
            found = run_with_weights(weights, stage, [prompt] * len(adapters), before, _block_unless_exiting)
        logprobs = [rows.numpy() for rows in found.logprobs]
        return ReferencePart(hidden=found.hidden.numpy(), logprobs=logprobs, residuals={}, experts={})


def _block_unless_exiting(layer: int, weights: Weights, spec: BlockSpec, hidden: Tensor, context: Context) -> Tensor:
    """A large model's reference takes minutes, which a pod that was told to stop does not have."""
    if not threading.main_thread().is_alive():
        raise QuantServeError("The server is stopping.")
    return block(weights, spec, hidden, context)
