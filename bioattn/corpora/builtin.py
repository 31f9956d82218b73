"""The built-in corpora: Lindsay and Miller's coloured gratings, and digits spoken by synthetic voices."""

import io
import itertools
import zipfile
from dataclasses import replace
from functools import cache, partial
from importlib import resources
from typing import NamedTuple

import numpy as np
import pandas as pd

from bioattn._core.cache_keys import hash_values
from bioattn.corpora.corpus import Corpus, Decoder, ImageFormat, ItemFormat, SoundFormat
from bioattn.corpora.decoding.audio import read_audio, resample_audio
from bioattn.corpora.splitting import audio_duplicates
from bioattn.corpora.splitting.split import split_items

RENDERER_VERSION = "70157269b4b96194c8edb61df7874d17"
"""Part of every grating's digest. Change it whenever `Grating.draw` would give different pixels."""
CYCLES_PER_PIXEL = 0.025
ORIENTATIONS = range(0, 180, 20)  # Orientations of the bars, in degrees anticlockwise from horizontal.
COLOURS = {
    "red": (255, 0, 0),
    "blue": (0, 0, 255),
    "green": (0, 255, 0),
    "orange": (255, 128, 0),
    "purple": (128, 0, 255),
}
FIT_ITEM_COUNT, TEST_ITEM_COUNT = 8, 4  # Gratings per orientation and colour.
MASK_GRID_SIZE, MAX_MASKED_FRACTION = 8, 0.7
"""A fit grating is divided into a square grid, and up to this fraction of its cells is blanked."""

VOICES_INDEX = "index.csv"
"""The table of clips in voices.zip: `id`, `category`, `report`, `sex`, `seconds` and `digest`."""


class Grating(NamedTuple):
    """The parameters of one sinusoidal grating."""

    orientation: int
    colour: str
    phase: float  # In cycles.
    mask: np.ndarray  # (MASK_GRID_SIZE, MASK_GRID_SIZE): whether each cell is visible.

    def draw(self, height: int, width: int) -> np.ndarray:
        """Render a sinusoid between black and `colour`, as uint8 (height, width, 3)."""
        rows, columns = np.arange(height), np.arange(width)
        angle = np.deg2rad(self.orientation)
        distance = rows[:, None] * np.cos(angle) + columns * np.sin(angle)
        brightness = 0.5 + 0.5 * np.sin(2 * np.pi * (CYCLES_PER_PIXEL * distance + self.phase))
        brightness *= self.mask[np.ix_(rows * MASK_GRID_SIZE // height, columns * MASK_GRID_SIZE // width)]
        return np.rint(brightness[..., None] * COLOURS[self.colour]).astype(np.uint8)


def load_gratings(seed: int) -> Corpus:
    """Build the `gratings` corpus, rendered on demand. `seed` sets the phases, masks and test halves."""
    gratings, rows, rng = {}, [], np.random.default_rng(seed)
    item_count, cell_count = FIT_ITEM_COUNT + TEST_ITEM_COUNT, MASK_GRID_SIZE**2
    for orientation, colour in itertools.product(ORIENTATIONS, COLOURS):
        # The phases are evenly spaced from a random offset, so that no two items are identical.
        for index, phase in enumerate((rng.permutation(item_count) + rng.random()) / item_count):
            item_id, split = f"{orientation}/{colour}_{index}", "fit" if index < FIT_ITEM_COUNT else "test"
            masked_count = int(rng.uniform(0, MAX_MASKED_FRACTION) * cell_count) if split == "fit" else 0
            mask = rng.permutation(cell_count).reshape(MASK_GRID_SIZE, -1) >= masked_count
            gratings[item_id] = grating = Grating(orientation, colour, phase, mask)
            rows.append((item_id, str(orientation), colour, split, hash_values(RENDERER_VERSION, grating)))
    items = split_items(pd.DataFrame(rows, columns=["id", "category", "report", "split", "digest"]), seed)
    item_ids = items["id"].tolist()

    def decode(row: int, image_format: ItemFormat) -> np.ndarray:
        assert isinstance(image_format, ImageFormat)
        return gratings[item_ids[row]].draw(*image_format.item_shape)

    corpus = Corpus("gratings", "vision", items, Decoder.of(items, decode), "orientation", "colour")
    # Empty fingerprints disable the search for near copies, because all gratings resemble each other.
    fingerprints = dict.fromkeys(items["digest"], b"")
    return replace(corpus, builtin=True, fingerprints=fingerprints, usual_display="array")


def load_voices(seed: int) -> Corpus:
    """Load the `voices` corpus from the archive that data_prep/make_voices.py writes, split by `seed`."""
    path = resources.files(__package__) / "voices.zip"
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        index = pd.read_csv(io.BytesIO(archive.read(VOICES_INDEX)), dtype={"report": str, "digest": str})
        items = split_items(index, seed)
        clips = [archive.read(item_id) for item_id in items["id"]]

    def decode(row: int, sound_format: ItemFormat) -> np.ndarray:
        assert isinstance(sound_format, SoundFormat)
        return resample_audio(*read_audio(io.BytesIO(clips[row])), sound_format)

    # Fingerprints are lazy: they are needed only to find these clips in another corpus.
    fingerprints = {key: partial(_compute_fingerprint, clips[row]) for row, key in enumerate(items["digest"])}
    corpus = Corpus("voices", "audio", items, Decoder.of(items, decode), "speaker", "digit", builtin=True)
    return replace(corpus, fingerprints=fingerprints)


@cache
def _compute_fingerprint(encoded_clip: bytes) -> bytes:
    """Return the fingerprint for near-copy detection of `encoded_clip`, the bytes of an audio file."""
    return audio_duplicates.compute_fingerprint(*read_audio(io.BytesIO(encoded_clip)))
