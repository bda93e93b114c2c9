"""The probe passes sound kernels, and catches each kind of fault that is planted in the emulator."""

import itertools
from functools import partial

import numpy as np
import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cuda import probe
from seqdraft.engines.fused.cuda.launches import kernel_names
from seqdraft.engines.fused.cuda.verdict import ProbeVerdict
from tests.engines.double.driver import Driver
from tests.engines.double.kernel import Kernel
from tests.engines.emulator.planting import after_each

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def judged(fused_bundle, emulated, monkeypatch):
    """`judged()` probes a tiny model. Time passes only as the device works: 100 for a graph, and 1 for a kernel."""
    monkeypatch.setattr(probe, "TIMED_BATCHES", (1, 2))  # the emulator is slow
    device = emulated.device

    def judge(path=None, kernel_time=1.0, **more):
        bundle = Bundle.open(path or fused_bundle("short"))
        device.emulator.start(bundle.manifest.precision)
        return probe.judge(
            bundle, 0, lambda: kernel_time * len(device.emulator.launched) + 100 * device.calls["graph runs"], **more
        )

    return judge


def test_sound_kernels_pass_with_every_drafter_and_all_are_tried(judged, drafted_bundle, emulated):
    assert judged(drafted_bundle()) == ProbeVerdict(None)
    assert set(emulated.device.emulator.launched) == set(kernel_names([32]))


def test_sound_kernels_pass_in_bf16_but_not_if_they_are_slower(judged, fused_bundle):
    found = judged(fused_bundle("short", "bf16"), kernel_time=50)
    assert (found.problem.startswith("they are slower"), found.cacheable) == (True, False)


def test_kernels_that_win_at_one_batch_size_are_kept():
    found = probe.speed_verdict({1: 0.005, 32: 0.03}, {1: 0.02, 32: 0.02})
    assert found.problem is None
    assert "cuda-onnx is faster at batch 32" in found.advice


def test_a_slow_encoder_counts(judged, emulated):
    after_each(emulated, "encoder_attention", lambda _: emulated.device.emulator.launched.extend(["waiting"] * 5000))
    assert "slower" in judged().problem


def wrong_values(argument):
    if argument.linear.key_width and not argument.linear.query_width:  # only cross-attention has no queries here
        argument.array("values", np.float16)[::7] *= -1


def logits_of(argument):
    """None unless the product is the model's head."""
    if argument.linear.columns == 203:
        return argument.array("sum", np.float32).reshape(-1, 203)


def raised_logit(argument):
    if (logits := logits_of(argument)) is not None:
        logits[-1, np.argsort(logits[-1])[100]] = logits[-1].max() + 0.01


def garbage_logits(argument):
    if (logits := logits_of(argument)) is not None:
        logits[-1, 32:48] = np.minimum(logits[-1, 64:80], logits[-1].max() - 0.01)


def shifted(name, dtype, argument):
    argument.array(name, dtype)[:] += 1


def scaled(name, argument):
    argument.array(name, np.float32)[:] *= 1.05


def wrong_after_64_keys(argument):
    if argument.array("attention_mask", np.int32).max() > 64:
        argument.array("result", np.float16)[::2] = 0


DISAGREEMENTS = {
    "cross-attention's values": ("tiled_linear", wrong_values, "fp16", "cross.0.value differ"),
    "a raised logit": (("linear", "tiled_linear"), raised_logit, "bf16", "logits differ"),
    "16 garbage logits": (("linear", "tiled_linear"), garbage_logits, "bf16", "logits differ"),
    "top_ids": ("scores", partial(shifted, "top_ids", np.int32), "fp16", "top_ids differ"),
    "top_logprobs": ("scores", partial(scaled, "top_logprobs"), "fp16", "top_logprobs differ"),
    "mass": ("scores", partial(scaled, "mass"), "fp16", "mass differ"),
    "a long past": ("self_attention", wrong_after_64_keys, "fp16", "for a tree after a long output"),
}


@pytest.mark.parametrize("fault", DISAGREEMENTS)
def test_outputs_that_differ_from_both_references(fault, judged, fused_bundle, emulated):
    kernel, spoil, precision, message = DISAGREEMENTS[fault]
    after_each(emulated, kernel, spoil)
    found = judged(fused_bundle("short", precision))
    assert (message in found.problem, found.cacheable) == (True, True), found.problem


def test_a_drafters_wrong_ids(judged, drafted_bundle, emulated):
    after_each(emulated, "alternatives", partial(shifted, "ids", np.int64))
    assert "ids differ from the graph's in the ar drafter" in judged(drafted_bundle()).problem


