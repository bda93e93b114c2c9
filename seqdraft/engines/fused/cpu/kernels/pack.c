// Laying weights out so that a product reads them from first to last. Every instruction set takes the same layout.
#include <string.h>

#include "library.h"

enum { GROUP = 8, STRIP = 256 };  // columns that stay together; and rows that stay in the cache while they are packed

static int64_t packed_column(int64_t column, int64_t columns, bool gated) {
    if (!gated) return column;
    return column < columns / 2 ? 2 * column : 2 * (column - columns / 2) + GROUP;
}

static inline void interleave(const int8_t *restrict stored, int64_t columns, int64_t count, int8_t *restrict packed) {
    for (int64_t column = 0; column < count; column++)
        for (int row = 0; row < 4; row++) packed[4 * column + row] = stored[row * columns + column];
}

static int32_t weights_in(int8_t byte, int64_t bits) {
    return bits == 8 ? byte : (byte & 15) + ((uint8_t)byte >> 4) - 16;
}

static void add_up(const int8_t *restrict panel, int64_t rows, int64_t bits, int32_t *restrict sums) {
    int32_t by_byte[PANEL_STEP] = {0};
    for (int64_t step = 0; step < rows / 4; step++)
        for (int at = 0; at < PANEL_STEP; at++) by_byte[at] += weights_in(panel[step * PANEL_STEP + at], bits);
    for (int at = 0; at < PANEL_STEP; at++) sums[at / 4] += by_byte[at];
}

void seqdraft_pack(const int8_t *stored, int64_t rows, int64_t columns, int64_t bits, bool gated, int8_t *panels,
                   int32_t *sums) {
    for (int64_t first = 0; first < rows; first += STRIP)
        for (int64_t column = 0; column < columns; column += GROUP) {
            int64_t place = packed_column(column, columns, gated);
            int8_t *packed = panels + place / PANEL * PANEL * rows + place % PANEL * 4;
            for (int64_t row = first; row < smaller(first + STRIP, rows); row += 4) {
                const int8_t *group = stored + row * columns + column;
                if (column + GROUP <= columns) interleave(group, columns, GROUP, packed + row * PANEL);
                else interleave(group, columns, columns - column, packed + row * PANEL);
            }
        }
    for (int64_t column = 0; column < columns; column += PANEL)
        add_up(panels + column * rows, rows, bits, sums + column);
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

bool seqdraft_narrow(const float *restrict values, int64_t count, int64_t format, uint16_t *restrict narrowed) {
    uint32_t lost = 0;
    for (int64_t at = 0; format == BF16 && at < count; at++) {
        narrowed[at] = (uint16_t)(bits_of(values[at]) >> 16);
        lost |= bits_of(values[at]) & 0xffff;
    }
    // Scaled by 2 ** -112, a float has fp16's exponent, and is subnormal exactly where fp16 is.
    for (int64_t at = 0; format == FP16 && at < count; at++) {
        const float magnitude = __builtin_fabsf(values[at]), scaled = magnitude * 0x1p-112f;
        narrowed[at] = (uint16_t)(bits_of(scaled) >> 13 | (bits_of(values[at]) >> 16 & 0x8000));
        lost |= (bits_of(scaled) & 0x1fff) | (scaled * 0x1p112f != magnitude) | (magnitude > 65504);
    }
    return !lost;
}

static inline __attribute__((always_inline)) void pack_values(const char *stored, int64_t inputs, int64_t columns,
                                                              bool gated, char *blocks, const int64_t bytes) {
    for (int64_t column = 0; column < columns; column += GROUP) {
        const int64_t place = packed_column(column, columns, gated), count = smaller(GROUP, columns - column);
        const int64_t tile = place / PADDING * ceil_div(inputs, BLOCK) * BLOCK * PADDING;
        const int64_t panel = tile + place % PADDING / PANEL * BLOCK * PANEL + place % PANEL;
        for (int64_t input = 0; input < inputs; input++) {
            char *step = blocks + (panel + input / BLOCK * BLOCK * PADDING + input % BLOCK * PANEL) * bytes;
            for (int64_t each = 0; each < count; each++)
                memcpy(step + each * bytes, stored + ((column + each) * inputs + input) * bytes, (size_t)bytes);
        }
    }
}

void seqdraft_pack_floats(const void *stored, int64_t inputs, int64_t columns, int64_t bits, bool gated, void *blocks) {
    if (bits == 32) pack_values(stored, inputs, columns, gated, blocks, 4);
    else pack_values(stored, inputs, columns, gated, blocks, 2);
}
