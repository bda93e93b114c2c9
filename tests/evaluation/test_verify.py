"""verify passes what is right, and catches what is wrong."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

from seqdraft import Generator, export_bundle
from seqdraft.bundle.folder import checksum
from tests import tiny

TEXTS = tiny.sentences(5)
SHORT = ("--max-new-tokens", 10, "--drafter", "input")


def exported(model, tokenizer, folder, **options):
    model.save_pretrained(folder / "checkpoint")
    tokenizer.save_pretrained(folder / "checkpoint")
    return export_bundle(folder / "checkpoint", folder / "bundle", max_source=64, max_output=16, **options)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def tampering(change):
    """A generator that puts `change(token_ids)` in place of each output that the input drafter gives."""

    class Tampering(Generator):
        def generate(self, texts, **options):
            results = super().generate(texts, **options)
            if options["drafter"] != "input":
                return results
            return [replace(result, token_ids=change(result.token_ids)) for result in results]

    return Tampering


def overriding(**fixed):
    """A generator that uses these options, whatever it is asked for."""

    class Overriding(Generator):
        def generate(self, texts, **options):
            return super().generate(texts, **options | fixed)

    return Overriding


class Trusting(Generator):
    """As a broken loop would, it keeps drafted tokens that the verifier would not have chosen."""

    def generate(self, texts, **options):
        return super().generate(texts, **options, **({} if options["drafter"] == "none" else {"accept_min_block": 2}))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A checkpoint that none of the bundles came from."""
    return tiny.save(tmp_path_factory.mktemp("other"), "t5-gated", seed=5)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """`tied(token)` is a bundle in which a second token has that one's embedding, and that second token.

    The two have the same logit, and the same effect on all that follows.
    """

    @cache
    def export(token):
        model, tokenizer = tiny.build("t5")
        model.shared.weight.data[tokenizer.bos_token_id] = model.shared.weight.data[token]
        return exported(model, tokenizer, tmp_path_factory.mktemp("tied")), tokenizer.bos_token_id

    return export


@pytest.fixture
def trusting(factories):
    factories["generator"] = Trusting


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_sound_bundle_passes_with_every_drafter(name, run, bundle, generator, inputs):
    flags = ("--prefix", "ban ", "--truncate", 8, "--no-repeat-ngram-size", 2, "--max-length", 12)
    out, error = run("verify", bundle(name), "-i", inputs, *flags)
    assert error is None
    for drafter in ("greedy", "auto", "input, block 8", *generator(name).drafters):
        assert re.search(rf"^{drafter} +\S+ tokens/step  5 of 5 same as transformers$", out, re.M)


def test_without_a_file_it_uses_samples_up_to_the_bundles_capacity(run, bundle):
    out, error = run("verify", bundle("t5"), "--drafter", "input", "--limit", 2, "--min-new-tokens", 48)
    assert error is None
    assert "2 sample lines" in out


@pytest.mark.usefixtures("trusting")
def test_a_broken_loop_is_shown_with_its_line_tokens_and_margin(run, bundle, checkpoint, inputs):
    out, error = run("verify", bundle("t5"), "-i", inputs, *SHORT, "--block-size", 4)
    assert "fault" in error
    assert re.search(r"^greedy .* 5 of 5 same", out, re.M)

    model, tokenizer = tiny.load(str(checkpoint("t5")))
    source = tokenizer(TEXTS[2]).input_ids
    best = model(torch.tensor([source]), decoder_input_ids=torch.tensor([[0]])).logits[0, 0].detach().topk(2)
    shown = out[out.index("Line 4, output token 1: fault in input") :].split("\n\n")[0]
    assert re.search(rf"seqdraft wrote .* \({source[0]}\), transformers .* \({best.indices[0]}\)", shown)
    margin = float(re.search(r"top two logits is (\S+)", shown)[1])
    assert margin == pytest.approx(float(best.values[0] - best.values[1]), rel=0.01)


def test_an_ignored_setting_is_a_fault(run, bundle, inputs, factories):
    factories["generator"] = overriding(no_repeat_ngram_size=0)
    out, error = run("verify", bundle("t5"), "-i", inputs, *SHORT, "--no-repeat-ngram-size", 1)
    assert "fault" in error
    assert "the generation settings do not allow that token here" in out


@pytest.mark.parametrize(
    ("change", "shown"),
    [(lambda ids: ids[:-1], "seqdraft wrote nothing more"), (lambda ids: [*ids, 9], "transformers nothing more")],
)
def test_a_wrong_length_is_a_fault(change, shown, run, bundle, inputs, factories):
    factories["generator"] = tampering(change)
    out, error = run("verify", bundle("t5"), "-i", inputs, *SHORT, "--limit", 1)
    assert "1 fault" in error
    assert shown in out


@pytest.mark.parametrize("later_fault", [False, True])
def test_a_tie_passes_but_hides_no_later_fault(later_fault, run, checkpoint, inputs, tied, factories):
    first = tiny.oracle(checkpoint("t5"), TEXTS[:1], max_new_tokens=10)[0][0]
    path, double = tied(first)
    factories["generator"] = tampering(lambda ids: [first + double - ids[0], *ids[1:-1], 2 if later_fault else ids[-1]])
    out, error = run("verify", path, "-i", inputs, *SHORT, "--limit", 1)
    if later_fault:
        assert "1 fault" in error
        assert not re.search("output token 1:", out)
    else:
        assert error is None
        assert "Line 1, output token 1: tie in input" in out


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_the_checkpoints_beams_are_checked(name, run, inputs, tmp_path, factories):
    model, tokenizer = tiny.build(name)
    model.generation_config.update(num_beams=3, length_penalty=2.0, no_repeat_ngram_size=2)
    path = exported(model, tokenizer, tmp_path)
    out, error = run("verify", path, "-i", inputs, *SHORT)
    assert error is None
    for row in ("beam 3", "input, block 8"):
        assert re.search(rf"^{row} +\S+ tokens/step  5 of 5 same as transformers$", out, re.M)
    assert re.search(
        "^greedy .* 2 of 2 same", run("verify", path, "-i", inputs, *SHORT, "--limit", 2, "--num-beams", 1)[0], re.M
    )

    factories["generator"] = overriding(num_beams=1)
    out, error = run("verify", path, "-i", inputs, *SHORT)
    assert "fault" in error
    assert "in transformers' search it lost by" in out
    assert "tie" not in out, out


