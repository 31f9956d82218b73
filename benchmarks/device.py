"""Check a device and time it, with random weights and built-in stimuli. Nothing is downloaded.

    python benchmarks/device.py [--device cuda] [--small]

Each check prints its result and its duration. The exit status is 1 if any fails.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
import torchvision
import xarray as xr
from common import use_empty_cache
from speed import MAX_ERROR, compare_sweeps
from torch import nn

import bioattn
from bioattn._core.devices import find_device
from bioattn._core.logging import suppress_output
from bioattn._core.registry import CONTROLS, RULES, SOURCES
from bioattn.models.training.checkpoints import Checkpoint
from bioattn.models.training.loop import use_seed

FLOAT32_TOLERANCE = 1e-3
"""The relative error that is allowed between two runs in float32."""
FIT_TOLERANCE = 0.05
"""The same for two fits, in which rounding errors accumulate over steps."""


class CheckFailure(Exception):
    """A check got an incorrect result."""


@dataclass(frozen=True)
class DeviceChecks:
    """Each `check_*` method raises `CheckFailure` or returns a one-line summary."""

    device: str
    small: bool
    """Whether to use a three-layer network instead of VGG16."""

    def check_hook_agreement(self) -> str:
        """Compare the scores and speed of a sweep with those of a forward hook."""
        with use_seed(0):
            model = _build_small_model(3) if self.small else torchvision.models.vgg16()
        backbone = bioattn.Backbone(model.eval(), bioattn.Pixels(16 if self.small else 224), name="vgg16")
        table = compare_sweeps(backbone, "gratings", self.device, trials=4 if self.small else None, repeats=1)
        if (is_inaccurate := table["error"] > table["precision"].map(MAX_ERROR)).any():
            raise CheckFailure(f"{', '.join(table.index[is_inaccurate])} disagrees with the hook")
        row = table.iloc[-1]
        return f"{row['speed-up']:.1f}× its speed in {row['precision']}, with an error of {row['error']:.0e}"

    def check_gains(self) -> str:
        """Compare every measured source, rule and control with the CPU."""
        names = [name for name in SOURCES if name not in ("learned", "cue", "spatial")]
        names += [*(f"tuning-{rule}" for rule in RULES), *(f"tuning:{name}" for name in GAIN_CONTROLS)]
        names += ["tuning-freq", "spatial-time"]
        return self._compare_with_cpu(lambda device: _run_small_sweep(device, names), FLOAT32_TOLERANCE)

    def check_fits(self) -> str:
        """Compare fits of learned gains and of every module with the CPU."""
        names = ["learned-freq", *bioattn.nn.MODULES]
        return self._compare_with_cpu(lambda device: _run_small_sweep(device, names, layers=2), FIT_TOLERANCE)

    def check_recording(self) -> str:
        """Compare recorded activations with the CPU."""

        def record(device: str) -> xr.DataArray:
            observer = bioattn.Observer(_build_audio_backbone(), "voices", **SMALL_OPTIONS, device=device)
            return bioattn.record(observer, observer.trials(2), 3, attend=2, beta=0.5)[3]

        return self._compare_with_cpu(record, FLOAT32_TOLERANCE)

    def check_model_on_device(self) -> str:
        """Compare Grad-CAM with the CPU, for an attended model that the user has moved to the device."""

        def attend(device: str) -> xr.DataArray:
            backbone = _build_audio_backbone()
            backbone.model.to(device)
            backbone = bioattn.load_backbone(backbone, untrained=True, seed=1)
            tuning = bioattn.compute_tuning(backbone, "voices", **SMALL_OPTIONS, device=device)
            mixtures = bioattn.sample_trials(backbone, "voices", 2)
            with bioattn.attend(backbone, tuning, cue=tuning["category"].item(0), layer=2, beta=0.5):
                return bioattn.grad_cam(backbone, mixtures, target=0)

        return self._compare_with_cpu(attend, FLOAT32_TOLERANCE)

    def check_joint_training(self) -> str:
        """Check that joint training of a network and its gains resumes exactly."""
        options = {"layers": "together", "train_together": True, "train_steps": 10, "fit_trials": None}
        return _check_resumption(
            lambda: _run_small_sweep(self.device, "cue-freq", **options, precision="auto")
        )

    def check_module_training(self) -> str:
        """Check that training a network with a module resumes exactly."""
        options: dict[str, Any] = {"data": "voices", "attention": "se", "seeds": 0, "epochs": 1, "batch": 4}
        options |= {"fit_items": 5} if self.small else {"batch": 32}
        return _check_resumption(
            lambda: bioattn.compare_training(**options, device=self.device)["validation_loss"]
        )

    def _compare_with_cpu(self, compute: Callable[[str], xr.DataArray], tolerance: float) -> str:
        """Check that `compute(device)` is within the relative `tolerance` of `compute("cpu")`."""
        with use_empty_cache():
            actual = compute(self.device)
        with use_empty_cache():
            expected = compute("cpu")
        errors = _compute_relative_errors(actual, expected)
        if not errors.max() <= tolerance:
            raise CheckFailure(f"the result differs from the CPU's:\n{errors.to_pandas()}")
        return f"within {errors.max():.0e} of the CPU"


CHECK_NAMES = [name for name in vars(DeviceChecks) if name.startswith("check_")]
GAIN_CONTROLS = [name for name in CONTROLS if name not in ("uncued", "one-key")]
SMALL_OPTIONS: dict[str, Any] = {"fit_items": 10, "precision": "float32"}


def _build_small_model(channels: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()),
        *(nn.AvgPool2d(3), nn.Flatten(), nn.LazyLinear(8)),
    )


def _build_audio_backbone() -> bioattn.Backbone:
    """Build a seeded three-layer network with a log-mel front end."""
    frontend = bioattn.LogMel(8000, 0.5, 32, 256, 125)
    with use_seed(0):
        model = _build_small_model(1).eval()
        model(frontend(torch.from_numpy(frontend.noise(2))))
    return bioattn.Backbone(model, frontend)


def _run_small_sweep(device: str, attention: Any, **options: Any) -> xr.DataArray:
    """Run a small audio detection sweep on `device`, and return its scores."""
    defaults: dict[str, Any] = SMALL_OPTIONS | {
        "task": "detection",
        "trials": 8,
        "fit_trials": 16,
        "betas": [0.5, 2],
    }
    defaults |= {"model": _build_audio_backbone(), "categories": bioattn.load_corpus("voices").categories[0]}
    result = bioattn.run_sweep("audio", attention=attention, device=device, **defaults | options)
    return result["detection"].dataset["score"]


def _compute_relative_errors(actual: xr.DataArray, expected: xr.DataArray) -> xr.DataArray:
    """Return the relative L2 error, per mechanism if there is an `attention` dimension."""
    reduced_dims = [axis for axis in expected.dims if axis != "attention"]
    return (
        ((actual - expected) ** 2).sum(reduced_dims, skipna=False) / (expected**2).sum(reduced_dims)
    ) ** 0.5


def _check_resumption(train: Callable[[], xr.DataArray]) -> str:
    """Check that `train` gives the same result when it is interrupted and resumed from its checkpoint."""
    save = Checkpoint.save

    def save_and_interrupt(checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        save(checkpoint, state)
        raise KeyboardInterrupt

    with use_empty_cache():
        expected = train()
    interruption_count = 0
    with use_empty_cache(), mock.patch.object(Checkpoint, "save", save_and_interrupt):
        while True:
            # Each training run is interrupted once, after its first step.
            with mock.patch.object(Checkpoint, "is_due", lambda checkpoint: not checkpoint.path.exists()):
                try:
                    resumed = train()
                    break
                except KeyboardInterrupt:
                    interruption_count += 1
    error = _compute_relative_errors(resumed, expected).max().item()
    if not interruption_count or not np.isfinite(expected).all() or error > FLOAT32_TOLERANCE:
        raise CheckFailure(f"after {interruption_count} interruptions, the result differs by {error:.0e}")
    return f"within {error:.0e} of an uninterrupted run, after {interruption_count} interruptions"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", help="by default, the first working GPU, or else the CPU")
    parser.add_argument("--small", action="store_true", help="time three layers instead of VGG16")
    options = parser.parse_args()
    try:
        device = find_device(options.device)
    except bioattn.InputError as error:
        sys.exit(str(error))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"torch {torch.__version__} on {name}")
    checks, failed = DeviceChecks(str(device), options.small), False
    for check in CHECK_NAMES:
        start = time.perf_counter()
        try:
            with suppress_output(), use_empty_cache():
                verdict = f"ok, {getattr(checks, check)()}"
        except Exception:  # the remaining checks are still informative
            verdict, failed = f"FAILED\n{traceback.format_exc()}", True
        print(f"{check:24}{time.perf_counter() - start:5.0f} s  {verdict}", flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
