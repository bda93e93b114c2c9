import json
import subprocess
import sys
from pathlib import Path

import onnxruntime as ort
import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def on_null_gpu():
    """The start of a command that runs Python on the null GPU."""
    if sys.platform != "linux" or "CUDAExecutionProvider" not in ort.get_available_providers():
        pytest.skip("The null GPU needs Linux and onnxruntime-gpu.")
    return [ROOT / "scripts/null_gpu/run", sys.executable]


@pytest.fixture(scope="session")
def attempt(on_null_gpu):
    """`attempt("steps", bundle=...)` runs a function of cases.py. -> its result, and what went wrong meanwhile"""
    command = [*on_null_gpu, "-m", "tests.engines.null_gpu.cases"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as child:

        def ask(case, **arguments):
            print(json.dumps([case, arguments], default=str), file=child.stdin, flush=True)
            line = child.stdout.readline()
            assert line, "The process died. Run the case by hand to see its last words."
            return json.loads(line).values()

        yield ask


@pytest.fixture(scope="session")
def null_gpu(attempt):
    """The same, but any fault, warning or leak fails the test. -> the result"""

    def ask(case, **arguments):
        result, problems = attempt(case, **arguments)
        assert not problems, problems.get("stderr")
        return result

    return ask
