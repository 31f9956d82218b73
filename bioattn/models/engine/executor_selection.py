"""Select the fastest executor and dtype that reproduce a backbone's float32 outputs."""

import copy
import gc
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from bioattn._core.cache_keys import build_cache_key
from bioattn._core.devices import find_device
from bioattn._core.errors import InputError, format_option, make_unknown_choice_error, summarize_error
from bioattn._core.logging import logger
from bioattn._core.precision import select_fastest_dtype
from bioattn.models.backbone import Backbone
from bioattn.models.cloning import copy_model
from bioattn.models.engine.eager_executor import EagerExecutor
from bioattn.models.engine.graph_executor import GraphExecutor
from bioattn.models.tracing import validation

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.025}
"""The largest relative error allowed in each dtype. An error of 2.5% of the variation between items changes
about 0.8% of decisions when the criterion is at the center of the scores, and fewer elsewhere."""
FLOAT32_ROUNDING = 2e-6  # the unavoidable relative error
FLOAT32_FRACTIONS = (0.0, 0.1, 0.4)
"""The fractions of a bfloat16 network, from its input, to try keeping in float32. Early layers often cause
most of the error, and a sweep rarely repeats them."""


def get_executor(
    backbone: Backbone,
    model_key: str,
    points: Collection[str],
    stimuli: np.ndarray,
    device: str | None,
    precision: str,
) -> EagerExecutor:
    """Return `select_executor`'s slow result, memoized on `backbone`. `model_key` hashes weights and code."""
    if precision not in ("auto", "float32"):
        raise make_unknown_choice_error("precision", precision, ("auto", "float32"))
    torch_device, points = find_device(device), sorted(points)
    runtime = {"device": str(torch_device), "precision": precision, "thread_count": torch.get_num_threads()}
    key = build_cache_key("network", model=model_key, points=points, stimuli=stimuli, **runtime)
    if key not in backbone.prepared:
        backbone.prepared = {key: select_executor(backbone, points, stimuli, torch_device, precision)}
    if note := backbone.prepared[key].note:
        logger.info(note)
    return backbone.prepared[key]


@torch.no_grad()
def select_executor(
    backbone: Backbone, points: Collection[str], stimuli: np.ndarray, device: torch.device, precision: str
) -> EagerExecutor:
    """Return the fastest executor that matches an eager float32 pass on `stimuli`, edited at all `points`."""
    name, edits = backbone.name, dict.fromkeys(points, _ProbeEdit())
    try:
        # The user's model is never moved or converted.
        if any(p.device != device or p.dtype != torch.float32 for p in backbone.model.parameters()):
            backbone = _copy_backbone(backbone, device)
        reference = EagerExecutor(backbone, device, torch.float32)
        expected = reference(stimuli, edits)
    except (RuntimeError, TypeError) as error:
        remedy = "" if device.type == "cpu" else f"; try {format_option('device', 'cpu')}"
        raise InputError(f"{name} fails in float32 on {device} ({summarize_error(error)}){remedy}") from error
    if not all(output.isfinite().all() for output in expected.values()):
        raise InputError(f"{name} outputs NaN or infinite values; check its weights")

    def matches_reference(executor: EagerExecutor) -> bool:
        # These batches differ from the reference's, to detect a model that mixes the items of a batch.
        """Return whether `executor`'s edited outputs are within tolerance of the eager float32 ones."""
        batches = [np.arange(start, len(stimuli), 2) for start in (0, 1)]
        outputs = executor.finish([executor.resume(executor.start(stimuli[rows]), edits) for rows in batches])
        actual = {key: output[np.argsort(np.concatenate(batches))] for key, output in outputs.items()}
        return all(_is_within_tolerance(actual[key], expected[key], executor.dtype) for key in expected)

    fastest_dtype = select_fastest_dtype(device, precision)
    candidates = [(fastest_dtype, x) for x in FLOAT32_FRACTIONS if fastest_dtype != torch.float32]
    cause_message = "the exported graph gives different outputs"
    executor: EagerExecutor | None
    for dtype, float32_fraction in [*candidates, (torch.float32, 0.0)]:
        try:
            executor = GraphExecutor(backbone, device, dtype, points, float32_fraction)
            if matches_reference(executor):
                if dtype != fastest_dtype:
                    executor.note = f"bfloat16 is too coarse for {name}, so it runs in float32."
                return executor
        except Exception as error:  # exporting runs the user's code, which can raise anything
            cause_message = summarize_error(error)
        executor = None
        gc.collect()  # the rejected graph has reference cycles, and holds a copy of the weights

    backbone = _copy_backbone(backbone, device)  # results are cached under the current weights
    for dtype in (fastest_dtype, torch.float32):
        if matches_reference(executor := EagerExecutor(backbone, device, dtype)):
            executor.note = f"{name} cannot be cut at its sites ({cause_message}), so it runs by full passes."
            return executor
    if validation.are_outputs_close(reference(stimuli, edits), expected):
        raise validation.build_batch_dependence_error(name, backbone.features.name)
    raise validation.build_nondeterminism_error(name)


def _is_within_tolerance(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether the (item, unit) outputs `actual` match `expected` within `TOLERANCE[dtype]`."""
    error, norm, variation = actual - expected, expected.norm(), (expected - expected.mean(0)).norm()
    if dtype != torch.float32:
        # Readouts are fitted in the same dtype, so an offset that all items share does not affect them.
        return bool((error - error.mean(0)).norm() <= TOLERANCE[dtype] * variation)
    # If all items have similar outputs, an error that is small relative to `norm` can still change decisions.
    variation_limit = TOLERANCE[torch.bfloat16] * variation + FLOAT32_ROUNDING * norm
    return bool(error.norm() <= min(TOLERANCE[dtype] * norm, variation_limit))


def _copy_backbone(backbone: Backbone, device: torch.device) -> Backbone:
    """Return a shallow copy of `backbone` with its own float32 model on `device`."""
    backbone = copy.copy(backbone)
    backbone.model = copy_model(backbone.model).to(device, torch.float32)
    return backbone


class _ProbeEdit:
    """A fixed per-unit gain that no normalization cancels, so a lost or misplaced edit changes the output."""

    def __init__(self) -> None:
        self._gains = torch.empty(0)  # shared by all sites, since millions of sines take longer than a pass

    def __call__(self, activity: Tensor) -> Tensor:
        """Multiply each unit of `activity` by 1 + 0.1 sin(its flat index), the same for every item."""
        size = activity[0].numel()
        if len(self._gains) < size:
            self._gains = 1 + 0.1 * torch.arange(size, device=activity.device).sin()
        # Match the memory format of `activity`: multiplying mixed formats is several times slower.
        gains = torch.empty_like(activity[:1], dtype=torch.float32)
        return activity * gains.copy_(self._gains[:size].view(gains.shape))
