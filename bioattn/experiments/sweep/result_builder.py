"""Assemble the workers' scores into labelled arrays, in the format of docs/results.md."""

import json
from importlib.metadata import version

import numpy as np
import xarray as xr

from bioattn._core.cache_keys import hash_values
from bioattn._core.components import is_built_in
from bioattn._core.errors import InputError, format_names
from bioattn.analysis.schema import DIMENSIONS, FORMAT_VERSION
from bioattn.attention.mechanisms.plugin_validation import has_user_components
from bioattn.experiments.sweep.scoring import WorkerResult
from bioattn.experiments.sweep.sweep_plan import SweepPlan
from bioattn.experiments.sweep.trial_list import Block, TrialList
from bioattn.paradigms.chance_test import AT_CHANCE_NOTE, SINGLE_ANSWER_NOTE
from bioattn.paradigms.paradigm import Paradigm

LIBRARIES = ("bioattn", "torch", "torchaudio", "torchvision", "timm", "numpy", "scikit-learn", "xarray")
GRID_DIMS = ("attention", "layer", "beta")
FILL_VALUES = {"b": False, "i": -1, "U": ""}
"""By dtype kind, the padding where a cue has fewer trials, or a trial has fewer items, than others."""

Variables = dict[str, xr.Variable]


def assemble_result(plan: SweepPlan, results: list[WorkerResult]) -> xr.DataTree:
    """Merge worker `results` into a tree with a dataset per task, and trained weights in its `encoding`."""
    provenance, datasets = _merge_provenance(plan, results), {}
    engine_note = provenance.pop("note")
    for trial_list in plan.trial_lists:
        paradigm = trial_list.paradigm
        clean_scores = {result.seed: result.clean_scores[paradigm.name] for result in results}
        scores = xr.Dataset(_gather_scores(plan, trial_list, results))
        scores.update(_gather_fits(plan, paradigm.name, results))
        if (added := _encode_added_betas(plan, paradigm.name)).any():
            scores["added"] = GRID_DIMS, added
        at_chance = np.stack([clean_scores[seed].at_chance for seed in plan.seeds], axis=-1)
        scores["at_chance"] = ("attention", "layer", "seed"), at_chance
        scores = scores.assign_coords(seed=list(plan.seeds)) if plan.seeds[1:] else scores.squeeze("seed")
        task = build_result_skeleton(plan, trial_list).assign(_gather_trials(plan, trial_list)).assign(scores)
        notes = [*plan.corpus.notes, *trial_list.notes, *plan.notes, engine_note]
        if paradigm.task.reads["score"] == "map":
            notes.append("Position is read from the last map, which favours late layers by construction.")
        datasets[paradigm.name] = task.assign_attrs(
            provenance,
            notes="\n".join(filter(None, [*notes, *describe_caveats(task), *plan.backbone_provider.notes])),
            clean_accuracy=np.mean([score.accuracy for score in clean_scores.values()]).item(),
        )
    tree = xr.DataTree.from_dict(datasets)
    tree.encoding["weights"] = {key: arrays for result in results for key, arrays in result.weights.items()}
    return tree


def describe_caveats(task: xr.Dataset) -> list[str]:
    """Return notes on a `task` result's cues whose trials all have one answer, and its readouts at chance."""
    notes = []
    rows = zip(task["category"].values, task["truth"].values, task["half"].values, strict=True)
    if cues := [cue for cue, truth, half in rows if len(set(truth[half != FILL_VALUES["i"]])) == 1]:
        notes.append(f"{SINGLE_ANSWER_NOTE}: {format_names(cues)}.")
    if (at_chance := task["at_chance"]).any():
        scope_note = ""  # names the mechanisms and the seeds, unless all are affected
        for dim, preposition in (("attention", "with"), ("seed", "at seed")):
            if dim in at_chance.dims and not (mask := at_chance.any(set(at_chance.dims) - {dim})).all():
                scope_note += f" {preposition} {', '.join(map(str, mask[dim][mask].values))}"
        notes.append(f"The readout for {task.attrs['question']}{scope_note} {AT_CHANCE_NOTE}.")
    return notes


