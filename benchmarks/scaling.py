"""Time whole commands and measure their peak memory, at one size and at ten times it (Linux and macOS).

    python benchmarks/scaling.py [--only WORD ...]

The corpora are synthetic, so nothing was tuned on them. The commands on one corpus share a cache, which
starts empty. `--only` runs just the features whose commands contain one of the words.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

CATEGORIES = 6
CLI = ("-m", "bioattn")
PYTHON_SCRIPT = """
import sys, bioattn, bioattn.cli.parser
command, options = bioattn.cli.parser.parse_arguments(sys.argv[1:])
run = {"sweep": "run_sweep", "signatures": "run_signatures", "train": "compare_training"}[command]
getattr(bioattn, run)(**options.as_json(), out="from-python")
"""
AUDIO_FEATURES = {
    "sweep --attention gradient --fit-trials": 64,
    "sweep --attention learned-freq --layers together --task readout --fit-trials": 64,
    "sweep --attention se coord --layers 6 --task readout --fit-trials": 64,
    "sweep --attention learned-freq --layers together --train-together --train-steps": 30,
    "sweep --levels -6 0 6 --distractors 1 2 --layers 6 --trials": 40,
    "sweep --maskers noise babble --levels -6 0 --layers 6 --trials": 20,
    "sweep --model hf/openai/whisper-tiny --layers 3 --task readout --trials": 20,
    "signatures --layers 3 --trials": 8,
    "train --attention se --seeds 0 --epochs": 1,
}
"""Commands for the smaller audio corpus. Each runs with this final value and with ten times it."""
VISION_FEATURE = "sweep --task detection --set-sizes 1 9 --layers 13 --categories kind0 --trials"
"""Likewise for the smaller image corpus, with 8 trials."""


def write_photographs(directory: Path, count: int) -> Path:
    """Write `count` JPEG images of smooth noise, one subdirectory per category, and return `directory`."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / f"kind{index % CATEGORIES}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375)).save(path)
    return directory


def write_recordings(directory: Path, count: int) -> Path:
    """Write `count` noisy two-tone WAV files, named as in AudioMNIST, and return `directory`."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index in range(count):
        speaker, digit = index % CATEGORIES, index // CATEGORIES % 10
        seconds = np.arange(rng.integers(20_000, 40_000)) / 48_000
        tones = np.sin(900 * (1 + speaker) * seconds) + np.sin(2000 * (4 + digit) * seconds)
        waveform = tones / 4 + rng.normal(0, 0.05, len(tones))
        soundfile.write(directory / f"{digit}_s{speaker}_{index}.wav", waveform, 48_000)
    return directory


CORPORA = {"vision": (write_photographs, 300, 8, (7, 13)), "audio": (write_recordings, 1200, 100, ("all",))}
"""By modality: the function that writes the corpus, its smaller size, and its sweep's trials and layers."""


def measure_command(label: str, cache: Path, *arguments: object) -> None:
    """Run Python with `arguments` and the cache directory `cache`, and print its time and peak memory."""
    environment = os.environ | {"BIOATTN_CACHE": str(cache)}
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=cache.parent, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    gigabytes = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    print(f"{label:84}{time.perf_counter() - start:8.1f} s{gigabytes:7.2f} GB", flush=True)


def measure_basic_commands(root: Path) -> None:
    """Measure the basic commands in sequence, on corpora of two sizes."""
    measure_command("bioattn sweep --help", root / "none", *CLI, "sweep", "--help")
    for modality, (write, items, trials, layers) in CORPORA.items():
        for scale in (1, 10):
            data = root / f"{modality}1" if scale == 1 else write(root / f"{modality}10", 10 * items)
            size = f"{modality}, {scale * items} items"
            cache, options = root / f"cache-{data.name}", ("--modality", modality, "--data", data)
            measure_command(f"{size}: data", cache, *CLI, "data", data)
            if modality == "audio":
                measure_command(f"{size}: then pretrain", cache, *CLI, "pretrain", *options)
            measure_command(f"{size}: then tuning", cache, *CLI, "tuning", *options)
            sweep = (*CLI, "sweep", *options, "--layers", *layers, "--trials")
            measure_command(f"{size}: then sweep, {trials} trials", cache, *sweep, trials)
            if scale == 1:
                measure_command(f"{size}: then sweep, {10 * trials} trials", cache, *sweep, 10 * trials)
                measure_command(f"{size}: the same again", cache, *sweep, 10 * trials)


def measure_features(root: Path, only: list[str]) -> None:
    """Measure each feature from the command line and from Python, starting from identical caches."""
    features = [("audio", *feature) for feature in AUDIO_FEATURES.items()] + [("vision", VISION_FEATURE, 8)]
    features = [feature for feature in features if not only or any(word in feature[1] for word in only)]
    data_options = {name: ("--modality", name, "--data", root / f"{name}1") for name, _, _ in features}
    for modality, options in data_options.items():
        measure_command(f"{modality}: tuning first", root / f"cache-{modality}1", *CLI, "tuning", *options)
    for (modality, command, value), scale in product(features, (1, 10)):
        arguments = (*command.split(), scale * value, *data_options[modality])
        cache = root / f"cache-{modality}1"
        cache_copy = shutil.copytree(cache, root / "cache-copy")
        measure_command(f"{command} {scale * value}", cache, *CLI, *arguments)
        measure_command("    the same from Python", cache_copy, "-c", PYTHON_SCRIPT, *arguments)
        shutil.rmtree(root / "from-python")
        shutil.rmtree(cache_copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for modality, (write, items, _, _) in CORPORA.items():
            write(root / f"{modality}1", items)
        if not only:
            measure_basic_commands(root)
        measure_features(root, only)
        if not only:
            cache = root / "none"
            measure_command("figures of all those runs", cache, *CLI, "figures", "results", "--out", "plots")
            measure_command("figures of the project's results", cache, *CLI, "figures")


if __name__ == "__main__":
    main()
