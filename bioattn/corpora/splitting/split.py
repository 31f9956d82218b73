"""Split items into fit and test, the test items into two halves, and the fit items for validation."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from bioattn.corpora.labels import fold_case, sort_naturally
from bioattn.corpora.splitting.groups import compute_tie_ids
from bioattn.corpora.splitting.stratification import select_holdout

TEST_FRACTION = 0.3
VALIDATION_FRACTION = 0.25  # The fraction of the fit items that is held out for early stopping.
MIN_ITEMS_MESSAGE = "each needs two to fit on and two to test on, counting copies, cuts and groups once"
_MAX_ATTEMPTS, _MAX_ATTEMPTED_ITEMS = 30, 5000
"""Limits on retrying a split in which a partition lacks a report label. Retries help only small corpora."""
_COLUMNS = ("id", "path", "category", "report", "split", "half", "digest", "tie", "sitting", "seconds", "sex")


def split_items(items: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `items` with the columns `split`, `half` and `tie`, sorted as `Corpus.items` documents.

    `items` has `id`, `category` and `digest`, and optionally `report`, `sitting`, the other `TIE_COLUMNS`,
    and a predefined `split`, which is kept.
    """
    best = _split_once(items, str(seed))
    for attempt in range(1, min(_MAX_ATTEMPTS, _MAX_ATTEMPTED_ITEMS // max(len(items), 1))):
        if not _count_missing_reports(best):
            break
        best = min(best, _split_once(items, f"{seed}.{attempt}"), key=_count_missing_reports)
    return best


def _count_missing_reports(items: pd.DataFrame) -> int:
    """Count the report labels that have three or more ties, yet are absent from fit or from a test half."""
    if "report" not in items:
        return 0
    counts = items.assign(tie=compute_tie_ids(items)).groupby("report")[["tie", "half"]].nunique()
    return int(((counts["tie"] >= 3) & (counts["half"] < 3)).sum())


def _split_once(items: pd.DataFrame, seed: str) -> pd.DataFrame:
    """Return `items` shuffled by `seed`, with the columns `split`, `half` and `tie`: one split attempt."""
    items = _shuffle_items(items, seed)
    items["tie"] = items["digest"].groupby(compute_tie_ids(items)).transform("first")
    if "split" not in items:
        # Each side needs two ties, because it is divided again: fit for validation, and test into halves.
        is_test = select_holdout(items, TEST_FRACTION, {"category": (2, 2), "report": (1, 2)})
        items["split"] = np.where(is_test, "test", "fit")
    is_test = items["split"] == "test"
    items["half"] = -1
    items.loc[is_test, "half"] = select_holdout(items[is_test], 0.5).astype(int)

    if items["tie"].equals(items["digest"]):
        del items["tie"]
    items["rank"] = items.groupby(["category_index", "split", "stratum"]).cumcount()
    items = items.sort_values(["category_index", "split", "rank", "stratum"], ignore_index=True)
    return items.filter(_COLUMNS)


def split_large_categories(items: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, list[str]]:
    """Return (`split_items` of the categories that can fill fit and both test halves, the others' names).

    If fewer than two are large enough, all are kept, because they can still be trained on or inspected.
    """
    full_split = split = split_items(items, seed)
    items = items.assign(tie=compute_tie_ids(items))
    while True:
        tie_ids = pd.Series(compute_tie_ids(split)).groupby([split["category"], split["half"]])
        tie_counts = tie_ids.nunique().unstack().reindex(columns=[-1, 0, 1])
        large = tie_counts.index[(tie_counts >= [2, 1, 1]).all(axis=1)]
        if len(large) < 2:
            return full_split, []
        if len(large) == len(tie_counts):
            return split, sort_naturally(set(items["category"]) - set(large))
        # Split again, because a partition may have had some report label only from a small category.
        split = split_items(items[items["category"].isin(large)], seed)


def assign_fit_halves(items: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `items` in which a fit row's `half` is 1 if held out for validation, and else 0."""
    items, is_fit = items.copy(), items["split"] == "fit"
    grouped = items[is_fit].groupby("category")
    is_last = grouped.cumcount(ascending=False) < VALIDATION_FRACTION * grouped["id"].transform("size")
    is_validation = select_holdout(items[is_fit], VALIDATION_FRACTION, initial_mask=is_last.to_numpy())
    items.loc[is_fit, "half"] = is_validation.astype(int)
    return items


def _shuffle_items(items: pd.DataFrame, seed: str) -> pd.DataFrame:
    """Sort by category (`category_index`), then by report label (`stratum`), then in seeded random order.

    The random order depends on the file's name without its directory or extension, so that a corpus has the
    same split after it is moved, converted or listed in a manifest.
    """
    indices = {name: index for index, name in enumerate(sort_naturally(items["category"].unique()))}
    paths = [fold_case(item_id).rsplit(".", 1)[0] for item_id in items["id"].tolist()]
    stems = [path.rpartition("/")[2] for path in paths]
    strata = compute_shuffle_keys(map(fold_case, items["report"].tolist()), seed) if "report" in items else 0
    items = items.assign(category_index=items["category"].map(indices), stratum=strata, stem=stems)
    items = items.assign(base_path=paths).sort_values(["base_path", "id"], ignore_index=True)
    occurrence = items.groupby(["category_index", "stratum", "stem"]).cumcount()
    names = items["stratum"].astype(str) + "/" + items["stem"] + "/" + occurrence.astype(str)
    items["shuffle_key"] = compute_shuffle_keys(names, seed)
    return items.sort_values(["category_index", "stratum", "shuffle_key"], ignore_index=True)


def compute_shuffle_keys(names: Iterable[str], seed: str) -> np.ndarray:
    """Return a seeded pseudorandom int64 for each name, identical on every platform and library version."""
    hashes = b"".join(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8] for name in names)
    return np.frombuffer(hashes, dtype="<i8")
