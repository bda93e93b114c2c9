"""Writing a model out as a bundle."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from seqdraft.bundle.folder import (
    DRAFTERS,
    ENGINES,
    MANIFEST,
    TOKENIZERS,
    WEIGHTS,
    Bundle,
    checksum,
    describe_file,
    drafter_folders,
    graphs_checksum,
    is_bundle,
)
from seqdraft.bundle.graphs import CPU_WEIGHTS, GRAPH_VERSION
from seqdraft.bundle.manifest import FORMAT_VERSION, Architecture, Capacity, GraphRecord, Manifest, Precision, Target
from seqdraft.bundle.staging import staged_folder
from seqdraft.errors import Option, OptionError, SeqdraftError
from seqdraft.export.drafters import attach
from seqdraft.export.families.description import ModelDescription
from seqdraft.export.graphs.builder import Builder
from seqdraft.export.graphs.cpu.lowering import write_cpu_graphs
from seqdraft.export.graphs.heads import head_graphs
from seqdraft.export.graphs.speech import source_graphs
from seqdraft.export.graphs.transformer import verify_graph
from seqdraft.export.model_card import write_card
from seqdraft.export.readers.folder import Loader
from seqdraft.export.weights import Weights, storage, write_weights


def choose_capacity(architecture: Architecture, source: int | None, output: int | None, block: int | None) -> Capacity:
    table, window = architecture.max_positions, architecture.source.fixed_length
    if window and source not in (None, window):
        raise OptionError(Option("max_source"), " does not apply to speech, whose windows have one size. Leave it out.")
    source = None if window else source
    for name, size in (("max_source", source), ("max_output", output), ("max_block", block)):
        if size is not None and (not isinstance(size, int) or not 1 <= size <= 1 << 20):
            raise OptionError(Option(name), f" must be a whole number from 1 to {1 << 20:,}, not {size!r}.")
        if size and table and size > table and name != "max_block":
            raise OptionError(
                Option(name),
                f" is {size}, but the model has only {table} positions. Ask for {table} or fewer.",
                limit=table,
            )
    return Capacity(window or source or min(table or 512, 1024), output or min(table or 512, 512), block or 64)


def write_bundle(
    model: ModelDescription,
    destination: Path,
    precision: Precision,
    capacity: Capacity,
    *,
    drafters: Sequence[Path] = (),
) -> None:
    """`drafters` are trained drafters' checkpoints to add."""
    with staged_folder(destination, check_replaceable) as folder:
        fingerprint = write_weights(
            folder / WEIGHTS, model.weights, storage(model.architecture, precision, model.weights)
        )
        for name, text in model.tokenizers.items():
            (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        manifest = Manifest(
            format="seqdraft",
            format_version=FORMAT_VERSION,
            graph_version=GRAPH_VERSION,
            origin=model.origin,
            fingerprint=fingerprint,
            precision=precision,
            architecture=model.architecture,
            capacity=capacity,
            text=model.text,
            generation=model.generation,
            prefix=model.prefix,
            files={},
            architecture_sha256="",  # like `files`, filled in last
        )
        _finish(folder, destination, manifest, drafters)


def rewrite_bundle(
    source: Bundle,
    destination: Path,
    precision: Precision,
    capacity: Capacity,
    *,
    drafters: Sequence[Path] = (),
    prefix: str | None = None,
) -> None:
    """Make a bundle again from the lasting part that is held open: with today's graphs, or at a lower precision."""
    old = source.manifest
    if old.precision not in ("fp32", precision):
        raise OptionError(
            f"{source.path} holds {old.precision} weights, so it cannot give {precision}. "
            f"Export the checkpoint again with --precision {precision}."
        )
    source.check_weights()
    with staged_folder(destination, check_replaceable) as folder:
        source.folder.copy(old.files.keys() & TOKENIZERS, folder)
        if precision == old.precision:
            source.folder.copy([WEIGHTS], folder)
        else:
            loaders: dict[str, Loader] = {name: partial(source.weights.read, name) for name in source.weights}
            write_weights(folder / WEIGHTS, loaders, storage(old.architecture, precision, loaders))
        manifest = msgspec.structs.replace(
            old,
            format_version=FORMAT_VERSION,
            graph_version=GRAPH_VERSION,
            precision=precision,
            capacity=capacity,
            prefix=old.prefix if prefix is None else prefix,
        )
        _finish(folder, destination, manifest, [*drafter_folders(source.path), *drafters])
        if source.path.resolve() == destination.resolve():
            source.release()  # Windows replaces no folder that has an open file


def _finish(folder: Path, destination: Path, manifest: Manifest, drafters: Sequence[Path]) -> None:
    """Add what is derived from the weights, and the manifest. Of two drafters of a kind, the later stays."""
    drafters = [*_trained_at(destination, manifest.fingerprint), *drafters]
    graphs = _write_graphs(folder, manifest)
    files = {file.name: describe_file(file) for file in sorted(folder.iterdir())}
    manifest = msgspec.structs.replace(
        manifest,
        files=files,
        graphs=graphs,
        graphs_sha256=graphs_checksum(graphs),
        architecture_sha256=checksum(manifest.architecture),
    )
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    for checkpoint in dict.fromkeys(Path(drafter).expanduser().resolve() for drafter in drafters):
        attach(Bundle(folder), checkpoint)
    write_card(folder, destination, manifest)
    ours = {DRAFTERS, ENGINES, CPU_WEIGHTS, *TOKENIZERS}
    _keep_users_files(destination, folder, ours | _recorded_files(destination))
    _keep_users_files(destination / DRAFTERS, folder / DRAFTERS, set())


def _write_graphs(folder: Path, manifest: Manifest) -> dict[str, GraphRecord]:
    weights = Weights(folder / WEIGHTS)
    records: dict[str, GraphRecord] = {}
    targets: list[Target] = ["cpu"] if manifest.precision == "int8" else ["portable", "cuda"]
    lowered = source_graphs(manifest.architecture) | {"verify": verify_graph}
    wanted = [(role, build, target) for role, build in lowered.items() for target in targets]
    wanted += [(role, build, "portable") for role, build in head_graphs(manifest.architecture).items()]
    for role, build, target in wanted:
        build(graph := Builder(weights, target), manifest.architecture)
        records |= graph.save(folder, role)
    return records | (write_cpu_graphs(folder, manifest.architecture) if manifest.precision == "fp32" else {})


def _recorded_files(bundle: Path) -> set[str]:
    """The files that the bundle being replaced lists as its own. If it lists none, every graph is assumed to be."""
    try:
        return set(msgspec.json.decode((bundle / MANIFEST).read_bytes(), type=Manifest).files)
    except (OSError, ValueError, msgspec.MsgspecError):
        return {graph.name for graph in bundle.glob("*.onnx")}


def _keep_users_files(old: Path, new: Path, ours: set[str]) -> None:
    """Carry over what someone has put in the bundle that is being replaced, such as notes or a .git folder."""
    for entry in old.iterdir() if old.is_dir() else ():
        if entry.name in ours or (new / entry.name).exists():
            continue
        new.mkdir(exist_ok=True)
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


def _trained_at(destination: Path, fingerprint: str) -> list[Path]:
    """The drafters in a bundle that is about to be replaced. They took time to train, so none is lost."""
    trained = drafter_folders(destination)
    try:
        same = not trained or Bundle.open(destination).manifest.fingerprint == fingerprint
    except SeqdraftError:
        same = True  # exporting again repairs a damaged bundle, and each drafter names its own verifier anyway
    if not same:
        raise SeqdraftError(
            f"{destination} holds drafters that were trained for another model, so it was left alone. "
            f"Choose another output path, or move {destination / DRAFTERS} away."
        )
    return trained


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_dir() and (is_bundle(path) or not any(path.iterdir()))):
        raise SeqdraftError(f"{path} exists and is not a bundle, so it was left alone. Choose another output path.")
