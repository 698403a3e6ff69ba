// `--quantization int4` of bfloat16 weights, in one pass. The worker's formats/on_load/decode.py defines it.
// The two agree to the bit, since a group's sums fit a float32 exactly and so their order does not matter.
#pragma once

#include "vector.h"

enum { INT4_GROUP = 32, INT4_VECTORS = INT4_GROUP / LANES, INT4_GROUPS_A_TASK = 1024 };

typedef struct { const uint16_t *values; uint8_t *codes; float *scales; int64_t groups; } QuantizeInt4;

INLINE float quantize_int4_group(const uint16_t *from, uint8_t *codes) {
    Floats values[INT4_VECTORS];
    Ints largest = {0}; // a magnitude with its sign in the lowest bit, so that a tie goes to the negative value
    UNROLLED for (int i = 0; i < INT4_VECTORS; i++) {
        values[i] = load_as(BFLOAT16, from + i * LANES);
        Ints key = magnitude_bits(values[i]) | (Ints)((Bits)values[i] >> 31);
        largest = choose_ints(key > largest, key, largest);
    }
    uint32_t key = largest_lane(largest), bits = (key & ~1u) | key << 31;
    float extreme;
    memcpy(&extreme, &bits, sizeof extreme);
    float factor = 1 / extreme * -8;
    if (!isfinite(factor)) factor = 0;

    Floats products = {0}, squares = {0};
    UNROLLED for (int i = 0; i < INT4_VECTORS; i++) {
        Floats levels = values[i] * factor + ROUNDER - ROUNDER;
        levels = choose(levels > 7, splat(7), levels);
        store_low_bytes(codes + i * LANES, (Ints)(levels + (ROUNDER + 8)) & 15);
        products += values[i] * levels;
        squares += levels * levels;
    }
    return total_of(products) / max(sum_of_lanes((Ints)(squares + ROUNDER) & 0xFFFF), 1);
}

static void quantize_int4_task(const void *job, int64_t task, int thread) {
    const QuantizeInt4 op = *(const QuantizeInt4 *)job;
    int64_t first = task * INT4_GROUPS_A_TASK, end = min(first + INT4_GROUPS_A_TASK, op.groups);
    for (int64_t group = first; group < end; group++)
        op.scales[group] = quantize_int4_group(op.values + group * INT4_GROUP, op.codes + group * INT4_GROUP);
}

static Fault quantize_int4(Pool *pool, const QuantizeInt4 *op) {
    pool_run(pool, quantize_int4_task, op, divide_up(op->groups, INT4_GROUPS_A_TASK), INT4_GROUPS_A_TASK * INT4_GROUP);
    return NULL;
}
