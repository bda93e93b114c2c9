"""Bundles that a release wrote must open in every later one. Never write these fixtures again; add new ones.

They hold tiny random models with their trained drafters, and a program, flags and results of that release.
"""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer
from typer.main import get_command

from seqdraft import Generator, export_bundle
from seqdraft.bundle.graphs import GRAPH_VERSION
from seqdraft.bundle.manifest import FORMAT_VERSION
from seqdraft.cli import application
from seqdraft.export import entry as exporting
from seqdraft.export import writer
from seqdraft.generator import session_of
from tests import tiny

FIXTURES = sorted(manifest.parent for manifest in Path(__file__).parent.glob("fixtures/format-*/*/manifest.json"))
RELEASED = Path(__file__).parent / "fixtures" / "format-1" / "t5-drafters"
RELEASE = Path(__file__).parent / "fixtures" / "release-0.1"


def recorded(fixture):
    return json.loads((fixture.parent / "expected.json").read_text())[fixture.name]


def check(path, fixture):
    expected = recorded(fixture)
    with Generator(path, "cpu", threads=1) as generator:
        assert {folder.name for folder in fixture.glob("drafters/*")} <= set(generator.drafters)
        for drafter in ("none", *generator.drafters):
            results = generator.generate(list(expected), drafter=drafter, block_size=4, max_new_tokens=12)
            assert tiny.ids(results) == list(expected.values()), drafter
        return session_of(generator).bundle


def test_every_earlier_format_has_a_fixture():
    assert {path.parent.name for path in FIXTURES} >= {f"format-{n}" for n in range(1, FORMAT_VERSION)}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_as_it_is_and_with_newer_graphs(fixture, tmp_path, monkeypatch):
    before = {file: file.stat().st_mtime_ns for file in fixture.rglob("*")}
    check(fixture, fixture)
    check(export_bundle(fixture, tmp_path / "again"), fixture)
    newer = GRAPH_VERSION + 1
    for module in (writer, exporting):
        monkeypatch.setattr(module, "GRAPH_VERSION", newer)
    assert check(fixture, fixture).manifest.graph_version == newer
    assert {file: file.stat().st_mtime_ns for file in fixture.rglob("*")} == before


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_stored_graphs_give_the_recorded_ids(fixture):
    """A Generator writes older graphs again, so only ONNX Runtime by itself still runs these."""
    encoder, verify = (
        onnxruntime.InferenceSession(fixture / f"{name}.onnx", providers=["CPUExecutionProvider"])
        for name in ("encoder", "verify")
    )
    start = json.loads((fixture / "manifest.json").read_text())["generation"]["decoder_start_token_id"]

    def run(graph, values):
        outputs = graph.run(None, {each.name: values[each.name] for each in graph.get_inputs()})
        return {each.name: output for each, output in zip(graph.get_outputs(), outputs, strict=True)}

    for text, expected in recorded(fixture).items():
        source = Tokenizer.from_file(str(fixture / "tokenizer.json")).encode(text).ids
        values = {"source": np.array([source]), "source_lengths": np.array([len(source)])}
        values |= run(encoder, values)
        for cache in (each for each in verify.get_inputs() if each.name.startswith("self.")):
            values[cache.name] = np.zeros((1, cache.shape[1], 16, cache.shape[3]), np.float32)
        # Each next token is checked but the last, which a generation setting may have forced.
        values |= {"tokens": np.array([[start, *expected[:-2]]]), "positions": np.array([0])}
        assert run(verify, values)["ids"][0].tolist() == expected[:-1]


def test_a_program_written_against_the_release_prints_what_it_did(checkpoint, tmp_path):
    command = [sys.executable, RELEASE / "program.py", RELEASED, checkpoint("t5")]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == (RELEASE / "output.txt").read_text().splitlines()


def test_every_released_flag_is_still_taken():
    commands = get_command(application()).commands
    for name, flags in json.loads((RELEASE / "flags.json").read_text()).items():
        assert set(flags) <= {flag for each in commands[name].params for flag in (*each.opts, *each.secondary_opts)}


def test_results_that_the_release_pickled_still_load():
    traced, beams = pickle.loads((RELEASE / "results.pickle").read_bytes())
    assert (traced.text, traced.token_ids, traced.trace[0].rejected) == ("tur dun don", [63, 22, 20, 3], (7, 45, 51))
    assert [hypothesis.token_ids[-1] for hypothesis in beams.hypotheses] == [3, 60]
    for result in (traced, beams):  # each of these reads every field, including those added since
        assert pickle.loads(pickle.dumps(result)) == dataclasses.replace(result) == result
        assert dataclasses.asdict(result)["text"] in repr(result)
