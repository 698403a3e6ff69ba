// The causal convolution and the gated delta rule. A task copies its share of a sequence's state, and walks the
// tokens in order.
#pragma once

#include "sequences.h"

typedef struct { Sequences sequences; float *data; int64_t slots; const int32_t *reads, *writes; } States;

static Fault check_states(const States *states) {
    bool inside = true;
    for (int64_t s = 0; s < states->sequences.count; s++) inside &= states->reads[s] < states->slots;
    for (int64_t row = 0; row < states->sequences.rows; row++) inside &= states->writes[row] < states->slots;
    return inside ? check_sequences(states->sequences) : "a state slot does not exist";
}

typedef struct { const void *op; float *scratch; int64_t scratch_floats; } RecurrentJob;

static Fault run_recurrence(Pool *pool, Task *task, RecurrentJob job, const States *states, int64_t tasks_a_sequence) {
    Fault fault = check_states(states);
    if (fault) return fault;
    job.scratch_floats = round_up(job.scratch_floats, 16);
    job.scratch = pool_scratch(pool, pool_threads(pool) * job.scratch_floats * sizeof(float));
    if (!job.scratch) return OUT_OF_MEMORY;
    pool_run(pool, task, &job, states->sequences.count * tasks_a_sequence, job.scratch_floats);
    return NULL;
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// ---- The causal convolution

enum { CHANNELS_A_TASK = 128 };

// `bias` may be absent.
typedef struct { Rows x, out; States states; const float *weight, *bias; int64_t channels, width; } CausalConv;

static void conv_task(const void *job_, int64_t index, int thread) {
    const RecurrentJob *job = job_;
    const CausalConv *op = job->op;
    const States *states = &op->states;
    int64_t tasks = divide_up(op->channels, CHANNELS_A_TASK);
    int64_t s = index / tasks, first = index % tasks * CHANNELS_A_TASK;
    int64_t count = min(CHANNELS_A_TASK, op->channels - first), kept = op->width - 1, bytes = count * sizeof(float);
    float(*window)[CHANNELS_A_TASK] = (void *)(job->scratch + thread * job->scratch_floats);
    float(*taps)[CHANNELS_A_TASK] = window + op->width;
    float *bias = taps[op->width];

    memset(window, 0, job->scratch_floats * sizeof(float));
    if (op->bias) memcpy(bias, op->bias + first, bytes);
    for (int64_t w = 0; w < op->width; w++)
        for (int64_t c = 0; c < count; c++) taps[w][c] = op->weight[(first + c) * op->width + w];
    for (int64_t w = 0; states->reads[s] >= 0 && w < kept; w++)
        memcpy(window[w], states->data + (states->reads[s] * kept + w) * op->channels + first, bytes);

    for (int64_t row = states->sequences.starts[s]; row < states->sequences.starts[s + 1]; row++) {
        memcpy(window[kept], row_of(op->x, row) + first, bytes);
        for (int64_t c = 0; c < count; c += LANES) {
            Floats sum = load(bias + c);
            for (int64_t w = 0; w < op->width; w++) sum = multiply_add(load(&window[w][c]), load(&taps[w][c]), sum);
            store_some(row_of(op->out, row) + first + c, sum * sigmoid(sum), count - c);
        }
        memmove(window, window + 1, kept * sizeof window[0]);
        for (int64_t w = 0; states->writes[row] >= 0 && w < kept; w++)
            memcpy(states->data + (states->writes[row] * kept + w) * op->channels + first, window[w], bytes);
    }
}

static Fault causal_conv(Pool *pool, const CausalConv *op) {
    RecurrentJob job = {.op = op, .scratch_floats = (2 * op->width + 1) * CHANNELS_A_TASK};
    return run_recurrence(pool, conv_task, job, &op->states, divide_up(op->channels, CHANNELS_A_TASK));
}

// ---- The gated delta rule

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    Rows qkv, a, b, out;
    States states;
    const float *a_log, *dt_bias;
    int64_t key_heads, heads, key_dim, value_dim;
} GatedDelta;

