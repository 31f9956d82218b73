"""Small runs that cover every built-in component through the public API, and their saved golden values.

    PYTHONPATH=tests python tests/golden/golden_runs.py [--save] [RUN ...]

Without --save, this prints each run's largest relative error, which is 0 on the machine that saved the
values. Use --save only after an intended change of numbers, and list that change in the changelog.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import xarray as xr
from synthetic_data import write_hums, write_pictures

import bioattn

VALUES_DIRECTORY = Path(__file__).with_name("values")
COMMON = {"precision": "float32", "quiet": True, "trials": 8, "betas": [0.5, 2], "fit_items": 10}
VISION = COMMON | {"modality": "vision", "data": "pictures", "model": "zoo:chain", "layers": [1, 3]}
AUDIO = COMMON | {"modality": "audio", "data": "hums", "model": "zoo:spectrogram_reader", "layers": 1}
FITTED = {"fit_trials": 16, "layers": 2, "task": "detection"}
VISION_SOURCES = ["tuning", "uncentred", "gradient", "mapgrad", "gaingrad", "uniform", "bias"]
RULES = ["tuning-additive", "tuning-positive", "tuning-normalized"]
CONTROLS = ["tuning", "tuning:shuffled", "tuning:negated", "tuning:wrong-cue", "tuning:swapped"]
MODULES = ["gam", "cam", "da", "se", "cbam", "coord", "eca", "sk", "splat", "global", "se:uncued"]

SWEEPS = {
    "sources": VISION | {"attention": VISION_SOURCES, "fit_trials": 16},
    "rules": VISION | {"attention": RULES, "model": "zoo:residual", "layers": [2, "together"]},
    "arrays": VISION | {"attention": ["tuning", "spatial"], "task": "detection", "set_sizes": [2, 4]},
    "gratings": VISION | {"data": "gratings", "betas": [], "layers": "1+2", "task": "detection"},
    "eager": VISION | {"model": "zoo:branching", "task": "detection", "refit": True, "fit_trials": 16},
    "controls": AUDIO | {"attention": CONTROLS, "levels": [-6, 0], "sex": ["same", "different"]},
    "axes": AUDIO | {"attention": ["tuning-freq", "tuning+spatial-time"], "task": "detection"},
    "maskers": AUDIO | {"maskers": ["voice", "noise", "babble"], "distractors": [1, 2], "task": "readout"},
    "onsets": AUDIO | {"attention": "tuning-time", "onsets": [0, 0.2], "task": "readout"},
    "seeds": AUDIO
    | {"data": "voices", "model": "audio-cnn", "untrained": True, "seeds": [0, 1], "layers": 6},
    "learned": AUDIO | FITTED | {"attention": ["learned", "learned-freq", "cue"]},
    "modules": AUDIO | FITTED | {"attention": MODULES, "categories": ["low"], "betas": 1},
    "joint": AUDIO
    | {"attention": "cue-freq", "layers": "together", "train_together": True, "train_steps": 10},
}
SIGNATURES = {
    "visual-signatures": VISION | {"layers": 1, "betas": 0.3, "fit_items": 20, "matched_modulation": 0},
    "auditory-signatures": AUDIO | {"attention": "tuning-freq", "fit_items": 20},
}
TRAININGS = {
    "training": {"data": "voices", "attention": "se", "seeds": 0, "epochs": 1, "batch": 4, "fit_items": 5}
    | {"precision": "float32", "quiet": True},
}
RUN_NAMES = [*SWEEPS, *SIGNATURES, *TRAININGS]


def compute_values(run_name, corpora, output_directory):
    """Execute a run, and return its saved variables, coordinates and table columns as arrays by name."""
    options = (SWEEPS | SIGNATURES | TRAININGS)[run_name]
    options = options | {"data": corpora.get(options["data"], options["data"]), "out": output_directory}
    arrays = {}
    if run_name in SWEEPS:
        summary = bioattn.summarize(bioattn.run_sweep(**options))
        arrays = {f"summary/{name}": column.to_numpy() for name, column in summary.infer_objects().items()}
    elif run_name in SIGNATURES:
        bioattn.run_signatures(**options)
    else:
        bioattn.compare_training(**options)
    for path in sorted(output_directory.glob("*.nc")):
        for node in xr.load_datatree(path, engine="h5netcdf").subtree:
            prefix = f"{path.stem}{node.path}"
            arrays |= {f"{prefix}:{name}": variable.values for name, variable in node.variables.items()}
            arrays[f"{prefix}:attribute names"] = np.array(sorted(node.attrs))
    if (weights_path := output_directory / "weights.safetensors").exists():
        arrays["weight keys"] = np.array(sorted(safetensors.numpy.load_file(weights_path)))
    return {
        name: array.astype(str) if array.dtype.kind in "OT" else array
        for name, array in arrays.items()
        if not name.endswith(("seconds", "note"))  # timings vary, and notes are prose
    }


def compute_relative_error(actual, expected):
    """Return the relative RMS error, or infinity if shapes, labels or non-finite entries differ."""
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return np.inf
    error = np.linalg.norm(actual[is_finite] - expected[is_finite])
    return np.nan_to_num(error / (np.linalg.norm(expected[is_finite]) or 1), nan=np.inf)


def load_values(run_name):
    with np.load(VALUES_DIRECTORY / f"{run_name}.npz") as archive:
        return dict(archive)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_names", nargs="*", metavar="RUN", default=RUN_NAMES)
    parser.add_argument("--save", action="store_true", help="replace the saved values")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["BIOATTN_CACHE"] = str(root / "cache")
        corpora = {"pictures": write_pictures(root / "pictures"), "hums": write_hums(root / "hums")}
        for run_name in arguments.run_names:
            actual = compute_values(run_name, corpora, root / "results" / run_name)
            if arguments.save:
                np.savez_compressed(VALUES_DIRECTORY / f"{run_name}.npz", **actual)
            expected = load_values(run_name)
            errors = dict.fromkeys(actual.keys() ^ expected.keys(), np.inf) | {
                name: compute_relative_error(actual[name], expected[name])
                for name in actual.keys() & expected.keys()
            }
            changed = sorted(name for name, error in errors.items() if error)
            print(f"{run_name}: {len(errors)} arrays, error {max(errors.values()):.1e}", *changed, flush=True)


if __name__ == "__main__":
    main()
