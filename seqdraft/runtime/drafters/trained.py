"""The trained drafters that a bundle has. A drafter's config names the design that runs it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from seqdraft.bundle import drafters as drafter_format
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.base import Engine
from seqdraft.errors import SeqdraftError
from seqdraft.runtime.drafters.ar import ArDrafter
from seqdraft.runtime.drafters.base import Drafter
from seqdraft.runtime.drafters.blockwise import BlockwiseDrafter
from seqdraft.runtime.drafters.nar import NarDrafter
from seqdraft.runtime.drafters.specdec import SpecDecDrafter
from seqdraft.runtime.model.decoder import Decoder
from seqdraft.runtime.request.tokenizer import Text

# Each is given the verifier and its own folder in the bundle.
DESIGNS: dict[str, Callable[[Decoder, Path], Drafter]] = {
    "ar": ArDrafter,
    "nar": NarDrafter,
    "blockwise": BlockwiseDrafter,
    "specdec": SpecDecDrafter,
}


def make(kind: str, verifier: Decoder, text: Text) -> Drafter:
    """The files are checked here, so a damaged drafter fails the calls that would use it, and no others."""
    bundle = verifier.batch.bundle
    folder = drafter_format.folder_in(bundle, kind)
    contents = drafter_format.check_files(folder)
    header = drafter_format.read_config(folder, drafter_format.Header)
    drafter_format.check_verifier(folder, header, bundle)
    if (contents.precision, contents.graph_version) != (bundle.manifest.precision, bundle.manifest.graph_version):
        raise SeqdraftError(
            f"The graphs in {folder} were written for another bundle. Write them again with "
            f"`seqdraft export {bundle.path} -o {bundle.path}`."
        )
    if header.kind != kind:
        raise drafter_format.damaged(folder, f"it holds a drafter of the kind {header.kind}")
    if header.design not in DESIGNS:
        raise SeqdraftError(f"{folder} has the design {header.design!r}, which is unknown. Upgrade seqdraft.")
    return DESIGNS[header.design](verifier, folder)


def missing(kind: str, bundle: Bundle, engine: Engine) -> str | None:
    if drafter_format.folder_in(bundle, kind).is_dir():
        return None
    return f"This bundle has no {kind} drafter. Train one with `seqdraft train BUNDLE --kind {kind} -i SOURCES`."


KINDS = {kind: (partial(make, kind), partial(missing, kind)) for kind in drafter_format.KINDS}
