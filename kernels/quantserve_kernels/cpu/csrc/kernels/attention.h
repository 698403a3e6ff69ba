// Causal attention over the paged cache, the same for prefill and decode.
//
// The queries that share a cached head are numbered token by token, and taken a bundle at a time. The context is cut
// into segments at fixed positions, whose results are merged in order. A task is a bundle; or, when there are too few
// bundles to go round the threads, one segment of a bundle. The arithmetic is the same either way.
#pragma once

#include "sequences.h"
#include "softmax.h"

enum { SEGMENT = 32 * PAGE, BUNDLE = PANEL_ROWS, BUNDLES_A_THREAD = 4 };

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
    int64_t *first_bundles; // of each sequence
    int64_t group, segments, partial_floats;
    float *scratch; // for each thread, three sets of BUNDLE partials
    float *pieces;  // a set for each segment of each bundle, when those are tasks
} AttentionJob;

typedef struct {
    int64_t sequence, head, count;
    int64_t oldest[BUNDLE], newest[BUNDLE]; // the positions that each query sees
    const float *queries[BUNDLE];
    float *outputs[BUNDLE];
} Bundle;

INLINE Rows set_in(const AttentionJob *job, float *sets, int64_t index) {
    return (Rows){sets + index * BUNDLE * job->partial_floats, job->partial_floats};
}

INLINE Partial *partial_in(Rows set, int64_t query) { return (Partial *)row_of(set, query); }

static Bundle bundle_at(const AttentionJob *job, int64_t index) {
    const Attention *op = job->op;
    int64_t s = 0;
    for (int64_t end = op->sequences.count; end - s > 1;) {
        int64_t middle = (s + end) / 2;
        if (job->first_bundles[middle] <= index) s = middle;
        else end = middle;
    }
    index -= job->first_bundles[s];
    int64_t tokens = length_of(op->sequences, s), queries = tokens * job->group;
    int64_t bundles_a_head = divide_up(queries, BUNDLE), first = index % bundles_a_head * BUNDLE;
    Bundle bundle = {.sequence = s, .head = index / bundles_a_head, .count = min(BUNDLE, queries - first)};
    for (int64_t r = 0; r < bundle.count; r++) {
        int64_t token = (first + r) / job->group, head = bundle.head * job->group + (first + r) % job->group;
        int64_t row = op->sequences.starts[s] + token;
        bundle.queries[r] = head_of(op->q, row, head);
        bundle.outputs[r] = row_of(op->out, row) + head * op->cache.head_dim;
        bundle.newest[r] = op->context_lengths[s] - tokens + token; // negative in a padding row
        bundle.oldest[r] = op->window ? max(0, bundle.newest[r] - op->window + 1) : 0;
    }
    return bundle;
}

INLINE bool sees(const Bundle *bundle, int64_t query, int64_t segment) {
    return bundle->newest[query] >= segment * SEGMENT && bundle->oldest[query] < (segment + 1) * SEGMENT;
}

// Fill `found` for the queries that see any of this segment.
static void attend(const AttentionJob *job, const Bundle *bundle, int64_t segment, Rows found, int thread) {
    const Attention *op = job->op;
    int64_t start = max(segment * SEGMENT, bundle->oldest[0] / PAGE * PAGE), size = op->cache.head_dim;
    int64_t length = min((segment + 1) * SEGMENT, bundle->newest[bundle->count - 1] + 1) - start;
    if (length <= 0) return;
    const int32_t *blocks = op->block_tables + bundle->sequence * op->table_stride + start / PAGE;
    Context context = {&op->cache, blocks, bundle->head, length, divide_up(length, PAGE)};

    Rows queries = set_in(job, job->scratch, 3 * thread);
    float scale = op->scale * op->cache.key_scale;
    for (int64_t r = 0; r < bundle->count; r++)
        for (int64_t i = 0; i < size; i += LANES)
            store(row_of(queries, r) + i, load_some(bundle->queries[r] + i, size - i) * scale);

    _Alignas(64) float room[BUNDLE][SEGMENT + PAGE]; // no power of two, so that rows fall in different cache sets
    Rows scores = {room[0], SEGMENT + PAGE};
    score(scores, queries, bundle->count, context);
    for (int64_t r = 0; r < bundle->count; r++)
        if (sees(bundle, r, segment))
            soften(partial_in(found, r), room[r], context.pages * PAGE, bundle->oldest[r] - start,
                   bundle->newest[r] - start);
    sum_values((Rows){partial_in(found, 0)->sums, found.stride}, scores, bundle->count, context);
}

