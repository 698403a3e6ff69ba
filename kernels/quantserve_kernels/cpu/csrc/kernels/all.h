// The kernels are written once, over isa/types.h. Each instruction set's file includes them all.
#pragma once

#include "activation.h"
#include "attention.h"
#include "dense.h"
#include "factoring.h"
#include "grouped.h"
#include "hadamard.h"
#include "kv_cache.h"
#include "latent.h"
#include "low_rank.h"
#include "pack.h"
#include "packed_embedding.h"
#include "penalize.h"
#include "quantize_int4.h"
#include "quantized.h"
#include "recurrent.h"
#include "rotary.h"
#include "routing.h"
#include "rowwise.h"
#include "sample.h"
#include "scan.h"
#include "top_linear.h"

static Fault call_kernel(Pool *pool, int64_t kernel, const void *arguments, size_t bytes) {
#define CALL_IF_CHOSEN(name, Arguments) \
    if (kernel-- == 0) return bytes == sizeof(Arguments) ? name(pool, arguments) : "wrong arguments for " #name;
    KERNELS(CALL_IF_CHOSEN)
    return "no such kernel";
}

static void foresee(Upcoming *upcoming, int64_t kernel, const void *arguments, size_t bytes) {
    if (kernel == KERNEL_add_low_rank && bytes == sizeof(AddLowRank)) foresee_low_rank(upcoming, arguments);
}
