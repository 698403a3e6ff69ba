"""Where each of GGUF's block types keeps its codes and scales. Each function takes uint8 [blocks, bytes]."""

from __future__ import annotations

import numpy as np

from quantserve.formats.gguf.bits import Array, Decoded, cut, fields, half, join, scaled

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def q1_0(blocks: Array) -> Decoded:
    return Decoded(fields(cut(blocks, 2, 16), bits=1, run=1) * 2 + 7, half(blocks, 0))


def q2_0(blocks: Array) -> Decoded:
    return Decoded(fields(cut(blocks, 2, 16), bits=2, run=1) + 7, half(blocks, 0))


def q4_0(blocks: Array) -> Decoded:
    """IQ4_NL's too."""
    return Decoded(_nibbles(blocks, 2), half(blocks, 0))


def q4_1(blocks: Array) -> Decoded:
    return _centered(_nibbles(blocks, 4), 4, half(blocks, 0), half(blocks, 2))


def q5_0(blocks: Array) -> Decoded:
    return Decoded(_five_bits(blocks, 2), half(blocks, 0))


def q5_1(blocks: Array) -> Decoded:
    return _centered(_five_bits(blocks, 4), 5, half(blocks, 0), half(blocks, 2))


def q8_0(blocks: Array) -> Decoded:
    return Decoded(cut(blocks, 2, 32) ^ 128, half(blocks, 0))


def q2_k(blocks: Array) -> Decoded:
    multiples = cut(blocks, 0, 16)
    codes = fields(cut(blocks, 16, 64), bits=2, run=32) + 8
    return Decoded(codes, scaled(half(blocks, 80), multiples & 15), -scaled(half(blocks, 82), multiples >> 4))


def q3_k(blocks: Array) -> Decoded:
    codes = join(fields(cut(blocks, 32, 64), bits=2, run=32), fields(cut(blocks, 0, 32), bits=1, run=32), 2)
    multiples = join(fields(cut(blocks, 96, 8), bits=4, run=8), fields(cut(blocks, 104, 4), bits=2, run=4), 4)
    return Decoded(codes + 4, scaled(half(blocks, 108), multiples.view(np.int8) - 32))


def q4_k(blocks: Array) -> Decoded:
    codes = fields(cut(blocks, 16, 128), bits=4, run=32)
    return _centered(codes, 4, *_scales_and_minimums(blocks))


def q5_k(blocks: Array) -> Decoded:
    codes = join(fields(cut(blocks, 48, 128), bits=4, run=32), fields(cut(blocks, 16, 32), bits=1, run=32), 4)
    return _centered(codes, 5, *_scales_and_minimums(blocks))


def q6_k(blocks: Array) -> Decoded:
    codes = join(fields(cut(blocks, 0, 128), bits=4, run=64), fields(cut(blocks, 128, 64), bits=2, run=32), 4)
    return Decoded(codes, scaled(half(blocks, 208), cut(blocks, 192, 16).view(np.int8)))


def iq4_xs(blocks: Array) -> Decoded:
    codes = fields(cut(blocks, 8, 128), bits=4, run=16)
    multiples = join(fields(cut(blocks, 4, 4), bits=4, run=1), fields(cut(blocks, 2, 2), bits=2, run=1), 4)
    return Decoded(codes, scaled(half(blocks, 0), multiples.view(np.int8) - 32))


def mxfp4(blocks: Array) -> Decoded:
    exponents = cut(blocks, 0, 1).astype(np.uint32)
    powers = np.maximum(exponents << 23, 1 << 22)  # the least, 2 ** -127, is subnormal
    return Decoded(_nibbles(blocks, 1), powers.view(np.float32))


def nvfp4(blocks: Array) -> Decoded:
    """Its scales are E4M3 without a sign, and ggml reads the code of NaN as 0."""
    stored = cut(blocks, 0, 4)
    magnitudes = np.where(stored == 0x7F, 0, stored & 0x7F).astype(np.uint16)
    scales = (magnitudes << 7).view(np.float16) * np.float16(256)  # the exponents' biases are 7 and 15
    return Decoded(fields(cut(blocks, 4, 32), bits=4, run=8), scales)


def tq1_0(blocks: Array) -> Decoded:
    """A byte is a fraction of 256, whose leading digits in base 3 are the codes."""
    digits = []
    for start, run, count in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        fractions = cut(blocks, start, run).reshape(-1, run).astype(np.uint16)
        for _ in range(count):
            fractions = (fractions & 255) * 3
            digits.append((fractions >> 8).astype(np.uint8))
    return Decoded(np.hstack(digits).ravel() + 7, half(blocks, 52))


def tq2_0(blocks: Array) -> Decoded:
    return Decoded(fields(cut(blocks, 0, 64), bits=2, run=32) + 7, half(blocks, 64))


def _nibbles(blocks: Array, start: int) -> Array:
    return fields(cut(blocks, start, 16), bits=4, run=16)


def _five_bits(blocks: Array, start: int) -> Array:
    return join(_nibbles(blocks, start + 4), fields(cut(blocks, start, 4), bits=1, run=1), 4)


def _scales_and_minimums(blocks: Array) -> tuple[Array, Array]:
    """Twelve bytes hold 6 bits for each of eight groups' scales, and as many for their minimums."""
    first, second, nibbles = (cut(blocks, start, 4).view(np.uint32) for start in (4, 8, 12))
    return scaled(half(blocks, 0), _six_bits(first, nibbles)), scaled(-half(blocks, 2), _six_bits(second, nibbles >> 4))


def _six_bits(words: Array, nibbles: Array) -> Array:
    """Four numbers are the low bits of `words`' bytes. Four more have its top bits above the low ones of `nibbles`."""
    later = (nibbles & 0x0F0F0F0F) | (words >> 2 & 0x30303030)
    return np.stack([words & 0x3F3F3F3F, later], axis=1).view(np.uint8).ravel()


def _centered(codes: Array, bits: int, scales: Array, minimums: Array) -> Decoded:
    """GGUF's `code * scale + minimum`, for codes that count from the middle of their range.

    The new offset is exact unless a block's two float16 differ in size far more than a quantizer makes them.
    """
    offsets = scales.astype(np.float32)
    offsets *= 2 ** (bits - 1)
    offsets += minimums
    return Decoded(codes, scales, offsets)