def build_result_skeleton(plan: SweepPlan, trial_list: TrialList) -> xr.Dataset:
    """Build the part of a task's result that is known before scoring: coordinates, attributes and `swept`."""
    backbone, paradigm, conditions = plan.backbone, trial_list.paradigm, trial_list.conditions
    mechanisms, axis = plan.mechanisms, plan.grids.get_axis(paradigm.name)
    swept = np.zeros((len(mechanisms), len(plan.layers), len(axis)), bool)
    for cell, index in plan.cells.items():
        swept[index] = np.isin(axis, [0, *plan.grids.get_betas(paradigm.name, cell)])
    labels = {
        "attention": [mechanism.name for mechanism in mechanisms],
        "attention_source": [mechanism.source_name for mechanism in mechanisms],
        "attention_rule": [mechanism.rule.name for mechanism in mechanisms],
        "attention_control": [getattr(mechanism.control, "name", "") for mechanism in mechanisms],
        "attention_reference": [plan.references.get(mechanism.name, "") for mechanism in mechanisms],
        "attention_kind": ["module" if mechanism.is_module else "gain" for mechanism in mechanisms],
    }
    depths = [
        backbone.depth(site) if layer == site.name else np.nan for layer, (site, *_) in plan.layers.items()
    ]
    coords = {
        **{name: ("attention", values) for name, values in labels.items()},
        "layer": list(plan.layers),
        "depth": ("layer", np.array(depths, dtype=float)),
        "beta": axis,
        "category": plan.cues,
        "label": ("category", [plan.corpus.label(cue) for cue in plan.cues]),
        "trial": np.arange(len(conditions)),
        **{name: ("trial", np.array(conditions[name].tolist())) for name in trial_list.factor_labels},
    }
    if paradigm.choices:
        coords["choice"] = list(paradigm.choices)
    return xr.Dataset({"swept": (GRID_DIMS, swept)}, coords, _build_attributes(plan, trial_list))


def _build_attributes(plan: SweepPlan, trial_list: TrialList) -> dict[str, object]:
    """Build the attributes of a task's result that are known before scoring."""
    corpus, backbone, provider = plan.corpus, plan.backbone, plan.backbone_provider
    paradigm, is_imbalanced = trial_list.paradigm, trial_list.is_imbalanced
    components = [component for other in plan.paradigms for component in (other.task, other.display)]
    module_paths = (type(module).__module__ for module in backbone.model.modules())
    extra_libraries = {"transformers" for path in module_paths if path.startswith("transformers.")}
    has_user_code = not all(map(is_built_in, components)) or any(map(has_user_components, plan.mechanisms))
    return {
        "format_version": FORMAT_VERSION,
        "task": paradigm.name,
        "question": paradigm.question,
        "modality": corpus.modality,
        "display": trial_list.display_name,
        "display_settings": json.dumps(paradigm.conditions.settings, default=repr),
        "factors": json.dumps(trial_list.factor_labels),
        "model": backbone.name,
        "model_revision": backbone.revision,
        "training": provider.training.value,
        "carries_gains": int(bool(backbone.trained and backbone.trained.gains)),
        "baseline_has_no_cue": int(provider.baseline is not None or plan.options.train_together),
        "preprocessing": repr(backbone.frontend),
        "features": backbone.features.name,
        "data": corpus.name,
        "data_digest": plan.data_digest,
        "builtin": int(corpus.builtin and not plan.stimulus_table),
        "own_code": int(has_user_code),
        "chance": 1 / trial_list.distinct_answer_count if is_imbalanced else paradigm.chance,
        "weighted": int(is_imbalanced),
        "config": json.dumps(plan.options.as_json() | {"refit": plan.refit}),
        "versions": json.dumps({name: version(name) for name in (*LIBRARIES, *extra_libraries)}),
        "experiment": plan.portable_key,
        "code_digest": plan.compute_code_key(),
    }


def _merge_provenance(plan: SweepPlan, results: list[WorkerResult]) -> dict[str, str]:
    """Return the provenance attributes merged over seeds. Raise if the workers of one seed disagree."""
    by_seed: dict[int, dict[str, str]] = {}
    for result in results:
        expected = by_seed.setdefault(result.seed, result.provenance | {"experiment": plan.portable_key})
        if mismatches := [name for name, value in result.provenance.items() if value != expected[name]]:
            raise InputError(
                f"the processes differ in {', '.join(mismatches)}, so their scores cannot be joined; "
                "give them one BIOATTN_CACHE, one kind of hardware, and data and a model that do not change"
            )
    merged = {}
    for name in results[0].provenance:
        values = list(dict.fromkeys(provenance[name] for provenance in by_seed.values()))
        has_multiple_weights = name == "weights_digest" and len(values) > 1
        merged[name] = hash_values(values) if has_multiple_weights else " ".join(values).strip()
    return merged


def _encode_added_betas(plan: SweepPlan, task: str) -> np.ndarray:
    """Return an (attention, layer, beta) mask for `task`; bit h is set if trial half h requested that β."""
    axis = plan.grids.get_axis(task)
    added = np.zeros((len(plan.mechanisms), len(plan.layers), len(axis)), np.int8)
    for key, requests in plan.grids.added.items():
        for request in requests if key.task == task else ():
            added[*plan.cells[key.cell], axis.index(request.beta)] |= 1 << request.half
    return added


