"""Fit a mechanism's parameters on cluttered fit trials, with the network and the readouts frozen."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from bioattn._core.cache import Arrays
from bioattn._core.cache_keys import build_cache_key, build_portable_key
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn._core.weight_store import load_or_train_weights
from bioattn.attention.mechanisms.source import FitSummary
from bioattn.models.code_hash import CodeHash
from bioattn.models.engine.batch_scoring import Modulation, build_edits
from bioattn.models.engine.eager_executor import PassState
from bioattn.models.sites import Site
from bioattn.models.training.checkpoints import Checkpoint, run_cached_training
from bioattn.models.training.classifier import sample_batch_indices
from bioattn.models.training.loop import get_state_arrays, load_state_arrays, minimize_loss, use_seed
from bioattn.models.training.schedules import PlateauSchedule
from bioattn.nn import count_parameters
from bioattn.paradigms.trials import Trials, concatenate_trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer

PEAK_LEARNING_RATE = 0.1
"""The rate for a parameter that has one input, such as a learned gain."""
FAN_IN_POWER = 0.75
"""The learning rate of a weight with n inputs is divided by n to this power. Adam moves every weight by about
the same step, so their sum grows as √n if the steps are uncorrelated and as n if they agree."""
TRIALS_PER_STEP = 16
MIN_VALIDATION_INTERVAL = 6
"""In steps. A fit is validated after each epoch, unless an epoch is shorter than this."""
MAX_POOLED_CUES = 10
LOSS_TOLERANCE = 0.01
"""The relative change in validation loss at which saved weights of user code count as outdated."""

Modulate = Callable[[Trials], Sequence[Modulation]]
"""Returns the modulations for a batch of trials, from the current parameters."""


def build_schedule(training_trial_count: int) -> PlateauSchedule:
    """Return the learning-rate schedule for a fit on this many trials, validation trials excluded."""
    return PlateauSchedule(max(training_trial_count // TRIALS_PER_STEP, MIN_VALIDATION_INTERVAL))


class FitTrials:
    """The training and validation batches for one cue or, with None, for all. Every mechanism shares them."""

    def __init__(self, observer: "Observer", cue: str | None) -> None:
        self.network, self.model_hash, self.seed = observer.network, observer.model_hash, observer.seed
        self._paused_passes = observer.memo.paused_passes
        cues = observer.corpus.categories if cue is None else [cue]
        count = max(16, min(observer.fit_trials, MAX_POOLED_CUES * observer.fit_trials // len(cues)))
        self.trials = concatenate_trials([observer.clutter(category, count) for category in cues])
        self.readouts = {category: observer.readouts(category)["score"] for category in cues}
        self.answers = observer.paradigm.encode_answers(self.trials)
        setup = _hash_task_setup(observer)
        self.portable_key = build_portable_key(
            setup=setup, trials=self.trials.key, answers=self.answers, cues=list(cues), seed=self.seed
        )
        readouts = [readout.content_hash for readout in self.readouts.values()]
        self.cache_key = build_cache_key(
            "observer", trials=self.portable_key, network=observer.cache_key, readouts=readouts
        )

        rng = np.random.default_rng(self.seed)
        halves = [rng.permutation(np.flatnonzero(self.trials.half == half)) for half in (0, 1)]
        training, validation = (np.array_split(rows, max(1, len(rows) // TRIALS_PER_STEP)) for rows in halves)
        self.batches = training + validation
        """The trial indices of each batch."""
        self.validation_batches = range(len(training), len(self.batches))
        self.schedule = build_schedule(len(halves[0]))
        self.batch_by_step = sample_batch_indices(len(training), self.schedule.steps, 1, rng).ravel().tolist()

    def compute_losses(self, batch: int, first_site: Site, modulate: Modulate) -> Tensor:
        """Return the per-trial loss of batch index `batch`, under `modulate`'s edits from `first_site` on."""
        trials, answers = self.trials[self.batches[batch]], self.answers[self.batches[batch]]
        state = self.advance_batch(batch, first_site)
        outputs = self.network.finish([self.network.resume(state, build_edits(modulate(trials), 1.0))])
        losses = []
        for cue in np.unique(trials.cues):
            rows = np.flatnonzero(trials.cues == cue)
            cue_outputs = {name: output[rows] for name, output in outputs.items()}
            losses.append(self.readouts[cue].compute_loss(cue_outputs, answers[rows]))
        return torch.cat(losses)

    def can_cache_activity(self, site: Site) -> bool:
        """Return whether the activity of all the trials at `site` fits in the network's memory budget."""
        byte_count = len(self.trials) * math.prod(site.shape) * self.network.dtype.itemsize
        return byte_count <= self.network.cache_budget_bytes

    @torch.no_grad()
    def advance_batch(self, batch: int, site: Site) -> PassState:
        """Return the unattended pass of batch index `batch` up to `site`; cache it if memory allows."""
        # The batch is never split, because a module may normalize over it.
        passes: dict[int, tuple[int, PassState]] = self._paused_passes.get_or_compute(self.cache_key, dict)
        site_order, state = passes.pop(batch, (0, None))
        if state is None or site_order > site.order:
            state = self.network.start(self.trials[self.batches[batch]].render())
        state = self.network.advance(state, site.point)
        if self.can_cache_activity(site):
            passes[batch] = site.order, state
        return state


