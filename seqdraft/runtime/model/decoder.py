"""The model runner: one forward pass of a decoder, from a block of tokens for each row to the choice after each."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.costs import PADDED_SHARE, Costs, MultiStep
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.call import Layout, States, bind_call, lay_out, write_blocks
from seqdraft.runtime.model.head import Head, HeadCall
from seqdraft.runtime.model.launch import Arrays, Part, Tensors

Clock = Callable[[], float]


class Verdict(NamedTuple):
    """The model's outputs for one row's block. The arrays are views of buffers that the next call overwrites."""

    block: Block
    ids: list[int]  # the best allowed id after each node
    first: int  # the place of the block's first node in `arrays`
    arrays: Arrays  # whatever else the rows wanted, each [nodes of all rows, ...]
    decoder: "Decoder"

    def logits(self, node: int) -> np.ndarray:
        """[vocabulary], before any rule. It costs a trip to the device unless some row wanted them."""
        if "logits" in self.arrays:
            return np.asarray(self.arrays["logits"][self.first + node])
        return self.decoder.head.logits(self.first + node, self.decoder.tensors)

    def state(self, node: int) -> tuple[States, int]:
        """Where the decoder's output at a node lies. Steps come one after another, each with all the rows."""
        size, index = self.decoder.batch.size, self.block.row.slot.index
        return self.decoder.states, node * size + index if self.block.stepped else self.first + node


class QueuedDraft(NamedTuple):
    """A drafter's part of the verifier's launch. Its steps leave `guesses` tokens for each row, as `drafted`."""

    part: Part
    guesses: int
    write: Callable[[Arrays], None]
    done: Callable[[list[list[int]]], None] | None = None  # given its `drafted`, with that of the later parts beside it


class Decoder:
    def __init__(self, head: Head, clock: Clock = time.perf_counter, token_cost: float | None = None) -> None:
        self.head, self.clock = head, clock
        self.batch = batch = head.batch
        self.packed = "nodes" in head.graphs[0].signature["tokens"].dims  # ragged, with no padding between rows
        self.states = States(batch)
        # Beams need a costlier head, so they are timed apart.
        self.costs, self.beam_costs = (Costs(token_cost or batch.engine.token_cost) for _ in range(2))
        self.multistep = MultiStep(min(batch.engine.most_steps, batch.max_block + 1) if head.steps_on_device else 1)
        self.seconds = 0.0  # that the latest call spent in the engine
        self.tensors: Tensors = {}  # of the latest call
        self.observer: Callable[[Sequence[Verdict]], None] | None = None  # it turns multi-step decoding off

    def run(self, blocks: Sequence[Block], queued: Sequence[QueuedDraft] = (), steps: int = 1) -> list[Verdict]:
        """There is a block for each of the batch's rows, in slot order.

        With several `steps` (multi-step decoding) each block is one token. The device goes on greedily, and the block
        grows by the tokens that it chose, as if they had been a perfect draft.
        """
        layout, firsts = lay_out(self.batch, blocks, self.packed, steps)
        call = self.head.call_for(blocks, firsts)
        guesses = sum([draft.guesses for draft in queued])
        own = Part((self, layout, call[:2], guesses), lambda: bind_call(self.head, self.states, layout, call, guesses))
        launch = self.batch.launcher.get(*[draft.part for draft in queued], own)
        (*drafted, arrays), self.tensors = launch.arrays, launch.tensors
        write_blocks(arrays, self.batch, blocks, layout, firsts)
        self.head.write(arrays, call, blocks, firsts)
        for draft, its_arrays in zip(queued, drafted, strict=True):
            draft.write(its_arrays)

        started = self.clock()
        launch.run()
        outputs = _by_node(arrays, launch.fetched, steps)
        usable = _finite_steps(outputs["not_finite"], steps) if steps > 1 else []
        ids = self.head.read(outputs, call, (firsts[-1] + len(blocks[-1].tokens)) * steps, self.tensors["hidden"])
        self._note_time(self.clock() - started, layout, call, alone=not queued and steps == 1)

        if queued:
            _fill_in(blocks, queued, drafted)
        verdicts = []
        for block, first in zip(blocks, firsts, strict=True):
            if steps > 1:
                count, first = usable[first], first * steps
                block.grow(tuple(ids[first : first + count - 1]))
            verdicts.append(Verdict(block, ids[first : first + len(block.tokens)], first, outputs, self))
        if self.observer:
            self.observer(verdicts)
        return verdicts

    def _note_time(self, seconds: float, layout: Layout, call: HeadCall, alone: bool) -> None:
        self.seconds, size = seconds, self.batch.size
        mean = layout.nodes[0] * layout.nodes[1] / size
        costs = self.beam_costs if call.wanted.beams else self.costs
        costs.observe(size, mean + PADDED_SHARE * (layout.width - mean), seconds, alone=alone)


def by_slot(parts: Sequence[Arrays], name: str) -> np.ndarray:
    """One output of drafters' parts, with all their steps side by side. -> [batch, guesses]"""
    arrays = [each[name] for each in parts]
    arrays = [each if each.ndim == 2 else each.swapaxes(0, 1).reshape(each.shape[1], -1) for each in arrays]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1)


def _by_node(arrays: Arrays, names: Sequence[str], steps: int) -> Arrays:
    """[batch, block, ...] -> [batch * block, ...], or [steps, rows] -> [rows * steps]"""
    if steps > 1:
        return {name: arrays[name].reshape(steps, -1).T.reshape(-1) for name in names}
    return {name: arrays[name].reshape(-1, *arrays[name].shape[2:]) for name in names}


def _finite_steps(not_finite: np.ndarray, steps: int) -> list[int]:
    """How many of each row's steps come before an overflow. The marks of all but the first steps are cleared.

    A later step may lie past the row's end. If the row does need it, it comes first in the next launch.
    """
    marks = not_finite.reshape(-1, steps)
    counts = np.where(marks.any(axis=1), marks.argmax(axis=1), steps).tolist()
    marks[:, 1:] = False
    return list(counts)


def _fill_in(blocks: Sequence[Block], queued: Sequence[QueuedDraft], arrays: Sequence[Arrays]) -> None:
    drafted, offset = by_slot(arrays, "drafted").tolist(), 0
    for block, tokens in zip(blocks, drafted, strict=False):
        block.fill_in(tokens)
    for draft in queued:
        if draft.done:
            draft.done([tokens[offset:] for tokens in drafted])
        offset += draft.guesses
