"""User-defined displays, tasks and mechanisms behave as built-in ones do, and are validated."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import xarray as xr
import zoo
from PIL import Image
from reference import compute_hooked_features
from torch import nn

import bioattn
from bioattn import InputError, Mechanism

SMALL_OPTIONS = {"layers": 2, "categories": ["a", "b"], "fit_items": 8, "fit_trials": 16}


@pytest.fixture(scope="module")
def run_sweep(sweep):
    backbone = bioattn.load_backbone("zoo:chain")
    return lambda **options: sweep(**SMALL_OPTIONS | {"model": backbone, "task": "detection"} | options)


@pytest.fixture(scope="module")
def observer(pictures):
    return bioattn.Observer("zoo:chain", pictures, fit_items=8, precision="float32")


def select_scores(result, task="detection", **selection):
    return result[task]["score"].sel(selection).values


@dataclass(frozen=True)
class Faded(bioattn.Display):
    share: float = 0.5
    name = "merged"  # so that it samples the same items as the built-in display

    def __post_init__(self):
        vars(self)["rest"] = 1 - np.asarray(self.share)

    def compose(self, items, places, canvas):
        return self.share * items[0] + self.rest * items[1]


def test_display_field_list_creates_conditions(run_sweep):
    result = run_sweep(display=Faded(share=[0.5, 0.9]))
    table = bioattn.summarize(result)
    assert table["share"].tolist() == [0.5, 0.9]
    assert select_scores(bioattn.select_condition(result, share=0.5)) == pytest.approx(
        select_scores(run_sweep()), abs=1e-4
    )
    assert bioattn.plots.accuracy_by_condition(result).get_xlabel() == "share"
    # Whatever a display derives from its fields is derived again in each condition.
    by_name = run_sweep(display="test_extending:Faded", factors="share=0.5,0.9")
    np.testing.assert_array_equal(select_scores(by_name), select_scores(result))


def test_edited_display_or_rule_is_recomputed(run_sweep, tmp_path):
    def build_options(factor):
        class Dim(bioattn.Display):
            def compose(self, items, places, canvas):
                return factor * (items[0] + items[1])

        class Capped(bioattn.Rule):
            def apply(self, activity, f, beta, mean_activity):
                return activity * (1 + beta * f).clamp(0, 1 + factor if beta > 1 else 100)

        return {"display": Dim()}, {"attention": Mechanism("tuning", Capped())}

    for original, edited in zip(build_options(0.5), build_options(0.25), strict=True):
        assert not np.allclose(
            select_scores(run_sweep(**original), beta=2),
            select_scores(run_sweep(**edited), beta=2),
            atol=1e-3,
        )
    run_sweep(**build_options(0.5)[0], out=tmp_path)
    with pytest.raises(InputError, match="different experiment"):
        run_sweep(**build_options(0.25)[0], out=tmp_path)


def test_set_sizes_share_item_size_and_spatial_cue_marks_target_cell(run_sweep, pictures):
    result = run_sweep(set_sizes=[1, 2, 9], attention=["spatial", "spatial:wrong-cue"], betas=1)["detection"]
    item_counts = (result["source"] != "").sum("item")
    assert (item_counts == result["set_size"]).all()
    assert (result["source_category"].isel(item=slice(1, None)) != result["category"]).all()
    targets = result["source"].isel(item=0).where(result["truth"], "").values.reshape(2, 3, 8)
    assert (targets == targets[:, :1]).all()

    display = bioattn.Array(set_size=[1, 2, 9])
    observer = bioattn.Observer(zoo.chain(), pictures, "spatial", display=display, fit_items=8)
    trials = observer.trials(18, "a", condition={"set_size": 1})
    assert len(set(trials.places[:9, 0])) > 4
    is_occupied = trials.render().any(-1)
    assert (is_occupied.sum((1, 2)) == 10 * 10).all()
    f = observer.attention(trials, 1).modulations[0].f[:, 0].numpy()
    assert f[is_occupied].mean() > 0.8
    assert f[~is_occupied].mean() < -0.95


def test_gratings_fill_more_cells_than_colours(gratings):
    observer = bioattn.Observer(zoo.chain(), gratings, display=bioattn.Array(16), fit_items=2)
    colours = observer.trials(4, "0").labels("report")
    assert colours.shape == (4, 16)
    assert (colours[:, 1:] != colours[:, :1]).all()


class Warm(bioattn.Task):
    choices = ("cold", "warm")

    def answers(self, trials):
        return np.where(np.isin(trials.labels("category")[:, 0], ["a", "d"]), "warm", "cold")


class BesideGreen(bioattn.Task):
    absent = 0
    fitted_on = "clutter"

    def answers(self, trials):
        return np.isin(trials.labels("category")[:, 1], ["b", "d", "e"])


def test_user_tasks_are_scored_summarized_and_saved(run_sweep, tmp_path):
    result = run_sweep(task=[Warm, BesideGreen(), "detection"], fit_trials=64, out=tmp_path)
    assert result["warm"]["truth"].sel(category="a").values.tolist() == ["warm"] * 8
    assert (result["beside_green"]["source_category"].isel(item=0) == result["warm"]["category"]).all()
    assert "from the cue alone" in result["warm"].attrs["notes"]
    assert result["warm"].attrs["weighted"] > result["detection"].attrs["weighted"]
    assert result["warm"].attrs["clean_accuracy"] > 0.8
    table = bioattn.summarize(bioattn.load_result(tmp_path)).set_index("task")
    assert table["auc"].notna().to_dict() == {"detection": True, "warm": False, "beside_green": True}


class Exponential(bioattn.Rule):
    def apply(self, activity, f, beta, mean_activity):
        return activity.mul_((beta * f).exp())  # in place, which must not affect other passes


class Squared(bioattn.Source):
    def values(self, observer, site, trials):
        responses = observer.responses(site.name)
        return bioattn.tuning_values(responses, responses.index).loc[trials.cue] ** 2


class Rolled(bioattn.Control):
    def pattern(self, f, rng):
        return f.roll(1, dims=1)


def test_user_source_rule_and_control_match_forward_hook(run_sweep, observer):
    result = run_sweep(attention=[Mechanism(Squared(), Exponential(), Rolled()), "tuning"])
    backbone, name = observer.backbone, "squared-exponential:rolled"
    f = torch.tensor(
        bioattn.compute_tuning(backbone, observer.corpus, fit_items=8, precision="float32")["relu4"]
        .sel(category="b")
        .values
    )
    hook = {"relu4": lambda x: x * (0.5 * (f**2).roll(1)).exp().view(-1, 1, 1)}
    features = compute_hooked_features(
        backbone.model, backbone.preprocess(observer.trials(8, "b").render()), hook
    )
    expected = observer.readouts("b")["score"]({"features": features})[:, 0].numpy()
    assert select_scores(result, attention=name, beta=0.5, category="b")[0] == pytest.approx(
        expected, abs=2e-3
    )
    np.testing.assert_array_equal(
        select_scores(result, attention="tuning"), select_scores(run_sweep(), attention="tuning")
    )

    components = {
        "sources": {"squared": Squared},
        "rules": {"exponential": Exponential},
        "controls": {"rolled": Rolled},
    }
    np.testing.assert_array_equal(
        select_scores(run_sweep(attention=name, **components))[0], select_scores(result, attention=name)
    )


def test_rule_cache_key_covers_full_size_sites(run_sweep):
    class Top(bioattn.Rule):
        def __init__(self, counts):
            self.counts = counts

        def apply(self, activity, f, beta, mean_activity):
            threshold = f.flatten(1).topk(min(self.counts[0], f.shape[1])).values[:, -1]
            return activity * (1 + beta * (f >= threshold))

    result = run_sweep(attention=[Mechanism("tuning", Top([count]), name=str(count)) for count in (10, 20)])
    assert not np.allclose(
        select_scores(result, attention="10"), select_scores(result, attention="20"), atol=1e-3
    )


def test_edited_source_file_is_reloaded(run_sweep, tmp_path):
    scores = []
    for sign in "+-":
        text = f"import bioattn\ndef f(*args):\n    return {sign}bioattn.tuning_values(*args)\n"
        (tmp_path / "edited_source.py").write_text(text)
        scores.append(
            select_scores(
                run_sweep(sources="f=edited_source:f", attention="f", code=tmp_path, betas=[-1, 1]),
                beta=[-1, 1],
            )
        )
    np.testing.assert_allclose(scores[0], scores[1][:, :, ::-1], atol=1e-4)


def test_factor_strings_are_parsed_by_field_type_and_keep_order(run_sweep):
    @dataclass(frozen=True)
    class Typed(bioattn.Merged):
        flip: bool = False
        mask: str = "none"

    result = run_sweep(display=Typed, factors=["flip=false,TRUE", "mask=low,2,high"], trials=4)
    assert bioattn.summarize(result)["flip"].tolist() == [False] * 3 + [True] * 3
    ax = bioattn.plots.accuracy_by_condition(bioattn.select_condition(result, flip=True))
    assert [label.get_text() for label in ax.get_xticklabels()] == ["low", "2", "high"]
    with pytest.raises(InputError, match="not 'no'"):
        run_sweep(display=Typed, factors="flip=no")


def test_remember_separates_callers_with_equal_keys(observer):
    site = observer.backbone.sites[0]
    assert observer.remember(site, lambda: "custom") == "custom"
    assert observer.mean_activity(site) > 0


def test_canvas_rng_differs_between_trials_with_equal_items(observer):
    class Noisy(bioattn.Array):
        def compose(self, items, places, canvas):
            return canvas.rng.random(canvas.shape)

    noisy = bioattn.Observer(observer.backbone, observer.corpus, display=Noisy(1), fit_items=8)
    assert len(np.unique(noisy.trials(200, "a")[:100].render()[:, 0, 0, 0])) == 100
    assert noisy.using(task="readout").paradigm.display.name == "noisy"


def test_accuracy_ignores_bias_to_majority_answer(run_sweep):
    class Rare(bioattn.Task):
        choices = ("rare", "common")
        fitted_on = "clutter"

        def answers(self, trials):
            return np.where(trials.labels("category")[:, 1] == "c", "rare", "common")

    result = run_sweep(task=Rare, attention="uniform", betas=-1, layers=3, trials=24)["rare"].to_dataset()
    assert (result["score"].sel(beta=-1).std("trial") < 1e-5).all()  # the layer is silenced
    assert (result["truth"] == "common").mean() > 0.6
    assert bioattn.summarize(result)["accuracy"].item() == pytest.approx(0.5)


def test_accuracy_ignores_bias_to_per_cue_base_rate(run_sweep):
    result = run_sweep(trials=40)["detection"].to_dataset()
    is_mostly_present = xr.DataArray([True, False], coords={"category": ["a", "b"]})
    truth = (result["trial"] % 10 > 1) == is_mostly_present
    biased = result.assign(
        truth=truth.T, score=0 * result["score"] + np.sign(result["beta"]) * (2 * is_mostly_present - 1)
    )
    row = bioattn.summarize(biased.assign_attrs(weighted=1)).iloc[0]
    assert [row["accuracy"], row["dprime"]] == pytest.approx([0.5, 0])


def test_user_learner_matches_built_in_learner(run_sweep):
    class Weights(nn.Module):
        def __init__(self, site):
            super().__init__()
            self.logs = nn.Parameter(torch.zeros(site.channels))

        def forward(self, trials, network):
            return [self.logs.expm1()]

    class UserLearner(bioattn.Learner):
        def make(self, observer, sites, cues):
            return Weights(*sites)

    result = run_sweep(attention=[UserLearner(), "learned"])
    assert not np.array_equal(
        select_scores(result, attention="user_learner", beta=2),
        select_scores(result, attention="user_learner", beta=0),
    )
    assert select_scores(result, attention="user_learner") == pytest.approx(
        select_scores(result, attention="learned"), abs=1e-4
    )


class Pooled(bioattn.Source):
    def values(self, observer, site, trials):
        return observer.measure(trials, [site])[site.point].mean(0)


def make_display_options(compose):
    return {
        "display": type("Custom", (bioattn.Display,), {"compose": lambda _, *arguments: compose(*arguments)})
    }


def make_rule_options(apply):
    return {
        "rules": {
            "custom": type("Custom", (bioattn.Rule,), {"apply": lambda _, *arguments: apply(*arguments[:3])})
        }
    }


def make_task_options(answers, **settings):
    return {
        "task": type("Custom", (bioattn.Task,), {"answers": lambda _, trials: answers(trials), **settings})
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (make_display_options(lambda items, places, canvas: items[0][1:]), "canvas.shape"),
        (make_display_options(lambda items, places, canvas: items[0] * np.nan), "NaN"),
        (
            make_display_options(lambda items, places, canvas: np.random.default_rng().random(canvas.shape)),
            "canvas.rng",
        ),
        (make_display_options(lambda items, places, canvas: items[5]), "Custom fails .IndexError"),
        ({"display": type("Custom", (bioattn.Array,), {"set_size": 2})}, "annotate it"),
        ({"display": bioattn.Display}, "abstract method.*compose"),
        ({"display": Faded, "factors": {"shares": [1]}}, "no factor shares.*it has share"),
        ({"display": "merged", "set_sizes": 2}, "no factor set_size"),
        ({"display": bioattn.Array(set_size=[5], grid=2)}, "4 places, too few for 5"),
        ({"set_sizes": 1, "attention": "tuning:swapped"}, "known distractor"),
        (make_rule_options(lambda x, f, beta: x * (2 + beta * f)), "β = 0"),
        (make_rule_options(lambda x, f, beta: x + beta * x.mean(0)), "others of its batch"),
        (make_rule_options(lambda x, f, beta: x * (1 + beta * f).log().exp()), "NaN"),
        ({"attention": Pooled()}, "depends on the other trials"),
        (make_display_options(lambda items, places, canvas: items[0] / 255), "from 0 to 255"),
        (make_task_options(lambda trials: trials.present, absent=1.5), "absent"),
        (make_task_options(lambda trials: trials.labels("category")[:, 0]), "unknown answer"),
        (make_task_options(lambda trials: trials.present[:1]), "an answer for each"),
        (make_task_options(lambda trials: trials.present, choices=("no", "yes")), "unknown answer"),
        ({"attention": ["tuning", Mechanism("uniform", name="tuning")]}, "two mechanisms are called tuning"),
    ],
)
def test_sweep_rejects_invalid_user_component(run_sweep, options, message):
    with pytest.raises(InputError, match=message):
        run_sweep(**options)


def write_table(directory, trials, save_stimulus, suffix, **columns):
    rows = pd.DataFrame(
        {"cue": trials.cues, "answer": np.where(trials.present, "Present", "absent"), **columns}
    )
    rows["path"] = [f"{index}.{suffix}" for index in rows.index]
    for name, stimulus in zip(rows["path"], trials.render(), strict=True):
        save_stimulus(directory / name, stimulus)
    rows.to_csv(directory / "trials.csv", index=False)
    return directory / "trials.csv"


def test_prerendered_images_match_scores_of_sampled_trials(sweep, run_sweep, pictures, tmp_path):
    observer = bioattn.Observer(zoo.chain(), pictures, display="array", fit_items=8)
    trials = observer.trials(8, ["a", "b"])[:-1]  # so that one cue has fewer

    def save_stimulus(path, picture):
        Image.fromarray(picture.astype(np.uint8)).save(path)

    table = write_table(
        tmp_path, trials, save_stimulus, "png", place=trials.places[:, 0], block=["x", "y"] * 7 + ["x"]
    )
    attention = {"attention": ["tuning", "spatial"]}
    actual = run_sweep(stimuli=table, trials=None, task=None, **attention)["detection"]
    expected = run_sweep(display="array", **attention)["detection"]
    is_valid = actual["half"] >= 0
    assert (is_valid.sum(), actual.attrs["weighted"]) == (15, 1)
    recorded = [
        bioattn.record(observer.using("spatial"), stimuli, 3, attend=2)[3] for stimuli in (table, trials)
    ]
    xr.testing.assert_allclose(*recorded, atol=1e-2)
    xr.testing.assert_allclose(actual["score"], expected["score"].where(is_valid), atol=1e-4)
    assert (actual["truth"] == expected["truth"]).all()
    assert "pooled over the table's columns block" in actual.attrs["notes"]
    by_block = run_sweep(stimuli=table, trials=None, conditions="block", attention="learned", fit_trials=16)
    assert bioattn.summarize(by_block).set_index("block")["n_trials"].to_dict() == {"x": 8, "y": 7}
    methods = bioattn.describe_methods(by_block)
    for phrase in (
        "15 test trials (2 cues) presented a ready-made stimulus",
        "*block* was x or y",
        "with Adam",
    ):
        assert phrase in methods
    for phrase in ("split into fit and test", "held fixed", "standard value"):
        assert phrase not in methods

    write_table(
        tmp_path, trials, save_stimulus, "png", place=np.where(trials.present, trials.places[:, 0], "")
    )
    with pytest.raises(InputError, match="give the answer away"):
        run_sweep(stimuli=table, trials=None, attention="spatial")


def test_prerendered_sounds_are_normalized_and_must_fit_window(hums, tmp_path):
    backbone = bioattn.load_backbone("audio-cnn", hums, untrained=True)
    options = {"model": backbone, "data": hums, "layers": 6, "fit_items": 8, "betas": 1, "quiet": True}
    trials = bioattn.Observer(backbone, hums, fit_items=8).trials(4, "low")
    noise = np.random.default_rng(0).normal(
        0, 0.02, (4, 16000)
    )  # so that they are not duplicates of fit items

    def run_at_amplitude(amplitude, repeats=1):
        def save_stimulus(path, sound):
            soundfile.write(path, amplitude * np.tile(sound + noise[int(path.stem)], repeats), 16000, "FLOAT")

        return bioattn.run_sweep(
            "audio", stimuli=write_table(tmp_path, trials, save_stimulus, "wav"), **options
        )

    loud, louder = run_at_amplitude(4), run_at_amplitude(6)
    assert select_scores(loud) == pytest.approx(select_scores(louder), abs=0.05)
    assert "dB from their level" in loud["detection"].attrs["notes"]
    with pytest.raises(InputError, match="hears only 1 s"):
        run_at_amplitude(1, repeats=2)


def test_prerendered_stimuli_must_not_overlap_training_data(hums, voices, tmp_path):
    rows = voices.items.groupby("category").head(1).index[:4]
    for row in rows:
        soundfile.write(tmp_path / f"{row}.wav", voices.decode(row, bioattn.LogMel().form)[:16000], 16000)
    table = pd.DataFrame({"path": [f"{row}.wav" for row in rows], "cue": "low", "answer": ["yes", "no"] * 2})
    table.to_csv(tmp_path / "trials.csv", index=False)
    options = {
        "data": hums,
        "attention": "cue",
        "train_together": True,
        "train_data": voices,
        "train_steps": 10,
    }
    with pytest.raises(InputError, match="on which the network is trained"):
        bioattn.run_sweep("audio", stimuli=tmp_path / "trials.csv", untrained=True, **options)


@pytest.mark.slow
def test_jointly_trained_backbone_works_in_any_sweep(hums):
    options = {"data": hums, "layers": 6, "trials": 4, "categories": "low", "fit_items": 4, "quiet": True}
    initial = bioattn.load_backbone("audio-cnn", hums, untrained=True)
    joint = bioattn.run_sweep(
        "audio", model=initial, attention="learned", train_together=True, train_steps=10, **options
    )
    trained = bioattn.train_together(initial, hums, "learned", 6, steps=10)
    mixed, frozen = (
        bioattn.run_sweep("audio", model=trained, attention=names, **options)
        for names in (["learned", "tuning"], ["tuning"])
    )
    assert "baseline of those gains was a copy" in bioattn.describe_methods(mixed)
    assert "ran with those gains off" in bioattn.describe_methods(frozen)
    for expected, name in ((joint, "learned"), (frozen, "tuning")):  # each has its own baseline at β = 0
        np.testing.assert_array_equal(
            select_scores(mixed, "readout", attention=name, beta=[0, 1]),
            select_scores(expected, "readout", attention=name, beta=[0, 1]),
        )
    with pytest.raises(InputError, match="was trained on"):
        bioattn.run_sweep("audio", model=trained, **options | {"data": swap_split(hums)})


def swap_split(corpus):
    is_test = corpus.items["split"] == "fit"
    return replace(
        corpus,
        items=corpus.items.assign(
            split=np.where(is_test, "test", "fit"), half=np.where(is_test, corpus.items.index % 2, -1)
        ),
    )
