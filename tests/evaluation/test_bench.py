"""bench: its figures, the order of its turns, and what it says when something is missing."""

import os
import shlex
import sys
import time
from functools import partial

import pytest

from seqdraft import export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.errors import SeqdraftError
from seqdraft.evaluation import bench
from seqdraft.evaluation.peer_transformers import Transformers
from seqdraft.evaluation.quality import Scorer
from seqdraft.evaluation.report import summarise
from seqdraft.evaluation.systems import SystemOutput
from seqdraft.evaluation.table import render
from seqdraft.evaluation.workers import Turn, Worker, wait_until_idle
from seqdraft.evaluation.workload import Workload
from seqdraft.extras import install_command
from seqdraft.generator import session_of
from tests import tiny

TEXTS = tiny.sentences(5)


def test_each_system_is_measured_in_a_process_of_its_own(measure, bundle, checkpoint, tmp_path):
    expected = tiny.oracle(checkpoint("t5"), TEXTS[:3], max_new_tokens=10)
    out, report, systems = measure(bundle("t5"), "--limit", 3, "--plot", tmp_path / "plot.png")
    assert list(systems) == ["greedy", "input", "ctranslate2", "transformers"]
    for system in systems.values():
        assert system["identical_to_greedy"] == 1
        assert system["tokens"] == sum(map(len, expected))
        assert len(system["call_seconds"]) == 3
    assert all(seconds > 0 for seconds in systems["input"]["time_split_seconds"].values())
    # This process holds torch too, and none of that may be counted for the others.
    assert max(systems[name]["peak_memory_bytes"] for name in ("greedy", "ctranslate2")) < (
        0.7 * systems["transformers"]["peak_memory_bytes"]
    )
    assert report["machine"]["hardware"] in out
    assert {"seqdraft", "ctranslate2", "torch"} <= report["versions"].keys()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_systems_alternate_in_rotating_order_after_a_warm_up(measure, turns, bundle):
    _, _, systems = measure(bundle("t5"), "--peers", "none", "--drafter", "auto", "--repeats", 2)
    assert [texts for _, texts in turns] == [[text] for text in TEXTS[:3] + TEXTS * 3 for _ in range(3)]
    assert [number for number, _ in turns[:12]] == [0, 1, 2, 1, 2, 0, 2, 0, 1, 0, 1, 2]
    assert systems["auto"]["seconds"] == 10, "the pass for first tokens is no part of it"


def test_a_batched_call_has_every_input_and_peers_use_the_same_beam(measure, turns, bundle):
    _, _, systems = measure(bundle("t5"), "--batch-size", 2, "--num-beams", 3, "--early-stopping", "true")
    assert [texts for number, texts in turns if number == 0] == [
        TEXTS[:2],
        TEXTS,
        TEXTS,
        TEXTS,
        *[TEXTS[:2], TEXTS[2:4]] * 2,
    ]
    for name in ("beam 3", "ctranslate2", "transformers"):
        assert systems[name]["identical_to_beam"] == 1 > systems[name]["identical_to_greedy"]
    assert systems["beam 3"]["speed_over_ctranslate2"] == 1
    assert systems["input"]["speed_over_ctranslate2"] is None


@pytest.mark.usefixtures("turns")
def test_the_peers_get_the_checkpoints_beams(measure, tmp_path, monkeypatch):
    folder = tiny.save(tmp_path / "checkpoint", "t5", generation={"num_beams": 3, "early_stopping": True})
    export_bundle(folder, tmp_path / "bundle", max_source=64, max_output=16)
    monkeypatch.chdir(tmp_path)  # a long path cannot be wrapped in the command that it advises
    _, report, systems = measure("bundle")
    for name in ("input, beam 3", "ctranslate2", "transformers"):
        assert (systems[name]["beams"], systems[name]["identical_to_beam"]) == (3, 1)
    assert all(systems[choice["name"]]["beams"] == 3 for choice in report["choices"])
    for flags in (("--num-beams", 1), ("--accept-top", 2)):
        _, report, systems = measure("bundle", "--peers", "transformers", *flags)
        assert (systems["transformers"]["beams"], systems["transformers"]["identical_to_greedy"]) == (1, 1)
        assert "--num-beams 1" in shlex.join(report["choices"][0]["command"])


