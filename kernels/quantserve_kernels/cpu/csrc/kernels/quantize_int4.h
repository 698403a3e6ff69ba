// `--quantization int4` of bfloat16 weights, in one pass. The worker's formats/on_load/decode.py defines it.
// The two agree to the bit, since a group's sums fit a float32 exactly and so their order does not matter.
#pragma once

#include "vector.h"

enum { INT4_GROUP = 32, INT4_RUN = 32, INT4_GROUPS_A_TASK = 1024 };

typedef struct { const uint16_t *values; uint8_t *codes; float *scales; int64_t groups; } QuantizeInt4;

// The value of the largest magnitude. The sign is put in the lowest bit, so that a tie goes to the negative one.
INLINE float extreme_of_group(const uint16_t *values) {
    Ints largest = {0};
    UNROLLED for (int i = 0; i < INT4_GROUP; i += LANES) {
        Floats some = load_as(BFLOAT16, values + i);
        Ints keys = magnitude_bits(some) | (Ints)((Bits)some >> 31);
        largest = choose_ints(keys > largest, keys, largest);
    }
    uint32_t key = largest_lane(largest), bits = (key & ~1u) | key << 31;
    float extreme;
    memcpy(&extreme, &bits, sizeof extreme);
    return extreme;
}

// Each loop takes a whole run of groups, since the steps of one group would only wait for each other.
static void quantize_int4_run(const uint16_t *values, uint8_t *codes, float *scales, int count) {
    float factors[INT4_RUN], products[INT4_RUN][LANES], squares[INT4_RUN][LANES];
    for (int group = 0; group < count; group++) factors[group] = extreme_of_group(values + group * INT4_GROUP);
    for (int group = 0; group < count; group++) {
        float factor = 1 / factors[group] * -8;
        factors[group] = isfinite(factor) ? factor : 0;
    }
    for (int group = 0; group < count; group++) {
        Floats product = {0}, square = {0};
        UNROLLED for (int i = 0; i < INT4_GROUP; i += LANES) {
            Floats some = load_as(BFLOAT16, values + group * INT4_GROUP + i);
            Floats levels = some * factors[group] + ROUNDER - ROUNDER;
            levels = choose(levels > 7, splat(7), levels);
            store_low_bytes(codes + group * INT4_GROUP + i, (Ints)(levels + (ROUNDER + 8)) & 15);
            product += some * levels;
            square += levels * levels;
        }
        store(products[group], product);
        store(squares[group], square);
    }
    for (int group = 0; group < count; group++) {
        float product = 0, square = 0;
        UNROLLED for (int i = 0; i < LANES; i++) product += products[group][i], square += squares[group][i];
        scales[group] = product / (square > 1 ? square : 1);
    }
}

static void quantize_int4_task(const void *job, int64_t task, int thread) {
    const QuantizeInt4 *op = job;
    int64_t end = min((task + 1) * INT4_GROUPS_A_TASK, op->groups);
    for (int64_t first = task * INT4_GROUPS_A_TASK; first < end; first += INT4_RUN) {
        int64_t at = first * INT4_GROUP;
        quantize_int4_run(op->values + at, op->codes + at, op->scales + first, min(INT4_RUN, end - first));
    }
}

static Fault quantize_int4(Pool *pool, const QuantizeInt4 *op) {
    pool_run(pool, quantize_int4_task, op, divide_up(op->groups, INT4_GROUPS_A_TASK), INT4_GROUPS_A_TASK * INT4_GROUP);
    return NULL;
}
