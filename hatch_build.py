"""The build's hook, which compiles the CPU's kernels. If they do not compile, the build fails with the cause."""

import os
import runpy
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "seqdraft/engines/fused/cpu"


class KernelsHook(BuildHookInterface):
    """To build for another system, scripts/build_wheels.py gives Zig's name for it and the wheel's platform tag."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = runpy.run_path(str(Path(self.root, PACKAGE, "build.py")))["library"]
        self._folder = TemporaryDirectory()  # the source may be read-only
        target, _, system = os.environ.get("SEQDRAFT_WHEEL_FOR", "").partition(" ")
        if version == "editable":
            library()
        elif built := library(Path(self._folder.name), target or None):
            system = system or sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(built)] = f"{PACKAGE}/kernels/{built.name}"
            build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
