"""Calls of the graphs that the kernels stand in for, recorded while generating so that they can be made again."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graphs, updated
from seqdraft.bundle.signatures import on_kernels
from seqdraft.engines.base import Run
from seqdraft.engines.fused.cpu.coverage import covered_roles
from tests import tiny
from tests.speech.whispers import PLAIN, sound
from tests.watching import engine_of, watched

TEXTS = [*tiny.sentences(3, seed=1), " ".join(tiny.WORDS)]
MADE_IN_THE_SAME_LAUNCH = {"head": "hidden", "shortlist": "hidden", "scores": "logits"}


class Call(NamedTuple):
    bundle: Bundle
    role: str
    arrays: dict  # every tensor as it was before the call

    @property
    def graph(self):
        """With the tensors that the kernels take."""
        graphs = Graphs(self.bundle.path, self.bundle.manifest.graphs, ("cpu", "portable"))
        return on_kernels(self.bundle.manifest, graphs[self.role])

    def bound(self, engine):
        graph = engine.graphs(self.bundle)[self.role]
        arrays = self.arrays | graph_inputs(self.arrays) if "attention_mask" in graph.inputs else self.arrays
        arrays = {name: arrays[name].astype(kind.dtype) for name, kind in graph.signature.items()}
        tensors = {name: engine.allocate(array.shape, array.dtype) for name, array in arrays.items()}
        for name, array in arrays.items():
            engine.view(tensors[name])[...] = array
        return Run.of(graph, tensors | {updated(name): tensor for name, tensor in tensors.items()})

    def on(self, engine):
        """-> every tensor after the call"""
        engine.prepare([run := self.bound(engine)])()
        tensors = dict(zip(run.graph.inputs + run.graph.outputs, run.tensors, strict=True))
        return {name: engine.download(tensors[name]) for name in self.arrays if name in tensors}


def graph_inputs(arrays):
    """What a decoder's graph takes in place of the kernels' `parents` and int8 caches."""
    counts, parents = arrays["counts"], arrays["parents"]
    real = np.arange(counts.max()) < counts[:, None]
    mask = np.zeros((*real.shape, parents.shape[1]), np.int32)
    for row, node in np.ndindex(real.shape):
        place, distance = arrays["starts"][row] + node * real[row, node], 1
        while place >= 0:
            mask[row, node, place], place, distance = distance, parents[row, place], distance + 1
    spread = (np.cumsum(counts) - counts)[:, None] + np.arange(counts.max()) * real
    positions = mask.max(axis=2)[real][None].astype(np.int64) - 1
    inputs = {"attention_mask": mask, "positions": positions, "spread": spread, "places": np.flatnonzero(real)}
    quantised = [name for name in arrays if name.startswith("int8_cross.") and not name.endswith("scale")]
    return inputs | {name.replace("int8_cross", "cross"): arrays[name] * arrays[f"{name}.scale"] for name in quantised}


def record(path):
    """Single tokens, batches of uneven blocks, and the trees of beams."""
    bundle, calls, seen = Bundle.open(path), [], Counter()
    twin, audio = bundle.manifest.precision == "fp32", bundle.manifest.architecture.audio
    roles = covered_roles(bundle, ["AVX2"])

    def keep(role, tensors):
        shape = role, next(iter(tensors.values())).shape
        seen[shape] += 1
        if role in roles and seen[shape] in (1, 20):
            own = {name: tensor for name, tensor in tensors.items() if not name.endswith(updated(""))}
            arrays = {name: engine_of(generator).download(tensor) for name, tensor in own.items()}
            if made := MADE_IN_THE_SAME_LAUNCH.get(role):  # which has yet to run
                arrays[made][:] = np.random.default_rng(0).normal(size=arrays[made].shape)
            calls.append(Call(bundle, role, arrays))

    options = {"drafter": "twin" if twin else "input", "block_size": 3, "min_new_tokens": 24, "max_new_tokens": 24}
    with watched(path) as generator:
        engine_of(generator).hooks.append(keep)
        for count, beams in ((1, 1), (4, 1), (2, 3)):
            if audio:
                sounds = [sound(1.5, seed) for seed in range(count)]
                generator.transcribe(sounds, "en", timestamps=False, num_beams=beams, **options, **PLAIN)
            else:
                generator.generate(TEXTS[-count:], num_beams=beams, truncate=64, **options)
    return calls
