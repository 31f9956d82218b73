"""The module that joint training optimizes: a network, its gains if any, and a readout for each task."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bioattn.attention.mechanisms.learned import Gains
from bioattn.corpora import Corpus
from bioattn.models.backbone import Backbone
from bioattn.models.cloning import copy_model
from bioattn.models.leakage import copy_training_records
from bioattn.models.training.classifier import LABEL_SMOOTHING
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.readouts import Readout
from bioattn.paradigms.tasks import Detection, Report
from bioattn.paradigms.trials import Trials

NEW_SPEAKER_DETECTION_WEIGHT = 0.2
"""The weight of the detection loss relative to the word loss, in training for new speakers."""


class JointModel(nn.Module):
    """A copy of the backbone's model, with gains and one linear layer of word and speaker readouts."""

    baseline: Backbone | None = None
    """Set by `train_together`: the network that was trained on the same mixtures with no cue."""

    def __init__(self, backbone: Backbone, gains: Gains | None, corpus: Corpus, new_speakers: bool) -> None:
        super().__init__()
        self.speakers = [] if new_speakers else corpus.categories
        """The speakers that have their own detector. If it is empty, one detector serves any cue."""
        self.words = sorted(corpus.items["report"].unique()) if corpus.report_word else []
        self.model, self.gains = copy_model(backbone.model), gains
        copy_training_records(self.model, backbone.model)
        for module in self.model.modules():
            if getattr(module, "inplace", False):
                module.inplace = False  # type: ignore[assignment]  # an edit after it would cost two copies
        self.readouts = nn.Linear(backbone.feature_count, len(self.words) + (len(self.speakers) or 1))
        nn.init.zeros_(self.readouts.weight)
        self.seconds = 0.0  # of training

    def compute_loss(self, features: Tensor, trials: Trials) -> Tensor:
        """Return the scalar loss of speaker detection and word report, from (trial, feature) `features`."""
        logits, is_cued = self.readouts(features), trials.labels("category") == trials.cues[:, None]
        detection_logits = logits[range(len(trials)), [self._get_detector_row(cue) for cue in trials.cues]]
        is_present = is_cued.any(1)
        miss_losses = functional.softplus(-detection_logits[is_present])
        false_alarm_losses = functional.softplus(detection_logits[~is_present])
        detection_loss = (miss_losses.mean() + false_alarm_losses.mean()) / 2
        if not self.words:
            return detection_loss
        words = torch.from_numpy(np.searchsorted(self.words, trials.labels("report")[is_cued]))
        word_logits = logits[is_present, : len(self.words)]
        detection_loss = (1 if self.speakers else NEW_SPEAKER_DETECTION_WEIGHT) * detection_loss
        return detection_loss + functional.cross_entropy(
            word_logits, words.to(logits.device), label_smoothing=LABEL_SMOOTHING
        )

    def find_readout(self, paradigm: Paradigm, cue: str) -> Readout | None:
        """Return the readout that was trained for this task and cue, or None if there is none."""
        if type(paradigm.task) is Detection and cue in (self.speakers or [cue]):
            return self._extract_readout([self._get_detector_row(cue)])
        if type(paradigm.task) is Report and set(paradigm.choices) <= set(self.words):
            return self.get_word_readout(paradigm.choices)
        return None

    def get_word_readout(self, choices: Sequence[str]) -> Readout:
        """Return the readout that chooses among `choices`, a subset of the training words."""
        return self._extract_readout([self.words.index(word) for word in choices])

    def _get_detector_row(self, cue: str) -> int:
        """Return the row of `readouts` that detects the speaker `cue`. The rows for words come first."""
        return len(self.words) + (self.speakers.index(cue) if self.speakers else 0)

    def _extract_readout(self, rows: list[int]) -> Readout:
        """Return a `Readout` of the output units of `self.readouts` whose indices are `rows`."""
        return Readout("features", *(tensor[rows].numpy() for tensor in self.readouts.parameters()))
