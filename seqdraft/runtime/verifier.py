"""The decoder that runs the user's own model, in whichever form the bundle has for the device."""

from pathlib import Path

import numpy as np

from seqdraft.bundle import BODY, HEAD, SHORTLIST, UNDECIDED
from seqdraft.engines.base import Tensor
from seqdraft.runtime.batch import FLOAT, INT, Batch
from seqdraft.runtime.decoder import Decoder


def open_verifier(batch: Batch) -> Decoder:
    if batch.engine.device == "cpu" and f"{SHORTLIST}.onnx" in batch.bundle.manifest.files:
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
        arrays = super()._call([self._shortlist], tensors, ["ids"])
        if heads:
            # Bans and penalties only lower scores, so a best id that is not among them is still the best.
            ids, (edited, penalties) = (
                arrays["ids"],
                self.batch.engine.download(tensors["edit_ids"], tensors["edit_penalties"]),
            )
            if (ids == UNDECIDED).any() or (edited == ids[..., None]).any() or penalties.min() < 1:
                return self._fetch([self._head, *heads], tensors, wanted)
        if (undecided := arrays["ids"] == UNDECIDED).any():
            engine, scratch = self.batch.engine, self.batch.scratch
            states = engine.download(tensors["hidden"])[0][undecided][None]
            again = {
                "hidden": scratch.put("undecided", states),
                "logits": scratch.get("logits", (*states.shape[:2], tensors["logits"].shape[2]), FLOAT),
                "ids": scratch.get("ids", states.shape[:2], INT),
            }
            engine.run(self._head, again)
            arrays["ids"][undecided] = engine.download(again["ids"])[0][0]
        return arrays
