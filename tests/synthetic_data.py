"""Small synthetic corpora that any network can classify."""

import itertools

import numpy as np
import soundfile
from PIL import Image


def write_pictures(directory):
    """Write five categories of noisy images that differ in mean colour, and return `directory`."""
    rng = np.random.default_rng(0)
    colours = {"a": (1, 0, 0), "b": (0, 1, 0), "c": (0, 0, 1), "d": (1, 1, 0), "e": (0, 1, 1)}
    for category, colour in colours.items():
        (directory / category).mkdir(parents=True)
        for index in range(40):
            pixels = 70 * np.array(colour) + rng.uniform(0, 60, 3) + rng.uniform(0, 120, (32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / category / f"{index}.png")
    return directory


def write_hums(directory, seed=0):
    """Write pure tones for four speakers (frequency bands) and five words (pitches); return the manifest."""
    directory.mkdir(parents=True)
    rng, rows = np.random.default_rng(seed), ["path,speaker,digit,sex"]
    bands = {"low": (300, "male"), "mid": (1000, "male"), "high": (2000, "female"), "top": (4000, "female")}
    for (speaker, (base, sex)), word, take in itertools.product(bands.items(), range(5), range(10)):
        time = np.arange(rng.integers(6000, 9000)) / 16000
        frequency = base + word * max(100, 0.13 * base) + rng.uniform(-5, 5)
        waveform = 0.3 * np.sin(2 * np.pi * frequency * time) + rng.normal(0, 0.001, len(time))
        soundfile.write(directory / f"{speaker}-{word}-{take}.wav", waveform, 16000)
        rows.append(f"{speaker}-{word}-{take}.wav,{speaker},{word},{sex}")
    (directory / "hums.csv").write_text("\n".join(rows), "utf-8")
    return directory / "hums.csv"
