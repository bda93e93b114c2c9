"""`seqdraft check-gpu` from end to end."""

import re
import subprocess

import pytest

from seqdraft import export_bundle

pytestmark = [pytest.mark.null_gpu, pytest.mark.usefixtures("shared_cubins")]


def test_every_part_runs_and_the_checks_see_that_nothing_was_computed(fused_bundle, on_null_gpu, tmp_path):
    small = export_bundle(fused_bundle("short", "fp32"), tmp_path / "small", max_source=16, max_output=8, max_block=4)
    (tmp_path / "in.txt").write_text("5 6 7\n8 9\n")
    flags = ["-i", tmp_path / "in.txt", "--batch-size", "1", "--max-new-tokens", "8"]
    done = subprocess.run([*on_null_gpu, "-m", "seqdraft", "check-gpu", small, *flags], capture_output=True, text=True)
    report = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert "4 of the checks failed" in done.stderr, done.stdout + done.stderr
    assert report.startswith("GPU 0: Null GPU (compute capability 9.0), with a driver for CUDA 13.0")
    assert "Probe: skipped, since SEQDRAFT_SKIP_PROBE is set On cuda: fused kernels" in report
    assert report.count("FAILED: 100.00% of their spread") == 3
    assert "FAILED: every token got the very same scores" in report
    graphs, kernels, ratio = re.search(r"graphs / kernels goal 1 (\S+) (\S+) (\S+) 2.5 ", report).groups()
    assert float(ratio) * int(kernels) == pytest.approx(
        int(graphs), abs=1 + abs(float(ratio)) + abs(int(kernels)) / 100
    )
    assert re.search(r"sources of 16 tokens batch graphs kernels kernels / graphs goal 1 \d+ \d+ \d", report)
    assert "batch graphs kernels goal 1 - - 5 " in report
    assert "ctranslate2 (cuda-onnx:0) did not run" in report
    assert re.search(r"batch no draft twin goal 1 \d+% \d+% 70%", report)
