"""What the null GPU has been asked to do. Only a program that `run` has started can import this."""

import ctypes
from collections import Counter

NAMES = (
    *("launches", "replays", "replayed", "waits", "copies", "up_bytes", "down_bytes", "allocations", "captures"),
    *("faults", "fp32_products", "device_bytes", "pinned_bytes", "graphs"),
)

library = ctypes.CDLL("libcuda.so.1")
_counters = (ctypes.c_long * len(NAMES)).in_dll(library, "null_gpu_counters")


def counts(since: Counter[str] | None = None) -> Counter[str]:
    """`launches` are kernels outside any graph, and `replayed` those inside the graphs that `replays` counts."""
    now = Counter(dict(zip(NAMES, _counters, strict=True)))
    now.subtract(since or {})
    return now
