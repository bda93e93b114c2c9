import io
import re
import tracemalloc
import wave
from fractions import Fraction
from types import SimpleNamespace

import av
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
def test_a_file_gives_its_samples_and_a_cut_is_noticed(tmp_path, name):
    path = write(tmp_path / name, SAMPLES, **KINDS[name])
    whole, samples = path.read_bytes(), read(path)
    assert not open_recording(path).lost
    assert abs(len(samples) - len(SAMPLES)) < 0.05 * RATE
    delay = (len(samples) - len(SAMPLES)) * (name == "a.mp3")  # the encoder in PyAV 19 does not record its own
    assert np.abs(samples[delay:][1000:60000] - SAMPLES[1000:60000]).mean() < 0.06
    for other in (io.BytesIO(whole), Pipe(whole), path.rename(tmp_path / "http: misnamed.txt")):
        assert np.array_equal(read(other), samples)
    for share in (0.01, 0.5, 0.8):
        path.write_bytes(whole[: int(share * len(whole))])
        try:
            recording = open_recording(path)
        except InputError as error:
            assert share == 0.01 or name in ("a.m4a", "film.mp4")  # their index is at the end
            assert re.search(f"{name}.* (cut off|no samples)", str(error))  # noqa: PT017
        else:
            ((start, end),) = recording.lost
            assert start == pytest.approx(recording.seconds, abs=0.01)
            assert end is None if name == "a.opus" else end == pytest.approx(6 if "film" in name else 4, abs=0.1)
            assert np.array_equal(recording.read(0, recording.samples)[:-2000], samples[: recording.samples][:-2000])


LONG = sound(16, 4)
DAMAGED = {
    "a.webm": {"codec": "libopus", "rate": 48000, "cluster_time_limit": "1000"},
    "a.opus": {"codec": "libopus", "rate": 48000},
    "a.flac": {},
    "a.mp3": {},
    "a.aac": {"codec": "aac"},
    "a.ac3": {"codec": "ac3", "rate": 48000},
    "a.m4a": {},
    "a.ts": {"codec": "aac"},
    "a.mka": {"codec": "ac3", "rate": 48000, "cluster_time_limit": "1000"},
}


