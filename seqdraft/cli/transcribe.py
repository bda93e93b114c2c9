"""`seqdraft transcribe`."""

import logging
import mimetypes
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from seqdraft.bundle.cache import digest
from seqdraft.cli.console import console, counted, progress
from seqdraft.cli.flags import DecodingFlags, Factories, ModelFlags, flag, panel, speed, typed
from seqdraft.cli.output import is_stream, resume_key
from seqdraft.cli.transcripts import SUBTITLES, SUFFIXES, CueStyle, Destination, choose_destinations, make_folder
from seqdraft.errors import InputError, OptionError, SeqdraftError
from seqdraft.generator import session_of, speech_request_of
from seqdraft.linebreaks import checked_layout
from seqdraft.lines import is_stdin, read_lines
from seqdraft.speech.audio import stated_seconds
from seqdraft.speech.request import SpeechRequest
from seqdraft.speech.subtitles import with_word_times
from seqdraft.speech.transcriber import Transcriber
from seqdraft.speech.transcription import events, transcribers

log = logging.getLogger("seqdraft")
writing, speech, fallback = panel("Output"), panel("Speech"), panel("Fallback and silence")

THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")


@dataclass
class SpeechFlags:
    """The options of `Generator.transcribe` that `generate` does not have."""

    language: Annotated[str | None, speech("As de or German. By default the checkpoint's, or else detected.")] = None
    task: Annotated[str | None, speech("transcribe, or translate into English. By default the checkpoint's.")] = None
    prompt: Annotated[str | None, speech("Text to take for what was said before, such as names to spell.")] = None
    hotwords: Annotated[str | None, speech("Words to prompt every window with, before any other text.")] = None
    timestamps: Annotated[bool, speech("Cut the text into timed segments.", "--timestamps/--no-timestamps")] = True
    word_timestamps: Annotated[bool, speech("Time each word, and cues by them.", "--word-timestamps")] = False
    vad_filter: Annotated[bool, speech("Leave out long stretches without a voice.", "--vad-filter")] = False
    clip_timestamps: Annotated[
        str | None, speech("Only these parts: starts and ends in seconds, as 0,30,60,90.", metavar="TIMES")
    ] = None
    batched: Annotated[bool, speech("Cut a recording at its pauses, and decode the parts together.", "--batched")] = (
        False
    )
    condition_on_prev_tokens: Annotated[
        bool | None, speech("Prompt with the earlier text.", "--condition-on-prev-tokens/--no-condition-on-prev-tokens")
    ] = None
    best_of: Annotated[int | None, fallback("Samples at each temperature above 0. By default 1.")] = None
    compression_ratio_threshold: Annotated[float | None, fallback("Sample again above this. By default 2.4.")] = None
    logprob_threshold: Annotated[float | None, fallback("Sample again below this mean. By default -1.")] = None
    no_speech_threshold: Annotated[float | None, fallback("Silence is likely above this. By default 0.6.")] = None

    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return given | {name: typed(name, given[name]) for name in ("prompt", "hotwords") if given.get(name)}

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {name: value for name, value in self.options().items() if value != getattr(SpeechFlags, name)}


@dataclass
class WindowFlags(DecodingFlags):
    """The generation settings, less those that are about a source's text or that the prompt decides."""

    prefix: None = field(default=None, init=False)
    src_lang: None = field(default=None, init=False)
    tgt_lang: None = field(default=None, init=False)
    truncate: None = field(default=None, init=False)
    encoder_repetition_penalty: None = field(default=None, init=False)
    encoder_no_repeat_ngram_size: None = field(default=None, init=False)
    forced_decoder_ids: None = field(default=None, init=False)
    decoder_start_token_id: None = field(default=None, init=False)
    forced_bos_token_id: None = field(default=None, init=False)
    temperature: Annotated[
        str | None, fallback("Those to try in turn. By default 0,0.2,0.4,0.6,0.8,1; 0 turns fallback off.", metavar="T")
    ] = None  # type: ignore[assignment]

    def options(self, also: Sequence[str] = THRESHOLDS) -> dict[str, Any]:
        given = super().options(also)
        try:
            return given | ({"temperature": list(map(float, self.temperature.split(",")))} if self.temperature else {})
        except ValueError as error:
            raise OptionError(f"--temperature takes numbers, as in 0,0.5, not {self.temperature!r}.") from error


