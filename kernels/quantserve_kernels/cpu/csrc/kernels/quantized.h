// x @ W.T for packed weights. The rows are rounded to int8 in chunks, and a task is one tile times one chunk.
#pragma once

#include "activation.h"
#include "tile_sums.h"

enum {
    FEWEST_CHUNK_ROWS = 32,  // fewer would not repay unpacking the weights
    CHUNK_BYTES = 256 << 10, // of rounded inputs, which every tile reads and so must stay in L2
};

INLINE int64_t block_bytes_for(const QuantizedWeight *w, int64_t chunk_rows) {
    return round_up(chunk_rows * w->inputs / w->block * input_bytes(w->block), _Alignof(Outliers));
}

// Chunks are as even as they can be.
INLINE int64_t chunk_rows_for(const QuantizedWeight *w, int64_t rows) {
    const int64_t fit = round_up(CHUNK_BYTES / block_bytes_for(w, 1), ROWS_IN_REGISTERS);
    const int64_t chunks = divide_up(rows, min(max(fit, FEWEST_CHUNK_ROWS), ROWS_IN_CACHE));
    return min(rows, round_up(divide_up(rows, chunks), ROWS_IN_REGISTERS));
}

INLINE int64_t chunk_bytes_for(const QuantizedWeight *w, int64_t chunk_rows) {
    return block_bytes_for(w, chunk_rows) + sizeof(Outliers) + chunk_rows * most_outliers(w) * sizeof(Outlier);
}

INLINE int64_t rounded_bytes(const QuantizedWeight *w, int64_t rows) {
    return divide_up(rows, chunk_rows_for(w, rows)) * chunk_bytes_for(w, chunk_rows_for(w, rows));
}

// `inputs` has room for `rounded_bytes`.
static QuantizedJob quantized_job(QuantizedLinear op, RowMap map, char *inputs, int threads) {
    const QuantizedWeight *w = &op.weight;
    QuantizedJob job = {.op = op, .map = map, .inputs = inputs, .tiles = divide_up(w->outputs, TILE)};
    job.sum_tile = sum_tile_for(w);
    job.chunk_rows = chunk_rows_for(w, op.rows);
    job.chunk_bytes = chunk_bytes_for(w, job.chunk_rows);
    job.block_bytes = block_bytes_for(w, job.chunk_rows);
    for (int64_t chunk = 0; chunk * job.chunk_rows < op.rows; chunk++) outliers_of(&job, chunk)->count = 0;
    job.ahead = lookahead_of(w, op.rows == job.chunk_rows, threads);
    job.table = table_of(w);
    return job;
}

static void round_row(const void *job_, int64_t row, int thread) {
    const QuantizedJob *job = job_;
    const QuantizedWeight w = job->op.weight;
    const float *x = row_of(job->op.x, input_row(job->map, row));
    const int64_t size = input_bytes(w.block), chunk = row / job->chunk_rows, place = row % job->chunk_rows;
    const RoundedRow to = {
        .blocks = job->inputs + chunk * job->chunk_bytes + place * size,
        .step = job->chunk_rows * size,
        .row = place,
        .outliers = outliers_of(job, chunk),
    };
    if (w.block == 32) round_inputs(to, x, 32, &w);
    else round_inputs(to, x, 16, &w);
    if (takes_winograd(&w, job->chunk_rows)) set_winograd_starts(to, &w);
}

INLINE int64_t rows_in(const QuantizedJob *job, int64_t chunk) {
    return min(job->chunk_rows, job->op.rows - chunk * job->chunk_rows);
}

// What turns a tile's totals into its outputs, of which `count` exist.
typedef struct { Floats scales[2], biases[2]; } Finish;

INLINE Finish finish_of(const QuantizedLinear *op, int64_t tile, int64_t count) {
    Finish finish = {0};
    for (int v = 0; v < 2 && v * LANES < count; v++) {
        const int64_t n = tile * TILE + v * LANES, left = count - v * LANES;
        finish.scales[v] = splat(op->weight.scale);
        if (op->weight.row_scale) finish.scales[v] *= load_some(op->weight.row_scale + n, left);
        if (op->bias) finish.biases[v] = load_some(op->bias + n, left);
    }
    return finish;
}

INLINE Floats finished(const Finish *finish, const Floats totals[2], int v) {
    return multiply_add(totals[v], finish->scales[v], finish->biases[v]);
}

