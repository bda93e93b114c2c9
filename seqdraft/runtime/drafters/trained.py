"""The trained drafters that a bundle has: opening one, and what they all share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from seqdraft.bundle import drafters as files
from seqdraft.bundle.graphs import ALTERNATIVES, Graph, Graphs
from seqdraft.bundle.manifest import FLOAT_TYPES
from seqdraft.engines.base import Operation, Run, Tensor
from seqdraft.errors import SeqdraftError
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.draft import NOTHING, Draft
from seqdraft.runtime.drafters.growth import by_place
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, INT
from seqdraft.runtime.model.decoder import Decoder, Pending
from seqdraft.runtime.model.launch import Arrays, Spec, Tensors, Work
from seqdraft.runtime.request.tokenizer import Text
from seqdraft.runtime.row import Row

# How often each of a place's alternatives is right, for shaping a tree before its tokens exist.
USUAL = (0.62, 0.12, 0.05, 0.03)
ALTERNATIVE_PRICE = 2.5  # a side branch's least chance, in units of the time that verifying a token takes


def make(kind: str, verifier: Decoder, text: Text) -> BaseDrafter:
    """The files are checked here, so a damaged drafter fails the calls that would use it, and no others."""
    bundle = verifier.batch.bundle
    folder = files.folder_in(bundle, kind)
    contents, header = files.check_files(folder), files.read_config(folder, files.Header)
    files.check_verifier(folder, header, bundle)
    if (contents.precision, contents.graph_version) != (bundle.manifest.precision, bundle.manifest.graph_version):
        raise SeqdraftError(
            f"The graphs in {folder} were written for another bundle. Write them again with "
            f"`seqdraft export {bundle.path} -o {bundle.path}`."
        )
    if header.kind != kind:
        raise files.damaged(folder, f"it holds a drafter of the kind {header.kind}")
    runner: type[TrainedDrafter] = resolve_name(f"{__package__}.{files.design_of(folder, header).runner}")
    return runner(verifier, text, folder, Graphs(folder, contents.graphs, verifier.batch.engine.targets))


def missing(kind: str, batch: Batch) -> str | None:
    if files.folder_in(batch.bundle, kind).is_dir():
        return None
    return f"This bundle has no {kind} drafter. Train one with `seqdraft train BUNDLE --kind {kind} -i SOURCES`."


class TrainedDrafter(BaseDrafter):
    """Its caches lie beside the verifier's, so its graphs run on every slot, whichever rows it is asked about."""

    own_caches = True
    reach: int  # the most tokens in a chain that it learnt to draft

    def __init__(self, verifier: Decoder, text: Text, folder: Path, graphs: Graphs) -> None:
        super().__init__(verifier, text)
        self.graph = graphs["draft"]
        self.dtype = FLOAT_TYPES[self.batch.bundle.manifest.precision]

    def load(self) -> None:
        for graph in (self.encoders[0].graph, self.graph):
            self.batch.engine.load(graph)

    def least_alternative(self, row: Row, block_size: int) -> float:
        """The chance at which a side branch is offered. A fixed block is a chain, unless it outgrows `reach`."""
        if not self.branches(row) or (row.fixed_block and block_size <= self.reach):
            return 1.0
        return 0.0 if row.fixed_block else ALTERNATIVE_PRICE * self.verifier.costs.slope(self.batch.size)

    def specs(self, given: Arrays) -> dict[str, Spec]:
        """Of the inputs `draft.NAME`. The verifier may have widened the caches since `given` was made."""
        shapes = {name: array.shape for name, array in given.items()}
        if shape := shapes.get("distances"):
            shapes["distances"] = (*shape[:2], self.batch.keys(shape[2]))
        return {f"draft.{name}": Spec(shapes[name], array.dtype) for name, array in given.items()}

    def run(self, graph: Graph, tensors: Tensors, **others: Tensor) -> Run:
        """The graph on the caches, the tensors `draft.NAME`, and `others`."""
        own = {name.removeprefix("draft."): tensor for name, tensor in tensors.items() if name.startswith("draft.")}
        return Run.of(graph, self.batch.pool.tensors(self.batch.size) | own | others)


