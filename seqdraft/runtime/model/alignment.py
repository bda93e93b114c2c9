"""Running the decoder over a finished text again, to get the cross-attention from which words are timed."""

import numpy as np

from seqdraft.engines.base import Operation, Run
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.model.launch import Binding, LaunchPart, Tensors, specs_of
from seqdraft.runtime.model.output import ModelOutput


def attention_scores(model_output: ModelOutput, tokens: Ids) -> np.ndarray:
    """Cross-attention of `tokens` to the row's source. -> [alignment heads, tokens, source], before the softmax"""
    batch, row = model_output.batch, model_output.block.row
    graph, count = batch.graphs["align"], batch.engine.bucket("keys", len(tokens))

    def operations(tensors: Tensors, *_: object) -> list[Operation]:
        slot = {name: tensor.rows(row.slot.index, 1) for name, tensor in batch.pool.tensors(batch.size).items()}
        return [Run.of(graph, slot | tensors)]

    sizes = {"batch": 1, "keys": count, "source": batch.pool.extents["source"]}
    inputs, outputs = specs_of(graph, sizes, ["tokens", "source_lengths"]), specs_of(graph, sizes, graph.outputs)
    part = LaunchPart((row.slot.index, outputs["attention"]), lambda: Binding(inputs, outputs, operations))
    (arrays,), _, run, _ = batch.aligner.get(part)
    arrays["tokens"][0] = tokens + (0,) * (count - len(tokens))
    if "source_lengths" in arrays:  # the graph needs no mask if every alignment head is in the first layer
        arrays["source_lengths"][0] = len(row.source)
    run()
    return arrays["attention"][0, :, : len(tokens), : len(row.source)].copy()
