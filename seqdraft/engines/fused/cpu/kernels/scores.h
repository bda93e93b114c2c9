// The top-k log-probabilities after the logits processors, as export/graphs/heads.py defines them for text.
#pragma once
#include "head.h"

// `scores` has the node's log-probabilities. A list is padded with its last edit, which writes the same value again.
static void apply_edits(const Run *run, const Scores *call, int64_t node, float log_total, float *scores) {
    const float *logits = (float *)run->table[call->logits] + node * call->vocabulary;
    const float *biases = run->table[call->edit_biases], *penalties = run->table[call->edit_penalties];
    for (int64_t at = node * run->sizes.edits; at < (node + 1) * run->sizes.edits; at++) {
        const int64_t id = ((int64_t *)run->table[call->edit_ids])[at];
        if (id < 0 || id >= call->vocabulary) continue;
        const float logprob = logits[id] - log_total;
        const float basis = ((bool *)run->table[call->beams])[node] ? logprob : logits[id], biased = basis + biases[at];
        scores[id] = (biased < 0 ? biased * penalties[at] : biased / penalties[at]) + (logprob - basis);
    }
}

// Where too few ids are allowed to fill the list, the first of the banned ones follow.
static void fill_with_banned(const float *scores, int64_t vocabulary, int64_t *ids, const float *best, int64_t count) {
    int64_t at = count;
    while (at && best[at - 1] == -INFINITY) at--;
    for (int64_t id = 0; at < count && id < vocabulary; id++)
        if (scores[id] == -INFINITY) ids[at++] = id;
}

static void scores_task(const void *work, int64_t node, int thread) {
    const Run *run = ((const Work *)work)->run;
    const Scores *call = &((const Work *)work)->call->scores;
    const int64_t vocabulary = call->vocabulary, count = call->count;
    const float *logits = (float *)run->table[call->logits] + node * vocabulary;
    const float largest = max_of(logits, vocabulary),
                log_total = largest + logf(sum_of_exponentials(logits, vocabulary, largest));
    float *scores = scratch_of(run, thread), *best = (float *)run->table[call->top_scores] + node * count;
    for (int64_t at = 0; at < vocabulary; at += LANES)
        store_within(scores, at, vocabulary, load_within(logits, at, vocabulary, 0) - log_total);
    apply_edits(run, call, node, log_total, scores);

    int64_t ids[MOST_CANDIDATES];
    top_k(scores, vocabulary, ids, best, count);
    fill_with_banned(scores, vocabulary, ids, best, count);
    for (int64_t at = 0; at < count; at++) {
        ((int32_t *)run->table[call->top_ids])[node * count + at] = (int32_t)ids[at];
        ((float *)run->table[call->top_logprobs])[node * count + at] = logits[ids[at]] - log_total;
    }
    const int64_t target = clamped(((int64_t *)run->table[call->targets])[node], vocabulary);
    const int64_t top_k_index = clamped(((int64_t *)run->table[call->top_k_index])[node], count);
    const float mass = best[0] == -INFINITY ? 0 : expf(best[0]) * sum_of_exponentials(scores, vocabulary, best[0]);
    ((float *)run->table[call->target_logprobs])[node] = logits[target] - log_total;
    ((float *)run->table[call->mass])[node] = mass;
    ((bool *)run->table[call->tied])[node] = best[top_k_index] == best[count - 1];
}
