"""transformers in fp32, one input at a time, with its own tokenizer: what the output should be."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqdraft.evaluation.original import generate_options, load_reference
from seqdraft.evaluation.workload import Workload
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.runtime.ids import Ids
from seqdraft.runtime.text.tokenizer import OWN_CHOICE


class Oracle:
    def __init__(self, workload: Workload, checkpoint: Checkpoint, threads: int | None = None) -> None:
        self._model, self._tokenizer = load_reference(checkpoint, threads)
        get, setting = workload.options.get, workload.bundle.manifest.text.target_language_setting
        self._prefix, self._truncate = workload.prefix, get("truncate")
        language: dict[str, int] = {}
        if get("src_lang"):
            self._tokenizer.src_lang = get("src_lang")
        if (code := get("tgt_lang")) not in (None, OWN_CHOICE):
            if setting == "source":
                self._prefix = f">>{code}<< {self._prefix}"
            else:
                language[setting] = getattr(self._tokenizer, "get_lang_id", self._tokenizer.convert_tokens_to_ids)(code)
        self._options = generate_options(workload, self._model, language) | {"tokenizer": self._tokenizer}

    def encode(self, text: str) -> list[int]:
        cut = {"truncation": True, "max_length": self._truncate} if self._truncate else {}
        return list(self._tokenizer(self._prefix + text, **cut).input_ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def generate(self, source: Sequence[int], **options: Any) -> list[int]:
        """The output, without the start token."""
        import torch

        ids = torch.tensor([list(source)])
        with torch.inference_mode():
            output = self._model.generate(ids, attention_mask=torch.ones_like(ids), **self._options | options)
        return list(output[0, 1:].tolist())

    def scores(self, source: Sequence[int], output: Sequence[int]) -> np.ndarray:
        """The logits after the logits processors, when made to write `output`. -> [places, vocabulary]

        There are more places than tokens if transformers would go on, and fewer if it would stop sooner.
        """
        import torch
        import transformers

        rows: list[np.ndarray] = []

        def steer(_: Any, scores: Any) -> Any:  # a caller's processor runs after those of the settings
            rows.append(scores[0].numpy().copy())
            if len(rows) <= len(output):
                scores = torch.full_like(scores, -torch.inf)
                scores[0, output[len(rows) - 1]] = 0
            return scores

        self.generate(source, num_beams=1, logits_processor=transformers.LogitsProcessorList([steer]))
        return np.stack(rows)

    def watch_beams(self, source: Sequence[int], observe: Callable[[list[Ids], np.ndarray], None]) -> None:
        """Search again, and show each level's beams with their processed scores [beams, vocabulary]."""
        import transformers

        def watch(read: Any, scores: Any) -> Any:
            observe([tuple(ids[1:]) for ids in read.tolist()], scores.numpy())
            return scores

        self.generate(source, logits_processor=transformers.LogitsProcessorList([watch]))
