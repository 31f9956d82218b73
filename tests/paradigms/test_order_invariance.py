"""No result depends on the order of a table's rows, or on the other cues and conditions of a run."""

import numpy as np
import pandas as pd
import pytest
import torch
import zoo
from PIL import Image

import bioattn

OPTIONS = {"layers": 2, "betas": [0.5, 1], "fit_items": 8, "fit_trials": 16, "precision": "float32"}


class RandomPerTrial(bioattn.Control):
    by_trial = is_random = True

    def pattern(self, f, rng):
        return f * torch.tensor(rng.random((len(f), 1, 1, 1)), dtype=f.dtype)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("stimuli"), np.random.default_rng(0)
    for index in range(24):
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32)).save(
            directory / f"{index}.png"
        )
    return directory


@pytest.fixture
def table():
    rows = [(f"{n}.png", "ab"[n % 2], ["yes", "no"][n // 2 % 2], f"g{n % 20}", n // 12) for n in range(24)]
    return pd.DataFrame(rows, columns=["path", "cue", "answer", "group", "block"])


@pytest.fixture
def run_sweep(pictures, directory):
    def run_sweep(stimuli=None, **options):
        if isinstance(stimuli, pd.DataFrame):
            stimuli.to_csv(directory / "table.csv", index=False)
            stimuli = directory / "table.csv"
        options = OPTIONS | {"task": "detection", "quiet": True} | options
        return bioattn.run_sweep("vision", model=zoo.chain(), data=pictures, stimuli=stimuli, **options)

    return run_sweep


def list_scores(result, *key):
    trials = bioattn.tabulate_trials(result).sort_values(["attention", "beta", *key], ignore_index=True)
    return trials[["attention", "beta", *key, "item_1", "half", "chosen", "score"]]


@pytest.mark.slow
def test_sweep_ignores_table_row_order(run_sweep, table):
    options = {"attention": ["tuning", "cue", bioattn.Mechanism("cue", control=RandomPerTrial())]}
    expected, actual = (
        run_sweep(rows, conditions="block", **options)
        for rows in (table, table.sample(frac=1, random_state=0))
    )
    pd.testing.assert_frame_equal(list_scores(actual, "stimulus"), list_scores(expected, "stimulus"))
    columns = ["attention", "block", "gain", "gain_low", "gain_high", "gain_p"]
    pd.testing.assert_frame_equal(bioattn.summarize(actual)[columns], bioattn.summarize(expected)[columns])


def test_cue_clips_ignore_array_order(pictures, directory):
    observer = bioattn.Observer(zoo.chain(), pictures, "cue", fit_items=8, fit_trials=16)
    stimuli = np.stack([Image.open(directory / f"{index}.png") for index in range(4)])
    expected, actual = (observer.respond(x, "a", 2, 1)["score"].values for x in (stimuli, stimuli[::-1]))
    np.testing.assert_allclose(actual[::-1], expected, atol=1e-4)


@pytest.mark.slow
def test_scores_ignore_category_order_and_other_conditions(run_sweep):
    options = {"trials": 8, "attention": ["tuning", "cue", "tuning:wrong-cue"]}
    expected = run_sweep(categories=["a", "b"], set_sizes=[3], **options)
    actual = run_sweep(categories=["b", "a"], set_sizes=[4, 3], **options)
    expected, actual = expected["detection"].to_dataset(), actual["detection"].to_dataset()
    selected = actual.sel(category=["a", "b"]).isel(trial=actual["set_size"] == 3)
    np.testing.assert_array_equal(selected["source"][..., :3], expected["source"])
    np.testing.assert_allclose(selected["score"], expected["score"], atol=1e-4)


def test_sweep_accepts_own_export(run_sweep, table, directory, tmp_path, monkeypatch):
    expected = run_sweep(table, conditions="block")
    path, _ = bioattn.export_result(expected, tmp_path / "export")
    monkeypatch.chdir(directory)
    actual = run_sweep(path, conditions="block")
    pd.testing.assert_frame_equal(list_scores(actual, "stimulus"), list_scores(expected, "stimulus"))


def test_sweep_rejects_contradictory_answers(run_sweep, table):
    repeated = table.iloc[[0, 0]].assign(answer=["present", "absent"])
    with pytest.raises(bioattn.InputError, match=r"lines 2 and 27 .*0\.png.* 'yes' and 'absent'"):
        run_sweep(pd.concat([table, repeated]))
