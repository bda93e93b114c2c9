"""Imports point one way, and generating needs none of the heavy libraries."""

import ast
import subprocess
import sys
from pathlib import Path

import seqdraft

PACKAGE = Path(seqdraft.__file__).parent
# A part may import only itself and parts in later groups.
ORDER = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"serving", "training", "evaluation"},
    {"generator", "building"},
    {"exporting"},
    {"export", "runtime"},
    {"engines"},
    {"drafter_format"},
    {"bundle", "lines"},
    {"files"},
    {"errors"},
]
BACKENDS = {"onnxruntime", "onnx", "onnx_ir", "tensorrt", "tensorrt_rtx", "polygraphy", "cuda", "torch"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    rank = {part: index for index, group in enumerate(ORDER) for part in group}
    wrong = []
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(file):
            top, other, *_ = [*name.split("."), ""]
            if top == "seqdraft" and other != part and rank.get(other, rank["__init__"]) <= rank[part]:
                wrong.append((file.name, name))
    assert wrong == []


def test_the_runtime_names_no_backend():
    for file in (PACKAGE / "runtime").rglob("*.py"):
        for name in imports(file):
            assert name.split(".")[0] not in BACKENDS, file
            assert not name.startswith("seqdraft.engines.") or name.startswith("seqdraft.engines.base."), file


def test_exporting_and_generating_import_no_heavy_library(checkpoint):
    program = (
        "import sys, seqdraft, seqdraft.cli; seqdraft.cli.application();"
        "assert seqdraft.Generator(sys.argv[1]).generate('ban ten', max_new_tokens=4).token_ids;"
        "print(sorted({'torch', 'transformers', 'ray', 'ctranslate2', 'matplotlib'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", program, checkpoint("t5")], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
