// Linear layers on tensor cores, with all that follows them: the bias, the activation, the residual or the cache.
//
// The weights take the wide side of each product, so up to 8 tokens cost what one does. The inputs are cut into chunks
// of 32, and those into 8 slices. Each slice is summed by itself, and then the slices are added in order. `linear`
// gives each slice to a warp, and `large_linear` takes them in turn, so both give the same bits with any tile.
//
// Rows of weights go in pairs, which end in the same thread: two neighbouring outputs, or a gate and its value.

constexpr int SLICES = 8, LINEAR_THREADS = 32 * SLICES;

enum Ending { SPLIT, ADD, ACTIVATE, GATE };
enum Activation { RELU, GELU, GELU_TANH, SILU };

struct Linear {
    Norm norm;  // makes the input, in a kernel that normalises for itself
    Span<half> input, weight;
    Span<float> bias;
    Span<float> residual;     // [count, residual_width], added to the product. It repeats if it is the narrower
    Span<float> sum;          // ADD's result
    Span<half> result;        // ACTIVATE's and GATE's result, or SPLIT's queries
    Span<half> keys, values;  // SPLIT's caches
    Span<Int> starts;         // by row: where SPLIT writes the first key, or the first token that ADD adds anything to
    int count, length, inputs, outputs, residual_width, ending, activation, capacity, query_width, key_width;
    float scale;
};

DEVICE int pair_count(const Linear& a) { return a.ending == GATE ? a.outputs : (a.outputs + 1) / 2; }

// `side` is 0 or 1. A tile that runs past the last output reads that one again.
DEVICE int weight_row(const Linear& a, int pair, int side) {
    if (a.ending == GATE) return smaller(pair, a.outputs - 1) + side * a.outputs;
    return smaller(2 * pair + side, a.outputs - 1);
}

DEVICE float activate(float x, int kind) {
    if (kind == RELU) return x < 0 ? 0.f : x;  // a NaN stays one
    if (kind == SILU) return x / (1 + exponential(-x));
    if (kind == GELU) return 0.5f * x * (1 + erff(x * 0.70710678f));
    return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
}

// All that ending a pair reads from memory. It is fetched apart, so that its latency hides behind other work.
struct Addends {
    float bias[2], residual[2];
    int start;
};

DEVICE Addends fetch_addends(const Linear& a, int token, int pair) {
    Addends addends = {};
    if (token >= a.count || pair >= pair_count(a)) return addends;
    UNROLL for (int side = 0; side < 2; side++) {
        const int row = weight_row(a, pair, side);
        if (a.bias) addends.bias[side] = a.bias.load(row);
        if (a.residual)
            addends.residual[side] = a.residual.load((Int)token * a.residual_width + row % a.residual_width);
    }
    if (a.starts) addends.start = a.starts.load(token / a.length);
    return addends;
}

DEVICE void end_pair(const Linear& a, int token, int pair, float first, float second, const Addends& addends) {
    if (token >= a.count || pair >= pair_count(a)) return;
    const int output = 2 * pair, in_row = token % a.length;
    const Int at = (Int)token * a.outputs + output;
    if (a.ending == ADD) {
        const bool adds = in_row >= addends.start;
        a.sum.store(at, addends.residual[0] + (adds ? fmaf(first, a.scale, addends.bias[0]) : 0.f));
        if (output + 1 < a.outputs)
            a.sum.store(at + 1, addends.residual[1] + (adds ? fmaf(second, a.scale, addends.bias[1]) : 0.f));
        return;
    }
    first += addends.bias[0] + addends.residual[0], second += addends.bias[1] + addends.residual[1];
    if (a.ending == SPLIT) {
        const int key = output - a.query_width;
        const Int place = (Int)(token / a.length) * a.capacity + addends.start + in_row;
        const Halves<2> both = {{pack(first, second)}};
        if (key < 0) a.result.store((Int)token * a.query_width + output, both);
        else if (key < a.key_width) a.keys.store(place * a.key_width + key, both);
        else a.values.store(place * a.key_width + key - a.key_width, both);
        return;
    }
    first = activate(first, a.activation) * a.scale;
    if (a.ending == GATE) a.result.store((Int)token * a.outputs + pair, narrow(first * second));
    else a.result.store(at, Halves<2>{{pack(first, activate(second, a.activation) * a.scale)}});
}

struct alignas(8) Pair { float first, second; };

