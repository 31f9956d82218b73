"""Shrink the default sizes, so that the manual's examples and the notebooks run in minutes on any processor.

Their code is what is tested. `python notebooks/run.py` runs the notebooks at their full size.
"""

import re
from dataclasses import replace

import bioattn
from bioattn._core.presets import MODALITIES
from bioattn.attention.mechanisms import fitting
from bioattn.models import audio_cnn, loading
from bioattn.models.training import schedules
from bioattn.models.vgg16 import load_vgg16
from bioattn.output.poster import composition, render

SIZE_ARGUMENT = re.compile(r"""\b((?:trials|fit_trials|steps)(?:=|": ))\d{2,}""")


def shrink_defaults(monkeypatch):
    """Patch the default model sizes, trial counts, training lengths and figure resolutions."""
    monkeypatch.setitem(
        loading.PRETRAINED, "vgg16", lambda: load_vgg16().changed(frontend=bioattn.Pixels(64))
    )
    monkeypatch.setattr(audio_cnn, "WIDTHS", (8, 8, 16, 16, 32, 32))
    monkeypatch.setattr(audio_cnn, "MAX_STEPS", 20)
    monkeypatch.setattr(render, "DPI", 30)
    monkeypatch.setattr(composition, "DPI", 10)
    monkeypatch.setattr(schedules, "MAX_VALIDATIONS", 1)
    monkeypatch.setattr(fitting, "MIN_VALIDATION_INTERVAL", 2)
    for name, defaults in MODALITIES.items():
        presets = {key: replace(preset, trials=8, fit_trials=16) for key, preset in defaults.presets.items()}
        monkeypatch.setitem(
            MODALITIES, name, replace(defaults, fit_items=10, fit_trials=16, clean_items=40, presets=presets)
        )


def shrink_code(code):
    """Return `code` with every trial or step count of two or more digits replaced by 16."""
    return SIZE_ARGUMENT.sub(r"\g<1>16", code)
