"""A faster LM head for fp32 on a CPU.

An int8 copy of the head gives the argmax wherever a bound on the quantisation error proves that the fp32 head would
give the same id.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from seqdraft.bundle.graphs import Graph
from seqdraft.engines.base import Run, Tensor
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.block import WantedOutputs
from seqdraft.runtime.model.head import Head, HeadCall
from seqdraft.runtime.model.launch import Arrays, Binding, Launcher, LaunchPart, Tensors, specs_of


def verifier_head(batch: Batch) -> Head:
    """The fastest head for the user's own model that the bundle and the engine allow."""
    graphs, architecture = batch.graphs, batch.bundle.manifest.architecture
    if "shortlist" in graphs and architecture.decoder.vocab_size * architecture.width > batch.engine.small_head:
        return ShortlistHead(batch, graphs["body"], graphs["head"])
    return Head(batch, graphs["body"], graphs["head"]) if "body" in graphs else Head(batch, graphs["verify"])


class ShortlistHead(Head):
    """Ranks a shortlist of ids with the int8 head.

    The fp32 head runs for each node whose argmax the error bound cannot prove, and for passes that need probabilities.
    """

    steps_on_device = False

    def __init__(self, batch: Batch, body: Graph, head: Graph) -> None:
        super().__init__(batch, body, head)
        self._launcher = Launcher(batch.engine, batch.scratch, "unproved")

    def load(self) -> None:
        super().load()
        if not self.batch.bundle.manifest.architecture.source.timestamps:  # the timestamp rules need all logits
            self.batch.engine.load(self.batch.graphs["shortlist"])

    def edits_on_host(self, wanted: WantedOutputs) -> bool:
        return not (wanted.confidence or wanted.logprobs or wanted.top_k or wanted.logits)

    def graphs_and_outputs(self, call: HeadCall) -> tuple[list[Graph], list[str]]:
        if not self.edits_on_host(call.wanted):
            return super().graphs_and_outputs(call)
        return [self.graphs[0], self.batch.graphs["shortlist"]], ["ranked", "proved", "ranked_scores"]

    def read(self, outputs: Arrays, call: HeadCall, nodes: int, hidden: Tensor) -> list[int]:
        if "ranked" not in outputs:
            return super().read(outputs, call, nodes, hidden)
        ranked, scores, proved = outputs["ranked"], outputs["ranked_scores"], outputs["proved"][:, 0].tolist()
        ids = ranked[:, 0].tolist()
        for node, edits in call.node_edits:
            if edits.may_raise():
                proved[node] = False
            elif edits.touches(ids[node]):  # no id outside the shortlist can score more than the shortlist's last id
                order, edited = edits.rerank(ranked[node].tolist(), scores[node])
                ids[node], proved[node] = int(ranked[node, order[0]]), edited[0] > scores[node, -1]
        if not all(proved):
            unproved, listed = [node for node, sure in enumerate(proved) if not sure], dict(call.node_edits)
            exact = self._full_precision(unproved, hidden)
            self.check(exact["not_finite"])
            for node, logits in zip(unproved, exact["logits"][0], strict=True):
                if node in listed:
                    listed[node].apply(logits)
                ids[node] = int(logits.argmax())
        return ids

    def logits(self, node: int, tensors: Tensors) -> np.ndarray:
        if "logits" in tensors:
            return super().logits(node, tensors)
        return self._full_precision([node], tensors["hidden"])["logits"][0, 0].copy()

    def _full_precision(self, nodes: Sequence[int], hidden: Tensor) -> Arrays:
        """The fp32 head's outputs at some nodes of the latest forward pass, each [1, nodes, ...]."""
        (arrays,), _, run, _ = self._launcher.get(LaunchPart(len(nodes), partial(self._bind, len(nodes))))
        arrays["hidden"][0] = self.batch.engine.download(hidden.view(nodes[-1] + 1, hidden.shape[-1]))[nodes]
        run()
        return arrays

    def _bind(self, count: int) -> Binding:
        graph, sizes = self.graphs[1], {"batch": 1, "block": count}
        inputs, outputs = (specs_of(graph, sizes, names) for names in (graph.inputs, graph.outputs))
        return Binding(inputs, outputs, lambda tensors, *_: [Run.of(graph, tensors)])
