"""What a step costs the device: copies, waits, launches and allocations, counted by the doubles.

The null GPU counts these for the real CUDA provider. Here are TensorRT's, and those that need values.
"""

import time

import numpy as np
import pytest

from seqdraft import Generator, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import row_copies
from seqdraft.engines.gpu import captures
from seqdraft.engines.ort.cuda import CudaEngine
from seqdraft.generator import generator_on, openers, session_of
from seqdraft.runtime.session import Session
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


def test_a_step_is_one_copy_in_one_launch_one_copy_out_and_one_wait(t5, generator, simulated):
    long = next(text for text in TEXTS if len(generator("t5").generate(text).token_ids) > 20)
    with simulated.open(t5, "tensorrt") as gpu:
        counts = []
        for steps in (20, 20, 10, 20):
            simulated.device.calls.clear()
            simulated.device.copied.clear()
            results = gpu.generate([long] * 4, drafter="none", batch_size=4, max_new_tokens=steps)
            assert {result.steps for result in results} == {steps}
            counts.append(simulated.device.calls.copy())
    extra = {name: count / 10 for name, count in (counts[3] - counts[2]).items() if not name.startswith("cuCtx")}
    assert extra == {
        "cuMemcpyHtoDAsync": 1,
        "cuGraphLaunch": 1,
        "cuMemcpyDtoHAsync": 1,
        "cuStreamSynchronize": 1,
        "waits": 1,
        "graph runs": 1,
    }
    assert counts[3]["cuMemAlloc"] == 0
    assert max(simulated.device.copied) <= 2048  # the tokens and what they see: no cache or logit crosses


def test_after_warmup_no_graph_is_enqueued_or_compiled(t5, simulated):
    with simulated.open(t5, "tensorrt") as generator:
        generator.warmup(4)
        (calls := simulated.device.calls).clear()
        generator.generate(TEXTS, drafter="input", batch_size=4, max_new_tokens=20)
        assert (calls["compilations"], calls["cuMemAlloc"], calls["enqueues"]) == (0, 0, 0)
        assert calls["cuGraphLaunch"] > 3


def test_another_process_finds_the_compiled_kernels(t5, simulated, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path))
    compiled = []
    for _ in range(2):
        simulated.device.calls.clear()
        with simulated.open(t5, "tensorrt") as generator:
            generator.generate(TEXTS, drafter="none", max_new_tokens=4)
        compiled.append(simulated.device.calls["compilations"])
    assert compiled[0] > compiled[1] == 0


def test_tensorrt_reads_only_the_keys_in_use(checkpoint, compiled, request, tmp_path):
    path = compiled(export_bundle(checkpoint("t5"), tmp_path / "bundle", max_source=21, max_output=297, max_block=4))
    simulated, options = request.getfixturevalue("simulated"), {"min_new_tokens": 70, "max_new_tokens": 70}
    with simulated.open(path, "tensorrt") as gpu, Generator(path, "cpu", threads=1) as cpu:
        assert gpu.generate(TEXTS[0], **options).token_ids == cpu.generate(TEXTS[0], **options).token_ids
        runs = [run for routine in session_of(gpu).engine.captures._runs for run in routine.operations]
    shapes = [dict(zip(run.graph.inputs, run.tensors, strict=False)) for run in runs if run.graph.role == "verify"]
    assert {(each["attention_mask"].shape[2], each["self.0.key"].shape[2]) for each in shapes} == {
        (64, 304),
        (128, 304),
    }
    assert {each["cross.0.key"].shape[2] for each in shapes} == {32}


def test_encoding_is_over_before_the_step_is_timed(t5, simulated):
    waiting = []

    def clock():  # a step may be zeroing new buffers of its own
        waiting.append([work for work in list(*simulated.device.queues.values()) if "Memset" not in repr(work)])
        return time.perf_counter()

    with generator_on(Session(Bundle.open(t5), openers("cuda", 1), clock=clock)) as generator:
        results = generator.generate(TEXTS, drafter="input", batch_size=2, max_new_tokens=8)
    assert all(result.steps for result in results)
    assert waiting
    assert not any(waiting)


@each_engine
def test_the_captures_unused_the_longest_make_way(kind, t5, simulated, generator, monkeypatch):
    monkeypatch.setattr(captures, "MOST_RUNS", 3)
    with simulated.open(t5, kind) as gpu:
        gpu.warmup(4)
        assert simulated.device.calls["cuGraphExecDestroy"] > 10
        assert len(session_of(gpu).engine.captures._runs) <= 3
        for _ in range(3):
            simulated.device.calls.clear()
            result = gpu.generate(TEXTS[0], drafter="none")
        assert simulated.device.calls["enqueues"] == 0
    assert result.token_ids == generator("t5").generate(TEXTS[0]).token_ids


def test_tensorrts_contexts_keep_within_a_tenth_of_the_memory(t5, simulated):
    simulated.device.context_bytes, total = 10 << 20, simulated.device.bytes
    with simulated.open(t5, "tensorrt") as gpu:
        gpu.warmup(4)
        assert simulated.device.calls["cuGraphExecDestroy"] > 10
        assert 0.1 * total < total - simulated.device.bytes < 0.1 * total + 7 * simulated.device.context_bytes


def test_a_step_that_has_no_memory_to_be_captured_still_runs(t5, simulated, generator, caplog):
    with simulated.open(t5, "tensorrt") as gpu:
        simulated.device.context_bytes = 2 * simulated.device.bytes
        assert tiny.ids(gpu.generate(TEXTS, drafter="none")) == tiny.ids(generator("t5").generate(TEXTS))
    assert "could not be captured" in caplog.text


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


def test_results_own_their_data(engine):
    arrays = [np.full((300, 300), index, FLOAT) for index in range(8)]
    tensors = [engine.allocate(array.shape, FLOAT) for array in arrays]
    for tensor, array in zip(tensors, arrays, strict=True):
        engine.upload(tensor, array)
    np.testing.assert_array_equal([engine.download(tensor) for tensor in tensors], arrays)


@pytest.mark.parametrize("length", [3, 5, 8])
def test_copy_rows_joins_neighbours(length, engine, simulated):
    array = np.random.default_rng(0).random((6, 2, 5, 4), FLOAT)
    source, target = engine.allocate(array.shape, FLOAT), engine.allocate((7, 2, length, 4), FLOAT)
    engine.upload(source, array)
    moves = [(2, 1), (1, 0), (3, 2), (3, 4), (0, 5)]
    engine.prepare(row_copies(source, target, moves))()
    expected = np.zeros(target.shape, FLOAT)
    for i, j in moves:
        expected[j, :, : min(5, length)] = array[i, :, :length]
    np.testing.assert_array_equal(engine.download(target), expected)
    assert simulated.device.calls["cuMemcpy3DAsync"] == 3
