import json
import pickle
import subprocess
import sys

import pytest
from corpus_files import get_column, write_categories, write_media

from bioattn._core.errors import InputError
from bioattn.corpora import PAPER_CATEGORIES, describe, load_corpus
from bioattn.corpora.loading import UnknownCorpusError


def format_clip_names(pattern, speakers=("01", "12")):
    return [pattern.format(w=w, s=s, t=t) for s in speakers for w in range(2) for t in range(4)]


def test_load_corpus_reads_audiomnist_clone(tmp_path):
    write_media(tmp_path, *format_clip_names("AudioMNIST/data/{s}/{w}_{s}_{t}.wav"), "AudioMNIST/figure.png")
    metadata = {"01": {"gender": "male", "age": "1234"}, "12": {"gender": "female", "age": 26}}
    (tmp_path / "AudioMNIST/data/audioMNIST_meta.txt").write_text(json.dumps(metadata))
    corpus = load_corpus(tmp_path)
    row = corpus.items.set_index("id").loc["12/1_12_3.wav"]
    assert row[["category", "report", "sex", "seconds"]].tolist() == ["12", "1", "female", 0.05]
    assert (corpus.category_word, corpus.report_word) == ("speaker", "digit")
    assert corpus.left_out["AudioMNIST/figure.png"] == "not a recording"

    (tmp_path / "AudioMNIST/data/audioMNIST_meta.txt").write_text("{")
    with pytest.raises(InputError, match="is not AudioMNIST's metadata"):
        load_corpus(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "report_word"),
    [
        ("fsdd/recordings/{w}_{s}_{t}.wav", "digit"),
        ("{s}/word{w}_{s}_{t}.flac", "word"),
        ("{s}/word{w}/take{t}.wav", "word"),
        ("{s}/clip{w}{t}.wav", None),
        ("{s}/rec_{s}_{w}{t}.wav", None),
        ("{s}/rec_{w}_{t}.wav", None),
    ],
)
def test_load_corpus_reads_speech_layouts(tmp_path, pattern, report_word):
    corpus = load_corpus(write_media(tmp_path, *format_clip_names(pattern, ["ann_b", "theo"])))
    assert (corpus.categories, corpus.report_word, len(corpus.items)) == (["ann_b", "theo"], report_word, 16)
    assert ("report" in corpus.items) == bool(report_word)


def test_load_corpus_keeps_directory_split(tmp_path):
    for part, count in [("Train", 3), ("val", 2), ("test", 4)]:
        write_categories(tmp_path, count=count, prefix=f"data/{part}/")
    corpus = load_corpus(write_media(tmp_path, "data/test/unlabelled.png"))
    assert {(name.split("/")[0], split) for name, split in get_column(corpus, "split").items()} == {
        ("Train", "fit"),
        ("val", "test"),
        ("test", "test"),
    }
    assert corpus.items["half"].value_counts().to_dict() == {-1: 6, 0: 6, 1: 6}
    assert corpus.left_out == {"data/test/unlabelled.png": "not in a category directory"}
    assert "no category directory: 1" in corpus.notes[0]


@pytest.mark.parametrize("parts", [["train"], ["val", "test"]])
def test_load_corpus_resplits_one_sided_directories(tmp_path, parts):
    for part in parts:
        write_categories(tmp_path, prefix=f"{part}/")
    assert (load_corpus(tmp_path).items["split"] == "fit").mean() == 0.7


def test_load_corpus_reads_single_train_directory_as_category(tmp_path):
    assert load_corpus(write_categories(tmp_path, ["bus", "train"])).categories == ["bus", "train"]


