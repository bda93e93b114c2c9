// A linear layer: round the input, multiply, and end each tile while it is still in the nearest cache.
#pragma once
#include "activation.h"
#include "norm.h"
#include "product.h"

enum {
    BAND_BYTES = 192 << 10,  // of rounded inputs, which stay in a core's own cache while the weights go by
    TASK_BYTES = 64 << 10,   // of weights: enough to stream, and few enough that the threads end together
};

typedef struct {
    const Run *run;
    const Linear *call;
    int columns;  // of a tile
    int64_t band, tiles, tiles_per_task, tasks_per_band;  // a band is so many nodes
} Tiling;

typedef struct {
    int64_t node, column;  // the first of each
    int rows, columns;
    int32_t sums[TILE_ROWS][PADDING];
} Tile;

// Eight columns of one row of a tile, as floats and with their bias.
INLINE Floats scaled(const Run *run, const Linear *call, const Tile *tile, int row, int offset) {
    const int64_t column = tile->column + offset;
    const Rounding rounding = run->roundings[tile->node + row];
    Ints sums, weight_sums;
    memcpy(&sums, tile->sums[row] + offset, sizeof sums);
    memcpy(&weight_sums, (int32_t *)run->table[call->sums] + column, sizeof weight_sums);
    Floats exact = __builtin_convertvector(sums - zero_point(call) * weight_sums, Floats);
    Floats scales = load((float *)run->table[call->scales] + column) * rounding.scale;
    return fused(exact, scales, load((float *)run->table[call->bias] + column) + rounding.shift);
}

static void end_by_adding(const Run *run, const Linear *call, const Tile *tile) {
    const float *residual = run->table[call->residual];
    float *result = run->table[call->result];
    for (int offset = 0; offset < tile->columns && tile->column + offset < call->outputs; offset += LANES) {
        const int64_t column = tile->column + offset;
        for (int row = 0; row < tile->rows; row++) {
            int64_t first = (tile->node + row) * call->outputs;
            Floats y = scaled(run, call, tile, row, offset);
            if (residual) y += load(residual + first + column);
            store_within(result + first, column, call->outputs, y);  // a vocabulary can end within a vector
        }
    }
}

// A gate's columns are packed in eights, each followed by the eight that it multiplies.
static void end_by_activating(const Run *run, const Linear *call, const Tile *tile) {
    const int spread = call->ending == GATE ? 2 : 1;
    float *result = run->table[call->result];
    const int64_t columns = smaller(tile->columns, spread * call->outputs - tile->column);
    for (int offset = 0; offset < columns; offset += spread * LANES) {
        int64_t output = (tile->column + offset) >> (spread - 1);
        for (int row = 0; row < tile->rows; row++) {
            Floats y = activated(scaled(run, call, tile, row, offset), call->activation);
            if (spread == 2) y *= scaled(run, call, tile, row, offset + LANES);
            store(result + (tile->node + row) * call->outputs + output, y);
        }
    }
}

// The caches are [batch, heads, capacity, head_dim].
static void end_by_splitting(const Run *run, const Linear *call, const Tile *tile) {
    const int64_t *starts = run->table[call->starts], capacity = run->sizes.capacity, dim = call->head_dim;
    const int64_t query_width = call->outputs - 2 * call->key_width;
    for (int offset = 0; offset < tile->columns && tile->column + offset < call->outputs; offset += LANES) {
        int64_t column = tile->column + offset, past_queries = column - query_width;
        if (past_queries < 0) {
            float *queries = (float *)run->table[call->result] + tile->node * query_width + column;
            for (int row = 0; row < tile->rows; row++)
                store(queries + row * query_width, scaled(run, call, tile, row, offset));
            continue;
        }
        bool is_key = past_queries < call->key_width;
        int64_t channel = is_key ? past_queries : past_queries - call->key_width, within = channel % dim;
        float *head = (float *)run->table[is_key ? call->keys : call->values] + (channel - within) * capacity + within;
        for (int row = 0; row < tile->rows; row++) {
            int64_t node = tile->node + row, slot = run->rows[node];
            int64_t place = (starts ? starts[slot] : 0) + node - run->firsts[slot];
            store(head + slot * call->key_width * capacity + place * dim, scaled(run, call, tile, row, offset));
        }
    }
}

static void linear_task(const void *work, int64_t index, UNUSED int thread) {
    const Tiling *tiling = work;
    const Run *run = tiling->run;
    const Linear *call = tiling->call;
    const int64_t first = index / tiling->tasks_per_band * tiling->band, width = call->input.width;
    const int64_t end = smaller(first + tiling->band, run->sizes.nodes), passes = parts(end - first, TILE_ROWS);
    const int64_t first_tile = index % tiling->tasks_per_band * tiling->tiles_per_task;
    const int64_t panel_bytes = width * PANEL * call->bits / 8, tile_bytes = tiling->columns / PANEL * panel_bytes;
    Product product = {.width = width, .panel_bytes = panel_bytes, .pace = parts(PANEL_STEP, passes)};
    product.vectors = tiling->columns / SUM_LANES;
    Tile tile;
    tile.columns = tiling->columns;
    for (int64_t at = first_tile; at < smaller(first_tile + tiling->tiles_per_task, tiling->tiles); at++) {
        product.weights = (int8_t *)run->table[call->weights] + at * tile_bytes;
        // Several passes over a tile share out the fetching of the next, so that memory is never idle.
        product.ahead = tile_bytes;
        tile.column = at * tile.columns;
        for (tile.node = first; tile.node < end; tile.node += TILE_ROWS) {
            tile.rows = (int)smaller(TILE_ROWS, end - tile.node);
            product.inputs = run->rounded + tile.node * width;
            multiply(&product, tile.rows, call->bits, tile.sums);
            product.ahead += product.pace * (panel_bytes / PANEL_STEP);
            if (call->ending == ADD) end_by_adding(run, call, &tile);
            else if (call->ending == SPLIT) end_by_splitting(run, call, &tile);
            else end_by_activating(run, call, &tile);
        }
    }
}

static void linear(const Work *work) {
    const Run *run = work->run;
    const Linear *call = &work->call->linear;
    const int64_t nodes = run->sizes.nodes, width = call->input.width, threads = pool_threads(run->pool);
    pool_share(run->pool, round_task, work, parts(nodes, NODES_PER_TASK));
    Tiling tiling = {.run = run, .call = call};
    // A single node waits for memory, which is faster when several panels are read abreast.
    tiling.columns = SUM_LANES * (nodes == 1 ? LONE_VECTORS : TILE_VECTORS);
    tiling.tiles = parts(call->outputs * (call->ending == GATE ? 2 : 1), tiling.columns);
    tiling.band = parts(parts(nodes, parts(nodes * width, BAND_BYTES)), TILE_ROWS) * TILE_ROWS;
    // A large layer has longer tasks, since the start of each is read with nothing fetched ahead.
    int64_t streamed = larger(parts(TASK_BYTES, tiling.columns * width), tiling.tiles / (16 * threads));
    tiling.tiles_per_task = smaller(streamed, parts(tiling.tiles, threads));
    tiling.tasks_per_band = parts(tiling.tiles, tiling.tiles_per_task);
    pool_share(run->pool, linear_task, &tiling, parts(nodes, tiling.band) * tiling.tasks_per_band);
}
