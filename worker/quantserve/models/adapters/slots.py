"""The adapters that one rank holds, and the layers that apply them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from quantserve.errors import CheckpointError
from quantserve.models.adapters.pack import AdapterPacker, Segment
from quantserve.models.adapters.peft_config import MERGE
from quantserve.models.adapters.spec import AdapterSpec, Footprint
from quantserve.models.adapters.targets import key_of_view
from quantserve.models.describe.tensors import Matrix, Norm
from quantserve_kernels.host_memory import as_tensor, huge_pages
from quantserve_kernels.low_rank import ABSENT, Entry, LowRank, padded
from quantserve_kernels.ops import Ops


class SlotContents(NamedTuple):
    """On the host, and ready for any slot."""

    data: Tensor
    entries: Tensor  # [segments, the fields of Entry], with offsets into `data`

    def digest(self) -> bytes:
        return hashlib.sha256(self.data.view(torch.uint8).numpy().data).digest()


class _Filled(NamedTuple):
    length: int
    entries: Tensor  # as in SlotContents


class AdaptedLayer:
    def __init__(self, slots: AdapterSlots, segments: Sequence[Segment]) -> None:
        self._slots = slots
        self.segments = segments
        self.low_rank: LowRank | None = None  # while no adapter changes this layer, it launches nothing

    @property
    def is_active(self) -> bool:
        return self.low_rank is not None and self._slots.of_rows is not None

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if self.low_rank is not None and (rows := self._slots.of_rows) is not None:
            self._slots.ops.add_low_rank(x, out, self.low_rank, rows)

    def embed(self, ids: Tensor, out: Tensor) -> None:
        if self.low_rank is not None and (rows := self._slots.of_rows) is not None:
            ops = self._slots.ops
            looked_up = ops.empty(len(ids), max(out.shape[1], self.low_rank.most_rank))
            ops.look_up_low_rank(ids, looked_up, self.low_rank, rows)
            self(looked_up, out)


class AdapterSlots:
    def __init__(self, ops: Ops, adapters: Collection[AdapterSpec], count: int) -> None:
        """It begins with `count` slots, each with room for any of `adapters`."""
        self.ops = ops
        self.of_rows: Tensor | None = None  # the slot of each row of the pass that is running, if any has one
        self.count = count
        self.first_adapters = adapters
        self._layers: list[AdaptedLayer] = []
        self._slot_elements = 0
        self._pool = torch.empty(0)
        self._filled: dict[int, _Filled] = {}  # by slot

    def linear(self, matrices: Sequence[Matrix]) -> AdaptedLayer:
        return self._layer([Segment(key, list(run)) for key, run in groupby(matrices, key_of_view)])

    def norm(self, norm: Norm) -> AdaptedLayer:
        return self._layer([Segment(key_of_view(norm), norm)])

    def table(self, key: str, matrix: Matrix) -> AdaptedLayer:
        """The embedding or the head."""
        return self._layer([Segment(key, [matrix])])

    def allocate(self, targets: Collection[str]) -> None:
        """Once the model is built. `targets` are the keys of this rank's modules."""
        self._segments = [segment for layer in self._layers for segment in layer.segments]
        self._unapplied = set(targets) - {segment.key for segment in self._segments}
        if self.first_adapters:
            self.arrange(self.count, self.measure(self.first_adapters))

    def measure(self, adapters: Collection[AdapterSpec]) -> Footprint:
        modules = frozenset(key for adapter in adapters for key in adapter.changes)
        if missed := modules & self._unapplied:
            raise CheckpointError.of("unsupported_adapter", f"No layer applies a change of {min(missed)}. {MERGE}")
        elements = max(map(self._elements_of, adapters), default=0)
        return Footprint(
            slot_bytes=elements * self.ops.cache_dtype.itemsize,
            modules=modules,
            rank=max((adapter.rank for adapter in adapters), default=0),
        )

    def arrange(self, count: int, footprint: Footprint) -> None:
        """Make `count` slots. Those that remain keep their contents. If memory runs out, nothing has changed.

        Steps that were recorded with adapters must not be replayed after this.
        """
        device = self.ops.device
        slot_elements = footprint.slot_bytes // self.ops.cache_dtype.itemsize
        filled = {slot: each for slot, each in self._filled.items() if slot < count and each.length <= slot_elements}
        pool = self._pool
        if (count, slot_elements) != (self.count, self._slot_elements) or not len(pool):
            pool = self.ops.new_adapter_pool(max(1, count * slot_elements))
            for slot, each in filled.items():
                pool[slot * slot_elements :][: each.length] = self._pool[slot * self._slot_elements :][: each.length]
        table = torch.tensor(Entry(), device=device).repeat(count, len(self._segments), 1)
        for slot, each in filled.items():
            table[slot] = _shifted(each.entries, slot * slot_elements)

        operands: dict[AdaptedLayer, LowRank] = {}
        first = 0
        for layer in self._layers:
            widths = [segment.outputs for segment in layer.segments]
            if count and any(segment.key in footprint.modules for segment in layer.segments):
                operands[layer] = LowRank(
                    pool=pool,
                    entries=table[:, first : first + len(widths)],
                    starts=torch.tensor(list(accumulate(widths, initial=0)), dtype=torch.int32, device=device),
                    widest=max(widths),
                    most_rank=footprint.rank,
                )
            first += len(widths)

        self.count = count
        self._slot_elements = slot_elements
        self._pool = pool
        self._table = table
        self._filled = filled
        for layer in self._layers:
            layer.low_rank = operands.get(layer)

    @contextmanager
    def for_rows(self, slots: Tensor | None) -> Iterator[None]:
        self.of_rows = slots
        try:
            yield
        finally:
            self.of_rows = None

    def read(self, adapter: AdapterSpec, packer: AdapterPacker) -> SlotContents:
        """On any thread, during steps too."""
        dtype = self.ops.cache_dtype
        # Mapped, since this thread's heap would keep several such blocks once they are freed.
        data = as_tensor(huge_pages(max(1, self._elements_of(adapter)) * dtype.itemsize, huge=False), dtype)
        entries = []
        filled = 0
        for segment in self._segments:
            if segment.key not in adapter.changes:
                entries.append(Entry())
                continue
            packed = packer.pack(segment)
            offsets = {}
            for name, values in packed.tensors.items():
                if not data[filled : filled + len(values)].copy_(values).isfinite().all():
                    raise _not_finite(segment.key, data.dtype)
                offsets[name] = filled
                filled += padded(len(values))
            entries.append(Entry(rank=packed.rank, **offsets))
        return SlotContents(data[:filled], torch.tensor(entries, dtype=torch.int64).view(-1, len(Entry._fields)))

    def fill(self, slot: int, contents: SlotContents) -> None:
        """No step in flight may read that slot."""
        start = slot * self._slot_elements
        self._pool[start : start + len(contents.data)] = contents.data
        self._table[slot] = _shifted(contents.entries, start)
        self._filled[slot] = _Filled(len(contents.data), contents.entries)

    def _layer(self, segments: Sequence[Segment]) -> AdaptedLayer:
        self._layers.append(AdaptedLayer(self, segments))
        return self._layers[-1]

    def _elements_of(self, adapter: AdapterSpec) -> int:
        changes = adapter.changes
        return sum(segment.elements(changes[segment.key]) for segment in self._segments if segment.key in changes)


def _shifted(entries: Tensor, start: int) -> Tensor:
    """For contents that lie at `start` in the pool."""
    entries = entries.clone()
    offsets = entries[:, 1:]
    offsets[offsets != ABSENT] += start
    return entries


def _not_finite(key: str, dtype: torch.dtype) -> CheckpointError:
    kind = str(dtype).removeprefix("torch.")
    message = f"{key} holds NaN, or numbers beyond {kind}, so its training diverged. Use an earlier checkpoint of it."
    return CheckpointError.of("damaged_adapter", message)