def loudness(samples):
    return samples[: len(samples) // 800 * 800].reshape(-1, 800).std(axis=1)


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named_and_what_follows_keeps_its_time(tmp_path, caplog, name):
    path = write(tmp_path / name, LONG, **DAMAGED[name])
    whole, clean = path.read_bytes(), loudness(read(path))
    assert not open_recording(io.BytesIO(whole + b"TAG" + bytes(125))).lost
    for damage in (bytes(4096), np.random.default_rng(0).bytes(9000)):
        path.write_bytes(whole[: len(whole) // 2] + damage + whole[len(whole) // 2 + len(damage) :])
        recording = open_recording(path)
        start, end = recording.lost[0].start, recording.lost[-1].end
        assert 6 < start < end < 12
        assert f"{name} is damaged or cut off: its sound is lost from {start:.2f} s" in caplog.text
        assert recording.seconds == pytest.approx(16, abs=0.15)
        assert np.corrcoef(loudness(recording.read(0, 16 * RATE))[250:310], clean[250:310])[0, 1] > 0.8


def timed_file(name, codec, times):
    """A second of sound at each of these times."""
    with av.open(file := io.BytesIO(), "w", format=name) as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        for time in times:
            frame = av.AudioFrame.from_ndarray(SAMPLES[None, :RATE], "flt", "mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            encoder = av.CodecContext.create(codec, "w")
            encoder.sample_rate, encoder.layout, encoder.format = RATE, "mono", stream.codec_context.format
            for packet in [*encoder.encode(frame), *encoder.encode(None)]:
                packet.pts = packet.dts = packet.pts + round(time * RATE)
                packet.stream = stream
                container.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(("name", "codec"), [("matroska", "pcm_s16le"), ("mpegts", "mp2"), ("nut", "pcm_s16le")])
def test_a_gap_in_the_timestamps_is_a_silence_and_no_loss(name, codec):
    recording = open_recording(io.BytesIO(timed_file(name, codec, (0, 21, 22.5))))
    assert (recording.seconds, recording.lost) == (pytest.approx(23.5, abs=0.15), ())
    heard = [recording.read(round(time * RATE), round(time * RATE) + 99).any() for time in (0.5, 9, 21.5, 22.3, 23)]
    assert heard == [True, False, True, False, True]


def test_a_clock_that_starts_again_loses_nothing():
    recording = open_recording(io.BytesIO(2 * timed_file("mpegts", "mp2", (50,))))
    assert (recording.seconds, recording.lost) == (pytest.approx(2, abs=0.2), ())


@pytest.mark.parametrize("error", [-RATE * 6, -44, -2, 0, 2, 44, 2000])
@pytest.mark.parametrize("tags", [b"", b"LIST\4\0\0\0data"])
def test_a_wav_is_read_whole_whatever_its_header_counts(tmp_path, error, tags):
    whole = write(tmp_path / "a.wav", SAMPLES).read_bytes()
    at = whole.index(b"data") + 4
    stated = (2 * len(SAMPLES) + error).to_bytes(4, "little")
    recording = open_recording(io.BytesIO(whole[:at] + stated + whole[at + 4 :] + tags))
    assert not recording.lost
    assert 0 <= recording.samples - len(SAMPLES) <= len(tags) // 2 * bool(error)


def test_an_mp3_that_states_no_length_is_not_held_to_an_estimate(tmp_path):
    bare = {"write_xing": "0", "id3v2_version": "0"}
    parts = [write(tmp_path / "a.mp3", SAMPLES, bit_rate=rate, **bare).read_bytes() for rate in (8000, 160000)]
    recording = open_recording(io.BytesIO(b"".join(parts)))
    assert (recording.seconds, recording.lost) == (pytest.approx(8, abs=0.3), ())


def test_opposed_channels_do_not_cancel(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes((np.stack([SAMPLES, -SAMPLES], 1) * 32767).astype("<i2").tobytes())
    for opposed in (tmp_path / "a.wav", np.stack([0.9 * SAMPLES, -1.1 * SAMPLES]), np.stack([SAMPLES, -SAMPLES] * 2)):
        assert np.abs(read(opposed) - SAMPLES).max() < 1e-3
    assert np.allclose(read(np.stack([SAMPLES, LONG[: 4 * RATE]])), (SAMPLES + LONG[: 4 * RATE]) / 2)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_arrays_at_any_rate(listener, rate):
    def tone(rate):
        return np.sin(np.arange(3 * rate) * 2 * np.pi * 440 / rate)

    decoder = SimpleNamespace(get_all_samples=lambda: SimpleNamespace(data=tone(rate)[None], sample_rate=rate))
    for given in (
        {"array": tone(rate), "sampling_rate": rate, "path": None},
        {"raw": tone(rate), "sampling_rate": rate},
        decoder,
    ):
        assert np.abs(read(given) - tone(RATE))[99:-99].max() < 0.01
    assert listener().transcribe(tone(rate), sampling_rate=rate, max_new_tokens=2, **PLAIN).duration == 3
    for wrong in ({"array": tone(rate)}, {"array": tone(rate), "sampling_rate": rate / 1000}):
        with pytest.raises(InputError, match="sampling_rate"):
            read(wrong)


def test_joined_mp3s_of_different_rates(tmp_path):
    parts = [write(tmp_path / "a.mp3", SAMPLES, rate=rate).read_bytes() for rate in (22050, 22050, 44100)]
    recording = open_recording(io.BytesIO(b"".join(parts)))
    assert (recording.samples, recording.lost) == (pytest.approx(3 * len(SAMPLES), rel=0.05), ())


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
