"""What follows the decoder's layers on the device: the LM head, logit edits, and the argmax or top-k."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import NO_TIMESTAMPS, Graph
from seqdraft.engines.base import Tensor
from seqdraft.errors import SeqdraftError
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import Block, WantedOutputs
from seqdraft.runtime.model.launch import Arrays, Tensors
from seqdraft.runtime.processors.edits import LogitEdits

EDITS = ("edit_ids", "edit_penalties", "edit_biases")

NodeEdits = list[tuple[int, LogitEdits]]  # the edits at each node that has any, with nodes counted across rows


class NotFinite(SeqdraftError):
    pass


class HeadCall(NamedTuple):
    """What the head must compute in one forward pass, for all the rows together."""

    wanted: WantedOutputs
    edits: int  # the padded length of the longest list of edits for the device, or 0 if there are none
    node_edits: NodeEdits


class Head:
    """The LM head over the whole vocabulary, and the small graphs that reduce its logits on the device."""

    steps_on_device = True  # the chosen id can be the next step's token with no return to the host

    def __init__(self, batch: Batch, *graphs: Graph) -> None:
        """`graphs` together have the verify graph's inputs and outputs."""
        self.batch, self.graphs = batch, graphs

    def load(self) -> None:
        for graph in self.graphs:
            self.batch.engine.load(graph)

    def call_for(self, blocks: Sequence[Block], firsts: Sequence[int]) -> HeadCall:
        """`firsts` has the index of each block's first node among the nodes of all rows."""
        listed: NodeEdits = []
        wanted = blocks[0].wanted
        for index, block in enumerate(blocks):
            if block.wanted is not wanted:
                wanted = _union(wanted, block.wanted)
            row = block.row
            if len(row.output) < row.processors.edits_until and not block.wanted.logits:
                listed += _edits_by_node(block, firsts[index])
        if not listed or self.edits_on_host(wanted):
            return HeadCall(wanted, 0, listed)
        longest = max([len(banned) + len(changed) for _, (banned, changed) in listed])
        return HeadCall(wanted, self.batch.bucket("edits", longest), listed)

    def edits_on_host(self, wanted: WantedOutputs) -> bool:
        """Whether `read` applies the logit edits to fetched scores, so that the device needs no edits."""
        return False

    def graphs_and_outputs(self, call: HeadCall) -> tuple[list[Graph], list[str]]:
        """The graphs to run, and the outputs to fetch."""
        graphs, heads, wanted = list(self.graphs), self.batch.graphs, call.wanted
        fetched = ["ids", "not_finite", *["logits"] * wanted.logits]
        if wanted.confidence:
            graphs.append(heads["choice"])
            fetched += ["processed_ids", "processed_logprobs", "margins"]
        elif wanted.best and call.edits:
            graphs.append(heads["processed_argmax"])
            fetched.append("processed_ids")
        if wanted.ranked or wanted.logprobs or wanted.top_k:
            graphs.append(heads["scores"])
            fetched += ["top_ids", "top_scores", *["mass"] * wanted.mass, *["tied"] * bool(wanted.top_k)]
            fetched += ["top_logprobs", "target_logprobs"] * wanted.logprobs
        if wanted.no_speech:
            graphs.append(heads["silence"])
            fetched.append("no_speech")
        return graphs, fetched

    def write(self, arrays: Arrays, call: HeadCall, blocks: Sequence[Block], firsts: Sequence[int]) -> None:
        """Fill the inputs of the head's graphs."""
        if "no_speech_ids" in arrays:
            arrays["no_speech_ids"][:] = max(block.wanted.no_speech for block in blocks)
        if "edit_ids" not in arrays:
            return
        _write_edits([arrays[name] for name in EDITS], call.node_edits)
        if "later_edit_ids" in arrays:
            # The later steps of a multi-step launch get only each row's constant edits. The first step's edits include
            # the constant edits, so the arrays are large enough.
            choosing = [(row, block) for row, block in enumerate(blocks) if block.first_choice < len(block.tokens)]
            constant_edits = [(row, edits) for row, block in choosing if (edits := block.row.processors.constant_edits)]
            _write_edits([arrays[f"later_{name}"] for name in EDITS], constant_edits)
        if "targets" in arrays:
            _write_score_inputs(arrays, blocks, firsts)
        if "timestamps" in arrays:
            _write_timestamps(arrays["timestamps"].reshape(-1, len(NO_TIMESTAMPS)), blocks, firsts)

    def read(self, outputs: Arrays, call: HeadCall, nodes: int, hidden: Tensor) -> list[int]:
        """-> the best allowed id after each node.

        `outputs` are by node, and all after the first `nodes` are padding.
        """
        self.check(outputs["not_finite"][:nodes])
        return outputs["processed_ids" if "processed_ids" in outputs else "ids"].tolist()

    def logits(self, node: int, tensors: Tensors) -> np.ndarray:
        """[vocabulary], at one node of the latest forward pass."""
        logits = tensors["logits"]
        return self.batch.engine.download(logits.view(node + 1, logits.shape[2]).rows(node, 1))[0]

    def check(self, not_finite: np.ndarray) -> None:
        if b"\1" in not_finite.tobytes():  # this is quicker than `any` on a small array
            raise NotFinite(
                f"The model's scores are not finite in {self.batch.bundle.manifest.precision}, so no text "
                "was made. In fp16, activations have probably overflowed: use bf16 or fp32. Otherwise the "
                "weights are damaged: export them again."
            )


