"""Test the content, digests, ties and fingerprints of the rows of a `Corpus`."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from corpus_files import write_categories, write_media

import bioattn
from bioattn._core.errors import InputError
from bioattn.corpora import Corpus, ImageFormat, SoundFormat, describe, load_corpus
from bioattn.corpora.decoding import validation
from bioattn.corpora.speaker_pooling import pool_speakers
from bioattn.experiments.module_training.examples import AudioExamples
from bioattn.paradigms.cue_sampler import drop_uncueable_categories
from bioattn.paradigms.item_sampler import ItemSampler
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import sample_cluttered_trials

SOUND_FORMAT = SoundFormat(8000)


@pytest.fixture(scope="module")
def grouped_corpus(tmp_path_factory):
    """Three speakers with 24 clips each, in groups of two."""
    root = tmp_path_factory.mktemp("paired")
    rows = ["path,speaker,group"]
    for speaker, take in np.ndindex(3, 24):
        waveform = np.random.default_rng([speaker, take]).normal(0, 0.1, 2400)
        soundfile.write(root / f"{speaker}-{take}.wav", waveform, 8000)
        rows.append(f"{speaker}-{take}.wav,s{speaker},{speaker}-{take // 2}")
    (root / "list.csv").write_text("\n".join(rows))
    return load_corpus(root / "list.csv")


def get_group_names(corpus):
    return np.array([f"{name[0]}-{int(name[2:-4]) // 2}" for name in corpus.items["id"]])


def test_groups_separate_validation_trials_and_cue_clips(grouped_corpus):
    renderer, group = (
        StimulusRenderer(grouped_corpus, bioattn.Waveform(rate=8000, seconds=0.3)),
        get_group_names(grouped_corpus),
    )
    trials = sample_cluttered_trials(renderer, bioattn.Mixture(), "fit", "s0", 80, present=True, seed=0)
    groups_by_half = [set(group[trials.items[trials.half == half]].flat) for half in (0, 1)]
    assert not groups_by_half[0] & groups_by_half[1]
    for clips in trials.cue_clips():
        assert (group[clips.items] != group[trials.items]).all()


@pytest.mark.parametrize("has_test", [True, False])
def test_groups_stay_together_in_module_training(grouped_corpus, has_test):
    corpus = (
        grouped_corpus
        if has_test
        else replace(grouped_corpus, items=grouped_corpus.items.assign(split="fit", half=-1))
    )
    parts = [
        set(get_group_names(corpus)[rows])
        for rows in AudioExamples(corpus, torch.device("cpu")).split(0, None)
    ]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 36


def test_item_sampler_rejects_split_that_divides_group(grouped_corpus):
    items = grouped_corpus.items.copy()
    items.loc[0, ["split", "half"]] = "test", 0
    with pytest.raises(InputError, match="different sides of its split"):
        ItemSampler(replace(grouped_corpus, items=items), "test")


def test_recognise_finds_tied_items_in_other_corpora(grouped_corpus, gratings):
    fingerprints = pickle.loads(
        pickle.dumps(copy.deepcopy(grouped_corpus.remember(grouped_corpus.items[:1])))
    )
    expected = get_group_names(grouped_corpus) == get_group_names(grouped_corpus)[0]
    assert grouped_corpus.recognise(fingerprints).tolist() == expected.tolist()
    assert not gratings.recognise(fingerprints).any()

    pooled = pool_speakers([grouped_corpus])
    assert pooled.recognise(fingerprints).tolist() == np.tile(expected, len(pooled.items) // 72).tolist()
    assert grouped_corpus.recognise(pooled.remember(pooled.items[:1])).tolist() == expected.tolist()

    labels = grouped_corpus.items.filter(["id", "category", "split", "half"])
    quieter = Corpus(
        "custom", "audio", labels, lambda row, item_format: grouped_corpus.decode(row, item_format)[50:] / 3
    )
    assert quieter.recognise(fingerprints).tolist() == expected.tolist()
    with pytest.raises(InputError, match="shares clips"):
        bioattn.run_sweep(
            "audio", data=grouped_corpus, attention="cue", train_together=True, train_data=[quieter]
        )


def test_recognise_finds_builtin_clips_in_directory(voices, tmp_path):
    write_categories(tmp_path, count=4, suffix=".wav")
    soundfile.write(tmp_path / "cat/copy.flac", voices.decode(7, SOUND_FORMAT) / 2, SOUND_FORMAT.rate)
    corpus = load_corpus(tmp_path)
    assert corpus.items["id"][corpus.recognise(voices.remember(voices.items[5:9]))].tolist() == [
        "cat/copy.flac"
    ]


@pytest.mark.parametrize("has_custom_decode", [False, True])
def test_corpus_keeps_content_of_dropped_and_reordered_rows(grouped_corpus, has_custom_decode):
    corpus = (
        replace(grouped_corpus, decode=lambda row, item_format: grouped_corpus.decode(row, item_format))
        if has_custom_decode
        else grouped_corpus
    )
    selected = corpus.items[::-5]
    for items in [selected] if has_custom_decode else [selected, selected.reset_index(drop=True)]:
        changed = replace(corpus, items=items)
        np.testing.assert_array_equal(
            changed.read(changed.items.index, SOUND_FORMAT), grouped_corpus.read(selected.index, SOUND_FORMAT)
        )
        assert changed.digest(changed.items, SOUND_FORMAT) == corpus.digest(selected, SOUND_FORMAT)


def test_digest_depends_on_labels_ties_and_content(grouped_corpus):
    gains = np.ones(72)
    scaled = replace(
        grouped_corpus, decode=lambda row, item_format: gains[row] * grouped_corpus.decode(row, item_format)
    )

    def compute_digests(*corpora):
        return [corpus.digest(corpus.items, SOUND_FORMAT) for corpus in corpora]

    relabelled = replace(
        grouped_corpus,
        items=grouped_corpus.items.assign(category=np.roll(grouped_corpus.items["category"], 1)),
    )
    untied = replace(grouped_corpus, items=grouped_corpus.items.drop(columns="tie"))
    digests = compute_digests(grouped_corpus, relabelled, untied, scaled, pool_speakers([scaled]))
    gains[41] = 2
    digests += compute_digests(scaled, pool_speakers([scaled]))
    assert len(set(digests)) == 7


@pytest.mark.parametrize(("suffix", "item_format"), [(".png", ImageFormat(8)), (".wav", SOUND_FORMAT)])
def test_read_rejects_replaced_file_and_clears_cache(tmp_path, monkeypatch, suffix, item_format):
    # Simulate a file system whose metadata does not change with the content.
    monkeypatch.setattr(validation, "_compute_signature", lambda path: path.encode()[-16:])
    load_corpus(write_categories(tmp_path, count=4, suffix=suffix))
    write_media(tmp_path, f"dog/3{suffix}", content="another")
    with pytest.raises(InputError, match=f"3{suffix} has changed since it was checked"):
        load_corpus(tmp_path).read(range(8), item_format)
    assert len(load_corpus(tmp_path).read(range(8), item_format)) == 8


def test_load_corpus_excludes_small_category_unless_requested(tmp_path):
    corpus = load_corpus(write_media(write_categories(tmp_path, count=4), "yak/0.png", "yak/1.png"))
    assert corpus.categories == ["cat", "dog"]
    assert corpus.notes[0].endswith("category yak.")
    assert "yak/0.png" in describe(corpus)
    for request in (
        lambda: corpus.find_category("Yak"),
        lambda: load_corpus(tmp_path, only=["cat", "dog", "yak"]),
    ):
        with pytest.raises(InputError, match=r"yak .* too few items"):
            request()


def test_cue_filter_excludes_speakers_with_too_few_words(voices):
    assert drop_uncueable_categories(voices) is voices
    items, first = voices.items, voices.categories[0]
    sparse = replace(
        voices,
        items=items[(items["category"] != first) | (items["split"] != "fit") | (items["report"] < "2")],
    )
    filtered = drop_uncueable_categories(sparse)
    assert filtered.categories == voices.categories[1:]
    assert first in filtered.notes[-1]


def test_load_corpus_accepts_corpus(gratings):
    assert load_corpus(gratings) is gratings
    selected = load_corpus(gratings, only=20)
    assert (selected.categories, selected.usual_display) == (["20"], "array")
    assert gratings.find_category(40) == "40"
