// x @ W.T for packed weights: inputs are rounded to int8 by blocks, and a block's products are summed as integers.
// The outliers that were set aside are multiplied afterwards, as floats.
#pragma once

#include "rounding.h"

enum {
    ROWS_IN_REGISTERS = 4,
    ROWS_IN_CACHE = 128, // their totals stay in L1 while a tile streams past
    KEPT_INPUTS = 256,   // of a tile, dequantized for outliers
};

typedef struct { QuantizedWeight weight; Rows x, out; const float *bias; int64_t rows; } QuantizedLinear;

// What the inner loops are specialized for.
typedef struct { Coding coding; Origin origin; int block; } Variant;

// Zen reads the streams about a tenth faster when fewer lines are on their way.
INLINE int64_t stream_prefetch_bytes(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) return PREFETCH_BYTES / 2;
#endif
    return PREFETCH_BYTES;
}

typedef struct {
    QuantizedLinear op;
    RowMap map;
    char *inputs; // for each chunk of rows, its `InputBlock`s as [block][row], and then its `Outliers`
    int64_t chunk_rows, chunk_bytes, block_bytes, tiles;
    Ints table;
} QuantizedJob;

INLINE Outliers *outliers_of(const QuantizedJob *job, int64_t chunk) {
    return (Outliers *)(job->inputs + chunk * job->chunk_bytes + job->block_bytes);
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
}

INLINE Ints start_of(const InputBlock *input, Ints minus_zeros, Variant variant) {
    Ints start = load_to_all_lanes(&input->start);
    if (variant.origin != ZEROS) return start;
    return sums_pairs(variant.coding) ? (Ints)((Pairs)start * (Pairs)minus_zeros) : dot_pairs(start, minus_zeros);
}

