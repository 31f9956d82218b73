"""Gains that are computed from clips of a voice, and `listen`, which applies them."""

import pickle

import numpy as np
import pytest
import soundfile
import torch
from reference import compute_hooked_features

import bioattn
from bioattn import InputError

MODEL = "zoo:spectrogram_reader"
SMALL_OPTIONS = {"model": MODEL, "precision": "float32", "fit_items": 20, "quiet": True}
SOUND_FORMAT = bioattn.LogMel().form


@pytest.fixture(scope="module")
def observer(hums):
    backbone = bioattn.load_backbone(MODEL, hums)
    settings = {"task": "readout", "fit_items": 20, "fit_trials": 64, "precision": "float32"}
    return bioattn.Observer(backbone, hums, "cue-freq", **settings)


@pytest.fixture(scope="module")
def trained(hums):
    return bioattn.train_together(MODEL, hums, "cue-freq", steps=100)


def read_clips(corpus, speaker, word):
    rows = corpus.items.query("category == @speaker and report == @word and split == 'test'").index
    return [clip[:6000] for clip in corpus.read(rows, SOUND_FORMAT)]


@pytest.mark.parametrize("split", ["fit", "test"])
def test_cue_clips_are_fit_clips_of_speaker_with_other_words(observer, split):
    trials = observer.using(task="detection").trials(80, "mid", split=split)
    clip_sets = trials.cue_clips()
    assert {len(set(row)) for row in np.hstack([clips.items for clips in clip_sets]).tolist()} == {3}
    for clips, subset_clips in zip(clip_sets, trials[7:20].cue_clips(), strict=True):
        assert (clips.labels("category") == "mid").all()
        assert (clips.labels("report") != trials.labels("report")).all()
        assert (clips.labels("split") == "fit").all()
        assert len(np.unique(clips.items)) > 4
        np.testing.assert_array_equal(subset_clips.items, clips.items[7:20])


@pytest.mark.parametrize("masker", ["noise", "babble"])
def test_cue_words_are_independent_of_target_with_other_maskers(observer, masker):
    trials = observer.trials(100, condition={"masker": masker})
    words = np.hstack([clips.labels("report") for clips in trials.cue_clips()])
    assert np.mean(words == trials.labels("report")[:, :1]) == pytest.approx(1 / 5, abs=0.03)


def test_cue_gains_match_formula(observer):
    trials, (source,) = observer.trials(6, "low"), observer.mechanism.sources
    gains, _ = source.fitted(observer, observer.backbone.sites[1:2], "low")
    mean = np.mean([gains.made.embedding.embed_stimuli(clips.render()) for clips in trials.cue_clips()], 0)
    e = mean[:, :3] * np.sqrt(3) / np.linalg.norm(mean[:, :3], axis=1, keepdims=True)
    bands = observer.backbone.sites[1].extent[0]
    w, c, k = (tensor.numpy() for tensor in gains.parameters())
    m = np.pad(mean[:, 3:].reshape(6, bands, -1), ((0, 0), (1, 1), (0, 0)))
    convolved = sum(m[:, offset : offset + bands] @ k[..., offset].T for offset in range(3))
    assert convolved.std() > 0.1
    expected = 2 / (1 + np.exp(-(e @ w.T + convolved.reshape(6, -1) + c)))
    actual = 1 + observer.attention(trials, 2).modulations[0].f
    np.testing.assert_allclose(actual[..., 0].mT.flatten(1), expected, atol=1e-4)


def test_embedding_separates_speakers_of_test_clips(observer):
    (source,) = observer.mechanism.sources
    embedding = source.make(observer, observer.backbone.sites, []).embedding
    items = observer.clean_test()
    identities = embedding.embed_stimuli(
        bioattn.make_stimuli(observer.backbone, observer.corpus, items["id"])
    )
    identities = identities[:, : embedding.identity_size]
    is_same_speaker = np.equal.outer(*[items["category"].to_numpy(str)] * 2)
    assert (identities @ identities.T)[is_same_speaker].min() > (identities @ identities.T)[
        ~is_same_speaker
    ].max()