def command(
    factories: Factories,
    model: ModelFlags,
    files: Annotated[list[Path], Argument(help="Audio, video or folders. - is standard input.", show_default=False)],
    speech_flags: SpeechFlags,
    decoding: WindowFlags,
    output: Annotated[
        str | None, writing("A file, or a folder/ for one each. By default standard output.", "--output", "-o")
    ] = None,
    format: Annotated[str | None, writing(f"{', '.join(SUFFIXES)}. By default the output's suffix says.")] = None,
    max_line_width: Annotated[int | None, writing("Characters in a line of a subtitle. By default 42.")] = None,
    max_line_count: Annotated[int | None, writing("Lines in a subtitle. By default 2.")] = None,
    resume: Annotated[bool, writing("Continue an interrupted run into the same output.", "--resume")] = False,
    quiet: Annotated[bool, writing("Show only warnings and errors.", "--quiet", "-q")] = False,
    drafter: Annotated[str, speed("auto, none, twin, a trained kind, or a smaller Whisper.")] = "auto",
    guess: Annotated[Path | None, speed("A script or old subtitles, to draft from.")] = None,
    encoding: Annotated[str | None, speed("The encoding of --guess. By default UTF-8, or its BOM's.")] = None,
) -> None:
    """Write down the speech in audio or video files, as text, subtitles or JSON Lines."""
    if quiet:
        log.setLevel(logging.WARNING)
    options, given = speech_flags.options() | {"drafter": drafter}, decoding.options()
    for name in options.keys() & given.keys():
        raise OptionError(f"{flag(name)} is both set and unset. Leave one out.")
    options |= given
    if guess is not None:
        options["guess"] = "\n".join(line.text for line in read_lines(guess.expanduser(), encoding))
    files = [each for file in files for each in _recordings(file.expanduser())]
    style = CueStyle(checked_layout(max_line_width, max_line_count), speech_flags.word_timestamps)
    destinations = choose_destinations(files, output, format, style)
    subtitles = destinations[0].format in SUBTITLES
    if not subtitles and (max_line_width or max_line_count):
        name = "--max-line-width" if max_line_width else "--max-line-count"
        raise OptionError(f"{name} is for subtitles. Add --format srt or vtt, or leave it out.")
    if resume and any(map(is_stream, (*files, destinations[0].path))):
        raise OptionError("--resume needs regular files for the audio and for -o, not pipes or standard streams.")
    if speech_flags.word_timestamps and destinations[0].format == "text":
        raise OptionError("--word-timestamps needs --format jsonl, srt or vtt, since text has no times. Add one.")
    make_folder(output)
    with model.open(factories) as generator:
        if subtitles:
            options = with_word_times(options, session_of(generator).bundle.manifest)
        request, started = speech_request_of(generator, options), time.perf_counter()
        run = resume_key(generator, options | {"format": destinations[0].format, "guess": digest(options.get("guess"))})
        if subtitles:
            run |= {"--max-line-width": style.layout.width, "--max-line-count": style.layout.lines}
            run |= {"--word-timestamps": style.tight}
        show = not quiet and not (destinations[0].path is None and sys.stdout.isatty())  # a bar would garble the text
        stated = [0.0 if is_stream(file) else stated_seconds(file) for file in files]
        with progress("Seconds of audio", round(sum(stated)) or None, show=show) as advance:
            seconds, failed = _work(request, destinations, run, resume, stated, advance)
        if not quiet and seconds:
            took, device = time.perf_counter() - started, f"{generator.precision} on {generator.device}"
            console.print(f"{seconds:,.1f} s of audio in {took:,.1f} s, {device}.", style="dim")
    if len(files) == 1 and failed:
        raise SeqdraftError(failed[0].reason)
    if failed:
        rest = " The others are done." if len(failed) < len(files) else ""
        raise SeqdraftError(f"{len(failed)} of {counted(len(files), 'file')} could not be read.{rest}")
    if damaged := sum(len(destination.damaged) for destination in destinations):
        raise SeqdraftError(f"The transcript is written, but sound was lost from {counted(damaged, 'file')}.")


def _recordings(path: Path) -> list[Path]:
    """A folder stands for its audio and video files, by name. One with such an extension counts even if damaged."""
    if is_stdin(path) or not path.is_dir():
        return [path]
    found, others = list[Path](), list[Path]()
    for file in sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")):
        if not file.name.lower().endswith((*SUFFIXES.values(), ".partial", ".partial.json")):  # an earlier run's
            kind = mimetypes.guess_type(file.name)[0] or ""
            named = kind.startswith(("audio/", "video/")) and "mpegurl" not in kind.lower()
            (found if named or (not kind.startswith("image/") and stated_seconds(file)) else others).append(file)
    if not found:
        raise SeqdraftError(f"{path} has no audio files. Name the folder that holds them.")
    if others:
        log.warning("Left out of %s, as not audio: %s", path, ", ".join(file.name for file in others))
    return found


def _work(
    request: SpeechRequest,
    destinations: Sequence[Destination],
    run: dict[str, Any],
    resume: bool,
    stated: Sequence[float],
    advance: Callable[[int], None],
) -> tuple[float, list[InputError]]:
    """-> the seconds of audio that this run did, and why any file could not be read"""
    by_index = {index: destination for destination in destinations for index in destination.files}
    sounds = [
        sys.stdin.buffer if is_stdin(file) else file
        for destination in destinations
        for file in destination.files.values()
    ]
    everyone, reached = transcribers(request, sounds), [0.0] * len(sounds)
    seconds, failed = 0.0, []

    def reach(index: int, time: float) -> float:
        before, reached[index] = reached[index], time
        advance(round(time) - round(before))
        return time - before

    def waiting() -> Iterator[Transcriber]:
        for destination in destinations:
            stack.callback(destination.close)
            if not destination.open(run, resume):
                for index in destination.files:
                    reach(index, stated[index])
                continue
            for index in destination.files:
                for window in destination.windows[index]:
                    everyone[index].resume_after(window)
                    reach(index, window.reached)
                yield everyone[index]

    with ExitStack() as stack:
        for index, event in stack.enter_context(closing(events(request, waiting()))):
            if event is not None and not isinstance(event, InputError):
                by_index[index].add(index, event)
                seconds += reach(index, event.reached)
                continue
            if event is not None:
                failed.append(event)
                if len(sounds) > 1:
                    log.warning("%s", event.reason)
            by_index[index].end(index, failed=event is not None)
    return seconds, failed
