"""Whatever drafts it, and however it is batched, the output is transformers' greedy output."""

import pytest

from tests import tiny

TEXTS = tiny.sentences(12)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_every_drafter_block_and_batch_gives_greedy(name, checkpoint, generator):
    expected = tiny.oracle(checkpoint(name), TEXTS, max_new_tokens=30)
    assert len({tuple(ids) for ids in expected}) > 8, "the random model's outputs should vary"
    assert len({token for ids in expected for token in ids}) > 12
    for drafter in ("none", "auto", *generator(name).drafters):
        for block_size in (None, 1, 5, 16):
            for batch_size in (1, 5, None):
                results = generator(name).generate(TEXTS, "", drafter, block_size, batch_size, max_new_tokens=30)
                assert tiny.ids(results) == expected, (drafter, block_size, batch_size)
