"""The model runner: one forward pass of a decoder over a block of tokens for each row of the batch.

Only the runner deals with the two ways of saving round trips to a GPU. A drafter's graphs can run in the same launch
as the decoder's, and where nothing is drafted, one launch can take several greedy steps.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import UNLIMITED, Batch
from seqdraft.runtime.model.block import BEST, LOGITS, Block, WantedOutputs
from seqdraft.runtime.model.call import HiddenStates, bind_call, lay_out, write_blocks
from seqdraft.runtime.model.drafts import DeferredDraft, Drafts, concatenate_steps
from seqdraft.runtime.model.head import Head
from seqdraft.runtime.model.latency import PADDED_SHARE, LatencyModel
from seqdraft.runtime.model.launch import Arrays, LaunchPart
from seqdraft.runtime.model.multistep import MultiStep
from seqdraft.runtime.model.output import BatchOutput, ModelOutput, MultiStepOutput, UncheckedOutput
from seqdraft.runtime.row import RowState

Clock = Callable[[], float]


class Runnable(Protocol):
    """What the runner needs of a search. `Search` documents these members."""

    row: RowState
    wanted: WantedOutputs
    steps: int
    idle: bool
    plain_greedy: bool
    renormalize_logits: bool

    @property
    def over(self) -> bool: ...

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block: ...

    def leading(self) -> Ids: ...


class ModelRunner:
    def __init__(self, head: Head, clock: Clock = time.perf_counter, token_cost: float | None = None) -> None:
        """`token_cost` is a first estimate for the latency model, in place of the engine's own."""
        self.head, self.clock = head, clock
        self.batch = batch = head.batch
        self.packed = "nodes" in head.graphs[0].signature["tokens"].dims  # rows lie end to end, with no padding
        self.states = HiddenStates(batch)
        # Beam search needs a costlier head, so its passes are timed apart.
        self.latency, self.beam_latency = (LatencyModel(token_cost or batch.engine.token_cost) for _ in range(2))
        self.seconds = 0.0  # the time that the latest pass spent in the engine
        # An observer sees the outputs of every pass, and so turns multi-step decoding off.
        self.observer: Callable[[Sequence[ModelOutput]], None] | None = None
        self._multistep = MultiStep(min(batch.engine.most_steps, batch.max_block + 1) if head.steps_on_device else 1)
        # Plain steps can share a launch, so a draft that is asked for at every step is likely to slow decoding down.
        self.fast_without_drafts = len(self._multistep.counts) > 1
        # The searches of the latest greedy launch, their step counts before the launch, and the launch's steps.
        self._launched: tuple[Sequence[Runnable], list[int], int] | None = None

    def execute(self, searches: Sequence[Runnable], drafts: Drafts, max_tokens: int = UNLIMITED) -> list[ModelOutput]:
        """Score the newest tokens and the drafts of the search in each slot."""
        batch = self.batch
        if self._launched:
            self._count_kept_steps(*self._launched)
        if drafts.every_step or drafts.deferred or not self.fast_without_drafts:
            blocks = [search.block(batch, own) for search, own in zip(searches, drafts.by_slot, strict=True)]
            return self.forward(blocks, drafts.deferred)
        started = self.clock()
        steps = 0 if any(drafts.by_slot) else self._best_launch(searches, max_tokens)[0]
        blocks = [search.block(batch, own) for search, own in zip(searches, drafts.by_slot, strict=True)]
        model_outputs = self.forward(blocks, steps=steps or 1)
        self._multistep.observe(batch.size, steps or 1, self.seconds, self.clock() - started)
        if steps:
            self._launched = searches, [search.steps for search in searches], steps
        return model_outputs

    def undrafted_speedup(self, searches: Sequence[Runnable]) -> float:
        """The speed-up that multi-step launches would give these searches without drafts. Drafting must beat that."""
        return self._best_launch(searches, UNLIMITED)[1]

    def can_defer(self, searches: Sequence[Runnable]) -> bool:
        """Whether a drafter should leave its work for these searches to the verifier's launch."""
        return self.batch.engine.synchronises and all(map(_can_apply_edits_afterwards, searches))

    def warm_up_plain_decoding(self, rows: Sequence[RowState], keys: int) -> None:
        """Run any launches that only decoding without drafts uses, on dummy rows that attend to `keys` keys."""
        for steps in reversed(self._multistep.counts[1:]):
            for _ in range(2 if steps <= keys else 0):  # an engine captures a CUDA graph only the second time
                self.forward([Block(row, (0,), keys - steps, 1) for row in rows], steps=steps)

    def forward(
        self, blocks: Sequence[Block], deferred: Sequence[DeferredDraft] = (), steps: int = 1
    ) -> list[ModelOutput]:
        """Run one launch on a block for each slot. With several `steps`, each block must be a single token."""
        batch, head = self.batch, self.head
        placement = lay_out(batch, blocks, self.packed, steps)
        shape, firsts = placement.shape, placement.firsts
        call = head.call_for(blocks, firsts)
        deferred_tokens = sum([draft.deferred_tokens for draft in deferred]) if deferred else 0
        key = self, shape, call.wanted, call.edits, deferred_tokens
        if deferred or (launch := batch.launcher.cached(key)) is None:
            part = LaunchPart(key, partial(bind_call, head, self.states, shape, call, deferred_tokens))
            launch = batch.launcher.get(*[draft.part for draft in deferred], part)
            for draft, draft_arrays in zip(deferred, launch.arrays, strict=False):
                draft.write(draft_arrays)
        arrays = launch.arrays[-1]
        write_blocks(arrays, batch, blocks, placement)
        head.write(arrays, call, blocks, firsts)

        started = self.clock()
        launch.run()
        outputs = launch.by_node.copy() if steps == 1 else _by_row_and_step(arrays, launch.by_node, steps)
        finite = _finite_steps(outputs["not_finite"], steps) if steps > 1 else ()
        ids = head.read(outputs, call, (firsts[-1] + len(blocks[-1].tokens)) * steps, launch.tensors["hidden"])
        self.seconds = seconds = self.clock() - started

        mean_block = shape.nodes[0] * shape.nodes[1] / batch.size
        latency = self.beam_latency if call.wanted.beams else self.latency
        if latency.step_seconds and (deferred or steps > 1):
            latency.observe_mixed(seconds)
        else:
            latency.observe(batch.size, mean_block + PADDED_SHARE * (shape.width - mean_block), seconds)

        batch_output = BatchOutput(batch, head, self.states, launch.tensors, outputs)
        if deferred:
            model_outputs = _with_drafted_tokens(blocks, firsts, ids, batch_output, deferred, launch.arrays[:-1])
        elif steps > 1:
            model_outputs = _with_chosen_tokens(blocks, firsts, ids, batch_output, steps, finite)
        else:
            model_outputs = [
                ModelOutput(block, ids[first : first + length], first, batch_output)
                for block, first, length in zip(blocks, firsts, placement.lengths, strict=True)
            ]
        if self.observer:
            self.observer(model_outputs)
        return model_outputs

    def _best_launch(self, searches: Sequence[Runnable], max_tokens: int) -> tuple[int, float]:
        """-> the greedy steps for one launch, or 0 if a search needs the host after every step, and their speed-up"""
        if not self.fast_without_drafts or self.observer:
            return 0, 1.0
        usable = 1  # the most steps that any row can use
        for search in searches:
            if search.idle:
                continue
            row = search.row
            length = len(row.output)
            if not search.plain_greedy or row.slot.filled != length:  # the block must be the newest token alone
                return 0, 1.0
            # The device knows nothing of forced tokens, so it would go on from its own choice.
            if (room := row.processors.limit - length) > usable and length not in row.processors.forced:
                usable = room
        return self._multistep.best(self.batch.size, min(max_tokens, usable))

    def _count_kept_steps(self, searches: Sequence[Runnable], steps_before: list[int], steps: int) -> None:
        """The searches have accepted the latest greedy launch by now. Learn how much of the launch was wasted."""
        self._launched = None
        tokens = interruptions = 0
        for search, before in zip(searches, steps_before, strict=True):
            kept = steps if search.idle else search.steps - before
            tokens += kept
            interruptions += kept < steps or search.over
        self._multistep.observe_rows(tokens, interruptions)


