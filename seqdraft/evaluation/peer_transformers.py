"""transformers' `generate` as a peer."""

from collections.abc import Mapping
from typing import Any

from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.original import TORCH_TYPES, generate_options, load_model
from seqdraft.evaluation.systems import Machine, Peer
from seqdraft.evaluation.workload import Workload
from seqdraft.export.readers.folder import Checkpoint


def transformers_precision(precision: str) -> str:
    return precision if precision in TORCH_TYPES else "fp32"


class Transformers(Peer):
    def __init__(self, workload: Workload, machine: Machine, checkpoint: Checkpoint) -> None:
        import torch

        super().__init__(workload)
        if machine.gpu is not None and not torch.cuda.is_available():
            raise SeqdraftError("This build of torch cannot use the GPU. Install one for CUDA.")
        torch.set_num_threads(machine.threads)
        self._device = "cpu" if machine.gpu is None else f"cuda:{machine.gpu}"
        precision = workload.bundle.manifest.precision
        if transformers_precision(precision) != precision:
            self.notes = [f"It has no {precision} of its own, so it ran in fp32."]
        self._model = load_model(checkpoint, transformers_precision(precision)).to(self._device)
        language = self.text.target_settings(workload.options.get("tgt_lang"))
        self._options = generate_options(workload, self._model, language)

    def decode(self, sources: list[list[int]], limit: int | None) -> list[list[int]]:
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        outputs: dict[int, list[int]] = {}
        options = self._options | ({"max_new_tokens": limit, "min_length": 0, "min_new_tokens": None} if limit else {})
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            outputs.update(zip(batch, self._batch([sources[index] for index in batch], options), strict=True))
        return [outputs[index] for index in range(len(sources))]

    def _batch(self, sources: list[list[int]], options: Mapping[str, Any]) -> list[list[int]]:
        import torch

        width, pad = max(map(len, sources)), self._model.config.pad_token_id or 0
        ids = torch.tensor([source + [pad] * (width - len(source)) for source in sources], device=self._device)
        mask = torch.tensor([[1] * len(source) + [0] * (width - len(source)) for source in sources]).to(self._device)
        with torch.inference_mode():
            rows = self._model.generate(ids, attention_mask=mask, **options)[:, 1:].tolist()  # this waits
        return [row[: next((i + 1 for i, token in enumerate(row) if token in self.ends), None)] for row in rows]
