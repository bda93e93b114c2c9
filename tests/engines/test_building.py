"""`seqdraft build`, and which plans an engine agrees to run."""

import json
import logging
import os
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
from typer.testing import CliRunner

from seqdraft import InputError, OptionError, SeqdraftError, export_bundle
from seqdraft.bundle.cache import cache_folder
from seqdraft.bundle.folder import Bundle
from seqdraft.cli import application
from seqdraft.engines.tensorrt import plans
from seqdraft.engines.tensorrt.build import build_engines
from tests import tiny

TEXTS = tiny.sentences(5, seed=3)


@pytest.fixture
def built(bundle, compiled, tmp_path):
    """A bundle with plans, that the test may change."""
    return shutil.copytree(compiled(bundle("t5")), tmp_path / "built")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_record(path, **fields):
    record = json.loads(path.read_text())
    record["recipe"] |= fields
    path.write_text(json.dumps(record))


@pytest.mark.simulated_gpu
def test_the_command_builds_a_profile_that_the_loop_keeps_within(bundle, generator, simulated, tmp_path, caplog):
    path = shutil.copytree(bundle("t5"), tmp_path / "bundle")
    flags = ["--max-batch", "3", "--max-source", "20", "--max-block", "6", "--max-edits", "5", "--opt-batch", "2"]
    with caplog.at_level(logging.INFO, "seqdraft"):
        assert CliRunner().invoke(application(), ["build", str(path), *flags]).exit_code == 0
    assert "[2/6] Building verify.engine with tensorrt_rtx" in caplog.text
    assert plans.built_profile(Bundle.open(path)) == plans.Profile(3, 20, 6, 5, 2, 20, 6)
    assert list(cache_folder().glob("timings/*.cache"))

    with simulated.open(path, "tensorrt") as gpu:
        gpu.warmup(8)
        assert tiny.ids(gpu.generate(TEXTS, batch_size=8)) == tiny.ids(generator("t5").generate(TEXTS))
        simulated.device.calls.clear()
        with pytest.raises(InputError, match=r"31 tokens.* 20"):
            gpu.generate([5] * 31)
        with pytest.raises(OptionError, match="at most 6"):
            gpu.generate("ban", block_size=7)
        assert not simulated.device.calls
        banning = {"suppress_tokens": list(range(10, 20))}  # more than the engine takes, so the host does it
        assert tiny.ids(gpu.generate(TEXTS, **banning)) == tiny.ids(generator("t5").generate(TEXTS, **banning))


def test_only_what_is_stale_is_built_again(built, rtx):
    before = {plan: plan.stat().st_mtime_ns for plan in built.glob("engines/*.engine")}
    edit_record(built / "engines/processed_argmax.json", library="tensorrt_rtx 1.0")
    assert sorted(build_engines(built)) == sorted(before)
    assert [plan.name for plan, time in before.items() if plan.stat().st_mtime_ns != time] == [
        "processed_argmax.engine"
    ]


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda plan: edit_record(plan.receipt, library="tensorrt 10.15"), "built for tensorrt 10.15, not"),
        (lambda plan: edit_record(plan.receipt, gpu="NVIDIA T4"), "built for NVIDIA T4, not"),
        (lambda plan: edit_record(plan.receipt, graph="0"), "graph has changed"),
        (lambda plan: plan.path.write_bytes(plan.path.read_bytes()[::-1]), "checksum"),
        (lambda plan: plan.receipt.write_text("{"), "no readable record"),
        (lambda plan: plan.path.unlink(), "not been built"),
    ],
)
def test_a_stale_plan_is_known(spoil, problem, built, rtx):
    opened = Bundle.open(built)
    plan = plans.plan_for(opened, opened.path / "verify.onnx", plans.built_profile(opened), rtx, "")
    assert plan.problem() is None
    spoil(plan)
    assert problem in plan.problem()


def test_other_weights_under_the_same_graph_make_another_plan(bundle, rtx, tmp_path):
    sizes = {"max_source": 64, "max_output": 48, "max_block": 16}
    other = export_bundle(tiny.save(tmp_path / "checkpoint", "t5", seed=9), tmp_path / "bundle", **sizes)
    both = [Bundle.open(path) for path in (bundle("t5"), other)]
    assert len({(each.path / "verify.onnx").read_bytes() for each in both}) == 1
    assert (
        len(
            {
                plans.plan_for(each, each.path / "verify.onnx", plans.built_profile(each), rtx, "").recipe
                for each in both
            }
        )
        == 2
    )


@pytest.mark.simulated_gpu
def test_generating_builds_into_the_cache_and_leaves_the_bundle_alone(built, simulated, generator, caplog):
    edit_record(built / "engines/encoder.json", gpu="NVIDIA T4")
    (built / "engines/encoder.engine").write_bytes(b"the double refuses this")
    before = contents(built)
    for _ in range(2):
        with simulated.open(built, "tensorrt") as gpu:
            assert tiny.ids(gpu.generate(TEXTS)) == tiny.ids(generator("t5").generate(TEXTS))
    assert caplog.text.count("it was built for NVIDIA T4") == 1
    assert contents(built) == before


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ("import os; print('last words', flush=True); os.kill(os.getpid(), 9)", r"(?s)crashed \(Killed.*last words"),
        ("raise SystemExit('no tactic')", r"(?s)builder failed on .*encoder.onnx.*no tactic"),
    ],
)
def test_a_builder_that_dies_changes_nothing(child, message, built, rtx, monkeypatch, tmp_path):
    (tmp_path / f"{plans.RTX}.py").write_text(child)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    before = contents(built)
    with pytest.raises(SeqdraftError, match=message):
        build_engines(built, force=True)
    assert contents(built) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch": 0}, "whole number"),
        ({"max_source": 65}, "at most 64"),
        ({"max_batch": 2, "opt_batch": 3}, "above the max_batch"),
        ({"gpu": -1}, "index"),
    ],
)
def test_bad_options(options, message, bundle):
    with pytest.raises(OptionError, match=message):
        build_engines(bundle("t5"), **options)


def test_what_cannot_be_built(bundle, checkpoint, monkeypatch):
    with pytest.raises(SeqdraftError, match="int8 bundles run only on the CPU"):
        build_engines(bundle("t5", "int8"))
    with pytest.raises(SeqdraftError, match="seqdraft export"):
        build_engines(checkpoint("t5"))
    for name in ("tensorrt", plans.RTX):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SeqdraftError, match=r"\[tensorrt\]"):
        build_engines(bundle("t5"))


def test_an_old_tensorrt_is_refused(bundle, monkeypatch):
    old = module_from_spec(ModuleSpec("tensorrt", None))
    old.__version__ = "10.9.0.34"
    monkeypatch.setitem(sys.modules, "tensorrt", old)
    with pytest.raises(SeqdraftError, match=r"older than 10\.15"):
        build_engines(bundle("t5"))
