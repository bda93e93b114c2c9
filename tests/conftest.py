import gc
import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and tests run side by side
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a test may import onnxruntime before seqdraft
gc.set_threshold(20_000)  # at 700, importing torch and building graphs spend a tenth of their time collecting

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """The tests under each folder of this one share their models and builds, so they go to one worker.

    The longest folders start first, so that no worker is left alone with one at the end.
    """

    def group(item):
        return item.path.relative_to(Path(__file__).parent).parts[0]

    longest = ("engines", "runtime", "training", "serving", "speech", "export", "evaluation", "cli")
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: (*longest, group(item)).index(group(item)))


def pytest_collection_finish():
    gc.freeze()  # the libraries stay loaded, so no collection need look through them again


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test reads or writes the user's own cache of bundles."""
    os.environ["SEQDRAFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("t5")` is the folder of a tiny model or family. It is shared, so copy it before changing it."""
    from tests import tiny, tiny_families

    return cache(
        lambda name: (tiny if name in tiny.MODELS else tiny_families).save(tmp_path_factory.mktemp(name), name)
    )


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """`bundle("t5")` or `bundle("t5", "fp16")` is that checkpoint's bundle. It is shared too."""
    from seqdraft import export_bundle

    @cache
    def export(name, precision="fp32"):
        output = tmp_path_factory.mktemp(f"{name}-{precision}")
        return export_bundle(checkpoint(name), output, precision=precision, max_source=64, max_output=48, max_block=16)

    return export


@pytest.fixture(scope="session")
def generator(bundle):
    """`generator("t5")` is an open Generator on the CPU. Do not close it."""
    from tests.watching import watched

    return cache(lambda name, precision="fp32": watched(bundle(name, precision)))
