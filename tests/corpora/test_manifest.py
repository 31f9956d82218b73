import csv
import io

import pytest
from corpus_files import get_column, write_media, write_text

from bioattn._core.errors import InputError
from bioattn.corpora import load_corpus


@pytest.fixture
def load_manifest(tmp_path):
    write_media(tmp_path, *(f"{name}.wav" for name in "abcdef"), "x, y.wav", "p.png", "q.png")

    def write_and_load(text, **options):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_corpus(tmp_path / "labels.csv", **options)

    return write_and_load


def test_manifest_labels_stay_strings(load_manifest):
    corpus = load_manifest(
        'path,speaker\na.wav,01\nb.wav,1\nc.wav,NA\nd.wav,=1+1\ne.wav,../up\n"x, y.wav","$x^$, 2"'
    )
    assert get_column(corpus, "category") == {
        **{"a.wav": "01", "b.wav": "1", "c.wav": "NA"},
        **{"d.wav": "=1+1", "e.wav": "../up", "x, y.wav": "$x^$, 2"},
    }


@pytest.mark.parametrize(
    ("header", "options", "nouns", "labels"),
    [
        ("path,digit,speaker", {}, ("speaker", "digit"), ["1", "x"]),
        ("file,label,remark", {}, ("category", None), ["x"]),
        ("path,talker,split_by", {"cue_column": "Split By"}, ("split by", None), ["1"]),
        ("path,talker,vowel", {"report_column": "Vowel"}, ("talker", "vowel"), ["x", "1"]),
        (
            "path,word,speaker",
            {"cue_column": "word", "report_column": "speaker"},
            ("word", "speaker"),
            ["x", "1"],
        ),
    ],
)
def test_manifest_selects_cue_and_report_columns(load_manifest, header, options, nouns, labels):
    corpus = load_manifest(f"{header}\na.wav,x,1\nb.wav,y,2", **options)
    assert (corpus.category_word, corpus.report_word) == nouns
    assert corpus.items.filter(["category", "report"]).iloc[0].tolist() == labels


def test_manifest_of_images_accepts_report_column(load_manifest):
    corpus = load_manifest("path,category,colour\np.png,cat,red\nq.png,dog,blue")
    assert (corpus.modality, get_column(corpus, "report")) == ("vision", {"p.png": "red", "q.png": "blue"})


def test_manifest_normalizes_split_and_sex(load_manifest):
    corpus = load_manifest(
        "path,speaker,split,Gender\na.wav,x,Train,F\nb.wav,x,VAL,female\nc.wav,y,fit,M\nd.wav,z,fit,?"
    )
    assert get_column(corpus, "split") == {"a.wav": "fit", "b.wav": "test", "c.wav": "fit", "d.wav": "fit"}
    assert get_column(corpus, "sex") == {"a.wav": "female", "b.wav": "female", "c.wav": "male", "d.wav": ""}
    assert corpus.notes == ("Sex is taken as unknown where the manifest says ?.",)


@pytest.mark.parametrize("seed", range(4))
def test_manifest_group_is_not_split(load_manifest, seed):
    rows = "a.wav,x,mon\nb.wav,x,tue\nc.wav,x,wed\nd.wav,y,mon\ne.wav,y,tue\nf.wav,y,wed"
    half = get_column(load_manifest(f"path,speaker,group\n{rows}", seed=seed), "half")
    assert [half[f"{name}.wav"] for name in "abc"] == [half[f"{name}.wav"] for name in "def"]
    assert set(half.values()) == {-1, 0, 1}


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\npath;speaker\na.wav;x\nb.wav;y",
        "path|speaker\ra.wav|x\rb.wav|y\r",
        '"path", "speaker"\n"a.wav", "x"\n"b.wav", "y"',
        ",path,speaker\n0,a.wav,x\n1,b.wav,y",
        "path,speaker\na.wav,x\npath,speaker\nb.wav,y\n./a.wav,x",
        "path,speaker,remark\na.wav,x\nb.wav,y,loud,,",
        'remark,path,speaker\n"one\ntwo",a.wav,x\n,b.wav,y',
        'remark\tpath\tspeaker\n"one\ta.wav\tx\ntwo"\tb.wav\ty',
        '"path" ,"speaker" \n"a.wav" ,"x" \n"b.wav" ,"y" ',
        'path,"long\nremark",speaker\na.wav,,x\nb.wav,,y',
        pytest.param(f'path,remark,speaker\na.wav,"{"x," * 100_000}",x\nb.wav,,y', id="long cell"),
        'path\tsaid\tsize\tspeaker\tnote\na.wav\t"Go\t5"\tx\tloud\nb.wav\t\t\ty',
        "Files, by speaker\n\npath,speaker\na.wav,x\xa0\nb.wav,y",
        "File, speaker and remarks\npath,speaker\na.wav,x\nb.wav,y",
    ],
)
def test_manifest_is_invariant_to_table_format(load_manifest, text):
    corpus = load_manifest(text)
    assert corpus.items[["id", "category"]].to_numpy().tolist() == [["a.wav", "x"], ["b.wav", "y"]]


