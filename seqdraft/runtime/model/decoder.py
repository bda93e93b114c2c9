"""One call of a decoder graph: each row's unread tokens and its draft in, the model's choices out."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.graphs import TOP
from seqdraft.engines.base import Tensor
from seqdraft.errors import SeqdraftError
from seqdraft.runtime.model.batch import Batch
from seqdraft.runtime.model.caches import FLOAT, INT
from seqdraft.runtime.planning.costs import Costs
from seqdraft.runtime.row import Row
from seqdraft.runtime.search.rules import Ids


class Verdict(NamedTuple):
    """What the model made of one row's block."""

    ids: list[int]  # its choice after the newest token, then after each drafted one
    read: int  # positions before those, spent on forced tokens; the whole block if `ids` is empty
    arrays: dict[str, np.ndarray]  # the other outputs that the row needs, each [block, ...]
    hidden: Tensor  # [batch, block, width], until the decoder's next call
    state: int  # the place in `hidden`, counted across rows, that made the first choice

    def extend(self, row: Row, draft: Ids, tokens: Ids) -> None:
        """Add the tokens that were kept, and note what drafters can use of the rest."""
        row.extend(tokens)
        row.overruled = (draft[len(tokens) - 1 :], tuple(self.ids[len(tokens) - 1 :]))
        row.newest_state = (self.hidden, self.state + len(tokens) - 1)


