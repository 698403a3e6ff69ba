// The paged cache, and the kernel that rotates queries and keys and fills it.
#pragma once

#include "fixed_point.h"
#include "rotary.h"

// A head's page of keys is [dimension][token] and its page of values [token][dimension]: each is the right-hand
// matrix of one of attention's products. The values are followed by a sweep of slack, which may be read.
// A cache of INT16 is laid out as fixed_point.h says.
enum { PAGE = PANEL, TOKENS_A_TASK = 64 };

typedef struct {
    char *keys, *values; // [head][block][page]: a head's pages in a fixed stride would share few cache sets
    int64_t type, blocks, heads, head_dim;
    double key_scale, value_scale;
} Cache;

INLINE int64_t page_offset(const Cache *cache, int64_t block, int64_t head) {
    return (head * cache->blocks + block) * PAGE * cache->head_dim * size_of(cache->type);
}

static Fault check_slots(const Cache *cache, const int32_t *slots, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (slots[i] >= cache->blocks * PAGE) return "a slot is outside the cache";
    return NULL;
}

typedef struct {
    Heads q, k, v;
    Rows angles;
    Cache cache;
    const int32_t *slots;
    int64_t rows, heads, rotated;
} RopeAndCache;

// Write a vector's first `count` lanes as elements `first`, `first + step`, ... of a page.
INLINE void put(Type type, char *page, int64_t first, int64_t step, Floats x, float scale, int64_t count) {
    int32_t bits[LANES];
    *(LooseInts *)bits = narrow(type, type == E4M3 ? x / scale : x);
    for (int64_t i = 0; i < min(count, LANES); i++)
        memcpy(page + (first + i * step) * size_of(type), &bits[i], size_of(type));
}

INLINE void cache_token(const RopeAndCache *op, Type type, int64_t row, int64_t head) {
    const Cache cache = op->cache;
    int64_t token = op->slots[row] % PAGE, offset = page_offset(&cache, op->slots[row] / PAGE, head);
    int64_t half = op->rotated / 2, size = cache.head_dim;
    const float *k = head_of(op->k, row, head), *v = head_of(op->v, row, head);
    char *keys = cache.keys + offset, *values = cache.values + offset;
    for (int64_t i = 0; i < half; i += LANES) {
        Floats turned[2];
        rotate_halves(turned, k, row_of(op->angles, row), half, i);
        for (int side = 0; side < 2; side++)
            put(type, keys, (side * half + i) * PAGE + token, PAGE, turned[side], cache.key_scale, half - i);
    }
    for (int64_t i = op->rotated; i < size; i += LANES)
        put(type, keys, i * PAGE + token, PAGE, load_some(k + i, size - i), cache.key_scale, size - i);
    for (int64_t i = 0; i < size; i += LANES)
        put(type, values, token * size + i, 1, load_some(v + i, size - i), cache.value_scale, size - i);
}

static void cache_codes(const RopeAndCache *op, int64_t row, int64_t head) {
    const Cache cache = op->cache;
    const int64_t offset = page_offset(&cache, op->slots[row] / PAGE, head), size = cache.head_dim;
    const float *k = head_of(op->k, row, head);
    float key[size];
    for (int64_t i = op->rotated / LANES * LANES; i < size; i += LANES) store(key + i, load(k + i));
    rotate_head(key, k, row_of(op->angles, row), op->rotated / 2);
    put_codes(cache.keys + offset, cache.values + offset, op->slots[row] % PAGE, key, head_of(op->v, row, head), size);
}

// A task has one cached head, so that threads seldom share a page.
static void rope_task(const void *job, int64_t index, int thread) {
    const RopeAndCache *op = job;
    int64_t head = index % op->cache.heads, first = index / op->cache.heads * TOKENS_A_TASK;
    int64_t group = op->heads / op->cache.heads, half = op->rotated / 2;
    for (int64_t row = first; row < min(op->rows, first + TOKENS_A_TASK); row++) {
        for (int64_t query = head * group; half && query < (head + 1) * group; query++)
            rotate_head(head_of(op->q, row, query), head_of(op->q, row, query), row_of(op->angles, row), half);
        if (op->slots[row] < 0) continue;
        switch (op->cache.type) {
        case BFLOAT16: cache_token(op, BFLOAT16, row, head); break;
        case FLOAT16: cache_token(op, FLOAT16, row, head); break;
        case E4M3: cache_token(op, E4M3, row, head); break;
        case INT16: cache_codes(op, row, head); break;
        default: cache_token(op, FLOAT32, row, head);
        }
    }
}

static Fault rope_and_cache(Pool *pool, const RopeAndCache *op) {
    Fault fault = check_slots(&op->cache, op->slots, op->rows);
    if (fault) return fault;
    int64_t tasks = divide_up(op->rows, TOKENS_A_TASK) * op->cache.heads;
    pool_run(pool, rope_task, op, tasks, min(op->rows, TOKENS_A_TASK) * op->cache.head_dim * 32);
    return NULL;
}
