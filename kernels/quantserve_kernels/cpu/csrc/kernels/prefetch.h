// How a quantized weight is asked for ahead of its use. For a few rows, this sets the pace.
#pragma once

#include "tiles.h"

enum {
    // Bytes: as many lines on their way as the memory's latency needs. More slow down cores that share a link to it.
    ONE_RUN_AHEAD = 4096,
    SMALLEST_STREAMED_SHARE = 512 << 10,
};

// A thread that reads so much in one layer reads more in a step than its caches hold, so none of it is worth keeping.
INLINE bool outgrows_caches(int64_t bytes, int64_t threads) { return bytes >= threads * SMALLEST_STREAMED_SHARE; }

// How many bytes ahead an array is prefetched into each cache. With an `l2` of 0, only L1 asks.
// What is streamed does not pass into L3 when it leaves L2.
typedef struct { int64_t l1, l2; bool is_streamed; } Lookahead;

typedef struct { Lookahead codes, high, groups; } Lookaheads;

INLINE Lookaheads lookaheads_of(const QuantizedWeight *w, bool is_read_once, int64_t threads) {
    if (w->is_one_run) {
        // Each array is asked for the same number of inputs ahead.
        const int64_t codes = w->inputs / 4 * quad_bytes(w->coding), high = high_bytes(w->coding, w->inputs);
        const bool is_streamed = is_read_once && outgrows_caches(divide_up(w->outputs, TILE) * codes, threads);
        return (Lookaheads){
            .codes = {ONE_RUN_AHEAD, 0, is_streamed},
            .high = {ONE_RUN_AHEAD * high / codes, 0, is_streamed},
            .groups = {max(ONE_RUN_AHEAD * tile_groups_bytes(w) / codes, 2 * LINE_BYTES), 0, is_streamed},
        };
    }
    Lookahead ahead = {L1_AHEAD, L2_AHEAD, false};
#if defined(__x86_64__)
    // Zen reads the streams about a tenth faster when fewer lines are on their way.
    if (__builtin_cpu_is("amd")) ahead.l1 /= 2;
#endif
    return (Lookaheads){ahead, ahead, ahead};
}

// For an array that is about to move on by `step` bytes.
INLINE void prefetch_array(const uint8_t *array, int64_t step, Lookahead ahead) {
    if (ahead.is_streamed) {
        UNROLLED for (int line = 0; line < step; line += LINE_BYTES) prefetch_once(array + ahead.l1 + line);
        return;
    }
    UNROLLED for (int line = 0; line < step; line += LINE_BYTES) {
        prefetch_to_l1(array + ahead.l1 + line);
        if (ahead.l2) prefetch_to_l2(array + ahead.l2 + line);
    }
}

// For a tile that is about to move on by a block.
INLINE void prefetch_codes(const Tile *tile, Coding coding, int block, bool is_one_run, const Lookaheads *ahead) {
    const int64_t block_bytes = block / 4 * quad_bytes(coding);
    if (is_one_run) prefetch_array(tile->streams[0], block_bytes, (Lookahead){ONE_RUN_AHEAD, 0, ahead->codes.is_streamed});
    else UNROLLED for (int s = 0; s < STREAMS; s++) prefetch_array(tile->streams[s], block_bytes / STREAMS, ahead->codes);
    prefetch_array(tile->high, high_bytes(coding, block), ahead->high);
}
