"""What the three kinds share in torch: their weights, how they read the verifier, and their head.

A few minutes cannot teach a table a row for every token. So the embedding and the head are trained as
projections of the verifier's own, plus a correction for each shortlisted token, and are multiplied out
only for export. The verifier's states are standardised, which is folded into the weights in the same way.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqdraft.bundle.drafter_checks import decoder_shapes, encoder_shapes
from seqdraft.bundle.drafters import POSITIONS, REACH, DrafterConfig
from seqdraft.bundle.folder import WEIGHTS, Bundle
from seqdraft.export.weights import Weights
from seqdraft.training.corpus import Corpus, Minibatch
from seqdraft.training.layers import TorchLayers
from seqdraft.training.optimiser import PRETRAINED_RATE

STATE_LOSS = 2.0  # the weight of predicting the verifier's next state, which says far more than its token does


class EncodedSources(NamedTuple):
    """A batch's sources, as the drafter has encoded them."""

    mask: Tensor  # [batch, 1, source], additive
    keys: Tensor  # [batch, source, width], the keys of the copy mechanism's pointer
    projected: list[Tensor]  # for each layer, [batch, source, 2 * width]

    def rows(self, index: Tensor | slice) -> "EncodedSources":
        return EncodedSources(self.mask[index], self.keys[index], [layer[index] for layer in self.projected])


