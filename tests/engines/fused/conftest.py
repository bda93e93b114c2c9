import platform
import shutil
from functools import cache

import pytest

from seqdraft import Generator, SeqdraftError, export_bundle, id_tokenizer
from seqdraft.bundle.drafters import KINDS
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda import verdict
from seqdraft.engines.gpu import driver
from seqdraft.export.entry import open_bundle
from seqdraft.generator import session_of
from seqdraft.training import train_drafter
from tests.engines import emulator
from tests.engines.fused import models
from tests.speech import whispers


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


@pytest.fixture(scope="session")
def fused_bundle(tmp_path_factory):
    """`fused_bundle("bart", "bf16")` is a bundle of one of the models that the kernels cover."""

    @cache
    def export(name, precision="fp16"):
        folder, limits = tmp_path_factory.mktemp(name), {"max_source": 300, "max_output": 80, "max_block": 32}
        limits |= {"max_source": 40} if name in ("short", "drafted") else {}
        if name == "whisper":
            checkpoint = whispers.save(folder / "checkpoint", "tiny", width=64)
            return export_bundle(checkpoint, folder / "bundle", precision=precision, max_block=16)
        if name == "fairseq":
            checkpoint = models.save_fairseq(folder)
            return export_bundle(checkpoint, folder / "bundle", precision=precision, bpe_codes="none", **limits)
        tokenizer = id_tokenizer(models.build(name).config.vocab_size)
        return export_bundle(models.build(name), folder, precision=precision, tokenizer=tokenizer, **limits)

    return export


@pytest.fixture(scope="session")
def drafted_bundle(fused_bundle, tmp_path_factory):
    """`drafted_bundle("fp16")` has a trained drafter of each kind."""
    path = shutil.copytree(fused_bundle("drafted", "fp32"), tmp_path_factory.mktemp("drafted") / "bundle")
    sources = models.sources(*[3, 9, 14, 6] * 20)
    for kind in KINDS:
        train_drafter(path, kind, sources, steps=12, device="cpu", threads=1, max_new_tokens=12)
    return cache(lambda precision="fp16": open_bundle(path, precision).path)
