"""Noticing that a file is cut off, in the formats where FFmpeg takes whatever is there for the whole."""

import os
import re
from typing import IO

UNKNOWN = 0x7FFF0000  # a program that writes a WAV to a pipe cannot know its size, and states at least this
SLACK = 1024  # bytes of tags, which some encoders count in an MP3's size


def lacks_its_end(file: IO[bytes], format: str) -> bool:
    """`format` is FFmpeg's name for it."""
    size = file.seek(0, os.SEEK_END)

    def read(start: int, count: int) -> bytes:
        file.seek(max(0, start))
        return file.read(count)

    head = read(0, 1 << 16)
    if format == "wav":
        start = head.find(b"data", 12) + 8
        stated = int.from_bytes(head[start - 4 : start], "little")
        return head.startswith(b"RIFF") and start > 8 and size - start + 1 < stated < UNKNOWN
    if format == "mp3":
        start = 10 + sum(byte << 7 * at for at, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0
        # The first frame may hold flags, the number of frames and the number of bytes.
        header = re.search(rb"(?:Xing|Info)\0\0\0[\3\7\13\17].{4}(.{4})", read(start, 64), re.DOTALL)
        return header is not None and size - start + SLACK < int.from_bytes(header[1])
    if format == "ogg":
        tail = read(size - (1 << 17), 1 << 17)
        page = tail[tail.rfind(b"OggS\0") :]
        body = 27 + page[26] if len(page) > 26 else 27
        return len(page) < body + sum(page[27:body])
    return False
