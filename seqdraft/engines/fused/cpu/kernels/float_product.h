// The product of a few nodes' floats and one block of packed float weights: BLOCK inputs by PADDING outputs.
// Each output sums a block's products in order and then adds that to its total, so no tile or set changes a bit.
// Weights that are exact in 16 bits are stored in 16 bits and widened as they are loaded, which changes no bit either.
#pragma once
#include "program.h"
#include "vectors.h"

enum {
    FLOAT_ROWS = 6,
    PANELS = PADDING / PANEL,
    PANEL_VECTORS = PANEL / WIDE_LANES,
    PANELS_AT_ONCE = PANEL_VECTORS == 1 ? PANELS : 1,  // whose sums for FLOAT_ROWS fit in the registers
};

typedef struct {
    const float *inputs;   // [rows, BLOCK]
    const char *weights;   // [PANELS, BLOCK, PANEL]
    int64_t format;        // of the weights
    int64_t steps;         // the inputs in use, which are even in number
    int64_t ahead, pace;   // prefetching: the distance past the weights, and the bytes per step
    bool started;          // whether the totals hold earlier blocks
} FloatProduct;

INLINE int64_t bytes_of(int64_t format) { return format == FP32 ? 4 : 2; }

INLINE Wide load_weights(const char *weights, int64_t at, const int format) {
    if (format == FP32) return load_wide((const float *)weights + at);
    const uint16_t *halves = (const uint16_t *)weights + at;
    return format == FP16 ? load_fp16_wide(halves) : load_bf16_wide(halves);
}

// For a block that many nodes will read, widening once costs less than widening at every load.
static void widen_block(const char *weights, int64_t format, float *widened_weights) {
    for (int64_t at = 0; format == FP16 && at < BLOCK * PADDING; at += WIDE_LANES)
        store_wide(widened_weights + at, load_weights(weights, at, FP16));
    for (int64_t at = 0; format == BF16 && at < BLOCK * PADDING; at += WIDE_LANES)
        store_wide(widened_weights + at, load_weights(weights, at, BF16));
}

// `rows`, `panels` and `format` are constants wherever this is inlined, so the sums stay in registers.
INLINE void multiply_panels(FloatProduct product, const int rows, int first, const int panels, const int format,
                            float totals[][PADDING]) {
    Wide sums[FLOAT_ROWS][PANELS * PANEL_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int vector = 0; vector < panels * PANEL_VECTORS; vector++) sums[row][vector] = (Wide){0};
    const int64_t step_bytes = PANEL * bytes_of(format);
    const char *weights = product.weights + first * BLOCK * step_bytes;
    uintptr_t ahead = (uintptr_t)weights + (uintptr_t)product.ahead;
    for (int64_t step = 0; step < product.steps; step += 2) {
        UNROLLED for (int each = 0; each < 2; each++) {
            UNROLLED for (int panel = 0; panel < panels; panel++)
                if (format == FP32 || each == 0)  // once for each cache line
                    __builtin_prefetch((const void *)(ahead + (uintptr_t)(panel * BLOCK * step_bytes)));
            UNROLLED for (int row = 0; row < rows; row++) {
                const Wide input = product.inputs[row * BLOCK + step + each] - (Wide){0};
                UNROLLED for (int vector = 0; vector < panels * PANEL_VECTORS; vector++) {
                    const int at = vector / PANEL_VECTORS * BLOCK * PANEL + vector % PANEL_VECTORS * WIDE_LANES;
                    sums[row][vector] = multiply_add_wide(input, load_weights(weights, at, format), sums[row][vector]);
                }
            }
            weights += step_bytes;
            ahead += (uintptr_t)product.pace;
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int vector = 0; vector < panels * PANEL_VECTORS; vector++) {
            float *total = totals[row] + first * PANEL + vector * WIDE_LANES;
            store_wide(total, product.started ? load_wide(total) + sums[row][vector] : sums[row][vector]);
        }
}

INLINE void multiply_rows(const FloatProduct *product, int rows, const int format, float totals[][PADDING]) {
    // A single row waits for memory, which is faster when several panels are read at once.
    if (rows == 1) multiply_panels(*product, 1, 0, PANELS, format, totals);
    UNROLLED for (int count = 2; count <= FLOAT_ROWS; count++)
        for (int first = 0; rows == count && first < PANELS; first += PANELS_AT_ONCE)
            multiply_panels(*product, count, first, PANELS_AT_ONCE, format, totals);
}

static __attribute__((noinline)) void multiply_floats(const FloatProduct *product, int rows, float totals[][PADDING]) {
    if (product->format == FP32) multiply_rows(product, rows, FP32, totals);
    else if (product->format == FP16) multiply_rows(product, rows, FP16, totals);
    else multiply_rows(product, rows, BF16, totals);
}
