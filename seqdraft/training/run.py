"""From distilled shards to a drafter in a bundle."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
from safetensors.numpy import save_file

from seqdraft.bundle.cache import cache_folder, digest
from seqdraft.bundle.drafters import CHECKPOINT, DESIGNS, folder_in, write_config
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.staging import staged_folder
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.export.drafters import attach
from seqdraft.export.entry import export_bundle
from seqdraft.generator import Generator
from seqdraft.training.corpus import Corpus
from seqdraft.training.distil import GREEDY
from seqdraft.training.fit import BLOCK_SIZE, Fit
from seqdraft.training.network import Network
from seqdraft.training.payoff import speedup
from seqdraft.training.settings import TrainingResult, TrainingRun, configure

log = logging.getLogger("seqdraft")


def torch_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name.removesuffix("-onnx"))
    except RuntimeError as error:
        raise OptionError(f"Training cannot use the device {name!r}. Use auto, cpu or cuda.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SeqdraftError(f"torch cannot use {name}. Install a torch with CUDA, or use the device cpu.")
    return device


def train(
    bundle: Bundle,
    settings: TrainingRun,
    shards: Sequence[Path],
    options: Mapping[str, Any],
    start: int,
    device: torch.device,
    prompt_length: int = 0,
) -> TrainingResult:
    """`options` are those that the targets were generated with, and `start` is the verifier's start token."""
    started = time.monotonic()
    corpus = Corpus(shards, bundle.manifest.architecture.decoder.vocab_size, device, prompt_length)
    config = configure(settings, bundle.manifest, corpus.counts, corpus.uncopied)
    saved = cache_folder() / "training" / f"{digest(config, settings.seed, settings.fine_tune, shards)}.pt"
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(settings.threads or threads)
        parts = config, bundle, corpus, torch.Generator().manual_seed(settings.seed % 2**63)
        if settings.fine_tune:
            from seqdraft.training.finetune import FineTuned

            network: Network = (tuned := FineTuned(*parts, start))
        else:
            network = resolve_name(f"{__package__}.{DESIGNS[settings.kind].network}")(*parts)
        log.info(
            "Training %s on %s with %s sources, %d more held out, and a shortlist of %s tokens.",
            *(settings.kind, device, f"{corpus.lines - len(corpus.held_out):,}"),
            *(len(corpus.held_out), f"{len(config.shortlist):,}"),
        )
        fit = Fit(network, corpus, settings.size.batch_tokens, settings.seed, saved)
        fit.run(settings.seconds, settings.steps, started)
    except torch.OutOfMemoryError as error:
        raise SeqdraftError(f"{device} ran out of memory. Use a smaller size, or truncate the sources.") from error
    finally:
        torch.set_num_threads(threads)
    if settings.fine_tune:
        with staged_folder(settings.fine_tune / "checkpoint") as folder:
            tuned.save_verifier(folder)
        bundle = _export_like(bundle, settings.fine_tune)
    add_to(bundle, network)
    saved.unlink(missing_ok=True)
    # The shards do not keep audio, so for speech the figure is training's own count of the loop's steps.
    measured = _measure(bundle, settings, corpus, options) if corpus.has_ids else (fit.progress.best, None)
    return TrainingResult(
        bundle=bundle.path,
        checkpoint=folder_in(bundle, settings.kind),
        tokens_per_step=measured[0],
        speedup=measured[1],
        untrained_tokens_per_step=fit.progress.untrained,
        steps=fit.progress.steps,
        minutes=fit.progress.seconds / 60,
    )


def add_to(bundle: Bundle, network: Network) -> None:
    with TemporaryDirectory() as name:
        write_config(Path(name), msgspec.structs.replace(network.config, verifier=bundle.manifest.fingerprint))
        save_file(network.export(), Path(name) / CHECKPOINT)
        if earlier := bundle.drafters.pop(network.config.kind, None):
            earlier.close()  # Windows replaces no folder that has an open file
        attach(bundle, Path(name))


def _export_like(old: Bundle, folder: Path) -> Bundle:
    capacity = old.manifest.capacity
    path = export_bundle(
        folder / "checkpoint",
        folder / "bundle",
        precision=old.manifest.precision,
        max_source=capacity.source,
        max_output=capacity.output,
        max_block=capacity.block,
    )
    return Bundle.open(path)


def _measure(bundle: Bundle, settings: TrainingRun, corpus: Corpus, options: Mapping[str, Any]) -> tuple[float, float]:
    """The tokens per step and the speedup of the exported drafter, in the real loop."""
    sources = [example.source.tolist() for example in corpus.held_out]
    block_size = min(BLOCK_SIZE, bundle.manifest.capacity.block)
    options = {**options, **GREEDY, "prefix": ""}  # the held-out sources already start with the prefix
    with Generator(bundle.path, settings.device, threads=settings.threads) as generator:
        results = generator.generate(sources, drafter=settings.kind, block_size=block_size, **options)
        tokens_per_step = sum(len(result.token_ids) for result in results) / sum(result.steps for result in results)
        return tokens_per_step, speedup(generator, settings.kind, sources, options)
