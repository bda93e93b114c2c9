"""Training drafters. Importing this package does not import torch; training does."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from seqdraft.bundle.drafters import DESIGNS, KINDS
from seqdraft.bundle.folder import DRAFTERS, Bundle
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.extras import require
from seqdraft.generator import Generator
from seqdraft.runtime.request.inputs import Item
from seqdraft.runtime.settings.options import whole_number
from seqdraft.speech.audio import Sound
from seqdraft.training.distil import Distiller
from seqdraft.training.distil_speech import SpeechDistiller
from seqdraft.training.settings import SIZES, TrainingResult, TrainingRun, can_train_encoder

__all__ = ["TrainingResult", "train_drafter"]

MINUTES = 10.0


def train_drafter(
    bundle: str | os.PathLike[str],
    kind: str,
    sources: Iterable[Item] | Iterable[Sound],
    *,
    prefix: str | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    size: str = "small",
    own_encoder: bool = False,
    fine_tune: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    max_new_tokens: int | None = None,
    truncate: int | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    unset: Iterable[str] = (),
    language: str | None = None,
    task: str | None = None,
    timestamps: bool = True,
) -> TrainingResult:
    """Train a drafter of that `kind` on the model's own outputs for `sources`, and add it to `bundle`.

    Each source is a text or its token ids, or for speech a recording.
    Training ends at `minutes` or `steps`, and after 10 minutes if neither is given.
    `fine_tune` names a new folder for a verifier that is tuned along with `blockwise` heads,
    which changes its output; `bundle` is then left as it is. docs/training.md has the rest.
    """
    if kind not in KINDS:
        raise OptionError(f"There is no kind of drafter {kind!r}. Use one of: {', '.join(KINDS)}.")
    if size not in SIZES:
        raise OptionError(f"There is no size {size!r}. Use one of: {', '.join(SIZES)}.")
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise OptionError(f"minutes must be a number above 0, not {minutes!r}.")
    if own_encoder and not DESIGNS[kind].attends:
        raise OptionError(
            Option("own_encoder"), f" does not apply to {kind}, whose heads read the verifier's own states."
        )
    if fine_tune is not None and DESIGNS[kind].attends:
        raise OptionError(Option("fine_tune"), f" applies only to blockwise. The verifier stays frozen for {kind}.")
    if str(device).partition(":")[0] not in ("auto", "cpu", "cpu-onnx", "cuda"):
        raise OptionError(f"Training cannot use the device {device!r}. Use auto, cpu or cuda.")
    if isinstance(sources, str | bytes | os.PathLike):
        raise OptionError("sources must be many texts, such as a list or an open file, not one text or a path.")
    settings = TrainingRun(
        kind=kind,
        size=SIZES[size],
        own_encoder=bool(own_encoder),
        seed=whole_number("seed", seed, 0) or 0,
        seconds=60 * (minutes or MINUTES) if minutes or steps is None else None,
        steps=whole_number("steps", steps),
        fine_tune=None if fine_tune is None else Path(fine_tune).expanduser().absolute(),
        device=device,
        threads=threads,
    )
    opened = Bundle.open(bundle)
    if own_encoder and not can_train_encoder(opened.manifest.architecture):
        family = opened.manifest.architecture.family
        raise OptionError(Option("own_encoder"), f" is not implemented for {family} models. Leave it out.")
    reads = opened.manifest.architecture.task
    reading = {"prefix": prefix, "truncate": truncate, "src_lang": src_lang, "tgt_lang": tgt_lang}
    speech: dict[str, Any] = {"language": language, "task": task}
    speech |= {} if timestamps else {"timestamps": False}
    for name, value in {"text": speech, "speech": reading | {"fine_tune": fine_tune}}[reads].items():
        if value is not None:
            raise OptionError(Option(name), f" does not apply to {reads}. Leave it out.")
    _check_destination(opened, settings.fine_tune)
    if settings.fine_tune:
        _check_whole_checkpoint(opened)
        require("torch", "Fine-tuning", "transformers")
    require("torch", "Training", "torch")
    from seqdraft.training import run

    torch_device = run.torch_device(device)
    given = {"max_new_tokens": max_new_tokens, "tgt_lang": tgt_lang} | speech
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    options |= dict.fromkeys(name.replace("-", "_") for name in ([unset] if isinstance(unset, str) else unset))
    with Generator(opened.path, device, threads=threads) as generator:
        distiller = {"text": Distiller, "speech": SpeechDistiller}[reads](generator, options)
        shards = distiller.shards(distiller.encoded(sources, reading))
    return run.train(opened, settings, shards, options, distiller.start, torch_device, distiller.prompt_length)


def _check_destination(bundle: Bundle, fine_tune: Path | None) -> None:
    """Find out now, rather than after the training, that its result cannot be written."""
    if fine_tune and fine_tune.exists() and not (fine_tune.is_dir() and not any(fine_tune.iterdir())):
        raise SeqdraftError(
            f"{fine_tune} exists, so it was left alone. Name a new folder for the tuned model, or delete this one "
            "if an interrupted run left it: that run's training is kept."
        )
    destination = fine_tune or bundle.path / DRAFTERS
    nearest = next(path for path in (destination, *destination.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise SeqdraftError(f"Cannot write in {nearest}. Check its permissions, or work in a folder of your own.")


def _check_whole_checkpoint(bundle: Bundle) -> None:
    """transformers would save only an adapter's own weights, and the tuned decoder would be lost."""
    from seqdraft.export.readers.lora import Adapted, open_checkpoint

    origin = bundle.manifest.origin
    problem = (
        f"Fine-tuning needs the checkpoint that the bundle came from, whole, and {origin.model} is not one here. "
        "Save the model with transformers (an adapter after merge_and_unload), and export that folder."
    )
    try:
        checkpoint = open_checkpoint(origin.model, origin.revision, latest=False)
    except SeqdraftError as error:
        raise SeqdraftError(problem) from error
    if isinstance(checkpoint, Adapted):
        raise SeqdraftError(problem)
