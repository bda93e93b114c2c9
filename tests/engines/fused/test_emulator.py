"""Each of the emulator's checks catches a planted fault."""

import struct
from contextlib import closing

import numpy as np
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda.engine import FusedEngine
from tests.engines.double.driver import Breach
from tests.engines.emulator import PLANTED

pytestmark = pytest.mark.simulated_gpu

FAULTS = ("none", "outside", "misaligned", "early read", "early write", "no wait", "block race", "no barrier")
FAULTS += ("unset shared", "part of a warp", "no copy wait")
VALUES = np.arange(8 * 64, dtype=np.float32)


@pytest.fixture
def turn_twice(fused_bundle, emulated):
    """`turn_twice(fault)` runs a sound kernel, and then one with the fault. Two sound ones give `VALUES` back."""

    def run(fault, overlap=True, given=VALUES):
        with closing(FusedEngine(Bundle.open(fused_bundle("t5")), 0)) as engine:
            tensors = [engine.allocate((VALUES.size + 64,), VALUES.dtype, zeroed=False) for _ in range(3)]
            engine.upload(tensors[0], given)
            with engine.driver:
                function = engine.driver.function(0, PLANTED, 256)
                for index, planted in enumerate(("none", fault)):
                    arrays = [each for tensor in tensors[index : index + 2] for each in (tensor.address, VALUES.size)]
                    argument = struct.pack("QqQqi4x", *arrays, FAULTS.index(planted))
                    engine.driver.launcher(function, ((8,), 64, 256), argument, overlap=overlap and index > 0)()
            return engine.download(tensors[2])[: VALUES.size]

    return run


def test_sound_kernels_pass(turn_twice):
    assert (turn_twice("none") == VALUES).all()
    assert (turn_twice("early read", overlap=False) == VALUES).all()  # the kernel before has then ended


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("outside", "outside its array"),
        ("misaligned", "misaligned"),
        ("early read", "earlier kernel's output before the wait"),
        ("early write", "write before the wait"),
        ("no wait", "without waiting"),
        ("block race", "race between blocks"),
        ("part of a warp", "part of a warp"),
    ],
)
def test_faults_that_stop_a_launch(fault, message, turn_twice):
    with pytest.raises(Breach, match=message):
        turn_twice(fault)


@pytest.mark.parametrize("fault", ["unset shared", "no copy wait"])
def test_shared_memory_that_was_never_set_is_nan(fault, turn_twice):
    assert np.isnan(turn_twice(fault)).all()


def test_global_memory_that_was_never_set_is_nan(turn_twice):
    assert np.isnan(turn_twice("none", given=VALUES[:-1])).sum() == 1


def test_warps_run_in_shuffled_order(turn_twice):
    """Without a barrier, the warp that runs first reads too soon. In some blocks that is each of the two."""
    too_soon = np.isnan(turn_twice("no barrier")).reshape(8, 2, 32).all(axis=2)
    assert too_soon.any(axis=1).all()
    assert too_soon.any(axis=0).all()