@lru_cache(maxsize=1024)
def _union(first: WantedOutputs, second: WantedOutputs) -> WantedOutputs:
    return WantedOutputs(*map(max, first, second))  # type: ignore[arg-type]


def _edits_by_node(block: Block, first: int) -> NodeEdits:
    processors = block.row.processors
    listed = [(first + node, edits) for node, output in block.outputs() if (edits := processors.edits_after(output))]
    if constant := processors.constant_edits:
        listed += [(first + node, constant) for node in range(block.known_nodes(), len(block.tokens))]
    return listed


def _write_edits(arrays: Sequence[np.ndarray], listed: NodeEdits) -> None:
    """Two different edits of one id would race, so each node's list is padded by repeating its last edit."""
    ids, penalties, biases = (array.reshape(-1, array.shape[2]) for array in arrays)
    ids[:], penalties[:], biases[:] = 0, 1, 0
    most = ids.shape[1]
    for node, (banned, changed) in listed:
        tokens = [*changed, *banned]
        ids[node] = tokens + tokens[-1:] * (most - len(tokens))
        if banned:
            biases[node, len(changed) :] = -np.inf
        if changed:
            values = list(changed.values())
            values += [] if banned else values[-1:] * (most - len(values))
            biases[node, : len(values)], penalties[node, : len(values)] = zip(*values, strict=True)


def _write_score_inputs(arrays: Arrays, blocks: Sequence[Block], firsts: Sequence[int]) -> None:
    targets, top_k_index, beams = (arrays[name].reshape(-1) for name in ("targets", "top_k_index", "beams"))
    targets[:], top_k_index[:], beams[:] = 0, 0, False
    for block, first in zip(blocks, firsts, strict=True):
        wanted, nodes = block.wanted, slice(first, first + len(block.tokens))
        if wanted.top_k:
            top_k_index[nodes] = min(wanted.top_k, arrays["top_ids"].shape[2]) - 1
        if wanted.beams:
            beams[nodes] = True
        if wanted.logprobs and (not wanted.beams or block.row.processors.forced):
            known = block.known_nodes()
            targets[nodes] = [block.target(node, known) for node in range(len(block.tokens))]


def _write_timestamps(states: np.ndarray, blocks: Sequence[Block], firsts: Sequence[int]) -> None:
    """Write each node's state of the timestamp rules. A placeholder is assumed to be text, and not a timestamp."""
    states[:] = NO_TIMESTAMPS
    for block, first in zip(blocks, firsts, strict=True):
        if (processors := block.row.processors).renormalizes and not block.wanted.logits:
            for node, output in block.outputs():
                states[first + node] = processors.timestamps(output)
            if (known := block.known_nodes()) < len(block.tokens):
                states[first + known : first + len(block.tokens)] = processors.timestamps((*block.row.output, 0))
