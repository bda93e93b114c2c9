// An encoder's self-attention, in the manner of FlashAttention-2. A block takes one head and 128 queries of one row, 16
// to a warp. Keys and values are staged in shared memory once for all the warps, 64 at a time and double-buffered.

constexpr int ENCODER_THREADS = 256, ENCODER_QUERIES = ENCODER_THREADS / 2, STAGED_KEYS = 64;

// Two blocks fit on a multiprocessor unless wide heads, or Blackwell's code, would then spill registers.
template <int DIM> KERNEL(ENCODER_THREADS, DIM > 64 || __CUDA_ARCH__ >= 1000 ? 1 : 2) encoder_attention(Attention a) {
    constexpr int KEY_PITCH = DIM | 32, VALUE_PITCH = DIM + 8;  // padded against bank conflicts
    constexpr int VALUES_AT = STAGED_KEYS * KEY_PITCH, STAGE_HALVES = VALUES_AT + STAGED_KEYS * VALUE_PITCH;
    constexpr int OFFSETS = ENCODER_QUERIES + STAGED_KEYS;  // between a staged key and one of the block's queries
    constexpr int KEYS_AT_ONCE = ENCODER_THREADS / (DIM / 8);
    const int head = blockIdx.y, row = blockIdx.z, count = keys_in_row(a, row);
    const int first_query = blockIdx.x * ENCODER_QUERIES, own_first = first_query + warp() * 16;
    const auto biases = shared<float>(0, 2 * OFFSETS);
    const auto stages = shared<half>(8 * OFFSETS, 2 * STAGE_HALVES);

    const int copied_key = thread() / (DIM / 8), copied_channel = thread() % (DIM / 8) * 8;
    const Int head_start = ((Int)row * a.capacity * a.heads + head) * DIM;
    const auto copy = [&](int first, int stage) {
        UNROLL for (int i = 0; i < STAGED_KEYS / KEYS_AT_ONCE; i++) {
            const int key = copied_key + i * KEYS_AT_ONCE, to = stage * STAGE_HALVES + copied_channel;
            const unsigned from = (first + key) * a.heads * DIM + copied_channel;
            const bool present = first + key < count;
            copy_async(stages, to + key * KEY_PITCH, a.keys.from(head_start), from, present);
            copy_async(stages, to + VALUES_AT + key * VALUE_PITCH, a.values.from(head_start), from, present);
        }
        commit_copies();
    };
    const auto stage_biases = [&](int first, int stage) {
        const int offset = first - first_query - ENCODER_QUERIES + thread();
        if (thread() < OFFSETS) biases.store(stage * OFFSETS + thread(), position_bias(a, head, offset));
    };

    launch_dependents();
    stage_biases(0, 0);
    wait_for_dependencies();
    copy(0, 0);
    OnlineSoftmax<DIM> softmax(a, row, head, own_first, a.length - own_first);

    NO_UNROLL for (int first = 0; first < count; first += STAGED_KEYS) {
        const int stage = first / STAGED_KEYS % 2, remaining = count - first;
        wait_for_copies<0>();
        __syncthreads();  // this barrier also frees the other stage
        if (remaining > STAGED_KEYS) copy(first + STAGED_KEYS, stage ^ 1), stage_biases(first + STAGED_KEYS, stage ^ 1);
        if (own_first >= a.length) continue;

        const auto keys = stages.from(stage * STAGE_HALVES + group() * KEY_PITCH + quarter() * 8);
        const auto values = stages.from(stage * STAGE_HALVES + VALUES_AT + lane() % 16 * VALUE_PITCH + lane() / 16 * 8);
        const auto own_biases = biases.from(stage * OFFSETS + ENCODER_QUERIES - 16 - warp() * 16);
        auto scores = softmax.template dot_products<STAGED_KEYS / 16>(
            [&](int i, int part) { return keys.template load<Halves<8>>(i * 8 * KEY_PITCH + part * 32); });
        scores.transform([&](float score, int query, int key) {
            return fmaf(score, a.scale, own_biases.load(16 + key - query));
        });
        if (remaining < STAGED_KEYS)
            scores.transform([&](float score, int, int key) { return key < remaining ? score : minus_infinity(); });
        softmax.accumulate(scores, [&](int chunk, const Fragment& weights) {
            UNROLL for (int d = 0; d < DIM / 8; d += 2) {  // column n of product d is channel 8 * d + n
                Halves<8> columns;
                load_transposed(columns.pair, values, chunk * 16 * VALUE_PITCH + d * 8);
                UNROLL for (int i = 0; i < 2; i++) mma_step(softmax.output[d + i], weights, columns, i);
            }
        });
    }

    UNROLL for (int q = 0; q < 2; q++) {
        const float inverse = __fdividef(1, sum_over<4>(softmax.total[q]));
        const int query = own_first + q * 8 + group();
        const Int start = (((Int)row * a.length + query) * a.heads + head) * DIM + quarter() * 2;
        UNROLL for (int d = 0; d < DIM / 8 && query < a.length; d++) {
            const float* two = &softmax.output[d][2 * q];
            a.result.store(start + d * 8, Halves<2>{{pack(two[0] * inverse, two[1] * inverse)}});
        }
    }
}
