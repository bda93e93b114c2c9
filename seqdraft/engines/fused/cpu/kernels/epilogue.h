// A linear layer's epilogue, which runs while a tile of the product is still in the L1 cache.
#pragma once
#include "activation.h"
#include "norm.h"

typedef struct {
    int64_t node, column;  // the tile's first node and first column
    int rows, columns;
    const int32_t *sums;  // [rows, PADDING]: the accumulators of an integer GEMM
    const float *totals;  // [rows, PADDING]: the accumulators of a float GEMM
    int32_t zero_point;   // of the inputs, unless the GEMM has taken it out of `sums`
} Tile;

// What eight columns of a tile share for all rows. These are copies, since any store could otherwise alias them.
typedef struct {
    Floats bias, scales;
    Ints offsets;  // the zero point times each column's sum of weights
    const int32_t *sums;
    const float *totals;
    const Quantisation *quantisations;
} Columns;

// `integer` is a constant wherever the functions below are inlined.
INLINE Columns columns_at(const Run *run, const Linear *call, const Tile *tile, int offset, const bool integer) {
    const int64_t column = tile->column + offset;
    Columns columns = {.bias = load((float *)run->table[call->bias] + column)};
    if (!integer) return columns.totals = tile->totals + offset, columns;
    columns.sums = tile->sums + offset, columns.quantisations = run->quantisations + tile->node;
    columns.scales = load((float *)run->table[call->scales] + column);
    memcpy(&columns.offsets, (int32_t *)run->table[call->sums] + column, sizeof columns.offsets);
    columns.offsets *= tile->zero_point;
    return columns;
}

// The eight columns of one row, as floats and with their bias.
INLINE Floats dequantised(const Columns *columns, int row, const bool integer) {
    if (!integer) return load(columns->totals + row * PADDING) + columns->bias;
    const Quantisation quantisation = columns->quantisations[row];
    Ints sums;
    memcpy(&sums, columns->sums + row * PADDING, sizeof sums);
    const Floats exact = __builtin_convertvector(sums - columns->offsets, Floats);
    return multiply_add(exact, columns->scales * quantisation.scale, columns->bias + quantisation.shift);
}

// A tile writes one cache line in each of many rows, which is a pattern that the processor does not prefetch.
INLINE void prefetch_later_tile(const float *result) { __builtin_prefetch((const void *)((uintptr_t)result + 128), 1); }

// With `starts`, a row's nodes before its start get only the residual.
INLINE void add_residual(const Run *run, const Linear *call, const Tile tile, const bool integer) {
    const int64_t *starts = run->table[call->starts], width = call->residual_width, outputs = call->outputs;
    const float *residual = run->table[call->residual];
    float *result = run->table[call->result];
    for (int offset = 0; offset < tile.columns && tile.column + offset < outputs; offset += LANES) {
        const int64_t column = tile.column + offset, in_residual = column < width ? column : column % width;
        const Columns columns = columns_at(run, call, &tile, offset, integer);
        for (int row = 0; row < tile.rows; row++) {
            const int64_t node = tile.node + row;
            Floats y = dequantised(&columns, row, integer);
            if (starts && node - run->firsts[run->rows[node]] < starts[run->rows[node]]) y = broadcast(0);
            if (residual) y += load(residual + node * width + in_residual);
            prefetch_later_tile(result + node * outputs + column);
            store_within(result + node * outputs, column, outputs, y);  // a vocabulary can end within a vector
        }
    }
}

// A gate's columns are packed in eights, each followed by the eight that it multiplies.
INLINE void apply_activation(const Run *run, const Linear *call, const Tile tile, const bool integer) {
    const int spread = call->epilogue == GATE ? 2 : 1;
    const int64_t outputs = call->outputs, width = call->residual_width, activation = call->activation;
    const float *residual = run->table[call->residual];
    float *result = run->table[call->result];
    for (int offset = 0; offset < smaller(tile.columns, spread * outputs - tile.column); offset += spread * LANES) {
        const int64_t output = (tile.column + offset) >> (spread - 1);
        const Columns gates = columns_at(run, call, &tile, offset, integer);
        const Columns values = columns_at(run, call, &tile, offset + (spread - 1) * LANES, integer);
        for (int row = 0; row < tile.rows; row++) {
            const int64_t at = (tile.node + row) * width + output;  // a residual has all gates, and then all values
            Floats y = dequantised(&gates, row, integer);
            y = activated(residual ? y + load(residual + at) : y, activation);
            if (spread == 2) {
                const Floats value = dequantised(&values, row, integer);
                y *= residual ? value + load(residual + at + outputs) : value;
            }
            prefetch_later_tile(result + (tile.node + row) * outputs + output);
            store(result + (tile.node + row) * outputs + output, y);
        }
    }
}

// The caches are [batch, heads, capacity, head_dim].
INLINE void write_queries_and_cache(const Run *run, const Linear *call, const Tile tile, const bool integer) {
    const int64_t *starts = run->table[call->starts], capacity = run->sizes.capacity, dim = call->head_dim;
    const int64_t key_width = call->key_width, query_width = call->outputs - 2 * key_width;
    const int32_t *rows = run->rows + tile.node, *firsts = run->firsts;
    const bool half = call->cache_format == FP16;
    for (int offset = 0; offset < tile.columns && tile.column + offset < call->outputs; offset += LANES) {
        const int64_t column = tile.column + offset, past_queries = column - query_width;
        const Columns columns = columns_at(run, call, &tile, offset, integer);
        if (past_queries < 0) {
            float *queries = (float *)run->table[call->result] + tile.node * query_width + column;
            for (int row = 0; row < tile.rows; row++)
                store(queries + row * query_width, dequantised(&columns, row, integer));
            continue;
        }
        const bool is_key = past_queries < key_width;
        const int64_t channel = is_key ? past_queries : past_queries - key_width, within = channel % dim;
        void *cache = run->table[is_key ? call->keys : call->values];
        const int64_t in_row = (channel - within) * capacity + within;
        for (int row = 0; row < tile.rows; row++) {
            const int64_t slot = rows[row], place = (starts ? starts[slot] : 0) + tile.node + row - firsts[slot];
            const int64_t at = slot * key_width * capacity + in_row + place * dim;
            const Floats y = dequantised(&columns, row, integer);
            if (half) store_fp16((uint16_t *)cache + at, y);
            else store((float *)cache + at, y);
        }
    }
}

INLINE void run_epilogue_as(const Run *run, const Linear *call, const Tile *tile, const bool integer) {
    if (call->epilogue == ADD) add_residual(run, call, *tile, integer);
    else if (call->epilogue == SPLIT) write_queries_and_cache(run, call, *tile, integer);
    else apply_activation(run, call, *tile, integer);
}

static void run_epilogue(const Run *run, const Linear *call, const Tile *tile) {
    if (tile->sums) run_epilogue_as(run, call, tile, true);
    else run_epilogue_as(run, call, tile, false);
}
