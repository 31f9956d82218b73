"""The dependence structure of a task's trials: categories, cross-fitting halves and shared source items."""

import json

import numpy as np
import xarray as xr
from scipy import sparse

from bioattn._core.errors import InputError
from bioattn.analysis import conditions, results

ERROR_MEASURES = ("distractor_errors", "other_errors")
"""The rates of reporting a distractor's label, and of reporting a label that no item has."""


class TrialGroups:
    """A partition of the trials by `keys`, (trial,) label arrays: one group per combination of labels."""

    def __init__(self, *keys: np.ndarray) -> None:
        codes = [np.unique(key, return_inverse=True)[1] for key in keys]
        combined_codes = np.ravel_multi_index(codes, [code.max() + 1 for code in codes])
        _, self.group_ids, self.sizes = np.unique(combined_codes, return_inverse=True, return_counts=True)
        self._incidence = _build_incidence_matrix(self.group_ids[:, None])

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def size_by_trial(self) -> np.ndarray:
        """(trial,): the size of each trial's group."""
        return self.sizes[self.group_ids]

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Sum (..., trial) `values` within each group, to give (..., group)."""
        rows = values.reshape(-1, values.shape[-1])
        return (self._incidence @ rows.T).T.reshape(*values.shape[:-1], -1)

    def center(self, values: np.ndarray) -> np.ndarray:
        """Subtract each group's mean from (..., trial) `values`."""
        return values - self.sum(values)[..., self.group_ids] / self.size_by_trial


class Design:
    """The trials of one condition of a task, with (category, trial) flattened and padding removed.

    A trial's class is target-present or target-absent. In a task with choices, every trial counts as present.
    A foil is the item that replaces the target in a target-absent trial.

    Attributes:
        weights: (trial,) weights that sum to 1 and balance the classes or, in a weighted task, the answers.
        distractor_reports: (trial, distractor) report labels if the answer is the target's; otherwise None.
        has_babble: Whether the masker is babble, which contains too many labels to attribute an error.
        measures: The names of the measures that are defined for the task.
        target_count, foil_count: The numbers of distinct target items and of distinct foils.
        source_incidence: A sparse (source item, trial) indicator matrix. Each row is a cluster of trials.
        source_category_incidence: The same matrix, with each cluster split by cued category.
        source_counts: (trial,) the number of distinct source items in each trial.
    """

    def __init__(self, task: xr.Dataset) -> None:
        valid_trials = results.index_valid_trials(task)
        self.is_yes_no = results.is_yes_no(task)
        self.truth = task["truth"].values.ravel()[valid_trials]
        self.half = task["half"].values.ravel()[valid_trials].astype(int)
        self.present = self.truth.astype(bool) if self.is_yes_no else np.ones(len(self), bool)
        self._validate_trials(task)

        category = np.repeat(np.arange(task.sizes["category"]), task.sizes["trial"])[valid_trials]
        self.categories = TrialGroups(category)
        self.classes = TrialGroups(self.present)
        self.category_classes = TrialGroups(category, self.present)
        self.category_halves = TrialGroups(category, self.half)
        self.category_half_classes = TrialGroups(category, self.half, self.present)
        self.weights = 1 / (len(self.classes) * self.classes.size_by_trial)
        if task.attrs.get("weighted"):  # Balance the answers, and the cues within each answer.
            weights, answers = 1 / TrialGroups(category, self.truth).size_by_trial, TrialGroups(self.truth)
            self.weights = weights / answers.sum(weights)[answers.group_ids] / len(answers)

        self.distractor_reports = None
        self.measures: tuple[str, ...] = ("accuracy",)
        if self.is_yes_no:
            self.measures += ("hits", "false_alarms", "auc", "dprime", "criterion")
        elif "source_report" in task:
            reports = task["source_report"].values.reshape(task["half"].size, -1)[valid_trials]
            if reports.shape[1] > 1 and (reports[:, 0] == self.truth).all():
                self.distractor_reports = reports[:, 1:]
                self.measures += ERROR_MEASURES
        self.has_babble = self.distractor_reports is not None and _has_babble(task)

        source_ids = _encode_names(task["source"].values).reshape(task["half"].size, -1)[valid_trials]
        source_ids[source_ids[:, 0] < 0, 0] = source_ids.max() + 1  # All blank stimuli form one cluster.
        # Padding repeats the first item, which the incidence matrix counts once.
        source_ids = np.where(source_ids < 0, source_ids[:, :1], source_ids)
        self.target_count = len(np.unique(source_ids[self.present, 0]))
        self.foil_count = len(np.unique(source_ids[~self.present, 0]))
        self.source_incidence = _build_incidence_matrix(source_ids)
        pair_ids = source_ids * len(self.categories) + self.categories.group_ids[:, None]
        self.source_category_incidence = _build_incidence_matrix(np.unique(pair_ids, return_inverse=True)[1])
        self.source_counts = self.source_incidence.sum(axis=0)

    def __len__(self) -> int:
        return len(self.half)

    def _validate_trials(self, task: xr.Dataset) -> None:
        """Raise an InputError unless `task` has one condition, with trials in both halves and every class."""
        if factors := conditions.list_varied_factors(task):
            value = conditions.get_trial_conditions(task)[factors[0]].tolist()[0]
            remedy = f"choose one, as in select_condition(result, {factors[0]}={value!r})"
            raise InputError(f"this needs one condition; {remedy}")
        if not len(self):
            raise InputError(f"{task.attrs['task']} has no trials for these cues")
        label = ", ".join([task.attrs["task"], *conditions.describe_condition(task)])
        if set(self.half) != {0, 1}:
            raise InputError(f"the trials of {label} must fall in two halves, so that one can choose β")
        if self.is_yes_no and len(set(self.present)) < 2:
            raise InputError(f"{label} needs trials with the target and trials without it")


def _build_incidence_matrix(cluster_ids: np.ndarray) -> sparse.csr_array:
    """Return the (cluster, trial) indicator matrix of (trial, item) non-negative `cluster_ids`."""
    trial_indices = np.repeat(np.arange(len(cluster_ids)), cluster_ids.shape[1])
    return sparse.csr_array((np.ones(cluster_ids.size), (cluster_ids.ravel(), trial_indices))).sign()


def _encode_names(names: np.ndarray) -> np.ndarray:
    """Return a flat array with an integer per distinct name, −1 for "", in less memory than `np.unique`."""
    codes: dict[object, int] = {"": -1}
    return np.fromiter((codes.setdefault(name, len(codes) - 1) for name in names.flat), int, names.size)


def _has_babble(task: xr.Dataset) -> bool:
    """Return whether the masker of a single-condition task is babble."""
    if "masker" in conditions.get_factor_labels(task):
        return str(conditions.get_trial_conditions(task)["masker"].iloc[0]) == "babble"
    return json.loads(task.attrs.get("display_settings") or "{}").get("masker") == "babble"
