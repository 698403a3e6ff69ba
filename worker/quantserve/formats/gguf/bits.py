"""Cuts fields out of GGUF's blocks.

numpy is slow along short axes, so each step here treats a run of bytes as one element, or works on flat arrays.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BITS_OF_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64)


class Decoded(NamedTuple):
    """Each is in the order of the weights, and means what the field of `QuantWeight` does."""

    codes: Array
    scales: Array
    offsets: Array | None = None


def cut(blocks: Array, start: int, length: int) -> Array:
    """These bytes of every block, one after another."""
    return blocks[:, start : start + length].view(f"V{length}").copy().view(np.uint8).ravel()


def half(blocks: Array, start: int) -> Array:
    return cut(blocks, start, 2).view(np.float16)


def fields(packed: Array, bits: int, run: int) -> Array:
    """A byte for each field. Every `run` bytes give their lowest fields, then their next fields, and so on."""
    if bits == 1 and run == 1:
        return _BITS_OF_BYTES.take(packed).view(np.uint8)
    count = 8 // bits
    words = packed.view(f"u{min(run, 8)}")
    mask = int.from_bytes(bytes([2**bits - 1] * words.itemsize))
    result = np.empty((len(packed) // run, count), f"V{run}")
    field = np.empty_like(words)
    for index in range(count):
        np.right_shift(words, index * bits, out=field)
        field &= mask
        result[:, index] = field.view(result.dtype)
    return result.view(np.uint8).ravel()


def join(low: Array, high: Array, low_bits: int) -> Array:
    """Each byte of `high` above its byte of `low`. Both are overwritten."""
    high *= 2**low_bits
    low |= high
    return low


def scaled(block_scales: Array, multiples: Array) -> Array:
    """Each block's float16 times its groups' small integers, which is exact in float32."""
    result = block_scales.astype(np.float32).repeat(len(multiples) // len(block_scales))
    result *= multiples
    return result
