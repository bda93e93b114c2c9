"""An open model gives its own text or a clear error, whatever happens to its files."""

import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.bundle.folder import Bundle
from seqdraft.engines.fused.cpu.packing import PackedWeights
from seqdraft.generator import session_of
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

TEXTS = tiny.sentences(3)
DEVICES = ["cpu", "cpu-onnx"]


@pytest.fixture(scope="module")
def with_drafter(tmp_path_factory):
    return export_bundle(Path(__file__).parents[1] / "fixtures/format-2/t5-ar", tmp_path_factory.mktemp("ar"))


@pytest.fixture
def live(with_drafter, tmp_path):
    return shutil.copytree(with_drafter, tmp_path / "live")


@pytest.fixture(scope="module")
def expected(with_drafter):
    with Generator(with_drafter, "cpu", threads=1) as generator:
        return outputs(generator)


def outputs(generator):
    """These calls need every graph that is opened lazily."""
    calls = [{"drafter": name} for name in ("none", "twin", "ar")] + [{"num_beams": 2}, {"no_repeat_ngram_size": 2}]
    return [tiny.ids(generator.generate(TEXTS, block_size=3, max_new_tokens=8, **options)) for options in calls]


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    (child := context.Process(target=lambda: answers.put(function()))).start()
    answer = answers.get(timeout=60)
    child.join()
    return answer


def zero_the_end(file):
    size = file.stat().st_size
    os.truncate(file, size - 64), os.truncate(file, size)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", ["deleted", "replaced", "touched", "copied over by itself"])
def test_the_model_outlives_its_files(change, device, live, with_drafter, bundle, expected):
    with Generator(live, device, threads=1) as generator:
        if change in ("deleted", "replaced"):
            shutil.rmtree(live)
        if change == "replaced":
            shutil.copytree(bundle("bart"), live)
        if change == "touched":
            (live / "weights.safetensors").touch()
        if change == "copied over by itself":
            shutil.copytree(with_drafter, live, dirs_exist_ok=True)
        assert in_a_fork(lambda: outputs(generator)) == expected
        assert in_a_fork(lambda: outputs(pickle.loads(pickle.dumps(generator)))) == expected
        assert outputs(generator) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["weights.safetensors", "cpu.safetensors", "drafters/ar/model.safetensors"])
@pytest.mark.parametrize("truncated", [False, True])
def test_weights_that_are_overwritten_in_place_are_never_used(name, truncated, device, live, expected):
    original, status = (live / name).read_bytes(), (live / name).stat()
    with Generator(live, device, threads=1) as generator:
        (live / name).write_bytes(b"" if truncated else original[:-4096] + bytes(4096))
        os.utime(live / name, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` can leave it
        if (device, name) == ("cpu-onnx", "weights.safetensors"):  # opening has copied all that its graphs read
            assert outputs(generator) == expected
        else:
            with pytest.raises(SeqdraftError, match=r"overwritten while|does not match its checksum"):
                outputs(generator)
        (live / name).write_bytes(original)
        assert outputs(generator) == expected


@pytest.mark.parametrize("device", DEVICES)
def test_small_files_may_be_overwritten(device, live, expected):
    with Generator(live, device, threads=1) as generator:
        for file in (*live.rglob("*.json"), *live.rglob("*.onnx")):
            file.write_bytes(b"")
        assert in_a_fork(lambda: outputs(generator)) == outputs(generator) == expected


def test_a_smaller_model_is_checked_and_outlives_its_files(live, with_drafter, tmp_path, expected):
    zero_the_end(shutil.copytree(live, tmp_path / "damaged") / "weights.safetensors")
    with Generator(with_drafter, "cpu", threads=1) as generator:
        with pytest.raises(SeqdraftError, match="does not match its checksum"):
            generator.generate(TEXTS, drafter=tmp_path / "damaged")
        generator.warmup(drafter=live)
        shutil.rmtree(live)
        assert tiny.ids(generator.generate(TEXTS, None, live, 3, num_beams=2, max_new_tokens=8)) == expected[3]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["weights.safetensors", "cpu.safetensors"])
def test_opening_notices_damaged_weights(name, device, live):
    zero_the_end(live / name)
    with pytest.raises(SeqdraftError, match=f"damaged: {name} does not match its checksum"):
        Generator(live, device, threads=1)


def test_damaged_weights_in_the_cache_are_exported_again(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQDRAFT_CACHE", str(tmp_path))
    with Generator(checkpoint("t5"), "cpu", "int8", threads=1) as generator:
        before, path = generator.generate(TEXTS), session_of(generator).bundle.path
    zero_the_end(path / "weights.safetensors")
    with Generator(checkpoint("t5"), "cpu", "int8", threads=1) as generator:
        assert tiny.ids(generator.generate(TEXTS)) == tiny.ids(before)
    Bundle.open(path).check_weights()


def test_a_forked_child_packs_no_weights_again(live, monkeypatch, expected):
    with Generator(live, "cpu", threads=2) as generator:
        outputs(generator)
        monkeypatch.delattr(PackedWeights, "_pack")
        assert in_a_fork(lambda: outputs(generator)) == expected


def test_closing_leaves_no_file_open(live, with_drafter):
    def open_files():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(live))]

    with Generator(live, "cpu", threads=1) as generator, Generator(with_drafter, "cpu", threads=1) as larger:
        larger.generate(TEXTS, drafter=live), larger.generate(TEXTS, drafter=generator)
        assert open_files()
    assert not open_files()


def test_onnx_runtime_takes_the_weights_into_memory_where_no_disk_has_room(live, monkeypatch, expected):
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    with Generator(live, "cpu-onnx", threads=1) as generator:
        shutil.rmtree(live)
        assert outputs(generator) == expected


def test_a_tool_that_takes_only_paths_gets_the_files_that_were_opened(live, with_drafter):
    folder = Bundle.open(live).folder
    with pytest.raises(SeqdraftError, match="changed while"), folder.on_disk() as path:
        (path / "verify.onnx").unlink()
    with folder.on_disk() as copy:
        for name in ("verify.onnx", "weights.safetensors"):
            assert (copy / name).read_bytes() == (with_drafter / name).read_bytes()
