"""A model as a family describes it, and reading the settings that it is described from."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from seqdraft.bundle.manifest import Architecture, Origin, TextFormat
from seqdraft.bundle.through_transformers import quiet_transformers, reason
from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint, Loader
from seqdraft.export.tokenizers import read_text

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
class ModelDescription:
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
        name.endswith(("conditionalgeneration", "mtmodel", "lmheadmodel", "valuehead")) or name == bare
        for name in classes
    ):
        raise unsupported(checkpoint, "architectures")
    with _resolving(checkpoint, "config.json") as transformers:
        # transformers knows the defaults, and the older names of fields. But it marks every T5 as tied.
        if config["model_type"] in transformers.CONFIG_MAPPING:
            resolved = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
            config = resolved.to_dict() | {"tie_word_embeddings": config.get("tie_word_embeddings")}
        return msgspec.convert(config, kind)


def unsupported(checkpoint: Checkpoint, name: str) -> SeqdraftError:
    return SeqdraftError(
        f"{checkpoint.name} sets {name}={checkpoint.config.get(name)!r} in its config.json, which seqdraft "
        "does not implement. docs/models.md lists what it does."
    )


def describe_model(
    checkpoint: Checkpoint, architecture: Architecture, weights: Mapping[str, Loader]
) -> ModelDescription:
    """A family's part of the description, with what is read in the same way for all of them."""
    origin = msgspec.structs.replace(checkpoint.origin, licence=checkpoint.licence())
    return ModelDescription(origin, architecture, weights, *read_text(checkpoint), read_generation(checkpoint))


def read_generation(checkpoint: Checkpoint) -> dict[str, Any]:
    """The generation settings as transformers resolves them. Older checkpoints keep them in config.json."""
    separate = checkpoint.find("generation_config.json")
    fields = dict(checkpoint.json("generation_config.json") if separate else checkpoint.config)
    fields.pop("num_return_sequences", None)  # only a call chooses this, and transformers refuses it without beams
    with _resolving(checkpoint, "generation_config.json" if separate else "config.json") as transformers:
        kind = transformers.GenerationConfig
        resolved = kind.from_dict(fields) if separate else kind.from_model_config(fields)
        settings = json.loads(resolved.to_json_string(ignore_metadata=True))
    settings = {name: value for name, value in settings.items() if value is not None}
    if (start := settings.get("decoder_start_token_id", settings.get("bos_token_id"))) is None:
        raise SeqdraftError(
            f"{checkpoint.name} does not say which token starts the output. "
            "Set decoder_start_token_id in its generation_config.json."
        )
    return settings | {"decoder_start_token_id": start}


@contextmanager
def _resolving(checkpoint: Checkpoint, file: str) -> Iterator[Any]:
    with quiet_transformers() as transformers:
        try:
            yield transformers
        except Exception as error:  # transformers' errors share no other base class
            raise SeqdraftError(f"The {file} of {checkpoint.name} is not valid: {reason(error)}.") from error
