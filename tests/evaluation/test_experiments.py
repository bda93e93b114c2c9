"""The text experiments of scripts/experiments, end to end on tiny models."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import sacrebleu
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from seqdraft import SeqdraftError
from tests import tiny
from tests.cli import running

QUICK = ("--threads", "1", "--max-new-tokens", "10")


@pytest.fixture
def script(monkeypatch, factories, turns):
    """Imports a script. Its commands run in this process, and every timed call takes a second."""
    real = subprocess.run

    def run(command, **options):
        if command[:3] != [sys.executable, "-m", "seqdraft"]:
            return real(command, **options)
        ran = running.run(*command[3:], **factories)
        assert not ran.status, ran.err
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/experiments")
    monkeypatch.setattr(subprocess, "run", run)
    return import_module


def weights_written(folder):
    """When each was, which shows whether anything has been trained again."""
    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}
    assert written
    return written


@pytest.fixture
def folders(tmp_path):
    """Writes data files. -> the arguments DATA and WORK"""

    def write(files):
        for name, lines in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("\n".join(lines) + "\n")
        return [str(tmp_path / "data"), str(tmp_path / "work")]

    return write


def rows(out, labels=1):
    """Every table's rows, by their first cells."""
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("| ")]
    return {" ".join(row[:labels]).strip(): row[labels:] for row in cells}


def test_editing_learns_from_other_sentences_than_it_measures(script, folders, checkpoint, turns, capsys, tmp_path):
    editing, sources = script("editing"), tiny.sentences(20, longest=6)
    wanted = "ban den kin mor sun"
    files = {f"edit/jfleg-dev.ref{number}.txt": [wanted] * 20 for number in range(4)}
    arguments = [*folders(files | {"edit/jfleg-dev.src.txt": sources}), *QUICK, "--only", "correction"]
    arguments += ["--model", str(checkpoint("t5-gated")), "--held-out", "4"]
    tasks = {"correction": editing.TASKS["correction"]._replace(epochs=8, learning_rate=0.02)}
    editing.main([*arguments, "--train-only"], tasks)
    assert not turns

    trained = weights_written(tmp_path / "work")
    editing.main(arguments, tasks)
    (tuned,) = (path for path in (tmp_path / "work").glob("correction-*") if (path / "config.json").exists())
    assert weights_written(tuned) == trained
    found = rows(out := capsys.readouterr().out)
    assert float(found["Fine-tuned"][-1]) == 100 > 10 > float(found["Stock model"][-1])
    assert (found["The source, unedited"][0], found["Fine-tuned"][0], found["Any change"][0]) == ("0%", "100%", "4")
    assert found["input"][-1] == found["ctranslate2"][-1] == "4/4"
    assert found["Any change"][1] == found["input"][1]
    training, held_out = editing.split([(source,) for source in sources * 2], 4, 0)
    assert {text for _, texts in turns for text in texts} == {row[0] for row in held_out}
    assert sorted(training + held_out) == sorted({(source,) for source in sources})

    turns.clear()
    editing.main(arguments, tasks)
    assert (capsys.readouterr().out, turns) == (out, [])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_interrupted_fine_tuning_ends_with_the_same_weights(script, checkpoint, tmp_path, family):
    finetune, steps = script("finetune"), []
    texts = list(zip(*(tiny.sentences(12, seed) for seed in range(3)), strict=True))

    def failing(*arguments):
        steps.append(arguments)
        if len(steps) == 4:
            raise KeyboardInterrupt

    def tune(name):
        base, output = str(checkpoint(family)), tmp_path / name
        finetune.fine_tune(
            base, texts, output, tmp_path / f"{name}.pt", epochs=2, seed=0, threads=1, learning_rate=3e-4, save_every=2
        )
        return tiny.load(str(output))[0].state_dict()

    whole = tune("whole")
    with register_optimizer_step_pre_hook(failing):
        with pytest.raises(KeyboardInterrupt):
            tune("resumed")
        torch.testing.assert_close(tune("resumed"), whole, rtol=0, atol=0)
    assert len(steps) == 4 + 4


