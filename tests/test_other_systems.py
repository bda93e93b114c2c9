import pytest

from scripts.build_wheels import SYSTEMS
from seqdraft.engines.fused.cpu import build


@pytest.mark.parametrize(("system", "magic"), [("windows-x86_64", b"\x64\x86"), ("macos-arm64", b"\xcf\xfa\xed\xfe")])
def test_the_kernels_cross_compile(tmp_path, system, magic):
    """Linking is left to scripts/build_wheels.py, since Zig first takes minutes to build that system's C runtime."""
    target = SYSTEMS[system].target
    build.compile_kernels(tmp_path / "kernels", target, None)
    starts = [file.read_bytes()[: len(magic)] for file in tmp_path.glob("*.o")]
    assert starts == [magic] * (len(build.SHARED) + len(build.SETS[target.partition("-")[0]]))
