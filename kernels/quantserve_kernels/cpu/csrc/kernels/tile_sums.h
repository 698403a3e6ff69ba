// One tile of a packed weight times a chunk of rounded rows. It goes block by block.
// The outliers that were set aside are multiplied afterwards, as floats.
#pragma once

#include "block_sums.h"
#include "prefetch.h"
#include "winograd.h"

enum {
    ROWS_IN_CACHE = 128, // their totals stay in L1 while a tile streams past
    KEPT_INPUTS = 256,   // of a tile, dequantized for outliers
    PREFETCHING_OUTLIERS = 64, // so many each ask for two lines of the next tile
};

typedef struct { QuantizedWeight weight; Rows x, out; const float *bias; int64_t rows; } QuantizedLinear;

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
    Lookahead ahead;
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

typedef enum { ONE_ROW, PLAIN_ROWS, WINOGRAD_ROWS } Method;

// Walk a tile span by span and block by block: read the scales, prefetch, and multiply the rows by `method`.
// `layout` and `reading` are the job's, and constants where the caller knows them.
INLINE void multiply_tile(Floats totals[][2], const QuantizedJob *job, const char *inputs, int64_t rows, Tile tile,
                          Errand errand, Variant variant, Method method, ScaleLayout layout, Reading reading) {
    const QuantizedWeight w = job->op.weight;
    const Origin origin = variant.origin;
    const int64_t input_step = job->chunk_rows * input_bytes(variant.block);
    const Lookahead ahead = {reading, job->ahead.codes, job->ahead.high, job->ahead.groups};
    const Ints table = job->table;

    // All of this is true already. Said in constants, it lets the compiler drop branches and keep one pointer to a run.
    if (origin == ZEROS) layout = WHOLE_SCALES;
    const bool has_ten_bits = origin == SYMMETRIC && layout == TEN_BIT_SCALES;
    tile.quad_step = quad_bytes(variant.coding) * (reading == IN_STREAMS ? 1 : STREAMS);
    for (int s = 1; reading != IN_STREAMS && s < STREAMS; s++)
        tile.streams[s] = tile.streams[0] + s * quad_bytes(variant.coding);

    Group group = {0};
    SpanHeader span = {0};
    if (has_ten_bits) {
        prefetch_array(tile.groups, sizeof span.bases, ahead.groups, reading);
        tile.groups = read_pairs(&span.bases, tile.groups);
    }
    for (int64_t k = 0, group_end = 0; k < w.inputs;) {
        int64_t span_end = w.inputs; // whole scales have no spans
        if (layout != WHOLE_SCALES) {
            prefetch_array(tile.groups, 2 * multiples_bytes(origin), ahead.groups, reading);
            if (has_ten_bits) tile.groups = read_pairs(&span.top_bits, tile.groups);
            else tile.groups = read_units(&span, tile.groups, origin);
            span_end = min(w.inputs, k + SPAN);
        }
        for (; k < span_end; k += variant.block, inputs += input_step) {
            if (layout != WHOLE_SCALES) { // then a group is a block
                prefetch_array(tile.groups, multiples_bytes(origin), ahead.groups, reading);
                if (has_ten_bits) tile.groups = read_ten_bit_group(&group, tile.groups, &span);
                else tile.groups = read_factored_group(&group, tile.groups, &span, origin, excess_of(&w));
            } else if (k == group_end) {
                prefetch_array(tile.groups, group_bytes(origin, FLOAT16), ahead.groups, reading);
                tile.groups = read_group(&group, tile.groups, origin, w.scale_type, excess_of(&w));
                group_end += w.group_size;
            }
            prefetch_codes(&tile, variant.coding, variant.block, ahead);
            for (int64_t line = 0; line < errand.lines; line++, errand.next += LINE_BYTES) prefetch_to_l2(errand.next);
            if (method == ONE_ROW) multiply_block(totals, inputs, 1, &tile, NULL, &group, variant, table);
            else if (method == PLAIN_ROWS) multiply_rows(totals, inputs, rows, &tile, &group, variant, table);
            else multiply_by_winograd(totals, inputs, rows, &tile, &group, origin);
            UNROLLED for (int s = 0; s < STREAMS; s++) tile.streams[s] += variant.block / 4 / STREAMS * tile.quad_step;
            tile.high += high_bytes(variant.coding, variant.block);
        }
    }
}

