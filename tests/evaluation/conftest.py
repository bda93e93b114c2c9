import json
from functools import partial
from itertools import count

import pytest

from seqdraft.evaluation.workers import Turn
from tests import tiny
from tests.cli import running
from tests.evaluation.workers import InProcess, task_with


@pytest.fixture
def inputs(tmp_path):
    """Five sentences, on lines 1, 2, 4, 5 and 6."""
    texts = tiny.sentences(5)
    path = tmp_path / "input.txt"
    path.write_text("\n".join([*texts[:2], "", *texts[2:]]) + "\n")
    return path


@pytest.fixture
def factories():
    """What `run` gives each command. A test may add a `generator` or a `task` of its own."""
    return {}


@pytest.fixture
def run(factories):
    """Run a command in this process. -> its standard output, and its error message or None"""

    def call(*arguments):
        ran = running.run(*arguments, "--device", "cpu", "--threads", 1, **factories)
        return ran.out, ran.err[ran.err.index("seqdraft: ") :] if ran.status else None

    return call


class Calls(list):
    def seconds(self, system, texts, options):
        """What a call is said to take. A test may put its own clock here."""
        return 1.0


@pytest.fixture
def turns(factories):
    """Run systems in this process, on a clock of the test's. Lists each call as (the system's number, its texts)."""
    calls, numbers = Calls(), count()

    class Scripted(InProcess):
        def __init__(self, make):
            super().__init__(make)
            self.number = next(numbers)

        def run(self, texts, **options):
            calls.append((self.number, texts))
            outputs = self.system.generate(texts, **options)
            seconds = 0.25 if options.get("max_new_tokens") == 1 else calls.seconds(self.system, texts, options)
            return Turn(seconds, outputs, dict.fromkeys(self.system.timings(), 0.25), 1, True)

    factories["task"] = partial(task_with, Scripted)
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
