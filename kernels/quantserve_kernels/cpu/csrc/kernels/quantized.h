// x @ W.T for packed weights: inputs are rounded to int8 by blocks, and a block's products are summed as integers.
//
// W is cut into tiles of TILE outputs, one to a lane of two vectors. A quad is 4 inputs' codes for each lane; at
// 4 bits it is one vector, with the second vector's outputs in its high nibbles. The quads are dealt out in turn to
// STREAMS arrays, because a core reads several runs of memory faster than it reads one. A last array has each
// group's TILE scales, and then its TILE zero points if there are any. Every array goes tile by tile.
#pragma once

#include "hadamard.h"

enum {
    TILE = 2 * LANES,
    LARGEST_BLOCK = 32,
    ROWS_IN_REGISTERS = 4,
    ROWS_IN_CACHE = 128, // their totals stay in L1 while a tile streams past
    STREAMS = 4,
};

typedef enum {
    NIBBLES,     // the code is the weight plus `offset`
    SMALL_TABLE, // table[code] is a weight within `offset` of zero: half a block's sum fits 16 bits
    WIDE_TABLE,  // table[code] is an int8 weight
    BYTES,       // the code is an int8 weight
} Coding;

typedef struct {
    uint8_t *tiles;
    int64_t outputs, inputs, group_size, block, coding, scale_type, has_zeros, offset;
    int64_t is_mixed; // each block went through a Hadamard matrix, and the inputs must too
    const int8_t *table;
    const int32_t *columns; // the column of x that each input reads, -1 for a zero; NULL if they are in order
    const float *row_scale;
    double scale;
} QuantizedWeight;

typedef struct { QuantizedWeight weight; Rows x, out; const float *bias; int64_t rows; } QuantizedLinear;

// One row's inputs to one block. In memory it has only as many codes as the block is long.
typedef struct {
    float scale;
    int32_t start; // what undoes the weights' offset; with zero points, the two sums that `start_of` works from
    int8_t codes[];
} InputBlock;

// What the inner loops are specialized for.
typedef struct { Coding coding; bool has_zeros; int block; } Variant;

INLINE bool is_wide(Coding coding) { return coding == WIDE_TABLE || coding == BYTES; }
INLINE bool sums_pairs(Coding coding) { return SMALL_SUMS_ARE_PAIRS && !is_wide(coding); }
INLINE int32_t offset_of(const QuantizedWeight *w) { return is_wide(w->coding) ? WIDE_OFFSET : w->offset; }
INLINE int64_t quad_bytes(Coding coding) { return coding == BYTES ? 4 * TILE : 2 * TILE; }
INLINE int64_t input_bytes(int64_t block) { return sizeof(InputBlock) + block; }

// Where a tile begins in each array.
typedef struct { uint8_t *streams[STREAMS], *groups; } Tile;

INLINE Tile tile_of(const QuantizedWeight *w, int64_t index) {
    int64_t tiles = divide_up(w->outputs, TILE), stream_bytes = w->inputs / 4 * quad_bytes(w->coding) / STREAMS;
    int64_t group_bytes = w->inputs / w->group_size * TILE * (size_of(w->scale_type) + w->has_zeros);
    Tile tile = {.groups = w->tiles + STREAMS * tiles * stream_bytes + index * group_bytes};
    for (int s = 0; s < STREAMS; s++) tile.streams[s] = w->tiles + (s * tiles + index) * stream_bytes;
    return tile;
}

INLINE uint8_t *quad_of(const Tile *tile, int64_t quad, Coding coding) {
    return tile->streams[quad % STREAMS] + quad / STREAMS * quad_bytes(coding);
}

// Zen reads the streams about a tenth faster when fewer lines are on their way.
INLINE int64_t stream_prefetch_bytes(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd")) return PREFETCH_BYTES / 2;
#endif
    return PREFETCH_BYTES;
}

// ---- Rounding the inputs

// Floats order as their bits do, with NaN on top: so a NaN or an infinity reaches the scale, and the output.
INLINE float largest_magnitude(const float *x, int count) {
    Ints largest = {0};
    for (int i = 0; i < count; i += LANES) {
        Ints bits = magnitude_bits(load(x + i));
        largest = choose_ints(bits > largest, bits, largest);
    }
    return ((Floats)splat_int(largest_lane(largest)))[0];
}

// Write x / scale as int8, and return the codes' sums by lane.
INLINE Ints round_to_bytes(int8_t *codes, const float *x, int count, float scale) {
    float inverse = scale > 0x1p-126f ? 1 / scale : 0;
    Bits sums = {0};
    for (int i = 0; i < count; i += LANES) {
        Bits rounded = (Bits)(load(x + i) * inverse + ROUNDER) - (Bits)splat(ROUNDER);
        store_low_bytes(codes + i, (Ints)rounded);
        sums += rounded;
    }
    return (Ints)(sums << 16) >> 16;
}

