"""Test the layouts of public corpora, and layouts that only resemble them."""

import json

import pytest
from corpus_files import get_column, write_categories, write_media, write_text

from bioattn._core.errors import InputError
from bioattn._core.output_manifest import MANIFEST_NAME, compute_checksum
from bioattn.corpora import describe, load_corpus
from bioattn.corpora.discovery.directories import read_directory
from bioattn.corpora.discovery.manifest import read_manifest


def touch_files(root, *names):
    """Create empty files, which suffice because listing a directory opens none."""
    for name in names:
        write_text(root / name, "")
    return root


def read_listing(directory, report_column=None):
    return read_directory(directory, None, report_column=report_column)


def get_labels(listing, *names):
    return listing.files[list(names)].to_numpy().tolist()


def get_tied_rows(listing, tie):
    """Return the row numbers that share each value of the column `tie`."""
    rows = listing.files.reset_index(drop=True)
    return sorted(group.tolist() for group in rows.groupby(tie).groups.values())


def test_read_directory_recognizes_speech_commands(tmp_path):
    clips = ["no/0a7c2a8d_nohash_0.wav", "no/00123456_nohash_0.wav", "yes/0a7c2a8d_nohash_1.wav"]
    non_items = [f"_background_noise_/{n}.wav" for n in range(4)] + ["_unknown_/0a7c2a8d_nohash_0.wav"]
    write_text(touch_files(tmp_path, *clips, *non_items) / "testing_list.txt", "\n".join(clips))
    listing = read_listing(tmp_path)
    assert get_labels(listing, "category", "report") == [
        ["00123456", "no"],
        ["0a7c2a8d", "no"],
        ["0a7c2a8d", "yes"],
    ]
    assert (listing.category_word, listing.report_word) == ("speaker", "word")
    assert set(listing.left_out) == {*non_items, "testing_list.txt"}

    with pytest.raises(InputError, match=r"named as in Speech Commands; .* yes/mine.wav"):
        read_listing(touch_files(tmp_path, "yes/mine.wav"))


LIBRISPEECH_METADATA = (
    ";ID  |SEX| SUBSET |MINUTES| NAME\n19   | F | a | 25.19 | Kara\n60   | M | b | 20.18 | |CBW|Simon\n"
)
MLS_METADATA = " SPEAKER | GENDER | PARTITION\n   19    |   F    | train\n   60    |   M    | test\n"
VOXCELEB1_METADATA = (
    "VoxCeleb1 ID\tVGGFace1 ID\tGender\tNationality\tSet\n"
    "id10019\tA._M\tf\tUSA\tdev\nid10060\tB,_Jr.\tm\tUK\ttest\n"
)
VOXCELEB2_METADATA = (
    "\ufeffVoxCeleb2 ID ,VGGFace2 ID ,Gender ,Set \nid00019 ,n000019 ,f ,dev \nid00060 ,n000060 ,m ,test \n"
)


@pytest.mark.parametrize(
    ("pattern", "parts", "subdirectory", "table", "text"),
    [
        ("{s}/{c}/{s}-{c}-000{n}.flac", ["dev-clean"] * 2, "dev-clean", "SPEAKERS.TXT", LIBRISPEECH_METADATA),
        (
            "{s}/{c}/{s}-{c}-000{n}.flac",
            ["dev-clean", "test-other"],
            "",
            "SPEAKERS.TXT",
            LIBRISPEECH_METADATA,
        ),
        ("{s}/{c}/{s}-{c}-000{n}.flac", ["train", "test"], "", "SPEAKERS.TXT", LIBRISPEECH_METADATA),
        (
            "{s}/{c}/{s}_{c}_000001_00000{n}.wav",
            ["dev-clean", "train-clean-100"],
            "",
            "SPEAKERS.txt",
            LIBRISPEECH_METADATA,
        ),
        ("{s}/{c}/{s}_{c}_00000{n}.opus", ["train/audio", "test/audio"], "", "metainfo.txt", MLS_METADATA),
        ("{s}/{c}/{s}_{c}_00000{n}.flac", ["dev/audio"] * 2, "dev/audio", "metainfo.txt", MLS_METADATA),
        ("{s}/{c}/cut{s}{c}{n}.wav", ["dev-clean"] * 2, "", "SPEAKERS.TXT", LIBRISPEECH_METADATA),
        ("id100{s}/_x-{c}/0000{n}.wav", ["wav"] * 2, "", "vox1_meta.csv", VOXCELEB1_METADATA),
        (
            "id100{s}/_x-{c}/0000{n}.wav",
            ["vox1_dev_wav/wav", "vox1_test_wav/wav"],
            "",
            "meta/vox1_meta.csv",
            VOXCELEB1_METADATA,
        ),
        ("id000{s}/_x-{c}/0000{n}.m4a", ["dev/aac", "test/aac"], "", "vox2_meta.csv", VOXCELEB2_METADATA),
        ("id000{s}/_x-{c}/0000{n}.m4a", ["dev/aac"] * 2, "dev/aac", "vox2_meta.csv", VOXCELEB2_METADATA),
    ],
)
def test_read_directory_recognizes_librispeech_and_voxceleb(
    tmp_path, pattern, parts, subdirectory, table, text
):
    clips = [(parts[0], 19, 1, 0), (parts[0], 19, 1, 1), (parts[0], 19, 2, 0), (parts[1], 60, 1, 0)]
    touch_files(tmp_path, *(f"{part}/{pattern.format(s=s, c=c, n=n)}" for part, s, c, n in clips))
    write_text(tmp_path / table, text)
    listing = read_listing(tmp_path / subdirectory)
    listing.files = listing.files.sort_values("category", kind="stable")
    speakers = [pattern.partition("/")[0].format(s=s) for s in (19, 60)]
    assert get_labels(listing, "category", "sex") == [[speakers[0], "female"]] * 3 + [[speakers[1], "male"]]
    assert get_tied_rows(listing, "sitting") == [[0, 1], [2], [3]]
    assert (listing.category_word, listing.report_word) == ("speaker", None)
    assert "split" not in listing.files


