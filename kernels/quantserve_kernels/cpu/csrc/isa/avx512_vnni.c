// x86 with AVX-512 VNNI, whose vpdpbusd does a whole step of a dot product.
#if defined(__x86_64__)
#if !defined(EMULATED_INTRINSICS) // the tests bring their own, to run this file on any x86
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma,f16c")
#endif
#endif

enum { LANES = 16, WIDE_OFFSET = 128, SMALL_SUMS_ARE_PAIRS = 0 };
#include "avx512.h"

INLINE Ints dot_wide(Ints sum, Ints weights, Ints inputs) {
#if defined(EMULATED_INTRINSICS)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#else // with the intrinsic, GCC copies sums between registers, and spills them
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
#endif
}

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) { return dot_wide(sum, weights, inputs); }

INLINE Ints add_dot_pairs(Ints sum, Ints a, Ints b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

#include "../kernels/all.h"

const Isa avx512_vnni_isa = {"avx512_vnni", TILE, call_kernel, foresee};

#if defined(__clang__) && !defined(EMULATED_INTRINSICS)
#pragma clang attribute pop
#endif
#endif
