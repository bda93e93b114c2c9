"""Bundles that a release wrote must open in every later one. Never write these fixtures again; add new ones.

They hold tiny random models, and a drafter trained for one of them.
"""

import json
from pathlib import Path

import pytest

from seqdraft import Generator, export_bundle
from seqdraft.bundle.graphs import GRAPH_VERSION
from seqdraft.bundle.manifest import FORMAT_VERSION
from seqdraft.export import entry as exporting
from seqdraft.export import writer
from seqdraft.generator import session_of
from tests import tiny

FIXTURES = sorted(manifest.parent for manifest in Path(__file__).parent.glob("fixtures/format-*/*/manifest.json"))
RELEASED = Path(__file__).parent / "fixtures" / "format-1" / "t5-drafters"


def check(path, fixture):
    expected = json.loads((fixture.parent / "expected.json").read_text())[fixture.name]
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
