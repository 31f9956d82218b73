import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from bioattn import InputError, load_corpus
from bioattn.corpora import ImageFormat
from bioattn.corpora.stimulus_table import load_stimulus_table


@pytest.fixture(scope="module")
def stimulus_directory(tmp_path_factory):
    stimulus_directory, rng = tmp_path_factory.mktemp("stimuli"), np.random.default_rng(0)
    for number in range(24):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(stimulus_directory / f"{number}.png")
        shutil.copy(stimulus_directory / f"{number}.png", stimulus_directory / f"copy{23 - number}.png")
    soundfile.write(stimulus_directory / "hiss.wav", rng.normal(0, 0.1, 4000), 8000)
    return stimulus_directory


@pytest.fixture
def load_table(stimulus_directory, gratings):
    def write_and_load(*lines, corpus=gratings, seed=0):
        (stimulus_directory / "trials.csv").write_text("\n".join(lines), "utf-8")
        return load_stimulus_table(stimulus_directory / "trials.csv", corpus, seed=seed)

    return write_and_load


def test_load_stimulus_table_parses_each_row_as_trial(load_table, stimulus_directory):
    table = load_table(
        "\ufeffFile;Cue;Answer;Place;top;bottom;left;right;Set size;SOA (s);Subject;Rate;group",
        "1.png;20; present ;Top_Left;;;;;4;0,25;01;1,000;",
        "",
        "1.png;20;present;Top_Left;;;;;4;0,25;01;1,000;",
        "2.png;40;present;;0;0,5;0,5;1;9;1;02;500;scene",
        "copy21.png;40;absent;NA;NA;NA;NA;NA;9;1;02;500;",
        "3.png;0;absent;;;;;;1;−1,5;10;500;scene",
    )
    assert table.stimuli.items["category"].tolist() == table.trials["cue"].tolist()
    assert table.trials[["cue", "answer", "group", "place", "line"]].to_dict("list") == {
        "cue": ["20", "20", "40", "40", "0"],
        "answer": ["present"] * 3 + ["absent"] * 2,
        "group": ["1.png"] * 2 + ["scene"] * 3,
        "place": ["top left"] * 2 + [""] * 3,
        "line": [2, 4, 5, 6, 7],
    }
    bounds = table.trials[["top", "bottom", "left", "right", "start", "stop"]]
    assert bounds.stack().dropna()[2].tolist() == [0, 0.5, 0.5, 1]
    assert bounds.count().sum() == 4
    assert table.extra_columns.to_dict("list") == {
        "set_size": [4, 4, 9, 9, 1],
        "soa_s": [0.25, 0.25, 1, 1, -1.5],
        "subject": ["01", "01", "02", "02", "10"],
        "rate": ["1,000", "1,000", "500", "500", "500"],
    }
    assert (
        table.stimuli.decode(4, ImageFormat(8)) == np.array(Image.open(stimulus_directory / "3.png"))
    ).all()


def test_assign_halves_is_balanced_and_ignores_order_and_names(load_table):
    def compute_halves(order, name, seed=0):
        rows = [f"{name(n)}.png,{20 * (n % 2)},{n // 2 % 2},{n // 4 % 3},g{name(n // 2)}" for n in order]
        table = load_table("path,cue,answer,size,group", *rows, seed=seed)
        halves = pd.Series(table.assign_halves(["size"]))
        assert (halves.groupby(table.trials["group"]).nunique() == 1).all()
        cells = [table.trials["cue"], table.trials["answer"], table.extra_columns["size"]]
        assert (halves.groupby(cells).mean() == 0.5).all()
        return dict(zip(order, halves, strict=True))

    assert compute_halves(range(24), str) == compute_halves(range(23, -1, -1), lambda n: f"copy{23 - n}")
    assert compute_halves(range(24), str) != compute_halves(range(24), str, seed=1)


def test_assign_halves_ignores_other_conditions(load_table):
    rows = [f"{n}.png,{20 * (n % 3)},{n % 2},{n // 7}" for n in range(21)]
    actual = load_table("path,cue,answer,size", *rows).assign_halves(["size"]).reshape(3, 7)
    for size in range(3):
        expected = load_table("path,cue,answer,size", *rows[7 * size : 7 * size + 7]).assign_halves(["size"])
        np.testing.assert_array_equal(actual[size], expected)


