"""The experiments as Python functions. Each validates its output directory, runs, and saves the result."""

import json
from pathlib import Path

import xarray as xr

from bioattn._core.logging import logger
from bioattn._core.weight_store import get_used_weights
from bioattn.analysis.schema import check_reserved_names
from bioattn.experiments.config import SignatureOptions, SweepOptions, TrainingOptions
from bioattn.experiments.config.decorators import expand_options_signature
from bioattn.experiments.module_training.comparison import TrainingComparison
from bioattn.experiments.rerun import update_object_state
from bioattn.experiments.signatures.runner import SignatureRunner
from bioattn.experiments.signatures.scorecard import Scorecard
from bioattn.experiments.sweep.grid_extension import score_and_extend_grids
from bioattn.experiments.sweep.observer_pool import ObserverPool
from bioattn.experiments.sweep.plan_builder import build_plan
from bioattn.experiments.sweep.result_builder import build_result_skeleton
from bioattn.experiments.sweep.runtime_estimate import describe_plan
from bioattn.experiments.sweep.sweep_plan import SweepPlan
from bioattn.experiments.sweep.workers import check_workers
from bioattn.output.comparison import get_dataset_directory
from bioattn.output.scorecards import get_scorecard_directory, save_scorecard
from bioattn.output.sweeps import get_sweep_directory, save_result
from bioattn.output.training import save_training


@expand_options_signature(SweepOptions)
def run_sweep(options: SweepOptions) -> xr.DataTree:
    """Score every trial under mechanism × layer × β, as `bioattn sweep` does.

    A list option also accepts a single value. Files are written only if `out` is given.

    Returns:
        A tree with a dataset for each task: `result["detection"]` and `result["readout"]`.

    Examples:
        >>> small = {"untrained": True, "fit_items": 5, "trials": 4, "quiet": True}
        >>> result = run_sweep("audio", task="detection", layers=6, betas=[0.5, 1], **small)
        >>> result["detection"]["score"].dims
        ('attention', 'layer', 'beta', 'category', 'trial')
    """
    result = execute_sweep(build_plan(options), options.output_directory)
    if options.output_directory:
        save_result(result, options.output_directory, overwrite=options.overwrite)
    return result


def execute_sweep(plan: SweepPlan, output_directory: Path | None) -> xr.DataTree:
    """Validate `output_directory`, log the runtime estimate, run `plan` and return its unsaved result."""
    check_workers(plan.options)
    update_object_state(plan.options, plan)
    tasks = {trial_list.paradigm.name: trial_list for trial_list in plan.trial_lists}
    factors = [name for trial_list in plan.trial_lists for name in trial_list.factor_labels]
    check_reserved_names(list(tasks), factors)
    if output_directory:
        skeletons = {task: build_result_skeleton(plan, trial_list) for task, trial_list in tasks.items()}
        get_sweep_directory(output_directory, skeletons, plan.options.overwrite).check()
    logger.info(describe_plan(plan))
    return score_and_extend_grids(plan, ObserverPool(plan))


@expand_options_signature(SignatureOptions)
def run_signatures(options: SignatureOptions) -> Scorecard:
    """Test mechanisms in the classic experiments on attention, as `bioattn signatures` does.

    Each mechanism acts at the β that performs best in a task, on other items. A list option also accepts a
    single value. Files are written only if `out` is given.

    Returns:
        A scorecard with its `verdicts`, and the `values` and `curves` behind them.

    Examples:
        >>> small = {"untrained": True, "fit_items": 5, "trials": 8, "quiet": True}
        >>> card = run_signatures("audio", attention="uniform", layers=4, only="competition", **small)
        >>> card.verdicts[["attention", "layer", "competition"]].values.tolist()
        [['uniform', 'conv4', 'disagrees']]
    """
    return execute_signatures(SignatureRunner(options), options.output_directory)


def execute_signatures(runner: SignatureRunner, output_directory: Path | None) -> Scorecard:
    """Choose each β by a sweep and return the scorecard, saved in any `output_directory` (checked first)."""
    plan, options, names = runner.plan, runner.options, [signature.name for signature in runner.signatures]
    check_workers(plan.options)
    update_object_state(options, plan, runner.signatures)
    runner.attrs["config"] = json.dumps(options.as_json())
    if output_directory:
        get_scorecard_directory(output_directory, runner.attrs, names, options.overwrite).check()
    logger.info(f"{describe_plan(plan, runner.stimulus_count)}\nMeasuring: {', '.join(names)}")
    scorecard = runner.measure_signatures(score_and_extend_grids(plan, runner.observer_pool))
    if output_directory:
        save_scorecard(scorecard, output_directory, options.overwrite, get_used_weights())
    return scorecard


@expand_options_signature(TrainingOptions)
def compare_training(options: TrainingOptions) -> xr.Dataset:
    """Train a network from scratch with each module and with none, as `bioattn train` does.

    Runs with the same seed share their split, batches, augmentation and initial weights. A list option also
    accepts a single value. Files are written only if `out` is given.

    Returns:
        Test `accuracy` by (attention, seed), validation curves by step, `parameters` and `seconds`.

    Examples:
        >>> result = compare_training(data="wine", attention="gam", seeds=[0, 1], epochs=1, quiet=True)
        >>> result["accuracy"].shape, result["parameters"].to_series().to_dict()
        ((2, 2), {'none': 427, 'gam': 480})
    """
    return execute_training(TrainingComparison(options), options.output_directory)


def execute_training(comparison: TrainingComparison, output_directory: Path | None) -> xr.Dataset:
    """Train the networks and return their metrics, saved in any `output_directory` (checked first)."""
    if output_directory is None:
        return comparison.run()
    overwrite = comparison.options.overwrite
    get_dataset_directory(output_directory, "train", comparison.build_result_skeleton(), overwrite).check()
    result = comparison.run()
    save_training(result, output_directory, overwrite=overwrite)
    return result
