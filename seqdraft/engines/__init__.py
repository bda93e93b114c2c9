"""Engines run one graph on bound buffers. They know tensors, and nothing of decoding."""

from seqdraft.bundle import Bundle
from seqdraft.engines.base import Engine
from seqdraft.errors import OptionError


def open_engine(bundle: Bundle, device: str, threads: int | None) -> Engine:
    if device not in ("auto", "cpu"):
        raise OptionError(f"Unknown device {device!r}. Use auto or cpu.")
    from seqdraft.engines.cpu import CpuEngine

    return CpuEngine(bundle, threads)
