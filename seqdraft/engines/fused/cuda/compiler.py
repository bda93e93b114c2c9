"""Compiling the kernels with NVRTC, each once for a kind of GPU, into the cache folder."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from seqdraft.bundle.cache import cache_folder, digest
from seqdraft.bundle.staging import staged_file
from seqdraft.errors import SeqdraftError
from seqdraft.extras import install_command

log = logging.getLogger("seqdraft")

# The source files, each of which depends on the earlier files.
SOURCE_FILES: tuple[str, ...] = ("common", "norm", "epilogue", "linear", "tiled_linear", "softmax", "attention")
SOURCE_FILES += ("encoder_attention", "ranking", "head", "drafts")


class Compiled(NamedTuple):
    symbol: bytes  # the kernel's name in the code
    code: bytes


@cache
def source(*names: str) -> str:
    folder = Path(__file__).parent
    return "".join(f'#line 1 "{name}.cuh"\n' + (folder / f"{name}.cuh").read_text("utf-8") for name in names)


@cache
def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    try:
        return nvrtc.nvrtcVersion()[1:]
    except RuntimeError as error:
        raise SeqdraftError(f"NVIDIA's compiler, NVRTC, is not installed. Run: {install_command('cuda')}") from error


def compiled(kernels: Sequence[str], precision: str, capability: tuple[int, int]) -> list[Compiled]:
    """Each kernel from the disk cache, or else compiled. The kernels compile in parallel."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_cached, options=options(precision, capability)), kernels))


def options(precision: str, capability: tuple[int, int]) -> tuple[str, ...]:
    architecture = "--gpu-architecture=sm_{}{}".format(*capability)
    language = "--std=c++17", "-default-device"  # NVRTC 13.0 would take a generic lambda for host code
    # NVRTC's own cache goes through the driver, and we keep the result anyway.
    return architecture, *language, "--fmad=false", "--no-cache", *["-DBF16"] * (precision == "bf16")


def _cached(kernel: str, options: tuple[str, ...]) -> Compiled:
    path = cache_folder() / "cubins" / digest(source("primitives", *SOURCE_FILES), kernel, options, nvrtc_version())
    try:
        checksum, result = msgspec.msgpack.decode(path.read_bytes(), type=tuple[str, Compiled])
        if checksum == digest(*result):
            return result
    except (OSError, msgspec.MsgspecError):
        pass
    (symbol,), code, _, _ = compile_kernels([kernel], options)
    result = Compiled(symbol, code)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged_file(path) as staged:
            staged.write_bytes(msgspec.msgpack.encode((digest(*result), result)))
    except OSError as error:
        log.debug("Could not keep the compiled kernel %s: %s", kernel, error)
    return result


def compile_kernels(kernels: Sequence[str], options: Sequence[str]) -> tuple[list[bytes], bytes, str, str]:
    """-> the kernels' mangled names, the cubin, the PTX and the compiler's log"""
    from cuda.bindings import nvrtc

    def fetch(part: str) -> bytes:
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, buffer))
        return bytes(buffer)

    program = _checked(nvrtc.nvrtcCreateProgram(source("primitives", *SOURCE_FILES).encode(), b"kernels.cu", 0, [], []))
    try:
        for kernel in kernels:
            _checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        compiler_log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
        if int(status):
            raise SeqdraftError(f"NVRTC could not compile {', '.join(kernels)}: {compiler_log or status.name}")
        symbols = [_checked(nvrtc.nvrtcGetLoweredName(program, kernel.encode())) for kernel in kernels]
        return symbols, fetch("CUBIN"), fetch("PTX").decode(), compiler_log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(results: tuple[Any, ...]) -> Any:
    if int(results[0]):
        raise SeqdraftError(f"NVRTC failed with {results[0].name}.")
    return results[-1]
