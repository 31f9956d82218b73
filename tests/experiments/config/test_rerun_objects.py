"""A rerun from config.toml is the same experiment, or is rejected."""

import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import bioattn
from bioattn import InputError
from bioattn.experiments.config.object_state import format_state, parse_literals

SOURCE = """
from dataclasses import dataclass
import bioattn, zoo

@dataclass(frozen=True)
class Faded(bioattn.Display):
    share: float = 0.5
    ceiling: float = 100.0
    tint: tuple = (0, 0, 0)
    mask: object = None

    def compose(self, items, places, canvas):
        mixed = self.share * items[0] + (1 - self.share) * items[1] + self.tint
        return mixed.clip(0, self.ceiling) * (1 if self.mask is None else self.mask)

class Scaled(bioattn.Rule):
    def __init__(self, scale=1):
        self.scale = scale

    def apply(self, activity, f, beta, mean_activity):
        return activity * (1 + self.scale * beta * f)

class Presence(bioattn.Task):
    def answers(self, trials):
        return trials.present

def scale_tuning(responses, categories, scale=1):
    return scale * bioattn.tuning_values(responses, categories)

def build_model(crop=1.0):
    return bioattn.Backbone(zoo.chain().model, bioattn.Pixels(32, crop), name="mine")
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("user_parts.py").write_text(SOURCE)
    yield __import__("user_parts")
    sys.modules.pop("user_parts", None)


@pytest.fixture
def run_first(sweep, module, monkeypatch):
    monkeypatch.setattr("bioattn.output.sweeps.render_figure_files", lambda *args: {})
    monkeypatch.setattr("bioattn.plots.gain_by_layer", lambda *args, **kwargs: None)
    options = {"task": "detection", "layers": 3, "betas": 1, "trials": 4, "categories": "a", "out": "first"}
    return lambda **overrides: sweep(**options | overrides)


def run_config(directory="first", **options):
    return bioattn.run_sweep(config=f"{directory}/config.toml", quiet=True, **options)


def test_rerun_restores_fields_of_user_display(run_first, module):
    expected = run_first(display=module.Faded(np.array([0.3, 0.7]), ceiling=np.inf, tint=(9, 0, 0)))
    xr.testing.assert_equal(run_config(display="user_parts:Faded", out="second"), expected)
    xr.testing.assert_equal(run_config("second"), expected)
    with pytest.raises(InputError, match=r"share = \[0.3, 0.7\] for the display faded, but it is now 0.5"):
        run_config(display=module.Faded())
    assert run_config(display=module.Faded([0.1]))["detection"]["share"].values.tolist() == [0.1] * 4
    assert run_config(display="array")["detection"].attrs["display"] == "array"


def test_rerun_restores_builtin_display_object(run_first):
    expected = run_first(display=bioattn.Array(range(1, 3), grid=3))
    xr.testing.assert_equal(run_config(), expected)


def test_rerun_rejects_display_without_its_array(run_first, module):
    run_first(display=module.Faded(mask=np.tri(32)[..., None]))
    with pytest.raises(InputError, match="mask = <ndarray"):
        run_config(display="user_parts:Faded")


def test_rerun_rejects_components_that_lost_their_state(run_first, module):
    task = module.Presence()
    task.absent = 0.25
    objects = {
        "rules": {"scaled": module.Scaled(2)},
        "sources": {"mine": partial(module.scale_tuning, scale=3)},
        "task": task,
    }
    expected = run_first(attention="mine-scaled", trials=8, **objects)
    xr.testing.assert_equal(run_config(**objects), expected)
    for overrides, message in [
        ({"rules": "scaled=user_parts:Scaled"}, "scale = 2 .* now 1"),
        ({"sources": "mine=user_parts:scale_tuning"}, "scale = 3 .* now missing"),
        ({"task": "user_parts:Presence"}, "absent = 0.25"),
    ]:
        with pytest.raises(InputError, match=message):
            run_config(**objects | overrides)
    changed = run_config(**objects | {"rules": {"scaled": module.Scaled(3)}})
    assert not changed.equals(expected)


def test_rerun_rejects_named_model_or_corpus_that_differs_from_object(run_first, module, pictures):
    objects = {"model": module.build_model(0.8), "data": bioattn.load_corpus(pictures, seed=1)}
    run_first(**objects)
    for overrides in ({"model": "user_parts:build_model"}, {"data": pictures}):
        with pytest.raises(InputError, match=f"hash = .* for the {next(iter(overrides))}"):
            run_config(**objects | overrides)


def test_config_records_numpy_values_and_infinity(run_first):
    factors = {"ceiling": np.array([200, np.inf]), "share": (share for share in np.float32([0.3]))}
    expected = run_first(display="user_parts:Faded", factors=factors, betas=np.array(0.5), seed=np.int64(1))
    saved = tomllib.loads(Path("first/config.toml").read_text("utf-8"))
    assert (saved["factors"]["ceiling"], saved["betas"], saved["seed"]) == ([200, np.inf], [0.5], 1)
    assert set(expected["detection"]["share"].values) == {0.3}
    xr.testing.assert_equal(run_config(), expected)


def test_format_state_round_trips_literals():
    values = {"a": None, "b": (1,), "c": [-np.inf, "it's"], "d": np.float64(0.1), "e": {1: np.eye(2)}}
    state = format_state(partial(print, **values))
    assert parse_literals(state) == {name: values[name] for name in "abcd"}
    assert state["e"] != format_state(partial(print, e={1: np.ones((2, 2))}))["e"]
