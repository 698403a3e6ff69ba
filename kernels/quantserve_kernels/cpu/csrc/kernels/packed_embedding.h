// Rows of a packed weight, as floats: a quantized embedding stays packed, and a tied head shares it.
#pragma once

#include "groups.h"
#include "hadamard.h"

typedef struct {
    QuantizedWeight weight;
    Rows out;
    const int32_t *ids;
    int64_t first_id, rows, columns;
} EmbedPacked;

static void embed_packed_row(const void *job, int64_t row, int thread) {
    const EmbedPacked *op = job;
    const QuantizedWeight *w = &op->weight;
    const int64_t id = op->ids[row] - op->first_id;
    float *out = row_of(op->out, row);
    if (id < 0 || id >= w->outputs) {
        memset(out, 0, op->columns * sizeof *out);
        return;
    }
    const Tile tile = tile_of(w, id / TILE);
    const Ints table = table_of(w);
    const float scale = w->scale * (w->row_scale ? w->row_scale[id] : 1);
    for (int64_t k = 0; k < w->inputs; k += w->block) {
        float block[LARGEST_BLOCK] = {0};
        for (int64_t i = 0, group = k / w->group_size; i < w->block; i++) {
            Floats weights[2];
            dequantize_input(weights, w, &tile, k + i, group, w->coding, w->origin, table);
            block[i] = weights[id % TILE / LANES][id % LANES] * scale;
        }
        if (w->is_mixed) mix_runs(block, LARGEST_BLOCK, LARGEST_BLOCK); // twice mixed is as it was, but for `scale`
        for (int64_t i = 0; i < w->block; i++) {
            const int64_t column = w->columns ? w->columns[k + i] : k + i;
            if (column >= 0) out[column] = block[i];
        }
    }
}

static Fault embed_packed(Pool *pool, const EmbedPacked *op) {
    pool_run(pool, embed_packed_row, op, op->rows, op->columns * 8);
    return NULL;
}
