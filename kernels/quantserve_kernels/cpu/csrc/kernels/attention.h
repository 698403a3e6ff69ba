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

    int64_t start = oldest[0] / PAGE * PAGE, seen = newest[count - 1] + 1 - start, pages = divide_up(seen, PAGE);
    blocks += start / PAGE;
    Product product = {.x = queries, .stride = PAGE, .depth = size, .columns = PAGE};
    for (int64_t page = 0; page < pages; page++) {
        const char *next = page + 1 < pages ? cache->keys : cache->values;
        product.out = (Rows){scores.data + page * PAGE, scores.stride};
        product.matrix = cache->keys + page_offset(cache, blocks[page], head);
        next += page_offset(cache, blocks[page + 1 < pages ? page + 1 : 0], head);
        product.prefetch = (intptr_t)next - (intptr_t)product.matrix;
        multiply_panels(&product, cache->type, count);
    }

    for (int64_t r = 0; r < count; r++)
        totals[r] = soften(row_of(scores, r), pages * PAGE, oldest[r] - start, newest[r] - start);

    product = (Product){.out = sums, .stride = size, .columns = size};
    for (int64_t page = 0; page < pages; page++, product.accumulates = true) {
        int64_t offset = page_offset(cache, blocks[page], head);
        product.x = (Rows){scores.data + page * PAGE, scores.stride};
        product.matrix = cache->values + offset;
        product.depth = min(PAGE, seen - page * PAGE); // the rest may hold another request's NaN
        product.prefetch = page_offset(cache, blocks[min(page + 1, pages - 1)], head) - offset;
        multiply_panels(&product, cache->type, count);
    }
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

    AttentionJob job = {.op = op, .group = op->heads / op->cache.heads, .padded_dim = round_up(op->cache.head_dim, PANEL)};
    job.queries_a_task = max(1, min(PANEL_ROWS, op->sequences.rows * op->heads / threads));
    job.score_stride = (divide_up(longest, PAGE) | 1) * PAGE; // odd, so that the rows fall in different cache sets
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
