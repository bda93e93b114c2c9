"""CTranslate2 as a peer: converting the checkpoint, and giving it the same generation settings."""

import gc
import json
import logging
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqdraft.bundle.cache import cache_folder, digest, lock
from seqdraft.bundle.manifest import Manifest
from seqdraft.bundle.staging import staged_folder
from seqdraft.evaluation.original import load_model, load_tokenizer
from seqdraft.evaluation.systems import Machine, Peer
from seqdraft.evaluation.workload import Workload
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.runtime.settings.options import FIELDS, as_tuple
from seqdraft.runtime.text.tokenizer import Text

log = logging.getLogger("seqdraft")

COMPUTE_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
LACKING = (
    "encoder_no_repeat_ngram_size",
    "begin_suppress_tokens",
    "forced_decoder_ids",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "sequence_bias",
)


def converted(workload: Workload, checkpoint: Checkpoint) -> Path:
    """The checkpoint in CTranslate2's format at the bundle's precision, from the user's cache."""
    manifest = workload.bundle.manifest
    start = workload.settings(Text(workload.bundle)).constraints.decoder_start_token_id
    assert start is not None
    key = digest(checkpoint.identity(), start, version("ctranslate2"), version("transformers"))
    path = cache_folder() / "ctranslate2" / f"{manifest.architecture.family}-{manifest.precision}-{key}"
    with lock(path, "convert"):
        if not (path / "model.bin").is_file():
            log.info("Converting %s for CTranslate2 to %s", checkpoint.name, path)
            with staged_folder(path) as staged:
                _convert(checkpoint, manifest, staged)
                if manifest.architecture.audio is None:
                    _set_tokens(staged, start)
            gc.collect()
    return path


def _convert(checkpoint: Checkpoint, manifest: Manifest, output: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    model, tokenizer = load_model(checkpoint), load_tokenizer(checkpoint)
    # The converter reads these two from a BART-like config, but transformers 5 no longer writes them.
    model.config.normalize_before = manifest.architecture.norm_first
    model.config.normalize_embedding = hasattr(model.get_encoder(), "layernorm_embedding")

    class Converter(TransformersConverter):
        def load_model(self, *_: Any, **__: Any) -> Any:
            return model

        def load_tokenizer(self, *_: Any, **__: Any) -> Any:
            return tokenizer

    with TemporaryDirectory() as folder:  # it opens a config of its own, and an adapter's folder has none
        model.config.save_pretrained(folder)
        Converter(folder).convert(str(output), quantization=COMPUTE_TYPES[manifest.precision], force=True)
    if audio := manifest.architecture.audio:  # faster-whisper reads these two
        tokenizer.backend_tokenizer.save(str(output / "tokenizer.json"))
        (output / "preprocessor_config.json").write_text(json.dumps({"feature_size": audio.mels}))


def _set_tokens(folder: Path, start: int) -> None:
    """The converter guesses the start token from config.json, where generation settings may say otherwise."""
    config, tokens = json.loads((folder / "config.json").read_bytes()), _vocabulary(folder, "target")
    if start < len(tokens):  # Marian's is left out of the vocabulary, and stands for a zero embedding
        config["decoder_start_token"] = tokens[start]
    if config.get("bos_token") is None:  # mBART-50 has none. It is never used, but null would not load
        config["bos_token"] = config["eos_token"]
    (folder / "config.json").write_text(json.dumps(config))


def _vocabulary(folder: Path, side: str) -> list[str]:
    shared = folder / "shared_vocabulary.json"
    return list(json.loads((shared if shared.exists() else folder / f"{side}_vocabulary.json").read_bytes()))


class CTranslate2(Peer):
    def __init__(self, workload: Workload, machine: Machine, folder: Path) -> None:
        import ctranslate2

        super().__init__(workload)
        self._translator = ctranslate2.Translator(
            str(folder),
            "cpu" if machine.gpu is None else "cuda",
            device_index=machine.gpu or 0,
            compute_type=COMPUTE_TYPES[workload.bundle.manifest.precision],
            inter_threads=1,
            intra_threads=machine.threads,
        )
        self._source_tokens, tokens = _vocabulary(folder, "source"), _vocabulary(folder, "target")
        self._ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
        lengths, constraints, beams = self.settings.lengths, self.settings.constraints, self.settings.beams
        self._limit = workload.limit(self.text)
        self._prefix = [tokens[token] for token in as_tuple(constraints.forced_bos_token_id)]
        self._last = min(as_tuple(constraints.forced_eos_token_id), default=None)
        least = lengths.min_length - 1 if lengths.min_new_tokens is None else lengths.min_new_tokens
        words = [word for word in constraints.bad_words_ids if len(word) > 1 or word[0] not in self.ends]
        words += [(token,) for token in constraints.suppress_tokens]
        self._options = {
            "max_batch_size": self.batch_size,  # it sorts by length before it splits
            "beam_size": beams.num_beams,
            "length_penalty": beams.length_penalty,
            "max_input_length": 0,
            "max_decoding_length": self._limit,
            "min_decoding_length": min(max(least, 0), self._limit),
            "repetition_penalty": constraints.repetition_penalty,
            "no_repeat_ngram_size": constraints.no_repeat_ngram_size,
            "suppress_sequences": [[tokens[token] for token in word] for word in words if max(word) < len(tokens)],
            "end_token": list(self.ends),
            "return_end_token": True,
        }
        lacking = [name for name in LACKING if getattr(constraints, name) != FIELDS[name].default]
        if beams.num_beams > 1:
            lacking += [f"early_stopping={beams.early_stopping}"] * (beams.early_stopping is not True)
            edits = words or least > 0 or constraints.no_repeat_ngram_size or constraints.repetition_penalty != 1
            lacking += ["renormalize_logits=False"] * bool(edits and not beams.renormalize_logits)
        self.notes = [f"It has no {name}, so its outputs can differ." for name in lacking]

    def decode(self, sources: list[list[int]], limit: int | None) -> list[list[int]]:
        tokens = [[self._source_tokens[token] for token in source] for source in sources]
        prefixes = [self._prefix] * len(sources) if self._prefix else None
        shorter = {"max_decoding_length": limit, "min_decoding_length": 0} if limit else {}
        results = self._translator.translate_batch(tokens, prefixes, **self._options | shorter)
        outputs = [[self._ids[token] for token in result.hypotheses[0]] for result in results]
        for output in outputs:
            if self._last is not None and len(output) == self._limit:  # it cannot force the last token itself
                output[-1] = self._last
        return outputs
