import sys
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from seqdraft import SeqdraftError, extras


@pytest.mark.parametrize(
    ("installer", "command"),
    [
        ("pip", """'/my env/python' -m pip install "seqdraft[audio]\""""),
        ("uv", """uv pip install --python '/my env/python' "seqdraft[audio]\""""),
        (None, f"""'/my env/python' -m pip install -e "{Path(extras.__file__).parent.parent}[audio]\""""),
    ],
)
def test_the_advice_suits_the_way_that_seqdraft_was_installed(tmp_path, monkeypatch, installer, command):
    (tmp_path / "INSTALLER").write_text(f"{installer}\n")
    monkeypatch.setattr(extras, "distributions", lambda name: [PathDistribution(tmp_path)] * bool(installer))
    monkeypatch.setattr(sys, "executable", "/my env/python")
    with pytest.raises(SeqdraftError) as caught:
        extras.require("audio", "Reading it", "no_such_module")
    assert str(caught.value).replace('"/my env/python"', "'/my env/python'").endswith(f"Run: {command}")
