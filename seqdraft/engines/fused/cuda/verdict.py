"""Whether the kernels may run a bundle on a GPU. A probe decides that once, and the cache keeps its verdict."""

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
# The graphs of `cuda-onnx` can be wrong too. If they fail or disagree with the kernels, the plainer graphs decide.
REFERENCES = "cuda-onnx", "cuda-portable"
TIMEOUT_SECONDS = 300  # of the probe, since a kernel can hang
SKIP = "SEQDRAFT_SKIP_PROBE"  # skips the probe, as under a mock driver that computes nothing


class ProbeVerdict(msgspec.Struct, frozen=True):
    problem: str | None  # why the kernels must not be used
    advice: str | None = None  # a note about other devices, given when the kernels may be used
    lasting: bool = True  # another probe would give the same verdict, so this one may be cached
    unusable: bool = False  # the graphs must not be used either


def verdict_for(bundle: Bundle, gpu: Gpu, command: Sequence[str] = PROBE) -> ProbeVerdict:
    """If a probe has to run, `gpu` is closed first: a card in exclusive mode takes one process at a time."""
    try:
        path = verdict_path(bundle, gpu)
    except SeqdraftError as error:
        return ProbeVerdict(f"they cannot be compiled: {error}", lasting=False)
    if os.environ.get(SKIP):
        return ProbeVerdict(None)
    with lock(path, "probe"):  # a second process waits for the first one's verdict
        with suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(path.read_bytes(), type=ProbeVerdict)
        log.info("Checking the fused kernels against the ONNX graphs, once for this bundle and GPU.")
        gpu.close()
        verdict = _probed([*command, str(bundle.path), str(gpu.index)])
        if verdict.lasting:
            with suppress(OSError):  # without a cache, each opening probes
                path.parent.mkdir(parents=True, exist_ok=True)
                with staged_file(path) as staged:
                    staged.write_bytes(msgspec.json.encode(verdict))
        return verdict


def verdict_path(bundle: Bundle, gpu: Gpu) -> Path:
    """The verdict's cache file, named by a digest of all that the verdict depends on, our own code included."""
    code = [file for file in sorted(Path(__file__).parents[1].rglob("*")) if file.suffix in (".py", ".cuh")]
    drafters = [file for folder in drafter_folders(bundle.path) if (file := folder / FILES).is_file()]
    model = bundle.manifest.files, bundle.manifest.capacity
    machine = gpu.name, gpu.version, nvrtc_version(), ort.__version__
    return cache_folder() / "probes" / f"{digest(model, machine, [*map(describe_file, code + drafters)])}.json"


def _probed(command: list[str], crash: str | None = None) -> ProbeVerdict:
    """`crash` says how the first reference ended an earlier probe, so that this probe leaves that reference out."""
    command = [*command, crash] if crash else command
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # this seqdraft, however it was found
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        return ProbeVerdict(
            f"their probe did not end within {TIMEOUT_SECONDS} s", lasting=False
        )  # the card may be busy
    except OSError as error:
        return ProbeVerdict(f"their probe could not start: {error}", lasting=False)
    last, said = (each.strip().rpartition(b"\n")[2].decode(errors="replace") for each in (done.stdout, done.stderr))
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(last, type=ProbeVerdict)
    said = said[:400] or "it gave no reason"
    stopped = done.returncode in (-2, -9, -15)  # by someone else, or for want of memory
    if last in REFERENCES:
        cause = f"the graphs of {last} crashed: {said}"
        if stopped or crash or last != REFERENCES[0]:
            return ProbeVerdict(f"they could not be checked, because {cause}", lasting=False)
        verdict = _probed(command, cause)
        # If the kernels fail too, the graphs that would run instead are the graphs that crashed.
        return ProbeVerdict(cause, lasting=False, unusable=True) if verdict.problem else verdict
    return ProbeVerdict(f"their probe ended with status {done.returncode}: {said}", lasting=not stopped)
