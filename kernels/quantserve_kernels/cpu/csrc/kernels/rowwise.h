// The ops that treat each row by itself.
#pragma once

#include "vector.h"

typedef struct {
    Rows out;
    const int32_t *ids;
    const char *table;
    const float *row_scale;
    int64_t type, table_stride, table_rows, first_id, rows, columns;
} Embed;

static void embed_row(const void *job, int64_t row, int thread) {
    const Embed *op = job;
    int64_t id = op->ids[row] - op->first_id;
    float *out = row_of(op->out, row);
    if (id < 0 || id >= op->table_rows) {
        memset(out, 0, op->columns * sizeof *out);
        return;
    }
    float scale = op->row_scale ? op->row_scale[id] : 1;
    for (int64_t i = 0; i < op->columns; i += LANES) {
        const char *from = op->table + (id * op->table_stride + i) * size_of(op->type);
        store_some(out + i, load_some_as(op->type, from, op->columns - i) * scale, op->columns - i);
    }
}

static Fault embed(Pool *pool, const Embed *op) {
    pool_run(pool, embed_row, op, op->rows, op->columns);
    return NULL;
}

typedef struct { char *out; const char *x; const int32_t *wanted; int64_t stride, x_rows, rows, bytes; } TakeRows;

static Fault take_rows(Pool *pool, const TakeRows *op) {
    for (int64_t row = 0; row < op->rows; row++) {
        if (op->wanted[row] < 0 || op->wanted[row] >= op->x_rows) return "a row to take does not exist";
        memcpy(op->out + row * op->bytes, op->x + op->wanted[row] * op->stride, op->bytes);
    }
    return NULL;
}

typedef struct { Rows total, x; int64_t rows, columns; } Add;

INLINE void add_to(float *total, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_some(total + i, load_some(total + i, count - i) + load_some(x + i, count - i), count - i);
}

static void add_row(const void *job, int64_t row, int thread) {
    const Add *op = job;
    add_to(row_of(op->total, row), row_of(op->x, row), op->columns);
}

static Fault add(Pool *pool, const Add *op) {
    pool_run(pool, add_row, op, op->rows, op->columns / 2);
    return NULL;
}

typedef struct { Rows out, x; int64_t rows, columns; } Copy;

static void copy_row(const void *job, int64_t row, int thread) {
    const Copy *op = job;
    memcpy(row_of(op->out, row), row_of(op->x, row), op->columns * sizeof(float));
}

static Fault copy(Pool *pool, const Copy *op) {
    pool_run(pool, copy_row, op, op->rows, op->columns / 2);
    return NULL;
}

typedef struct { Rows x, factors; int64_t rows, columns; } ScaleRows;

static void scale_row(const void *job, int64_t row, int thread) {
    const ScaleRows op = *(const ScaleRows *)job;
    float *x = row_of(op.x, row), factor = *row_of(op.factors, row);
    for (int64_t i = 0; i < op.columns; i += LANES)
        store_some(x + i, load_some(x + i, op.columns - i) * factor, op.columns - i);
}

static Fault scale_rows(Pool *pool, const ScaleRows *op) {
    pool_run(pool, scale_row, op, op->rows, op->columns / 2);
    return NULL;
}

// If there is an addend, it is first added to x in place. The weight has a row for each head, or a stride of zero.
typedef struct { Heads x, out; Rows addend, weight; int64_t rows, heads, columns; double eps; } RmsNorm;

static void norm_row(const void *job, int64_t row, int thread) {
    const RmsNorm *op = job;
    int64_t count = op->columns;
    for (int64_t head = 0; head < op->heads; head++) {
        float *x = head_of(op->x, row, head), *out = head_of(op->out, row, head);
        const float *weight = row_of(op->weight, head);
        if (op->addend.data) add_to(x, row_of(op->addend, row), count);
        float factor = 1 / sqrtf(sum_of_squares(x, count) / count + (float)op->eps);
        for (int64_t i = 0; i < count; i += LANES)
            store_some(out + i, load_some(x + i, count - i) * factor * load_some(weight + i, count - i), count - i);
    }
}

static Fault rms_norm(Pool *pool, const RmsNorm *op) {
    pool_run(pool, norm_row, op, op->rows, op->heads * op->columns);
    return NULL;
}

// Of x + addend.
typedef struct { Rows x, addend, out; const float *weight, *bias; int64_t rows, columns; double eps; } LayerNorm;

static void layer_norm_row(const void *job, int64_t row, int thread) {
    const LayerNorm op = *(const LayerNorm *)job;
    const float *x = row_of(op.x, row), *addend = row_of(op.addend, row);
    float *out = row_of(op.out, row);
    int64_t count = op.columns;
    Floats total = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats sum = load_some(x + i, count - i) + load_some(addend + i, count - i);
        store_some(out + i, sum, count - i);
        total += sum;
    }
    float mean = total_of(total) / count;
    for (int64_t i = 0; i < count; i += LANES) store_some(out + i, load_some(out + i, count - i) - mean, count - i);
    float factor = 1 / sqrtf(sum_of_squares(out, count) / count + (float)op.eps);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats weight = load_some(op.weight + i, count - i), bias = load_some(op.bias + i, count - i);
        store_some(out + i, multiply_add(load_some(out + i, count - i) * factor, weight, bias), count - i);
    }
}

static Fault layer_norm(Pool *pool, const LayerNorm *op) {
    pool_run(pool, layer_norm_row, op, op->rows, 2 * op->columns);
    return NULL;
}
