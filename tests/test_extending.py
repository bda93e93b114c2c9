"""The drafter and the family in CONTRIBUTING.md work, each with the one line that registers it."""

import json
import shutil

from seqdraft import Generator
from seqdraft.export.families import FAMILIES
from seqdraft.runtime.speculation.registry import KINDS, DrafterKind
from tests import tiny
from tests.test_docs import ROOT, examples

TEXTS = tiny.sentences(6)


def documented(name):
    namespace = {}
    for code, _ in examples((ROOT / "CONTRIBUTING.md").read_text("utf-8")):
        exec(code, namespace)
    return namespace[name]


def test_a_new_drafter(bundle, checkpoint, monkeypatch):
    monkeypatch.setitem(KINDS, "repeat", DrafterKind(documented("Repeat")))
    with Generator(bundle("t5"), "cpu", threads=1) as generator:
        results = generator.generate(TEXTS, drafter="repeat", block_size=2, trace=True, max_new_tokens=20)
        assert tiny.ids(generator.generate(TEXTS, max_new_tokens=20)) == tiny.ids(results)
    assert tiny.ids(results) == tiny.oracle(checkpoint("t5"), TEXTS, max_new_tokens=20)
    assert any(step.rejected for result in results for step in result.trace)


def test_a_new_family(checkpoint, generator, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("mbart"), tmp_path / "toy")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "toy"}))
    monkeypatch.setitem(FAMILIES, "toy", documented("read"))
    options = {"tgt_lang": "de_DE", "max_new_tokens": 12}
    with Generator(folder, "cpu", threads=1) as toy:
        assert tiny.ids(toy.generate(TEXTS, **options)) == tiny.ids(generator("mbart").generate(TEXTS, **options))
