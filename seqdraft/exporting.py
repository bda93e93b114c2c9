"""From whatever the user names to a bundle: exported on request, or on first use into the cache."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from seqdraft.bundle import FORMAT_VERSION, GRAPH_VERSION, PRECISIONS, Bundle, Precision, is_bundle
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.export.checkpoint import Checkpoint
from seqdraft.files import cache_folder, digest, lock

log = logging.getLogger("seqdraft")

ModelSource = str | os.PathLike[str]


def export_bundle(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    precision: str | None = None,
    max_source: int | None = None,
    max_output: int | None = None,
    max_block: int | None = None,
    revision: str | None = None,
    drafters: Sequence[str | os.PathLike[str]] = (),
) -> Path:
    """Export a checkpoint folder or a Hub id as a bundle at `output`, and return its path.

    `max_source` and `max_output` are the most tokens in a source and in an output, and `max_block` the
    most in one draft. `drafters` are the checkpoints of trained drafters to include. A bundle given as
    `model` is written again with these options.
    """
    # Imported here because the ONNX libraries take a second to load, and generating does not need them.
    from seqdraft.export import writer
    from seqdraft.export.families import read_model

    chosen, output = _precision(precision), Path(output).expanduser()
    writer.check_replaceable(output)
    extra: dict = {"drafters": drafters} if drafters else {}
    if is_bundle(Path(model).expanduser()):
        source = Bundle.open(model)
        old = source.manifest.capacity
        sizes = [
            new if new is not None else kept
            for new, kept in zip((max_source, max_output, max_block), (old.source, old.output, old.block), strict=True)
        ]
        capacity = writer.choose_capacity(source.manifest.architecture, *sizes)
        writer.rewrite_bundle(source, output, chosen or source.manifest.precision, capacity, **extra)
    else:
        described = read_model(Checkpoint(model, revision))
        capacity = writer.choose_capacity(described.architecture, max_source, max_output, max_block)
        writer.write_bundle(described, output, chosen or "fp32", capacity, **extra)
    return output


def open_bundle(model: ModelSource, precision: str | None = None, revision: str | None = None) -> Bundle:
    """The bundle that runs `model` at `precision`. Anything that must be derived goes to the cache."""
    chosen = _precision(precision)
    if is_bundle(Path(model).expanduser()):
        bundle = Bundle.open(model)
        if revision is not None:
            raise OptionError(f"A revision applies only to a Hub id, and {model} is a bundle.")
        manifest = bundle.manifest
        if chosen in (None, manifest.precision) and manifest.graph_version == GRAPH_VERSION:
            return bundle
        key = digest(manifest, [(str(graph), graph.stat().st_mtime_ns) for graph in bundle.graphs()])
        return _cached(model, key, chosen or manifest.precision, None)
    checkpoint = Checkpoint(model, revision)
    return _cached(model, checkpoint.identity(), chosen or "fp32", checkpoint.origin.revision)


def _cached(model: ModelSource, identity: str, precision: Precision, revision: str | None) -> Bundle:
    name = re.sub(r"[^\w.-]", "-", Path(model).name)[:60].lstrip(".")
    path = cache_folder() / "bundles" / f"{name}-{precision}-{digest(identity, FORMAT_VERSION, GRAPH_VERSION)}"
    with lock(path, "export"):  # a second process waits for the first one's work and does not repeat it
        if path.exists():
            try:
                return Bundle.open(path)
            except SeqdraftError:
                shutil.rmtree(path, ignore_errors=True)
        log.info("Exporting %s to %s", model, path)
        export_bundle(model, path, precision=precision, revision=revision)
        return Bundle.open(path)


def _precision(name: str | None) -> Precision | None:
    for known in (None, *PRECISIONS):
        if name == known:
            return known
    raise OptionError(f"Unknown precision {name!r}. Use one of: {', '.join(PRECISIONS)}.")
