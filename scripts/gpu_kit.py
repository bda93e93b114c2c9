"""Pack all that `seqdraft check-gpu` and the GPU's tests need, for a Linux machine with no network.

    python scripts/gpu_kit.py parcels                   # here, with pip, readelf, zstd, tar and xz
    tar xf parcels/gpu-kit.tar.xz                       # there
    tar xf parcels/ctranslate2.tar.xz                   # into the same folder, to time CTranslate2 too
    gpu-kit/report --random t5-small                    # seqdraft check-gpu
    gpu-kit/test tests/engines/fused                    # pytest -m gpu
    gpu-kit/sanitize memcheck gpu-kit/report --random t5-small --only bits
    gpu-kit/python -m seqdraft --help

That machine needs Python 3.12, transformers, and a torch for CUDA 13, which brings CUDA's libraries, NVRTC and sympy.
The tests also need pytest, pytest-timeout, pytest-xdist and hypothesis.

To fit, ONNX Runtime's device code for other GPUs, and for mixture-of-experts and low-bit products, is overwritten
with zeros. The driver loads a kernel's code on first use, so do not set CUDA_MODULE_LOADING=EAGER.
"""

import re
import shutil
import struct
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

ROOT = Path(__file__).resolve().parent.parent
MOST = 58 << 20  # bytes in a parcel, so that one can travel beside a checkout in 64 MiB
# What transformers brings. A second copy could break them.
PRESENT = ("filelock", "huggingface_hub", "numpy", "pyyaml", "regex", "safetensors", "tokenizers", "transformers")
PRESENT += ("rich", "typer", "onnxruntime>")
FURTHER = ("cuda-bindings>=13,<14", "cuda-pathfinder", "flatbuffers")  # the cuda extra, and what the others need
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014", "manylinux2010")
PLATFORMS += ("linux",)  # our own wheel, which is built here
UNUSED_FILES = ("onnxruntime/capi/libonnxruntime.so*", "onnxruntime/capi/*providers_tensorrt*", "bin")
UNUSED_FILES += ("onnxruntime/transformers", "onnxruntime/datasets", "onnx/backend/test", "onnx/test")
UNUSED_FILES += tuple(f"cuda/bindings/**/*{name}.*" for name in ("nvml", "cufile", "cudla"))
UNUSED_FILES += ("rapidfuzz/**/*_x86_64_v3.*",)  # it has the same without those instructions
UNUSED_KERNELS = re.compile(rb"\.text\._Z\w*(GemmUniversal|Moe|_moe|fpA_intB)")
FATBIN = 0xBA55ED50
HEAD = '#!/bin/sh\nset -e\nkit=$(dirname "$(readlink -f "$0")")\n'
LAUNCHERS = {
    "python": """export PYTHONPATH="$kit${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python=${PYTHON:-python3}
if [ -d "$kit/ctranslate2" ]; then
    # CTranslate2 asks for cuBLAS 12 by name, and torch brings only 13.
    cublas=$("$python" -c 'from cuda.pathfinder import load_nvidia_dynamic_lib as load; print(load("cublas").abs_path)')
    ln -sf "$cublas" "$kit/ctranslate2/libcublas.so.12"
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$kit/ctranslate2:$(dirname "$cublas")"
fi
exec "$python" -P "$@"
""",
    "report": 'exec "$kit/python" -m seqdraft check-gpu "$@"\n',
    "test": 'cd "$kit"\nexec ./python -m pytest -m gpu "$@"\n',
    "sanitize": """tool=${1:?Name memcheck, racecheck, initcheck or synccheck, and then a command.}
shift
# The probe would find the kernels slow here, and its verdict would stay in the cache.
export SEQDRAFT_SKIP_PROBE=1
exec compute-sanitizer --tool "$tool" --target-processes all --error-exitcode 1 "$@"
""",
}


def requirements() -> list[str]:
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [*(each.partition(";")[0] for each in listed if not each.startswith(PRESENT)), *FURTHER]


def device_code(library: bytearray, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each piece's architecture, offset, padded size and size."""
    while start < end:
        magic, _, header, size = struct.unpack_from("<IHHQ", library, start)
        if magic != FATBIN:
            start += 8
            continue
        at, start = start + header, start + header + size
        while at < start:
            _, _, header, padded, packed = struct.unpack_from("<HHIQI", library, at)
            yield struct.unpack_from("<I", library, at + 28)[0], at + header, padded, packed
            at += header + padded


def keep_only(path: Path, wanted: int) -> None:
    """Every header and offset stays, and zeros compress to nothing."""
    sections = subprocess.check_output(["readelf", "-SW", path], text=True)
    start, size = (int(field, 16) for field in re.findall(r"\.nv_fatbin\s+\S+\s+\S+\s+(\S+)\s+(\S+)", sections)[0])
    library = bytearray(path.read_bytes())
    pieces = list(device_code(library, start, start + size))
    if wanted not in (built := sorted({piece[0] for piece in pieces})):
        raise typer.BadParameter(f"ONNX Runtime has code only for {built}.", param_hint="--architecture")
    for architecture, at, padded, packed in pieces:
        code = library[at : at + packed]
        if architecture != wanted or UNUSED_KERNELS.search(subprocess.check_output(["zstd", "-d"], input=code)):
            library[at : at + padded] = bytes(padded)
    path.write_bytes(library)


def install(kit: Path, python: str, *packages: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    pip += ["--target", str(kit), "--python-version", python, *(f"--platform={each}_x86_64" for each in PLATFORMS)]
    subprocess.run([*pip, *packages], check=True)
    for unused in [path for pattern in UNUSED_FILES for path in kit.glob(pattern)]:
        shutil.rmtree(unused) if unused.is_dir() else unused.unlink()


def add_project(kit: Path) -> None:
    for name in ("scripts", "tests"):
        shutil.copytree(ROOT / name, kit / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", kit)  # for pytest's settings
    for name, body in LAUNCHERS.items():
        (kit / name).write_text(HEAD + body)
        (kit / name).chmod(0o755)


def pack(kit: Path, archive: Path, threads: int, most: int = MOST) -> None:
    packed = kit.with_suffix(".tar.xz")
    subprocess.run(["tar", "-C", kit.parent, "-I", f"xz -6 -T{threads}", "-cf", packed, kit.name], check=True)
    size = packed.stat().st_size
    if size > most:
        sys.exit(f"{archive} would take {size:,} bytes, and a parcel may take {most:,}. Add to UNUSED_FILES.")
    shutil.move(packed, archive)
    print(f"{archive}: {size / 2**20:.1f} MiB", flush=True)


def main(
    output: Annotated[Path, typer.Argument(help="A folder for the two parcels.")],
    architecture: Annotated[int, typer.Option(help="The compute capability. 90 is the H100's and H200's.")] = 90,
    python: str = "3.12",
    threads: Annotated[int, typer.Option(help="For xz. 0 takes every core.")] = 0,
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        kit, peer = Path(folder, "first", "gpu-kit"), Path(folder, "second", "gpu-kit")
        install(kit, python, str(ROOT), *requirements())
        keep_only(kit / "onnxruntime/capi/libonnxruntime_providers_cuda.so", architecture)
        add_project(kit)
        pack(kit, output / "gpu-kit.tar.xz", threads)
        install(peer, python, "ctranslate2")
        pack(peer, output / "ctranslate2.tar.xz", threads)


if __name__ == "__main__":
    typer.run(main)