@pytest.mark.usefixtures("turns")
def test_a_relaxed_rule_is_shown_beside_exact_with_its_cost(measure, bundle, generator, tmp_path):
    texts = [result.text for result in generator("t5").generate(TEXTS, max_new_tokens=10)]
    (references := tmp_path / "references.txt").write_text("\n".join([*texts[:2], "skipped", *texts[2:], ""]))
    out, _, systems = measure(bundle("t5"), "--peers", "none", "--accept-min-block", 4, "--references", references)
    exact, lossy = systems["input"], systems["input (lossy)"]
    assert (exact["lossy"], lossy["lossy"]) == (False, True)
    assert exact["quality"] == pytest.approx({"BLEU": 100, "chrF": 100})
    assert lossy["quality"]["BLEU"] < 90
    assert lossy["tokens_per_step"] > exact["tokens_per_step"]
    assert "relaxed acceptance" in out


def test_variants_take_turns_in_one_process_and_are_scored_against_greedy(measure, turns, bundle, generator):
    variants = ("--variant", "block-size=2", "--variant", "drafter=input, block_size=3,accept-min-block=3")
    out, report, systems = measure(bundle("t5"), "--peers", "none", "--metric", "rouge", *variants)
    assert list(systems) == ["greedy", "input", "auto #1", "input #2 (lossy)"]
    assert [number for number, _ in turns[:8]] == [0, 1, 2, 2, 1, 2, 2, 0]
    exact, lossy, options = systems["auto #1"], systems["input #2 (lossy)"], {"block_size": 3, "accept_min_block": 3}
    assert (systems["input"]["options"], exact["options"], lossy["options"]) == ({}, {"block_size": 2}, options)
    assert "input #2 (lossy): block-size=3, accept-min-block=3" in out
    assert [(item["text"], item["tokens"], item["steps"]) for item in lossy["outputs"]] == [
        (result.text, len(result.token_ids), result.steps)
        for result in generator("t5").generate(TEXTS, drafter="input", max_new_tokens=10, **options)
    ]
    assert report["scored_against"] == "greedy"
    assert exact["quality"]["ROUGE-1"] == systems["greedy"]["quality"]["ROUGE-1"] > lossy["quality"]["ROUGE-1"]


@pytest.mark.usefixtures("turns")
def test_the_fp32_reference_has_the_bundles_prefix_and_limits(measure, checkpoint, tmp_path_factory, monkeypatch):
    stored, seen = {"prefix": "tur tor ", "max_source": 2000, "max_output": 1500}, []
    low = export_bundle(checkpoint("t5"), tmp_path_factory.mktemp("int8"), precision="int8", **stored)
    outputs = bench.Seqdraft.outputs

    def noting(generator, *arguments):
        manifest = session_of(generator).bundle.manifest
        seen.append((manifest.precision, manifest.prefix, manifest.capacity.source, manifest.capacity.output))
        return outputs(generator, *arguments)

    monkeypatch.setattr(bench.Seqdraft, "outputs", staticmethod(noting))
    measure(low, "--peers", "none")
    assert ("fp32", *stored.values()) in seen
    out, _, systems = measure(low, "--peers", "none", "--checkpoint", checkpoint("bart"))
    assert "does not have the weights" in " ".join(out.split())
    assert systems["input"]["identical_to_fp32"] is None


