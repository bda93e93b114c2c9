// Linear layers for many tokens: a GEMM whose operands come through a multi-stage pipeline in shared memory.
//
// A block makes COLUMNS columns for TOKENS tokens, and each warp takes half of the tokens. A stage holds
// TILE_INPUTS inputs of both operands. With SLICED, the inputs are summed in the slices that `linear` gives its warps,
// which takes a second set of accumulators. An encoder never runs on `linear`, so its inputs are summed in one run.

template <int COLUMNS, int TOKENS, int WARPS, int STAGES, bool SLICED>
KERNEL(32 * WARPS, WARPS > 4 ? 1 : 2) tiled_linear(Linear a) {
    constexpr int THREADS = 32 * WARPS, STEPS = TILE_INPUTS / 16, PITCH = COLUMNS + 4;
    constexpr int ROW_TILES = COLUMNS / TILE_ROWS / (WARPS / 2), TOKEN_TILES = TOKENS / 8 / 2;  // of each warp
    constexpr int TILE_HALVES = TILE_ROWS * TILE_INPUTS, WEIGHT_HALVES = COLUMNS * TILE_INPUTS;
    constexpr int STAGE_HALVES = WEIGHT_HALVES + TOKENS * TILE_INPUTS, COPY_HALVES = THREADS * 8;
    constexpr int WEIGHT_COPIES = WEIGHT_HALVES / COPY_HALVES, COPIES = STAGE_HALVES / COPY_HALVES;  // of each thread
    // A round is one iteration of the main loop. A large tile copies the weights early in a round and the tokens late,
    // to spread the copies out. A small tile has too few copies to gain from that.
    constexpr int WEIGHTS_STEP = ROW_TILES * TOKEN_TILES < 16 ? STEPS - 1 : 1;
    const int first_token = (a.tokens_first ? blockIdx.x : blockIdx.y) * TOKENS;
    const int first_column = (a.tokens_first ? blockIdx.y : blockIdx.x) * COLUMNS;
    const int rounds = ceil_div(a.inputs, TILE_INPUTS);
    const auto placements = shared<int>(0, TOKENS);
    const Span<half> stages = shared<half>(4 * TOKENS, STAGES * STAGE_HALVES);

    // A stage has the weights in fragment order, and then a row for each token. Odd tokens have their two chunks
    // swapped (a swizzle), which keeps both the copies and the loads free of bank conflicts.
    // Tiles and tokens past the end read the last one again.
    Span<half> weights = a.weight.from((Int)(first_column / TILE_ROWS) * halves_in_tile(a.inputs));
    Span<half> inputs = a.input.from((Int)first_token * a.inputs);
    const int copied_input = thread() % 8 * 8, swizzled_copy = thread() * 8 ^ thread() / 8 % 2 * 32;
    unsigned sources[COPIES];
    UNROLL for (int i = 0; i < COPIES; i++) {
        const int at = i * COPY_HALVES + thread() * 8;
        const int tile = smaller(at / TILE_HALVES, (a.columns - 1 - first_column) / TILE_ROWS);
        const int token = smaller((at - WEIGHT_HALVES) / TILE_INPUTS, a.count - 1 - first_token);
        if (i < WEIGHT_COPIES) sources[i] = tile * halves_in_tile(a.inputs) + at % TILE_HALVES;
        else sources[i] = token * a.inputs + copied_input;
    }
    // Each call takes the next TILE_INPUTS inputs. Past the last input, zeros are copied, which saves a branch.
    const auto copy_weights = [&](int round, int stage) {
        UNROLL for (int i = 0; i < WEIGHT_COPIES; i++)
            copy_async(stages.from(stage + thread() * 8), i * COPY_HALVES, weights, sources[i], round < rounds);
        weights = weights.from(TILE_HALVES);
    };
    const auto copy_tokens = [&](int round, int stage) {
        const bool present = round * TILE_INPUTS + copied_input < a.inputs;
        UNROLL for (int i = WEIGHT_COPIES; i < COPIES; i++)
            copy_async(stages.from(stage + swizzled_copy), i * COPY_HALVES, inputs, sources[i], present);
        inputs = inputs.from(TILE_INPUTS);
        commit_copies();
    };

    // The first stages' weights do not depend on the previous kernel. They all join the first group of copies.
    launch_dependents();
    NO_UNROLL for (int round = 0; round < STAGES - 1; round++) copy_weights(round, round * STAGE_HALVES);
    wait_for_dependencies();
    NO_UNROLL for (int round = 0; round < STAGES - 1; round++) copy_tokens(round, round * STAGE_HALVES);
    if (thread() < TOKENS && first_token + thread() < a.count)
        placements.store(thread(), placement_of(a, first_token + thread()));

    const int own_tiles = warp() / 2 * ROW_TILES, own_tokens = warp() % 2 * (TOKENS / 2);
    const int weights_at = own_tiles * TILE_HALVES + lane() * 8;
    const int tokens_at = WEIGHT_HALVES + (own_tokens + group()) * TILE_INPUTS + group() % 2 * 32 + quarter() * 8;
    const int rounds_in_slice = SLICED ? inputs_in_slice(a.inputs) / TILE_INPUTS : rounds;
    float totals[ROW_TILES][TOKEN_TILES][4] = {};
    int round = 0, stage = 0, free_stage = (STAGES - 1) * STAGE_HALVES;  // the stages' offsets
    do {
        float sums[ROW_TILES][TOKEN_TILES][4] = {};
        const int slice_end = smaller(round + rounds_in_slice, rounds);
        NO_UNROLL do {
            wait_for_copies<STAGES - 2>();
            __syncthreads();  // this barrier also frees the stage that was read last
            Halves<8> tokens[TOKEN_TILES];
            UNROLL for (int step = 0; step < STEPS; step++) {
                Fragment fragments[ROW_TILES];
                UNROLL for (int r = 0; r < ROW_TILES; r++)
                    fragments[r] = stages.from(stage + weights_at).load<Fragment>(r * TILE_HALVES + step * STEP_HALVES);
                UNROLL for (int t = 0; t < TOKEN_TILES && step % 2 == 0; t++)
                    tokens[t] = stages.from(stage + (tokens_at ^ step * 16)).load<Halves<8>>(t * 8 * TILE_INPUTS);
                if (step == WEIGHTS_STEP) copy_weights(round + STAGES - 1, free_stage);
                if (step == STEPS - 1) copy_tokens(round + STAGES - 1, free_stage);
                UNROLL for (int i = 0; i < ROW_TILES * TOKEN_TILES; i++) {
                    const int r = i % ROW_TILES, t = i / ROW_TILES;
                    mma_step(sums[r][t], fragments[r], tokens[t], step % 2);
                }
            }
            free_stage = stage, stage = stage == (STAGES - 1) * STAGE_HALVES ? 0 : stage + STAGE_HALVES;
        } while (++round < slice_end);
        UNROLL for (int i = 0; i < ROW_TILES * TOKEN_TILES * 4; i++) {
            const int r = i / 4 / TOKEN_TILES, t = i / 4 % TOKEN_TILES;
            totals[r][t][i % 4] = SLICED ? totals[r][t][i % 4] + sums[r][t][i % 4] : sums[r][t][i % 4];
        }
    } while (SLICED && round < rounds);

    // The product goes through shared memory, so that neighbouring threads finish neighbouring columns.
    wait_for_copies<0>();
    __syncthreads();
    const auto product = shared<float>(4 * TOKENS, TOKENS * PITCH);
    UNROLL for (int i = 0; i < ROW_TILES * TOKEN_TILES; i++) {
        const int r = i / TOKEN_TILES, t = i % TOKEN_TILES;
        store_accumulators<PITCH>(product, (own_tokens + t * 8) * PITCH + (own_tiles + r) * TILE_ROWS, totals[r][t]);
    }
    constexpr int ACROSS = COLUMNS / 4, DOWN = THREADS / ACROSS;  // threads for one token, and tokens at a time
    const bool aligned = a.columns % 4 == 0;
    const int own_column = thread() % ACROSS * (aligned ? 4 : 1), tokens_here = smaller(TOKENS, a.count - first_token);
    const Epilogue epilogue(a, first_column + own_column, aligned ? 1 : ACROSS);
    __syncthreads();
    if (epilogue.first >= a.columns) return;

    with_epilogue_kind(a, [&](auto kind) {
        constexpr int KIND = decltype(kind)::value;
        constexpr int AT_ONCE = KIND == ADD && TOKENS / DOWN >= 8 ? 8 : 2;  // tokens whose residuals are in flight
        NO_UNROLL for (int first = thread() / ACROSS; first < tokens_here; first += AT_ONCE * DOWN) {
            Floats residuals[AT_ONCE] = {};
            UNROLL for (int i = 0; i < AT_ONCE && KIND != SPLIT; i++)
                residuals[i] = epilogue.load_residual(first_token + smaller(first + i * DOWN, tokens_here - 1));
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const int token = first + i * DOWN, at = token * PITCH + own_column;
                if (token >= tokens_here) break;
                Floats y;
                if (KIND != ADD || aligned) y = product.load<Floats>(at);
                else UNROLL for (int j = 0; j < 4; j++) y.at[j] = product.load(at + j * ACROSS);
                epilogue.store<KIND>(first_token + token, placements.load(token), y, residuals[i]);
            }
        }
    });
}
