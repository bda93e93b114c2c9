"""Tokenising the start of a text that may be huge, at a cost that does not grow with the rest."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

COUNTED = 200_000  # characters of a line that are always tokenised, so that an error can give its length
CHUNK = 128  # characters; more than the longest word that WordPiece splits


def encode_start(
    encode: Callable[[str], list[int]], text: str, enough: int, added: Callable[[], Iterable[str]]
) -> tuple[list[int], bool]:
    """The text's ids, or else so many more than `enough` that the cut changes none of those. And which it is.

    `added` gives the tokenizer's added tokens.
    """
    plenty, ids = 2 * enough + 256, encode(text[:COUNTED])
    if len(text) <= COUNTED or len(ids) > plenty:
        return ids, len(text) <= COUNTED
    chunks, start, count = _without_runs(encode, text, added()), "", COUNTED // CHUNK // 4
    while more := "".join(islice(chunks, count)):
        start += more
        count = len(start) // CHUNK // 2 + 1
        if len(ids := encode(start)) > plenty:
            return ids, False
    return ids, True


def _without_runs(encode: Callable[[str], list[int]], text: str, added: Iterable[str]) -> Iterator[str]:
    """The text in chunks, less the middle of each run that gives the same ids however long it is.

    Such runs are of white space, of characters that are removed, or of unknown ones that fuse into one token.
    """
    tokens = re.compile("|".join(map(re.escape, added)) or "(?!)")
    alphabets: dict[tuple[int, ...], set[str]] = {}  # a run's ids -> the characters seen to prolong it
    first = skipped = ""
    ids: list[int] | None = None  # of the chunk `first`, if that starts a run
    for at in range(0, len(text), CHUNK):
        chunk = text[at : at + CHUNK]
        if ids is not None and not tokens.search(text, at - CHUNK // 2, at + CHUNK + CHUNK // 2):
            alphabet = alphabets.setdefault(tuple(ids), set())
            if alphabet.issuperset(chunk):
                skipped = chunk
                continue
            if encode(first + chunk + first) == ids:
                alphabet.update(skipped := chunk)
                continue
        yield skipped + chunk  # a run's last chunk stays, since a token may start in it
        first, skipped = chunk, ""
        if (ids := encode(chunk)) != encode(chunk * 2):
            ids = None
    yield skipped
