"""Acceptance rules: which of a draft's tokens are accepted, and which token the verifier adds."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.output import ModelOutput
from seqdraft.runtime.settings.groups import Acceptance

Kept = tuple[Ids, Sequence[int]]  # the new tokens, and the node that chose each


class GreedyAcceptance:
    """Accepts the tokens that greedy decoding would have written."""

    def keep(self, model_output: ModelOutput) -> Kept:
        """The usual case, a chain with nothing to apply on the host, needs only a comparison of ids."""
        block = model_output.block
        if type(block) is not Block or block.row.processors.forced or block.wanted.logits or not model_output.all_valid:
            return self.walk(model_output)
        ids, tokens = model_output.ids, block.tokens
        first = block.first_choice
        end, size = first + 1, len(tokens)
        if end == size or tokens[end] != ids[first]:  # there is no draft, or its first token is rejected
            return (ids[first],), (first,)
        while end < size and tokens[end] == ids[end - 1]:
            end += 1
        return tuple(ids[first:end]), range(first, end)

    def walk(self, model_output: ModelOutput) -> Kept:
        """Follow the choices down the tree. Two branches may start alike, so several nodes can be reached at once."""
        block, row = model_output.block, model_output.block.row
        output, reached, nodes = row.output, [block.first_choice], []
        while reached:
            node = reached[0]
            if (token := row.processors.forced.get(len(output))) is None:
                if not model_output.is_valid(node, output):
                    break
                token = self.choose(model_output, node, output)
            output += (token,)
            nodes.append(node)
            if row.processors.finished(output):
                break
            reached = [child for each in reached for child in block.children(each) if block.tokens[child] == token]
        return output[len(row.output) :], nodes

    def choose(self, model_output: ModelOutput, node: int, output: Ids) -> int:
        """The token to write after `output`, which is the path to `node`."""
        if model_output.block.wanted.logits:
            return int(model_output.block.row.processors.process(output, model_output.logits(node)).argmax())
        return model_output.ids[node]


class RelaxedAcceptance(GreedyAcceptance):
    """Also accepts a token that any of the lossy rules allows. Drafts arrive as chains, free of banned tokens."""

    keep = GreedyAcceptance.walk

    def __init__(self, options: Acceptance) -> None:
        self._options = options

    def choose(self, model_output: ModelOutput, node: int, output: Ids) -> int:
        block, rule, processors = model_output.block, self._options, model_output.block.row.processors
        scores = processors.process(output, model_output.logits(node)) if block.wanted.logits else None
        best = model_output.ids[node] if scores is None else int(scores.argmax())
        if node + 1 == len(block.tokens) or (token := block.tokens[node + 1]) == best:
            return best
        if scores is not None and scores[token] == -np.inf:
            return best
        if node - block.first_choice < rule.accept_min_block - 1:
            return token
        # The distance between ids stands for a distance between values, and an end token has no value.
        if abs(token - best) <= rule.accept_distance and processors.ends.isdisjoint((token, best)):
            return token
        if rule.accept_top == 1:
            return best
        if scores is not None or (near := self._is_in_fetched_top(model_output, node, output, token)) is None:
            scores = processors.process(output, model_output.logits(node)) if scores is None else scores
            rank = (scores > scores[token]).sum() + (scores[:token] == scores[token]).sum()
            near = rank < rule.accept_top and self._within_tolerance(scores.max() - scores[token])
        return token if near else best

    def _is_in_fetched_top(self, model_output: ModelOutput, node: int, output: Ids, token: int) -> bool | None:
        """Whether a token is within `accept_top` and the tolerance, or None if the fetched top ids cannot tell."""
        arrays, place, top = model_output.arrays, model_output.first + node, self._options.accept_top
        if "top_ids" in arrays:
            ids, scores = (arrays[name][place, :top].tolist() for name in ("top_ids", "top_scores"))
            listed = [(each, score, True) for each, score in zip(ids, scores, strict=True)]
        else:
            # `ShortlistHead` gives its ids before any logit edit. `proved` is true for the ranks that the head's error
            # bound guarantees.
            edits = model_output.block.row.processors.edits_after(output)
            if edits and edits.changed:
                return None
            columns = [arrays[name][place].tolist() for name in ("ranked", "ranked_scores", "proved")]
            entries = zip(*columns, strict=True)
            listed = [entry for entry in entries if not (edits and entry[2] and entry[0] in edits.banned)][:top]
        for listed_id, score, proved in listed:
            if not self._within_tolerance(listed[0][1] - score):
                return False
            if not proved or listed_id == token:
                return proved or None
        return False if len(listed) == top else None

    def _within_tolerance(self, shortfall: float) -> bool:
        return self._options.accept_tolerance is None or bool(shortfall <= self._options.accept_tolerance)
