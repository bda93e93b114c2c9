"""The super-resolution script from end to end, with far too little training to be any good."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

from seqdraft import SeqdraftError
from tests import tiny

TINY = "--model-steps 6 --sources 10 --frozen-steps 2 --tuned-steps 2 --rounds 1 --across 1 --block-sizes 4"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/experiments")
    monkeypatch.setenv("SEQDRAFT_CACHE", "")  # the script sets it, and so it is put back
    threads = torch.get_num_threads()
    yield importlib.import_module
    torch.set_num_threads(threads)


@pytest.fixture
def images(tmp_path):
    for part, pitch in (("train", 7), ("test", 9)):
        (tmp_path / part).mkdir()
        waves = 128 + 100 * np.outer(np.sin(np.arange(128) / pitch), np.cos(np.arange(140) / 5))
        Image.fromarray(waves.astype(np.uint8)).save(tmp_path / part / "waves.png")
    return tmp_path


def test_the_table_holds_what_the_checkpoints_write_and_nothing_is_trained_twice(script, images, capsys):
    main, pixels, work = script("super_resolution").main, script("pixel_images"), images / "work"
    arguments = [str(work), "--images", str(images), *TINY.split()]
    main([*arguments, "--train-only"])
    written = {path: path.stat().st_mtime_ns for path in work.rglob("*.safetensors")}
    assert capsys.readouterr().out == ""
    main(arguments)
    assert {path: path.stat().st_mtime_ns for path in work.rglob("*.safetensors")} == written

    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    square = pixels.textured_square(np.asarray(Image.open(images / "test/waves.png")), 1)
    small = square.reshape(6, 4, 6, 4).mean((1, 3)).round().astype(int)
    expected = {"nearest neighbour": np.kron(small[1:-1, 1:-1], np.ones((4, 4)))}
    for name, pattern in (("frozen", "model-*"), ("fine-tuned", "tuned-*/checkpoint")):
        expected[f"{name} model, greedy"] = np.array(tiny.oracle(next(work.glob(pattern)), [small.ravel().tolist()]))
    for name, output in expected.items():
        error = np.square(output.reshape(16, 16) - square[4:-4, 4:-4]).mean()
        (row,) = (row for row in rows if row[:1] == [name])
        assert float(row[1]) == pytest.approx(10 * np.log10(255**2 / error), abs=0.02)
    decoding = {tuple(row[:3]): row[3:] for row in rows if len(row) == 9}
    for model in ("frozen", "fine-tuned"):
        assert decoding[model, "none", "exact"][1] == "1.00"
        exact, relaxed = (decoding[model, "repeat the last pixel", rule] for rule in ("exact", "distance 2"))
        assert float(exact[1]) < float(relaxed[1]) <= 5
        # Neighbouring levels can tie to within rounding.
        assert float(relaxed[-1][:-1]) < 98 < float(decoding[model, "blockwise", "exact"][-1][:-1])
    picture = np.asarray(Image.open(work / "super_resolution.png"))
    assert (picture[-128::8, -128::8] == square[4:-4, 4:-4]).all()


def test_an_interrupted_model_resumes_to_the_same_weights(script, images):
    model, pixels, draws = script("pixel_model"), script("pixel_images"), []
    tiles = pixels.Tiles(pixels.read_images(images, "train"))
    model.train(tiles, 3, 0, 1, images / "saved.pt", images / "whole", save_every=2)  # and leaves its state after two
    counted = SimpleNamespace(draw=lambda *given: draws.append(given) or tiles.draw(*given))
    model.train(counted, 3, 0, 1, images / "saved.pt", images / "resumed", save_every=2)
    assert len(draws) == 1
    np.testing.assert_equal(*(load_file(images / name / "model.safetensors") for name in ("whole", "resumed")))


def test_tiles_of_the_shipped_images_line_up_and_are_not_flat(script):
    pixels = script("pixel_images")
    squares = np.stack([pixels.textured_square(image, 4) for image in pixels.read_images(None, "test")])
    tiles = pixels.tiled(pixels.inner(squares))
    assert (pixels.joined(tiles, 4) == pixels.inner(squares)).all()
    assert np.quantile(tiles.std(1), 0.25) > 4
    drawn = pixels.Tiles(pixels.read_images(None, "train")).draw(20, np.random.default_rng(0))
    for sources, targets in ((pixels.sources_of(squares), tiles), drawn):
        assert (pixels.shrunk(targets.reshape(-1, 16, 16)) == sources.reshape(-1, 6, 6)[:, 1:-1, 1:-1]).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "has no images"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "Cannot read"),
        (lambda path: Image.new("RGB", (500, 20)).save(path), "under 128 pixels"),
        (lambda path: path.write_bytes((path.parents[1] / "train/waves.png").read_bytes()), "among the training"),
    ],
)
def test_bad_images_are_refused_before_any_work(script, images, spoil, message):
    spoil(images / "test/waves.png")
    with pytest.raises(SeqdraftError, match=message):
        script("super_resolution").main([str(images / "work"), "--images", str(images)])
    assert not (images / "work").exists()
