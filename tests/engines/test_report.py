"""The report script, which is meant for a machine that CI does not have."""

import runpy
import subprocess
from pathlib import Path

import pytest
import typer

from seqdraft.cli import application

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_report.py"


def test_every_step_is_a_valid_command_and_a_failure_is_reported(tmp_path, monkeypatch):
    commands, ran = typer.main.get_command(application()).commands, []

    def run(command, **_):
        if command[1:3] != ["-m", "seqdraft"]:
            return subprocess.CompletedProcess(command, 0, "20 skipped")
        name, *arguments = command[3:]
        commands[name].make_context(name, arguments)
        ran.append(name)
        return subprocess.CompletedProcess(command, int(name == "build"), f"output of {name}")

    (file := tmp_path / "sentences.txt").write_text("One.\n")
    main = runpy.run_path(str(SCRIPT))["main"]
    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(typer.Exit) as ended:
        main(file, precisions="fp16", batches="1", output=tmp_path)
    assert ended.value.exit_code == 1
    assert ran == ["export", "verify", "bench", "build", "verify", "bench"]
    report = (tmp_path / "report.md").read_text()
    for line in ("| pytest -m gpu | FAILED |", "| build fp16 | FAILED |", "| verify fp16 on cuda | passed |"):
        assert line in report
    assert "output of bench" in report
