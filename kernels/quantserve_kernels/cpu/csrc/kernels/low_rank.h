// LoRA, as low_rank.py describes it. The rows are sorted by slot, so that an adapter is read from memory once.
#pragma once

#include "dense.h"

enum {
    LOW_RANK_PIECE = 4096,        // outputs of one task. Each repeats the product with `down`, which is far smaller
    CHAINS = LANES == 16 ? 2 : 1, // of sums for each row, so that few rows do not wait on each multiply-add
    OUTPUTS_AHEAD = 128,          // another core may have written them
};

typedef struct { int64_t rank, down, up, affine, lookup; } Entry;

typedef struct {
    const char *pool;
    int64_t type;
    const Entry *entries;
    int64_t slots, slot_stride, segments;
    const int32_t *starts;
    int64_t widest, most_rank;
} LowRank;

typedef struct { LowRank layer; Rows x, out; const int32_t *slots; int64_t rows, inputs; } AddLowRank;

// Rows that have one slot.
typedef struct { int32_t slot, count, rows[PANEL_ROWS]; } SlotRows;

typedef struct { AddLowRank op; const SlotRows *groups; int64_t pieces; Rows inner; } LowRankJob;

INLINE const Entry *entry_of(const LowRank *layer, int64_t slot, int64_t segment) {
    return layer->entries + slot * layer->slot_stride + segment;
}

INLINE const char *in_pool(const LowRank *layer, int64_t offset) { return layer->pool + offset * size_of(layer->type); }

// An adapter's matrices follow one another in its slot, and a decode step reads each of them once.
INLINE void prefetch_adapter(const char *at) {
    prefetch_to_l2(at + 4 * L2_AHEAD);
    prefetch_to_l1(at + 2 * L1_AHEAD);
}

// inner[rows, PANEL] = x[rows, depth] @ one panel. Input k adds to chain k % CHAINS, however many the rows are.
INLINE void multiply_down(Rows inner, const float *const x[], int rows, const char *panel, Type type, int64_t depth) {
    Floats sums[CHAINS][PANEL_ROWS][PANEL_VECTORS] = {0};
    for (int64_t k = 0; k < depth; k += CHAINS)
        UNROLLED for (int c = 0; c < CHAINS; c++, panel += PANEL * size_of(type)) {
            if (c > 0 && k + c == depth) break;
            if (c * PANEL * size_of(type) % LINE_BYTES == 0) prefetch_adapter(panel);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                const Floats weights = load_as(type, panel + v * LANES * size_of(type));
                UNROLLED for (int r = 0; r < rows; r++)
                    sums[c][r][v] = multiply_add(splat(x[r][k + c]), weights, sums[c][r][v]);
            }
        }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            UNROLLED for (int c = 1; c < CHAINS; c++) sums[0][r][v] += sums[c][r][v];
            store(row_of(inner, r) + v * LANES, sums[0][r][v]);
        }
}

