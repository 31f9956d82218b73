"""Fits stop when their validation loss stops falling, and are not repeated."""

import numpy as np
import pytest
import torch
import zoo

import bioattn
from bioattn.attention.mechanisms import learned, module_adapter
from bioattn.models.training.checkpoints import Checkpoint
from bioattn.models.training.loop import minimize_loss
from bioattn.models.training.schedules import MAX_PLATEAUS, MAX_VALIDATIONS, PlateauSchedule


@pytest.mark.parametrize(
    ("losses", "validation_count"),
    [
        ([1, 2, 3, 4, 5, 0], MAX_PLATEAUS),
        ([1, 0.5, 0.6, 0.4, 0.399, 0.3, np.nan, 0], 3 + MAX_PLATEAUS),
        (np.linspace(9, 1, 2 * MAX_VALIDATIONS), MAX_VALIDATIONS),
    ],
)
def test_minimize_loss_stops_when_validation_loss_plateaus(losses, validation_count, tmp_path):
    x, remaining_losses, validated_values = torch.zeros(1, requires_grad=True), iter(losses), []

    def compute_loss():
        validated_values.append(x.item())
        return [next(remaining_losses)]

    settings = {"checkpoint": Checkpoint(tmp_path / "state"), "buffers": list, "validate": compute_loss}
    history = minimize_loss(lambda step: x.sum(), [x], PlateauSchedule(3), 0.1, **settings)
    assert history.steps == 3 * validation_count
    assert x.item() == validated_values[np.nanargmin(losses[: validation_count + 1])]
    if validation_count == MAX_PLATEAUS:
        # Under a constant gradient, Adam moves by its learning rate at every step, each time from 0.
        np.testing.assert_allclose(-np.array(validated_values[1:]), [0.2, 0.09, 0.027], rtol=1e-4)


@pytest.mark.parametrize(("attention", "module"), [("learned", learned), ("se", module_adapter)])
def test_observer_fits_once_per_cue(pictures, attention, module, monkeypatch):
    fits, fit = [], module.fit_parameters
    monkeypatch.setattr(module, "fit_parameters", lambda *args: fits.append(args[2].trials.cue) or fit(*args))
    observer = bioattn.Observer(zoo.residual(), pictures, attention, fit_items=4, fit_trials=16)
    for cue in "aaba":
        observer.attention(observer.trials(2, cue), 3)
    assert fits == ["a", "b"]