INLINE void write_outputs(const QuantizedJob *job, Floats totals[][2], int64_t chunk, int64_t tile, int64_t count) {
    const Rows out = {job->op.out.data + tile * TILE, job->op.out.stride};
    const RowMap map = job->map;
    const Finish finish = finish_of(&job->op, tile, count);
    for (int64_t r = 0, first_row = chunk * job->chunk_rows, rows = rows_in(job, chunk); r < rows; r++) {
        float *to = row_of(out, output_row(map, first_row + r));
        for (int v = 0; v < 2 && v * LANES < count; v++)
            store_some(to + v * LANES, finished(&finish, totals[r], v), count - v * LANES);
    }
}

static void tile_task(const void *job_, int64_t index, int thread) {
    const QuantizedJob *job = job_;
    const int64_t chunk = index / job->tiles, tile = index % job->tiles, left = job->op.weight.outputs - tile * TILE;
    Floats totals[ROWS_IN_CACHE][2];
    job->sum_tile(totals, job, chunk, rows_in(job, chunk), tile);
    // With few inputs writing is a tenth of the work, so whole tiles have a loop of their own.
    if (left >= TILE) write_outputs(job, totals, chunk, tile, TILE);
    else write_outputs(job, totals, chunk, tile, left);
}

INLINE int64_t quantized_tasks(const QuantizedJob *job) { return divide_up(job->op.rows, job->chunk_rows) * job->tiles; }

// Make the job for some rows, and round them.
static Fault start_quantized(QuantizedJob *job, Pool *pool, const QuantizedLinear *op) {
    char *inputs = pool_scratch(pool, rounded_bytes(&op->weight, op->rows));
    if (!inputs) return OUT_OF_MEMORY;
    *job = quantized_job(*op, (RowMap){0}, inputs, pool_threads(pool));
    if (!job->sum_tile) return "no kernel for this weight";
    pool_run(pool, round_row, job, op->rows, op->weight.inputs);
    return NULL;
}

static Fault quantized_linear(Pool *pool, const QuantizedLinear *op) {
    if (op->rows == 0) return NULL;
    QuantizedJob job;
    Fault fault = start_quantized(&job, pool, op);
    if (fault) return fault;
    if (pool_upcoming(pool)->count && op->rows == job.chunk_rows) job.upcoming = pool_upcoming(pool);
    pool_run(pool, tile_task, &job, quantized_tasks(&job), op->weight.inputs * job.chunk_rows);
    return NULL;
}

// The first half of the outputs gates the second. Neither is written, since a prefill's would not fit in L2.
typedef struct { QuantizedLinear linear; int64_t activation; } GatedLinear;
typedef struct { QuantizedJob linear; Activation activation; } GatedJob;

static void gated_task(const void *job_, int64_t index, int thread) {
    const GatedJob *gated = job_;
    const QuantizedJob *job = &gated->linear;
    const int64_t half = job->tiles / 2, chunk = index / half, tile = index % half, rows = rows_in(job, chunk);
    const Rows out = {row_of(job->op.out, chunk * job->chunk_rows) + tile * TILE, job->op.out.stride};
    Floats gates[ROWS_IN_CACHE][2], ups[ROWS_IN_CACHE][2];
    job->sum_tile(gates, job, chunk, rows, tile);
    job->sum_tile(ups, job, chunk, rows, half + tile);
    const Finish gate = finish_of(&job->op, tile, TILE), up = finish_of(&job->op, half + tile, TILE);
    const Activation activation = gated->activation;
    for (int64_t r = 0; r < rows; r++)
        for (int v = 0; v < 2; v++)
            store(row_of(out, r) + v * LANES,
                  activated(activation, finished(&gate, gates[r], v), finished(&up, ups[r], v)));
}

static Fault gated_linear(Pool *pool, const GatedLinear *op) {
    if (op->activation < SILU || op->activation > RELU_SQUARED) return "no such activation";
    if (op->linear.weight.outputs % (2 * TILE)) return "a gate must be whole tiles";
    if (op->linear.rows == 0) return NULL;
    GatedJob job = {.activation = op->activation};
    Fault fault = start_quantized(&job.linear, pool, &op->linear);
    if (fault) return fault;
    const int64_t cost = 2 * op->linear.weight.inputs * job.linear.chunk_rows;
    pool_run(pool, gated_task, &job, quantized_tasks(&job.linear) / 2, cost);
    return NULL;
}
