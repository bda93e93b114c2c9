"""Our kernels' real path through NVRTC and the driver, on a driver that computes nothing, and what it counts."""

import pytest

from tests.engines.null_gpu.test_provider import DRAFTED, PLAIN, SEARCHES, check

pytestmark = [pytest.mark.null_gpu, pytest.mark.usefixtures("shared_cubins")]


@pytest.mark.parametrize(("name", "precision"), [("t5", "fp16"), ("bart", "bf16")])
def test_a_step_is_eight_kernels_a_layer_and_one_for_each_head(name, precision, fused_bundle, null_gpu):
    steps = check(null_gpu, fused_bundle(name, precision), [*SEARCHES, DRAFTED | {"batch_size": 9}])
    # The last search's 16 slots of 2 tokens are too many to normalise within the products.
    assert [each[0]["replayed"] for each in steps] == [19, 19, 20, 20, 20, 20, 20, 19, 26]
    (by_graphs,) = check(null_gpu, fused_bundle(name, precision), [DRAFTED], device="cuda-onnx")
    assert by_graphs[0]["replayed"] > 2 * 19


@pytest.mark.parametrize(("kind", "most"), [("blockwise", 7), ("nar", 20), ("ar", 4 * 22)])
def test_a_trained_drafter_is_in_the_same_launch(kind, most, drafted_bundle, null_gpu):
    chain = {"drafter": kind, "block_size": 4, "max_new_tokens": 24}
    chains, *_ = check(null_gpu, drafted_bundle(), [chain, chain | {"block_size": 16}, chain | {"num_beams": 3}])
    assert 12 < chains[0]["replayed"] <= 12 + most


@pytest.mark.parametrize("batch_size", [1, 32])
def test_plain_steps_share_their_launches(batch_size, fused_bundle, null_gpu):
    options = PLAIN | {"max_new_tokens": 64, "batch_size": batch_size}
    call = null_gpu("warm_call", bundle=fused_bundle("t5"), options=options)
    assert call["waits"] <= 12
    assert call["launches"] == 0


def test_the_servers_warm_up_leaves_no_greedy_launch_to_capture(fused_bundle, null_gpu):
    added = null_gpu("served", bundle=fused_bundle("short"), options={"batch_size": 4}, batches=[1, 4, 3])
    assert added["replays"] > 20
    assert (added["new_runs"], added["lost_runs"], added["allocations"]) == (0, 0, 0)


@pytest.mark.parametrize("device", ["cuda", "cuda-onnx"])
def test_no_logits_come_down_for_timestamps(device, fused_bundle, null_gpu):
    options = PLAIN | {"language": "en", "temperature": 0}
    (steps,) = check(null_gpu, fused_bundle("whisper"), [options], first=1, device=device)
    assert max(step["down_bytes"] for step in steps if step["start"]) < 2048
    assert {step["copies"] for step in steps if step["start"]} == {2}
