// A linear layer's epilogue, which runs while a tile of the product is still in the L1 cache.
#pragma once
#include "activation.h"
#include "norm.h"

typedef struct {
    int64_t node, column;  // the tile's first node and first column
    int rows, columns;
    const int32_t *sums;  // [rows, PADDING]: the accumulators of an integer GEMM
    const float *totals;  // [rows, PADDING]: the accumulators of a float GEMM
} Tile;

// Eight columns of one row of a tile, as floats and with their bias.
INLINE Floats dequantised(const Run *run, const Linear *call, const Tile *tile, int row, int offset) {
    const int64_t column = tile->column + offset;
    const Floats bias = load((float *)run->table[call->bias] + column);
    if (tile->totals) return load(tile->totals + row * PADDING + offset) + bias;
    const Quantisation quantisation = run->quantisations[tile->node + row];
    Ints sums, weight_sums;
    memcpy(&sums, tile->sums + row * PADDING + offset, sizeof sums);
    memcpy(&weight_sums, (int32_t *)run->table[call->sums] + column, sizeof weight_sums);
    Floats exact = __builtin_convertvector(sums - zero_point(call) * weight_sums, Floats);
    Floats scales = load((float *)run->table[call->scales] + column) * quantisation.scale;
    return multiply_add(exact, scales, bias + quantisation.shift);
}

// With `starts`, a row's nodes before its start get only the residual.
static void add_residual(const Run *run, const Linear *call, const Tile *tile) {
    const int64_t *starts = run->table[call->starts], width = call->residual_width;
    const float *residual = run->table[call->residual];
    float *result = run->table[call->result];
    for (int offset = 0; offset < tile->columns && tile->column + offset < call->outputs; offset += LANES) {
        const int64_t column = tile->column + offset, in_residual = column < width ? column : column % width;
        for (int row = 0; row < tile->rows; row++) {
            const int64_t node = tile->node + row, first = node * call->outputs;
            Floats y = dequantised(run, call, tile, row, offset);
            if (starts && node - run->firsts[run->rows[node]] < starts[run->rows[node]]) y = broadcast(0);
            if (residual) y += load(residual + node * width + in_residual);
            store_within(result + first, column, call->outputs, y);  // a vocabulary can end within a vector
        }
    }
}

// A gate's columns are packed in eights, each followed by the eight that it multiplies.
static void apply_activation(const Run *run, const Linear *call, const Tile *tile) {
    const int spread = call->epilogue == GATE ? 2 : 1;
    const float *residual = run->table[call->residual];
    float *result = run->table[call->result];
    const int64_t columns = smaller(tile->columns, spread * call->outputs - tile->column);
    for (int offset = 0; offset < columns; offset += spread * LANES) {
        int64_t output = (tile->column + offset) >> (spread - 1);
        for (int row = 0; row < tile->rows; row++) {
            const int64_t gates = (tile->node + row) * call->residual_width + output;  // then come all the values
            Floats y = dequantised(run, call, tile, row, offset);
            y = activated(residual ? y + load(residual + gates) : y, call->activation);
            if (spread == 2) {
                const Floats value = dequantised(run, call, tile, row, offset + LANES);
                y *= residual ? value + load(residual + gates + call->outputs) : value;
            }
            store(result + (tile->node + row) * call->outputs + output, y);
        }
    }
}

// The caches are [batch, heads, capacity, head_dim].
static void write_queries_and_cache(const Run *run, const Linear *call, const Tile *tile) {
    const int64_t *starts = run->table[call->starts], capacity = run->sizes.capacity, dim = call->head_dim;
    const int64_t query_width = call->outputs - 2 * call->key_width;
    for (int offset = 0; offset < tile->columns && tile->column + offset < call->outputs; offset += LANES) {
        int64_t column = tile->column + offset, past_queries = column - query_width;
        if (past_queries < 0) {
            float *queries = (float *)run->table[call->result] + tile->node * query_width + column;
            for (int row = 0; row < tile->rows; row++)
                store(queries + row * query_width, dequantised(run, call, tile, row, offset));
            continue;
        }
        bool is_key = past_queries < call->key_width;
        int64_t channel = is_key ? past_queries : past_queries - call->key_width, within = channel % dim;
        void *cache = run->table[is_key ? call->keys : call->values];
        const int64_t in_row = (channel - within) * capacity + within;
        for (int row = 0; row < tile->rows; row++) {
            int64_t node = tile->node + row, slot = run->rows[node];
            int64_t place = (starts ? starts[slot] : 0) + node - run->firsts[slot];
            const int64_t at = slot * call->key_width * capacity + in_row + place * dim;
            const Floats y = dequantised(run, call, tile, row, offset);
            if (call->cache_format == FP16) store_fp16((uint16_t *)cache + at, y);
            else store((float *)cache + at, y);
        }
    }
}

static void run_epilogue(const Run *run, const Linear *call, const Tile *tile) {
    if (call->epilogue == ADD) add_residual(run, call, tile);
    else if (call->epilogue == SPLIT) write_queries_and_cache(run, call, tile);
    else apply_activation(run, call, tile);
}
