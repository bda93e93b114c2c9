"""A PEFT LoRA adapter, merged into its base model's weights as they are read."""

import os
import re
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from seqdraft.bundle.cache import digest
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.export.readers import hub
from seqdraft.export.readers.folder import WEIGHT_FILES, Checkpoint, Loader, read_tensors

CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")  # a saved tokenizer has one or both
# Saved once where they are tied. The head is last.
TABLES = ("shared", "decoder.embed_tokens", "encoder.embed_tokens", "lm_head")
SPEECH_TABLES = ("decoder.embed_tokens", "proj_out")

# Settings that say what was trained or how. Their effect is all in the saved weights.
TRAINING_FIELDS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "r", "lora_dropout", "bias", "init_lora_weights", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "megatron_core"),
    *("qalora_group_size", "fan_in_fan_out", "use_dora"),
}
# The other ways to initialise change the base model's weights too, and that change is not saved.
PLAIN_STARTS = (None, True, False, "gaussian", "orthogonal", "eva")


class Lora(msgspec.Struct):
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(ge=1)]] | None = None  # the weights' shapes say the same
    modules_to_save: list[str] | None = None

    def scale(self, module: str, rank: int) -> float:
        # Our names have lost the "model." that PEFT saw in front of all but T5's.
        names = (module, f"model.{module}")
        patterns = (self.alpha_pattern or {}).items()
        matching = (alpha for key, alpha in patterns for name in names if re.match(rf"(.*\.)?({key})$", name))
        return next(matching, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


def read_lora(name: str, fields: Mapping[str, Any]) -> Lora:
    refused = [key for key, value in fields.items() if value and key not in {*TRAINING_FIELDS, *Lora.__struct_fields__}]
    if fields.get("init_lora_weights") not in PLAIN_STARTS:
        refused.insert(0, "init_lora_weights")
    if fields.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        raise SeqdraftError(
            f"The adapter {name} sets {refused[0]}={fields.get(refused[0])!r}, which seqdraft does not implement. "
            "Merge it with PEFT's merge_and_unload(), and export the result."
        )
    try:
        lora = msgspec.convert(fields, Lora)
        lora.scale("", 1)  # compiles each pattern
    except (msgspec.ValidationError, re.error) as error:
        raise SeqdraftError(f"The {CONFIG} of {name} is not valid: {error}.") from error
    return lora


class Adapted(Checkpoint):
    """An adapter and its base, seen as one checkpoint. A tokenizer saved with the adapter is the one used."""

    def __init__(self, adapter: Checkpoint, base: str | os.PathLike[str] | None, *, latest: bool) -> None:
        self.name, self.folder, self.origin = adapter.name, adapter.folder, adapter.origin
        fields = adapter.json(CONFIG)
        self._adapter, self._lora = adapter, read_lora(adapter.name, fields)
        if base is not None:
            self._base = Checkpoint(base, latest=latest)
        elif adapter.origin.revision is None and any(map(adapter.has, WEIGHT_FILES)):
            self._base = adapter  # saved on top of its base
        else:
            self._base = _named_base(adapter.name, fields, latest)

    @property
    def base(self) -> Checkpoint:
        return self._base

    @property
    def beside_base(self) -> bool:
        """Whether one folder holds both, in which case transformers applies the adapter as it loads the base."""
        return self._base is self._adapter

    def identity(self) -> str:
        return digest(self._adapter.identity(), self._base.identity())

    def has(self, name: str) -> bool:
        return self._base.has(name)

    def find(self, name: str) -> Path | None:
        return self._base.find(name)

    def tokenizer_holder(self) -> Checkpoint:
        own = any(map(self._adapter.has, TOKENIZER_FILES)) or any(map(self._adapter.find, TOKENIZER_FILES))
        return self._adapter if own else self._base

    def licence(self) -> str | None:
        return self._adapter.licence() or self._base.licence()

    @cached_property
    def config(self) -> dict[str, Any]:
        """The base's config, with the vocabulary size of any embedding that was resized and saved with the adapter."""
        config = self._base.config
        tables = (f"{table}.weight" for table in (*TABLES, *SPEECH_TABLES))
        saved = next((self._changes[table] for table in tables if table in self._changes), None)
        if saved is None or config.get("share_encoder_decoder_embeddings") is False:
            return config
        return config | {"vocab_size": len(saved())}

    @cached_property
    def tensors(self) -> dict[str, Loader]:
        tensors = merge(self.name, self._lora, self._base.tensors, self._changes)
        if (bias := tensors.get("final_logits_bias")) and self.config != self._base.config:
            size = self.config["vocab_size"]
            tensors["final_logits_bias"] = lambda: np.pad(bias(), ((0, 0), (0, size)))[:, :size]
        return tensors

    @cached_property
    def _changes(self) -> dict[str, Loader]:
        names = ("adapter_model.safetensors", "adapter_model.bin")
        return _by_plain_name(read_tensors(self._adapter.first(names, "Save the adapter there with save_pretrained.")))


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None, base: str | os.PathLike[str] | None = None, *, latest: bool
) -> Checkpoint:
    """The checkpoint in a folder or on the Hub, with its base if it is an adapter."""
    checkpoint = Checkpoint(model, revision, latest=latest)
    try:
        adapter = checkpoint.find(CONFIG) if latest else checkpoint.has(CONFIG)
    except hub.NotCachedError:
        adapter = False  # transformers asks for that file only if peft is installed, so few caches can say
    if adapter:
        return Adapted(checkpoint, base, latest=latest)
    if base is not None:
        raise OptionError(
            Option("base"), f" applies only to a LoRA adapter, and {checkpoint.name} has no {CONFIG}. Leave it out."
        )
    return checkpoint


