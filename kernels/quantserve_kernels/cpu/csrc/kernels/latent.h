// What latent attention does its own way: it stores a token once, and finds the scores from that one copy.
//
// Its cache has one head and only pages of values, [token][dimension]. So the scores are found transposed, as the
// tokens times the queries. There are dozens of heads, which are enough queries to fill the lanes.
#pragma once

#include "softmax.h"

enum { LATENT_PANELS = 2, LATENT_BUNDLE = LATENT_PANELS * PANEL };

typedef struct { Rows latent; Cache cache; const int32_t *slots; int64_t rows; } CacheLatent;

INLINE void cache_latent_as(const CacheLatent *op, Type type, int64_t row) {
    const int64_t width = op->cache.head_dim;
    for (int64_t i = 0; i < width; i += LANES) {
        Floats some = load_some(row_of(op->latent, row) + i, width - i);
        put(type, op->cache.values, op->slots[row] * width + i, 1, some, op->cache.value_scale, width - i);
    }
}

static void cache_latent_row(const void *job, int64_t row, int thread) {
    const CacheLatent *op = job;
    if (op->slots[row] < 0) return;
    switch (op->cache.type) {
    case BFLOAT16: cache_latent_as(op, BFLOAT16, row); break;
    case FLOAT16: cache_latent_as(op, FLOAT16, row); break;
    case E4M3: cache_latent_as(op, E4M3, row); break;
    default: cache_latent_as(op, FLOAT32, row);
    }
}

static Fault cache_latent(Pool *pool, const CacheLatent *op) {
    Fault fault = check_slots(&op->cache, op->slots, op->rows);
    if (!fault) pool_run(pool, cache_latent_row, op, op->rows, 2 * op->cache.head_dim);
    return fault;
}

INLINE void widen_latent_as(Type type, float *to, Context context, int64_t token) {
    const int64_t width = context.cache->head_dim, within_page = token % PAGE * width * size_of(type);
    const char *from = context.cache->values + offset_in(context, token / PAGE) + within_page;
    const char *next = context.cache->values + offset_in(context, token / PAGE + 1) + within_page;
    for (int64_t i = 0; i < width; i += LANES) {
        prefetch_to_l2(next + i * size_of(type));
        store_some(to + i, load_some_as(type, from + i * size_of(type), width - i), width - i);
    }
}

static void widen_latent(float *to, Context context, int64_t token) {
    switch (context.cache->type) {
    case BFLOAT16: widen_latent_as(BFLOAT16, to, context, token); break;
    case FLOAT16: widen_latent_as(FLOAT16, to, context, token); break;
    case E4M3: widen_latent_as(E4M3, to, context, token); break;
    default: widen_latent_as(FLOAT32, to, context, token);
    }
}

// Room for the queries as panels, and for the tokens that are multiplied at once.
INLINE int64_t latent_scratch_floats(int64_t width) { return (LATENT_BUNDLE + PANEL_ROWS) * width; }

// As `score`, for LATENT_BUNDLE queries at most.
static void score_latents(Rows scores, Rows queries, int64_t rows, Context context, float *scratch) {
    const int64_t width = context.cache->head_dim;
    float transposed[PANEL_ROWS][SWEEP];
    Product product = {
        .out = {transposed[0], SWEEP},
        .x = {scratch + LATENT_BUNDLE * width, width},
        .count = divide_up(rows, PANEL),
        .stride = PANEL,
        .depth = width,
    };
    for (int i = 0; i < PANELS; i++) {
        product.panels[i] = (const char *)(scratch + min(i, product.count - 1) * PANEL * width);
        product.next[i] = product.panels[i] + L2_AHEAD;
    }
    for (int64_t r = 0; r < product.count * PANEL; r++) {
        const float *query = row_of(queries, min(r, rows - 1));
        float *column = scratch + r / PANEL * PANEL * width + r % PANEL;
        for (int64_t i = 0; i < width; i++) column[i * PANEL] = query[i];
    }
    for (int64_t first = 0; first < context.length; first += PANEL_ROWS) {
        int64_t tokens = min(PANEL_ROWS, context.length - first);
        for (int64_t t = 0; t < tokens; t++) widen_latent(row_of(product.x, t), context, first + t);
        multiply_panels(&product, FLOAT32, tokens);
        for (int64_t r = 0; r < rows; r++)
            for (int64_t t = 0; t < tokens; t++) row_of(scores, r)[first + t] = transposed[t][r];
    }
}
