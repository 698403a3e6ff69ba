"""The ways to multiply by a packed weight, and which are worth trying for a number of rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantserve_kernels.cuda import block_fp8, matmul, nvfp4, vendor
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.guard import Guard
from quantserve_kernels.cuda.packing import PackedWeight
from quantserve_kernels.cuda.timing import NOTABLE
from quantserve_kernels.cuda.truth import TOLERANCE

BUCKETS = tuple(2**power for power in range(13))  # of rows; the last also stands for anything larger
_PROGRAMS_A_PROCESSOR = (2, 1, 3, 4)  # what splitting aims at, the likeliest first
_MOST_SPLITS = 16
_MOST_PARTIAL_ROWS = 512  # that one program has to add up
_DEQUANTIZE_FROM = 512  # rows, until something has been measured
_DEQUANTIZE_FROM_ON_TURING = 16  # whose tile has one row


@dataclass(frozen=True)
class Method:
    name: str
    run: Callable[[Tensor, Any, Tensor | None, Tensor], None]  # x, weight, bias, out
    rounds_inputs: bool = False  # to 8 bits, or to two FP4 numbers

    @property
    def tolerance(self) -> float:
        """The largest error that rounding explains, in standard deviations of the result."""
        return 0.4 if self.rounds_inputs else TOLERANCE

    @property
    def handicap(self) -> float:
        """A factor on its time, so that precision is lost only for a notable gain."""
        return NOTABLE if self.rounds_inputs else 1.0


class Methods:
    def __init__(self, gpu: Gpu, guard: Guard) -> None:
        self._gpu, self._guard = gpu, guard
        self.arrivals = torch.zeros(max(_PROGRAMS_A_PROCESSOR) * gpu.processors, dtype=torch.int32, device=gpu.device)

    def candidates(self, weight: PackedWeight, rows: int) -> list[Method]:
        """Methods for up to `rows` rows, the best guess first. That one never rounds activations."""
        gpu = self._gpu
        tiles = [tile for tile in matmul.tiles(gpu, weight.form) if self._guard.allows(f"tile {tile.rows}")]
        fitting = [tile for tile in tiles if tile.rows < 2 * rows][-2:] or tiles[:1]
        fused = [self.fused(tile, splits) for tile in fitting[::-1] for splits in self._splits(weight, rows, tile)]
        dequantized = Method("dequantize", partial(vendor.dequantized, gpu))
        if rows < (_DEQUANTIZE_FROM if gpu.has_tensor_cores else _DEQUANTIZE_FROM_ON_TURING):
            found = [*fused, dequantized]
        elif gpu.has_tensor_cores or rows < 4 * _DEQUANTIZE_FROM_ON_TURING or not self._guard.allows(dequantized.name):
            found = [dequantized, *fused]
        else:
            found = [dequantized]
        if vendor.takes_8_bit_activations(gpu, weight):
            found.append(Method("8-bit activations", partial(vendor.eight_bit, gpu), rounds_inputs=True))
        if block_fp8.suits(gpu, weight) and rows >= block_fp8.FEWEST_ROWS:
            found.append(Method("8-bit activations", partial(block_fp8.multiply, gpu), rounds_inputs=True))
        if nvfp4.suits(gpu, weight) and rows >= nvfp4.FEWEST_ROWS:
            found.append(Method("4-bit activations", partial(nvfp4.multiply, gpu), rounds_inputs=True))
        return [method for method in found if self._guard.allows(method.name)]

    def fused(self, tile: matmul.Tile, splits: int) -> Method:
        run = partial(matmul.multiply, self._gpu, tile=tile, splits=splits, arrivals=self.arrivals)
        return Method(f"tile {tile.rows}, split {splits}", run)

    def forget_failure(self) -> None:
        """A launch that went wrong may have left its splits half counted."""
        self.arrivals.zero_()

    def _splits(self, weight: PackedWeight, rows: int, tile: matmul.Tile) -> list[int]:
        steps, padded_rows, _ = weight.words.shape
        tiles = ceil_div(rows, tile.rows) * ceil_div(padded_rows, matmul.OUTPUTS)
        return split_counts(self._gpu, tile, tiles, steps)


def split_counts(gpu: Gpu, tile: matmul.Tile, tiles: int, steps: int) -> list[int]:
    """Into how many parts to cut the steps, so that so many tiles fill the GPU. The best guess is first."""
    most = min(_MOST_SPLITS, _MOST_PARTIAL_ROWS // tile.rows, steps // 2) if tile.can_split else 1
    wanted = [max(1, min(most, each * gpu.processors // tiles)) for each in _PROGRAMS_A_PROCESSOR]
    return list(dict.fromkeys(ceil_div(steps, ceil_div(steps, splits)) for splits in wanted))
