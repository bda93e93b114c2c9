import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqdraft import export_bundle
from seqdraft.bundle.folder import Bundle, describe_file
from tests.cli.running import FAST, full_disk, run


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle("t5"), tmp_path / "bundle")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def generate(folder):
    return run("generate", folder, *FAST, "--max-new-tokens", 3, stdin=b"ban tor\n")


def test_flags_reach_the_manifest(checkpoint, tmp_path):
    flags = ("--precision", "fp16", "--max-source", 20, "--max-output", 10, "--max-block", 5)
    ran = run("export", checkpoint("bart"), "-o", tmp_path / "new" / "bundle", *flags)
    assert (ran.status, ran.out) == (0, "")
    assert "bart, fp16" in ran.err
    manifest = Bundle.open(tmp_path / "new" / "bundle").manifest
    assert (manifest.capacity.source, manifest.capacity.output, manifest.capacity.block) == (20, 10, 5)


@pytest.mark.parametrize("flag", ["--base", "--revision", "--source-dict", "--target-dict", "--bpe-codes", "--drafter"])
def test_a_flag_that_cannot_apply_is_refused(copy, tmp_path, flag):
    ran = run("export", copy, "-o", tmp_path / "new", flag, "absent")
    assert (ran.status, os.listdir(tmp_path)) == (1, ["bundle"])
    assert ("absent" if flag == "--drafter" else flag[2:]) in ran.err


def test_a_prefix_is_stored_kept_and_removed(checkpoint, tmp_path):
    for source, flags, stored in [
        (checkpoint("t5"), ("--prefix", "ban: "), "ban: "),
        (tmp_path, ("--max-block", 4), "ban: "),
        (tmp_path, ("--prefix", ""), ""),
    ]:
        assert run("export", source, "-o", tmp_path, *flags).status == 0
        assert Bundle.open(tmp_path).manifest.prefix == stored
    assert "prefix must be text" in run("export", tmp_path, "-o", tmp_path, "--prefix", "\udcff").err


def test_the_model_card_follows_the_bundle_until_someone_edits_it(copy, checkpoint):
    card = copy / "README.md"
    assert str(checkpoint("t5").parent) not in card.read_text()
    export_bundle(copy, copy, precision="fp16")
    assert "Precision  fp16" in card.read_text()
    card.write_text(edited := card.read_text().replace("A seqdraft bundle", "Mine"))
    export_bundle(checkpoint("t5"), copy)
    assert (card.read_text(), generate(copy).status) == (edited, 0)


def test_a_bundle_is_written_again_in_place(copy, monkeypatch):
    before = generate(copy).out
    monkeypatch.chdir(copy)
    assert run("export", ".", "-o", ".", "--max-output", 9).status == 0
    monkeypatch.chdir(copy)
    assert (Bundle.open(copy).manifest.capacity.output, generate(copy).out) == (9, before)


@pytest.mark.parametrize("target", ["file", "folder", "checkpoint"])
def test_only_a_bundle_is_replaced(checkpoint, tmp_path, target):
    shutil.copytree(checkpoint("t5"), tmp_path / "checkpoint")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "manifest.json").write_text('{"name": "a web app"}')
    before = contents(tmp_path)
    ran = run("export", tmp_path / "checkpoint", "-o", tmp_path / target)
    assert (ran.status, contents(tmp_path)) == (1, before)
    assert "is not a bundle" in ran.err


@pytest.mark.parametrize("place", [(Path, "write_bytes"), (Path, "rename")])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_the_old_bundle(checkpoint, copy, tmp_path, monkeypatch, place, number, status):
    real, before = getattr(*place), contents(tmp_path)
    source = checkpoint("bart")

    def interrupted(*arguments):
        monkeypatch.undo()
        real(*arguments)
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        signal.raise_signal(number)

    monkeypatch.setattr(*place, interrupted)
    assert run("export", source, "-o", copy).status == status
    assert contents(tmp_path) == before


@pytest.mark.parametrize("room", [0, 50_000])
def test_a_full_disk_leaves_the_old_bundle(checkpoint, copy, tmp_path, room):
    source, before = checkpoint("bart"), contents(tmp_path)
    with full_disk(room):
        ran = run("export", source, "-o", copy)
    assert (ran.status, contents(tmp_path)) == (1, before)
    assert "free space" in ran.err


def test_two_exports_at_once_leave_one_whole_bundle(checkpoint, copy, tmp_path):
    together, sources = threading.Barrier(2, timeout=60), [checkpoint("t5"), checkpoint("bart")]

    def export(source):
        together.wait()
        export_bundle(source, copy, max_block=5)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(export, sources))
    (whole := Bundle.open(copy)).check_weights()
    assert (whole.manifest.capacity.block, os.listdir(tmp_path), generate(copy).status) == (5, ["bundle"], 0)


@pytest.mark.parametrize("name", ["manifest.json", "weights.safetensors", "tokenizer.json", "verify.onnx"])
@pytest.mark.parametrize("damage", ["cut", "deleted"])
def test_a_damaged_bundle_names_the_file(copy, name, damage):
    os.truncate(copy / name, 100) if damage == "cut" else (copy / name).unlink()
    ran = generate(copy)
    assert (ran.status, ran.out) == (1, "")
    assert name in ran.err
    assert "export" in ran.err


def test_a_newer_format_asks_for_an_upgrade(copy):
    (copy / "manifest.json").write_text('{"format": "seqdraft", "format_version": 99, "new": 1}')
    assert "bundle format 99, newer" in generate(copy).err


@pytest.mark.parametrize("name", ["../secret", "{folder}/secret", "inner/../../secret", "..", "..\\secret", "C:secret"])
def test_no_name_in_a_manifest_reaches_outside(copy, tmp_path, name):
    (secret := tmp_path / "secret").write_text("secret")
    (copy / "inner").mkdir()
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["files"][name.format(folder=tmp_path)] = {"size": 6, "sha256": describe_file(secret).sha256}
    (copy / "manifest.json").write_text(json.dumps(manifest))
    for ran in (generate(copy), run("export", copy, "-o", tmp_path / "again")):
        assert "manifest.json cannot be read" in ran.err


def places(node, path=()):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield (*path, key)
        yield from places(value, (*path, key))


ODD = [None, True, -1, 0, 1, 3, 1000, 1 << 22, 1 << 70, 0.5, "", "..", "fp16", "int8", [], [-1], [1 << 70], {}]


@pytest.fixture(scope="module")
def scratch(bundle, tmp_path_factory):
    return shutil.copytree(bundle("t5"), tmp_path_factory.mktemp("fuzz") / "bundle")


@given(st.data())
def test_any_manifest_gives_output_or_a_message(bundle, scratch, data):
    node = manifest = json.loads((bundle("t5") / "manifest.json").read_text())
    *parents, key = data.draw(st.sampled_from(list(places(manifest))))
    for parent in parents:
        node = node[parent]
    node[key] = data.draw(st.sampled_from(ODD))
    (scratch / "manifest.json").write_text(json.dumps(manifest))
    ran = run("generate", scratch, *FAST, "--max-new-tokens", 3, "--max-cache-bytes", 1 << 24, stdin=b"ban tor\n")
    assert ran.out.count("\n") == 1 if ran.status == 0 else "seqdraft: " in ran.err


def test_an_edited_list_of_graphs_is_damage(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["graphs"]["encoder.cpu.onnx"]["inputs"][0] = "renamed"
    (copy / "manifest.json").write_text(json.dumps(manifest))
    ran = run("generate", copy, *FAST, stdin=b"ban tor\n")
    assert ran.status != 0
    assert "list of graphs" in ran.err
