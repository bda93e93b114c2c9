"""A tokenizer that has no form but transformers' own, with the methods that `Text` calls."""

import threading
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from seqdraft.runtime.text.sentencepieces import Encoding, TokenTable


class TransformersTokenizer(TokenTable):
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
        # Some classes fail on an id that the model has and they do not.
        known = [token for token in ids if self.id_to_token(token) is not None]
        with self._switching:
            return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))