static void segment_task(const void *job_, int64_t index, int thread) {
    const AttentionJob *job = job_;
    Bundle bundle = bundle_at(job, index / job->segments);
    attend(job, &bundle, index % job->segments, set_in(job, job->pieces, index), thread);
}

static void bundle_task(const void *job_, int64_t index, int thread) {
    const AttentionJob *job = job_;
    Bundle bundle = bundle_at(job, index);
    int64_t size = job->op->cache.head_dim;
    Rows merged = set_in(job, job->scratch, 3 * thread + 1), found = set_in(job, job->scratch, 3 * thread + 2);
    memset(merged.data, 0, bundle.count * merged.stride * sizeof(float));
    for (int64_t segment = 0; segment * SEGMENT <= bundle.newest[bundle.count - 1]; segment++) {
        if (job->pieces) found = set_in(job, job->pieces, index * job->segments + segment);
        else attend(job, &bundle, segment, found, thread);
        for (int64_t r = 0; r < bundle.count; r++)
            if (sees(&bundle, r, segment)) merge(partial_in(merged, r), partial_in(found, r), size);
    }
    for (int64_t r = 0; r < bundle.count; r++) {
        const Partial *whole = partial_in(merged, r);
        float factor = bundle.newest[r] < 0 ? 0 : (float)job->op->cache.value_scale / whole->total;
        for (int64_t i = 0; i < size; i += LANES)
            store_some(bundle.outputs[r] + i, load(whole->sums + i) * factor, size - i);
    }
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

INLINE int64_t bundles_of(const AttentionJob *job, int64_t sequence) {
    return divide_up(length_of(job->op->sequences, sequence) * job->group, BUNDLE) * job->op->cache.heads;
}

static Fault attention(Pool *pool, const Attention *op) {
    AttentionJob job = {.op = op, .group = op->heads / op->cache.heads};
    int64_t sequences = op->sequences.count, threads = pool_threads(pool), longest = 0, bundles = 0;
    Fault fault = check_sequences(op->sequences);
    for (int64_t s = 0; s < sequences && !fault; s++) {
        fault = check_context(op, s);
        longest = max(longest, op->context_lengths[s]);
        bundles += bundles_of(&job, s);
    }
    if (fault) return fault;

    job.segments = divide_up(longest, SEGMENT);
    job.partial_floats = sizeof(Partial) / sizeof(float) + round_up(op->cache.head_dim, SWEEP);
    int64_t pieces = job.segments > 1 && bundles < BUNDLES_A_THREAD * threads ? bundles * job.segments : 0;
    int64_t floats = (3 * threads + pieces) * BUNDLE * job.partial_floats;
    job.scratch = pool_scratch(pool, floats * sizeof(float) + sequences * sizeof(int64_t));
    if (!job.scratch) return OUT_OF_MEMORY;
    job.pieces = pieces ? set_in(&job, job.scratch, 3 * threads).data : NULL;
    job.first_bundles = (int64_t *)(job.scratch + floats);
    for (int64_t s = 0, first = 0; s < sequences; first += bundles_of(&job, s++)) job.first_bundles[s] = first;

    pool_run(pool, segment_task, &job, pieces, SEGMENT * op->cache.head_dim);
    pool_run(pool, bundle_task, &job, bundles, (pieces ? job.segments : longest) * op->cache.head_dim);
    return NULL;
}