def test_a_tie_between_beams_passes_and_so_does_int8s_rounding(run, checkpoint, bundle, inputs, other, tied, factories):
    beams = ("-i", inputs, *SHORT, "--num-beams", 3)
    assert run("verify", bundle("t5", "int8"), *beams)[1] is None
    assert "fault" in run("verify", bundle("t5", "int8"), *beams, "--checkpoint", other)[1]
    first = tiny.oracle(checkpoint("t5"), TEXTS[:1], max_new_tokens=10, num_beams=3)[0][0]
    path, double = tied(first)
    factories["generator"] = tampering(lambda ids: [{first: double, double: first}.get(token, token) for token in ids])
    out, error = run("verify", path, *beams, "--limit", 1)
    assert error is None
    assert "tie in" in out


def test_a_moved_checkpoint_is_asked_for_and_another_model_fails(run, inputs, tmp_path):
    path = exported(*tiny.build("t5"), tmp_path)
    moved = (tmp_path / "checkpoint").rename(tmp_path / "moved")
    arguments = ("verify", path, "-i", inputs, *SHORT, "--limit", 2)
    assert "--checkpoint" in run(*arguments)[1]
    assert run(*arguments, "--checkpoint", moved)[1] is None
    assert "fault" in run(*arguments, "--checkpoint", tiny.save(tmp_path / "other", "t5", seed=5))[1]


def test_a_different_tokenizer_is_a_fault(run, bundle, checkpoint, inputs, tmp_path):
    other = shutil.copytree(checkpoint("t5"), tmp_path / "other")
    edit_json(other / "tokenizer.json", post_processor=None)
    out, error = run("verify", bundle("t5"), "-i", inputs, *SHORT, "--limit", 1, "--checkpoint", other)
    assert "1 fault" in error
    assert "seqdraft has [1], transformers []" in out


def test_int8_may_round_differently_from_fp32(run, bundle, tmp_path):
    (path := tmp_path / "many.txt").write_text("\n".join(tiny.sentences(12)))
    out, error = run("verify", bundle("t5", "int8"), "-i", path, "--max-new-tokens", 30, "--drafter", "input")
    assert error is None
    assert re.search(r"^greedy .* of 12 same as transformers, rounding: \d+$", out, re.M)
    assert re.search(r"^input, block 8 .* 12 of 12 same as greedy$", out, re.M)


def test_rounding_does_not_excuse_another_model(run, bundle, inputs, other):
    assert "fault" in run("verify", bundle("t5", "int8"), "-i", inputs, *SHORT, "--checkpoint", other)[1]


@pytest.mark.usefixtures("trusting")
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_below_fp32_a_drafter_must_give_the_bundles_own_greedy_output(precision, run, bundle, inputs):
    out, error = run("verify", bundle("t5", precision), "-i", inputs, *SHORT, "--limit", 2, "--block-size", 4)
    assert "fault" in error
    assert re.search(r"^input .* 0 of 2 same as greedy, fault: 2$", out, re.M)


@pytest.mark.parametrize("gain", [1, 1000])
def test_fp16_gets_the_range_check(gain, run, inputs, tmp_path):
    model, tokenizer = tiny.build("t5")
    attention = model.encoder.block[1].layer[0].SelfAttention
    attention.q.weight.data *= gain
    attention.k.weight.data *= gain
    out, error = run("verify", exported(model, tokenizer, tmp_path, precision="fp16"), "-i", inputs, *SHORT)
    assert (error is None) == (gain == 1)
    assert ("tensors fit" if gain == 1 else "fp16 range: fault in encoder.1") in out


def test_a_bundle_without_a_transformers_checkpoint_is_held_to_its_own_greedy(run, bundle, inputs, tmp_path, request):
    path = shutil.copytree(bundle("bart"), tmp_path / "bundle")
    architecture = json.loads((path / "manifest.json").read_text())["architecture"] | {"family": "fairseq"}
    edit_json(
        path / "manifest.json",
        architecture=architecture,
        architecture_sha256=checksum(architecture),
        origin={"model": "model.pt"},
    )
    out, error = run("verify", path, "-i", inputs, *SHORT)
    assert error is None
    assert "no transformers checkpoint" in out
    assert "same as transformers" not in out

    request.getfixturevalue("trusting")
    out, error = run("verify", path, "-i", inputs, *SHORT)
    assert "fault" in error
    assert "apart" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--do-sample"], "--do-sample"),
        (["--accept-top", 2], "--accept-top"),
        (["--drafter", "imput"], "no drafter"),
        (["--prefix", "ban " * 62], "Line 1 of"),
    ],
)
def test_what_cannot_be_checked_is_refused(flags, message, run, bundle, inputs):
    out, error = run("verify", bundle("t5"), "-i", inputs, *flags)
    assert message in error
    assert not out