// Add one block's products for `rows` rows. The weights are `unpacked` already, or else at the head of `tile`.
// Each row's arithmetic is the same whatever `rows` is, so that no result depends on the batch.
INLINE void multiply_block(Floats totals[][2], const char *inputs, int rows, const Tile *tile, Ints unpacked[][2],
                           const Group *group, Variant variant, Ints table) {
    const InputBlock *input[ROWS_IN_REGISTERS];
    Ints sums[ROWS_IN_REGISTERS][2];
    UNROLLED for (int r = 0; r < rows; r++) {
        input[r] = (const InputBlock *)(inputs + r * input_bytes(variant.block));
        for (int v = 0; v < 2; v++) sums[r][v] = start_of(input[r], group->minus_zeros[v], variant);
    }
    UNROLLED for (int quad = 0; quad < variant.block / 4; quad++) {
        Ints weights[2];
        if (tile) unpack_quad(weights, tile, quad, variant.coding, table);
        else for (int v = 0; v < 2; v++) weights[v] = unpacked[quad][v];
        UNROLLED for (int r = 0; r < rows; r++) {
            Ints x = load_to_all_lanes(input[r]->codes + 4 * quad);
            for (int v = 0; v < 2; v++)
                sums[r][v] = is_wide(variant.coding) ? dot_wide(sums[r][v], weights[v], x)
                                                     : dot_small(sums[r][v], weights[v], x);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2; v++) {
            Ints sum = sums_pairs(variant.coding) ? dot_pairs(sums[r][v], splat_int(0x10001)) : sums[r][v];
            totals[r][v] = multiply_add(to_floats(sum), group->scales[v] * input[r]->scale, totals[r][v]);
            if (variant.origin == OFFSETS)
                totals[r][v] = multiply_add(group->offsets[v], splat(input[r]->sum), totals[r][v]);
        }
}

// Unpack a block once, and pass every row over it.
INLINE void multiply_rows(Floats totals[][2], const char *inputs, int64_t rows, const Tile *tile, const Group *group,
                          Variant variant, Ints table) {
    Ints unpacked[LARGEST_BLOCK / 4][2];
    UNROLLED for (int quad = 0; quad < variant.block / 4; quad++)
        unpack_quad(unpacked[quad], tile, quad, variant.coding, table);
    UNROLLED for (int halvings = 0; halvings < 3; halvings++)
        for (const int at_once = ROWS_IN_REGISTERS >> halvings; rows >= at_once; rows -= at_once) {
            // AVX-512 has registers for a block's weights. Elsewhere they stay in memory, and leave room for the sums.
            if (LANES < 16) __asm__ volatile("" : "+m"(unpacked));
            multiply_block(totals, inputs, at_once, NULL, unpacked, group, variant, table);
            totals += at_once;
            inputs += at_once * input_bytes(variant.block);
        }
}

INLINE void multiply_tile(Floats totals[][2], const QuantizedJob *job, const char *inputs, int64_t rows, Tile tile,
                          Variant variant, bool alone) {
    const QuantizedWeight w = job->op.weight;
    const int64_t stream_step = variant.block / 4 * quad_bytes(variant.coding) / STREAMS;
    const int64_t high_step = high_bytes(variant.coding, variant.block);
    const int64_t input_step = job->chunk_rows * input_bytes(variant.block);
    const int64_t ahead = stream_prefetch_bytes();
    const Ints table = job->table;
    Group group = {0};
    for (int64_t k = 0, group_end = 0; k < w.inputs; k += variant.block, inputs += input_step) {
        if (k == group_end) {
            __builtin_prefetch(tile.groups + PREFETCH_BYTES);
            if (variant.origin == OFFSETS) __builtin_prefetch(tile.groups + PREFETCH_BYTES + 64);
            tile.groups = read_group(&group, tile.groups, variant.origin, w.scale_type, excess_of(&w));
            group_end += w.group_size;
        }
        UNROLLED for (int s = 0; s < STREAMS; s++)
            UNROLLED for (int line = 0; line < stream_step; line += 64)
                __builtin_prefetch(tile.streams[s] + ahead + line);
        UNROLLED for (int line = 0; line < high_step; line += 64) __builtin_prefetch(tile.high + ahead + line);
        if (alone) multiply_block(totals, inputs, 1, &tile, NULL, &group, variant, table);
        else multiply_rows(totals, inputs, rows, &tile, &group, variant, table);
        UNROLLED for (int s = 0; s < STREAMS; s++) tile.streams[s] += stream_step;
        tile.high += high_step;
    }
}

// The tile has just been read, so its codes are in the cache.
INLINE void dequantize_outlier(Floats weights[2], const QuantizedJob *job, const Tile *tile, const Outlier *outlier,
                               Variant variant) {
    dequantize_input(weights, &job->op.weight, tile, outlier->input, outlier->group, variant.coding, variant.origin,
                     job->table);
}

INLINE void add_outlier(Floats total[2], const Floats weights[2], const Outlier *outlier) {
    for (int v = 0; v < 2; v++) total[v] = multiply_add(weights[v], splat(outlier->value), total[v]);
}

INLINE void multiply_outliers(Floats totals[][2], const QuantizedJob *job, const Outliers *outliers, const Tile *tile,
                              Variant variant, bool alone) {
    const Outlier *outlier = outliers->list, *end = outlier + outliers->count;
    if (alone || outliers->count < KEPT_INPUTS) {
        for (Floats weights[2]; outlier < end; outlier++) {
            dequantize_outlier(weights, job, tile, outlier, variant);
            add_outlier(totals[alone ? 0 : outlier->row], weights, outlier);
        }
        return;
    }
    // So many are mostly the same few inputs of every row, whose weights are worth keeping.
    Floats kept[KEPT_INPUTS][2];
    uint32_t kept_inputs[KEPT_INPUTS];
    memset(kept_inputs, 0xFF, sizeof kept_inputs);
    for (; outlier < end; outlier++) {
        const uint32_t place = outlier->input % KEPT_INPUTS;
        if (kept_inputs[place] != outlier->input) dequantize_outlier(kept[place], job, tile, outlier, variant);
        kept_inputs[place] = outlier->input;
        add_outlier(totals[outlier->row], kept[place], outlier);
    }
}

// `count` of the tile's outputs exist.
INLINE void write_outputs(const QuantizedLinear *op, RowMap map, Floats totals[][2], int64_t first_row, int64_t rows,
                          int64_t first, int64_t count) {
    const Rows out = {op->out.data + first, op->out.stride};
    Floats scales[2] = {0}, biases[2] = {0};
    for (int v = 0; v < 2 && v * LANES < count; v++) {
        const int64_t n = first + v * LANES, left = count - v * LANES;
        scales[v] = splat(op->weight.scale);
        if (op->weight.row_scale) scales[v] *= load_some(op->weight.row_scale + n, left);
        if (op->bias) biases[v] = load_some(op->bias + n, left);
    }
    for (int64_t r = 0; r < rows; r++) {
        float *to = row_of(out, output_row(map, first_row + r));
        for (int v = 0; v < 2 && v * LANES < count; v++)
            store_some(to + v * LANES, multiply_add(totals[r][v], scales[v], biases[v]), count - v * LANES);
    }
}

// With few inputs this is a tenth of the work, so whole tiles have a loop of their own.
static void write_tile(const QuantizedJob *job, Floats totals[][2], int64_t first_row, int64_t rows, int64_t tile) {
    const int64_t first = tile * TILE, left = job->op.weight.outputs - first;
    if (left >= TILE) write_outputs(&job->op, job->map, totals, first_row, rows, first, TILE);
    else write_outputs(&job->op, job->map, totals, first_row, rows, first, left);
}

INLINE void tile_task(const QuantizedJob *job, int64_t index, Variant variant) {
    int64_t chunk = index / job->tiles, tile = index % job->tiles, first_row = chunk * job->chunk_rows;
    int64_t rows = min(job->chunk_rows, job->op.rows - first_row);
    Tile from = tile_of(&job->op.weight, tile);
    const char *inputs = job->inputs + chunk * job->chunk_bytes;
    Floats totals[ROWS_IN_CACHE][2];
    if (rows == 1) {
        Floats in_registers[1][2] = {0};
        multiply_tile(in_registers, job, inputs, 1, from, variant, true);
        multiply_outliers(in_registers, job, outliers_of(job, chunk), &from, variant, true);
        for (int v = 0; v < 2; v++) totals[0][v] = in_registers[0][v];
    } else {
        memset(totals, 0, rows * sizeof totals[0]);
        multiply_tile(totals, job, inputs, rows, from, variant, false);
        multiply_outliers(totals, job, outliers_of(job, chunk), &from, variant, false);
    }
    write_tile(job, totals, first_row, rows, tile);
}

// packing.py chooses among these.
#define VARIANTS(X) \
    X(NIBBLES, SYMMETRIC, 32) X(NIBBLES, ZEROS, 32) X(NIBBLES, OFFSETS, 32) \
    X(NIBBLES, SYMMETRIC, 16) X(NIBBLES, ZEROS, 16) X(NIBBLES, OFFSETS, 16) \
    X(SMALL_TABLE, SYMMETRIC, 32) X(SMALL_TABLE, SYMMETRIC, 16) \
    X(WIDE_TABLE, SYMMETRIC, 32) X(WIDE_TABLE, SYMMETRIC, 16) \
    X(FIVE_BITS, SYMMETRIC, 32) X(FIVE_BITS, OFFSETS, 32) X(SIX_BITS, SYMMETRIC, 16) \
    X(BYTES, SYMMETRIC, 32) X(BYTES, ZEROS, 32) \
    X(BYTES, SYMMETRIC, 16) X(BYTES, ZEROS, 16) X(BYTES, OFFSETS, 16)

#define DEFINE_TASK(CODING, ORIGIN, BLOCK) \
    static void tile_##CODING##_##ORIGIN##_##BLOCK(const void *job, int64_t index, int thread) { \
        tile_task(job, index, (Variant){CODING, ORIGIN, BLOCK}); \
    }
