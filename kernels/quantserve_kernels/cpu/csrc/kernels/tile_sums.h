// One tile of a packed weight times a chunk of rounded rows. A block's products are summed as integers.
// The outliers that were set aside are multiplied afterwards, as floats.
#pragma once

#include "prefetch.h"
#include "winograd.h"

enum {
    ROWS_IN_REGISTERS = 4,
    ROWS_IN_CACHE = 128, // their totals stay in L1 while a tile streams past
    KEPT_INPUTS = 256,   // of a tile, dequantized for outliers
};

typedef struct { QuantizedWeight weight; Rows x, out; const float *bias; int64_t rows; } QuantizedLinear;

// What the inner loops are specialized for.
typedef struct { Coding coding; Origin origin; int block; } Variant;

typedef struct QuantizedJob QuantizedJob;

// Fill `totals` with a tile's outputs for the `rows` of a chunk, before their row scales and biases.
typedef void SumTile(Floats totals[][2], const QuantizedJob *job, int64_t chunk, int64_t rows, int64_t tile);

struct QuantizedJob {
    QuantizedLinear op;
    SumTile *sum_tile;
    RowMap map;
    char *inputs; // for each chunk of rows, its `InputBlock`s as [block][row], and then its `Outliers`
    int64_t chunk_rows, chunk_bytes, block_bytes, tiles;
    const Upcoming *upcoming; // to prefetch meanwhile, or NULL
    Lookaheads ahead;
    Ints table;
};

// A tile's share of what is upcoming: so many lines for each of its blocks.
typedef struct { const char *next; int64_t lines; } Errand;

INLINE Errand errand_of(const QuantizedJob *job, int64_t tile) {
    if (!job->upcoming) return (Errand){0};
    const int64_t spans = job->upcoming->count, index = tile * spans / job->tiles;
    const int64_t first_tile = divide_up(index * job->tiles, spans), end_tile = divide_up((index + 1) * job->tiles, spans);
    const Span span = job->upcoming->spans[index];
    const int64_t bytes = span.bytes / (end_tile - first_tile), blocks = job->op.weight.inputs / job->op.weight.block;
    // A row's products take about as long as a line does to arrive.
    return (Errand){span.start + (tile - first_tile) * bytes, min(divide_up(bytes, blocks * LINE_BYTES), job->op.rows)};
}

