"""The fp16 range check sees overflows that running on the CPU hides."""

import pytest
import torch

from seqdraft import export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.evaluation.ranges import check_ranges
from tests import tiny

SOURCES, OUTPUTS = [[5, 9, 20, 1], [30, 1]], [[8, 41, 7, 1], [12, 1]]


def overflows(tmp_path, name, scales):
    model, tokenizer = tiny.build(name)
    with torch.no_grad():
        for weight, scale in scales.items():
            model.get_parameter(weight).mul_(scale)
    model.save_pretrained(tmp_path / "checkpoint")
    tokenizer.save_pretrained(tmp_path / "checkpoint")
    path = export_bundle(tmp_path / "checkpoint", tmp_path / "bundle", precision="fp16")
    return {found.name for found in check_ranges(Bundle.open(path), SOURCES, OUTPUTS) if found.peak > found.limit}


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_peak_is_the_one_in_transformers(precision, bundle, checkpoint):
    model, _ = tiny.load(str(checkpoint("bart")))
    seen = []
    with model.model.decoder.layers[1].fc1.register_forward_hook(lambda *call: seen.append(call[2].abs().max().item())):
        for source, output in zip(SOURCES, OUTPUTS, strict=True):
            model(torch.tensor([source]), decoder_input_ids=torch.tensor([[2, *output[:-1], 0]]))
    peaks = {found.name: found for found in check_ranges(Bundle.open(bundle("bart", precision)), SOURCES, OUTPUTS)}
    assert peaks["decoder.1.ffn.in Gemm"].peak == pytest.approx(max(seen), rel=0.01)
    assert all(found.peak < (found.limit if found.masked else 100) for found in peaks.values())


def test_a_feed_forward_output_that_overflows(tmp_path):
    scales = {f"model.encoder.layers.1.{layer}.weight": 1000 for layer in ("fc1", "fc2")}
    assert overflows(tmp_path, "bart", scales) == {"encoder.1.ffn.out Gemm"}


def test_t5_keeps_that_output_in_fp32(tmp_path):
    scales = {f"encoder.block.1.layer.1.DenseReluDense.{layer}.weight": 1000 for layer in ("wi", "wo")}
    assert overflows(tmp_path, "t5", scales) == set()


@pytest.mark.parametrize(("scale", "tensors"), [(1000, {"scores", "masked scores"}), (70, {"masked scores"})])
def test_attention_scores_that_overflow(scale, tensors, tmp_path):
    scales = {f"decoder.block.0.layer.0.SelfAttention.{part}.weight": scale for part in "qk"}
    assert overflows(tmp_path, "t5", scales) == {f"decoder.0.self {tensor}" for tensor in tensors}


def test_an_output_past_the_headroom_that_cuda_gives_it(tmp_path):
    scales = {f"encoder.block.1.layer.1.DenseReluDense.{layer}.weight": 8000 for layer in ("wi", "wo")}
    assert overflows(tmp_path, "t5", scales) == {"encoder.1.ffn.out scaled output"}