@pytest.mark.usefixtures("turns")
def test_int8_is_compared_with_fp32(measure, bundle, generator):
    full, low = (tiny.ids(generator("t5", kind).generate(TEXTS, max_new_tokens=10)) for kind in ("fp32", "int8"))
    out, report, systems = measure(bundle("t5", "int8"))
    assert [choice["goal"] for choice in report["choices"]] == ["fastest"]
    assert "--precision fp32,int8" in out
    assert systems["input"]["identical_to_fp32"] == sum(a == b for a, b in zip(full, low, strict=True)) / 5
    assert (systems["transformers"]["precision"], systems["transformers"]["identical_to_fp32"]) == ("fp32", 1)
    assert systems["ctranslate2"]["precision"] == "int8"
    assert systems["ctranslate2"]["identical_to_fp32"] is not None


def test_several_precisions_end_with_what_to_deploy(measure, turns, run, bundle, generator, inputs):
    def timed(system, _, options):
        lossy = "accept_min_block" in options
        return {"fp32": 4, "int8": 2}[system._generator.precision] - (options["drafter"] == "input") - 0.5 * lossy

    turns.seconds = timed
    flags = ("--precision", "int8,fp32", "--peers", "none", "--prefix", "tur tor ", "--accept-min-block", 3)
    out, report, systems = measure(bundle("t5"), *flags)
    assert list(systems) == [f"{p} {name}" for p in ("fp32", "int8") for name in ("greedy", "input", "input (lossy)")]
    full, low = (tiny.ids(generator("t5", p).generate(TEXTS, "tur tor ", max_new_tokens=10)) for p in ("fp32", "int8"))
    assert systems["int8 input"]["identical_to_fp32"] == sum(a == b for a, b in zip(full, low, strict=True)) / 5
    assert (systems["int8 input"]["identical_to_greedy"], systems["int8 input"]["speed_over_greedy"]) == (1, 4)
    assert [choice["name"] for choice in report["choices"]] == ["fp32 input", "int8 input (lossy)"]
    assert "Fastest that keeps fp32's output: fp32 input, 1.33 times fp32 greedy. 5 of 5 outputs (100%)" in out
    agreeing = round(5 * systems["int8 input (lossy)"]["identical_to_fp32"])
    assert f"Fastest overall: int8 input (lossy), 8.00 times fp32 greedy. {agreeing} of 5" in out
    assert "same as fp32: outputs equal" in out
    for choice in report["choices"]:
        assert shlex.join(choice["command"]) in out.replace(" \\ ", " ")
        lines = run(*choice["command"][1:], "-i", inputs)[0].splitlines()
        assert lines[:2] + lines[3:] == [item["text"] for item in systems[choice["name"]]["outputs"]]


