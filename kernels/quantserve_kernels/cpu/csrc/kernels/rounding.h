// Round a row of inputs to int8, with a scale for each block.
//
// One large input coarsens the rounding of its whole block, and most models have a few channels that are ten to a
// thousand times the rest. So a row's outliers are set aside as floats, and their blocks are rounded without them.
// Which inputs those are depends on the row alone.
#pragma once

#include <float.h>

#include "hadamard.h"
#include "tiles.h"

enum {
    OUTLIER_RATIO = 3,       // how many times a typical block's largest input makes an outlier
    INPUTS_AN_OUTLIER = 128, // at least: an outlier takes most of the time that a block does
    HAS_WINOGRAD = LANES == 16 && !SMALL_SUMS_ARE_PAIRS, // only VNNI sums the products of whole bytes
    LARGEST_WINOGRAD_CODE = 120,
};

// One row's inputs to one block. In memory it has only as many codes as the block is long.
typedef struct {
    float scale;
    float sum;     // of the rounded inputs, for a group's offset to multiply
    int32_t start; // what undoes the codes' excess; with zero points, the two sums that `start_of` works from
    int32_t winograd_start[HAS_WINOGRAD]; // what winograd.h starts a sum with
    int8_t codes[];
} InputBlock;

typedef struct { float value; uint32_t row, input, group; } Outlier;

// Those of a chunk of rows. The rows come in any order, but each row's outliers are in order of input.
typedef struct { int64_t count; Outlier list[]; } Outliers;

// Where a row goes: its blocks lie `step` bytes apart.
typedef struct { char *blocks; int64_t step, row; Outliers *outliers; } RoundedRow;

INLINE int64_t input_bytes(int64_t block) { return sizeof(InputBlock) + block; }
INLINE int64_t most_outliers(const QuantizedWeight *w) { return divide_up(w->inputs, INPUTS_AN_OUTLIER); }
INLINE InputBlock *block_in(RoundedRow to, int64_t index) { return (InputBlock *)(to.blocks + index * to.step); }

// A block's scale, as a share of its largest input.
INLINE float step_of(const QuantizedWeight *w) { return w->is_for_winograd ? 1.f / LARGEST_WINOGRAD_CODE : 1.f / 127; }

// Write x / scale as int8, and return the codes' sums by lane.
INLINE Ints round_to_bytes(int8_t *codes, const float *x, int count, float scale) {
    float inverse = scale > 0x1p-126f ? 1 / scale : 0;
    Bits sums = {0};
    for (int i = 0; i < count; i += LANES) {
        Ints rounded = to_nearest(load(x + i) * inverse);
        store_low_bytes(codes + i, rounded);
        sums += (Bits)rounded;
    }
    return (Ints)(sums << 16) >> 16;
}

INLINE int32_t pair_of(int32_t low, int32_t high) { return (int32_t)((low & 0xFFFF) | (uint32_t)high << 16); }

INLINE void round_block(InputBlock *to, const float *x, int block, const QuantizedWeight *w) {
    to->scale = largest_magnitude(x, block) * step_of(w);
    Ints sums = round_to_bytes(to->codes, x, block, to->scale), second_pair = (lane_numbers() & 2) != 0;
    int32_t both = sum_of_lanes(choose_ints(second_pair, sums * 0x10000, sums)); // each sum fits 16 bits
    int32_t low = (int16_t)both, high = (both - low) >> 16;
    int32_t factor = -excess_of(w);
    to->sum = to->scale * (low + high);
    if (w->origin == ZEROS) to->start = pair_of(low, high);
    else to->start = sums_pairs(w->coding) ? pair_of(factor * low, factor * high) : factor * (low + high);
}

// The inputs of the block that begins at k, in x itself or else in `room`.
INLINE const float *block_inputs(float *room, const float *x, int64_t k, int block, const QuantizedWeight *w) {
    if (!w->columns) return x + k;
    for (int i = 0; i < block; i++) room[i] = w->columns[k + i] < 0 ? 0 : x[w->columns[k + i]];
    return room;
}

