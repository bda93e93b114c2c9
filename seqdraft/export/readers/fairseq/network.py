"""The encoder and decoder of a fairseq Transformer, under our names. The verifier and the drafter share them."""

import re
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Architecture, Size, Stack
from seqdraft.errors import SeqdraftError
from seqdraft.export.families.renamer import check_unused
from seqdraft.export.readers.fairseq.saved import Saved
from seqdraft.export.readers.folder import Loader

SIDES = ("encoder", "decoder")
FIRST_POSITION = 2  # fairseq counts positions from just after the padding id

ACTIVATIONS: dict[str, Literal["relu", "gelu", "gelu_tanh"]] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}

# Arguments that change the computation. Most others that do also add weights, and are refused for those.
UNSUPPORTED = (
    *("adaptive_input", "adaptive_softmax_cutoff", "no_token_positional_embeddings", "layer_wise_attention"),
    *("no_cross_attention", "cross_self_attention", "encoder_layers_to_keep", "decoder_layers_to_keep"),
)

# Markers, and the spare copies that fairseq 0.12 keeps of an encoder layer's weights.
IGNORED = re.compile(r".*\.(version|_float_tensor)|encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)")
IN_A_STACK = re.compile(r"(encoder|decoder)\.")

Depth = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class FairseqNetwork:
    """Checks each weight's shape as it takes it, before any is read."""

    def __init__(self, saved: Saved, *, scaled: bool) -> None:
        """`scaled` says whether embeddings are multiplied by the square root of the width."""
        self.saved = saved
        self.weights: dict[str, Loader] = {}
        self._unused = {name for name in saved.tensors if not IGNORED.fullmatch(name)}
        self.architecture = self._describe(scaled)
        for side, stack in zip(SIDES, (self.architecture.encoder, self.architecture.decoder), strict=True):
            self._outer(side, stack)
            for layer in range(stack.layers):
                self._layer(side, layer)

    def loader(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Loader:
        if (found := self._shape(name, len(shape))) != shape:
            raise SeqdraftError(
                f"{name} in {self.saved.name} has shape {found}, but the rest of the model calls for {shape}. "
                "The encoder, the decoder and their embeddings must have one width."
            )
        self._unused.discard(name)
        return lambda: self.saved.tensors[name].load()[rows]

    def finish(self) -> dict[str, Loader]:
        check_unused(self.saved.name, self._unused, IN_A_STACK)
        return self.weights

    def _shape(self, name: str, rank: int) -> tuple[int, ...]:
        tensor = self.saved.tensors.get(name)
        if tensor is None or len(tensor.shape) != rank or not all(tensor.shape):
            raise SeqdraftError(f"{self.saved.name} has no usable weight {name}. Save the whole model again.")
        return tensor.shape

    def _describe(self, scaled: bool) -> Architecture:
        saved = self.saved
        for name in UNSUPPORTED:
            if saved.arguments.get(name):
                raise saved.unsupported(name)
        if (activation := ACTIVATIONS.get(saved.get("activation_fn", str, "relu"))) is None:
            raise saved.unsupported("activation_fn")
        norm_first = saved.get("encoder_normalize_before", bool, False)
        if norm_first != saved.get("decoder_normalize_before", bool, False):
            raise saved.unsupported("encoder_normalize_before", " but not the same decoder_normalize_before")
        width = self._shape("encoder.embed_tokens.weight", 2)[1]

        def stack(side: str) -> Stack:
            heads: int = saved.get(f"{side}_attention_heads", Size)
            if width % heads or width < 4:
                raise saved.unsupported(f"{side}_attention_heads", f" at a width of {width}")
            size = self._shape(f"{side}.embed_tokens.weight", 2)[0]
            return Stack(saved.get(f"{side}_layers", Depth), heads, width // heads, size)

        return Architecture(
            family="fairseq",
            width=width,
            encoder=stack("encoder"),
            decoder=stack("decoder"),
            norm="layer",
            norm_first=norm_first,
            epsilon=1e-5,
            activation=activation,
            gated=False,
            max_positions=self._positions(),
            scale_attention=True,
            embedding_scale=width**0.5 if scaled else 1.0,
        )

    def _positions(self) -> int:
        """A bundle has one limit for both sides. Sinusoids can be made as long as either needs."""
        if tables := [f"{side}.embed_positions.weight" for side in SIDES if self._learned(side)]:
            return max(1, min(self._shape(name, 2)[0] for name in tables) - FIRST_POSITION)
        stated = max(self.saved.get(f"max_{side}_positions", int, 1024) for side in ("source", "target"))
        return min(max(stated, 1), 1 << 14)  # recipes write a huge number to mean no limit

    def _learned(self, side: str) -> bool:
        return self.saved.get(f"{side}_learned_pos", bool, f"{side}.embed_positions.weight" in self.saved.tensors)

    def _outer(self, side: str, stack: Stack) -> None:
        saved, width, count = self.saved, self.architecture.width, self.architecture.max_positions or 0
        table, positions = (stack.vocab_size, width), f"{side}.embed_positions.weight"
        self.weights[f"{side}.embedding"] = self.loader(f"{side}.embed_tokens.weight", table)
        if self._learned(side):
            shape = (max(self._shape(positions, 2)[0], FIRST_POSITION + count), width)
            self.weights[f"{side}.positions"] = self.loader(
                positions, shape, slice(FIRST_POSITION, FIRST_POSITION + count)
            )
        else:
            self.weights[f"{side}.positions"] = partial(sinusoids, count, width)
        for ours, theirs in (("embedding_norm", "layernorm_embedding"), ("final_norm", "layer_norm")):
            if f"{side}.{theirs}.weight" in saved.tensors:
                self._module(f"{side}.{ours}", f"{side}.{theirs}", (width,))
        if side == "decoder":
            heads = ["decoder.output_projection.weight", "decoder.embed_out"]
            if any(saved.arguments.get(name) for name in ("share_decoder_input_output_embed", "share_all_embeddings")):
                heads.append("decoder.embed_tokens.weight")
            head = next((name for name in heads if name in saved.tensors), heads[0])
            self.weights["head.weight"] = self.loader(head, table)

    def _layer(self, side: str, layer: int) -> None:
        ours, theirs, width = f"{side}.{layer}", f"{side}.layers.{layer}", self.architecture.width
        norms = {"self": "self_attn_layer_norm", "cross": "encoder_attn_layer_norm", "ffn": "final_layer_norm"}
        if side == "encoder":
            del norms["cross"]
        numbered = f"{theirs}.layer_norms.0.weight" in self.saved.tensors  # an older layout
        for number, (part, name) in enumerate(norms.items()):
            self._module(f"{ours}.{part}.norm", f"{theirs}.{f'layer_norms.{number}' if numbered else name}", (width,))
        self._attention(f"{ours}.self", f"{theirs}.self_attn", "qkv")
        if side == "decoder":
            self._attention(f"{ours}.cross", f"{theirs}.encoder_attn", "q", "kv")
        inner = self._shape(f"{theirs}.fc1.weight", 2)[0]
        self._module(f"{ours}.ffn.in", f"{theirs}.fc1", (inner, width))
        self._module(f"{ours}.ffn.out", f"{theirs}.fc2", (width, inner))

    def _attention(self, ours: str, theirs: str, *groups: str) -> None:
        width = self.architecture.width

        def projection(letter: str, part: str, rest: tuple[int, ...]) -> Loader:
            if (fused := f"{theirs}.in_proj_{part}") in self.saved.tensors:  # an older layout
                start = "qkv".index(letter) * width
                return self.loader(fused, (3 * width, *rest), slice(start, start + width))
            return self.loader(f"{theirs}.{letter}_proj.{part}", (width, *rest))

        for group in groups:
            for part, rest in (("weight", (width,)), ("bias", ())):
                self.weights[f"{ours}.{group}.{part}"] = partial(_fuse, [projection(x, part, rest) for x in group])
        self._module(f"{ours}.out", f"{theirs}.out_proj", (width, width))

    def _module(self, ours: str, theirs: str, shape: tuple[int, ...]) -> None:
        self.weights[f"{ours}.weight"] = self.loader(f"{theirs}.weight", shape)
        self.weights[f"{ours}.bias"] = self.loader(f"{theirs}.bias", shape[:1])


def _fuse(loaders: list[Loader]) -> np.ndarray:
    return np.concatenate([load() for load in loaders])


def sinusoids(count: int, width: int) -> np.ndarray:
    """[count, width]: all the sines, then all the cosines. The angles are float32, as in fairseq."""
    half = width // 2
    frequencies = np.exp(np.arange(half, dtype=np.float32) * np.float32(-np.log(10000) / (half - 1)))
    angles = np.outer(np.arange(FIRST_POSITION, FIRST_POSITION + count, dtype=np.float32), frequencies)
    return np.hstack([np.sin(angles), np.cos(angles), np.zeros((count, width % 2), np.float32)])
