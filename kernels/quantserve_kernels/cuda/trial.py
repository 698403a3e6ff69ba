"""One product by a packed weight, to check and to time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

import torch

from quantserve_kernels.cuda import vendor
from quantserve_kernels.cuda.gpu import Gpu, ceil_div
from quantserve_kernels.cuda.methods import Method
from quantserve_kernels.cuda.packing import Layout, kernel_input
from quantserve_kernels.cuda.timing import BEYOND_CACHE
from quantserve_kernels.cuda.truth import KnownProduct, Truth

MOST_TURNS = 16


class Trial:
    def __init__(self, gpu: Gpu, truth: Truth, weights: Sequence[Layout], rows: int, *, is_head: bool = False) -> None:
        """The weights are alike, and `truth` is the first one's."""
        self._gpu, self._weights, weight = gpu, weights, weights[0]
        self._known = KnownProduct(truth, rows, weight.dtype, gpu.device)
        self._x = kernel_input(gpu, self._known.x, weight)
        self._out = gpu.empty(rows, weight.shape[0], dtype=torch.float32 if is_head else weight.dtype)

    def error(self, method: Method) -> float:
        method.run(self._x, self._weights[0], None, self._out.fill_(torch.nan))
        return self._known.error(self._out)

    def calls(self, method: Method) -> list[Callable[[], object]]:
        """Serving finds no weight in the L2 cache, so take them in turn."""
        turns = islice(cycle(self._weights), self._turns(self._weights[0].nbytes))
        return [partial(method.run, self._x, weight, None, self._out) for weight in turns]

    def unquantized_calls(self) -> list[Callable[[], object]]:
        outputs, columns = self._out.shape[1], self._x.shape[1]
        nbytes = 2 * outputs * columns
        copies = min(self._turns(nbytes), ceil_div(BEYOND_CACHE, nbytes))
        dense = self._gpu.empty(copies, outputs, columns, dtype=self._x.dtype).normal_(std=0.01)
        turns = islice(cycle(dense), self._turns(nbytes))
        return [partial(vendor.dense, self._x, weight, None, self._out) for weight in turns]

    def _turns(self, nbytes: int) -> int:
        return 2 if self._x.shape[0] > 512 else min(max(4, BEYOND_CACHE // nbytes), MOST_TURNS)
