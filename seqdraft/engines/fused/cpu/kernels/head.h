// What follows the logits, for one node at a time.
#pragma once
#include "norm.h"

enum {
    RESCORED = 24,
    SCAN = 8 * LANES,     // scores that are skipped together, if none is among the best so far
    SUMMED = 32 * LANES,  // exponentials per partial sum, since small terms would round away in a total near 1
};

INLINE float max_of(const float *scores, int64_t count) {
    Floats maxima = broadcast(-INFINITY);
    for (int64_t at = 0; at < count; at += LANES) maxima = maximum(load_within(scores, at, count, -INFINITY), maxima);
    return reduce_max(maxima);
}

// The sum of exp(score - largest). A score above `largest` counts as equal to it.
static float sum_of_exponentials(const float *scores, int64_t count, float largest) {
    Floats sums = broadcast(0);
    for (int64_t first = 0; first < count; first += SUMMED) {
        Floats part = broadcast(0);
        for (int64_t at = first; at < smaller(first + SUMMED, count); at += LANES)
            part += exp_nonpositive(-maximum(broadcast(0), largest - load_within(scores, at, count, -INFINITY)));
        sums += part;
    }
    return total(sums);
}

// Inserts into a descending top-k list, after any equal scores, and drops the last entry.
INLINE void insert(int64_t *ids, float *scores, int64_t count, int64_t id, float score) {
    int64_t at = count - 1;
    for (; at && scores[at - 1] < score; at--) {
        ids[at] = ids[at - 1];
        scores[at] = scores[at - 1];
    }
    ids[at] = id;
    scores[at] = score;
}

// The top `count` logits. Even if the logits are NaN, every id lies within the vocabulary.
static void top_k(const float *logits, int64_t vocabulary, int64_t *ids, float *scores, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        ids[at] = at;
        scores[at] = -INFINITY;
    }
    for (int64_t first = 0; first < vocabulary; first += SCAN) {
        if (!(max_of(logits + first, smaller(SCAN, vocabulary - first)) > scores[count - 1])) continue;
        for (int64_t id = first; id < smaller(first + SCAN, vocabulary); id++)
            if (logits[id] > scores[count - 1]) insert(ids, scores, count, id, logits[id]);
    }
}

static void argmax_task(const void *work, int64_t node, UNUSED int thread) {
    const Run *run = ((const Work *)work)->run;
    const Argmax *call = &((const Work *)work)->call->argmax;
    const float *logits = (float *)run->table[call->logits] + node * call->vocabulary;
    float best;
    top_k(logits, call->vocabulary, (int64_t *)run->table[call->ids] + node, &best, 1);
    Floats sums = broadcast(0);
    for (int64_t at = 0; at < call->vocabulary; at += LANES) sums += load_within(logits, at, call->vocabulary, 0);
    ((bool *)run->table[call->not_finite])[node] = !(fabsf(total(sums)) < 3e38f);
}

typedef struct {
    int64_t count, ids[RESCORED];
    float scores[RESCORED];
    float last;  // the lowest of the listed ids' logits before rescoring
} Shortlist;

// The best few of a node's logits, scored again by the exact head and put in that order.
static Shortlist rescored(const Run *run, const Rescore *call, int64_t node, int thread) {
    const float *hidden = (float *)run->table[call->hidden] + node * call->width;
    const float *bias = run->table[call->bias];
    float *row = scratch_of(run, thread), *logits = (float *)run->table[call->logits] + node * call->vocabulary;
    Shortlist best = {.count = smaller(RESCORED, call->vocabulary)};
    top_k(logits, call->vocabulary, best.ids, best.scores, best.count);
    best.last = best.scores[best.count - 1];
    for (int64_t at = 0; at < best.count; at++) {
        int64_t id = best.ids[at];
        read_row(run, call->weight, id, 4 * call->width, row);
        logits[id] = dot(hidden, row, call->width) * (float)call->scale + (bias ? bias[id] : 0);
        insert(best.ids, best.scores, at + 1, id, logits[id]);
    }
    memcpy((int64_t *)run->table[call->ranked] + node * call->count, best.ids, (size_t)call->count * sizeof(int64_t));
    return best;
}

static void rank_task(const void *work, int64_t node, int thread) {
    const Run *run = ((const Work *)work)->run;
    const Rescore *call = &((const Work *)work)->call->rescore;
    const Shortlist best = rescored(run, call, node, thread);
    const float *logits = (float *)run->table[call->logits] + node * call->vocabulary;
    const float log_total = best.scores[0] + logf(sum_of_exponentials(logits, call->vocabulary, best.scores[0]));
    for (int64_t at = 0; at < call->count; at++) {
        ((float *)run->table[call->scores])[node * call->count + at] = best.scores[at];
        ((float *)run->table[call->logprobs])[node * call->count + at] = best.scores[at] - log_total;
    }
}

// Raises each logit by the bound on its quantisation error. -> NaN if any is not finite, or else 0
static float raise_to_bounds(const Run *run, const Rescore *call, int64_t node) {
    const int64_t vocabulary = call->vocabulary;
    const float *hidden = (float *)run->table[call->hidden] + node * call->width;
    const float *smoothing = run->table[call->smoothing], *bound = run->table[call->bound];
    Floats squares = broadcast(0), maxima = broadcast(0), non_finite = broadcast(0);
    for (int64_t at = 0; at < call->width; at += LANES) {
        Floats x = load(hidden + at) * (float)call->scale * load(smoothing + at);
        squares = multiply_add(x, x, squares);
        maxima = maximum(absolute(x), maxima);
    }
    const Floats length = broadcast(sqrtf(total(squares))), largest = broadcast(reduce_max(maxima));
    float *logits = (float *)run->table[call->logits] + node * vocabulary;
    for (int64_t at = 0; at < vocabulary; at += LANES) {
        Floats upper = load_within(logits, at, vocabulary, 0) + load_within(bound + 2 * vocabulary, at, vocabulary, 0);
        upper = multiply_add(length, load_within(bound, at, vocabulary, 0), upper);
        upper = multiply_add(largest, load_within(bound + vocabulary, at, vocabulary, 0), upper);
        store_within(logits, at, vocabulary, upper);
        non_finite = flag_non_finite(non_finite, upper);
    }
    return total(non_finite);
}

// export/graphs/cpu/shortlist.py derives the bound.
static void prove_task(const void *work, int64_t node, int thread) {
    const Run *run = ((const Work *)work)->run;
    const Rescore *call = &((const Work *)work)->call->rescore;
    const float fault = raise_to_bounds(run, call, node);
    const Shortlist best = rescored(run, call, node, thread);
    const float ceiling = best.last + fault;  // an upper bound on every id outside the shortlist
    for (int64_t at = 0; at < call->count; at++) {
        const bool proved = best.scores[at] > ceiling;
        ((bool *)run->table[call->proved])[node * call->count + at] = proved;
        ((float *)run->table[call->scores])[node * call->count + at] = proved ? best.scores[at] : ceiling;
    }
}
