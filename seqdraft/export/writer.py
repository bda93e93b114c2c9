"""Writing a model out as a bundle."""

from pathlib import Path

import msgspec

from seqdraft import bundle
from seqdraft.bundle import Architecture, Bundle, Capacity, Manifest, Precision
from seqdraft.errors import OptionError, SeqdraftError
from seqdraft.export.builder import Builder
from seqdraft.export.heads import rules_graph, scores_graph
from seqdraft.export.model import Model
from seqdraft.export.transformer import encoder_graph, verify_graph
from seqdraft.export.weights import Weights, storage_types, write_weights
from seqdraft.files import staged_folder

GRAPHS = {"encoder": encoder_graph, "verify": verify_graph, "rules": rules_graph, "scores": scores_graph}


def choose_capacity(architecture: Architecture, source: int | None, output: int | None, block: int | None) -> Capacity:
    table = architecture.max_positions
    for name, size in (("max_source", source), ("max_output", output), ("max_block", block)):
        if size is not None and (not isinstance(size, int) or not 1 <= size <= 1 << 20):
            raise OptionError(f"{name} must be a whole number from 1 to {1 << 20:,}, not {size!r}.")
        if size and table and size > table and name != "max_block":
            raise OptionError(f"{name} is {size}, but the model has only {table} positions. Ask for {table} or fewer.")
    return Capacity(source or min(table or 512, 1024), output or min(table or 512, 512), block or 64)


def write_bundle(
    model: Model, destination: Path, precision: Precision, capacity: Capacity, fingerprint: str | None = None
) -> None:
    with staged_folder(destination, check_replaceable) as folder:
        storage = storage_types(model.architecture, precision)
        written = write_weights(folder / bundle.WEIGHTS, model.weights, storage)
        weights = Weights(folder / bundle.WEIGHTS)
        for name, build in GRAPHS.items():
            graph = Builder(weights)
            build(graph, model.architecture)
            graph.save(folder / f"{name}.onnx")
        for name, text in model.tokenizers.items():
            (folder / name).write_text(text, "utf-8")
        manifest = Manifest(
            format="seqdraft",
            format_version=bundle.FORMAT_VERSION,
            graph_version=bundle.GRAPH_VERSION,
            origin=model.origin,
            fingerprint=fingerprint or written,
            precision=precision,
            architecture=model.architecture,
            capacity=capacity,
            text=model.text,
            generation=model.generation,
            files={file.name: bundle.describe_file(file) for file in sorted(folder.iterdir())},
        )
        (folder / bundle.MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def rewrite_bundle(source: Bundle, destination: Path, precision: Precision, capacity: Capacity) -> None:
    """Make a bundle again from its lasting part: with today's graphs, or at a lower precision."""
    manifest = source.manifest
    if manifest.precision not in ("fp32", precision):
        raise OptionError(
            f"{source.path} holds {manifest.precision} weights, so it cannot give {precision}. "
            f"Export the checkpoint again with --precision {precision}."
        )
    write_bundle(bundle_model(source), destination, precision, capacity, manifest.fingerprint)


def bundle_model(source: Bundle) -> Model:
    source.check_files(weights=True)
    manifest = source.manifest
    names = [name for name in manifest.files if name != bundle.WEIGHTS and not name.endswith(".onnx")]
    tokenizers = {name: (source.path / name).read_text("utf-8") for name in names}
    weights = Weights(source.path / bundle.WEIGHTS).loaders()
    return Model(manifest.origin, manifest.architecture, weights, tokenizers, manifest.text, manifest.generation)


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_dir() and (bundle.is_bundle(path) or not any(path.iterdir()))):
        raise SeqdraftError(f"{path} exists and is not a bundle, so it was left alone. Choose another output path.")
