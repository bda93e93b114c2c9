// A decoder's linear layers for few tokens: a GEMM that is bound by latency and bandwidth, and not by arithmetic.
//
// The weights are the 16-row A operand of each mma.m16n8k16, so up to 8 tokens cost what one does. A block splits the
// inputs into 8 slices (split-K), and each warp sums one slice straight from global memory. The slices' sums are then
// added in order. `tiled_linear` keeps that order for a decoder, so both kernels give the same bits with any tile.

constexpr int SLICES = 8, LINEAR_THREADS = 32 * SLICES;

DEVICE int inputs_in_slice(int inputs) { return ceil_div(ceil_div(inputs, TILE_INPUTS), SLICES) * TILE_INPUTS; }

// A block makes COLUMNS columns for TOKENS tokens. With NORMED the block normalises its own tokens first.
template <int COLUMNS, int TOKENS, bool NORMED> KERNEL(LINEAR_THREADS, 2) linear(Linear a) {
    constexpr int ROW_TILES = COLUMNS / TILE_ROWS, TOKEN_TILES = TOKENS / 8, PITCH = COLUMNS + 4;
    constexpr int HELD = ROW_TILES == 1 && TOKEN_TILES < 4 ? 4 : 2;  // chunks of each operand that are in flight
    const int first_token = blockIdx.x * TOKENS, first_column = blockIdx.y * COLUMNS;
    const int padded_inputs = ceil_div(a.inputs, TILE_INPUTS) * TILE_INPUTS, normed_pitch = padded_inputs + 32;
    const int begin = warp() * inputs_in_slice(a.inputs);
    const int end = smaller(begin + inputs_in_slice(a.inputs), padded_inputs);

    // The slices' sums reuse the shared memory of the norm's parameters, which are no longer needed by then.
    const int normed_size = NORMED ? TOKENS * normed_pitch : 0;
    const auto normed = shared<half>(0, normed_size);
    const auto sums_by_slice = shared<float>(2 * normed_size, SLICES * TOKENS * PITCH);

    const int last_tile = (a.columns - 1) / TILE_ROWS;
    Int tile_starts[ROW_TILES];  // a tile past the last column reads the last tile again
    UNROLL for (int r = 0; r < ROW_TILES; r++)
        tile_starts[r] = (Int)smaller(first_column / TILE_ROWS + r, last_tile) * halves_in_tile(a.inputs);
    Fragment weights[HELD][2][ROW_TILES];
    const auto load_weights = [&](int chunk, int input) {
        if (input >= end) return;
        UNROLL for (int i = 0; i < 2 * ROW_TILES; i++)
            weights[chunk][i % 2][i / 2] =
                a.weight.load<Fragment>(tile_starts[i / 2] + input * TILE_ROWS + i % 2 * STEP_HALVES + lane() * 8);
    };

    // All that does not depend on the previous kernel comes before the wait.
    launch_dependents();
    UNROLL for (int chunk = 0; chunk < HELD; chunk++) load_weights(chunk, begin + 32 * chunk);
    for (int at = (begin + 32 * HELD) * TILE_ROWS + lane() * 64; at < end * TILE_ROWS; at += 32 * 64)
        UNROLL for (int r = 0; r < ROW_TILES; r++) a.weight.prefetch(tile_starts[r] + at);
    const int own_token = thread() / (COLUMNS / 4), own_column = thread() % (COLUMNS / 4) * 4;  // in the epilogue
    const Epilogue epilogue(a, first_column + own_column, 1);
    const bool finishes = own_token < TOKENS && first_token + own_token < a.count && epilogue.first < a.columns;
    Span<float> parameters = {};
    if (NORMED) parameters = stage_parameters(a.norm, 2 * normed_size, LINEAR_THREADS);
    wait_for_dependencies();

    const Floats residual = finishes && !NORMED ? epilogue.load_residual(first_token + own_token) : Floats{};
    const int placement = finishes ? placement_of(a, first_token + own_token) : 0;
    if (NORMED) {
        NO_UNROLL for (int i = warp(); i < TOKENS && first_token + i < a.count; i += SLICES)
            normalise(a.norm, parameters, first_token + i, blockIdx.y == 0, normed.from(i * normed_pitch));
        __syncthreads();
    }

    float sums[ROW_TILES][TOKEN_TILES][4] = {};
    NO_UNROLL for (int first = begin; first < end; first += 32 * HELD) {
        Halves<8> tokens[HELD][TOKEN_TILES] = {};
        UNROLL for (int i = 0; i < HELD * TOKEN_TILES; i++) {
            const int chunk = i / TOKEN_TILES, t = i % TOKEN_TILES;
            const int token = t * 8 + group(), input = first + 32 * chunk + quarter() * 8;
            if (input >= smaller(end, a.inputs) || first_token + token >= a.count) continue;
            if (NORMED) tokens[chunk][t] = normed.load<Halves<8>>(token * normed_pitch + input);
            else tokens[chunk][t] = a.input.load<Halves<8>>((Int)(first_token + token) * a.inputs + input);
        }
        UNROLL for (int chunk = 0; chunk < HELD; chunk++) {
            if (first + 32 * chunk >= end) continue;
            UNROLL for (int i = 0; i < 2 * ROW_TILES * TOKEN_TILES; i++) {
                const int step = i / (ROW_TILES * TOKEN_TILES), r = i / TOKEN_TILES % ROW_TILES, t = i % TOKEN_TILES;
                mma_step(sums[r][t], weights[chunk][step][r], tokens[chunk][t], step);
            }
            load_weights(chunk, first + 32 * (chunk + HELD));
        }
    }
    UNROLL for (int i = 0; i < ROW_TILES * TOKEN_TILES; i++) {
        const int r = i / TOKEN_TILES, t = i % TOKEN_TILES;
        store_accumulators<PITCH>(sums_by_slice, (warp() * TOKENS + t * 8) * PITCH + r * TILE_ROWS, sums[r][t]);
    }
    __syncthreads();
    if (!finishes) return;

    Floats total = {};
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        const Floats part = sums_by_slice.load<Floats>((slice * TOKENS + own_token) * PITCH + own_column);
        UNROLL for (int i = 0; i < 4; i++) total.at[i] += part.at[i];
    }
    const int token = first_token + own_token;
    // A fused norm leaves no registers to preload the residual.
    const Floats addend = NORMED ? epilogue.load_residual(token) : residual;
    with_epilogue_kind(a, [&](auto kind) { epilogue.store<decltype(kind)::value>(token, placement, total, addend); });
}
