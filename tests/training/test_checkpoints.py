"""A drafter's files: exporting them, refusing them, and compiling their graphs."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from seqdraft import Generator, OptionError, SeqdraftError, export_bundle
from seqdraft.bundle.drafters import KINDS
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.tensorrt.build import build_engines
from seqdraft.export.drafters import attach


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def edit_weights(folder, **changes):
    weights = load_file(folder / "model.safetensors") | {name.replace("_", "."): new for name, new in changes.items()}
    save_file({name: array for name, array in weights.items() if array is not None}, folder / "model.safetensors")


def cut(file):
    file.write_bytes(file.read_bytes()[:-20])


def test_a_drafter_for_another_verifier_is_refused(full, checkpoint, tmp_path):
    with pytest.raises(SeqdraftError, match="trained for another verifier"):
        export_bundle(checkpoint("mt5"), tmp_path / "other", drafters=[full / "drafters/ar"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("[1"), "config.json cannot be read"),
        (lambda folder: edit_config(folder, format=None), "describes something else"),
        (lambda folder: edit_config(folder, format_version=99), "Upgrade seqdraft"),
        (lambda folder: edit_config(folder, design="medusa"), "Upgrade seqdraft"),
        (lambda folder: edit_config(folder, heads=5), "do not agree"),
        (lambda folder: edit_config(folder, shortlist=[10**6]), "shortlist"),
        (lambda folder: edit_config(folder, layers=3), "has no weight decoder.2"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: cut(folder / "model.safetensors"), "cannot be read"),
        (lambda folder: edit_weights(folder, state_bias=np.zeros(3, "f")), r"state.bias has shape \(3,\)"),
        (lambda folder: edit_weights(folder, state_bias=np.full(32, np.nan, "f")), "not finite"),
        (lambda folder: edit_weights(folder, extra=np.zeros(3, "f")), "unexpected weight extra"),
    ],
)
def test_a_bad_checkpoint_leaves_the_bundle_as_it_was(full, copy, tmp_path, spoil, message):
    folder, bare = copy(full), shutil.ignore_patterns("*.onnx", "files.json")
    spoil(shutil.copytree(full / "drafters/ar", tmp_path / "checkpoint", ignore=bare))
    with pytest.raises(SeqdraftError, match=message):
        attach(Bundle.open(folder), tmp_path / "checkpoint")
    assert contents(folder) == contents(full)


def test_a_drafter_can_be_written_again_from_itself(full, copy):
    folder = copy(full)
    (folder / "drafters/nar/draft.onnx").unlink()
    export_bundle(folder, folder)
    assert contents(folder / "drafters") == contents(full / "drafters")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "draft.onnx", "source.onnx", "files.json"])
def test_a_damaged_drafter_fails_only_the_calls_that_use_it(full, copy, name):
    cut((folder := copy(full)) / "drafters/ar" / name)
    with Generator(folder, "cpu", threads=1) as generator:
        for drafter in ("ar", "auto"):
            with pytest.raises(SeqdraftError, match=f"is damaged: {name}"):
                generator.generate("ban", drafter=drafter)
        assert generator.generate("ban", drafter="nar", max_new_tokens=2).token_ids


def test_a_folder_copied_from_another_bundle_is_noticed(full, bundle, tmp_path):
    for name, precision, message in (("t5", "fp16", "written for another bundle"), ("mt5", "fp32", "another verifier")):
        folder = shutil.copytree(bundle(name, precision), tmp_path / name)
        shutil.copytree(full / "drafters", folder / "drafters")
        with Generator(folder, "cpu", threads=1) as generator, pytest.raises(SeqdraftError, match=message):
            generator.generate("ban", drafter="ar")


def test_a_missing_kind_says_how_to_train_it(generator):
    with pytest.raises(OptionError, match="seqdraft train BUNDLE --kind nar"):
        generator("t5").generate("ban", drafter="nar")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_graphs_compile_with_tensorrt(full, checkpoint, tmp_path, precision):
    pytest.importorskip("tensorrt_rtx")
    folders = [full / "drafters" / kind for kind in KINDS]
    engines = build_engines(export_bundle(checkpoint("t5"), tmp_path / "bundle", precision=precision, drafters=folders))
    expected = {f"drafters.{kind}.{graph}.engine" for kind in KINDS for graph in ("source", "draft")}
    assert expected < {engine.name for engine in engines if engine.stat().st_size}
