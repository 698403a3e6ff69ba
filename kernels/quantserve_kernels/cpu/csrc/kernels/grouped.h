// Many matrices, each times the rows that chose it. Their tasks go to the pool as one job, whatever their formats.
#pragma once

#include "dense.h"
#include "quantized.h"
#include "routing.h"

// Consecutive outputs of matrix `index`. Of its two weights, one is empty.
typedef struct { int64_t index, first_output; const float *bias; QuantizedWeight quantized; DenseWeight dense; } Member;

typedef struct {
    const Member *members;
    int64_t count;
    Grouping grouping;
    Rows x, out;
    int64_t pairs_an_input;
} GroupedLinear;

// First each row's inputs are gathered, and rounded for a quantized member. Then they are multiplied.
typedef enum { GATHER, MULTIPLY, PHASES } Phase;

typedef struct {
    union { QuantizedJob quantized; DenseJob dense; } job;
    Task *tasks[PHASES];
    int64_t ends[PHASES]; // how many tasks this part and those before it have
} Part;

typedef struct { const Part *parts; int64_t count; Phase phase; } GroupedJob;

static void grouped_task(const void *job_, int64_t index, int thread) {
    const GroupedJob *job = job_;
    int64_t low = 0;
    for (int64_t high = job->count - 1; low < high;) {
        int64_t middle = (low + high) / 2;
        if (job->parts[middle].ends[job->phase] > index) high = middle;
        else low = middle + 1;
    }
    const Part *part = job->parts + low;
    part->tasks[job->phase](&part->job, index - (low ? part[-1].ends[job->phase] : 0), thread);
}

INLINE int64_t rows_of(const GroupedLinear *op, const Member *member) {
    return op->grouping.starts[member->index + 1] - op->grouping.starts[member->index];
}

INLINE int64_t gathered_bytes(const Member *member, int64_t rows) {
    if (member->quantized.tiles) return round_up(rounded_bytes(&member->quantized, rows), 64);
    return round_up(rows * member->dense.inputs * sizeof(float), 64);
}

static Part part_of(const GroupedLinear *op, const Member *member, void *inputs, int threads) {
    const int64_t rows = rows_of(op, member);
    const RowMap map = {op->grouping.pairs + op->grouping.starts[member->index], op->pairs_an_input};
    const Rows out = {op->out.data + member->first_output, op->out.stride};
    if (member->quantized.tiles) {
        const QuantizedLinear linear = {member->quantized, op->x, out, member->bias, rows};
        QuantizedJob job = quantized_job(linear, map, inputs, threads);
        return (Part){{.quantized = job}, {round_row, job.sum_tile ? tile_task : NULL}, {rows, quantized_tasks(&job)}};
    }
    DenseJob job = {{member->dense, op->x, out, member->bias, rows}, map, {inputs, member->dense.inputs}};
    return (Part){{.dense = job}, {gather_row, dense_task}, {rows, dense_tasks(&job)}};
}

static Fault grouped_linear(Pool *pool, const GroupedLinear *op) {
    const Member *end = op->members + op->count;
    int64_t chosen = 0, bytes = 0;
    for (const Member *member = op->members; member < end; member++) {
        if (member->index >= op->grouping.matrices) return "a matrix that the grouping does not count";
        if (rows_of(op, member) == 0) continue;
        chosen++;
        bytes += gathered_bytes(member, rows_of(op, member));
    }
    if (chosen == 0) return NULL;
    char *inputs = pool_scratch(pool, bytes + chosen * sizeof(Part));
    if (!inputs) return OUT_OF_MEMORY;

    Part *parts = (Part *)(inputs + bytes), *part = parts;
    for (const Member *member = op->members; member < end; member++) {
        if (rows_of(op, member) == 0) continue;
        *part = part_of(op, member, inputs, pool_threads(pool));
        if (!part->tasks[MULTIPLY]) return "no kernel for this weight";
        for (Phase phase = GATHER; part > parts && phase < PHASES; phase++) part->ends[phase] += part[-1].ends[phase];
        inputs += gathered_bytes(member, rows_of(op, member));
        part++;
    }
    const int64_t cost = max(op->members->quantized.inputs, op->members->dense.inputs);
    for (Phase phase = GATHER; phase < PHASES; phase++)
        pool_run(pool, grouped_task, &(GroupedJob){parts, chosen, phase}, part[-1].ends[phase], cost);
    return NULL;
}
