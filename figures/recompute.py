"""Recompute the results in figures/results.

    python figures/recompute.py DATA [NAME ...]

DATA is a directory that holds imagenet20, imagenette, audiomnist, fsdd, speech-commands and esc10.
Fashion-MNIST comes from Debian's package dataset-fashion-mnist if that is installed, and is downloaded if
not.

It needs a git checkout. results/commits.toml gives the commit of the package at which each name was last run.
With no names, those that are not from the present one are run; after editing a job, name it. Sweeps and
trainings are cached, so the script can be stopped and started again.
"""

import argparse
import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
import xarray as xr
from scipy import signal

import bioattn
from bioattn.output.serialization import serialize_dataset

ROOT = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = ROOT / "figures" / "results"
COMMITS_PATH = RESULTS_DIRECTORY / "commits.toml"

AUDIOMNIST: dict[str, Any] = {"modality": "audio", "data": "audiomnist"}
CLEAN_AUDIO_CNN = AUDIOMNIST | {"model": "audio-cnn-clean"}
LATE_LAYERS = [7, 10, 13]
MERGED = {"modality": "vision", "data": "imagenet20", "task": "detection", "display": "merged"}
ARRAY = MERGED | {"display": "array"}
VARIANTS = ["tuning", "tuning-additive", "tuning-positive", "gradient"]
CONTROLS = ["uniform", "tuning:shuffled", "tuning:negated", "tuning:wrong-cue"]
SPATIAL = ["spatial", "tuning+spatial"]

SWEEPS: dict[str, dict[str, Any]] = {
    "merged": MERGED | {"layers": ["all", "together"]},
    "array": ARRAY,
    "position": {"modality": "vision", "data": "imagenette", "task": "readout"},
    "orientation": {
        "modality": "vision",
        "data": "gratings",
        "task": "detection",
        "categories": range(20, 180, 20),
    },
    "merged-mechanisms": MERGED
    | {
        "layers": LATE_LAYERS,
        "attention": [*VARIANTS, "gaingrad", "tuning-normalized", *CONTROLS],
        "refit": True,
    },
    "array-mechanisms": ARRAY | {"layers": LATE_LAYERS, "attention": ["tuning", *SPATIAL]},
    "merged-mapgrad": MERGED | {"layers": [5, 6, 7, 8], "attention": "mapgrad"},
    "array-mapgrad": ARRAY | {"layers": [5, 6, 7, 8, 9], "attention": "mapgrad"},
    "untrained": MERGED | {"layers": LATE_LAYERS, "untrained": True, "trials": 20},
    "unseen": MERGED
    | {"data": "imagenette", "layers": "10+13", "attention": ["tuning", "learned"], "fit_trials": 512},
}

COCKTAIL_PARTY = CLEAN_AUDIO_CNN | {"seeds": [0, 1, 2], "trials": 200, "layers": "together"}
FACTORIAL_MECHANISMS = [
    source + axes for axes in ("", "-freq") for source in ("uncentred", "tuning", "learned")
]
FACTORIAL_STUDY = COCKTAIL_PARTY | {
    "attention": FACTORIAL_MECHANISMS,
    "layers": ["all", "together"],
    "betas": [0.125, 0.25, 0.5, 1, 4],
}
LEARNED = ["learned", "learned-freq"]
LEARNED_AT_FULL_STRENGTH = COCKTAIL_PARTY | {"task": "readout", "betas": 1, "attention": LEARNED}
OVERLAID = {"modality": "vision", "data": "gratings", "task": "readout", "display": "merged", "trials": 32}
OVERLAID |= {"categories": range(20, 180, 20)}
SWEEPS |= {
    "factorial-readout": FACTORIAL_STUDY | {"task": "readout"},
    "factorial-detection": FACTORIAL_STUDY | {"task": "detection", "fit_trials": 384},
    "factorial-fsdd": FACTORIAL_STUDY | {"data": "fsdd", "layers": [4, "together"], "fit_trials": 512},
    # Measured gains compound over layers, so the grid above starts too high for them at `together`.
    "factorial-weak": COCKTAIL_PARTY | {"attention": ["tuning", "tuning-freq"], "betas": [0.02, 0.04, 0.08]},
    "party-controls": LEARNED_AT_FULL_STRENGTH
    | {
        "attention": [
            "learned-time",
            *(f"learned-freq{control}" for control in ("", ":swapped", ":wrong-cue", ":shuffled")),
        ]
    },
    "party-level": LEARNED_AT_FULL_STRENGTH | {"levels": [-12, -6, 0, 6, 12]},
    "party-distractors": LEARNED_AT_FULL_STRENGTH | {"distractors": [1, 2, 3]},
    "party-sex": LEARNED_AT_FULL_STRENGTH | {"sex": ["same", "different"]},
    "party-onset": LEARNED_AT_FULL_STRENGTH | {"onsets": [-0.2, 0, 0.2]},
    "together": COCKTAIL_PARTY
    | {
        "attention": [*LEARNED, "learned-freq:swapped", "learned-freq:wrong-cue"],
        "train_together": True,
        "betas": 1,
    },
    "overlaid": OVERLAID | {"layers": [2, 7, 10, 13], "betas": [0.25, 1, 4]},
    "overlaid-learned": OVERLAID
    | {"layers": "10+13", "attention": "learned", "fit_trials": 256, "betas": [0.5, 1]},
}

