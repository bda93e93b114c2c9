// A decoder's attention, for one head of one row at a time. A query takes only the keys that it sees, in the order
// of their positions, wherever they lie. So its result does not depend on the block, the tree or the padding.
#pragma once
#include "norm.h"

enum {
    QUERIES = 16,       // the queries that share one pass over the keys
    VALUE_RUN = 64,     // keys whose values stay in the L1 cache
    VALUE_VECTORS = 8,  // the accumulator vectors that stay in registers
};

typedef struct {
    const char *keys, *values;               // [capacity, dim]: in `format`. INTEGER is bytes with scales
    const float *key_scales, *value_scales;  // [dim]
    const int32_t *places;                   // [count], or none for the first `count` in order
    const float *bias;                       // [2 * reach + 1], by key less query position
    int64_t count, dim, reach, format;
} Head;

typedef struct {
    const float *queries;  // [count, pitch]
    float *results;        // [count, pitch]
    int64_t count, pitch;
    int64_t node, position;  // of the first query
    float scale;
} Queries;

INLINE int64_t value_bytes(int64_t format) { return format == FP32 ? 4 : format == FP16 ? 2 : 1; }

INLINE const char *entry(const Head *head, const char *cache, int64_t key, const int format) {
    return cache + (head->places ? head->places[key] : key) * head->dim * value_bytes(format);
}

INLINE Floats channels(const char *entry, int64_t at, const int format) {
    if (format == FP16) return load_fp16(entry + 2 * at);
    return format == INTEGER ? widened((const int8_t *)entry + at) : load((const float *)entry + at);
}

