// Causal attention over the paged cache, the same for prefill and decode.
//
// The queries that share a cached head are numbered token by token. A task takes a few of them through three
// passes: all their scores, the softmax, and the weighted sum of values.
#pragma once

#include "kv_cache.h"
#include "sequences.h"

typedef struct {
    Heads q;
    Rows out;
    Cache cache;
    Sequences sequences;
    const int32_t *context_lengths, *block_tables;
    int64_t table_stride, table_width, heads, window;
    double scale;
} Attention;

typedef struct {
    const Attention *op;
    int64_t *first_tasks; // of each sequence
    int64_t group, queries_a_task, score_stride, padded_dim;
    float *scratch;
} AttentionJob;

INLINE int64_t scratch_floats(const AttentionJob *job) {
    return PANEL_ROWS * (job->score_stride + 2 * job->padded_dim);
}

// The cached tokens of one head that a task reads.
typedef struct { const Cache *cache; const int32_t *blocks; int64_t head, length, pages; } Context;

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

static void sum_values(Rows sums, Rows weights, int64_t rows, Context context) {
    const Cache *cache = context.cache;
    Product product = {.stride = cache->head_dim};
    for (int64_t page = 0; page < context.pages; page++, product.accumulates = true) {
        const char *values = cache->values + offset_in(context, page);
        const char *next = upcoming(context, context.pages + page);
        product.x = (Rows){weights.data + page * PAGE, weights.stride};
        product.depth = min(PAGE, context.length - page * PAGE); // the rest may hold another request's NaN
        for (int64_t first = 0; first < cache->head_dim; first += SWEEP) {
            product.out = (Rows){sums.data + first, sums.stride};
            product.count = min(PANELS, divide_up(cache->head_dim - first, PANEL));
            for (int i = 0; i < PANELS; i++) {
                int64_t offset = (first + min(i, product.count - 1) * PANEL) * size_of(cache->type);
                product.panels[i] = values + offset;
                product.next[i] = next + offset;
            }
            multiply_panels(&product, cache->type, rows);
        }
    }
}

// Replace scores[first..last] by exp(score - largest) and the others of `count` by zero. Return their sum.
static float soften(float *scores, int64_t count, int64_t first, int64_t last) {
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int64_t i = last + 1; i < count; i++) scores[i] = -INFINITY;
    Floats tops[2] = {splat(-INFINITY), splat(-INFINITY)}, sum = {0};
    for (int64_t i = 0; i < count; i += PAGE)
        UNROLLED for (int v = 0; v < PAGE / LANES; v++) tops[v % 2] = larger(load(scores + i + v * LANES), tops[v % 2]);
    float largest = largest_of(larger(tops[0], tops[1]));
    for (int64_t i = 0; i < count; i += LANES) {
        Floats weights = exponential(load(scores + i) - largest);
        store(scores + i, weights);
        sum += weights;
    }
    return total_of(sum);
}

