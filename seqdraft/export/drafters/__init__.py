"""Adding a trained drafter to a bundle. Each design turns a checkpoint into a `DrafterParts`."""

import shutil
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from seqdraft.bundle import drafters as files
from seqdraft.bundle.folder import Bundle, read_header
from seqdraft.bundle.graphs import CPU_WEIGHTS
from seqdraft.bundle.layout import Shapes
from seqdraft.bundle.manifest import GraphRecord, Target
from seqdraft.bundle.staging import staged_folder
from seqdraft.export.drafters import specdec
from seqdraft.export.drafters.parts import DrafterParts
from seqdraft.export.graphs.builder import Builder
from seqdraft.export.quantize import per_block
from seqdraft.export.readers.folder import Checkpoint, Loader
from seqdraft.export.weights import Weights, storage, write_weights


def attach(bundle: Bundle, checkpoint: Path) -> None:
    """Write the drafter at `checkpoint` into a bundle, in place of any other of its kind."""
    if specdec.claims(checkpoint):
        with specdec.converted(bundle, checkpoint) as folder:
            return attach(bundle, folder)
    header = files.read_config(checkpoint, files.Header)
    design = files.design_of(checkpoint, header)
    files.check_verifier(checkpoint, header, bundle)
    if (checkpoint / files.FILES).exists():
        files.check_files(checkpoint, files.CONFIG, files.CHECKPOINT)
    plan: DrafterParts = resolve_name(f"{__name__}.{design.plan}")(bundle, checkpoint)
    manifest = bundle.manifest
    loaders = _checked_weights(checkpoint, plan.shapes)
    with staged_folder(files.folder_in(bundle, header.kind)) as folder:
        shutil.copyfile(checkpoint / files.CONFIG, folder / files.CONFIG)
        write_weights(stored := folder / files.CHECKPOINT, loaders, storage(manifest.architecture, "fp32"))
        if manifest.precision not in ("fp32", "int8"):
            stored = folder / files.CONVERTED
            write_weights(stored, loaders, storage(manifest.architecture, manifest.precision))
        weights = Weights(stored)
        graphs: dict[str, GraphRecord] = {}
        targets: list[Target] = ["portable"] if manifest.precision == "int8" else ["portable", "cuda"]
        for role, build in plan.graphs.items():
            for target in targets:
                build(graph := Builder(weights, target))
                graphs |= graph.save(folder, role)
        if plan.quantised and manifest.precision in ("fp32", "int8"):
            linear = {f"{name}.weight": loaders[f"{name}.weight"] for name in plan.quantised}
            write_weights(
                folder / CPU_WEIGHTS, linear, lambda name, weight: per_block(name.removesuffix(".weight"), weight)
            )
            plan.graphs["draft"](graph := Builder({**weights, **Weights(folder / CPU_WEIGHTS)}, "cpu"))
            graphs |= graph.save(folder, "quantised")
        files.record_files(folder, bundle, graphs)


def _checked_weights(checkpoint: Path, shapes: Shapes) -> dict[str, Loader]:
    if not (checkpoint / files.CHECKPOINT).is_file():
        raise files.damaged(checkpoint, f"{files.CHECKPOINT} is missing")
    loaders = dict(Checkpoint(checkpoint).tensors)
    # A file that seqdraft wrote stores equal tensors once, and lists their other names.
    aliases = read_header(checkpoint / files.CHECKPOINT)[1] or {}
    loaders |= {name: loaders[stored] for name, stored in aliases.items() if stored in loaders}
    for name in sorted(loaders.keys() ^ shapes.keys()):
        problem = "has no weight" if name in shapes else "has an unexpected weight"
        raise files.damaged(checkpoint, f"{files.CHECKPOINT} {problem} {name}")

    def checked(name: str) -> Loader:
        def load() -> np.ndarray:
            if (array := loaders[name]()).shape != shapes[name]:
                raise files.damaged(checkpoint, f"{name} has shape {array.shape} instead of {shapes[name]}")
            if not np.isfinite(array).all():
                raise files.damaged(checkpoint, f"{name} has values that are not finite")
            return array

        return load

    return {name: checked(name) for name in shapes}
