"""`seqdraft transcribe`."""
# ruff: noqa: F811

import json
from functools import partial

import pytest

from seqdraft.cues import read_cues
from tests.cli.running import child, run
from tests.speech.conftest import listener, whisper, whisper_bundle  # noqa: F401
from tests.speech.whispers import sound, write
from tests.watching import engine_of, watched

FLAGS = ("--device", "cpu", "--threads", 1, "--drafter", "none", "--temperature", 0, "--max-new-tokens", 14)


@pytest.fixture
def transcribe(whisper_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("long.flac", sound(7, 1))
    write("shört.wav", sound(2, 2))
    return partial(run, "transcribe", whisper_bundle(), *FLAGS)


def test_every_format_has_the_segments(transcribe, listener, tmp_path):
    segments = listener().transcribe("long.flac", temperature=0, max_new_tokens=14).segments
    lines = [segment.text.strip() for segment in segments]
    assert transcribe("-", stdin=(tmp_path / "long.flac").read_bytes()).out.splitlines() == lines
    for name, start in (("a.srt", "1\n00:00:00,"), ("a.VTT", "WEBVTT\n\n00:00:00.")):
        assert transcribe("long.flac", "-o", name, "-q") == (0, "", "")
        assert (text := (tmp_path / name).read_text()).startswith(start)
        assert [(start, " ".join(words.split())) for start, _, words in read_cues(text)] == [
            (pytest.approx(min(segment.start, 7)), line) for segment, line in zip(segments, lines, strict=True)
        ]
    ran = transcribe("long.flac", "--format", "jsonl", "--word-timestamps", "--guess", "a.srt", "--drafter", "auto")
    records = list(map(json.loads, ran.out.splitlines()))
    assert [(each["end"], each["token_ids"]) for each in records] == [(each.end, each.token_ids) for each in segments]
    assert records[0]["words"][0].keys() == {"start", "end", "text", "probability"}
    assert "7.0 s of audio" in ran.err


def test_cues_follow_their_words(transcribe, listener):
    segments = listener().transcribe("long.flac", temperature=0, max_new_tokens=14, word_timestamps=True).segments
    cues = list(read_cues(transcribe("long.flac", "--format", "srt", "--word-timestamps").out))
    spoken = [(cue, each) for cue, each in zip(cues, segments, strict=True) if each.words[0].start < each.words[-1].end]
    assert [cue[:2] for cue, _ in spoken] == [(each.words[0].start, each.words[-1].end) for _, each in spoken]
    assert any(cue[:2] != (each.start, each.end) for cue, each in spoken)


def test_long_segments_become_short_cues_for_which_words_are_timed(transcribe):
    roles = set()

    def opened(model, **_):
        engine_of(generator := watched(model)).hooks = [lambda role, _: roles.add(role)]
        return generator

    words = transcribe("long.flac", generator=opened).out.split()
    assert "align" not in roles
    ran = transcribe("long.flac", "--format", "vtt", "--max-line-width", 12, "--max-line-count", 1, generator=opened)
    texts = [text for *_, text in read_cues(ran.out)]
    assert all(len(text) <= 13 and text.count("\n") == 1 for text in texts)
    assert ("".join(texts).split(), "align" in roles) == (words, True)


def test_a_folder_stands_for_its_recordings(transcribe, tmp_path):
    (tmp_path / "notes.md").write_text("Not audio.")
    for _ in range(2):  # and not for the subtitles of the first run
        ran = transcribe(".", "-o", ".", "--format", "srt")
        assert (ran.status, "as not audio: notes.md\n" in ran.err) == (0, True)
    assert {file.name for file in tmp_path.glob("*.srt")} == {"long.srt", "shört.srt"}
    (tmp_path / "empty").mkdir()
    assert "has no audio files" in transcribe("empty").err


def test_a_damaged_file_is_transcribed_and_the_command_fails(transcribe, listener, tmp_path):
    whole = (tmp_path / "long.flac").read_bytes()
    (tmp_path / "long.flac").write_bytes(whole[:50000] + bytes(9000) + whole[59000:])
    result = listener().transcribe("long.flac", temperature=0, max_new_tokens=14)
    ((start, end),) = result.lost
    assert (result.duration, result.error) == (7, None)
    for _ in range(2):
        ran = transcribe("long.flac", "-o", "a.jsonl", "--resume")
        assert ran.status == 1
        assert f"lost from {start:.2f} s to {end:.2f} s" in " ".join(ran.err.split())
    records = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [each["text"] for each in records] == [each.text for each in result.segments]
    assert records[0]["lost"] == [{"start": start, "end": end}]


def test_a_bad_file_is_named_and_the_others_are_done_in_order(transcribe, tmp_path):
    (tmp_path / "bad.mp3").touch()
    files = "long.flac", "bad.mp3", "shört.wav"
    alone = {name: transcribe(name).out for name in files[::2]}
    for output in ((), ("-o", "all.txt"), ("-o", "each/")):
        ran = transcribe(*files, *output)
        assert ran.status == 1
        assert "bad.mp3 is empty" in ran.err
        assert bool(ran.out) != bool(output)
    joined = "".join(f"==> {name} <==\n{text}" for name, text in alone.items())
    assert transcribe(*files).out == (tmp_path / "all.txt").read_text("utf-8") == joined
    written = {file.name: file.read_text() for file in (tmp_path / "each").iterdir()}
    assert written == {"long.txt": alone["long.flac"], "shört.txt": alone["shört.wav"]}
    assert transcribe("bad.mp3", "-o", "bad.srt").status == 1
    assert not list(tmp_path.glob("bad.srt*"))


@pytest.mark.parametrize(
    ("output", "mode"),
    [("all.jsonl", "--condition-on-prev-tokens"), ("each/", "--condition-on-prev-tokens"), ("all.jsonl", "--batched")],
)
def test_resuming_gives_the_same_and_repeats_no_work(transcribe, tmp_path, output, mode):
    arguments = "shört.wav", "long.flac", "--format", "jsonl", mode, "--batch-size", 1
    arguments += "--unset", "no-speech-threshold", "-o", output
    windows, stop = [], None

    def count_or_stop(role, _):
        if role == "encoder" and len(windows) == stop:
            raise KeyboardInterrupt
        windows.extend([role] * (role == "encoder"))

    def opened(model, **_):
        engine_of(generator := watched(model)).hooks = [count_or_stop]
        return generator

    def texts():
        return {
            file.name: [json.loads(line)["token_ids"] for line in file.read_text("utf-8").splitlines()]
            for file in tmp_path.rglob("*.jsonl")
        }

    transcribe = partial(transcribe, generator=opened)
    assert transcribe(*arguments).status == 0
    expected, count = texts(), len(windows)
    for file in tmp_path.rglob("*.jsonl"):
        file.unlink()
    windows, stop = [], count - 2
    assert "Add --resume" in transcribe(*arguments).err
    stop = None
    if output != "each/":  # where a finished file would first be written again
        assert "--language" in transcribe(*arguments, "--resume", "--language", "de").err
    assert "Resuming after window" in transcribe(*arguments, "--resume").err
    assert "already complete" in transcribe(*arguments, "--resume").err
    assert (texts(), len(windows)) == (expected, count)
    assert not list(tmp_path.rglob("*.partial*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("shört.wav", "-o", "a.srt"), "name a folder"),
        (("other/long.mp3", "-o", "each/"), "would both be written"),
        (("-o", "long.flac", "--format", "srt"), "same file as an input"),
        (("-o", "a.doc"), "give --format"),
        (("--resume",), "regular files"),
        (("--word-timestamps",), "--format jsonl"),
        (("--max-line-width", 30), "is for subtitles"),
        (("--max-line-count", 0, "-o", "each/"), "--max-line-count is 0"),
        (("--clip-timestamps", "9,3"), "--clip-timestamps"),
        (("--language", "klingon"), "--language klingon is not"),
        (("--temperature", "hot"), "takes numbers"),
        (("--guess", "missing.txt"), "missing.txt"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(transcribe, tmp_path, arguments, message):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    ran = transcribe("long.flac", *arguments)
    assert (ran.status, ran.out) == (1, "")
    assert message in ran.err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_from_a_checkpoint_without_torch(whisper, tmp_path):
    audio, before = write(tmp_path / "talk.mp3", sound(2)), "import sys; sys.modules['torch'] = None"
    process = child("transcribe", whisper("english"), audio, "-o", tmp_path / "talk.srt", before=before)
    assert process.wait(120) == 0, process.stderr.read()
    assert list(read_cues((tmp_path / "talk.srt").read_text()))
