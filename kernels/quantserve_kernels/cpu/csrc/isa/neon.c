// Arm with dot products, whose sdot does a whole step of one: Graviton 2 and later, Ampere and Apple.
#if defined(__aarch64__)
#include <arm_neon.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

enum { LANES = 4, WIDE_OFFSET = 0, SMALL_SUMS_ARE_PAIRS = 0 };
#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

// vmaxq_f32 would also return a NaN in `a`.
INLINE Floats larger(Floats a, Floats b) {
    return (Floats)vbslq_f32((uint32x4_t)(a > b), (float32x4_t)a, (float32x4_t)b);
}

INLINE Floats from_float16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
INLINE Ints widen_halves(Halves x) { return (Ints)vmovl_u16((uint16x4_t)x); }
INLINE Ints load_to_all_lanes(const void *from) { return (Ints)vdupq_n_s32(*(const LooseInt *)from); }
INLINE int32_t largest_lane(Ints x) { return vmaxvq_s32((int32x4_t)x); }
INLINE int32_t sum_of_lanes(Ints x) { return vaddvq_s32((int32x4_t)x); }
INLINE Ints look_up(Ints table, Ints bytes) { return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes); }

INLINE Halves load_signed_bytes(const void *from) {
    return (Halves)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(*(const LooseInt *)from)));
}

INLINE Ints load_bytes_as_ints(const void *from) { return (Ints)vmovl_s16((int16x4_t)load_signed_bytes(from)); }
INLINE Pairs load_bytes_as_pairs(const void *from) { return (Pairs)vmovl_s8(vld1_s8(from)); }

INLINE void store_low_bytes(void *to, Ints x) {
    const Ints lowest = {0x0C080400};
    *(LooseInt *)to = look_up(x, lowest)[0];
}

INLINE Ints dot_pairs(Ints a, Ints b) {
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

INLINE Ints dot_wide(Ints sum, Ints weights, Ints inputs) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}

// Small weights are under 128, so they are the same when taken as signed.
INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs) { return dot_wide(sum, weights, inputs); }

INLINE Ints add_dot_pairs(Ints sum, Ints a, Ints b) { return (Ints)((Bits)sum + (Bits)dot_pairs(a, b)); }

#include "../kernels/all.h"

const Isa neon_isa = {"neon", TILE, call_kernel, foresee};

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