INLINE Outliers *outliers_of(const QuantizedJob *job, int64_t chunk) {
    return (Outliers *)(job->inputs + chunk * job->chunk_bytes + job->block_bytes);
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
            totals[r][v] = add_scaled(totals[r][v], to_floats(sum), input[r], group, v, variant.origin);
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

// Read the group that begins at input k, and return where the next does.
INLINE uint8_t *next_group(Group *group, SpanHeader *span, uint8_t *from, int64_t k, const QuantizedWeight *w,
                           Variant variant, Lookahead ahead) {
    const Origin origin = variant.origin;
    if (origin == ZEROS || w->scale_layout == WHOLE_SCALES) {
        prefetch_array(from, group_bytes(origin, FLOAT16), ahead);
        return read_group(group, from, origin, w->scale_type, excess_of(w));
    }
    const bool has_ten_bits = origin == SYMMETRIC && w->scale_layout == TEN_BIT_SCALES;
    if (k % SPAN == 0) {
        if (has_ten_bits && k == 0) {
            prefetch_array(from, sizeof span->bases, ahead);
            from = read_pairs(&span->bases, from);
        }
        prefetch_array(from, 2 * multiples_bytes(origin), ahead);
        from = has_ten_bits ? read_pairs(&span->high_bits, from) : read_units(span, from, origin);
    }
    prefetch_array(from, multiples_bytes(origin), ahead);
    if (has_ten_bits) return read_ten_bit_group(group, from, span);
    return read_factored_group(group, from, span, origin, excess_of(w));
}

typedef enum { ONE_ROW, PLAIN_ROWS, WINOGRAD_ROWS } Method;

INLINE void multiply_tile(Floats totals[][2], const QuantizedJob *job, const char *inputs, int64_t rows, Tile tile,
                          Errand errand, Variant variant, Method method) {
    const QuantizedWeight w = job->op.weight;
    const int64_t stream_step = variant.block / 4 / STREAMS * tile.quad_step;
    const int64_t high_step = high_bytes(variant.coding, variant.block);
    const int64_t input_step = job->chunk_rows * input_bytes(variant.block);
    const Lookaheads ahead = job->ahead;
    const Ints table = job->table;
    Group group = {0};
    SpanHeader span = {0};
    for (int64_t k = 0, group_end = 0; k < w.inputs; k += variant.block, inputs += input_step) {
        if (k == group_end) {
            tile.groups = next_group(&group, &span, tile.groups, k, &w, variant, ahead.groups);
            group_end += w.group_size;
        }
        prefetch_codes(&tile, variant.coding, variant.block, w.is_one_run, &ahead);
        for (int64_t line = 0; line < errand.lines; line++, errand.next += LINE_BYTES) prefetch_to_l2(errand.next);
        if (method == ONE_ROW) multiply_block(totals, inputs, 1, &tile, NULL, &group, variant, table);
        else if (method == PLAIN_ROWS) multiply_rows(totals, inputs, rows, &tile, &group, variant, table);
        else multiply_by_winograd(totals, inputs, rows, &tile, &group, variant.origin);
        UNROLLED for (int s = 0; s < STREAMS; s++) tile.streams[s] += stream_step;
        tile.high += high_step;
    }
}

// Inlined beside the other methods, its loop would be short of registers.
static __attribute__((noinline)) void winograd_tile(Floats totals[restrict][2], const QuantizedJob *job,
                                                    const char *inputs, int64_t rows, Tile tile, Errand errand) {
    UNROLLED for (Origin origin = SYMMETRIC; origin <= OFFSETS; origin++)
        if (job->op.weight.origin == origin)
            multiply_tile(totals, job, inputs, rows, tile, errand, (Variant){NIBBLES, origin, LARGEST_BLOCK}, WINOGRAD_ROWS);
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
        const QuantizedWeight *w = &job->op.weight;
        const uint8_t *next_tile = quad_of(tile, w->inputs / 4);
        for (Floats weights[2]; outlier < end; outlier++, next_tile += 2 * LINE_BYTES) {
            // Or the memory would idle meanwhile.
            if (alone && w->is_one_run) prefetch_array(next_tile, 2 * LINE_BYTES, job->ahead.codes);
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

INLINE void sum_tile_as(Floats totals[][2], const QuantizedJob *job, int64_t chunk, int64_t rows, int64_t tile,
                        Variant variant) {
    const Tile from = tile_of(&job->op.weight, tile);
    const char *inputs = job->inputs + chunk * job->chunk_bytes;
    if (rows == 1) {
        Floats in_registers[1][2] = {0};
        multiply_tile(in_registers, job, inputs, 1, from, (Errand){0}, variant, ONE_ROW);
        multiply_outliers(in_registers, job, outliers_of(job, chunk), &from, variant, true);
        for (int v = 0; v < 2; v++) totals[0][v] = in_registers[0][v];
    } else {
        memset(totals, 0, rows * sizeof totals[0]);
        const Errand errand = errand_of(job, tile);
        if (variant.coding == NIBBLES && variant.block == LARGEST_BLOCK && takes_winograd(&job->op.weight, rows))
            winograd_tile(totals, job, inputs, rows, from, errand);
        else multiply_tile(totals, job, inputs, rows, from, errand, variant, PLAIN_ROWS);
        multiply_outliers(totals, job, outliers_of(job, chunk), &from, variant, false);
    }
}

// packing.py chooses among these.
#define VARIANTS(X) \
    X(NIBBLES, SYMMETRIC, 32) X(NIBBLES, ZEROS, 32) X(NIBBLES, OFFSETS, 32) \
    X(NIBBLES, SYMMETRIC, 16) X(NIBBLES, ZEROS, 16) X(NIBBLES, OFFSETS, 16) \
    X(SMALL_TABLE, SYMMETRIC, 32) X(SMALL_TABLE, SYMMETRIC, 16) \
    X(WIDE_TABLE, SYMMETRIC, 32) X(WIDE_TABLE, SYMMETRIC, 16) \
    X(FIVE_BITS, SYMMETRIC, 32) X(FIVE_BITS, OFFSETS, 32) X(SIX_BITS, SYMMETRIC, 16) \
    X(BYTES, SYMMETRIC, 32) X(BYTES, ZEROS, 32) X(SPLIT_BYTES, SYMMETRIC, 32) \
    X(BYTES, SYMMETRIC, 16) X(BYTES, ZEROS, 16) X(BYTES, OFFSETS, 16)

#define DEFINE_SUM(CODING, ORIGIN, BLOCK) \
    static void sum_##CODING##_##ORIGIN##_##BLOCK(Floats totals[restrict][2], const QuantizedJob *job, int64_t chunk, \
                                                  int64_t rows, int64_t tile) { \
        sum_tile_as(totals, job, chunk, rows, tile, (Variant){CODING, ORIGIN, BLOCK}); \
    }
VARIANTS(DEFINE_SUM)

static SumTile *sum_tile_for(const QuantizedWeight *w) {
#define RETURN_IF_CHOSEN(CODING, ORIGIN, BLOCK) \
    if (w->coding == CODING && w->origin == ORIGIN && w->block == BLOCK) return sum_##CODING##_##ORIGIN##_##BLOCK;
    VARIANTS(RETURN_IF_CHOSEN)
    return NULL;
}
