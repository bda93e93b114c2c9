"""The decoder that runs the user's own model, in whichever form the bundle has for the engine."""

from functools import partial

import numpy as np

from seqdraft.bundle.graphs import UNDECIDED, Graph
from seqdraft.engines.base import Operation, Run
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, INT
from seqdraft.runtime.model.decoder import Decoder, Shape, by_node
from seqdraft.runtime.model.edits import EDITS, edit_specs
from seqdraft.runtime.model.launch import Arrays, Launcher, Spec, Tensors, Work

SMALL_HEAD = 1 << 19  # weights that take less time to read than a shortlist takes to make
SHORTLISTED = frozenset(("ids", "ranks"))  # the needs that it can meet


def open_verifier(batch: Batch) -> Decoder:
    graphs, architecture = batch.graphs, batch.bundle.manifest.architecture
    if "shortlist" in graphs and architecture.decoder.vocab_size * architecture.width > SMALL_HEAD:
        return Shortlisted(batch, graphs["body"], graphs["head"])
    return Decoder(batch, graphs["body"], graphs["head"]) if "body" in graphs else Decoder(batch, graphs["verify"])


class Shortlisted(Decoder):
    """Finds the best ids from an int8 head where an error bound proves them, and from the fp32 head elsewhere."""

    def __init__(self, batch: Batch, body: Graph, head: Graph) -> None:
        super().__init__(batch, body, head)
        self._aside = Launcher(batch.engine, batch.scratch, "undecided")

    def load(self) -> None:
        super().load()
        self.batch.engine.load(self.batch.graphs["shortlist"])

    def logits(self, node: int) -> np.ndarray:
        if "logits" in self._tensors:
            return super().logits(node)
        return self._exactly(np.array([node]), {}, "logits")["logits"][0, 0].copy()

    def _chain(self, shape: Shape) -> tuple[list[Graph], list[str]]:
        if not shape.needs <= SHORTLISTED:
            return super()._chain(shape)
        wanted = ["ranked", *["ranked_scores"] * ("ranks" in shape.needs), *(EDITS if shape.edits else ())]
        return [self.graphs[0], self.batch.graphs["shortlist"]], wanted

    def _read(self, arrays: Arrays, shape: Shape) -> tuple[list[int], Arrays]:
        if "ranked" not in arrays:
            return super()._read(arrays, shape)
        outputs: Arrays = {name: by_node(arrays[name]) for name in ("ranked", "ranked_scores") if name in arrays}
        edits = {name: by_node(arrays[name]) for name in EDITS} if shape.edits else {}
        ids = _best_allowed(outputs["ranked"], *edits.values()) if edits else outputs["ranked"][:, 0].copy()
        if len(nodes := np.flatnonzero(ids == UNDECIDED)):
            exact = self._exactly(nodes, edits, "ruled_ids" if edits else "ids")
            ids[nodes] = np.where(exact["ids"][0] < 0, -1, exact["ruled_ids" if edits else "ids"][0])
        return ids.tolist(), outputs

    def _exactly(self, nodes: np.ndarray, edits: Arrays, wanted: str) -> Arrays:
        """The fp32 head's outputs at some nodes of the latest call, each [1, nodes, ...]."""
        key = (len(nodes), edits["edit_ids"].shape[1] if edits else 0, wanted)
        launch = self._aside.get(key, partial(self._head_work, *key))
        states = self.batch.engine.download(self.states.tensor().rows(0, int(nodes[-1]) + 1))
        for name, array in (edits | {"hidden": states}).items():
            launch.arrays[name][0] = array[nodes]
        launch.run()
        return launch.arrays

    def _head_work(self, count: int, edits: int, wanted: str) -> Work:
        nodes, architecture = (1, count), self._architecture
        graphs = [self.graphs[1], *[self.batch.graphs["rules"]] * bool(edits)]
        inputs = {"hidden": Spec((*nodes, architecture.width), FLOAT)} | (edit_specs(nodes, edits) if edits else {})
        outputs = {name: Spec(nodes, INT) for name in ("ids", "ruled_ids")}
        outputs["logits"] = Spec((*nodes, architecture.decoder.vocab_size), FLOAT)

        def operations(tensors: Tensors) -> list[Operation]:
            return [Run.of(graph, tensors) for graph in graphs]

        return Work(inputs, outputs, operations)


def _best_allowed(ranked: np.ndarray, edited: np.ndarray, penalties: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """The first id that is not banned. [nodes, RANKED] and [nodes, edits] -> [nodes]

    Edits that only lower scores cannot lift another id past it. If it is lowered itself, it is UNDECIDED.
    """
    listed = ranked[..., None] == edited[..., None, :]
    banned = (listed & (biases == -np.inf)[..., None, :]).any(axis=-1)
    lowered = (listed & ((penalties != 1) | (biases != 0))[..., None, :]).any(axis=-1)
    lifted = ((penalties < 1) | (biases > 0)).any(axis=-1, keepdims=True)
    first = banned.argmin(axis=-1, keepdims=True)
    return np.take_along_axis(np.where(lowered | lifted, UNDECIDED, ranked), first, axis=-1)[..., 0]
