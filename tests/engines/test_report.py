"""The report script and its kit, which are meant for a machine that CI does not have."""

import re
import sys

import pytest
import typer

from scripts import gpu_kit, gpu_measures, gpu_report


def test_a_right_device_passes_and_one_that_fails_does_not_stop_it(capsys):
    assert gpu_measures.main("tiny", "fp32", "nonsense,cpu", "2", "16", "cpu")
    report, errors = capsys.readouterr()
    assert "Unknown device" in errors
    assert int(re.search(r"(\d+) distinct", report)[1]) > 10
    assert report.count("| 8 | 8 |") == report.count("passed") == 4
    steps = [int(count) for count in re.findall(r"in (\d+) steps", report)]
    assert steps[0] == 16 > steps[1] > steps[-1]


def test_a_wrong_token_is_no_tie():
    part = gpu_measures.Part(gpu_measures.random_model("tiny", "cpu"), "fp32", [1], 8)
    outputs = part.theirs(2)
    assert part.shortfall(outputs) <= gpu_measures.TIES["fp32"]
    outputs[1][5] += 1
    assert part.shortfall(outputs) > gpu_measures.TIES["bf16"]


def test_a_part_that_crashes_or_hangs_does_not_stop_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "PART", [sys.executable, "-uc", "import os, sys, time; exec(sys.argv[1])"])
    monkeypatch.setattr(gpu_report, "SHARES", 1)
    parts = "os.kill(*[os.getpid()] + [9]),print('so far'); time.sleep(99),print('fine')"
    with pytest.raises(typer.Exit) as ended:
        gpu_report.main(parts, "fp16", minutes=0.1, output=tmp_path)
    assert ended.value.exit_code == 1
    report = (tmp_path / "report.md").read_text()
    assert re.findall(r"fp16 \| (.*) \|", report) == ["FAILED", "OUT OF TIME", "passed"]
    assert all(words in report for words in ("random weights", "\nso far", "\nfine"))


def test_the_kit_leaves_out_only_what_transformers_brings():
    from importlib.metadata import requires

    brought = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requires("transformers") + requires("typer")}
    assert set(gpu_kit.PRESENT) - brought <= {"transformers", "filelock", "onnxruntime>"}  # filelock is torch's
    assert [each for each in gpu_kit.requirements() if "onnxruntime" in each] == ["onnxruntime-gpu>=1.32"]
