import json
import shutil

import onnx
import pytest
import torch

from seqdraft import Generator, SeqdraftError, export_bundle
from seqdraft.bundle.drafters import portable_graphs
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import ALTERNATIVES
from seqdraft.engines.tensorrt.build import build_engines
from tests import tiny
from tests.engines.rules import breaches
from tests.export.readers.fairseq import block, saving
from tests.watching import spied

TEXTS, LIMIT = tiny.sentences(6, seed=3), 16
SIZES = {"max_source": 32, "max_output": 24, "max_block": 8}


def expected():
    return [saving.oracle("transformer", text, LIMIT) for text in TEXTS]


def export(folder, state, **options):
    drafter = block.save(folder / "drafter.pt", state)
    return export_bundle(saving.save(folder), folder / "bundle", drafters=[drafter], **SIZES | options)


def taught_weights():
    return block.teach(block.weights(), map(saving.source_ids, TEXTS), expected())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return export(tmp_path_factory.mktemp("pair"), taught_weights())


@pytest.mark.parametrize(("copies", "block_size"), [(True, 8), (False, 3)])
def test_drafts_match_the_reference(tmp_path, copies, block_size):
    state, seen = block.weights(copies), []

    def spy(draft, rows, size):
        drafts = draft(rows, size)
        seen.extend((row.source, row.output, made) for row, made in zip(rows, drafts, strict=True))
        return drafts

    with Generator(export(tmp_path, state), "cpu", threads=1) as generator:
        drafter = spied(generator, "nar", spy)
        results = generator.generate(TEXTS, drafter=drafter, block_size=block_size, batch_size=4, max_new_tokens=LIMIT)
    assert tiny.ids(results) == expected()
    assert len({tuple(made.tokens) for *_, made in seen}) > 10
    for source, output, made in seen:
        chances, depths = block.probabilities(state, source, output), {-1: -1}
        for node, (parent, token) in enumerate(zip(made.tree(), made.tokens, strict=True)):
            depth = depths[node] = depths[parent] + 1
            assert token in chances[depth].topk(ALTERNATIVES).indices
            assert made.confidence[node] == pytest.approx(chances[depth, token].item(), abs=1e-4)
        assert made.tokens[0] == chances[0].argmax() if made.tokens else len(output) == LIMIT - 1


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_right_drafts_save_steps_and_wrong_ones_change_nothing(pair, precision):
    with Generator(pair, "cpu", precision, threads=1) as generator:
        plain = generator.generate(TEXTS, drafter="none", max_new_tokens=LIMIT)
        drafted = generator.generate(TEXTS, drafter="nar", block_size=6, max_new_tokens=LIMIT)
        assert tiny.ids(drafted) == tiny.ids(plain) == tiny.ids(generator.generate(TEXTS, max_new_tokens=LIMIT))
    steps, tokens = sum(result.steps for result in drafted), sum(len(result.token_ids) for result in drafted)
    assert tokens / 7 + len(TEXTS) < steps < tokens - 2 * len(TEXTS)


def test_outputs_may_pass_the_drafters_positions_and_fill_the_cache(tmp_path):
    with Generator(export(tmp_path, taught_weights(), max_output=48, max_block=2), "cpu", threads=1) as generator:
        plain, drafted = (generator.generate(TEXTS[0], drafter=name, min_new_tokens=48) for name in ("none", "nar"))
    assert drafted.token_ids == plain.token_ids
    assert len(plain.token_ids) == 48


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: block.save(path, block.weights(), arch="transformer"), "not a SpecDec drafter"),
        (lambda path: block.save(path, block.weights(target=saving.SOURCE)), "same dictionaries"),
        (lambda path: block.save(path, block.weights(False), src_embedding_copy=True), "decoder.copy_attn.weight"),
        (lambda path: block.save(path, block.weights() | {"decoder.extra": torch.ones(1)}), "such as decoder.extra"),
        (lambda path: path.write_bytes(b"PK"), "cannot be read"),
        (lambda path: None, r"no file .*other\.pt"),
    ],
)
def test_a_wrong_drafter_is_named_and_the_bundle_kept(tmp_path, pair, make, message):
    make(tmp_path / "other.pt")
    before = sorted(pair.rglob("*"))
    with pytest.raises(SeqdraftError, match=message):
        export_bundle(pair, pair, drafters=[tmp_path / "other.pt"])
    assert sorted(pair.rglob("*")) == before


def test_a_config_for_another_model_is_refused(tmp_path, pair):
    folder = shutil.copytree(pair / "drafters/nar", tmp_path / "nar", ignore=shutil.ignore_patterns("files.json"))
    config = json.loads((folder / "config.json").read_text())
    config["architecture"]["decoder"]["heads"] = 3
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SeqdraftError, match="does not describe a SpecDec drafter"):
        export_bundle(pair, tmp_path / "bundle", drafters=[folder])


def test_the_graphs_compile_with_tensorrt(tmp_path, pair):
    pytest.importorskip("tensorrt_rtx")
    bundle = export_bundle(pair, tmp_path / "bundle", precision="fp16")
    graphs = [
        onnx.load(graph.path, load_external_data=False)
        for graph in portable_graphs(Bundle.open(bundle))
        if "nar" in graph.path.parts
    ]
    assert [list(breaches(graph)) for graph in graphs] == [[], []]
    engines = build_engines(bundle, max_batch=2)
    assert sum("nar" in str(engine.relative_to(bundle)) for engine in engines) == 2
    assert all(engine.stat().st_size for engine in engines)
