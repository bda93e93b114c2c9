"""Drafting speech from a known script. The script's words are aligned separately from the timestamps between them."""

from collections.abc import Sequence

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.input import Alignment
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.processors.timestamps import Timestamps
from seqdraft.runtime.row import RowState
from seqdraft.runtime.text.tokenizer import Text

# The chance that the next token is right: for text by how many tokens have just matched, and for a timestamp. The
# speculator calibrates these.
TEXT_CONFIDENCE, TIMESTAMP_CONFIDENCE = (0.4, 0.7, 0.9, 0.97), 0.85


class ScriptDrafter(BaseDrafter):
    """A row's guide is the script from the start of the row's audio window, with any known timestamps."""

    def __init__(self, verifier: ModelRunner, text: Text, times: Timestamps) -> None:
        super().__init__(verifier, text)
        self._times = times

    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        return [self._copy(row, block_size) for row in rows]

    def _copy(self, row: RowState, block_size: int) -> Draft:
        """Align the output's text tokens with the script's, and draft the script from there on, timestamps included."""
        # Ids below `text` are text, ids from `first` on are timestamps, and the ids between are special tokens.
        text, first = self._times.text, self._times.first
        if self not in row.state:
            places = [place for place, token in enumerate(row.guide) if token < text]
            row.state[self] = Alignment(self._text_tokens(row.guide), self.text.starts_word), [-1, *places]
        alignment, places = row.state[self]
        prompt = (row.processors.start, *row.processors.prefix)
        begin = max(place for place, token in enumerate(prompt) if text <= token < first)
        written = row.output[begin:]
        following, _, matched = alignment.follow(written_text := self._text_tokens(written))
        place = min(following, len(places) - 1)
        tokens = row.guide[places[place] + 1 :]
        # `first - 1` is <|notimestamps|>. With timestamps, a segment must open with one before any text, and no
        # timestamp may be earlier than the last. So between segments, draft exactly one opening timestamp.
        if prompt[begin] != first - 1 and (not written or written[-1] >= first):
            known = len(tokens) - len(rest := row.guide[places[place + 1] :] if place + 1 < len(places) else ())
            opening = tokens[known - 1] if known else first
            is_open = len(written) == 1 or (len(written) > 1 and written[-2] >= first)
            tokens = rest if is_open else (max((opening, *written[-1:])), *rest)
        matched = len(TEXT_CONFIDENCE) if matched == len(written_text) else matched
        confidence = [
            TEXT_CONFIDENCE[min(matched + at, len(TEXT_CONFIDENCE) - 1)] if token < text else TIMESTAMP_CONFIDENCE
            for at, token in enumerate(tokens[:block_size])
        ]
        return Draft(tokens[:block_size], confidence)

    def _text_tokens(self, tokens: Ids) -> Ids:
        return tuple([token for token in tokens if token < self._times.text])
