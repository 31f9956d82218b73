"""Linear readouts of a network's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bioattn._core.cache import Arrays
from bioattn._core.cache_keys import hash_values

INVERSE_REGULARIZATION = 16.0
"""scikit-learn's C, for features scaled to a total variance of 1 so that it suits any network. On the raw
fc7 features of VGG16, it is equivalent to about 0.01."""


@dataclass(frozen=True, eq=False)
class Readout:
    """A linear classifier of one network output. A yes-or-no readout has one logit, positive for yes."""

    output_name: str  # "features" or "map"
    weight: np.ndarray  # (choice, unit)
    bias: np.ndarray  # (choice,)

    @cached_property
    def content_hash(self) -> str:
        """A hash of the output name, weight and bias."""
        return hash_values(self.output_name, self.weight, self.bias)

    def __call__(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """Compute (trial, choice) logits from the network's (trial, unit) `outputs`."""
        units = outputs[self.output_name]
        weight, bias = (torch.from_numpy(array).to(units.device) for array in (self.weight, self.bias))
        # Unlike a matrix product, this gives a trial bit-identical logits in any batch.
        return torch.stack([(units * row).sum(1) for row in weight], dim=1) + bias

    def compute_loss(self, outputs: Mapping[str, Tensor], answers: np.ndarray) -> Tensor:
        """Return the (trial,) cross-entropy on network `outputs`. `answers` has choice indices or bools."""
        logits = self(outputs)
        truth = torch.from_numpy(answers).to(logits.device)
        if len(self.weight) == 1:
            return functional.binary_cross_entropy_with_logits(logits[:, 0], truth.float(), reduction="none")
        return functional.cross_entropy(logits, truth, reduction="none")

    def compute_balanced_accuracy(self, outputs: Arrays, answers: np.ndarray) -> float:
        """Return the accuracy on network `outputs`, averaged over the classes in the correct `answers`."""
        logits = outputs[self.output_name] @ self.weight.T + self.bias
        is_correct = (logits[:, 0] > 0 if len(self.weight) == 1 else logits.argmax(1)) == answers
        return float(np.mean([is_correct[answers == answer].mean() for answer in np.unique(answers)]))


def fit_logistic_readout(units: np.ndarray, answers: np.ndarray, choice_count: int) -> Arrays:
    """Return {"weight", "bias"} of a class-balanced logistic regression on (trial, unit) activity `units`.

    `answers` has indices below `choice_count`, or booleans if that is 0, for a yes-or-no task.
    """
    from sklearn.linear_model import LogisticRegression

    mean = units.mean(0, dtype=float)
    scale = np.sqrt(units.var(0, dtype=float).sum()) or 1.0
    model = LogisticRegression(alpha=1 / INVERSE_REGULARIZATION, class_weight="balanced", max_iter=2000)
    weight = model.fit((units - mean) / scale, answers).coef_ / scale
    bias = model.intercept_ - weight @ mean
    if choice_count:
        # scikit-learn has one logit for two classes, and none for a class that is missing from `answers`.
        full_weight, full_bias = np.zeros((choice_count, units.shape[1])), np.full(choice_count, -1e4)
        full_bias[model.classes_] = 0
        rows = model.classes_[-len(weight) :]
        full_weight[rows], full_bias[rows] = weight, bias
        weight, bias = full_weight, full_bias
    return {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
