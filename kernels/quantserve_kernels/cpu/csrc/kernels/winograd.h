// Winograd's inner product, for a processor that adds vectors on more pipes than it multiplies them.
//
// x1 w1 + x2 w2 = (x1 + w2)(x2 + w1) - x1 x2 - w1 w2, so one multiplication does for two. The inputs' own products are
// shared by all outputs, and the weights' by all rows. Everything is an integer, so the result is the plain sum's.
//
// The dot product takes one factor as unsigned bytes and the other as signed ones. With inputs within 120 and codes
// from 0 to 15, x1 + w2 + 120 is from 0 to 255, and x2 + w1 - 8 from -128 to 127.
#pragma once

#include "block_sums.h"

enum {
    PARTNER = LARGEST_BLOCK / 8, // quad q is paired with quad q + PARTNER
    QUAD_PAIRS = 3,              // of a block's four, which keeps both kinds of pipe busy
    FEWEST_WINOGRAD_ROWS = 10,   // fewer would not repay biasing the weights
    UNSIGNED_BIAS = LARGEST_WINOGRAD_CODE,
    SIGNED_BIAS = -8,
};

// `terms` are what the quads add to a sum by themselves, in the low bits of ROUNDER.
typedef struct { Ints quads[2 * PARTNER][2]; Floats terms[2]; } BiasedBlock;

INLINE Ints add_bytes(Ints a, Ints b) { return (Ints)((Bytes)a + (Bytes)b); }
INLINE Ints splat_byte(uint8_t x) { return (Ints)(x + (Bytes){0}); }

INLINE bool takes_winograd(const QuantizedWeight *w, int64_t rows) {
    return HAS_WINOGRAD && w->is_for_winograd && rows >= FEWEST_WINOGRAD_ROWS;
}

// A block's sum starts as the bits of ROUNDER, less what its inputs add by themselves.
INLINE void set_winograd_starts(RoundedRow row, const QuantizedWeight *w) {
    for (int64_t b = 0; b < w->inputs / LARGEST_BLOCK; b++) {
        InputBlock *input = block_in(row, b);
        const Ints first = load_bytes_as_ints(input->codes), second = load_bytes_as_ints(input->codes + 4 * PARTNER);
        const Ints terms = (first + UNSIGNED_BIAS) * (second + SIGNED_BIAS) - UNSIGNED_BIAS * SIGNED_BIAS;
        const int32_t term = sum_of_lanes(terms & (lane_numbers() < 4 * QUAD_PAIRS));
        *input->winograd_start = ((Ints)splat(ROUNDER))[0] - term + (w->origin == ZEROS ? 0 : input->start);
    }
}

INLINE void bias_block(BiasedBlock *block, const Tile *tile) {
    UNROLLED for (int quad = 0; quad < 2 * PARTNER; quad++)
        unpack_quad(block->quads[quad], tile, quad, NIBBLES, (Ints){0});
    for (int v = 0; v < 2; v++) {
        Ints term = (Ints)splat(ROUNDER);
        UNROLLED for (int quad = 0; quad < QUAD_PAIRS; quad++) {
            Ints *first = &block->quads[quad][v], *second = &block->quads[quad + PARTNER][v];
            *first = add_bytes(*first, splat_byte(SIGNED_BIAS));
            *second = add_bytes(*second, splat_byte(UNSIGNED_BIAS));
            term = dot_small(term, *second, *first);
        }
        block->terms[v] = (Floats)term;
    }
}

// Add the products of a quad and of its partner.
INLINE void add_quad_pair(Ints sums[2], const BiasedBlock *block, const InputBlock *input, int quad) {
    const Ints x1 = load_to_all_lanes(input->codes + 4 * quad);
    const Ints x2 = load_to_all_lanes(input->codes + 4 * (quad + PARTNER));
    for (int v = 0; v < 2; v++) {
        const Ints w1 = block->quads[quad][v], w2 = block->quads[quad + PARTNER][v];
        if (quad < QUAD_PAIRS) sums[v] = dot_small(sums[v], add_bytes(x1, w2), add_bytes(x2, w1));
        else sums[v] = dot_small(dot_small(sums[v], w1, x1), w2, x2);
    }
}

// A sum lies in the low bits of ROUNDER too, so one subtraction corrects it and makes it a float.
INLINE void multiply_biased_block(Floats totals[][2], const char *inputs, int rows, const BiasedBlock *block,
                                  const Group *group, Origin origin) {
    const InputBlock *input[ROWS_IN_REGISTERS];
    Ints sums[ROWS_IN_REGISTERS][2];
    UNROLLED for (int r = 0; r < rows; r++) {
        input[r] = (const InputBlock *)(inputs + r * input_bytes(LARGEST_BLOCK));
        for (int v = 0; v < 2; v++) {
            sums[r][v] = load_to_all_lanes(input[r]->winograd_start);
            if (origin == ZEROS)
                sums[r][v] = add_dot_pairs(sums[r][v], load_to_all_lanes(&input[r]->start), group->minus_zeros[v]);
        }
    }
    UNROLLED for (int quad = 0; quad < PARTNER; quad++)
        UNROLLED for (int r = 0; r < rows; r++) add_quad_pair(sums[r], block, input[r], quad);
    UNROLLED for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2; v++)
            totals[r][v] = add_scaled(totals[r][v], (Floats)sums[r][v] - block->terms[v], input[r], group, v, origin);
}

// Pass every row over the block at the head of `tile`.
INLINE void multiply_by_winograd(Floats totals[][2], const char *inputs, int64_t rows, const Tile *tile,
                                 const Group *group, Origin origin) {
    BiasedBlock block;
    bias_block(&block, tile);
    UNROLLED for (int at_once = ROWS_IN_REGISTERS; at_once > 0; at_once /= 2)
        for (; rows >= at_once; rows -= at_once) {
            multiply_biased_block(totals, inputs, at_once, &block, group, origin);
            totals += at_once;
            inputs += at_once * input_bytes(LARGEST_BLOCK);
        }
}
