import shutil
from functools import cache
from typing import NamedTuple

import pytest

from seqdraft.training import TrainingResult, run
from seqdraft.training.network import Network
from tests import drafters


class Trained(NamedTuple):
    result: TrainingResult
    network: Network


@pytest.fixture(scope="session")
def trained(bundle, tmp_path_factory):
    """`trained("t5", "ar")` is a run's result and its torch network. A model's kinds share one bundle."""

    @cache
    def folder(name, own_encoder):
        return shutil.copytree(bundle(name), tmp_path_factory.mktemp("trained"), dirs_exist_ok=True)

    @cache
    def train(name, kind, own_encoder=False):
        networks, add_to = [], run.add_to
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(run, "add_to", lambda bundle, network: (networks.append(network), add_to(bundle, network)))
            result = drafters.train(folder(name, own_encoder), kind, own_encoder=own_encoder)
        return Trained(result, networks[0])

    return train


@pytest.fixture(scope="session")
def full(trained):
    """A T5 bundle with all three kinds. It is shared, so copy it before changing it."""
    return [trained("t5", kind) for kind in ("ar", "nar", "blockwise")][-1].result.bundle


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")
