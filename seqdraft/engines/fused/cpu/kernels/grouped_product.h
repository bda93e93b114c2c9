// The integer GEMM for many nodes on AVX2, which has no instruction that adds byte products straight into 32 bits.
//
// Widening every pair of products costs a second multiplication. Here a 16-bit lane adds up its products over a whole
// group of inputs, and is widened once. The lane may wrap around on the way, and still ends as the exact sum if that
// sum fits in 16 bits. By the Cauchy-Schwarz inequality the sum fits if the norms of the lane's centred inputs and of
// its weights multiply to less than 2 ** 15. A group without that guarantee is widened at every step.
#pragma once
#include "product.h"

enum { GROUP_STEPS = INPUT_GROUP / 4, GROUP_ROWS = 4 };

// What a tile's weights contribute to one group.
typedef struct {
    __m256i offsets[TILE_VECTORS];       // minus the zero point times each 16-bit lane's weights, wrapped around
    __m256i wide_offsets[TILE_VECTORS];  // the same for each column, in 32 bits
} GroupOffsets;

typedef struct {
    GroupOffsets *offsets;       // [groups]
    int32_t *max_input_squares;  // [groups]: the largest squared norm of inputs that cannot overflow a lane
} WeightGroups;

INLINE __m256i load_integers(const void *place) { return _mm256_loadu_si256(place); }

// `memory` needs a `GroupOffsets` and an integer for each group.
static WeightGroups measure_weights(const Product *product, int32_t zero_point, float *memory) {
    const int64_t groups = product->width / INPUT_GROUP;
    const WeightGroups measured = {(GroupOffsets *)memory, (int32_t *)((GroupOffsets *)memory + groups)};
    const __m256i ones = _mm256_set1_epi8(1), negated = _mm256_set1_epi16((int16_t)-zero_point);
    for (int64_t group = 0; group < groups; group++) {
        __m256i largest = _mm256_setzero_si256();
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
            __m256i sums = _mm256_setzero_si256(), squares = sums;
            UNROLLED for (int step = 0; step < GROUP_STEPS; step++) {
                const int8_t *place = product->weights + (group * GROUP_STEPS + step) * PANEL_STEP + 32 * vector;
                const __m256i weights = load_integers(place), magnitudes = _mm256_abs_epi8(weights);
                sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(ones, weights));
                squares = _mm256_adds_epu16(squares, _mm256_maddubs_epi16(magnitudes, magnitudes));
            }
            measured.offsets[group].offsets[vector] = _mm256_mullo_epi16(sums, negated);
            measured.offsets[group].wide_offsets[vector] = _mm256_madd_epi16(sums, negated);
            largest = _mm256_max_epu16(largest, squares);
        }
        const __m128i half = _mm_max_epu16(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
        const int32_t weight_squares = UINT16_MAX - (_mm_cvtsi128_si32(_mm_minpos_epu16(~half)) & UINT16_MAX);
        measured.max_input_squares[group] =
            weight_squares == UINT16_MAX ? -1 : INT16_MAX * INT16_MAX / (weight_squares + 1);
    }
    return measured;
}

// Raises each group's entry in `squared_norms` to cover one node's centred inputs that share a 16-bit lane.
static void measure_inputs(const uint8_t *inputs, int64_t width, int32_t zero_point, int32_t *squared_norms) {
    const __m256i zero_points = _mm256_set1_epi16((int16_t)zero_point);
    for (int64_t group = 0; group < width / INPUT_GROUP; group++) {
        Ints squares = {0};
        UNROLLED for (int at = 0; at < INPUT_GROUP; at += 16) {
            const __m128i bytes = _mm_loadu_si128((const __m128i *)(inputs + group * INPUT_GROUP + at));
            const __m256i centred = _mm256_sub_epi16(_mm256_cvtepu8_epi16(bytes), zero_points);
            squares += (Ints)_mm256_madd_epi16(centred, centred);
        }
        squares += __builtin_shufflevector(squares, squares, 4, 5, 6, 7, 0, 1, 2, 3);
        const int64_t largest = larger(squares[0] + squares[2], squares[1] + squares[3]);
        squared_norms[group] = (int32_t)larger(squared_norms[group], largest);
    }
}

// Adds one group's products to `result`. With `narrow`, they are summed in 16 bits.
INLINE void multiply_group(const uint8_t *inputs, int64_t width, const int8_t *weights, const GroupOffsets *offsets,
                           const bool narrow, int32_t result[][PADDING]) {
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i sums[GROUP_ROWS][TILE_VECTORS];
    UNROLLED for (int row = 0; row < GROUP_ROWS; row++)
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++)
            sums[row][vector] = narrow ? offsets->offsets[vector] : offsets->wide_offsets[vector];
    UNROLLED for (int step = 0; step < GROUP_STEPS; step++)
        UNROLLED for (int row = 0; row < GROUP_ROWS; row++) {
            const __m256i four = (__m256i)four_inputs(inputs + row * width + 4 * step);
            UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
                const __m256i stored = load_integers(weights + step * PANEL_STEP + 32 * vector);
                const __m256i pairs = _mm256_maddubs_epi16(four, stored);
                __m256i *sum = &sums[row][vector];
                *sum = narrow ? _mm256_add_epi16(*sum, pairs) : _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, ones));
                __asm__("" : "+x"(*sum));  // or the compiler reassociates the sums, and runs out of registers
            }
        }
    UNROLLED for (int row = 0; row < GROUP_ROWS; row++)
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
            const __m256i wide = narrow ? _mm256_madd_epi16(sums[row][vector], ones) : sums[row][vector];
            add_to(result[row] + vector * SUM_LANES, (Sums)wide, true);
        }
}

// GROUP_ROWS nodes, whose inputs have these `squared_norms` [groups]. The result has the zero point taken out.
static __attribute__((noinline)) void multiply_groups(const Product *product, WeightGroups measured,
                                                      const int32_t *squared_norms, int32_t result[][PADDING]) {
    const int64_t width = product->width, groups = width / INPUT_GROUP;
    const uint8_t *inputs = product->inputs;
    const int8_t *weights = product->weights;
    uintptr_t ahead = (uintptr_t)weights + (uintptr_t)product->ahead;
    const int64_t pace = GROUP_STEPS * product->pace;
    UNROLLED for (int row = 0; row < GROUP_ROWS; row++) memset(result[row], 0, sizeof(Sums) * TILE_VECTORS);
    for (int64_t group = 0; group < groups; group++, inputs += INPUT_GROUP, weights += GROUP_STEPS * PANEL_STEP) {
        __builtin_prefetch((const void *)ahead);
        if (pace > 64) prefetch(ahead + 64, pace - 64);
        ahead += (uintptr_t)pace;
        if (__builtin_expect(squared_norms[group] <= measured.max_input_squares[group], 1))
            multiply_group(inputs, width, weights, &measured.offsets[group], true, result);
        else multiply_group(inputs, width, weights, &measured.offsets[group], false, result);
    }
}
