"""The trained drafters that a bundle has: opening one, and what they all share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from seqdraft.bundle import drafters as files
from seqdraft.bundle.graphs import ALTERNATIVES, Graph, Graphs
from seqdraft.engines.base import Copy, Operation, Run
from seqdraft.errors import SeqdraftError
from seqdraft.runtime.draft import NOTHING, DeviceDraft, Draft
from seqdraft.runtime.drafters.base import BaseDrafter
from seqdraft.runtime.drafters.growth import by_place
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, INT, output_fields, source_fields
from seqdraft.runtime.model.decoder import Decoder, QueuedDraft
from seqdraft.runtime.model.encoder import Encoder
from seqdraft.runtime.model.launch import Arrays, Binding, Part, Spec, Tensors
from seqdraft.runtime.row import Row
from seqdraft.runtime.text.tokenizer import Text

# How often each of a place's alternatives is right, for shaping a tree before its tokens exist.
USUAL, CHAIN = (0.62, 0.12, 0.05, 0.03), (1.0, 0.0, 0.0, 0.0)
ALTERNATIVE_PRICE = 2.5  # a side branch's least chance, in units of the time that verifying a token takes

Place = tuple[int, int]  # of a token on the device: how many parts back it was made, and where in that one's `drafted`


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
        self.encoders = [Encoder(graphs["source"], source_fields(graphs["source"]) + output_fields(self.graph))]

    def load(self) -> None:
        for graph in (self.encoders[0].graph, self.graph):
            self.batch.engine.load(graph)

    def least_alternative(self, row: Row, block_size: int) -> float:
        """The chance at which a side branch is offered. A fixed block is a chain, unless it outgrows `reach`."""
        if not self.branches(row) or (row.fixed_block and block_size <= self.reach):
            return 1.0
        return 0.0 if row.fixed_block else ALTERNATIVE_PRICE * self.verifier.costs.slope(self.batch.size)

    def part(self, graph: Graph, given: Arrays, others: Tensors, token_places: Sequence[Place] = ()) -> QueuedDraft:
        """One run of a graph on the caches, the host's inputs `given`, and `others` that lie on the device.

        It leaves `drafted` and `confidence`. With `token_places`, its tokens are copied from earlier parts' `drafted`.
        """
        batch, (size, picks) = self.batch, given["picks"].shape
        given = {name: array for name, array in given.items() if name in graph.inputs}

        def operations(tensors: Tensors, earlier: Sequence[Tensors]) -> list[Operation]:
            listed: list[Operation] = []
            for column, (back, place) in enumerate(token_places):
                drafted, tokens, step = earlier[-back]["drafted"], tensors["tokens"], INT.itemsize
                source, target = drafted.address + place * step, tokens.address + column * step
                listed.append(Copy(source, drafted.shape[1] * step, target, tokens.shape[1] * step, step, size))
            ids = tensors["drafted"].view(size, picks, ALTERNATIVES)
            return [*listed, Run.of(graph, batch.pool.tensors(size) | tensors | others | {"ids": ids})]

        def bind() -> Binding:
            inputs = {name: Spec(array.shape, array.dtype) for name, array in given.items()}
            if spec := inputs.get("distances"):  # the caches may have been widened since `given` was made
                inputs["distances"] = spec._replace(shape=(*spec.shape[:2], batch.keys(spec.shape[2])))
            outputs = {"drafted": Spec((size, picks * ALTERNATIVES), INT)}
            return Binding(inputs, outputs | {"confidence": Spec((size, picks, ALTERNATIVES), FLOAT)}, operations)

        key = graph, batch.shape(), picks, *[array.shape for array in given.values()], *others.values(), *token_places
        return QueuedDraft(Part(key, bind), picks * ALTERNATIVES, partial(_write_inputs, given))

    def run(self, queued: QueuedDraft) -> tuple[np.ndarray, np.ndarray]:
        """In a launch of its own. -> the tokens and their probabilities, each [batch, picks, ALTERNATIVES]"""
        (arrays,), _, run, _ = self.batch.launcher.get(queued.part)
        queued.write(arrays)
        run()
        return arrays["drafted"].reshape(arrays["confidence"].shape), arrays["confidence"]


class OnePassDrafter(TrainedDrafter):
    """Gives every place's alternatives in one run."""

    @abstractmethod
    def inputs(self, rows: Sequence[Row], count: int, picks: int) -> tuple[Arrays, Tensors]:
        """The graph's inputs for `count` places, padded to `picks`: those from the host, and any on the device."""

    def draft(self, rows: Sequence[Row], block_size: int) -> list[Draft]:
        count, least = self._places(rows, block_size), self.least_alternative(rows[0], block_size)
        ids, confidence = (array[:, :count] for array in self.run(self._part(rows, count)))
        confidence, drafts = np.nan_to_num(confidence), []
        for row in rows:
            tokens, sure = ids[row.slot.index].T.tolist(), confidence[row.slot.index].T.tolist()
            if max(sure[1]) <= least or least >= 1 or not self.branches(row):
                drafts.append(Draft(tuple(tokens[0]), sure[0]))
            else:
                room = row.room(block_size)
                by_depth = ids[row.slot.index, :room].tolist(), confidence[row.slot.index, :room].tolist()
                drafts.append(by_place(*by_depth, block_size, least, row.rules.ends) if room else NOTHING)
        return drafts

    def queue(self, rows: Sequence[Row], block_size: int, depth: int) -> tuple[DeviceDraft, list[QueuedDraft]]:
        count, branching = self._places(rows, block_size), self.least_alternative(rows[0], block_size) < 1
        return _usual_tree(count, block_size, branching), [self._part(rows, count)]

    def _places(self, rows: Sequence[Row], block_size: int) -> int:
        """Where verifying them is dear, the far places would go unused."""
        most = max(1, min(block_size, self.reach))
        if rows[0].fixed_block:
            return most
        return min(most, max(2, round(1.25 / self.verifier.costs.slope(self.batch.size) ** 0.5)))

    def _part(self, rows: Sequence[Row], count: int) -> QueuedDraft:
        return self.part(self.graph, *self.inputs(rows, count, self.batch.engine.bucket("block", count)))


def _write_inputs(given: Arrays, arrays: Arrays) -> None:
    for name, array in given.items():
        if (own := arrays[name]).shape == array.shape:
            own[...] = array
        else:  # the further keys are hidden
            own[..., : array.shape[2]], own[..., array.shape[2] :] = array, 0


@lru_cache(maxsize=256)
def _usual_tree(count: int, budget: int, branching: bool) -> DeviceDraft:
    places = np.arange(count * ALTERNATIVES).reshape(count, ALTERNATIVES).tolist()
    tree = by_place(places, [USUAL if branching else CHAIN] * count, budget, 0.0, ())
    return DeviceDraft(tuple(tree.tokens), tuple(tree.tree()))
