"""Infer, in memory, the variables and attributes that results of format 1 did not record."""

import json
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bioattn.analysis.schema import MECHANISM_COORDINATES, REFERENCE_NOT_RUN, Training
from bioattn.paradigms.chance_test import AT_CHANCE_NOTE, is_above_chance

# These constants describe format 1. Do not add later components to them.
_MODULE_NAMES = ("gam", "cam", "da", "se", "cbam", "coord", "eca", "sk", "splat", "global")
_NAME_PATTERN = re.compile(r"(.*?)(?:-(multiplicative|additive|positive|normalized))?(?::(.*))?$", re.DOTALL)
_FACTOR_LABELS = {
    "level": "Target-to-distractor level (dB)",
    "distractors": "Distractors",
    "sex": "Distractor's sex",
    "onset": "Distractor's delay (s)",
}


def upgrade_format(task: xr.Dataset) -> xr.Dataset:
    """Return `task` with every field of format 2 except `display_settings`, which cannot be inferred."""
    config = json.loads(task.attrs.get("config", "{}"))
    if "attention_source" not in task.coords:
        coordinates = parse_mechanism_coordinates(task["attention"].values, config.get("modules", ()))
        task = task.assign_coords(coordinates)
    if "attention_reference" not in task.coords:
        task = task.assign_coords(attention_reference=("attention", _infer_references(task, config)))
    training = Training.JOINT if config.get("train_together") else Training.FROZEN
    inferred_attributes = {
        "factors": json.dumps({name: label for name, label in _FACTOR_LABELS.items() if name in task.coords}),
        "training": str(Training.JOINT_OTHER_SPEAKERS if config.get("train_data") else training),
        "own_code": int(bool(config.get("sources") or config.get("modules"))),
    }
    task = task.assign_attrs(inferred_attributes | task.attrs)
    if "at_chance" not in task:
        task["at_chance"] = _infer_at_chance(task, len(config.get("seeds") or [0]))
        if task["at_chance"].any():
            note = f"A readout for {task.attrs['task']} {AT_CHANCE_NOTE}."
            task.attrs["notes"] = f"{task.attrs.get('notes', '')}\n{note}".strip()
    return task


def parse_mechanism_coordinates(names: Collection[str], user_modules: Collection[str] = ()) -> dict[str, Any]:
    """Return `MECHANISM_COORDINATES` for `assign_coords`, from `names` of the form `source[-rule][:control]`.

    A source has the kind "module" if it is a built-in module or in `user_modules`, and otherwise "gain".
    """
    rows = []
    for name in names:
        _, source, rule, control, _ = _NAME_PATTERN.split(name, maxsplit=1)
        kind = "module" if source in (*_MODULE_NAMES, *user_modules) else "gain"
        rows.append((source, rule or "multiplicative", control or "", kind))
    columns = zip(MECHANISM_COORDINATES, np.transpose(rows), strict=True)
    return {coordinate: ("attention", values) for coordinate, values in columns}


def _infer_references(task: xr.Dataset, config: Mapping[str, Any]) -> list[str]:
    """Return, per mechanism, the name of the one whose β it uses if it is a built-in cue control, else ""."""
    columns = (task[name].values.tolist() for name in ("attention", *MECHANISM_COORDINATES[:3]))
    rows, references = list(zip(*columns, strict=True)), []
    for name, source, rule, control in rows:
        candidates = [other for other, *components in rows if components == [source, rule, ""]]
        base_name = name.partition(":")[0]
        if base_name != name and base_name in (*candidates, *config.get("attention", ())):
            candidates = [base_name]  # A reference that a selection dropped is still in `config`.
        is_cue_control = control in ("wrong-cue", "swapped")
        references.append(min(candidates, default=REFERENCE_NOT_RUN) if is_cue_control else "")
    return references


def _infer_at_chance(task: xr.Dataset, seed_count: int) -> xr.DataArray:
    """Infer `at_chance` over (attention, layer) from the scores and the clean accuracy, a mean over seeds."""
    at_chance = xr.zeros_like(task["swept"].any("beta"))
    if "clean_accuracy" not in task.attrs or 0 not in task["beta"].values:
        return at_chance
    scores = task["score"] if "seed" in task.dims else task["score"].expand_dims("seed", axis=3)
    row, column = np.argwhere(task["swept"].sel(beta=0).values)[0]
    at_chance[:] = not _are_all_seeds_above_chance(task, scores.sel(beta=0)[row, column].values, seed_count)
    if task.attrs["training"] != Training.FROZEN:
        # Each mechanism had its own network, which was not tested on clean items.
        for row, column in np.ndindex(at_chance.shape):
            is_attended = task["swept"].values[row, column].astype(bool) & (task["beta"].values != 0)
            scores_by_seed = scores[row, column, is_attended].values.swapaxes(0, 1)
            if is_attended.any() and any(all(map(_is_constant, by_beta)) for by_beta in scores_by_seed):
                at_chance[row, column] = True
    return at_chance


def _are_all_seeds_above_chance(task: xr.Dataset, unattended: np.ndarray, seed_count: int) -> bool:
    """Return whether all `seed_count` readouts beat chance. `unattended` is (seed, ...) scores at β = 0."""
    beats_chance = partial(is_above_chance, chance=task.attrs["chance"], item_count=_count_clean_items(task))
    if any(map(_is_constant, unattended)) or not beats_chance(mean := task.attrs["clean_accuracy"]):
        return False
    if len(unattended) > 1 and (unattended == unattended[0]).all():
        return True
    min_accuracy = seed_count * mean - (seed_count - 1)  # reached if all other seeds are perfect
    # The mean could hide a seed at chance, unless that bound or every seed's result in clutter beats chance.
    performances = (_measure_clutter_performance(task, scores) for scores in unattended)
    return beats_chance(min_accuracy) or all(map(beats_chance, performances))


def _count_clean_items(task: xr.Dataset) -> int:
    """Estimate the number of independent clean test items from the distinct items in the trials."""
    source = task["source"].values
    # Format 1 tested at most 200 clean images or 2000 clean clips.
    item_count = min(len(set(source.flat) - {""}), 200 if task.attrs.get("modality") == "vision" else 2000)
    if "choice" in task.dims:
        return item_count
    # Targets have half of the weight in a balanced accuracy, which limits the effective sample size.
    return min(item_count, 4 * len(set(source[..., 0][task["truth"].values.astype(bool)])))


def _is_constant(scores: np.ndarray) -> bool:
    """Return whether (category, trial, ...) `scores` are equal on all trials of each category."""
    return bool((scores == scores[:, :1]).all())


def _measure_clutter_performance(task: xr.Dataset, scores: np.ndarray) -> float:
    """Return the accuracy of one seed's `scores`; if yes-or-no, mean AUC, as clutter shifts the criterion."""
    truth = task["truth"].values
    if "choice" in task.dims:
        return float(np.mean(task["choice"].values[scores.argmax(axis=-1)] == truth))
    from sklearn.metrics import roc_auc_score  # slow to import

    return float(np.mean(list(map(roc_auc_score, truth, scores, strict=True))))
