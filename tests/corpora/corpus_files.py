"""Write small media files for tests."""

import zlib

import av
import numpy as np
import soundfile
from PIL import Image


def write_media(root, *names, content=None):
    """Write a noise image or clip for each name, seeded by `content` or by default by the name."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32((content or name).encode()))
        if path.suffix in (".wav", ".flac"):
            soundfile.write(path, rng.integers(-9000, 9000, 400, dtype=np.int16), 8000)
        elif path.suffix == ".m4a":
            write_m4a(path, rng.uniform(-0.3, 0.3, (400, 1)), 8000)
        else:
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(path)
    return root


def write_m4a(path, waveform, rate):
    """Encode a (sample, channel) waveform as AAC."""
    layout = "mono" if waveform.shape[1] == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(waveform.T, np.float32), "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(path, "w") as file:
        stream = file.add_stream("aac", rate, layout=layout)
        file.mux(stream.encode(frame) + stream.encode())


def write_categories(root, categories=("cat", "dog"), count=10, suffix=".png", prefix=""):
    """Write `count` distinct files in one directory per category, and return `root`."""
    return write_media(
        root, *(f"{prefix}{name}/{number}{suffix}" for name in categories for number in range(count))
    )


def get_column(corpus, name):
    """Return a column of `corpus.items`, keyed by `id`."""
    return dict(zip(corpus.items["id"], corpus.items[name], strict=True))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
