"""A model as a family describes it, and the tools that families share to do so."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from seqdraft.bundle.manifest import Architecture, Origin, TextFormat
from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint, Loader

ConfigType = TypeVar("ConfigType", bound=msgspec.Struct)

ACTIVATIONS: dict[str, Literal["relu", "gelu", "gelu_tanh", "silu"]] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}

# Fields that would change what any family computes, with the one value that we implement.
NEUTRAL_FIELDS = {
    "auto_map": None,
    "quantization_config": None,
    "pruned_heads": None,
    "is_decoder": False,
    "is_encoder_decoder": True,
    "tie_encoder_decoder": False,
}


@dataclass(frozen=True)
class Model:
    origin: Origin
    architecture: Architecture
    weights: Mapping[str, Loader]  # under the names in docs/bundle.md
    tokenizers: Mapping[str, str | bytes]  # file name in the bundle -> its content
    text: TextFormat
    generation: dict[str, Any]
    prefix: str = ""


def read_config(checkpoint: Checkpoint, kind: type[ConfigType], **neutral: object) -> ConfigType:
    """Check config.json against a family's fields, and refuse what the graphs would not compute."""
    config = checkpoint.config
    for name, value in (NEUTRAL_FIELDS | neutral).items():
        if config.get(name) is not None and bool(config[name]) != bool(value):
            raise unsupported(checkpoint, name)
    # A bare model's missing head is its embedding; a classifier or half a model cannot generate.
    bare = f"{config['model_type']}model".replace("_", "")
    classes = [str(name).lower() for name in config.get("architectures") or []]
    if classes and not any(
        name.endswith(("conditionalgeneration", "mtmodel", "lmheadmodel")) or name == bare for name in classes
    ):
        raise unsupported(checkpoint, "architectures")
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise SeqdraftError(f"The config.json of {checkpoint.name} is not valid: {error}.") from error


def unsupported(checkpoint: Checkpoint, name: str) -> SeqdraftError:
    return SeqdraftError(
        f"{checkpoint.name} sets {name}={checkpoint.config.get(name)!r} in its config.json, which seqdraft "
        "does not implement. docs/models.md lists what it does."
    )


@dataclass
class Renamer:
    """Collects a checkpoint's weights under our names, checking each one's shape as it is read."""

    checkpoint: Checkpoint
    root: str = ""  # a prefix that the checkpoint's names may carry
    weights: dict[str, Loader] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def find(self, *names: str) -> str | None:
        """The first of these that the checkpoint has. Tied weights are saved under any one of their names."""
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
        source, target = (f"{side}.embed_tokens.weight" for side in ("encoder", "decoder"))
        common = ["shared.weight", source, target] if shared else []
        head = ["lm_head.weight"] if tied else []
        rows, columns, width = architecture.encoder.vocab_size, architecture.decoder.vocab_size, architecture.width
        self.take("encoder.embedding", (rows, width), source, *common, *(head if shared else []))
        self.take("decoder.embedding", (columns, width), target, *common, *head)
        self.take("head.weight", (columns, width), "lm_head.weight", *([*common, target] if tied else []))

    def module(self, ours: str, shape: tuple[int, ...], *modules: str, bias: bool = False) -> None:
        """Take a norm or a linear layer. Several linear layers on one input are fused into one."""
        for part, part_shape in {"weight": shape, **({"bias": shape[:1]} if bias else {})}.items():
            loaders = [self.loader(part_shape, f"{module}.{part}") for module in modules]
            self.weights[f"{ours}.{part}"] = _joined(loaders)

    def finish(self) -> dict[str, Loader]:
        if unknown := sorted(set(self.checkpoint.tensors) - self._used):
            raise SeqdraftError(
                f"{self.checkpoint.name} has weights that its architecture does not use, such as {unknown[0]} "
                f"({len(unknown)} in all). Exporting without them would change the model."
            )
        return self.weights


def _joined(loaders: list[Loader]) -> Loader:
    return loaders[0] if len(loaders) == 1 else lambda: np.concatenate([load() for load in loaders])


def read_generation(checkpoint: Checkpoint) -> dict[str, Any]:
    """The generation settings. Older checkpoints keep them in config.json, among everything else."""
    if checkpoint.find("generation_config.json"):
        settings = checkpoint.json("generation_config.json")
    else:
        settings = checkpoint.config
    settings = {name: value for name, value in settings.items() if value is not None}
    if (start := settings.get("decoder_start_token_id", settings.get("bos_token_id"))) is None:
        raise SeqdraftError(
            f"{checkpoint.name} does not say which token starts the output. "
            "Set decoder_start_token_id in its generation_config.json."
        )
    return settings | {"decoder_start_token_id": start}
