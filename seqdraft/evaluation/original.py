"""The checkpoint that a bundle came from, as transformers runs it."""

from importlib.util import find_spec
from typing import Any

from seqdraft.bundle import Manifest
from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.workload import BEAMS, GENERATION, Workload
from seqdraft.export.checkpoint import Checkpoint

TORCH_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
NO_CHECKPOINT = "this bundle comes from fairseq, so it has no transformers checkpoint"


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise SeqdraftError(f'{purpose} needs {module}, which is not installed. Run: pip install ".[{extra}]"')


def find_checkpoint(manifest: Manifest, moved: str | None) -> Checkpoint | None:
    """`moved` is where the user says that it is now. None for a model that transformers cannot run."""
    if moved is not None:
        return Checkpoint(moved)
    if manifest.architecture.family == "fairseq":
        return None
    try:
        return Checkpoint(manifest.origin.model, manifest.origin.revision)
    except SeqdraftError as error:
        raise SeqdraftError(
            f"The bundle was exported from {manifest.origin.model}, which cannot be found now. "
            "Give its folder or Hub id with --checkpoint."
        ) from error


def load_model(checkpoint: Checkpoint, precision: str = "fp32") -> Any:
    import torch
    import transformers

    dtype = getattr(torch, TORCH_TYPES[precision])
    if checkpoint.find("adapter_config.json"):
        require("dev", "Loading a LoRA adapter in transformers", "peft")
        import peft

        return _load(peft.AutoPeftModelForSeq2SeqLM, checkpoint, dtype=dtype).merge_and_unload().eval()
    return _load(transformers.AutoModelForSeq2SeqLM, checkpoint, dtype=dtype).eval()


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    import transformers

    if not checkpoint.find("tokenizer_config.json") and checkpoint.find("adapter_config.json"):
        checkpoint = Checkpoint(checkpoint.json("adapter_config.json")["base_model_name_or_path"])
    return _load(transformers.AutoTokenizer, checkpoint)


def generate_options(workload: Workload, model: Any, language: int | None) -> dict[str, Any]:
    """What to pass to `model.generate`. `language` is the token of `tgt_lang`.

    The checkpoint's own settings are left for transformers to read, so that a misreading of ours shows.
    """
    options, manifest = workload.pick(GENERATION, BEAMS), workload.bundle.manifest
    if language is not None:
        options[manifest.text.target_language_setting] = language
    for bound in ("max", "min"):
        if f"{bound}_length" in options:
            options.setdefault(f"{bound}_new_tokens", None)
    merged, room = model.generation_config.to_dict() | options, manifest.capacity.output
    limit = merged.get("max_new_tokens") or (merged.get("max_length") or room + 1) - 1
    fixed = {"max_new_tokens": min(limit, room), "max_length": None, "do_sample": False, "num_return_sequences": 1}
    return {"num_beams": 1} | options | fixed | {"use_cache": True, "return_dict_in_generate": False}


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