INLINE int32_t pair_of(int32_t low, int32_t high) { return (int32_t)((low & 0xFFFF) | (uint32_t)high << 16); }

INLINE void round_block(InputBlock *to, const float *x, int block, const QuantizedWeight *w) {
    to->scale = largest_magnitude(x, block) * (1.f / 127);
    Ints sums = round_to_bytes(to->codes, x, block, to->scale), second_pair = (lane_numbers() & 2) != 0;
    int32_t low = sum_of_lanes(sums & ~second_pair), high = sum_of_lanes(sums & second_pair);
    int32_t factor = -offset_of(w);
    if (w->has_zeros) to->start = pair_of(low, high);
    else to->start = sums_pairs(w->coding) ? pair_of(factor * low, factor * high) : factor * (low + high);
}

typedef struct {
    QuantizedLinear op;
    RowMap map;
    char *inputs; // [chunk][block][row]
    int64_t chunk_rows, chunk_bytes, tiles;
    Ints table;
} QuantizedJob;

static void round_row(const void *job_, int64_t row, int thread) {
    const QuantizedJob *job = job_;
    const QuantizedWeight w = job->op.weight;
    const float *x = row_of(job->op.x, input_row(job->map, row));
    int64_t size = input_bytes(w.block), step = job->chunk_rows * size;
    char *to = job->inputs + row / job->chunk_rows * job->chunk_bytes + row % job->chunk_rows * size;
    for (int64_t k = 0; k < w.inputs; k += w.block, to += step) {
        float gathered[LARGEST_BLOCK];
        for (int i = 0; w.columns && i < w.block; i++) gathered[i] = w.columns[k + i] < 0 ? 0 : x[w.columns[k + i]];
        const float *values = w.columns ? gathered : x + k;
        if (w.is_mixed) {
            values = memmove(gathered, values, sizeof gathered);
            mix_runs(gathered, LARGEST_BLOCK, LARGEST_BLOCK);
        }
        if (w.block == 32) round_block((InputBlock *)to, values, 32, &w);
        else round_block((InputBlock *)to, values, 16, &w);
    }
}

// ---- Multiplying

typedef struct { Floats scales[2]; Ints minus_zeros[2]; } Group;

INLINE uint8_t *read_group(Group *group, uint8_t *from, Variant variant, Type type, int32_t offset) {
    for (int v = 0; v < 2; v++, from += LANES * size_of(type)) group->scales[v] = load_as(type, from);
    for (int v = 0; variant.has_zeros && v < 2; v++, from += LANES) {
        Ints zero = widen_halves(-load_signed_bytes(from) - (uint16_t)offset);
        group->minus_zeros[v] = zero | (Ints)((Bits)zero << 16);
    }
    return from;
}

INLINE void unpack_quad(Ints weights[2], const uint8_t *from, Coding coding, Ints table) {
    Ints packed = load_ints(from);
    weights[0] = coding == BYTES ? packed : packed & 0x0F0F0F0F;
    weights[1] = coding == BYTES ? load_ints(from + sizeof packed) : (packed >> 4) & 0x0F0F0F0F;
    for (int v = 0; v < 2 && (coding == SMALL_TABLE || coding == WIDE_TABLE); v++)
        weights[v] = look_up(table, weights[v]);
}

INLINE Ints start_of(const InputBlock *input, Ints minus_zeros, Variant variant) {
    Ints start = load_to_all_lanes(&input->start);
    if (!variant.has_zeros) return start;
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
        if (tile) unpack_quad(weights, quad_of(tile, quad, variant.coding), variant.coding, table);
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
        }
}

// Unpack a block once, and pass every row over it.
INLINE void multiply_rows(Floats totals[][2], const char *inputs, int64_t rows, const Tile *tile, const Group *group,
                          Variant variant, Ints table) {
    Ints unpacked[LARGEST_BLOCK / 4][2];
    UNROLLED for (int quad = 0; quad < variant.block / 4; quad++)
        unpack_quad(unpacked[quad], quad_of(tile, quad, variant.coding), variant.coding, table);
    UNROLLED for (int halvings = 0; halvings < 3; halvings++)
        for (const int at_once = ROWS_IN_REGISTERS >> halvings; rows >= at_once; rows -= at_once) {
            __asm__ volatile("" : "+m"(unpacked)); // leave the weights in memory: the registers are for the sums
            multiply_block(totals, inputs, at_once, NULL, unpacked, group, variant, table);
            totals += at_once;
            inputs += at_once * input_bytes(variant.block);
        }
}

