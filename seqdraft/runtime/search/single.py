"""Greedy decoding, sampling and relaxed acceptance: one output, and a rule for how much of a draft to keep."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.draft import NO_DEVICE_DRAFT, NOTHING
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import BEST, LOGITS, Block, TreeBlock, Wanted
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.result import Step
from seqdraft.runtime.row import Row
from seqdraft.runtime.rules.logarithms import log_softmax
from seqdraft.runtime.search.acceptance import Exact
from seqdraft.runtime.search.base import Hypothesis, Search


class SingleSearch(Search):
    def __init__(self, row: Row, wanted: Wanted, rule: Exact, *, logprobs: bool = False, trace: bool = False) -> None:
        super().__init__(row, wanted)
        self._rule, self._reports, self._traces = rule, logprobs, trace
        self._notes = logprobs or trace
        self._greedy = wanted._replace(confidence=False) == BEST and not (row.lossy or trace)

    def block(self, batch: Batch) -> Block:
        row, unread = self.row, self.row.unread()
        start, read = row.slot.filled, len(unread) - 1
        if not self.drafts and not self.device_drafts:
            return Block(row, unread[: batch.max_block + 1], start, read, self.wanted)
        draft, deferred = (*self.drafts, NOTHING)[0], (*self.device_drafts, NO_DEVICE_DRAFT)[0]
        self.drafts = self.device_drafts = ()
        tokens = (unread + tuple(draft.tokens))[: batch.max_block + 1]
        if not (draft.tokens and (draft.parents or deferred.places)) and deferred.is_chain:
            return Block(row, tokens, start, read, self.wanted, deferred.places)
        parents = (*range(-1, read), *[read + 1 + parent for parent in draft.tree()])
        parents += tuple([len(tokens) + parent if parent >= 0 else read for parent in deferred.parents])
        return TreeBlock(row, tokens, start, read, parents, self.wanted, deferred.places)

    def greedy_steps(self) -> int:
        row, done = self.row, len(self.row.output)
        if not self._greedy or row.slot.filled != done:
            return 0
        return 1 if done in row.rules.forced else row.rules.limit - done

    def takes_device_drafts(self) -> bool:
        """The host can check afterwards that no rule would have changed a best id, but not a whole list of scores."""
        row, checkable = self.row, self.wanted in (BEST, LOGITS) or self.row.rules.exact
        return not row.lossy and (checkable or not row.rules.edits(len(row.output)))

    def advance(self, verdict: Verdict) -> None:
        row, rules, block = self.row, self.row.rules, verdict.block
        if self._reports:
            forced = range(len(self.logprobs), min(len(row.output), block.start + len(block.tokens)))
            self.logprobs += [logprob(verdict, place - block.start, row.output[place]) for place in forced]
        if block.read >= len(block.tokens):  # a forced prefix is longer than a block
            row.slot.keep(block.start + len(block.tokens))
            return
        tokens, nodes = self._rule.keep(verdict)
        tokens = rules.until_stop(row.output, tokens)
        last, trunk = nodes[len(tokens) - 1], block.trunk
        if self._notes:
            self.note(verdict, tokens, nodes)
        row.output = output = row.output + tokens
        row.slot.keep(len(output) if last < trunk else self._keep_branch(verdict, last), verdict.state(last))
        if block.stepped:
            self.steps += len(tokens) - 1
        drafted = last + 2 < trunk and not block.stepped
        row.rejected = (block.tokens[last + 1 : trunk], verdict.ids[last:]) if drafted else None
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

    def _keep_branch(self, verdict: Verdict, last: int) -> int:
        """A side branch was kept. Its keys move into line, or else are read again. -> the places that are then right"""
        block = verdict.block
        path = block.path(last)
        in_line = sum(node == place for place, node in enumerate(path))
        places = [block.start + node for node in path[in_line:]]
        moved = verdict.decoder.batch.reorder(self.row, block.start + in_line, places)
        return len(self.row.output) if moved else block.start + in_line


def logprob(verdict: Verdict, node: int, token: int) -> float:
    """The model's own log-probability of a token after a node."""
    arrays, place = verdict.arrays, verdict.first + node
    if not verdict.block.wanted.logits:
        if token == verdict.block.target(node):
            return float(arrays["target_logprobs"][place])
        if len(found := np.flatnonzero(arrays["top_ids"][place] == token)):
            return float(arrays["top_logprobs"][place, found[0]])
    return float(log_softmax(verdict.logits(node).astype(np.float64))[token])
