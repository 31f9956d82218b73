"""Write one small seeded corpus per modality, either clean or in a lossless variant that users have.

    data = write_corpus(tmp_path, "audio", "excel-manifest")  # the value for --data

Every variant must load with the same labels, split, order and arrays as `clean`. Only `id` may differ.
"""

import functools
import itertools
import json
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from PIL import ExifTags, Image

RATE = 8000
SPEAKERS = ("01", "NA", "Zoë", "李 明")
WORDS = ("go", "no", "stop")
TAKE_COUNT = 8
CATEGORIES = ("01", "=1+1", "NA", "café au lait", "猫")
IMAGE_COUNT = 10

_COMMON_VARIANTS = (
    *("clean", "upper-case-extensions", "system-files", "parent-directory", "decomposed-accents"),
    *("manifest", "excel-manifest", "typed-manifest"),
)
VARIANTS = {
    "audio": (*_COMMON_VARIANTS, "flat", "flac", "aiff", "24-bit", "float", "stereo"),
    "vision": (*_COMMON_VARIANTS, "bmp", "tiff", "webp", "palette", "rgba", "exif-rotated"),
}


class Item(NamedTuple):
    category: str
    word: str | None
    stem: str
    content: np.ndarray


@functools.cache
def make_items(modality):
    rng = np.random.default_rng(0)
    if modality == "audio":
        return [
            Item(speaker, word, f"{word}_{speaker}_{take}", _make_clip(rng, s, w))
            for (s, speaker), (w, word), take in itertools.product(
                enumerate(SPEAKERS), enumerate(WORDS), range(TAKE_COUNT)
            )
        ]
    return [
        Item(category, None, f"picture {number}", _make_image(rng, c))
        for (c, category), number in itertools.product(enumerate(CATEGORIES), range(IMAGE_COUNT))
    ]


def _make_clip(rng, speaker, word):
    """Return 16-bit harmonics of the speaker's pitch, plus a tone at a frequency that encodes the word."""
    time = np.arange(rng.integers(2400, 3600)) / RATE
    pitch = 110 * 1.35**speaker * rng.uniform(0.98, 1.02)
    waveform = sum(np.sin(2 * np.pi * harmonic * pitch * time) / harmonic for harmonic in (1, 2, 3))
    waveform += np.sin(2 * np.pi * (1200 + 900 * word) * time) + rng.normal(0, 0.02, len(time))
    return np.rint(8000 * waveform * np.hanning(len(time))).astype(np.int16)


def _make_image(rng, category):
    """Return 40 × 56 noisy stripes at the category's angle, in few enough colours for a palette."""
    y, x = np.mgrid[:40, :56]
    angle = category * np.pi / len(CATEGORIES)
    stripes = np.sin(0.7 * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 6))
    levels = np.clip(np.rint(2 + 2 * stripes[..., None] + rng.normal(0, 0.5, (40, 56, 3))), 0, 4)
    return (60 * levels).astype(np.uint8)


def write_corpus(directory, modality, variant="clean"):
    """Write the corpus under `directory`, and return the directory or manifest to load."""
    assert variant in VARIANTS[modality]
    corpus_directory = Path(directory) / "corpus"
    root = corpus_directory / "clone" / "data" if variant == "parent-directory" else corpus_directory
    items_by_id = {}
    for item in make_items(modality):
        name = item.stem if variant == "flat" else f"{item.category}/{item.stem}"
        name += _get_suffix(modality, variant)
        path = root / unicodedata.normalize("NFD" if variant == "decomposed-accents" else "NFC", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        (_write_clip if modality == "audio" else _write_image)(path, item.content, variant)
        items_by_id[name] = item
    if variant == "system-files":
        _write_system_files(root, next(iter(items_by_id)))
    if variant == "parent-directory":
        (corpus_directory / "clone" / "README.md").write_text("About these data.")
        (corpus_directory / "clone" / "package.json").write_text(json.dumps({"name": "data"}))
    return (
        _write_manifest(root, items_by_id, modality, variant)
        if variant.endswith("manifest")
        else corpus_directory
    )


def _get_suffix(modality, variant):
    if variant in ("flac", "aiff", "bmp", "tiff", "webp"):
        return f".{variant}"
    suffix = ".wav" if modality == "audio" else ".png"
    return suffix.upper() if variant == "upper-case-extensions" else suffix


def _write_clip(path, samples, variant):
    if variant == "float":
        soundfile.write(path, samples / 32768, RATE, subtype="FLOAT")
    else:
        channels = np.column_stack([samples] * (2 if variant == "stereo" else 1))
        soundfile.write(path, channels, RATE, subtype="PCM_24" if variant == "24-bit" else "PCM_16")


def _write_image(path, pixels, variant):
    image, exif = Image.fromarray(pixels), Image.Exif()
    if variant == "palette":
        colours, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
        image = Image.fromarray(indices.reshape(pixels.shape[:2]).astype(np.uint8))
        image.putpalette(colours.tobytes())
    elif variant == "rgba":
        image = image.convert("RGBA")
    elif variant == "exif-rotated":
        image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(path, exif=exif, lossless=True)


def _write_system_files(root, item_id):
    directory, name = item_id.split("/")
    for filename in (
        ".DS_Store",
        "notes.txt",
        f"{directory}/Thumbs.db",
        f"{directory}/._{name}",
        f"__MACOSX/{item_id}",
    ):
        (root / filename).parent.mkdir(parents=True, exist_ok=True)
        (root / filename).write_bytes(b"\x00\x05\x16\x07")
    for hidden in (root / ".ipynb_checkpoints", root / directory / ".ipynb_checkpoints"):
        hidden.mkdir()
        (hidden / name).write_bytes((root / item_id).read_bytes())
    (root / "empty").mkdir()


def _write_manifest(root, items_by_id, modality, variant):
    header = ["path", "speaker", "word"] if modality == "audio" else ["path", "category"]
    rows = [[name, item.category, item.word][: len(header)] for name, item in items_by_id.items()]
    if variant == "excel-manifest":
        rows = [[name.replace("/", "\\"), *labels] for name, *labels in reversed(rows)]
        table = [["Stimuli, second batch", ""], ["", ""], [name.title() for name in header], *rows, ["", ""]]
        text = "\ufeff" + "".join(";".join(row) + ";\r\n" for row in table)
    elif variant == "typed-manifest":
        rows = [[*labels, f"./{name.upper()}"] for name, *labels in rows[1::2] + rows[::2]]
        text = "\n\n".join(" \t ".join(row) for row in [[*header[1:], "File name"], *rows])
    else:
        text = "".join(",".join(row) + "\n" for row in [header, *rows])
    (root / "corpus.csv").write_bytes(text.encode())
    return root / "corpus.csv"
