// Choose each token's experts, sort the choices by expert, and add up what the experts gave.
#pragma once

#include <float.h>

#include "activation.h"

typedef enum { SOFTMAX_SCORES, SIGMOID_SCORES } Scoring;

typedef struct { int32_t *experts; float *weights; int64_t rows, top_k; } Choices;

// `bias`, `scales` and `live` may be absent.
typedef struct {
    Rows logits;
    const float *bias, *scales;
    const int32_t *live;
    Choices choices;
    int64_t experts, scoring, normalizes, groups, top_groups;
    double scale;
} Route;

typedef struct { const Route *op; float *scratch; int64_t scratch_floats; } RouteJob;

static void score_experts(float *scores, const float *logits, int64_t count, Scoring scoring) {
    float largest = -INFINITY, sum = 0;
    for (int64_t e = 0; e < count; e++) largest = logits[e] > largest ? logits[e] : largest;
    for (int64_t e = 0; e < count; e += LANES) {
        Floats some = load_some(logits + e, count - e);
        store_some(scores + e, scoring == SOFTMAX_SCORES ? exponential(some - largest) : sigmoid(some), count - e);
    }
    if (scoring != SOFTMAX_SCORES) return;
    for (int64_t e = 0; e < count; e++) sum += scores[e];
    for (int64_t e = 0; e < count; e++) scores[e] /= sum;
}

// Ranks are finite or +infinity until they are struck out, so that no index is taken twice.
INLINE float rank_of(float value) { return value != value ? INFINITY : value < -FLT_MAX ? -FLT_MAX : value; }

// The index of the highest rank, which is then struck out.
static int64_t take_best(float *ranks, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++) best = ranks[i] > ranks[best] ? i : best;
    ranks[best] = -INFINITY;
    return best;
}

static float sum_of_best_two(const float *ranks, int64_t count) {
    float first = -INFINITY, second = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        if (ranks[i] > first) second = first, first = ranks[i];
        else if (ranks[i] > second) second = ranks[i];
    }
    return first + second;
}

static void keep_best_groups(const Route *op, float *ranks, float *group_ranks) {
    int64_t size = op->experts / op->groups;
    for (int64_t g = 0; g < op->groups; g++) group_ranks[g] = rank_of(sum_of_best_two(ranks + g * size, size));
    for (int64_t kept = 0; kept < op->top_groups; kept++) take_best(group_ranks, op->groups);
    for (int64_t e = 0; e < op->experts; e++)
        if (group_ranks[e / size] != -INFINITY) ranks[e] = -INFINITY;
}

static void route_row(const void *job_, int64_t row, int thread) {
    const RouteJob *job = job_;
    const Route *op = job->op;
    const int64_t top_k = op->choices.top_k;
    float *scores = job->scratch + thread * job->scratch_floats, *ranks = scores + op->experts;
    score_experts(scores, row_of(op->logits, row), op->experts, op->scoring);
    for (int64_t e = 0; e < op->experts; e++) ranks[e] = rank_of(scores[e] + (op->bias ? op->bias[e] : 0));
    if (op->top_groups < op->groups) keep_best_groups(op, ranks, ranks + op->experts);

    int32_t *experts = op->choices.experts + row * top_k;
    float *weights = op->choices.weights + row * top_k, sum = 0;
    for (int64_t j = 0; j < top_k; j++) {
        experts[j] = take_best(ranks, op->experts);
        sum += weights[j] = scores[experts[j]];
    }
    for (int64_t j = 0; j < top_k; j++) {
        if (op->normalizes) weights[j] /= sum + 1e-20f;
        if (op->scales) weights[j] *= op->scales[experts[j]];
        weights[j] *= (float)op->scale;
        if (op->live && !op->live[row]) experts[j] = -1;
    }
}

static Fault route(Pool *pool, const Route *op) {
    if (op->groups < 1 || op->experts % op->groups || op->top_groups > op->groups) return "experts do not form groups";
    if (op->choices.top_k > op->experts / op->groups * op->top_groups) return "too few experts to choose from";
    RouteJob job = {.op = op, .scratch_floats = round_up(2 * op->experts + op->groups, 16)};
    if (!(job.scratch = pool_scratch(pool, pool_threads(pool) * job.scratch_floats * sizeof(float))))
        return OUT_OF_MEMORY;
    pool_run(pool, route_row, &job, op->choices.rows, 2 * op->experts * op->choices.top_k);
    return NULL;
}

// The pairs that chose matrix m are pairs[starts[m]] up to pairs[starts[m + 1]].
typedef struct { int32_t *pairs, *starts; int64_t count, matrices; } Grouping;

// `totals` may be absent.
typedef struct { Grouping grouping; const int32_t *chosen; int64_t *totals; } GroupChoices;

// A counting sort. Each start first marks its matrix's end, and moves back as the pairs are placed.
static Fault group_choices(Pool *pool, const GroupChoices *op) {
    const Grouping to = op->grouping;
    memset(to.starts, 0, (to.matrices + 1) * sizeof *to.starts);
    for (int64_t pair = 0; pair < to.count; pair++) {
        if (op->chosen[pair] >= to.matrices) return "a choice of a matrix that does not exist";
        if (op->chosen[pair] >= 0) to.starts[op->chosen[pair]]++;
    }
    for (int64_t m = 0; m < to.matrices; m++) {
        if (op->totals) op->totals[m] += to.starts[m];
        if (m) to.starts[m] += to.starts[m - 1];
    }
    to.starts[to.matrices] = to.starts[to.matrices - 1];
    for (int64_t pair = to.count - 1; pair >= 0; pair--)
        if (op->chosen[pair] >= 0) to.pairs[--to.starts[op->chosen[pair]]] = pair;
    return NULL;
}

// `shared` and `shared_gate` may be absent.
typedef struct { Rows x, shared, shared_gate, out; Choices choices; int64_t columns, first_held, end_held; } Combine;

static void combine_task(const void *job, int64_t index, int thread) {
    const Combine op = *(const Combine *)job;
    const Piece piece = piece_at(index, op.columns);
    const Floats gate = op.shared_gate.data ? sigmoid(splat(*row_of(op.shared_gate, piece.row))) : splat(1);
    for (int64_t i = piece.first; i < piece.end; i += LANES) {
        int64_t count = piece.end - i;
        Floats sum = {0};
        for (int64_t pair = piece.row * op.choices.top_k; pair < (piece.row + 1) * op.choices.top_k; pair++)
            if (op.choices.experts[pair] >= op.first_held && op.choices.experts[pair] < op.end_held)
                sum = multiply_add(load_some(row_of(op.x, pair) + i, count), splat(op.choices.weights[pair]), sum);
        if (op.shared.data) sum = multiply_add(load_some(row_of(op.shared, piece.row) + i, count), gate, sum);
        store_some(row_of(op.out, piece.row) + i, sum, count);
    }
}

static Fault combine(Pool *pool, const Combine *op) {
    int64_t tasks = op->choices.rows * divide_up(op->columns, COLUMNS_A_TASK);
    pool_run(pool, combine_task, op, tasks, op->choices.top_k * min(op->columns, COLUMNS_A_TASK) / 2);
    return NULL;
}