class OnePassDrafter(TrainedDrafter):
    """Gives every place's alternatives in one run."""

    @abstractmethod
    def inputs(self, rows: Sequence[Row], count: int, picks: int) -> tuple[dict[str, np.ndarray], Tensors]:
        """The graph's inputs for `count` places, padded to `picks`: those from the host, and any on the device."""

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        count, least = self._places(rows, block_size), self.least_alternative(rows[0], block_size)
        pending = self._pending(rows, count)
        launch = self.batch.launcher.get(pending.key, pending.work)
        pending.write(launch.arrays)
        launch.run()
        confidence = np.nan_to_num(launch.arrays["draft.confidence"][:, :count])
        ids = launch.arrays["drafted"].reshape(len(confidence), -1, ALTERNATIVES)[:, :count]
        drafts = []
        for row in rows:
            tokens, sure = ids[row.slot].T.tolist(), confidence[row.slot].T.tolist()
            if max(sure[1]) <= least or least >= 1 or not self.branches(row):
                drafts.append(Draft(tuple(tokens[0]), sure[0]))
            else:
                room = row.room(block_size)
                by_depth = ids[row.slot, :room].tolist(), confidence[row.slot, :room].tolist()
                drafts.append(by_place(*by_depth, block_size, least, row.rules.ends) if room else NOTHING)
        return drafts

    def queue(self, rows: Sequence[Row], block_size: int, depth: int) -> tuple[Draft, Pending]:
        count = self._places(rows, block_size)
        return _unseen(count, block_size, self.least_alternative(rows[0], block_size) < 1), self._pending(rows, count)

    def _places(self, rows: Sequence[Row], block_size: int) -> int:
        """Where verifying them is dear, the far places would go unused."""
        most = max(1, min(block_size, self.reach))
        if rows[0].fixed_block:
            return most
        return min(most, max(2, round(1.25 / self.verifier.costs.slope(self.batch.size) ** 0.5)))

    def _pending(self, rows: Sequence[Row], count: int) -> Pending:
        size, picks = self.batch.size, self.batch.engine.bucket("block", count)
        given, others = self.inputs(rows, count, picks)
        given = {name: array for name, array in given.items() if name in self.graph.inputs}

        def operations(tensors: Tensors) -> list[Operation]:
            return [self.run(self.graph, tensors, ids=tensors["drafted"].view(size, picks, ALTERNATIVES), **others)]

        def work() -> Work:
            outputs = {"drafted": Spec((size, picks * ALTERNATIVES), INT)}
            outputs["draft.confidence"] = Spec((size, picks, ALTERNATIVES), FLOAT)
            return Work(self.specs(given), outputs, operations)

        shapes = tuple([array.shape for array in given.values()])
        return Pending((self.graph, self.batch.shape(), shapes, *others.values()), work, partial(write_inputs, given))


def write_inputs(given: Arrays, arrays: Arrays) -> None:
    for name, array in given.items():
        if (own := arrays[f"draft.{name}"]).shape == array.shape:
            own[...] = array
        else:  # the further keys are hidden
            own[..., : array.shape[2]], own[..., array.shape[2] :] = array, 0


@lru_cache(maxsize=256)
def _unseen(count: int, budget: int, branching: bool) -> Draft:
    """A draft whose tokens are places in `drafted`."""
    tokens = (-1 - np.arange(count * ALTERNATIVES).reshape(count, ALTERNATIVES)).tolist()
    if not branching:
        return Draft(tuple(place[0] for place in tokens), USUAL[:1] * count)
    return by_place(tokens, [USUAL] * count, budget, 0.0, ())