MODULES = ["gam", "cam", "da", "se", "cbam"]
SIDE_BY_SIDE = {"betas": [0.25, 0.5, 1], "fit_trials": 256}
AUDIO_MODULES = SIDE_BY_SIDE | AUDIOMNIST | {"attention": ["tuning", "learned-freq", *bioattn.nn.MODULES]}
# At equal levels AUC is 0.98 with no attention, which would leave no room for a gain.
QUIET_TARGET = {"task": "detection", "levels": -6, "fit_in": "level", "trials": 400}
IMAGENETTE = {"modality": "vision", "data": "imagenette"}
VISION_MODULES = (
    SIDE_BY_SIDE | IMAGENETTE | {"attention": ["tuning", *MODULES], "task": "detection", "trials": 160}
)
# Every second category of Imagenette, by its number in ImageNet.
FIVE_CATEGORIES = {"categories": ["tench", "cassette player", "church", "garbage truck", "golf ball"]}
SWEEPS |= {
    "modules-audio-detection": AUDIO_MODULES | QUIET_TARGET | {"layers": [2, 4, 6]},
    "modules-audio-readout": AUDIO_MODULES | {"task": "readout", "layers": 6, "trials": 200},
    "modules-vgg16-middle": VISION_MODULES | FIVE_CATEGORIES | {"layers": 9},
    "modules-vgg16-late": VISION_MODULES | {"layers": 13},
}

UNHEARD: dict[str, Any] = {
    "modality": "audio",
    "data": "speech-commands",
    "hold_out": 30,
    "train_together": True,
}
UNHEARD |= {"attention": "cue-freq", "layers": "together", "betas": 1, "trials": 100}
NOISE = AUDIOMNIST | {"task": "readout", "layers": 6, "betas": 0.125, "trials": 200}
NOISE |= {"maskers": ["noise", "esc10"], "levels": [-6, 0, 10]}
WHISPER = AUDIOMNIST | {"model": "hf/openai/whisper-tiny", "fit_trials": 256}
WAV2VEC2 = AUDIOMNIST | {"model": "hf/facebook/wav2vec2-base-960h", "preset": "quick", "trials": 52}
SWEEPS |= {
    "unheard": UNHEARD | {"attention": ["cue-freq", "cue-freq:swapped"]},
    "unheard-one-clip": UNHEARD | {"task": "readout", "cue_clips": 1},
    "unheard-layers": UNHEARD | {"task": "readout", "layers": ["all", "together"], "train_steps": 800},
    "noise": NOISE,
    "whisper": WHISPER | {"attention": ["tuning", "learned"], "betas": [0.125, 0.25, 0.5, 1], "trials": 120},
    "wav2vec2": WAV2VEC2,
    "wav2vec2-learned": WAV2VEC2 | {"task": "readout", "attention": "learned", "betas": 1, "fit_trials": 128},
}

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
MLP = {"model": "mlp", "attention": "gam", "seeds": range(5)}
FSDD = {"data": "fsdd", "seeds": range(3), "batch": 16}
FEW_CLIPS = FSDD | {"model": "audio-cnn", "fit_items": 25, "epochs": 24}  # to stay off the ceiling
TRAININGS: dict[str, dict[str, Any]] = {
    "from-scratch/wine": MLP | {"data": "wine", "precision": "float32"},
    "from-scratch/fashion-mnist": MLP
    | {"data": DEBIAN_FASHION if DEBIAN_FASHION.is_dir() else "fashion-mnist", "epochs": 20, "batch": 256},
    "from-scratch/audio-cnn": FEW_CLIPS | {"attention": list(bioattn.nn.MODULES)},
    "from-scratch/cam-every-stage": FEW_CLIPS
    | {"attention": "cam", "sites": [f"features.pool{n}" for n in (2, 4, 6)]},
    "from-scratch/swin": FSDD | {"model": "swin", "attention": "da", "epochs": 10},
}


