"""The probe's verdicts, and what the user hears of them."""

import ctypes
import itertools
import logging
import sys
from contextlib import closing

import numpy as np
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda import probe, verdict
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.generator import session_of
from tests.engines.fused import models

pytestmark = pytest.mark.simulated_gpu


def judged(path, emulated, kernel_time=1.0):
    """Time passes only as the simulated device works: 100 for a graph, and `kernel_time` for a kernel."""
    device, bundle = emulated.device, Bundle.open(path)
    device.emulator.start(bundle.manifest.precision)
    return probe.judge(
        bundle, 0, lambda: kernel_time * len(device.emulator.launched) + 100 * device.calls["graph runs"]
    )


def after_each(emulated, kernel, spoil):
    """Call `spoil(values)` on the second array of a kernel's argument whenever that kernel has run."""
    emulator, work = emulated.device.emulator, emulated.device.emulator.work

    def spoiling(function, sizes, argument, overlaps):
        run, (address, size) = (
            work(function, sizes, argument, overlaps),
            (ctypes.c_int64 * 2).from_address(argument + 16),
        )

        def run_and_spoil():
            run()
            if emulator.launched[-1].startswith(kernel):
                spoil(emulated.device.view(address, 2 * size)[0].view(np.float16))

        return run_and_spoil

    emulator.work = spoiling


@pytest.fixture
def small(fused_bundle):
    return fused_bundle("short")


def test_sound_kernels_pass_with_every_drafter(drafted_bundle, emulated):
    assert judged(drafted_bundle(), emulated) == verdict.Verdict(None)
    assert {"alternatives<>", "splice<>", "rules<>", "scores<>"} < set(emulated.device.emulator.launched)


def test_sound_kernels_pass_in_bf16(fused_bundle, emulated):
    assert judged(fused_bundle("short", "bf16"), emulated) == verdict.Verdict(None)


def test_wrong_scores(small, emulated):
    after_each(emulated, "attend_to_past", lambda result: result[::4].fill(0))
    assert "differ from the verify graph's" in judged(small, emulated).problem


def test_runs_that_differ(small, emulated):
    counter = itertools.count()
    after_each(emulated, "attend_to_past", lambda result: result.__imul__(np.float16(1 + next(counter) % 2 / 500)))
    assert "two runs of verify gave different results" in judged(small, emulated).problem


def test_kernels_that_are_slower(small, emulated):
    assert "slower" in judged(small, emulated, kernel_time=50).problem


def test_kernels_that_do_not_compile(small, emulated):
    emulated.device.capability = (99, 0)
    assert "could not compile" in (found := judged(small, emulated)).problem
    assert found.lasting


def test_kernels_that_do_not_launch(small, emulated):
    emulated.device.launches_fail = True
    assert "cuLaunchKernelEx with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" in judged(small, emulated).problem


def test_a_full_card_is_no_lasting_verdict(small, emulated):
    emulated.device.bytes = 20_000
    assert "out of memory" in (found := judged(small, emulated)).problem
    assert not found.lasting


@pytest.fixture
def ask(small, emulated, tmp_path, monkeypatch):
    """`ask(code)` gets a verdict with that Python code as the probe. -> the problem, and how often a probe has run"""
    monkeypatch.delenv(verdict.SKIP)
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path))
    (runs := tmp_path / "runs").touch()

    def ask(code, path=small):
        command = [sys.executable, "-c", f"import os, sys; open({str(runs)!r}, 'a').write('.'); {code}"]
        with closing(Gpu(0, "cuda")) as gpu:
            return verdict.verdict_for(Bundle.open(path), gpu, command).problem, len(runs.read_text())

    return ask


PASS = """print('a library says something\\n{"problem": null}')"""


def test_a_verdict_is_kept_for_one_bundle_on_one_gpu(ask, emulated, fused_bundle):
    assert ask(PASS) == ask("os.abort()") == (None, 1)
    assert ask(PASS, fused_bundle("t5")) == (None, 2)
    emulated.device.capability = (8, 9)
    assert ask(PASS) == (None, 3)
    emulated.device.version = 13010
    assert ask(PASS) == (None, 4)


def test_a_passing_trouble_is_probed_again(ask):
    assert ask("""print('{"problem": "full", "lasting": false}')""") == ("full", 1)
    assert ask("os.kill(os.getpid(), 9)")[1] == 2
    assert ask(PASS) == (None, 3)


def test_after_a_crash_the_graphs_run_with_one_warning(ask, small, emulated, caplog):
    ask("print('illegal address', file=sys.stderr); os.abort()")
    for _ in range(2):
        with emulated.open(small, "cuda") as generator:
            assert len(generator.generate(models.sources(4)[0], min_new_tokens=3, max_new_tokens=3).token_ids) == 3
            assert "illegal address" in session_of(generator).engine.kernels
    assert emulated.device.emulator.launched == []
    (warning,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert "illegal address" in warning


def test_the_real_probe_runs_in_a_child(small, emulated, tmp_path, monkeypatch):
    """The child has no doubles, so on a machine without a GPU that is what it finds."""
    monkeypatch.delenv(verdict.SKIP)
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path))
    with closing(Gpu(0, "cuda")) as gpu:
        problem = verdict.verdict_for(Bundle.open(small), gpu).problem
    assert problem is None or "no NVIDIA driver" in problem


@pytest.mark.parametrize(
    ("capability", "device", "kernels"), [((8, 0), "cuda", True), ((7, 5), "cuda", False), ((9, 0), "cuda-onnx", False)]
)
def test_who_runs_the_kernels(capability, device, kernels, small, emulated, caplog):
    emulated.device.capability = capability
    with caplog.at_level(logging.INFO, "seqdraft"), emulated.open(small, device) as generator:
        generator.generate(models.sources(4), max_new_tokens=2)
        assert generator.device == f"{device}:0"
    assert bool(emulated.device.emulator.launched) == kernels
    assert ("need compute capability 8.0" in caplog.text) == (capability == (7, 5))
    assert ("runs fused kernels" in caplog.text) == kernels