VARIANTS(DEFINE_TASK)

static Task *task_for(const QuantizedWeight *w) {
#define RETURN_IF_CHOSEN(CODING, ORIGIN, BLOCK) \
    if (w->coding == CODING && w->origin == ORIGIN && w->block == BLOCK) return tile_##CODING##_##ORIGIN##_##BLOCK;
    VARIANTS(RETURN_IF_CHOSEN)
    return NULL;
}

// Chunks are as even as they can be.
INLINE int64_t chunk_rows_for(int64_t rows) {
    return min(rows, round_up(divide_up(rows, divide_up(rows, ROWS_IN_CACHE)), ROWS_IN_REGISTERS));
}

INLINE int64_t block_bytes_for(const QuantizedWeight *w, int64_t chunk_rows) {
    return chunk_rows * w->inputs / w->block * input_bytes(w->block);
}

INLINE int64_t chunk_bytes_for(const QuantizedWeight *w, int64_t chunk_rows) {
    return block_bytes_for(w, chunk_rows) + sizeof(Outliers) + chunk_rows * most_outliers(w) * sizeof(Outlier);
}

INLINE int64_t rounded_bytes(const QuantizedWeight *w, int64_t rows) {
    return divide_up(rows, chunk_rows_for(rows)) * chunk_bytes_for(w, chunk_rows_for(rows));
}

// `inputs` has room for `rounded_bytes`.
static QuantizedJob quantized_job(QuantizedLinear op, RowMap map, char *inputs) {
    const QuantizedWeight *w = &op.weight;
    QuantizedJob job = {.op = op, .map = map, .inputs = inputs, .tiles = divide_up(w->outputs, TILE)};
    job.chunk_rows = chunk_rows_for(op.rows);
    job.chunk_bytes = chunk_bytes_for(w, job.chunk_rows);
    job.block_bytes = block_bytes_for(w, job.chunk_rows);
    for (int64_t chunk = 0; chunk * job.chunk_rows < op.rows; chunk++) outliers_of(&job, chunk)->count = 0;
    job.table = table_of(w);
    return job;
}

INLINE int64_t quantized_tasks(const QuantizedJob *job) { return divide_up(job->op.rows, job->chunk_rows) * job->tiles; }

static Fault quantized_linear(Pool *pool, const QuantizedLinear *op) {
    const QuantizedWeight *w = &op->weight;
    Task *task = task_for(w);
    if (!task) return "no kernel for this weight";
    if (op->rows == 0) return NULL;
    char *inputs = pool_scratch(pool, rounded_bytes(w, op->rows));
    if (!inputs) return OUT_OF_MEMORY;
    QuantizedJob job = quantized_job(*op, (RowMap){0}, inputs);
    pool_run(pool, round_row, &job, op->rows, w->inputs);
    pool_run(pool, task, &job, quantized_tasks(&job), w->inputs * job.chunk_rows);
    return NULL;
}
