"""Where `transcribe` writes, and in what form."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from seqdraft.bundle.folder import describe_file
from seqdraft.cli.output import FileOutput, Output, file_status, is_stream, open_file, open_output, writing_to
from seqdraft.cues import VTT_HEADER
from seqdraft.errors import OptionError
from seqdraft.linebreaks import CueLayout
from seqdraft.speech.subtitles import CueWriter
from seqdraft.speech.transcript import Window

SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "jsonl": ".jsonl"}  # by format
SUBTITLES = ("srt", "vtt")


class CueStyle(NamedTuple):
    layout: CueLayout
    tight: bool  # as for `CueWriter`


class Writer:
    """Spells the windows of one output's recordings, which must come in order."""

    def __init__(self, format: str, files: Mapping[int, Path], style: CueStyle) -> None:
        self._format, self._files, self._index = format, files, -1
        self._cues = CueWriter(style.layout, vtt=format == "vtt", tight=style.tight)

    def spell(self, index: int, window: Window) -> bytes:
        return "".join(self._lines(index, window)).encode(errors="backslashreplace")

    def _lines(self, index: int, window: Window) -> Iterator[str]:
        name = os.fsencode(self._files[index]).decode(errors="backslashreplace")
        if index != self._index and self._format == "vtt":
            yield VTT_HEADER
        elif index != self._index and self._format == "text" and len(self._files) > 1:
            yield f"==> {name} <==\n"
        self._index = index
        for segment in window.segments:
            if self._format == "jsonl":
                fields = {field: value for field, value in asdict(segment).items() if value is not None}
                record = {"file": name, "language": window.language} | fields
                record |= {"lossy": True} if window.lossy else {}
                record |= {"lost": [stretch._asdict() for stretch in window.lost]} if window.lost else {}
                yield msgspec.json.encode(record).decode() + "\n"
            elif segment.text.strip() and self._format == "text":
                yield " ".join(segment.text.split()) + "\n"
            elif self._format in SUBTITLES:
                yield from self._cues.cues(segment, window.duration)


class Destination:
    """One output, and the recordings that go into it by their index among the inputs."""

    def __init__(self, path: Path | None, format: str, files: Mapping[int, Path], style: CueStyle) -> None:
        self.path, self.format, self.files, self._writer = path, format, files, Writer(format, files, style)
        self.windows: dict[int, list[Window]] = {index: [] for index in files}  # that have yet to be formatted
        self._unfinished, self._failed = list(files), 0
        self._ended: set[int] = set()
        self.damaged: set[int] = set()  # those of which some sound was lost
        self._stack = ExitStack()
        self._output: Output | None = None

    def open(self, run: dict[str, Any], resume: bool) -> bool:
        """Take up what an earlier run left. `run` is all that the output depends on. Return whether work is left."""
        if self.path is None or is_stream(self.path):
            self._output = self._stack.enter_context(open_output(self.path, Path(os.devnull), resume=False))
            return True
        self._output = output = self._stack.enter_context(open_file(self.path, resume, "window"))
        sounds = [describe_file(file) if _is_readable(file) else None for file in self.files.values()]
        output.begin(run | {"input": [sounds, list(map(os.fsencode, self.files.values()))] if any(sounds) else None})
        places = list(self.files)
        for line in output.kept():
            place, window = msgspec.json.decode(line, type=tuple[int, Window])
            self._keep(places[place], window)
        if output.complete:
            self.close()
        return not output.complete

    def add(self, index: int, window: Window) -> None:
        self._keep(index, window)
        if isinstance(self._output, FileOutput):
            self._output.write([msgspec.json.encode((list(self.files).index(index), window)) + b"\n"])
        else:
            self._pass_on()

    def end(self, index: int, *, failed: bool) -> None:
        self._ended.add(index)
        self._failed += failed
        if not isinstance(self._output, FileOutput):
            self._pass_on()
        if len(self._ended) < len(self.files):
            return
        if isinstance(self._output, FileOutput) and self._failed < len(self.files):
            self._output.publish(b"".join(self._formatted()), whole=not (self._failed or self.damaged))
        self.close()

    def close(self) -> None:
        """A file that has not been published stays partial."""
        self._stack.close()

    def _keep(self, index: int, window: Window) -> None:
        self.windows[index].append(window)
        if window.lost:
            self.damaged.add(index)

    def _pass_on(self) -> None:
        assert self._output is not None
        self._output.write(list(self._formatted()))

    def _formatted(self) -> Iterator[bytes]:
        """As far as the first recording that is still going on."""
        while self._unfinished:
            index = self._unfinished[0]
            yield from (self._writer.spell(index, window) for window in self.windows[index])
            self.windows[index] = []
            if index not in self._ended:
                return
            del self._unfinished[0]


def choose_destinations(
    files: Sequence[Path], output: str | None, format: str | None, style: CueStyle
) -> list[Destination]:
    """An `output` that is a folder, or that ends as one does, gets a file for each recording."""
    if format is not None and format not in SUFFIXES:
        raise OptionError(f"--format takes one of {', '.join(SUFFIXES)}, not {format!r}.")
    path = None if output is None else Path(output).expanduser()
    if path is not None and (path.is_dir() or str(output).endswith(("/", os.sep))):
        format, named = format or "text", dict[Path, int]()
        for index, file in enumerate(files):
            if (other := named.setdefault(each := path / (file.stem + SUFFIXES[format]), index)) != index:
                raise OptionError(f"{files[other]} and {file} would both be written to {each}. Rename one.")
        destinations = [Destination(each, format, {index: files[index]}, style) for each, index in named.items()]
    else:
        suffix = path.suffix.lower() if path else ""
        format = format or next((name for name, usual in SUFFIXES.items() if usual == suffix), None)
        if format is None and suffix and not is_stream(path):
            raise OptionError(f"{path} does not end in {', '.join(SUFFIXES.values())}. Rename it, or give --format.")
        if format in SUBTITLES and len(files) > 1:
            raise OptionError("Subtitles are for one recording. For several, name a folder, as in -o subtitles/.")
        destinations = [Destination(path, format or "text", dict(enumerate(files)), style)]
    read = {(status.st_dev, status.st_ino) for file in files if (status := file_status(file, sys.stdin))}
    for destination in destinations:
        if (status := file_status(destination.path, sys.stdout)) and (status.st_dev, status.st_ino) in read:
            raise OptionError(f"The output {destination.path} is the same file as an input. Choose another output.")
    return destinations


def make_folder(output: str | None) -> None:
    """The one that `output` names, if it ends as a folder does."""
    if output is not None and output.endswith(("/", os.sep)):
        with writing_to(output):
            Path(output).expanduser().mkdir(parents=True, exist_ok=True)


def _is_readable(file: Path) -> bool:
    return not is_stream(file) and file.is_file() and os.access(file, os.R_OK)
