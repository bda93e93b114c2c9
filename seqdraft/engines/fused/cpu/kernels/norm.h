// What precedes a linear layer: the embedding, the norm, and dynamic quantisation where the weights are integers.
#pragma once
#include "program.h"
#include "vectors.h"

enum { NODES_PER_TASK = 4 };

typedef struct {
    const Run *run;
    const Call *call;
} Work;

INLINE float *scratch_of(const Run *run, int thread) { return run->scratch + thread * run->scratch_floats; }

static void embed(const Run *run, const Embed *call) {
    const int64_t *tokens = run->table[call->tokens], *positions = run->table[call->positions], width = call->width;
    const float *position_table = run->table[call->position_table];
    const _Float16 *half = (_Float16 *)scratch_of(run, 0);
    for (int64_t node = 0; node < run->sizes.nodes; node++) {
        float *x = (float *)run->table[call->result] + node * width;
        // The runtime lets no such token through. If one came, it would show as scores that are not finite.
        const bool known = tokens[node] >= 0 && tokens[node] < call->vocabulary;
        if (call->half) read_row(run, call->table, known ? tokens[node] : 0, 2 * width, scratch_of(run, 0));
        else read_row(run, call->table, known ? tokens[node] : 0, 4 * width, x);
        const float scale = known ? (float)call->scale : NAN;
        for (int64_t at = 0; at < width; at++) x[at] = (call->half ? (float)half[at] : x[at]) * scale;
        if (!position_table) continue;
        const int64_t derived = run->sizes.keys ? run->positions[node] : node % run->sizes.block;
        const int64_t position = clamped(positions ? positions[node] : derived, call->last_position + 1);
        for (int64_t at = 0; at < width; at++) x[at] += position_table[position * width + at];
    }
}

static void embed_positions(const Run *run, const EmbedPositions *call) {
    const float *table = run->table[call->position_table];
    memcpy(run->table[call->tokens_copy], run->table[call->tokens], (size_t)run->sizes.nodes * sizeof(int64_t));
    for (int64_t node = 0; node < run->sizes.nodes; node++) {
        const float *embedding = table + smaller(node % run->sizes.block, call->last_position) * call->width;
        memcpy((float *)run->table[call->result] + node * call->width, embedding, (size_t)call->width * sizeof *table);
    }
}

static int64_t row_to_read(const Run *run, const Norm *norm, int64_t node) {
    const int64_t *row_indices = run->table[norm->row_indices];
    if (!row_indices) return node;
    if (!run->predicting) return row_indices[run->rows[node]];
    const int64_t row = node / run->sizes.predictions;
    if (norm->pitch) return row * norm->pitch + clamped(row_indices[node], norm->pitch);
    return run->firsts[row] + clamped(row_indices[node], run->firsts[row + 1] - run->firsts[row]);
}

// -> one node's values, which lie in `fp32_output`, in `scratch`, or where they were
static const float *normalised(const Run *run, const Norm *norm, int64_t node, float *scratch) {
    const int64_t width = norm->width;
    const float *x = (float *)run->table[norm->input] + row_to_read(run, norm, node) * width;
    const float *weight = run->table[norm->weight], *bias = run->table[norm->bias];
    float *result = norm->fp32_output ? (float *)run->table[norm->fp32_output] + node * width : scratch;
    if (!weight) return norm->fp32_output ? memmove(result, x, (size_t)width * sizeof *x) : x;
    Floats sum = broadcast(0), squares = broadcast(0);
    for (int64_t at = 0; norm->subtract_mean && at < width; at += LANES) sum += load(x + at);
    float mean = total(sum) / (float)width;
    for (int64_t at = 0; at < width; at += LANES)
        squares = multiply_add(load(x + at) - mean, load(x + at) - mean, squares);
    float factor = 1 / sqrtf(total(squares) / (float)width + (float)norm->epsilon);
    for (int64_t at = 0; at < width; at += LANES)
        store(result + at,
              multiply_add((load(x + at) - mean) * factor, load(weight + at), bias ? load(bias + at) : broadcast(0)));
    return result;
}

// What the norms of all nodes read, in about four passes over each node.
INLINE int64_t norm_bytes(const Run *run, const Norm *norm) {
    return 4 * run->sizes.nodes * norm->width * (int64_t)sizeof(float);
}

static void norm_task(const void *work, int64_t index, int thread) {
    const Run *run = ((const Work *)work)->run;
    for (int64_t node = index * NODES_PER_TASK; node < smaller((index + 1) * NODES_PER_TASK, run->sizes.nodes); node++)
        normalised(run, &((const Work *)work)->call->norm, node, scratch_of(run, thread));
}

// The zero point, as dot4 reads it. After ReLU no value is negative, which gains a bit of precision.
INLINE int32_t zero_point(const Linear *call) { return (call->after_relu ? 0 : 128) - 128 * SIGNED_INPUTS; }

// Per-token quantisation, so that a token's result depends on no other token.
// A value that is not finite makes the token's scale NaN.
static void quantise_node(const Run *run, const Linear *call, int64_t node, float *scratch) {
    typedef uint8_t Bytes __attribute__((vector_size(LANES)));
    const int64_t width = call->input.width;
    const float *x = normalised(run, &call->input, node, scratch), *smoothing = run->table[call->smoothing];
    Floats maxima = broadcast(0), non_finite = broadcast(0);
    for (int64_t at = 0; at < width; at += LANES) {
        Floats value = load(x + at) * (float)call->input.scale;
        if (smoothing) value *= load(smoothing + at);
        store(scratch + at, value);
        maxima = maximum(absolute(value), maxima);
        non_finite = flag_non_finite(non_finite, value);
    }
    float largest = reduce_max(maxima), steps = call->after_relu ? 255 : 127;
    float factor = largest > 1e-30f ? steps / largest : 0;
    for (int64_t at = 0; at < width; at += LANES) {
        Floats whole =
            multiply_add(load(scratch + at), broadcast(factor), broadcast(ROUNDER + (float)zero_point(call)));
        Bytes bytes = __builtin_convertvector((Bits)whole, Bytes);
        memcpy((uint8_t *)run->inputs + node * width + at, &bytes, sizeof bytes);
    }
    float shift = call->shift ? dot(scratch, run->table[call->shift], width) : 0;
    run->quantisations[node] = (Quantisation){largest / steps + total(non_finite), shift};
}

static void copy_node(const Run *run, const Linear *call, int64_t node, float *scratch) {
    const float *x = normalised(run, &call->input, node, scratch);
    for (int64_t at = 0; at < call->input.width; at += LANES) {
        float *block = (float *)run->inputs + (at / BLOCK * run->sizes.nodes + node) * BLOCK;
        store(block + at % BLOCK, load(x + at) * (float)call->input.scale);
    }
}
