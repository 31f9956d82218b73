"""Identify the source recording of files that are named as its cuts, such as wren7_part2.wav."""

import re

import pandas as pd

from bioattn.corpora.labels import fold_case

_CUT_NAME = re.compile(
    r"(?P<recording>.+?)(?:[-_. (]+|(?<=\d))(?:cut|part|seg|segment|chunk|slice|excerpt)[-_. ]?"
    r"(?P<cut>\d.*)\.\w+"
)


def find_source_recordings(files: pd.DataFrame) -> pd.Series:
    """Return, for each row of `files`, a key for the recording that its `id` names it a cut of, or "".

    `files` has `id` and `category`. A row that has a `group` is tied by that instead. A recording's name is
    global unless the name of one of its cuts repeats: then it is scoped to its category, or to its directory.
    """
    keys = pd.Series("", files.index)
    ungrouped = files[files["group"] == ""] if "group" in files else files
    rows = []
    for index, file_id, category in ungrouped[["id", "category"]].itertuples():
        directory, _, filename = file_id.rpartition("/")
        if match := _CUT_NAME.fullmatch(fold_case(filename)):
            rows.append((index, file_id, category, directory, match["recording"], match["cut"]))
    if not rows:
        return keys
    cuts = pd.DataFrame(rows, columns=["index", "id", "category", "directory", "recording", "cut"])
    unique_cuts, scope = cuts.drop_duplicates("id"), pd.Series("", cuts.index)
    for key_columns, scope_column in (([], "category"), (["category"], "directory")):
        repeated = unique_cuts["recording"][unique_cuts.duplicated([*key_columns, "recording", "cut"])]
        scope = scope.mask(cuts["recording"].isin(repeated), cuts[scope_column] + "/")
    keys[cuts["index"].tolist()] = (scope + cuts["recording"]).tolist()
    return keys