class Decoder:
    """Runs a graph that has the verify graph's inputs and outputs, and chains the heads that rows need."""

    def __init__(self, batch: Batch, graph: Path, reports: Sequence[str] = (), token_cost: float | None = None) -> None:
        """`reports` names further outputs of the graph to return, each float32 [batch, block]."""
        self.batch, self.graph = batch, graph
        self.costs = Costs(token_cost or batch.engine.token_cost)
        self.seconds = 0.0  # that the latest call spent in the engine
        self._reports = reports
        self._architecture = batch.bundle.manifest.architecture
        self._heads = {name: batch.bundle.graph(name) for name in ("rules", "scores")}
        self._hidden_name = f"{graph.name}.hidden"

    @property
    def max_block(self) -> int:
        """The most tokens that a call takes after a row's first."""
        return self.batch.max_block

    def load(self) -> None:
        self.batch.engine.load(self.graph)

    def run(self, rows: Sequence[Row], drafts: Sequence[Ids]) -> list[Verdict]:
        """`rows` are the batch's, or stand-ins for them, in slot order."""
        batch, scratch, architecture = self.batch, self.batch.scratch, self._architecture
        most = self.max_block + 1
        blocks = [(row.unread() + draft)[:most] for row, draft in zip(rows, drafts, strict=True)]
        width = min(batch.engine.bucket("block", max(map(len, blocks))), most)
        shape = (batch.size, width)
        tokens = np.zeros(shape, INT)
        for index, block in enumerate(blocks):
            tokens[index, : len(block)] = block
        positions = [row.cached for row in rows]
        tensors = batch.tensors(max(positions) + width)
        tensors["tokens"] = scratch.put("tokens", tokens)
        tensors["positions"] = scratch.put("positions", batch.padded(positions))
        tensors["hidden"] = scratch.get(self._hidden_name, (*shape, architecture.width), FLOAT)
        tensors["logits"] = scratch.get("logits", (*shape, architecture.decoder.vocab_size), FLOAT)
        tensors["ids"] = scratch.get("ids", shape, INT)
        for name in self._reports:
            tensors[name] = scratch.get(name, shape, FLOAT)
        heads, wanted = self._prepare_heads(rows, drafts, blocks, tensors)

        started = time.perf_counter()
        arrays = self._call(heads, tensors, wanted)
        self.seconds = time.perf_counter() - started
        self.costs.observe(*shape, self.seconds)
        return self._verdicts(rows, blocks, arrays, tensors["hidden"])

    def _call(self, heads: list[Path], tensors: dict[str, Tensor], wanted: list[str]) -> dict[str, np.ndarray]:
        return self._fetch([self.graph, *heads], tensors, wanted)

    def _fetch(self, graphs: list[Path], tensors: dict[str, Tensor], wanted: list[str]) -> dict[str, np.ndarray]:
        engine = self.batch.engine
        for graph in graphs:
            engine.run(graph, tensors)
        return dict(zip(wanted, engine.download(*[tensors[name] for name in wanted]), strict=True))

    def _prepare_heads(
        self, rows: Sequence[Row], drafts: Sequence[Ids], blocks: Sequence[Ids], tensors: dict[str, Tensor]
    ) -> tuple[list[Path], list[str]]:
        """Add the tensors of the heads that these rows need. Return those heads, and the outputs to fetch."""
        scratch, shape = self.batch.scratch, tensors["ids"].shape
        needs = {row.needs for row in rows}
        heads, wanted = [], ["ids", *self._reports, *["logits"] * ("logits" in needs)]
        scores = not needs.isdisjoint(("scores", "beam scores"))
        edits = _edits(rows, drafts, blocks)
        if edits or scores:
            self._put_edits(edits, rows, tensors)
        if any(rows[index].needs != "beam scores" for index, _ in edits):
            tensors["ruled_ids"] = scratch.get("ruled_ids", shape, INT)
            heads.append(self._heads["rules"])
            wanted.append("ruled_ids")
        if scores:
            targets = np.zeros(shape, INT)
            for index, (row, draft, block) in enumerate(zip(rows, drafts, blocks, strict=True)):
                known = dict(enumerate(row.output + draft)) | row.rules.forced
                targets[index, : len(block)] = [known.get(row.cached + place, 0) for place in range(len(block))]
            beams = self.batch.padded([row.needs == "beam scores" for row in rows]).astype(bool)
            top = (*shape, min(TOP, self._architecture.decoder.vocab_size))
            outputs = {name: scratch.get(name, top, FLOAT) for name in ("top_scores", "top_logprobs")}
            outputs |= {name: scratch.get(name, shape, FLOAT) for name in ("target_logprobs", "mass")}
            outputs["top_ids"] = scratch.get("top_ids", top, INT)
            tensors |= {
                "targets": scratch.put("targets", targets),
                "beams": scratch.put("beams", beams),
                **outputs,
            }
            heads.append(self._heads["scores"])
            wanted += outputs
        return heads, wanted

    def _put_edits(self, edits: "Edits", rows: Sequence[Row], tensors: dict[str, Tensor]) -> None:
        engine = self.batch.engine
        longest = max((len(banned) + len(penalised) for banned, penalised in edits.values()), default=1)
        shape = (*tensors["ids"].shape, engine.bucket("edits", longest))
        ids, penalties, biases = np.zeros(shape, INT), np.ones(shape, FLOAT), np.zeros(shape, FLOAT)
        for place, (banned, penalised) in edits.items():
            listed = [*banned, *penalised]
            ids[place] = listed + listed[-1:] * (shape[2] - len(listed))  # padded with the last edit
            if penalised:
                biases[place][: len(banned)] = -np.inf
                penalties[place][len(banned) :] = rows[place[0]].rules.penalty
            else:
                biases[place] = -np.inf
        for name, array in (("edit_ids", ids), ("edit_penalties", penalties), ("edit_biases", biases)):
            tensors[name] = self.batch.scratch.put(name, array)

    def _verdicts(
        self, rows: Sequence[Row], blocks: Sequence[Ids], arrays: dict[str, np.ndarray], hidden: Tensor
    ) -> list[Verdict]:
        plain = arrays.pop("ids").tolist()
        chosen = arrays.pop("ruled_ids").tolist() if "ruled_ids" in arrays else plain
        verdicts = []
        for index, (row, block) in enumerate(zip(rows, blocks, strict=True)):
            if -1 in plain[index]:
                raise SeqdraftError(
                    f"The model's scores are not finite in {self.batch.bundle.manifest.precision}, so no text "
                    "was made. In fp16, activations have probably overflowed: use bf16 or fp32. Otherwise the "
                    "weights are damaged: export them again."
                )
            done = len(row.output)
            read = min(done - row.cached, len(block))
            ids = chosen[index][read : len(block)]
            if forced := row.rules.forced:
                ids = [forced.get(done + place, token) for place, token in enumerate(ids)]
            own = {name: array[index] for name, array in arrays.items()}
            verdicts.append(Verdict(ids, read, own, hidden, index * len(plain[0]) + read))
        return verdicts


# (row, place in the block) -> the ids that are banned there, and those that are only penalised
Edits = dict[tuple[int, int], tuple[set[int], set[int]]]


def _edits(rows: Sequence[Row], drafts: Sequence[Ids], blocks: Sequence[Ids]) -> Edits:
    edits: Edits = {}
    for index, row in enumerate(rows):
        rules = row.rules
        if row.needs == "logits" or not rules.edits(len(row.output)):
            continue
        for length in range(len(row.output), row.cached + len(blocks[index])):
            context = (row.output + drafts[index])[:length]
            banned = rules.banned(context)
            if (penalised := rules.penalised(context) - banned) or banned:
                edits[index, length - row.cached] = (banned, penalised)
    return edits
