// Block-wide top-k selection and log-sum-exp, for the kernels that read logits.

constexpr int HEAD_THREADS = 512, MOST_RANKED = 128, GATHERED = 1024;

// A sort key that packs a score and an index. A higher score gives a larger key, and ties go to the lower index.
typedef unsigned long long Rank;

DEVICE Rank rank_of(float score, int index) {
    const unsigned bits = __float_as_uint(score + 0.f);  // adding 0 makes -0 equal to 0
    return (Rank)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~(unsigned)index;
}

DEVICE int index_of(Rank rank) { return ~(unsigned)rank; }

DEVICE float score_of(Rank rank) {
    const unsigned bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits & ~(1u << 31) : ~bits);
}

// Shared memory starts with a value for each warp, a counter, the best ranks, and the ranks that were gathered.
constexpr int COUNTER_BYTE = 128, BEST_BYTE = 144, GATHERED_BYTE = BEST_BYTE + 8 * MOST_RANKED;
constexpr int RANKING_BYTES = GATHERED_BYTE + 8 * GATHERED;

// The second stage of a block-wide reduction: in every warp, lane n gets the `value` of warp n % 16.
template <class T> DEVICE T from_each_warp(T value) {
    const auto by_warp = shared<T>(0, HEAD_THREADS / 32);
    __syncthreads();
    if (lane() == 0) by_warp.store(warp(), value);
    __syncthreads();
    return by_warp.load(lane() % (HEAD_THREADS / 32));
}

template <class T> DEVICE T largest_in_block(T value) {
    return largest_over<HEAD_THREADS / 32>(from_each_warp(largest_over<32>(value)));
}

DEVICE float sum_in_block(float value) { return sum_over<HEAD_THREADS / 32>(from_each_warp(sum_over<32>(value))); }

// The block's threads share out `count` values from `start`, and call `visit(index, value)` for each.
template <class Visit> DEVICE void each_value(Span<float> values, Int start, int count, Visit visit) {
    constexpr int AT_ONCE = 8;  // loads in flight
    for (int first = thread(); first < count; first += AT_ONCE * HEAD_THREADS) {
        float loaded[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            if (first + i * HEAD_THREADS < count) loaded[i] = values.load(start + first + i * HEAD_THREADS);
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            if (first + i * HEAD_THREADS < count) visit(first + i * HEAD_THREADS, loaded[i]);
    }
}

// An online log-sum-exp, which takes one score at a time.
struct LogSumExp {
    float largest = LOWEST, total = 0;

    DEVICE void add(float score) {
        const float ratio = fast_exp(-fabsf(score - largest));
        total = score > largest ? fmaf(total, ratio, 1.f) : total + ratio;
        largest = fmaxf(largest, score);
    }

    DEVICE float in_block() const {
        const float best = largest_in_block(largest);
        return best + logf(sum_in_block(total * fast_exp(largest - best)));
    }
};

// The top `wanted` of the ranks that `each(visit)` visits, sorted. The ranks must be distinct. Missing entries are 0.
//
// The k-th best of any subset is a lower bound on the top k. The threads' own maxima give a high first threshold. The
// ranks that reach the threshold are gathered and sorted. If they overflow the buffer, the ranks in the buffer give a
// higher threshold for another round.
template <class Each> DEVICE Span<Rank> best_ranks(int wanted, Each each) {
    const auto counter = shared<int>(COUNTER_BYTE, 1);
    const auto best = shared<Rank>(BEST_BYTE, MOST_RANKED), gathered = shared<Rank>(GATHERED_BYTE, GATHERED);
    const auto sort = [&](int count) {
        if (thread() < wanted) best.store(thread(), Rank{0});
        if (thread() == 0) counter.store(0, 0);
        __syncthreads();
        for (int i = thread(); i < count; i += HEAD_THREADS) {
            const Rank own = gathered.load(i);
            int better = 0;
            for (int other = 0; other < count; other++) better += gathered.load(other) > own;
            if (own && better < wanted) best.store(better, own);
        }
        __syncthreads();
    };

    Rank own_best = 0;
    each([&](Rank rank) { own_best = larger(own_best, rank); });
    own_best = largest_over<2>(own_best);
    if (thread() % 2 == 0) gathered.store(thread() / 2, own_best);
    sort(HEAD_THREADS / 2);
    for (int count = GATHERED + 1; count > GATHERED;) {
        const Rank threshold = best.load(wanted - 1);
        each([&](Rank rank) {
            if (rank < threshold) return;
            if (const int place = atomic_increment(counter, 0); place < GATHERED) gathered.store(place, rank);
        });
        __syncthreads();
        count = counter.load(0);
        __syncthreads();
        sort(smaller(count, GATHERED));
    }
    return best;
}

// A bitset of `count` bits, in shared memory.
struct Bitset {
    Span<unsigned> words = {};

    Bitset() = default;
    DEVICE Bitset(int first_byte, int count) : words(shared<unsigned>(first_byte, ceil_div(count, 32))) {
        for (int i = thread(); i < ceil_div(count, 32); i += HEAD_THREADS) words.store(i, 0u);
        __syncthreads();
    }

    DEVICE void set(int index) const { atomic_or(words, index / 32, 1u << index % 32); }
    DEVICE bool has(int index) const { return words.load(index / 32) >> index % 32 & 1; }
};
