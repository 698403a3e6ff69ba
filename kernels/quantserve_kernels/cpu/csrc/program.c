#include "program.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Isa avx512_vnni_isa, avx512_isa, avx2_isa, neon_isa, portable_isa;

const Isa *supported_isa(int index) {
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512bw");
    if (avx512 && __builtin_cpu_supports("avx512vnni") && index-- == 0) return &avx512_vnni_isa;
    if (avx512 && index-- == 0) return &avx512_isa;
    if (avx2 && index-- == 0) return &avx2_isa;
#elif defined(__aarch64__) && defined(__linux__)
    if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) && index-- == 0) return &neon_isa;
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
    if (index-- == 0) return &neon_isa;
#endif
    return index == 0 ? &portable_isa : NULL;
}

Fault run_program(const Isa *isa, Pool *pool, const int64_t *words, size_t count) {
    Fault fault = NULL;
    pool_lock(pool);
    for (const int64_t *call = words, *next; call < words + count && !fault; call = next) {
        next = call + 2 + call[1];
        pool_upcoming(pool)->count = 0;
        if (next < words + count) isa->foresee(pool_upcoming(pool), next[0], next + 2, next[1] * sizeof *next);
        fault = isa->call(pool, call[0], call + 2, call[1] * sizeof *call);
    }
    pool_unlock(pool);
    return fault;
}
