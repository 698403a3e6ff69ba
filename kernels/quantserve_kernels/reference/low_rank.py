"""LoRA in plain torch."""

from __future__ import annotations

from itertools import pairwise

from torch import Tensor

from quantserve_kernels.low_rank import ABSENT, Entry, LowRank, from_panels


def add_low_rank(x: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
    pool = layer.pool
    for slot in set(slots.tolist()) - {ABSENT}:
        rows = slots == slot
        entries = map(Entry._make, layer.entries[slot].tolist())
        for entry, (start, stop) in zip(entries, pairwise(layer.starts.tolist()), strict=True):
            width = stop - start
            total = out[rows, start:stop].float()
            if entry.affine != ABSENT:
                gain, shift = pool[entry.affine : entry.affine + 2 * width].float().chunk(2)
                total += gain * total + shift
            if entry.rank:
                inner = x[rows].float()
                if entry.down != ABSENT:
                    inner = inner @ from_panels(pool, entry.down, entry.rank, x.shape[1]).float().T
                total += inner[:, : entry.rank] @ from_panels(pool, entry.up, width, entry.rank).float().T
            out[rows, start:stop] = total.to(out.dtype)


def look_up_low_rank(ids: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
    for slot in set(slots.tolist()) - {ABSENT}:
        rows = slots == slot
        entry = Entry._make(layer.entries[slot, 0].tolist())
        if entry.lookup != ABSENT:
            table = layer.pool[entry.lookup :].unfold(0, entry.rank, entry.rank)
            out[rows, : entry.rank] = table[ids[rows].long()].to(out.dtype)
