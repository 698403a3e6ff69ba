// How a quantized weight is asked for ahead of its use. For a few rows, this sets the pace.
#pragma once

#include "tiles.h"

enum {
    // Bytes: as many lines on their way as the memory's latency needs. More slow down cores that share a link to it.
    ONE_RUN_AHEAD = 4096,
    SMALLEST_UNCACHED_SHARE = 512 << 10,
};

// A thread that reads so much in one call reads more in a step than its caches hold, so none of it is worth keeping.
INLINE bool outgrows_caches(int64_t bytes, int64_t threads) { return bytes >= threads * SMALLEST_UNCACHED_SHARE; }

typedef enum {
    IN_STREAMS,   // asked for into L2, and later into L1
    IN_ONE_RUN,   // asked for into L1
    NON_TEMPORAL, // in one run that does not pass into L3 when it leaves L2
} Reading;

// How many bytes ahead of its use L1 asks for each array.
typedef struct { Reading reading; int64_t codes, high, groups; } Lookahead;

INLINE Lookahead lookahead_of(const QuantizedWeight *w, bool is_read_once, int64_t threads) {
    if (w->is_one_run) {
        const int64_t codes = w->inputs / 4 * quad_bytes(w->coding);
        const bool is_non_temporal = is_read_once && outgrows_caches(divide_up(w->outputs, TILE) * codes, threads);
        // Each array is asked for the same number of inputs ahead.
        return (Lookahead){
            .reading = is_non_temporal ? NON_TEMPORAL : IN_ONE_RUN,
            .codes = ONE_RUN_AHEAD,
            .high = ONE_RUN_AHEAD * high_bytes(w->coding, w->inputs) / codes,
            .groups = max(ONE_RUN_AHEAD * tile_groups_bytes(w) / codes, 2 * LINE_BYTES),
        };
    }
    int64_t ahead = L1_AHEAD;
#if defined(__x86_64__)
    // Zen reads the streams about a tenth faster when fewer lines are on their way.
    if (__builtin_cpu_is("amd")) ahead /= 2;
#endif
    return (Lookahead){IN_STREAMS, ahead, ahead, ahead};
}

// For an array that is about to move on by `step` bytes.
INLINE void prefetch_array(const uint8_t *array, int64_t step, int64_t ahead, Reading reading) {
    UNROLLED for (int line = 0; line < step; line += LINE_BYTES) {
        if (reading == NON_TEMPORAL) prefetch_non_temporal(array + ahead + line);
        else prefetch_to_l1(array + ahead + line);
        if (reading == IN_STREAMS) prefetch_to_l2(array + L2_AHEAD + line);
    }
}

// For a tile that is about to move on by a block.
INLINE void prefetch_codes(const Tile *tile, Coding coding, int block, Lookahead ahead) {
    const int64_t block_bytes = block / 4 * quad_bytes(coding);
    if (ahead.reading == NON_TEMPORAL) prefetch_array(tile->streams[0], block_bytes, ONE_RUN_AHEAD, NON_TEMPORAL);
    else if (ahead.reading == IN_ONE_RUN) prefetch_array(tile->streams[0], block_bytes, ONE_RUN_AHEAD, IN_ONE_RUN);
    else UNROLLED for (int s = 0; s < STREAMS; s++)
        prefetch_array(tile->streams[s], block_bytes / STREAMS, ahead.codes, IN_STREAMS);
    prefetch_array(tile->high, high_bytes(coding, block), ahead.high, ahead.reading);
}
