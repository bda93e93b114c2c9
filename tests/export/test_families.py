"""Each family gives transformers' tokens and text, in the languages asked for."""

import pytest
import torch
import transformers

from seqdraft import Generator, InputError, OptionError, export_bundle
from seqdraft.bundle.drafters import KINDS
from tests import drafters, tiny, tiny_families
from tests.export.checks import logprobs

TEXTS = tiny.sentences(8, longest=8)
ONE_LANGUAGE = ["marian", "marian-separate", "pegasus", "t5-spiece", "byt5", "umt5", "t5gemma", "t5gemma-uneven"]


def assert_generates(generator, folder, expected, texts=TEXTS, **options):
    assert len({tuple(ids) for ids in expected}) > 4, "the random model's outputs should vary"
    assert len({token for ids in expected for token in ids}) > 10
    for drafter in ("none", *generator.drafters):
        results = generator.generate(texts, drafter=drafter, block_size=4, max_new_tokens=16, **options)
        assert tiny.ids(results) == expected, drafter
    tokenizer = tiny.load(str(folder))[1]
    assert [result.text for result in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("name", ONE_LANGUAGE)
def test_greedy_output(name, family, translator):
    assert_generates(translator(name), family(name), tiny.oracle(family(name), TEXTS, max_new_tokens=16))


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("mbart", "fr_XX", "de_DE"),
        ("mbart50", "sl_SI", "de_DE"),
        ("m2m100", "zu", "de"),
        ("nllb", "fra_Latn", "deu_Latn"),
        ("nllb-legacy", "fra_Latn", "deu_Latn"),
    ],
)
def test_source_and_target_languages(name, source, target, family, translator):
    tokenizer = transformers.AutoTokenizer.from_pretrained(family(name), src_lang=source)
    setting, token = tiny_families.TARGETS[name]
    sources, chosen = tokenizer(TEXTS).input_ids, {setting: tokenizer.convert_tokens_to_ids(token)}
    expected = tiny.oracle(family(name), sources, max_new_tokens=16, **chosen)
    assert_generates(translator(name), family(name), expected, src_lang=source, tgt_lang=target)
    assert tiny.ids(translator(name).generate(sources, max_new_tokens=16, **chosen)) == expected


def test_marian_takes_its_target_language_as_an_option_or_in_the_text(family, translator):
    folder, generator = family("marian-multilingual"), translator("marian-multilingual")
    expected = tiny.oracle(folder, TEXTS, ">>spa<< ", max_new_tokens=16)
    assert expected != tiny.oracle(folder, TEXTS, ">>fra<< ", max_new_tokens=16)
    assert_generates(generator, folder, expected, tgt_lang="spa")
    assert_generates(generator, folder, expected, [f">>spa<< {text}" for text in TEXTS])
    for source in (">>fra<< ban", [5, 6, 0]):
        with pytest.raises(OptionError, match="tgt_lang cannot be combined"):
            generator.generate(source, tgt_lang="spa")
    with pytest.raises(OptionError, match="src_lang applies only"):
        generator.generate("ban", src_lang="fra", tgt_lang="spa")


@pytest.mark.parametrize("name", ["marian-multilingual", "mbart", "mbart50", "m2m100", "nllb"])
def test_a_multilingual_model_needs_a_target_language(name, family, translator):
    generator = translator(name)
    with pytest.raises(OptionError, match=r"multilingual.*tgt_lang"):
        generator.generate("ban den")
    with pytest.raises(OptionError, match="tgt_lang='german' is not a language"):
        generator.generate("ban den", tgt_lang="german")
    result = generator.generate("ban den", tgt_lang="auto", max_new_tokens=8)
    assert [result.token_ids] == tiny.oracle(family(name), ["ban den"], max_new_tokens=8)


@pytest.mark.parametrize("name", ["mbart", "nllb"])
def test_a_configured_target_language_is_enough(name, tmp_path):
    folder = tiny_families.save(tmp_path, name)
    with Generator(folder, "cpu", threads=1) as generator:
        results = generator.generate(TEXTS[:3], max_new_tokens=8)
    assert tiny.ids(results) == tiny.oracle(folder, TEXTS[:3], max_new_tokens=8)


@pytest.mark.parametrize("name", ["marian", "marian-separate"])
def test_the_input_drafter_spells_the_source_in_the_target_vocabulary(name, family, translator):
    generator, tokenizer = translator(name), tiny.load(str(family(name)))[1]
    text = " ".join(tiny.WORDS[:5])
    copy = tokenizer(text_target=text).input_ids
    assert copy != tokenizer(text).input_ids
    seen = []

    class Spy:
        def draft(self, rows, block_size):
            seen.extend(row.guide for row in rows)
            return [[] for _ in rows]

    generator.generate(text, drafter=Spy(), block_size=4, max_new_tokens=4)
    assert list(seen[0]) == copy


@pytest.mark.parametrize("name", ["marian", "mbart50", "m2m100", "pegasus", "umt5", "t5gemma", "t5gemma-uneven"])
def test_log_probabilities_match_to_the_last_position(name, family, translator):
    """Tokens alone would hide a small error in a table of positions."""
    model, generator = tiny.load(str(family(name)))[0], translator(name)
    rng, end = torch.Generator().manual_seed(0), model.config.eos_token_id
    source, target = ([*torch.randint(5, 50, (size,), generator=rng).tolist(), end] for size in (63, 40))
    expected = logprobs(model, source, target)
    assert generator.score(source, target, tgt_lang="auto").logprobs == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", ["marian", "byt5"])
def test_half_a_surrogate_pair_is_an_input_error(name, translator):
    with pytest.raises(InputError, match="not valid Unicode"):
        translator(name).generate("ban \ud83d")


@pytest.mark.parametrize("name", ["umt5", "t5gemma", "t5gemma-uneven"])
def test_beams_and_trained_drafters_with_each_layers_own_positions(name, family, tmp_path):
    """The outputs are several times as long as T5Gemma's windows."""
    folder = family(name)
    bundle = export_bundle(folder, tmp_path, max_source=64, max_output=24, max_block=8)
    for kind in KINDS:
        drafters.train(bundle, kind, sources=drafters.SOURCES[:40], steps=10)
    with Generator(bundle, "cpu", threads=1) as generator:
        assert {"twin", *KINDS} <= set(generator.drafters)
        assert_generates(generator, folder, tiny.oracle(folder, TEXTS, max_new_tokens=16))
        beams = {"num_beams": 3, "max_new_tokens": 16}
        assert tiny.ids(generator.generate(TEXTS, **beams)) == tiny.oracle(folder, TEXTS, **beams)


@pytest.mark.parametrize(("precision", "error"), [("fp16", 0.03), ("int8", 0.15)])
@pytest.mark.parametrize("name", ["umt5", "t5gemma", "t5gemma-uneven"])
def test_lower_precisions_stay_close(name, precision, error, family):
    source, target = list(range(10, 30)), [*range(40, 20, -1), 1]
    with Generator(family(name), "cpu", precision, 1) as generator:
        ours = torch.tensor(generator.score(source, target).logprobs)
    theirs = torch.tensor(logprobs(tiny.load(str(family(name)))[0], source, target))
    assert (ours - theirs).abs().mean() < error * theirs.std()