// Add x[rows, rank] @ up to two vectors of outputs from `n` on, of which `count` exist.
INLINE void add_up(float *const out[], const float *const x[], int rows, const char *up, Type type, int64_t rank,
                   int64_t n, int64_t count) {
    const int64_t size = size_of(type), counts[2] = {count, max(0, count - LANES)};
    const char *columns[2], *ahead = up + n * rank * size;
    Floats sums[PANEL_ROWS][2];
    UNROLLED for (int v = 0; v < 2; v++) {
        const uint64_t first = counts[v] ? n + v * LANES : n;
        columns[v] = up + (first / PANEL * PANEL * rank + first % PANEL) * size;
        UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = splat(0);
    }
    for (int64_t j = 0; j < rank; j++, ahead += 2 * LANES * size) {
        prefetch_adapter(ahead);
        UNROLLED for (int v = 0; v < 2; v++) {
            const Floats weights = load_as(type, columns[v] + j * PANEL * size);
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = multiply_add(splat(x[r][j]), weights, sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) {
            float *to = out[r] + n + v * LANES;
            __builtin_prefetch(to + OUTPUTS_AHEAD, 1);
            store_some(to, load_some(to, counts[v]) + sums[r][v], counts[v]);
        }
}

// Outputs `first` to `end` of one segment, for the rows of one slot. `out` points to the segment's first output.
typedef struct {
    const LowRank *layer;
    Entry entry;
    const float *x[PANEL_ROWS];
    float *out[PANEL_ROWS];
    Rows inner;
    int64_t inputs, first, end;
} Update;

INLINE void add_product_as(Update update, Type type, int rows) {
    const Entry entry = update.entry;
    if (entry.down >= 0) {
        for (int64_t j = 0; j < entry.rank; j += PANEL) {
            const Rows inner = {update.inner.data + j, update.inner.stride};
            multiply_down(inner, update.x, rows, in_pool(update.layer, entry.down + j * update.inputs), type, update.inputs);
        }
        UNROLLED for (int r = 0; r < rows; r++) update.x[r] = row_of(update.inner, r);
    }
    const char *up = in_pool(update.layer, entry.up);
    int64_t n = update.first;
    for (; n + 2 * LANES <= update.end; n += 2 * LANES) add_up(update.out, update.x, rows, up, type, entry.rank, n, 2 * LANES);
    for (int r = 0; n < update.end && r < rows; r++)
        add_up(update.out + r, update.x + r, 1, up, type, entry.rank, n, update.end - n);
}

INLINE void add_product_of(const Update *update, Type type, int64_t rows) {
    UNROLLED for (int known = 1; known <= PANEL_ROWS; known++)
        if (rows == known) add_product_as(*update, type, known);
}

static void add_product(const Update *update, int64_t rows) {
    switch (update->layer->type) {
    case BFLOAT16: add_product_of(update, BFLOAT16, rows); break;
    case FLOAT16: add_product_of(update, FLOAT16, rows); break;
    default: add_product_of(update, FLOAT32, rows);
    }
}

static void apply_affine(const Update *update, float *out, int64_t width) {
    const LowRank *layer = update->layer;
    for (int64_t n = update->first, left = update->end - n; left > 0; n += LANES, left -= LANES) {
        const Floats gain = load_some_as(layer->type, in_pool(layer, update->entry.affine + n), left);
        const Floats shift = load_some_as(layer->type, in_pool(layer, update->entry.affine + width + n), left);
        const Floats before = load_some(out + n, left);
        store_some(out + n, multiply_add(gain, before, before) + shift, left);
    }
}

static void low_rank_task(const void *job_, int64_t index, int thread) {
    const LowRankJob *job = job_;
    const AddLowRank *op = &job->op;
    const LowRank *layer = &op->layer;
    const int64_t piece = index % job->pieces, segment = index / job->pieces % layer->segments;
    const SlotRows *group = &job->groups[index / job->pieces / layer->segments];
    const int64_t start = layer->starts[segment], width = layer->starts[segment + 1] - start;
    Update update = {
        .layer = layer,
        .entry = *entry_of(layer, group->slot, segment),
        .inner = {job->inner.data + thread * PANEL_ROWS * job->inner.stride, job->inner.stride},
        .inputs = op->inputs,
        .first = piece * LOW_RANK_PIECE,
        .end = min(width, (piece + 1) * LOW_RANK_PIECE),
    };
    if (update.first >= width) return;
    for (int r = 0; r < group->count; r++) {
        update.x[r] = row_of(op->x, group->rows[r]);
        update.out[r] = row_of(op->out, group->rows[r]) + start;
        if (update.entry.affine >= 0) apply_affine(&update, update.out[r], width);
    }
    if (update.entry.rank) add_product(&update, group->count);
}

INLINE bool changes_layer(const LowRank *layer, int64_t slot) {
    for (int64_t segment = 0; segment < layer->segments; segment++)
        if (entry_of(layer, slot, segment)->rank || entry_of(layer, slot, segment)->affine >= 0) return true;
    return false;
}

// Returns how many groups it wrote.
INLINE int64_t group_by_slot(SlotRows *groups, const AddLowRank *op) {
    int64_t count = 0;
    for (int32_t slot = 0; slot < op->layer.slots; slot++) {
        if (!changes_layer(&op->layer, slot)) continue;
        SlotRows *open = NULL;
        for (int32_t row = 0; row < op->rows; row++) {
            if (op->slots[row] != slot) continue;
            if (!open || open->count == PANEL_ROWS) *(open = &groups[count++]) = (SlotRows){.slot = slot};
            open->rows[open->count++] = row;
        }
    }
    return count;
}

static Fault add_low_rank(Pool *pool, const AddLowRank *op) {
    const LowRank *layer = &op->layer;
    LowRankJob job = {.op = *op, .pieces = divide_up(layer->widest, LOW_RANK_PIECE)};
    job.inner.stride = round_up(layer->most_rank, PANEL);
    const int64_t floats = pool_threads(pool) * PANEL_ROWS * job.inner.stride;
    job.inner.data = pool_scratch(pool, floats * sizeof(float) + op->rows * sizeof(SlotRows));
    if (!job.inner.data) return OUT_OF_MEMORY;
    SlotRows *groups = (SlotRows *)(job.inner.data + floats);
    job.groups = groups;
    const int64_t tasks = group_by_slot(groups, op) * layer->segments * job.pieces;
    pool_run(pool, low_rank_task, &job, tasks, 4 * (op->inputs + min(layer->widest, LOW_RANK_PIECE)));
    return NULL;
}

INLINE bool is_in_use(const AddLowRank *op, int32_t slot) {
    for (int64_t row = 0; row < op->rows; row++)
        if (op->slots[row] == slot) return true;
    return false;
}

// A batch's adapters can be as large as the layer. Its matmul has bandwidth to spare, and fetches them meanwhile.
static void foresee_low_rank(Upcoming *upcoming, const AddLowRank *op) {
    const LowRank *layer = &op->layer;
    for (int32_t slot = 0; slot < layer->slots; slot++) {
        if (!is_in_use(op, slot)) continue;
        for (int64_t segment = 0; segment < layer->segments && upcoming->count < MOST_SPANS; segment++) {
            const Entry *entry = entry_of(layer, slot, segment);
            if (entry->down < 0) continue;
            const int64_t end = entry->up + entry->rank * (layer->starts[segment + 1] - layer->starts[segment]);
            const Span span = {in_pool(layer, entry->down), (end - entry->down) * size_of(layer->type)};
            upcoming->spans[upcoming->count++] = span;
        }
    }
}

typedef struct { LowRank layer; const int32_t *ids; Rows out; const int32_t *slots; int64_t rows; } LookUpLowRank;

static Fault look_up_low_rank(Pool *pool, const LookUpLowRank *op) {
    const LowRank *layer = &op->layer;
    for (int64_t row = 0; row < op->rows; row++) {
        if (op->slots[row] < 0) continue;
        const Entry *entry = entry_of(layer, op->slots[row], 0);
        for (int64_t j = 0, left = entry->rank; entry->lookup >= 0 && left > 0; j += LANES, left -= LANES) {
            const char *from = in_pool(layer, entry->lookup + op->ids[row] * entry->rank + j);
            store_some(row_of(op->out, row) + j, load_some_as(layer->type, from, left), left);
        }
    }
    return NULL;
}
