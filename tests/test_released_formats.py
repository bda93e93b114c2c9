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

import pytest
from typer.main import get_command

from seqdraft import Edit, Generator, export_bundle
from seqdraft.bundle.folder import read_manifest
from seqdraft.bundle.graphs import GRAPH_VERSION
from seqdraft.bundle.manifest import FORMAT_VERSION
from seqdraft.cli import application
from seqdraft.generator import session_of
from tests import tiny
from tests.speech import whispers

FIXTURES = sorted(manifest.parent for manifest in Path(__file__).parent.glob("fixtures/format-*/*/manifest.json"))
RELEASED = Path(__file__).parent / "fixtures" / "format-1" / "t5-drafters"
RELEASE = Path(__file__).parent / "fixtures" / "release-0.1"


def recorded(fixture):
    return json.loads((fixture.parent / "expected.json").read_text())[fixture.name]


def check(path, fixture):
    """The graphs give every recorded token. Our int8 kernels round differently, which can turn a near tie."""
    expected, options = recorded(fixture), {"block_size": 4, "max_new_tokens": 12}
    for device in ("cpu-onnx", "cpu"):
        with Generator(path, device, threads=1) as generator:
            assert {folder.name for folder in fixture.glob("drafters/*")} <= set(generator.drafters)
            plain = tiny.ids(generator.generate(list(expected), drafter="none", **options))
            for (text, released), ours in zip(expected.items(), plain, strict=True):
                if ours != released:
                    assert (device, read_manifest(fixture).precision) == ("cpu", "int8")
                    at = next(at for at, token in enumerate(ours) if token != released[at])
                    first, second = generator.score([text] * 2, [ours[: at + 1], released[: at + 1]])
                    assert first.logprobs[at] - second.logprobs[at] < 0.1
            for drafter in generator.drafters:
                assert tiny.ids(generator.generate(list(expected), drafter=drafter, **options)) == plain, drafter
            bundle = session_of(generator).bundle
    return bundle


def test_every_format_has_a_fixture():
    assert {path.parent.name for path in FIXTURES} >= {f"format-{n}" for n in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_with_todays_graphs_and_is_left_as_it_was(fixture, tmp_path):
    before = {file: file.stat().st_mtime_ns for file in fixture.rglob("*")}
    assert read_manifest(fixture).graph_version <= check(fixture, fixture).manifest.graph_version == GRAPH_VERSION
    check(export_bundle(fixture, tmp_path / "again"), fixture)
    assert {file: file.stat().st_mtime_ns for file in fixture.rglob("*")} == before


@pytest.mark.parametrize("device", ["cpu", "cpu-onnx"])
def test_a_released_whisper_opens_with_its_twin(device):
    options = {"timestamps": False, "min_new_tokens": 12, "max_new_tokens": 12, "block_size": 4, **whispers.PLAIN}
    with Generator(RELEASE.parent / "speech-format-3", device, threads=1) as generator:
        result = generator.transcribe(whispers.sound(1.9, 0), "en", drafter="twin", **options)
    assert result.token_ids == [35, 0, 162, 43, 35, 17, 43, 32, 50, 50, 58, 132]
    assert result.steps < 8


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


def test_a_result_that_was_pickled_with_its_edits_still_loads():
    result = pickle.loads((RELEASE.parent / "format-2" / "result.pickle").read_bytes())
    assert result.edits == (Edit(0, 31, "tar tar son kor tar dar sun kun", "ton tur ber tun ber tur"),)
    assert (result.trace[0].rejected, result.lost_source) == ((55, 55, 50, 31), 0)
