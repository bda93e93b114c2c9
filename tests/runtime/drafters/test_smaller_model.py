"""Another model with the same vocabulary as the drafter."""

import json
import shutil

import pytest
import torch

from seqdraft import Generator, OptionError, export_bundle
from tests import tiny
from tests.runtime.support import guided


@pytest.fixture(scope="module")
def similar(tmp_path_factory):
    """The tiny T5 with noise on its weights, so that it is often right and often wrong."""
    folder, (model, tokenizer) = tmp_path_factory.mktemp("similar"), tiny.build("t5")
    noise = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.08 * weight.data.std() * torch.randn(weight.shape, generator=noise)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_its_drafts_are_kept_and_rejected_and_the_output_is_greedy(fresh, greedy, similar):
    for block_size, batch_size in ((None, 1), (None, 5), (16, 12), (4, 5)):
        results = fresh.generate(list(greedy), "", similar, block_size, batch_size, trace=True)
        assert tiny.ids(results) == list(greedy.values())
    steps = [step for result in results for step in result.trace]
    assert sum(len(step.accepted) for step in steps) > len(steps)
    assert sum(bool(step.rejected) for step in steps) > 10


def test_each_draft_is_its_own_greedy_continuation(fresh, greedy, similar):
    """A stale cache after a rejection would only lose speed, so no check of the output would notice it."""
    texts, checked = list(greedy)[:4], 0
    with Generator(similar, "cpu", threads=1) as small:
        for text, result in zip(texts, fresh.generate(texts, "", small, 4, 3, trace=True), strict=True):
            done = 0
            for step in result.trace:
                if draft := [*step.accepted, *step.rejected]:
                    own = small.generate(text, "", "none", target_prefix=result.token_ids[:done], max_new_tokens=4)
                    assert draft == own.token_ids[done : done + len(draft)]
                    checked += 1
                done += len(step.accepted) + 1
    assert checked > 10


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "forced_bos_token_id": 9, "forced_eos_token_id": 1},
        {"target_prefix": list(range(5, 40))},
        {"do_sample": True, "seed": 3},
    ],
    ids=["settings", "prefix", "sampled"],
)
def test_with_other_options(fresh, greedy, similar, options):
    texts = list(greedy)[:5]
    expected = tiny.ids(fresh.generate(texts, drafter="none", **options))
    assert tiny.ids(fresh.generate(texts, "", str(similar), 6, 3, **options)) == expected


def test_one_with_smaller_limits_drafts_as_far_as_it_can(fresh, greedy, similar, tmp_path):
    small = export_bundle(similar, tmp_path / "small", max_source=9, max_output=10, max_block=2)
    results = fresh.generate(list(greedy), drafter=small, block_size=8, batch_size=5)
    assert tiny.ids(results) == list(greedy.values())
    assert any(result.steps < len(result.token_ids) for result in results)


def test_another_vocabulary_is_refused(fresh, checkpoint, tmp_path):
    renamed = shutil.copytree(checkpoint("t5"), tmp_path / "renamed")
    tokenizer = json.loads((renamed / "tokenizer.json").read_text("utf-8"))
    tokenizer["model"]["vocab"]["▁new"] = tokenizer["model"]["vocab"].pop("▁ban")
    (renamed / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8")
    for other in (renamed, checkpoint("bart")):
        with pytest.raises(OptionError, match="vocabularies differ"):
            fresh.generate("ber", drafter=other)


def test_a_copied_draft_longer_than_its_own_block_is_cut(fresh, bundle, tmp_path):
    small = export_bundle(bundle("t5"), tmp_path / "small", max_block=2)
    source = fresh.encode(tiny.sentences(1, seed=4)[0])
    expected = fresh.generate(source, drafter="none", min_new_tokens=20, max_new_tokens=20).token_ids
    result = guided(fresh, source, expected, drafter=small, block_size=16, min_new_tokens=20, max_new_tokens=20)
    assert result.token_ids == expected
    assert result.steps == 2
