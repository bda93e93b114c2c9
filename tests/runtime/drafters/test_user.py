"""No draft, however good, bad or malformed, changes the output under any settings."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqdraft import Draft, OptionError, SeqdraftError
from tests import tiny
from tests.runtime.support import STYLES, Scripted, Thicket
from tests.watching import RemoteEngine, WatchedEngine, watched

# A forced token that is also suppressed leaves transformers no token at all, so the two are kept apart.
FORCED, WORD = st.integers(4, 7), st.integers(8, tiny.VOCABULARY - 1)
SETTINGS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 24)},
    optional={
        "min_new_tokens": st.integers(0, 24),
        "repetition_penalty": st.sampled_from([0.6, 1.3, 4.0]),
        "no_repeat_ngram_size": st.integers(1, 4),
        "encoder_no_repeat_ngram_size": st.integers(1, 3),
        "bad_words_ids": st.lists(st.lists(WORD, min_size=1, max_size=2), min_size=1, max_size=30),
        "suppress_tokens": st.lists(WORD, min_size=1, max_size=8),
        "begin_suppress_tokens": st.lists(WORD, min_size=1, max_size=20),
        "forced_bos_token_id": FORCED,
        "forced_eos_token_id": FORCED,
        "eos_token_id": st.lists(st.integers(1, tiny.VOCABULARY - 1), min_size=1, max_size=3, unique=True),
    },
)


@pytest.fixture(scope="module")
def remote(bundle):
    return cache(lambda name: watched(bundle(name), RemoteEngine))


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@given(
    name=st.sampled_from(["t5", "bart"]),
    settings=SETTINGS,
    styles=st.lists(st.sampled_from(STYLES), min_size=1, max_size=4),
    seed=st.integers(0, 10_000),
    count=st.integers(1, 5),
    block_size=st.none() | st.integers(1, 16),
    batch_size=st.integers(1, 4),
)
def test_any_drafts_and_settings(checkpoint, generator, name, settings, styles, seed, count, block_size, batch_size):
    texts, ours = tiny.sentences(count, seed), generator(name)
    expected = tiny.oracle(checkpoint(name), texts, **settings)
    for drafter in (Scripted(ours, texts, expected, styles, seed), Scripted(ours, texts, expected), "auto"):
        assert tiny.ids(ours.generate(texts, "", drafter, block_size, batch_size, **settings)) == expected


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@given(
    name=st.sampled_from(["t5", "bart"]),
    settings=SETTINGS,
    search=st.sampled_from([{}, {"do_sample": True, "seed": 1, "top_k": 5}, {"num_beams": 2}, {"num_beams": 4}]),
    seed=st.integers(0, 10_000),
    block_size=st.none() | st.integers(1, 16),
    movable=st.booleans(),
)
def test_any_trees_in_any_search(generator, remote, name, settings, search, seed, block_size, movable):
    """Where keys are not `movable`, as on a GPU, side branches are read again."""
    texts, ours, options = tiny.sentences(3, seed), generator(name), {**settings, **search, "logprobs": True}
    drafted = ours if movable else remote(name)
    options["num_return_sequences"] = search.get("num_beams", 1)
    plain = [result.hypotheses or [result] for result in ours.generate(texts, drafter="none", **options)]
    outputs = {tuple(ours.encode(text)): tiny.ids(found) for text, found in zip(texts, plain, strict=True)}
    results = drafted.generate(texts, "", Thicket(outputs, seed), block_size, 2, **options)
    for result, expected in zip(results, plain, strict=True):
        assert tiny.ids(result.hypotheses or [result]) == tiny.ids(expected)
        assert (result.score, *result.logprobs) == pytest.approx((expected[0].score, *expected[0].logprobs), abs=1e-3)


@pytest.mark.parametrize(("precision", "sets"), [("fp32", None), ("int8", None), ("int8", ())])
def test_a_side_branch_is_kept_except_on_int8s_graphs(bundle, precision, sets):
    ours = watched(bundle("t5", precision), lambda opened: WatchedEngine(opened, sets))
    expected = ours.generate("ban ber", min_new_tokens=30, max_new_tokens=30).token_ids

    class Second:
        def draft(self, rows, block_size):
            rest = [*expected[len(rows[0].output) :], 5, 5][:2]
            return [Draft([4 + (rest[0] + 1) % 50, *rest], [0.9] * 3, [-1, -1, 1])]

    result = ours.generate("ban ber", drafter=Second(), block_size=3, min_new_tokens=30, max_new_tokens=30)
    assert (result.token_ids, result.steps) == (expected, 10 if sets is None else 30)


@pytest.mark.parametrize("block_size", [1, 3, 16])
@pytest.mark.parametrize("style", STYLES)
def test_each_style_up_to_the_capacity(generator, greedy, style, block_size):
    texts, expected = list(greedy), list(greedy.values())
    drafter = Scripted(generator("t5"), texts, expected, [style])
    results = generator("t5").generate(texts, drafter=drafter, block_size=block_size, batch_size=5, trace=True)
    assert tiny.ids(results) == expected
    for result in results:
        assert [token for step in result.trace for token in (*step.accepted, step.token)] == result.token_ids
        assert len(result.trace) == result.steps
        if style in ("right", "past the end"):
            assert result.steps == -(-len(result.token_ids) // (block_size + 1))
        if style in ("wrong", "empty"):
            assert result.steps == len(result.token_ids)
    rejected = any(step.rejected for result in results for step in result.trace)
    assert rejected == (style in ("wrong", "spoilt", "too long", "overconfident"))


class Constant:
    def __init__(self, answer):
        self.draft = lambda rows, block_size: answer


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "one list of token ids for each row"),
        ([5], "one list of token ids for each row"),
        ([["a"]], "one list of token ids for each row"),
        ([[1.5]], "one list of token ids for each row"),
        ([Draft([5, 6], [0.5])], "one confidence for each token"),
        ([Draft([5, 6], [0.5, 0.5], [-1, 1])], "index of an earlier token"),
        ([Draft([5, 6], [0.5, 0.5], [-1])], "one parent for each token"),
        ([[5], [6]], "2 drafts for 1 rows"),
        ([[-1]], "the token -1"),
        ([[tiny.VOCABULARY]], f"the token {tiny.VOCABULARY}"),
    ],
)
def test_a_malformed_answer_is_an_error(generator, greedy, answer, message):
    text, expected = next(iter(greedy.items()))
    with pytest.raises(SeqdraftError, match=message):
        generator("t5").generate(text, drafter=Constant(answer))
    assert generator("t5").generate(text).token_ids == expected


@pytest.mark.parametrize("drafter", [Constant, object(), 3, "inptu"], ids=["class", "object", "number", "misspelt"])
def test_what_is_no_drafter_is_refused(generator, drafter):
    with pytest.raises(OptionError, match="drafter"):
        generator("t5").generate("ban", drafter=drafter)
