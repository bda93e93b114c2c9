"""Whispers that fine-tuning has changed."""

import shutil

import numpy as np
import peft
import pytest
import torch

from seqdraft import Generator, OptionError, export_bundle
from tests.cli.running import run
from tests.export.checks import change_json, fingerprint
from tests.speech import whispers
from tests.speech.whispers import FIRST_TIME, PLAIN, TEXT, oracle, sound, timed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SOUND, SHORT = sound(1.5, 1), {"max_new_tokens": 8}
GERMAN, TRANSLATE = TEXT + 4, TEXT + 7
FORCED = {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, FIRST_TIME - 1]]}


def changed(whisper, folder, file="generation_config.json", **settings):
    change_json(shutil.copytree(whisper("tiny"), folder) / file, **settings)
    return folder


def verify(model, folder, *flags):
    audio = whispers.write(folder / "a.wav", SOUND)
    return run(
        "verify", model, audio, "--device", "cpu", "--threads", 1, "--drafter", "none", "--max-new-tokens", 8, *flags
    )


@pytest.mark.parametrize(
    "settings",
    [
        FORCED,
        FORCED | {"file": "config.json"},
        FORCED | {"language": "french"},
        {"forced_decoder_ids": [[1, None], [2, TRANSLATE]]},
        {"language": "<|de|>", "task": "translate"},
        {"num_beams": 3, "task": "transcribe"},
    ],
    ids=str,
)
def test_saved_settings_apply_as_in_transformers(whisper, whisper_bundle, listener, tmp_path, settings):
    folder = changed(whisper, tmp_path / "model", **settings)
    with Generator(export_bundle(folder, tmp_path / "bundle"), "cpu", threads=1) as generator:
        for given in ({"language": "es"}, {"task": "transcribe"}, {}):
            result = generator.transcribe(SOUND, drafter="none", **given, **SHORT, **PLAIN)
            assert timed(result) == oracle(folder, SOUND, **{"task": None} | given, **SHORT)
        assert generator.transcribe(SOUND, temperature=(0.5, 1), drafter="none", **SHORT).segments
    assert timed(result) != timed(listener().transcribe(SOUND, **SHORT, **PLAIN))
    ran = verify(tmp_path / "bundle", tmp_path)
    assert (ran.status, "beam 3" in ran.out) == (0, "num_beams" in settings), ran.out + ran.err
    if "num_beams" not in settings:  # a bundle that has not read them
        assert verify(whisper_bundle(), tmp_path, "--checkpoint", folder).status == 1


def test_forced_ids_that_are_no_prompt_are_refused(whisper, tmp_path):
    folder = changed(whisper, tmp_path / "model", forced_decoder_ids=[[1, GERMAN], [2, 9]])
    with Generator(folder, "cpu", threads=1) as generator:
        with pytest.raises(OptionError, match="token 9, which is no language or task"):
            generator.transcribe(SOUND)
        assert generator.transcribe(SOUND, "de", drafter="none", **SHORT, **PLAIN).text


def test_added_words_are_text(tmp_path):
    model, tokenizer = whispers.build("tiny")
    tokenizer.add_tokens([" Quorvex"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    added = len(tokenizer) - 1

    def favour(*tokens):
        def raised(ids, scores):  # the rules have been applied, and what they ban stays banned
            written = len(ids[0]) - ids[0].tolist().index(TEXT + 1) - 3 - (FIRST_TIME - 1 in ids[0])
            scores[0, [*tokens, TEXT][min(written, len(tokens))]] += 1000
            return scores

        return {"logits_processor": raised, "language": "en", "temperature": 0, "drafter": "none"}

    with Generator(model, "cpu", threads=1, tokenizer=tokenizer) as generator:
        exact = generator.transcribe(SOUND, timestamps=False, no_speech_threshold=None, **favour(added))
        assert (exact.text, exact.token_ids) == ("Quorvex", [added])
        twice = generator.transcribe(SOUND, timestamps=False, word_timestamps=True, **favour(added, added, 9))
        assert [word.text for word in twice.segments[0].words] == [" Quorvex", " Quorvex", generator.decode([9])]
        between = generator.transcribe(SOUND, **favour(FIRST_TIME, added, added, FIRST_TIME + 70))
        assert between.segments[0].text == " Quorvex Quorvex"


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["conv1", "conv2", "q_proj"]},
        {"target_modules": ["conv2", "embed_tokens"], "use_dora": True},
        {"target_modules": ["proj_out", "fc1"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["proj_out", "conv1"]},
    ],
    ids=str,
)
def test_lora_on_every_kind_of_layer(whisper, tmp_path, caplog, options):
    base, tokenizer = whispers.load.__wrapped__(str(whisper("tiny"))), whispers.build("tiny")[1]
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, **options)).eval()
    base.model.encoder.conv1.stride, base.model.encoder.conv2.stride = (1,), (2,)  # PEFT's wrappers have none
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.05 * torch.randn(weight.shape)
        prompt = torch.tensor([[TEXT + 1, GERMAN, TRANSLATE + 1, FIRST_TIME - 1]])
        expected = model(input_features=whispers.features(base, SOUND), decoder_input_ids=prompt).logits[0, -1].numpy()
    model.save_pretrained(tmp_path / "adapter")
    merged, seen = export_bundle(tmp_path / "adapter", tmp_path / "merged"), []
    assert fingerprint(export_bundle(model, tmp_path / "memory", tokenizer=tokenizer)) == fingerprint(merged)
    assert "Left out" not in caplog.text
    assert "use_dora" not in options or verify(merged, tmp_path).status == 0
    with Generator(merged, "cpu", threads=1) as generator:
        look = {"logits_processor": lambda _, scores: seen.append(scores[0].copy()) or scores, "max_new_tokens": 1}
        generator.transcribe(SOUND, "de", timestamps=False, drafter="none", **look, **PLAIN)
    allowed = np.isfinite(seen[0])
    assert np.allclose(seen[0][allowed], expected[allowed], atol=1e-3)
