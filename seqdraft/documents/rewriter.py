"""Sending texts through the model a sentence or a chunk at a time, and putting the outputs together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import regex

from seqdraft.documents.notes import BETWEEN_WORDS, IN_PIECES, UNANSWERED, Note
from seqdraft.documents.passage import MARKUP, WORDS, Part, Passage, Role, one_line, role, spelt
from seqdraft.documents.sentences import UNSEEN, chunk_ends, sentence_ends
from seqdraft.documents.standins import Sentence
from seqdraft.errors import InputError, Option, OptionError
from seqdraft.extras import require
from seqdraft.generator import Generator, session_of
from seqdraft.runtime.result import Result

SPLITS = ("sentences", "chunks")
SEEN = dict.fromkeys(WORDS, "X") | dict.fromkeys(MARKUP, UNSEEN)  # by the sentence splitter
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]")
FULL_STOPS = tuple("。！？")  # no space follows them, which a translation needs


class Rewritten(NamedTuple):
    """For one line or passage. Its result has the whole new text, and the tokens of all its sentences."""

    result: Result
    notes: frozenset[Note] = frozenset()


def check_split(split: str | None, options: dict[str, Any]) -> None:
    if split not in (None, *SPLITS):
        raise OptionError(Option("split"), f" is {split!r}. Use {' or '.join(SPLITS)}.")
    for name in ("num_return_sequences", "guess"):
        if options.get(name) not in (None, 1):
            raise OptionError(Option(name), " is for a whole text, but this one is decoded in pieces. Leave it out.")
    require("documents", "Splitting text into sentences", "sentencex")


def reading_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that `Generator.encode` needs to measure a whole source."""
    return {name: options[name] for name in ("prefix", "src_lang", "tgt_lang") if name in options}


class Rewriter:
    """An `InputError` from any method has the index of the line or passage."""

    def __init__(self, generator: Generator, split: str | None, options: dict[str, Any]) -> None:
        self._generator, self._chunks, self._options = generator, split == "chunks", options
        self._reading = reading_options(options)
        self._language = (options.get("src_lang") or "en")[:2]
        self._most = options.get("truncate") or session_of(generator).batch.max_source

    def check(self, item: str | Passage) -> None:
        """Raise now if a sentence is too long."""
        if self._options.get("truncate") is None:
            found = self._cut(item, set()) if isinstance(item, str) else self._sentences(item, set())
            for source in filter(None, (each.strip() if isinstance(each, str) else each.source for each in found)):
                self._generator.encode(source, **self._reading)

    def lines(self, texts: Sequence[str]) -> list[Rewritten]:
        """The splitting alone: the model reads every character."""
        notes: list[set[Note]] = [set() for _ in texts]
        cut = list(map(self._cut, texts, notes))
        jobs = [(index, piece.strip()) for index, pieces in enumerate(cut) for piece in pieces if piece.strip()]
        results, answers = iter(self._generate(jobs)), []
        for pieces, noted in zip(cut, notes, strict=True):
            own = [next(results) for piece in pieces if piece.strip()]
            outputs = (result.text.strip() for result in own)
            new = [piece.replace(piece.strip(), next(outputs), 1) if piece.strip() else piece for piece in pieces]
            answers.append(Rewritten(_combined(_joined(pieces, new), own), frozenset(noted)))
        return answers

    def passages(self, passages: Sequence[Passage]) -> list[Rewritten]:
        """All their sentences are one call. A sentence that comes back without its markup goes again in pieces."""
        notes: list[set[Note]] = [set() for _ in passages]
        results: list[list[Result]] = [[] for _ in passages]
        slots: list[list[Sentence]] = list(map(self._sentences, passages, notes))
        done: dict[Sentence, str] = {}
        while jobs := [(i, each) for i, slot in enumerate(slots) for each in slot if each.source and each not in done]:
            outputs, again = self._generate([(index, each.source) for index, each in jobs]), {}
            for (index, sentence), result in zip(jobs, outputs, strict=True):
                output = one_line(result.text).strip()
                if (text := sentence.restored(output, passages[index].escape) if output else "") is None:
                    again[sentence] = sentence.pieces()
                    notes[index].add(IN_PIECES)
                    continue
                done[sentence] = text or spelt(sentence.parts)
                notes[index].update([] if text else [UNANSWERED])
                results[index].append(result)
            slots = [[piece for each in slot for piece in again.get(each, [each])] for slot in slots]
        answers = []
        for slot, own, noted in zip(slots, results, notes, strict=True):
            old = [spelt(each.parts) for each in slot]
            new = [done.get(each, text) for each, text in zip(slot, old, strict=True)]
            answers.append(Rewritten(_combined(_joined(old, new), own), frozenset(noted)))
        return answers

    def _sentences(self, passage: Passage, notes: set[Note]) -> list[Sentence]:
        sentences = []
        for _, group in groupby(passage.parts, lambda part: role(part) is Role.STOP):
            parts = list(group)
            seen = "".join(part if isinstance(part, str) else SEEN.get(part.role, " ") for part in parts)
            sentences += [Sentence(parts[start:end]) for start, end in self._spans(seen, parts, notes)]
        return sentences

    def _cut(self, text: str, notes: set[Note]) -> list[str]:
        return [text[start:end] for start, end in self._spans(text, None, notes)]

    def _spans(self, text: str, parts: list[Part] | None, notes: set[Note]) -> Iterator[tuple[int, int]]:
        def fits(start: int, end: int) -> bool:
            source = text[start:end].strip() if parts is None else Sentence(parts[start:end]).source
            try:
                return not source or len(self._generator.encode(source, **self._reading)) <= self._most
            except InputError:
                return False

        ends = whole = sentence_ends(text, self._language)
        if self._chunks and not set(ends := list(chunk_ends(text, whole, fits, self._most))) <= set(whole):
            notes.add(BETWEEN_WORDS)
        return pairwise([0, *ends])

    def _generate(self, jobs: list[tuple[int, str]]) -> list[Result]:
        with _renumbered([index for index, _ in jobs]):
            return self._generator.generate([source for _, source in jobs], **self._options | {"warn_unknown": False})


@contextmanager
def _renumbered(indexes: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error.parts, indexes[error.index], limit=error.limit) from error


def _joined(old: Sequence[str], new: Sequence[str]) -> str:
    pieces = list(new)
    for index, (before, after) in enumerate(pairwise(new)):
        if old[index].endswith(FULL_STOPS) and after.strip() and not UNSPACED.match(before[-1:]):
            pieces[index] += " "
    return "".join(pieces)


def _combined(text: str, results: Sequence[Result]) -> Result:
    scored = bool(results) and results[0].logprobs is not None
    return Result(
        text=text,
        token_ids=[token for result in results for token in result.token_ids],
        steps=sum(result.steps for result in results),
        finish_reason=next((result.finish_reason for result in results if result.finish_reason != "stop"), "stop"),
        truncated=any(result.truncated for result in results),
        lossy=any(result.lossy for result in results),
        logprobs=[value for result in results for value in result.logprobs or ()] if scored else None,
        trace=tuple(step for result in results for step in result.trace),
        unknown_source=sum(result.unknown_source for result in results),
        unknown_output=sum(result.unknown_output for result in results),
        restored_source=sum(result.restored_source for result in results),
        restored_output=sum(result.restored_output for result in results),
    )