def test_manifest_accepts_parent_and_absolute_paths(tmp_path):
    write_media(tmp_path, "clips/a.wav", "clips/b.wav")
    (tmp_path / "lists").mkdir()
    manifest = tmp_path / "lists/labels.TSV"
    manifest.write_text(
        f"path\tspeaker\n..\\Clips\\a.wav\tx\n{tmp_path / 'clips/b.wav'}\ty", encoding="utf-8"
    )
    assert load_corpus(manifest).categories == ["x", "y"]


def test_manifest_reports_all_missing_files(load_manifest):
    text = "path,speaker\na.wav,x\nb.wav,y\ngone.wav,x\nlost/c.wav,y"
    with pytest.raises(InputError, match=r"gone.wav: .*\n  lost/c.wav: "):
        load_manifest(text)
    assert set(load_manifest(text, skip_unreadable=True).left_out) == {"gone.wav", "lost/c.wav"}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no header names a path column"),
        ("a.wav,x\nb.wav,y", {}, "no header names a path column"),
        ("path,speaker\n", {}, "no rows"),
        ("path,speaker\na.wav,Zoë".encode("cp1252"), {}, "save it as CSV UTF-8"),
        ("path,speaker\na.wav,x".encode("utf-16-le"), {}, "save it as CSV UTF-8"),
        ("path,speaker,Speaker\na.wav,x,y", {}, "more than one column is named speaker"),
        ("path,speaker,label\na.wav,x,y", {}, "columns speaker and label; pass cue_column="),
        ("path,talker,vowel\na.wav,x,y", {}, "pass cue_column= with one of talker, vowel"),
        ("path,speaker,digit,word\na.wav,x,1,one", {}, "digit and word; pass report_column="),
        ("path,speaker\na.wav,x", {"cue_column": "who"}, "unknown column 'who'; choose from speaker"),
        ("path,who\na.wav,x", {"cue_column": "who", "report_column": "who"}, "both cued and reported"),
        ("path,speaker\na.wav,x\n\nb.wav,", {}, "no speaker on line 4"),
        ("path,speaker\nx, y.wav,x", {}, "line 2 has more cells"),
        ('path,speaker\na.wav,x\nb.wav,"y\nc.wav,y\nd.wav,x', {}, "line 3: a quotation mark is left open"),
        ('path,speaker\na.wav,x\nb.wav,"y\ny"', {}, "line 3: speaker has a line break"),
        ('path,speaker\na.wav,y\nb.wav,y"', {}, "line 3 differs from 'y' only in a quotation mark"),
        (
            'path,speaker,said\na.wav,x,"Go\nb.wav,y,on"\nc.wav,y,',
            {},
            "line 2: a quotation mark is left open",
        ),
        ('path,speaker,said\na.wav,x,\nb.wav,y,"Go, she said', {}, "line 3: a quotation mark is left open"),
        ('path,said,speaker\na.wav,"Go,x" on\nb.wav,,y', {}, "line 2: a quotation mark is left open"),
        (
            'path,speaker,said\na.wav,"x","Go\nb.wav,y,',
            {},
            "line 2: a quotation mark is left open, so speaker is ambiguous",
        ),
        ("path,speaker\na.wav,O'Neil\nb.wav,O\u2019Neil", {}, "line 3 differs from .* only in a quotation"),
        ("path,speaker,word\na.wav,x,go\nb.wav,y,\uff47o.", {}, "line 3 differs from 'go' only in"),
        ("path,speaker\na.wav,Ann\nb.wav,ann", {}, "'ann' on line 3 differs from 'Ann' only in letter case"),
        ("path,speaker\na.wav,x\n./a.wav,y", {}, "line 3 lists a.wav again"),
        ("path,speaker,split\na.wav,x,fit\nb.wav,y,later", {}, "line 3: unknown split 'later'"),
        ("path,speaker,split\na.wav,x,fit\nb.wav,y,train", {}, "every row's split is fit"),
        ("path,speaker,split,group\na.wav,x,fit,g\nb.wav,y,test,g", {}, "group 'g' is on both sides"),
        ("path,speaker\nclips/a.wav,x", {}, "none of its files exists"),
        ("path,speaker\na.wav,x\np.png,y", {}, "both images and recordings"),
        ("path,speaker\na.wav,x\nb.wav,y", {"modality": "vision"}, "has recordings"),
    ],
)
def test_manifest_errors_are_single_lines(load_manifest, text, options, message):
    with pytest.raises(InputError, match=message) as exc_info:
        load_manifest(text, **options)
    assert "\n" not in str(exc_info.value)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "remarks",
    [
        ['"Go on', "plain", 'a "so-called" line'],
        ["plain", "plain", '"Go on'],
        ['"Go" she said', '5" wide', '""'],
        ['"', "plain", "plain"],
    ],
)
def test_manifest_reads_stray_quote_as_text(load_manifest, delimiter, remarks):
    rows = [("path", "remark", "speaker"), *zip(["a.wav", "b.wav", "c.wav"], remarks, "xyz", strict=True)]
    corpus = load_manifest("\n".join(map(delimiter.join, rows)))
    assert get_column(corpus, "category") == {"a.wav": "x", "b.wav": "y", "c.wav": "z"}


