"""Sampling has the verifier's own distribution, and a seed's text does not depend on how it was made."""

from collections import Counter

import pytest
import torch
import transformers

from tests import tiny
from tests.runtime.support import STYLES, Scripted, teacher_forced

TEXT, DRAWS = "ban ber din kor", 3000
TEXTS = tiny.sentences(6, seed=1)


def exact_distribution(checkpoint, length, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0):
    """The chance of each output of this length, by transformers' own processors."""
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
            transformers.SuppressTokensLogitsProcessor([1]),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or tiny.VOCABULARY),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    model, tokenizer = tiny.load(str(checkpoint))
    chances = {(): 1.0}
    for _ in range(length):
        read = torch.tensor([[0, *output] for output in chances])
        with torch.no_grad():
            logits = model(torch.tensor([tokenizer(TEXT).input_ids] * len(read)), decoder_input_ids=read).logits
        following = steps(read, logits[:, -1]).softmax(-1).tolist()
        chances = {
            (*output, token): chance * step
            for (output, chance), row in zip(chances.items(), following, strict=True)
            for token, step in enumerate(row)
            if step
        }
    return chances


def p_value(counts, chances):
    """Pearson's test, with the rare outputs pooled so that every cell expects at least five."""
    cells = [(counts[output], DRAWS * chance) for output, chance in chances.items() if DRAWS * chance >= 5]
    assert len(cells) > 8, "a distribution this narrow would prove little"
    rest = DRAWS - sum(seen for seen, _ in cells), DRAWS - sum(expected for _, expected in cells)
    statistic = sum((seen - expected) ** 2 / max(expected, 5) for seen, expected in (*cells, rest))
    return torch.special.gammaincc(torch.tensor(len(cells) / 2), torch.tensor(statistic / 2)).item()


@pytest.mark.parametrize(
    ("length", "options", "others"),
    [
        (2, {"top_k": 0, "temperature": 0.8}, [{"temperature": 1.0}, {"top_k": 10}]),
        (3, {"top_k": 3, "temperature": 2.0}, [{"top_k": 4}, {"temperature": 1.0}]),
        (2, {"top_k": 0, "top_p": 0.7, "repetition_penalty": 0.4}, [{"top_p": 0.8}, {"repetition_penalty": 1.0}]),
    ],
    ids=["temperature", "top_k", "top_p"],
)
def test_the_distribution_is_the_verifiers_with_drafts(checkpoint, generator, length, options, others):
    chances = exact_distribution(checkpoint("t5"), length, **options)
    drafter = Scripted(generator("t5"), [TEXT], [list(max(chances, key=chances.get))])
    lengths = {"min_new_tokens": length, "max_new_tokens": length}
    draws = {"do_sample": True, "seed": 0, "num_return_sequences": DRAWS, "batch_size": 250}
    samples = generator("t5").generate(TEXT, drafter=drafter, block_size=2, **draws, **lengths, **options).hypotheses
    assert {sample.steps for sample in samples} == set(range(1, length + 1)), "drafts should be kept and rejected"
    counts = Counter(tuple(sample.token_ids) for sample in samples)
    assert counts.keys() <= chances.keys()
    assert p_value(counts, chances) > 0.001
    for other in others:  # the test has the power to tell a slightly different distribution
        assert p_value(counts, exact_distribution(checkpoint("t5"), length, **options | other)) < 1e-6


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_seed_gives_the_same_text_with_any_drafter_batch_or_order(generator, name):
    ours = generator(name)
    options = {"do_sample": True, "seed": 7, "temperature": 2.0, "no_repeat_ngram_size": 2, "max_new_tokens": 24}
    expected = tiny.ids(ours.generate(TEXTS, drafter="none", **options))
    for drafter in ("auto", *ours.drafters, Scripted(ours, TEXTS, expected, STYLES)):
        for block_size, batch_size in ((None, 1), (5, 4)):
            assert (
                tiny.ids(ours.generate(TEXTS[::-1], "", drafter, block_size, batch_size, **options))[::-1] == expected
            )
    assert ours.generate(TEXTS[2], **options).token_ids == expected[2]
    assert tiny.ids(ours.generate(TEXTS, **options | {"seed": 8})) != expected


def test_repeats_and_unseeded_calls_differ(generator):
    ours, options = generator("t5"), {"do_sample": True, "temperature": 3.0, "min_new_tokens": 20}
    assert len({result.text for result in ours.generate([TEXT] * 4, seed=1, **options)}) == 4
    assert ours.generate(TEXT, **options).text != ours.generate(TEXT, **options).text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.0}, {"temperature": 1e-30}])
def test_with_one_candidate_it_is_greedy_under_every_setting(checkpoint, generator, narrow):
    settings = {"max_new_tokens": 14, "min_new_tokens": 6, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    settings |= {"forced_bos_token_id": 9, "suppress_tokens": list(range(20, 30))}
    expected = tiny.ids(generator("bart").generate(TEXTS, **settings))
    drafter = Scripted(generator("bart"), TEXTS, expected, STYLES)
    assert tiny.ids(generator("bart").generate(TEXTS, "", drafter, 4, do_sample=True, **narrow, **settings)) == expected


def test_top_k_is_50_unless_it_is_turned_off(checkpoint, generator):
    rarest = set(teacher_forced(checkpoint("t5"), TEXT, [])[0].argsort()[:-50].tolist())
    options = {"do_sample": True, "seed": 0, "temperature": 100.0, "max_new_tokens": 1, "num_return_sequences": 100}
    for top_k, drawn in (({}, False), ({"top_k": 0}, True), ({"top_k": None}, True)):
        samples = generator("t5").generate(TEXT, **options, **top_k).hypotheses
        assert any(sample.token_ids[0] in rarest for sample in samples) == drawn