INLINE void multiply_tile(Floats totals[][2], const QuantizedJob *job, const char *inputs, int64_t rows, Tile tile,
                          Variant variant, bool alone) {
    const QuantizedWeight w = job->op.weight;
    const int64_t stream_step = variant.block / 4 * quad_bytes(variant.coding) / STREAMS;
    const int64_t input_step = job->chunk_rows * input_bytes(variant.block);
    const int64_t ahead = stream_prefetch_bytes();
    const Ints table = job->table;
    Group group = {0};
    for (int64_t k = 0, group_end = 0; k < w.inputs; k += variant.block, inputs += input_step) {
        if (k == group_end) {
            __builtin_prefetch(tile.groups + PREFETCH_BYTES);
            tile.groups = read_group(&group, tile.groups, variant, w.scale_type, offset_of(&w));
            group_end += w.group_size;
        }
        UNROLLED for (int s = 0; s < STREAMS; s++)
            UNROLLED for (int line = 0; line < stream_step; line += 64)
                __builtin_prefetch(tile.streams[s] + ahead + line);
        if (alone) multiply_block(totals, inputs, 1, &tile, NULL, &group, variant, table);
        else multiply_rows(totals, inputs, rows, &tile, &group, variant, table);
        UNROLLED for (int s = 0; s < STREAMS; s++) tile.streams[s] += stream_step;
    }
}

static void write_tile(const QuantizedJob *job, Floats totals[][2], int64_t first_row, int64_t rows, int64_t tile) {
    const QuantizedLinear *op = &job->op;
    const QuantizedWeight *w = &op->weight;
    for (int64_t v = 0, n = tile * TILE; v < 2 && n < w->outputs; v++, n += LANES) {
        int64_t left = w->outputs - n;
        Floats scale = (w->row_scale ? load_some(w->row_scale + n, left) : splat(1)) * (float)w->scale;
        Floats bias = op->bias ? load_some(op->bias + n, left) : splat(0);
        for (int64_t r = 0; r < rows; r++) {
            float *out = row_of(op->out, output_row(job->map, first_row + r));
            store_some(out + n, multiply_add(totals[r][v], scale, bias), left);
        }
    }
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
        for (int v = 0; v < 2; v++) totals[0][v] = in_registers[0][v];
    } else {
        memset(totals, 0, rows * sizeof totals[0]);
        multiply_tile(totals, job, inputs, rows, from, variant, false);
    }
    write_tile(job, totals, first_row, rows, tile);
}

#define VARIANTS(X) \
    X(NIBBLES, 0, 32) X(NIBBLES, 1, 32) X(SMALL_TABLE, 0, 32) X(WIDE_TABLE, 0, 32) X(BYTES, 0, 32) X(BYTES, 1, 32) \
    X(NIBBLES, 0, 16) X(NIBBLES, 1, 16) X(SMALL_TABLE, 0, 16) X(WIDE_TABLE, 0, 16) X(BYTES, 0, 16) X(BYTES, 1, 16)

#define DEFINE_TASK(CODING, ZEROS, BLOCK) \
    static void tile_##CODING##_##ZEROS##_##BLOCK(const void *job, int64_t index, int thread) { \
        tile_task(job, index, (Variant){CODING, ZEROS, BLOCK}); \
    }
VARIANTS(DEFINE_TASK)

static Task *task_for(const QuantizedWeight *w) {
#define RETURN_IF_CHOSEN(CODING, ZEROS, BLOCK) \
    if (w->coding == CODING && w->has_zeros == ZEROS && w->block == BLOCK) return tile_##CODING##_##ZEROS##_##BLOCK;
    VARIANTS(RETURN_IF_CHOSEN)
    return NULL;
}

// Chunks are as even as they can be.
INLINE int64_t chunk_rows_for(int64_t rows) {
    return min(rows, round_up(divide_up(rows, divide_up(rows, ROWS_IN_CACHE)), ROWS_IN_REGISTERS));
}

INLINE int64_t rounded_bytes(const QuantizedWeight *w, int64_t rows) {
    return round_up(rows, chunk_rows_for(rows)) * w->inputs / w->block * input_bytes(w->block);
}

// `inputs` has room for `rounded_bytes`.
static QuantizedJob quantized_job(QuantizedLinear op, RowMap map, char *inputs) {
    const QuantizedWeight *w = &op.weight;
    QuantizedJob job = {.op = op, .map = map, .inputs = inputs, .tiles = divide_up(w->outputs, TILE)};
    job.chunk_rows = chunk_rows_for(op.rows);
    job.chunk_bytes = rounded_bytes(w, job.chunk_rows);
    for (int i = 0; w->table && i < 4 * LANES; i++)
        ((uint8_t *)&job.table)[i] = (uint8_t)(w->table[i % 16] + offset_of(w));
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
