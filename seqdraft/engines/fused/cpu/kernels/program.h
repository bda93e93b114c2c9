// A plan as the kernels take it. program.py writes these structs, so every field is eight bytes wide.
// A program holds no addresses and no dynamic sizes, so one program serves every shape.
#pragma once
#include <stdatomic.h>
#include <stdint.h>

#include "pool.h"

typedef int64_t Operand;  // a place in the table of addresses: nothing, the buffers, the tensors, and the weights

enum {
    EMBED, NORM, LINEAR, ENCODER_ATTENTION, CROSS_ATTENTION, SELF_ATTENTION,
    ARGMAX, RANK, PROVE, SCORES, CONVOLVE, ALTERNATIVES, EMBED_POSITIONS,
};
enum { SPLIT, ADD, ACTIVATE, GATE };
enum { DONE, NO_MEMORY, READ_FAILED, CANCELLED };  // how a run ends
enum { INTEGER, FP32, FP16, BF16 };  // how weights, or keys and values, are held
enum { RELU, GELU, GELU_TANH, SILU };

enum {
    PANEL = 16,        // outputs whose weights lie together, four inputs at a time
    PANEL_STEP = 64,   // the bytes of those four inputs
    PADDING = 64,      // a layer's outputs are padded to a multiple of this, which is the widest tile
    BLOCK = 128,       // inputs whose float weights lie together, one at a time
    INPUT_GROUP = 32,  // inputs whose products AVX2 can usually sum in 16 bits
    MOST_QUERIES = 48, // the queries that share one pass over the keys
    MOST_BUFFERS = 8,
    MOST_CANDIDATES = 128,
};

// A table of [vocabulary, width] that stays in its file.
typedef struct {
    int64_t descriptor, offset;
} StoredRows;

typedef struct {
    Operand tokens, positions;  // `positions` is absent where the kernels derive the positions
    StoredRows table;
    Operand position_table, result;
    int64_t half, vocabulary, width, last_position;
    double scale;
} Embed;

typedef struct {
    Operand tokens, tokens_copy, position_table, result;
    int64_t width, last_position;
} EmbedPositions;

typedef struct {
    Operand input, weight, bias, fp32_output;
    int64_t width, subtract_mean;
    double epsilon, scale;
    // For a drafter, `row_indices` picks one input row for each batch row, or for each prediction. A prediction's index
    // counts from its batch row times `pitch`, or from its batch row's first node if `pitch` is 0.
    Operand row_indices;
    int64_t pitch;
} Norm;

typedef struct {
    Norm input;
    Operand weights, bias;   // the packed weights, and the bias in the order of the packed columns
    int64_t format, bits;    // of a weight. Floats need none of the next four fields
    Operand scales, sums;    // by packed column
    Operand smoothing, shift;  // by input
    Operand residual, result, keys, values, starts;
    int64_t outputs, after_relu, epilogue, activation, key_width, head_dim;
    int64_t cache_format;    // FP32 or FP16
    int64_t residual_width;  // a residual that is narrower than the outputs repeats
} Linear;

typedef struct {
    Operand queries, keys, values, key_scales, value_scales, bias, counts, result;
    int64_t heads, head_dim, reach;
    int64_t format;  // of the keys and values. For an encoder, INTEGER means that they come in FP32 and are quantised
    double scale;
} Attention;

typedef struct {
    Operand logits, ids, not_finite;
    int64_t vocabulary;
} Argmax;

typedef struct {
    Operand logits, hidden;
    StoredRows weight;
    Operand bias, ranked, scores;
    int64_t vocabulary, width, count;
    double scale;
    Operand logprobs, proved, smoothing, bound;  // the first for RANK, and the others for PROVE
} Rescore;

typedef struct {
    Operand logits, edit_ids, edit_biases, edit_penalties, targets, top_k_index, beams;
    Operand top_ids, top_scores, top_logprobs, target_logprobs, mass, tied;
    int64_t vocabulary, count;
} Scores;

typedef struct {
    Operand input, weight, bias, position_table, result;
    int64_t frames, channels, outputs, stride;
} Convolve;

typedef struct {
    Operand logits, queries, keys, source, counts, shortlist, slots, ids, confidence;
    int64_t listed, width, vocabulary, wanted;
} Alternatives;

typedef struct {
    int64_t kind;
    int64_t on_predictions;  // whether the call runs on a drafter's predictions, and not on the block's tokens
    union {
        Embed embed;
        EmbedPositions embed_positions;
        Norm norm;
        Linear linear;
        Attention attention;
        Argmax argmax;
        Rescore rescore;
        Scores scores;
        Convolve convolve;
        Alternatives alternatives;
    };
} Call;

_Static_assert(sizeof(Call) == 8 * 33, "program.py has the number of fields");

// The operands with which an autoregressive drafter's plan repeats, as `chain_graph` in bundle/signatures.py has them.
typedef struct {
    Operand tokens, logits_indices, first_state_node, ids, confidence;
    Operand limits, end_tokens, min_probability, chain_ids, chain_confidence, chain_length;
    int64_t alternatives;
} Chain;

typedef struct {
    int64_t buffer_bytes[MOST_BUFFERS];  // for each node
    int64_t tensors;                     // the number of the graph's inputs and outputs
    int64_t widest;                      // the most inputs of any linear layer
    int64_t scored;                      // the vocabulary, if a call edits a copy of a node's scores
    Operand counts, starts, parents;     // a decoder's, as bundle/signatures.py describes them
    Operand attention_mask;              // a drafter's attention mask, as calls.py describes it
    int64_t mask_lookahead;              // the later nodes that the mask lets a node attend to
    Chain chain;  // all zeros for a plan that runs once
    int64_t count;
    Call calls[];
} CompiledPlan;

// A node is one token of one row's draft tree. `nodes` is less than `batch * block` where `counts` packs the rows.
typedef struct {
    int64_t batch, block, nodes, source, capacity, keys, edits, predictions, chain_steps, end_tokens;
} Sizes;

typedef struct {
    Sizes sizes;
    void *tensors[];
} Binding;

typedef struct {
    float scale, shift;
} Quantisation;

// One run of a program, with the memory that it works in.
typedef struct {
    Pool *pool;
    void **table;
    Sizes sizes;
    int32_t *rows, *firsts;  // [nodes]: each node's row. [batch + 1]: each row's first node
    int32_t *visible_keys;   // [nodes, keys]: the cache's places that a node attends to, oldest first
    int32_t *visible_counts; // [nodes]
    int32_t *positions;      // [nodes]: each node's own index among its visible keys
    bool predicting;         // whether `sizes` counts a drafter's predictions as the nodes
    void *inputs;            // of the current linear layer: bytes [nodes, inputs], or floats [blocks, nodes, BLOCK].
                             // Integer attention keeps its scales here, between two linear layers
    Quantisation *quantisations;     // [nodes]
    float *scratch;            // [threads, scratch_floats]
    int64_t scratch_floats;
    atomic_bool *read_failed;  // set if a row could not be read from its file
} Run;

// Reads one row of `bytes`. If that fails, the row is zeros and the run stops as READ_FAILED.
void read_row(const Run *run, StoredRows table, int64_t row, int64_t bytes, void *into);

typedef void Perform(const Run *run, const Call *call);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t clamped(int64_t index, int64_t count) { return larger(0, smaller(index, count - 1)); }
static inline int64_t ceil_div(int64_t total, int64_t each) { return (total + each - 1) / each; }
