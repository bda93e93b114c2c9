// What follows the logits, for one node at a time.
#pragma once
#include "norm.h"

enum { RESCORED = 24, SCAN = 8 * LANES };

// The greatest of up to SCAN scores. Most runs hold nothing of note, and this passes over them.
INLINE float greatest_from(const float *scores, int64_t first, int64_t count) {
    Floats peaks = all(-INFINITY);
    for (int64_t at = first; at < smaller(first + SCAN, count); at += LANES)
        peaks = greater(load_within(scores, at, count, -INFINITY), peaks);
    return greatest(peaks);
}

// Puts an entry into a list that is in falling order, after its equals. The last drops out.
INLINE void insert(int64_t *ids, float *scores, int64_t count, int64_t id, float score) {
    int64_t at = count - 1;
    for (; at && scores[at - 1] < score; at--) {
        ids[at] = ids[at - 1];
        scores[at] = scores[at - 1];
    }
    ids[at] = id;
    scores[at] = score;
}

// The best `count` of the logits. Even if those are NaN, every id is one of the vocabulary.
static void find_best(const float *logits, int64_t vocabulary, int64_t *ids, float *scores, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        ids[at] = at;
        scores[at] = -INFINITY;
    }
    for (int64_t first = 0; first < vocabulary; first += SCAN) {
        if (!(greatest_from(logits, first, vocabulary) > scores[count - 1])) continue;
        for (int64_t id = first; id < smaller(first + SCAN, vocabulary); id++)
            if (logits[id] > scores[count - 1]) insert(ids, scores, count, id, logits[id]);
    }
}

static void choose_task(const void *work, int64_t node, UNUSED int thread) {
    const Run *run = ((const Work *)work)->run;
    const Choose *call = &((const Work *)work)->call->choose;
    const float *logits = (float *)run->table[call->logits] + node * call->vocabulary;
    float best;
    find_best(logits, call->vocabulary, (int64_t *)run->table[call->ids] + node, &best, 1);
    Floats sums = all(0);
    for (int64_t at = 0; at < call->vocabulary; at += LANES) sums += load_within(logits, at, call->vocabulary, 0);
    ((bool *)run->table[call->not_finite])[node] = !(fabsf(total(sums)) < 3e38f);
}

// The best few by the rounded head are scored again by the exact one, and put in order.
static void rank_task(const void *work, int64_t node, UNUSED int thread) {
    const Run *run = ((const Work *)work)->run;
    const Rank *call = &((const Work *)work)->call->rank;
    const int64_t vocabulary = call->vocabulary, width = call->width, listed = smaller(RESCORED, vocabulary);
    const float *hidden = (float *)run->table[call->hidden] + node * width;
    const float *weight = run->table[call->weight], *bias = run->table[call->bias];
    float *logits = (float *)run->table[call->logits] + node * vocabulary, scores[RESCORED];
    int64_t ids[RESCORED];
    find_best(logits, vocabulary, ids, scores, listed);
    for (int64_t at = 0; at < listed; at++) {
        int64_t id = ids[at];
        logits[id] = dot(hidden, weight + id * width, width) * (float)call->scale + (bias ? bias[id] : 0);
        insert(ids, scores, at + 1, id, logits[id]);
    }
    Floats shares = all(0);
    for (int64_t at = 0; at < vocabulary; at += LANES)
        shares += decay(-greater(all(0), scores[0] - load_within(logits, at, vocabulary, -INFINITY)));
    float log_total = scores[0] + logf(total(shares));
    for (int64_t at = 0; at < call->count; at++) {
        ((int64_t *)run->table[call->ranked])[node * call->count + at] = ids[at];
        ((float *)run->table[call->scores])[node * call->count + at] = scores[at];
        ((float *)run->table[call->logprobs])[node * call->count + at] = scores[at] - log_total;
    }
}
