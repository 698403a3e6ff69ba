// One block of a tile times some rounded rows. Its products are summed as integers, and then scaled.
#pragma once

#include "groups.h"
#include "rounding.h"

enum { ROWS_IN_REGISTERS = 4 };

// What the inner loops are specialized for.
typedef struct { Coding coding; Origin origin; int block; } Variant;

// Add a block's sum of products to a total.
INLINE Floats add_scaled(Floats total, Floats sum, const InputBlock *input, const Group *group, int v, Origin origin) {
    total = multiply_add(sum, group->scales[v] * input->scale, total);
    return origin == OFFSETS ? multiply_add(group->offsets[v], splat(input->sum), total) : total;
}

INLINE Ints start_of(const InputBlock *input, Ints minus_zeros, Variant variant) {
    Ints start = load_to_all_lanes(&input->start);
    if (variant.origin != ZEROS) return start;
    return sums_pairs(variant.coding) ? (Ints)((Pairs)start * (Pairs)minus_zeros) : dot_pairs(start, minus_zeros);
}

// Add one block's products for `rows` rows. The weights are `unpacked` already, or else at the head of `tile`.
// Each row's arithmetic is the same whatever `rows` is, so that no result depends on the batch.
INLINE void multiply_block(Floats totals[][2], const char *inputs, int rows, const Tile *tile, Ints unpacked[][2],
                           const Group *group, Variant variant, Ints table) {
    const InputBlock *input[ROWS_IN_REGISTERS];
    Ints sums[ROWS_IN_REGISTERS][2];
    UNROLLED for (int r = 0; r < rows; r++) {
        input[r] = (const InputBlock *)(inputs + r * input_bytes(variant.block));
        for (int v = 0; v < 2; v++) sums[r][v] = start_of(input[r], group->minus_zeros[v], variant);
    }
    UNROLLED for (int quad = 0; quad < variant.block / 4; quad++) {
        Ints weights[2];
        if (tile) unpack_quad(weights, tile, quad, variant.coding, table);
        else for (int v = 0; v < 2; v++) weights[v] = unpacked[quad][v];
        UNROLLED for (int r = 0; r < rows; r++) {
            Ints x = load_to_all_lanes(input[r]->codes + 4 * quad);
            for (int v = 0; v < 2; v++)
                sums[r][v] = is_wide(variant.coding) ? dot_wide(sums[r][v], weights[v], x)
                                                     : dot_small(sums[r][v], weights[v], x);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2; v++) {
            Ints sum = sums_pairs(variant.coding) ? dot_pairs(sums[r][v], splat_int(0x10001)) : sums[r][v];
            totals[r][v] = add_scaled(totals[r][v], to_floats(sum), input[r], group, v, variant.origin);
        }
}

// Unpack a block once, and pass every row over it.
INLINE void multiply_rows(Floats totals[][2], const char *inputs, int64_t rows, const Tile *tile, const Group *group,
                          Variant variant, Ints table) {
    Ints unpacked[LARGEST_BLOCK / 4][2];
    UNROLLED for (int quad = 0; quad < variant.block / 4; quad++)
        unpack_quad(unpacked[quad], tile, quad, variant.coding, table);
    UNROLLED for (int halvings = 0; halvings < 3; halvings++)
        for (const int at_once = ROWS_IN_REGISTERS >> halvings; rows >= at_once; rows -= at_once) {
            // AVX-512 has registers for a block's weights. Elsewhere they stay in memory, and leave room for the sums.
            if (LANES < 16) __asm__ volatile("" : "+m"(unpacked));
            multiply_block(totals, inputs, at_once, NULL, unpacked, group, variant, table);
            totals += at_once;
            inputs += at_once * input_bytes(variant.block);
        }
}
