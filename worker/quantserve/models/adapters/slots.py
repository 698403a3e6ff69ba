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
from quantserve.models.adapters.spec import AdapterSpec
from quantserve.models.adapters.targets import key_of_view
from quantserve.models.describe.tensors import Matrix, Norm
from quantserve_kernels.low_rank import ABSENT, Entry, LowRank, padded
from quantserve_kernels.ops import Ops


class SlotContents(NamedTuple):
    """On the host, and ready for any slot."""

    data: Tensor
    entries: Tensor  # [segments, the fields of Entry], with offsets into `data`

    def digest(self) -> bytes:
        return hashlib.sha256(self.data.view(torch.uint8).numpy().data).digest()


class AdaptedLayer:
    low_rank: LowRank  # set once all the layers are known

    def __init__(self, slots: AdapterSlots, segments: Sequence[Segment]) -> None:
        self._slots = slots
        self.segments = segments

    @property
    def is_active(self) -> bool:
        return self._slots.of_rows is not None

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if (rows := self._slots.of_rows) is not None:
            self._slots.ops.add_low_rank(x, out, self.low_rank, rows)

    def embed(self, ids: Tensor, out: Tensor) -> None:
        if (rows := self._slots.of_rows) is not None:
            ops = self._slots.ops
            looked_up = ops.empty(len(ids), max(out.shape[1], self.low_rank.most_rank))
            ops.look_up_low_rank(ids, looked_up, self.low_rank, rows)
            self(looked_up, out)


class AdapterSlots:
    def __init__(self, ops: Ops, adapters: Collection[AdapterSpec], count: int) -> None:
        self.ops = ops
        self.of_rows: Tensor | None = None  # the slot of each row of the pass that is running, if any has one
        self._adapters = adapters
        self._count = count
        self._changed = {key for adapter in adapters for key in adapter.changes}
        self._layers: list[AdaptedLayer] = []

    def linear(self, matrices: Sequence[Matrix]) -> AdaptedLayer | None:
        return self._layer([Segment(key, list(run)) for key, run in groupby(matrices, key_of_view)])

    def norm(self, norm: Norm) -> AdaptedLayer | None:
        return self._layer([Segment(key_of_view(norm), norm)])

    def table(self, key: str, matrix: Matrix) -> AdaptedLayer | None:
        """The embedding or the head."""
        return self._layer([Segment(key, [matrix])])

    def allocate(self, targets: Collection[str]) -> None:
        """Once the model is built. `targets` are the keys of this rank's modules."""
        if not self._adapters:
            return
        self._segments = [segment for layer in self._layers for segment in layer.segments]
        if missed := self._changed.intersection(targets) - {segment.key for segment in self._segments}:
            raise ValueError(f"No layer applies the adapters' changes of {min(missed)}.")
        self._slot_elements = max(1, *map(self._elements_of, self._adapters))
        self._pool = self.ops.new_adapter_pool(self._count * self._slot_elements)
        self._entries = torch.tensor(Entry(), device=self.ops.device).repeat(self._count, len(self._segments), 1)
        most_rank = max(adapter.rank for adapter in self._adapters)
        tables = self._entries.split([len(layer.segments) for layer in self._layers], 1) if self._layers else ()
        for layer, entries in zip(self._layers, tables, strict=True):
            widths = [segment.outputs for segment in layer.segments]
            starts = torch.tensor(list(accumulate(widths, initial=0)), dtype=torch.int32, device=self.ops.device)
            layer.low_rank = LowRank(
                pool=self._pool, entries=entries, starts=starts, widest=max(widths), most_rank=most_rank
            )

    @contextmanager
    def for_rows(self, slots: Tensor | None) -> Iterator[None]:
        self.of_rows = slots
        try:
            yield
        finally:
            self.of_rows = None

    def read(self, adapter: AdapterSpec, packer: AdapterPacker) -> SlotContents:
        """On any thread, during steps too."""
        data = torch.zeros(self._elements_of(adapter), dtype=self._pool.dtype)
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
        entries = contents.entries.clone()
        offsets = entries[:, 1:]
        offsets[offsets != ABSENT] += start
        self._entries[slot] = entries

    def _layer(self, segments: Sequence[Segment]) -> AdaptedLayer | None:
        if self._changed.isdisjoint(segment.key for segment in segments):
            return None
        self._layers.append(AdaptedLayer(self, segments))
        return self._layers[-1]

    def _elements_of(self, adapter: AdapterSpec) -> int:
        changes = adapter.changes
        return sum(segment.elements(changes[segment.key]) for segment in self._segments if segment.key in changes)


def _not_finite(key: str, dtype: torch.dtype) -> CheckpointError:
    kind = str(dtype).removeprefix("torch.")
    message = f"{key} holds NaN, or numbers beyond {kind}, so its training diverged. Use an earlier checkpoint of it."
    return CheckpointError.of("damaged_adapter", message)
