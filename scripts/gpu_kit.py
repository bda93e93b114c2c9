"""Pack all that gpu_report.py needs, for a Linux machine with no network.

    python scripts/gpu_kit.py gpu-kit.tar.xz            # here, with pip, readelf, zstd, tar and xz
    tar xf gpu-kit.tar.xz && gpu-kit/report             # there

That machine needs Python 3.12, transformers, and a torch for CUDA 13, which brings CUDA's libraries.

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
MOST = 60 << 20  # bytes
# What transformers brings. A second copy could break them.
PRESENT = ("filelock", "huggingface_hub", "numpy", "pyyaml", "regex", "safetensors", "tokenizers", "transformers")
PRESENT += ("rich", "typer", "onnxruntime>")
FURTHER = ("cuda-bindings>=13,<14", "cuda-pathfinder", "flatbuffers")  # the cuda extra, and what the others need
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014", "manylinux2010")
UNUSED_FILES = ("onnxruntime/capi/libonnxruntime.so*", "onnxruntime/capi/*providers_tensorrt*", "bin")
UNUSED_FILES += ("onnxruntime/transformers", "onnxruntime/datasets", "onnx/backend/test", "onnx/test")
UNUSED_KERNELS = re.compile(rb"\.text\._Z\w*(GemmUniversal|Moe|_moe|fpA_intB)")
FATBIN = 0xBA55ED50
LAUNCHER = """#!/bin/sh
kit=$(dirname "$(readlink -f "$0")")
PYTHONPATH=$kit${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 exec "${PYTHON:-python3}" "$kit/scripts/gpu_report.py" "$@"
"""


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


def main(
    archive: Path,
    architecture: Annotated[int, typer.Option(help="The compute capability. 90 is the H100's and H200's.")] = 90,
    python: str = "3.12",
    threads: Annotated[int, typer.Option(help="For xz. 0 takes every core.")] = 0,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        kit = Path(folder, "gpu-kit")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
        pip += ["--target", str(kit), "--python-version", python, *(f"--platform={each}_x86_64" for each in PLATFORMS)]
        subprocess.run([*pip, str(ROOT), *requirements()], check=True)
        for unused in [path for pattern in UNUSED_FILES for path in kit.glob(pattern)]:
            shutil.rmtree(unused) if unused.is_dir() else unused.unlink()
        keep_only(kit / "onnxruntime/capi/libonnxruntime_providers_cuda.so", architecture)
        shutil.copytree(ROOT / "scripts", kit / "scripts", ignore=shutil.ignore_patterns("__pycache__"))
        (kit / "report").write_text(LAUNCHER)
        (kit / "report").chmod(0o755)
        packed = Path(folder, "kit.tar.xz")
        subprocess.run(["tar", "-C", folder, "-I", f"xz -6 -T{threads}", "-cf", packed, kit.name], check=True)
        shutil.move(packed, archive)
    print(f"{archive}: {(size := archive.stat().st_size) / 2**20:.1f} MiB")
    if size > MOST:
        sys.exit(f"That is more than the {MOST >> 20} MiB that a kit should take.")


if __name__ == "__main__":
    typer.run(main)