static void attend(const AttentionJob *job, int64_t sequence, int64_t head, int64_t first_query, int thread) {
    const Attention *op = job->op;
    const Cache *cache = &op->cache;
    const int32_t *blocks = op->block_tables + sequence * op->table_stride;
    int64_t tokens = length_of(op->sequences, sequence), size = cache->head_dim;
    int64_t count = min(job->queries_a_task, tokens * job->group - first_query);
    Rows queries = {job->scratch + thread * scratch_floats(job), job->padded_dim};
    Rows sums = {row_of(queries, PANEL_ROWS), job->padded_dim}, scores = {row_of(sums, PANEL_ROWS), job->score_stride};

    int64_t oldest[PANEL_ROWS] = {0}, newest[PANEL_ROWS];
    float *outputs[PANEL_ROWS], totals[PANEL_ROWS], scale = op->scale * cache->key_scale;
    for (int64_t r = 0; r < count; r++) {
        int64_t token = (first_query + r) / job->group, query_head = head * job->group + (first_query + r) % job->group;
        int64_t row = op->sequences.starts[sequence] + token;
        const float *q = head_of(op->q, row, query_head);
        for (int64_t i = 0; i < size; i += LANES) store(row_of(queries, r) + i, load_some(q + i, size - i) * scale);
        outputs[r] = row_of(op->out, row) + query_head * size;
        newest[r] = op->context_lengths[sequence] - tokens + token;
        oldest[r] = op->window ? max(0, newest[r] - op->window + 1) : 0;
    }
    if (op->context_lengths[sequence] == 0) {
        for (int64_t r = 0; r < count; r++) memset(outputs[r], 0, size * sizeof(float));
        return;
    }

    int64_t start = oldest[0] / PAGE * PAGE, length = newest[count - 1] + 1 - start;
    Context context = {cache, blocks + start / PAGE, head, length, divide_up(length, PAGE)};
    score(scores, queries, count, context);
    for (int64_t r = 0; r < count; r++)
        totals[r] = soften(row_of(scores, r), context.pages * PAGE, oldest[r] - start, newest[r] - start);
    sum_values(sums, scores, count, context);
    for (int64_t r = 0; r < count; r++) {
        float factor = (float)cache->value_scale / totals[r];
        for (int64_t i = 0; i < size; i += LANES) store_some(outputs[r] + i, load(row_of(sums, r) + i) * factor, size - i);
    }
}

static void attention_task(const void *job_, int64_t index, int thread) {
    const AttentionJob *job = job_;
    int64_t sequence = 0;
    for (int64_t end = job->op->sequences.count; end - sequence > 1;) {
        int64_t middle = (sequence + end) / 2;
        if (job->first_tasks[middle] <= index) sequence = middle;
        else end = middle;
    }
    int64_t tasks_a_head = (job->first_tasks[sequence + 1] - job->first_tasks[sequence]) / job->op->cache.heads;
    index -= job->first_tasks[sequence];
    attend(job, sequence, index / tasks_a_head, index % tasks_a_head * job->queries_a_task, thread);
}

static Fault check_context(const Attention *op, int64_t sequence) {
    int64_t length = op->context_lengths[sequence];
    if (length != 0 && (length < length_of(op->sequences, sequence) || length > op->table_width * PAGE))
        return "a context length does not fit its queries and its block table";
    for (int64_t page = 0; page * PAGE < length; page++)
        if ((uint32_t)op->block_tables[sequence * op->table_stride + page] >= op->cache.blocks)
            return "a block is outside the cache";
    return NULL;
}

static Fault attention(Pool *pool, const Attention *op) {
    int64_t sequences = op->sequences.count, longest = 0, threads = pool_threads(pool);
    Fault fault = check_sequences(op->sequences);
    for (int64_t s = 0; s < sequences && !fault; s++) {
        fault = check_context(op, s);
        longest = max(longest, op->context_lengths[s]);
    }
    if (fault) return fault;

    AttentionJob job = {.op = op, .group = op->heads / op->cache.heads, .padded_dim = round_up(op->cache.head_dim, SWEEP)};
    job.queries_a_task = max(1, min(PANEL_ROWS, op->sequences.rows * op->heads / threads));
    job.score_stride = round_up(longest, SWEEP) + PAGE; // no power of two, so that the rows fall in different cache sets
    int64_t floats = threads * scratch_floats(&job);
    if (!(job.scratch = pool_scratch(pool, floats * sizeof(float) + (sequences + 1) * sizeof(int64_t)))) return OUT_OF_MEMORY;
    job.first_tasks = (int64_t *)(job.scratch + floats);
    job.first_tasks[0] = 0;
    for (int64_t s = 0; s < sequences; s++) {
        int64_t tasks_a_head = divide_up(length_of(op->sequences, s) * job.group, job.queries_a_task);
        job.first_tasks[s + 1] = job.first_tasks[s] + tasks_a_head * op->cache.heads;
    }
    pool_run(pool, attention_task, &job, job.first_tasks[sequences], longest * op->cache.head_dim);
    return NULL;
}
