"""Choose the tile of a grouped matmul from its shapes, among those that have been checked on the device."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from quantserve_kernels.cuda import grouped
from quantserve_kernels.cuda.banks import Bank, PackedGroup
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.guard import SETTING, Guard
from quantserve_kernels.cuda.matmul import OUTPUTS, Tile
from quantserve_kernels.cuda.methods import Methods, split_counts
from quantserve_kernels.cuda.packing import aligned_input
from quantserve_kernels.cuda.router import group_choices
from quantserve_kernels.cuda.truth import TOLERANCE, KnownProduct, Truth
from quantserve_kernels.grouped import Grouping
from quantserve_kernels.ops import Unusable

log = logging.getLogger(__name__)

_HEADROOM = 1.5  # routing is uneven, and a matrix that overflows its tile is decoded twice


@dataclass(kw_only=True)
class _Alike:
    """The first of the banks that share a signature, and the tiles that all of them may use, narrowest first."""

    group: PackedGroup
    bank: Bank
    truth: Truth  # of its first member
    tiles: list[Tile]


class BankSelector:
    """Tiles are not timed: their speed depends on the routing, which random inputs do not imitate."""

    def __init__(self, gpu: Gpu, methods: Methods, guard: Guard) -> None:
        self._gpu, self._methods, self._guard = gpu, methods, guard
        self._alike: dict[str, _Alike] = {}

    def add(self, group: PackedGroup, truths: Sequence[Truth]) -> None:
        for bank, truth in zip(group.banks, truths, strict=True):
            tiles = list(grouped.tiles(self._gpu, bank.form))
            self._alike.setdefault(bank.signature, _Alike(group=group, bank=bank, truth=truth, tiles=tiles))

    def choose(self, bank: Bank, grouping: Grouping) -> tuple[Tile, int]:
        """A tile, and the number of splits."""
        pairs_a_matrix = grouping.pairs.shape[0] / (grouping.starts.shape[0] - 1)
        tiles = self._alike[bank.signature].tiles
        tile = next((tile for tile in tiles if tile.rows >= _HEADROOM * pairs_a_matrix), tiles[-1])
        if not grouped.can_split(tile):
            return tile, 1
        likely_pairs = max(1, round(pairs_a_matrix * len(bank.matrices)))
        programs = grouped.most_tiles(likely_pairs, len(bank.matrices), tile) * ceil_div(len(bank.outputs), OUTPUTS)
        return tile, split_counts(self._gpu, tile, programs, bank.most_steps)[0]

    def check(self) -> None:
        """Drop the tiles that go wrong. It also compiles them all, so that no request waits for that."""
        for signature, alike in self._alike.items():
            alike.tiles = [tile for tile in alike.tiles if self._works(alike, tile)]
            if not alike.tiles:
                raise Unusable(
                    f"No kernel multiplies by {signature} correctly on {self._gpu.name}; "
                    f"the log says how each failed, unless {SETTING} excludes it. "
                    "Use --kernels reference, and report this."
                )

    def _works(self, alike: _Alike, tile: Tile) -> bool:
        name = f"grouped tile {tile.rows}"
        if not self._guard.allows(name):
            return False
        reason = self._guard.why_wrong(name, partial(self._error, alike, tile), TOLERANCE)
        if reason is not None:
            log.warning("Dropped kernel '%s' for %s: %s", name, alike.bank.signature, reason)
            self._methods.forget_failure()
        return reason is None

    def _error(self, alike: _Alike, tile: Tile) -> float:
        """Of a full tile and a ragged one, all of whose pairs choose the bank's first member."""
        gpu, group, bank, rows = self._gpu, alike.group, alike.bank, tile.rows + 1
        known = KnownProduct(alike.truth, rows, group.dtype, gpu.device)
        chosen = torch.full((rows, 1), bank.matrices.start, dtype=torch.int32, device=gpu.device)
        grouping = group_choices(gpu, chosen, bank.matrices.stop, None)
        x = aligned_input(gpu, known.x, group.dtype)
        errors = []
        for splits in 1, 2:
            out = gpu.empty(rows, group.shape[0], dtype=group.dtype).fill_(torch.nan)
            grouped.multiply(gpu, x, replace(bank, bias=None), grouping, out, tile, splits, self._methods.arrivals)
            errors.append(known.error(out[:, bank.outputs.start : bank.outputs.stop]))
        return max(errors)
