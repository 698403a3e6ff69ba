// Float32 rows times a matrix of any float type: unquantized layers, and both of attention's products.
#pragma once

#include "vector.h"

enum {
    PANEL = 16, // columns
    PANEL_VECTORS = PANEL / LANES,
    PANEL_ROWS = 6,
    PANELS = 4,
    SWEEP = PANELS * PANEL,
    SUM_REGISTERS = LANES == 16 ? 24 : 10,
    DENSE_CHUNK_ROWS = 16 * PANEL_ROWS,
};

// out[rows, SWEEP] = x[rows, depth] @ the panels side by side. Those past `count` may or may not be computed.
typedef struct {
    Rows out, x;
    const char *panels[PANELS]; // each [depth, PANEL], its rows `stride` elements apart
    const char *next[PANELS];   // to prefetch in step with them
    int64_t count, stride, depth;
    // If given, the panels' rows lie in runs of PANEL, so many bytes on. PANELS more offsets say what to prefetch.
    const int64_t *run_offsets;
    bool accumulates;
} Product;

INLINE void multiply_some_panels(const Product *p, Type type, int rows, int first, int panels) {
    const Rows x = p->x, out = {p->out.data + first * PANEL, p->out.stride};
    const int64_t depth = p->depth, stride = p->stride * size_of(type), run_length = p->run_offsets ? PANEL : depth;
    Floats sums[PANEL_ROWS][PANELS * PANEL_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < panels * PANEL_VECTORS; v++)
            sums[r][v] = p->accumulates ? load(row_of(out, r) + v * LANES) : splat(0);
    for (int64_t k = 0, run = 0; k < depth; run++) {
        int64_t offset = p->run_offsets ? p->run_offsets[run] : 0;
        const int64_t ahead = p->run_offsets ? p->run_offsets[run + PANELS] - offset : 0;
        for (const int64_t end = min(depth, k + run_length); k < end; k++, offset += stride)
            UNROLLED for (int i = 0; i < panels; i++) {
                Floats values[PANEL_VECTORS];
                prefetch_to_l2(p->next[first + i] + ahead + offset);
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                    values[v] = load_as(type, p->panels[first + i] + offset + v * LANES * size_of(type));
                UNROLLED for (int r = 0; r < rows; r++)
                    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                        Floats *sum = &sums[r][i * PANEL_VECTORS + v];
                        *sum = multiply_add(splat(row_of(x, r)[k]), values[v], *sum);
                    }
            }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < panels * PANEL_VECTORS; v++) store(row_of(out, r) + v * LANES, sums[r][v]);
}

// Take as many panels at once as the registers can hold sums for: it keeps the multipliers and the memory busy.
INLINE void multiply_panels_as(const Product *p, Type type, int rows) {
    const int fit = SUM_REGISTERS / (rows * PANEL_VECTORS), at_once = fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
    for (int first = 0; first < p->count; first += at_once) multiply_some_panels(p, type, rows, first, at_once);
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

// `inputs` is x, or a copy of the rows that the map names.
typedef struct { DenseLinear op; RowMap map; Rows inputs; } DenseJob;

static void gather_row(const void *job_, int64_t row, int thread) {
    const DenseJob *job = job_;
    memcpy(row_of(job->inputs, row), row_of(job->op.x, input_row(job->map, row)), job->op.weight.inputs * sizeof(float));
}

static void dense_task(const void *job_, int64_t index, int thread) {
    const DenseJob *job = job_;
    const DenseLinear *op = &job->op;
    const DenseWeight *w = &op->weight;
    int64_t sweeps = divide_up(w->outputs, SWEEP), first = index % sweeps * SWEEP;
    int64_t first_row = index / sweeps * DENSE_CHUNK_ROWS, end = min(op->rows, first_row + DENSE_CHUNK_ROWS);
    int64_t columns = min(SWEEP, w->outputs - first);
    float sums[PANEL_ROWS][SWEEP];
    Product product = {.out = {sums[0], SWEEP}, .stride = PANEL, .depth = w->inputs};
    product.count = divide_up(columns, PANEL);
    for (int i = 0; i < PANELS; i++) {
        product.panels[i] = w->panels + (first + min(i, product.count - 1) * PANEL) * w->inputs * size_of(w->type);
        product.next[i] = product.panels[i] + L2_AHEAD;
    }
    for (int64_t row = first_row; row < end; row += PANEL_ROWS) {
        int64_t rows = min(PANEL_ROWS, end - row);
        product.x = (Rows){row_of(job->inputs, row), job->inputs.stride};
        multiply_panels(&product, w->type, rows);
        for (int64_t r = 0; r < rows; r++) {
            float *out = row_of(op->out, output_row(job->map, row + r)) + first;
            for (int64_t n = 0; n < columns; n++) out[n] = sums[r][n] + (op->bias ? op->bias[first + n] : 0);
        }
    }
}

INLINE int64_t dense_tasks(const DenseJob *job) {
    return divide_up(job->op.rows, DENSE_CHUNK_ROWS) * divide_up(job->op.weight.outputs, SWEEP);
}

static Fault dense_linear(Pool *pool, const DenseLinear *op) {
    DenseJob job = {.op = *op, .inputs = op->x};
    pool_run(pool, dense_task, &job, dense_tasks(&job), op->weight.inputs * 16);
    return NULL;
}

// `weight` is the first head's matrix. The others follow it, each in whole panels.
typedef struct { DenseWeight weight; int64_t heads; Heads x, out; int64_t rows; } HeadLinear;

static DenseJob job_of_head(const HeadLinear *op, int64_t head) {
    DenseWeight w = op->weight;
    w.panels += head * round_up(w.outputs, PANEL) * w.inputs * size_of(w.type);
    const Rows x = {head_of(op->x, 0, head), op->x.stride}, out = {head_of(op->out, 0, head), op->out.stride};
    return (DenseJob){.op = {.weight = w, .x = x, .out = out, .rows = op->rows}, .inputs = x};
}

static void head_task(const void *job, int64_t index, int thread) {
    const DenseJob first = job_of_head(job, 0), head = job_of_head(job, index / dense_tasks(&first));
    dense_task(&head, index % dense_tasks(&first), thread);
}

static Fault head_linear(Pool *pool, const HeadLinear *op) {
    const DenseJob first = job_of_head(op, 0);
    pool_run(pool, head_task, op, op->heads * dense_tasks(&first), op->weight.inputs * 16);
    return NULL;
}
