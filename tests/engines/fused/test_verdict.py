"""Keeping the probe's verdicts, and what the user hears of them."""

import logging
import sys
from contextlib import closing

import pytest

from seqdraft import SeqdraftError
from seqdraft.bundle.cache import cache_folder
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda import verdict
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.generator import session_of
from tests.engines.fused import models

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def small(fused_bundle):
    return fused_bundle("short")


@pytest.fixture
def ask(small, emulated, tmp_path, monkeypatch):
    """`ask(code)` gets a verdict with that Python code as the probe. -> the problem, and how often a probe has run"""
    monkeypatch.delenv(verdict.SKIP)
    (tmp_path / "cubins").symlink_to(cache_folder() / "cubins")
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


def test_a_passing_trouble_is_probed_again(ask, monkeypatch):
    assert ask("""print('{"problem": "full", "cacheable": false}')""") == ("full", 1)
    assert ask("os.kill(os.getpid(), 9)")[1] == 2
    assert "the graphs of cuda-portable crashed" in ask("print('cuda-portable', flush=True); os.abort()")[0]
    with monkeypatch.context() as patch:
        patch.setattr(verdict, "TIMEOUT_SECONDS", 0.2)
        assert "did not end" in ask("import time; time.sleep(60)")[0]
    assert ask(PASS)[0] is None


def test_after_the_first_reference_crashes_the_second_decides():
    crash = "print('cuda-onnx', flush=True); os.abort()"
    assert verdict._run_probe([sys.executable, "-c", f"import os; {crash}"]).unusable
    script = f"import os, sys\nif 'cuda-onnx crashed' not in sys.argv[-1]: {crash}\n{PASS}"
    assert verdict._run_probe([sys.executable, "-c", script]).problem is None


def test_the_log_names_the_device_that_is_faster_for_some_batch(ask, small, emulated, caplog):
    ask("""print('{"problem": null, "advice": "the device cuda-onnx is faster at batch 32"}')""")
    with caplog.at_level(logging.INFO, "seqdraft"), emulated.open(small, "cuda") as generator:
        assert session_of(generator).engine.kernels == "fused kernels"
    assert "cuda-onnx is faster at batch 32" in caplog.text


def test_a_card_that_copies_wrongly_is_refused(ask, small, emulated):
    ask("""print('{"problem": "copies give wrong bytes", "unusable": true}')""")
    with pytest.raises(SeqdraftError, match="cannot be used, since copies give wrong bytes"):
        emulated.open(small, "cuda")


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
