import json
import shutil
from functools import partial

import pytest
import torch

from seqdraft.cli.inputs import transcripts
from seqdraft.errors import SeqdraftError
from seqdraft.evaluation.quality import Scorer
from seqdraft.evaluation.speech.oracle import SpeechOracle
from seqdraft.evaluation.tasks import task_of
from tests.cli.running import child, run, write_lines
from tests.evaluation.workers import InProcess, task_with
from tests.speech import whispers

CPU = ("--device", "cpu", "--threads", 1)
bench = partial(run, "bench", task=partial(task_with, InProcess))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for seed, seconds in enumerate((1.5, 5)):
        whispers.write(folder / f"{seed}.wav", whispers.sound(seconds, seed))
    write_lines(folder / "notes.txt", ["not audio"])
    return folder


def test_bench_scores_and_times_each_drafter(whisper_bundle, listener, folder, tmp_path):
    first, second = listener().transcribe([folder / "0.wav", folder / "1.wav"], temperature=0)
    references = write_lines(tmp_path / "said.tsv", [f"1.wav\t{second.text} more", f"0\t{first.text.upper()}!"])
    flags = ("--temperature", 0, "--peers", "none", "--references", references, "--json", tmp_path / "out.json")
    ran = bench(whisper_bundle(), folder, *CPU, "--drafter", whisper_bundle("smaller"), *flags)
    assert ran.status == 0, ran.err
    assert "notes.txt" in ran.err
    assert "seqdraft transcribe" in ran.out
    systems = json.loads((tmp_path / "out.json").read_text())["systems"]
    assert len(systems) == 2
    for system in systems:
        assert [output["text"] for output in system["outputs"]] == [first.text, second.text]
        assert system["quality"]["WER"] == pytest.approx(100 / len(f"{first.text} {second.text} more".split()))
        assert 0 < system["decode_seconds"] < system["seconds"] - system["time_split_seconds"]["encode"]


def test_words_are_normalised_for_their_language():
    assert Scorer("wer", [["mister hale has twenty one"]])(["Mr. Hale has 21."], []) == {"WER": 0}
    assert Scorer("wer", [["für um zwei"]], english=False)(["Für zwei."], [])["WER"] == pytest.approx(100 / 3)


def test_transcripts_must_cover_the_recordings(folder, tmp_path):
    files, path = [folder / "0.wav", folder / "1.wav"], tmp_path / "said"
    assert transcripts(write_lines(path, ["a", "b", ""]), None, files, whole=True) == ["a", "b"]
    for lines, problem in (
        (["a"], "1 lines for 2"),
        (["0.wav\ta"], "no line for 1.wav"),
        (["0\ta", "0\tb"], "another"),
        (["0.wav,a", "1.wav,b"], "Put a tab"),
        (["0.wav\ta\tnote", "1.wav\tb"], "two columns"),
    ):
        with pytest.raises(SeqdraftError, match=problem):
            transcripts(write_lines(path, lines), None, files, whole=True)


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_the_wrong_kind_of_input_is_named(command, whisper_bundle, bundle, folder):
    assert "reads speech" in run(command, whisper_bundle(), *CPU).err
    assert "notes.txt" in run(command, whisper_bundle(), "-i", folder / "notes.txt", *CPU).err
    assert "reads text" in run(command, bundle("t5"), folder, *CPU).err
    assert "--language is only for speech" in run(command, bundle("t5"), "--language", "de", *CPU).err


@pytest.mark.parametrize(
    ("name", "precision", "flags"),
    [
        ("tiny", "fp32", ("--drafter", "twin")),
        ("tiny", "fp32", ("--language", "de", "--task", "translate", "--condition-on-prev-tokens", "--prompt", "ban")),
        ("english", "fp32", ("--max-new-tokens", 9)),
        ("tiny", "fp16", ("--limit", 1)),
        ("tiny", "int8", ("--limit", 1)),
    ],
)
def test_verify_passes_a_sound_bundle(whisper_bundle, folder, name, precision, flags):
    ran = run("verify", whisper_bundle(name, precision), folder, *CPU, "--drafter", "auto", *flags)
    assert (ran.status, ran.out.splitlines()[-1:]) == (0, ["No faults."]), ran.out + ran.err
    assert precision != "fp32" or ran.out.count("2 of 2 same as transformers") >= 2
    assert ("tensors fit" in ran.out) == (precision == "fp16")


def test_verify_finds_other_weights_and_wrong_times(whisper, whisper_bundle, folder, tmp_path):
    changed, (model, _) = shutil.copytree(whisper("tiny"), tmp_path / "changed"), whispers.build("tiny")
    with torch.no_grad():
        model.model.decoder.layers[0].fc2.weight *= -1
    model.save_pretrained(changed)
    arguments = ("verify", whisper_bundle(), folder, *CPU, "--drafter", "none", "--language", "en")
    ran = run(*arguments, "--checkpoint", changed)
    assert ran.status == 1
    assert "1.wav, window 1, output token" in ran.out

    class Late(SpeechOracle):
        def follow(self, samples, outputs):
            divergences, segments = super().follow(samples, outputs)
            return divergences, [(start, end + 0.02, ids) for start, end, ids in segments]

    ran = run(*arguments, task=lambda bundle: task_of(bundle)._replace(oracle=Late))
    assert ran.status == 1
    assert "fault in the segments of greedy" in ran.out


@pytest.mark.real
def test_faster_whisper_is_timed_with_the_same_limit(folder, tmp_path):
    flags = ("--language", "en", "--no-timestamps", "--temperature", 0, "--max-new-tokens", 6, "--drafter", "none")
    flags += ("--unset", "no-speech-threshold", "--suppress-tokens", 50257)  # it may not end before the limit
    ran = child("bench", "openai/whisper-tiny", folder / "0.wav", *CPU, *flags, "--json", tmp_path / "out.json")
    err = ran.communicate()[1].decode()
    assert ran.returncode == 0, err
    assert "leaked semaphore" not in err
    ours, theirs = json.loads((tmp_path / "out.json").read_text())["systems"]
    assert (theirs["name"], theirs["error"], theirs["tokens"], ours["tokens"]) == ("faster-whisper", None, 6, 6)
    assert ours["decode_speed_over_ctranslate2"] == theirs["decode_seconds"] / ours["decode_seconds"]


@pytest.mark.real
def test_a_batch_of_windows_is_timed_beside_faster_whispers(folder, tmp_path):
    flags = ("--language", "en", "--no-timestamps", "--temperature", 0, "--max-new-tokens", 6, "--drafter", "none")
    ran = bench("openai/whisper-tiny", folder / "1.wav", *CPU, *flags, "--batched", "--json", tmp_path / "out")
    assert ran.status == 0, ran.err
    ours, theirs = json.loads((tmp_path / "out").read_text())["systems"]
    assert (ours["error"], theirs["error"], ours["batch_size"]) == (None, None, 8)
    assert "BatchedInferencePipeline" in " ".join(theirs["notes"])
