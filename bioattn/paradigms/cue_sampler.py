"""Sample the clean items that present a cue, such as clips of the speaker to attend to."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bioattn._core.errors import InputError
from bioattn._core.presets import MAX_CUE_CLIPS
from bioattn.corpora import Corpus
from bioattn.corpora.splitting.groups import compute_tie_ids


class CueSampler:
    """Samples cue clips from each category's first fit items, so a test item is never a cue clip."""

    def __init__(self, corpus: Corpus) -> None:
        groups = corpus.fit_items(MAX_CUE_CLIPS).groupby("category").groups
        self.rows_by_category = {str(category): rows.to_numpy() for category, rows in groups.items()}
        self._tie_ids = compute_tie_ids(corpus.items)
        self._session_ids = compute_tie_ids(corpus.items, ["sitting"])
        self._report_ids = pd.factorize(corpus.items["report"])[0] if corpus.report_word else None

    def sample_rows(
        self, cue: str, trial_rows: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample `count` corpus rows of the category `cue` as cue clips, with repeats if there are too few.

        No clip is tied to `trial_rows`, the trial's items, and clips come from other sessions if possible. In
        a trial of two items, no clip has either report label. In other trials the labels are ignored: in
        noise or babble, a cue that never contained the target's word would reveal the answer.
        """
        rows = self.rows_by_category.get(cue, trial_rows[:0])
        rows = exclude_matching_rows(rows, trial_rows, self._tie_ids)
        if self._report_ids is not None and len(trial_rows) == 2:
            rows = exclude_matching_rows(rows, trial_rows, self._report_ids)
        if not len(rows):
            raise InputError(
                f"{cue} has too few fit items for a cue clip that differs from the trial's items"
            )
        other_session_rows = exclude_matching_rows(rows, trial_rows, self._session_ids)
        return np.resize(rng.permutation(other_session_rows if len(other_session_rows) else rows), count)


def exclude_matching_rows(
    rows: np.ndarray, others: np.ndarray | Sequence[int], ids: np.ndarray
) -> np.ndarray:
    """Return the corpus `rows` that share no label with rows `others`. `ids` has each row's label code."""
    return rows[(ids[rows, None] != ids[others]).all(1)]


def find_uncueable_categories(corpus: Corpus) -> list[str]:
    """Return the categories whose fit items cannot supply a cue clip for every possible trial."""
    items = corpus.items.assign(tie=compute_tie_ids(corpus.items))
    groups = items.loc[corpus.fit_items(MAX_CUE_CLIPS).index].groupby("category")
    is_cueable = groups["tie"].nunique() >= 2
    if corpus.report_word:
        is_cueable &= groups["report"].nunique() > 2
    return [category for category in corpus.categories if not is_cueable.get(category, False)]


def drop_uncueable_categories(corpus: Corpus) -> Corpus:
    """Return `corpus` without the categories that cannot supply cue clips, provided that 3 or more remain."""
    note = "a cue clip needs two unrelated fit items"
    if corpus.report_word:
        note = f"a cue clip needs 3 {corpus.report_word} labels among the fit items"
    categories = find_uncueable_categories(corpus)
    return corpus.without(categories, note) if len(corpus.categories) - len(categories) >= 3 else corpus
