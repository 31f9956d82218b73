from importlib import resources

import numpy as np
import pytest
from corpus_files import write_categories

from bioattn._core.errors import InputError
from bioattn.corpora import ImageFormat, SoundFormat, describe, load_corpus
from bioattn.corpora.corpus import hash_items


def test_gratings_are_balanced(gratings):
    assert gratings.categories == ["0", "20", "40", "60", "80", "100", "120", "140", "160"]
    counts = gratings.items.groupby(["category", "report"])["half"].value_counts().unstack()
    assert counts[[-1, 0, 1]].to_numpy().tolist() == [[8, 2, 2]] * 45
    assert set(gratings.fit_items(35).groupby(["category", "report"]).size()) == {7}
    assert describe(gratings).startswith("gratings (built in): 540 images, 360 fit and 180 test")


@pytest.mark.parametrize("shrink", [1, 2])
def test_grating_has_labelled_orientation_frequency_and_colour(gratings, shrink):
    hues = {
        "red": [1, 0, 0],
        "green": [0, 1, 0],
        "blue": [0, 0, 1],
        "orange": [1, 0.5, 0],
        "purple": [0.5, 0, 1],
    }
    for row in gratings.items.query("split == 'test'").drop_duplicates(["category", "report"]).itertuples():
        image = gratings.decode(row.Index, ImageFormat(shrink=shrink))
        assert (image.shape, image.dtype) == ((224 // shrink, 224 // shrink, 3), np.uint8)
        np.testing.assert_allclose(image.max(axis=(0, 1)) / 255, hues[row.report], atol=0.01)
        brightness = image.max(axis=2) / 127.5 - 1
        row_gradient, column_gradient = (slope.ravel() for slope in np.gradient(brightness))
        angle = np.deg2rad(int(row.category))
        along_bars = column_gradient * np.cos(angle) - row_gradient * np.sin(
            angle
        )  # Anticlockwise, with rows running down.
        assert along_bars.std() < 0.005
        cycles = np.sqrt(np.mean(row_gradient**2 + column_gradient**2) / np.mean(brightness**2)) / (2 * np.pi)
        assert cycles == pytest.approx(0.025, rel=0.08)


def test_gratings_are_distinct_and_masked_only_in_fit(gratings):
    images = gratings.read(gratings.items.index, ImageFormat(shrink=2))
    assert len({image.tobytes() for image in images}) == gratings.items["digest"].nunique() == 540
    blank = np.array([(image.reshape(8, 14, 8, 14, 3).max(axis=(1, 3, 4)) == 0).mean() for image in images])
    fit = gratings.items["split"] == "fit"
    assert blank[~fit].max() == blank[fit].min() == 0
    assert 0.65 < blank[fit].max() <= 0.7


@pytest.mark.parametrize("name", ["gratings", "voices"])
def test_builtin_corpus_depends_on_seed(name):
    first, repeated, other = (hash_items(load_corpus(name, seed=seed).items) for seed in (0, 0, 1))
    assert first == repeated != other


def test_voices_are_balanced_and_distinct():
    corpus = load_corpus("voices", modality="audio")
    assert (corpus.builtin, corpus.category_word, corpus.report_word) == (True, "speaker", "digit")
    counts = corpus.items.groupby(["category", "report"])["half"].value_counts().unstack()
    assert counts[[-1, 0, 1]].to_numpy().tolist() == [[14, 3, 3]] * 80
    assert corpus.items["sex"].value_counts().to_dict() == {"female": 800, "male": 800}
    clips = corpus.read(corpus.items.index, SoundFormat())
    assert len({clip.tobytes() for clip in clips}) == 1600
    np.testing.assert_allclose([len(clip) / 16_000 for clip in clips], corpus.items["seconds"])
    assert corpus.items["seconds"].between(0.2, 1).all()
    assert len(resources.files("bioattn.corpora").joinpath("voices.zip").read_bytes()) < 5e6


def test_load_corpus_only_keeps_row_content(gratings):
    corpus = load_corpus("gratings", only=["40", "160"])
    assert corpus.categories == ["40", "160"]
    row = gratings.items["id"].tolist().index(corpus.items["id"][70])
    np.testing.assert_array_equal(corpus.decode(70, ImageFormat()), gratings.decode(row, ImageFormat()))


def test_load_corpus_rejects_wrong_modality():
    with pytest.raises(InputError, match="gratings has images, but the modality is audio"):
        load_corpus("gratings", modality="audio")


def test_load_corpus_notes_shadowed_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_categories(tmp_path, prefix="gratings/"))
    assert 'data="./gratings"' in load_corpus("gratings").notes[0]
    assert load_corpus("./gratings").categories == ["cat", "dog"]
