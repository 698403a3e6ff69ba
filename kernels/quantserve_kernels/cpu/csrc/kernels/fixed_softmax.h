// The three passes of softmax.h, over a cache in fixed point. Queries and weights are rounded to int16 as well.
// Integer sums are exact, so their order does not matter.
#pragma once

#include "softmax.h"

enum {
    VECTORS = LANES == 16 ? 4 : 2, // of sums for each query
    PAGES_AT_ONCE = 8,             // of values, which stay in the cache while each part of their dimensions is summed
    LARGEST_WEIGHT = 32767,
    MOST_WEIGHT = 260000, // of a whole segment, so that its weighted values fit 31 bits
};

// A row for each query. Floats are replaced by their codes, which fill the first half of the row.
typedef float QueryRows[PANEL_ROWS][SCORE_STRIDE];

// Where each vector of sums reads its codes, and where it will read later.
typedef struct { const char *now[VECTORS], *later[VECTORS]; bool is_non_temporal; } Columns;

typedef struct { _Alignas(LINE_BYTES) float keys[SEGMENT], values[SEGMENT]; } Scales;

INLINE const char *key_codes_of(Context context, int64_t token) {
    return context.cache->keys + offset_in(context, token / PAGE) + token % PAGE * PAIR_BYTES;
}

// `codes` may be x.
INLINE void round_to_codes(void *codes, const float *x, int64_t count, float scale) {
    const float factor = 1 / scale;
    for (int64_t i = 0; i < count; i += LANES) store_codes((char *)codes + 2 * i, to_nearest(load(x + i) * factor));
}

// Each row's pair of codes number `pair`, times each lane's at `offset` in the columns.
INLINE void add_terms(Ints sums[][VECTORS], int rows, QueryRows codes, int64_t pair, const Columns *columns,
                      int64_t offset) {
    Ints pairs[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        pairs[v] = load_ints(columns->now[v] + offset);
        if (v % PANEL_VECTORS) continue;
        if (columns->is_non_temporal) prefetch_non_temporal(columns->later[v] + offset);
        else prefetch_to_l2(columns->later[v] + offset);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = add_dot_pairs(sums[r][v], pairs[v], load_to_all_lanes(&codes[r][pair]));
}

// The scores become the bits of int32.
INLINE void score_codes(QueryRows scores, QueryRows queries, int rows, Context context) {
    for (int64_t first = 0; first < context.pages * PAGE; first += VECTORS * LANES) {
        Columns columns = {.is_non_temporal = context.is_non_temporal};
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            columns.now[v] = key_codes_of(context, first + v * LANES);
            columns.later[v] = upcoming(context, (first + v * LANES) / PAGE);
        }
        Ints sums[PANEL_ROWS][VECTORS] = {0};
        int64_t pair = 0;
        do add_terms(sums, rows, queries, pair, &columns, pair * PAGE * PAIR_BYTES);
        while (++pair < context.cache->head_dim / 2);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) *(LooseInts *)(scores[r] + first + v * LANES) = sums[r][v];
    }
}

// The partials' sums become the bits of int32. Those past a head's size are of what follows it in the cache.
INLINE void sum_value_codes(Rows found, QueryRows weights, int rows, Context context) {
    const int64_t size = context.cache->head_dim;
    for (int64_t first_page = 0; first_page < context.pages; first_page += PAGES_AT_ONCE)
        for (int64_t first = 0; first < size; first += VECTORS * LANES) {
            Ints sums[PANEL_ROWS][VECTORS];
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[r][v] = first_page ? load_ints(partial_in(found, r)->sums + first + v * LANES) : splat_int(0);
            for (int64_t page = first_page; page < min(context.pages, first_page + PAGES_AT_ONCE); page++) {
                const char *now = context.cache->values + offset_in(context, page) + first * PAIR_BYTES;
                const char *later = upcoming(context, context.pages + page) + first * PAIR_BYTES;
                Columns columns = {.is_non_temporal = context.is_non_temporal};
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    columns.now[v] = now + v * sizeof(Ints);
                    columns.later[v] = later + v * sizeof(Ints);
                }
                _Pragma("GCC unroll 1") for (int64_t pair = 0; pair < PAGE / 2; pair++)
                    add_terms(sums, rows, weights, page * PAGE / 2 + pair, &columns, pair * size * PAIR_BYTES);
            }
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    *(LooseInts *)(partial_in(found, r)->sums + first + v * LANES) = sums[r][v];
        }
}

