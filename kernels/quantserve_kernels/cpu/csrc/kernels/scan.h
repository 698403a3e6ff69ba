// Mamba-2's selective scan. A state's columns do not mix, so a task walks a sequence with a strip of one head's.
//
// A token's step reads the state where the last one left it, and writes it to its slot or else to scratch. A decode
// step therefore passes over its state once, in place.
#pragma once

#include "recurrent.h"

enum { SCAN_VECTORS = 5 }; // at most, in a strip: heads of 64 and of 80 both divide evenly

typedef struct {
    Rows xbc, dt, out;
    States states;
    const float *a_log, *dt_bias, *skip;
    int64_t groups, heads, state_size, head_dim;
} SelectiveScan;

// One token's step. `before`, `after`, x and `out` begin at the strip's first column.
typedef struct { Rows before, after; const float *x, *b, *c; float *out, size, decay, skip; int64_t depth; } ScanStep;

// Advance so many vectors of columns, of which `lanes` lanes count.
INLINE void scan_columns(const ScanStep step, int64_t first, int vectors, int64_t lanes) {
    Floats inputs[SCAN_VECTORS], sums[SCAN_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        Floats x = load_some(step.x + first + v * LANES, lanes);
        inputs[v] = x * step.size;
        sums[v] = x * step.skip;
    }
    for (int64_t n = 0; n < step.depth; n++) {
        const Floats b = splat(step.b[n]), c = splat(step.c[n]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            Floats state = load_some(row_of(step.before, n) + first + v * LANES, lanes);
            state = multiply_add(inputs[v], b, state * step.decay);
            store_some(row_of(step.after, n) + first + v * LANES, state, lanes);
            sums[v] = multiply_add(state, c, sums[v]);
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) store_some(step.out + first + v * LANES, sums[v], lanes);
}

static void scan_strip(const ScanStep *step, int64_t columns) {
    switch (columns / LANES) {
    case 0: break;
    case 1: scan_columns(*step, 0, 1, LANES); break;
    case 2: scan_columns(*step, 0, 2, LANES); break;
    case 3: scan_columns(*step, 0, 3, LANES); break;
    case 4: scan_columns(*step, 0, 4, LANES); break;
    default: scan_columns(*step, 0, SCAN_VECTORS, LANES);
    }
    if (columns % LANES) scan_columns(*step, columns / LANES * LANES, 1, columns % LANES);
}

INLINE int64_t strips_of(const SelectiveScan *op) { return divide_up(op->head_dim, SCAN_VECTORS * LANES); }
INLINE int64_t strip_width(const SelectiveScan *op) { return round_up(divide_up(op->head_dim, strips_of(op)), LANES); }

INLINE Rows stored_strip(const SelectiveScan *op, int64_t slot, int64_t head, int64_t first) {
    return (Rows){op->states.data + (slot * op->heads + head) * op->state_size * op->head_dim + first, op->head_dim};
}

static void scan_task(const void *job_, int64_t index, int thread) {
    const RecurrentJob *job = job_;
    const SelectiveScan *op = job->op;
    const States *states = &op->states;
    const int64_t strips = strips_of(op), width = strip_width(op), first = index % strips * width;
    const int64_t head = index / strips % op->heads, s = index / strips / op->heads;
    const int64_t group = head / (op->heads / op->groups);
    const Rows scratch = {job->scratch + thread * job->scratch_floats, width};
    const float rate = expf(op->a_log[head]);

    ScanStep step = {.before = scratch, .skip = op->skip[head], .depth = op->state_size};
    if (states->reads[s] >= 0) step.before = stored_strip(op, states->reads[s], head, first);
    else memset(scratch.data, 0, op->state_size * width * sizeof(float));

    for (int64_t row = states->sequences.starts[s]; row < states->sequences.starts[s + 1]; row++) {
        const float *xbc = row_of(op->xbc, row);
        step.x = xbc + head * op->head_dim + first;
        step.b = xbc + op->heads * op->head_dim + group * op->state_size;
        step.c = step.b + op->groups * op->state_size;
        step.out = row_of(op->out, row) + head * op->head_dim + first;
        step.size = softplus(row_of(op->dt, row)[head] + op->dt_bias[head]);
        step.decay = rate * step.size > 60 ? 0 : expf(-rate * step.size); // subnormal products are very slow
        step.after = states->writes[row] >= 0 ? stored_strip(op, states->writes[row], head, first) : scratch;
        scan_strip(&step, min(width, op->head_dim - first));
        step.before = step.after;
    }
}

static Fault selective_scan(Pool *pool, const SelectiveScan *op) {
    RecurrentJob job = {.op = op, .scratch_floats = op->state_size * strip_width(op)};
    return run_recurrence(pool, scan_task, job, &op->states, op->heads * strips_of(op));
}
