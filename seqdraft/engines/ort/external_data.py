"""A graph's weights for ONNX Runtime, which is never given a bundle's paths, since it would map those files.

A CPU session reads some weights for as long as it lives, such as an embedding of which few rows are ever touched. So
those sessions map a private copy: a file without a name, which nobody else can overwrite or truncate.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any, ClassVar
from weakref import WeakValueDictionary, finalize

import numpy as np

from seqdraft.bundle.cache import cache_folder
from seqdraft.bundle.held import CHUNK, HeldFile, HeldFolder
from seqdraft.bundle.onnx_file import ExternalData, OnnxFile
from seqdraft.engines.host import anonymous_pages


class PrivateCopy:
    """The parts of a weights file that sessions have needed, at their own offsets. A forked child shares it."""

    _shared: ClassVar[WeakValueDictionary[HeldFile, "PrivateCopy"]] = WeakValueDictionary()

    def __init__(self, source: HeldFile) -> None:
        # Prefer the cache folder, which is on a disk, since the temporary folder is often in memory.
        file = TemporaryFile(dir=cache_folder() if os.access(cache_folder(), os.W_OK) else None)  # noqa: SIM115
        finalize(self, file.close).atexit = False
        file.truncate(source.size)
        self._descriptor, self._copied = file.fileno(), set[tuple[int, int]]()
        self.mapping = mmap.mmap(self._descriptor, source.size, access=mmap.ACCESS_READ)

    @classmethod
    def of(cls, source: HeldFile, weights: Sequence[ExternalData]) -> "PrivateCopy":
        copy = cls._shared.get(source) or cls._shared.setdefault(source, cls(source))
        chunk = np.empty(CHUNK, np.uint8)
        for start, end in sorted({(each.offset, each.offset + each.length) for each in weights} - copy._copied):
            for offset in range(start, end, CHUNK):
                source.read_into(part := chunk[: end - offset], offset)
                if os.pwrite(copy._descriptor, part.data, offset) < len(part):
                    raise OSError("The disk is full.")
            copy._copied.add((start, end))
        return copy

    def drop_pages(self) -> None:
        """Drop the mapped pages, since a session has prepacked most weights.

        Other weights are paged in again on use.
        """
        self.mapping.madvise(mmap.MADV_DONTNEED)


def provide_weights(
    options: Any, folder: HeldFolder, graph: str, *, on_cpu: bool
) -> tuple[list[PrivateCopy], list[Any]]:
    """Add a graph's weights to its session's options.

    -> the copies that must outlive the session, and the buffers that must last until the session has been made
    """
    by_file: dict[str, list[ExternalData]] = {}
    for weight in OnnxFile(folder, graph).weights():
        if not 0 <= weight.offset <= weight.offset + weight.length <= folder.file(weight.file).size:
            raise folder.damaged(f"{graph} reads past the end of {weight.file}")
        by_file.setdefault(weight.file, []).append(weight)
    copies: list[PrivateCopy] = []
    if on_cpu and sys.platform != "win32":
        with suppress(OSError):  # with no room on a disk, the session takes the same bytes into memory
            copies = [PrivateCopy.of(folder.file(name), weights) for name, weights in by_file.items()]
    buffers: list[Any] = [copy.mapping for copy in copies]
    if copies:
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    else:
        buffers = [_in_memory(folder.file(name), weights) for name, weights in by_file.items()]
    if buffers:
        options.add_external_initializers_from_files_in_memory(list(by_file), buffers, list(map(len, buffers)))
    return copies, buffers


def _in_memory(file: HeldFile, weights: Sequence[ExternalData]) -> np.ndarray:
    image = anonymous_pages(file.size)
    for weight in weights:
        file.read_into(image[weight.offset : weight.offset + weight.length], weight.offset)
    return image