@pytest.mark.parametrize(
    "lines",
    [
        ["path,cue,answer,welcome.started,", ",,,0.02,", "1.png,0,yes,,", ",20,,,", "2.png,20,no,,"],
        ["path,cue,answer", "NA,NA,NA", "1.png,0,yes", "None,None,None", "2.png,20,no"],
        [
            '"trial_type","trial_index","stimulus","task","cue","answer"',
            '"html-keyboard-response","0","<p class=""a"">Welcome,\npress a key</p>","stimulus","",""',
            '"image-keyboard-response","1","1.png","stimulus","0","yes"',
            '"image-keyboard-response","2","fixation.png","fixation","",""',
            '"image-keyboard-response","3","2.png","stimulus","20","no"',
        ],
    ],
)
def test_load_stimulus_table_skips_non_trial_rows(load_table, lines):
    table = load_table(*lines)
    assert table.stimuli.items[["id", "category"]].to_numpy().tolist() == [["1.png", "0"], ["2.png", "20"]]
    assert table.stimuli.notes == (
        "Table rows skipped because they have no answer, such as instructions: 2.",
    )


@pytest.mark.parametrize(("contrast", "expected"), [("0,5", ["1.200", "4"]), ("0.5", [1.2, 4])])
def test_load_stimulus_table_keeps_ambiguous_thousands_as_text(load_table, contrast, expected):
    table = load_table("path;cue;answer;contrast;size", f"1.png;0;yes;{contrast};1.200", "2.png;0;no;1;4")
    assert table.extra_columns["size"].tolist() == expected


def test_load_stimulus_table_prefers_file_column_to_stimulus_column(load_table):
    table = load_table("stimulus,file,cue,answer", "face,1.png,0,yes")
    assert (table.stimuli.items["id"][0], table.extra_columns["stimulus"][0]) == ("1.png", "face")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["path,cue", "1.png,0"], "path,cue,answer"),
        (["path,cue,answer", "1.png,,"], "no cue on line 2"),
        (["path,cue,answer", ",0,yes"], "no path on line 2"),
        (["path,cue,answer,rt", ",,,1"], "no row has a file"),
        (["path,cue,answer", "1.png,0,"], "no answer on line 2"),
        (["path,cue,answer", "1.png,0,yes", "2.png,dog,yes"], "line 3: unknown orientation 'dog'"),
        (["path,cue,answer", "1.png,0,yes", "gone.png,0,yes"], "gone.png: No such file"),
        (["path,cue,answer", "hiss.wav,0,yes"], "lists recordings"),
        (["path,cue,answer,top,bottom", "1.png,0,yes,0,1"], "line 2: top, bottom, left, right must"),
        (["path,cue,answer,top,bottom,left,right", "1.png,0,yes,0,112,0,112"], "fractions"),
        (["path,cue,answer,top,bottom,left,right", "1.png,0,yes,1,0,0,1"], "increasing"),
        (["path,cue,answer,top,bottom,left,right,place", "1.png,0,yes,0,1,0,1,top"], "both a place"),
        (["path,cue,answer,size,size?", "1.png,0,yes,1,2"], "more than one column"),
        (["path,cue,answer,size", "1.png,0,yes,Big", "2.png,0,yes,big"], "line 3 differs from 'Big'"),
        (["path,cue,answer,colour", "1.png,0,yes,red"], "unknown condition 'size'"),
    ],
)
def test_load_stimulus_table_rejects_invalid_tables(load_table, lines, message):
    with pytest.raises(InputError, match=message):
        load_table(*lines).assign_halves(["size"])


def test_load_stimulus_table_reads_audio_bounds_in_seconds(load_table, hums):
    table = load_table("path,cue,answer,start,stop,left", "hiss.wav,LOW,3,0.1,0.5,x", corpus=hums)
    assert table.trials.loc[0, ["cue", "answer", "start", "stop"]].tolist() == ["low", "3", 0.1, 0.5]
    assert (table.stimuli.items["seconds"][0], list(table.extra_columns)) == (0.5, ["left"])
    with pytest.raises(InputError, match="seconds within the clip"):
        load_table("path,cue,answer,start,stop", "hiss.wav,low,3,100,500", corpus=hums)


def test_load_stimulus_table_rejects_near_copy_of_fit_item(load_table, pictures, stimulus_directory):
    corpus = load_corpus(pictures)
    for split, name in corpus.items.groupby("split")["id"].first().items():
        Image.open(pictures / name).point(lambda level: level * 0.9).save(stimulus_directory / f"{split}.png")
    with pytest.raises(InputError, match=r"near copies .*: fit\.png$"):
        load_table("path,cue,answer", "test.png,a,yes", "fit.png,a,yes", corpus=corpus)
