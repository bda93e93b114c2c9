import shutil
from pathlib import Path

import pytest

from seqdraft import export_bundle
from tests.cli.running import FAST, run

RELEASED = Path(__file__).parents[1] / "fixtures/format-1/t5-fp32"


def test_a_stored_prefix_is_shown_and_used_unless_turned_off(bundle, tmp_path):
    stored = export_bundle(bundle("t5"), tmp_path / "stored", prefix="tur tor ")
    shown = " ".join(run("info", stored).out.split())
    assert all(fact in shown for fact in ('Prefix: "tur tor "', "Precision: fp32", "Model: t5", "sources of 64 tokens"))

    def output(model, *flags):
        return run("generate", model, *FAST, *flags, stdin=b"ban\nden bar\n").out

    assert output(stored) == output(bundle("t5"), "--prefix", "tur tor ") != output(bundle("t5"))
    assert output(stored, "--prefix", "") == output(bundle("t5"))
    (lines := tmp_path / "lines").write_text("ban\nden bar\n")
    assert "No faults" in run("verify", stored, *FAST, "-i", lines).out


@pytest.mark.parametrize("name", ["weights.safetensors", "cpu.safetensors", "drafters/ar/model.safetensors"])
def test_check_finds_one_flipped_bit(tmp_path, name):
    copy = shutil.copytree(RELEASED, tmp_path / "copy")
    ran = run("info", copy, "--check")
    assert (ran.status, "input, ar" in ran.out, "all match" in ran.out) == (0, True, True)
    data = bytearray((copy / name).read_bytes())
    data[-1] ^= 1
    (copy / name).write_bytes(data)
    assert run("info", copy).status == 0
    ran = run("info", copy, "--check")
    assert ran.status == 1
    assert f"{Path(name).name} does not match its checksum" in ran.err


def test_a_checkpoint_is_not_exported(checkpoint):
    ran = run("info", checkpoint("t5"))
    assert (ran.status, "not a bundle" in ran.err) == (1, True)
