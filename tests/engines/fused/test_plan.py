"""Plans are data, so they are checked with no device."""

import math

import pytest

from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graphs
from seqdraft.bundle.signatures import on_kernels
from seqdraft.engines.base import Tensor
from seqdraft.engines.fused.cuda import coverage
from seqdraft.engines.fused.cuda.launches import kernel_names, launches
from seqdraft.engines.fused.cuda.tiling import MOST_SHARED, Tiling
from seqdraft.engines.fused.network import read_network
from seqdraft.engines.fused.plan import plan


def tensors_for(path, role, **sizes):
    bundle = Bundle.open(path)
    graph = on_kernels(bundle.manifest, Graphs(path, bundle.manifest.graphs, ["cuda"])[role])
    sizes = {"batch": 1, "block": 1, "source": 32, "keys": 64, "capacity": 64} | sizes
    shapes = {name: (kind.shape(sizes), kind.dtype) for name, kind in graph.signature.items()}
    return read_network(bundle, path), {name: Tensor((1 + at) << 32, *shapes[name]) for at, name in enumerate(shapes)}


def launched(path, role, **sizes):
    network, tensors = tensors_for(path, role, **sizes)
    return launches(plan(network, role, tensors), network.dtype, Tiling(132))


@pytest.mark.parametrize("name", ["t5", "flan-t5", "bart", "marian"])
def test_a_layer_is_eight_kernels_and_eleven_in_a_large_batch(name, fused_bundle):
    assert (
        len(launched(fused_bundle(name), "verify"))
        == len(launched(fused_bundle(name), "verify", block=16))
        == 3 + 2 * 8
    )
    assert len(launched(fused_bundle(name), "verify", batch=32)) == 4 + 2 * 11


def test_the_encoders_output_is_normalised_once_for_all_layers(fused_bundle):
    names = [launch.kernel.partition("<")[0] for launch in launched(fused_bundle("t5"), "encoder")]
    assert names[-4:] == ["tiled_linear", "norm_alone", "tiled_linear", "tiled_linear"]


@pytest.mark.parametrize("name", ["mt5", "wide"])
def test_no_shape_passes_a_cards_limits(name, fused_bundle):
    for batch in (1, 2, 32, 1024):
        for block in (1, 8, 16, 33):
            for launch in launched(fused_bundle(name), "verify", batch=batch, block=block, source=2048, keys=4096):
                assert launch.kernel in kernel_names((32, 128))
                assert launch.shared <= MOST_SHARED
                assert math.prod(launch.grid) > 0
                assert max(launch.grid[1:], default=1) < 1 << 16


@pytest.mark.parametrize("early", ["source_lengths", "cross.1.value"])
def test_a_plan_may_not_write_what_it_reads_early(early, fused_bundle):
    network, tensors = tensors_for(fused_bundle("t5"), "verify")
    tensors["ids"] = tensors["ids"]._replace(address=tensors[early].address + tensors[early].nbytes - 8)
    with pytest.raises(AssertionError, match="too soon"):
        plan(network, "verify", tensors)


def test_the_kernel_after_the_mask_does_not_start_early(fused_bundle):
    assert [each.runs_alone for each in launched(fused_bundle("t5"), "verify")[:3]] == [True, False, False]
    assert not any(each.runs_alone for each in launched(fused_bundle("t5"), "encoder"))


def test_what_runs_on_a_graph_says_why(bundle, fused_bundle, drafted_bundle):
    def said(path):
        return coverage.describe(Bundle.open(path))

    assert said(fused_bundle("t5")) == said(drafted_bundle()) == "fused kernels"
    assert said(bundle("t5")) == "ONNX graphs, since the kernels take fp16 and bf16, and it is fp32"
    assert said(bundle("t5", "fp16")) == "ONNX graphs, since its heads are 16 wide, and not 32, 64 or 128"
    assert said(bundle("t5gemma", "fp16")) == "ONNX graphs, since it has rotary positions"
