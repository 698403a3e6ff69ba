// x86 since 2013: AVX2, with FMA and F16C.
#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

enum { LANES = 8, WIDE_OFFSET = 0, SMALL_SUMS_ARE_PAIRS = 1 };
#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Ints widen_halves(Halves x) { return (Ints)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Halves load_signed_bytes(const void *from) { return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from)); }
INLINE Ints load_bytes_as_ints(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
INLINE Pairs load_bytes_as_pairs(const void *from) { return (Pairs)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE Ints look_up(Ints table, Ints bytes) { return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)bytes); }
INLINE Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// Zen broadcasts a float in its load unit, but an integer in one of the pipes that multiply and add.
INLINE Ints load_to_all_lanes(const void *from) { return (Ints)_mm256_broadcast_ss(from); }

INLINE void store_low_bytes(void *to, Ints x) {
    __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE int32_t largest_lane(Ints x) {
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xB1)));
}

INLINE int32_t sum_of_lanes(Ints x) {
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    __m128i two = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32(two, 0xB1)));
}

// vpmaddubsw wants one unsigned operand, and would saturate on 255 * 127 * 2. So the sign moves to the input.
INLINE Ints dot_wide(Ints sum, Ints weights, Ints inputs) {
    __m256i w = (__m256i)weights;
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)inputs, w));
    sum += dot_pairs((Ints)pairs, (Ints)_mm256_set1_epi16(1));
    __asm__("" : "+x"(sum)); // or the compiler regroups a block's additions, and spills their terms
    return sum;
}

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) {
    sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
    __asm__("" : "+x"(sum));
    return sum;
}

INLINE Ints add_dot_pairs(Ints sum, Ints a, Ints b) { return (Ints)((Bits)sum + (Bits)dot_pairs(a, b)); }

#include "../kernels/all.h"

const Isa avx2_isa = {"avx2", TILE, call_kernel, foresee};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
