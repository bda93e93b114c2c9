"""Segments as subtitles that can be read: a long segment becomes several cues, each of a few short lines."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from seqdraft.bundle.manifest import Manifest
from seqdraft.cues import write_cue
from seqdraft.linebreaks import CueLayout, cue_spans, line_spans
from seqdraft.speech.transcript import Segment, Word

SHORTEST = 0.01  # seconds. Players drop a cue that has no length.


def with_word_times(options: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """The options of `transcribe` for subtitles, which need to know when the words inside a segment are spoken."""
    audio = manifest.architecture.audio
    return {**options, "word_timestamps": True} if audio and audio.alignment_heads else dict(options)


class CueWriter:
    """Makes the cues of one file. With `tight`, a segment lasts only from its first word to its last."""

    def __init__(self, layout: CueLayout, *, vtt: bool, tight: bool = False) -> None:
        self._layout, self._vtt, self._tight, self._count = layout, vtt, tight, 0

    def cues(self, segment: Segment, duration: float) -> Iterator[str]:
        """A segment's cues. `duration` is the recording's, since the model may time a segment past the end."""
        if not (text := " ".join(segment.text.split())):
            return
        texts = [text[start:end] for start, end in cue_spans(text, self._layout)]
        for own, (start, end) in zip(texts, self._times(segment, texts, duration), strict=True):
            self._count += 1
            lines = [own[first:last] for first, last in line_spans(own, self._layout.width)]
            yield write_cue(self._count, start, end, lines, vtt=self._vtt)

    def _times(self, segment: Segment, texts: list[str], duration: float) -> list[tuple[float, float]]:
        words, start, end = segment.words or (), segment.start, segment.end
        if self._tight and words and words[0].start < words[-1].end:
            start, end = words[0].start, words[-1].end
        start = min(start, duration)
        end = max(min(end, duration), start + SHORTEST * len(texts))
        cuts = [0, *accumulate(map(_letters, texts))]
        # For each cut whose time is known: when the cue before ends, and when the next starts. Each cue must keep some
        # time.
        known = [(0, start, start)]
        for index, (stop, resume) in enumerate(_word_times(words, cuts[1:-1]), 1):
            last, _, since = known[-1]
            if stop - since >= SHORTEST * (index - last) and end - resume >= SHORTEST * (len(texts) - index):
                known.append((index, stop, resume))
        times: list[tuple[float, float]] = []
        for (first, _, since), (last, until, _) in pairwise([*known, (len(texts), end, end)]):
            # Between the known cuts, each cue's time is in proportion to its letters.
            spare = (until - since - SHORTEST * (last - first)) / (cuts[last] - cuts[first])
            times += pairwise(
                since + SHORTEST * (n - first) + spare * (cuts[n] - cuts[first]) for n in range(first, last + 1)
            )
        return times


def _word_times(words: Sequence[Word], cuts: Sequence[int]) -> Iterator[tuple[float, float]]:
    """The times just before and just after each cut, which is a count of letters. A pause lies between the two."""
    if words:
        edges = pairwise([0, *accumulate(_letters(word.text) for word in words)])
        places = [place for first, last in edges for place in (first + 0.25, last - 0.25)]
        seconds = [time for word in words for time in (word.start, word.end)]
        before, after = (np.interp(np.add(cuts, side), places, seconds).tolist() for side in (-0.25, 0.25))
        yield from zip(before, after, strict=True)


def _letters(text: str) -> int:
    return len("".join(text.split()))
