// Halve the bytes of K-quants' scales. In their file each is a small multiple of a float16 unit that its span shares,
// and that unit is found again.
#pragma once

#include "tiles.h"

enum { SPAN_GROUPS = 2 * SPAN_BLOCKS }; // at most

static const float EXACT = 0x1p-26f; // squared errors that float32's own rounding may leave

// How many units the value of largest magnitude may be, up to a 0. An importance matrix can leave it short of the limit.
static const float SYMMETRIC_EXTREMES[] = {-128, -32, -31, -30, 0};                 // Q6_K, then Q3_K and IQ4_XS
static const float OFFSET_EXTREMES[] = {63, 15, 62, 61, 60, 59, 58, 57, 56, 14, 0}; // Q4_K and Q5_K, or Q2_K

// `scales` and `offsets` are row-major. `errors` gets each tile's mean squared error, relative to the scales.
typedef struct {
    uint8_t *groups;
    float *errors;
    const float *scales, *offsets;
    int64_t outputs, inputs, group_size, excess;
} FactorGroups;

// One vector of outputs in one span.
typedef struct { Floats values[SPAN_GROUPS], inverse_scales[SPAN_GROUPS]; int64_t count; } SpanValues;

// Rounded, and clamped to an int8.
INLINE Ints multiples_of(Floats values, Floats inverse_unit) {
    const Floats multiples = larger(splat(-128), values * inverse_unit);
    return to_nearest(-larger(splat(-127), -multiples));
}

// Zero has a large inverse, so that it may be multiplied by zero.
INLINE Floats inverse_of(Floats x) { return choose(x == 0, splat(0x1p100f), 1 / x); }

INLINE Floats squared_errors(const SpanValues *span, Floats unit) {
    const Floats inverse = inverse_of(unit);
    Floats sum = {0};
    for (int64_t g = 0; g < span->count; g++) {
        const Floats error = to_floats(multiples_of(span->values[g], inverse)) * unit - span->values[g];
        const Floats relative = error * span->inverse_scales[g];
        sum = multiply_add(relative, relative, sum);
    }
    return sum;
}

INLINE void store_units(uint8_t *to, Floats units) {
    *(LooseHalves *)to = __builtin_convertvector(narrow(FLOAT16, units), Halves);
}

// Try a unit for each of `extremes`, and store the best with its multiples.
// Returns the squared errors, which are infinite if a value is not finite or a unit would not be.
INLINE Floats factor_span(uint8_t *units, uint8_t *multiples, int64_t stride, const SpanValues *span,
                          const float *extremes) {
    Floats extreme = {0}, best = {0}, least = splat(INFINITY);
    for (int64_t g = 0; g < span->count; g++)
        extreme = choose(magnitude_bits(span->values[g]) > magnitude_bits(extreme), span->values[g], extreme);
    for (; *extremes && total_of(least) > EXACT; extremes++) {
        store_units(units, extreme / *extremes); // and read back, so as to judge it as a float16
        const Floats unit = load_as(FLOAT16, units), errors = squared_errors(span, unit);
        best = choose(errors < least, unit, best);
        least = choose(errors < least, errors, least);
    }
    store_units(units, best);
    const Floats inverse = inverse_of(best);
    for (int64_t g = 0; g < span->count; g++)
        store_low_bytes(multiples + g * stride, multiples_of(span->values[g], inverse));
    return least;
}

// Outputs past the last repeat it.
INLINE void gather_span(Floats to[], const float *from, const FactorGroups *op, int64_t first_output, int64_t count) {
    const int64_t groups = op->inputs / op->group_size;
    for (int i = 0; i < LANES; i++) {
        const float *row = from + min(first_output + i, op->outputs - 1) * groups;
        for (int64_t g = 0; g < count; g++) to[g][i] = row[g];
    }
}

static void factor_tile(const void *job, int64_t tile, int thread) {
    const FactorGroups *op = job;
    const int64_t groups = op->inputs / op->group_size, span_groups = SPAN / op->group_size;
    const Origin origin = op->offsets ? OFFSETS : SYMMETRIC;
    const int64_t stride = multiples_bytes(origin);
    const float *extremes = op->offsets ? OFFSET_EXTREMES : SYMMETRIC_EXTREMES;
    uint8_t *units = op->groups + tile * spans_bytes(op->inputs, op->group_size, origin);
    Floats errors = {0};
    for (int64_t first = 0; first < groups; first += span_groups, units += (2 + span_groups) * stride)
        for (int v = 0; v < 2; v++) {
            const int64_t first_output = tile * TILE + v * LANES;
            uint8_t *unit = units + v * 2 * LANES, *multiples = units + 2 * stride + v * LANES;
            SpanValues span;
            span.count = span_groups;
            gather_span(span.values, op->scales + first, op, first_output, span.count);
            for (int64_t g = 0; g < span.count; g++) span.inverse_scales[g] = inverse_of(span.values[g]);
            errors += factor_span(unit, multiples, stride, &span, extremes);
            if (!op->offsets) continue;

            // What shares a unit is the minimum, the weight of code 0.
            Floats offsets[SPAN_GROUPS];
            gather_span(offsets, op->offsets + first, op, first_output, span.count);
            for (int64_t g = 0; g < span.count; g++) span.values[g] = offsets[g] - (float)op->excess * span.values[g];
            errors += factor_span(unit + 2 * TILE, multiples + TILE, stride, &span, extremes);
        }
    op->errors[tile] = total_of(errors) / (groups * TILE);
}

static Fault factor_groups(Pool *pool, const FactorGroups *op) {
    if (op->group_size != LARGEST_BLOCK && op->group_size != LARGEST_BLOCK / 2) return "no kernel for these groups";
    if (op->inputs % SPAN) return "the inputs are not whole spans";
    pool_run(pool, factor_tile, op, divide_up(op->outputs, TILE), op->inputs * TILE);
    return NULL;
}
