"""Turn a tile of packed codes into 16-bit floats, two at a time, by moving their bits into place."""

import triton
import triton.language as tl

from quantserve_kernels.cuda import packing
from quantserve_kernels.cuda.numerics import (
    add_pairs,
    halves,
    mask_and_flip,
    narrow,
    pick_bytes,
    scale_and_offset_pairs,
    scale_pairs,
    widen,
)

STEP = tl.constexpr(packing.STEP)
_BOTH = tl.constexpr(0x10001)  # times 16 bits: the same in each half


@triton.jit
def stored_tile(
    words: tl.tensor, step: tl.tensor, n: tl.tensor, padded_rows: tl.tensor, step_stride: tl.tensor,
    row_stride: tl.tensor, WORDS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows `n` (int64) of one step, as they lie in memory."""
    first_word = n[:, None] * row_stride + tl.cast(step, tl.int64) * step_stride
    return tl.load(words + first_word + tl.arange(0, WORDS)[None, :], (n < padded_rows)[:, None], other=0)


@triton.jit
def weight_tile(
    words: tl.tensor, scales: tl.tensor, step: tl.tensor, n: tl.tensor, padded_rows: tl.tensor, step_stride: tl.tensor,
    row_stride: tl.tensor, group_shift: tl.tensor,
    KIND: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, ADJACENT: tl.constexpr, TABLE: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows `n` (int64) of one step, [rows, STEP], short of their row scale."""
    ROWS: tl.constexpr = n.shape[0]
    DECODED: tl.constexpr = tl.float16 if KIND == "affine" else dtype  # see packing._affine_bits
    inside = (n < padded_rows)[:, None]
    if BITS == 5 or BITS == 6:
        row_stride = row_stride // 4 * 4  # tells the compiler of the alignment
    packed = stored_tile(words, step, n, padded_rows, step_stride, row_stride, STEP // (4 if BITS == 8 else 8))
    high_bits = packed  # unused
    if BITS == 5 or BITS == 6:
        plane = stored_tile(words + STEP // 8, step, n, padded_rows, step_stride, row_stride, STEP * (BITS - 4) // 32)
        high_bits = tl.join(plane, plane >> 2)  # a word for each of `packed`: see packing._two_planes
        if BITS == 5:
            high_bits = tl.join(high_bits, high_bits >> 1)
        high_bits = high_bits.reshape(ROWS, STEP // 8)
    groups = (step * STEP + tl.arange(0, STEP // SPAN) * SPAN) >> group_shift
    factors = tl.load(scales + groups.to(tl.int64)[None, :] * padded_rows + n[:, None], inside, other=0)

    if KIND == "lookup":
        pairs = _looked_up(packed, TABLE)
    else:
        pairs = _two_pairs(packed, high_bits, 0, KIND, BITS, DECODED)
        if BITS < 8:
            pairs = tl.join(pairs, _two_pairs(packed, high_bits, 4, KIND, BITS, DECODED))
    # From lane order to column order. It moves nothing, since each lane holds what the dot wants of it.
    pairs = pairs.reshape(ROWS, 4, STEP // (8 * ADJACENT), ADJACENT).permute(0, 2, 1, 3)
    pairs = pairs.reshape(ROWS, STEP // SPAN, SPAN // 2)

    pairs = _scaled(pairs, factors[:, :, None], KIND, BITS, DECODED)
    if BITS == 5:  # for sm_100 Triton folds a final reshape into shared memory, and fails on this layout
        low, high = halves(pairs, tl.int16)
        weights = tl.join(low, high).reshape(ROWS, STEP).to(DECODED, bitcast=True)
    else:
        low, high = halves(pairs, DECODED)
        weights = tl.join(low, high).reshape(ROWS, STEP)
    if dtype != DECODED:
        weights = narrow(widen(weights), dtype)
    return weights


@triton.jit
def _scaled(
    pairs: tl.tensor, factors: tl.tensor, KIND: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    if KIND == "affine":
        pairs = scale_and_offset_pairs(_centred(pairs, BITS, dtype), factors)
    else:
        if factors.dtype == tl.int32:
            pairs = add_pairs(pairs, pick_bytes(factors, factors, 0x3232), dtype)
        elif KIND == "integer":
            pairs = _centred(pairs, BITS, dtype)
        pairs = scale_pairs(pairs, factors.to(tl.int16), dtype)
    return pairs


@triton.jit
def _centred(pairs: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Takes away what `_integers` overshoots by: 1024 or 128, and half the codes' range."""
    if dtype == tl.float16:
        pairs = add_pairs(pairs, _constant(0xE400 + (1 << (BITS - 1))), dtype)
    elif BITS < 8:
        pairs = add_pairs(pairs, _constant(0xC300 + (1 << (BITS - 1))), dtype)
    return pairs


@triton.jit
def _constant(bits: tl.constexpr) -> tl.tensor:
    """The pair that has these bits in each half."""
    return tl.full((), bits * _BOTH - ((bits >> 15) << 32), tl.int32)


@triton.jit
def _two_pairs(
    packed: tl.tensor, high_bits: tl.tensor, AT: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The codes that start at bits AT and AT + 16, joined with those a byte further on."""
    if KIND == "integer" or KIND == "affine":
        first, second = _integers(packed, high_bits, AT, BITS, dtype), _integers(packed, high_bits, AT + 8, BITS, dtype)
    else:
        first, second = _floats(packed, AT, BITS, dtype), _floats(packed, AT + 8, BITS, dtype)
    return tl.join(first, second)


@triton.jit
def _integers(
    packed: tl.tensor, high_bits: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """A code in the mantissa of 1024 (float16) or 128 (bfloat16) is that number plus the code."""
    packed >>= AT
    if BITS < 8:
        above = _constant(0x4300 if dtype == tl.bfloat16 else 0x6400)
        if BITS > 4:
            moved = high_bits << 4 if AT == 0 else high_bits >> (AT - 4)
            above = mask_and_flip(moved, _constant((1 << BITS) - 16), above)
        pairs = mask_and_flip(packed, _constant(0xF), above)
    elif dtype == tl.float16:
        pairs = mask_and_flip(packed, _constant(0xFF), _constant(0x6480))
    else:  # only seven bits fit; the sign bit chooses between taking away 128 and 256
        low_bits = mask_and_flip(packed, _constant(0x7F), _constant(0x4300))
        pairs = add_pairs(low_bits, mask_and_flip(packed, _constant(0x80), _constant(0xC300)), dtype)
    return pairs


@triton.jit
def _floats(packed: tl.tensor, AT: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """E2M1 and E4M3 are short floats: move their fields into place. The scale makes up the exponent's bias."""
    PLACE: tl.constexpr = (7 if dtype == tl.bfloat16 else 10) - (1 if BITS == 4 else 3)
    moved = packed << (PLACE - AT) if PLACE >= AT else packed >> (AT - PLACE)
    signs = (packed << (16 - BITS - AT)) & _constant(0x8000)
    return mask_and_flip(moved, _constant(((1 << (BITS - 1)) - 1) << PLACE), signs)


@triton.jit
def _looked_up(packed: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The table is compiled in, as eight words, and a byte permutation looks up four codes at once."""
    within = packed & 0x77777777
    which_half = mask_and_flip(packed >> 1, 0x44444444, 0x32103210)
    first, second = _four(within, which_half, TABLE)
    third, fourth = _four(within >> 16, which_half >> 16, TABLE)
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def _four(within: tl.tensor, which_half: tl.tensor, TABLE: tl.constexpr) -> tuple[tl.tensor, ...]:
    low = pick_bytes(pick_bytes(TABLE[0], TABLE[1], within), pick_bytes(TABLE[2], TABLE[3], within), which_half)
    high = pick_bytes(pick_bytes(TABLE[4], TABLE[5], within), pick_bytes(TABLE[6], TABLE[7], within), which_half)
    return pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362)
