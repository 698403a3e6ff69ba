// The fast Walsh-Hadamard transform.
#pragma once

#include "vector.h"

INLINE void butterflies(float *x, int64_t count, int64_t half) {
    for (float *run = x; run < x + count; run += 2 * half) {
        float *restrict low = run, *restrict high = run + half;
        for (int64_t i = 0; i < half; i++) {
            float difference = low[i] - high[i];
            low[i] += high[i];
            high[i] = difference;
        }
    }
}

// The butterflies whose pairs lie within one vector.
INLINE Floats mix_lanes(Floats x) {
    UNROLLED for (int half = 1; half < LANES; half *= 2) {
        Floats partners = x;
        UNROLLED for (int i = 0; i < LANES; i++) partners[i] = x[i ^ half];
        x = partners + choose((lane_numbers() & half) != 0, -x, x);
    }
    return x;
}

// Multiply each run of `size` by the Hadamard matrix of ones and minus ones.
INLINE void mix_runs(float *x, int64_t count, int64_t size) {
    for (int64_t i = 0; size >= LANES && i < count; i += LANES) store(x + i, mix_lanes(load(x + i)));
    for (int64_t half = size >= LANES ? LANES : 1; half < size; half *= 2) butterflies(x, count, half);
}

typedef struct { Rows x, out; int64_t rows, columns, size; } Hadamard;

static void hadamard_row(const void *job, int64_t row, int thread) {
    const Hadamard op = *(const Hadamard *)job;
    float *x = row_of(op.x, row), *out = row_of(op.out, row), factor = 1 / sqrtf(op.size);
    for (int64_t i = 0; i < op.columns; i++) out[i] = x[i] * factor;
    mix_runs(out, op.columns, op.size);
}

static Fault hadamard(Pool *pool, const Hadamard *op) {
    pool_run(pool, hadamard_row, op, op->rows, op->columns * 4);
    return NULL;
}