// queries [count, dim] -> scores [count, pitch]
INLINE void score(const Head *head, const float *queries, int64_t count, float *scores, int64_t pitch,
                  const int format) {
    const int64_t dim = head->dim;
    for (int64_t first = 0; first < head->count; first += LANES) {
        const char *keys[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            keys[lane] = entry(head, head->keys, smaller(first + lane, head->count - 1), format);
        // Eight rows that are read at once defeat the processor's own prefetching.
        prefetch_after(keys[0], LANES * dim * value_bytes(format));
        for (int64_t query = 0; query < count; query++) {
            Floats sums[LANES] = {0};
            for (int64_t at = 0; at < dim; at += LANES) {
                Floats x = load(queries + query * dim + at);
                UNROLLED for (int lane = 0; lane < LANES; lane++)
                    sums[lane] = multiply_add(x, channels(keys[lane], at, format), sums[lane]);
            }
            store(scores + query * pitch + first, totals(sums));
        }
    }
}

// The relative position bias of eight keys, the first of which lies `offset` after the query.
INLINE Floats position_bias(const Head *head, int64_t offset) {
    const int64_t at = offset + head->reach, last = 2 * head->reach;
    if (at + LANES <= 1) return broadcast(head->bias[0]);
    if (at >= last) return broadcast(head->bias[last]);
    if (at >= 0 && at + LANES <= last + 1) return load(head->bias + at);
    Floats bias = broadcast(0);
    for (int lane = 0; lane < LANES; lane++) bias[lane] = head->bias[smaller(larger(at + lane, 0), last)];
    return bias;
}

// Turns one query's scores into unnormalised attention weights. -> their sum
static float softmax(const Head *head, float *scores, int64_t position) {
    Floats maxima = broadcast(-INFINITY), sums = broadcast(0);
    for (int64_t at = 0; at < head->count; at += LANES) {
        Floats x = load(scores + at);
        if (head->bias) x += position_bias(head, at - position);
        if (at + LANES > head->count) x = blend(LANE_NUMBERS < (int32_t)(head->count - at), x, broadcast(-INFINITY));
        store(scores + at, x);
        maxima = maximum(x, maxima);
    }
    float largest = reduce_max(maxima);
    for (int64_t at = 0; at < head->count; at += LANES) {
        Floats weights = exp_nonpositive(load(scores + at) - largest);
        store(scores + at, weights);
        sums += weights;
    }
    return total(sums);
}

// Adds the values of a run of keys to several vectors of a result, from channel `at`.
INLINE void add_values(const Head *head, const float *weights, int64_t first, float *result, int64_t at,
                       const int vectors, const int format) {
    Floats sums[VALUE_VECTORS];
    UNROLLED for (int each = 0; each < vectors; each++)
        sums[each] = first ? load(result + at + each * LANES) : broadcast(0);
    for (int64_t key = first; key < smaller(first + VALUE_RUN, head->count); key++) {
        const char *value = entry(head, head->values, key, format);
        UNROLLED for (int each = 0; each < vectors; each++)
            sums[each] = multiply_add(broadcast(weights[key]), channels(value, at + each * LANES, format), sums[each]);
    }
    UNROLLED for (int each = 0; each < vectors; each++) store(result + at + each * LANES, sums[each]);
}

INLINE void attend_as(const Head *head, const Queries *block, float *scratch, const int format) {
    const int64_t dim = head->dim, pitch = ceil_div(head->count, LANES) * LANES, wide = VALUE_VECTORS * LANES;
    float *queries = scratch, *scores = scratch + QUERIES * dim, totals_of[QUERIES];
    for (int64_t query = 0; query < block->count; query++)
        for (int64_t at = 0; at < dim; at += LANES) {
            Floats x = load(block->queries + query * block->pitch + at) * block->scale;
            store(queries + query * dim + at, format == INTEGER ? x * load(head->key_scales + at) : x);
        }
    score(head, queries, block->count, scores, pitch, format);
    for (int64_t query = 0; query < block->count; query++)
        totals_of[query] = softmax(head, scores + query * pitch, block->position + query);
    for (int64_t first = 0; first < head->count; first += VALUE_RUN)
        for (int64_t query = 0; query < block->count; query++) {
            float *result = block->results + query * block->pitch, *weights = scores + query * pitch;
            int64_t at = 0;
            for (; at + wide <= dim; at += wide) add_values(head, weights, first, result, at, VALUE_VECTORS, format);
            for (; at < dim; at += LANES) add_values(head, weights, first, result, at, 1, format);
        }
    for (int64_t query = 0; query < block->count; query++)
        for (int64_t at = 0; at < dim; at += LANES) {
            float *result = block->results + query * block->pitch + at;
            Floats x = load(result) * (1 / totals_of[query]);
            store(result, format == INTEGER ? x * load(head->value_scales + at) : x);
        }
}

static void attend(Head head, const Queries *block, float *scratch) {
    if (head.format == INTEGER) attend_as(&head, block, scratch, INTEGER);
    else if (head.format == FP16) attend_as(&head, block, scratch, FP16);
    else attend_as(&head, block, scratch, FP32);
}

// A task has up to `most` queries of one row, for one head. -> false if the task has no queries
static bool locate(const Work *work, int64_t index, int64_t most, Head *head, Queries *block) {
    const Run *run = work->run;
    const Attention *call = &work->call->attention;
    const int64_t tiles = ceil_div(run->sizes.block, most), offset = index % tiles * most, dim = call->head_dim;
    const int64_t row_head = index / tiles, row = row_head / call->heads, number = row_head % call->heads;
    const int64_t first = run->firsts[row] + offset, count = smaller(most, run->firsts[row + 1] - first);
    if (count <= 0) return false;

    const int64_t capacity = work->call->kind == SELF_ATTENTION ? run->sizes.capacity : run->sizes.source;
    const int64_t format = work->call->kind == ENCODER_ATTENTION ? FP32 : call->format;
    const int64_t start = row_head * capacity * dim * value_bytes(format);
    *head = (Head){.count = capacity, .dim = dim, .reach = call->reach, .format = format};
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
    if (((const Work *)work)->call->kind == CROSS_ATTENTION) {
        attend(head, &block, scratch_of(run, thread));
        return;
    }
    const int64_t end = block.node + block.count;
    for (block.count = 1; block.node < end; block.node++) {  // each node has visible keys of its own
        head.places = run->visible_keys + block.node * run->sizes.keys;
        head.count = run->visible_counts[block.node];
        block.position = run->positions[block.node];
        attend(head, &block, scratch_of(run, thread));
        block.queries += block.pitch;
        block.results += block.pitch;
    }
}
