// The largest outputs of one row, from little over half of a SPLIT_BYTES weight.
//
// The high nibbles give an estimate of each output. What the low nibbles add to it is a sum of many small, unrelated
// terms, with a known deviation. So most tiles are out of the race, and only the others are multiplied in full.
#pragma once

#include "quantized.h"

enum {
    DEVIATIONS = 6, // an output is further above its estimate once in 10^9
    LARGEST_TOP = 64,
};

static const float LOW_MEAN = 7.5f, LOW_VARIANCE = 21.25f; // of a nibble that is uniform

// The row already has `earlier` outputs before `linear.out`, which compete too.
typedef struct { QuantizedLinear linear; int64_t top, earlier; } TopLinear;

typedef struct {
    QuantizedJob linear;
    float *squares; // the sum of each block's squared inputs
    float *bounds;  // on each tile's outputs
    int32_t *chosen;
} TopJob;

INLINE const InputBlock *input_block(const QuantizedJob *job, int64_t index) {
    return (const InputBlock *)(job->inputs + index * input_bytes(LARGEST_BLOCK));
}

// One block's products with the high nibbles, and the mean in place of the low ones.
INLINE void estimate_block(Floats estimates[2], const uint8_t *high, const InputBlock *input) {
    Ints sums[2] = {0};
    UNROLLED for (int quad = 0; quad < LARGEST_BLOCK / 4; quad++) {
        const Ints packed = load_ints(high + quad * sizeof packed), x = load_to_all_lanes(input->codes + 4 * quad);
        for (int v = 0; v < 2; v++) sums[v] = dot_small(sums[v], (packed >> 4 * v) & 0x0F0F0F0F, x);
    }
    for (int v = 0; v < 2; v++) {
        const Ints sum = SMALL_SUMS_ARE_PAIRS ? dot_pairs(sums[v], splat_int(0x10001)) : sums[v];
        estimates[v] = multiply_add(to_floats(sum), splat(16 * input->scale), splat((LOW_MEAN - 128) * input->sum));
    }
}

// One step of Newton's, from a guess that halves the exponent. It is at most 0.2% too high.
INLINE Floats root_from_above(Floats x) {
    const Floats guess = (Floats)(((Bits)x >> 1) + 0x1FC00000);
    return 0.5f * (guess + x / guess);
}

// The high nibbles are the only stream, so where streams are preferred L2 asks twice as far ahead.
INLINE void prefetch_high_nibbles(const uint8_t *high, int64_t step, Reading reading) {
    if (reading == NON_TEMPORAL) prefetch_array(high, step, ONE_RUN_AHEAD, NON_TEMPORAL);
    else if (reading == IN_ONE_RUN) prefetch_array(high, step, ONE_RUN_AHEAD, IN_ONE_RUN);
    else UNROLLED for (int line = 0; line < step; line += LINE_BYTES) {
        prefetch_to_l1(high + L1_AHEAD + line);
        prefetch_to_l2(high + 2 * L2_AHEAD + line);
    }
}

