"""From whatever the user names to a bundle: exported on request, or on first use into the cache."""

import logging
import os
import re
import shutil
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, Protocol, TypeGuard

from seqdraft.bundle.cache import cache_folder, digest, lock
from seqdraft.bundle.folder import Bundle, drafter_folders, is_bundle
from seqdraft.bundle.graphs import GRAPH_VERSION
from seqdraft.bundle.manifest import FORMAT_VERSION, PRECISIONS, Precision
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.export.families import read_model
from seqdraft.export.readers import hub
from seqdraft.export.readers.fairseq import FairseqCheckpoint, is_fairseq
from seqdraft.export.readers.folder import Checkpoint
from seqdraft.export.readers.hub_bundle import download_bundle
from seqdraft.export.readers.in_memory import Loaded
from seqdraft.export.readers.lora import open_checkpoint

log = logging.getLogger("seqdraft")

TEMPORARY = "seqdraft-in-memory-"  # the prefix of the folder that holds a temporary bundle


class LoadedModel(Protocol):
    """A transformers or PEFT model."""

    def state_dict(self) -> Any: ...


Location = str | os.PathLike[str]
ModelSource = Location | LoadedModel

# Raise this when a checkpoint would now be read as another model, so that the cache's older exports are not used.
READER_VERSION = 2

# Options that only one kind of model takes.
FAIRSEQ_FILES = ("source_dict", "target_dict", "bpe_codes")
ONLY_FOR = {
    "revision": "a Hub id",
    "base": "a LoRA adapter's folder or Hub id",
    "tokenizer": "a model in memory",
    **dict.fromkeys(FAIRSEQ_FILES, "a fairseq .pt file"),
}


def export_bundle(
    model: ModelSource,
    output: Location,
    *,
    precision: str | None = None,
    max_source: int | None = None,
    max_output: int | None = None,
    max_block: int | None = None,
    revision: str | None = None,
    drafters: Sequence[Location] = (),
    base: Location | None = None,
    tokenizer: Any = None,
    source_dict: Location | None = None,
    target_dict: Location | None = None,
    bpe_codes: Location | None = None,
    prefix: str | None = None,
) -> Path:
    """Export a checkpoint folder, a Hub id or a model in memory as a bundle at `output`, and return its path.

    `max_source` and `max_output` are the most tokens in a source and in an output, and `max_block` the
    most in one draft. `drafters` are the checkpoints of trained drafters to include. A bundle given as
    `model` is written again with these options. `prefix` goes before each text, unless a call gives its own.

    A LoRA adapter is merged into the model that it names, or into `base`. A model in memory needs its
    `tokenizer`. `source_dict`, `target_dict` and `bpe_codes` say where a fairseq checkpoint's files are,
    if not beside it.
    """
    # Imported here because the ONNX libraries take a second to load, and generating does not need them.
    from seqdraft.export import writer

    chosen, output = _precision(precision), Path(output).expanduser()
    trained = [Path(drafter) for drafter in ([drafters] if _is_location(drafters) else drafters)]
    particular = {"revision": revision, "base": base, "tokenizer": tokenizer}
    particular |= {"source_dict": source_dict, "target_dict": target_dict, "bpe_codes": bpe_codes}
    if prefix is not None and (not isinstance(prefix, str) or re.search("[\ud800-\udfff]", prefix)):
        raise OptionError(Option("prefix"), f" must be text in valid Unicode, not {prefix!r}.")
    writer.check_replaceable(output)
    if _is_location(model) and (source := find_bundle(model, revision, latest=True)):
        _only(particular, "revision")
        old = source.manifest.capacity
        sizes = [
            new if new is not None else kept
            for new, kept in zip((max_source, max_output, max_block), (old.source, old.output, old.block), strict=True)
        ]
        capacity = writer.choose_capacity(source.manifest.architecture, *sizes)
        chosen = chosen or source.manifest.precision
        writer.rewrite_bundle(source, output, chosen, capacity, drafters=trained, prefix=prefix)
        return output
    with TemporaryDirectory(prefix="seqdraft-") as scratch:
        if _is_location(model) and is_fairseq(model):
            _only(particular, *FAIRSEQ_FILES)
            described = FairseqCheckpoint(model, None, source_dict, target_dict, bpe_codes).model()
        elif _is_location(model):
            _only(particular, "revision", "base")
            described = read_model(open_checkpoint(model, revision, base, latest=True))
        else:
            _only(particular, "tokenizer")
            described = read_model(Loaded(model, tokenizer, Path(scratch)))
        capacity = writer.choose_capacity(described.architecture, max_source, max_output, max_block)
        writer.write_bundle(
            replace(described, prefix=prefix or ""), output, chosen or "fp32", capacity, drafters=trained
        )
    return output


