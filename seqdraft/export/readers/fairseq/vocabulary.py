"""Reading fairseq's dictionaries, and the BPE codes that go with them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seqdraft.errors import SeqdraftError

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")  # the ids before a dictionary's first line
BOS, PAD, EOS, UNK = range(len(SPECIALS))
WORD_END = "</w>"

_ENTRY = re.compile(r"(.+) [+-]?\d+( #fairseq:overwrite)?")
_MERGE = re.compile(r"([^ ]+) ([^ ]+)( \d+)?")  # fastBPE adds a count


class Codes(NamedTuple):
    merges: list[tuple[str, str]]  # in order of priority
    loose_end: bool  # the word's end starts as a symbol of its own (subword-nmt's format 0.1)


def read_dictionary(path: Path) -> list[str]:
    """Every id's symbol."""
    symbols, seen = list(SPECIALS), set(SPECIALS)
    for number, line in _lines(path):
        if not (entry := _ENTRY.fullmatch(line)):
            raise _bad_line(path, number, line, "a symbol, a space and a count", "dictionary")
        if entry[1] in seen and not entry[2]:
            raise SeqdraftError(
                f"Line {number} of {path} repeats the symbol {entry[1][:60]!r}, which fairseq does not allow. "
                "Give the dictionary as fairseq-preprocess wrote it."
            )
        symbols.append(entry[1])
        seen.add(entry[1])
    return symbols


def read_codes(path: Path) -> Codes:
    """The merges of subword-nmt, fastBPE or GPT-2."""
    merges, version = [], None
    for number, line in _lines(path):
        if number == 1 and line.startswith("#version:"):
            if (version := line.removeprefix("#version:").strip()[:3]) not in ("0.1", "0.2"):
                raise _bad_line(path, number, line, "version 0.1 or 0.2", "BPE codes")
        elif merge := _MERGE.fullmatch(line.lstrip(" ")):
            merges.append((merge[1], merge[2]))
        else:
            raise _bad_line(path, number, line, "two symbols with a space between them", "BPE codes")
    if not merges:
        raise SeqdraftError(f"{path} has no merges. Give the BPE codes that the model was trained with.")
    return Codes(merges, version == "0.1" if version else any(right == WORD_END for _, right in merges))


def read_gpt2_pieces(path: Path) -> dict[str, str]:
    """From encoder.json: each piece by its GPT-2 id, which is how BART's dictionary spells it."""
    try:
        ids = json.loads(_text(path))
        if not isinstance(ids, dict) or not all(type(number) is int for number in ids.values()):
            raise ValueError("it does not map pieces to ids")
        "".join(ids).encode()  # JSON can spell half a character
    except (ValueError, RecursionError) as error:
        raise SeqdraftError(f"{path} cannot be read: {error}. Download GPT-2's encoder.json again.") from error
    return {str(number): piece for piece, number in ids.items()}


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SeqdraftError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise SeqdraftError(f"{path} is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Not `splitlines`, which also breaks at characters that can be symbols."""
    text = _text(path).rstrip(" \t\n")
    return enumerate((line.rstrip(" \t") for line in text.split("\n") if text), 1)


def _bad_line(path: Path, number: int, line: str, expected: str, kind: str) -> SeqdraftError:
    return SeqdraftError(
        f"Line {number} of {path} is {line[:60]!r}, not {expected}. Give the {kind} that the model was trained with."
    )
