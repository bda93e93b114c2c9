"""Sending texts through the model a sentence or a chunk at a time, and putting the outputs together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from seqdraft.documents.glossary import Glossary
from seqdraft.documents.languages import languages
from seqdraft.documents.markup import nested
from seqdraft.documents.notes import BETWEEN_WORDS, IN_PIECES, LOOP_KEPT, LOOPED, UNANSWERED, Note
from seqdraft.documents.passage import MARKUP, WORDS, Part, Passage, Role, resolved, role
from seqdraft.documents.sentences import UNSEEN, chunk_ends, sentence_ends
from seqdraft.documents.spacing import joined
from seqdraft.documents.standins import PlainText, Sentence
from seqdraft.errors import InputError, Option, OptionError
from seqdraft.extras import require
from seqdraft.runtime.request.inputs import Reader
from seqdraft.runtime.result import Result
from seqdraft.runtime.session import Session

SPLITS = ("sentences", "chunks")
SEEN = dict.fromkeys(WORDS, "X") | dict.fromkeys((*MARKUP, Role.TIME), UNSEEN)  # by the sentence splitter
STRETCH = 12  # characters. Prose seldom repeats so many, and a loop does nothing else.

Piece = Sentence | PlainText
Generate = Callable[..., list[Result]]  # `Generator.generate`, or a caller's own that can be cancelled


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
    require("documents", "A document, a glossary or a split", "sentencex", "langcodes", "babel")


class Rewriter:
    """An `InputError` from any method has the index of the line or passage.

    `options` are the model's share of those given, and `target` is the tag of the output's language, if that is known.
    """

    def __init__(
        self,
        session: Session,
        generate: Generate,
        split: str | None,
        options: dict[str, Any],
        glossary: Glossary | None = None,
    ) -> None:
        check_split(split, options)
        self._language, self.target, self.options = languages(session, options)
        self._call, self._split, self._glossary = generate, split, glossary
        reader = partial(Reader, session.text, session.bundle.manifest, session.batch.max_source)
        prefix, truncate, *codes = map(self.options.get, ("prefix", "truncate", "src_lang", "tgt_lang"))
        self._whole, self._truncating = reader(prefix, None, *codes), reader(prefix, truncate, *codes)
        self._most = options.get("truncate") or session.batch.max_source

    def source_tokens(self, sources: Iterable[str]) -> int:
        """How many the model reads of these."""
        return sum(len(self._truncating.source(source, 0).ids) for source in sources)

    def check(self, item: str | Passage) -> None:
        """Raise now if a sentence is too long."""
        if self.options.get("truncate") is not None:
            return
        passage, cut = (item, self._sentences) if isinstance(item, Passage) else (Passage(0, "", item), self._pieces)
        for source in (each.source for inner in nested(passage) for each in cut(*inner, set()) if each.source):
            self._whole.source(source, 0)

    def lines(self, texts: Sequence[str]) -> list[Rewritten]:
        """The splitting alone, if any: the model reads all but the glossary's terms, and all that it writes is kept."""
        return self._rewrite([Passage(0, "", text) for text in texts], self._pieces, keep_loops=True)

    def passages(self, passages: Sequence[Passage]) -> list[Rewritten]:
        return self._rewrite(passages, self._sentences, keep_loops=False)

    def _rewrite(
        self, passages: Sequence[Passage], cut: Callable[..., Sequence[Piece]], keep_loops: bool
    ) -> list[Rewritten]:
        """All their sentences are one call. A sentence that comes back without its markup goes again in pieces."""
        notes: list[set[Note]] = [set() for _ in passages]
        results: list[list[Result]] = [[] for _ in passages]
        owners, escapes, sentences = {}, {}, {}
        for index, outermost in enumerate(passages):
            for passage, escape in nested(outermost):  # an inner passage comes before its owner, whose text includes it
                notes[index] |= passage.notes
                owners[passage], escapes[passage], sentences[passage] = (
                    index,
                    escape,
                    cut(passage, escape, notes[index]),
                )
        done: dict[Piece, Sequence[Part]] = {}
        while jobs := [(at, each) for at in owners for each in sentences[at] if each.source and each not in done]:
            outputs = self._generate([(owners[at], each.source) for at, each in jobs], notes, keep_loops)
            again: dict[Piece, Sequence[Piece]] = {}
            for (passage, sentence), result in zip(jobs, outputs, strict=True):
                if (parts := sentence.restored(result.text.strip(), escapes[passage])) is None:
                    assert isinstance(sentence, Sentence)
                    again[sentence] = sentence.pieces()
                    notes[owners[passage]].add(IN_PIECES)
                else:
                    done[sentence] = parts
                    results[owners[passage]].append(result)
            sentences = {at: [piece for each in sentences[at] for piece in again.get(each, [each])] for at in owners}
        texts: dict[Passage, str] = {}
        for passage, own in sentences.items():
            new = [resolved(done.get(each, each.parts), texts) for each in own]
            texts[passage] = passage.layout(joined([each.parts for each in own], new))
        return [
            Rewritten(combined(texts[passage], own), frozenset(noted))
            for passage, own, noted in zip(passages, results, notes, strict=True)
        ]

    def _sentences(self, passage: Passage, escape: Callable[[str], str], notes: set[Note]) -> list[Sentence]:
        return self._split_up(self._with_terms(passage, escape), notes)

    def _pieces(self, line: Passage, escape: Callable[[str], str], notes: set[Note]) -> Sequence[Piece]:
        if (parts := self._with_terms(line, escape)) is not line.parts:
            return self._split_up(parts, notes) if self._split else [Sentence(parts)]
        text = line.text
        spans = self._spans(text, None, notes) if self._split else [(0, len(text))]
        return [PlainText(text[start:end]) for start, end in spans]

    def _with_terms(self, passage: Passage, escape: Callable[[str], str]) -> Sequence[Part]:
        return self._glossary.marked(passage.parts, escape) if self._glossary else passage.parts

    def _split_up(self, whole: Sequence[Part], notes: set[Note]) -> list[Sentence]:
        sentences = []
        for _, group in groupby(whole, lambda part: role(part) is Role.STOP):
            parts = list(group)
            seen = "".join(part if isinstance(part, str) else SEEN.get(part.role, " ") for part in parts)
            sentences += [Sentence(parts[start:end]) for start, end in self._spans(seen, parts, notes)]
        return sentences

    def _spans(self, text: str, parts: list[Part] | None, notes: set[Note]) -> Iterator[tuple[int, int]]:
        def fits(start: int, end: int) -> bool:
            source = text[start:end].strip() if parts is None else Sentence(parts[start:end]).source
            try:
                return not source or len(self._whole.source(source, 0).ids) <= self._most
            except InputError:
                return False

        ends = whole = sentence_ends(text, self._language)
        if self._split == "chunks" and not set(ends := list(chunk_ends(text, whole, fits, self._most))) <= set(whole):
            notes.add(BETWEEN_WORDS)
        return pairwise([0, *ends])

    def _generate(self, jobs: list[tuple[int, str]], notes: Sequence[set[Note]], keep_loops: bool) -> list[Result]:
        """Each job is an index into `notes` and a source. Where the model fails, the result's text is that source."""
        if not (sources := [source for _, source in jobs]):
            return []
        with _renumbered([index for index, _ in jobs]):
            results = self._call(sources, **self.options | {"warn_unknown": False})
        for place, ((index, source), result) in enumerate(zip(jobs, results, strict=True)):
            if (loops := _loops(source, result.text)) and keep_loops:
                notes[index].add(LOOP_KEPT)
            elif loops or not result.text.strip():
                notes[index].add(LOOPED if loops else UNANSWERED)
                results[place] = replace(result, text=source, finish_reason="stop", unknown_output=0, restored_output=0)
        return results