@pytest.mark.parametrize("change_case", [str.upper, str.lower])
@pytest.mark.parametrize("subdirectory", ["", "DATA/TRAIN", "DATA/TRAIN/DR1"])
def test_read_directory_recognizes_timit(tmp_path, change_case, subdirectory):
    speakers = ["TRAIN/DR1/FCJF0", "TRAIN/DR1/MCPM0", "TRAIN/DR2/FAEM0", "TEST/DR1/MDAB0"]
    stems = [f"DATA/{speaker}/{sentence}" for speaker in speakers for sentence in ("SA1", "SI1027", "SX37")]
    names = [stem + suffix for stem in stems for suffix in (".WAV", ".PHN", ".TXT", ".WRD")]
    touch_files(tmp_path, *map(change_case, [*names, "DOC/SPKRINFO.TXT", "README.DOC"]))
    touch_files(tmp_path, *(change_case(f"{stem}.WAV") + ".wav" for stem in stems))
    listing = read_listing(tmp_path / change_case(subdirectory))
    expected = [stem.split("/")[3] for stem in stems if stem.startswith(subdirectory)]
    assert sorted(get_labels(listing, "category", "sex")) == sorted(
        [change_case(speaker), {"F": "female", "M": "male"}[speaker[0]]] for speaker in expected
    )
    assert (listing.category_word, "split" in listing.files) == ("speaker", False)
    assert list(listing.left_out.values()).count("a converted duplicate") == len(expected)


def test_read_directory_does_not_label_by_chapter(tmp_path):
    touch_files(tmp_path, "19/1/19-1-0000.flac", "19/2/19-2-0000.flac")
    assert get_labels(read_listing(tmp_path / "19"), "category") == [["19"], ["19"]]


@pytest.mark.parametrize("prefix", ["", "p"])
def test_read_directory_groups_vctk_microphones(tmp_path, prefix):
    names = ["p225/p225_001_mic1", "p225/p225_001_mic2", "p225/p225_002_mic1", "p226/p226_001_mic1"]
    touch_files(tmp_path, *(f"wav48_silence_trimmed/{name}.flac" for name in names), "txt/p225/p225_001.txt")
    write_text(
        tmp_path / "speaker-info.txt", f"ID  AGE  GENDER\n{prefix}225  23  F  English\n{prefix}226  22  M"
    )
    listing = read_listing(tmp_path)
    assert get_labels(listing, "category", "sex") == [["p225", "female"]] * 3 + [["p226", "male"]]
    assert get_tied_rows(listing, "group") == [[0, 1], [2], [3]]


@pytest.mark.parametrize(
    "names",
    [
        ["001 - Dog/1-77-A.ogg", "001 - Dog/1-77-B.ogg", "001 - Dog/2-78-A.ogg", "002 - Rain/1-79-A.ogg"],
        ["dog/77-3-0-0.wav", "dog/77-3-0-1.wav", "dog/78-3-0-0.wav", "siren/79-8-0-0.wav"],
    ],
)
def test_listing_groups_esc_and_urbansound_filenames(tmp_path, names):
    rows = "".join(f"{name},{name.partition('/')[0]}\n" for name in names)
    table = write_text(touch_files(tmp_path, *names) / "mine.csv", f"path,label\n{rows}")
    for listing in (read_listing(tmp_path), read_manifest(table, None)):
        assert (listing.category_word, get_tied_rows(listing, "group")) == ("category", [[0, 1], [2], [3]])


