"""Finding the few channels of a decoder that are far larger than the rest, and would coarsen a row's rounding.

They belong to the model and not to its input, so random tokens with no source show them.
"""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from seqdraft.bundle.manifest import Architecture
from seqdraft.export.graphs.builder import FLOAT, INT, Builder, Value
from seqdraft.export.graphs.layers import KeysValues, Layers
from seqdraft.export.weights import Weights

TOKENS = 48
SKIPPED = 2  # the first tokens are attention sinks, whose activations are unlike any other's
OUTLIER_RATIO = 4  # an outlier is this many times the median channel. Below that, smoothing costs more than it saves.


class ActivationProbe(Layers):
    """Makes each product's input an output of the graph."""

    def linear(self, x: Value, name: str, *, relu: bool = False) -> Value:
        g = self.graph
        g.output(name, g.op("Relu" if relu else "Abs", x), FLOAT, ["tokens", f"{name}.inputs"])
        return super().linear(x, name, relu=relu)

    def attend_to_source(self, x: Value, name: str, mask: Value, source: KeysValues) -> Value:
        self.linear(x, f"{name}.q")
        return self.graph.filled(self.tokens, 0.0, FLOAT, self.stack.heads * self.stack.head_dim)


def channel_peaks(folder: Path, weights: Weights, architecture: Architecture) -> dict[str, np.ndarray]:
    """For each linear layer whose input has outliers, the largest value of each input channel [inputs]."""
    g = Builder(weights)
    layers = ActivationProbe(g, architecture, "decoder", tokens := g.input("tokens", INT, [1, TOKENS]))
    places = g.range(tokens, 1)
    causal = layers.additive(g.op("LessOrEqual", places, g.op("Unsqueeze", places, [0, 1, 3])))
    x = layers.embed(g.op("Unsqueeze", places, [0]))
    for layer in range(layers.stack.layers):
        x = layers.self_attention(x, layer, causal)
        x = layers.feed_forward(layers.cross_attention(x, layer, causal, ()), layer)
    ((name, record),) = g.save(folder, "probe").items()
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # prepacking would copy every weight
    session = ort.InferenceSession(folder / name, options, ["CPUExecutionProvider"])
    given = np.random.default_rng(0).integers(layers.stack.vocab_size, size=(1, TOKENS))
    peaks = [inputs[SKIPPED:].max(axis=0) for inputs in session.run(record.outputs, {"tokens": given})]
    (folder / name).unlink()
    return {name: peak for name, peak in zip(record.outputs, peaks, strict=True) if _has_outliers(peak)}


def _has_outliers(peaks: np.ndarray) -> bool:
    return bool(0 < np.median(peaks) < peaks.max() / OUTLIER_RATIO < np.inf)