def open_bundle(
    model: ModelSource,
    precision: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    *,
    repair: bool = False,
) -> Bundle:
    """The bundle that runs `model` at `precision`. Anything that must be derived goes to the cache.

    A damaged bundle in the cache is made again. Only `repair` looks for damage in the weights, which takes time.
    """
    chosen = _precision(precision)
    if not _is_location(model):
        return _temporary(partial(export_bundle, model, precision=chosen, revision=revision, tokenizer=tokenizer))
    _only({"tokenizer": tokenizer})
    if bundle := find_bundle(model, revision, repair=repair):
        return _converted(bundle, chosen or bundle.manifest.precision, repair)
    chosen = chosen or "fp32"
    if is_fairseq(model):
        identity, revision = FairseqCheckpoint(model, revision).identity(), None
    else:
        # A model that has been downloaded and exported once opens without a network request.
        checkpoint = open_checkpoint(model, revision, latest=False)
        if not _cache_path(model, checkpoint.identity(), chosen).exists():
            checkpoint = open_checkpoint(model, revision, latest=True)
        identity, revision = checkpoint.identity(), checkpoint.origin.revision
    export = partial(export_bundle, model, precision=chosen, revision=revision)
    return _cached(model, _cache_path(model, identity, chosen), export, repair)


def in_half_precision(bundle: Bundle) -> Bundle:
    """The same model in fp16, or in bf16 if a weight does not fit."""

    def converted(precision: Precision) -> Bundle:
        if bundle.path.parent.name.startswith(TEMPORARY):
            return _temporary(partial(_rewrite, bundle, precision))
        return _converted(bundle, precision, repair=True)

    try:
        return converted("fp16")
    except SeqdraftError:
        return converted("bf16")


def find_bundle(
    model: Location, revision: str | None = None, *, latest: bool = False, repair: bool = False
) -> Bundle | None:
    """The bundle in a folder or on the Hub, as it is stored there. None if `model` is something else.

    With `latest` off, a Hub id that has been downloaded before means that commit, and no request is made.
    """
    if is_bundle(path := Path(model).expanduser()):
        _only({"revision": revision})
        return Bundle.open(path)
    if not isinstance(model, str) or not hub.is_hub_id(model) or path.exists() or is_fairseq(model):
        return None
    repository = Checkpoint(model, revision, latest=latest)
    return download_bundle(repository, repair) if is_bundle(repository.folder) else None


def _cache_path(model: Location, identity: str, precision: Precision) -> Path:
    name = re.sub(r"[^\w.-]", "-", Path(model).name)[:60].lstrip(".")
    key = digest(identity, FORMAT_VERSION, GRAPH_VERSION, READER_VERSION)
    return cache_folder() / "bundles" / f"{name}-{precision}-{key}"


def _converted(bundle: Bundle, precision: Precision, repair: bool) -> Bundle:
    """The bundle itself if it has that precision and today's graphs, or else a copy in the cache that does."""
    manifest = bundle.manifest
    if precision == manifest.precision and manifest.graph_version == GRAPH_VERSION:
        return bundle
    trained = sorted(file for folder in drafter_folders(bundle.path) for file in folder.iterdir() if file.is_file())
    key = digest(manifest, [(str(file), file.stat().st_mtime_ns) for file in trained])
    return _cached(bundle.path, _cache_path(bundle.path, key, precision), partial(_rewrite, bundle, precision), repair)


def _rewrite(bundle: Bundle, precision: Precision, output: Path) -> None:
    from seqdraft.export import writer

    writer.rewrite_bundle(bundle, output, precision, bundle.manifest.capacity)


def _cached(model: Location, path: Path, export: Callable[[Path], object], repair: bool) -> Bundle:
    with lock(path, "export"):  # a second process waits for the first one's work and does not repeat it
        if path.exists():
            try:
                bundle = Bundle.open(path)
                if repair:
                    bundle.check_weights()
                return bundle
            except SeqdraftError:
                shutil.rmtree(path, ignore_errors=True)
        log.info("Exporting %s to %s", model, path)
        export(path)
        return Bundle.open(path)


def _temporary(export: Callable[[Path], object]) -> Bundle:
    """A bundle that lasts as long as its object. A model in training would fill the cache with its versions."""
    folder = Path(mkdtemp(prefix=TEMPORARY))
    try:
        export(folder / "bundle")
        bundle = Bundle.open(folder / "bundle")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(bundle, _remove, folder, os.getpid())
    return bundle


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker, whose parent still needs it
        shutil.rmtree(folder, ignore_errors=True)


def _is_location(model: object) -> TypeGuard[Location]:
    return isinstance(model, str | os.PathLike)


def _only(options: dict[str, Any], *usable: str) -> None:
    for name in (name for name, value in options.items() if value is not None and name not in usable):
        raise OptionError(Option(name), f" applies only to {ONLY_FOR[name]}. Leave it out.")


def _precision(name: str | None) -> Precision | None:
    for known in (None, *PRECISIONS):
        if name == known:
            return known
    raise OptionError("Unknown ", Option("precision"), f" {name!r}. Use one of: {', '.join(PRECISIONS)}.")
