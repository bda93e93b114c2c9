import errno
import os
import sys
from pathlib import Path

import psutil
import pytest

from scripts.build_wheels import SYSTEMS
from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.engines.fused.cpu import build
from seqdraft.training import train_drafter
from tests import tiny


@pytest.mark.parametrize(("system", "magic"), [("windows-x86_64", b"\x64\x86"), ("macos-arm64", b"\xcf\xfa\xed\xfe")])
def test_the_kernels_cross_compile(tmp_path, system, magic):
    """Linking is left to scripts/build_wheels.py, since Zig first takes minutes to build that system's C runtime."""
    target = SYSTEMS[system].target
    build.compile_kernels(tmp_path / "kernels", target, None)
    starts = [file.read_bytes()[: len(magic)] for file in tmp_path.glob("*.o")]
    assert starts == [magic] * (len(build.SHARED) + len(build.SETS[target.partition("-")[0]]))


@pytest.fixture
def _as_on_windows(monkeypatch):
    """Windows renames no file that is open or mapped, and no folder that holds such a file."""

    def strict(rename):
        def checked(source, target):
            held = [each.path for each in (*psutil.Process().open_files(), *psutil.Process().memory_maps())]
            for path in (path for path in map(Path, held) if path.is_relative_to(source) or path == Path(target)):
                raise PermissionError(errno.EACCES, f"{path} is open")
            return rename(source, target)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, strict(getattr(os, name)))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads this process's mappings.")
@pytest.mark.usefixtures("_as_on_windows")
def test_nothing_of_ours_is_open_in_a_folder_that_is_replaced(checkpoint, tmp_path):
    bundle = export_bundle(checkpoint("t5"), tmp_path / "bundle", max_output=16)
    for _ in range(2):
        train_drafter(bundle, "ar", tiny.sentences(40), steps=1, device="cpu", threads=1)
    export_bundle(bundle, bundle, prefix="ban ")
    with Generator(bundle, "cpu", threads=1) as generator:
        assert generator.generate("kin", drafter="ar").text == generator.generate("kin", "ban ", "none").text
        with pytest.raises(SeqdraftError, match="close any program that has it open"):
            export_bundle(checkpoint("t5"), bundle)
    export_bundle(bundle, bundle, precision="int8")
