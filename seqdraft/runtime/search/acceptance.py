"""Acceptance rules: which of a draft's tokens are kept, and the one that the verifier adds."""

from collections.abc import Sequence

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.settings.groups import Acceptance

Kept = tuple[Ids, Sequence[int]]  # the new tokens, and the node that chose each


class Exact:
    """Keep what greedy decoding would have written."""

    def keep(self, verdict: Verdict) -> Kept:
        block, ids = verdict.block, verdict.ids
        rules, tokens, node = block.row.rules, block.tokens, block.read
        done, unseen = len(block.row.output), block.known < len(tokens)
        unchecked = unseen and (rules.exact or rules.edits(done))  # the device chose without all of the rules
        if type(block) is not Block or rules.forced or block.wanted.logits or unchecked:
            return self.walk(verdict)
        if block.stepped:
            return tuple(ids[: rules.limit - done]), range(len(ids))
        while node + 1 < len(tokens) and tokens[node + 1] == ids[node]:
            node += 1
        return tuple(ids[block.read : node + 1]), range(block.read, node + 1)

    def walk(self, verdict: Verdict) -> Kept:
        """Follow the choices down the tree. Two branches may start alike, so several nodes can be reached."""
        block, row = verdict.block, verdict.block.row
        output, reached, nodes = row.output, [block.read], []
        while reached:
            node = reached[0]
            if (token := row.rules.forced.get(len(output))) is None:
                if node >= block.known and not _rules_held(verdict, node, output):
                    break
                token = self.choose(verdict, node, output)
            output += (token,)
            nodes.append(node)
            if row.rules.finished(output):
                break
            reached = [child for each in reached for child in block.children(each) if block.tokens[child] == token]
        return output[len(row.output) :], nodes

    def choose(self, verdict: Verdict, node: int, output: Ids) -> int:
        """The token that follows `output`, which leads to this node."""
        if verdict.block.wanted.logits:
            return int(verdict.block.row.rules.process(output, verdict.logits(node)).argmax())
        return verdict.ids[node]


class Relaxed(Exact):
    """Also keep a token that any of the lossy rules allows. Drafts arrive as chains, free of banned tokens."""

    keep = Exact.walk

    def __init__(self, options: Acceptance) -> None:
        self._options = options

    def choose(self, verdict: Verdict, node: int, output: Ids) -> int:
        block, rule, rules = verdict.block, self._options, verdict.block.row.rules
        scores = rules.process(output, verdict.logits(node)) if block.wanted.logits else None
        best = verdict.ids[node] if scores is None else int(scores.argmax())
        if node + 1 == len(block.tokens) or (token := block.tokens[node + 1]) == best:
            return best
        if scores is not None and scores[token] == -np.inf:
            return best
        if node - block.read < rule.accept_min_block - 1:
            return token
        # An end token is not on the scale, whichever ids it lies beside.
        if abs(token - best) <= rule.accept_distance and rules.ends.isdisjoint((token, best)):
            return token
        if rule.accept_top == 1:
            return best
        if scores is not None or (near := self._near_listed(verdict, node, output, token)) is None:
            scores = rules.process(output, verdict.logits(node)) if scores is None else scores
            rank = (scores > scores[token]).sum() + (scores[:token] == scores[token]).sum()
            near = rank < rule.accept_top and self._within(scores.max() - scores[token])
        return token if near else best

    def _near_listed(self, verdict: Verdict, node: int, output: Ids, token: int) -> bool | None:
        """Whether a token is among the best few, if the ids that came back with the verdict can tell."""
        arrays, place, top = verdict.arrays, verdict.first + node, self._options.accept_top
        if "top_ids" in arrays:
            ids, scores = (arrays[name][place, :top].tolist() for name in ("top_ids", "top_scores"))
            listed = [(each, score, True) for each, score in zip(ids, scores, strict=True)]
        else:  # the shortlist's, before any rule, and with a bound from where it proves nothing
            edits = verdict.block.row.rules.edits_after(output)
            if edits and edits.changed:
                return None
            columns = [arrays[name][place].tolist() for name in ("ranked", "ranked_scores", "proved")]
            entries = zip(*columns, strict=True)
            listed = [entry for entry in entries if not (edits and entry[2] and entry[0] in edits.banned)][:top]
        for listed_id, score, proved in listed:
            if not self._within(listed[0][1] - score):
                return False
            if not proved or listed_id == token:
                return proved or None
        return False if len(listed) == top else None

    def _within(self, shortfall: float) -> bool:
        return self._options.accept_tolerance is None or bool(shortfall <= self._options.accept_tolerance)


def _rules_held(verdict: Verdict, node: int, output: Ids) -> bool:
    """Whether the device's choice is valid, although the host could not list the bans and penalties for this node.

    That is so after a token made on the device. If the rules would change the choice, the next step makes it again.
    """
    block, rules = verdict.block, verdict.block.row.rules
    if block.wanted.logits:
        return True
    edits = rules.edits_after(output)
    if rules.exact:  # between its own steps the device follows the timestamps. A drafter's tokens were taken for text
        followed = block.stepped or rules.timestamps(output) == rules.timestamps((*block.row.output, 0))
        return followed and edits == rules.standing
    return edits is None or not (edits.lifts() or edits.touches(verdict.ids[node]))