def test_a_missing_or_failing_peer_is_reported(measure, turns, bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    turns.seconds = lambda system, *_: 1 / 0 if isinstance(system, Transformers) else 1
    out, _, systems = measure(bundle("t5"))
    assert f"It needs ctranslate2, which is not installed. Run: {install_command('bench')}" in " ".join(out.split())
    assert "transformers did not run. ZeroDivisionError" in out
    assert systems["transformers"]["seconds"] is None
    assert systems["input"]["seconds"] == 5


def test_the_figures_follow_from_the_turns(bundle, generator):
    workload = Workload(Bundle.open(bundle("t5")), ["ban  bar", "den"], {})
    measured = bench.Bench(workload, generator("t5"), ["input"])
    greedy, drafted = measured.entries
    drafted.name = "/a/long/path/to/a/smaller/model/that/does/not/fit/in/the/table"
    copy, other, odd = (
        SystemOutput("ban bar", [4, 5, 1], 3),
        SystemOutput("dor", [9, 1], 2),
        SystemOutput("dun", [8, 1], 1),
    )
    parts = {"encode": 0.01, "draft": 0.02, "verify": 0.05}
    greedy.turns = [Turn(seconds, [out], parts, 5, True) for seconds, out in [(0.2, copy), (0.4, other)] * 2]
    drafted.turns = [Turn(0.1, [out], parts, peak, False) for peak, out in enumerate([copy, other, copy, odd])]
    report = summarise([measured], Scorer("rouge", [["ban bar", "kin"], ["sun", "dor kin kar"]]), [other, other])
    slow, fast = report.systems
    assert slow.latency_ms == pytest.approx({"p50": 300, "p90": 400, "p99": 400})
    assert (fast.speed_over_greedy, fast.tokens_per_second, fast.tokens_per_step) == pytest.approx((3, 25, 10 / 9))
    assert fast.time_split_seconds == pytest.approx({"encode": 0.04, "draft": 0.08, "verify": 0.2, "host": 0.08})
    assert (fast.identical_to_greedy, fast.identical_to_fp32, slow.identical_to_fp32) == (0.5, 0, 0.5)
    assert (fast.unchanged, fast.peak_memory_bytes, report.repeats) == (0.5, 3, 2)
    assert [item.unchanged for item in fast.outputs] == [True, False]
    assert fast.quality == pytest.approx({"ROUGE-1": 75, "ROUGE-2": 50, "ROUGE-L": 75})
    assert "spinning" in fast.notes[0]
    assert max(map(len, render(report).splitlines())) <= 80


def test_a_turn_ends_only_when_its_threads_are_idle():
    spinning = iter([0, 1, 1, 2, 2, 2])  # the CPU clock, before and after each wait
    assert wait_until_idle(lambda: next(spinning))
    assert next(spinning, None) is None
    assert not wait_until_idle(time.monotonic, timeout=0.05)


@pytest.mark.parametrize(("make", "message"), [(partial(os._exit, 9), "code 9"), (partial(int, "x"), "ValueError")])
def test_a_worker_that_dies_or_fails_gives_a_message(make, message):
    worker = Worker(make)
    with pytest.raises(SeqdraftError, match=message):
        worker.ready()
    worker.close()


def test_mistakes_are_found_before_anything_is_timed(run, turns, bundle, inputs, tmp_path):
    (short := tmp_path / "short.txt").write_text("ban\n")
    (long := tmp_path / "long.txt").write_text("ban\n" * 7)
    (empty := tmp_path / "empty.txt").write_text("\n")
    for flags, message in [
        (["--peers", "onnx"], "Unknown peer"),
        (["--precision", "fp32,int4"], "cannot be 'int4'"),
        (["--drafter", "imput"], "no drafter"),
        (["--batch-size", "1,0"], "--batch-size takes numbers"),
        (["--concurrency", "many"], "--concurrency takes numbers"),
        (["--concurrency", 2, "--peers", "transformers"], "do not batch separate requests"),
        (["--max-latency", "soon"], "--max-latency takes milliseconds"),
        (["--device", "gpu"], "Unknown device"),
        (["--variant", "num-beams=2"], "cannot use 'num-beams=2'"),
        (["--variant", "block-size=2,block-size=3"], "each once"),
        (["--variant", "block-size=2.5"], "--block-size must be a whole number"),
        (["--variant", "accept-top=99"], "--accept-top"),
        (["--variant", "drafter=imput"], "no drafter"),
        (["--variant", "drafter=none,accept-top=2"], "draft"),
        (["--do-sample"], "--do-sample"),
        (["--drafter", "none", "--accept-top", 2], "needs a draft"),
        (["--references", short], "one reference for each line"),
        (["--references", long], "one reference for each line"),
        (["--references", inputs, "--metric", "meteor"], "Unknown metric"),
        (["--plot", tmp_path / "plot.txt"], ".png"),
        (["--json", tmp_path / "missing" / "out.json"], "Cannot write"),
        (["--json", inputs], "overwritten"),
        (["--prefix", "ban " * 62], "Line 1 of"),
        (["-i", empty], "no text"),
    ]:
        assert message in run("bench", bundle("t5"), "-i", inputs, *flags)[1]
    assert not turns
