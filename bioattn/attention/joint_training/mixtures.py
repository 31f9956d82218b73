"""Sample the two-voice mixtures for joint training. Each mixture is cued once for each of its voices."""

import numpy as np
import pandas as pd

from bioattn._core.components import copy_component
from bioattn._core.errors import InputError
from bioattn.corpora.splitting.groups import compute_tie_ids
from bioattn.paradigms.cue_sampler import find_uncueable_categories
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import Trials

MIXTURES_PER_STEP = 12
ABSENT_TRIALS_PER_STEP = 4
"""This many mixtures are also cued for a third speaker, which trains only detection."""
MAX_LEVEL_DB = 6
TRIAL_MIXTURE_INDICES = np.r_[:MIXTURES_PER_STEP, :MIXTURES_PER_STEP, :ABSENT_TRIALS_PER_STEP]
"""(trial,): the mixture that each trial of a step presents. The first trials present each mixture once."""


class MixtureSampler:
    """Samples pairs of fit clips that differ in speaker, word and tie group."""

    def __init__(self, renderer: StimulusRenderer, needs_cue_clips: bool) -> None:
        """Collect the fit clips; with `needs_cue_clips`, omit the speakers with too few to be cued."""
        self.renderer, corpus = renderer, renderer.corpus
        items = corpus.fit_items()
        if needs_cue_clips:
            items = items[~items["category"].isin(find_uncueable_categories(corpus))]
        if items["category"].nunique() < 3 or (corpus.report_word and items["report"].nunique() < 2):
            raise InputError(
                "training on mixtures needs 3 speakers and, if they say words, 2 words; a cue clip needs a "
                f"third word of each speaker. {corpus.name} has too few"
            )
        self._rows, self._speakers = items.index.to_numpy(), corpus.items["category"].to_numpy(str)
        codes = [pd.factorize(column)[0] for _, column in corpus.items.filter(["category", "report"]).items()]
        self._labels = np.stack([compute_tie_ids(corpus.items), *codes], 1)

    def sample_trials(self, seed: int, step: int) -> Trials:
        """Return a training step's trials: each mixture cued for both voices, then some for an absent one."""
        # Each triple has the corpus rows of two clips to mix, and of a clip by an absent speaker.
        rng, triples = np.random.default_rng([seed, step]), np.empty((0, 3), int)
        while len(triples) < MIXTURES_PER_STEP:
            first, second, third = rows = rng.choice(self._rows, (3, 4 * MIXTURES_PER_STEP))
            labels_differ = (self._labels[first] != self._labels[second]).all(1)
            third_is_absent = (self._speakers[third] != self._speakers[rows[:2]]).all(0)
            triples = np.r_[triples, rows.T[labels_differ & third_is_absent]][:MIXTURES_PER_STEP]
        cues = self._speakers[np.r_[triples[:, 0], triples[:, 1], triples[:ABSENT_TRIALS_PER_STEP, 2]]]
        display = copy_component(self.renderer.clean_display, level=rng.uniform(-MAX_LEVEL_DB, MAX_LEVEL_DB))
        items = triples[TRIAL_MIXTURE_INDICES, :2]
        positions = rng.random((MIXTURES_PER_STEP, 2))[TRIAL_MIXTURE_INDICES]
        return Trials(self.renderer, display, items, positions, np.zeros_like(TRIAL_MIXTURE_INDICES), cues)