// One token's step. The norms of q and k are folded into the factors.
typedef struct { const float *q, *k, *v; float decay, beta, q_factor, k_factor; } DeltaStep;

static DeltaStep delta_step(const GatedDelta *op, int64_t row, int64_t head) {
    const float *qkv = row_of(op->qkv, row), *q = qkv + head / (op->heads / op->key_heads) * op->key_dim;
    const float *k = q + op->key_heads * op->key_dim;
    float rate = row_of(op->a, row)[head] + op->dt_bias[head];
    return (DeltaStep){
        .q = q,
        .k = k,
        .v = qkv + 2 * op->key_heads * op->key_dim + head * op->value_dim,
        .decay = expf(-expf(op->a_log[head]) * softplus(rate)),
        .beta = 1 / (1 + expf(-row_of(op->b, row)[head])),
        .q_factor = 1 / sqrtf((sum_of_squares(q, op->key_dim) + 1e-6f) * op->key_dim),
        .k_factor = 1 / sqrtf(sum_of_squares(k, op->key_dim) + 1e-6f),
    };
}

// The state's columns do not mix, so a task has a strip of them that stays in L1 for the whole sequence.
static void delta_task(const void *job_, int64_t index, int thread) {
    const RecurrentJob *job = job_;
    const GatedDelta *op = job->op;
    const States *states = &op->states;
    int64_t strips = divide_up(op->value_dim, STRIP), first = index % strips * STRIP;
    int64_t head = index / strips % op->heads, s = index / strips / op->heads, depth = op->key_dim;
    int64_t bytes = min(STRIP, op->value_dim - first) * sizeof(float), slot_size = op->heads * depth * op->value_dim;
    float *stored = states->data + head * depth * op->value_dim + first;
    Floats(*state)[STRIP_VECTORS] = (void *)(job->scratch + thread * job->scratch_floats);

    memset(state, 0, depth * sizeof state[0]);
    for (int64_t i = 0; states->reads[s] >= 0 && i < depth; i++)
        memcpy(state[i], stored + states->reads[s] * slot_size + i * op->value_dim, bytes);

    for (int64_t row = states->sequences.starts[s]; row < states->sequences.starts[s + 1]; row++) {
        const DeltaStep step = delta_step(op, row, head);
        Floats recalled[STRIP_VECTORS] = {0}, value[STRIP_VECTORS] = {0}, change[STRIP_VECTORS];
        Floats sums[STRIP_VECTORS] = {0}, out[STRIP_VECTORS];
        memcpy(value, step.v + first, bytes);
        for (int64_t i = 0; i < depth; i++)
            for (int v = 0; v < STRIP_VECTORS; v++)
                recalled[v] = multiply_add(state[i][v], splat(step.k[i]), recalled[v]);
        for (int v = 0; v < STRIP_VECTORS; v++)
            change[v] = (value[v] - recalled[v] * (step.decay * step.k_factor)) * (step.beta * step.k_factor);
        for (int64_t i = 0; i < depth; i++)
            for (int v = 0; v < STRIP_VECTORS; v++) {
                state[i][v] = multiply_add(change[v], splat(step.k[i]), state[i][v] * step.decay);
                sums[v] = multiply_add(state[i][v], splat(step.q[i]), sums[v]);
            }
        for (int v = 0; v < STRIP_VECTORS; v++) out[v] = sums[v] * step.q_factor;
        memcpy(row_of(op->out, row) + head * op->value_dim + first, out, bytes);
        for (int64_t i = 0; states->writes[row] >= 0 && i < depth; i++)
            memcpy(stored + states->writes[row] * slot_size + i * op->value_dim, state[i], bytes);
    }
}

static Fault gated_delta(Pool *pool, const GatedDelta *op) {
    RecurrentJob job = {.op = op, .scratch_floats = op->key_dim * STRIP};
    return run_recurrence(pool, delta_task, job, &op->states, op->heads * divide_up(op->value_dim, STRIP));
}
