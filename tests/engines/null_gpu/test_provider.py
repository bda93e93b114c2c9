"""The real CUDA provider loads, captures and replays every graph, on a driver that computes nothing."""

import json
import shutil
import subprocess

import msgspec
import onnx
import pytest

from seqdraft import export_bundle
from seqdraft.bundle.folder import describe_file
from tests import tiny
from tests.speech.conftest import whisper, whisper_bundle  # noqa: F401

pytestmark = pytest.mark.null_gpu

PRECISIONS = ("fp32", "fp16", "bf16")
FAMILIES = ("t5", "t5-gated", "bart", "mbart", "marian", "m2m100", "pegasus", "umt5", "t5gemma", "t5gemma-uneven")
PLAIN, DRAFTED = {"drafter": "none"}, {"drafter": "input", "block_size": 4}
SAMPLED = {"do_sample": True, "seed": 1}  # unseeded, a call may meet a shape that none before it has captured
SEARCHES = [
    PLAIN,
    DRAFTED | {"batch_size": 3},
    DRAFTED | {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2},
    DRAFTED | {"logprobs": True},
    PLAIN | {"num_beams": 4},
    DRAFTED | {"num_beams": 3, "block_size": 2},
    PLAIN | SAMPLED | {"top_k": 50},
    DRAFTED | SAMPLED | {"top_k": 0},
]


def check(null_gpu, bundle, searches, first=0, **more):
    """Each step is one launch and one wait, and nothing in a warm call is loose. -> the steps of each search"""
    answers = null_gpu("steps", bundle=bundle, searches=searches, **more)
    for search, answer in zip(searches, answers, strict=True):
        trips = {(step["replays"], step["waits"]) for step in answer["steps"] if step["start"] >= first}
        assert trips == {(1, 1)}, search
        assert [answer["call"][name] for name in ("launches", "captures", "allocations")] == [0, 0, 0], search
    return [answer["steps"] for answer in answers]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", FAMILIES)
