// Loads, stores, number formats and arithmetic that every kernel uses.
#pragma once

#include <math.h>

#include "../program.h"

#define OUT_OF_MEMORY "out of memory"

// How far ahead to ask for weights. L1 can wait for too few lines at once to cover the memory's latency, so L2 asks first.
enum { L1_AHEAD = 512, L2_AHEAD = 2048, LINE_BYTES = 64 };

INLINE void prefetch_to_l1(const void *address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_to_l2(const void *address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch_non_temporal(const void *address) { __builtin_prefetch(address, 0, 0); }

typedef enum { FLOAT32, BFLOAT16, FLOAT16, E4M3, INT8, INT16 } Type;

// A float32 matrix whose rows lie `stride` elements apart, and one of [token, head, dimension].
typedef struct { float *data; int64_t stride; } Rows;
typedef struct { float *data; int64_t stride, head_stride; } Heads;

INLINE float *row_of(Rows x, int64_t row) { return x.data + row * x.stride; }
INLINE float *head_of(Heads x, int64_t row, int64_t head) { return x.data + row * x.stride + head * x.head_stride; }

// Which rows a matmul writes, and how many of those share a row of its input. Without `rows`, each row is its own.
typedef struct { const int32_t *rows; int64_t sharing; } RowMap;

INLINE int64_t output_row(RowMap map, int64_t row) { return map.rows ? map.rows[row] : row; }
INLINE int64_t input_row(RowMap map, int64_t row) { return map.rows ? map.rows[row] / map.sharing : row; }

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
INLINE int64_t size_of(Type type) { return type == FLOAT32 ? 4 : type == E4M3 || type == INT8 ? 1 : 2; }

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Ints splat_int(int32_t x) { return x + (Ints){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints choose_ints(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)choose_ints(mask, (Ints)yes, (Ints)no); }
INLINE bool any_lane(Ints mask) { return largest_lane(mask & 1); }
INLINE Ints magnitude_bits(Floats x) { return (Ints)x & INT32_MAX; }

INLINE Ints lane_numbers(void) {
    Ints numbers = {0};
    for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Each lane trades places with the one whose number differs by `bit`.
INLINE Floats swap_lanes(Floats x, int bit) {
    Floats swapped = x;
    UNROLLED for (int i = 0; i < LANES; i++) swapped[i] = x[i ^ bit];
    return swapped;
}

INLINE float total_of(Floats x) {
    UNROLLED for (int bit = 8; bit > 0; bit /= 2)
        if (bit < LANES) x += swap_lanes(x, bit);
    return x[0];
}

INLINE float largest_of(Floats x) {
    UNROLLED for (int bit = 8; bit > 0; bit /= 2)
        if (bit < LANES) x = larger(swap_lanes(x, bit), x);
    return x[0];
}

INLINE Ints load_ints(const void *from) { return *(const LooseInts *)from; }
INLINE Floats load(const void *from) { return (Floats)load_ints(from); }
INLINE void store(float *to, Floats x) { *(LooseInts *)to = (Ints)x; }

INLINE Floats load_as(Type type, const void *from) {
    if (type == FLOAT32) return load(from);
    if (type == BFLOAT16) return (Floats)((Bits)widen_halves(*(const LooseHalves *)from) << 16);
    if (type == FLOAT16) return from_float16(*(const LooseHalves *)from);
    if (type == INT8) return to_floats(load_bytes_as_ints(from));
    // E4M3 is a float16 over 256, once the copy of its sign in bit 14 is cleared. Only a NaN carries into that bit.
    Halves shifted = load_signed_bytes(from) << 7;
    return from_float16(shifted ^ ((shifted + 0x80) & 0x4000)) * 256;
}

// For the end of a row: touch only `count` elements, if that is less than a vector. Missing lanes are zero.
INLINE Floats load_some_as(Type type, const void *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load_as(type, from);
    char padded[sizeof(Floats)] = {0};
    memcpy(padded, from, count * size_of(type));
    return load_as(type, padded);
}

INLINE Floats load_some(const float *from, int64_t count) { return load_some_as(FLOAT32, from, count); }

INLINE void store_some(float *to, Floats x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) store(to, x);
    else for (int i = 0; i < count; i++) to[i] = x[i];
}

// Round a finite magnitude to a float with fewer bits, ties to even.
INLINE Ints narrow_magnitude(Ints magnitude, int mantissa_bits, int bias) {
    int dropped = 23 - mantissa_bits;
    Bits rounded = (Bits)magnitude + ((1u << (dropped - 1)) - 1) + (((Bits)magnitude >> dropped) & 1);
    Ints normal = (Ints)(rounded >> dropped) - ((127 - bias) << mantissa_bits);
    Ints subnormal_unit = splat_int((127 - bias + 1 + dropped) << 23); // adding it leaves the count in the low bits
    Ints subnormal = (Ints)((Floats)magnitude + (Floats)subnormal_unit) - subnormal_unit;
    return choose_ints(magnitude < (127 - bias + 1) << 23, subnormal, normal);
}

// Each lane's bits in a narrower type. NaN stays NaN. E4M3 saturates, but has only NaN to hold an infinity.
INLINE Ints narrow(Type type, Floats x) {
    if (type == FLOAT32) return (Ints)x;
    Ints magnitude = magnitude_bits(x), negative = (Ints)x < 0;
    if (type == E4M3) {
        Ints bits = narrow_magnitude(magnitude, 3, 7);
        bits = choose_ints(bits > 0x7E, splat_int(0x7E), bits);
        return bits | ((magnitude >= 0x7F800000) & 0x7F) | (negative & 0x80);
    }
    Ints bits = type == FLOAT16 ? narrow_magnitude(magnitude, 10, 15) : narrow_magnitude(magnitude, 7, 127);
    Ints infinity = splat_int(type == FLOAT16 ? 0x7C00 : 0x7F80);
    return choose_ints(bits > infinity, infinity, bits) | ((x != x) & 0x7FFF) | (negative & 0x8000);
}

// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
static const float ROUNDER = 0x1.8p23f;

INLINE Ints to_nearest(Floats x) { return (Ints)((Bits)(x + ROUNDER) - (Bits)splat(ROUNDER)); }

// Within 3e-7 of exp(x). Zero below -87, and it stops growing at 88.
INLINE Floats exponential(Floats x) {
    x = choose(x > 88, splat(88), x);
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), power = shifted - ROUNDER;
    Floats rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
    Floats series = splat(1.f / 720);
    const float coefficients[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = multiply_add(series, rest, splat(coefficients[i]));
    return (Floats)((Ints)(series * (Floats)(((Bits)shifted + 127) << 23)) & ~(x < -87));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

INLINE float sum_of_squares(const float *x, int64_t count) {
    Floats sum = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats some = load_some(x + i, count - i);
        sum = multiply_add(some, some, sum);
    }
    return total_of(sum);
}

// Floats order as their bits do, with NaN on top: so a NaN or an infinity reaches the scale, and the output.
INLINE float largest_magnitude(const float *x, int count) {
    Ints largest = {0};
    for (int i = 0; i < count; i += LANES) {
        Ints bits = magnitude_bits(load(x + i));
        largest = choose_ints(bits > largest, bits, largest);
    }
    return ((Floats)splat_int(largest_lane(largest)))[0];
}
