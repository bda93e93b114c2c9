"""The SpecDec drafter on the GPU engines, where its input is as long as the whole cache."""

import pytest

from seqdraft import Generator
from tests import tiny
from tests.fairseq import test_drafter as drafter


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return drafter.export(tmp_path_factory.mktemp("specdec"), drafter.taught_weights())


def test_it_drafts_as_on_the_cpu(pair, on_gpu):
    options = {"drafter": "nar", "block_size": 3, "batch_size": 3, "max_new_tokens": drafter.LIMIT}
    with Generator(pair, "cpu", threads=1) as cpu, on_gpu(pair) as gpu:
        expected, results = cpu.generate(drafter.TEXTS, **options), gpu.generate(drafter.TEXTS, **options)
    assert tiny.ids(results) == drafter.expected()
    assert [result.steps for result in results] == [result.steps for result in expected]
    assert sum(result.steps for result in results) < sum(map(len, tiny.ids(results)))
