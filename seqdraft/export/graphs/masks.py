"""Self-attention's additive masks, [batch, 1 or heads, length, keys], with any position bias and window."""

from collections.abc import Callable
from functools import cache

import numpy as np

from seqdraft.export.graphs.builder import INT32, Value
from seqdraft.export.graphs.layers import Layers

Masks = Callable[[int], Value]  # the mask for each layer. Layers that are alike share one mask.


def encoder_masks(layers: Layers, lengths: Value) -> Masks:
    g = layers.graph
    keys = g.range(layers.tokens, 1)
    offsets = g.op("Sub", keys, g.op("Unsqueeze", keys, [0, 2]))

    def build(bias: str | None, window: int) -> Value:
        if not bias and not window:
            return layers.padding_mask(keys, lengths)
        visible = layers.unpadded(keys, lengths)
        if window:
            visible = g.op("And", visible, g.op("Less", g.op("Abs", offsets), window))
        mask = g.op("Unsqueeze", layers.additive(visible), [1])
        if bias:
            reach = _reach(layers, bias)
            index = g.op("Add", g.op("Min", g.op("Max", offsets, -reach), reach), reach)
            mask = g.op("Add", mask, _by_head(layers, g.weight(bias), index))
        return g.cast(mask, layers.attention_type)

    return _by_layer(layers, build)


def block_masks(layers: Layers, ahead: int = 0) -> Masks:
    """Masks from the input `attention_mask` [batch, block, keys], which is all that makes a block a chain or a tree.

    It is 0 where a token does not see a key, and otherwise 1 + `ahead` + how far the token lies after it.
    """
    g = layers.graph
    attention_mask = g.input("attention_mask", INT32, ["batch", "block", "keys"])

    def build(bias: str | None, window: int) -> Value:
        reach = _reach(layers, bias) if bias else 0
        after = np.arange(-ahead - 1, max(reach, window) + 1)
        unseen = (after < -ahead) | (after >= (window or np.inf))
        table = g.constant(np.where(unseen, layers.hidden, 0.0)[None])
        if bias:
            table = g.op("Add", table, g.op("Gather", g.weight(bias), reach - after.clip(-reach, reach), axis=1))
        table, index = (
            g.cast(table, layers.attention_type),
            g.op("Min", attention_mask, g.constant(len(after) - 1, INT32)),
        )
        if bias:
            return _by_head(layers, table, index)
        return g.op("Gather", g.op("Squeeze", table, [0]), g.op("Unsqueeze", index, [1]))

    return _by_layer(layers, build)


def _by_layer(layers: Layers, build: Callable[[str | None, int], Value]) -> Masks:
    shared, side, windows = cache(build), layers.side, layers.stack.windows

    def mask(layer: int) -> Value:
        names = f"{side}.{layer}.position_bias", f"{side}.position_bias"
        bias = next((name for name in names if name in layers.graph.weights), None)
        return shared(bias, windows[layer] if windows else 0)

    return mask


def _reach(layers: Layers, bias: str) -> int:
    return int(layers.graph.weights[bias].shape.numpy()[1] // 2)


def _by_head(layers: Layers, table: Value, index: Value) -> Value:
    """[heads, entries] at [batch, length, keys] -> [batch, heads, length, keys]"""
    return layers.graph.op("Transpose", layers.graph.op("Gather", table, index, axis=1), perm=[1, 0, 2, 3])
