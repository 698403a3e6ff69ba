// Rearrange row-major weights, once, into the layouts that quantized.h and dense.h describe.
#pragma once

#include "dense.h"
#include "quantized.h"

typedef struct { QuantizedWeight weight; const uint8_t *codes, *scales; const int8_t *zeros; } PackQuantized;

// The rows past the last output repeat it. What is computed from them is dropped.
static void pack_tile(const void *job, int64_t tile, int thread) {
    const PackQuantized *op = job;
    const QuantizedWeight w = op->weight;
    int64_t groups = w.inputs / w.group_size, scale_size = size_of(w.scale_type), rows[TILE];
    const uint8_t *codes[TILE];
    for (int i = 0; i < TILE; i++) {
        rows[i] = min(tile * TILE + i, w.outputs - 1);
        codes[i] = op->codes + rows[i] * w.inputs;
    }
    const int32_t rebias = WIDE_OFFSET ? 0 : (int32_t)0x80808080; // 8-bit codes arrive as the weight plus 128
    uint8_t *to = w.tiles + tile * tile_bytes(&w);
    for (int64_t group = 0; group < groups; group++) {
        for (int i = 0; i < TILE; i++)
            for (int byte = 0; byte < scale_size; byte++)
                *to++ = op->scales[(rows[i] * groups + group) * scale_size + byte];
        for (int i = 0; w.has_zeros && i < TILE; i++) *to++ = op->zeros[rows[i] * groups + group];
        for (int64_t k = group * w.group_size; k < (group + 1) * w.group_size; k += 4, to += quad_bytes(w.coding)) {
            LooseInt *lanes = (LooseInt *)to;
            for (int i = 0; i < LANES; i++) {
                int32_t first = *(const LooseInt *)(codes[i] + k), second = *(const LooseInt *)(codes[i + LANES] + k);
                if (w.coding == BYTES) lanes[i] = first ^ rebias, lanes[i + LANES] = second ^ rebias;
                else lanes[i] = first | (int32_t)((uint32_t)second << 4);
            }
        }
    }
}

static Fault pack_quantized(Pool *pool, const PackQuantized *op) {
    pool_run(pool, pack_tile, op, divide_up(op->weight.outputs, TILE), op->weight.inputs * TILE);
    return NULL;
}

// Round floats, times their group's factor if there are any, to int8 with a bfloat16 scale for each block.
typedef struct {
    QuantizedWeight weight;
    const char *values;
    int64_t type;
    const float *factors;
    int64_t groups;
} PackRounded;

typedef struct { const PackRounded *op; uint8_t *scratch; int64_t scratch_bytes; } RoundingJob;

static uint16_t round_weights(const PackRounded *op, int64_t row, int64_t k, uint8_t *codes) {
    int64_t inputs = op->weight.inputs;
    float factor = op->factors ? op->factors[row * op->groups + k / (inputs / op->groups)] : 1;
    float values[LARGEST_BLOCK];
    for (int i = 0; i < LARGEST_BLOCK; i += LANES)
        store(values + i, load_as(op->type, op->values + (row * inputs + k + i) * size_of(op->type)) * factor);
    // Rounding the scale moves it by 1/256 at most, so the largest value still rounds to 127 at most.
    Ints scale = narrow(BFLOAT16, splat(largest_magnitude(values, LARGEST_BLOCK) * (1 / 126.9f)));
    round_to_bytes((int8_t *)codes, values, LARGEST_BLOCK, ((Floats)((Bits)scale << 16))[0]);
    for (int i = 0; i < LARGEST_BLOCK; i++) codes[i] ^= 0x80;
    return (uint16_t)scale[0];
}

static void round_tile(const void *job_, int64_t tile, int thread) {
    const RoundingJob *job = job_;
    QuantizedWeight w = job->op->weight;
    uint8_t *codes = job->scratch + thread * job->scratch_bytes;
    uint16_t *scales = (uint16_t *)(codes + TILE * w.inputs), *scale = scales;
    w.tiles += tile * tile_bytes(&w);
    w.outputs = min(TILE, w.outputs - tile * TILE);
    for (int64_t row = 0; row < w.outputs; row++)
        for (int64_t k = 0; k < w.inputs; k += LARGEST_BLOCK)
            *scale++ = round_weights(job->op, tile * TILE + row, k, codes + row * w.inputs + k);
    pack_tile(&(PackQuantized){w, codes, (const uint8_t *)scales, NULL}, 0, thread);
}

static Fault pack_rounded(Pool *pool, const PackRounded *op) {
    RoundingJob job = {.op = op, .scratch_bytes = tile_bytes(&op->weight)};
    if (!(job.scratch = pool_scratch(pool, pool_threads(pool) * job.scratch_bytes))) return OUT_OF_MEMORY;
    pool_run(pool, round_tile, &job, divide_up(op->weight.outputs, TILE), op->weight.inputs * TILE);
    return NULL;
}

typedef struct { DenseWeight weight; const char *values; } PackDense;

INLINE void pack_panel_of(const PackDense *op, int64_t panel, int64_t size) {
    const DenseWeight w = op->weight;
    const char *rows[PANEL];
    for (int i = 0; i < PANEL; i++) rows[i] = op->values + min(panel * PANEL + i, w.outputs - 1) * w.inputs * size;
    char *to = w.panels + panel * PANEL * w.inputs * size;
    for (int64_t k = 0; k < w.inputs; k++)
        for (int i = 0; i < PANEL; i++, to += size) memcpy(to, rows[i] + k * size, size);
}

static void pack_panel(const void *job, int64_t panel, int thread) {
    const PackDense *op = job;
    if (op->weight.type == FLOAT32) pack_panel_of(op, panel, 4);
    else pack_panel_of(op, panel, 2);
}

static Fault pack_dense(Pool *pool, const PackDense *op) {
    pool_run(pool, pack_panel, op, divide_up(op->weight.outputs, PANEL), op->weight.inputs * PANEL);
    return NULL;
}
