"""IQ1 to IQ3, whose blocks hold indices into fixed grids of 4 or 8 weights. The gguf package has the grids.

A grid has at most 8 distinct values, so a code is a value's index, plus 8 where the block's sign bit is set.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from quantserve.formats.gguf.bits import Array, Decoded, cut, fields, half, join, scaled

# Where a block stores seven signs, the eighth makes their number even.
_EIGHT_SIGNS = np.array([seven | (seven.bit_count() & 1) << 7 for seven in range(128)], np.uint8)


def grid_table(name: str) -> Array:
    """The value of each of the 16 codes."""
    values = np.unique(_grid(name))
    values = np.pad(values, (0, 8 - len(values)))
    if name.startswith("IQ1"):  # its sign is that of 1/8, which is added to every weight
        return np.concatenate([8 * values + 1, 8 * values - 1])
    return np.concatenate([values, -values])


def iq1_s(blocks: Array) -> Decoded:
    words = cut(blocks, 34, 16).view(np.uint16)
    indices = cut(blocks, 2, 32) | _word_fields(words, 3) << 8
    signs = (words >> 15).astype(np.uint8).repeat(4) * 255
    return Decoded(_codes("IQ1_S", indices, signs), _odd_multiples(half(blocks, 0), words >> 12 & 7) / 8)


def iq1_m(blocks: Array) -> Decoded:
    nibbles = fields(cut(blocks, 32, 16), bits=4, run=1)
    indices = cut(blocks, 0, 32) | (nibbles & 7).astype(np.uint16) << 8
    words = cut(blocks, 48, 8).view(np.uint16)
    tops = words >> 12  # four of them make the block's float16
    block_scales = (tops[0::4] | tops[1::4] << 4 | tops[2::4] << 8 | tops[3::4] << 12).view(np.float16)
    codes = _codes("IQ1_M", indices, (nibbles >> 3) * 255)
    return Decoded(codes, _odd_multiples(block_scales, _word_fields(words, 3)) / 8)


def iq2_xxs(blocks: Array) -> Decoded:
    pairs = cut(blocks, 2, 64).view(np.uint32)
    indices = pairs[0::2].copy().view(np.uint8)
    words = pairs[1::2]
    codes = _codes("IQ2_XXS", indices, _EIGHT_SIGNS.take(_word_fields(words, 7)))
    return Decoded(codes, _odd_multiples(half(blocks, 0), words >> 28) / 8)


def iq2_xs(blocks: Array) -> Decoded:
    words = cut(blocks, 2, 64).view(np.uint16)
    codes = _codes("IQ2_XS", words & 511, _EIGHT_SIGNS.take(words >> 9))
    return Decoded(codes, _odd_multiples(half(blocks, 0), fields(cut(blocks, 66, 8), bits=4, run=1)) / 8)


def iq2_s(blocks: Array) -> Decoded:
    high = fields(cut(blocks, 66, 8), bits=2, run=1).astype(np.uint16)
    codes = _codes("IQ2_S", cut(blocks, 2, 32) | high << 8, cut(blocks, 34, 32))
    return Decoded(codes, _odd_multiples(half(blocks, 0), fields(cut(blocks, 74, 8), bits=4, run=1)) / 8)


def iq3_xxs(blocks: Array) -> Decoded:
    words = cut(blocks, 66, 32).view(np.uint32)
    codes = _codes("IQ3_XXS", cut(blocks, 2, 64), _EIGHT_SIGNS.take(_word_fields(words, 7)))
    return Decoded(codes, _odd_multiples(half(blocks, 0), words >> 28) / 4)


def iq3_s(blocks: Array) -> Decoded:
    high = fields(cut(blocks, 66, 8), bits=1, run=1).astype(np.uint16)
    codes = _codes("IQ3_S", cut(blocks, 2, 64) | high << 8, cut(blocks, 74, 32))
    return Decoded(codes, _odd_multiples(half(blocks, 0), fields(cut(blocks, 106, 4), bits=4, run=1)))


def _word_fields(words: Array, bits: int) -> Array:
    """The four lowest fields of each word."""
    return np.stack([words >> (index * bits) & (2**bits - 1) for index in range(4)], axis=1).ravel()


def _odd_multiples(block_scales: Array, stored: Array) -> Array:
    return scaled(block_scales, 2 * stored.astype(np.uint8) + 1)


def _codes(name: str, indices: Array, signs: Array) -> Array:
    """`signs` has a bit for each weight."""
    return join(_grid_codes(name).take(indices).view(np.uint8), fields(signs, bits=1, run=1), 3)


@cache
def _grid_codes(name: str) -> Array:
    """Each row of a grid as one word, with a byte for each weight."""
    grid = _grid(name)
    codes = np.searchsorted(np.unique(grid), grid).astype(np.uint8)
    return codes.view(f"u{grid.shape[1]}").ravel()


@cache
def _grid(name: str) -> Array:
    from gguf import quants  # so that every other type runs without the package

    quantizer = getattr(quants, name)
    quantizer.init_grid()
    return quantizer.grid.reshape(quantizer.grid_shape)
