"""Build the wheels for Linux, Windows and macOS, on any one of them. Zig cross-compiles the kernels.

    python scripts/build_wheels.py [SYSTEM ...] [--output dist]

It needs only uv on the PATH.
"""

import argparse
import os
import subprocess
import zipfile
from pathlib import Path
from typing import NamedTuple


class Platform(NamedTuple):
    target: str  # Zig's name for it
    tag: str
    magic: bytes  # with which its shared libraries start


SYSTEMS = {
    "linux-x86_64": Platform("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64", b"\x7fELF"),
    "linux-aarch64": Platform("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64", b"\x7fELF"),
    "windows-x86_64": Platform("x86_64-windows-gnu", "win_amd64", b"MZ"),
    "macos-arm64": Platform("aarch64-macos.13.0", "macosx_13_0_arm64", b"\xcf\xfa\xed\xfe"),
}


def build(system: Platform, output: Path) -> Path:
    command = ["uv", "build", "--quiet", "--wheel", "--out-dir", str(output), str(Path(__file__).parents[1])]
    subprocess.run(command, env=os.environ | {"SEQDRAFT_WHEEL_FOR": f"{system.target} {system.tag}"}, check=True)
    wheel = max(output.glob(f"seqdraft-*-{system.tag}.whl"), key=os.path.getmtime)
    with zipfile.ZipFile(wheel) as files:
        libraries = [files.read(name) for name in files.namelist() if name.endswith((".so", ".dll"))]
    if [library.startswith(system.magic) for library in libraries] != [True]:
        raise SystemExit(f"{wheel} does not hold exactly one library for {system.target}.")
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help=f"by default all: {', '.join(SYSTEMS)}")
    parser.add_argument("--output", type=Path, default=Path("dist"))
    arguments = parser.parse_args()
    for name in (name for name in arguments.systems if name not in SYSTEMS):
        parser.error(f"There is no system {name!r}. Use: {', '.join(SYSTEMS)}.")
    for name in arguments.systems or SYSTEMS:
        print(build(SYSTEMS[name], arguments.output), flush=True)


if __name__ == "__main__":
    main()