def test_describe_reports_small_category(tmp_path):
    write_media(write_categories(write_categories(tmp_path, ["cat"], 20), ["dog"], 1), "dog/more/0.png")
    assert describe(load_corpus(tmp_path)).splitlines()[1:] == [
        "Cued: category (2)",
        "",
        "category  fit  test, half 0  test, half 1",
        "     cat   14             3             3",
        "     dog    1             1             0",
        "",
        "Too few items or groups to test in both halves: dog.",
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_load_corpus_follows_symlinks_without_cycles(tmp_path):
    root = write_categories(tmp_path / "photos", ["cat"])
    (root / "dog").symlink_to(write_categories(tmp_path / "elsewhere", ["dog"]) / "dog")
    (root / "cat/up").symlink_to(root)
    assert load_corpus(root).items["category"].value_counts().to_dict() == {"cat": 10, "dog": 10}


def test_load_corpus_tests_imagenette_on_validation_images(tmp_path):
    for c, wnid in enumerate(["n01440764", "n02102040"]):
        for p, part in enumerate(["train", "val"]):
            write_media(
                tmp_path, f"{part}/{wnid}/{wnid}_{p}.JPEG", f"{part}/{wnid}/ILSVRC2012_val_000000{c}{p}.JPEG"
            )
    corpus = load_corpus(tmp_path)
    assert len(corpus.items) == 8
    assert all((split == "test") == ("ILSVRC" in name) for name, split in get_column(corpus, "split").items())
    assert corpus.notes == ("The test items are all the ILSVRC2012_val files; the rest are fit.",)


def test_load_corpus_notes_imagenet_training_images(tmp_path):
    write_media(tmp_path, *(f"{wnid}/{wnid}_{n}.JPEG" for wnid in PAPER_CATEGORIES[:2] for n in range(10)))
    assert (
        load_corpus(tmp_path)
        .notes[0]
        .startswith("6 of the 6 test photographs are named like ImageNet training")
    )


@pytest.mark.parametrize("seed", range(4))
def test_load_corpus_ties_copies_across_containers(tmp_path, seed):
    copies = ["cat/a.wav", "cat/b.flac", "cat/c.wav", "dog/d.flac", "dog/e.wav"]
    corpus = load_corpus(
        write_media(write_categories(tmp_path, suffix=".wav"), *copies, content="same"), seed=seed
    )
    assert len({get_column(corpus, "half")[name] for name in copies}) == 1
    assert corpus.notes[0].endswith("side of every split: 4.")


def test_load_corpus_drops_test_copy_of_fit_item(tmp_path):
    write_categories(write_categories(tmp_path, prefix="train/"), prefix="val/")
    corpus = load_corpus(write_media(tmp_path, "val/dog/x.bmp", content="train/cat/0.png"))
    assert corpus.left_out == {"val/dog/x.bmp": "a copy of the fit item train/cat/0.png"}
    assert len(corpus.items) == 40


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "found no images or recordings"),
        (["a.png", "b.png"], {}, "no category directories"),
        (["cat/a.wav", "cat/b.wav"], {}, "no category directories.*word_speaker_take"),
        (["0_ann_0.wav", "1_ann_0.wav"], {}, "more than one speaker, but .* has only 'ann'"),
        (["0_ann_0.wav", "0_bo_0.wav", "oops.wav"], {}, "rename or remove oops.wav"),
        (["pets/cat/a.png", "pets/dog/a.png", "plots/a.png"], {}, r"only subdirectories \(pets\)"),
        (["train/cat/a.png", "train/dog/a.png", "val/fox/a.png"], {}, "no fit items for category fox"),
        (["cat/a.png", "dog/a.png"], {"modality": "audio"}, "has images, but the modality is audio"),
        (["cat/a.png", "dog/a.png"], {"modality": "smell"}, "unknown modality 'smell'; choose from audio"),
        (["cat/a.png", "dog/a.png"], {"only": ["fox"]}, "unknown category 'fox'; choose from cat, dog"),
        (["cat/a.png", "dog/a.png"], {"cue_column": "breed"}, "are for a manifest"),
        (["cat/a.png", "dog/a.png"], {"seed": -1}, "seed must be 0 or more"),
    ],
)
def test_load_corpus_errors_are_single_lines(tmp_path, files, options, message):
    with pytest.raises(InputError, match=message) as exc_info:
        load_corpus(write_media(tmp_path, *files), **options)
    assert "\n" not in str(exc_info.value)


@pytest.mark.parametrize("data", ["", "voice", "./voices", "labels.csv"])
def test_load_corpus_rejects_unknown_name(tmp_path, monkeypatch, data):
    monkeypatch.chdir(write_categories(tmp_path))
    with pytest.raises(
        UnknownCorpusError, match=r"does not exist; .* gratings, voices, .*imagenette"
    ) as exc_info:
        load_corpus(data)
    error = pickle.loads(pickle.dumps(exc_info.value))
    assert (error.data, error.choices) == (data, ["gratings", "voices", "audiomnist", "fsdd", "imagenette"])


def test_find_category_resolves_aliases(tmp_path):
    corpus = load_corpus(
        write_categories(tmp_path, ["n02012849", "n03126707", "n02808440", "Café", "tub"], count=1)
    )
    assert corpus.aliases["n02808440"] == ("bathtub", "bathing tub", "bath", "tub")
    actual = [corpus.find_category(name) for name in ["Bathing_Tub", "N02808440", "CAFE\u0301", "Tub"]]
    assert actual == ["n02808440", "n02808440", "Café", "tub"]
    with pytest.raises(InputError, match=r"'crane' is ambiguous; choose from n02012849 \(crane\), n03126707"):
        corpus.find_category("crane")
    with pytest.raises(
        InputError, match=r"unknown category 'sink'; choose from Café, .*n02808440 \(bathtub\)"
    ):
        corpus.find_category("sink")


def test_load_corpus_avoids_heavy_imports(tmp_path):
    script = "import sys, bioattn.corpora as c; c.load_corpus(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", script, write_categories(tmp_path, PAPER_CATEGORIES[:2], count=1)]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "timm", "pooch", "soundfile", "soxr"} & set(modules)


@pytest.mark.parametrize(
    ("name", "categories", "fit", "test", "report_word", "has_notes"),
    [
        ("audiomnist", 6, 1852, 793, "digit", False),
        ("fsdd", 6, 2100, 900, "digit", False),
        ("imagenet20", 20, 700, 300, None, True),
        ("imagenette", 10, 1000, 500, None, False),
        ("imagenette/val", 10, 350, 150, None, False),
    ],
)
def test_load_corpus_splits_real_data(real_data, name, categories, fit, test, report_word, has_notes):
    corpus = load_corpus(real_data / name)
    assert (len(corpus.categories), corpus.report_word, bool(corpus.notes)) == (
        categories,
        report_word,
        has_notes,
    )
    assert corpus.items["split"].value_counts().to_dict() == {"fit": fit, "test": test}


@pytest.mark.parametrize("modality", ["audio", "vision"])
def test_load_corpus_rejects_directory_of_several_corpora(real_data, modality):
    with pytest.raises(InputError, match="cannot infer the category directories"):
        load_corpus(real_data, modality=modality)
