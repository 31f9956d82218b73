"""Sample the items of each trial. Items are split before they are mixed, so the halves share no item."""

import math
from typing import Literal

import numpy as np
import pandas as pd

from bioattn._core.cache_keys import build_portable_key
from bioattn._core.errors import InputError
from bioattn.corpora import Corpus
from bioattn.corpora.splitting.groups import check_ties
from bioattn.corpora.splitting.split import assign_fit_halves
from bioattn.paradigms.cue_sampler import exclude_matching_rows
from bioattn.paradigms.display import Display, sample_positions

Split = Literal["fit", "test"]

HALF_CYCLES = {"test": (0, 1), "fit": (0, 0, 0, 1)}
"""Successive trials cycle through these halves. Among fit trials, half 1 is held out for early stopping."""


class ItemSampler:
    """Samples trials from the items in one split of a corpus."""

    def __init__(self, corpus: Corpus, split: Split) -> None:
        """Index the items of `split` by half and category. Raise an InputError if there are too few."""
        self.corpus, self.split = corpus, split
        if len(corpus.categories) < 3:
            raise InputError(
                f"clutter needs at least 3 {corpus.category_word} labels, so that a cued one can be absent; "
                f"{corpus.name} has {', '.join(corpus.categories)}"
            )
        items = corpus.items[corpus.items["split"] == split]
        if split == "fit":
            items = assign_fit_halves(items)
        else:
            check_ties(corpus.items, corpus.name)
        groups = items.groupby(["half", "category"]).groups
        self._rows = {key: rows.to_numpy() for key, rows in groups.items()}
        self.half_by_row = items["half"].reindex(corpus.items.index, fill_value=-1).to_numpy()
        self._report_ids = pd.factorize(corpus.items["report"])[0] if corpus.report_word else None
        self._report_count = corpus.items["report"].nunique() if corpus.report_word else 0
        if names := [c for c in corpus.categories if (0, c) not in self._rows or (1, c) not in self._rows]:
            raise InputError(
                f"each {corpus.category_word} needs at least 2 different {split} items, counting copies, "
                f"cuts of one recording (name_part2.wav) and groups once; too few in {', '.join(names)}"
            )

    def sample_trials(
        self, display: Display, cue: str, count: int, present: bool, seed: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sample `count` trials, which contain the category `cue` only if `present`.

        Return (trial, item) corpus rows, (trial, item) positions in [0, 1), and each trial's half, 0 or 1. A
        trial depends only on `seed`, its cue and its index, so adding trials or cues changes no other.
        """
        stream_key = build_portable_key(split=self.split, display=display.name, cue=cue, present=present)
        entropy = [seed, int(stream_key, 16)]
        distractors, foils = display.company(self.corpus, cue, present)
        if cue in (*distractors, *foils):
            raise InputError(f"company() of the display {display.name} returned the cued category {cue!r}")
        halves, place_count = np.resize(HALF_CYCLES[self.split], count), len(display.places) or 4
        offset_rng = np.random.default_rng(entropy)
        place_offset = offset_rng.integers(place_count).item()
        # All categories list their report labels in one order, so without an offset few trials miss most.
        target_offset = 0 if self._report_ids is None else offset_rng.integers(2**30).item()
        items, positions, counts_by_half = [], [], [0, 0]
        for trial_index, half in enumerate(halves.tolist()):
            rng = np.random.default_rng([*entropy, trial_index + 1])
            targets, index_in_half = self._rows[half, cue], counts_by_half[half]
            rows = [targets[(target_offset + index_in_half) % len(targets)]] if present else []
            rows = self._add_distractors(rows, 1, foils, half, rng) if foils else rows
            items.append(self._add_distractors(rows, display.size, distractors, half, rng))
            # The halves start at opposite places, so that four trials cover all quadrants. The shift after
            # each full cycle keeps a target from always recurring at the same place.
            shift = place_count // 2 * half + index_in_half // math.lcm(place_count, len(targets))
            cycle_index = place_offset + index_in_half + shift
            positions.append(sample_positions(display, rng, display.size, cycle_index))
            counts_by_half[half] += 1
        return np.array(items), np.array(positions), halves

    def _add_distractors(
        self, rows: list[int], size: int, categories: list[str], half: int, rng: np.random.Generator
    ) -> list[int]:
        """Extend `rows`, one trial's corpus rows, to `size` with random items of `categories`, and return it.

        Items come from `half` (0 or 1) of the split. Repeated categories and report labels are avoided.
        """
        # With fewer report labels than items, a distractor's label must differ only from the first item's.
        distinct_count = size if size <= self._report_count else 1
        for index in np.tile(rng.permutation(len(categories)), size if size > len(categories) else 1):
            if len(rows) == size:
                break
            candidates = self._rows[half, categories[index]]
            if self._report_ids is not None:
                candidates = exclude_matching_rows(candidates, rows[:distinct_count], self._report_ids)
            if len(candidates):
                rows.append(candidates[rng.integers(len(candidates))])
        if len(rows) != size:
            raise InputError(
                f"{self.corpus.name} has too few {self.split} items to pair different "
                f"{self.corpus.category_word} labels with different {self.corpus.report_word} labels"
            )
        return rows