class Network(ABC):
    pretrained_rate = PRETRAINED_RATE  # the learning rate for weights that start from the verifier's

    def __init__(self, config: DrafterConfig, bundle: Bundle, corpus: Corpus, generator: torch.Generator) -> None:
        """`generator` is on the CPU, so that a seed means the same on every device."""
        self.config, self.verifier, self.generator = config, bundle.manifest.architecture, generator
        sample, stored = corpus.sample(8192), Weights(bundle.path / WEIGHTS)
        self.device = device = sample.source.device
        self.start = self.verifier.decoder.vocab_size  # the drafter's start token. The mask tokens of nar follow it.
        self._shortlist = torch.tensor(config.shortlist, device=device)
        self._slots = torch.full((self.start,), len(config.shortlist), device=device)
        self._slots[self._shortlist] = torch.arange(len(config.shortlist), device=device)
        self._inputs = _unit_rows(_read(stored, "decoder.embedding").to(device), self._shortlist)
        self._outputs = _unit_rows(_read(stored, "head.weight").to(device), self._shortlist)[self._shortlist]
        self._moments = {
            "memory": _moments(sample.memory[sample.inside]),
            "state": _moments(sample.states[sample.valid]),
        }
        self.weights = {name: weight.to(device) for name, weight in self._initial(corpus).items()}
        if config.own_encoder:
            self.weights |= {name: _read(stored, name).to(device) for name in encoder_shapes(bundle)}
        for name, weight in self.weights.items():
            weight.requires_grad_(name != "encoder.embedding")
        architecture = config.architecture(self.verifier)
        self.layers = TorchLayers(self.weights, architecture, architecture.decoder, "decoder")

    @abstractmethod
    def loss(self, batch: Minibatch, progress: float) -> Tensor:
        """`progress` runs from 0 to 1 over the training."""

    @abstractmethod
    def propose(self, batch: Minibatch, source: EncodedSources, newest: Tensor, count: int) -> Tensor:
        """The probabilities [batch, count, outputs] of each row's next tokens, laid out as by `probabilities`.

        `newest` [batch, target] marks the lengths that the output has had at the start of a step. The draft follows the
        last of those lengths, and need only be right as far as its first mistake.
        """

    def refreshed(self, batch: Minibatch) -> Minibatch:
        """The batch with the verifier's present states, which are the distilled ones unless it is being tuned."""
        return batch

    def read(self, batch: Minibatch) -> EncodedSources:
        memory, layers = batch.memory, self.layers
        if self.config.own_encoder:
            encoder = TorchLayers(self.weights, self.verifier, self.verifier.encoder, "encoder")
            memory = encoder.encode(batch.source, batch.inside)
        places = torch.arange(memory.shape[1], device=self.device).clamp(max=POSITIONS - 1)
        x = functional.linear(memory, *self._folded("memory", "memory")) + self.weights["memory.positions"][places]
        x = layers.norm(x, "memory.norm")
        count = self.config.attention_layers
        return EncodedSources(
            torch.where(batch.inside, 0.0, -1e30)[:, None],
            layers.linear(x, "pointer") * self.config.width**-0.5 if self.config.copies else x,
            [layers.linear(x, f"decoder.{layer}.cross.kv") for layer in range(count)],
        )

    def embed(self, tokens: Tensor) -> Tensor:
        """Tokens of the verifier's vocabulary -> [..., width]"""
        distinct, index = tokens.unique(return_inverse=True)
        corrections = functional.embedding(self._slots[distinct], self.weights["embedding.corrections"])
        return functional.embedding(index, self.layers.linear(self._inputs[distinct], "embedding") + corrections)

    def embed_inputs(self, batch: Minibatch) -> Tensor:
        """The token that the decoder reads before it chooses each of the target's. -> [batch, target, width]"""
        start = self.weights["embedding.own"][:1].expand(len(batch.target), 1, -1)
        return torch.cat([start, self.embed(batch.target[:, :-1])], 1)

    def from_states(self, batch: Minibatch, where: Tensor, name: str = "state") -> Tensor:
        """Project the state that chose each input token. Zero at the start, and outside `where` [batch, target]."""
        rows, places = where[:, 1:].nonzero(as_tuple=True)
        projected = functional.linear(batch.states[rows, places], *self._folded(name, "state"))
        return projected.new_zeros(*where.shape, projected.shape[1]).index_put((rows, places + 1), projected)

    def head(self) -> Tensor:
        """-> [shortlist + 1, width]"""
        rows = functional.pad(self.layers.linear(self._outputs, "outputs"), (0, 0, 0, 1))
        return (rows + self.weights["outputs.corrections"]) * self.config.width**-0.5

    def probabilities(self, hidden: Tensor, source: EncodedSources, head: Tensor) -> Tensor:
        """[batch, length, width] -> probabilities of the shortlist, of any other token, and of each source place."""
        logits = functional.linear(hidden, head, self.weights["head.bias"])
        if self.config.copies:
            logits = torch.cat([logits, hidden @ source.keys.mT + source.mask], 2)
        return torch.softmax(logits, 2)

    def negative_log_likelihood(self, probabilities: Tensor, source: Tensor, tokens: Tensor) -> Tensor:
        """The negative log-probabilities of `tokens` [batch, length]."""
        listed, slots = len(self.config.shortlist), self._slots[tokens]
        if not self.config.copies:
            return -torch.log(probabilities.gather(2, slots[..., None])[..., 0] + 1e-12)
        # One gather serves both parts, because its backward pass fills a tensor as large as `probabilities`.
        places = torch.arange(listed + 1, probabilities.shape[2], device=self.device).expand(*tokens.shape, -1)
        same = tokens[..., None] == source[:, None]
        counted = torch.cat([((slots < listed) | ~same.any(2))[..., None], same], 2)
        return -torch.log((probabilities.gather(2, torch.cat([slots[..., None], places], 2)) * counted).sum(2) + 1e-12)

    def state_error(self, hidden: Tensor, states: Tensor) -> Tensor:
        """The error of predicting the verifier's state from each of `hidden` [batch, length, width]."""
        mean, spread = self._moments["state"]
        return STATE_LOSS * (self.layers.linear(hidden, "next_state") - (states - mean) / spread).square().mean(2)

    def choose(self, probabilities: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest tokens and their probabilities, each [batch, length]."""
        listed = len(self.config.shortlist)
        confidence, index = probabilities[..., :listed].max(2)
        if not self.config.copies:
            return self._shortlist[index], confidence
        slots = self._slots[source][:, None].expand(-1, probabilities.shape[1], -1)
        pointed = probabilities[..., listed + 1 :] @ (source[:, :, None] == source[:, None]).float()
        copied, place = (pointed + probabilities.gather(2, slots) * (slots < listed)).max(2)
        tokens = torch.where(copied > confidence, source.gather(1, place), self._shortlist[index])
        return tokens, torch.maximum(copied, confidence)

    def random(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator).to(self.device)

    @torch.no_grad()
    def export(self) -> dict[str, np.ndarray]:
        """The weights of the checkpoint."""
        weights = dict(self.weights)
        table = self.embed(torch.arange(self.start, device=self.device))
        weights |= {"decoder.embedding": torch.cat([table, weights["embedding.own"]]), "head.weight": self.head()}
        for name, moments in (("memory", "memory"), ("state", "state"), ("heads.state", "state")):
            if f"{name}.weight" in weights:
                weights[f"{name}.weight"], weights[f"{name}.bias"] = self._folded(name, moments)
        if self.config.copies:
            weights["pointer.weight"] = weights["pointer.weight"] * self.config.width**-0.5
        names = [
            *decoder_shapes(self.config, self.verifier),
            *(name for name in weights if name.startswith("encoder.")),
        ]
        return {name: weights[name].detach().cpu().contiguous().numpy() for name in names}

    def _folded(self, name: str, moments: str) -> tuple[Tensor, Tensor]:
        """The weight and bias that standardise their input and then apply the layer `name`."""
        mean, spread = self._moments[moments]
        weight = self.weights[f"{name}.weight"] / spread
        return weight, self.weights[f"{name}.bias"] - weight @ mean

    def _initial(self, corpus: Corpus) -> dict[str, Tensor]:
        config, wide = self.config, self.verifier.width
        shapes = decoder_shapes(config, self.verifier)
        own, rows = shapes.pop("decoder.embedding")[0] - self.start, shapes.pop("head.weight")
        shapes |= {
            "embedding.weight": (config.width, wide),
            "embedding.corrections": rows,
            "embedding.own": (own, config.width),
            "outputs.weight": (config.width, wide),
            "outputs.corrections": rows,
            "next_state.weight": (wide, config.width),
        }
        weights = {}
        for name, shape in shapes.items():
            noise = torch.randn(shape, generator=self.generator)
            if name.endswith("norm.weight"):
                weights[name] = torch.ones(shape)
            elif name.endswith(".weight"):
                quiet = name.endswith(("out.weight", "state.weight", "pointer.weight"))
                weights[name] = noise * (0.3 if quiet else 1.0) / shape[1] ** 0.5
            elif name.endswith(".positions"):
                weights[name] = 0.5 * _sinusoids(*shape)
            elif name.endswith(".position_bias"):  # each head starts with a bias towards a different distance
                weights[name] = -(2.0 ** -torch.arange(shape[0]))[:, None] * torch.arange(-REACH, REACH + 1).abs()
            else:
                weights[name] = noise if name == "embedding.own" else torch.zeros(shape)
        counts = torch.from_numpy(corpus.counts[list(config.shortlist)])
        others = int(corpus.counts.sum() - counts.sum())
        weights["head.bias"] = (functional.pad(counts, (0, 1), value=others).add(1) / corpus.counts.sum()).log().float()
        return weights


def _read(stored: Weights, name: str) -> Tensor:
    weight = stored.read(name)
    if stored[name].dtype.is_integer():
        weight = weight.T * stored.read(f"{name.removesuffix('.weight')}.scale")[:, None]
    return torch.from_numpy(np.ascontiguousarray(weight))


def _moments(vectors: Tensor) -> tuple[Tensor, Tensor]:
    spread = vectors.std(0, correction=0)
    return vectors.mean(0), spread + 0.05 * spread.mean() + 1e-6


def _unit_rows(table: Tensor, common: Tensor) -> Tensor:
    mean, spread = _moments(table[common])
    return functional.rms_norm(table.sub_(mean).div_(spread), table.shape[1:])


def _sinusoids(rows: int, width: int) -> Tensor:
    angles = torch.arange(rows)[:, None] * (2.0 * rows) ** -torch.linspace(0, 1, width // 2)
    return torch.cat([angles.sin(), angles.cos()], 1)
