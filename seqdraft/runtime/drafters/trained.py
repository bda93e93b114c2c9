"""The trained drafters in a bundle: opening one, and the behaviour that they all share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from operator import add
from pkgutil import resolve_name
from typing import Any

import numpy as np

from seqdraft.bundle import drafters as files
from seqdraft.bundle.drafter_checks import check_drafter
from seqdraft.bundle.graphs import ALTERNATIVES, CPU_WEIGHTS, Graphs
from seqdraft.bundle.held import HeldFolder
from seqdraft.engines.base import Copy, Operation, Run
from seqdraft.runtime.draft import EMPTY_DRAFT, Draft
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.trees import TreeShape, static_tree
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, INT, output_fields, source_fields
from seqdraft.runtime.model.call import PER_STEP
from seqdraft.runtime.model.drafts import DeferredDraft, concatenate_steps
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.launch import Arrays, Binding, LaunchPart, Spec, Tensors
from seqdraft.runtime.model.runner import ModelRunner
from seqdraft.runtime.row import RowState
from seqdraft.runtime.text.tokenizer import Text

# A side branch is drafted if its probability is at least this many times the latency model's slope.
BRANCH_THRESHOLD = 2.5
MAX_INT8_ROWS = 4  # up to this many rows, the graph with 8-bit weights is the faster
ONE_THREAD_BYTES = 4 << 20  # one thread reads weights smaller than this faster than a thread pool does
MAX_DRAFT = 24  # the most tokens in a draft, unless the block is fixed
STEPS_PER_SYNC = 4  # the drafter's steps between checks of its confidence, where a check waits for a GPU

# For each step, the tokens that it takes from earlier steps. Each has its column in the step's input, how many steps
# back it was made, and its index in that step's output.
Feed = tuple[tuple[tuple[int, int, int], ...], ...]


def make(kind: str, verifier: ModelRunner, text: Text) -> BaseDrafter:
    """The files are checked here, so a damaged drafter fails the calls that would use it, and no others."""
    bundle = verifier.batch.bundle
    folder, contents = bundle.drafters[kind], check_drafter(bundle, kind)
    design = files.design_of(folder.path, files.read_config(folder, files.Header))
    runner: type[TrainedDrafter] = resolve_name(f"{__package__}.{design.runner}")
    return runner(verifier, text, folder, Graphs(folder.path, contents.graphs, verifier.batch.engine.targets))


def missing(kind: str, batch: Batch) -> str | None:
    if kind in batch.bundle.drafters:
        return None
    return f"This bundle has no {kind} drafter. Train one with `seqdraft train BUNDLE --kind {kind} -i SOURCES`."


class TrainedDrafter(BaseDrafter):
    """A subclass gives the `shape` of its draft tree, and `advance` gives the steps that make the tree's tokens.

    The steps run in the verifier's launch if they can, and otherwise in launches of their own. The drafter's caches lie
    in the verifier's pool, so its graphs run on every slot, whichever rows it is asked about.
    """

    own_caches = can_defer = True
    config_type: Any  # the class of the drafter's config.json

    def __init__(self, verifier: ModelRunner, text: Text, folder: HeldFolder, graphs: Graphs) -> None:
        super().__init__(verifier, text)
        self.config = files.read_config(folder, self.config_type)
        self.reach: int = self.config.block  # the longest chain that the drafter was trained to draft
        self.graph = self._for_few = graphs["draft"]
        if "quantised" in graphs:
            small = folder.file(CPU_WEIGHTS).size < ONE_THREAD_BYTES
            self._for_few = graphs["quantised"]._replace(single_threaded=small)
        self.encoders = [Encoder(graphs["source"], source_fields(graphs["source"]) + output_fields(self.graph))]

    def load(self) -> None:
        for graph in (self.encoders[0].graph, self.graph, self._for_few):
            self.batch.engine.load(graph)

    @abstractmethod
    def shape(self, rows: Sequence[RowState], block_size: int, depth: int, *, broad: bool) -> TreeShape:
        """The tree to draft. `depth` is as far as is worth drafting, and `broad` asks to extend side branches too."""

    @abstractmethod
    def advance(
        self, rows: Sequence[RowState], shape: Any, steps: range, drafted: list[list[int]]
    ) -> list[DeferredDraft]:
        """The given `steps`, as parts of one launch. `drafted` has the tokens of all earlier steps, by slot."""

    def note_read(self, rows: Sequence[RowState], shape: Any, drafted: list[list[int]]) -> None:
        """Once a draft is made, record the part of the draft that stays in the drafter's KV cache."""

    def defer(self, rows: Sequence[RowState], block_size: int, depth: int) -> tuple[Draft, list[DeferredDraft]]:
        branching = self._least_alternative(rows[0], block_size) < 1
        shape = self.shape(rows, block_size, min(depth, block_size), broad=branching)
        first, *later = self.advance(rows, shape, range(shape.steps), [])
        first = first._replace(done=partial(self.note_read, rows, shape))
        return static_tree(shape, block_size, branching), [first, *later]

    def draft(self, rows: Sequence[RowState], block_size: int) -> list[Draft]:
        fixed, least = rows[0].fixed_block, self._least_alternative(rows[0], block_size)
        rooms = [row.room(block_size if fixed else min(block_size, MAX_DRAFT)) for row in rows]
        if not max(rooms):
            return [EMPTY_DRAFT] * len(rows)
        shape = self.shape(rows, block_size, max(rooms), broad=not least)
        drafted, confidence = self._run_ahead(rows, rooms, shape)
        drafts = []
        for row in rows:
            tokens, sure = drafted[row.slot.index], confidence[row.slot.index]
            if least < 1 and self.branches(row) and max(sure[1::ALTERNATIVES]) > least:
                drafts.append(
                    shape.best_tree(tokens, sure, block_size, row.room(block_size), least, row.processors.ends)
                )
            else:
                drafts.append(shape.best_chain(tokens, sure))
        return drafts

    def part(self, given: Arrays, others: Tensors, feed: Feed = ((),)) -> DeferredDraft:
        """Steps of the drafter's graph on its caches, the host's inputs `given`, and the device's tensors `others`.

        Each step writes `drafted` and `confidence`. Inputs that differ by step may have one more axis in front.
        """
        batch, (size, predictions) = self.batch, given["logits_indices"].shape
        graph = self._for_few if size <= MAX_INT8_ROWS else self.graph
        given = {name: array for name, array in given.items() if name in graph.inputs}

        def operations(tensors: Tensors, earlier: Sequence[Tensors], step: int) -> list[Operation]:
            listed: list[Operation] = []
            for column, back, place in feed[step]:
                drafted, tokens, width = earlier[-back]["drafted"], tensors["tokens"], INT.itemsize
                source, target = drafted.address + place * width, tokens.address + column * width
                listed.append(Copy(source, drafted.shape[1] * width, target, tokens.shape[1] * width, width, size))
            ids, sure = (tensors[name].view(size, predictions, ALTERNATIVES) for name in ("drafted", "confidence"))
            named = batch.pool.tensors(size) | tensors | others | {"ids": ids, "confidence": sure}
            return [*listed, Run.of(graph, named)]

        def bind() -> Binding:
            shapes = {name: array.shape[-len(graph.signature[name].dims) :] for name, array in given.items()}
            if shape := shapes.get("attention_mask"):  # the caches may have been widened since `given` was made
                shapes["attention_mask"] = *shape[:2], batch.keys(shape[2])
            inputs = {name: Spec(shapes[name], array.dtype) for name, array in given.items()}
            made = size, predictions * ALTERNATIVES
            outputs = {"drafted": Spec(made, INT), "confidence": Spec(made, FLOAT)}
            return Binding(inputs, outputs, operations, len(feed), ("tokens", *PER_STEP))

        key = graph, batch.shape(), predictions, feed, *[array.shape for array in given.values()], *others.values()
        return DeferredDraft(
            LaunchPart(key, bind), len(feed) * predictions * ALTERNATIVES, partial(_write_inputs, given)
        )

    def run(self, parts: Sequence[DeferredDraft]) -> list[Arrays]:
        """Run these parts in a launch of their own."""
        launch = self.batch.launcher.get(*[each.part for each in parts])
        for each, arrays in zip(parts, launch.arrays, strict=True):
            each.write(arrays)
        launch.run()
        return launch.arrays

    def _least_alternative(self, row: RowState, block_size: int) -> float:
        """The minimum probability for drafting a side branch, or 1 for no side branches.

        With a fixed block size, the draft is a chain unless the block size exceeds `reach`.
        """
        if not self.branches(row) or (row.fixed_block and block_size <= self.reach):
            return 1.0
        return 0.0 if row.fixed_block else BRANCH_THRESHOLD * self.verifier.latency.slope(self.batch.size)

    def _min_probability(self, row: RowState) -> float:
        """The probability of acceptance that a draft must keep for the drafter to take another step.

        A further token costs a step of the drafter and a node in the verifier's block. So the probability is a base for
        the step, plus a multiple of the node's cost.
        """
        return -1.0 if row.fixed_block else min(0.75, 0.3 + 2.5 * self.verifier.latency.slope(self.batch.size))

    def _run_ahead(
        self, rows: Sequence[RowState], rooms: Sequence[int], shape: TreeShape
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Run drafter steps while the draft is still likely to be accepted.

        -> the tokens and their probabilities, by slot
        """
        enough = self._min_probability(rows[0])
        stride, chances = STEPS_PER_SYNC if self.batch.engine.synchronises else 1, [1.0] * len(rows)
        drafted: list[list[int]] = [[]] * self.batch.size
        confidence: list[list[float]] = [[]] * self.batch.size
        for first in range(0, shape.steps, stride):
            steps = range(first, min(first + stride, shape.steps))
            made = self.run(self.advance(rows, shape, steps, drafted))
            drafted = list(map(add, drafted, concatenate_steps(made, "drafted").tolist()))
            # An overflow in a drafter should cost only time, so NaN becomes 0.
            confidence = list(map(add, confidence, np.fmax(concatenate_steps(made, "confidence"), 0).tolist()))
            for at, row in enumerate(rows):
                for place in shape.chain[first : steps.stop]:
                    goes_on = steps.stop < rooms[at] and drafted[row.slot.index][place] not in row.processors.ends
                    chances[at] *= confidence[row.slot.index][place] if goes_on else 0.0
            if not sum(chances) > enough * len(rows):
                break
        self.note_read(rows, shape, drafted)
        return drafted, confidence


class OnePassDrafter(TrainedDrafter):
    """Drafts the top-k tokens of all positions in one pass, so no position depends on earlier drafted tokens."""

    @abstractmethod
    def inputs(self, rows: Sequence[RowState], count: int, predictions: int) -> tuple[Arrays, Tensors]:
        """The inputs for `count` positions, padded to `predictions`. -> inputs from the host, and on the device"""

    def shape(self, rows: Sequence[RowState], block_size: int, depth: int, *, broad: bool) -> TreeShape:
        count = max(1, min(block_size, self.reach))
        # Where verifying is costly, the far positions would go unused. The useful length is taken to fall as the square
        # root of a node's cost.
        if not rows[0].fixed_block:
            count = min(count, max(2, round(1.25 / self.verifier.latency.slope(self.batch.size) ** 0.5)))
        return _one_pass(count)

    def advance(
        self, rows: Sequence[RowState], shape: TreeShape, steps: range, drafted: list[list[int]]
    ) -> list[DeferredDraft]:
        predictions = self.batch.engine.bucket("block", shape.groups)
        return [self.part(*self.inputs(rows, shape.groups, predictions))]


@cache
def _one_pass(count: int) -> TreeShape:
    places = range((count - 1) * ALTERNATIVES)
    return TreeShape(count, 1, {place: place - place % ALTERNATIVES + ALTERNATIVES for place in places})


def _write_inputs(given: Arrays, arrays: Arrays) -> None:
    for name, array in given.items():
        if (own := arrays[name]).shape[-1] == (width := array.shape[-1]):
            own[...] = array
        else:  # the extra keys are masked
            own[..., :width], own[..., width:] = array, 0
