from functools import cache

import pytest

from seqdraft import Generator, export_bundle
from tests import tiny_families


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family("marian")` is the folder of one of `tiny_families.FAMILIES`, with no target language configured."""
    return cache(lambda name: tiny_families.save(tmp_path_factory.mktemp(name), name, target=False))


@pytest.fixture(scope="session")
def translator(family, tmp_path_factory):
    """An open Generator for that folder. Do not close it."""

    @cache
    def translator(name):
        bundle = export_bundle(family(name), tmp_path_factory.mktemp(name), max_output=48, max_block=16)
        return Generator(bundle, "cpu", threads=1)

    return translator
