"""Turn kernel calls into the programs that csrc/program.h describes, and run them."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantserve_kernels.cpu._native import instruction_sets, kernel_names, new_pool, run

ISA_VARIABLE = "QUANTSERVE_INTERNAL_ISA"
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3, torch.int8: 4}
_KERNELS = {name: number for number, name in enumerate(kernel_names().split())}

Argument = Tensor | int | float | None


class Call(NamedTuple):
    kernel: str
    arguments: Sequence[Argument]  # the fields of the kernel's struct, in order

    def encode(self, address: Callable[[Tensor], int] = Tensor.data_ptr) -> bytes:
        layout = "".join(["d" if type(argument) is float else "q" for argument in self.arguments])
        words = [a if type(a) is int else address(a) if isinstance(a, Tensor) else a or 0 for a in self.arguments]
        return struct.pack("qq" + layout, _KERNELS[self.kernel], len(words), *words)

    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]


class Processor:
    """A thread pool and an instruction set: the fastest there is, unless a test names another."""

    def __init__(self, threads: int, isa: str | None = None) -> None:
        tile_widths = dict(instruction_sets())
        self.isa = isa or os.environ.get(ISA_VARIABLE) or next(iter(tile_widths))
        if self.isa not in tile_widths:
            raise ValueError(f"This processor cannot run {self.isa} kernels. It can run: {', '.join(tile_widths)}.")
        self.tile_width = tile_widths[self.isa]
        self._isa_number = list(tile_widths).index(self.isa)
        self._pool = new_pool(threads)

    def call(self, call: Call) -> None:
        self.run(call.encode())

    def run(self, program: bytes) -> None:
        run(self._pool, self._isa_number, program)
