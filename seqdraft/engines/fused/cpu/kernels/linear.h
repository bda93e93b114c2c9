// A linear layer: prepare its input, and share out the tiles of its outputs for bands of nodes.
#pragma once
#include "epilogue.h"
#include "float_product.h"
#include "product.h"
#ifdef SET_HAS_GROUPED_PRODUCT
#include "grouped_product.h"
#endif

enum {
    BAND_BYTES = 192 << 10,  // a band's quantised inputs, which stay in a core's cache while weights stream
    FLOAT_BAND = 96,         // a float band's nodes, whose accumulators stay in that cache
    FEW_PASSES = 8,          // up to this many passes over 16-bit weights, each pass converts them on load
    GROUPED_NODES = 16,      // from this many nodes, the grouped product repays measuring a tile's weights
    TASK_BYTES = 64 << 10,   // a task's weights: enough to stream, and few enough to balance the threads
};

// The nodes that share one epilogue, which are a whole number of register tiles.
enum { EPILOGUE_ROWS = 12 % TILE_ROWS ? 2 * TILE_ROWS : 12 };

typedef struct {
    const Run *run;
    const Linear *call;
    int columns;                                          // of a tile
    int64_t tile_bytes;                                   // of its weights
    int64_t band, tiles, tiles_per_task, tasks_per_band;  // `band` counts the nodes in a band
} Tiling;

#ifdef SET_HAS_GROUPED_PRODUCT
_Static_assert(EPILOGUE_ROWS % GROUP_ROWS == 0, "a band starts where a grouped product does");
_Static_assert((int)GROUP_ROWS == (int)NODES_PER_TASK, "a task measures the inputs of one grouped product");

static bool is_grouped(const Run *run, const Linear *call) {
    const bool bytes = call->format == INTEGER && call->bits == 8;
    return bytes && run->sizes.nodes >= GROUPED_NODES && call->input.width % INPUT_GROUP == 0;
}

// [groups], for the GROUP_ROWS nodes from `node`. These follow the quantised inputs, in memory sized for floats.
INLINE int32_t *input_squared_norms(const Run *run, int64_t width, int64_t node) {
    return (int32_t *)((uint8_t *)run->inputs + run->sizes.nodes * width) + node / GROUP_ROWS * (width / INPUT_GROUP);
}
#endif

static void input_task(const void *work, int64_t index, int thread) {
    const Run *run = ((const Work *)work)->run;
    const Linear *call = &((const Work *)work)->call->linear;
    const int64_t first = index * NODES_PER_TASK, end = smaller(first + NODES_PER_TASK, run->sizes.nodes);
    for (int64_t node = first; node < end; node++)
        (call->format == INTEGER ? quantise_node : copy_node)(run, call, node, scratch_of(run, thread));
#ifdef SET_HAS_GROUPED_PRODUCT
    if (!is_grouped(run, call)) return;
    const int64_t width = call->input.width;
    int32_t *norms = memset(input_squared_norms(run, width, first), 0, (size_t)(width / INPUT_GROUP) * sizeof *norms);
    for (int64_t node = first; node < end; node++)
        measure_inputs((uint8_t *)run->inputs + node * width, width, zero_point(call), norms);
#endif
}

// The outputs of tile `at` for the nodes from `first` to `end`.
static void integer_tile(const Tiling *tiling, int64_t at, int64_t first, int64_t end, UNUSED int thread) {
    const Run *run = tiling->run;
    const Linear *call = tiling->call;
    const int64_t width = call->input.width, panel_bytes = width * PANEL * call->bits / 8;
    Product product = {.width = width, .panel_bytes = panel_bytes, .vectors = tiling->columns / SUM_LANES};
    product.weights = (int8_t *)run->table[call->weights] + at * tiling->tile_bytes;
    // Several passes over a tile share out the prefetching of the next tile, so that memory is never idle.
    product.ahead = tiling->tile_bytes, product.pace = ceil_div(PANEL_STEP, ceil_div(end - first, TILE_ROWS));
    const int64_t prefetched = product.pace * (panel_bytes / PANEL_STEP);
    _Alignas(64) int32_t sums[EPILOGUE_ROWS][PADDING];
    Tile tile = {.node = first, .column = at * tiling->columns, .columns = tiling->columns, .sums = sums[0]};
#ifdef SET_HAS_GROUPED_PRODUCT
    if (is_grouped(run, call)) {
        const WeightGroups measured = measure_weights(&product, zero_point(call), scratch_of(run, thread));
        for (; tile.node + GROUP_ROWS <= end; tile.node += tile.rows) {
            tile.rows = (int)smaller(EPILOGUE_ROWS, (end - tile.node) / GROUP_ROWS * GROUP_ROWS);
            for (int row = 0; row < tile.rows; row += GROUP_ROWS, product.ahead += prefetched) {
                product.inputs = (uint8_t *)run->inputs + (tile.node + row) * width;
                multiply_groups(&product, measured, input_squared_norms(run, width, tile.node + row), sums + row);
            }
            run_epilogue(run, call, &tile);
        }
    }
#endif
    for (tile.zero_point = zero_point(call); tile.node < end; tile.node += tile.rows) {
        tile.rows = (int)smaller(EPILOGUE_ROWS, end - tile.node);
        for (int row = 0; row < tile.rows; row += TILE_ROWS, product.ahead += prefetched) {
            product.inputs = (uint8_t *)run->inputs + (tile.node + row) * width;
            multiply(&product, (int)smaller(TILE_ROWS, tile.rows - row), call->bits, sums + row);
        }
        run_epilogue(run, call, &tile);
    }
}

