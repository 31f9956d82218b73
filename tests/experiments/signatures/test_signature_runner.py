"""Whole runs of signatures, from Python and from the command line."""

import math
from pathlib import Path

import pandas as pd
import pytest
import zoo
from toy_models import OBSERVER_OPTIONS, CallbackSignature, OwnChannel

import bioattn
from bioattn import InputError
from bioattn._core.registry import SIGNATURES
from bioattn.cli.parser import main
from bioattn.signatures import Setup

COMMON_OPTIONS = {"precision": "float32", "fit_items": 20, "quiet": True}
AUDIO_OPTIONS = {
    "model": "zoo:spectrogram_reader",
    "layers": 1,
    "trials": 16,
    "betas": [0.1, 0.5],
    **COMMON_OPTIONS,
}
AUDIO_MECHANISMS = ["tuning-freq", "tuning-freq:shuffled", "uniform"]
USER_SIGNATURE = """
from bioattn.signatures import Signature, Value, groupings, jackknife

class Doubling(Signature):
    def measure(self, setup):
        trials, layer = setup.trials(), setup.layers[0]
        attended, unattended = (setup.responses(trials, attended=flag)[layer] for flag in (True, False))
        ratio = jackknife(lambda mask: attended[mask].sum() / unattended[mask].sum(), groupings(trials))
        yield Value("ratio", ratio, (1.9, 2.1), layer, decides=True)
"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("signatures")


@pytest.fixture(scope="module")
def audio_card(hums, output_directory):
    options = {"attention": AUDIO_MECHANISMS, "out": output_directory, "matched_modulation": 0}
    return bioattn.run_signatures("audio", data=hums, **options, **AUDIO_OPTIONS)


def assert_only_mechanism_agrees(card, signature_count):
    """Assert that the mechanism shifts the competition weights, and that no control passes any signature."""
    verdicts = card.verdicts.set_index("attention")[card.values["signature"].unique()]
    is_control = verdicts.index.str.contains("shuffled|uniform")
    assert len(verdicts.columns) == signature_count
    shifts = card.values.query("decides and measure == 'Δw, isolated stimuli unattended'")
    assert set(shifts.query("verdict == 'agrees'")["attention"]) == set(verdicts.index[~is_control])
    assert not (verdicts[is_control] == "agrees").any(axis=None)


@pytest.mark.slow
def test_run_signatures_controls_pass_no_auditory_signature(audio_card):
    assert_only_mechanism_agrees(audio_card, 4)


@pytest.mark.slow
def test_run_signatures_controls_pass_no_visual_signature(pictures):
    options = {
        "data": pictures,
        "model": "zoo:chain",
        "layers": [1, "together"],
        "betas": 0.3,
        **COMMON_OPTIONS,
    }
    mechanisms = ["tuning", "tuning:shuffled", "uniform"]
    card = bioattn.run_signatures("vision", attention=mechanisms, matched_modulation=0, **options)
    assert_only_mechanism_agrees(card, 6)


@pytest.mark.slow
def test_run_signatures_chooses_beta_on_half_0(audio_card, hums):
    result = bioattn.run_sweep(
        "audio", data=hums, attention=AUDIO_MECHANISMS, task="readout", **AUDIO_OPTIONS
    )
    summary = bioattn.summarize(result)
    assert audio_card.task["beta"].tolist() == summary["beta_half0"].tolist()
    assert audio_card.task["gain"].tolist() == summary["gain"].tolist()


@pytest.mark.slow
def test_setup_samples_cued_categories_from_half_1(hums):
    observer = bioattn.Observer(zoo.spectrogram_reader(), hums, fit_items=4)
    setup = Setup(observer, 1, 1, ["low", "mid", "top"], 5)
    pairs, with_absent = setup.trials(pairs=True), setup.trials(absent=True)
    assert set(pairs.labels("category").flat) == {"low", "mid", "top"}
    assert (len(pairs), with_absent.present.tolist()) == (15, ([True] * 5 + [False] * 5) * 3)
    assert {*pairs.labels("half").flat, *with_absent.labels("half").flat} == {"1"}


@pytest.mark.slow
def test_run_signatures_saves_every_table_and_figure(audio_card, output_directory):
    loaded = bioattn.load_scorecard(output_directory)
    for table in ("values", "curves", "task", "verdicts", "bias", "differences"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(audio_card, table), check_dtype=False)
    keys = {"signature", "attention", "layer", "recorded_layer", "beta"}
    assert keys | {"value", "low", "high", "verdict"} <= set(pd.read_csv(output_directory / "signatures.csv"))
    figure_names = {path.stem for path in output_directory.glob("*.png")}
    assert figure_names == {"scorecard", *audio_card.values["signature"]}


@pytest.mark.slow
@pytest.mark.usefixtures("audio_card")
def test_run_signatures_does_not_overwrite_different_experiment(hums, output_directory):
    with pytest.raises(InputError, match="different experiment"):
        bioattn.run_signatures("audio", data=hums, only="selection", out=output_directory, **AUDIO_OPTIONS)


def test_run_signatures_compares_mechanisms_at_matched_modulation(patch_observer, tmp_path):
    card = bioattn.run_signatures(
        "vision",
        data=patch_observer.corpus,
        model=patch_observer.backbone,
        attention=[OwnChannel(), bioattn.Mechanism(OwnChannel(), "positive", name="positive"), "uniform"],
        layers=1,
        betas=0.5,
        trials=16,
        only=["modulation", "feature-similarity"],
        out=tmp_path,
        quiet=True,
        **OBSERVER_OPTIONS,
    )
    matched = card.matched.query("measure == 'attended ÷ ignored − 1' and recorded_layer == 'three'")
    assert matched["value"].tolist() == pytest.approx([0.26, 0.26], rel=0.03)
    assert set(matched["verdict"]) == {"does not apply"}  # β was chosen to give this value
    verdicts = card.matched_verdicts.set_index("attention")
    assert verdicts["feature-similarity"].tolist() == ["agrees", "disagrees", "does not apply"]
    assert verdicts.loc["positive", "beta"] == pytest.approx(math.sqrt(1.26) - 1, rel=0.02)

    differences = card.differences.query("measure == 'attended ÷ ignored − 1' and versus == 'positive'")
    assert differences["difference"].tolist() == pytest.approx([8 - 1.25], rel=1e-4)
    assert differences["p_holm"].item() < 0.001

    loaded = bioattn.load_scorecard(tmp_path)
    for table in ("matched", "differences", "matched_verdicts"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(card, table), check_dtype=False)
    assert pd.read_csv(tmp_path / "matched.csv").shape == card.matched.shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "cuing"}, "unknown signature"),
        ({"only": "cueing"}, "is for vision"),
        ({"only": ["selection", CallbackSignature(None), CallbackSignature(len)]}, "name callback is taken"),
        ({"betas": 0}, "other than 0"),
        ({"scenes": "nowhere"}, "a directory of sounds; got"),
        ({"scenes": "nowhere", "only": "selection"}, "is for the signature masking"),
    ],
)
def test_run_signatures_rejects_invalid_options_before_computing(hums, empty_cache, options, message):
    with pytest.raises(InputError, match=message):
        bioattn.run_signatures("audio", data=hums, **AUDIO_OPTIONS | options)
    assert not (empty_cache / "responses").exists()


@pytest.mark.slow
def test_signatures_command_runs_user_signature_and_detects_edits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source_path, values_path = Path("custom.py"), Path("run/signatures.csv")
    source_path.write_text(USER_SIGNATURE, "utf-8")
    flags = (
        "--model zoo:spectrogram_reader --attention uniform --betas 1 --trials 8 --fit-items 5 --layers late"
    )
    main(["signatures", "--modality", "audio", "--only", "custom:Doubling", "--out", "run", *flags.split()])
    assert "agrees" in capsys.readouterr().out
    assert pd.read_csv(values_path)["value"].item() == pytest.approx(2)

    expected = values_path.read_text("utf-8")
    rerun_arguments = ["signatures", "--config", "run/config.toml", "--out", "run", "--quiet"]
    main(rerun_arguments)
    assert values_path.read_text("utf-8") == expected

    source_path.write_text(USER_SIGNATURE.replace("mask: attended", "mask: 3 * attended"), "utf-8")
    with pytest.raises(SystemExit):
        main(rerun_arguments)
    assert "different experiment" in capsys.readouterr().err
    assert values_path.read_text("utf-8") == expected


@pytest.mark.slow
def test_published_values_have_citations_and_match_measure_names(audio_card):
    published = bioattn.signatures.published_values()
    assert published[["claim", "citation", "read"]].notna().all(axis=None)
    assert set(published["signature"]) == set(SIGNATURES)
    compared = published.query("signature in ['modulation', 'competition', 'selection'] and measure != ''")
    assert set(compared["measure"]) <= set(audio_card.values["measure"])
