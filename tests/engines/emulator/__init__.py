"""The kernels' own source, compiled for the CPU and run behind the double of the driver.

Blocks and warps run in shuffled order, and fresh memory holds NaN. A launch fails on an access outside its array, a
misaligned one, a race between blocks, and any touch of an earlier kernel's output before the wait. It rounds
differently from a card, and says nothing of speed.
"""

import ctypes
import subprocess
from pathlib import Path

from filelock import FileLock

from seqdraft.bundle.cache import digest
from seqdraft.engines.fused.cuda import compiler
from seqdraft.engines.fused.cuda.launches import HEAD_DIMS, kernel_names
from tests.engines.double.driver import require

HERE = Path(__file__).parent
FLAGS = ("-O1", "-std=c++17", "-mf16c", "-ffp-contract=off", "-fno-strict-aliasing", "-fcf-protection=none")
KERNELS = [*kernel_names(HEAD_DIMS), "planted<>"]
PLANTED = b"_Z7plantedILi0EEv7Planted"


class Entry(ctypes.Structure):
    _fields_ = (("function", ctypes.c_void_p), ("body", ctypes.c_void_p), ("argument_bytes", ctypes.c_longlong))


def build(folder):
    """-> the library, which is kept in that folder"""
    entries = ", ".join(f"entry<{name}>({name})" for name in KERNELS)
    source = "".join((HERE / name).read_text() for name in ("machine.h", "memory.h", "primitives.h"))
    source += compiler.source(*compiler.SOURCE_FILES) + (HERE / "planted.cuh").read_text()
    source += f"Entry entries[] = {{{entries}}};"
    path = folder / f"emulator-{digest(source, FLAGS)}.so"
    with FileLock(folder / "emulator.lock"):
        if not path.exists():
            command = ["g++", *FLAGS, "-shared", "-fPIC", "-fno-semantic-interposition", "-xc++", "-"]
            subprocess.run([*command, "-o", folder / "partial"], input=source, text=True, check=True)
            (folder / "partial").replace(path)
    return path


class Emulator:
    """Runs kernels on the memory of a simulated device."""

    def __init__(self, path, device):
        self._library, self._device, self._placed, self._changes = ctypes.CDLL(str(path)), device, {}, None
        self._library.launch.restype = ctypes.c_char_p
        self._entries = (Entry * len(KERNELS)).in_dll(self._library, "entries")
        self.launched = []  # the kernels' names
        self.start("fp16")

    def start(self, precision, seed=0):
        self._library.start(precision == "bf16", seed)

    def find(self, symbol):
        """g++ gives a kernel the symbol that NVRTC does."""
        address = ctypes.cast(getattr(self._library, symbol.decode()), ctypes.c_void_p).value
        return 1 + [entry.function for entry in self._entries].index(address)

    def describe(self, function):
        """-> a kernel's name, and the bytes in its argument"""
        return KERNELS[function - 1], self._entries[function - 1].argument_bytes

    def work(self, function, sizes, argument, overlaps):
        """The argument is copied now, as the driver does. -> a function that runs the kernel"""
        entry, name = self._entries[function - 1], KERNELS[function - 1]
        argument, sizes = ctypes.string_at(argument, entry.argument_bytes), (ctypes.c_int * 5)(*sizes)

        def run():
            self._place_memory()
            self.launched.append(name)
            fault = self._library.launch(ctypes.c_void_p(entry.body), argument, sizes, overlaps)
            require(not fault, f"{name}: {fault and fault.decode()}")

        return run

    def _place_memory(self):
        memory, calls = self._device.memory, self._device.calls
        if self._changes == (changes := (calls["cuMemAlloc"], calls["cuMemFree"])):
            return
        for address in memory.keys() | self._placed.keys():
            if (block := memory.get(address)) is not self._placed.get(address):
                start, size = (0, 0) if block is None else (block.ctypes.data, block.size)
                self._library.place(ctypes.c_longlong(address), ctypes.c_void_p(start), ctypes.c_longlong(size))
        self._placed, self._changes = dict(memory), changes
