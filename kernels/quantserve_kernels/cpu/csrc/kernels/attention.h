// Causal attention over the paged cache, the same for prefill and decode.
//
// The queries that share a cached head are numbered token by token, and taken a bundle at a time. The context is cut
// into segments at fixed positions, whose results are merged in order. A task is a bundle; or, when there are too few
// bundles to go round the threads, one segment of a bundle. The arithmetic is the same either way.
#pragma once

#include "fixed_softmax.h"
#include "latent.h"
#include "prefetch.h"
#include "sequences.h"
#include "softmax.h"

enum {
    LARGEST_BUNDLE = LATENT_BUNDLE,
    BUNDLES_A_THREAD = 4,
    MOST_PIECE_BYTES = 512 << 20,
};

// `sinks` and `ahead` may be absent.
typedef struct {
    Heads q;
    Rows out;
    Cache cache;
    Sequences sequences;
    const int32_t *context_lengths, *block_tables;
    int64_t table_stride, table_width, heads;
    double scale;
    int64_t value_dim, is_latent, window;
    const float *sinks;
    const int32_t *ahead;
    int64_t may_be_non_temporal; // whether the processor reads a large int16 cache faster if L3 does not keep it
} Attention;

typedef struct {
    const Attention *op;
    int64_t *first_bundles; // of each sequence
    int64_t group, bundle_size, segments, partial_floats, workspace_floats;
    bool is_non_temporal;
    float *workspaces; // one for each thread
    float *pieces;     // a set of partials for each segment of each bundle, when those are tasks
} AttentionJob;

// A thread's memory. The first four have a row for each query of a bundle.
typedef struct { Rows merged, found, queries, scores; float *latent_scratch; } Workspace;

typedef struct {
    int64_t sequence, head, count;
    int64_t oldest[LARGEST_BUNDLE], newest[LARGEST_BUNDLE]; // the positions that each query sees
    int64_t rows[LARGEST_BUNDLE], heads[LARGEST_BUNDLE];
} Bundle;

INLINE Rows set_in(const AttentionJob *job, float *sets, int64_t index) {
    return (Rows){sets + index * job->bundle_size * job->partial_floats, job->partial_floats};
}

INLINE int64_t workspace_floats(const AttentionJob *job) {
    int64_t latent = job->op->is_latent ? latent_scratch_floats(job->op->cache.head_dim) : 0;
    return job->bundle_size * (3 * job->partial_floats + SCORE_STRIDE) + round_up(latent, PANEL);
}

INLINE Workspace workspace_of(const AttentionJob *job, int thread) {
    float *memory = job->workspaces + thread * job->workspace_floats;
    Rows scores = {set_in(job, memory, 3).data, SCORE_STRIDE};
    return (Workspace){
        .merged = set_in(job, memory, 0),
        .found = set_in(job, memory, 1),
        .queries = set_in(job, memory, 2),
        .scores = scores,
        .latent_scratch = row_of(scores, job->bundle_size),
    };
}

static void find_bundle(Bundle *bundle, const AttentionJob *job, int64_t index) {
    const Attention *op = job->op;
    int64_t s = 0;
    for (int64_t end = op->sequences.count; end - s > 1;) {
        int64_t middle = (s + end) / 2;
        if (job->first_bundles[middle] <= index) s = middle;
        else end = middle;
    }
    index -= job->first_bundles[s];
    int64_t tokens = length_of(op->sequences, s), queries = tokens * job->group;
    int64_t bundles_a_head = divide_up(queries, job->bundle_size), first = index % bundles_a_head * job->bundle_size;
    bundle->sequence = s;
    bundle->head = index / bundles_a_head;
    bundle->count = min(job->bundle_size, queries - first);
    for (int64_t r = 0; r < bundle->count; r++) {
        int64_t token = (first + r) / job->group, row = op->sequences.starts[s] + token;
        int64_t position = op->context_lengths[s] - tokens + token; // negative in a padding row
        bundle->rows[r] = row;
        bundle->heads[r] = bundle->head * job->group + (first + r) % job->group;
        bundle->newest[r] = op->ahead && position >= 0 ? position + op->ahead[row] : position;
        bundle->oldest[r] = op->window ? max(0, position - op->window + 1) : 0;
    }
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
    Context context = {&op->cache, blocks, bundle->head, length, divide_up(length, PAGE), job->is_non_temporal};

    const Workspace work = workspace_of(job, thread);
    float scale = op->scale * op->cache.key_scale;
    int64_t firsts[LARGEST_BUNDLE], lasts[LARGEST_BUNDLE];
    for (int64_t r = 0; r < bundle->count; r++) {
        firsts[r] = bundle->oldest[r] - start;
        lasts[r] = bundle->newest[r] - start;
        const float *query = head_of(op->q, bundle->rows[r], bundle->heads[r]);
        for (int64_t i = 0; i < size; i += LANES)
            store(row_of(work.queries, r) + i, load_some(query + i, size - i) * scale);
    }

    if (op->cache.type == INT16) {
        attend_to_codes(found, work.queries, bundle->count, context, firsts, lasts);
        return;
    }
    if (op->is_latent) score_latents(work.scores, work.queries, bundle->count, context, work.latent_scratch);
    else score(work.scores, work.queries, bundle->count, context);
    for (int64_t r = 0; r < bundle->count; r++)
        if (sees(bundle, r, segment))
            soften(partial_in(found, r), row_of(work.scores, r), context.pages * PAGE, firsts[r], lasts[r]);
    for (int64_t r = 0; r < bundle->count; r += PANEL_ROWS) {
        Rows sums = {partial_in(found, r)->sums, found.stride}, weights = {row_of(work.scores, r), SCORE_STRIDE};
        sum_values(sums, weights, min(PANEL_ROWS, bundle->count - r), op->value_dim, context);
    }
}