// For few tokens. A block makes 8 * ROWS pairs for 8 * COLUMNS tokens. Tokens lie along the grid's x, which runs
// fastest, so the blocks that need the same weights run together. With NORMED it normalises the stream for itself.
template <int ROWS, int COLUMNS, bool NORMED> KERNEL(LINEAR_THREADS) linear(Linear a) {
    constexpr int PAIRS = 8 * ROWS, TOKENS = 8 * COLUMNS, PITCH = PAIRS + 2;  // the pitches avoid bank conflicts
    constexpr int HELD = ROWS == 1 ? 4 : COLUMNS < 4 ? 2 : 1;                 // chunks of weights in registers
    constexpr int EACH = (PAIRS * TOKENS + LINEAR_THREADS - 1) / LINEAR_THREADS;
    const int first_token = blockIdx.x * TOKENS, first_pair = blockIdx.y * PAIRS,
              normed_pitch = parts(a.inputs, 64) * 64 + 32;
    const int slice = parts(parts(a.inputs, 32), SLICES) * 32;
    const int begin = warp() * slice + quarter() * 8, end = smaller((warp() + 1) * slice, a.inputs);

    // The norm's weights are finished with before the slices' sums take their place.
    const int normed_size = NORMED ? TOKENS * normed_pitch : 0;
    const auto normed = shared<half>(0, normed_size);
    const auto gain = shared<float>(2 * normed_size, a.inputs),
               shift = shared<float>(2 * normed_size + 4 * a.inputs, a.inputs);
    const auto sums_by_slice = shared<Pair>(2 * normed_size, SLICES * TOKENS * PITCH);

    Int rows[2 * ROWS];
    UNROLL for (int r = 0; r < 2 * ROWS; r++)
        rows[r] = (Int)weight_row(a, first_pair + r / 2 * 8 + group(), r % 2) * a.inputs;
    Halves<8> weights[HELD][2 * ROWS];
    const auto hold = [&](int chunk, int input) {
        UNROLL for (int r = 0; r < 2 * ROWS; r++)
            weights[chunk][r] = input < end ? a.weight.load<Halves<8>>(rows[r] + input) : Halves<8>{};
    };

    let_next_start();
    UNROLL for (int chunk = 0; chunk < HELD; chunk++) hold(chunk, begin + 32 * chunk);
    for (int input = warp() * slice + 32 * (HELD + quarter()); input < end; input += 128)
        UNROLL for (int r = 0; r < 2 * ROWS; r++) a.weight.prefetch(rows[r] + input);
    if (a.bias && thread() < 2) a.bias.prefetch(weight_row(a, first_pair, thread()));
    if (NORMED && a.norm.weight) {
        for (int channel = thread() * 4; channel < a.inputs; channel += LINEAR_THREADS * 4) {
            gain.store(channel, a.norm.weight.load<Floats>(channel));
            if (a.norm.bias) shift.store(channel, a.norm.bias.load<Floats>(channel));
        }
        __syncthreads();
    }
    wait_for_previous();

    Addends addends[EACH];
    const auto fetch = [&] {
        UNROLL for (int i = 0; i < EACH; i++) {
            const int item = i * LINEAR_THREADS + thread();
            if (item < PAIRS * TOKENS)
                addends[i] = fetch_addends(a, first_token + item / PAIRS, first_pair + item % PAIRS);
        }
    };
    if (EACH == 1) fetch();  // a larger tile has no registers to spare until its products are done
    if (NORMED) {
        for (int i = warp(); i < TOKENS && first_token + i < a.count; i += SLICES)
            normalise(a.norm, gain, shift, first_token + i, blockIdx.y == 0, normed, i * normed_pitch);
        __syncthreads();
    }

    float sums[ROWS][COLUMNS][4] = {};
    for (int done = 0; warp() * slice + done < end; done += 32 * HELD) {
        Halves<8> tokens[HELD][COLUMNS] = {};
        UNROLL for (int chunk = 0; chunk < HELD; chunk++) {
            UNROLL for (int c = 0; c < COLUMNS; c++) {
                const int token = c * 8 + group(), input = begin + done + 32 * chunk;
                if (input >= end || first_token + token >= a.count) continue;
                if (NORMED) tokens[chunk][c] = normed.load<Halves<8>>(token * normed_pitch + input);
                else tokens[chunk][c] = a.input.load<Halves<8>>((Int)(first_token + token) * a.inputs + input);
            }
        }
        UNROLL for (int chunk = 0; chunk < HELD; chunk++) {
            if (warp() * slice + done + 32 * chunk >= end) continue;
            UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) {
                const int r = i / COLUMNS, c = i % COLUMNS;
                multiply_32(sums[r][c], weights[chunk][2 * r], weights[chunk][2 * r + 1], tokens[chunk][c]);
            }
            hold(chunk, begin + done + 32 * (chunk + HELD));
        }
    }
    UNROLL for (int i = 0; i < ROWS * COLUMNS * 2; i++) {
        const int r = i / 2 / COLUMNS, c = i / 2 % COLUMNS, token = c * 8 + quarter() * 2 + i % 2;
        sums_by_slice.store((warp() * TOKENS + token) * PITCH + r * 8 + group(),
                            Pair{sums[r][c][i % 2], sums[r][c][2 + i % 2]});
    }
    if (EACH > 1) fetch();
    __syncthreads();

    UNROLL for (int i = 0; i < EACH; i++) {
        const int item = i * LINEAR_THREADS + thread(), token = item / PAIRS, pair = item % PAIRS;
        if (token >= TOKENS || first_token + token >= a.count) return;
        Pair total = {};
        UNROLL for (int s = 0; s < SLICES; s++) {
            const Pair part = sums_by_slice.load((s * TOKENS + token) * PITCH + pair);
            total.first += part.first, total.second += part.second;
        }
        end_pair(a, first_token + token, first_pair + pair, total.first, total.second, addends[i]);
    }
}