// As `soften`, but each weight includes its value's scale, and is rounded. Returns the weights' scale.
static float soften_codes(Partial *partial, float *scores, int64_t count, int32_t first, int32_t last,
                          float query_scale, const Scales *scales) {
    Floats top = splat(-INFINITY);
    Bits places = (Bits)(lane_numbers() - first);
    for (int64_t i = 0; i < count; i += LANES, places += LANES) {
        const Floats score = to_floats(load_ints(scores + i)) * load(scales->keys + i);
        const Floats seen = choose(places <= (uint32_t)(last - first), score, splat(-INFINITY));
        store(scores + i, seen);
        top = larger(seen, top);
    }
    const float largest = largest_of(top), factor = query_scale * LOG2_E;
    Floats sum = {0}, scaled_sum = {0}, scaled_top = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const Power power = split_power((load(scores + i) - largest) * factor);
        // 2^rest within 1e-4, which is finer than a weight is rounded.
        const Floats high = multiply_add(power.rest, splat(5.517167e-2f), splat(2.4261112e-1f));
        const Floats low = multiply_add(power.rest, splat(6.9326098e-1f), splat(9.9992807e-1f));
        const Floats series = multiply_add(power.rest * power.rest, high, low);
        // A token that is not seen may be another's, with a scale of NaN.
        const Floats scaled = series * choose(power.whole > 0, power.whole * load(scales->values + i), splat(0));
        store(scores + i, scaled);
        sum = multiply_add(series, power.whole, sum);
        scaled_sum += scaled;
        scaled_top = larger(scaled, scaled_top);
    }
    partial->largest = largest * query_scale;
    partial->total = total_of(sum);
    const float for_largest = largest_of(scaled_top) * (1.f / LARGEST_WEIGHT);
    const float for_all = total_of(scaled_sum) * (1.f / MOST_WEIGHT);
    const float scale = for_largest > for_all ? for_largest : for_all; // NaN stays NaN
    round_to_codes(scores, scores, count, scale);
    return scale;
}

// Query r sees the context's tokens from `firsts[r]` to `lasts[r]`. Where that is none, its partial is of no use.
static void attend_to_codes(Rows found, Rows queries, int64_t rows, Context context, const int64_t *firsts,
                            const int64_t *lasts) {
    const int64_t size = context.cache->head_dim, count = context.pages * PAGE;
    _Alignas(LINE_BYTES) QueryRows codes, scores;
    Scales of_tokens;
    float scales[PANEL_ROWS];
    for (int r = 0; r < rows; r++) {
        scales[r] = above_zero(sqrtf(sum_of_squares(row_of(queries, r), size)) * (1.f / LONGEST_CODES));
        round_to_codes(codes[r], row_of(queries, r), size, scales[r]);
    }
    UNROLLED for (int known = 1; known <= PANEL_ROWS; known++)
        if (rows == known) score_codes(scores, codes, known, context);
    for (int64_t token = 0; token < count; token += LANES) {
        const TokenScales some = read_scales(key_codes_of(context, token));
        store(of_tokens.keys + token, some.keys);
        store(of_tokens.values + token, some.values);
    }
    for (int r = 0; r < rows; r++)
        if (lasts[r] >= 0 && firsts[r] < count)
            scales[r] = soften_codes(partial_in(found, r), scores[r], count, firsts[r], lasts[r], scales[r], &of_tokens);
    UNROLLED for (int known = 1; known <= PANEL_ROWS; known++)
        if (rows == known) sum_value_codes(found, scores, known, context);
    for (int r = 0; r < rows; r++)
        for (float *sum = partial_in(found, r)->sums, *end = sum + size; sum < end; sum += LANES)
            store(sum, to_floats(load_ints(sum)) * scales[r]);
}
