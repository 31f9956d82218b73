"""Describe a sweep before it runs, and estimate its duration."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from bioattn._core.devices import find_device
from bioattn._core.errors import format_option
from bioattn._core.precision import measure_throughput, select_fastest_dtype
from bioattn.analysis.schema import Training
from bioattn.attention.mechanisms.fitting import TRIALS_PER_STEP, build_schedule
from bioattn.attention.mechanisms.gradient import Gradient, MapGradient
from bioattn.attention.mechanisms.mechanism import Mechanism
from bioattn.attention.mechanisms.module_adapter import ModuleSource
from bioattn.attention.mechanisms.source import Source, format_source_label
from bioattn.corpora.splitting.split import VALIDATION_FRACTION
from bioattn.experiments.sweep.beta_grids import CellKey
from bioattn.experiments.sweep.sweep_plan import SweepPlan

STARTUP_SECONDS = 5
CPU_SECONDS_PER_UNIT = 5e-10
"""The cost of a forward pass besides its arithmetic, per unit of the network's widest layer."""
SECONDS_PER_STEP = 0.004
"""The fixed cost of one optimizer step of a fit."""
TYPICAL_VALIDATION_COUNT = 7
"""The number of validations before a fit's held-out loss stops falling."""
MODULE_SLOWDOWN = 4
"""The time of a module's multiply-accumulate, relative to a convolution's."""


def describe_plan(plan: SweepPlan, recorded_stimulus_count: float = 0) -> str:
    """Format `plan` and its duration, which includes `recorded_stimulus_count` signature stimuli per cell."""
    corpus, backbone, conditions = plan.corpus, plan.backbone, plan.trial_lists[0].conditions
    fit_count, test_count = (int((corpus.items["split"] == split).sum()) for split in ("fit", "test"))
    builtin_note = f"built-in stimuli; use {format_option('data')} for real ones"
    kind = builtin_note if corpus.builtin else corpus.modality
    channel_counts = [site.channels for site in plan.sites]
    channel_range = " to ".join(map(str, sorted({min(channel_counts), max(channel_counts)})))
    lines = [
        f"Data:      {corpus.name} ({kind}), {fit_count:,} fit and {test_count:,} test items",
        f"Model:     {backbone.name}, {len(plan.sites)} of {len(backbone.sites)} sites, with "
        f"{channel_range} maps; readouts read {backbone.feature_count:,} units at {backbone.features.name}",
        f"Input:     {backbone.frontend}",
        f"Attention: {', '.join(mechanism.name for mechanism in plan.mechanisms)}",
    ]
    trial_count = f"up to {plan.trial_count}" if plan.stimulus_table else plan.trial_count
    design = f"{len(plan.cues)} of {len(corpus.categories)} cued × {trial_count} trials"
    for trial_list in plan.trial_lists:
        paradigm = trial_list.paradigm
        betas = [f"{beta:g}" for beta in plan.grids.get_axis(paradigm.name)]
        grid = ", ".join(betas) if len(betas) < 10 else f"up to {betas[-1]} ({len(betas)} values)"
        lines.append(f"Task:      {paradigm.question} ({trial_list.display_name}), {design}, betas {grid}")
    if factors := [f"{name} {', '.join(map(str, conditions[name].unique()))}" for name in conditions]:
        lines.append(f"Varied:    {'; '.join(factors)}")
    if plan.options.seeds:
        lines.append(f"Seeds:     {', '.join(map(str, plan.seeds))}; any that change no score count as one")
    if corpus.left_out:
        lines.append(f"Left out:  {len(corpus.left_out):,} of the files; `bioattn data` says why")
    notes = (*corpus.notes, *plan.trial_lists[0].notes, *plan.backbone_provider.notes)
    lines += [f"Note:      {note}" for note in notes]
    if not plan.options.slurm:
        duration = _format_duration(_estimate_seconds(plan, recorded_stimulus_count))
        device = find_device(plan.options.first_device)
        lines.append(f"Time:      about {duration} on {device}, less for whatever is cached")
    return "\n".join(lines)


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{round(seconds / 5) * 5} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _estimate_seconds(plan: SweepPlan, recorded_stimulus_count: float) -> float:
    """Estimate the uncached wall-clock time of `plan`, plus `recorded_stimulus_count` stimuli per cell."""
    device = find_device(plan.options.first_device)
    macs_per_second = measure_throughput(device, select_fastest_dtype(device, plan.options.precision))
    pass_seconds, worker_count = plan.backbone.macs / macs_per_second, max(1, len(plan.options.device))
    if device.type == "cpu":
        pass_seconds, worker_count = pass_seconds + plan.backbone.widest * CPU_SECONDS_PER_UNIT, 1
    recording_passes = recorded_stimulus_count * len(plan.layers) * (1 + 0.6 * len(plan.mechanisms))
    seconds = (estimate_pass_count(plan) + recording_passes) * pass_seconds
    if plan.backbone_provider.training is Training.FROZEN:  # add optimizer steps and modules' arithmetic
        presentation_count = _estimate_epochs(plan) * _count_fit_trials(plan) * len(plan.seeds)
        for source, sites in product(_list_fitted_sources(plan.mechanisms), plan.layers.values()):
            macs = sum(map(source.count_macs, sites)) if isinstance(source, ModuleSource) else 0
            trial_seconds = SECONDS_PER_STEP / TRIALS_PER_STEP + 3 * MODULE_SLOWDOWN * macs / macs_per_second
            seconds += trial_seconds * presentation_count
    return STARTUP_SECONDS + seconds / worker_count


