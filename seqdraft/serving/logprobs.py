"""Log-probabilities in OpenAI's two forms, with each token's text and its likeliest alternatives."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.processors.logarithms import log_softmax
from seqdraft.runtime.text.tokenizer import Text

CONTEXT = 8  # tokens that can decide the next one's text: its leading space, or the first bytes of its character

Scored = tuple[str, float]


class Logprobs:
    """One request's. The search tells it the scores at each place, if alternatives are wanted."""

    def __init__(self, text: Text, alternatives: int, chat: bool) -> None:
        self._text, self._count, self._chat = text, alternatives, chat
        self._best: dict[int, list[tuple[int, float]]] = {}  # by a hash, so that memory is linear in the output

    def observe(self, index: int, output: Ids, scores: np.ndarray) -> None:
        """`scores` [vocabulary] are the model's own, after this output for the prompt with this index."""
        logprobs = log_softmax(scores.astype(np.float64))
        count = min(self._count, len(scores))
        ids = np.argpartition(-logprobs, count - 1)[:count]
        ids = ids[np.argsort(-logprobs[ids])]
        self._best[hash((index, output))] = list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))

    def report(self, index: int, output: Ids, logprobs: Sequence[float], offset: int) -> dict[str, Any]:
        """For the last tokens of `output`, as many as there are `logprobs`. Their text starts at `offset`."""
        chosen: list[Scored] = []
        others: list[list[Scored]] = []
        for place, logprob in enumerate(logprobs, len(output) - len(logprobs)):
            before, own = output[:place], (output[place], logprob)
            best = self._best.get(hash((index, before)), [own][: self._count])  # a forced token has no rivals
            texts = {token: self._token_text(before[-CONTEXT:], token) for token, _ in (own, *best)}
            # The chosen tokens join to the text. A special token among the others is better known by its name.
            texts |= {
                token: self._text.decode_with_specials((token,))
                for token, _ in best
                if not texts[token] and token != own[0]
            }
            chosen.append((texts[own[0]], logprob))
            others.append([(texts[token], value) for token, value in best])
        pairs = list(zip(chosen, others, strict=True))
        if self._chat:
            return {"content": [_entry(own) | {"top_logprobs": list(map(_entry, best))} for own, best in pairs]}
        return {
            "tokens": [text for text, _ in chosen],
            "token_logprobs": list(logprobs),
            "top_logprobs": [dict([*reversed(best), own]) for own, best in pairs],  # two tokens may have one text
            "text_offset": list(accumulate((len(text) for text, _ in chosen), initial=offset))[:-1],
        }

    def _token_text(self, before: Ids, token: int) -> str:
        old, new = (self._text.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}") for ids in (before, (*before, token)))
        while not new.startswith(old):
            old = old[:-1]
        return new[len(old) :]


def _entry(scored: Scored) -> dict[str, Any]:
    return {"token": scored[0], "logprob": scored[1], "bytes": list(scored[0].encode())}
