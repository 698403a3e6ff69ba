// A few queries against a run of cached tokens, in three passes: the scores, the softmax, and the sum of values.
#pragma once

#include "kv_cache.h"

enum {
    SEGMENT = 32 * PAGE,
    SCORE_STRIDE = SEGMENT + PAGE, // no power of two, so that rows fall in different cache sets
};

// One query's attention so far: the values summed with weights exp(score - largest), which add up to `total`.
typedef struct {
    float largest, total;
    _Alignas(64) float sums[];
} Partial;

INLINE Partial *partial_in(Rows set, int64_t query) { return (Partial *)row_of(set, query); }

// The cached tokens of one head that a task reads.
typedef struct { const Cache *cache; const int32_t *blocks; int64_t head, length, pages; bool is_non_temporal; } Context;

// Past the last page, the last page.
INLINE int64_t offset_in(Context context, int64_t page) {
    return page_offset(context.cache, context.blocks[min(page, context.pages - 1)], context.head);
}

// The page to prefetch while reading the nth. Keys are read, then values, and then most likely the next head's keys.
INLINE const char *upcoming(Context context, int64_t n) {
    n += PANELS;
    if (n < context.pages) return context.cache->keys + offset_in(context, n);
    if (n < 2 * context.pages) return context.cache->values + offset_in(context, n - context.pages);
    context.head = min(context.head + 1, context.cache->heads - 1);
    return context.cache->keys + offset_in(context, n - 2 * context.pages);
}

static void score(Rows scores, Rows queries, int64_t rows, Context context) {
    const Cache *cache = context.cache;
    Product product = {.x = queries, .stride = PAGE, .depth = cache->head_dim};
    for (int64_t page = 0; page < context.pages; page += PANELS) {
        product.out = (Rows){scores.data + page * PAGE, scores.stride};
        product.count = min(PANELS, context.pages - page);
        for (int i = 0; i < PANELS; i++) {
            product.panels[i] = cache->keys + offset_in(context, page + i);
            product.next[i] = upcoming(context, page + i);
        }
        multiply_panels(&product, cache->type, rows);
    }
}

// A few rows wait for memory, and read it best a page at a time. Many rows gain by keeping their sums in registers.
// Only the first `size` dimensions are summed.
static void sum_values(Rows sums, Rows weights, int64_t rows, int64_t size, Context context) {
    const Cache *cache = context.cache;
    const int64_t pages_at_once = rows < PANEL_ROWS ? 1 : PANELS;
    int64_t offsets[2 * PANELS];
    Product product = {.stride = cache->head_dim, .run_offsets = offsets};
    for (int64_t page = 0; page < context.pages; page += pages_at_once, product.accumulates = true) {
        for (int i = 0; i < pages_at_once; i++) {
            offsets[i] = offset_in(context, page + i);
            offsets[i + PANELS] = upcoming(context, context.pages + page + i) - cache->values;
        }
        product.x = (Rows){weights.data + page * PAGE, weights.stride};
        product.depth = min(pages_at_once * PAGE, context.length - page * PAGE); // the rest may hold another's NaN
        for (int64_t first = 0; first < size; first += SWEEP) {
            product.out = (Rows){sums.data + first, sums.stride};
            product.count = min(PANELS, divide_up(size - first, PANEL));
            for (int i = 0; i < PANELS; i++) {
                int64_t offset = (first + min(i, product.count - 1) * PANEL) * size_of(cache->type);
                product.panels[i] = product.next[i] = cache->values + offset;
            }
            multiply_panels(&product, cache->type, rows);
        }
    }
}

static const float LOG2_E = 1.44269504f;

// 2^x is whole * 2^rest, with a rest within a half of zero.
typedef struct { Floats whole, rest; } Power;

// For x up to zero.
INLINE Power split_power(Floats x) {
    x = larger(splat(-127), x); // the exponent of -127 makes a zero, and NaN stays NaN
    const Floats shifted = x + (ROUNDER + 127);
    return (Power){(Floats)((Bits)shifted << 23), x - (shifted - (ROUNDER + 127))};
}

// exp(x) for x up to zero, in fewer instructions than `exponential`. Its error grows only where the result is tiny.
INLINE Floats softmax_weight(Floats x) {
    const Power power = split_power(x * LOG2_E);
    const float coefficients[] = {9.67151266e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1};
    Floats series = splat(1.32647269e-3f);
    UNROLLED for (int i = 0; i < 5; i++) series = multiply_add(series, power.rest, splat(coefficients[i]));
    return series * power.whole;
}

// Replace scores[first..last] by exp(score - largest) and the others of `count` by zero.
static void soften(Partial *partial, float *scores, int64_t count, int64_t first, int64_t last) {
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int64_t i = last + 1; i < count; i++) scores[i] = -INFINITY;
    Floats tops[2] = {splat(-INFINITY), splat(-INFINITY)}, sum = {0};
    for (int64_t i = 0; i < count; i += PAGE)
        UNROLLED for (int v = 0; v < PAGE / LANES; v++) tops[v % 2] = larger(load(scores + i + v * LANES), tops[v % 2]);
    float largest = largest_of(larger(tops[0], tops[1]));
    for (int64_t i = 0; i < count; i += LANES) {
        Floats weights = softmax_weight(load(scores + i) - largest);
        store(scores + i, weights);
        sum += weights;
    }
    partial->largest = largest;
    partial->total = total_of(sum);
}

// If `into` has no weight yet, it becomes `more`.
static void merge(Partial *into, const Partial *more, int64_t size) {
    if (into->total == 0) {
        into->largest = more->largest;
        into->total = more->total;
        for (int64_t i = 0; i < size; i += LANES) store(into->sums + i, load(more->sums + i));
        return;
    }
    float largest = more->largest > into->largest ? more->largest : into->largest;
    float kept = expf(into->largest - largest), added = expf(more->largest - largest);
    for (int64_t i = 0; i < size; i += LANES)
        store(into->sums + i, load(into->sums + i) * kept + load(more->sums + i) * added);
    into->total = into->total * kept + more->total * added;
    into->largest = largest;
}
