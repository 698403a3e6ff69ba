// The sampler of sampling.py, with the same noise. It bisects for thresholds where that one sorts.
#pragma once

#include "vector.h"

enum { NO_TOKEN = -1, SAMPLE_VECTORS = 4 };

// Without temperatures every row is greedy.
typedef struct {
    Rows logits;
    int32_t *tokens;
    int64_t rows, vocabulary;
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const int64_t *keys;
} Sample;

typedef struct { const Sample *op; float *scratch; int64_t padded; } SampleJob;

INLINE Floats load_logits(const float *logits, int64_t i, int64_t count) {
    if (__builtin_expect(count - i >= LANES, 1)) return load(logits + i);
    if (i >= count) return splat(-INFINITY);
    return choose(lane_numbers() < (int32_t)(count - i), load_some(logits + i, count - i), splat(-INFINITY));
}

// The first of the largest logits, if it is finite and none is NaN.
static int32_t likeliest(const float *logits, int64_t count) {
    Floats tops[SAMPLE_VECTORS];
    Ints is_nan = {0};
    for (int v = 0; v < SAMPLE_VECTORS; v++) tops[v] = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += SAMPLE_VECTORS * LANES)
        UNROLLED for (int v = 0; v < SAMPLE_VECTORS; v++) {
            Floats some = load_logits(logits, i + v * LANES, count);
            tops[v] = larger(some, tops[v]);
            is_nan |= some != some;
        }
    float best = largest_of(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])));
    if (any_lane(is_nan) || isinf(best)) return NO_TOKEN;
    int32_t token = 0;
    while (!any_lane(load_logits(logits, token, count) == best)) token += LANES;
    while (logits[token] != best) token++;
    return token;
}

// The total weight of the tokens that score at least `lowest`; without weights, their number.
INLINE float weight_from(float lowest, const float *scores, const float *weights, int64_t count) {
    Floats sums[SAMPLE_VECTORS] = {0};
    for (int64_t i = 0; i < count; i += SAMPLE_VECTORS * LANES)
        UNROLLED for (int v = 0; v < SAMPLE_VECTORS; v++) {
            Floats weight = weights ? load(weights + i + v * LANES) : splat(1);
            sums[v] += (Floats)((load(scores + i + v * LANES) >= lowest) & (Ints)weight);
        }
    return total_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The highest score from which the tokens weigh `wanted`. Scores are never positive, so they order as their bits do.
INLINE float threshold(float wanted, const float *scores, const float *weights, int64_t count) {
    union { int32_t bits; float value; } low = {0}, middle, high = {.value = INFINITY};
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        if (weight_from(-middle.value, scores, weights, count) >= wanted) high = middle;
        else low.bits = middle.bits + 1;
    }
    return -high.value;
}

INLINE Bits mix(Bits x) {
    x = (x ^ (x >> 16)) * 0x21F0AAAD;
    x = (x ^ (x >> 15)) * 0x735A2D97;
    return x ^ (x >> 15);
}

INLINE Floats uniform_noise(uint64_t key, int64_t first_token) {
    Bits bits = mix(mix((Bits)lane_numbers() + (uint32_t)(first_token + key)) ^ (uint32_t)(key >> 32));
    Floats uniform = (to_floats((Ints)(bits >> 16)) * 65536 + to_floats((Ints)(bits & 0xFFFF)) + 0.5f) * 0x1p-32f;
    return choose(uniform > 1 - 0x1p-24f, splat(1 - 0x1p-24f), uniform);
}

// The kept token with the highest score - log(noise). The noise is at least its uniform number, so most tokens are
// out of the race before any logarithm is taken.
static int32_t draw(uint64_t key, float lowest, const float *scores, const float *weights, int64_t count) {
    int32_t winner = NO_TOKEN;
    float best = -INFINITY, weight_to_beat = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        Floats uniform = uniform_noise(key, i);
        Ints hopeful = (load(scores + i) >= lowest) & (load(weights + i) > uniform * weight_to_beat);
        if (!any_lane(hopeful)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            float drawn = hopeful[lane] ? scores[i + lane] - logf(-log1pf(-uniform[lane])) : -INFINITY;
            if (drawn > best) best = drawn, winner = i + lane;
        }
        weight_to_beat = 0.999f * expf(best);
    }
    return winner;
}

static void sample_row(const void *job_, int64_t row, int thread) {
    const SampleJob *job = job_;
    const Sample *op = job->op;
    const float *logits = row_of(op->logits, row);
    int32_t token = op->tokens[row] = likeliest(logits, op->vocabulary);
    if (token == NO_TOKEN || !op->temperature || !(op->temperature[row] > 0)) return;

    int64_t count = job->padded;
    float *scores = job->scratch + 2 * thread * count, *weights = scores + count;
    float best = logits[token], temperature = fmaxf(op->temperature[row], 1e-6f), lowest = -INFINITY;
    for (int64_t i = 0; i < count; i += LANES) {
        Floats some = (load_logits(logits, i, op->vocabulary) - best) / temperature;
        store(scores + i, some);
        store(weights + i, exponential(some));
    }
    if (op->top_k[row] > 0 && op->top_k[row] < op->vocabulary) lowest = threshold(op->top_k[row], scores, NULL, count);
    if (op->top_p[row] < 1) {
        float wanted = op->top_p[row] * weight_from(lowest, scores, weights, count);
        lowest = fmaxf(lowest, threshold(wanted, scores, weights, count));
    }
    op->tokens[row] = draw(op->keys[row], fmaxf(lowest, logf(op->min_p[row])), scores, weights, count);
}

static Fault sample(Pool *pool, const Sample *op) {
    SampleJob job = {.op = op, .padded = round_up(op->vocabulary, SAMPLE_VECTORS * LANES)};
    if (!(job.scratch = pool_scratch(pool, pool_threads(pool) * 2 * job.padded * sizeof(float)))) return OUT_OF_MEMORY;
    pool_run(pool, sample_row, &job, op->rows, op->vocabulary);
    return NULL;
}