def _gather_trials(plan: SweepPlan, trial_list: TrialList) -> Variables:
    """Build the padded (category, trial) and (category, trial, item) variables that describe the trials."""
    descriptions = [_describe_block(plan, trial_list.paradigm, block) for block in trial_list.blocks]
    item_count = max(description["source"].shape[1] for description in descriptions)
    shape, variables = (len(plan.cues), len(trial_list.conditions), item_count), Variables()
    for name in descriptions[0]:
        arrays = [description[name] for description in descriptions]
        dtype = max((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)
        padded = np.full(shape[: arrays[0].ndim + 1], FILL_VALUES[dtype.kind], dtype)
        for block, array in zip(trial_list.blocks, arrays, strict=True):
            padded[plan.cues.index(block.trials.cue), block.start :][tuple(map(slice, array.shape))] = array
        variables[name] = xr.Variable(("category", "trial", "item")[: padded.ndim], padded)
    return variables


def _describe_block(plan: SweepPlan, paradigm: Paradigm, block: Block) -> dict[str, np.ndarray]:
    """Return the answers, halves and source items of the trials in `block`, as arrays by result variable."""
    trials = block.trials
    arrays = {
        "truth": np.array(paradigm.choices)[block.answers] if paradigm.choices else block.answers,
        "half": trials.half.astype(np.int8),
    }
    if plan.stimulus_table:
        arrays |= {"source": trials.labels("group"), "stimulus": trials.labels("id")[:, 0]}
    else:
        arrays |= {"source": trials.labels("id"), "source_category": trials.labels("category")}
        if plan.corpus.report_word:
            arrays["source_report"] = trials.labels("report")
    masker_names = trials.materials.list_masker_names(trials.display, trials.items, trials.positions)
    if any(masker_names):
        # A masker recording is a source like any item: trials that share it are not independent.
        arrays["source"] = np.c_[arrays["source"], masker_names]
    if trials.display.places:
        arrays["source_place"] = trials.places
    if any(source.needs_cue_clips for mechanism in plan.mechanisms for source in mechanism.sources):
        clip_ids = np.hstack([clips.labels("id") for clips in trials.cue_clips()])
        arrays["cue_source"] = np.array([" + ".join(row) for row in clip_ids])
    return arrays


def _gather_scores(plan: SweepPlan, trial_list: TrialList, results: list[WorkerResult]) -> Variables:
    """Merge the batches' scores into (attention, layer, beta, seed, category, trial[, choice]) variables."""
    paradigm, arrays = trial_list.paradigm, dict[str, np.ndarray]()
    sizes = (len(plan.seeds), len(plan.cues), len(trial_list.conditions))
    for result in results:
        for key, scores in result.scores.items():
            if key.task != paradigm.name:
                continue
            if key.variable not in arrays:
                shape = (*scores.shape[:3], *sizes, scores.shape[-1])
                arrays[key.variable] = np.full(shape, np.nan, np.float32)
            trials, trial_indices = plan.batches[key.batch_index]
            index = plan.seeds.index(result.seed), plan.cues.index(trials.cue), trial_indices[paradigm]
            arrays[key.variable][:, :, :, *index] = scores
    if paradigm.choices:
        return {name: xr.Variable((*DIMENSIONS, "choice"), array) for name, array in arrays.items()}
    return {name: xr.Variable(DIMENSIONS, array.squeeze(-1)) for name, array in arrays.items()}


def _gather_fits(plan: SweepPlan, task: str, results: list[WorkerResult]) -> Variables:
    """Return the variables `parameters` and `macs` of `task`, and any `fit_seconds` and `validation`."""
    fits = [(result, key, fit) for result in results for key, fit in result.fits.items() if key.task == task]
    check_count = max(len(fit.validation) for *_, fit in fits)
    shape = (len(plan.mechanisms), len(plan.layers), len(plan.seeds), len(plan.cues), check_count)
    parameters, macs = np.zeros((2, *shape[:2]), np.int64)
    seconds, losses = np.zeros(shape[:-1], np.float32), np.full(shape, np.nan, np.float32)
    for result, (_, cell, cue), fit in fits:
        parameters[plan.cells[cell]], macs[plan.cells[cell]] = fit.parameters, result.macs[cell]
        index = *plan.cells[cell], plan.seeds.index(result.seed), plan.cues.index(cue)
        seconds[index], losses[index][: len(fit.validation)] = fit.seconds, fit.validation
    arrays: dict[str, np.ndarray] = {"parameters": parameters, "macs": macs}
    if seconds.any():
        arrays["fit_seconds"] = seconds
    if np.isfinite(losses).any():
        arrays["validation"] = losses
    dims = ("attention", "layer", "seed", "category", "check")
    return {name: xr.Variable(dims[: array.ndim], array) for name, array in arrays.items()}
