// The penalties of penalties.py. Most tokens of a vocabulary have not been seen, and their logits are not touched.
#pragma once

#include "sample.h"

enum { IN_ANSWER = 2 };

typedef struct {
    Rows logits;
    int64_t logit_rows, vocabulary;
    int32_t *counts;
    int64_t requests, count;
    const int32_t *rows, *request_indexes, *new_tokens;
    const float *repetition, *presence, *frequency;
} Penalize;

static void penalize_row(const void *job, int64_t index, int thread) {
    const Penalize *op = job;
    float *logits = row_of(op->logits, op->rows[index]), repetition = op->repetition[index];
    int32_t *counts = op->counts + op->request_indexes[index] * op->vocabulary;
    if (op->new_tokens[index] >= 0) counts[op->new_tokens[index]] += IN_ANSWER;
    for (int64_t first = 0; first < op->vocabulary; first += LANES) {
        int64_t end = min(first + LANES, op->vocabulary);
        if (end - first == LANES && !any_lane(load_ints(counts + first) != 0)) continue;
        for (int64_t token = first; token < end; token++) {
            if (!counts[token]) continue;
            float logit = logits[token] > 0 ? logits[token] / repetition : logits[token] * repetition;
            int32_t answered = counts[token] / IN_ANSWER;
            logits[token] = answered ? logit - (op->presence[index] + op->frequency[index] * answered) : logit;
        }
    }
}

static Fault penalize(Pool *pool, const Penalize *op) {
    for (int64_t i = 0; i < op->count; i++) {
        if ((uint32_t)op->rows[i] >= op->logit_rows || (uint32_t)op->request_indexes[i] >= op->requests)
            return "a penalized row does not exist";
        if (op->new_tokens[i] >= op->vocabulary) return "a counted token is outside the vocabulary";
    }
    pool_run(pool, penalize_row, op, op->count, op->vocabulary);
    return NULL;
}