def _loops(source: str, output: str) -> bool:
    """Whether an output has outgrown its source, and mostly repeats itself, as the source does not."""

    def repeated(text: str) -> int:
        stretches = [text[start : start + STRETCH] for start in range(len(text) - STRETCH + 1)]
        return len(stretches) - len(set(stretches))

    return len(output) > 1.5 * len(source) and repeated(output) > max(len(output) / 2, 2 * repeated(source) + STRETCH)


@contextmanager
def _renumbered(indexes: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error.parts, indexes[error.index], limit=error.limit) from error


def combined(text: str, results: Sequence[Result]) -> Result:
    scored = any(result.logprobs is not None for result in results)
    return Result(
        text=text,
        token_ids=[token for result in results for token in result.token_ids],
        steps=sum(result.steps for result in results),
        finish_reason=next((result.finish_reason for result in results if result.finish_reason != "stop"), "stop"),
        truncated=any(result.truncated for result in results),
        lossy=any(result.lossy for result in results),
        logprobs=[value for result in results for value in result.logprobs or ()] if scored else None,
        score=results[0].score if len(results) == 1 else None,
        trace=tuple(step for result in results for step in result.trace),
        unknown_source=sum(result.unknown_source for result in results),
        unknown_output=sum(result.unknown_output for result in results),
        restored_source=sum(result.restored_source for result in results),
        restored_output=sum(result.restored_output for result in results),
    )
