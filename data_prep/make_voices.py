"""Make the built-in `voices` corpus with espeak-ng, which must be on the PATH.

python data_prep/make_voices.py bioattn/corpora/voices.zip
"""

import argparse
import io
import itertools
import subprocess
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from bioattn._core.cache_keys import hash_values
from bioattn.corpora import SoundFormat
from bioattn.corpora.builtin import VOICES_INDEX
from bioattn.corpora.decoding.audio import read_audio, resample_audio

VOICES = {
    "female-1": "en-us+f2",
    "female-2": "en-gb-x-rp+f3",
    "female-3": "en-gb-scotland+f4",
    "female-4": "en-029+f1",
    "male-1": "en-us+m3",
    "male-2": "en-gb-x-rp+m1",
    "male-3": "en-gb-scotland+m7",
    "male-4": "en-029+m2",
}
"""espeak-ng's accent and variant. Each accent has both sexes, so that accent does not predict sex."""
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TAKE_COUNT = 20
FORMAT = SoundFormat(16_000)
INTONATIONS = ("{}.", "{}?", "{}!", "{},", "<emphasis>{}</emphasis>")


def synthesize_utterance(voice: str, text: str, speed: int, pitch: int) -> np.ndarray:
    """Return one utterance, trimmed to 10 ms of silence at each end, with a peak of half of full scale."""
    command = [*f"espeak-ng --stdout -m -a 60 -v {voice} -s {speed} -p {pitch}".split(), text]
    wav_bytes = subprocess.run(command, capture_output=True, check=True).stdout
    waveform = resample_audio(*read_audio(io.BytesIO(wav_bytes)), FORMAT)
    waveform *= 0.5 / np.abs(waveform).max()
    audible = np.flatnonzero(np.abs(waveform) > 0.003)
    return np.pad(waveform[audible[0] : audible[-1] + 1], FORMAT.rate // 100)


def synthesize_takes(voice: str, word: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield `TAKE_COUNT` utterances of `word` with distinct speeds and pitches, cycling the intonations."""
    speeds = rng.permutation(np.linspace(125, 205, TAKE_COUNT).round().astype(int))
    pitches = rng.permutation(np.linspace(32, 70, TAKE_COUNT).round().astype(int))
    for speed, pitch, intonation in zip(speeds, pitches, itertools.cycle(INTONATIONS)):
        yield synthesize_utterance(voice, intonation.format(word), speed, pitch)


def encode_opus(waveform: np.ndarray) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, waveform, FORMAT.rate, format="OGG", subtype="OPUS", compression_level=0.94)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the built-in voices with espeak-ng.")
    parser.add_argument("archive", type=Path, help="the zip file to write")
    rng = np.random.default_rng(0)
    rows = []
    path, buffer = parser.parse_args().archive, io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for (speaker, voice), (digit, word) in itertools.product(VOICES.items(), enumerate(WORDS)):
            for take, waveform in enumerate(synthesize_takes(voice, word, rng)):
                name, clip = f"{speaker}/{digit}_{speaker}_{take}.opus", encode_opus(waveform)
                archive.writestr(zipfile.ZipInfo(name), clip, zipfile.ZIP_DEFLATED)
                decoded, rate = read_audio(io.BytesIO(clip))
                sex = speaker.split("-")[0]
                rows.append((name, speaker, digit, sex, len(decoded) / rate, hash_values(decoded, rate)))
        index = pd.DataFrame(rows, columns=["id", "category", "report", "sex", "seconds", "digest"])
        archive.writestr(zipfile.ZipInfo(VOICES_INDEX), index.to_csv(index=False), zipfile.ZIP_DEFLATED)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(buffer.getvalue())


if __name__ == "__main__":
    main()
