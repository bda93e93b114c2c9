// A trained drafter's likeliest tokens, as export/graphs/drafters.py defines them.
//
// One softmax covers the shortlist, every other token as one, and the source's positions. A token's probability is the
// sum over all the places where the token stands.
#pragma once
#include "head.h"

// Replaces each score by exp(score - largest). -> their sum
static float exponentiate(float *scores, int64_t count, float largest) {
    Floats sums = broadcast(0);
    for (int64_t at = 0; at < count; at += LANES) {
        const Floats weights = exp_nonpositive(load_within(scores, at, count, -INFINITY) - largest);
        store_within(scores, at, count, weights);
        sums += weights;
    }
    return total(sums);
}

static void alternatives_task(const void *work, int64_t node, int thread) {
    const Run *run = ((const Work *)work)->run;
    const Alternatives *call = &((const Work *)work)->call->alternatives;
    const int64_t row = node / run->sizes.block, capacity = run->sizes.source, listed = call->listed;
    const int64_t count = call->keys ? larger(0, smaller(((int64_t *)run->table[call->counts])[row], capacity)) : 0;
    const int64_t *sources = run->table[call->source], first = row * capacity;
    const int32_t *shortlist = run->table[call->shortlist], *slots = run->table[call->slots];
    const float *query = (float *)run->table[call->queries] + node * call->width, *keys = run->table[call->keys];
    float *weights = (float *)run->table[call->logits] + node * (listed + 1), *pointed = scratch_of(run, thread);

    for (int64_t at = 0; at < count; at++) pointed[at] = dot(query, keys + (first + at) * call->width, call->width);
    const float best_pointed = max_of(pointed, count), best_listed = max_of(weights, listed + 1);
    const float largest = best_pointed > best_listed ? best_pointed : best_listed;
    const float sum = exponentiate(weights, listed + 1, largest) + exponentiate(pointed, count, largest);

    // A position's weight goes to its token's slot. For a token with no slot, it goes to the token's first position.
    for (int64_t at = 0; at < count; at++) {
        const int64_t slot = slots[clamped(sources[first + at], call->vocabulary)];
        int64_t earliest = slot < listed ? at : 0;
        while (sources[first + earliest] != sources[first + at]) earliest++;
        if (slot < listed) weights[slot] += pointed[at];
        else if (earliest < at) pointed[earliest] += pointed[at];
        else continue;
        pointed[at] = -INFINITY;
    }

    int64_t *ids = (int64_t *)run->table[call->ids] + node * call->wanted;
    float *confidence = (float *)run->table[call->confidence] + node * call->wanted;
    top_k(weights, listed, ids, confidence, call->wanted);
    for (int64_t at = 0; at < call->wanted; at++) ids[at] = shortlist[smaller(ids[at], listed - 1)];
    for (int64_t at = 0; at < count; at++)
        if (pointed[at] > confidence[call->wanted - 1])
            insert(ids, confidence, call->wanted, sources[first + at], pointed[at]);
    for (int64_t at = 0; at < call->wanted; at++) {
        const float probability = confidence[at] / sum;
        confidence[at] = probability > 0 ? probability : 0;  // an overflow should cost only time, so NaN becomes 0
    }
}
