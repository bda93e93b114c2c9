import json

import pytest

from seqdraft.cli import main
from seqdraft.evaluation import bench
from seqdraft.evaluation.workers import Turn
from tests import tiny


@pytest.fixture
def inputs(tmp_path):
    """Five sentences, on lines 1, 2, 4, 5 and 6."""
    texts = tiny.sentences(5)
    path = tmp_path / "input.txt"
    path.write_text("\n".join([*texts[:2], "", *texts[2:]]) + "\n")
    return path


@pytest.fixture
def run(capsys):
    """Run a command in this process. -> its standard output, and its error message or None"""

    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), "--device", "cpu", "--threads", "1"])
        return capsys.readouterr().out, ended.value.code or None

    return call


class Calls(list):
    def seconds(self, system, texts, options):
        """What a call is said to take. A test may put its own clock here."""
        return 1.0


@pytest.fixture
def turns(monkeypatch):
    """Run systems in this process, which is much quicker. Lists each call as (the system's number, its texts)."""
    calls, made = Calls(), []

    class Local:
        def __init__(self, make):
            self.make, self.number = make, len(made)
            made.append(self)

        def ready(self):
            self.system = self.make()
            return list(self.system.notes), self.system.kernels

        def run(self, texts, **options):
            calls.append((self.number, texts))
            outputs = self.system.generate(texts, **options)
            seconds = 0.25 if options.get("max_new_tokens") == 1 else calls.seconds(self.system, texts, options)
            return Turn(seconds, outputs, dict.fromkeys(self.system.timings(), 0.25), 1, True)

        def close(self):
            pass

    monkeypatch.setattr(bench, "Worker", Local)
    return calls


@pytest.fixture
def measure(run, inputs, tmp_path):
    short = ("--max-new-tokens", 10, "--drafter", "input")

    def call(*arguments):
        out, error = run("bench", *arguments, "-i", inputs, *short, "--json", tmp_path / "out.json")
        assert error is None
        assert max(map(len, out.splitlines())) <= 80
        report = json.loads((tmp_path / "out.json").read_text())
        return " ".join(out.split()), report, {system["name"]: system for system in report["systems"]}

    return call
