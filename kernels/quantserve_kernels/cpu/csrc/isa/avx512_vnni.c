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
#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Ints widen_halves(Halves x) { return (Ints)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Ints load_to_all_lanes(const void *from) { return *(const LooseInt *)from + (Ints){0}; }
INLINE Halves load_signed_bytes(const void *from) { return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE void store_low_bytes(void *to, Ints x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE int32_t largest_lane(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }
INLINE int32_t sum_of_lanes(Ints x) { return _mm512_reduce_add_epi32((__m512i)x); }
INLINE Ints look_up(Ints table, Ints bytes) { return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes); }
INLINE Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

INLINE Ints dot_wide(Ints sum, Ints weights, Ints inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
}

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) { return dot_wide(sum, weights, inputs); }

#include "../kernels/all.h"

const Isa avx512_vnni_isa = {"avx512_vnni", TILE, call_kernel};

#if defined(__clang__) && !defined(EMULATED_INTRINSICS)
#pragma clang attribute pop
#endif
#endif
