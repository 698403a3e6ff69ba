// The scales of a tile's groups, in three layouts. The second and third lose nothing, and are fewer bytes to read.
//
// Whole: each group has its TILE scales, and then its TILE zero points or offsets if it has any.
// Factored, for K-quants: those are bytes, and each span of 256 inputs begins with the float16s that they multiply.
// Ten bits, for bfloat16 scales of symmetric groups of 32: a scale's bits are its output's base, plus a signed byte,
// plus 256 times two more bits. The tile begins with the bases, and each span with the two bits of its eight groups.
// The outputs of the tile's two vectors alternate, so that one vector of `Pairs` serves both.
#pragma once

#include "tiles.h"

// `minus_zeros` is in both halves of a lane.
typedef struct { Floats scales[2], offsets[2]; Ints minus_zeros[2]; } Group;

// What a span's groups share.
typedef struct {
    Floats scale_units[2], minimum_units[2]; // factored
    Pairs bases, top_bits;                   // ten bits; the next group's are the lowest
} SpanHeader;

// These return where the next thing begins.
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

INLINE uint8_t *read_units(SpanHeader *span, uint8_t *from, Origin origin) {
    for (int v = 0; v < 2; v++, from += 2 * LANES) span->scale_units[v] = load_as(FLOAT16, from);
    for (int v = 0; origin == OFFSETS && v < 2; v++, from += 2 * LANES) span->minimum_units[v] = load_as(FLOAT16, from);
    return from;
}

// In place of its offset a factored group has its minimum, which is the weight of code 0.
INLINE uint8_t *read_factored_group(Group *group, uint8_t *from, const SpanHeader *span, Origin origin, int32_t excess) {
    for (int v = 0; v < 2; v++, from += LANES) group->scales[v] = load_as(INT8, from) * span->scale_units[v];
    for (int v = 0; origin == OFFSETS && v < 2; v++, from += LANES)
        group->offsets[v] = multiply_add(group->scales[v], splat(excess), load_as(INT8, from) * span->minimum_units[v]);
    return from;
}

INLINE uint8_t *read_pairs(Pairs *pairs, uint8_t *from) {
    *pairs = (Pairs)load_ints(from);
    return from + sizeof *pairs;
}

INLINE uint8_t *read_ten_bit_group(Group *group, uint8_t *from, SpanHeader *span) {
    const Bits both = (Bits)(span->bases + load_bytes_as_pairs(from) + ((span->top_bits & 3) << 8));
    group->scales[0] = (Floats)(both << 16);
    group->scales[1] = (Floats)(both & 0xFFFF0000);
    span->top_bits >>= 2;
    return from + TILE;
}

// The group of one input, which is number `index`.
INLINE void find_group(Group *group, const QuantizedWeight *w, const Tile *tile, uint32_t input, uint32_t index,
                       Origin origin, int32_t excess) {
    if (origin == ZEROS || w->scale_layout == WHOLE_SCALES) {
        read_group(group, tile->groups + index * group_bytes(origin, w->scale_type), origin, w->scale_type, excess);
        return;
    }
    const int64_t earlier_spans = input / SPAN, size = multiples_bytes(origin);
    SpanHeader span;
    if (origin == SYMMETRIC && w->scale_layout == TEN_BIT_SCALES) {
        uint8_t *spans = read_pairs(&span.bases, tile->groups);
        read_pairs(&span.top_bits, spans + earlier_spans * (2 + SPAN_BLOCKS) * size);
        span.top_bits >>= (uint16_t)(index % SPAN_BLOCKS * 2);
        read_ten_bit_group(group, spans + (index + 2 * (earlier_spans + 1)) * size, &span);
        return;
    }
    read_units(&span, tile->groups + earlier_spans * (2 + SPAN / (uint32_t)w->group_size) * size, origin);
    read_factored_group(group, tile->groups + (index + 2 * (earlier_spans + 1)) * size, &span, origin, excess);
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
