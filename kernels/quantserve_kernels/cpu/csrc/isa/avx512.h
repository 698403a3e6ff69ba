// What AVX-512 does alike with and without VNNI: all but the dot products.
#pragma once

#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Ints widen_halves(Halves x) { return (Ints)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Ints load_to_all_lanes(const void *from) { return *(const LooseInt *)from + (Ints){0}; }
INLINE Halves load_signed_bytes(const void *from) { return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE Ints load_bytes_as_ints(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE Pairs load_bytes_as_pairs(const void *from) { return (Pairs)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
INLINE void store_low_bytes(void *to, Ints x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE int32_t largest_lane(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }
INLINE int32_t sum_of_lanes(Ints x) { return _mm512_reduce_add_epi32((__m512i)x); }
INLINE Ints look_up(Ints table, Ints bytes) { return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes); }
INLINE Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
