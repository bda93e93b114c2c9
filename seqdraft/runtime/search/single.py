"""The search for a single output, in greedy decoding, sampling and relaxed acceptance."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.draft import Draft
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import BEST, Block, TreeBlock, WantedOutputs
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
        self._rule, self._wants_logprobs, self._wants_trace = rule, logprobs, trace
        self._records_tokens = logprobs or trace
        self.plain_greedy = wanted._replace(confidence=False) == BEST and not (row.lossy or trace)

    def block(self, batch: Batch, drafts: Sequence[Draft]) -> Block:
        row = self.row
        start, output = row.slot.filled, row.output
        uncached = output[start - 1 :] if start else (row.processors.start, *output)
        newest = len(uncached) - 1
        if not drafts:
            return Block(row, uncached[: batch.max_block + 1], start, newest, self.wanted)
        draft = drafts[0]
        tokens = uncached + tuple(draft.tokens)
        if len(tokens) > batch.max_block + 1:
            tokens = tokens[: batch.max_block + 1]
        if not draft.parents:
            return Block(row, tokens, start, newest, self.wanted)
        parents = (*range(-1, newest), *[newest + 1 + parent for parent in draft.parents])
        return TreeBlock(row, tokens, start, newest, parents, self.wanted)

    def accept(self, model_output: ModelOutput) -> None:
        row, block = self.row, model_output.block
        processors, before = row.processors, row.output
        if self._wants_logprobs:
            forced = range(len(self.logprobs), min(len(before), block.start + len(block.tokens)))
            self.logprobs += [logprob(model_output, place - block.start, before[place]) for place in forced]
        if block.first_choice >= len(block.tokens):  # the block was only a part of a long forced prefix
            row.slot.keep(block.start + len(block.tokens))
            self.steps += 1
            return
        tokens, nodes = self._rule.keep(model_output)
        tokens, finished = processors.until_stop(before, tokens)
        if self._records_tokens:
            self.record_tokens(model_output, tokens, nodes)
        row.output = output = before + tokens
        self.steps += model_output.commit(nodes[len(tokens) - 1])
        if finished:
            self.hypotheses = [Hypothesis(output, tuple(self.logprobs))]

    def record_tokens(self, model_output: ModelOutput, tokens: Ids, nodes: Sequence[int]) -> None:
        """Record the tokens that are about to be added. `nodes` has the node that chose each token."""
        if self._wants_logprobs:
            self.logprobs += [logprob(model_output, node, token) for node, token in zip(nodes, tokens, strict=False)]
        if self._wants_trace:
            block, forced = model_output.block, () if self.trace else self.row.output
            chain = block.chain_length()
            last_on_chain = max(node for node in block.path(nodes[len(tokens) - 1]) if node < chain)
            self.trace.append(Step(forced + tokens[:-1], block.tokens[last_on_chain + 1 : chain], tokens[-1]))


def logprob(model_output: ModelOutput, node: int, token: int) -> float:
    """The model's own log-probability of a token after a node."""
    arrays, place = model_output.arrays, model_output.first + node
    if not model_output.block.wanted.logits:
        if token == model_output.target(node):
            return float(arrays["target_logprobs"][place])
        if len(found := np.flatnonzero(arrays["top_ids"][place] == token)):
            return float(arrays["top_logprobs"][place, found[0]])
    return float(log_softmax(model_output.logits(node).astype(np.float64))[token])
