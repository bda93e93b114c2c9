"""Where a command writes: a stream, or a file that appears only once it is complete."""

import errno
import hashlib
import io
import os
import shutil
import stat
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
from filelock import Timeout

from seqdraft.bundle.cache import cache_folder, digest, lock
from seqdraft.bundle.folder import TOKENIZERS, describe_file
from seqdraft.bundle.manifest import FileRecord
from seqdraft.bundle.staging import staged_file
from seqdraft.cli.console import console, counted
from seqdraft.cli.flags import flag
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.generator import Generator, session_of
from seqdraft.lines import is_stdin


def is_stream(path: Path | None) -> bool:
    """Whether a path can be read or written only once, in order: a standard stream, a pipe or a device."""
    if path is None or is_stdin(path) or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    return path.exists() and not (path.is_file() or path.is_dir())


def file_status(path: Path | None, standard: IO[Any]) -> os.stat_result | None:
    """The status of the regular file behind a path, or behind the standard stream that it stands for."""
    try:
        status = os.fstat(standard.fileno()) if path is None or is_stdin(path) else path.stat()
    except (OSError, ValueError, AttributeError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


class Output:
    """Takes whole lines, or a document's passages. This one passes them straight on to a stream."""

    needs_mark = False  # whether to start with a byte order mark, if any of the output is not ASCII

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self.interactive = file.isatty()
        self._held: list[bytes] = []

    def begin(self, run: dict[str, Any]) -> int:
        """Return how many lines are already there. `run` is all that they depend on."""
        return 0

    def write(self, lines: list[bytes]) -> None:
        if self.needs_mark and not self.interactive:  # nothing can go out before it is known what comes first
            self._held += lines
            if all(line.isascii() for line in lines):
                return
            lines, self._held, self.needs_mark = [BOM_UTF8, *self._held], [], False
        with writing_to(self._name):
            self._file.writelines(lines)
            self._file.flush()

    def finish(self) -> None:
        self.needs_mark = False
        self.write(self._held)


class ResumePoint(msgspec.Struct):
    """What is safely in a partial file, and what it was made from."""

    run: dict[str, Any]
    lines: int = 0
    written: FileRecord = FileRecord(0, hashlib.sha256().hexdigest())


class FileOutput(Output):
    """Lines go to NAME.partial, and NAME.partial.json vouches for those that have reached the disk.

    Whatever follows them, such as half a line after a kill, is dropped on resuming.
    """

    def __init__(self, path: Path, resume: bool, unit: str) -> None:
        self._path, self._resume, self._unit = path, resume, unit
        self._partial, self._state = (path.with_name(path.name + end) for end in (".partial", ".partial.json"))
        # A finished run leaves nothing beside its output, so the proof that it finished goes to the cache.
        self._receipt = cache_folder() / "finished" / f"{digest(str(path))}.json"
        self._record, self._hash, self.complete = ResumePoint({}), hashlib.sha256(), False
        self.interactive = False
        if path.is_dir():
            raise SeqdraftError(f"{path} is a folder. Name a file for the output.")
        if not path.parent.is_dir():
            raise SeqdraftError(f"The folder {path.parent} does not exist. Make it, or choose another output.")
        for place in (place for place in (path, path.parent) if place.exists() and not os.access(place, os.W_OK)):
            raise SeqdraftError(f"{place} is not writable. Change its permissions, or choose another output.")
        self._earlier = _read(self._state)
        if self._earlier is None and (strays := [file for file in (self._state, self._partial) if file.exists()]):
            raise SeqdraftError(
                f"{strays[0]} is in the way, and there is no valid record of a run that left it. "
                "Move or delete it, or choose another output."
            )

    def begin(self, run: dict[str, Any]) -> int:
        self._record = ResumePoint(msgspec.json.decode(msgspec.json.encode(run)))  # as it will be read back
        earlier = self._earlier if self._partial.exists() else None
        if earlier and earlier.lines and self._resume:
            self._continue(earlier)
        elif earlier and earlier.lines:
            console.print(
                f"Starting again. --resume would keep the {counted(earlier.lines, self._unit)} of an earlier run."
            )
        elif self._resume and self._path.exists():
            done = self._earlier or _read(self._receipt)
            if done and done.run == self._record.run and done.written == describe_file(self._path):
                console.print(f"{self._path} is already complete.")
                self._record, self.complete = done, True
            else:
                console.print(f"There is no interrupted run to resume, so {self._path} will be written again.")
        return self._record.lines

    def write(self, lines: list[bytes]) -> None:
        data, record = b"".join(lines), self._record
        with writing_to(str(self._partial)):
            if not record.lines:  # not before now, so that a run that cannot start spares an earlier one's work
                self._partial.unlink(missing_ok=True)
                _save(record, self._state)
                self._partial.touch()
                if self._path.exists():
                    shutil.copymode(self._path, self._partial)
            _append(self._partial, data)
            self._hash.update(data)
            written = FileRecord(record.written.size + len(data), self._hash.hexdigest())
            _save(record := ResumePoint(record.run, record.lines + len(lines), written), self._state)
            self._record = record

    def kept(self) -> list[bytes]:
        """The lines of the run that is being resumed."""
        return self._partial.read_bytes().splitlines() if self._record.lines and not self.complete else []

    def publish(self, content: bytes, *, whole: bool) -> None:
        """Finish, with something made from the lines in place of them. If it is `whole`, --resume will skip it."""
        with writing_to(str(self._path)), staged_file(self._path) as staged:
            _append(staged, content)
        self._record, self.complete, self._resume = (
            ResumePoint(self._record.run, 0, describe_file(self._path)),
            True,
            whole,
        )
        self._partial.unlink(missing_ok=True)
        self.finish()

    def finish(self) -> None:
        if not self.complete:
            if not self._record.lines:
                self.write([])
            with writing_to(str(self._path)):
                if self.needs_mark and not (data := self._partial.read_bytes()).isascii():
                    self._put_marked(data)
                else:
                    self._partial.replace(self._path)
        if self._resume:
            with suppress(OSError):  # without it, resuming again only repeats the work
                self._receipt.parent.mkdir(parents=True, exist_ok=True)
                _save(self._record, self._receipt)
        self._state.unlink(missing_ok=True)

    def abandon(self) -> None:
        """After `finish`, this finds nothing to do."""
        if self._record.lines and self._partial.exists():
            hint = " Add --resume to go on from there." if self._record.run.get("input") else ""
            console.print(f"Kept {counted(self._record.lines, self._unit)} in {self._partial}.{hint}")
        elif not ((saved := _read(self._state)) and saved.lines):
            self._partial.unlink(missing_ok=True)
            self._state.unlink(missing_ok=True)

    def _put_marked(self, data: bytes) -> None:
        with staged_file(self._path) as staged:
            _append(staged, BOM_UTF8 + data)
            shutil.copymode(self._partial, staged)
        self._record = ResumePoint(self._record.run, self._record.lines, describe_file(self._path))
        self._partial.unlink()

    def _continue(self, earlier: ResumePoint) -> None:
        now, then = self._record.run, earlier.run
        changed = [name for name in sorted({*now, *then}) if now.get(name, ...) != then.get(name, ...)]
        with self._partial.open("r+b") as file:
            left = earlier.written.size
            while left > 0 and (chunk := file.read(min(left, 1 << 20))):
                self._hash.update(chunk)
                left -= len(chunk)
            if left or self._hash.hexdigest() != earlier.written.sha256:
                changed.append(self._partial.name)
            if changed:
                raise SeqdraftError(
                    f"Cannot resume {self._path}, since this has changed: {', '.join(changed)}. "
                    "Put it back as it was, or leave out --resume to start again."
                )
            file.truncate()
        self._record = earlier
        console.print(f"Resuming after {self._unit} {earlier.lines:,}.")


@contextmanager
def open_output(path: Path | None, source: Path | None, resume: bool, unit: str = "line") -> Iterator[Output]:
    """The output for the input `source`. A file is put in place only if the block succeeds."""
    if resume and (is_stream(path) or is_stream(source)):
        raise OptionError("--resume needs regular files for both -i and -o, not pipes or standard streams.")
    read = file_status(source, sys.stdin)
    for target in [path] if is_stream(path) else [path, Path(f"{path}.partial")]:
        if read and (written := file_status(target, sys.stdout)) and os.path.samestat(read, written):
            raise SeqdraftError("The output is the same file as the input. Choose another output.")
    if path is None or is_stream(path):
        with _stream(path) as file:
            yield (stream := Output(file, "standard output" if is_stdin(path) else str(path)))
            stream.finish()
        return
    with open_file(path, resume, unit) as output:
        yield output
        output.finish()


@contextmanager
def open_file(path: Path, resume: bool, unit: str) -> Iterator[FileOutput]:
    """Unless the block finishes it, it stays partial."""
    path = Path(os.path.realpath(path))
    try:
        held = lock(path, "generate").acquire(timeout=0)
    except Timeout as error:
        raise SeqdraftError(f"Another run is writing {path}. Wait for it, or choose another output.") from error
    with held:
        output = FileOutput(path, resume, unit)
        try:
            yield output
        finally:
            output.abandon()


def resume_key(generator: Generator, options: dict[str, Any]) -> dict[str, Any]:
    """All that a resumed run must repeat, but its input. The batch may change, since memory is why many runs stop."""
    manifest = session_of(generator).bundle.manifest
    tokenizers = {name: file.sha256 for name, file in manifest.files.items() if name in TOKENIZERS}
    model = [manifest.fingerprint, manifest.precision, manifest.capacity.output, manifest.generation, tokenizers]
    named = {"prefix": manifest.prefix} | options
    flags = {flag(name): value for name, value in named.items() if name not in ("batch_size", "batch_tokens")}
    return {"model": model} | flags


@contextmanager
def _stream(path: Path | None) -> Iterator[IO[bytes]]:
    standard = is_stdin(path)
    if standard and sys.stdout is None:
        raise SeqdraftError("Standard output is closed. Name a file with -o.")
    try:
        target = sys.stdout.fileno() if standard else str(path)
    except io.UnsupportedOperation:  # replaced by something in memory
        yield sys.stdout.buffer
        return
    # A buffer of our own: what a full disk left in sys.stdout would fail again, noisily, at exit.
    with writing_to(str(path)):
        file = open(target, "wb" if standard else "ab", closefd=not standard)  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # every write was flushed, so any failure has been raised already
            file.close()


@contextmanager
def writing_to(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        closed_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
        if isinstance(error, BrokenPipeError) or closed_on_windows:
            raise SystemExit(141) from None  # the reader has all it wants, as `head` does: end as SIGPIPE would
        raise SeqdraftError(
            f"Could not write {name}: {error.strerror or error}. Check the free space and the permissions there."
        ) from error


def _read(path: Path) -> ResumePoint | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=ResumePoint)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return None


def _save(record: ResumePoint, path: Path) -> None:
    with staged_file(path) as staged:
        _append(staged, msgspec.json.encode(record))


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
