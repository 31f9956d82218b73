"""Train a classifier on one or more label columns at once."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from bioattn._core.devices import get_memory_format
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.models.training.checkpoints import Checkpoint
from bioattn.models.training.loop import TrainingHistory, minimize_loss
from bioattn.models.training.schedules import OneCycleSchedule

MIN_TRAINING_STEPS = 200
LABEL_SMOOTHING = 0.05


def sample_batch_indices(item_count: int, steps: int, batch_size: int, rng: Generator) -> np.ndarray:
    """Return (`steps`, `batch_size`) item indices, taken from consecutive shuffled epochs."""
    epochs = [rng.permutation(item_count) for _ in range(math.ceil(steps * batch_size / item_count))]
    return np.concatenate(epochs)[: steps * batch_size].reshape(steps, batch_size)


def compute_logits(model: nn.Module, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """Run `model` under autocast to `dtype`, and return its logits in float32."""
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        return model(inputs).float()


def compute_classification_loss(logits: Tensor, labels: Tensor, class_counts: Sequence[int]) -> Tensor:
    """Sum the cross-entropies of (item, head) `labels`. `logits` has `class_counts[h]` columns for head h."""
    pairs = zip(logits.split(list(class_counts), dim=1), labels.unbind(1), strict=True)
    losses = [functional.cross_entropy(x, y, label_smoothing=LABEL_SMOOTHING) for x, y in pairs]
    return torch.stack(losses).sum()


def train_classifier(
    model: nn.Module,
    make_inputs: Callable[[np.ndarray], Tensor],
    labels: Tensor,
    class_counts: Sequence[int],
    batches: np.ndarray,
    *,
    dtype: torch.dtype,
    learning_rate: float,
    name: str,
    checkpoint: Checkpoint,
    rng: Generator,
    validate: Callable[[], Sequence[float]] | None = None,
) -> TrainingHistory:
    """Train `model` for one cycle on the device of (item, head) `labels`, and return the run's history.

    `batches` is (step, item) indices into `labels`. `make_inputs` maps one step's indices to inputs, and may
    use `rng`. `class_counts` is per head. `name` labels the progress bar. For the rest, see `minimize_loss`.
    """
    model.to(labels.device, memory_format=get_memory_format(labels.device)).train()  # type: ignore[call-overload]

    def compute_loss(step: int) -> Tensor:
        logits = compute_logits(model, make_inputs(batches[step]), dtype)
        return compute_classification_loss(logits, labels[batches[step]], class_counts)

    with enforce_strict_arithmetic():
        return minimize_loss(
            compute_loss,
            model.parameters(),
            OneCycleSchedule(len(batches)),
            learning_rate,
            weight_decay=0.05,
            validate=validate,
            checkpoint=checkpoint,
            buffers=model.buffers,
            rng=rng,
            label=f"Training {name}",
        )
