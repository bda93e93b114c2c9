// What follows the logits: the best id, the generation rules, and the best few scores. A block takes one token.
// Each does what the graph of the same name in export/graphs/heads.py does.

struct Choose {
    Span<float> logits;
    Span<Int> ids;
    int vocabulary;
};

PLAIN_KERNEL(HEAD_THREADS) choose(Choose a) {
    constexpr Rank NOT_FINITE = ~Rank{0};
    let_next_start();
    wait_for_previous();
    Rank best = 0;
    each_value(a.logits, (Int)blockIdx.x * a.vocabulary, a.vocabulary, [&](int id, float logit) {
        best = larger(best, fabsf(logit) < 3e38f ? rank_of(logit, id) : NOT_FINITE);
    });
    best = largest_in_block(best);
    if (thread() == 0) a.ids.store(blockIdx.x, Int{best == NOT_FINITE ? -1 : index_of(best)});
}

struct Edits {
    Span<float> logits;
    Span<Int> ids;
    Span<float> biases, penalties;
    Span<Int> allowed;  // for speech, [tokens, 4]: where the allowed text starts and ends, and then the allowed times
    int vocabulary, count;
};

// One token's scores after the rules. The logits stay as they are, and the edited ids are read from their list.
struct Ruled {
    const Edits& edits;
    const Marks edited;
    const float log_total;  // is taken from every logit
    const bool on_logprobs;  // whether penalties apply after that, as in beam search
    int text_start = 0, text_end, time_start = 0, time_end = 0;

    DEVICE Ruled(const Edits& edits, float log_total, bool on_logprobs)
        : edits(edits), edited(RANKING_BYTES, edits.vocabulary), log_total(log_total), on_logprobs(on_logprobs),
          text_end(edits.vocabulary) {
        for (int i = thread(); i < edits.count; i += HEAD_THREADS) edited.set(edits.ids.load(first_edit() + i));
        __syncthreads();
        if (edits.allowed) keep_to_timestamps();
    }

    DEVICE Int first_edit() const { return (Int)blockIdx.x * edits.count; }
    DEVICE Int first_logit() const { return (Int)blockIdx.x * edits.vocabulary; }
    DEVICE float logprob(int id) const { return edits.logits.load(first_logit() + id) - log_total; }
    DEVICE bool is_time(int id) const { return time_start <= id && id < time_end; }

    // `visit(id, score)`, once for each id.
    template <class Visit> DEVICE void each(Visit visit) const {
        const auto limited = [&](int id, float score) {
            visit(id, (text_start <= id && id < text_end) || is_time(id) ? score : minus_infinity());
        };
        each_value(edits.logits, first_logit(), edits.vocabulary, [&](int id, float logit) {
            if (!edited.has(id)) limited(id, logit - log_total);
        });
        for (Int i = first_edit() + thread(); i < first_edit() + edits.count; i += HEAD_THREADS) {
            const int id = edits.ids.load(i);
            if (i > first_edit() && edits.ids.load(i - 1) == id) continue;  // padding
            const float basis = on_logprobs ? logprob(id) : edits.logits.load(first_logit() + id);
            const float biased = basis + edits.biases.load(i), penalty = edits.penalties.load(i);
            limited(id, (biased < 0 ? biased * penalty : biased / penalty) + (logprob(id) - basis));
        }
    }

    // If the times together are likelier than any text, only times remain.
    DEVICE void keep_to_timestamps() {
        const Int first = (Int)blockIdx.x * 4;
        text_start = edits.allowed.load(first), text_end = edits.allowed.load(first + 1);
        time_start = edits.allowed.load(first + 2), time_end = edits.allowed.load(first + 3);
        LogTotal times;
        float best_text = minus_infinity();
        each([&](int id, float score) {
            if (is_time(id)) times.add(score);
            else best_text = fmaxf(best_text, score);
        });
        if (times.in_block() > largest_in_block(best_text)) text_end = 0;
    }
};

struct Rules {
    Edits edits;
    Span<Int> ids;
    Span<float> logprobs;  // for speech: the best id's, among those allowed
};

PLAIN_KERNEL(HEAD_THREADS) rules(Rules a) {
    let_next_start();
    wait_for_previous();
    const Ruled ruled(a.edits, 0, false);
    Rank best = 0;
    LogTotal allowed;
    ruled.each([&](int id, float score) {
        best = larger(best, rank_of(score, id));
        if (a.logprobs) allowed.add(score);
    });
    best = largest_in_block(best);
    const float log_total = a.logprobs ? allowed.in_block() : 0.f;
    if (thread() > 0) return;
    a.ids.store(blockIdx.x, Int{index_of(best)});
    if (a.logprobs) a.logprobs.store(blockIdx.x, score_of(best) - log_total);
}

struct Scores {
    Edits edits;
    Span<Int> targets, last_kept;
    Span<bool> beams, tied;
    Span<int> top_ids;
    Span<float> top_scores, top_logprobs, target_logprobs, mass;
    int wanted;
};

PLAIN_KERNEL(HEAD_THREADS) scores(Scores a) {
    let_next_start();
    wait_for_previous();
    const Int token = blockIdx.x;
    LogTotal all;
    each_value(a.edits.logits, token * a.edits.vocabulary, a.edits.vocabulary, [&](int, float logit) { all.add(logit); });
    const Ruled ruled(a.edits, all.in_block(), a.beams.load(token));

    float mass = 0;
    const auto best = best_ranks(a.wanted, [&](auto visit) {
        mass = 0;  // every pass finds the same
        ruled.each([&](int id, float score) { mass += exponential(score), visit(rank_of(score, id)); });
    });
    mass = sum_in_block(mass);
    if (thread() < a.wanted) {
        const Rank rank = best.load(thread());
        a.top_ids.store(token * a.wanted + thread(), index_of(rank));
        a.top_scores.store(token * a.wanted + thread(), score_of(rank));
        a.top_logprobs.store(token * a.wanted + thread(), ruled.logprob(index_of(rank)));
    }
    if (thread() > 0) return;
    a.mass.store(token, mass);
    a.target_logprobs.store(token, ruled.logprob(a.targets.load(token)));
    a.tied.store(token, score_of(best.load(a.last_kept.load(token))) == score_of(best.load(a.wanted - 1)));
}
