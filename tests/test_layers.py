"""Imports point one way, and generating needs none of the heavy libraries."""

import subprocess
import sys
from pathlib import Path

from importlinter.cli import lint_imports


def test_imports_keep_the_contracts_in_pyproject():
    assert lint_imports(config_filename=str(Path(__file__).parents[1] / "pyproject.toml"), no_cache=True) == 0


def test_exporting_and_generating_import_no_heavy_library(checkpoint):
    program = (
        "import sys, seqdraft, seqdraft.cli; seqdraft.cli.application();"
        "assert seqdraft.Generator(sys.argv[1]).generate('ban ten', max_new_tokens=4).token_ids;"
        "print(sorted({'torch', 'transformers', 'ray', 'ctranslate2', 'matplotlib'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", program, checkpoint("t5")], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
