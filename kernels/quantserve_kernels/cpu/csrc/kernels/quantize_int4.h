// `--quantization int4` of bfloat16 weights, in one pass. The worker's formats/on_load/decode.py defines it.
// The two agree to the bit, since a group's sums are of integers and so their order does not matter.
#pragma once

#include "vector.h"

enum { INT4_GROUP = 32, INT4_VECTORS = INT4_GROUP / 2 / LANES, INT4_RUN = 32, INT4_GROUPS_A_TASK = 1024 };
enum { INT4_FIRST_TRY = 14, INT4_TRIES = 4 }; // in half steps from zero to a group's extreme

typedef int16_t Shorts __attribute__((vector_size(4 * LANES))); // two to a lane
typedef uint8_t ShortCodes __attribute__((vector_size(2 * LANES)));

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

// Two bfloat16 values to a lane, times `factor` and rounded.
INLINE Shorts to_fixed_point(const uint16_t *values, float factor) {
    Bits both = (Bits)load_ints(values);
    Bits even = (Bits)((Floats)(both << 16) * factor + ROUNDER);
    Bits odd = (Bits)((Floats)(both & 0xFFFF0000) * factor + ROUNDER);
    return (Shorts)((even & 0xFFFF) | odd << 16);
}

// In fixed point the extreme is -256. This puts it `half_steps` below zero.
INLINE Shorts to_levels(Shorts fixed, uint16_t half_steps) {
    Shorts levels = (Shorts)((Pairs)fixed * half_steps + 256) >> 9;
    Shorts over = levels > 7;
    return (levels & ~over) | (over & 7);
}

// Each loop takes a whole run of groups, since the steps of one group would only wait for each other.
static void quantize_int4_run(const uint16_t *values, uint8_t *codes, float *scales, int count) {
    float extremes[INT4_RUN] = {0}, factors[INT4_RUN];
    int32_t norms[INT4_RUN] = {0}, sums[INT4_TRIES][INT4_RUN] = {{0}}, best_tries[INT4_RUN];
    Shorts fixed[INT4_RUN][INT4_VECTORS];
    for (int group = 0; group < count; group++) extremes[group] = extreme_of_group(values + group * INT4_GROUP);
    for (int group = 0; group < count; group++) {
        float factor = 1 / extremes[group] * -256;
        factors[group] = isfinite(factor) ? factor : 0;
    }
    for (int group = 0; group < count; group++) {
        Bits norm = {0}, sum[INT4_TRIES] = {{0}};
        UNROLLED for (int i = 0; i < INT4_VECTORS; i++) {
            Shorts some = to_fixed_point(values + group * INT4_GROUP + i * 2 * LANES, factors[group]);
            fixed[group][i] = some;
            norm += (Bits)dot_pairs((Ints)some, (Ints)some);
            UNROLLED for (int try = 0; try < INT4_TRIES; try++) {
                Ints levels = (Ints)to_levels(some, INT4_FIRST_TRY + try);
                // The squares of the levels stay under 2^12, so the two sums can share a lane.
                sum[try] += ((Bits)dot_pairs(levels, (Ints)some) << 12) + (Bits)dot_pairs(levels, levels);
            }
        }
        norms[group] = sum_of_lanes((Ints)norm);
        UNROLLED for (int try = 0; try < INT4_TRIES; try++) sums[try][group] = sum_of_lanes((Ints)sum[try]);
    }
    for (int first = 0; first < count; first += LANES) { // a lane for each group
        Floats best_fit = {0}, best_product = splat(1);
        Ints best_try = {0};
        UNROLLED for (int try = 0; try < INT4_TRIES; try++) {
            Ints both = load_ints(sums[try] + first);
            Floats product = to_floats(both >> 12), fit = product * product / larger(to_floats(both & 0xFFF), splat(1));
            Ints is_better = fit > best_fit;
            best_fit = choose(is_better, fit, best_fit);
            best_product = choose(is_better, product, best_product);
            best_try = choose_ints(is_better, splat_int(try), best_try);
        }
        Floats step = to_floats(load_ints(norms + first)) / best_product;
        store_some(scales + first, step / -256 * load(extremes + first), count - first);
        memcpy(best_tries + first, &best_try, sizeof best_try);
    }
    for (int group = 0; group < count; group++)
        UNROLLED for (int i = 0; i < INT4_VECTORS; i++) {
            Shorts levels = to_levels(fixed[group][i], INT4_FIRST_TRY + best_tries[group]);
            ShortCodes some = __builtin_convertvector(levels + 8, ShortCodes);
            memcpy(codes + group * INT4_GROUP + i * 2 * LANES, &some, sizeof some);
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
