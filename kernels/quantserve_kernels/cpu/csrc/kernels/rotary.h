// Rotary position embedding. A row of angles has `half` cosines and then as many sines.
#pragma once

#include "vector.h"

// Dimensions from i on, and their partners `half` further.
INLINE void rotate_halves(Floats turned[2], const float *x, const float *angles, int64_t half, int64_t i) {
    Floats cosine = load_some(angles + i, half - i), sine = load_some(angles + half + i, half - i);
    Floats first = load_some(x + i, half - i), second = load_some(x + half + i, half - i);
    turned[0] = first * cosine - second * sine;
    turned[1] = second * cosine + first * sine;
}

// `out` may be x.
INLINE void rotate_head(float *out, const float *x, const float *angles, int64_t half) {
    for (int64_t i = 0; i < half; i += LANES) {
        Floats turned[2];
        rotate_halves(turned, x, angles, half, i);
        for (int side = 0; side < 2; side++) store_some(out + side * half + i, turned[side], half - i);
    }
}

typedef struct { Heads x, out; Rows angles; int64_t rows, heads, half; } Rotate;

static void rotate_row(const void *job, int64_t row, int thread) {
    const Rotate *op = job;
    for (int64_t head = 0; head < op->heads; head++)
        rotate_head(head_of(op->out, row, head), head_of(op->x, row, head), row_of(op->angles, row), op->half);
}

static Fault rotate(Pool *pool, const Rotate *op) {
    pool_run(pool, rotate_row, op, op->rows, op->heads * op->half);
    return NULL;
}

// Dimension 2i pairs with 2i + 1. The angles are spread over the lanes once for all the heads.
static void rotate_adjacent_row(const void *job, int64_t row, int thread) {
    const Rotate op = *(const Rotate *)job;
    const float *angles = row_of(op.angles, row);
    for (int64_t i = 0; i < 2 * op.half; i += LANES) {
        int64_t count = 2 * op.half - i;
        Floats cosine = {0}, sine = {0};
        for (int lane = 0; lane < min(count, LANES); lane++) {
            cosine[lane] = angles[(i + lane) / 2];
            sine[lane] = angles[op.half + (i + lane) / 2];
        }
        sine = choose((lane_numbers() & 1) == 0, -sine, sine);
        for (int64_t head = 0; head < op.heads; head++) {
            Floats x = load_some(head_of(op.x, row, head) + i, count), partners = x;
            UNROLLED for (int lane = 0; lane < LANES; lane++) partners[lane] = x[lane ^ 1];
            store_some(head_of(op.out, row, head) + i, x * cosine + partners * sine, count);
        }
    }
}

static Fault rotate_adjacent(Pool *pool, const Rotate *op) {
    pool_run(pool, rotate_adjacent_row, op, op->rows, op->heads * op->half);
    return NULL;
}