def test_listing_does_not_group_date_like_filenames(tmp_path):
    touch_files(tmp_path, "owl/2024-5-1-1.wav", "owl/2024-6-1-1.wav", "wren/2024-5-1-1.wav")
    assert "group" not in read_listing(tmp_path).files


@pytest.mark.parametrize(
    ("table", "header", "row", "subdirectory"),
    [
        (
            "meta/esc50.csv",
            "filename,fold,target,category,esc10,src_file,take",
            "{n}.wav,1,0,{c},True,{r},A",
            "",
        ),
        (
            "metadata/UrbanSound8K.csv",
            "slice_file_name,fsID,start,end,salience,fold,classID,class",
            "{n}.wav,{r},0,4,1,1,3,{c}",
            "fold{r}/",
        ),
    ],
)
def test_read_directory_finds_esc50_and_urbansound_manifests(tmp_path, table, header, row, subdirectory):
    clips = [{"n": n, "c": c, "r": r} for n, (c, r) in enumerate([("dog", 1), ("dog", 1), ("rain", 2)])]
    touch_files(
        tmp_path / "master", *(f"audio/{subdirectory}{{n}}.wav".format(**clip) for clip in clips), "demo.gif"
    )
    write_text(tmp_path / "master" / table, "\n".join([header, *(row.format(**clip) for clip in clips)]))
    listing = read_listing(tmp_path)
    assert get_labels(listing, "id", "category") == [["0.wav", "dog"], ["1.wav", "dog"], ["2.wav", "rain"]]
    assert (listing.category_word, get_tied_rows(listing, "group")) == ("category", [[0, 1], [2]])
    with pytest.raises(InputError, match="no category directories"):
        read_listing(tmp_path / "master/audio")


def write_common_voice(root, count=1):
    utterances = [("ann", '"Go on', ""), ("ann", '"Quoted."', "female_feminine"), ("bo", 'and on"', "male")]
    utterances += [("cy", "Plain.", "male_masculine"), ("di", "Plain.", "do_not_wish_to_say")]
    utterances *= count
    rows = [
        f"{speaker}\tcommon_voice_en_{n}.wav\t{text}\t2\t{sex}"
        for n, (speaker, text, sex) in enumerate(utterances)
    ]
    for name, table_rows in [("validated", rows), ("train", rows[:2])]:
        write_text(
            root / f"{name}.tsv", "\n".join(["client_id\tpath\tsentence\tup_votes\tgender", *table_rows])
        )
    return write_media(root, *(f"clips/common_voice_en_{n}.wav" for n in range(len(rows) + 1)))


def test_read_directory_recognizes_common_voice(tmp_path):
    write_common_voice(tmp_path / "cv-corpus/en")
    listing = read_listing(tmp_path, report_column="sentence")
    assert listing.category_word == "speaker"
    assert get_labels(listing, "category", "report", "sex") == [
        ["ann", '"Go on', "female"],
        ["ann", '"Quoted."', "female"],
        ["bo", 'and on"', "male"],
        ["cy", "Plain.", "male"],
        ["di", "Plain.", ""],
    ]
    write_common_voice(tmp_path / "cv-corpus/de")
    with pytest.raises(InputError, match=r"more than one corpus; .*de/validated.tsv, .*en/validated.tsv"):
        read_listing(tmp_path)


def test_load_corpus_reads_directory_and_manifest_identically(tmp_path):
    write_common_voice(tmp_path, count=4)
    from_directory = load_corpus(tmp_path, cue_column="client_id")
    assert len(from_directory.items) == 20
    assert from_directory.items.equals(load_corpus(tmp_path / "validated.tsv").items)


def test_read_directory_recognizes_tiny_imagenet(tmp_path):
    train = [f"train/{wnid}/images/{wnid}_0.JPEG" for wnid in ("n01", "n02")]
    touch_files(tmp_path, *train, "val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG")
    write_text(
        tmp_path / "val/val_annotations.txt", "val_0.JPEG\tn02\t0\t3\t4\t6\nval_1.JPEG\tn01\t0\t3\t4\t6\n"
    )
    listing = read_listing(tmp_path)
    assert get_labels(listing, "id", "category", "split") == [
        [train[0], "n01", "fit"],
        [train[1], "n02", "fit"],
        ["val/images/val_0.JPEG", "n02", "test"],
        ["val/images/val_1.JPEG", "n01", "test"],
    ]
    assert "test/images/test_0.JPEG" in listing.left_out
    assert get_labels(read_listing(tmp_path / "val"), "category") == [["n02"], ["n01"]]


