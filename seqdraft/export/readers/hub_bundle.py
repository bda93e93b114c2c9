"""A bundle that someone has put on the Hugging Face Hub."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from seqdraft.bundle import drafters
from seqdraft.bundle.cache import cache_folder, digest, lock
from seqdraft.bundle.folder import DRAFTER_KINDS, DRAFTERS, MANIFEST, Bundle, read_manifest
from seqdraft.bundle.staging import staged_folder
from seqdraft.errors import SeqdraftError
from seqdraft.export.readers.folder import Checkpoint, unreadable


def download_bundle(repository: Checkpoint, repair: bool = False) -> Bundle:
    """Download a bundle into our cache. The Hub's own cache holds links, through which ONNX's tools read no weights.

    With `repair`, a copy whose weights are damaged is made again.
    """
    path = cache_folder() / "bundles" / f"{Path(repository.name).name[:60]}-{digest(repository.origin)}"
    with lock(path, "download"):
        with suppress(SeqdraftError):
            bundle = Bundle.open(path)
            if repair:
                bundle.check_weights()
            return bundle
        advice = "Upload the whole bundle again."
        files = {name: repository.require(name, advice) for name in _names(repository)}
        Bundle.open(repository.folder).check_weights()
        with staged_folder(path) as folder:
            for name, file in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / name)
        return Bundle.open(path)


def _names(repository: Checkpoint) -> Iterator[str]:
    yield from (MANIFEST, *read_manifest(repository.folder).files)
    for folder in (f"{DRAFTERS}/{kind}" for kind in DRAFTER_KINDS):
        if listing := repository.find(f"{folder}/{drafters.FILES}"):
            try:
                contents = msgspec.json.decode(listing.read_bytes(), type=drafters.Contents)
            except msgspec.MsgspecError as error:
                raise unreadable(listing, error) from error
            yield from (f"{folder}/{name}" for name in (drafters.FILES, *contents.files))
