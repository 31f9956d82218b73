"""Score a plan's batches in this process, computing only the scores that are not cached."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise, product, starmap
from typing import NamedTuple

import numpy as np
import torch

from bioattn._core.cache import Arrays, get_entries_directory, load_arrays, save_arrays
from bioattn._core.cache_keys import build_cache_key, hash_values
from bioattn._core.components import is_built_in
from bioattn._core.errors import ActivityOverflowError, format_option
from bioattn._core.logging import make_progress_bar
from bioattn._core.weight_store import Weights, get_used_weights
from bioattn.attention.mechanisms.bias import compute_score_offset
from bioattn.attention.mechanisms.module_adapter import ModuleModulation
from bioattn.attention.mechanisms.plugin_validation import has_user_components
from bioattn.attention.mechanisms.preparation import prepare_attention
from bioattn.attention.mechanisms.rules import RuleModulation, validate_rule
from bioattn.attention.mechanisms.source import FitSummary
from bioattn.attention.observer import Observer
from bioattn.experiments.sweep.beta_grids import CellKey
from bioattn.experiments.sweep.clean_accuracy import CleanScore, measure_clean_score
from bioattn.experiments.sweep.observer_pool import ObserverPool, SeedObservers
from bioattn.experiments.sweep.sweep_plan import SweepPlan
from bioattn.experiments.sweep.trial_list import Batch
from bioattn.models.engine.batch_scoring import Branch, score_branches
from bioattn.models.engine.eager_executor import EagerExecutor
from bioattn.paradigms.readouts import Readout
from bioattn.paradigms.trials import Trials, concatenate_trials

StimulusLoader = Callable[[], np.ndarray]


class ScoreKey(NamedTuple):
    """Addresses one batch's values of a result variable, such as `score` or `score_refit`."""

    batch_index: int
    task: str
    variable: str


class FitKey(NamedTuple):
    """Addresses the fit of one cell's mechanism for one task and cue."""

    task: str
    cell: CellKey
    cue: str


@dataclass
class WorkerResult:
    """The output of one worker for one seed."""

    seed: int
    clean_scores: dict[str, CleanScore]  # by task
    provenance: dict[str, str]
    """The weights, data, device and precision, on which all workers of a seed must agree."""
    scores: dict[ScoreKey, np.ndarray] = field(default_factory=dict)  # attention, layer, beta, trial, choice
    fits: dict[FitKey, FitSummary] = field(default_factory=dict)
    macs: dict[CellKey, int] = field(default_factory=dict)
    """The multiply-accumulates that each cell's mechanism adds to a forward pass."""
    weights: Weights = field(default_factory=dict)


class _ForwardPass(NamedTuple):
    """The modulations that one observer applies to a batch for one task, and the β values to score."""

    task: str
    cell: CellKey | None
    """None for the baseline, whose scores fill β = 0 in every cell."""
    observer: Observer
    modulations: Sequence[RuleModulation | ModuleModulation] = ()
    betas: Sequence[float] = (0.0,)


class _ScoreRequest(NamedTuple):
    """One (trial, choice) array of scores: a readout of `forward_pass` at `beta`."""

    forward_pass: _ForwardPass
    modulation_hash: str
    beta: float
    variable: str
    readout: Readout
    content_hash: str
    """The key in the score cache. Tasks and mechanisms that request identical scores share it."""


class ScoreCache:
    """The cached scores of one batch of trials in one network: a directory of atomically written files."""

    def __init__(self, observer: Observer, trials: Trials) -> None:
        cache_key = build_cache_key("sweep", observer=observer.cache_key, trials=trials.key)
        self.directory = get_entries_directory() / "scores" / cache_key

    def load_entries(self) -> Arrays:
        """Return (trial, choice) scores by hex hash of readout, modulations and β. Skip corrupt files."""
        entries: Arrays = {}
        for path in sorted(self.directory.glob("*.safetensors")):
            if (packed := load_arrays(path)) is not None:
                scores = np.split(packed["scores"], packed["stop_columns"][:-1], axis=1)
                entries.update(zip((key.tobytes().hex() for key in packed["keys"]), scores, strict=True))
        return entries

    def save_entries(self, entries: Arrays) -> None:
        """Save `entries`, which are (trial, choice) scores by hexadecimal content hash, in one new file."""
        packed = {
            "keys": np.array([list(bytes.fromhex(key)) for key in entries], dtype=np.uint8),
            "stop_columns": np.cumsum([scores.shape[1] for scores in entries.values()]),
            "scores": np.hstack(list(entries.values())),
        }
        save_arrays(self.directory / f"{hash_values(list(entries))}.safetensors", packed)


