// A decoder's attention, for one head of one row at a time. A query takes only the keys that it sees, in the order
// of their positions, wherever they lie. So its result does not depend on the block, the tree or the padding.
#pragma once
#include "norm.h"

enum {
    QUERIES = 16,       // that share one reading of the keys
    VALUE_RUN = 64,     // keys whose values stay in the nearest cache
    VALUE_VECTORS = 8,  // of sums in registers
};

typedef struct {
    const char *keys, *values;               // [capacity, dim]: floats, or bytes if they have scales
    const float *key_scales, *value_scales;  // [dim]
    const int32_t *places;                   // [count], or none for the first `count` in order
    const float *bias;                       // [2 * reach + 1], by key less query position
    int64_t count, dim, reach;
} Head;

typedef struct {
    const float *queries;  // [count, pitch]
    float *results;        // the same
    int64_t count, pitch;
    int64_t node, position;  // of the first
    float scale;
} Queries;

INLINE const char *entry(const Head *head, const char *cache, int64_t key, const bool rough) {
    return cache + (head->places ? head->places[key] : key) * head->dim * (rough ? 1 : 4);
}

INLINE Floats channels(const char *entry, int64_t at, const bool rough) {
    return rough ? widened((const int8_t *)entry + at) : load((const float *)entry + at);
}

