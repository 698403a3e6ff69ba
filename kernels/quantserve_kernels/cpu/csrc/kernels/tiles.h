// How a quantized weight lies in memory.
//
// W is cut into tiles of TILE outputs, one to a lane of two vectors. A quad is 4 inputs' codes for each lane; at
// 4 bits it is one vector, with the second vector's outputs in its high nibbles. The quads are dealt out in turn to
// STREAMS arrays, because a core reads several runs of memory faster than it reads one. A last array has each
// group's TILE scales, and then its TILE zero points if there are any. Every array goes tile by tile.
#pragma once

#include "vector.h"

enum { TILE = 2 * LANES, LARGEST_BLOCK = 32, STREAMS = 4 };

typedef enum {
    NIBBLES,     // the code is the weight plus `offset`
    SMALL_TABLE, // table[code] is a weight within `offset` of zero: half a block's sum fits 16 bits
    WIDE_TABLE,  // table[code] is an int8 weight
    BYTES,       // the code is an int8 weight
} Coding;

typedef struct {
    uint8_t *tiles;
    int64_t outputs, inputs, group_size, block, coding, scale_type, has_zeros, offset;
    int64_t is_mixed; // each block went through a Hadamard matrix, and the inputs must too
    const int8_t *table;
    const int32_t *columns; // the column of x that each input reads, -1 for a zero; NULL if they are in order
    const float *row_scale;
    double scale;
} QuantizedWeight;

INLINE bool is_wide(Coding coding) { return coding == WIDE_TABLE || coding == BYTES; }
INLINE bool sums_pairs(Coding coding) { return SMALL_SUMS_ARE_PAIRS && !is_wide(coding); }
INLINE int32_t offset_of(const QuantizedWeight *w) { return is_wide(w->coding) ? WIDE_OFFSET : w->offset; }
INLINE int64_t quad_bytes(Coding coding) { return coding == BYTES ? 4 * TILE : 2 * TILE; }

// Where a tile begins in each array.
typedef struct { uint8_t *streams[STREAMS], *groups; } Tile;

INLINE Tile tile_of(const QuantizedWeight *w, int64_t index) {
    int64_t tiles = divide_up(w->outputs, TILE), stream_bytes = w->inputs / 4 * quad_bytes(w->coding) / STREAMS;
    int64_t group_bytes = w->inputs / w->group_size * TILE * (size_of(w->scale_type) + w->has_zeros);
    Tile tile = {.groups = w->tiles + STREAMS * tiles * stream_bytes + index * group_bytes};
    for (int s = 0; s < STREAMS; s++) tile.streams[s] = w->tiles + (s * tiles + index) * stream_bytes;
    return tile;
}

INLINE uint8_t *quad_of(const Tile *tile, int64_t quad, Coding coding) {
    return tile->streams[quad % STREAMS] + quad / STREAMS * quad_bytes(coding);
}