def score_batches(
    plan: SweepPlan, pool: ObserverPool, worker_index: int = 0, worker_count: int = 1
) -> list[WorkerResult]:
    """Score shard `worker_index` of `worker_count` of the plan's batches; return a result for each seed."""
    batch_indices = np.array_split(np.arange(len(plan.batches)), worker_count)[worker_index].tolist()
    return [_score_seed(plan, pool.get_observers(seed), batch_indices) for seed in plan.seeds]


def _score_seed(plan: SweepPlan, observers: SeedObservers, batch_indices: list[int]) -> WorkerResult:
    """Measure clean accuracy and score the batches at `batch_indices` with one seed's observers."""
    baseline, batches = observers.baseline, [plan.batches[index] for index in batch_indices]
    precisions = {observer.network.precision for observer in (baseline, *observers.attended.values())}
    provenance = {
        "weights_digest": baseline.weights_hash,
        "experiment": plan.portable_key,
        "data_digest": plan.data_digest,
        "device": baseline.network.device.type,
        "precision": "+".join(sorted(precisions)),
        "note": baseline.network.note,
    }
    clean = {paradigm.name: measure_clean_score(plan, observers, paradigm) for paradigm in plan.paradigms}
    result = WorkerResult(baseline.seed, clean, provenance)
    if batches:
        _validate_user_code(plan, observers, batches[0].trials.cue)
    label = f"Sweeping seed {result.seed}" if len(plan.seeds) > 1 else "Sweeping"
    with make_progress_bar(label, sum(len(batch.trials) for batch in batches), "trial") as bar:
        for index, render in zip(batch_indices, _prefetch_stimuli(baseline, batches), strict=True):
            _score_batch(plan, index, observers, cache(render), result)
            bar.update(len(plan.batches[index].trials))
    result.weights = get_used_weights()
    return result


def _validate_user_code(plan: SweepPlan, observers: SeedObservers, cue: str) -> None:
    """Run the user's components on trials of `cue` with mixed answers, which a single batch often lacks."""
    for trial_list, (cell, observer) in product(plan.trial_lists, observers.attended.items()):
        if not has_user_components(observer.mechanism):
            continue
        blocks = [block.trials for block in trial_list.blocks if block.trials.cue == cue]
        trials = concatenate_trials([block[:4] for block in blocks if block.display is blocks[0].display])
        observer = observer.using(task=trial_list.paradigm.get_fit_paradigm(trials.display))
        for modulation in prepare_attention(observer, plan.layers[cell.layer], trials).modulations:
            if isinstance(modulation, RuleModulation) and not is_built_in(modulation.rule):
                validate_rule(modulation, plan.grids.get_betas(trial_list.paradigm.name, cell) or [1.0])


def _prefetch_stimuli(observer: Observer, batches: list[Batch]) -> Iterator[StimulusLoader]:
    """Yield a function that returns each batch's stimuli, prefetched if `observer` has no cached scores."""
    with ThreadPoolExecutor(1) as executor:  # renders one batch ahead, so that a GPU does not wait
        pending = []
        for batch in batches:
            is_cached = ScoreCache(observer, batch.trials).directory.exists()
            pending.append(batch.trials.render if is_cached else executor.submit(batch.trials.render).result)
            if len(pending) > 1:
                yield pending.pop(0)
        yield from pending


