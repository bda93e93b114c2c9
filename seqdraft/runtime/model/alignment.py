"""Reading a text once more, to see where in its source the model looks for each token."""

import numpy as np

from seqdraft.engines.base import Operation, Run
from seqdraft.runtime.model.caches import FLOAT, INT
from seqdraft.runtime.model.decoder import Verdict
from seqdraft.runtime.model.launch import Spec, Tensors, Work
from seqdraft.runtime.search.rules import Ids


def attention_scores(verdict: Verdict, tokens: Ids) -> np.ndarray:
    """For the source of this verdict's row. -> [alignment heads, tokens, source], before the softmax"""
    batch, row = verdict.decoder.batch, verdict.block.row
    audio, graph = batch.bundle.manifest.architecture.audio, batch.graphs["align"]
    assert audio is not None
    count = batch.engine.bucket("keys", len(tokens))

    def operations(tensors: Tensors) -> list[Operation]:
        slot = {name: tensor.rows(row.slot, 1) for name, tensor in batch.pool.tensors(batch.size).items()}
        return [Run.of(graph, slot | tensors)]

    inputs = {"tokens": Spec((1, count), INT), "source_lengths": Spec((1,), INT)}
    outputs = {"attention": Spec((1, len(audio.alignment_heads), count, batch.pool.extents["source"]), FLOAT)}
    launch = batch.aligner.get((row.slot, outputs["attention"]), lambda: Work(inputs, outputs, operations))
    launch.arrays["tokens"][0] = tokens + (0,) * (count - len(tokens))
    launch.arrays["source_lengths"][0] = len(row.source)
    launch.run()
    return launch.arrays["attention"][0, :, : len(tokens), : len(row.source)].copy()
