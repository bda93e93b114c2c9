import platform
import shutil

import pytest

from seqdraft import Generator, SeqdraftError
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda import verdict
from seqdraft.engines.gpu import driver
from seqdraft.generator import session_of
from tests.engines import emulator


@pytest.fixture(scope="session")
def emulator_library(pytestconfig):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("The emulator needs Linux, x86-64 and g++.")
    return emulator.build(pytestconfig.cache.mkdir("emulator"))


@pytest.fixture
def emulated(simulated, emulator_library, shared_cubins, monkeypatch):
    """The simulated GPU, able to run our kernels. The probe is left out, and has tests of its own."""
    monkeypatch.setenv(verdict.SKIP, "1")
    simulated.device.emulator = emulator.Emulator(emulator_library, simulated.device)
    return simulated


@pytest.fixture(
    params=[
        pytest.param(False, id="emulator", marks=pytest.mark.simulated_gpu),
        pytest.param(True, id="gpu", marks=pytest.mark.gpu),
    ]
)
def on_kernels(request):
    """`on_kernels(path)` opens a Generator on our kernels: in the emulator, and on a real GPU if there is one."""
    if request.param:
        try:
            driver.Gpu(0, "cuda").close()
        except SeqdraftError as error:
            pytest.skip(str(error))
    device = None if request.param else request.getfixturevalue("emulated").device

    def open_generator(path, name="cuda", *, poisoned=False):
        """With `poisoned` even the caches start as NaN, which no ONNX graph could stand."""
        if device:
            device.emulator.start(Bundle.open(path).manifest.precision)
            device.most_cleared = 2048 if poisoned else device.bytes
        generator = Generator(path, name)
        assert name != "cuda" or session_of(generator).engine.kernels.startswith("fused kernels")
        return generator

    return open_generator