// The geometric mean of the scales above zero and up to `limit`. A float's bits are nearly its logarithm.
INLINE float mean_scale(const float *scales, int64_t count, float limit) {
    Floats sums = {0};
    Ints counts = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats some = load(scales + i);
        Ints counted = (some > 0) & (some <= limit);
        sums += to_floats((Ints)some & counted);
        counts -= counted;
    }
    int32_t counted = sum_of_lanes(counts);
    return counted ? ((Floats)splat_int(total_of(sums) / counted))[0] : INFINITY;
}

// Which inputs would give their block a scale over `limit`.
INLINE Ints are_outliers(Floats x, float limit, const QuantizedWeight *w) {
    return (Floats)magnitude_bits(x) * step_of(w) > limit;
}

INLINE uint32_t union_of(Bits x) {
    uint32_t all = 0;
    for (int i = 0; i < LANES; i++) all |= x[i];
    return all;
}

// List the blocks whose scale is over `limit`, and return how many they are.
INLINE int64_t coarse_blocks(int32_t *found, const float *scales, int64_t blocks, float limit) {
    int64_t count = 0;
    for (int64_t b = 0; b < blocks; b++) {
        found[count] = b;
        count += scales[b] > limit;
    }
    return count;
}

// `scales` are those of the row as it was first rounded, and then a vector of zeros.
INLINE void set_outliers_aside(RoundedRow to, const float *x, const float *scales, int block,
                               const QuantizedWeight *w) {
    const int64_t blocks = w->inputs / block;
    float room[LARGEST_BLOCK], rest[LARGEST_BLOCK];
    // The outliers raise the first mean, so the second leaves them out.
    float limit = OUTLIER_RATIO * mean_scale(scales, blocks, 2 * mean_scale(scales, blocks, INFINITY));
    int32_t coarse[blocks];
    int64_t coarse_count = coarse_blocks(coarse, scales, blocks, limit), count;
    if (coarse_count == 0) return;
    for (;; limit = limit * 1.25f + FLT_MIN) { // until they are few enough
        Ints counts = {0};
        for (int64_t c = 0; c < coarse_count; c++) {
            const float *inputs = block_inputs(room, x, coarse[c] * block, block, w);
            for (int i = 0; i < block; i += LANES) counts -= are_outliers(load(inputs + i), limit, w);
        }
        count = sum_of_lanes(counts);
        if (count <= most_outliers(w)) break;
    }

    Outlier *outlier = to.outliers->list + __atomic_fetch_add(&to.outliers->count, count, __ATOMIC_RELAXED);
    for (int64_t c = 0; c < coarse_count; c++) {
        const int32_t k = coarse[c] * block, group = k / (int32_t)w->group_size;
        const float *inputs = block_inputs(room, x, k, block, w);
        Bits places = {0};
        for (int i = 0; i < block; i += LANES) {
            Ints chosen = are_outliers(load(inputs + i), limit, w);
            places |= (Bits)chosen & (Bits)splat_int(1) << (Bits)(lane_numbers() + i);
            store(rest + i, choose(chosen, splat(0), load(inputs + i)));
        }
        for (uint32_t left = union_of(places); left; left &= left - 1) {
            int i = __builtin_ctz(left);
            *outlier++ = (Outlier){inputs[i], to.row, k + i, group};
        }
        round_block(block_in(to, coarse[c]), rest, block, w);
    }
}

INLINE void round_inputs(RoundedRow to, const float *x, int block, const QuantizedWeight *w) {
    const int64_t blocks = w->inputs / block;
    float room[LARGEST_BLOCK], scales[blocks + LANES];
    for (int64_t b = 0; b < blocks; b++) {
        const float *inputs = block_inputs(room, x, b * block, block, w);
        if (w->is_mixed) {
            inputs = memmove(room, inputs, sizeof room);
            mix_runs(room, LARGEST_BLOCK, LARGEST_BLOCK);
        }
        round_block(block_in(to, b), inputs, block, w);
        scales[b] = block_in(to, b)->scale;
    }
    store(scales + blocks, splat(0));
    if (!w->is_mixed) set_outliers_aside(to, x, scales, block, w); // mixing has spread them over their blocks
}
