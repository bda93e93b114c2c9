// A trained drafter's top-k tokens, and splicing drafted tokens into the verifier's block.

struct Alternatives {
    // [batch, predictions, listed + 1]: the shortlist's logits, and one for all other tokens together.
    Span<float> logits;
    Span<float> queries;       // [batch, predictions, width]
    Span<float> keys;          // [batch, capacity, width], for a drafter with a copy (pointer) mechanism
    Span<Int> source, counts;  // [batch, capacity] and [batch]
    Span<int> shortlist;       // [listed]
    Span<int> slots;           // [vocabulary]: each token's place in the shortlist, or `listed`
    Span<Int> ids;             // [batch, predictions, wanted]
    Span<float> confidence;
    int predictions, listed, width, capacity, wanted;
};

// One softmax covers the logits and the source's positions. A token's probability is the sum over its shortlist slot
// and its positions in the source. A block takes one prediction.
PLAIN_KERNEL(HEAD_THREADS) alternatives(Alternatives a) {
    launch_dependents();
    wait_for_dependencies();
    const Int prediction = blockIdx.x, row = prediction / a.predictions, first_logit = prediction * (a.listed + 1);
    const int count = a.keys ? smaller((int)a.counts.load(row), a.capacity) : 0;
    const auto copy_logits = shared<float>(RANKING_BYTES, count);
    const auto copy_probabilities = shared<float>(RANKING_BYTES + 4 * count, count);
    const auto tokens = shared<int>(RANKING_BYTES + 8 * count, count);
    const Bitset in_source(RANKING_BYTES + 12 * count, a.listed + 1);

    LogSumExp all;
    each_value(a.logits, first_logit, a.listed + 1, [&](int, float logit) { all.add(logit); });
    for (int first = 0; first < count; first += HEAD_THREADS / 8) {  // 8 lanes share a position
        const int position = first + thread() / 8;
        float score = 0;
        _Pragma("unroll 4") for (int channel = thread() % 8 * 4; position < count && channel < a.width; channel += 32) {
            const Floats query = a.queries.load<Floats>(prediction * a.width + channel);
            const Floats key = a.keys.load<Floats>((row * a.capacity + position) * a.width + channel);
            UNROLL for (int j = 0; j < 4; j++) score = fmaf(query.at[j], key.at[j], score);
        }
        score = sum_over<8>(score);
        if (position >= count || thread() % 8) continue;
        const int token = a.source.load(row * a.capacity + position);
        copy_logits.store(position, score), tokens.store(position, token), in_source.set(a.slots.load(token));
        all.add(score);
    }
    const float log_total = all.in_block();

    // A source token's first position takes the token's whole probability, and its later positions are marked -1.
    for (int position = thread(); position < count; position += HEAD_THREADS) {
        const int token = tokens.load(position), slot = a.slots.load(token);
        float probability = slot < a.listed ? fast_exp(a.logits.load(first_logit + slot) - log_total) : 0.f;
        bool first = true;
        for (int other = 0; other < count; other++)
            if (tokens.load(other) == token)
                first &= other >= position, probability += fast_exp(copy_logits.load(other) - log_total);
        copy_probabilities.store(position, first ? probability : -1.f);
    }

    const auto best = best_ranks(a.wanted, [&](auto visit) {
        for (int position = thread(); position < count; position += HEAD_THREADS)
            if (copy_probabilities.load(position) != -1) visit(rank_of(copy_probabilities.load(position), position));
        each_value(a.logits, first_logit, a.listed, [&](int slot, float logit) {
            if (!in_source.has(slot)) visit(rank_of(fast_exp(logit - log_total), count + slot));
        });
    });
    if (thread() >= a.wanted) return;
    // With fewer than `wanted` candidates, the rest are the shortlist's first token, with probability 0.
    const Rank rank = larger(best.load(thread()), rank_of(0, count));
    const int index = index_of(rank);
    const Int id = index < count ? tokens.load(index) : a.shortlist.load(index - count);
    a.ids.store(prediction * a.wanted + thread(), id);
    a.confidence.store(prediction * a.wanted + thread(), score_of(rank));
}

constexpr int SPLICE_THREADS = 128;

struct Splice {
    Span<Int> given, drafted, tokens;
    Span<bool> deferred;  // true where `given` is not a token but an index in its row of `drafted`
    int count, length, guesses;
};

PLAIN_KERNEL(SPLICE_THREADS) splice(Splice a) {
    launch_dependents();
    wait_for_dependencies();
    const int node = blockIdx.x * SPLICE_THREADS + thread();
    if (node >= a.count) return;
    const Int given = a.given.load(node);
    a.tokens.store(node, a.deferred.load(node) ? a.drafted.load((Int)(node / a.length) * a.guesses + given) : given);
}
