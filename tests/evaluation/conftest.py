import pytest

from seqdraft.cli import main
from tests import tiny


@pytest.fixture
def inputs(tmp_path):
    """Five sentences, on lines 1, 2, 4, 5 and 6."""
    texts = tiny.sentences(5)
    path = tmp_path / "input.txt"
    path.write_text("\n".join([*texts[:2], "", *texts[2:]]) + "\n")
    return path


@pytest.fixture
def run(capsys):
    """Run a command in this process. -> its standard output, and its error message or None"""

    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), "--device", "cpu", "--threads", "1"])
        return capsys.readouterr().out, ended.value.code or None

    return call
