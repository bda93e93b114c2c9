"""Running the command line in process, and as a child where signals and pipes matter."""

import io
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest

from seqdraft.cli import main
from seqdraft.cli.flags import Factories

FAST = ("--device", "cpu", "--threads", 1, "--drafter", "input", "--block-size", 4)


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments, stdin=b"", **factories):
    """The streams claim to be ASCII, as under the C locale."""
    out, err = io.TextIOWrapper(io.BytesIO(), "ascii"), io.StringIO()
    with patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "ascii")):
        try:
            with redirect_stdout(out), redirect_stderr(err):
                main([str(argument) for argument in arguments], Factories(**factories))
        except SystemExit as stop:
            status, message = (1, stop.code) if isinstance(stop.code, str) else (stop.code or 0, "")
    out.flush()
    return Ran(status, out.buffer.getvalue().decode(), err.getvalue() + message)


def child(*arguments, before="", **streams):
    """`before` is Python code to run first."""
    code = f"{before}\nfrom seqdraft.cli import main\nmain()"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], cwd=Path(__file__).parents[2], **streams
    )


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


@contextmanager
def full_disk(size):
    """Writing a file past `size` bytes fails."""
    resource = pytest.importorskip("resource")  # Windows has none
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
