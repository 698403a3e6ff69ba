// Rearrange row-major weights, once, into the layouts that tiles.h, groups.h and dense.h describe.
#pragma once

#include "dense.h"
#include "rounding.h"

// `origins` are the zero points or the offsets. A factored weight's `scales` are laid out already, with its offsets.
typedef struct { const uint8_t *codes, *scales, *origins; } RowMajor;
typedef struct { QuantizedWeight weight; RowMajor source; } PackQuantized;

// Copy one group's value from each of the tile's rows, and return where the copies end.
INLINE uint8_t *gather_group(uint8_t *restrict to, const uint8_t *from, const int64_t firsts[TILE], int64_t size) {
    for (int i = 0; i < TILE; i++)
        if (size == 2) memcpy(to + 2 * i, from + 2 * firsts[i], 2);
        else if (size == 4) memcpy(to + 4 * i, from + 4 * firsts[i], 4);
        else to[i] = from[firsts[i]];
    return to + TILE * size;
}

// The first of each row's scales is at `firsts`. Their bits lie less than 1,024 apart.
INLINE void pack_ten_bit_scales(uint8_t *to, const uint16_t *scales, const int64_t firsts[TILE], int64_t groups) {
    for (int i = 0; i < TILE; i++) {
        const uint16_t *row = scales + firsts[i];
        const int place = i % LANES * 2 + i / LANES;
        uint16_t least = UINT16_MAX;
        for (int64_t g = 0; g < groups; g++) least = row[g] < least ? row[g] : least;
        memcpy(to + 2 * place, &(uint16_t){least + 128}, 2);
        uint8_t *span = to + sizeof(Pairs);
        for (int64_t first = 0; first < groups; first += SPAN_BLOCKS, span += sizeof(Pairs) + SPAN_BLOCKS * TILE) {
            uint16_t top_bits = 0;
            for (int64_t g = 0; g < min(SPAN_BLOCKS, groups - first); g++) {
                const uint16_t rest = row[first + g] - least;
                span[sizeof(Pairs) + g * TILE + place] = rest - 128;
                top_bits |= rest >> 8 << 2 * g;
            }
            memcpy(span + 2 * place, &top_bits, 2);
        }
    }
}

INLINE void pack_quad(const Tile *tile, int64_t quad, Bits codes[2], Coding coding) {
    LooseInts *to = (LooseInts *)quad_of(tile, quad);
    if (coding == BYTES) {
        const uint32_t rebias = WIDE_OFFSET ? 0 : 0x80808080; // 8-bit codes arrive as the weight plus 128
        for (int v = 0; v < 2; v++) to[v] = (Ints)(codes[v] ^ rebias);
        return;
    }
    *to = (Ints)((codes[0] & 0x0F0F0F0F) | (codes[1] & 0x0F0F0F0F) << 4);
    for (int v = 0; v < 2 && high_bits(coding); v++) {
        LooseInts *high = (LooseInts *)high_of(tile, quad, coding);
        const int shift = high_shift(quad, v, coding);
        const Ints bits = (Ints)((codes[v] >> 4 & high_mask(coding)) << shift);
        if (shift == 0) *high = bits;
        else *high |= bits;
    }
}