def write_dataset(dataset: xr.Dataset, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialize_dataset(dataset))


def remove_data_directory(config: str) -> str:
    """Make the paths in a result's JSON `config` relative to the working directory, which holds the data."""
    return config.replace(json.dumps(f"{Path.cwd()}{os.sep}")[1:-1], "")


@contextmanager
def stage_result(name: str) -> Iterator[Path]:
    """Yield an empty directory, and then copy its files over the committed ones, which have no manifest."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)
        shutil.copytree(
            directory, RESULTS_DIRECTORY / name, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True
        )


def save_sweep(name: str, options: dict[str, Any]) -> None:
    """Run a sweep, by default at the poster preset, and save it in compact form under `name`."""
    options = {"preset": "poster", **options}
    result = bioattn.run_sweep(**options)
    for task in result.children.values():
        task.attrs["config"] = remove_data_directory(task.attrs["config"])
    del result.encoding["weights"]  # they would outweigh the scores
    with stage_result(name) as directory:
        bioattn.save_result(result, directory, compact=True)


def measure_physiology(gradient_source: str) -> xr.Dataset:
    """Measure by layer: tuning quality, its correlation with gradient values, and attention at layer 7."""
    backbone, corpus = bioattn.load_backbone("vgg16"), bioattn.load_corpus("imagenet20")
    tuning, gradient = (
        bioattn.compute_tuning(backbone, corpus, source) for source in ("tuning", gradient_source)
    )
    dataset = bioattn.assess_tuning(bioattn.measure_responses(backbone, corpus))
    dataset["correlation"] = bioattn.correlate_tuning(tuning, gradient)
    unattended, effects = bioattn.measure_responses(backbone, corpus, split="test"), []
    for attention in ("tuning", gradient_source):
        attended = bioattn.measure_responses(
            backbone, corpus, split="test", attention=attention, layer=LATE_LAYERS[0]
        )
        effect = bioattn.fit_feature_similarity(tuning, unattended, attended)
        effects.append(
            effect.assign(bioattn.measure_modulation(unattended, attended)).expand_dims(attention=[attention])
        )
    stacked_effects = xr.concat(effects, "attention").drop_vars("depth").reindex(layer=dataset["layer"])
    return dataset.assign(stacked_effects).assign_attrs(
        attended_layer=stacked_effects.attrs["attended_layer"], beta=stacked_effects.attrs["beta"]
    )


def save_mapgrad_physiology() -> None:
    """Save the measures that depend on the gradient source, for Lindsay and Miller's `mapgrad`."""
    dataset = measure_physiology("mapgrad")[["correlation", "slope", "intercept"]].sel(attention=["mapgrad"])
    write_dataset(dataset, RESULTS_DIRECTORY / "physiology-mapgrad.nc")


def save_gain_pattern() -> None:
    """Save the first-layer gains of the factorial study's first seed, and the speakers' acoustics."""
    corpus = bioattn.load_corpus("audiomnist")
    backbone = bioattn.load_backbone(CLEAN_AUDIO_CNN["model"], corpus)
    gains = bioattn.compute_tuning(backbone, corpus, "learned-freq", layers="together", task="readout")
    write_dataset(gains[["conv1"]], RESULTS_DIRECTORY / "party-pattern" / "gains.nc")
    write_dataset(
        bioattn.describe_voices(backbone, corpus), RESULTS_DIRECTORY / "party-pattern" / "voices.nc"
    )