def test_translation_trains_what_is_missing_and_sweeps(script, folders, checkpoint, tmp_path, capsys):
    translation, sources = script("translation"), tiny.sentences(4, seed=3)
    outputs = tiny.oracle(checkpoint("t5"), sources, translation.PREFIX, max_new_tokens=10)
    references = tiny.word_tokenizer("t5").batch_decode(outputs, skip_special_tokens=True)
    files = {"train.en": tiny.sentences(40), "dev.en": sources, "dev.de": references}
    arguments = [*folders({f"translate/captions-{name}.txt": lines for name, lines in files.items()}), *QUICK]
    arguments += ["--model", str(checkpoint("t5"))]
    small = dict.fromkeys(translation.STEPS, 2), [(4, 1, None), (4, 32, 50)]
    translation.main([*arguments, "--train-only"], *small)
    trained = weights_written(tmp_path / "work")
    translation.main(arguments, *small)
    assert weights_written(tmp_path / "work").items() >= trained.items()
    found = rows(capsys.readouterr().out, labels=3)
    for kind in translation.STEPS:
        exact, relaxed = found[f"{kind} 4 exact"], found[f"{kind} 4 β = 32, τ = 50"]
        assert exact[3:6] == ["4/4", "100.0", ""]
        assert float(relaxed[1]) > float(exact[1])
        assert float(relaxed[4]) < 100
        assert relaxed[5].startswith(f"{float(relaxed[4]) - 100:+.1f} (-")
    assert "beam 5" in found
    assert (tmp_path / "work/translation.png").read_bytes().startswith(b"\x89PNG")

    output, reference = "ban den kin mor sun", "ban den kin mor tun tar"
    expected = sacrebleu.corpus_bleu([output], [[reference]]).score
    assert translation.resampled_bleu([output] * 2, [reference] * 2) == pytest.approx(expected)


def test_summarisation_scores_relaxed_rules_against_greedy(script, folders, checkpoint, capsys):
    summarisation = script("summarisation")
    model = summarisation.Summariser(
        str(checkpoint("t5")), "", 3, {"truncate": 8, "max_new_tokens": 10, "min_new_tokens": 5}
    )
    summarisation.main(
        [*folders({"summarize/cnndm-dev.txt": tiny.sentences(5)}), *QUICK[:2]], {"tiny": model}, [(32, 50)]
    )
    found = rows(capsys.readouterr().out)
    for name in ("input", "twin", "auto", "ctranslate2"):
        assert (found[name][4], found[name][-1]) == ("3/3", "100.0")
    assert float(found["input, β = 32, τ = 50"][-1]) < 100


def test_a_stage_is_reused_only_if_whole_and_made_with_the_same_settings(script, tmp_path):
    def write(text, then=lambda: None):
        return lambda path: (path.write_text(json.dumps(text)), then())

    stage = script("common").stage
    with pytest.raises(ZeroDivisionError):
        stage(tmp_path, "result.json", {"seed": 0}, write("half", lambda: 1 / 0))
    made = [stage(tmp_path, "result.json", {"seed": seed}, write(text)) for seed, text in [(0, 1), (0, 2), (1, 3)]]
    assert [path.read_text() for path in made] == ["1", "1", "3"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"a\n", "as many lines"), (b"\xff\n", "UTF-8"), (b"ab\0\nb\0", "NUL"), (b"\n", "no text")],
)
def test_bad_data_is_named(script, tmp_path, contents, message):
    (good := tmp_path / "good.txt").write_text("a\nb\n")
    (bad := tmp_path / "bad.txt").write_bytes(contents)
    with pytest.raises(SeqdraftError, match=f"bad.txt.*{message}"):
        script("common").aligned(good, bad)


def test_the_edit_scores_on_cases_with_known_values(script):
    scores = script("edit_scores")
    assert scores.edited_share("He go home", "He goes home.") == 0.5
    source, reference = "a b c d e f g x", "a b c d e f g h"
    pair = [(source, reference)]
    assert (scores.gleu(pair, [reference]), scores.sari(pair, [reference])) == pytest.approx((100, 100))
    # Of each order, the source has one n-gram that should have gone. It costs its place and one more.
    assert scores.gleu(pair, [source]) == pytest.approx(100 * (6 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)
    assert scores.sari(pair, [source]) == pytest.approx(100 * (14 / 15 + 12 / 13 + 10 / 11 + 8 / 9) / 12)