// For many tokens, as an encoder has. A block makes 64 pairs for 64 tokens, and each warp 16 pairs for 32 tokens.
// Chunks of both operands come through a ring in shared memory.
PLAIN_KERNEL(LINEAR_THREADS) large_linear(Linear a) {
    constexpr int PAIRS = 64, TOKENS = 64, STAGES = 4, STAGE = (2 * PAIRS + TOKENS) * 32, PITCH = PAIRS + 2;
    const int first_token = blockIdx.x * TOKENS, first_pair = blockIdx.y * PAIRS;
    const int chunks = parts(a.inputs, 32), slice = parts(chunks, SLICES);
    // Each stage holds the pairs' first rows, their second rows, and the tokens.
    const auto ring = shared<half>(0, STAGES * STAGE);

    const int copied = thread() / 4, token_copied = smaller(first_token + copied, a.count - 1);
    const auto bring = [&](int chunk) {
        const int to = chunk % STAGES * STAGE + thread() * 8, input = chunk * 32 + quarter() * 8;
        if (chunk < chunks) {
            UNROLL for (int side = 0; side < 2; side++) {
                const Int row = (Int)weight_row(a, first_pair + copied, side) * a.inputs;
                start_copy(ring, to + side * PAIRS * 32, a.weight, row + input, input < a.inputs);
            }
            start_copy(ring, to + 2 * PAIRS * 32, a.input, (Int)token_copied * a.inputs + input, input < a.inputs);
        }
        end_copy_group();
    };

    let_next_start();
    wait_for_previous();
    for (int chunk = 0; chunk < STAGES - 1; chunk++) bring(chunk);

    const int own_pairs = warp() / 2 * 16, own_tokens = warp() % 2 * 32;
    float totals[2][4][4] = {};
    for (int first = 0; first < chunks; first += slice) {
        float sums[2][4][4] = {};
        for (int chunk = first; chunk < smaller(first + slice, chunks); chunk++) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();  // which also frees the stage that was read last
            bring(chunk + STAGES - 1);
            const auto read = [&](int row) {
                return ring.load<Halves<8>>(chunk % STAGES * STAGE + row * 32 + lane() * 8);
            };
            Halves<8> weights[2][2];
            UNROLL for (int i = 0; i < 4; i++) weights[i / 2][i % 2] = read(i % 2 * PAIRS + own_pairs + i / 2 * 8);
            UNROLL for (int c = 0; c < 4; c++) {
                const Halves<8> tokens = read(2 * PAIRS + own_tokens + c * 8);
                UNROLL for (int r = 0; r < 2; r++) multiply_32(sums[r][c], weights[r][0], weights[r][1], tokens);
            }
        }
        UNROLL for (int i = 0; i < 32; i++) totals[i / 16][i / 4 % 4][i % 4] += sums[i / 16][i / 4 % 4][i % 4];
    }

    __syncthreads();
    const auto tile = shared<Pair>(0, TOKENS * PITCH);  // through this, neighbouring threads end neighbouring outputs
    UNROLL for (int i = 0; i < 16; i++) {
        const int r = i / 8, c = i / 2 % 4, token = own_tokens + c * 8 + quarter() * 2 + i % 2;
        tile.store(token * PITCH + own_pairs + r * 8 + group(), Pair{totals[r][c][i % 2], totals[r][c][2 + i % 2]});
    }
    __syncthreads();

    constexpr int AT_ONCE = 4, STRIDE = LINEAR_THREADS / PAIRS;
    const int pair = thread() % PAIRS;
    _Pragma("unroll 1") for (int first = thread() / PAIRS; first < TOKENS; first += AT_ONCE * STRIDE) {
        Addends addends[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            addends[i] = fetch_addends(a, first_token + first + i * STRIDE, first_pair + pair);
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const Pair total = tile.load((first + i * STRIDE) * PITCH + pair);
            end_pair(a, first_token + first + i * STRIDE, first_pair + pair, total.first, total.second, addends[i]);
        }
    }
}
