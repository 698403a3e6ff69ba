// AVX-512's intrinsics on any x86, from SIMDe. The few that Debian's release lacks are composed from those it has.
#define EMULATED_INTRINSICS
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#define HALF(x, which) _mm256_extractf128_si256(x, which)
typedef int32_t EmulatedInts __attribute__((vector_size(64)));
typedef uint16_t EmulatedHalves __attribute__((vector_size(32)));
typedef int8_t EmulatedBytes __attribute__((vector_size(16)));

#undef _mm512_madd_epi16 // its alias has the masked form's arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) \
    _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_cvtph_ps(HALF(x, 0))), _mm256_cvtph_ps(HALF(x, 1)), 1)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((EmulatedHalves)(x), EmulatedInts)
#endif
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) __builtin_convertvector((EmulatedBytes)(x), EmulatedInts)
#endif
#ifndef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8(x) ((__m128i)__builtin_convertvector((EmulatedInts)(x), EmulatedBytes))
#endif
#ifndef _mm512_reduce_add_epi32
#define _mm512_reduce_add_epi32(x) \
    ({ int32_t sum = 0; for (int i = 0; i < 16; i++) sum += ((EmulatedInts)(x))[i]; sum; })
#endif
#ifndef _mm512_reduce_max_epi32
#define _mm512_reduce_max_epi32(x) ({ \
    EmulatedInts lanes = (EmulatedInts)(x); \
    for (int i = 1; i < 16; i++) lanes[0] = lanes[i] > lanes[0] ? lanes[i] : lanes[0]; \
    lanes[0]; })
#endif
