"""A network is never tested on the items or speakers that it was trained on."""

import copy
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn

import bioattn
from bioattn import InputError
from bioattn.models.audio_cnn import AudioCNN
from bioattn.models.leakage import check_speaker_leakage, record_training_items

SWEEP_OPTIONS = {"task": "readout", "layers": 6, "betas": 1, "trials": 8, "fit_items": 10, "quiet": True}


@pytest.fixture(scope="module")
def audio_backbone(voices):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bioattn.models.audio_cnn.MAX_STEPS", 8)
        return bioattn.load_backbone("audio-cnn", voices)


def test_leakage_check_rejects_other_split_of_training_corpus(audio_backbone, voices):
    resplit = bioattn.load_corpus("voices", seed=1)
    test_items = resplit.items[resplit.items["split"] == "test"]
    leaked_count = test_items["id"].isin(voices.fit_items()["id"]).sum()
    message = f"trained on {leaked_count} of the {len(test_items)} test items"
    with pytest.raises(InputError, match=message):
        bioattn.run_sweep("audio", model=audio_backbone, seed=1, **SWEEP_OPTIONS)
    with pytest.raises(InputError, match=message):
        bioattn.sample_trials(audio_backbone, resplit)
    with pytest.raises(InputError, match=message):
        bioattn.measure_responses(audio_backbone, resplit, split="test", fit_items=2)
    assert len(bioattn.sample_trials(audio_backbone, voices, seed=1)) == 6


def test_training_record_follows_copies_submodules_and_pickles(audio_backbone):
    resplit = bioattn.load_corpus("voices", seed=1)
    wrapped = bioattn.Backbone(nn.Sequential(copy.deepcopy(audio_backbone.model)), audio_backbone.frontend)
    headless = bioattn.Backbone(nn.Sequential(*audio_backbone.model.features[:6]), audio_backbone.frontend)
    for backbone in (wrapped, headless, pickle.loads(pickle.dumps(audio_backbone))):
        with pytest.raises(InputError, match="trained on"):
            bioattn.sample_trials(backbone, resplit)
    assert len(bioattn.sample_trials(bioattn.load_backbone(audio_backbone, untrained=True), resplit)) == 6


@pytest.mark.slow
def test_leakage_check_recognizes_renamed_training_images(pictures, tmp_path):
    corpus = bioattn.load_corpus(pictures)
    backbone = bioattn.trained_backbone("none", data=corpus, size=16, epochs=1, model="resnet18")
    assert len(bioattn.sample_trials(backbone, corpus)) == 6
    for index, row in corpus.fit_items().iterrows():
        (directory := tmp_path / f"class-{row['category']}").mkdir(exist_ok=True)
        shutil.copy(pictures / row["id"], directory / f"new-{index}.png")
    with pytest.raises(InputError, match=r"trained on (\d+) of the \1 test items"):
        bioattn.sample_trials(backbone, bioattn.load_corpus(tmp_path))


def test_state_dict_carries_record_to_another_cache(audio_backbone, voices, tmp_path, empty_cache):
    torch.save(audio_backbone.model.state_dict(), tmp_path / "state.pt")
    restored = bioattn.load_backbone("audio-cnn", voices, untrained=True)
    restored.model.load_state_dict(torch.load(tmp_path / "state.pt"))
    with pytest.raises(InputError, match="trained on"):
        bioattn.sample_trials(restored, bioattn.load_corpus("voices", seed=1))


def test_cache_recognizes_weights_in_module_without_hooks(audio_backbone):
    model = AudioCNN(audio_backbone.frontend.bands, audio_backbone.model.classifier.out_features)
    model.load_state_dict(dict(audio_backbone.model.state_dict()))
    with pytest.raises(InputError, match="trained on"):
        bioattn.sample_trials(
            bioattn.Backbone(model, audio_backbone.frontend), bioattn.load_corpus("voices", seed=1)
        )


@pytest.mark.slow
def test_leakage_check_rejects_network_trained_on_held_out_speakers(audio_backbone, voices):
    training_corpus, held_out = bioattn.hold_out(voices, 3)
    joint_options = SWEEP_OPTIONS | {"attention": "cue", "train_together": True}
    for options in ({"data": held_out} | SWEEP_OPTIONS, {"hold_out": 3} | joint_options):
        with pytest.raises(InputError, match="must be held out"):
            bioattn.run_sweep("audio", model=audio_backbone, **options)
    # The same speakers in other clips, in a corpus that is not a HeldOutCorpus.
    other_clips = replace(voices, items=held_out.items[held_out.items["split"] == "test"])
    with pytest.raises(InputError, match="must be held out"):
        check_speaker_leakage(audio_backbone.model, audio_backbone.name, other_clips)

    model = bioattn.load_backbone(audio_backbone, untrained=True).model
    record_training_items(model, training_corpus, training_corpus.fit_items())
    assert len(bioattn.sample_trials(audio_backbone.changed(model=model), held_out)) == 6
    record_training_items(model, held_out, held_out.fit_items())  # intentional, and valid only for this split
    assert len(bioattn.sample_trials(audio_backbone.changed(model=model), held_out)) == 6
    model = bioattn.load_backbone(audio_backbone, untrained=True).model
    record_training_items(model, held_out, held_out.fit_items())
    overlapping = bioattn.hold_out(voices, [held_out.categories[0], *training_corpus.categories[:2]])[1]
    with pytest.raises(InputError, match="must be held out"):
        bioattn.sample_trials(audio_backbone.changed(model=model), overlapping)
