"""Imports point one way, and generating needs none of the heavy libraries."""

import ast
import subprocess
import sys
from collections import defaultdict
from pathlib import Path


def test_imports_keep_the_contracts_in_pyproject():
    """In a process of its own, since the linter disables every logger that exists."""
    program = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in (Path(__file__).parents[1] / "seqdraft").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(path.name)
    assert "Generator" in files
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


def test_exporting_needs_no_torch_and_opening_what_was_exported_imports_no_heavy_library(checkpoint):
    program = (
        "import seqdraft, seqdraft.cli; seqdraft.cli.application();"
        "assert seqdraft.Generator(sys.argv[1]).generate('ban ten', max_new_tokens=4).token_ids;"
        "print(*filter(sys.modules.get, ['torch', 'transformers', 'ray', 'ctranslate2', 'matplotlib']))"
    )
    for start, imported in (("sys.modules['torch'] = None", "transformers"), ("pass", "")):
        command = [sys.executable, "-c", f"import sys; {start}; {program}", checkpoint("marian")]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert (done.stdout.strip(), done.stderr) == (imported, "")