// Floats are larger than integers, so every node passes over one block of the weights before the next is read.
static void float_tile(const Tiling *tiling, int64_t at, int64_t first, int64_t end, UNUSED int thread) {
    const Run *run = tiling->run;
    const Linear *call = tiling->call;
    const int64_t width = call->input.width, count = end - first, passes = ceil_div(count, FLOAT_ROWS);
    const int64_t block_bytes = BLOCK * PADDING * bytes_of(call->format);
    const bool widens = call->format != FP32 && passes > FEW_PASSES;
    FloatProduct product = {.format = widens ? FP32 : call->format};
    product.pace = ceil_div(PANEL * bytes_of(product.format), passes);
    _Alignas(64) float totals[FLOAT_BAND][PADDING], widened_weights[BLOCK * PADDING];
    for (int64_t done = 0; done < width; done += BLOCK) {
        const char *stored = (char *)run->table[call->weights] + at * tiling->tile_bytes + done / BLOCK * block_bytes;
        if (widens) widen_block(stored, call->format, widened_weights);
        product.weights = widens ? (char *)widened_weights : stored;
        product.steps = smaller(BLOCK, width - done), product.started = done > 0;
        product.ahead = (int64_t)((uintptr_t)stored - (uintptr_t)product.weights) + block_bytes;
        for (int64_t pass = 0, row = 0; pass < passes; pass++) {
            const int rows = (int)ceil_div(count - row, passes - pass);
            product.inputs = (float *)run->inputs + done * run->sizes.nodes + (first + row) * BLOCK;
            multiply_floats(&product, rows, totals + row);
            product.ahead += product.pace * BLOCK;
            if (done + BLOCK >= width)
                run_epilogue(run, call, &(Tile){first + row, at * PADDING, rows, PADDING, .totals = totals[row]});
            row += rows;
        }
    }
}

static void linear_task(const void *work, int64_t index, int thread) {
    const Tiling *tiling = work;
    const int64_t first = index / tiling->tasks_per_band * tiling->band;
    const int64_t end = smaller(first + tiling->band, tiling->run->sizes.nodes);
    const int64_t first_tile = index % tiling->tasks_per_band * tiling->tiles_per_task;
    for (int64_t at = first_tile; at < smaller(first_tile + tiling->tiles_per_task, tiling->tiles); at++)
        (tiling->call->format == INTEGER ? integer_tile : float_tile)(tiling, at, first, end, thread);
}

static void linear(const Work *work) {
    const Run *run = work->run;
    const Linear *call = &work->call->linear;
    const int64_t nodes = run->sizes.nodes, width = call->input.width;
    const int64_t bytes = nodes * width * call->outputs * call->bits / 8, threads = threads_for(run->pool, bytes);
    parallel_for(run->pool, input_task, work, ceil_div(nodes, NODES_PER_TASK), norm_bytes(run, &call->input));
    Tiling tiling = {.run = run, .call = call};
    if (call->format != INTEGER) {
        tiling.columns = PADDING;
        tiling.tile_bytes = ceil_div(width, BLOCK) * BLOCK * PADDING * bytes_of(call->format);
        tiling.band = ceil_div(ceil_div(nodes, ceil_div(nodes, FLOAT_BAND)), FLOAT_ROWS) * FLOAT_ROWS;
    } else {
        // A single node waits for memory, which is faster when several panels are read at once.
        tiling.columns = SUM_LANES * (nodes == 1 ? ONE_ROW_VECTORS : TILE_VECTORS);
        tiling.tile_bytes = tiling.columns * width * call->bits / 8;
        tiling.band = ceil_div(ceil_div(nodes, ceil_div(nodes * width, BAND_BYTES)), EPILOGUE_ROWS) * EPILOGUE_ROWS;
    }
    tiling.tiles = ceil_div(call->outputs * (call->epilogue == GATE ? 2 : 1), tiling.columns);
    // A large layer has longer tasks, since the start of each is read with nothing fetched ahead.
    int64_t streamed = larger(ceil_div(TASK_BYTES, tiling.columns * width), tiling.tiles / (16 * threads));
    tiling.tiles_per_task = smaller(streamed, ceil_div(tiling.tiles, threads));
    tiling.tasks_per_band = ceil_div(tiling.tiles, tiling.tiles_per_task);
    parallel_for(run->pool, linear_task, &tiling, ceil_div(nodes, tiling.band) * tiling.tasks_per_band, bytes);
}
