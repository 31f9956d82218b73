import av
import numpy as np
import pytest
import soundfile
from corpus_files import write_m4a

from bioattn._core.errors import InputError
from bioattn.corpora import SoundFormat
from bioattn.corpora.decoding.audio import read_audio, resample_audio


def make_tone(rate, seconds=0.5):
    time = np.arange(int(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * 440 * time) * np.sin(np.pi * time / seconds)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "tolerance"),
    [
        ("a.wav", "PCM_U8", 16_000, 1, 0.01),
        ("a.wav", "PCM_16", 44_100, 2, 1e-4),
        ("a.wav", "PCM_24", 96_000, 6, 1e-4),
        ("a.wav", "PCM_32", 11_025, 1, 1e-4),
        ("a.wav", "FLOAT", 48_000, 1, 1e-4),
        ("a.wav", "ULAW", 8_000, 1, 0.02),
        ("a.flac", "PCM_24", 22_050, 2, 1e-4),
        ("a.ogg", "VORBIS", 44_100, 2, 0.02),
        ("a.ogg", "OPUS", 48_000, 1, 0.02),
        ("a.mp3", "MPEG_LAYER_III", 44_100, 1, 0.02),
    ],
)
def test_read_audio_is_invariant_to_encoding(tmp_path, name, subtype, rate, channels, tolerance):
    soundfile.write(tmp_path / name, np.column_stack([make_tone(rate)] * channels), rate, subtype)
    waveform = resample_audio(*read_audio(str(tmp_path / name)), SoundFormat(16_000))
    assert waveform.dtype == np.float32
    np.testing.assert_allclose(waveform[:7900], make_tone(16_000)[:7900], atol=tolerance)
    assert abs(len(waveform) - 8000) <= 1


def test_read_audio_averages_channels(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", np.column_stack([0 * make_tone(8000), make_tone(8000)]), 8000, "FLOAT"
    )
    np.testing.assert_allclose(read_audio(str(tmp_path / "a.wav"))[0], make_tone(8000) / 2, atol=1e-7)


@pytest.mark.parametrize(
    ("waveform", "rate", "reason"),
    [
        (np.zeros(0), 8000, "empty"),
        (np.zeros(800), 8000, "silent"),
        (np.full(800, 0.3), 8000, "silent"),
        (np.resize([-1, 0, 1], 800) / 32768, 8000, "silent"),
        (np.append(make_tone(8000), np.nan), 8000, "not finite"),
        (make_tone(1000, 301), 1000, "limit of 300 s"),
    ],
)
def test_read_audio_rejects_empty_silent_and_long_clips(tmp_path, waveform, rate, reason):
    soundfile.write(tmp_path / "a.wav", waveform, rate, "FLOAT")
    with pytest.raises(InputError, match=reason):
        read_audio(str(tmp_path / "a.wav"))


@pytest.mark.parametrize("size_fraction", [0.5, 0.9])
@pytest.mark.parametrize(
    "container", ["WAV", "AIFF", "FLAC", "OGG", "NIST", "AU", "CAF", "W64", "RF64", "MP3"]
)
def test_read_audio_rejects_truncated_file(tmp_path, container, size_fraction):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, (48_000, 2)), 16_000, format=container)
    assert len(read_audio(str(path))[0]) == 48_000
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * size_fraction)])
    with pytest.raises(InputError, match=r"truncated|cannot be decoded"):
        read_audio(str(path))


@pytest.mark.parametrize(
    ("name", "codec", "options"), [("a.wma", "wmav2", {}), ("a.m4a", "aac", {"movflags": "faststart"})]
)
def test_read_audio_rejects_file_truncated_between_packets(tmp_path, name, codec, options):
    path = tmp_path / name
    frame = av.AudioFrame.from_ndarray(make_tone(16_000, 4)[None].astype(np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 16_000, 0
    with av.open(path, "w", container_options=options) as file:
        stream = file.add_stream(codec, 16_000, {"b": "32000"}, layout="mono")
        file.mux(stream.encode(frame) + stream.encode())
    assert len(read_audio(str(path))[0]) == pytest.approx(64_000, abs=2048)
    with av.open(path) as file:
        offsets = [packet.pos for packet in file.demux() if packet.size]
    path.write_bytes(path.read_bytes()[: offsets[len(offsets) // 2]])
    with pytest.raises(InputError, match="truncated"):
        read_audio(str(path))


def test_read_audio_accepts_wav_of_unknown_length(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, make_tone(8000), 8000)
    head, tag, rest = path.read_bytes().partition(b"data")
    path.write_bytes(head + tag + (0x7FFFF000).to_bytes(4, "little") + rest[4:])
    assert len(read_audio(str(path))[0]) == 4000


def decode_channels(tmp_path, *channels):
    soundfile.write(tmp_path / "a.wav", np.column_stack(channels), 8000, "FLOAT")
    return read_audio(str(tmp_path / "a.wav"))[0]


A, B, C = np.random.default_rng(0).normal(0, 0.1, (3, 8000))
LOW, NEAR, HIGH = 0.2 * np.sin(2 * np.pi * np.outer([300, 305, 1900], np.arange(8000) / 8000))
LATE_INVERSION = np.where(np.arange(8000) < 6000, 1, -1)


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ([A, -A], A),
        ([A, -0.5 * A], 0.75 * A),
        ([A + 0.3, 0.3 - A], A),
        ([A, -A + 0.2 * B], A - 0.1 * B),
        ([A, -A, A, -A], A),
        ([B, A, -A], (B + 2 * A) / 3),
        ([0 * A, A, -A], 2 * A / 3),
        ([0.99 * A * LATE_INVERSION, A], A),
        ([LOW + HIGH, 0.99 * (LOW - HIGH)], LOW + HIGH),
    ],
)
def test_read_audio_avoids_cancellation_of_inverted_channels(tmp_path, channels, expected):
    np.testing.assert_allclose(decode_channels(tmp_path, *channels), expected, atol=1e-6)


@pytest.mark.parametrize(
    "channels",
    [[A, B], [A, 0.3 * A], [A, np.roll(A, 9)], [A, B - 0.3 * A], [LOW, NEAR], [A, B, C, A + B, 0 * A, LOW]],
)
def test_read_audio_averages_channels_that_do_not_cancel(tmp_path, channels):
    np.testing.assert_allclose(decode_channels(tmp_path, *channels), np.mean(channels, axis=0), atol=1e-6)


@pytest.mark.parametrize("channels", [1, 2])
def test_read_audio_reads_m4a_and_rejects_truncated_m4a(tmp_path, channels):
    path = tmp_path / "a.M4A"
    write_m4a(path, np.column_stack([make_tone(16_000)] * channels), 16_000)
    waveform, rate = read_audio(str(path))
    assert (rate, waveform.dtype) == (16_000, np.float32)
    np.testing.assert_allclose(waveform[:8000], make_tone(16_000), atol=0.03)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="cannot be decoded"):
        read_audio(str(path))