def apply_random_filters(corpus: bioattn.Corpus) -> bioattn.Corpus:
    """Return `corpus` with each clip filtered by random octave-band gains, whose SD is 6 dB."""

    def decode_filtered(row: int, item_format: Any) -> np.ndarray:
        frequencies = np.r_[0, np.geomspace(125, item_format.rate / 2, 7)]
        gains = 10 ** (np.random.default_rng(row).normal(0, 6, len(frequencies)) / 20)
        taps = signal.firwin2(257, frequencies, gains, fs=item_format.rate).astype(np.float32)
        return np.convolve(corpus.decode(row, item_format), taps, "same")

    return dataclasses.replace(corpus, name=f"{corpus.name}, filtered", decode=decode_filtered)


def save_channel_controls() -> None:
    """Test the network of `unheard` where neither microphone nor room identifies a speaker."""
    training_corpus, held_out_corpus = bioattn.hold_out("speech-commands", UNHEARD["hold_out"])
    network = bioattn.train_together("audio-cnn", training_corpus, "cue-freq", new_speakers=True)
    cued = {"model": network, "attention": ["cue-freq", "cue-freq:swapped"], "layers": "together", "betas": 1}
    save_sweep(
        "unheard-channels",
        cued | {"modality": "audio", "data": apply_random_filters(held_out_corpus), "trials": 100},
    )
    save_sweep("unheard-room", cued | AUDIOMNIST | {"sex": ["same", "different"], "trials": 200})


def save_module_correlations(name: str) -> None:
    """Save the correlations of the gains fitted in the sweep `name` with tuning and gradient values."""
    options = SWEEPS[name]
    corpus = bioattn.load_corpus(options["data"])
    backbone = bioattn.load_backbone("vgg16" if options["modality"] == "vision" else "audio-cnn", corpus)
    shared_options: dict[str, Any] = {
        key: options.get(key) for key in ("task", "layers", "categories", "fit_trials")
    }
    dataset = bioattn.correlate_gains(backbone, corpus, [*MODULES, "learned"], **shared_options)
    write_dataset(dataset.to_dataset(), RESULTS_DIRECTORY / name / "correlation.nc")


OTHER_JOBS = {
    "physiology": lambda: write_dataset(measure_physiology("gradient"), RESULTS_DIRECTORY / "physiology.nc"),
    "physiology-mapgrad": save_mapgrad_physiology,
    "party-pattern": save_gain_pattern,
    "voice-or-microphone": save_channel_controls,
    "module-gains-audio": lambda: save_module_correlations("modules-audio-readout"),
    "module-gains-vgg16": lambda: save_module_correlations("modules-vgg16-middle"),
}


def recompute_result(name: str) -> None:
    """Run the sweep, training or other job called `name`, and save its result."""
    if name in OTHER_JOBS:
        OTHER_JOBS[name]()
    elif name in TRAININGS:
        with stage_result(name) as directory:
            bioattn.save_training(bioattn.compare_training(**TRAININGS[name]), directory)
    else:
        save_sweep(name, SWEEPS[name])


def get_package_commit() -> str:
    """Return the last commit that changed bioattn/, or exit if that directory has uncommitted changes."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments, "--", "bioattn"], cwd=ROOT, text=True).strip()

    if run_git("status", "--porcelain"):
        raise SystemExit("Commit your changes to bioattn/ first, so that each result can name its commit.")
    return run_git("log", "-1", "--format=%H")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    names = [*SWEEPS, *OTHER_JOBS, *TRAININGS]
    parser.add_argument("names", nargs="*", help=", ".join(names))
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(names):
        parser.error(f"unknown result {unknown_names.pop()!r}; choose from {', '.join(names)}")
    commit, commits = get_package_commit(), tomlkit.loads(COMMITS_PATH.read_text("utf-8"))
    with chdir(arguments.data):
        for name in arguments.names or [name for name in names if commits.get(name) != commit]:
            print(f"\n{name}", flush=True)
            recompute_result(name)
            commits[name] = commit
            COMMITS_PATH.write_text(tomlkit.dumps(commits), "utf-8")


if __name__ == "__main__":
    main()