static void segment_task(const void *job_, int64_t index, int thread) {
    const AttentionJob *job = job_;
    Bundle bundle;
    find_bundle(&bundle, job, index / job->segments);
    attend(job, &bundle, index % job->segments, set_in(job, job->pieces, index), thread);
}

static void bundle_task(const void *job_, int64_t index, int thread) {
    const AttentionJob *job = job_;
    const Attention *op = job->op;
    Bundle bundle;
    find_bundle(&bundle, job, index);
    int64_t size = op->value_dim;
    Rows merged = workspace_of(job, thread).merged, found = workspace_of(job, thread).found;
    memset(merged.data, 0, bundle.count * merged.stride * sizeof(float));
    for (int64_t r = 0; op->sinks && r < bundle.count; r++) { // as if a token with a value of zero had been seen
        partial_in(merged, r)->largest = op->sinks[bundle.heads[r]];
        partial_in(merged, r)->total = 1;
    }
    for (int64_t segment = 0; segment * SEGMENT <= bundle.newest[bundle.count - 1]; segment++) {
        if (job->pieces) found = set_in(job, job->pieces, index * job->segments + segment);
        else attend(job, &bundle, segment, found, thread);
        for (int64_t r = 0; r < bundle.count; r++)
            if (sees(&bundle, r, segment)) merge(partial_in(merged, r), partial_in(found, r), size);
    }
    for (int64_t r = 0; r < bundle.count; r++) {
        const Partial *whole = partial_in(merged, r);
        float factor = bundle.newest[r] < 0 ? 0 : (float)op->cache.value_scale / whole->total;
        float *out = row_of(op->out, bundle.rows[r]) + bundle.heads[r] * size;
        for (int64_t i = 0; i < size; i += LANES) store_some(out + i, load(whole->sums + i) * factor, size - i);
    }
}

// A bundle reads as far as its last query sees.
static Fault check_ahead(const Attention *op, int64_t sequence) {
    int64_t end = op->sequences.starts[sequence + 1], furthest = 0;
    for (int64_t row = op->sequences.starts[sequence]; row < end; row++) {
        int64_t newest = row + op->ahead[row];
        if (newest < row || newest >= end) return "a token sees ahead to one that is not in its step";
        if (newest < furthest) return "a token sees less far ahead than the one before it";
        furthest = newest;
    }
    return NULL;
}

static Fault check_context(const Attention *op, int64_t sequence) {
    int64_t length = op->context_lengths[sequence];
    if (length != 0 && (length < length_of(op->sequences, sequence) || length > op->table_width * PAGE))
        return "a context length does not fit its queries and its block table";
    for (int64_t page = 0; page * PAGE < length; page++)
        if ((uint32_t)op->block_tables[sequence * op->table_stride + page] >= op->cache.blocks)
            return "a block is outside the cache";
    return op->ahead && length != 0 ? check_ahead(op, sequence) : NULL;
}

INLINE int64_t bundles_of(const AttentionJob *job, int64_t sequence) {
    return divide_up(length_of(job->op->sequences, sequence) * job->group, job->bundle_size) * job->op->cache.heads;
}

static Fault attention(Pool *pool, const Attention *op) {
    AttentionJob job = {.op = op, .group = op->heads / op->cache.heads};
    job.bundle_size = op->is_latent ? LATENT_BUNDLE : PANEL_ROWS;
    int64_t sequences = op->sequences.count, threads = pool_threads(pool), longest = 0, bundles = 0;
    Fault fault = check_sequences(op->sequences);
    for (int64_t s = 0; s < sequences && !fault; s++) {
        fault = check_context(op, s);
        longest = max(longest, op->context_lengths[s]);
        bundles += bundles_of(&job, s);
    }
    if (fault) return fault;

    // Several sequences may share pages, and so may several bundles of a head.
    const bool is_read_once = sequences == 1 && bundles == op->cache.heads;
    const int64_t seen = op->window ? min(op->window, longest) : longest;
    const int64_t bytes = 2 * seen * op->cache.heads * op->cache.head_dim * size_of(op->cache.type);
    job.is_non_temporal = op->may_be_non_temporal && is_read_once && outgrows_caches(bytes, threads);

    job.segments = divide_up(longest, SEGMENT);
    job.partial_floats = sizeof(Partial) / sizeof(float) + round_up(op->cache.head_dim, SWEEP);
    job.workspace_floats = workspace_floats(&job);
    int64_t pieces = job.segments > 1 && bundles < BUNDLES_A_THREAD * threads ? bundles * job.segments : 0;
    int64_t set_floats = job.bundle_size * job.partial_floats;
    if (pieces * set_floats * sizeof(float) > MOST_PIECE_BYTES) pieces = 0;
    int64_t floats = threads * job.workspace_floats + pieces * set_floats;
    job.workspaces = pool_scratch(pool, floats * sizeof(float) + sequences * sizeof(int64_t));
    if (!job.workspaces) return OUT_OF_MEMORY;
    job.pieces = pieces ? job.workspaces + threads * job.workspace_floats : NULL;
    job.first_bundles = (int64_t *)(job.workspaces + floats);
    for (int64_t s = 0, first = 0; s < sequences; first += bundles_of(&job, s++)) job.first_bundles[s] = first;

    pool_run(pool, segment_task, &job, pieces, SEGMENT * op->cache.head_dim);
    pool_run(pool, bundle_task, &job, bundles, (pieces ? job.segments : longest) * op->cache.head_dim);
    return NULL;
}
