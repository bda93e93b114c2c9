"""What a forward pass gives back for one row."""

from typing import NamedTuple

import numpy as np

from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.batch import UNLIMITED, Batch
from seqdraft.runtime.model.block import Block
from seqdraft.runtime.model.call import HiddenStates
from seqdraft.runtime.model.head import Head
from seqdraft.runtime.model.launch import Arrays, Tensors


class BatchOutput(NamedTuple):
    """The outputs of one forward pass for all rows. The next pass overwrites the buffers."""

    batch: Batch
    head: Head
    states: HiddenStates
    tensors: Tensors  # on the device
    arrays: Arrays  # on the host, each [nodes of all rows, ...]


class ModelOutput:
    """The model's outputs for one row's block."""

    __slots__ = ("block", "first", "ids", "whole")

    # The host applies logits processors by listing logit edits for each node before the pass, but only for nodes
    # whose tokens it knows. This is the number of such nodes, which is all of them except in `UncheckedOutput`.
    known_nodes = UNLIMITED
    all_valid = True  # `is_valid` holds at every node
    multi_step = False  # each node took a forward pass of its own, and no node came from a drafter

    def __init__(self, block: Block, ids: list[int], first: int, whole: BatchOutput) -> None:
        self.block = block
        self.ids = ids  # the best allowed id after each node
        self.first = first  # the index of the block's first node in `arrays`
        self.whole = whole

    @property
    def arrays(self) -> Arrays:
        return self.whole.arrays

    @property
    def batch(self) -> Batch:
        return self.whole.batch

    def logits(self, node: int) -> np.ndarray:
        """[vocabulary], before any logits processor. This costs a trip to the device unless some row wanted logits."""
        if "logits" in self.arrays:
            return np.asarray(self.arrays["logits"][self.first + node])
        return self.whole.head.logits(self.first + node, self.whole.tensors)

    def hidden_state(self, node: int) -> tuple[HiddenStates, int]:
        """The buffer that holds the decoder's output at a node, and the index in that buffer."""
        return self.whole.states, self.first + node

    def target(self, node: int) -> int:
        """The token whose log-probability after this node is in the array `target_logprobs`."""
        return self.block.target(node, min(self.known_nodes, len(self.block.tokens)))

    def is_valid(self, node: int, output: Ids) -> bool:
        """Whether the choice after a node agrees with the logits processors. `output` is the path to the node."""
        return True


class UncheckedOutput(ModelOutput):
    """For a block whose later tokens were made on the device, so that the host could list no edits for those nodes.

    The choices there are checked afterwards. A choice that an edit would have changed is made again in the next step.
    """

    __slots__ = ("all_valid", "known_nodes")

    def __init__(self, block: Block, ids: list[int], first: int, whole: BatchOutput, known_nodes: int) -> None:
        super().__init__(block, ids, first, whole)
        processors = block.row.processors
        self.known_nodes = known_nodes
        self.all_valid = not (processors.renormalizes or processors.may_edit(len(block.row.output)))

    def is_valid(self, node: int, output: Ids) -> bool:
        row = self.block.row
        if node < self.known_nodes or self.block.wanted.logits:
            return True
        processors, edits = row.processors, row.processors.edits_after(output)
        if not processors.renormalizes:
            return edits is None or not (edits.may_raise() or edits.touches(self.ids[node]))
        # The device tracks Whisper's timestamp rules from step to step, but takes a drafter's tokens for text.
        tracked = self.multi_step or processors.timestamps(output) == processors.timestamps((*row.output, 0))
        return tracked and edits == processors.constant_edits


class MultiStepOutput(UncheckedOutput):
    """For several greedy steps in one launch. The block has grown by the chosen tokens, as if by a perfect draft."""

    __slots__ = ()
    multi_step = True

    def hidden_state(self, node: int) -> tuple[HiddenStates, int]:
        """The steps lie one after another in the buffer, each with all the rows."""
        return self.whole.states, node * self.batch.size + self.block.row.slot.index
