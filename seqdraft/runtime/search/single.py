"""Greedy decoding, sampling and relaxed acceptance: one output, and a rule for how much of a draft to keep."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, TreeBlock
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.row import Row
from seqdraft.runtime.search import Step
from seqdraft.runtime.search.acceptance import Exact
from seqdraft.runtime.search.base import Hypothesis, Search
from seqdraft.runtime.search.logarithms import log_softmax
from seqdraft.runtime.search.rules import Ids


class SingleSearch(Search):
    def __init__(self, row: Row, rule: Exact, *, logprobs: bool = False, trace: bool = False) -> None:
        super().__init__(row)
        self._rule, self._reports, self._traces = rule, logprobs, trace
        self._notes = logprobs or trace

    def block(self, batch: Batch) -> Block:
        row, drafts, self.drafts = self.row, self.drafts, ()
        unread = row.unread()
        read = len(unread) - 1
        if not drafts or not (draft := drafts[0]).tokens:
            return Block(row, unread[: batch.max_block + 1], row.cached, read)
        if draft.parents is None:
            return Block(row, unread + tuple(draft.tokens), row.cached, read)
        parents = (*range(-1, read), *[read + 1 + parent for parent in draft.parents])
        return TreeBlock(row, unread + tuple(draft.tokens), row.cached, read, parents)

    def advance(self, verdict: Verdict) -> None:
        row, rules, block = self.row, self.row.rules, verdict.block
        if self._reports:
            forced = range(len(self.logprobs), min(len(row.output), block.start + len(block.tokens)))
            self.logprobs += [logprob(verdict, place - block.start, row.output[place]) for place in forced]
        if block.read >= len(block.tokens):  # a forced prefix is longer than a block
            row.cached += len(block.tokens)
            return
        tokens, nodes = self._rule.keep(verdict)
        tokens = rules.until_stop(row.output, tokens)
        last, trunk = nodes[len(tokens) - 1], block.trunk
        if self._notes:
            self.note(verdict, tokens, nodes)
        row.output = output = row.output + tokens
        row.cached, row.newest_state = len(output), (verdict.decoder.states, verdict.first + last)
        if last >= trunk:
            self._graft(verdict, last)
        row.overruled = (block.tokens[last + 1 : trunk], verdict.ids[last:]) if last + 2 < trunk else None
        if rules.finished(output):
            self.hypotheses = [Hypothesis(output, tuple(self.logprobs))]

    def note(self, verdict: Verdict, tokens: Ids, nodes: Sequence[int]) -> None:
        """Record the tokens that are about to be added. `nodes` has the one that chose each."""
        if self._reports:
            self.logprobs += [logprob(verdict, node, token) for node, token in zip(nodes, tokens, strict=False)]
        if self._traces:
            block, forced = verdict.block, () if self.trace else self.row.output
            parted = max(node for node in block.path(nodes[len(tokens) - 1]) if node < block.trunk)
            self.trace.append(Step(forced + tokens[:-1], block.tokens[parted + 1 : block.trunk], tokens[-1]))

    def _graft(self, verdict: Verdict, last: int) -> None:
        """A side branch was kept. Its keys move into line, or else are read again with the next block."""
        block = verdict.block
        path = block.path(last)
        in_line = sum(node == place for place, node in enumerate(path))
        places = [block.start + node for node in path[in_line:]]
        if not verdict.decoder.batch.reorder(self.row, block.start + in_line, places):
            self.row.cached = block.start + in_line


def logprob(verdict: Verdict, node: int, token: int) -> float:
    """The model's own log-probability of a token after a node."""
    arrays, place = verdict.arrays, verdict.first + node
    if verdict.block.row.needs != "logits":
        if token == verdict.block.target(node):
            return float(arrays["target_logprobs"][place])
        if len(found := np.flatnonzero(arrays["top_ids"][place] == token)):
            return float(arrays["top_logprobs"][place, found[0]])
    return float(log_softmax(verdict.logits(node).astype(np.float64))[token])
