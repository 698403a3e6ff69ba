// Elementwise functions: activations, scaling and the soft cap.
#pragma once

#include "vector.h"

typedef enum { SILU, GELU, GELU_TANH, SIGMOID, RELU_SQUARED } Activation;

enum { COLUMNS_A_TASK = 2048 };

// The columns of one row that a task takes. Wide rows are cut up, so that a single one keeps several threads busy.
typedef struct { int64_t row, first, end; } Piece;

INLINE Piece piece_at(int64_t index, int64_t columns) {
    int64_t tasks_a_row = divide_up(columns, COLUMNS_A_TASK), first = index % tasks_a_row * COLUMNS_A_TASK;
    return (Piece){index / tasks_a_row, first, min(columns, first + COLUMNS_A_TASK)};
}

// The standard normal distribution function, by the erfc of Abramowitz and Stegun's formula 7.1.26.
INLINE Floats normal_cdf(Floats x) {
    Floats z = (Floats)magnitude_bits(x) * 0.70710678f, t = 1 / multiply_add(z, splat(0.3275911f), splat(1));
    Floats series = splat(1.061405429f);
    const float coefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    UNROLLED for (int i = 0; i < 4; i++) series = multiply_add(series, t, splat(coefficients[i]));
    Floats tail = 0.5f * series * t * exponential(-z * z);
    return choose(x < 0, tail, 1 - tail);
}

INLINE Floats activated(Activation activation, Floats x, Floats times) {
    if (activation == SILU) return sigmoid(x) * (x * times);
    if (activation == GELU) return normal_cdf(x) * (x * times);
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    if (activation == GELU_TANH) return sigmoid(1.59576912f * (x + 0.044715f * x * x * x)) * (x * times);
    if (activation == RELU_SQUARED) return choose(x < 0, splat(0), x * x) * times;
    return sigmoid(x) * times;
}

// `times` may be absent.
typedef struct { Rows x, times, out; int64_t rows, columns, activation; } Activate;

static void activate_task(const void *job, int64_t index, int thread) {
    const Activate op = *(const Activate *)job;
    Piece piece = piece_at(index, op.columns);
    for (int64_t i = piece.first; i < piece.end; i += LANES) {
        int64_t count = piece.end - i;
        Floats x = load_some(row_of(op.x, piece.row) + i, count);
        Floats times = op.times.data ? load_some(row_of(op.times, piece.row) + i, count) : splat(1);
        store_some(row_of(op.out, piece.row) + i, activated(op.activation, x, times), count);
    }
}

static Fault activate(Pool *pool, const Activate *op) {
    if (op->activation < SILU || op->activation > RELU_SQUARED) return "no such activation";
    int64_t tasks = op->rows * divide_up(op->columns, COLUMNS_A_TASK);
    pool_run(pool, activate_task, op, tasks, 2 * min(op->columns, COLUMNS_A_TASK));
    return NULL;
}

typedef struct { Rows gate, up, out; int64_t rows, columns; double alpha, limit; } ClampedSwiglu;

static void swiglu_task(const void *job, int64_t index, int thread) {
    const ClampedSwiglu op = *(const ClampedSwiglu *)job;
    const Piece piece = piece_at(index, op.columns);
    const Floats alpha = splat(op.alpha), limit = splat(op.limit);
    for (int64_t i = piece.first; i < piece.end; i += LANES) {
        int64_t count = piece.end - i;
        Floats gate = load_some(row_of(op.gate, piece.row) + i, count);
        Floats up = load_some(row_of(op.up, piece.row) + i, count);
        gate = choose(gate > limit, limit, gate); // NaN stays NaN
        up = choose(up > limit, limit, larger(-limit, up));
        store_some(row_of(op.out, piece.row) + i, gate * sigmoid(alpha * gate) * (up + 1), count);
    }
}

static Fault clamped_swiglu(Pool *pool, const ClampedSwiglu *op) {
    int64_t tasks = op->rows * divide_up(op->columns, COLUMNS_A_TASK);
    pool_run(pool, swiglu_task, op, tasks, 2 * min(op->columns, COLUMNS_A_TASK));
    return NULL;
}

// In place. A cap of zero is none.
typedef struct { Rows x; int64_t rows, columns; double factor, cap; } Scale;

static void scale_task(const void *job, int64_t index, int thread) {
    const Scale op = *(const Scale *)job;
    Piece piece = piece_at(index, op.columns);
    float *row = row_of(op.x, piece.row), factor = op.factor, cap = op.cap;
    for (int64_t i = piece.first; i < piece.end; i += LANES) {
        Floats x = load_some(row + i, piece.end - i) * factor;
        if (cap != 0) x = cap * (2 * sigmoid(x * (2 / cap)) - 1);
        store_some(row + i, x, piece.end - i);
    }
}

static Fault scale(Pool *pool, const Scale *op) {
    int64_t tasks = op->rows * divide_up(op->columns, COLUMNS_A_TASK);
    pool_run(pool, scale_task, op, tasks, min(op->columns, COLUMNS_A_TASK));
    return NULL;
}