def test_families(name, precision, bundle, null_gpu):
    plain, _ = check(null_gpu, bundle(name, precision), SEARCHES[:2])
    wide = precision == "fp32" or (precision == "fp16" and name.startswith("t5gemma"))
    assert bool(plain[0]["fp32_products"]) == wide


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["t5-gated", "bart", "t5gemma"])
def test_the_portable_graphs(name, precision, bundle, null_gpu):
    (portable,) = check(null_gpu, bundle(name, precision), [DRAFTED], device="cuda-portable")
    (lowered,) = check(null_gpu, bundle(name, precision), [DRAFTED])
    assert lowered[0]["replayed"] < portable[0]["replayed"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_searches_and_their_heads(precision, bundle, null_gpu):
    steps = check(null_gpu, bundle("t5", precision), SEARCHES)
    assert steps[6][0]["down_bytes"] < 2048


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", ["blockwise", "nar", "ar", "specdec"])
def test_trained_drafters(kind, precision, with_drafters, with_specdec, null_gpu):
    path, kind = (with_specdec(precision), "nar") if kind == "specdec" else (with_drafters(precision), kind)
    chain = {"drafter": kind, "block_size": 2, "max_new_tokens": 24}
    tree = chain | {"block_size": 8 if path == with_specdec(precision) else 16}
    searches = [chain, tree, chain | {"no_repeat_ngram_size": 3, "batch_size": 2}, chain | SAMPLED]
    chains, trees, *_ = check(null_gpu, path, searches)
    assert chains[0]["nodes"] == 3
    assert trees[0]["kind"] != chains[0]["kind"]
    check(null_gpu, path, [chain], device="cuda-portable")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_speech(precision, whisper_bundle, null_gpu):  # noqa: F811
    plain = PLAIN | {"language": "en", "temperature": 0}
    scripted = plain | {"drafter": "auto", "guess": " ".join([tiny.WORDS[0]] * 20), "block_size": 4}
    searches = [plain, plain | {"timestamps": False}, plain | {"batch_size": 2}, plain | {"num_beams": 3}, scripted]
    steps = check(null_gpu, whisper_bundle("tiny", precision), searches, first=1)  # a window opens with its encoder
    assert max(step["nodes"] for step in steps[-1]) > 1


@pytest.mark.parametrize("kind", ["blockwise", "nar", "ar"])
def test_trained_drafters_with_beams(kind, with_drafters, null_gpu):
    check(null_gpu, with_drafters("fp16"), [{"drafter": kind, "block_size": 2, "num_beams": 3}])


@pytest.mark.parametrize("options", [{}, {"drafter": "none"}, {"drafter": "input", "block_size": 8}], ids=str)
def test_the_servers_warm_up_leaves_no_greedy_step_to_capture(options, bundle, null_gpu):
    added = null_gpu("served", bundle=bundle("t5", "fp16"), options=options | {"batch_size": 4}, batches=[1, 4, 3])
    assert added["replays"] > 20
    assert (added["new_runs"], added["lost_runs"], added["allocations"]) == (0, 0, 0)


@pytest.mark.parametrize(
    "options",
    [{"no_repeat_ngram_size": 3}, {"num_beams": 2}, SAMPLED, {"drafter": "ar"}, {"drafter": "nar"}],
    ids=str,
)
def test_other_searches_keep_the_warm_ups_captures(options, bundle, with_drafters, null_gpu):
    path = with_drafters("fp16") if "drafter" in options else bundle("t5", "fp16")
    limits = {"batch_size": 4, "max_new_tokens": 20}  # so that the beams, which share a row, fit in its cache
    added = null_gpu("served", bundle=path, options=options | limits, batches=[1, 4, 3])
    assert added["new_runs"] + added["replays"] > 20
    assert added["lost_runs"] == 0


def test_awkward_limits_still_get_fused_attention(checkpoint, null_gpu, tmp_path):
    limits = {"max_source": 45, "max_output": 70, "max_block": 3}
    path = export_bundle(checkpoint("t5"), tmp_path / "bundle", precision="fp16", **limits)
    kernels = " ".join(null_gpu("attention_kernels", bundle=path, length=45))
    assert "attention_kernel_batched" in kernels
    assert "softmax" not in kernels.lower()


def test_other_threads_may_allocate_and_open_during_a_capture(bundle, null_gpu, attempt):
    assert null_gpu("second_generator", bundle=bundle("t5", "fp16"))[1] > 0
    _, problems = attempt("second_generator", bundle=bundle("t5", "fp16"), mode=0)  # global, as the provider's own is
    assert "an allocation during capture" in problems["stderr"]


def test_captures_make_way_for_new_ones(bundle, null_gpu):
    counts = null_gpu("eviction", bundle=bundle("t5", "fp16"))
    assert counts["warmup"]["captures"] > counts["warmup"]["graphs"] + 10
    assert counts["call"]["launches"] == 0


@pytest.mark.parametrize(
    ("how", "problem", "words"),
    [
        ("wait", "faults", "could not be captured"),
        ("leak", "device_bytes", ""),
        ("graphs", "graphs", ""),
        ("warning", "stderr", "plugin EP"),
    ],
)
def test_each_defect_is_found(how, problem, words, bundle, attempt):
    _, problems = attempt("spoilt", bundle=bundle("t5", "fp16"), how=how)
    assert problem in problems
    assert words in problems.get("stderr", "")


def test_a_node_left_to_the_cpu_is_found(bundle, attempt, tmp_path):
    path = shutil.copytree(bundle("t5", "fp16"), tmp_path / "bundle")
    model = onnx.load(graph := path / "verify.cuda.onnx", load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Abs").op_type = "Sinh"  # which has no CUDA kernel
    graph.write_bytes(model.SerializeToString())
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["files"][graph.name] = msgspec.to_builtins(describe_file(graph))
    (path / "manifest.json").write_text(json.dumps(manifest))
    (answer,), problems = attempt("steps", bundle=path, searches=[PLAIN])
    assert answer["call"]["launches"]
    assert "to the CPU" in problems["stderr"]


def test_the_command_runs_from_end_to_end(bundle, on_null_gpu):
    command = [*on_null_gpu, "-m", "seqdraft", "generate", bundle("t5", "fp16"), "--device", "cuda", "--jsonl"]
    done = subprocess.run(command, input="\n".join(tiny.sentences(40)), capture_output=True, text=True, check=True)
    assert len([json.loads(line) for line in done.stdout.splitlines()]) == 40
    assert "onnxruntime" not in done.stderr
