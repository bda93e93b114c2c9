"""What a step costs the device: copies, waits, launches and allocations, counted by the doubles."""

import numpy as np
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.gpu import engine as gpu_module
from seqdraft.engines.ort.cuda import CudaEngine
from seqdraft.generator import session_of
from tests import tiny

pytestmark = pytest.mark.simulated_gpu

TEXTS = tiny.sentences(4, seed=3)
FLOAT = np.dtype(np.float32)
each_engine = pytest.mark.parametrize("kind", ["tensorrt", "cuda"])


@pytest.fixture
def t5(bundle, compiled):
    return compiled(bundle("t5"))


@pytest.fixture
def engine(bundle, simulated):
    opened = CudaEngine(Bundle.open(bundle("t5")), 0)
    yield opened
    opened.close()


@each_engine
def test_a_step_is_two_copies_in_one_launch_one_copy_out_and_one_wait(kind, t5, generator, simulated):
    long = next(text for text in TEXTS if len(generator("t5").generate(text).token_ids) > 20)
    with simulated.open(t5, kind) as gpu:
        counts = []
        for steps in (20, 10, 20):
            simulated.device.calls.clear()
            simulated.device.copied.clear()
            results = gpu.generate([long] * 4, drafter="none", batch_size=4, max_new_tokens=steps)
            assert {result.steps for result in results} == {steps}
            counts.append(simulated.device.calls.copy())
    extra = {name: count / 10 for name, count in (counts[2] - counts[1]).items() if not name.startswith("cuCtx")}
    assert extra == {
        "cuMemcpyHtoDAsync": 2,
        "cuGraphLaunch": 1,
        "cuMemcpyDtoHAsync": 1,
        "cuStreamSynchronize": 1,
        "waits": 1,
    }
    assert counts[2]["cuMemAlloc"] == 0
    assert max(simulated.device.copied) <= 4 * 32 * 8  # the padded sources: no cache or logit crosses


@each_engine
def test_after_warmup_nothing_is_captured_and_only_the_encoder_is_enqueued(kind, t5, simulated):
    with simulated.open(t5, kind) as generator:
        generator.warmup(4)
        calls = simulated.device.calls
        assert calls["cuGraphInstantiate"] == 3 * 2 * 4  # batches of 1, 2, 4; sources of 32, 64; blocks of 1, 5, 9, 17
        calls.clear()
        generator.generate(TEXTS, drafter="input", batch_size=4, max_new_tokens=20)
        assert (calls["cuGraphInstantiate"], calls["cuMemAlloc"], calls["enqueues"]) == (0, 0, 1)
        assert calls["cuGraphLaunch"] > 3


def test_an_autoregressive_draft_waits_once_however_long_it_is(with_drafters, simulated):
    with simulated.open(with_drafters(), "cuda") as generator:
        for _ in range(2):
            simulated.device.calls.clear()
            steps = generator.generate(TEXTS[0], drafter="ar", block_size=6, max_new_tokens=20).steps
    assert simulated.device.calls["cuGraphLaunch"] > 3 * steps
    assert simulated.device.calls["waits"] <= 2 * steps + 1  # a draft and its verification, and the encoder


@each_engine
def test_captures_are_bounded(kind, t5, simulated, generator, monkeypatch):
    monkeypatch.setattr(gpu_module, "MAX_CAPTURES", 3)
    with simulated.open(t5, kind) as gpu:
        gpu.warmup(4)
        assert simulated.device.calls["cuGraphInstantiate"] == 3
        assert tiny.ids(gpu.generate(TEXTS)) == tiny.ids(generator("t5").generate(TEXTS))


@each_engine
def test_captures_do_not_outlive_their_buffers(kind, t5, simulated, generator):
    with simulated.open(t5, kind) as gpu:
        for size in (1, 4, 1, 2):  # growing frees the pool, and the double hands the same addresses out again
            results = gpu.generate(TEXTS, batch_size=size, max_new_tokens=8)
            assert tiny.ids(results) == tiny.ids(generator("t5").generate(TEXTS, max_new_tokens=8))


def test_the_pool_keeps_within_its_cap(t5, simulated):
    row = 2 * 2 * 2 * (64 + 64) * 16 * 4  # layers, keys and values, heads, positions, head size, bytes
    with simulated.open(t5, "tensorrt", max_cache_bytes=3 * row) as generator:
        generator.generate(TEXTS, batch_size=4, max_new_tokens=4)
        caches = [
            simulated.device.memory[cache.address] for cache in session_of(generator).batch.pool._buffers.values()
        ]
        assert sum(cache.size for cache in caches) == 2 * row  # three rows would pad to four


def test_uploads_may_pile_up_and_results_own_their_data(engine):
    arrays = [np.full((300, 300), index, FLOAT) for index in range(8)]  # several times the pinned area
    tensors = [engine.allocate(array.shape, FLOAT) for array in arrays]
    for tensor, array in zip(tensors, arrays, strict=True):
        engine.upload(tensor, array)
    first = engine.download(*tensors)
    engine.download(*reversed(tensors))
    np.testing.assert_array_equal(first, arrays)


@pytest.mark.parametrize("length", [3, 5, 8])
def test_copy_rows_joins_neighbours(length, engine, simulated):
    array = np.random.default_rng(0).random((6, 2, 5, 4), FLOAT)
    source, target = engine.allocate(array.shape, FLOAT), engine.allocate((7, 2, length, 4), FLOAT)
    engine.upload(source, array)
    moves = [(2, 1), (1, 0), (3, 2), (3, 4), (0, 5)]
    engine.copy_rows(source, target, moves)
    expected = np.zeros(target.shape, FLOAT)
    for i, j in moves:
        expected[j, :, : min(5, length)] = array[i, :, :length]
    np.testing.assert_array_equal(engine.download(target)[0], expected)
    assert simulated.device.calls["cuMemcpy2DAsync"] == 3
