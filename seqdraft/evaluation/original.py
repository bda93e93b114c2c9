"""The checkpoint that a bundle came from, as transformers runs it."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from seqdraft.bundle.manifest import Manifest
from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.workload import BEAMS, GENERATION, Workload
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.export.readers.lora import Adapted, open_checkpoint
from seqdraft.extras import pip_command, require

TORCH_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
NO_CHECKPOINT = "this bundle comes from fairseq, so it has no transformers checkpoint"


def find_checkpoint(manifest: Manifest, moved: str | None) -> Checkpoint | None:
    """`moved` is where the user says that it is now. None for a model that transformers cannot run."""
    if moved is not None:
        return open_checkpoint(moved, None, latest=True)
    if manifest.architecture.family == "fairseq":
        return None
    try:
        return open_checkpoint(manifest.origin.model, manifest.origin.revision, latest=False)
    except SeqdraftError as error:
        raise SeqdraftError(
            f"The bundle was exported from {manifest.origin.model}, which cannot be opened now. "
            "Give the checkpoint's folder or Hub id with --checkpoint."
        ) from error


def load_model(checkpoint: Checkpoint, precision: str = "fp32", *, merge: bool = True) -> Any:
    """`merge` folds a LoRA adapter into its base, as one would to deploy it."""
    import torch
    import transformers

    if not isinstance(checkpoint, Adapted):
        whisper = checkpoint.config.get("model_type") == "whisper"
        kind = transformers.AutoModelForSpeechSeq2Seq if whisper else transformers.AutoModelForSeq2SeqLM
        return _load(kind, checkpoint, dtype=getattr(torch, TORCH_TYPES[precision]))
    if find_spec("peft") is None:
        raise SeqdraftError(f"transformers needs peft to run a LoRA adapter. Run: {pip_command('install', 'peft')}")
    from peft import PeftModel

    model = load_model(checkpoint.base, precision)
    if (rows := checkpoint.config.get("vocab_size")) not in (None, model.config.vocab_size):
        model.resize_token_embeddings(rows, mean_resizing=False)
    if not checkpoint.beside_base:
        model = PeftModel.from_pretrained(model, checkpoint.origin.model, revision=checkpoint.origin.revision)
        model = model.merge_and_unload() if merge else model.get_base_model()
    return model.eval()


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    import transformers

    return _load(transformers.AutoTokenizer, checkpoint.tokenizer_holder())


def load_reference(checkpoint: Checkpoint, threads: int | None) -> tuple[Any, Any]:
    """An oracle's model and tokenizer. An adapter stays apart from its base, so that a fault in our merging shows."""
    require("torch", "verify", "torch", "transformers")
    import torch

    if threads:
        torch.set_num_threads(threads)
    return load_model(checkpoint, merge=False), load_tokenizer(checkpoint)


def generate_options(workload: Workload, model: Any, language: Mapping[str, int]) -> dict[str, Any]:
    """What to pass to `model.generate`. `language` is the setting that `tgt_lang` stands for, if any.

    The checkpoint's own settings are left for transformers to read, so that a misreading of ours shows.
    """
    options, manifest = {**workload.pick(GENERATION, BEAMS), **language}, workload.bundle.manifest
    if options.get("num_beams") == "checkpoint":
        del options["num_beams"]
    elif "num_beams" in options:
        options["num_beams"] = options["num_beams"] or 1
    for bound in ("max", "min"):
        if f"{bound}_length" in options:
            options.setdefault(f"{bound}_new_tokens", None)
    merged, room = model.generation_config.to_dict() | options, manifest.capacity.output
    limit = merged.get("max_new_tokens") or (merged.get("max_length") or room + 1) - 1
    fixed = {"max_new_tokens": min(limit, room), "max_length": None, "do_sample": False, "num_return_sequences": 1}
    return options | fixed | {"use_cache": True, "return_dict_in_generate": False}


def _load(kind: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # it would warn at every line of the settings that we override
    transformers.logging.disable_progress_bar()
    origin = checkpoint.origin
    try:
        return kind.from_pretrained(origin.model, revision=origin.revision, trust_remote_code=False, **options)
    except Exception as error:  # transformers' errors share no other base class
        raise SeqdraftError(
            f"transformers could not load {checkpoint.name} ({first_line(error)}). "
            "Give the checkpoint's folder or Hub id with --checkpoint."
        ) from error


def first_line(error: BaseException) -> str:
    line = next(iter(str(error).strip().splitlines()), "")
    return line if isinstance(error, SeqdraftError) else f"{type(error).__name__}: {line}"