def _hash_task_setup(observer: "Observer") -> str:
    """Return the portable key of the observer's model, task and whole fit split, which supplies cue clips."""
    corpus, paradigm, item_format = observer.corpus, observer.paradigm, observer.backbone.frontend.form
    return build_portable_key(
        observer=observer.portable_key,
        fit_split=observer.remember("fit split", lambda: corpus.digest(corpus.fit_items(), item_format)),
        task=[paradigm.name, paradigm.task.reads["score"], paradigm.task.fitted_on, paradigm.choices],
        cue_clip_count=paradigm.renderer.cue_clip_count,
    )


def fit_parameters(
    module: nn.Module,
    modulate: Modulate,
    trials: FitTrials,
    first_site: Site,
    learning_rates: Sequence[float],
    module_key: str,
    code: CodeHash,
) -> FitSummary:
    """Load or fit the parameters of `module` in place, and return the size, duration and curve of the fit.

    `modulate` applies it from `first_site` on. `learning_rates` has a rate per parameter. `module_key` is the
    portable key of its architecture and initial parameters, and `code` hashes what builds and runs it.
    """
    module.to(trials.network.device)

    def compute_losses(batch: int, is_training: bool) -> Tensor:
        module.train(is_training)
        return trials.compute_losses(batch, first_site, modulate)

    def compute_validation_loss() -> float:
        return torch.cat([compute_losses(batch, False) for batch in trials.validation_batches]).mean().item()

    @torch.no_grad()
    @enforce_strict_arithmetic()
    def matches_saved_loss(arrays: Arrays) -> bool:
        """Return whether saved weights reproduce their validation loss; no key covers all user code."""
        if not (code.has_user_code or trials.model_hash.code.has_user_code):
            return True
        initial_state = copy.deepcopy(module.state_dict())
        module.load_state_dict({name: torch.from_numpy(arrays[name]) for name in initial_state})
        loss = compute_validation_loss()
        module.load_state_dict(initial_state)
        return math.isclose(loss, np.nanmin(arrays["fit curve"]), rel_tol=LOSS_TOLERANCE, abs_tol=1e-4)

    def train_module(checkpoint: Checkpoint) -> Arrays:
        if trials.can_cache_activity(first_site):  # so that the fit's time excludes the passes up to its site
            for batch in range(len(trials.batches)):
                trials.advance_batch(batch, first_site)
        cue, *other_cues = trials.readouts
        with enforce_strict_arithmetic(), use_seed(trials.seed, trials.network.device):
            history = minimize_loss(
                lambda step: compute_losses(trials.batch_by_step[step], True).mean(),
                module.parameters(),
                trials.schedule,
                learning_rates,
                validate=lambda: [compute_validation_loss()],
                checkpoint=checkpoint,
                buffers=module.buffers,
                label=f"Fitting attention to {'every cue' if other_cues else cue}",
            )
        curve = np.array(history.validations)[:, 0]
        return get_state_arrays(module) | {"fit curve": curve, "fit seconds": np.array(history.seconds)}

    cache_key = build_cache_key("observer", trials=trials.cache_key, module=module_key, code=code.cache_key)
    train = partial(run_cached_training, "gains", cache_key, train_module)
    portable_key = build_portable_key(trials=trials.portable_key, module=module_key)
    code_hashes = trials.model_hash.calls_hash, code.portable_key
    arrays = load_or_train_weights(portable_key, train, *code_hashes, is_valid=matches_saved_loss)
    seconds, curve = arrays.pop("fit seconds"), arrays.pop("fit curve")
    load_state_arrays(module, arrays)
    return FitSummary(count_parameters(module), seconds.item(), tuple(curve.tolist()))
