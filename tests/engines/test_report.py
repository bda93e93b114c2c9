"""The parts of `check-gpu`, and its kit, which are meant for a machine that CI does not have."""

import os
import re
import subprocess
import time
from contextlib import closing
from functools import partial
from importlib.metadata import requires

import numpy as np
import pytest

from scripts import gpu_kit
from seqdraft import export_bundle
from seqdraft.cli import main
from seqdraft.engines.gpu.driver import driver_installed
from seqdraft.evaluation.gpu import outputs, samples, scores
from seqdraft.evaluation.gpu.apart import Apart
from seqdraft.evaluation.gpu.job import CheckSettings, Finding, Setup
from seqdraft.export.entry import open_bundle
from seqdraft.runtime.model.block import TreeBlock
from seqdraft.runtime.model.output import ModelOutput
from tests import tiny
from tests.engines.fused.conftest import emulated, emulator_library, on_kernels  # noqa: F401


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    limits = {"max_source": 24, "max_output": 8, "max_block": 8}
    full = export_bundle(samples.random_checkpoint("tiny"), tmp_path_factory.mktemp("random"), **limits)
    return CheckSettings(str(open_bundle(full, "fp16").path), str(full), 0, samples.SENTENCES[:2], None, 5, (1, 5))


def test_the_kernels_pass_each_check(job, on_kernels):  # noqa: F811
    with on_kernels(job.half) as generator:
        assert len(set(generator.generate(job.texts[0], max_new_tokens=8).token_ids)) > 2  # it does not stick
    for check in (scores.near_the_cpu, scores.same_bits, outputs.like_transformers):
        finding = check(job, job.on("cuda"))
        assert finding.passed, finding.text


def test_the_kernels_pass_each_check_with_whisper(fused_bundle, on_kernels):  # noqa: F811
    half, full = (str(fused_bundle("whisper", precision)) for precision in ("fp16", "fp32"))
    job = CheckSettings(half, full, 0, tuple(sound[:24000] for sound in samples.sounds(2)), None, 5, (1, 2))
    on_kernels(half).close()
    for check in (scores.near_the_cpu, scores.same_bits, outputs.like_transformers):
        finding = check(job, job.on("cuda"))
        assert finding.passed, finding.text


def test_one_bit_that_changes_only_in_a_tree_is_found(job, on_kernels, monkeypatch):  # noqa: F811
    def faulty(model_output, node, right=ModelOutput.logits):
        logits = right(model_output, node).copy()
        logits[-1:].view(np.uint8)[0] ^= (
            isinstance(model_output.block, TreeBlock) and node >= model_output.block.chain_length()
        )
        return logits

    on_kernels(job.half).close()
    monkeypatch.setattr(ModelOutput, "logits", faulty)
    finding = scores.same_bits(job, job.on("cuda"))
    assert finding.passed is False
    assert re.findall(r"\d of \d+ in ([a-z ]+)", finding.text)[:2] == ["trees", "a batch of trees"]


def test_another_models_results_fail(bundle, tmp_path):
    other = tiny.save(tmp_path / "other", "t5", seed=3)
    reference = export_bundle(other, tmp_path / "bundle", max_source=64, max_output=48)
    job = CheckSettings(str(bundle("t5")), str(reference), 0, tuple(tiny.sentences(2)), None, 5, (1,), str(other))
    assert scores.near_the_cpu(job, Setup(job.half, "cpu")).passed is False
    assert outputs.like_transformers(job, Setup(job.half, "cpu")).passed is False


def test_a_part_that_crashes_or_hangs_does_not_stop_the_rest():
    with closing(Apart(patience=60)) as apart:
        assert apart.run(partial(os._exit, 1)) == ("its process crashed, or ran out of memory", False)
        assert apart.run(partial(Finding, "fine", True)) == ("fine", True)
        assert apart.run(partial(divmod, 1, 0)).text.startswith("ZeroDivisionError")
    with closing(Apart(patience=0.1)) as apart:
        assert apart.run(partial(time.sleep, 999)) == ("it did not end within 0.1 s", False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        pytest.param([], "There is no GPU to check", marks=pytest.mark.skipif(driver_installed(), reason="has a GPU")),
        (["--only", "bits,speed"], "--only takes some of scores, bits"),
        (["--precision", "int8"], "--precision takes fp16 or bf16"),
        (["--batch-size", "0"], "--batch-size takes numbers"),
        (["some/model", "--random", "tiny"], "not both"),
    ],
)
def test_what_cannot_be_checked_gets_one_message(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["check-gpu", *flags])


def test_the_kit_leaves_out_only_what_transformers_brings():
    brought = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requires("transformers") + requires("typer")}
    assert set(gpu_kit.PRESENT) - brought <= {"transformers", "filelock", "onnxruntime>"}  # filelock is torch's
    assert [each for each in gpu_kit.requirements() if "onnxruntime" in each] == ["onnxruntime-gpu>=1.32"]


def test_a_parcel_that_is_too_large_is_not_written(tmp_path):
    (kit := tmp_path / "kit").mkdir()
    (kit / "noise").write_bytes(np.random.default_rng(0).bytes(2000))
    with pytest.raises(SystemExit, match="a parcel may take 1,500"):
        gpu_kit.pack(kit, tmp_path / "parcel.tar.xz", threads=1, most=1500)
    assert not (tmp_path / "parcel.tar.xz").exists()


def test_the_sanitizer_gets_the_command_and_no_probe(tmp_path):
    (sanitizer := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "$SEQDRAFT_SKIP_PROBE $*"\nexit 1\n')
    sanitizer.chmod(0o755)
    command = ["sh", "-c", gpu_kit.HEAD + gpu_kit.LAUNCHERS["sanitize"], "sanitize", "racecheck", "report", "--only"]
    done = subprocess.run(command, env={"PATH": f"{tmp_path}:{os.defpath}"}, capture_output=True, text=True)
    assert done.stdout == "1 --tool racecheck --target-processes all --error-exitcode 1 report --only\n"
    assert done.returncode == 1
