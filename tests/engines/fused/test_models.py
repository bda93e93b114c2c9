"""Whole models on the kernels: transformers' scores, and the same bits in any block, tree, batch or beam."""

import copy

import numpy as np
import pytest

from seqdraft import Generator, SeqdraftError, export_bundle, id_tokenizer
from seqdraft.bundle.drafters import KINDS
from seqdraft.engines.fused.cuda.probe.invariance import every_tile
from seqdraft.engines.fused.cuda.probe.running import run_once
from seqdraft.engines.fused.cuda.probe.trials import Trial, make_case
from seqdraft.generator import session_of
from tests import tiny
from tests.engines.fused import models

TOLERANCES = {"fp16": 5e-3, "bf16": 4e-2}


def check(name, precision, generator, sources, tokens, searches):
    recorder = models.Recorder(generator)

    def run(**options):
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "num_beams": 1, "drafter": "none"} | options
        return generator.generate(sources, **options)

    outputs = tiny.ids(run(batch_size=1))
    assert len({token for output in outputs for token in output}) > 4
    for source, output in zip(sources, outputs, strict=True):
        expected = models.oracle(name, source, output)
        assert np.linalg.norm(recorder.along(source, output) - expected) < TOLERANCES[precision] * np.linalg.norm(
            expected
        )
    trees = models.Interleaved(dict(zip(map(tuple, sources), outputs, strict=True)))
    for options in searches:
        repeated, drafted = recorder.repeated, "block_size" in options
        results = run(**options, **({"drafter": trees} if drafted else {}))
        assert "num_beams" in options or tiny.ids(results) == outputs
        assert not drafted or max(result.steps for result in results) < tokens
        assert recorder.repeated - repeated > len(sources)
    assert recorder.changed == 0


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", models.FAMILIES)
def test_families(name, precision, fused_bundle, on_kernels):
    searches = [{}, {"block_size": 6, "batch_size": 1}, {"num_beams": 3, "max_new_tokens": 4, "min_new_tokens": 4}]
    with on_kernels(fused_bundle(name, precision), poisoned=True) as generator:
        check(name, precision, generator, models.sources(5, 19), 7, searches)


@pytest.mark.parametrize("name", ["flan-t5", "m2m100"])
def test_long_sources_and_outputs(name, fused_bundle, on_kernels):
    """A source of two segments beside a short one, and more keys than a block's warps take in one turn."""
    with on_kernels(fused_bundle(name), poisoned=True) as generator:
        check(name, "fp16", generator, models.sources(290, 3), 70, [{"block_size": 32}])


@pytest.mark.parametrize("name", ["wide", "flan-t5", "bart"])
def test_every_tile_gives_the_same_bits(name, fused_bundle, on_kernels):
    """The wide model has several rounds in each slice of its inputs, and the others have gates and biases."""
    with on_kernels(fused_bundle(name)) as generator:
        engine, bundle = session_of(generator).engine, session_of(generator).bundle
        for role in ("encoder", "verify"):
            graph = session_of(generator).batch.graphs[role]
            case = make_case(engine.network(graph), bundle.manifest.capacity, graph, Trial("", 2, 9, 5))
            assert list(every_tile(engine, case, run_once(engine, case))) == []
        if name == "wide":
            recorder, (source,) = models.Recorder(generator), models.sources(7)
            output = generator.generate(source, drafter="none", max_new_tokens=2).token_ids
            np.testing.assert_allclose(recorder.along(source, output), models.oracle(name, source, output), atol=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_trained_drafters_change_no_bit_and_draft_as_their_graphs_do(kind, drafted_bundle, on_kernels):
    sources, options = models.sources(3, 9, 14), {"max_new_tokens": 10, "trace": True}
    with on_kernels(drafted_bundle()) as generator:
        recorder = models.Recorder(generator)
        plain = generator.generate(sources, drafter="none", **options)
        chains, trees = (generator.generate(sources, drafter=kind, block_size=size, **options) for size in (3, 12))
    with on_kernels(drafted_bundle(), "cuda-onnx") as generator:
        by_graphs = generator.generate(sources, drafter=kind, block_size=3, **options)
    assert tiny.ids(chains) == tiny.ids(trees) == tiny.ids(plain)
    assert recorder.changed == 0
    assert [result.trace for result in chains] == [result.trace for result in by_graphs]
    assert any(step.rejected for result in chains for step in result.trace)
    assert sum(result.steps for result in trees) < sum(result.steps for result in plain)


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.4, "logprobs": True},
        {"num_beams": 3, "repetition_penalty": 1.2, "bad_words_ids": [[7], [9]], "logprobs": True},
        {"do_sample": True, "top_k": 20, "seed": 3},
    ],
    ids=["rules", "beams", "sampling"],
)
def test_searches_give_what_the_cpu_gives(options, fused_bundle, on_kernels):
    sources, options = models.sources(4, 11), options | {"max_new_tokens": 6}
    with Generator(fused_bundle("t5", "fp32"), "cpu", threads=1) as generator:
        expected = generator.generate(sources, **options)
    with on_kernels(fused_bundle("t5")) as generator:
        results = generator.generate(sources, **options)
    assert tiny.ids(results) == tiny.ids(expected)
    for result, wanted in zip(results, expected, strict=True):
        assert result.logprobs == pytest.approx(wanted.logprobs, abs=0.02)


def test_an_overflow_is_an_error(tmp_path, on_kernels):
    model = copy.deepcopy(models.build("t5"))
    model.decoder.final_layer_norm.weight.data *= 1e7
    path = export_bundle(model, tmp_path, precision="fp16", tokenizer=id_tokenizer(models.VOCABULARY))
    with on_kernels(path) as generator, pytest.raises(SeqdraftError, match="not finite"):
        generator.generate(models.sources(5), max_new_tokens=3)
