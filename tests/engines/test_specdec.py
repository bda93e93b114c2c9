"""The SpecDec drafter on the GPU engines."""

from seqdraft import Generator
from tests import tiny
from tests.export.readers.fairseq import test_drafter as drafter


def test_it_drafts_as_on_the_cpu(with_specdec, on_gpu):
    pair = with_specdec()
    options = {"drafter": "nar", "block_size": 3, "batch_size": 3, "max_new_tokens": drafter.LIMIT}
    with Generator(pair, "cpu", threads=1) as cpu, on_gpu(pair) as gpu:
        expected, results = cpu.generate(drafter.TEXTS, **options), gpu.generate(drafter.TEXTS, **options)
        trees = gpu.generate(drafter.TEXTS, **options | {"block_size": 8})
    assert tiny.ids(results) == tiny.ids(trees) == drafter.expected()
    assert [result.steps for result in results] == [result.steps for result in expected]
    assert sum(result.steps for result in results) < sum(map(len, tiny.ids(results)))