def _score_batch(
    plan: SweepPlan, index: int, observers: SeedObservers, render: StimulusLoader, result: WorkerResult
) -> None:
    """Store the scores and fits of batch `index` in `result`. `render` loads its stimuli on a cache miss."""
    batch, scores = plan.batches[index], result.scores
    axes = {paradigm.name: plan.grids.get_axis(paradigm.name) for paradigm in batch.trial_indices}
    # The shared baseline's network comes first, so that a cell's own baseline overwrites its scores.
    network_requests = defaultdict[str, list[_ScoreRequest]](list)
    for forward_pass in _iter_passes(plan, observers, batch, result):
        network_requests[forward_pass.observer.cache_key] += _iter_requests(forward_pass, batch, plan.refit)
    for requests in filter(None, network_requests.values()):
        observer = requests[0].forward_pass.observer
        score_cache = ScoreCache(observer, batch.trials)
        entries = score_cache.load_entries()
        if missing := [request for request in requests if request.content_hash not in entries]:
            computed = _compute_scores(observer.network, render(), missing)
            score_cache.save_entries(computed)
            entries |= computed
        for forward_pass, _, beta, variable, readout, content_hash in requests:
            key, axis = ScoreKey(index, forward_pass.task, variable), axes[forward_pass.task]
            if key not in scores:
                shape = (len(plan.mechanisms), len(plan.layers), len(axis), *entries[content_hash].shape)
                scores[key] = np.full(shape, np.nan, np.float32)
            cell_index = plan.cells[forward_pass.cell] if forward_pass.cell else np.s_[:, :]
            offset = beta * compute_score_offset(forward_pass.observer, batch.trials.cue, readout)
            scores[key][*cell_index, axis.index(beta)] = entries[content_hash] + offset


def _iter_passes(
    plan: SweepPlan, observers: SeedObservers, batch: Batch, result: WorkerResult
) -> Iterator[_ForwardPass]:
    """Yield each task's baseline pass, then one per cell. Fit the mechanisms; record the fits in `result`."""
    for paradigm in batch.trial_indices:
        task, fit_paradigm = paradigm.name, paradigm.get_fit_paradigm(batch.trials.display)
        yield _ForwardPass(task, None, observers.baseline.using(task=fit_paradigm))
        for cell, observer in observers.attended.items():
            observer = observer.using(task=fit_paradigm)
            prepared = prepare_attention(observer, plan.layers[cell.layer], batch.trials)
            result.fits[FitKey(task, cell, batch.trials.cue)] = prepared.fit
            if cell not in result.macs:
                result.macs[cell] = sum(modulation.count_macs() for modulation in prepared.modulations)
            yield _ForwardPass(task, cell, observer, prepared.modulations, plan.grids.get_betas(task, cell))
            if cell in plan.backbone_provider.cells_with_own_baseline:
                yield _ForwardPass(task, cell, observer)


def _iter_requests(forward_pass: _ForwardPass, batch: Batch, refit: bool) -> Iterator[_ScoreRequest]:
    """Yield a request per β of `forward_pass` and readout. `refit` adds the readout refitted on clutter."""
    modulations = forward_pass.modulations
    modulation_hash = hash_values([modulation.compute_cache_key([]) for modulation in modulations])
    rules = [modulation for modulation in modulations if isinstance(modulation, RuleModulation)]
    readouts = forward_pass.observer.readouts(batch.trials.cue, refit=refit)
    for beta in forward_pass.betas:
        output_hashes = [rule.hash_output(beta) for rule in rules]  # of a user's rule, on real activity
        for variable, readout in readouts.items():
            content_hash = hash_values(readout.content_hash, modulation_hash, beta, output_hashes)
            yield _ScoreRequest(forward_pass, modulation_hash, beta, variable, readout, content_hash)


def _compute_scores(network: EagerExecutor, stimuli: np.ndarray, requests: list[_ScoreRequest]) -> Arrays:
    """Run each distinct forward pass in `requests` once; return (trial, choice) scores by content hash."""
    modulations, betas = {}, defaultdict[str, set[float]](set)
    for request in requests:
        modulations[request.modulation_hash] = request.forward_pass.modulations
        betas[request.modulation_hash].add(request.beta)
    branches = {key: Branch(list(modulations[key]), sorted(betas[key])) for key in betas}
    readouts = list(dict.fromkeys(request.readout for request in requests))
    column_bounds = pairwise(accumulate((len(readout.bias) for readout in readouts), initial=0))
    columns = dict(zip(readouts, starmap(slice, column_bounds), strict=True))
    pass_scores = score_branches(
        network, stimuli, [*branches.values()], lambda out: torch.cat([read(out) for read in readouts], 1)
    )
    scores, overflowing_betas = {}, []
    for _, modulation_hash, beta, _, readout, content_hash in requests:
        scores[content_hash] = pass_scores[branches[modulation_hash], beta][:, columns[readout]]
        if not np.isfinite(scores[content_hash]).all():
            overflowing_betas.append(beta)
    if overflowing_betas:
        beta, option = min(overflowing_betas, key=abs), format_option("betas")
        raise ActivityOverflowError(f"activity overflows at β = {beta:g}; use smaller {option}")
    return scores
