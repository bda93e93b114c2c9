"""A folder's files as they were when it was opened, whatever later happens at their paths.

Small files are read into memory. A weights file is too large for that, so its descriptor stays open, which survives
deleting and renaming. No file is memory-mapped, since reading a mapping of a truncated file kills the process.
"""

import hashlib
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np

from seqdraft.bundle.manifest import FileRecord
from seqdraft.errors import SeqdraftError

CHUNK = 4 << 20  # bytes. A thread that hashes waits for the GIL after each chunk, so chunks must not be small

Result = TypeVar("Result")
Stamp = tuple[int, int, int]  # a file's size, and the times of its last write and its last change of any kind


class Damaged(SeqdraftError):
    """A bundle's or a drafter's files are not what they should be."""


class HeldFile:
    """An open descriptor that gives the file's original contents or an error. Threads and forked children share it."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self._close.atexit = False  # a later exit handler may still generate
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        self.expected_sha256 = ""  # set by whoever has the file's record
        self._digest: tuple[Stamp, str] | None = None

    def close(self) -> None:
        self.descriptor = -1
        self._close()

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        """Fill a contiguous array with the bytes from `offset` on."""
        if not self.unchanged(lambda: self._fill(buffer, offset)):
            raise self.unreadable("it ends too soon")

    def unchanged(self, read: Callable[[], Result]) -> Result:
        """The result of `read`, which uses the descriptor, from a run during which the file had its original contents.

        Deleting, touching or linking a file changes its stamp just as writing does. So after any change the checksum
        decides, and if the checksum still matches, `read` runs again.
        """
        try:
            while True:
                stamp, result = self._stamp, read()
                if (current := self._current_stamp()) == stamp:
                    return result
                if current[0] != self.size or self.sha256() != self.expected_sha256:
                    raise SeqdraftError(
                        f"{self.path} was overwritten while its model was open. Open the model again. To replace a "
                        "bundle that is in use, export over it or rename another folder into its place."
                    )
        except OSError as error:
            raise self.unreadable(error.strerror) from error

    def sha256(self) -> str:
        """The checksum of the present contents, or empty if the size keeps changing.

        It is computed once for each stamp.
        """
        while (stamp := self._current_stamp())[0] == self.size:
            if (known := self._digest) and known[0] == stamp:
                self._stamp = stamp if known[1] == self.expected_sha256 else self._stamp
                return known[1]
            digest = hashlib.sha256()
            chunk = np.empty(min(CHUNK, self.size), np.uint8)
            for offset in range(0, self.size, CHUNK):
                self._fill(part := chunk[: self.size - offset], offset)
                digest.update(part.data)
            self._digest = stamp, digest.hexdigest()
        return ""

    def copy_to(self, destination: Path) -> None:
        chunk = np.empty(min(CHUNK, self.size), np.uint8)
        with destination.open("wb") as file:
            for offset in range(0, self.size, CHUNK):
                self.read_into(part := chunk[: self.size - offset], offset)
                file.write(part.data)

    def unreadable(self, reason: str | None) -> SeqdraftError:
        return SeqdraftError(f"Could not read {self.path}: {reason}. Check its disk, and open the model again.")

    def _current_stamp(self) -> Stamp:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _fill(self, buffer: np.ndarray, offset: int) -> bool:
        """-> False if the file ends first"""
        view, done = buffer.reshape(-1).view(np.uint8).data, 0
        while done < len(view) and (count := _read_at(self.descriptor, view[done : done + (1 << 30)], offset + done)):
            done += count
        return done == len(view)


class HeldFolder:
    def __init__(self, path: Path, names: Iterable[str], damaged: Callable[[Path, str], Damaged]) -> None:
        """A file that cannot be opened is reported when it is first asked for. `damaged` makes that error."""
        self.path, self._damaged = path, damaged
        self._files: dict[str, bytes | HeldFile] = {}
        self._problems: dict[str, str] = {}
        for name in names:
            try:
                if stat.S_ISREG((file := path / name).stat().st_mode):  # opening a pipe would hang
                    self._files[name] = HeldFile(file) if name.endswith(".safetensors") else file.read_bytes()
            except FileNotFoundError:
                continue
            except OSError as error:
                self._problems[name] = f"cannot be read ({error.strerror})"

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def damaged(self, problem: str) -> Damaged:
        return self._damaged(self.path, problem)

    def contents(self, name: str) -> bytes:
        """The bytes of any file but a weights file."""
        if not isinstance(contents := self._taken(name), bytes):
            raise self.damaged(f"{name} is a weights file")
        return contents

    def file(self, name: str) -> HeldFile:
        """A weights file."""
        if not isinstance(file := self._taken(name), HeldFile):
            raise self.damaged(f"{name} is not a weights file")
        return file

    def check(self, records: Mapping[str, FileRecord], *, weights: bool) -> None:
        """Check each file's size and checksum. Without `weights`, a weights file is checked by its size alone."""
        for name, record in sorted(records.items()):
            file = self._taken(name)
            if (size := len(file) if isinstance(file, bytes) else file.size) != record.size:
                raise self.damaged(f"{name} has {size:,} bytes instead of {record.size:,}")
            if isinstance(file, bytes):
                sound = hashlib.sha256(file).hexdigest() == record.sha256
            else:
                file.expected_sha256 = record.sha256
                try:
                    sound = not weights or file.sha256() == record.sha256
                except OSError as error:
                    raise file.unreadable(error.strerror) from error
            if not sound:
                raise self.damaged(f"{name} does not match its checksum")

    def copy(self, names: Iterable[str], destination: Path) -> None:
        destination.mkdir(parents=True, exist_ok=True)
        for name in names:
            if isinstance(file := self._taken(name), bytes):
                (destination / name).write_bytes(file)
            else:
                file.copy_to(destination / name)

    def sha256(self, name: str) -> str:
        file = self._taken(name)
        return hashlib.sha256(file).hexdigest() if isinstance(file, bytes) else file.expected_sha256 or file.sha256()

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A folder with these files, for a tool that takes only paths. It is a copy if the files have since moved."""
        if self._is_in_place():
            yield self.path
            if not self._is_in_place():
                raise SeqdraftError(f"{self.path} changed while it was being read. Try again.")
        else:
            with TemporaryDirectory(prefix="seqdraft-") as copy:
                self.copy(self, Path(copy))
                yield Path(copy)

    def close(self) -> None:
        for file in self._files.values():
            if isinstance(file, HeldFile):
                file.close()

    def _is_in_place(self) -> bool:
        def same(path: Path, file: bytes | HeldFile) -> bool:
            if isinstance(file, bytes):
                return path.read_bytes() == file
            return file.unchanged(lambda: os.path.samestat(path.stat(), os.fstat(file.descriptor)))

        try:
            return all(same(self.path / name, file) for name, file in self._files.items())
        except OSError:
            return False

    def _taken(self, name: str) -> bytes | HeldFile:
        if name not in self._files:
            raise self.damaged(f"{name} {self._problems.get(name, 'is missing')}")
        return self._files[name]


if sys.platform == "win32":  # Windows has no pread, and no fork either
    _POSITION = threading.Lock()

    def _read_at(descriptor: int, view: memoryview, offset: int) -> int:
        with _POSITION, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(view)

else:

    def _read_at(descriptor: int, view: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [view], offset)
