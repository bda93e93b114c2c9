from functools import cache

import pytest

from seqdraft import export_bundle
from tests import tiny
from tests.engines.native.calls import record
from tests.speech import whispers

# Sizes that fill no tile or vector, with sums and sources that are longer than one run of the kernels.
ODD = {"d_model": 40, "d_kv": 72, "d_ff": 600, "vocab_size": 77, "relative_attention_max_distance": 20}


@pytest.fixture(scope="session")
def recorded(bundle, tmp_path_factory):
    """`recorded("t5", "int8")` is some calls that the kernels made for that tiny model, and its bundle."""

    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        return whispers.save(folder, "tiny") if name == "whisper" else tiny.save(folder, "t5-gated", **ODD)

    @cache
    def calls(name, precision):
        if name in ("odd", "whisper"):
            return record(export_bundle(saved(name), tmp_path_factory.mktemp("bundle"), precision=precision))
        return record(bundle(name, precision))

    return calls
