"""Beam search gives transformers' sequences and scores."""

import pytest
import torch

from tests import tiny
from tests.runtime.support import logprobs
from tests.watching import engine_of, record_runs

TEXTS = tiny.sentences(4, seed=1)
# Common tokens as further end tokens make beams finish at many lengths, which is where searches differ.
CASES = {
    "plain": {},
    "two": {"num_beams": 2},
    "widest": {"num_beams": 16, "max_new_tokens": 8},
    "ends": {"eos_token_id": "common"},
    "long": {"eos_token_id": "common", "length_penalty": 2.0},
    "early": {"eos_token_id": "common", "early_stopping": True},
    "never": {"eos_token_id": "common", "early_stopping": "never"},
    "no penalty": {"eos_token_id": "common", "length_penalty": 0.0},
    "short, never": {"eos_token_id": "common", "length_penalty": -1.0, "early_stopping": "never"},
    "penalised": {"repetition_penalty": 1.8, "encoder_no_repeat_ngram_size": 1},
    "renormalised": {"repetition_penalty": 1.8, "no_repeat_ngram_size": 1, "renormalize_logits": True},
    "summary": {"min_length": 9, "no_repeat_ngram_size": 2, "forced_bos_token_id": 3, "forced_eos_token_id": 1},
    "prefix": {"target_prefix": [4, 4, 4], "length_penalty": 0.5, "eos_token_id": "common"},
    "long prefix": {"target_prefix": list(range(5, 40)), "max_new_tokens": 8, "no_repeat_ngram_size": 2},
}


def n_best(checkpoint, text, target_prefix=(), **options):
    """transformers' hypotheses, without padding, and their scores."""
    model, tokenizer = tiny.load(str(checkpoint))
    start = torch.tensor([[model.generation_config.decoder_start_token_id, *target_prefix]])
    inputs = {"input_ids": torch.tensor([tokenizer(text).input_ids]), "decoder_input_ids": start}
    found = model.generate(**inputs, return_dict_in_generate=True, output_scores=True, **options)
    lengths = (found.beam_indices >= 0).sum(1) + start.shape[1]
    return [ids[1:end].tolist() for ids, end in zip(found.sequences, lengths, strict=True)], found.sequences_scores


def options_for(case, generator):
    options = {"num_beams": 4, "max_new_tokens": 16} | CASES[case]
    if options.get("eos_token_id") == "common":
        tokens = [token for ids in tiny.ids(generator.generate(TEXTS, min_new_tokens=48)) for token in ids]
        options["eos_token_id"] = sorted(range(tiny.VOCABULARY), key=tokens.count)[-4:-1]
    return options | {"num_return_sequences": options["num_beams"]}


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("case", CASES)
def test_n_best_and_scores(checkpoint, generator, name, case):
    options = options_for(case, generator(name))
    expected = [n_best(checkpoint(name), text, **options) for text in TEXTS]
    ways = [
        {"drafter": "none"},
        {"drafter": "twin", "block_size": 3},
        {"drafter": generator(name)},
        {"drafter": "input", "block_size": 2},
    ]
    results = [
        each for way in ways for each in generator(name).generate(TEXTS, batch_size=3, logprobs=True, **options, **way)
    ]
    for text, result, (sequences, scores) in zip(TEXTS * len(ways), results, expected * len(ways), strict=True):
        assert tiny.ids(result.hypotheses) == sequences
        assert [found.score for found in result.hypotheses] == pytest.approx(scores.tolist(), rel=1e-3, abs=1e-4)
        assert (result.token_ids, result.score) == (sequences[0], result.hypotheses[0].score)
        last = result.hypotheses[-1]
        assert last.logprobs == pytest.approx(logprobs(checkpoint(name), text, last.token_ids), abs=1e-3)


@pytest.mark.parametrize("drafter", ["twin", "a smaller model"])
def test_a_model_drafts_by_searching_itself(generator, drafter):
    ours, options = generator("bart"), {"num_beams": 3, "min_new_tokens": 40, "max_new_tokens": 40}
    plain = ours.generate(TEXTS, drafter="none", **options)
    drafted = ours.generate(TEXTS, drafter=drafter if drafter == "twin" else ours, block_size=4, **options)
    assert tiny.ids(drafted) == tiny.ids(plain)
    assert 2.5 * sum(result.steps for result in drafted) < sum(result.steps for result in plain)


def test_beams_share_one_row_and_a_fork_copies_nothing(fresh):
    fresh.generate(TEXTS[0], num_beams=4)
    runs = record_runs(fresh)
    fresh.generate(TEXTS[0], drafter="none", num_beams=4, min_new_tokens=48)
    bodies = [tensors for role, tensors in runs if role == "body"]
    assert {tensors["cross.0.key"].shape[0] for tensors in bodies} == {1}
    assert len({tensors["self.0.key"].address for tensors in bodies}) == 1
    assert len(engine_of(fresh).copies) < len(bodies), "the caches are only laid out again as they grow"
    assert bodies[-1]["parents"].shape[1] < 4 * 48, "dead branches should be cleared"


def test_the_cases_tell_the_options_apart(generator):
    ours, cases = generator("t5"), ("ends", "long", "early", "never", "no penalty")
    found = [[tiny.ids(r.hypotheses) for r in ours.generate(TEXTS, **options_for(case, ours))] for case in cases]
    assert len(set(map(repr, found))) == len(cases)
    assert tiny.ids(ours.generate(TEXTS, num_beams=4)) != tiny.ids(ours.generate(TEXTS))


@pytest.mark.parametrize("renormalize", [False, True])
def test_with_fewer_allowed_outputs_than_beams_none_has_a_banned_token(generator, renormalize):
    banned = set(range(tiny.VOCABULARY)) - {9, 10}
    options = {"num_beams": 6, "num_return_sequences": 6, "max_new_tokens": 2, "renormalize_logits": renormalize}
    result = generator("t5").generate("ban", suppress_tokens=banned, **options)
    assert sorted(tiny.ids(result.hypotheses)) == [[9, 9], [9, 10], [10, 9], [10, 10]]


@pytest.mark.filterwarnings("error")
def test_a_search_that_runs_out_of_tokens_still_ends(generator):
    options = {"suppress_tokens": range(10, tiny.VOCABULARY), "no_repeat_ngram_size": 1, "min_new_tokens": 14}
    for mode in ({"num_beams": 3, "renormalize_logits": True}, {"do_sample": True, "top_p": 0.5}):
        assert len(generator("t5").generate("ban", max_new_tokens=14, **options, **mode).token_ids) == 14


def test_a_prefix_that_is_the_whole_output(generator):
    result = generator("t5").generate("ban", num_beams=3, target_prefix=[9, 10, 1])
    assert (result.token_ids, result.finish_reason, result.score) == ([9, 10, 1], "stop", 0)
