// Vectors of LANES 32-bit lanes, and what each instruction set must add to the compiler's operators on them.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__OPTIMIZE__) // the loops rely on inlining to be specialized; a debug build would only swell
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define INLINE static inline
#define UNROLLED
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Pairs __attribute__((vector_size(4 * LANES))); // two to a lane
typedef uint16_t Halves __attribute__((vector_size(2 * LANES))); // one to a lane
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

// For memory of any alignment and type.
typedef Ints LooseInts __attribute__((aligned(1), may_alias));
typedef Halves LooseHalves __attribute__((aligned(1), may_alias));
typedef int32_t LooseInt __attribute__((aligned(1), may_alias));

INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats larger(Floats a, Floats b); // b, if either is NaN
INLINE Floats from_float16(Halves x);
INLINE Ints widen_halves(Halves x);
INLINE Ints load_to_all_lanes(const void *from);
INLINE Halves load_signed_bytes(const void *from);
INLINE Ints load_bytes_as_ints(const void *from); // signed too
INLINE Pairs load_bytes_as_pairs(const void *from); // signed too
INLINE void store_low_bytes(void *to, Ints x);
INLINE int32_t largest_lane(Ints x);
INLINE int32_t sum_of_lanes(Ints x);

// Replace each byte, which is under 16, by that entry of a table that repeats every 16 bytes.
INLINE Ints look_up(Ints table, Ints bytes);

// The sum of the two products of each lane's signed 16-bit halves.
INLINE Ints dot_pairs(Ints a, Ints b);
INLINE Ints add_dot_pairs(Ints sum, Ints a, Ints b); // it wraps

// Add to each lane of `sum` the products of its four weight bytes and its four signed input bytes.
// Wide weights take a whole byte, and are stored as their value plus WIDE_OFFSET.
INLINE Ints dot_wide(Ints sum, Ints weights, Ints inputs);

// The same for small unsigned weights. Where SMALL_SUMS_ARE_PAIRS, a lane keeps two wrapping 16-bit sums, of
// its first two products and of its last two.
INLINE Ints dot_small(Ints sum, Ints weights, Ints inputs);
