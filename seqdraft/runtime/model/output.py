"""What a forward pass gives back for one row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import UNLIMITED, Batch
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.call import HiddenStates
from seqdraft.runtime.model.head import Head
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.processors.edits import LogitEdits


class BatchOutput(NamedTuple):
    """The outputs of one forward pass for all rows. The next pass overwrites the buffers."""

    batch: Batch
    head: Head
    states: HiddenStates
    tensors: Tensors  # on the device
    arrays: Arrays  # on the host, each [nodes of all rows, ...]


class Candidates(NamedTuple):
    """The best tokens after a node, in order."""

    ids: list[int]
    scores: np.ndarray  # float32, after the logits processors
    logprobs: list[float]


class ModelOutput:
    """The model's outputs for one row's block."""

    __slots__ = ("batch_output", "block", "first", "ids")

    # The host applies logits processors by listing logit edits for each node before the pass, but only for nodes
    # whose tokens it knows. This is the number of such nodes, which is all of them except in `UncheckedOutput`.
    _known_nodes = UNLIMITED
    all_valid = True  # `is_valid` holds at every node

    def __init__(self, block: Block, ids: list[int], first: int, batch_output: BatchOutput) -> None:
        self.block = block
        self.ids = ids  # the best allowed id after each node
        self.first = first  # the index of the block's first node in `arrays`
        self.batch_output = batch_output

    @property
    def arrays(self) -> Arrays:
        return self.batch_output.arrays

    @property
    def batch(self) -> Batch:
        return self.batch_output.batch

    def logits(self, node: int) -> np.ndarray:
        """[vocabulary], before any logits processor. This costs a trip to the device unless some row wanted logits."""
        if "logits" in self.arrays:
            return np.asarray(self.arrays["logits"][self.first + node])
        return self.batch_output.head.logits(self.first + node, self.batch_output.tensors)

    def candidates(self, count: int, *, renormalize: bool) -> Sequence[Candidates | None]:
        """The best `count` tokens after each node, or None for a node that another forward pass must score again.

        With `renormalize`, the scores are log-probabilities among the tokens that the logits processors allow.
        """
        arrays, nodes = self.batch_output.arrays, slice(self.first, self.first + len(self.block.tokens))
        ids, scores, logprobs = (arrays[name][nodes, :count] for name in ("top_ids", "top_scores", "top_logprobs"))
        mass = arrays["mass"][nodes, None]
        scores = scores - np.log(np.where(mass > 0, mass, 1)) if renormalize else scores.copy()
        return list(map(Candidates, ids.tolist(), scores, logprobs.tolist()))

    def target(self, node: int) -> int:
        """The token whose log-probability after this node is in the array `target_logprobs`."""
        return self.block.target(node, min(self._known_nodes, len(self.block.tokens)))

    def is_valid(self, node: int, output: Ids) -> bool:
        """Whether the choice after a node agrees with the logits processors. `output` is the path to the node."""
        return True

    def commit(self, last: int) -> int:
        """Keep the path to node `last` in the KV cache, and roll back the rest of the block.

        The row's output must already end with the token that `last` chose. -> the forward passes that the path took
        """
        block = self.block
        row, chain = block.row, block.chain_length()
        slot = row.slot
        slot.filled = len(row.output) if last < chain else self._keep_branch(last)
        slot.newest_state = self.batch_output.states, self.first + last
        row.rejected = (block.tokens[last + 1 : chain], self.ids[last:]) if last + 2 < chain else None
        return 1

    def _keep_branch(self, last: int) -> int:
        """After a side branch is accepted, make its KV cache entries contiguous with the output, if the engine can.

        -> the number of valid entries in the cache
        """
        block = self.block
        path = block.path(last)
        contiguous = sum(node == place for place, node in enumerate(path))
        places = [block.start + node for node in path[contiguous:]]
        moved = self.batch.reorder(block.row, block.start + contiguous, places)
        return len(block.row.output) if moved else block.start + contiguous


class UncheckedOutput(ModelOutput):
    """For a block whose later tokens were made on the device, so that the host could list no edits for those nodes.

    The choices there are checked afterwards. A choice that an edit would have changed is made again in the next step.
    """

    __slots__ = ("_known_nodes", "all_valid")

    # Whether the device followed Whisper's timestamp rules through the later tokens. The device treats every token of a
    # drafter as text, so its state of the rules is wrong after a drafted timestamp.
    _tracks_timestamps = False

    def __init__(self, block: Block, ids: list[int], first: int, batch_output: BatchOutput, known_nodes: int) -> None:
        super().__init__(block, ids, first, batch_output)
        processors = block.row.processors
        self._known_nodes = known_nodes
        self.all_valid = not (processors.renormalizes or processors.may_edit(len(block.row.output)))

    def candidates(self, count: int, *, renormalize: bool) -> Sequence[Candidates | None]:
        candidates = list(super().candidates(count, renormalize=renormalize))
        edits_after, known = self.block.row.processors.edits_after, self._known_nodes
        for node, output in () if self.all_valid else self.block.outputs():
            if node >= known and (edits := edits_after(output)):
                candidates[node] = self._edited_candidates(node, count, edits)
        return candidates

    def is_valid(self, node: int, output: Ids) -> bool:
        row = self.block.row
        if node < self._known_nodes or self.block.wanted.logits:
            return True
        processors, edits = row.processors, row.processors.edits_after(output)
        if not processors.renormalizes:
            return edits is None or not (edits.may_raise() or edits.touches(self.ids[node]))
        tracked = self._tracks_timestamps or processors.timestamps(output) == processors.timestamps((*row.output, 0))
        return tracked and edits == processors.constant_edits

    def _edited_candidates(self, node: int, count: int, edits: LogitEdits) -> Candidates | None:
        """Apply logit edits to a node that was scored without them.

        Return None if the edits could promote an id from outside the fetched top k into the candidates.
        """
        arrays, index = self.batch_output.arrays, self.first + node
        ids, scores = arrays["top_ids"][index], arrays["top_scores"][index]
        order, edited = edits.rerank(ids.tolist(), scores)
        best = order[:count]
        if edits.may_raise() or not edited[len(best) - 1] > scores[-1]:
            return None
        return Candidates(ids[best].tolist(), edited[:count], arrays["top_logprobs"][index, best].tolist())


class MultiStepOutput(UncheckedOutput):
    """For several greedy steps in one launch. The block has grown by the chosen tokens, as if by a perfect draft."""

    __slots__ = ()
    _tracks_timestamps = True

    def commit(self, last: int) -> int:
        """Each node took a forward pass of its own, and no node was drafted, so the row has no rejected draft."""
        row = self.block.row
        slot = row.slot
        slot.filled, row.rejected = len(row.output), None
        # The steps lie one after another in the buffer of hidden states, each with all the rows.
        slot.newest_state = self.batch_output.states, last * self.batch_output.batch.size + slot.index
        return last + 1