def estimate_pass_count(plan: SweepPlan) -> float:
    """Estimate a sweep's work in full forward passes. A later seed repeats only what depends on the seed."""
    first_seed_passes = _estimate_seed_passes(plan, plan.mechanisms)
    if len(plan.seeds) == 1 or _depends_on_seed_throughout(plan):
        return first_seed_passes * len(plan.seeds)
    seeded_mechanisms = [
        mechanism
        for mechanism in plan.mechanisms
        if any(source.needs_gradients for source in mechanism.sources)
        or (mechanism.control and mechanism.control.is_random)
    ]
    later_seed_passes = _estimate_seed_passes(plan, seeded_mechanisms) if seeded_mechanisms else 0
    return first_seed_passes + later_seed_passes * (len(plan.seeds) - 1)


def _depends_on_seed_throughout(plan: SweepPlan) -> bool:
    """Return whether the seed changes every score, through the network or the readouts' fit trials."""
    if plan.renderer.sample_rate or plan.refit or plan.options.untrained:  # a clip's onset is random
        return True
    is_user_function = isinstance(plan.options.model, str) and ":" in plan.options.model
    return is_user_function and plan.get_backbone(plan.seeds[1]).fingerprint() != plan.backbone.fingerprint()


def _estimate_seed_passes(plan: SweepPlan, mechanisms: Sequence[Mechanism]) -> float:
    """Estimate the full forward passes that one seed needs to train, fit and score `mechanisms`."""
    corpus, defaults, macs = plan.corpus, plan.renderer.defaults, max(1, plan.backbone.macs)
    downstream = {layer: 1 - sites[0].macs_before / macs for layer, sites in plan.layers.items()}  # of a pass
    fitted_count = len(_list_fitted_sources(mechanisms))
    passes: float = len(corpus.fit_items(plan.options.fit_items or defaults.fit_items))
    passes += min(defaults.clean_items, int((corpus.items["split"] == "test").sum()))
    passes += plan.backbone_provider.estimate_training_passes(fitted_count * len(plan.layers))
    trial_counts = Counter[tuple[str, ...]]()
    for batch in plan.batches:
        trial_counts[tuple(paradigm.name for paradigm in batch.trial_indices)] += len(batch.trials)
    for tasks, trial_count in trial_counts.items():
        passes += trial_count
        for mechanism, layer in product(mechanisms, plan.layers):
            cell = CellKey(mechanism.name, layer)
            beta_count = len({beta for task in tasks for beta in plan.grids.get_betas(task, cell)})
            passes += trial_count * beta_count * 0.75 * downstream[layer]  # the engine saves about a quarter
    fit_trial_count = _count_fit_trials(plan)
    sources = [source for mechanism in mechanisms for source in mechanism.sources]
    if plan.refit:
        passes += fit_trial_count
    if any(isinstance(source, MapGradient) for source in sources):
        passes += 3 * fit_trial_count * len(corpus.categories) / len(plan.cues)
    elif any(isinstance(source, Gradient) for source in sources):
        passes += 3 * fit_trial_count
    if plan.backbone_provider.training is Training.FROZEN:
        repeat_count = 2.5 * _estimate_epochs(plan)  # forward, backward and validation
        passes += fit_trial_count * fitted_count * (len(downstream) + repeat_count * sum(downstream.values()))
    return passes


def _count_fit_trials(plan: SweepPlan) -> int:
    """Count the cluttered fit trials of one cell and seed, over all tasks, conditions and cues."""
    return sum(paradigm.fit_condition_count for paradigm in plan.paradigms) * len(plan.cues) * plan.fit_trials


def _estimate_epochs(plan: SweepPlan) -> float:
    """Estimate how many times a fit presents each of its trials."""
    schedule = build_schedule(round((1 - VALIDATION_FRACTION) * plan.fit_trials))
    return TYPICAL_VALIDATION_COUNT * schedule.validation_interval * TRIALS_PER_STEP / plan.fit_trials


def _list_fitted_sources(mechanisms: Sequence[Mechanism]) -> list[Source]:
    """List one source per distinct fit at a layer. Most controls share their mechanism's fit."""
    sources = (source for mechanism in mechanisms for source in mechanism.sources if source.is_fitted)
    fits = {(format_source_label(source), getattr(source, "second_key", None)): source for source in sources}
    return list(fits.values())
