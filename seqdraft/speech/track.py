"""A file's main audio track, played by the container's clock, with a note of each stretch that cannot be read."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, pairwise
from statistics import median
from typing import IO, Any, NamedTuple

from seqdraft.speech.container import (
    TAGS,
    Unusable,
    find,
    format_of,
    ogg_is_cut,
    opened,
    read_at,
    stated_length,
    wav_goes_on,
)
from seqdraft.speech.transcript import Stretch

# These lengths are in seconds.
JITTER = 0.1  # timestamps may wander by this much
SHORTFALL = 0.25  # a whole file may miss the length that it states by this much
OVERLAP = 0.5  # a clock that steps back further has started again
LATEST_START, LONGEST_GAP = 600, 3600  # a later start or a longer gap means another clock, and not a pause
NEARBY = 2  # a gap may show this long after the damage that made it

CLOCKLESS = ("mp3", "aac", "ac3", "eac3", "dts")  # bare frames, which FFmpeg times by counting them
FRAMING = 300  # bytes between two packets that a container may need for itself
MAX_ERRORS = 64  # after this many errors without progress, the rest of a file is given up


class DecodedFrame(NamedTuple):
    frame: Any
    failed: bool  # a packet since the previous frame could not be decoded
    skipped: int  # the bytes since the previous frame that gave no sound

    @property
    def seconds(self) -> float:
        return float(self.frame.samples / self.frame.sample_rate)


class Track:
    def __init__(self, file: IO[bytes], lost: list[Stretch]) -> None:
        self._file, self._lost, self._size = file, lost, file.seek(0, os.SEEK_END)
        with opened(file) as container:
            if not container.streams.audio:
                raise Unusable("has no audio track. Give a recording, or a video with sound.")
            self._format = format_of(container)
            self._options = {"ignore_length": "1"} if self._format == "wav" and wav_goes_on(file, container) else {}
            self._stated = stated_length(file, container)
        self._played = self._heard = 0.0  # the seconds played so far, and how many of them were decoded sound
        self._reached = 0.0  # the latest time in any track
        self._used = 0  # the bytes of the packets that were put to use
        # File offsets: of the latest used packet that stated one, and of the end of the last.
        self._place = self._end = 0
        # Whether any packet has failed since the latest frame, and the seconds of such packets.
        self._failed, self._undecoded = False, 0.0

    def play(self) -> Iterator[Any]:
        """Yield each frame, and between frames each silence, as its seconds."""
        with opened(self._file, **self._options) as container:
            stream = container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise Unusable(
                    "is cut off, or in a codec that FFmpeg cannot decode. Copy it again, or convert it to FLAC."
                )
            decoded = self._decoded(container, stream)
            if self._format in CLOCKLESS:
                yield from self._by_bytes(decoded)
            else:
                yield from self._by_clock(decoded, (container.start_time or 0) / 1e6)
        self._check_end()

    def _by_clock(self, decoded: Iterator[DecodedFrame], origin: float) -> Iterator[Any]:
        """`origin` is the clock's time at the start of the recording."""
        due, skips = None, deque[tuple[float, int]]()
        for this, following in pairwise(chain(decoded, [None])):
            assert this is not None
            time = this.frame.time if this.frame.time is not None else origin if due is None else due
            if due is not None and following is not None and following.frame.time is not None:
                # The median ignores a single wild timestamp.
                time = median((due, time, following.frame.time - this.seconds))
            step = time - (origin if due is None else due)
            if not -OVERLAP < step < (LATEST_START if due is None else LONGEST_GAP):
                origin += step
            due, gap = time + this.seconds, time - origin - self._played
            skips.append((self._heard, this.skipped))
            while skips[0][0] < self._heard - NEARBY:
                skips.popleft()
            # Nothing was recorded in a gap that has no bytes of its own, so nothing is lost. FLAC has no such gaps.
            damaged = (this.failed and (self._heard > 0 or gap > SHORTFALL)) or self._format == "flac"
            if step > this.seconds / 2 and not damaged and self._heard:
                damaged = max(count for _, count in skips) > max(FRAMING, 0.1 * gap * self._used / self._heard)
            if gap > (0.005 if damaged else JITTER):
                yield self._pause(gap, lost=damaged)
                skips.clear()
            if gap > -OVERLAP:  # otherwise the sound has slowly run ahead of the clock
                yield self._sound(this)

    def _by_bytes(self, decoded: Iterator[DecodedFrame]) -> Iterator[Any]:
        """Time a track that has no clock. Bytes that gave no sound are assumed to have the track's usual bit rate."""
        for this in decoded:
            if this.skipped and self._heard:
                yield self._pause(this.skipped * self._heard / self._used, lost=True)
            yield self._sound(this)

    def _decoded(self, container: Any, stream: Any) -> Iterator[DecodedFrame]:
        import av

        skipped = 0
        for packet in self._packets(container):
            if packet.pts is not None:  # every track counts towards the length that the file states
                self._reached = max(self._reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            try:
                frames = packet.decode() if packet.stream.index == stream.index else []
            except av.FFmpegError:
                self._failed = True
                self._undecoded += float((packet.duration or 0) * packet.time_base) * (self._format not in CLOCKLESS)
                continue
            if packet.stream.type == "video" and self._format in CLOCKLESS:  # cover art from the tags
                continue
            # In bare AAC, FFmpeg's offsets do not count the bytes that it skipped.
            place = find(self._file, bytes(packet), self._end) if self._format == "aac" else packet.pos
            if place is not None and place > self._place:
                if self._used and place > self._end and not self._at_tags():
                    skipped += place - self._end
                self._place = self._end = place
            self._end += packet.size
            for frame in frames:
                yield DecodedFrame(frame, self._failed, skipped)
                self._failed, self._undecoded, skipped = False, 0.0, 0
            self._used += packet.size

    def _packets(self, container: Any) -> Iterator[Any]:
        """After an error, FFmpeg looks further on for the next packet."""
        import av

        errors = Counter[int]()  # by file offset, since FFmpeg reads a buffer at a time
        while errors[self._file.tell()] < MAX_ERRORS:
            try:
                yield from container.demux()
                return
            except av.FFmpegError:
                self._failed = True
                errors[self._file.tell()] += 1

    def _sound(self, decoded: DecodedFrame) -> Any:
        self._played += decoded.seconds
        self._heard += decoded.seconds
        return decoded.frame

    def _pause(self, seconds: float, *, lost: bool) -> float:
        if lost:
            self._lose(self._played + seconds)
        self._played += seconds
        return seconds

    def _lose(self, end: float | None) -> None:
        """Record a loss from here to `end`. Two losses with only a few frames between them are merged."""
        joins = self._lost and self._played - (self._lost[-1].end or 0) < SHORTFALL
        start = self._lost.pop().start if joins else round(self._played, 3)
        self._lost.append(Stretch(start, end and round(end, 3)))

    def _check_end(self) -> None:
        if not self._heard:
            if self._failed or self._stated:
                raise Unusable("is not audio, or is cut off or damaged. Check that it plays, or copy it again.")
            return
        unread = (self._size - self._end) * self._heard / self._used  # seconds
        if self._stated > max(self._reached, self._played) + SHORTFALL:
            self._lose(self._stated)
        elif self._format == "ogg" and ogg_is_cut(self._file, self._place):
            self._lose(None)
        elif self._undecoded > SHORTFALL:
            self._lose(self._played + self._undecoded)
        elif self._format in (*CLOCKLESS, "matroska") and not self._stated and unread > 1 and not self._at_tags():
            self._lose(None)

    def _at_tags(self) -> bool:
        return read_at(self._file, self._end, 16).startswith(TAGS)
