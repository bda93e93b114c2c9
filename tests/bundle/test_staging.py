"""Replacing a bundle loses nothing, even after a writer was killed."""

import json
import shutil

import pytest

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.staging import sibling, staged_folder


def test_a_users_own_files_survive_exporting_again(bundle, checkpoint, tmp_path):
    output = shutil.copytree(bundle("t5"), tmp_path / "bundle")
    kept = [output / "notes" / "todo.txt", output / "drafters" / "ar-backup" / "config.json"]
    for file in kept:
        file.parent.mkdir(parents=True)
        file.write_text("keep me")
    export_bundle(checkpoint("t5"), output, precision="int8")
    assert [file.read_text() for file in kept] == ["keep me"] * 2
    assert {file.name for file in output.iterdir()} - set(Bundle.open(output).manifest.files) == {
        "README.md",
        "manifest.json",
        "notes",
        "drafters",
    }


def test_what_a_killed_writer_left_is_restored_or_removed(tmp_path):
    destination = tmp_path / "bundle"
    for purpose in ("old", "partial"):
        (left := sibling(destination, purpose)).mkdir()
        (left / purpose).touch()
    with pytest.raises(KeyboardInterrupt), staged_folder(destination):
        raise KeyboardInterrupt
    assert [path.relative_to(tmp_path).as_posix() for path in sorted(tmp_path.rglob("*"))] == ["bundle", "bundle/old"]


def test_an_edited_architecture_is_damage(bundle, tmp_path):
    manifest = shutil.copytree(bundle("t5"), tmp_path / "bundle") / "manifest.json"
    fields = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(fields, sort_keys=True))
    Generator(manifest.parent).close()
    fields["architecture"]["decoder"]["layers"] = 1
    manifest.write_text(json.dumps(fields))
    with pytest.raises(SeqdraftError, match="damaged: the architecture"):
        Generator(manifest.parent)