def test_manifest_keeps_tsv_rows_between_stray_quotes(load_manifest):
    corpus = load_manifest('speaker\tpath\tsaid\nx\ta.wav\t"Go on\ny\tb.wav\tplain\nz\tc.wav\tand on"')
    assert get_column(corpus, "category") == {"a.wav": "x", "b.wav": "y", "c.wav": "z"}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_manifest_round_trips_quoted_cells(load_manifest, delimiter, quoting):
    labels = {"a.wav": '"Al', "b.wav": 'Bo "B", Jr.', "x, y.wav": "C;\tD"}
    remarks = ["one,\ntwo, three, four\n\nfive", '"\n"', "like a.wav"]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [("path", "remark", "speaker"), *zip(labels, remarks, labels.values(), strict=True)]
    )
    assert get_column(load_manifest(text.getvalue()), "category") == labels


@pytest.mark.parametrize(
    ("table", "directories", "prefix"),
    [
        ("meta/list.csv", ["audio", "audio"], ""),
        ("meta/list.csv", ["audio", "audio"], "audio/"),
        ("Metadata/list.csv", ["cut", "cut"], ""),
        ("notes/list.csv", ["Clips/fold1", "Clips/fold2"], ""),
        ("list.csv", ["all", "all"], ""),
        ("list.csv", ["audio/fold1", "audio/fold2"], ""),
        ("meta/list.csv", ["all", "all"], "all/"),
    ],
)
def test_manifest_finds_files_on_search_paths(tmp_path, table, directories, prefix):
    write_media(tmp_path, f"{directories[0]}/a.wav", f"{directories[1]}/b.wav")
    write_text(tmp_path / table, f"file,label\n{prefix}a.wav,x\n{prefix}b.wav,y")
    for source in (tmp_path / table, tmp_path):
        assert get_column(load_corpus(source), "category") == {f"{prefix}a.wav": "x", f"{prefix}b.wav": "y"}


def test_manifest_rejects_ambiguous_and_unrelated_directories(tmp_path):
    write_media(tmp_path, "clean/a.wav", "clean/b.wav", "noisy/b.wav")
    for name, message in [
        ("meta", r"b.wav is ambiguous: .*clean.*noisy"),
        ("other", "none of its files.*relative to the table"),
    ]:
        with pytest.raises(InputError, match=message):
            load_corpus(write_text(tmp_path / name / "list.csv", "file,label\na.wav,x\nb.wav,y"))


def test_load_corpus_rejects_directory_with_several_manifests(tmp_path):
    write_media(tmp_path, "a.wav", "b.wav")
    for name in ("one.csv", "two.csv"):
        write_text(tmp_path / name, "file,label\na.wav,x\nb.wav,y")
    write_text(tmp_path / "testing_list.txt", "a.wav\nb.wav")
    with pytest.raises(InputError, match=r"pass one of the manifests one.csv, two.csv$"):
        load_corpus(tmp_path)


@pytest.mark.parametrize("column", ["recording_id", "Source File"])
def test_manifest_ties_rows_of_one_recording(tmp_path, column):
    write_media(tmp_path, *(f"{n}.wav" for n in range(24)))
    rows = [f"{n}.wav,{'.5' if n < 12 else '5'},r{n // 3}" for n in range(24)]
    (tmp_path / "list.csv").write_text("\n".join([f"path,label,{column}", *rows]))
    items = load_corpus(tmp_path / "list.csv").items
    assert set(items["category"]) == {".5", "5"}
    assert items["half"].groupby(items["id"].str[:-4].astype(int) // 3).nunique().max() == 1


def test_manifest_accepts_file_name_in_multiline_cell_of_first_row(load_manifest):
    corpus = load_manifest('remark,path,label\n"resembles\nb.wav, louder",a.wav,x\n,b.wav,y')
    assert get_column(corpus, "category") == {"a.wav": "x", "b.wav": "y"}


def test_load_corpus_keeps_first_row_labelled_like_file_heading(load_manifest):
    assert load_manifest("path,label\na.wav,file\nb.wav,path").categories == ["file", "path"]


def test_load_corpus_ignores_manifest_row_order(tmp_path):
    names = [f"rec{n // 2}_part{n % 2}.wav" if n < 8 else f"{n}.wav" for n in range(48)]
    write_media(write_media(tmp_path, *names), "46.wav", "47.wav", content="duplicate")
    rows = [f"{name},s{n % 3},w{n // 3 % 2},day{n // 12}" for n, name in enumerate(names)]
    expected, actual = (
        load_corpus(write_text(tmp_path / "list.csv", "\n".join(["path,speaker,word,session", *ordered])))
        for ordered in (rows, rows[1::2] + rows[-2::-2])
    )
    assert actual.items.equals(expected.items)
    assert actual.notes == expected.notes
