// LoRA, as low_rank.py describes it. The rows are sorted by slot, so that an adapter is read from memory once.
#pragma once

#include "dense.h"

enum { LOW_RANK_PIECE = 4096 }; // outputs of one task. Each repeats the product with `down`, which is far smaller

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

typedef struct { AddLowRank op; const SlotRows *groups; int64_t pieces; float *scratch; int64_t scratch_floats; } LowRankJob;

INLINE const Entry *entry_of(const LowRank *layer, int64_t slot, int64_t segment) {
    return layer->entries + slot * layer->slot_stride + segment;
}

INLINE const char *in_pool(const LowRank *layer, int64_t offset) { return layer->pool + offset * size_of(layer->type); }

INLINE void multiply_one_panel_of(const Product *product, Type type, int64_t rows) {
    UNROLLED for (int known = 1; known <= PANEL_ROWS; known++)
        if (rows == known) multiply_some_panels(product, type, known, 0, 1);
}

// Most ranks fit one panel, which `multiply_panels` would compute four times over.
static void multiply_one_panel(const Product *product, Type type, int64_t rows) {
    if (type == FLOAT16) multiply_one_panel_of(product, FLOAT16, rows);
    else multiply_panels(product, type, rows);
}

// out[rows, SWEEP] = x @ a matrix's outputs from `first` on, of which it has `left`.
INLINE void multiply_sweep(Rows out, Rows x, int64_t rows, const LowRank *layer, int64_t matrix, int64_t depth,
                           int64_t first, int64_t left) {
    Product product = {.out = out, .x = x, .stride = PANEL, .depth = depth, .count = divide_up(min(left, SWEEP), PANEL)};
    for (int i = 0; i < PANELS; i++) {
        product.panels[i] = in_pool(layer, matrix + (first + min(i, product.count - 1) * PANEL) * depth);
        product.next[i] = product.panels[i] + 2 * L2_AHEAD;
    }
    if (product.count == 1) multiply_one_panel(&product, layer->type, rows);
    else multiply_panels(&product, layer->type, rows);
}

// `n` counts from the segment's first output.
INLINE void add_to_outputs(float *out, const float *sums, const LowRank *layer, const Entry *entry, int64_t n,
                           int64_t width) {
    for (const int64_t end = min(n + SWEEP, width); n < end; n += LANES, sums += LANES) {
        Floats total = load_some(out + n, end - n);
        if (entry->affine >= 0) {
            const Floats gain = load_some_as(layer->type, in_pool(layer, entry->affine + n), end - n);
            const Floats shift = load_some_as(layer->type, in_pool(layer, entry->affine + width + n), end - n);
            total = multiply_add(gain, total, total) + shift;
        }
        store_some(out + n, entry->rank ? total + load(sums) : total, end - n);
    }
}

static void low_rank_task(const void *job_, int64_t index, int thread) {
    const LowRankJob *job = job_;
    const AddLowRank *op = &job->op;
    const LowRank *layer = &op->layer;
    const int64_t piece = index % job->pieces, segment = index / job->pieces % layer->segments;
    const SlotRows group = job->groups[index / job->pieces / layer->segments];
    const Entry entry = *entry_of(layer, group.slot, segment);
    const int64_t start = layer->starts[segment], width = layer->starts[segment + 1] - start;
    if (piece * LOW_RANK_PIECE >= width || (entry.rank == 0 && entry.affine < 0)) return;

    Rows x = {job->scratch + thread * job->scratch_floats, op->inputs};
    for (int r = 0; entry.rank && r < group.count; r++)
        memcpy(row_of(x, r), row_of(op->x, group.rows[r]), op->inputs * sizeof(float));
    if (entry.down >= 0) {
        const Rows inner = {row_of(x, PANEL_ROWS), round_up(layer->most_rank, SWEEP)};
        for (int64_t j = 0; j < entry.rank; j += SWEEP)
            multiply_sweep((Rows){inner.data + j, inner.stride}, x, group.count, layer, entry.down, op->inputs, j,
                           entry.rank - j);
        x = inner;
    }
    float sums[PANEL_ROWS][SWEEP];
    for (int64_t n = piece * LOW_RANK_PIECE; n < min(width, (piece + 1) * LOW_RANK_PIECE); n += SWEEP) {
        if (entry.rank) multiply_sweep((Rows){sums[0], SWEEP}, x, group.count, layer, entry.up, entry.rank, n, width - n);
        for (int r = 0; r < group.count; r++)
            add_to_outputs(row_of(op->out, group.rows[r]) + start, sums[r], layer, &entry, n, width);
    }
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
    job.scratch_floats = round_up(PANEL_ROWS * (op->inputs + round_up(layer->most_rank, SWEEP)), PANEL);
    const int64_t floats = pool_threads(pool) * job.scratch_floats;
    job.scratch = pool_scratch(pool, floats * sizeof(float) + op->rows * sizeof(SlotRows));
    if (!job.scratch) return OUT_OF_MEMORY;
    SlotRows *groups = (SlotRows *)(job.scratch + floats);
    job.groups = groups;
    const int64_t tasks = group_by_slot(groups, op) * layer->segments * job.pieces;
    pool_run(pool, low_rank_task, &job, tasks, 4 * (op->inputs + min(layer->widest, LOW_RANK_PIECE)));
    return NULL;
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