def _can_apply_edits_afterwards(search: Runnable) -> bool:
    """Whether a search's outputs can be corrected at nodes that were scored without their logit edits.

    The host cannot list the edits after a token that is still on the device. `UncheckedOutput` makes the corrections.
    """
    row, wanted = search.row, search.wanted
    processors = row.processors
    if wanted.beams:  # the host can edit the top candidates of a node, but cannot correct the softmax normaliser
        return not (
            processors.renormalizes or (search.renormalize_logits and processors.may_edit(len(search.leading())))
        )
    # The host can check that no edit changes an argmax, but cannot check a list of scores.
    checkable = wanted in (BEST, LOGITS) or processors.renormalizes
    return not row.lossy and (checkable or not processors.may_edit(len(row.output)))


def _by_row_and_step(arrays: Arrays, names: Arrays, steps: int) -> Arrays:
    """Reorder each named output of a multi-step launch from [steps, rows] to [rows * steps]."""
    return {name: arrays[name].reshape(steps, -1).T.reshape(-1) for name in names}


def _finite_steps(not_finite: np.ndarray, steps: int) -> list[int]:
    """Count each row's steps before its first overflow, and clear `not_finite` for all but the first step.

    An overflow in a later step is no error yet, since that step may lie past the end of the row's output. If the row
    does need the step, the next launch starts with it and reports the overflow.
    """
    marks = not_finite.reshape(-1, steps)
    counts = np.where(marks.any(axis=1), marks.argmax(axis=1), steps).tolist()
    marks[:, 1:] = False
    return list(counts)


