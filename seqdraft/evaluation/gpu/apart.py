"""Running parts in another process, since a kernel's fault spoils its CUDA context, and a kernel can hang."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import suppress

import psutil

from seqdraft.evaluation.gpu.job import Finding
from seqdraft.evaluation.original import first_line


class Apart:
    """One process takes part after part, and is replaced after any that does not end in a finding."""

    def __init__(self, patience: float) -> None:
        self._patience = patience  # seconds for a part
        self._pool: ProcessPoolExecutor | None = None

    def run(self, part: Callable[[], Finding]) -> Finding:
        if self._pool is None:
            quiet = signal.SIGINT, signal.SIG_IGN  # this process answers Ctrl-C, and ends that one
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), signal.signal, quiet)
            self._process = psutil.Process(self._pool.submit(os.getpid).result())
        future = self._pool.submit(part)
        if not wait([future], self._patience).done:
            problem = f"it did not end within {self._patience:g} s"
        elif (error := future.exception()) is None:
            return future.result()
        elif isinstance(error, BrokenExecutor):
            problem = "its process crashed, or ran out of memory"
        else:
            problem = first_line(error)
        self.close()
        return Finding(problem, False)

    def finish(self) -> None:
        """Let the process end by itself, so that a profiler or a sanitizer can give its summary."""
        if self._pool:
            self._pool.shutdown()

    def close(self) -> None:
        if self._pool is None:
            return
        with suppress(psutil.NoSuchProcess):
            for process in (*self._process.children(recursive=True), self._process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._pool.shutdown()
        self._pool = None
