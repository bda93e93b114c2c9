"""Whether the kernels may run a bundle on a GPU. A probe decides that once, and the cache keeps its verdict.

The probe runs in a child process, and compares the kernels with a reference device that runs the ONNX graphs.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import onnxruntime as ort

from seqdraft.bundle.cache import cache_folder, digest, lock
from seqdraft.bundle.drafters import FILES
from seqdraft.bundle.folder import Bundle, describe_file, drafter_folders
from seqdraft.bundle.staging import staged_file
from seqdraft.engines.fused.cuda.compiler import nvrtc_version
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.errors import SeqdraftError

log = logging.getLogger("seqdraft")

PROBE = (sys.executable, "-P", "-m", "seqdraft.engines.fused.cuda.probe")
# The reference devices, in order. `cuda-onnx` can be wrong too, so if it fails, crashes or disagrees with the kernels,
# the probe compares the kernels with `cuda-portable`, which runs the portable graphs.
REFERENCES = "cuda-onnx", "cuda-portable"
TIMEOUT_SECONDS = 300  # of the probe, since a kernel can hang
SKIP = "SEQDRAFT_SKIP_PROBE"  # skips the probe, as under a mock driver that computes nothing


class ProbeVerdict(msgspec.Struct, frozen=True):
    problem: str | None  # why the kernels must not be used
    advice: str | None = None  # a note on the device `cuda-onnx`, for when the kernels may be used
    cacheable: bool = True  # another probe would give the same verdict, so this one may be cached
    unusable: bool = False  # the device `cuda` is refused, since it would run graphs or copies that failed the probe


def verdict_for(bundle: Bundle, gpu: Gpu, command: Sequence[str] = PROBE) -> ProbeVerdict:
    """If a probe has to run, `gpu` is closed first: a card in exclusive mode takes one process at a time."""
    try:
        path = verdict_path(bundle, gpu)
    except SeqdraftError as error:
        return ProbeVerdict(f"they cannot be compiled: {error}", cacheable=False)
    if os.environ.get(SKIP):
        return ProbeVerdict(None)
    with lock(path, "probe"):  # a second process waits for the first one's verdict
        with suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(path.read_bytes(), type=ProbeVerdict)
        log.info("Checking the fused kernels against the ONNX graphs, once for this bundle and GPU.")
        gpu.close()
        verdict = _run_probe([*command, str(bundle.path), str(gpu.index)])
        if verdict.cacheable:
            with suppress(OSError):  # without a cache, each opening probes
                path.parent.mkdir(parents=True, exist_ok=True)
                with staged_file(path) as staged:
                    staged.write_bytes(msgspec.json.encode(verdict))
        return verdict


def verdict_path(bundle: Bundle, gpu: Gpu) -> Path:
    """The verdict's cache file, named by a digest of the model, its drafters, the machine and the kernels' code."""
    code = [file for file in sorted(Path(__file__).parents[1].rglob("*")) if file.suffix in (".py", ".cuh")]
    drafters = [file for folder in drafter_folders(bundle.path) if (file := folder / FILES).is_file()]
    model = bundle.manifest.files, bundle.manifest.capacity
    machine = gpu.name, gpu.version, nvrtc_version(), ort.__version__
    return cache_folder() / "probes" / f"{digest(model, machine, [*map(describe_file, code + drafters)])}.json"


def _run_probe(command: list[str], crash: str | None = None) -> ProbeVerdict:
    """Run the probe. `crash` describes how `cuda-onnx` crashed an earlier probe, so this probe skips that device."""
    command = [*command, crash] if crash else command
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # this seqdraft, however it was found
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        # The card may only be busy, so the verdict is not cached.
        return ProbeVerdict(f"their probe did not end within {TIMEOUT_SECONDS} s", cacheable=False)
    except OSError as error:
        return ProbeVerdict(f"their probe could not start: {error}", cacheable=False)
    last_line, last_error = (
        each.strip().rpartition(b"\n")[2].decode(errors="replace") for each in (done.stdout, done.stderr)
    )
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(last_line, type=ProbeVerdict)
    last_error = last_error[:400] or "it gave no reason"
    killed = done.returncode in (-2, -9, -15)  # SIGINT, SIGKILL or SIGTERM, from a user or the OOM killer
    if last_line in REFERENCES:  # the probe prints each device's name before running that device
        cause = f"the graphs of {last_line} crashed: {last_error}"
        if killed or crash or last_line != REFERENCES[0]:
            return ProbeVerdict(f"they could not be checked, because {cause}", cacheable=False)
        verdict = _run_probe(command, cause)
        # If the kernels fail the second probe, the fallback would be the graphs that crashed, so refuse the device.
        return ProbeVerdict(cause, cacheable=False, unusable=True) if verdict.problem else verdict
    return ProbeVerdict(f"their probe ended with status {done.returncode}: {last_error}", cacheable=not killed)
