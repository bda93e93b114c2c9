// The integer GEMM microkernel: a few nodes' quantised activations times a tile of packed weights.
#pragma once
#include "program.h"
#include "vectors.h"

enum { SUM_LANES = sizeof(Sums) / 4 };

typedef struct {
    const uint8_t *inputs;  // [rows, width]
    const int8_t *weights;  // [panels, panel_bytes]
    int64_t width, panel_bytes;
    int vectors;          // of outputs: TILE_VECTORS, or ONE_ROW_VECTORS for a single row
    int64_t ahead, pace;  // prefetching: the distance past the weights, and the bytes per step
} Product;

INLINE Sums four_inputs(const uint8_t *inputs) {
    int32_t four;
    memcpy(&four, inputs, sizeof four);
    return (Sums){0} + four;
}

// For each output of a vector, the first of which is `column` of the tile.
INLINE Sums four_weights(const int8_t *weights, int64_t panel_bytes, int column) {
    Sums stored;
    memcpy(&stored, weights + column / PANEL * panel_bytes + column % PANEL * 4, sizeof stored);
    return stored;
}

INLINE void add_to(int32_t *place, Sums sums, bool started) {
    Sums earlier = {0};
    if (started) memcpy(&earlier, place, sizeof earlier);
    sums += earlier;
    memcpy(place, &sums, sizeof sums);
}

// A byte holds two weights of 4 bits, each with a zero point of 8. Its high half belongs four inputs further on.
INLINE Sums nibbles(Sums packed, int half) {
    typedef int8_t Weights __attribute__((vector_size(sizeof(Sums))));
    return (Sums)((Weights)((packed >> (4 * half)) & 0x0f0f0f0f) - 8);
}

// `rows`, `vectors` and `bits` are constants wherever this is inlined, so the sums stay in registers.
INLINE void multiply_as(Product product, const int rows, const int vectors, const int bits, int32_t result[][PADDING]) {
    const int halves = 8 / bits;
    const int8_t *weights = product.weights;
    uintptr_t ahead = (uintptr_t)weights + (uintptr_t)product.ahead;
    for (int64_t first = 0; first < product.width; first += 4 * most_dots(bits)) {
        Partial sums[TILE_ROWS][ONE_ROW_VECTORS];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int vector = 0; vector < vectors; vector++) sums[row][vector] = (Partial){0};
        const int64_t end = smaller(first + 4 * most_dots(bits), product.width);
        int64_t at = first;
        do {
            UNROLLED for (int panel = 0; panel < vectors * SUM_LANES / PANEL; panel++)
                __builtin_prefetch((const void *)(ahead + (uintptr_t)(panel * product.panel_bytes)));
            UNROLLED for (int half = 0; half < halves; half++)
                UNROLLED for (int row = 0; row < rows; row++) {
                    Sums inputs = four_inputs(product.inputs + row * product.width + at + 4 * half);
                    UNROLLED for (int vector = 0; vector < vectors; vector++) {
                        Sums stored = four_weights(weights, product.panel_bytes, vector * SUM_LANES);
                        if (bits == 4) stored = nibbles(stored, half);
                        sums[row][vector] = dot4(sums[row][vector], inputs, stored, bits);
                    }
                }
            weights += PANEL_STEP;
            ahead += (uintptr_t)product.pace;
        } while ((at += 4 * halves) < end);
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int vector = 0; vector < vectors; vector++)
                add_to(result[row] + vector * SUM_LANES, to_int32(sums[row][vector], bits), first > 0);
    }
}

INLINE void multiply_in(const Product *product, int rows, const int bits, int32_t result[][PADDING]) {
    if (product->vectors != TILE_VECTORS) {
        multiply_as(*product, 1, ONE_ROW_VECTORS, bits, result);
        return;
    }
    UNROLLED for (int count = 1; count <= TILE_ROWS; count++)
        if (rows == count) multiply_as(*product, count, TILE_VECTORS, bits, result);
}

static __attribute__((noinline)) void multiply(const Product *product, int rows, int64_t bits,
                                               int32_t result[][PADDING]) {
    if (bits == 8) multiply_in(product, rows, 8, result);
    else multiply_in(product, rows, 4, result);
}
