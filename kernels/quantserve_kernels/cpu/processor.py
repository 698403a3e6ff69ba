"""Turn kernel calls into the programs that csrc/program.h describes, and run them."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantserve_kernels.cpu._native import instruction_sets, is_zen5, kernel_names, new_pool, run

ISA_VARIABLE = "QUANTSERVE_INTERNAL_ISA"
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3, torch.int8: 4, torch.int16: 5}
_KERNELS = {name: number for number, name in enumerate(kernel_names().split())}

Argument = Tensor | int | float | None


class Call(NamedTuple):
    kernel: str
    arguments: Sequence[Argument]  # the fields of the kernel's struct, in order

    def encode(self, address: Callable[[Tensor], int] = Tensor.data_ptr) -> bytes:
        return encode_struct((_KERNELS[self.kernel], len(self.arguments), *self.arguments), address)

    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]


def encode_struct(fields: Sequence[Argument], address: Callable[[Tensor], int] = Tensor.data_ptr) -> bytes:
    layout, pointers = _layout(tuple(map(type, fields)))
    words: list[Any] = list(fields)
    for index in pointers:
        words[index] = 0 if words[index] is None else address(words[index])
    return layout.pack(*words)


@functools.cache
def _layout(types: tuple[type, ...]) -> tuple[struct.Struct, list[int]]:
    """How to pack fields of these types, and which of them are pointers."""
    words = "".join("d" if kind is float else "q" for kind in types)
    return struct.Struct(words), [i for i, kind in enumerate(types) if issubclass(kind, Tensor | None)]


class _Structs(bytearray):
    fields: Sequence[Sequence[Argument]]  # the bytes hold only their tensors' addresses


class Processor:
    """A thread pool and an instruction set: the fastest there is, unless a test names another."""

    def __init__(self, threads: int, isa: str | None = None) -> None:
        tile_widths = dict(instruction_sets())
        self.isa = isa or os.environ.get(ISA_VARIABLE) or next(iter(tile_widths))
        if self.isa not in tile_widths:
            raise ValueError(f"This processor cannot run {self.isa} kernels. It can run: {', '.join(tile_widths)}.")
        self.tile_width = tile_widths[self.isa]
        self.prefers_one_run = is_zen5()  # its cores read one run of memory faster than several
        self.prefers_winograd = is_zen5() and self.isa == "avx512_vnni"  # they add twice as fast as they multiply
        self._isa_number = list(tile_widths).index(self.isa)
        self._pool = new_pool(threads)

    def structs(self, fields: Sequence[Sequence[Argument]]) -> Tensor:
        """An array of structs for calls to point to. It keeps alive what they point to in turn."""
        array = _Structs(b"".join(map(encode_struct, fields)))
        array.fields = fields
        return torch.frombuffer(array, dtype=torch.uint8)

    def call(self, call: Call) -> None:
        self.run(call.encode())

    def run(self, program: bytes) -> None:
        run(self._pool, self._isa_number, program)