// Which layouts a variant has loops for. packing.py chooses no other.
INLINE bool may_have(Variant variant, ScaleLayout layout) {
    if (layout == TEN_BIT_SCALES) return variant.coding == NIBBLES && variant.origin == SYMMETRIC && variant.block == 32;
    if (layout == WHOLE_SCALES) return true;
    return variant.origin != ZEROS && variant.coding != BYTES && variant.coding != SPLIT_BYTES;
}

// One row waits for memory, and the fewer instructions a block takes, the more lines are on their way.
// So each layout and way of reading has a loop of its own, with no branches on either.
INLINE void one_row_tile(Floats totals[][2], const QuantizedJob *job, const char *inputs, Tile tile, Variant variant) {
    UNROLLED for (ScaleLayout layout = WHOLE_SCALES; layout <= TEN_BIT_SCALES; layout++)
        UNROLLED for (Reading reading = IN_STREAMS; reading <= NON_TEMPORAL; reading++)
            if (may_have(variant, layout) && job->op.weight.scale_layout == layout && job->ahead.reading == reading)
                multiply_tile(totals, job, inputs, 1, tile, (Errand){0}, variant, ONE_ROW, layout, reading);
}

// A few rows wait for memory too. They get loops of their own only for large weights of nibbles, the usual case.
INLINE void plain_rows_tile(Floats totals[][2], const QuantizedJob *job, const char *inputs, int64_t rows, Tile tile,
                            Errand errand, Variant variant) {
    const ScaleLayout own_layout = job->op.weight.scale_layout;
    const bool has_own_loop = HAS_WINOGRAD && variant.coding == NIBBLES && variant.block == LARGEST_BLOCK;
    if (!has_own_loop || job->ahead.reading != NON_TEMPORAL || errand.lines) {
        multiply_tile(totals, job, inputs, rows, tile, errand, variant, PLAIN_ROWS, own_layout, job->ahead.reading);
        return;
    }
    UNROLLED for (ScaleLayout layout = WHOLE_SCALES; layout <= TEN_BIT_SCALES; layout++)
        if (may_have(variant, layout) && own_layout == layout)
            multiply_tile(totals, job, inputs, rows, tile, (Errand){0}, variant, PLAIN_ROWS, layout, NON_TEMPORAL);
}

// Inlined beside the other methods, its loop would be short of registers.
static __attribute__((noinline)) void winograd_tile(Floats totals[restrict][2], const QuantizedJob *job,
                                                    const char *inputs, int64_t rows, Tile tile, Errand errand) {
    UNROLLED for (Origin origin = SYMMETRIC; origin <= OFFSETS; origin++)
        if (job->op.weight.origin == origin)
            multiply_tile(totals, job, inputs, rows, tile, errand, (Variant){NIBBLES, origin, LARGEST_BLOCK},
                          WINOGRAD_ROWS, job->op.weight.scale_layout, job->ahead.reading);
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
            if (w->is_one_run && outlier - outliers->list < PREFETCHING_OUTLIERS)
                prefetch_array(next_tile, 2 * LINE_BYTES, ONE_RUN_AHEAD, job->ahead.reading);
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
        one_row_tile(in_registers, job, inputs, from, variant);
        multiply_outliers(in_registers, job, outliers_of(job, chunk), &from, variant, true);
        for (int v = 0; v < 2; v++) totals[0][v] = in_registers[0][v];
    } else {
        memset(totals, 0, rows * sizeof totals[0]);
        const Errand errand = errand_of(job, tile);
        if (variant.coding == NIBBLES && variant.block == LARGEST_BLOCK && takes_winograd(&job->op.weight, rows))
            winograd_tile(totals, job, inputs, rows, from, errand);
        else plain_rows_tile(totals, job, inputs, rows, from, errand, variant);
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
    if (w->coding == CODING && w->origin == ORIGIN && w->block == BLOCK) \
        return may_have((Variant){CODING, ORIGIN, BLOCK}, w->scale_layout) ? sum_##CODING##_##ORIGIN##_##BLOCK : NULL;
    VARIANTS(RETURN_IF_CHOSEN)
    return NULL;
}
