"""The kernels' threads change no bit, sleep when idle, and hang nowhere."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from seqdraft import Generator
from seqdraft.engines.fused.cpu.engine import NativeEngine
from seqdraft.engines.host import available_cores
from tests import tiny

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")

TEXTS = tiny.sentences(9, seed=3, longest=40)


def scores(generator):
    return [result.logprobs for result in generator.generate(TEXTS, logprobs=True, max_new_tokens=20)]


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    return any(condition() or time.sleep(0.01) for _ in range(1000))


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_any_number_of_threads_gives_the_same_bits(precision, recorded):
    calls, results = recorded("odd", precision), []
    for threads in (1, 2, 7):
        with closing(NativeEngine(calls[0].bundle, threads)) as engine:
            results.append([array.tobytes() for call in calls for array in call.on(engine).values()])
    assert results[0] == results[1] == results[2]


def test_threads_sleep_between_calls_and_end_with_the_engine(recorded):
    call, before = recorded("odd", "int8")[0], thread_ids()
    with closing(NativeEngine(call.bundle, 4)) as engine:
        call.on(engine)
        workers = [psutil.Process(each) for each in thread_ids() - before]
        assert len(workers) == 3
        assert eventually(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
    assert eventually(lambda: thread_ids() <= before)


def test_two_generators_with_far_more_threads_than_cores(bundle, generator):
    def on_one_core(threads):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread, and those that it starts
        with Generator(bundle("t5", "int8"), "cpu", threads=threads) as crowded:
            return scores(crowded)

    expected = scores(generator("t5", "int8"))
    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(on_one_core, (8, 16))) == [expected] * 2


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "150000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_a_containers_quota_limits_the_threads(files, limited, tmp_path):
    unlimited = available_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    assert available_cores(tmp_path) == (1 if limited else unlimited)


def test_a_forked_child_starts_threads_of_its_own(bundle):
    with Generator(bundle("t5", "int8"), "cpu", threads=3) as shared:
        expected, context = scores(shared), multiprocessing.get_context("fork")
        answers = context.Queue()
        (child := context.Process(target=lambda: answers.put(scores(shared)))).start()
        assert answers.get(timeout=60) == expected == scores(shared)
        child.join()
    assert child.exitcode == 0
