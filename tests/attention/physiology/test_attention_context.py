import numpy as np
import pytest
import torch
import xarray as xr
import zoo
from reference import compute_hooked_features, make_gain_edit

import bioattn
from bioattn import InputError


def test_attend_applies_gain_only_inside_block(backbone, tuning, stimuli):
    inputs, f = backbone.preprocess(stimuli), tuning["relu#2"].sel(category="b").values.copy()
    unattended = backbone(stimuli)
    with bioattn.attend(backbone, tuning, cue="B", layer=2, beta=2):
        from_arrays, from_tensor = backbone(stimuli), backbone(inputs)
    features = compute_hooked_features(backbone.model, inputs, {"relu#2": make_gain_edit(f, 2)})
    torch.testing.assert_close(from_arrays, backbone.model.head(features))
    assert torch.equal(from_arrays, from_tensor)
    assert not torch.allclose(from_arrays, unattended)
    assert torch.equal(backbone(stimuli), unattended)


def test_attend_accepts_tuning_from_file(backbone, tuning, stimuli, tmp_path):
    tuning.to_netcdf(tmp_path / "tuning.nc")
    outputs = []
    for dataset in (tuning, xr.load_dataset(tmp_path / "tuning.nc")):
        with bioattn.attend(backbone, dataset, "b", 2, 1, "additive"):
            outputs.append(backbone(stimuli))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("rule", ["multiplicative", "additive", "positive", "normalized"])
def test_attend_at_beta_zero_changes_nothing(backbone, tuning, stimuli, rule):
    unattended = backbone(stimuli)
    with bioattn.attend(backbone, tuning, "a", "together", 0, rule):
        assert torch.equal(backbone(stimuli), unattended)


def test_attend_removes_hooks_after_error(backbone, tuning, stimuli):
    unattended = backbone(stimuli)
    with pytest.raises(RuntimeError), bioattn.attend(backbone, tuning, "a", 1, 1):
        backbone(torch.zeros(2, 7, 32, 32))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in backbone.model.modules())
    assert torch.equal(backbone(stimuli), unattended)


def test_attend_propagates_gradients(backbone, tuning, stimuli):
    inputs = backbone.preprocess(stimuli).requires_grad_()
    with bioattn.attend(backbone, tuning, "a", "together", 0.5):
        (gradient,) = torch.autograd.grad(backbone(inputs).sum(), inputs)
    assert gradient.abs().sum() > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cue": "z"}, "a, b, c"),
        ({"layer": 4}, "1 to 3"),
        ({"beta": np.nan}, "finite"),
        ({"rule": "x"}, "additive"),
        ({"backbone": "zoo:residual"}, "backbone must be a Backbone"),
        ({"tuning": None}, "tuning must be from compute_tuning"),
    ],
)
def test_attend_rejects_invalid_argument(backbone, tuning, overrides, message):
    arguments = {"backbone": backbone, "tuning": tuning, "cue": "a", "layer": 1, "beta": 1}
    with pytest.raises(InputError, match=message):
        bioattn.attend(**arguments | overrides)


def test_attend_rejects_tuning_from_other_weights(tuning):
    with pytest.raises(InputError, match="other weights"):
        bioattn.attend(bioattn.Backbone(zoo.Residual(), zoo.SMALL), tuning, "a", 1, 1)


def test_attend_warns_outside_with_block(backbone, tuning):
    with pytest.warns(RuntimeWarning, match="outside a with block"):
        bioattn.attend(backbone, tuning, "a", 1, 1)
