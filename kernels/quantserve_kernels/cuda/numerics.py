"""Arithmetic that needs care on some chip or under the interpreter.

The interpreter has no inline assembly, multiplies bfloat16 as if it were an integer and rounds
wrongly to bfloat16 and fp8. Whatever differs for its sake is in this file.
"""

import triton
import triton.language as tl

from quantserve_kernels.cuda.gpu import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
E4M3_MAX = tl.constexpr(448.0)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To float32."""
    if _INTERPRETED and x.dtype == tl.bfloat16:  # it mistakes subnormal numbers
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The series keeps precision where 1 + exp(x) would round to 1."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """Makes a loop wait for its dot.

    On Hopper, Triton 3.6 lets a dot whose left operand is in registers run on into the next
    iteration, which may overwrite them (triton-lang/triton#9433). Reading the result prevents that.
    """
    if not _INTERPRETED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    return total


@triton.jit
def halves(pairs: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The two 16-bit floats in each int32: the low one, then the high one."""
    return pairs.to(tl.int16).to(dtype, bitcast=True), (pairs >> 16).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def add_pairs(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`a + b` on both 16-bit floats of each int32, in one instruction. sm_80 can only fma bfloat16."""
    if _INTERPRETED:
        a_low, a_high = halves(a, dtype)
        b_low, b_high = halves(b, dtype)
        result = _paired(widen(a_low) + widen(b_low), widen(a_high) + widen(b_high), dtype)
    elif dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(
            "{.reg .b32 one; mov.b32 one, 0x3F803F80; fma.rn.bf16x2 $0, $1, one, $2;}",
            "=r,r,r", [a, b], tl.int32, True, 1,
        )  # fmt: skip
    else:
        result = tl.inline_asm_elementwise("add.rn.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)
    return result


@triton.jit
def scale_pairs(pairs: tl.tensor, factor: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Both 16-bit floats of each int32 times the one whose bits are the int16 `factor`, in one instruction."""
    if _INTERPRETED:
        low, high = halves(pairs, dtype)
        wide = widen(factor.to(dtype, bitcast=True))
        result = _paired(widen(low) * wide, widen(high) * wide, dtype)
    elif dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(
            "{.reg .b32 f, zero; mov.b32 f, {$2, $2}; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, f, zero;}",
            "=r,r,h", [pairs, factor], tl.int32, True, 1,
        )  # fmt: skip
    else:
        result = tl.inline_asm_elementwise(
            "{.reg .b32 f; mov.b32 f, {$2, $2}; mul.rn.f16x2 $0, $1, f;}", "=r,r,h", [pairs, factor], tl.int32, True, 1
        )
    return result


@triton.jit
def scale_and_offset_pairs(pairs: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Both float16s of each int32 times the low one of `factors`, plus its high one, rounded once."""
    if _INTERPRETED:
        low, high = halves(pairs, tl.float16)
        scale, offset = halves(factors, tl.float16)
        scale, offset = widen(scale), widen(offset)
        result = _paired(widen(low) * scale + offset, widen(high) * scale + offset, tl.float16)
    else:
        result = tl.inline_asm_elementwise(
            "{.reg .b16 s, o; .reg .b32 ss, oo; mov.b32 {s, o}, $2; mov.b32 ss, {s, s}; mov.b32 oo, {o, o}; "
            "fma.rn.f16x2 $0, $1, ss, oo;}",
            "=r,r,r", [pairs, factors], tl.int32, True, 1,
        )  # fmt: skip
    return result


@triton.jit
def _paired(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    low_bits = narrow(low, dtype).to(tl.uint16, bitcast=True).to(tl.int32)
    return low_bits | (narrow(high, dtype).to(tl.uint16, bitcast=True).to(tl.int32) << 16)


@triton.jit
def mask_and_flip(x: tl.tensor, mask: tl.tensor, flip: tl.tensor) -> tl.tensor:
    """`(x & mask) ^ flip` in one instruction. Left to itself the compiler spends one on each constant."""
    if _INTERPRETED:
        result = (x & mask) ^ flip
    else:
        result = tl.inline_asm_elementwise(  # 0x6A is (0xF0 & 0xCC) ^ 0xAA
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [x, mask, flip], tl.int32, True, 1
        )
    return result


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of (high, low) that nibble i of `selector` names, from 0 to 7."""
    if _INTERPRETED:
        source = (tl.cast(low, tl.int64) & 0xFFFFFFFF) | (tl.cast(high, tl.int64) << 32)
        result = 0
        for i in tl.static_range(4):
            result |= ((source >> (((selector >> 4 * i) & 15) * 8)) & 255).to(tl.int32) << 8 * i
    else:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )
    return result


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """The byte of the nearest E4M3 number, saturating. Chips before sm_89 have no such type."""
    size = tl.minimum(tl.abs(x), E4M3_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # float32 steps by 2 ** -9 there
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def from_e4m3(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Widen fp8 numbers, or their bytes, to a 16-bit float."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.int16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        result = narrow(bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0, dtype)
    elif _INTERPRETED:
        result = narrow(x.to(tl.float32), dtype)
    else:
        result = x.to(dtype)
    return result
