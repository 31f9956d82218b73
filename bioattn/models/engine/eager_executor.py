"""Run any backbone by full forward passes, on one device and in one dtype."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from bioattn._core.devices import DeviceOutOfMemoryError, get_free_memory, wrap_out_of_memory_errors
from bioattn._core.precision import enforce_strict_arithmetic, has_amx
from bioattn.models.backbone import Backbone, Outputs
from bioattn.models.tracing.hooks import Edit, use_eval_mode
from bioattn.nn import count_parameters

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 2, 256
"""The minimum is 2 because many models squeeze away a batch axis of length 1."""
MAX_ACTIVATION_BYTES = 1e9
MAX_CPU_TENSOR_BYTES = 3e7
"""Above this size, the allocator requests fresh pages for every tensor, which is slow."""
PEAK_TENSOR_COUNT = 16
"""The peak memory of a batch of up to twice `batch_size`, as a multiple of its largest tensor."""


@dataclass(frozen=True)
class PassState:
    """A forward pass paused after `position` steps, with the values that later steps read."""

    position: int
    values: Mapping[Any, Any]


class EagerExecutor:
    """Runs the whole model for every set of edits. `GraphExecutor` overrides this to share work.

    A pass is `start`, any number of `advance` calls, `resume` with the edits, and `finish`. States are
    immutable, so one can be resumed many times. The model must already be on `device`.
    """

    def __init__(self, backbone: Backbone, device: torch.device, dtype: torch.dtype) -> None:
        self.backbone, self.device, self.dtype = backbone, device, dtype
        self.note = ""  # tells the user if a slower executor or dtype had to be used
        self.kernel_settings: object = "eager"
        """The choices, other than device and dtype, that affect rounding."""
        self._is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in backbone.model.modules())
        free_bytes = get_free_memory(device)
        # A CPU is fastest when a batch's activations fit in its cache. A GPU needs much larger batches.
        if device.type == "cpu":
            tensor_bytes = 4e6 * torch.get_num_threads()
            if dtype == torch.bfloat16 and has_amx():  # limited by loading the weights per batch
                weight_bytes = count_parameters(backbone.model) * dtype.itemsize
                tensor_bytes = max(tensor_bytes, min(weight_bytes, MAX_CPU_TENSOR_BYTES))
        else:
            tensor_bytes = min(MAX_ACTIVATION_BYTES, free_bytes / PEAK_TENSOR_COUNT)
        item_bytes = backbone.widest * dtype.itemsize
        self.batch_size = int(np.clip(tensor_bytes // item_bytes, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
        self.cache_budget_bytes = min(MAX_ACTIVATION_BYTES, free_bytes / 8)
        """The memory for cached activations. Fits and recordings may each use this much."""

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def arithmetic_settings(self) -> list[object]:
        """Everything that affects rounding, for use in cache keys."""
        return [self.kernel_settings, self.device.type, self.precision, torch.__version__]

    def split_batches(self, count: int, max_size: int = MAX_BATCH_SIZE) -> list[slice]:
        """Slice `count` items evenly into batches of at least min(`max_size`, `batch_size`), or one."""
        batch_count = max(1, count // min(max_size, self.batch_size))
        edges = np.linspace(0, count, batch_count + 1).astype(int).tolist()
        return [slice(start, stop) for start, stop in pairwise(edges)]

    def retry_on_out_of_memory[T](self, function: Callable[[], T]) -> T:
        """Call `function`, halving `batch_size` and retrying whenever the device runs out of memory."""
        while True:
            try:
                with wrap_out_of_memory_errors():
                    return function()
            except DeviceOutOfMemoryError:
                if self.batch_size <= MIN_BATCH_SIZE:
                    raise
                self.batch_size = max(MIN_BATCH_SIZE, self.batch_size // 2)

    def start(self, stimuli: np.ndarray) -> PassState:
        """Begin a pass by applying the front end to a batch of `stimuli`."""
        return PassState(0, {"inputs": self.backbone.frontend(torch.from_numpy(stimuli).to(self.device))})

    def advance(self, state: PassState, point: str) -> PassState:
        """Return `state` unchanged: an eager pass cannot pause at `point`, as `GraphExecutor`'s can."""
        return state

    def resume(self, state: PassState, edits: Mapping[str, Edit]) -> PassState:
        """Run the whole model on `state` with `edits`, keyed by point, and return a state for `finish`."""
        with self.use_precision(), use_eval_mode(self.backbone.model):
            return PassState(1, self.backbone.outputs(state.values["inputs"], edits))

    def finish(self, states: Sequence[PassState]) -> Outputs:
        """Return the readouts' inputs by name, with the resumed `states` joined on the item axis."""
        return {key: torch.cat([state.values[key] for state in states]) for key in states[0].values}

    def __call__(self, stimuli: np.ndarray, edits: Mapping[str, Edit]) -> Outputs:
        """Run `stimuli` in batches with `edits`, keyed by point, and return the readouts' inputs by name."""
        batches = self.split_batches(len(stimuli))
        return self.finish([self.resume(self.start(stimuli[rows]), edits) for rows in batches])

    @contextmanager
    def use_precision(self) -> Iterator[None]:
        """Compute convolutions and matrix products in `dtype` within the block, never in TF32."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        with autocast, enforce_strict_arithmetic(cudnn=not (self._is_recurrent and torch.is_grad_enabled())):
            yield


def duplicate_single_item(stimuli: np.ndarray) -> np.ndarray:
    """Repeat a batch of one item to `MIN_BATCH_SIZE`. Larger batches are returned unchanged."""
    return stimuli.repeat(MIN_BATCH_SIZE, 0) if len(stimuli) == 1 else stimuli
