// Float32 rows times a matrix of any float type: unquantized layers, and both of attention's products.
#pragma once

#include "vector.h"

enum { PANEL = 16, PANEL_VECTORS = PANEL / LANES, PANEL_ROWS = 6, DENSE_CHUNK_ROWS = 16 * PANEL_ROWS };

// out[rows, columns] = x[rows, depth] @ matrix[depth, columns], by whole panels of columns.
typedef struct {
    Rows out, x;
    const char *matrix;
    int64_t stride, depth, columns;
    bool accumulates;
    intptr_t prefetch; // how many bytes ahead of the matrix lies what will be read next
} Product;

INLINE void multiply_panels_as(const Product *product, Type type, int rows) {
    const Product p = *product;
    for (int64_t column = 0; column < p.columns; column += PANEL) {
        Floats sums[PANEL_ROWS][PANEL_VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                sums[r][v] = p.accumulates ? load(row_of(p.out, r) + column + v * LANES) : splat(0);
        const char *from = p.matrix + column * size_of(type);
        for (int64_t k = 0; k < p.depth; k++, from += p.stride * size_of(type)) {
            __builtin_prefetch((const void *)((intptr_t)from + p.prefetch));
            Floats values[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) values[v] = load_as(type, from + v * LANES * size_of(type));
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                    sums[r][v] = multiply_add(splat(row_of(p.x, r)[k]), values[v], sums[r][v]);
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) store(row_of(p.out, r) + column + v * LANES, sums[r][v]);
    }
}

INLINE void multiply_panels_of(const Product *product, Type type, int64_t rows) {
    switch (rows) {
    case 1: multiply_panels_as(product, type, 1); break;
    case 2: multiply_panels_as(product, type, 2); break;
    case 3: multiply_panels_as(product, type, 3); break;
    case 4: multiply_panels_as(product, type, 4); break;
    case 5: multiply_panels_as(product, type, 5); break;
    default: multiply_panels_as(product, type, PANEL_ROWS);
    }
}

// At most PANEL_ROWS rows. Each sum is taken in order of depth, so no result depends on the batch.
static void multiply_panels(const Product *product, Type type, int64_t rows) {
    switch (type) {
    case BFLOAT16: multiply_panels_of(product, BFLOAT16, rows); break;
    case FLOAT16: multiply_panels_of(product, FLOAT16, rows); break;
    case E4M3: multiply_panels_of(product, E4M3, rows); break;
    default: multiply_panels_of(product, FLOAT32, rows);
    }
}

typedef struct { char *panels; int64_t outputs, inputs, type; } DenseWeight; // [outputs / PANEL][inputs][PANEL]
typedef struct { DenseWeight weight; Rows x, out; const float *bias; int64_t rows; } DenseLinear;

static void dense_task(const void *job, int64_t index, int thread) {
    const DenseLinear *op = job;
    const DenseWeight *w = &op->weight;
    int64_t panels = divide_up(w->outputs, PANEL), first = index % panels * PANEL;
    int64_t first_row = index / panels * DENSE_CHUNK_ROWS, end = min(op->rows, first_row + DENSE_CHUNK_ROWS);
    float sums[PANEL_ROWS][PANEL];
    Product product = {.out = {sums[0], PANEL}, .matrix = w->panels + first * w->inputs * size_of(w->type),
                       .stride = PANEL, .depth = w->inputs, .columns = PANEL, .prefetch = 2048};
    for (int64_t row = first_row; row < end; row += PANEL_ROWS) {
        int64_t rows = min(PANEL_ROWS, end - row);
        product.x = (Rows){row_of(op->x, row), op->x.stride};
        multiply_panels(&product, w->type, rows);
        for (int64_t r = 0; r < rows; r++)
            for (int64_t n = first; n < min(w->outputs, first + PANEL); n++)
                row_of(op->out, row + r)[n] = sums[r][n - first] + (op->bias ? op->bias[n] : 0);
    }
}

static Fault dense_linear(Pool *pool, const DenseLinear *op) {
    int64_t tasks = divide_up(op->rows, DENSE_CHUNK_ROWS) * divide_up(op->weight.outputs, PANEL);
    pool_run(pool, dense_task, op, tasks, op->weight.inputs * 4);
    return NULL;
}
