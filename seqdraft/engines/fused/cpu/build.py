"""Compiling the kernels with Zig's C compiler. The package's build runs this file alone, so it imports no other."""

import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCES = Path(__file__).with_name("kernels")
SHARED = ("pack.c", "pool.c", "processor.c", "run.c")  # compiled once, for any processor of the architecture
ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
AVX2 = "baseline+avx2+fma+f16c"
SETS = {  # by architecture: each header in kernels/sets, and the features that processor.c looks for
    "x86_64": {
        "avx2": AVX2,
        "avx2_zen": AVX2,
        "avx_vnni": f"{AVX2}+avxvnni",
        "avx512_vnni": f"{AVX2}+avx512f+avx512bw+avx512dq+avx512vl+avx512vnni",
    },
    "aarch64": {"arm_dot": "baseline+dotprod"},
}
# The compiler may not fuse or reorder arithmetic, since every set must give the same bits.
FLAGS = ("-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-Wconversion", "-Werror")
RELEASE = ("-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-Wno-psabi")
ZIG = (sys.executable, "-m", "ziglang", "cc")


class BuildError(Exception):
    pass


def architecture() -> str | None:
    """The interpreter's CPU architecture, if there are kernels for that architecture."""
    known = sys.maxsize > 1 << 32 and sys.platform in ("linux", "darwin", "win32")
    machine = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()
    return ARCHITECTURES.get(machine.lower()) if known else None


def library(folder: Path = SOURCES, target: str | None = None) -> Path | None:
    """The compiled kernels, or None where there can be none. `target` is Zig's name for a system other than this one.

    The name holds a digest of the sources. So an installed package finds what its build made, and a checkout
    compiles them again whenever they have changed.
    """
    if not (machine := target.partition("-")[0] if target else architecture()):
        return None
    target = target or f"{machine}-{_system()}"
    sources = [Path(__file__), *sorted(SOURCES.glob("*.[ch]")), *sorted(SOURCES.glob("sets/*.h"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    path = folder / f"{machine}-{digest}{'.dll' if 'windows' in target else '.so'}"
    if not path.exists():
        with TemporaryDirectory(dir=folder) as staging:
            compile_kernels(Path(staging, path.name), target, ["-shared", "-s"])
            os.replace(Path(staging, path.name), path)
        for stale in {*folder.glob(f"{machine}-*{path.suffix}")} - {path}:
            stale.unlink(missing_ok=True)
    return path


def compile_kernels(output: Path, target: str, linking: Sequence[str] | None) -> None:
    """`target` is Zig's name for a system. Object files are left beside `output`. `linking=None` only compiles."""
    common = [*ZIG, "-target", target, *FLAGS, *RELEASE]
    units = {name: ["-mcpu=baseline", str(SOURCES / name)] for name in SHARED}
    units |= {name: [f"-mcpu={cpu}", *set_unit(name)] for name, cpu in SETS[target.partition("-")[0]].items()}
    link(common, units, output, None if linking is None else ["-mcpu=baseline", *linking])


def set_unit(name: str) -> list[str]:
    """The compiler's arguments for the kernels in one instruction set."""
    return [f'-DSET_HEADER="sets/{name}.h"', f"-DSET_PERFORM=perform_{name}", str(SOURCES / "set.c")]


def link(
    compiler: Sequence[str], units: Mapping[str, Sequence[str]], output: Path, linking: Sequence[str] | None
) -> None:
    """Compile each unit with its own arguments, and join them."""
    objects = {name: str(output.with_name(f"{name}.o")) for name in units}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(_run, ([*compiler, "-c", *units[name], "-o", objects[name]] for name in units)))
    if linking is not None:
        _run([*compiler, *objects.values(), *linking, "-lpthread", "-lm", "-o", str(output)])


def _system() -> str:
    """An explicit target makes Zig use its own headers, so the machine needs none."""
    if sys.platform == "linux":
        return "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    return "macos" if sys.platform == "darwin" else "windows-gnu"


def _run(command: Sequence[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"seqdraft's CPU kernels did not compile: {done.stderr.strip()}")
