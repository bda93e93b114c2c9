"""Batches of distilled examples. Only a few shards are in memory at a time, however many there are."""

import random
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seqdraft.errors import SeqdraftError
from seqdraft.training.distil import Example, has_ids, read_shard

WINDOW_BYTES = 192 << 20  # the bytes of shards that are shuffled together
HELD_OUT_TOKENS = 4096  # the most held-out target tokens
HELD_OUT_SOURCE = 65536  # the most held-out source positions, which matters only for audio and the longest texts
HELD_OUT_SHARDS = 16
FEWEST = 10


class Minibatch(NamedTuple):
    source: Tensor  # [batch, source] ids
    inside: Tensor  # [batch, source], false at padding
    memory: Tensor  # [batch, source, verifier width]
    target: Tensor  # [batch, target] ids
    valid: Tensor  # [batch, target], false at padding
    states: Tensor  # [batch, target, verifier width]; each chose the token at its place in `target`

    def rows(self, index: Tensor | slice) -> "Minibatch":
        return Minibatch(*(part[index] for part in self))


class Corpus:
    def __init__(self, shards: Sequence[Path], vocabulary: int, device: torch.device, prompt_length: int = 0) -> None:
        """Every target starts with a forced prompt of that length."""
        self._shards, self._device, self.prompt_length = shards, device, prompt_length
        self.counts = np.zeros(vocabulary, np.int64)  # how often each token is in the targets
        self.uncopied = np.zeros(vocabulary, np.int64)  # the same count, for the targets whose source lacks the token
        self.lines = self._positions = 0
        for shard in shards:
            for example in read_shard(shard, states=False):
                np.add.at(self.counts, example.target, 1)
                np.add.at(self.uncopied, example.target[(example.target[:, None] != example.source).all(1)], 1)
                self.lines, self._positions = self.lines + 1, self._positions + len(example.source)
        if self.lines < FEWEST:
            raise SeqdraftError(
                f"There are only {self.lines} different sources to train on. Give at least {FEWEST}; "
                "a useful drafter needs thousands."
            )
        self.has_ids = has_ids(shards[0])
        held = self._hold_out()
        self._excluded, self.held_out = {key for key, _ in held}, [example for _, example in held]

    def sample(self, tokens: int) -> Minibatch:
        """One batch of training examples, for statistics."""
        return next(self.batches(tokens, seed=0, by_length=False))

    def held_out_batches(self, tokens: int) -> list[Minibatch]:
        return [self._collate(group) for group in _groups(sorted(self.held_out, key=_length), tokens)]

    def batches(self, tokens: int, seed: int, skip: int = 0, *, by_length: bool = True) -> Iterator[Minibatch]:
        """Endless batches of about that many target tokens, in an order fixed by `seed`."""
        for epoch in count():
            rng = random.Random(f"{seed} {epoch}")
            for window in self._windows(rng):
                # Skipping needs only the lengths, so a resumed run does not read the states that it passes.
                keyed = [pair for shard in window for pair in self._keyed(shard, states=False)]
                examples = [example for _, example in keyed]
                order = [index for index, (key, _) in enumerate(keyed) if key not in self._excluded]
                rng.shuffle(order)
                if by_length:
                    order.sort(key=lambda index: _length(examples[index]))
                places = iter(order)
                groups = [[next(places) for _ in group] for group in _groups([examples[i] for i in order], tokens)]
                rng.shuffle(groups)
                if skip < len(groups):
                    examples = [example for shard in window for example in read_shard(shard)]
                    yield from (self._collate([examples[index] for index in group]) for group in groups[skip:])
                skip = max(0, skip - len(groups))

    def _windows(self, rng: random.Random) -> Iterator[list[Path]]:
        window: list[Path] = []
        for shard in rng.sample(self._shards, len(self._shards)):
            window.append(shard)
            if sum(path.stat().st_size for path in window) >= WINDOW_BYTES:
                yield window
                window = []
        if window:
            yield window

    def _keyed(self, shard: Path, *, states: bool) -> list[tuple[object, Example]]:
        """Each example with a key that identifies it.

        A text may be in several shards, but a window of audio is in one.
        """
        examples = enumerate(read_shard(shard, states=states))
        return [(each.source.tobytes() if self.has_ids else (shard, index), each) for index, each in examples]

    def _hold_out(self) -> list[tuple[object, Example]]:
        """A tenth of the lines at most, spread over the corpus, since neighbours are often alike."""
        shards = self._shards[:: -(-len(self._shards) // HELD_OUT_SHARDS)]
        mean = self.counts.sum() / self.lines
        most = min(self.lines // 10, HELD_OUT_TOKENS / mean, HELD_OUT_SOURCE * self.lines / self._positions)
        each = max(1, round(most / len(shards)))
        held = []
        for shard in shards:
            examples = self._keyed(shard, states=True)
            picked = examples[:: max(10, len(examples) // each)][:each]
            # Copying lets the shard be freed.
            held += [(key, Example(*map(np.copy, example))) for key, example in picked]
        return held

    def _collate(self, examples: Sequence[Example]) -> Minibatch:
        def padded(arrays: Sequence[np.ndarray], dtype: torch.dtype) -> Tensor:
            return pad_sequence(list(map(torch.from_numpy, arrays)), batch_first=True).to(self._device).to(dtype)

        sources, targets, memories, states = zip(*examples, strict=True)
        return Minibatch(
            padded(sources, torch.long),
            padded([np.ones(len(source), bool) for source in sources], torch.bool),
            padded(memories, torch.float32),
            padded(targets, torch.long),
            padded([np.ones(len(target), bool) for target in targets], torch.bool),
            padded(states, torch.float32),
        )


def _length(example: Example) -> tuple[int, int]:
    return len(example.target) // 2, len(example.source)


def _groups(examples: Sequence[Example], tokens: int) -> Iterator[list[Example]]:
    """Runs of examples whose padded targets fit in `tokens`, and whose sources in four times that."""
    group: list[Example] = []
    longest = 0
    for example in examples:
        size = max(len(example.target), len(example.source) // 4)
        if group and max(longest, size) * (len(group) + 1) > tokens:
            yield group
            group, longest = [], 0
        group.append(example)
        longest = max(longest, size)
    if group:
        yield group
