import io
import tracemalloc

import numpy as np
import pytest

from seqdraft import InputError
from seqdraft.speech.audio import open_recording
from tests.speech.whispers import PLAIN, RATE, sound, write

SAMPLES = (0.5 * np.sin(np.cumsum(np.linspace(200, 2000, 4 * RATE)) * 2 * np.pi / RATE)).astype(np.float32)
KINDS = {
    "a.wav": {},
    "wide.wav": {"codec": "pcm_s24le", "rate": 96000, "layout": "7.1"},
    "phone.wav": {"codec": "pcm_mulaw", "rate": 8000},
    "a.flac": {"rate": 44100, "layout": "stereo"},
    "a.mp3": {"rate": 22050, "layout": "stereo"},
    "a.m4a": {"rate": 44100},
    "web.m4a": {"rate": 44100, "movflags": "faststart"},
    "a.opus": {"codec": "libopus", "rate": 48000},
    "a.aiff": {},
    "film.mkv": {"codec": "flac", "rate": 48000, "layout": "5.1", "video_seconds": 6},
    "film.mp4": {"codec": "aac", "rate": 48000, "video_seconds": 6},
}


def read(source):
    recording = open_recording(source)
    return recording.read(0, recording.samples)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize("name", KINDS)
def test_a_file_gives_its_samples_unless_it_is_cut_off(tmp_path, name):
    path = write(tmp_path / name, SAMPLES, **KINDS[name])
    whole, samples = path.read_bytes(), read(path)
    assert abs(len(samples) - len(SAMPLES)) < 0.05 * RATE
    assert np.abs(samples[1000:60000] - SAMPLES[1000:60000]).mean() < 0.06
    for other in (io.BytesIO(whole), Pipe(whole), path.rename(tmp_path / "http: misnamed.txt")):
        assert np.array_equal(read(other), samples)
    for share in (0.01, 0.5, 0.8):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(InputError, match=f"{name}.* (cut off|no samples)"):
            read(path)


def test_joined_mp3s_of_different_rates(tmp_path):
    parts = [write(tmp_path / "a.mp3", SAMPLES, rate=rate).read_bytes() for rate in (22050, 22050, 44100)]
    assert len(read(io.BytesIO(b"".join(parts)))) == pytest.approx(3 * len(SAMPLES), rel=0.05)


def test_sound_that_starts_after_the_picture_keeps_its_time(tmp_path):
    samples = read(write(tmp_path / "a.mkv", SAMPLES, "flac", video_seconds=6, start=2))
    assert np.abs(samples - np.pad(SAMPLES, (2 * RATE, 0))).max() < 1e-3


def test_tags_need_not_be_utf8(tmp_path):
    whole = write(tmp_path / "a.wav", SAMPLES).read_bytes()
    assert len(read(io.BytesIO(whole.replace(b"Lavf", "Zoë ".encode("latin-1"), 1)))) == len(SAMPLES)


def test_a_wav_that_was_written_to_a_pipe(tmp_path):
    whole = write(tmp_path / "a.wav", SAMPLES).read_bytes()
    at = whole.index(b"data") + 4
    assert len(read(io.BytesIO(whole[:at] + b"\xff" * 4 + whole[at + 4 :]))) == len(SAMPLES)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "is empty"), (b"Dear all,\n" * 99, "not audio|no audio"), (None, "No such file")]
)
def test_what_is_not_audio_is_named_and_the_rest_is_done(tmp_path, listener, caplog, content, cause):
    if content is not None:
        (tmp_path / "bad.mp3").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.mp3 .*({cause})"):
        listener().transcribe(tmp_path / "bad.mp3")
    bad, good = listener().transcribe([tmp_path / "bad.mp3", sound(1)], **PLAIN)
    assert "bad.mp3" in bad.error
    assert "bad.mp3" in caplog.text
    assert good.text == listener().transcribe(sound(1), **PLAIN).text != ""
    assert good.error is None


def test_a_playlist_does_not_lead_to_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.wav", SAMPLES)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(InputError, match=r"list\.wav is not audio"):
        read("list.wav")


def test_arrays():
    stereo = np.stack([SAMPLES * 1.5, SAMPLES * 0.5])
    for same in (SAMPLES.astype(np.float64), (SAMPLES * 32768).astype(np.int16), stereo, stereo.T, SAMPLES.tolist()):
        assert np.abs(read(same) - SAMPLES).max() < 1e-4
    for wrong in (np.zeros(0), np.full(9, np.nan), np.zeros((20, 99)), np.arange(99), b"RIFF", None, io.StringIO("a")):
        with pytest.raises(InputError):
            read(wrong)


def test_memory_does_not_grow_with_the_recording(listener):
    def peak(minutes):
        samples = np.broadcast_to(np.float32(0), minutes * 60 * RATE)
        tracemalloc.start()
        listener().transcribe(samples)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    listener()
    assert peak(20)[0] < 1.2 * peak(4)[0]
