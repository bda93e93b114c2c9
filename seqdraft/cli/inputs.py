"""What `bench`, `verify` and `train` are given: lines of text or recordings, and their references."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice, starmap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from seqdraft.bundle.manifest import Task
from seqdraft.cli.flags import DecodingFlags, InputFlags, flag
from seqdraft.cli.output import is_stream
from seqdraft.cli.transcribe import THRESHOLDS, SpeechFlags
from seqdraft.errors import InputError, OptionError, SeqdraftError
from seqdraft.evaluation.workload import NO_TEXT
from seqdraft.lines import Line, line_error, read_lines
from seqdraft.speech.audio import open_recording

log = logging.getLogger("seqdraft")

Files = Annotated[list[Path] | None, Argument(help="For speech: audio files or folders of them.", show_default=False)]


@dataclass
class Arguments:
    """All of a command line that says what is decoded, and how."""

    source: InputFlags
    files: Sequence[Path] | None
    speech: SpeechFlags
    decoding: DecodingFlags
    limit: int | None
    references: Sequence[Path] = ()
    samples: Sequence[str] = ()  # texts to use without -i, in place of standard input

    def read(self, task: Task) -> "Texts | Recordings":
        """Call it once, since the input may be a pipe."""
        return Recordings(self) if task == "speech" else Texts(self)


class Texts:
    """`names` are for messages, and `options` are those of `generate`."""

    def __init__(self, given: Arguments) -> None:
        refuse_for_text(given.files, given.speech.changed())
        sampled = given.samples and not given.source.input
        lines = starmap(Line, enumerate(given.samples, 1)) if sampled else given.source.lines()
        self._given, self._lines = given, list(islice((line for line in lines if not line.blank), given.limit))
        if not self._lines:
            raise SeqdraftError(NO_TEXT)
        self.texts, self.names = [line.text for line in self._lines], [f"Line {line.number}" for line in self._lines]
        self.unit, self.options = "sample line" if sampled else "line", given.decoding.options()

    def numbering(self) -> AbstractContextManager[None]:
        return self._given.source.numbering(self._lines)

    def references(self, path: Path) -> list[str]:
        """The correct output for each input."""
        last = self._lines[-1].number
        found = list(islice(read_lines(path, self._given.source.encoding), last if self._given.limit else None))
        if len(found) < last or not all(line.blank for line in found[last:]):
            raise SeqdraftError(
                f"{path} has {len(found):,} lines, but the input's text ends at line {last:,}. "
                "Give one reference for each line."
            )
        return [found[line.number - 1].text for line in self._lines]

    def command(self, model: str) -> list[str]:
        """The start of a command line that decodes such inputs."""
        return ["generate", model]


class Recordings:
    """As `Texts`, with the paths of recordings for `texts`, and the options of `transcribe`."""

    unit, numbering = "recording", nullcontext  # an error names its file already

    def __init__(self, given: Arguments) -> None:
        found = recordings(given.files, given.source, given.references)
        self._given, self._files = given, list(islice(found, given.limit))
        self.texts = self.names = list(map(str, self._files))
        self.options = given.speech.changed() | given.decoding.options(THRESHOLDS)

    def references(self, path: Path) -> list[str]:
        return transcripts(path, self._given.source.encoding, self._files, whole=not self._given.limit)

    def command(self, model: str) -> list[str]:
        return ["transcribe", model, "FILE"]


def recordings(files: Sequence[Path] | None, source: InputFlags, skip: Sequence[Path] = ()) -> Iterator[Path]:
    """Each is read through first. A folder gives those of its files that are audio, by name, less `skip`."""
    paths = [path.expanduser() for path in (*(files or ()), source.input) if path]
    if not paths:
        raise OptionError("This model reads speech. Name audio files, or a folder of them.")
    if source.field:
        raise OptionError("--field does not apply to speech. Leave it out.")
    skipped = {path.expanduser().resolve() for path in skip}
    for path in paths:
        if not path.is_dir():
            if is_stream(path):
                raise OptionError(f"{path} is a stream, and the audio is read several times. Save it to a file.")
            if problem := _problem(path):
                raise SeqdraftError(problem)
            yield path
            continue
        found = False
        for file in sorted(file for file in path.iterdir() if file.is_file() and file.resolve() not in skipped):
            if problem := _problem(file):
                log.warning("Left out: %s", problem)
            else:
                found = True
                yield file
        if not found:
            raise SeqdraftError(f"{path} has no audio files. Name the folder that holds them.")


def refuse_for_text(files: Sequence[Path] | None, options: dict[str, Any]) -> None:
    if files:
        raise OptionError(f"This model reads text, not audio. For a file of lines, write -i {files[0]}.")
    for name, value in options.items():
        raise OptionError(f"{flag(f'no_{name}' if value is False else name)} is only for speech. Leave it out.")


def transcripts(path: Path, encoding: str | None, files: Sequence[Path], *, whole: bool) -> list[str]:
    """Lines of a file's name, a tab and its text, or else a line for each file. `whole` says that none is left out."""
    lines = list(read_lines(path, encoding))
    filled = [line for line in lines if not line.blank]
    if not any("\t" in line.text.strip() for line in filled):
        names = tuple(file.name for file in files)
        for line in (line for line in filled if line.text.lstrip(' "').startswith(names)):
            raise line_error(
                path, line.number, "it starts with a recording's name. Put a tab between that and its text."
            )
        if len(lines) < len(files) or (whole and not all(line.blank for line in lines[len(files) :])):
            raise SeqdraftError(
                f"{path} has {len(lines):,} lines for {len(files):,} recordings. "
                "Give a line for each, or lines of a file's name, a tab and its text."
            )
        return [line.text for line in lines[: len(files)]]
    texts: dict[str, str] = {}
    for line in filled:
        name, _, text = line.text.partition("\t")
        if "\t" in text.strip():
            raise line_error(path, line.number, "it has more than two columns. Keep the file's name and its text.")
        if texts.setdefault(name := Path(name.strip().strip('"')).name, text) != text:
            raise line_error(path, line.number, f"{name} already has another text. Keep one.")
    if len({file.name for file in files}) < len({file.resolve() for file in files}):
        raise SeqdraftError(f"Two recordings have one name, so {path} cannot tell them apart. Rename one.")
    for file in (file for file in files if not texts.keys() & {file.name, file.stem}):
        raise SeqdraftError(f"{path} has no line for {file.name}. Add its name, a tab and its text.")
    return [texts[file.name if file.name in texts else file.stem] for file in files]


def _problem(path: Path) -> str | None:
    """A file that has lost some sound gets a warning, and is used."""
    try:
        open_recording(path).close()
    except InputError as error:
        return str(error.reason)
    return None
