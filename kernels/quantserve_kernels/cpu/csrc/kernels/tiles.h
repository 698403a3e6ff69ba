// How a quantized weight lies in memory.
//
// W is cut into tiles of TILE outputs, one to a lane of two vectors. A quad is 4 inputs' codes for each lane; at
// 4 bits it is one vector, with the second vector's outputs in its high nibbles. The quads are dealt out in turn to
// STREAMS arrays, because most cores read several runs of memory faster than one. For the others they stay in order.
// Codes of 5 or 6 bits and split bytes keep their low nibbles so, and their high bits in another array, where a vector
// serves four quads, two or one.
// A last array has each group's TILE scales, and then its TILE zero points or offsets if it has any.
// Factored, those are bytes, and each span of 256 inputs begins with the TILE float16s that they multiply.
// Every array goes tile by tile.
#pragma once

#include "vector.h"

enum { TILE = 2 * LANES, LARGEST_BLOCK = 32, STREAMS = 4, SPAN = 256 };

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

typedef struct {
    uint8_t *tiles;
    int64_t outputs, inputs, group_size, block, coding, scale_type, origin, excess;
    int64_t is_factored; // as factoring.h does it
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

// A factored group's bytes. Its span's units take twice as many.
INLINE int64_t multiples_bytes(Origin origin) { return group_bytes(origin, INT8); }

INLINE int64_t tile_groups_bytes(const QuantizedWeight *w) {
    const int64_t groups = w->inputs / w->group_size;
    if (w->is_factored) return (groups + 2 * w->inputs / SPAN) * multiples_bytes(w->origin);
    return groups * group_bytes(w->origin, w->scale_type);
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

// `minus_zeros` is in both halves of a lane.
typedef struct { Floats scales[2], offsets[2]; Ints minus_zeros[2]; } Group;

// Returns where the next group begins.
INLINE uint8_t *read_group(Group *group, uint8_t *from, Origin origin, Type type, int32_t excess) {
    for (int v = 0; v < 2; v++, from += LANES * size_of(type)) group->scales[v] = load_as(type, from);
    for (int v = 0; origin == OFFSETS && v < 2; v++, from += LANES * size_of(type))
        group->offsets[v] = load_as(type, from);
    for (int v = 0; origin == ZEROS && v < 2; v++, from += LANES) {
        Ints zero = widen_halves(-load_signed_bytes(from) - (uint16_t)excess);
        group->minus_zeros[v] = zero | (Ints)((Bits)zero << 16);
    }
    return from;
}

// What a factored span's bytes are multiples of.
typedef struct { Floats scales[2], minimums[2]; } Units;

INLINE uint8_t *read_units(Units *units, uint8_t *from, Origin origin) {
    for (int v = 0; v < 2; v++, from += 2 * LANES) units->scales[v] = load_as(FLOAT16, from);
    for (int v = 0; origin == OFFSETS && v < 2; v++, from += 2 * LANES) units->minimums[v] = load_as(FLOAT16, from);
    return from;
}

// In place of its offset a factored group has its minimum, which is the weight of code 0.
INLINE uint8_t *read_factored_group(Group *group, uint8_t *from, const Units *units, Origin origin, int32_t excess) {
    for (int v = 0; v < 2; v++, from += LANES) group->scales[v] = load_as(INT8, from) * units->scales[v];
    for (int v = 0; origin == OFFSETS && v < 2; v++, from += LANES)
        group->offsets[v] = multiply_add(group->scales[v], splat(excess), load_as(INT8, from) * units->minimums[v]);
    return from;
}

// The group of one input, which is number `index`.
INLINE void find_group(Group *group, const QuantizedWeight *w, const Tile *tile, uint32_t input, uint32_t index,
                       Origin origin, int32_t excess) {
    if (!w->is_factored) {
        read_group(group, tile->groups + index * group_bytes(origin, w->scale_type), origin, w->scale_type, excess);
        return;
    }
    const int64_t span = input / SPAN, first_index = span * (SPAN / (uint32_t)w->group_size);
    Units units;
    read_units(&units, tile->groups + (first_index + 2 * span) * multiples_bytes(origin), origin);
    read_factored_group(group, tile->groups + (index + 2 * (span + 1)) * multiples_bytes(origin), &units, origin, excess);
}

// The tile's weights for one input, which is in group `group_index`.
INLINE void dequantize_input(Floats weights[2], const QuantizedWeight *w, const Tile *tile, uint32_t input,
                             uint32_t group_index, Coding coding, Origin origin, Ints table) {
    const int32_t excess = is_wide(coding) ? WIDE_OFFSET : w->excess;
    Group group = {0};
    find_group(&group, w, tile, input, group_index, origin, excess);
    Ints quad[2];
    unpack_quad(quad, tile, input / 4, coding, table);
    for (int v = 0; v < 2; v++) {
        const Bits on_top = (Bits)quad[v] << (24 - input % 4 * 8);
        Ints codes = is_wide(coding) && !WIDE_OFFSET ? (Ints)on_top >> 24 : (Ints)(on_top >> 24);
        codes += origin == ZEROS ? group.minus_zeros[v] >> 16 : splat_int(-excess);
        weights[v] = to_floats(codes) * group.scales[v];
        if (origin == OFFSETS) weights[v] += group.offsets[v];
    }
}