def _with_chosen_tokens(
    blocks: Sequence[Block],
    rows: Sequence[int],
    ids: list[int],
    batch_output: BatchOutput,
    steps: int,
    finite: Sequence[int],
) -> list[ModelOutput]:
    """After a multi-step launch, grow each block by the tokens that the device chose and went on from."""
    model_outputs: list[ModelOutput] = []
    for block, row in zip(blocks, rows, strict=True):
        first, room = row * steps, block.row.processors.limit - len(block.row.output)
        chosen = ids[first : first + max(1, min(finite[row], room))]
        block.tokens += tuple(chosen[:-1])
        model_outputs.append(MultiStepOutput(block, chosen, first, batch_output, known_nodes=1))
    return model_outputs


def _with_drafted_tokens(
    blocks: Sequence[Block],
    firsts: Sequence[int],
    ids: list[int],
    batch_output: BatchOutput,
    deferred: Sequence[DeferredDraft],
    arrays: Sequence[Arrays],
) -> list[ModelOutput]:
    """After a launch that ran a drafter too, replace each block's placeholders by the drafter's tokens."""
    drafted, offset = concatenate_steps(arrays, "drafted").tolist(), 0
    for draft in deferred:
        if draft.done:
            draft.done([tokens[offset:] for tokens in drafted])
        offset += draft.deferred_tokens
    model_outputs: list[ModelOutput] = []
    for block, first, tokens in zip(blocks, firsts, drafted, strict=False):
        own, known = ids[first : first + len(block.tokens)], block.known_nodes()
        if known == len(own):
            model_outputs.append(ModelOutput(block, own, first, batch_output))
        else:
            block.resolve(known, tuple([tokens[~token] for token in block.tokens[known:]]))
            model_outputs.append(UncheckedOutput(block, own, first, batch_output, known))
    return model_outputs