def merge(name: str, lora: Lora, base: Mapping[str, Loader], changes: Mapping[str, Loader]) -> dict[str, Loader]:
    """The base's weights with an adapter's applied, so that they compute what the unmerged model does."""
    weights, changes = _by_plain_name(base), _by_plain_name(changes)
    tables = SPEECH_TABLES if "encoder.conv1.weight" in weights else TABLES
    # With a resized embedding, PEFT also saves both sides of a wrapper: the original, and the copy once more.
    whole = {key: load for key, load in changes.items() if ".lora_" not in key and ".modules_to_save." not in key}
    endings = tuple(module.removeprefix("model.") for module in lora.modules_to_save or ())
    copies = {
        key: load
        for key, load in whole.items()
        if ".original_module." not in key and any(module.endswith(endings) for module in _parents(key))
    }
    in_place = {key.replace(".original_module.", "."): load for key, load in whole.items() if key not in copies}
    # A weight that is loaded in place also changes the weights that are tied to it. A trained copy does not.
    if shared := in_place.get("shared.weight"):
        weights |= {f"{table}.weight": shared for table in tables[:-1]}
    weights |= in_place
    if tied := next((weights[key] for table in tables if (key := f"{table}.weight") in weights), None):
        weights = {f"{table}.weight": tied for table in tables} | weights
    weights |= copies
    modules: dict[str, dict[str, Loader]] = {}
    for key in (key for key in changes if ".lora_" in key):
        module, _, part = key.partition(".lora_")
        modules.setdefault(module, {})[part.removesuffix(".weight")] = changes[key]
    for module, parts in sorted(modules.items()):
        if f"{module}.weight" not in weights:
            raise SeqdraftError(f"The adapter {name} changes {module}, which its base model lacks.", *_RIGHT_BASE)
        if set(parts) - {"magnitude_vector"} not in ({"A", "B"}, {"embedding_A", "embedding_B"}):
            raise SeqdraftError(
                f"The adapter {name} has {', '.join(f'lora_{part}' for part in sorted(parts))} for {module}, which "
                "seqdraft cannot merge. Merge it with PEFT's merge_and_unload(), and export the result."
            )
        weights[f"{module}.weight"] = partial(_merged, name, lora, module, weights[f"{module}.weight"], parts)
    return weights


_RIGHT_BASE = (" Name the model that it was trained on with ", Option("base"), ".")


def _merged(name: str, lora: Lora, module: str, base: Loader, parts: Mapping[str, Loader]) -> np.ndarray:
    stored, embeds = base(), "A" not in parts
    weight = stored.T if embeds else stored  # [outputs, inputs], and for a convolution its kernel's size
    up, down = (parts[f"embedding_{part}" if embeds else part]() for part in "BA")  # [outputs, rank], [rank, inputs]
    fits = up.ndim == down.ndim == weight.ndim and (len(up), *down.shape[1:]) == weight.shape
    if not fits or up[0].size != len(down):
        raise SeqdraftError(f"The adapter {name} does not fit {module}, whose shape is {stored.shape}.", *_RIGHT_BASE)
    change = up.reshape(len(up), -1) @ down.reshape(len(down), -1)
    rows = weight.reshape(change.shape) + change * np.float32(lora.scale(module, len(down)))
    if "magnitude_vector" in parts:  # DoRA trains each row's length apart from its direction
        rows *= (parts["magnitude_vector"]().ravel() / np.linalg.norm(rows, axis=1))[:, None]
    return np.ascontiguousarray(rows.T) if embeds else rows.reshape(weight.shape)


def _by_plain_name(weights: Mapping[str, Loader]) -> dict[str, Loader]:
    """The weights by name, without what PEFT's wrappers add or the `model.` that only some checkpoints have."""
    wrappers = re.compile(r"^(base_model\.model\.)?(model\.)?|\.base_layer(?=\.)")
    # T5Gemma's head is a module around its linear layer.
    head = re.compile(r"^(lm_head(\.\w+)*)\.out_proj(?=\.)")
    return {head.sub(r"\1", wrappers.sub("", key)): load for key, load in weights.items()}


def _parents(key: str) -> list[str]:
    return [key[:end] for end, character in enumerate(key) if character == "."]


def _named_base(adapter: str, fields: Mapping[str, Any], latest: bool) -> Checkpoint:
    named, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    if not named or not isinstance(named, str):
        raise SeqdraftError(f"The adapter {adapter} does not name its base model.", *_RIGHT_BASE)
    try:
        return Checkpoint(named, None if Path(named).is_dir() else revision or None, latest=latest)
    except SeqdraftError as error:
        raise SeqdraftError(
            f"The base model of the adapter {adapter} cannot be opened. ", *error.parts, *_RIGHT_BASE
        ) from error
