"""The decoder that runs the user's own model, in whichever form the bundle has for the device."""

from pathlib import Path

import numpy as np

from seqdraft.bundle.graphs import BODY, HEAD, RANKED, SHORTLIST, UNDECIDED
from seqdraft.engines.base import Tensor
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, INT
from seqdraft.runtime.model.decoder import Decoder

SMALL_HEAD = 1 << 19  # weights that take less time to read than a shortlist takes to make
EDITS = ("edit_ids", "edit_penalties", "edit_biases")


def open_verifier(batch: Batch) -> Decoder:
    architecture = batch.bundle.manifest.architecture
    if batch.runs_on_cpu(SHORTLIST) and architecture.decoder.vocab_size * architecture.width > SMALL_HEAD:
        return Shortlisted(batch)
    return Decoder(batch, batch.bundle.graph("verify"))


class Shortlisted(Decoder):
    """Finds the best id from an int8 head where an error bound proves it, and from the fp32 head elsewhere."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch, batch.bundle.graph(BODY))
        self._shortlist, self._head = batch.bundle.graph(SHORTLIST), batch.bundle.graph(HEAD)

    def load(self) -> None:
        for graph in (self._head, self._shortlist, self.graph):
            self.batch.engine.load(graph)

    def _call(self, heads: list[Path], tensors: dict[str, Tensor], wanted: list[str]) -> dict[str, np.ndarray]:
        if "logits" in wanted or "top_ids" in wanted:
            return super()._call([self._head, *heads], tensors, wanted)
        tensors["ranked"] = self.batch.scratch.get("ranked", (*tensors["ids"].shape, RANKED), INT)
        listed = EDITS if heads else ()
        ranked, *edits = super()._call([self._shortlist], tensors, ["ranked", *listed]).values()
        ids = _best_allowed(ranked, *edits) if heads else ranked[..., 0]
        if (undecided := ids == UNDECIDED).any():
            (hidden,) = self.batch.engine.download(tensors["hidden"])
            given = zip(("hidden", *listed), (hidden, *edits), strict=True)
            ids[undecided] = self._exactly(heads, {name: array[undecided][None] for name, array in given})
        return {"ids": ids}

    def _exactly(self, heads: list[Path], given: dict[str, np.ndarray]) -> np.ndarray:
        """The fp32 head's choices at some positions, from inputs that are [1, positions, ...]. -> [positions]"""
        scratch, shape = self.batch.scratch, given["hidden"].shape[:2]
        wanted = ["ids", "ruled_ids"] if heads else ["ids"]
        tensors = {name: scratch.put(f"undecided.{name}", array) for name, array in given.items()}
        tensors |= {name: scratch.get(name, shape, INT) for name in wanted}
        tensors["logits"] = scratch.get("logits", (*shape, self._architecture.decoder.vocab_size), FLOAT)
        arrays = self._fetch([self._head, *heads], tensors, wanted)
        return np.where(arrays["ids"][0] < 0, -1, arrays[wanted[-1]][0])


def _best_allowed(ranked: np.ndarray, edited: np.ndarray, penalties: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """The first id that is not banned. [batch, block, RANKED] and [batch, block, edits] -> [batch, block]

    Edits that only lower scores cannot lift another id past it. If it is penalised itself, it is UNDECIDED.
    """
    listed = ranked[..., None] == edited[..., None, :]
    banned = (listed & (biases < 0)[..., None, :]).any(axis=-1)
    penalised = (listed & (penalties != 1)[..., None, :]).any(axis=-1)
    lifted = (penalties < 1).any(axis=-1, keepdims=True)
    first = banned.argmin(axis=-1, keepdims=True)
    return np.take_along_axis(np.where(banned | penalised | lifted, UNDECIDED, ranked), first, axis=-1)[..., 0]
