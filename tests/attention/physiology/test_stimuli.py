import numpy as np
import pytest
import zoo

import bioattn
from bioattn import InputError
from bioattn.corpora import SoundFormat
from bioattn.paradigms.value_range import check_stimulus_scale


@pytest.fixture(scope="module")
def chain():
    return zoo.chain()


@pytest.fixture(scope="module")
def arrays(chain, gratings):
    return bioattn.sample_trials(chain, gratings, 11, display="array")


def test_sample_trials_cycles_through_cues_and_labels_stimuli(chain, gratings, arrays):
    assert arrays["cue"].values.tolist() == [*gratings.categories, "0", "20"]
    for stimulus in arrays:
        assert (
            stimulus["caption"].item().startswith(f"{stimulus['cue'].item()}: {stimulus['report'].item()} + ")
        )
    assert bioattn.sample_trials(chain, gratings, 2, cue=20, display="array")[1].equals(arrays[10])


def test_sample_trials_without_clutter_keeps_targets_in_place(chain, gratings, arrays):
    isolated = bioattn.sample_trials(chain, gratings, 11, display="array", clutter=False)
    assert (isolated.where(isolated > 0, arrays) == arrays).all()
    assert (isolated.sum(["row", "column", "colour"]) < arrays.sum(["row", "column", "colour"])).all()


def test_sample_trials_can_be_plotted_and_recorded(chain, arrays):
    assert bioattn.plots.stimuli(arrays, backbone=chain).axes[1].get_title().startswith("20: ")
    recording = bioattn.record(chain, arrays)
    strongest_channel = recording["relu7"][4].values.mean((1, 2)).argmax()
    figure = bioattn.plots.feature_maps(recording, 4, count=2)
    assert figure.axes[-2].get_title() == f"map {strongest_channel}"


def test_make_stimuli_renders_image_identically_alone_and_in_pair(backbone, corpus):
    first, second = corpus.items["id"][[0, 50]]
    places = ["bottom left", "top right"]
    alone, pair = bioattn.make_stimuli(backbone, corpus, [first, [first, second]], "array", places=places)
    assert alone[16:, :16].any()
    assert pair[:16, 16:].any()
    pair[:16, 16:] = 0
    np.testing.assert_array_equal(alone, pair)


def test_make_stimuli_renders_sound_identically_alone_and_in_pair(voices):
    first, second = voices.items["id"].iloc[[0, -1]]
    items, places = [first, second, [first, second]], [[0.1], [0.9], [0.1, 0.9]]
    early, late, mixture = bioattn.make_stimuli(zoo.spectrogram_reader(), voices, items, places=places)
    assert early[late == 0].any()
    np.testing.assert_array_equal(mixture[late == 0], early[late == 0])


@pytest.mark.parametrize(("scale", "offset"), [(1 / 255, 0), (1 / 60, -2), (257, 0)])
def test_record_rejects_images_on_other_scale(backbone, stimuli, scale, offset):
    with pytest.raises(InputError, match="scaled from 0 to 255"):
        bioattn.record(backbone, np.asarray(stimuli, float) * scale + offset, 1)


def test_record_accepts_black_image(backbone, stimuli):
    assert bioattn.record(backbone, np.zeros_like(stimuli), 1).sizes["stimulus"] == len(stimuli)


def test_check_stimulus_scale_rejects_integer_samples():
    with pytest.raises(InputError, match="full scale at ±1"):
        check_stimulus_scale(np.array([[-32768, 9]], np.int16), SoundFormat())
