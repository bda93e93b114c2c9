"""The logits processors of one output: which tokens are forced, banned or penalised at each position."""

import sys
from functools import cached_property
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import NO_TIMESTAMPS
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.processors.callbacks import Callbacks
from seqdraft.runtime.processors.edits import LogitEdits
from seqdraft.runtime.processors.history import History
from seqdraft.runtime.processors.stops import Deadline, StopStrings
from seqdraft.runtime.processors.tables import TokenTables, followers
from seqdraft.runtime.settings.groups import Settings
from seqdraft.runtime.settings.options import as_tuple

CHEAP_EDITS = 2048  # Listing more edits than this for every node of a block is slower than fetching all the logits.


class SharedProcessors(NamedTuple):
    """The state that the logits processors of all the outputs of one call share."""

    tables: TokenTables
    stops: StopStrings | None = None
    deadline: float | None = None  # on the monotonic clock
    callbacks: Callbacks | None = None
    most_edits: int | None = None  # the most edits that the engine takes at one position
    remote: bool = False  # the scores lie on a device, so fetching them all is slow


class LogitsProcessors:
    """transformers' logits processors for one output.

    Most processors are expressed as logit edits: the few ids to ban, bias or penalise at a position. The host lists the
    edits for each node before a block is verified, so the logits can stay on the device.
    """

    # With `renormalizes`, the device also gives each choice's log-probability among the allowed tokens, as Whisper's
    # fallback needs. That number depends on every edit, so `constant_edits` has the edits that apply at all positions,
    # which the device can apply even after a token that the host has not seen.
    renormalizes = False
    constant_edits: LogitEdits | None = None

    def __init__(
        self,
        settings: Settings,
        capacity: int,
        source: Ids,
        prefix: Ids = (),
        shared: SharedProcessors | None = None,
        index: int = 0,
    ) -> None:
        """`prefix` is the forced start of the output, and new tokens count from its end. `index` numbers the input."""
        lengths, constraints = settings.lengths, settings.constraints
        assert constraints.decoder_start_token_id is not None
        self._tables, self._stops, deadline, self._callbacks, most, _ = shared or SharedProcessors(
            TokenTables(constraints)
        )
        self._constraints, self._source, self._index = constraints, source, index
        self.start, self.ends, self.prefix = constraints.decoder_start_token_id, self._tables.ends, prefix
        self._penalty = constraints.repetition_penalty
        self._deadline = None if deadline is None else Deadline(deadline, len(prefix))
        self._beams = settings.beams.num_beams > 1
        if lengths.max_new_tokens:
            self.limit = min(capacity, len(prefix) + lengths.max_new_tokens)
        else:
            self.limit = min(capacity, max(len(prefix) + 1, (lengths.max_length or capacity + 1) - 1))
        min_new_tokens = lengths.min_new_tokens
        self._min_length = lengths.min_length - 1 if min_new_tokens is None else len(prefix) + min_new_tokens

        # The forced tokens by position in the output. Later entries win, in the order of transformers' processors.
        self._forced_by_settings = dict(enumerate(as_tuple(constraints.forced_bos_token_id)))
        listed = {place - 1: token for place, token in constraints.forced_decoder_ids}
        self._begin = max(len(prefix) or len(self._forced_by_settings), max(listed, default=-1) + 1)
        if last := as_tuple(constraints.forced_eos_token_id):
            self._forced_by_settings[self.limit - 1] = min(last)
        self._forced_by_settings |= {place: token for place, token in listed.items() if token is not None}
        # A caller's processor comes last, and so may overrule any forced token except the prefix's.
        overruled = self._callbacks is not None and self._callbacks.processors
        self.forced: dict[int, int] = ({} if overruled else self._forced_by_settings) | dict(enumerate(prefix))

        self._history = History(self.start, constraints.no_repeat_ngram_size)
        always_edits = bool(
            self._tables.most_edits
            or self._penalty != 1
            or constraints.encoder_repetition_penalty != 1
            or constraints.begin_suppress_tokens
            or constraints.no_repeat_ngram_size
            or constraints.encoder_no_repeat_ngram_size
        )
        self.edits_until = sys.maxsize if always_edits else self._min_length  # no score is edited from this position on
        self.may_ban = bool(self.forced) or self.edits_until > 0  # at some position, some token may not be allowed
        self.calls_back = bool(self._callbacks)  # `process` runs the caller's code, which must see only real outputs
        # Some processor needs all the logits, so `edits_after` cannot describe its effect, or not cheaply.
        self.on_host = bool(
            self._callbacks
            or constraints.exponential_decay_length_penalty
            or self._tables.most_edits > CHEAP_EDITS
            or (most and self.most_edits() > most)
        )

    def may_edit(self, index: int) -> bool:
        """Whether the scores may need changing at this place in the output, or at any later one."""
        return index < self.edits_until

    def most_edits(self) -> int:
        """An upper bound on the tokens that are banned or penalised at one position."""
        constraints = self._constraints
        copied = max(map(len, self._source_ngrams.values()), default=0) + len(self._source_penalties)
        repeated = self.limit if constraints.no_repeat_ngram_size or self._penalty != 1 else 0
        return self._tables.most_edits + len(constraints.begin_suppress_tokens) + len(self.ends) + copied + repeated

    def edits_after(self, output: Ids) -> LogitEdits | None:
        if not self.may_edit(len(output)):
            return None
        banned = self._banned_after(output).union(self._tables.always, self._suppressed_at_begin(output))
        changed = self._biases_and_penalties(output)
        for token, bias in self._tables.bias.items():
            extra, penalty = changed.get(token, (0.0, 1.0))
            changed[token] = (bias + extra, penalty)
        for token in changed.keys() & banned if changed else ():
            del changed[token]
        return LogitEdits(banned, changed) if banned or changed else None

    def process(self, output: Ids, scores: np.ndarray) -> np.ndarray:
        """Apply every logits processor on the host, in transformers' order, to a copy of `scores` [vocabulary]."""
        callbacks = self._callbacks
        if callbacks and callbacks.observer:
            callbacks.observer(self._index, output, scores)
        scores = scores.copy()
        bad, suppressed, biased, biases = self._tables.arrays
        if self.may_edit(len(output)):
            scores[biased] += biases
            LogitEdits(self._banned_after(output), self._biases_and_penalties(output)).apply(scores)
            scores[bad] = -np.inf
        if callbacks and callbacks.allow is not None:
            scores += (mask := callbacks.mask(self._index, (self.start, *output), len(scores)))
            # If everything is banned, the caller's function wins. A beam is dropped instead.
            if not self._beams and scores.max() == -np.inf:
                scores[:] = mask
        if (forced := self._forced_by_settings.get(len(output))) is not None:
            scores[:], scores[forced] = -np.inf, 0
        self._apply_length_decay(len(output), scores)
        scores[suppressed] = scores[list(self._suppressed_at_begin(output))] = -np.inf
        self.apply_model_processors(output, scores)
        return callbacks.process((self.start, *output), scores) if callbacks and callbacks.processors else scores

    def apply_model_processors(self, output: Ids, scores: np.ndarray) -> None:
        """Apply, in place, any logits processor that belongs to a kind of model, such as Whisper's timestamp rules."""

    def timestamps(self, output: Ids) -> tuple[int, ...]:
        """The state of Whisper's rules after `output`, for the device."""
        return NO_TIMESTAMPS

    def renormalize_on_device(self) -> None:
        """Have the device compute each choice's log-probability among all the allowed tokens."""
        self.renormalizes, tables = True, self._tables
        biased = {token: (bias, 1.0) for token, bias in tables.bias.items() if token not in tables.always}
        self.constant_edits = LogitEdits(set(tables.always), biased) if tables.always or biased else None

    def until_stop(self, output: Ids, tokens: Ids) -> tuple[Ids, bool]:
        """-> `tokens` up to the first one that finishes the output, and whether any does"""
        if not (self._stops or self._deadline) and self.ends.isdisjoint(tokens):
            return tokens, len(output) + len(tokens) >= self.limit
        for count in range(1, len(tokens) + 1):
            if self.finished(output + tokens[:count]):
                return tokens[:count], True
        return tokens, False

    def allowed(self, output: Ids, draft: Ids) -> Ids:
        """A draft up to its first banned token, since no token after a banned one can be accepted."""
        for offset, token in enumerate(draft):
            if (index := len(output) + offset) in self.forced:
                if token != self.forced[index]:
                    return draft[:offset]
            elif self.may_edit(index):
                before = output + draft[:offset]
                if (
                    token in self._tables.always
                    or token in self._banned_after(before)
                    or token in self._suppressed_at_begin(before)
                ):
                    return draft[:offset]
        return draft

    def initial_forced_tokens(self, drafting: bool) -> Ids:
        """The forced tokens that an output can start with before any forward pass, short of finishing the output.

        Without drafting, the forced first token takes a step of its own, as every other token does.
        """
        ahead = drafting and not self._stops and not self._deadline
        tokens: list[int] = []
        while len(tokens) in self.forced and len(tokens) < (self.limit - 1):
            if self.forced[len(tokens)] in self.ends or (not ahead and len(tokens) >= len(self.prefix)):
                break
            tokens.append(self.forced[len(tokens)])
        return tuple(tokens)

    def finished(self, output: Ids) -> bool:
        if len(output) >= self.limit or (output and output[-1] in self.ends) or self._stopped(output):
            return True
        return self._deadline is not None and self._deadline.reached(len(output))

    def finish_reason(self, output: Ids) -> str:
        """An end token that the limit forced still means that the output was cut off."""
        index = len(output) - 1
        if output[-1] not in self.ends:
            return "stop" if self._stopped(output) else "length"
        return (
            "length"
            if index == self.limit - 1 and index in self._forced_by_settings and index >= len(self.prefix)
            else "stop"
        )

    @cached_property
    def _source_ngrams(self) -> dict[Ids, list[int]]:
        """The source's n-grams, which the output may not repeat."""
        source, size = self._source, self._constraints.encoder_no_repeat_ngram_size
        return followers(source[at : at + size] for at in range(len(source) - size + 1)) if size else {}

    @cached_property
    def _source_penalties(self) -> dict[int, tuple[float, float]]:
        """The edits that `encoder_repetition_penalty` makes, which favour the source's tokens."""
        reward = self._constraints.encoder_repetition_penalty
        return dict.fromkeys(self._source, (0.0, 1 / reward)) if reward != 1 else {}

    def _banned_after(self, output: Ids) -> set[int]:
        """The bans that depend on the output so far."""
        constraints, history = self._constraints, self._history
        banned = history.repeats(output) if constraints.no_repeat_ngram_size else set()
        if len(output) < self._min_length:
            banned |= self.ends
        if size := constraints.encoder_no_repeat_ngram_size:
            banned.update(self._source_ngrams.get(history.last(output, size - 1), ()))
        for size in self._tables.contexts:
            banned.update(self._tables.bans.get(history.last(output, size), ()))
        return banned

    def _suppressed_at_begin(self, output: Ids) -> Ids:
        return self._constraints.begin_suppress_tokens if len(output) == self._begin else ()

    def _biases_and_penalties(self, output: Ids) -> dict[int, tuple[float, float]]:
        """The biases that depend on the output so far, and the penalties. Two penalties on one token multiply."""
        seen, favoured = self._history.tokens(output) if self._penalty != 1 else set(), self._source_penalties
        changed = dict.fromkeys(seen, (0.0, self._penalty))
        if favoured:
            changed |= favoured
            changed |= {token: (0.0, favoured[token][1] * self._penalty) for token in seen.intersection(favoured)}
        for size in self._tables.contexts if self._tables.biases else ():
            if size <= len(output) + 1:
                for token, bias in self._tables.biases.get(self._history.last(output, size), {}).items():
                    before, penalty = changed.get(token, (0.0, 1.0))
                    changed[token] = (before + bias, penalty)
        return changed

    def _apply_length_decay(self, length: int, scores: np.ndarray) -> None:
        start, factor = self._constraints.exponential_decay_length_penalty or (length, 1)
        if (late := length - len(self.prefix) - start) > 0:
            ends = [end for end in self.ends if np.isfinite(scores[end])]
            with np.errstate(over="ignore"):  # the cap keeps a long overrun finite
                growth = min(np.float64(factor) ** late, 1e30) - 1
            scores[ends] += np.abs(scores[ends]) * growth

    def _stopped(self, output: Ids) -> bool:
        stops = self._stops
        return bool(
            stops and len(output) > len(self.prefix) and stops.reached(self._history.last(output, stops.window))
        )