LAUNCHES = itertools.count()


def flip_low_bits(argument):
    argument.array("result", np.uint16)[::4] ^= 1


@pytest.mark.parametrize(
    ("kernel", "where", "message"),
    [
        ("cross_attention", lambda argument: argument.grid[2] > 1, "changed with its batch"),
        ("self_attention", lambda argument: argument.attention.length > 1, "between a tree and a plain step"),
        ("self_attention", lambda _: next(LAUNCHES) == 15, "two runs gave different"),
    ],
    ids=["batch", "tree", "now and then"],
)
def test_bits_that_change(kernel, where, message, judged, emulated):
    after_each(emulated, kernel, lambda argument: where(argument) and flip_low_bits(argument))
    assert message in judged().problem


def test_a_tile_that_no_trial_of_whisper_would_choose(judged, fused_bundle, emulated):
    def spoil(argument):
        if argument.linear.count > 128 and argument.linear.key_width:
            flip_low_bits(argument)

    after_each(emulated, "tiled_linear<128", spoil)
    assert "changed with the kernel tiled_linear<128" in judged(fused_bundle("whisper")).problem


def replay_instead(monkeypatch, emulated, change):
    """A replay of our kernels runs `change(work)`, where `work` lists what was captured."""
    device, launch = emulated.device, Driver.cuGraphLaunch

    def changed_launch(self, graph, stream):
        captured = device.graphs[int(graph)]
        device.graphs[int(graph)] = change(captured) if device.emulator.launched else captured
        try:
            return launch(self, graph, stream)
        finally:
            device.graphs[int(graph)] = captured

    monkeypatch.setattr(Driver, "cuGraphLaunch", changed_launch)


def too_early(work):
    """The verifier's last kernels read the residual before any layer has written it."""
    return work[-2:] + work[:-2] if len(work) == 11 else work


def without_a_feed_forward_input(work):
    """Only the activations' own buffer, which an earlier run left right, is read too early."""
    return [*work[:7], work[8], work[7], *work[9:]] if len(work) == 11 else work


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda work: [], "two runs gave different"),
        (too_early, "two runs gave different"),
        (without_a_feed_forward_input, "two runs gave different"),
        (lambda work: work[:-12] + work[-1:] if len(work) == 36 else work, "a launch of several steps"),
        (lambda work: [*work[:-12], work[-1], *work[-12:-1]] if len(work) == 36 else work, "a launch of several steps"),
    ],
    ids=["does nothing", "reads the residual early", "reads activations early", "drops a step", "copies early"],
)
def test_replays_that_are_wrong(change, message, judged, emulated, monkeypatch):
    replay_instead(monkeypatch, emulated, change)
    assert message in judged().problem


def test_a_copy_that_ignores_its_pitch(judged, monkeypatch):
    def packed(self, copy, stream, right=Driver.cuMemcpy3DAsync):
        copy.srcPitch = copy.WidthInBytes
        return right(self, copy, stream)

    monkeypatch.setattr(Driver, "cuMemcpy3DAsync", packed)
    assert judged().unusable


def test_the_kernels_are_not_blamed_for_a_wrong_reference(judged, monkeypatch):
    def faulty(self, device, shapes, addresses, right=Kernel.work):
        run = right(self, device, shapes, addresses)
        if "ids" not in addresses or shapes["self.0.key"][1] != 1:  # only the verifier of cuda-onnx
            return run
        return lambda: (run(), device.view(addresses["logits"], 64)[0].view(np.float32).fill(9))

    monkeypatch.setattr(Kernel, "work", faulty)
    found = judged()
    assert found.problem is None
    assert "avoid the device cuda-onnx" in found.advice


def test_whisper_is_refused_if_the_graphs_that_would_run_its_encoder_crash(judged, fused_bundle):
    found = judged(fused_bundle("whisper"), crashes=["the graphs of cuda-onnx crashed"])
    assert found.unusable
    assert "the encoder needs the graphs of cuda-onnx" in found.problem


def test_kernels_that_do_not_compile(judged, emulated):
    emulated.device.capability = (99, 0)
    assert "could not compile" in (found := judged()).problem
    assert found.cacheable


def test_kernels_that_do_not_launch(judged, emulated):
    emulated.device.launches_fail = True
    assert "cuLaunchKernelEx with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" in judged().problem


def test_a_full_card_is_no_lasting_verdict(judged, emulated):
    emulated.device.bytes = 20_000
    assert "out of memory" in (found := judged()).problem
    assert not found.cacheable
