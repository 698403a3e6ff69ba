// Any little-endian processor, such as an Arm without dot products.
// The compiler maps these 128-bit vectors to NEON or SSE2.
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { LANES = 4, WIDE_OFFSET = 0, SMALL_SUMS_ARE_PAIRS = 1 };
#include "types.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernels assume little-endian lanes");

typedef int16_t SignedPairs __attribute__((vector_size(4 * LANES)));
typedef int8_t LaneBytes __attribute__((vector_size(LANES)));
typedef int8_t PairBytes __attribute__((vector_size(2 * LANES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return (Floats)(((a > b) & (Ints)a) | (~(a > b) & (Ints)b)); }
INLINE Ints widen_halves(Halves x) { return __builtin_convertvector(x, Ints); }
INLINE Ints load_to_all_lanes(const void *from) { return *(const LooseInt *)from + (Ints){0}; }
INLINE int32_t sum_of_lanes(Ints x) { return x[0] + x[1] + x[2] + x[3]; }

INLINE int32_t largest_lane(Ints x) {
    int32_t low = x[0] > x[1] ? x[0] : x[1], high = x[2] > x[3] ? x[2] : x[3];
    return low > high ? low : high;
}

INLINE Floats from_float16(Halves x) {
#if defined(__aarch64__)
    return (Floats)vcvt_f32_f16((float16x4_t)x);
#else
    const int32_t rebias = (127 - 15) << 23;
    Ints bits = widen_halves(x), magnitude = bits & 0x7FFF, is_subnormal = magnitude < 0x400;
    Ints normal = (magnitude << 13) + rebias + ((magnitude >= 0x7C00) & rebias);
    Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    return (Floats)((is_subnormal & subnormal) | (~is_subnormal & normal) | (Ints)((Bits)(bits & 0x8000) << 16));
#endif
}

INLINE Halves load_signed_bytes(const void *from) {
    LaneBytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Halves);
}

INLINE Ints load_bytes_as_ints(const void *from) { return widen_halves(load_signed_bytes(from) + 128) - 128; }

INLINE Pairs load_bytes_as_pairs(const void *from) {
    PairBytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Pairs);
}

INLINE void store_low_bytes(void *to, Ints x) {
    LaneBytes bytes = __builtin_convertvector(x, LaneBytes);
    memcpy(to, &bytes, sizeof bytes);
}

INLINE Ints look_up(Ints table, Ints bytes) {
    Bytes found = {0};
    for (int i = 0; i < 4 * LANES; i++) found[i] = ((Bytes)table)[((Bytes)bytes)[i]];
    return (Ints)found;
}

INLINE Ints low_half(Ints x) { return (Ints)((Bits)x << 16) >> 16; }
INLINE Ints dot_pairs(Ints a, Ints b) { return low_half(a) * low_half(b) + (a >> 16) * (b >> 16); }

INLINE Pairs even_bytes(Ints x) { return (Pairs)((SignedPairs)((Pairs)x << 8) >> 8); }
INLINE Pairs odd_bytes(Ints x) { return (Pairs)((SignedPairs)x >> 8); }

INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) {
    return (Ints)((Pairs)sum + even_bytes(weights) * even_bytes(inputs) + odd_bytes(weights) * odd_bytes(inputs));
}

INLINE Ints dot_wide(Ints sum, Ints weights, Ints inputs) {
    Ints pairs = dot_small((Ints){0}, weights, inputs);
    return sum + low_half(pairs) + (pairs >> 16);
}

INLINE Ints add_dot_pairs(Ints sum, Ints a, Ints b) { return (Ints)((Bits)sum + (Bits)dot_pairs(a, b)); }

#include "../kernels/all.h"

const Isa portable_isa = {"portable", TILE, call_kernel, foresee};
