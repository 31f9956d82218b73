"""Hash the user code that an observer runs, and supply the real activity on which it is checked."""

import copy
from collections.abc import Collection
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bioattn.models.backbone import Backbone
from bioattn.models.code_hash import CodeHash, hash_code, log_unhashable
from bioattn.models.engine.eager_executor import EagerExecutor
from bioattn.models.sites import Site
from bioattn.paradigms.trials import Trials

SAMPLE_UNITS = 16_000_000
"""The sample has 4 to 16 items: as many as keep their widest tensor within this size."""


def render_sample(trials: Trials, backbone: Backbone) -> np.ndarray:
    """Render 4 to 16 evenly spaced `trials`, as the stimuli on which user code is checked."""
    item_count = int(np.clip(SAMPLE_UNITS // backbone.widest, 4, 16))
    return trials[np.linspace(0, len(trials) - 1, item_count).astype(int)].render()


class CodeInspector:
    """Hashes user code for cache keys, and records the activity of `stimuli` at `points` on demand."""

    def __init__(self, network: EagerExecutor, stimuli: np.ndarray, points: Collection[str]) -> None:
        self._record_points = cache(partial(_record_points, network, stimuli, points))
        self._hashes: dict[int, tuple[object, CodeHash]] | None = None
        """Once frozen, each component with its hash, by `id`. The reference keeps that id from reuse."""

    def freeze(self) -> Self:
        """Return a copy that hashes each component only once, for use during one sweep or recording."""
        # Otherwise code that changes its own state as it runs would get a new key for every batch.
        frozen = copy.copy(self)
        frozen._hashes = {} if self._hashes is None else self._hashes
        return frozen

    def hash_component(self, component: object, name: str) -> CodeHash:
        """Hash a component's code and state, and log under `name` whatever cannot be hashed."""
        hashes = {} if self._hashes is None else self._hashes
        if id(component) not in hashes:
            hashes[id(component)] = component, (code := hash_code(component))
            log_unhashable(code, name)
        return hashes[id(component)][1]

    def get_activity(self, site: Site, point: str) -> Tensor:
        """Return the sample stimuli's unattended (item, channel, ...) activity at a `point` of `site`."""
        return self._record_points()[point].movedim(site.channel_axis, 1)


@torch.no_grad()
def _record_points(network: EagerExecutor, stimuli: np.ndarray, points: Collection[str]) -> dict[str, Tensor]:
    """Run `stimuli` through the network, and return the float32 activity at each point."""
    batches: dict[str, list[Tensor]] = {point: [] for point in points}

    def record_batch(point: str, activity: Tensor) -> Tensor:
        batches[point].append(activity.to(torch.float32, copy=True))
        return activity

    network(stimuli, {point: partial(record_batch, point) for point in points})
    return {point: torch.cat(tensors) for point, tensors in batches.items()}
