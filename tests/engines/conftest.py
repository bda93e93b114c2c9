import shutil
import sys
import warnings
from functools import cache
from types import SimpleNamespace

import onnxruntime as ort
import pytest

from seqdraft import Generator, SeqdraftError, export_bundle, id_tokenizer
from seqdraft.bundle.cache import cache_folder
from seqdraft.bundle.drafters import KINDS, portable_graphs
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.gpu import driver
from seqdraft.engines.tensorrt import child_process as compiler
from seqdraft.engines.tensorrt import plans
from seqdraft.export.entry import open_bundle


@pytest.fixture
def rtx(monkeypatch):
    """TensorRT-RTX, even where `tensorrt` is installed too: only it builds without a GPU."""
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    return pytest.importorskip(plans.RTX)


@pytest.fixture(scope="session")
def shared_cubins(pytestconfig, _private_cache):
    """Every worker uses the kernels that any of them has compiled."""
    (cache_folder() / "cubins").symlink_to(pytestconfig.cache.mkdir("cubins"))


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """`compiled(path)` is a shared copy of a bundle with real plans. To save time they are built in this process."""
    library = pytest.importorskip(plans.RTX)
    built = {}  # a graph without weights is the same in many bundles

    @cache
    def build(path):
        copy = Bundle.open(shutil.copytree(path, tmp_path_factory.mktemp("compiled") / "bundle"))
        (copy.path / plans.ENGINES).mkdir()
        for graph in portable_graphs(copy):
            plan = plans.plan_for(copy, graph.path, plans.choose_profile(copy.manifest.capacity), library, "")
            code = plan.graph.read_bytes()
            key = plan.recipe if b".safetensors" in code else (code, plan.recipe.profile)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # RTX's, of timing caches
                built[key] = built.get(key) or bytes(memoryview(compiler.compile_graph(plan.graph, plan.recipe)))
            (staged := copy.path / "staged").write_bytes(built[key])
            compiler.install_plan(staged, plan)
        return copy.path

    return build


@pytest.fixture(scope="session")
def with_drafters(bundle, tmp_path_factory):
    """`with_drafters("fp16")` is a T5 bundle with a trained drafter of each kind."""
    from tests import drafters

    path = drafters.with_drafters(bundle("t5"), tmp_path_factory.mktemp("drafters"), ("ar", "blockwise"), steps=20)
    drafters.train(path, "nar", steps=20, own_encoder=True)
    return cache(lambda precision="fp32": open_bundle(path, precision).path)


@pytest.fixture(scope="session")
def with_specdec(tmp_path_factory):
    """`with_specdec("fp16")` is a fairseq verifier's bundle with SpecDec's drafter."""
    from tests.export.readers.fairseq import test_drafter as drafter

    path = drafter.export(tmp_path_factory.mktemp("specdec"), drafter.taught_weights())
    return cache(lambda precision="fp32": open_bundle(path, precision).path)


@pytest.fixture(scope="session")
def fused_bundle(tmp_path_factory):
    """`fused_bundle("bart", "bf16")` is a bundle of one of the models that the kernels cover."""
    from tests.engines.fused import models
    from tests.speech import whispers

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
    from seqdraft.training import train_drafter
    from tests.engines.fused import models

    path = shutil.copytree(fused_bundle("drafted", "fp32"), tmp_path_factory.mktemp("drafted") / "bundle")
    sources = models.sources(*[3, 9, 14, 6] * 20)
    for kind in KINDS:
        train_drafter(path, kind, sources, steps=12, device="cpu", threads=1, max_new_tokens=12)
    return cache(lambda precision="fp16": open_bundle(path, precision).path)


@pytest.fixture
def simulated(rtx, monkeypatch):
    """The vendors' libraries replaced by doubles. A test fails if it leaves anything on the device."""
    bindings = pytest.importorskip("cuda.bindings")
    from tests.engines.double.driver import Device, Driver
    from tests.engines.double.provider import PROVIDER, Provider
    from tests.engines.double.tensorrt import Library

    device = Device()
    library, provider = Library(device, []), Provider(device)
    monkeypatch.setattr(driver, "driver_installed", lambda: True)
    monkeypatch.setattr(bindings, "driver", Driver(device))
    monkeypatch.setitem(sys.modules, plans.RTX, library)
    monkeypatch.setattr(ort, "InferenceSession", provider)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [PROVIDER, "CPUExecutionProvider"])
    monkeypatch.setattr(ort, "preload_dlls", lambda cudnn: None)

    def open_generator(path, name, **options):
        library.bundles.append(Bundle.open(path))
        return Generator(path, name, **options)

    yield SimpleNamespace(device=device, library=library, provider=provider, open=open_generator)
    assert device.leaks() == []


@pytest.fixture(
    params=[
        pytest.param((kind, real), marks=getattr(pytest.mark, mark), id=f"{mark}-{kind}")
        for real, mark in ((False, "simulated_gpu"), (True, "gpu"))
        for kind in ("tensorrt", "cuda")
    ]
)
def on_gpu(request):
    """`on_gpu(path)` opens a Generator on each GPU engine: against the doubles, and on a real GPU if there is one."""
    kind, real = request.param
    if real:
        try:
            driver.Gpu(0, kind).close()
            if kind == "tensorrt":
                plans.load_library()
        except SeqdraftError as error:
            pytest.skip(str(error))
        return lambda path, **options: Generator(path, kind, **options)
    prepare = request.getfixturevalue("compiled") if kind == "tensorrt" else lambda path: path

    def open_generator(path, **options):
        prepared = prepare(path)  # with the real builder, so before the doubles go in
        return request.getfixturevalue("simulated").open(prepared, kind, **options)

    return open_generator
