"""Taking a checkpoint's weights under our names."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from seqdraft.bundle.manifest import Architecture
from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint, Loader

log = logging.getLogger("seqdraft")

IN_A_LAYER = re.compile(r"(model\.)?(encoder|decoder)\.(block|layers)\.\d")
SHARED, SOURCE, TARGET, HEAD = (
    f"{module}.weight" for module in ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
)
FROM_THE_SOURCE = "export the adapter before it is merged, or the model in memory."


@dataclass
class Renamer:
    """Collects a checkpoint's weights under our names, checking each weight's shape as it is read."""

    checkpoint: Checkpoint
    root: str = ""  # a prefix that the checkpoint's names may carry
    weights: dict[str, Loader] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def find(self, *names: str) -> str | None:
        """The first of these names that the checkpoint has. Tied weights are saved under any one of their names."""
        present = [full for name in names for full in (self.root + name, name) if full in self.checkpoint.tensors]
        self._used.update(present)
        return next(iter(present), None)

    def loader(self, shape: tuple[int, ...], *names: str) -> Loader:
        if (name := self.find(*names)) is None:
            raise SeqdraftError(
                f"{self.checkpoint.name} has no weight {names[0]}, which its config.json calls "
                "for. Save the whole model again."
            )

        def load() -> np.ndarray:
            array = self.checkpoint.tensors[name]()
            if array.shape != shape:
                raise SeqdraftError(
                    f"{name} in {self.checkpoint.name} has shape {array.shape}, but its config.json calls "
                    f"for {shape}. Save the model again, so that the two agree."
                )
            return array

        return load

    def take(self, ours: str, shape: tuple[int, ...], *names: str) -> None:
        self.weights[ours] = self.loader(shape, *names)

    def embeddings(self, architecture: Architecture, *, shared: bool, tied: bool) -> None:
        """Take both stacks' embeddings, which may be `shared`, and the head, which may be `tied` to the decoder's."""
        common, head = [SHARED, SOURCE, TARGET] if shared else [], [HEAD] if tied else []
        if shared and (unsaved := self._unsaved_table(tied=tied)):
            common, tied = [unsaved, *common], True
        rows, columns, width = architecture.encoder.vocab_size, architecture.decoder.vocab_size, architecture.width
        self.take("encoder.embedding", (rows, width), SOURCE, *common, *(head if shared else []))
        self.take("decoder.embedding", (columns, width), TARGET, *common, *head)
        self.take("head.weight", (columns, width), HEAD, *([*common, TARGET] if tied else []))

    def _unsaved_table(self, *, tied: bool) -> str | None:
        """The table that stands for those that the file lacks, where that is not the usual one.

        Tables that were one tensor are saved under only one of their names. Merging an adapter that trained
        `shared` leaves it apart from the others, and then marks the model as untied.
        """
        shared, source, target, head = (self.find(name) for name in (SHARED, SOURCE, TARGET, HEAD))
        marian = self.checkpoint.config["model_type"] == "marian"
        if marian and shared and source and not head and self._differ(shared, source):
            # Transformers' flag compares the head with the encoder's table, not with `shared`.
            return SOURCE if tied else SHARED
        if source and target:
            if tied and not head and not shared and self._differ(source, target):
                raise self._ambiguous(HEAD, source, target)
        elif tied or not shared:
            return None
        elif target and self._differ(shared, target):
            raise self._ambiguous(SOURCE, shared, target)
        elif source and self._differ(shared, source):
            self._assume(TARGET, source, shared)
            return SOURCE
        elif head and self.checkpoint.config.get("scale_decoder_outputs") and self._differ(shared, head):
            # A T5 that scales its output was once tied. Training either table alone gives this same layout.
            advice = (
                f' If the adapter trained {HEAD} alone, setting "tie_word_embeddings": true in config.json says so.'
            )
            raise SeqdraftError(f"{self._ambiguous(f'{SOURCE} or {TARGET}', shared, head)}{advice}")
        return None

    def _differ(self, first: str, second: str) -> bool:
        return not np.array_equal(self.checkpoint.tensors[first](), self.checkpoint.tensors[second]())

    def _assume(self, missing: str, used: str, other: str) -> None:
        message = "%s has no %s, so %s is used there, and not %s, which differs. To be sure, %s"
        log.warning(message, self.checkpoint.name, missing, used, other, FROM_THE_SOURCE)

    def _ambiguous(self, missing: str, first: str, second: str) -> SeqdraftError:
        return SeqdraftError(
            f"{self.checkpoint.name} has no {missing}, and does not say whether that was {first} or {second}, "
            f"which differ. Instead of this file, {FROM_THE_SOURCE}"
        )

    def module(
        self, ours: str, shape: tuple[int, ...], *modules: str, bias: bool = False, unbiased: str | None = None
    ) -> None:
        """Take a norm or a linear layer. Several linear layers on one input are fused into one."""
        self.fused(ours, dict.fromkeys(modules, shape), bias=bias, unbiased=unbiased)

    def fused(
        self, ours: str, shapes: Mapping[str, tuple[int, ...]], *, bias: bool = False, unbiased: str | None = None
    ) -> None:
        """A module whose name ends in `unbiased` has no bias where the others do, and gets zeros."""
        for part, rank in {"weight": 2, **({"bias": 1} if bias else {})}.items():
            loaders = [
                partial(np.zeros, shape[0], np.float32)
                if part == "bias" and unbiased and module.endswith(unbiased)
                else self.loader(shape[:rank], f"{module}.{part}")
                for module, shape in shapes.items()
            ]
            self.weights[f"{ours}.{part}"] = _joined(loaders)

    def finish(self) -> dict[str, Loader]:
        check_unused(self.checkpoint.name, set(self.checkpoint.tensors) - self._used, IN_A_LAYER)
        return self.weights


def check_unused(model: str, names: Collection[str], essential: re.Pattern[str]) -> None:
    """Weights beside the model, such as a value head, are left out. `essential` matches those inside it."""
    if inside := sorted(filter(essential.match, names)):
        raise SeqdraftError(
            f"{model} has weights in its layers that its architecture does not use, such as {inside[0]} "
            f"({len(inside)} in all). Exporting without them would change the model. Check its configuration."
        )
    if names:
        log.warning("Left out %d weights of %s that generating never uses, such as %s.", len(names), model, min(names))


def _joined(loaders: list[Loader]) -> Loader:
    return loaders[0] if len(loaders) == 1 else lambda: np.concatenate([load() for load in loaders])
