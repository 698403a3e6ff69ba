// x86 with AVX-512 but no VNNI (Skylake): the dot products of avx2.c, at twice the width.
#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,fma,f16c")
#endif

enum { LANES = 16, WIDE_OFFSET = 0, SMALL_SUMS_ARE_PAIRS = 1 };
#include "avx512.h"

// vpmaddubsw wants one unsigned operand, and would saturate on 255 * 127 * 2. So the sign moves to the input.
INLINE Ints dot_wide(Ints sum, Ints weights, Ints inputs) {
    __m512i w = (__m512i)weights, x = (__m512i)inputs;
    __m512i signed_inputs = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
    sum += dot_pairs((Ints)_mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_inputs), (Ints)_mm512_set1_epi16(1));
    __asm__("" : "+v"(sum)); // or the compiler regroups a block's additions, and spills their terms
    return sum;
}

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) {
    sum = (Ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
    __asm__("" : "+v"(sum));
    return sum;
}

INLINE Ints add_dot_pairs(Ints sum, Ints a, Ints b) { return (Ints)((Bits)sum + (Bits)dot_pairs(a, b)); }

#include "../kernels/all.h"

const Isa avx512_isa = {"avx512", TILE, call_kernel, foresee};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
