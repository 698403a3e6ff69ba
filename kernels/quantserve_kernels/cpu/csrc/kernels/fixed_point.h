// A cache of int16 codes, for which both of attention's products take half the instructions that floats do.
//
// A token's key has a scale, and its value another. Both are powers of two, so the codes are about as fine as float16.
// Their exponents take no room: they are the lowest bits of the key's first 16 codes, the key's in the even ones.
// A page of keys is [dimension / 2][token][2], and a page of values [token / 2][dimension][2].
#pragma once

#include "dense.h"

enum {
    PAIR_BYTES = 4,
    EXPONENT_BITS = 8,
    LONGEST_CODES = 32000, // the length of a key or a query as a vector, so that their product fits 31 bits
    LARGEST_VALUE = 8191,  // the other bits of a sum are for its weights
};

// So that even a vector of zeros can be divided by its scale. NaN stays NaN.
INLINE float above_zero(float scale) { return scale < 0x1p-60f ? 0x1p-60f : scale; }

INLINE void store_codes(void *to, Ints codes) { *(LooseHalves *)to = __builtin_convertvector(codes, Halves); }

// That of the first power of two above `scale`. NaN and infinity keep theirs.
INLINE int32_t exponent_above(float scale) {
    return min((magnitude_bits(splat(above_zero(scale)))[0] >> 23) + 1, 255);
}

// NaN for an exponent of 255.
INLINE Floats powers_of_two(Ints exponents) { return (Floats)(exponents << 23 | ((exponents == 255) & 1 << 22)); }

// Write a token of a page. `size` is whole panels.
INLINE void put_codes(char *keys, char *values, int64_t token, const float *key, const float *value, int64_t size) {
    const int32_t exponents[2] = {
        exponent_above(sqrtf(sum_of_squares(key, size)) / LONGEST_CODES),
        exponent_above(largest_magnitude(value, size) / LARGEST_VALUE),
    };
    const Floats key_factor = 1 / powers_of_two(splat_int(exponents[0]));
    const Floats value_factor = 1 / powers_of_two(splat_int(exponents[1]));
    int16_t key_codes[LANES], value_codes[LANES];
    for (int i = 0; i < size; i += LANES) {
        const Floats scaled = load(key + i) * key_factor;
        if (i < 2 * EXPONENT_BITS) { // the nearest code that ends in its bit
            const Ints places = lane_numbers() + i;
            const Ints exponent = choose_ints((places & 1) == 0, splat_int(exponents[0]), splat_int(exponents[1]));
            const Ints bits = exponent >> (places >> 1) & 1;
            store_codes(key_codes, (Ints)((Bits)to_nearest((scaled - to_floats(bits)) * 0.5f) << 1) | bits);
        } else store_codes(key_codes, to_nearest(scaled));
        store_codes(value_codes, to_nearest(load(value + i) * value_factor));
        // Another thread may have the other token of a pair of values, so each code is stored by itself.
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            if (lane % 2 == 0) memcpy(keys + ((i + lane) / 2 * PANEL + token) * PAIR_BYTES, key_codes + lane, PAIR_BYTES);
            memcpy(values + (token / 2 * size + i + lane) * PAIR_BYTES + token % 2 * 2, value_codes + lane, 2);
        }
    }
}

typedef struct { Floats keys, values; } TokenScales;

// Those of a vector of tokens, whose first pairs of key codes are at `keys`.
INLINE TokenScales read_scales(const char *keys) {
    Ints both = {0};
    UNROLLED for (int bit = 0; bit < EXPONENT_BITS; bit++)
        both |= (load_ints(keys + bit * PANEL * PAIR_BYTES) & 0x10001) << bit;
    return (TokenScales){powers_of_two(both & 0xFFFF), powers_of_two(both >> 16)};
}
