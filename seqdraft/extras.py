"""Optional dependencies, and the command that installs them."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from seqdraft.errors import SeqdraftError


def pip_command(verb: str, *arguments: str) -> str:
    """A command line for the installer that installed seqdraft, which acts on this environment from any folder."""
    python = _quoted(sys.executable)
    installers = {(found.read_text("INSTALLER") or "").strip() for found in distributions(name="seqdraft")}
    start = f"uv pip {verb} --python {python}" if "uv" in installers else f"{python} -m pip {verb}"
    return " ".join([start, *arguments])


def install_command(extra: str) -> str:
    """The command line that adds an extra.

    pip and uv take an extra's requirements from the copy of seqdraft that is installed, and leave that copy in place,
    whether it came from a wheel, a repository or a folder.
    """
    if any(distributions(name="seqdraft")):
        return pip_command("install", f'"seqdraft[{extra}]"')
    return pip_command("install", "-e", f'"{Path(__file__).parent.parent}[{extra}]"')  # a checkout on the path


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise SeqdraftError(f"{purpose} needs {module}, which is not installed. Run: {install_command(extra)}")


def _quoted(word: str) -> str:
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)
