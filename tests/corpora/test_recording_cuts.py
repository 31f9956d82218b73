import pandas as pd
import pytest
from corpus_files import write_categories, write_media, write_text

from bioattn import InputError, load_corpus
from bioattn.corpora.loading import load_masker_corpus
from bioattn.corpora.splitting.recording_cuts import find_source_recordings


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["a/r7_part1.wav", "a/R7 - Part 2.wav", "a/r7 (part 3).flac", "a/r7part4of9.wav"], [0, 0, 0, 0]),
        (["a/r7_seg1.wav", "b/r7_seg2.wav", "b/r8_seg1.wav"], [0, 0, 1]),
        (["a/r7_cut1.wav", "a/r7_cut2.wav", "b/r7_cut1.wav"], [0, 0, 1]),
        (["a/x/r_cut1.wav", "a/x/r_cut2.wav", "a/y/r_cut1.wav"], [0, 0, 1]),
        (["a/haircut1.wav", "a/part1.wav", "a/r_party2.wav"], [-1, -1, -1]),
    ],
)
def test_find_source_recordings_groups_cuts(ids, expected):
    keys = find_source_recordings(pd.DataFrame({"id": ids, "category": [name[0] for name in ids]}))
    assert pd.factorize(keys.mask(keys == ""))[0].tolist() == expected


def test_load_corpus_ties_cuts_when_category_has_few_recordings(tmp_path):
    write_categories(tmp_path, ["owl", "wren"], suffix=".wav")
    write_media(tmp_path, *(f"lark/{name}_part{n}.wav" for name in "ab" for n in range(6)))
    corpus = load_corpus(tmp_path)
    assert list(corpus.too_small) == ["lark"]
    assert "cuts of one recording" in corpus.notes[0]


def test_group_column_overrides_cut_names(tmp_path):
    names = [f"{category}_chunk{n}.wav" for category in "ab" for n in range(6)]
    rows = [f"{name},{name[0]},{name}" for name in names]
    corpus = load_corpus(
        write_text(write_media(tmp_path, *names) / "list.csv", "\n".join(["path,label,group", *rows]))
    )
    assert corpus.items.groupby("category")["half"].nunique().tolist() == [3, 3]


def test_load_corpus_drops_test_cut_of_fit_recording(tmp_path):
    for side in ("train/", "test/"):
        write_categories(tmp_path, count=3, suffix=".wav", prefix=side)
    write_media(tmp_path, "train/cat/r_part1.wav", "test/cat/r_part2.wav")
    expected = {"test/cat/r_part2.wav": "a cut of the recording of the fit item train/cat/r_part1.wav"}
    assert load_corpus(tmp_path).left_out == expected


def test_load_masker_corpus_ties_cuts(tmp_path):
    write_media(tmp_path, *(f"{name}_part{n}.wav" for name in "abcdef" for n in range(3)))
    items = load_masker_corpus(str(tmp_path)).items
    assert items.groupby(items["id"].str[0])["half"].nunique().max() == 1


def test_load_masker_corpus_rejects_cuts_of_one_recording(tmp_path):
    write_media(tmp_path, *(f"cafe_part{n}.wav" for n in range(8)))
    with pytest.raises(InputError, match="4 unrelated recordings"):
        load_masker_corpus(str(tmp_path))
