"""Choosing a device, and what the user hears when one does not work."""

import logging

import onnxruntime as ort
import pytest

from seqdraft import Generator, OptionError, SeqdraftError
from seqdraft.engines.gpu import driver
from tests import tiny

TEXTS = tiny.sentences(4, seed=3)
simulated_gpu = pytest.mark.simulated_gpu


@pytest.fixture
def t5(bundle, compiled):
    return compiled(bundle("t5"))


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cpu:0", "CUDA", "", 0])
def test_unknown_devices(device, bundle):
    with pytest.raises(OptionError, match="Unknown device"):
        Generator(bundle("t5"), device)


def test_without_a_driver(bundle, rtx, monkeypatch, caplog):
    monkeypatch.setattr(driver, "driver_installed", lambda: False)
    for device in ("cuda", "tensorrt:1"):
        with pytest.raises(SeqdraftError, match="no NVIDIA driver"):
            Generator(bundle("t5"), device)
    with caplog.at_level(logging.INFO, "seqdraft"), Generator(bundle("t5")) as generator:
        assert generator.device == "cpu"
    assert "Running on cpu" in caplog.text


@simulated_gpu
def test_auto_takes_the_best_that_works_and_says_why(t5, simulated, caplog):
    with simulated.open(t5, "auto") as generator:
        assert generator.device == "tensorrt:0"
    simulated.library.failure = "This card is not supported."
    with simulated.open(t5, "auto") as generator:
        assert generator.device == "cuda:0"
    assert "This card is not supported" in caplog.text
    simulated.provider.starts = False
    with simulated.open(t5, "auto") as generator:
        assert generator.device == "cpu"
    assert "could not start its CUDA provider" in caplog.text
    for device in ("tensorrt", "cuda"):
        with pytest.raises(SeqdraftError, match="could not"):
            simulated.open(t5, device)


@simulated_gpu
def test_int8_stays_on_the_cpu(bundle, simulated):
    with simulated.open(bundle("t5", "int8"), "auto") as generator:
        assert generator.device == "cpu"
    with pytest.raises(OptionError, match="int8 bundles run only on the CPU"):
        simulated.open(bundle("t5", "int8"), "cuda")


@simulated_gpu
@pytest.mark.parametrize("kind", ["tensorrt", "cuda"])
def test_the_index_is_honoured(kind, t5, simulated):
    with simulated.open(t5, f"{kind}:1") as generator:
        generator.generate("ban", max_new_tokens=3)
        assert generator.device == f"{kind}:1"
        assert +simulated.device.retained == {1: 1}
        assert simulated.device.contexts == []  # the caller's own current device is left as it was
    with pytest.raises(SeqdraftError, match="no GPU 2: this machine shows 2"):
        simulated.open(t5, f"{kind}:2")


@simulated_gpu
@pytest.mark.parametrize(("state", "message"), [({"count": 0}, "CUDA_VISIBLE_DEVICES"), ({"version": 12080}, r"12\.8")])
def test_a_driver_that_will_not_do(state, message, bundle, simulated):
    vars(simulated.device).update(state)
    with pytest.raises(SeqdraftError, match=message):
        simulated.open(bundle("t5"), "cuda")


@simulated_gpu
def test_a_displaced_gpu_wheel(bundle, simulated, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(SeqdraftError, match=r"pip uninstall .*onnxruntime onnxruntime-gpu"):
        simulated.open(bundle("t5"), "cuda")


@simulated_gpu
def test_a_graph_that_the_provider_cannot_capture_still_runs(bundle, generator, simulated, caplog):
    simulated.provider.has_every_kernel = False
    with simulated.open(bundle("t5"), "cuda") as gpu:
        assert tiny.ids(gpu.generate(TEXTS)) == tiny.ids(generator("t5").generate(TEXTS))
    assert "without capture" in caplog.text


@simulated_gpu
@pytest.mark.parametrize("kind", ["tensorrt", "cuda"])
def test_running_out_of_memory_spoils_only_that_call(kind, t5, generator, simulated):
    with simulated.open(t5, kind) as gpu:
        gpu.generate(TEXTS[0])
        simulated.device.bytes = 400_000
        with pytest.raises(SeqdraftError, match=r"ran out of memory.*batch_size"):
            gpu.generate(TEXTS * 8, batch_size=32)
        assert tiny.ids(gpu.generate(TEXTS, batch_size=1)) == tiny.ids(generator("t5").generate(TEXTS))


@simulated_gpu
def test_weights_that_do_not_fit(t5, simulated):
    simulated.library.failure = "[defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)"
    with pytest.raises(SeqdraftError, match=r"ran out of memory for encoder\.engine"):
        simulated.open(t5, "tensorrt")
