"""The search for a single output, in greedy decoding, sampling and relaxed acceptance."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import BEST, LOGITS, Block, TreeBlock, WantedOutputs
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.processors.logarithms import log_softmax
from seqdraft.runtime.result import Step
from seqdraft.runtime.row import RowState
from seqdraft.runtime.search.acceptance import GreedyAcceptance
from seqdraft.runtime.search.base import Hypothesis, Search


class SingleSearch(Search):
    def __init__(
        self,
        row: RowState,
        wanted: WantedOutputs,
        rule: GreedyAcceptance,
        *,
        logprobs: bool = False,
        trace: bool = False,
    ) -> None:
        super().__init__(row, wanted)
        self._rule, self._reports, self._traces = rule, logprobs, trace
        self._notes = logprobs or trace
        self._greedy = wanted._replace(confidence=False) == BEST and not (row.lossy or trace)

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        row = self.row
        start, output = row.slot.filled, row.output
        unread = output[start - 1 :] if start else (row.processors.start, *output)  # the tokens that are not yet cached
        newest = len(unread) - 1
        if not drafts:
            return Block(row, unread[: batch.max_block + 1], start, newest, self.wanted)
        draft = drafts[0]
        tokens = unread + tuple(draft.tokens)
        if len(tokens) > batch.max_block + 1:
            tokens = tokens[: batch.max_block + 1]
        if not draft.parents:
            return Block(row, tokens, start, newest, self.wanted)
        parents = (*range(-1, newest), *[newest + 1 + parent for parent in draft.parents])
        return TreeBlock(row, tokens, start, newest, parents, self.wanted)

    def greedy_steps(self) -> int:
        row, done = self.row, len(self.row.output)
        if not self._greedy or row.slot.filled != done:
            return 0
        return 1 if done in row.processors.forced else row.processors.limit - done

    def takes_unchecked_tokens(self) -> bool:
        """The host can check afterwards that no edit changes an argmax, but cannot check a list of scores."""
        row, checkable = self.row, self.wanted in (BEST, LOGITS) or self.row.processors.renormalizes
        return not row.lossy and (checkable or not row.processors.may_edit(len(row.output)))

    def accept(self, model_output: ModelOutput) -> None:
        row, block = self.row, model_output.block
        processors, before = row.processors, row.output
        self.steps += 1
        if self._reports:
            forced = range(len(self.logprobs), min(len(before), block.start + len(block.tokens)))
            self.logprobs += [logprob(model_output, place - block.start, before[place]) for place in forced]
        if block.first_choice >= len(block.tokens):  # the block was only a part of a long forced prefix
            row.slot.keep(block.start + len(block.tokens))
            return
        tokens, nodes = self._rule.keep(model_output)
        tokens, finished = processors.until_stop(before, tokens)
        last, chain = nodes[len(tokens) - 1], block.chain_length()
        if self._notes:
            self.note(model_output, tokens, nodes)
        row.output = output = before + tokens
        slot = row.slot
        slot.filled = len(output) if last < chain else self._keep_branch(model_output, last)
        slot.newest_state = model_output.hidden_state(last)
        row.rejected = None
        if model_output.multi_step:
            self.steps += len(tokens) - 1
        elif last + 2 < chain:
            row.rejected = block.tokens[last + 1 : chain], model_output.ids[last:]
        if finished:
            self.hypotheses = [Hypothesis(output, tuple(self.logprobs))]

    def note(self, model_output: ModelOutput, tokens: Ids, nodes: Sequence[int]) -> None:
        """Record the tokens that are about to be added. `nodes` has the node that chose each token."""
        if self._reports:
            self.logprobs += [logprob(model_output, node, token) for node, token in zip(nodes, tokens, strict=False)]
        if self._traces:
            block, forced = model_output.block, () if self.trace else self.row.output
            chain = block.chain_length()
            parted = max(node for node in block.path(nodes[len(tokens) - 1]) if node < chain)
            self.trace.append(Step(forced + tokens[:-1], block.tokens[parted + 1 : chain], tokens[-1]))

    def _keep_branch(self, model_output: ModelOutput, last: int) -> int:
        """After a side branch is accepted, make its KV cache entries contiguous with the output, if the engine can.

        -> the valid places in the cache
        """
        block = model_output.block
        path = block.path(last)
        in_line = sum(node == place for place, node in enumerate(path))
        places = [block.start + node for node in path[in_line:]]
        moved = model_output.batch.reorder(self.row, block.start + in_line, places)
        return len(self.row.output) if moved else block.start + in_line


def logprob(model_output: ModelOutput, node: int, token: int) -> float:
    """The model's own log-probability of a token after a node."""
    arrays, place = model_output.arrays, model_output.first + node
    if not model_output.block.wanted.logits:
        if token == model_output.target(node):
            return float(arrays["target_logprobs"][place])
        if len(found := np.flatnonzero(arrays["top_ids"][place] == token)):
            return float(arrays["top_logprobs"][place, found[0]])
    return float(log_softmax(model_output.logits(node).astype(np.float64))[token])
