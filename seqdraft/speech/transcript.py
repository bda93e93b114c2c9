"""What transcribing returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seqdraft.runtime.result import Step


class Stretch(NamedTuple):
    """Sound that could not be read, in seconds into the recording."""

    start: float
    end: float | None  # None where the file is cut off, and does not say how long it was


@dataclass(frozen=True)
class Word:
    start: float  # seconds into the recording
    end: float
    text: str  # with its leading space and its punctuation
    probability: float  # the mean of its tokens' probabilities


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A stretch of speech between two of the model's times."""

    start: float  # seconds into the recording
    end: float
    text: str  # with the space before it, so that segments join
    token_ids: list[int]  # with its timestamp tokens
    language: str | None = None  # the code of the language spoken
    words: tuple[Word, ...] | None = None  # with word_timestamps=True
    logprobs: list[float] | None = None  # of each token under the model, with logprobs=True
    # These four fields describe the whole window that the segment came from.
    temperature: float = 0.0  # above 0, the window was sampled
    avg_logprob: float | None = None  # None where no test needed it
    no_speech_prob: float = 0.0
    compression_ratio: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Window:
    """Everything that one window of audio produced. Transcribing can resume from a list of windows."""

    segments: tuple[Segment, ...]
    language: str | None
    language_probability: float | None = None
    passage: int = 0
    next_frame: int  # in that passage
    reached: float  # seconds of the recording that are done
    duration: float  # the recording's length in seconds
    lost: tuple[Stretch, ...] = ()  # in the whole recording
    steps: int = 0
    trusted: bool = True  # the window's text may prompt the next window
    lossy: bool = False
    trace: tuple[Step, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """The output for one recording."""

    text: str
    language: str | None  # the code of the first language spoken. None if it was to be detected, and nothing was heard
    language_probability: float | None = None  # 1 if the language was not detected but given
    segments: tuple[Segment, ...]
    duration: float  # seconds
    steps: int  # verifier calls that this recording took part in
    lost: tuple[Stretch, ...] = ()  # the stretches of a damaged or truncated file that could not be read
    lossy: bool = False  # a relaxed acceptance rule was on, so this may not be the model's own output
    trace: tuple[Step, ...] = ()  # with trace=True
    error: str | None = None  # why this one of a list of recordings could not be read

    @property
    def token_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.token_ids]


def whole_transcript(windows: Sequence[Window]) -> Transcript:
    """Join all the windows of one recording into its transcript."""
    segments = tuple(segment for window in windows for segment in window.segments)
    first = next((window for window in windows if window.segments), windows[-1])
    return Transcript(
        text="".join(segment.text for segment in segments).strip(),
        language=first.language,
        language_probability=first.language_probability,
        lost=windows[-1].lost,
        segments=segments,
        duration=windows[-1].duration,
        steps=sum(window.steps for window in windows),
        lossy=any(window.lossy for window in windows),
        trace=tuple(step for window in windows for step in window.trace),
    )
