"""Attention modules as mechanisms in a frozen network."""

import numpy as np
import pytest
import torch
import zoo
from reference import compute_hooked_features

import bioattn
from bioattn import InputError
from bioattn.analysis.summary import build_cost_columns
from bioattn.attention.mechanisms.mechanism import resolve_mechanism
from bioattn.attention.physiology.attention_context import compute_patterns
from bioattn.nn import MODULES, count_parameters, make_module


@pytest.fixture(scope="module")
def result(sweep):
    names = [*MODULES, "se:uncued", "se:wrong-cue"]
    return sweep(
        attention=names, layers=3, task="detection", categories="c", trials=60, betas=[0.5, 1], fit_trials=32
    )


def test_module_names_resolve_to_module_mechanisms():
    mechanisms = [bioattn.Mechanism(name) for name in MODULES]
    assert [mechanism.name for mechanism in mechanisms if mechanism.is_module] == list(MODULES)


@pytest.mark.parametrize(
    "name", ["se-freq", "se+tuning", "se-additive", "se:shuffled", "se:one-key", "tuning:uncued"]
)
def test_resolve_mechanism_rejects_invalid_module_names(name):
    with pytest.raises(InputError):
        resolve_mechanism(name)


@pytest.mark.slow
def test_module_sweep_adds_reference_mechanisms_and_costs(result):
    table = bioattn.summarize(result).set_index("attention")
    assert {"learned", "da:one-key"} <= set(table.index)
    assert (
        table[["auc_baseline_refit", "threshold_only", "fit_seconds", "still_improving"]].notna().all().all()
    )
    for name in MODULES:
        assert table["parameters"][name] == count_parameters(make_module(name, 48, identity=True))
    assert table["parameters"]["da"] - table["parameters"]["da:one-key"] == 48 * 48 + 48
    assert table["macs"]["da"] > table["macs"]["se"] > table["macs"]["learned"] > 0


@pytest.mark.slow
def test_modules_start_as_identity_and_reduce_loss(result):
    curves = result["detection"]["validation"].isel(layer=0, category=0).sel(attention=list(MODULES))
    np.testing.assert_allclose(curves[:, 0], curves[0, 0].item(), rtol=1e-4)
    assert (curves[:, 1:] != curves[:, 0]).any("check").all()
    assert (curves.min("check") < curves[:, 0]).mean() > 0.7


@pytest.mark.slow
def test_module_scores_match_forward_hook(result, pictures):
    backbone, corpus = zoo.chain(), bioattn.load_corpus(pictures)
    initial_hash = backbone.digest()
    observer = bioattn.Observer(backbone, corpus, "cbam", precision="float32", fit_trials=32)
    trials = observer.trials(60, "c")
    (modulation,), stimuli = observer.attention(trials, 3).modulations, trials.render()

    def apply_module(x):
        return x + 0.5 * (modulation.module(x / modulation.scale) * modulation.scale - x)

    features = compute_hooked_features(backbone.model, backbone.preprocess(stimuli), {"7": apply_module})
    expected = observer.readouts("c")["score"]({"features": features})[:, 0]
    scores = result["detection"]["score"].isel(layer=0, category=0)
    np.testing.assert_allclose(scores.sel(attention="cbam", beta=0.5), expected, atol=1e-3)
    assert abs(scores.sel(attention="cbam", beta=0) - expected.numpy()).max() > 0.01
    np.testing.assert_allclose(observer.respond(stimuli, "c", 3, 0.5)["score"][:, 0], expected, atol=1e-3)
    with bioattn.attend(backbone, observer, "c", 3, 0.5):
        torch.testing.assert_close(backbone(stimuli), backbone.model[-1](features))
    assert backbone.digest() == initial_hash
    assert (
        len({scores.sel(attention=name).values.tobytes() for name in ("se", "se:uncued", "se:wrong-cue")})
        == 3
    )


@pytest.mark.slow
def test_module_fit_is_independent_of_batch_size(pictures, tmp_path, monkeypatch):
    patterns = []
    for batch_size in (2, 256):
        monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / str(batch_size)))
        observer = bioattn.Observer(zoo.chain(), bioattn.load_corpus(pictures), "cam", precision="float32")
        observer.network.batch_size = batch_size
        patterns.extend(compute_patterns(observer, "c", 3).values())
    assert patterns[0].abs().max() > 0.01
    torch.testing.assert_close(*patterns, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_gam_gains_equal_its_alphas(pictures):
    backbone, corpus = zoo.chain(), bioattn.load_corpus(pictures)
    settings = {"precision": "float32", "fit_trials": 32}
    observer = bioattn.Observer(backbone, corpus, "gam", **settings)
    (modulation,) = observer.attention(observer.trials(4, "c"), 3).modulations
    f = (
        bioattn.compute_tuning(backbone, corpus, "gam", layers=3, **settings)["relu7"]
        .sel(category="c")
        .values
    )
    alphas = modulation.module(torch.ones(1, 48, 1, 1)).flatten().numpy()
    np.testing.assert_allclose(1 + f[f != 0], alphas[f != 0], rtol=1e-4)
    correlations = bioattn.correlate_gains(backbone, corpus, ["gam"], layers=[3], **settings)
    assert correlations.sel(reference="gradient").mean() > 0.3
    assert len(bioattn.plots.gain_correlations(correlations).lines) == 2


@pytest.mark.parametrize("model", ["zoo:listener", "zoo:spectrogram_reader"])
@pytest.mark.slow
def test_modules_fit_at_several_audio_sites(hums, model):
    options = {
        "attention": "se",
        "layers": "together",
        "trials": 4,
        "fit_trials": 16,
        "fit_items": 10,
        "betas": 1,
    }
    result = bioattn.run_sweep("audio", data=hums, model=model, categories="low", quiet=True, **options)
    for task in ("detection", "readout"):
        assert result[task]["validation"].sel(attention="se").std("check") > 0


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (np.linspace(1, 0.2, 9), 1),
        (np.r_[np.linspace(1, 0.5, 7), 0.495, 0.49], 0),
        (np.r_[[1] * 7, 0.5, 0.6], 0),
    ],
)
@pytest.mark.slow
def test_cost_columns_flag_unconverged_fit(result, curve, expected):
    task = result["detection"].to_dataset()
    padded_curve = np.r_[curve, np.nan, np.nan]
    template = task["validation"].isel(check=0).expand_dims(check=len(padded_curve), axis=-1)
    task = task.drop_dims("check").assign(
        validation=template.drop_vars("check", errors="ignore") * 0 + padded_curve
    )
    assert build_cost_columns(task, "se", "relu7")["still_improving"] == expected


@pytest.mark.slow
def test_module_plots_match_summary(result):
    table = bioattn.summarize(result)
    points = bioattn.plots.auc_against_parameters(result, table=table).lines[: len(table)]
    np.testing.assert_allclose([point.get_ydata()[0] for point in points], table["auc_gain_by_auc"])
    assert len(bioattn.plots.fit_curves(result).lines) == len(table)
