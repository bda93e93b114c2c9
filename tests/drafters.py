"""Tiny bundles with trained drafters."""

import shutil

from seqdraft.bundle.drafters import KINDS
from seqdraft.training import train_drafter
from tests import tiny

SOURCES = tiny.sentences(300, seed=7)
LIMIT = 20  # new tokens


def train(bundle, kind, **options):
    options = {"steps": 30, "device": "cpu", "threads": 1, "max_new_tokens": LIMIT, **options}
    return train_drafter(bundle, kind, options.pop("sources", SOURCES), **options)


def with_drafters(bundle, folder, kinds=KINDS, **options):
    """A copy of a bundle at `folder`, with a drafter of each kind."""
    shutil.copytree(bundle, folder, dirs_exist_ok=True)
    for kind in kinds:
        train(folder, kind, **options)
    return folder
