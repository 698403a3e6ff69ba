// How fast all cores together can read memory that no cache holds: the ceiling for decoding.
//
//     gcc -O2 -march=native -fopenmp benchmarks/bandwidth.c -o /tmp/bandwidth && /tmp/bandwidth
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 1 << 30, ROUNDS = 15 };
typedef long Vector __attribute__((vector_size(32)));

// Each thread reads `streams` runs side by side.
static double gigabytes_a_second(const Vector *memory, int streams) {
    long total = 0;
    double began = omp_get_wtime();
    long run = BYTES / sizeof(Vector) / streams / omp_get_max_threads() - 130; // not a power of two
#pragma omp parallel reduction(+ : total)
    {
        const Vector *share = memory + omp_get_thread_num() * streams * run;
        Vector sum = {0};
        for (long i = 0; i < run; i += 2)
            for (int s = 0; s < streams; s++) sum += share[s * run + i] + share[s * run + i + 1];
        total += sum[0] + sum[1] + sum[2] + sum[3];
    }
    if (total == 0) abort(); // using the sum keeps the compiler from dropping the reads
    return BYTES / (omp_get_wtime() - began) / 1e9;
}

static int ascending(const void *a, const void *b) { return *(const double *)a > *(const double *)b ? 1 : -1; }

int main(void) {
    Vector *memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    for (int streams = 1; streams <= 8; streams *= 2) {
        double rates[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) rates[round] = gigabytes_a_second(memory, streams);
        qsort(rates, ROUNDS, sizeof *rates, ascending);
        printf("%d streams a thread: median %.1f GB/s\n", streams, rates[ROUNDS / 2]);
    }
}
