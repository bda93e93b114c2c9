// What happens between the passes of an autoregressive drafter, so that a whole draft is a single run.
#pragma once
#include <stdbool.h>
#include <string.h>

#include "program.h"

// Each array has an entry for each row.
typedef struct {
    int64_t *tokens, *starts, *zeros, *ones;  // the inputs of the passes after the first
    int32_t *counts;
    float *probabilities;  // the product of the confidences of a chain's tokens, or 0 once the chain has ended
} ChainState;

enum { CHAIN_STATE_BYTES = 40 };  // for each row

static ChainState start_chain(void *memory, int64_t rows) {
    int64_t *words = memory;
    int32_t *counts = (int32_t *)(words + 4 * rows);
    ChainState state = {words, words + rows, words + 2 * rows, words + 3 * rows, counts, (float *)(counts + rows)};
    for (int64_t row = 0; row < rows; row++) state.probabilities[row] = 1;
    return state;
}

// The tokens that the rows have for the first pass. The tensor `tokens` has room for a whole block for each row.
static int64_t count_nodes(const Run *run, const CompiledPlan *plan) {
    const int32_t *counts = run->table[plan->counts];
    int64_t nodes = 0;
    for (int64_t row = 0; row < run->sizes.batch; row++) nodes += 1 + clamped(counts[row] - 1, run->sizes.block);
    return nodes;
}

static bool is_end_token(const Run *run, const Chain *chain, int64_t token) {
    const int64_t *end_tokens = run->table[chain->end_tokens];
    for (int64_t at = 0; at < run->sizes.end_tokens; at++)
        if (end_tokens[at] == token) return true;
    return false;
}

// Appends a pass's top-k tokens to the chain. -> whether the rows' mean probability is high enough for another pass
static bool record_step(const Run *run, const Chain *chain, int64_t step, float *probabilities) {
    const int64_t width = chain->alternatives, *limits = run->table[chain->limits];
    float sum = 0;
    bool has_room = false;
    for (int64_t row = 0; row < run->sizes.batch; row++) {
        const int64_t *ids = (int64_t *)run->table[chain->ids] + row * width;
        const float *confidence = (float *)run->table[chain->confidence] + row * width;
        const int64_t place = (row * run->sizes.chain_steps + step) * width;
        memcpy((int64_t *)run->table[chain->chain_ids] + place, ids, (size_t)width * sizeof *ids);
        memcpy((float *)run->table[chain->chain_confidence] + place, confidence, (size_t)width * sizeof *confidence);
        const bool continues = step + 1 < limits[row] && !is_end_token(run, chain, ids[0]);
        sum += probabilities[row] *= continues ? confidence[0] : 0;
        has_room |= step + 1 < limits[row];
    }
    *(int64_t *)run->table[chain->chain_length] = step + 1;
    const float least = *(float *)run->table[chain->min_probability];
    return has_room && step + 1 < run->sizes.chain_steps && sum > least * (float)run->sizes.batch;
}

// Makes each row's likeliest token the next pass's only input. That token does not read the verifier's state.
// The caller's input tensors are left as they were, so that a run can be repeated.
static void feed_back(Run *run, const CompiledPlan *plan, const ChainState *state) {
    const Chain *chain = &plan->chain;
    void **table = run->table;
    for (int64_t row = 0; row < run->sizes.batch; row++) {
        state->tokens[row] = ((int64_t *)table[chain->ids])[row * chain->alternatives];
        state->starts[row] = ((int64_t *)table[plan->starts])[row] + ((int32_t *)table[plan->counts])[row];
        state->zeros[row] = 0, state->ones[row] = 1, state->counts[row] = 1;
    }
    table[chain->tokens] = state->tokens, table[plan->starts] = state->starts, table[plan->counts] = state->counts;
    table[chain->logits_indices] = state->zeros, table[chain->first_state_node] = state->ones;
    run->sizes.nodes = run->sizes.batch;
}
