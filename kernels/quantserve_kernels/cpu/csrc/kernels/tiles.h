// How a quantized weight lies in memory.
//
// W is cut into tiles of TILE outputs, one to a lane of two vectors. A quad is 4 inputs' codes for each lane; at
// 4 bits it is one vector, with the second vector's outputs in its high nibbles. The quads are dealt out in turn to
// STREAMS arrays, because most cores read several runs of memory faster than one. For the others they stay in order.
// Codes of 5 or 6 bits and split bytes keep their low nibbles so, and their high bits in another array, where a vector
// serves four quads, two or one.
// A last array has the groups' scales, as groups.h says.
// Every array goes tile by tile.
#pragma once

#include "vector.h"

enum { TILE = 2 * LANES, LARGEST_BLOCK = 32, STREAMS = 4, SPAN = 256, SPAN_BLOCKS = SPAN / LARGEST_BLOCK };

typedef enum {
    NIBBLES,     // the code is the weight plus `excess`
    SMALL_TABLE, // table[code] is a weight within `excess` of zero: half a block's sum fits 16 bits
    WIDE_TABLE,  // table[code] is an int8 weight
    BYTES,       // the code is an int8 weight
    FIVE_BITS,   // as NIBBLES
    SIX_BITS,    // as NIBBLES, in blocks of 16 so that half a block's sum fits 16 bits
    SPLIT_BYTES, // the code is an int8 weight plus 128, whose high nibbles top_linear.h reads alone
} Coding;

// What a group has beside its scale.
typedef enum {
    SYMMETRIC,
    ZEROS,   // an int8 that is taken from the code
    OFFSETS, // a float of the scale's type that is added to the scaled code
} Origin;

typedef enum { WHOLE_SCALES, FACTORED_SCALES, TEN_BIT_SCALES } ScaleLayout;

typedef struct {
    uint8_t *tiles;
    int64_t outputs, inputs, group_size, block, coding, scale_type, origin, excess, scale_layout;
    int64_t is_one_run; // the quads stay in order, so the streams interleave
    int64_t is_for_winograd; // many rows are multiplied as winograd.h says
    int64_t is_mixed; // each block went through a Hadamard matrix, and the inputs must too
    const int8_t *table;
    const int32_t *columns; // the column of x that each input reads, -1 for a zero; NULL if they are in order
    const float *row_scale;
    double scale;
} QuantizedWeight;

INLINE bool is_wide(Coding coding) { return coding == WIDE_TABLE || coding == BYTES || coding == SPLIT_BYTES; }
INLINE bool sums_pairs(Coding coding) { return SMALL_SUMS_ARE_PAIRS && !is_wide(coding); }
INLINE bool has_table(Coding coding) { return coding == SMALL_TABLE || coding == WIDE_TABLE; }
INLINE int32_t excess_of(const QuantizedWeight *w) { return is_wide(w->coding) ? WIDE_OFFSET : w->excess; }
INLINE int high_bits(Coding coding) { return coding == SPLIT_BYTES ? 4 : coding == SIX_BITS ? 2 : coding == FIVE_BITS; }
INLINE uint32_t high_mask(Coding coding) { return ((1u << high_bits(coding)) - 1) * 0x01010101; }
INLINE int64_t high_bytes(Coding coding, int64_t inputs) { return inputs * TILE * high_bits(coding) / 8; }
INLINE int64_t quad_bytes(Coding coding) { return coding == BYTES ? 4 * TILE : 2 * TILE; }

INLINE int64_t group_bytes(Origin origin, Type scale_type) {
    return TILE * (origin == OFFSETS ? 2 * size_of(scale_type) : size_of(scale_type) + (origin == ZEROS));
}

// A group's bytes when its scales are not whole. What precedes a span takes twice as many.
INLINE int64_t multiples_bytes(Origin origin) { return group_bytes(origin, INT8); }

INLINE int64_t spans_bytes(int64_t inputs, int64_t group_size, Origin origin) {
    return (inputs / group_size + 2 * divide_up(inputs, SPAN)) * multiples_bytes(origin);
}

INLINE int64_t tile_groups_bytes(const QuantizedWeight *w) {
    if (w->scale_layout == WHOLE_SCALES) return w->inputs / w->group_size * group_bytes(w->origin, w->scale_type);
    return spans_bytes(w->inputs, w->group_size, w->origin) + (w->scale_layout == TEN_BIT_SCALES ? sizeof(Pairs) : 0);
}

// Where a tile begins in each array, and how far apart a stream's quads are.
typedef struct { uint8_t *streams[STREAMS], *high, *groups; int64_t quad_step; } Tile;

INLINE Tile tile_of(const QuantizedWeight *w, int64_t index) {
    int64_t tiles = divide_up(w->outputs, TILE), stream_bytes = w->inputs / 4 * quad_bytes(w->coding) / STREAMS;
    uint8_t *high = w->tiles + STREAMS * tiles * stream_bytes, *groups = high + tiles * high_bytes(w->coding, w->inputs);
    Tile tile = {
        .high = high + index * high_bytes(w->coding, w->inputs),
        .groups = groups + index * tile_groups_bytes(w),
        .quad_step = quad_bytes(w->coding) * (w->is_one_run ? STREAMS : 1),
    };
    for (int s = 0; s < STREAMS; s++) {
        if (w->is_one_run) tile.streams[s] = w->tiles + index * STREAMS * stream_bytes + s * quad_bytes(w->coding);
        else tile.streams[s] = w->tiles + (s * tiles + index) * stream_bytes;
    }
    return tile;
}

INLINE uint8_t *quad_of(const Tile *tile, int64_t quad) {
    return tile->streams[quad % STREAMS] + quad / STREAMS * tile->quad_step;
}

// The vector that holds a quad's high bits, and where in each of its bytes those of the quad's vector `v` begin.
INLINE uint8_t *high_of(const Tile *tile, int64_t quad, Coding coding) {
    return tile->high + quad * high_bits(coding) / 4 * sizeof(Ints);
}

INLINE int high_shift(int64_t quad, int v, Coding coding) { return (2 * quad + v) * high_bits(coding) % 8; }

// A quad's weights, a byte each, as the dot products take them.
INLINE void unpack_quad(Ints weights[2], const Tile *tile, int64_t quad, Coding coding, Ints table) {
    const uint8_t *from = quad_of(tile, quad);
    const Ints packed = load_ints(from);
    weights[0] = coding == BYTES ? packed : packed & 0x0F0F0F0F;
    weights[1] = coding == BYTES ? load_ints(from + sizeof packed) : (packed >> 4) & 0x0F0F0F0F;
    for (int v = 0; v < 2 && has_table(coding); v++) weights[v] = look_up(table, weights[v]);
    for (int v = 0; v < 2 && high_bits(coding); v++) {
        const Bits high = (Bits)load_ints(high_of(tile, quad, coding));
        const int shift = high_shift(quad, v, coding);
        const Bits placed = shift <= 4 ? high << (4 - shift) : high >> (shift - 4);
        weights[v] |= (Ints)(placed & high_mask(coding) << 4);
        if (coding == SPLIT_BYTES && !WIDE_OFFSET) weights[v] ^= (int32_t)0x80808080;
    }
}

// The table in every 16 bytes of a vector, as `look_up` takes it.
INLINE Ints table_of(const QuantizedWeight *w) {
    Ints table = {0};
    for (int i = 0; w->table && i < 4 * LANES; i++) ((uint8_t *)&table)[i] = (uint8_t)(w->table[i % 16] + excess_of(w));
    return table;
}
