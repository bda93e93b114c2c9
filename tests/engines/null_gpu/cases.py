"""What the tests ask of the null GPU. This runs in one process of its own, and answers a line of JSON with another."""

import ctypes
import json
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from unittest.mock import patch

import numpy as np

from scripts.null_gpu.counters import counts, library
from seqdraft import Generator
from seqdraft.engines.gpu import captures
from seqdraft.engines.gpu.driver import Gpu
from seqdraft.generator import session_of

# Every token is 0, which must not end an output.
SOURCE, OPTIONS = [0, 0, 0, 7, 0, 0, 9, 0, 0, 0, 0, 8], {"max_new_tokens": 40, "eos_token_id": 5, "warn_unknown": False}


def generate(generator, **options):
    if session_of(generator).bundle.manifest.architecture.audio:
        sounds = [np.zeros(16000, np.float32)] * options.get("batch_size", 1)
        return generator.transcribe(sounds, **{"max_new_tokens": 20, "no_speech_threshold": None} | options)
    return generator.generate([SOURCE] * options.get("batch_size", 1), **OPTIONS | options)


def steps(bundle, searches, device="cuda"):
    """For each search, the counts of a warm call, and of each step in it but the first."""
    answers = []
    with Generator(bundle, device) as generator:
        verifier = session_of(generator).runner
        for options in searches:
            for _ in range(4):
                marks = []
                verifier.observer = lambda verdicts, marks=marks: marks.append((counts(), verdicts[0].block))
                before = counts()
                generate(generator, **options)
            each = [
                {name: now[name] - then[name] for name in now}
                | {"start": block.start, "nodes": len(block.tokens), "kind": type(block).__name__}
                for (then, _), (now, block) in pairwise(marks)
            ]
            answers.append({"call": counts(before), "steps": each})
    return answers


def warm_call(bundle, options):
    with Generator(bundle, "cuda") as generator:
        for _ in range(8):
            before = counts()
            generate(generator, **options)
        return counts(before)


def attention_kernels(bundle, length):
    with tempfile.NamedTemporaryFile("r") as trace, Generator(bundle, "cuda") as generator:
        library.null_gpu_trace(trace.name.encode())
        generator.generate([6] * length, drafter="none", **OPTIONS | {"max_new_tokens": None})
        library.null_gpu_trace(None)
        return sorted({line.split("\t")[1] for line in trace})


def served(bundle, options, batches):
    """What requests add to the server's warm-up. Runs are the captures that hold a graph, and not just copies."""
    from seqdraft.serving.service import service_for

    with Generator(bundle, "cuda") as generator:
        service_for(generator, options, 64).warm_up()
        runs = session_of(generator).engine.captures._runs
        warm, ready = counts(), set(runs)
        for count in batches * 3:
            generator.generate([SOURCE * (1 + row % 3) for row in range(count)], **OPTIONS | options)
        return {**counts(warm), "new_runs": len(runs - ready), "lost_runs": len(ready - runs)}


def during_capture(interruption, mode=None):
    """A patch under which `interruption` is called in the middle of the next capture."""
    capture, waiting = Gpu.capture, [interruption]

    def interrupted(self, enqueues):
        with patch.object(self, "_api", InMode(self._api, mode)):
            return capture(self, [*enqueues, waiting.pop()] if waiting else enqueues)

    return patch.object(Gpu, "capture", interrupted)


class InMode:
    def __init__(self, api, mode):
        self._real = api
        if mode is not None:
            self.cuStreamBeginCapture = lambda stream, _: api.cuStreamBeginCapture(
                stream, api.CUstreamCaptureMode(mode)
            )

    def __getattr__(self, name):
        return getattr(self._real, name)


def allocate():
    address = ctypes.c_void_p()
    library.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(64))
    return address


def second_generator(bundle, mode=None):
    """While a capture is open, one thread opens a Generator, and another allocates as any library might."""

    def second():
        with Generator(bundle, "cuda") as generator:
            return generate(generator)[0].steps

    def interruption():
        opened.append(threads.submit(second))
        threads.submit(lambda: library.cudaFree(allocate())).result()
        time.sleep(0.3)  # for the Generator to get as far as it may

    opened = []
    with ThreadPoolExecutor(2) as threads, Generator(bundle, "cuda") as first, during_capture(interruption, mode):
        return [generate(first)[0].steps, opened[0].result()]


def eviction(bundle):
    before = counts()
    with patch.object(captures, "MOST_RUNS", 4), Generator(bundle, "cuda") as generator:
        generator.warmup(4)
        held = counts(before)
        for _ in range(3):
            warm = counts()
            generate(generator, drafter="none")
        return {"warmup": held, "call": counts(warm)}


def spoilt(bundle, how):
    """A run with one of the defects that `problems` is there to find."""
    with ExitStack() as stack:
        if how == "wait":
            stack.enter_context(during_capture(library.cudaStreamSynchronize))
        elif how == "leak":
            stack.enter_context(patch.object(Gpu, "free", lambda *_: None))
        elif how == "graphs":
            stack.enter_context(patch.object(Gpu, "discard", lambda *_: None))
        elif how == "warning":
            stack.enter_context(patch("onnxruntime.set_default_logger_severity"))
        with Generator(bundle, "cuda") as generator:
            generate(generator, drafter="none")


def answer(case, arguments):
    before, result = counts(), None
    with tempfile.TemporaryFile("w+") as stderr:
        os.dup2(stderr.fileno(), 2)
        try:
            result = globals()[case](**arguments)
        except Exception:
            traceback.print_exc(-3, chain=False)
        stderr.seek(0)
        problems = {name: counts(before)[name] for name in ("faults", "device_bytes", "pinned_bytes", "graphs")}
        problems["stderr"] = stderr.read()  # with the warnings of a node left to the CPU, and of a refused capture
    return {"result": result, "problems": {name: found for name, found in problems.items() if found}}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), flush=True)
