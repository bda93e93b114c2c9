"""The CUDA lowering gives the portable graphs' values. Both run on the CPU provider, behind the doubles."""

import numpy as np
import onnx
import pytest

from seqdraft.generator import session_of
from seqdraft.runtime.model.block import Block
from tests import tiny

pytestmark = pytest.mark.simulated_gpu

TEXTS = tiny.sentences(3, seed=3) + tiny.sentences(2, seed=5, longest=12)
FAMILIES = ("t5", "t5-gated", "bart", "mbart", "marian", "m2m100", "pegasus", "umt5", "t5gemma", "t5gemma-uneven")
TOLERANCE = {"fp32": 2e-4, "fp16": 0.02}  # as a share of the largest value
DEVICES = ("cuda", "cuda-portable")
each_precision = pytest.mark.parametrize("precision", TOLERANCE)


def assert_close(ours, portable, precision):
    ours, portable = np.asarray(ours), np.asarray(portable)
    assert ours.shape == portable.shape
    assert portable.std() > 0.01
    assert np.abs(ours - portable).max() <= TOLERANCE[precision] * np.abs(portable).max()


def scores_by_output(generator, **options):
    """The logits after each output that any call scored, and the kinds of block that it saw."""
    scores, kinds = {}, set()

    def observe(model_outputs):
        for model_output in model_outputs:
            block = model_output.block
            kinds.add(type(block))
            for node in range(len(block.tokens)):
                scores[block.row.source, block.start, block.tokens, node] = model_output.logits(node)

    session_of(generator).runner.observer = observe
    return tiny.ids(generator.generate(TEXTS, max_new_tokens=8, batch_size=3, **options)), scores, kinds


@each_precision
@pytest.mark.parametrize("name", FAMILIES)
def test_chains_trees_and_beams(name, precision, bundle, simulated):
    path = bundle(name, precision)
    with simulated.open(path, DEVICES[0]) as lowered, simulated.open(path, DEVICES[1]) as portable:
        assert [session_of(each).batch.graphs["verify"].target for each in (lowered, portable)] == ["cuda", "portable"]
        seen = set()
        for options in ({"block_size": 4}, {"block_size": 2, "num_beams": 3}):
            (tokens, ours, kinds), (expected, theirs, _) = (
                scores_by_output(each, drafter="input", **options) for each in (lowered, portable)
            )
            assert tokens == expected or precision == "fp16"
            # In fp16 a tie may part the two. A source's first calls come before that can matter much.
            shared = [key for key in ours if key in theirs and (precision == "fp32" or key[1] <= 4)]
            assert len(shared) > 10
            assert_close([ours[key] for key in shared], [theirs[key] for key in shared], precision)
            seen |= kinds
    assert seen > {Block}


@each_precision
@pytest.mark.parametrize("kind", ["blockwise", "nar", "ar", "specdec"])
def test_trained_drafters(kind, precision, with_drafters, with_specdec, simulated):
    path, kind = (with_specdec(precision), "nar") if kind == "specdec" else (with_drafters(precision), kind)
    confidence = []

    class Asking:
        """Notes the drafter's confidence, which the host sees only when the drafter has a launch of its own."""

        def __init__(self, drafter):
            self.drafter, self.made = drafter, {}

        def __call__(self, rows, block_size):
            for row, draft in zip(rows, drafts := self.drafter(rows, block_size), strict=True):
                self.made[row.source, row.output] = max(draft.confidence, default=0)
            return drafts

    for device in DEVICES:
        with simulated.open(path, device) as generator:
            (drafter,) = [each for each in session_of(generator).drafter_loader.load(kind).members if each.own_caches]
            assert drafter.graph.target == ("cuda" if device == "cuda" else "portable")
            drafter.can_defer, drafter.draft = False, Asking(drafter.draft)
            generator.generate(TEXTS, drafter=kind, block_size=3, max_new_tokens=8)
            confidence.append(drafter.draft.made)
    shared = list(confidence[0].keys() & confidence[1].keys())
    assert len(shared) > 10
    assert_close(*([each[key] for key in shared] for each in confidence), precision)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_product_is_in_half_precision(name, precision, bundle):
    """Which is what puts it on tensor cores. A weight that is cast is cast once, as the graph loads."""
    for role in ("encoder", "verify"):
        graph = onnx.load(bundle(name, precision) / f"{role}.cuda.onnx", load_external_data=False).graph
        types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        types |= {node.output[0]: node.attribute[0].i for node in graph.node if node.op_type == "Cast"}
        products = [types.get(node.input[1]) for node in graph.node if node.op_type in ("Gemm", "MatMul")]
        half = onnx.TensorProto.FLOAT16 if precision == "fp16" else onnx.TensorProto.BFLOAT16
        # A norm follows T5Gemma's feed-forward output, and would magnify whatever a smaller scale let underflow.
        wide = sum(".ffn.out." in weight for weight in types) * (name.startswith("t5gemma") and precision == "fp16")
        assert len(products) - wide == products.count(half) > 0