// Bound a tile's outputs, and write them as -inf for now.
static void bound_tile(const void *job_, int64_t index, int thread) {
    const TopJob *job = job_;
    const QuantizedLinear *op = &job->linear.op;
    const QuantizedWeight w = op->weight;
    const int64_t step = high_bytes(SPLIT_BYTES, LARGEST_BLOCK), count = min(TILE, w.outputs - index * TILE);
    const Lookahead ahead = job->linear.ahead;
    Tile tile = tile_of(&w, index);
    Floats totals[2] = {0}, variances[2] = {0};
    for (int64_t block = 0; block < w.inputs / LARGEST_BLOCK; block++, tile.high += step) {
        prefetch_array(tile.groups, group_bytes(SYMMETRIC, BFLOAT16), ahead.groups, ahead.reading);
        prefetch_high_nibbles(tile.high, step, ahead.reading);
        Group group;
        Floats estimates[2];
        tile.groups = read_group(&group, tile.groups, SYMMETRIC, BFLOAT16, 0);
        estimate_block(estimates, tile.high, input_block(&job->linear, block));
        for (int v = 0; v < 2; v++) {
            totals[v] = multiply_add(estimates[v], group.scales[v], totals[v]);
            variances[v] = multiply_add(group.scales[v] * job->squares[block], group.scales[v], variances[v]);
        }
    }
    for (int v = 0; v < 2; v++) totals[v] += DEVIATIONS * root_from_above(LOW_VARIANCE * variances[v]);
    const Finish finish = finish_of(op, index, count);
    Floats largest = splat(-INFINITY);
    for (int v = 0; v < 2 && v * LANES < count; v++) {
        const Floats bounds = finished(&finish, totals, v);
        largest = larger(largest, choose(bounds == bounds, bounds, splat(INFINITY))); // a NaN must reach the sampler
        store_some(op->out.data + index * TILE + v * LANES, splat(-INFINITY), count - v * LANES);
    }
    job->bounds[index] = largest_of(largest);
}

// It is -inf if there are fewer than k numbers.
static float kth_largest(const float *values, int64_t count, int64_t k) {
    float largest[LARGEST_TOP]; // in descending order
    for (int64_t i = 0; i < k; i++) largest[i] = -INFINITY;
    for (int64_t first = 0; first < count; first += LANES) {
        if (first + LANES <= count && !any_lane(load(values + first) > largest[k - 1])) continue;
        for (int64_t i = first; i < min(first + LANES, count); i++) {
            int64_t place = k;
            for (; place > 0 && values[i] > largest[place - 1]; place--)
                if (place < k) largest[place] = largest[place - 1];
            if (place < k) largest[place] = values[i];
        }
    }
    return largest[k - 1];
}

static void chosen_tile(const void *job_, int64_t index, int thread) {
    const TopJob *job = job_;
    tile_task(&job->linear, job->chosen[index], thread);
}

// Multiply in full the tiles that may reach `least`, and that have not been yet.
static void multiply_tiles_from(float least, Pool *pool, TopJob *job) {
    int64_t count = 0;
    for (int64_t tile = 0; tile < job->linear.tiles; tile++)
        if (job->bounds[tile] >= least) {
            job->chosen[count++] = tile;
            job->bounds[tile] = NAN; // which no comparison passes
        }
    pool_run(pool, chosen_tile, job, count, job->linear.op.weight.inputs);
}

static Fault top_linear(Pool *pool, const TopLinear *op) {
    const QuantizedWeight *w = &op->linear.weight;
    if (op->linear.rows != 1 || w->coding != SPLIT_BYTES || op->top < 1 || op->top > LARGEST_TOP)
        return "no kernel for these outputs";
    const int64_t blocks = w->inputs / LARGEST_BLOCK, tiles = divide_up(w->outputs, TILE);
    float squares[blocks], bounds[tiles];
    int32_t chosen[tiles];
    TopJob job = {.squares = squares, .bounds = bounds, .chosen = chosen};
    Fault fault = start_quantized(&job.linear, pool, &op->linear);
    if (fault) return fault;
    for (int64_t block = 0; block < blocks; block++) {
        const InputBlock *input = input_block(&job.linear, block);
        int32_t sum = 0;
        for (int i = 0; i < LARGEST_BLOCK; i++) sum += input->codes[i] * input->codes[i];
        squares[block] = sum * input->scale * input->scale;
    }
    pool_run(pool, bound_tile, &job, tiles, w->inputs);

    // The likeliest tiles go first, since their outputs rule out most of the others.
    const float *row = op->linear.out.data - op->earlier;
    multiply_tiles_from(fmaxf(kth_largest(bounds, tiles, op->top), kth_largest(row, op->earlier, op->top)), pool, &job);
    multiply_tiles_from(kth_largest(row, op->earlier + w->outputs, op->top), pool, &job);
    return NULL;
}
