"""The Python examples in the README and the docs work.

A page's ```python blocks run in order, in one namespace and an empty folder. A line `print(...)  # -> TEXT`
must print that text. A block that needs a GPU, a server or a large model is marked, on the line before it,
with `<!-- not run: the reason -->`, and is only checked for its syntax.
"""

import re
import textwrap
from pathlib import Path

import pytest

from seqdraft import Generator

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- not run: \w[^\n]*-->\s*)?^ *```py(?:thon)?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PRINTS = re.compile(r"print\((.*)\)  # -> (.*)")


def examples(text):
    """-> each block's code, at its own line numbers, and whether to run it"""
    return [
        ("\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]), not block[1])
        for block in BLOCK.finditer(text)
    ]


def run(text, name):
    def printed(expected, *values):
        assert " ".join(map(str, values)) == expected

    namespace = {"__name__": "__main__", "_printed": printed}
    try:
        for code, runs in examples(text):
            compiled = compile(PRINTS.sub(lambda line: f"_printed({line[2]!r}, {line[1]})", code), name, "exec")
            if runs:
                exec(compiled, namespace)
    finally:
        for value in namespace.values():
            if isinstance(value, Generator):
                value.close()


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page.read_text("utf-8"))]


@pytest.mark.real
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page.read_text("utf-8"), str(page))


def test_a_wrong_example_is_caught():
    assert ROOT / "docs/usage.md" in PAGES
    run(
        "```python\nx = 1\n```\n<!-- not run: it fails -->\n```python\n1 / 0\n```\n```python\nprint(x)  # -> 1\n```", ""
    )
    with pytest.raises(AssertionError):
        run("```python\nprint(1 + 1)  # -> 3\n```", "")
    with pytest.raises(SyntaxError):
        run("<!-- not run: it fails -->\n```python\n1 +\n```", "")