// queries [count, dim] -> scores [count, pitch]
INLINE void score(const Head *head, const float *queries, int64_t count, float *scores, int64_t pitch,
                  const bool rough) {
    const int64_t dim = head->dim;
    for (int64_t first = 0; first < head->count; first += LANES) {
        const char *keys[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            keys[lane] = entry(head, head->keys, smaller(first + lane, head->count - 1), rough);
        // Rows that lie eight abreast defeat the processor's own prefetching.
        fetch_after(keys[0], LANES * dim * (rough ? 1 : 4));
        for (int64_t query = 0; query < count; query++) {
            Floats sums[LANES] = {0};
            for (int64_t at = 0; at < dim; at += LANES) {
                Floats x = load(queries + query * dim + at);
                UNROLLED for (int lane = 0; lane < LANES; lane++)
                    sums[lane] = fused(x, channels(keys[lane], at, rough), sums[lane]);
            }
            store(scores + query * pitch + first, totals(sums));
        }
    }
}

// For eight keys, the first of which lies `offset` after the query.
INLINE Floats position_bias(const Head *head, int64_t offset) {
    const int64_t at = offset + head->reach, last = 2 * head->reach;
    if (at + LANES <= 1) return all(head->bias[0]);
    if (at >= last) return all(head->bias[last]);
    if (at >= 0 && at + LANES <= last + 1) return load(head->bias + at);
    Floats bias = all(0);
    for (int lane = 0; lane < LANES; lane++) bias[lane] = head->bias[smaller(larger(at + lane, 0), last)];
    return bias;
}

// Turns one query's scores into shares. -> their total
static float soften(const Head *head, float *scores, int64_t position) {
    Floats peaks = all(-INFINITY), sums = all(0);
    for (int64_t at = 0; at < head->count; at += LANES) {
        Floats x = load(scores + at);
        if (head->bias) x += position_bias(head, at - position);
        if (at + LANES > head->count) x = chosen(LANE_NUMBERS < (int32_t)(head->count - at), x, all(-INFINITY));
        store(scores + at, x);
        peaks = greater(x, peaks);
    }
    float peak = greatest(peaks);
    for (int64_t at = 0; at < head->count; at += LANES) {
        Floats shares = decay(load(scores + at) - peak);
        store(scores + at, shares);
        sums += shares;
    }
    return total(sums);
}

// Adds the values of a run of keys to so many vectors of a result, from channel `at`.
INLINE void mix(const Head *head, const float *shares, int64_t first, float *result, int64_t at, const int vectors,
                const bool rough) {
    Floats sums[VALUE_VECTORS];
    UNROLLED for (int each = 0; each < vectors; each++) sums[each] = first ? load(result + at + each * LANES) : all(0);
    for (int64_t key = first; key < smaller(first + VALUE_RUN, head->count); key++) {
        const char *value = entry(head, head->values, key, rough);
        UNROLLED for (int each = 0; each < vectors; each++)
            sums[each] = fused(all(shares[key]), channels(value, at + each * LANES, rough), sums[each]);
    }
    UNROLLED for (int each = 0; each < vectors; each++) store(result + at + each * LANES, sums[each]);
}

INLINE void attend_as(const Head *head, const Queries *block, float *spare, const bool rough) {
    const int64_t dim = head->dim, pitch = parts(head->count, LANES) * LANES, wide = VALUE_VECTORS * LANES;
    float *queries = spare, *scores = spare + QUERIES * dim, totals_of[QUERIES];
    for (int64_t query = 0; query < block->count; query++)
        for (int64_t at = 0; at < dim; at += LANES) {
            Floats x = load(block->queries + query * block->pitch + at) * block->scale;
            store(queries + query * dim + at, rough ? x * load(head->key_scales + at) : x);
        }
    score(head, queries, block->count, scores, pitch, rough);
    for (int64_t query = 0; query < block->count; query++)
        totals_of[query] = soften(head, scores + query * pitch, block->position + query);
    for (int64_t first = 0; first < head->count; first += VALUE_RUN)
        for (int64_t query = 0; query < block->count; query++) {
            float *result = block->results + query * block->pitch, *shares = scores + query * pitch;
            int64_t at = 0;
            for (; at + wide <= dim; at += wide) mix(head, shares, first, result, at, VALUE_VECTORS, rough);
            for (; at < dim; at += LANES) mix(head, shares, first, result, at, 1, rough);
        }
    for (int64_t query = 0; query < block->count; query++)
        for (int64_t at = 0; at < dim; at += LANES) {
            float *result = block->results + query * block->pitch + at;
            Floats x = load(result) * (1 / totals_of[query]);
            store(result, rough ? x * load(head->value_scales + at) : x);
        }
}

static void attend(Head head, const Queries *block, float *spare) {
    if (head.key_scales) attend_as(&head, block, spare, true);
    else attend_as(&head, block, spare, false);
}

// A task has up to `most` queries of one row, for one head. -> false if it has none
static bool locate(const Work *work, int64_t index, int64_t most, Head *head, Queries *block) {
    const Run *run = work->run;
    const Attention *call = &work->call->attention;
    const int64_t tiles = parts(run->sizes.block, most), offset = index % tiles * most, dim = call->head_dim;
    const int64_t row_head = index / tiles, row = row_head / call->heads, number = row_head % call->heads;
    const int64_t first = run->firsts[row] + offset, count = smaller(most, run->firsts[row + 1] - first);
    if (count <= 0) return false;

    const int64_t capacity = work->call->kind == ATTEND_TO_PAST ? run->sizes.capacity : run->sizes.source;
    const int64_t start = row_head * capacity * dim * (call->key_scales ? 1 : 4);
    *head = (Head){.count = capacity, .dim = dim, .reach = call->reach};
    head->keys = (char *)run->table[call->keys] + start;
    head->values = (char *)run->table[call->values] + start;
    if (call->counts) head->count = smaller(larger(((int64_t *)run->table[call->counts])[row], 1), capacity);
    if (call->bias) head->bias = (float *)run->table[call->bias] + number * (2 * call->reach + 1);
    if (call->key_scales) {
        head->key_scales = (float *)run->table[call->key_scales] + row_head * dim;
        head->value_scales = (float *)run->table[call->value_scales] + row_head * dim;
    }
    *block = (Queries){.count = count, .pitch = call->heads * dim, .node = first, .position = offset};
    block->scale = (float)call->scale;
    block->queries = (float *)run->table[call->queries] + first * block->pitch + number * dim;
    block->results = (float *)run->table[call->result] + first * block->pitch + number * dim;
    return true;
}

static void attention_task(const void *work, int64_t index, int thread) {
    const Run *run = ((const Work *)work)->run;
    Head head;
    Queries block;
    if (!locate(work, index, QUERIES, &head, &block)) return;
    if (((const Work *)work)->call->kind == ATTEND_TO_SOURCE) {
        attend(head, &block, spare_of(run, thread));
        return;
    }
    const int64_t end = block.node + block.count;
    for (block.count = 1; block.node < end; block.node++) {  // each node has a past of its own
        head.places = run->past + block.node * run->sizes.keys;
        head.count = run->seen[block.node];
        block.position = head.count - 1;
        attend(head, &block, spare_of(run, thread));
        block.queries += block.pitch;
        block.results += block.pitch;
    }
}
