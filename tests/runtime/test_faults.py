"""Exiting, interrupting, large batches and users' faulty drafters."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest

from seqdraft import Draft, Generator, OptionError, SeqdraftError, export_bundle
from seqdraft.engines.fused.cpu import build, library
from seqdraft.engines.fused.cpu.engine import CANCELLED
from seqdraft.generator import request_of, session_of
from seqdraft.runtime.model import batch as batches
from tests import tiny
from tests.runtime.support import Scripted, Watcher

EXITING = """
import atexit, sys, threading
atexit.register(lambda: print(len(generator.generate("ban", min_new_tokens=3, max_new_tokens=3).token_ids)))
import seqdraft
generator, busy = seqdraft.Generator(sys.argv[1], sys.argv[2], threads=2), threading.Event()
def work(generator):
    while True:
        generator.generate([[5] * 40] * 32, max_new_tokens=4)
        busy.set()
for each in (generator, generator, seqdraft.Generator(sys.argv[1], sys.argv[2], threads=2)):
    threading.Thread(target=work, args=[each], daemon=True).start()
busy.wait()
sys.exit(7)
"""


@pytest.mark.parametrize("device", ["cpu", "cpu-onnx"])
def test_a_program_ends_quietly_while_daemon_threads_and_an_exit_handler_generate(device, bundle):
    done = subprocess.run([sys.executable, "-c", EXITING, bundle("t5"), device], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, "3\n", "")


def test_ctrl_c_cancels_the_encoder_and_leaves_the_generator_usable(checkpoint, tmp_path, greedy, request):
    # A test runner in the background passes on an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with Generator(export_bundle(checkpoint("t5"), tmp_path, max_source=256), "cpu", threads=1) as generator:
        session, cancelled, statuses = session_of(generator), threading.Event(), []
        program = session.engine.program(session.batch.encoder.graph)
        run, cancel = program._run, program.cancel

        def interrupted_run(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            assert cancelled.wait(60)
            statuses.append(run(*arguments))

        program._run, program.cancel = interrupted_run, lambda on: (cancel(on), cancelled.set())
        with pytest.raises(KeyboardInterrupt):
            generator.generate([5] * 256)
        assert statuses == [CANCELLED]
        program._run = run
        assert tiny.ids(generator.generate(list(greedy), max_new_tokens=48)) == list(greedy.values())


def run_together(generator, *calls):
    """Each call is its inputs and its options. -> their requests, once all are over"""
    requests, dispatcher = [request_of(generator, *call) for call in calls], session_of(generator).dispatcher
    for request in requests:
        dispatcher.submit(request.job)
    with dispatcher.alone():
        return requests


@pytest.mark.parametrize(("batch_size", "rows"), [(None, 32), (40, 40)])
def test_single_requests_fill_the_batch_that_they_ask_for(batch_size, rows, fresh):
    options = {"drafter": (watcher := Watcher()), "batch_size": batch_size, "max_new_tokens": 3}
    run_together(fresh, *[(["ban"], options)] * 50)
    assert max(map(len, watcher.steps)) == rows


@pytest.mark.parametrize("drafter", ["twin", "smaller model"])
def test_memory_is_given_back_under_a_running_call(drafter, fresh, bundle, greedy, monkeypatch):
    monkeypatch.setattr(batches, "MIN_TRIMMED_BYTES", 1)
    options = {"drafter": bundle("t5", "int8") if drafter == "smaller model" else drafter, "block_size": 1}
    fresh.generate(list(greedy) * 8, batch_size=96, max_new_tokens=3, **options)
    batch, text = session_of(fresh).batch, max(greedy, key=lambda text: len(greedy[text]))
    assert batch.pool.slots >= 96
    next(running := fresh.stream(text, **options))
    for _ in range(batches.SMALL_ADMISSIONS):
        fresh.generate("ban", max_new_tokens=1, **options)
    assert running.result is None
    assert max(each.pool.slots for each in (batch, *batch.draft_models)) <= 2
    assert list(running)
    assert running.result.token_ids == greedy[text]


@pytest.mark.parametrize("beams", [1, 3])
def test_only_the_start_of_a_long_draft_is_read(beams, fresh):
    class Endless:
        def draft(self, rows, block_size):
            long = range(10**12)  # the ids are valid only as far as a block goes
            kinds = itertools.cycle([itertools.repeat(5), Draft(long, long), Draft(long, long, range(-1, 10**12 - 1))])
            return list(itertools.islice(kinds, len(rows)))

    texts, options = tiny.sentences(3), {"num_beams": beams, "max_new_tokens": 8}
    assert tiny.ids(fresh.generate(texts, drafter=Endless(), **options)) == tiny.ids(fresh.generate(texts, **options))


@pytest.mark.parametrize("options", [{}, {"block_size": 3}, {"num_beams": 2}])
@pytest.mark.parametrize("fault", [ZeroDivisionError, SeqdraftError])
def test_a_shared_drafter_fails_only_the_call_that_it_raises_for(fault, options, fresh, greedy):
    texts = sorted(greedy, key=lambda text: -len(greedy[text]))[:3]

    class Picky(Scripted):
        def _draft(self, row, block_size):
            if row.source == tuple(fresh.encode(texts[1])) and row.output:
                return 1 / 0 if fault is ZeroDivisionError else [None]
            return super()._draft(row, block_size)

    shared = options | {"drafter": Picky(fresh, greedy, greedy.values(), ["spoilt"])}
    first, faulty, last = run_together(fresh, *[([text], shared) for text in texts])
    assert isinstance(faulty.job.error, fault)
    assert first.job.error is last.job.error is None
    assert tiny.ids(first.results() + last.results()) == tiny.ids(fresh.generate(texts[::2], **options))


@pytest.mark.parametrize("answer", [[None], [1.5], [4.0], ["4"], "45", 4, None, [[4, 5]], [4, [5]], [True], [1 << 70]])
def test_allowed_tokens_must_be_whole_numbers(answer, generator):
    with pytest.raises(OptionError, match="prefix_allowed_tokens_fn must return a list of at least one token id"):
        generator("t5").generate("ban", prefix_allowed_tokens_fn=lambda *_: answer)


def test_the_device_cpu_onnx_runs_where_the_kernels_do_not_load(bundle, greedy, monkeypatch):
    monkeypatch.setattr(build, "library", lambda: __file__)
    for cached in (library.kernels, library.instruction_sets):
        cached.cache_clear()
    with pytest.raises(SeqdraftError, match="use the device cpu-onnx"):
        Generator(bundle("t5"), "cpu")
    with Generator(bundle("t5"), "cpu-onnx", threads=1) as generator:
        assert (generator.device, session_of(generator).engine.kernels) == ("cpu-onnx", "ONNX graphs")
        for drafter in ("twin", bundle("t5", "int8")):
            assert tiny.ids(generator.generate(list(greedy), drafter=drafter)) == list(greedy.values())
