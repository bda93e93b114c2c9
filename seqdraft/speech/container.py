"""Opening a file with FFmpeg, and what its header says of how much sound there should be."""

import os
from typing import IO, Any

# Formats whose length is in the file. For the rest, FFmpeg may estimate it from the file's size.
STATED = ("mov", "matroska", "flac", "aiff", "au", "flv", "ogg")
# Some formats state a length, but FFmpeg gives its own estimate where the file's size disagrees. So FFmpeg is shown
# another size, either too small for an estimate or larger than any WAV. A program that writes a WAV to a pipe states at
# least this size.
LARGEST_WAV = 0x7FFF0000
SHOWN_SIZE = {"mp3": 1, "avi": 0, "asf": 0, "wav": LARGEST_WAV}
TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")  # players skip these tags between and after frames


class Unusable(Exception):
    """An error about some audio, whose message is worded to follow the audio's name."""


class _Sized:
    """A file that claims to have another size."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.read, self.tell, self._file, self._size = file.read, file.tell, file, size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._size + offset if whence == os.SEEK_END else self._file.seek(offset, whence)


def opened(file: Any, **options: str) -> Any:
    """FFmpeg is given an open file and no protocol, so that neither a name nor a playlist makes it fetch more."""
    import av

    file.seek(0)
    # Before version 19, which needs Python 3.12, PyAV by default refuses tags that are not UTF-8.
    tags: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(file, "r", container_options={"protocol_whitelist": "none", **options}, **tags)


def format_of(container: Any) -> str:
    return str(container.format.name.split(",")[0])


def stated_length(file: IO[bytes], container: Any) -> float:
    """The length in seconds that the file states, or 0 if it states none."""
    if (size := SHOWN_SIZE.get(format_of(container))) is None:
        return (container.duration or 0) / 1e6 if format_of(container) in STATED else 0
    lengths = set()
    for shown in (size, size + size // 65536):  # an estimate changes with the size, and a stated length does not
        with opened(_Sized(file, shown)) as again:
            lengths.add(again.duration or 0)
    return lengths.pop() / 1e6 if len(lengths) == 1 else 0


def wav_goes_on(file: IO[bytes], container: Any) -> bool:
    """Whether a WAV has more samples than its header counts, as when a recorder did not update the header."""
    end = max((packet.pos + packet.size for packet in container.demux() if packet.pos is not None), default=0)
    after = read_at(file, end, 16)
    after = after[end % 2 :] if after[:1] == b"\0" else after  # chunks start at even places
    named = len(after) >= 8 and all(32 <= byte < 127 for byte in after[:4])
    is_chunk = named and int.from_bytes(after[4:8], "little") <= file.seek(0, os.SEEK_END)
    return bool(after) and not is_chunk and not after.startswith(TAGS)


def ogg_is_cut(file: IO[bytes], page: int) -> bool:
    """Whether an Ogg file is truncated. `page` is the offset at which FFmpeg found the last packet.

    An Ogg file states no length, and FFmpeg silently drops a partial page.
    """
    size = file.seek(0, os.SEEK_END)
    while (header := read_at(file, page, 27 + 255)) and b"OggS".startswith(header[:4]):
        segments = header[26] if len(header) > 26 else 0
        page += 27 + segments + sum(header[27 : 27 + segments])
    return page > size


def find(file: IO[bytes], part: bytes, start: int) -> int | None:
    """The first offset of the bytes `part` in the file, from `start` on."""
    reach = 0
    while len(found := read_at(file, start, reach + len(part))) >= len(part):
        if part in found:
            return start + found.index(part)
        start, reach = start + reach + 1, 1 << 16
    return None


def read_at(file: IO[bytes], start: int, count: int) -> bytes:
    """Read some bytes and restore the file's position, since FFmpeg may be reading the file."""
    before = file.tell()
    file.seek(start)
    found = file.read(count)
    file.seek(before)
    return found
