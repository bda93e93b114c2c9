"""A transformers or PEFT model that is already in memory, seen as a checkpoint."""

import json
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from seqdraft.bundle.manifest import Origin
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.export.readers.folder import Checkpoint, Loader
from seqdraft.export.readers.lora import merge, read_lora


class Loaded(Checkpoint):
    """The settings and the tokenizer are saved into `scratch`. The weights are read where they are."""

    def __init__(self, model: Any, tokenizer: Any, scratch: Path) -> None:
        if not all(hasattr(model, name) for name in ("config", "generation_config", "state_dict")):
            raise OptionError(
                f"The model must be a path, a Hub id or a transformers seq2seq model, not {type(model).__name__}."
            )
        if not hasattr(tokenizer, "save_pretrained"):
            raise OptionError(
                "A model in memory needs its tokenizer. Pass transformers' own as ",
                Option("tokenizer"),
                ", or seqdraft.id_tokenizer(size) if its tokens are not text.",
            )
        super().__init__(scratch)
        self._model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
        inner = self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model
        self.name = f"<{type(inner).__name__} in memory>"
        self.origin = Origin(self.name)  # not the model's name_or_path, since it may have been trained after loading
        config = model.config.to_dict() | {"architectures": [type(inner).__name__]}
        (scratch / "config.json").write_text(json.dumps(config, default=str), "utf-8")
        (scratch / "generation_config.json").write_text(model.generation_config.to_json_string(), "utf-8")
        tokenizer.save_pretrained(str(scratch))

    @cached_property
    def tensors(self) -> dict[str, Loader]:
        weights: dict[str, Loader] = {
            name: partial(self._read, name, tensor) for name, tensor in self._model.state_dict().items()
        }
        configs = getattr(self._model, "peft_config", None)
        # merge_and_unload leaves the configuration behind, but none of the adapter's layers.
        layers = [module for module in self._model.modules() if hasattr(module, "adapter_layer_names")]
        if not configs or not (layers or hasattr(self._model, "get_base_model")):
            return weights
        active = self._active_adapter(layers)
        # Whatever an initialisation did to the base's weights is in those that we read.
        started = dict.fromkeys(("init_lora_weights", "loftq_config", "corda_config", "lora_ga_config"))
        lora = read_lora(self.name, configs[active].to_dict() | started)
        base, changes = {}, {}
        for name, load in weights.items():
            if owned := re.fullmatch(r"(.*?)\.(lora_\w+|modules_to_save)\.([^.]+)(.*)", name):
                module, kind, adapter, rest = owned.groups()
                if adapter == active:
                    changes[module + ("" if kind == "modules_to_save" else f".{kind}") + rest] = load
            else:
                base[name.replace(".original_module.", ".")] = load
        return merge(self.name, lora, base, changes)

    def _active_adapter(self, layers: list[Any]) -> str:
        active = self._model.active_adapters
        active = active() if callable(active) else active
        if len(active) != 1:
            raise SeqdraftError(f"{self.name} has {len(active)} active adapters. Choose one with set_adapter().")
        if any(getattr(layer, "merged", False) or layer.disable_adapters for layer in layers):
            raise SeqdraftError(
                f"The adapter of {self.name} is merged or disabled. Undo that, or export what its unload() returns."
            )
        return str(active[0])

    def _read(self, name: str, tensor: Any) -> np.ndarray:
        if tensor.is_meta:
            raise SeqdraftError(f"{name} of {self.name} is offloaded. Save the model, and export its folder.")
        if not tensor.is_floating_point():
            raise SeqdraftError(f"{name} of {self.name} is {tensor.dtype}. Export needs fp32, fp16 or bf16 weights.")
        return tensor.detach().cpu().float().numpy()
