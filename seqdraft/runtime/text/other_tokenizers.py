"""Tokenizers that the `tokenizers` library cannot reproduce exactly: Marian's, M2M-100's, ByT5's and unknown ones.

Each class has the few methods of `tokenizers.Tokenizer` that `Text` calls, and uses a `Tokenizer` only as a vocabulary.
"""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tokenizers import Tokenizer


class Encoding(NamedTuple):
    ids: list[int]


class TokenTable(ABC):
    def __init__(self, vocabulary: Tokenizer) -> None:
        self.get_vocab, self.id_to_token = vocabulary.get_vocab, vocabulary.id_to_token
        self.model, self.get_added_tokens_decoder = vocabulary.model, vocabulary.get_added_tokens_decoder

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = False) -> Encoding: ...

    @abstractmethod
    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str: ...


class Pieces(TokenTable):
    """Cuts a text at its added tokens, has a subclass split the text between them, and looks up the pieces' ids."""

    def __init__(self, vocabulary: Tokenizer) -> None:
        super().__init__(vocabulary)
        self._id = vocabulary.token_to_id
        self._unknown: str = vocabulary.model.unk_token
        self._added = {token.content: token for token in vocabulary.get_added_tokens_decoder().values()}
        self._special = {text for text, token in self._added.items() if token.special}
        self._cut = re.compile(f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True)))})")

    @abstractmethod
    def split(self, text: str) -> list[str]: ...

    @abstractmethod
    def join(self, pieces: list[str]) -> str: ...

    def encode(self, text: str, add_special_tokens: bool = False) -> Encoding:
        text.encode()  # half a surrogate pair must raise UnicodeError, which SentencePiece would not
        parts = self._cut.split(text)  # plain text at even places, added tokens at odd ones
        for place in range(1, len(parts), 2):
            token = self._added[parts[place]]
            parts[place - 1] = parts[place - 1].rstrip() if token.lstrip else parts[place - 1]
            parts[place + 1] = parts[place + 1].lstrip() if token.rstrip else parts[place + 1]
        pieces = (
            piece for place, part in enumerate(parts) if part for piece in ([part] if place % 2 else self.split(part))
        )
        unknown = self._id(self._unknown)
        assert unknown is not None  # export adds it to the vocabulary
        return Encoding([unknown if (found := self._id(piece)) is None else found for piece in pieces])

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        pieces = [self.id_to_token(token) for token in ids]
        dropped = self._special if skip_special_tokens else ()
        return self.join([self._unknown if piece is None else piece for piece in pieces if piece not in dropped])


class Bytes(Pieces):
    def split(self, text: str) -> list[str]:
        return list(text.encode().decode("latin-1"))

    def join(self, pieces: list[str]) -> str:
        encoded = (piece.encode("utf-8" if piece in self._added else "latin-1") for piece in pieces)
        return b"".join(encoded).decode(errors="ignore")


class SentencePieces(Pieces):
    """M2M-100's tokenizer. SentencePiece splits the text, and a separate vocabulary gives the pieces' ids."""

    after_special = ""

    def __init__(self, vocabulary: Tokenizer, splitter: Any, joiner: Any) -> None:
        super().__init__(vocabulary)
        self._splitter, self._joiner = splitter, joiner

    def split(self, text: str) -> list[str]:
        return list(self._splitter.encode(text, out_type=str))

    def join(self, pieces: list[str]) -> str:
        return "".join(
            "".join(piece + self.after_special for piece in run) if special else self._joiner.decode_pieces(list(run))
            for special, run in groupby(pieces, self._special.__contains__)
        ).strip()


class MarianPieces(SentencePieces):
    after_special = " "

    def split(self, text: str) -> list[str]:
        end = text.find("<<") + 2 if text.startswith(">>") and "<<" in text else 0  # a code such as >>fra<<
        return [text[:end]] * bool(end) + super().split(text[end:])

    def join(self, pieces: list[str]) -> str:
        # SentencePiece leaves this mark in pieces that its model lacks.
        return super().join(pieces).replace("▁", " ").strip()


class TransformersTokenizer(TokenTable):
    """A tokenizer that only transformers itself can run."""

    _switching = threading.Lock()  # to encode a target, some classes change their own state for a moment

    def __init__(self, vocabulary: Tokenizer, tokenizer: Any, *, target: bool) -> None:
        super().__init__(vocabulary)
        self._tokenizer, self._argument = tokenizer, "text_target" if target else "text"

    def encode(self, text: str, add_special_tokens: bool = False) -> Encoding:
        text.encode()  # half a surrogate pair must raise UnicodeError
        with self._switching:
            return Encoding(
                self._tokenizer(**{self._argument: text}, add_special_tokens=False, verbose=False).input_ids
            )

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        # Some tokenizer classes fail on an id that is in the model's vocabulary but not in their own.
        known = [token for token in ids if self.id_to_token(token) is not None]
        with self._switching:
            return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))