@pytest.mark.parametrize("clips", [1, 4])
def test_cue_gains_select_voice_in_frozen_network(hums, clips):
    options = {
        "data": hums,
        "task": "readout",
        "layers": "together",
        "betas": 1,
        "trials": 40,
        **SMALL_OPTIONS,
    }
    names = ["cue-freq", "cue-freq:swapped"]
    result = bioattn.run_sweep("audio", attention=names, fit_trials=64, cue_clips=clips, **options)
    curves = bioattn.measure_by_beta(result).sel(beta=1).isel(layer=0)
    assert curves["accuracy"].sel(attention=names[0]) > 0.8
    assert curves["distractor_errors"].sel(attention=names[1]) > 0.8
    assert {len(names.split(" + ")) for names in result["readout"]["cue_source"].values.flat} == {clips}


def test_listen_reports_word_of_cued_voice(trained, observer, hums):
    mixture = read_clips(hums, "low", "1")[0] + read_clips(hums, "high", "3")[0]
    for listener in (trained, observer, pickle.loads(pickle.dumps(trained))):
        for speaker, word in (("low", "1"), ("high", "3")):
            clips = read_clips(hums, speaker, "0")
            assert bioattn.listen(listener, mixture, clips, rate=16_000).word == word
            assert bioattn.listen(listener, mixture, clips[0], rate=16_000).word == word


def test_listen_matches_forward_hook(trained, hums):
    mixture = read_clips(hums, "low", "1")[0] + read_clips(hums, "high", "3")[0]
    result = bioattn.listen(trained, mixture, read_clips(hums, "low", "0"), rate=16_000, beta=0.5)
    sound = np.pad(mixture - mixture.mean(), (0, 10_000)) * 0.05 / mixture.std()
    gains = {str(name): torch.tensor(result.gains[name].values)[..., None] for name in result.gains}
    hooks = {
        site.name.removeprefix("relu"): lambda x, site=site: x * gains[site.name] for site in trained.sites
    }
    features = compute_hooked_features(trained.model, trained.preprocess([sound, sound]), hooks)
    np.testing.assert_allclose(
        result.probability, trained.trained.readouts(features)[0, :5].softmax(0), atol=1e-4
    )
    unattended = bioattn.record(trained, sound, 1)["relu1"][0]
    np.testing.assert_allclose(result.activity["relu1"], unattended * gains["relu1"].numpy(), atol=1e-4)
    assert 0.5 <= result.gains["relu1"].min() < 0.9


def test_listen_accepts_files_at_any_rate_and_level(trained, hums, tmp_path):
    import soxr

    mixture, clip = (
        read_clips(hums, "low", "1")[0] + read_clips(hums, "high", "3")[0],
        read_clips(hums, "low", "0")[0],
    )
    resampled = soxr.resample(clip, 16_000, 44_100)
    soundfile.write(tmp_path / "voice.wav", np.c_[resampled, resampled] * 2, 44_100)
    soundfile.write(tmp_path / "mixture.flac", np.pad(mixture, 20_000) / 10, 16_000)
    from_files = bioattn.listen(trained, tmp_path / "mixture.flac", str(tmp_path / "voice.wav"))
    from_arrays = bioattn.listen(trained, mixture, clip, rate=16_000)
    np.testing.assert_allclose(from_files.probability, from_arrays.probability, atol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rate": None}, "needs rate="),
        ({"voice": []}, "at least one clip"),
        ({"voice": np.zeros(4000)}, "silent"),
        ({"voice": "nowhere.wav"}, "there is no audio file"),
        ({"mixture": np.ones((4000, 2))}, r"shape \(sample,\)"),
        ({"mixture": np.sin(np.arange(40_000))}, "lasts 2.50 s and the network hears 1 s"),
        ({"layer": 1}, "trained to attend at"),
        ({"beta": np.nan}, "finite"),
        ({"listener": "audio-cnn"}, "listener must be an audio Backbone"),
    ],
)
def test_listen_rejects_invalid_arguments(trained, arguments, message):
    tone = np.sin(np.arange(4000))
    with pytest.raises(InputError, match=message):
        bioattn.listen(**{"listener": trained, "mixture": tone, "voice": tone, "rate": 16_000} | arguments)


def test_listen_requires_cue_gains(observer):
    tone = np.sin(np.arange(4000))
    for listener, message in (
        (observer.backbone, "has no cue gains"),
        (observer.using("tuning"), "not tuning"),
    ):
        with pytest.raises(InputError, match=message):
            bioattn.listen(listener, tone, tone, rate=16_000)
