"""What the generation settings say about each position of one output: forced, banned or penalised."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.request.options import Settings, as_tuple

Ids = tuple[int, ...]


def shared_length(first: Ids, second: Ids) -> int:
    """How many tokens two sequences start with in common. Quickest where they part near the end."""
    same = min(len(first), len(second))
    while first[:same] != second[:same]:
        same -= 1
    return same


class Edits(NamedTuple):
    """How the scores change at one position: `score + bias`, then times the penalty if negative, or else over it."""

    banned: Collection[int]
    changed: Mapping[int, tuple[float, float]]  # id -> its bias and its penalty; none is banned


class Rules:
    """transformers' logits processors, as facts that the host can work out before a block is verified."""

    def __init__(self, settings: Settings, capacity: int, source: Ids, prefix: Ids = ()) -> None:
        """`prefix` is the forced start of the output. New tokens are counted from its end."""
        lengths, constraints = settings.lengths, settings.constraints
        assert constraints.decoder_start_token_id is not None
        self.start = constraints.decoder_start_token_id
        self.ends = frozenset(as_tuple(constraints.eos_token_id))
        self.penalty = constraints.repetition_penalty
        self.prefix = prefix
        self.on_host = False  # some rule needs every score, so `edits_after` cannot say it all
        if lengths.max_new_tokens:
            self.limit = min(capacity, len(prefix) + lengths.max_new_tokens)
        else:
            self.limit = min(capacity, max(len(prefix) + 1, (lengths.max_length or capacity + 1) - 1))
        stated = lengths.min_new_tokens
        self._minimum = lengths.min_length - 1 if stated is None else len(prefix) + stated

        # By place in the output. Later entries win, in the order of transformers' processors.
        self.forced: dict[int, int] = dict(enumerate(as_tuple(constraints.forced_bos_token_id)))
        self._begin = len(prefix) or len(self.forced)
        if last := as_tuple(constraints.forced_eos_token_id):
            self.forced[self.limit - 1] = min(last)
        self.forced.update(enumerate(prefix))

        words = [word for word in constraints.bad_words_ids if len(word) > 1 or word[0] not in self.ends]
        self._always = {*constraints.suppress_tokens, *(word[0] for word in words if len(word) == 1)}
        self._at_begin = constraints.begin_suppress_tokens
        self._ngram = constraints.no_repeat_ngram_size
        if size := constraints.encoder_no_repeat_ngram_size:
            words += [source[index : index + size] for index in range(len(source) - size + 1)]
        self._after: dict[Ids, list[int]] = {}
        for word in words:
            self._after.setdefault(word[:-1], []).append(word[-1])
        self._contexts = {len(context) for context in self._after}
        self._always_edits = bool(self._always or self._at_begin or self._ngram or words or self.penalty != 1)

    def edits(self, index: int) -> bool:
        """Whether the scores may need changing at this place in the output, or at any later one."""
        return self._always_edits or index < self._minimum

    def most_edits(self) -> int:
        """No position has more tokens banned or penalised than this."""
        after = max(map(len, self._after.values()), default=0) * len(self._contexts)
        repeated = self.limit if self._ngram or self.penalty != 1 else 0
        return len(self._always) + len(self._at_begin) + len(self.ends) + after + repeated

    def banned(self, output: Ids) -> set[int]:
        """The tokens that may not follow `output`."""
        banned, sequence = set(self._always), (self.start, *output)
        if len(output) < self._minimum:
            banned |= self.ends
        if len(output) == self._begin:
            banned.update(self._at_begin)
        for size in self._contexts:
            if size <= len(sequence):
                banned.update(self._after.get(sequence[len(sequence) - size :], ()))
        if self._ngram == 1:
            banned.update(sequence)
        elif (size := self._ngram - 1) > 0:
            context, last = sequence[-size:], sequence[-1]
            ends = (end for end in range(size, len(sequence)) if sequence[end - 1] == last)
            banned.update(sequence[end] for end in ends if sequence[end - size : end] == context)
        return banned

    def penalised(self, output: Ids) -> set[int]:
        return {self.start, *output} if self.penalty != 1 else set()

    def edits_after(self, output: Ids) -> Edits | None:
        if not self.edits(len(output)):
            return None
        banned = self.banned(output)
        changed = dict.fromkeys(self.penalised(output) - banned, (0.0, self.penalty))
        return Edits(banned, changed) if banned or changed else None

    def process(self, output: Ids, scores: np.ndarray) -> np.ndarray:
        """Every rule but the forced tokens, applied on the host to a copy of `scores` [vocabulary]."""
        scores = scores.copy()
        if seen := list(self.penalised(output)):
            scores[seen] *= np.where(scores[seen] < 0, self.penalty, 1 / self.penalty)
        scores[list(self.banned(output))] = -np.inf
        return scores

    def until_stop(self, output: Ids, tokens: Ids) -> Ids:
        """`tokens`, as far as the first that finishes the output."""
        return next((tokens[: end + 1] for end, token in enumerate(tokens) if token in self.ends), tokens)

    def allowed(self, output: Ids, draft: Ids) -> Ids:
        """A draft up to its first token that the settings rule out, since nothing after it can be kept."""
        if not self.forced and not self.edits(len(output)):
            return draft
        for offset, token in enumerate(draft):
            index = len(output) + offset
            if index in self.forced:
                if token != self.forced[index]:
                    return draft[:offset]
            elif self.edits(index) and token in self.banned(output + draft[:offset]):
                return draft[:offset]
        return draft

    def opening(self, drafting: bool) -> Ids:
        """The forced tokens that an output can start with before any call, short of finishing it.

        Plain greedy decoding takes a step for the forced first token, as it does for every other.
        """
        tokens: list[int] = []
        while len(tokens) in self.forced and len(tokens) < (self.limit - 1):
            if self.forced[len(tokens)] in self.ends or (not drafting and len(tokens) >= len(self.prefix)):
                break
            tokens.append(self.forced[len(tokens)])
        return tuple(tokens)

    def finished(self, output: Ids) -> bool:
        return len(output) >= self.limit or (bool(output) and output[-1] in self.ends)

    def finish_reason(self, output: Ids) -> str:
        """An end token that the limit forced still means that the output was cut off."""
        index = len(output) - 1
        cut = index == self.limit - 1 and index in self.forced and index >= len(self.prefix)
        return "stop" if output[-1] in self.ends and not cut else "length"
