// A program is a list of kernel calls. An eager op is a program of one call, and a recorded step a long one.
//
// Each call is a run of 8-byte words: the kernel's number, how many words follow, and then the kernel's
// argument struct, whose every field is a pointer, an int64_t or a double. Python writes them in field order.
#pragma once

#include <stdbool.h>

#include "pool.h"

#define KERNELS(X) \
    X(pack_quantized, PackQuantized) \
    X(factor_groups, FactorGroups) \
    X(pack_rounded, PackRounded) \
    X(pack_dense, PackDense) \
    X(quantize_int4, QuantizeInt4) \
    X(quantized_linear, QuantizedLinear) \
    X(gated_linear, GatedLinear) \
    X(top_linear, TopLinear) \
    X(dense_linear, DenseLinear) \
    X(head_linear, HeadLinear) \
    X(route, Route) \
    X(group_choices, GroupChoices) \
    X(grouped_linear, GroupedLinear) \
    X(combine, Combine) \
    X(embed, Embed) \
    X(embed_packed, EmbedPacked) \
    X(take_rows, TakeRows) \
    X(rms_norm, RmsNorm) \
    X(add, Add) \
    X(copy, Copy) \
    X(activate, Activate) \
    X(clamped_swiglu, ClampedSwiglu) \
    X(scale, Scale) \
    X(scale_rows, ScaleRows) \
    X(hadamard, Hadamard) \
    X(rotate, Rotate) \
    X(rotate_adjacent, Rotate) \
    X(rope_and_cache, RopeAndCache) \
    X(cache_latent, CacheLatent) \
    X(attention, Attention) \
    X(causal_conv, CausalConv) \
    X(gated_delta, GatedDelta) \
    X(selective_scan, SelectiveScan) \
    X(penalize, Penalize) \
    X(sample, Sample) \
    X(add_low_rank, AddLowRank) \
    X(look_up_low_rank, LookUpLowRank) \
    X(layer_norm, LayerNorm) \
    X(unpack_nibbles, UnpackNibbles)

#define NUMBER_OF(name, Arguments) KERNEL_##name,
enum { KERNELS(NUMBER_OF) };

// NULL, or what went wrong.
typedef const char *Fault;

// All the kernels, compiled for one instruction set.
typedef struct {
    const char *name;
    int tile_width; // outputs that a quantized weight keeps side by side
    Fault (*call)(Pool *pool, int64_t kernel, const void *arguments, size_t bytes);
    void (*foresee)(Upcoming *upcoming, int64_t kernel, const void *arguments, size_t bytes); // adds to `upcoming`
} Isa;

// The instruction sets that this processor has, fastest first; NULL past the last.
const Isa *supported_isa(int index);

Fault run_program(const Isa *isa, Pool *pool, const int64_t *words, size_t count);