// The tile's outputs are the source's rows from `first` on. Those past the last output repeat it, and are dropped.
static void fill_tile(const QuantizedWeight *weight, int64_t index, RowMajor source, int64_t first) {
    const QuantizedWeight w = *weight;
    Tile tile = tile_of(&w, index);
    const int64_t groups = w.inputs / w.group_size, scale_size = size_of(w.scale_type);
    const int64_t origin_size = w.origin == OFFSETS ? scale_size : 1;
    int64_t first_groups[TILE];
    const uint8_t *rows[TILE];
    for (int i = 0; i < TILE; i++) {
        const int64_t row = first + min(i, w.outputs - 1 - index * TILE);
        first_groups[i] = row * groups;
        rows[i] = source.codes + row * w.inputs;
    }
    if (w.scale_layout == FACTORED_SCALES)
        memcpy(tile.groups, source.scales + index * tile_groups_bytes(&w), tile_groups_bytes(&w));
    else if (w.scale_layout == TEN_BIT_SCALES)
        pack_ten_bit_scales(tile.groups, (const uint16_t *)source.scales, first_groups, groups);
    else for (int64_t group = 0; group < groups; group++) {
        tile.groups = gather_group(tile.groups, source.scales + group * scale_size, first_groups, scale_size);
        if (w.origin != SYMMETRIC)
            tile.groups = gather_group(tile.groups, source.origins + group * origin_size, first_groups, origin_size);
    }
    // A cache line of each row at a time: rows that lie a power of two apart would evict one another.
    for (int64_t k = 0; k < w.inputs; k += 64) {
        const int64_t quads = min(16, (w.inputs - k) / 4);
        Bits codes[16][2];
        for (int i = 0; i < TILE; i++)
            for (int64_t quad = 0; quad < quads; quad++)
                ((LooseInt *)codes[quad])[i] = ((const LooseInt *)(rows[i] + k))[quad];
        for (int64_t quad = 0; quad < quads; quad++) pack_quad(&tile, k / 4 + quad, codes[quad], w.coding);
    }
}

static void pack_tile(const void *job, int64_t tile, int thread) {
    const PackQuantized *op = job;
    fill_tile(&op->weight, tile, op->source, tile * TILE);
}

static Fault pack_quantized(Pool *pool, const PackQuantized *op) {
    pool_run(pool, pack_tile, op, divide_up(op->weight.outputs, TILE), op->weight.inputs * TILE);
    return NULL;
}

// Two codes from each byte, the low one first.
typedef struct { const uint8_t *packed; uint8_t *codes; int64_t count; } UnpackNibbles;

static Fault unpack_nibbles(Pool *pool, const UnpackNibbles *op) {
    const uint8_t *restrict packed = op->packed;
    uint8_t *restrict codes = op->codes;
    for (int64_t i = 0, count = op->count; i < count; i++) {
        codes[2 * i] = packed[i] & 0x0F;
        codes[2 * i + 1] = packed[i] >> 4;
    }
    return NULL;
}

// Round floats, times their group's factor if there are any, to int8 with a bfloat16 scale for each block.
// A block is mixed first. That leaves the product as it was, but spreads out an outlier among the inputs, which
// would otherwise coarsen the rounding of all its neighbours.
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
    mix_runs(values, LARGEST_BLOCK, LARGEST_BLOCK);
    // Rounding the scale moves it by 1/256 at most, so the largest value still rounds to 127 at most.
    // Split, it is 120, whose low nibble is the mean with either sign. Or top_linear.h would underrate every winner.
    const float step = op->weight.coding == SPLIT_BYTES ? 1 / 120.f : 1 / 126.9f;
    Ints scale = narrow(BFLOAT16, splat(largest_magnitude(values, LARGEST_BLOCK) * step));
    round_to_bytes((int8_t *)codes, values, LARGEST_BLOCK, ((Floats)((Bits)scale << 16))[0]);
    for (int i = 0; i < LARGEST_BLOCK; i++) codes[i] ^= 0x80;
    return (uint16_t)scale[0];
}

static void round_tile(const void *job_, int64_t tile, int thread) {
    const RoundingJob *job = job_;
    const QuantizedWeight w = job->op->weight;
    uint8_t *codes = job->scratch + thread * job->scratch_bytes;
    uint16_t *scales = (uint16_t *)(codes + TILE * w.inputs), *scale = scales;
    for (int64_t row = 0; row < min(TILE, w.outputs - tile * TILE); row++)
        for (int64_t k = 0; k < w.inputs; k += LARGEST_BLOCK)
            *scale++ = round_weights(job->op, tile * TILE + row, k, codes + row * w.inputs + k);
    fill_tile(&w, tile, (RowMajor){codes, (const uint8_t *)scales, NULL}, 0);
}

static Fault pack_rounded(Pool *pool, const PackRounded *op) {
    RoundingJob job = {.op = op, .scratch_bytes = 2 * TILE * op->weight.inputs};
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