@pytest.mark.parametrize("sitting", ["session{}", "ses-0{}", "S{}", "2024-05-0{}"])
def test_read_directory_does_not_report_sessions_as_words(tmp_path, sitting):
    touch_files(
        tmp_path,
        *(f"{speaker}/{sitting.format(k)}/{n}.wav" for speaker in "ab" for k in (1, 2) for n in (0, 1)),
    )
    listing = read_listing(tmp_path)
    assert (listing.report_word, get_tied_rows(listing, "sitting")) == (
        None,
        [[0, 1], [2, 3], [4, 5], [6, 7]],
    )


def test_read_manifest_scopes_sessions_to_speaker(tmp_path):
    touch_files(tmp_path, *(f"{n}.wav" for n in range(3)))
    write_text(tmp_path / "list.csv", "path,speaker,session\n0.wav,a,1\n1.wav,a,1\n2.wav,b,1")
    assert get_tied_rows(read_listing(tmp_path), "sitting") == [[0, 1], [2]]


@pytest.mark.parametrize(
    "names",
    [[f"{part}{k}/{speaker}/0.wav" for k in (1, 2) for speaker in "ab"] for part in ("fold", "session")]
    + [["dog_bark_1.wav", "dog_bark_2.wav", "door_slam_1.wav"], ["a/x/0.wav", "a/y/0.wav", "b/z/0.wav"]],
)
def test_read_directory_rejects_ambiguous_layouts(tmp_path, names):
    with pytest.raises(InputError, match=r"no category directories|cannot infer the category directories"):
        read_listing(touch_files(tmp_path, *names))


@pytest.mark.parametrize(
    ("pattern", "category_word"),
    [
        ("{}/clip.wav", "category"),
        ("{}/audio/clip.wav", "category"),
        ("cut_{}_1.wav", "category"),
        ("Speaker_{}/clip.wav", "speaker"),
        ("speakers/{}/clip.wav", "speaker"),
    ],
)
def test_read_directory_infers_speakers_only_from_evidence(tmp_path, pattern, category_word):
    write_text(tmp_path / "SPEAKERS.TXT", LIBRISPEECH_METADATA)
    assert (
        read_listing(touch_files(tmp_path, pattern.format(19), pattern.format(20))).category_word
        == category_word
    )


def test_load_corpus_excludes_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "cache"))
    write_media(write_categories(tmp_path), "cache/data/fetched/a.png")
    assert set(get_column(load_corpus(tmp_path), "category").values()) == {"cat", "dog"}


@pytest.mark.parametrize("output_directory", ["results/run", "cat", "."])
def test_listing_excludes_generated_figures(tmp_path, output_directory):
    touch_files(tmp_path, "cat/a.png", "dog/examples.png")
    figure = write_text(tmp_path / output_directory / "examples.png", "drawn")
    write_text(
        figure.with_name(MANIFEST_NAME),
        json.dumps({"data": {"files": {figure.name: compute_checksum(figure)}}}),
    )
    listing = read_listing(tmp_path)
    assert (listing.files["id"].tolist(), listing.left_out) == (["cat/a.png", "dog/examples.png"], {})


def test_describe_does_not_call_real_sounds_speakers(real_data):
    assert "speaker" not in describe(load_corpus(real_data / "esc10", only=["dog", "rain"])).lower()


@pytest.mark.parametrize(
    ("name", "speakers", "report_word", "sexes"),
    [("speech-commands", 219, "word", {""}), ("librispeech", 10, None, {"female", "male"})],
)
def test_read_directory_reads_real_speech_corpora(real_data, name, speakers, report_word, sexes):
    listing = read_listing(real_data / name)
    assert (listing.files["category"].nunique(), listing.report_word) == (speakers, report_word)
    assert set(listing.files["sex"]) == sexes


@pytest.mark.parametrize(
    "name",
    [
        "id1000{a}/Yt{a}{b}x/{c}.wav",
        "audio/1{a}/{a}{b}/1{a}_{a}{b}_00000{c}.flac",
        "bird{a}/xc{b}_part{c}.wav",
        "bird{a}/field {b}-Seg0{c}.wav",
    ],
)
def test_load_corpus_keeps_sittings_and_cuts_together(tmp_path, name):
    sittings = {name.format(a=a, b=b, c=c): (a, b) for a in range(2) for b in range(4) for c in range(3)}
    items = load_corpus(write_media(tmp_path, *sittings)).items
    by_sitting = items["id"].map({file.removeprefix("audio/"): key for file, key in sittings.items()})
    assert items["half"].groupby(by_sitting).nunique().tolist() == [1] * 8


def test_load_corpus_accepts_underscore_in_speech_commands_speaker(tmp_path):
    write_media(
        tmp_path, *(f"{w}/p_{s}_nohash_{n}.wav" for w in ("go", "no") for s in "ab" for n in range(3))
    )
    assert load_corpus(tmp_path).categories == ["p_a", "p_b"]
