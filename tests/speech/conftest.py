from functools import cache

import pytest

from seqdraft import export_bundle
from tests.speech import whispers
from tests.watching import watched


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """`whisper("turbo")` is the folder of a tiny checkpoint. It is shared, so copy it before changing it."""
    return cache(lambda name: whispers.save(tmp_path_factory.mktemp(f"whisper-{name}"), name))


@pytest.fixture(scope="session")
def whisper_bundle(whisper, tmp_path_factory):
    @cache
    def export(name="tiny", precision="fp32"):
        return export_bundle(whisper(name), tmp_path_factory.mktemp("bundle"), precision=precision, max_block=16)

    return export


@pytest.fixture(scope="session")
def listener(whisper_bundle):
    """`listener("turbo")` is an open Generator on the CPU. Do not close it."""
    return cache(lambda name="tiny", precision="fp32": watched(whisper_bundle(name, precision)))
