"""The layout of a result, and the names and constants that its writers and readers share.

A sweep's result is an `xarray.DataTree` with one dataset per task. docs/results.md lists every variable and
attribute. The statistics depend on these:

    score   (attention, layer, beta, [seed], category, trial, [choice])  logits; NaN where not `swept`
    swept   (attention, layer, beta)   whether this β was scored; β = 0 always is
    added   (attention, layer, beta)   optional; nonzero if this β extended the initial grid
    truth   (category, trial)          the correct answer to the cued `category`
    half    (category, trial)          the cross-fitting fold, 0 or 1; −1 marks padding
    source  (category, trial, item)    the ids of the items in the stimulus, target first
    depth   (layer)                    counted from 1; NaN for a set of layers

A task without a `choice` dimension is a yes-or-no task. Each factor is a coordinate along `trial`.

Option parsing imports this module, so it must not import torch, xarray or pandas.
"""

import re
from collections.abc import Iterable
from enum import StrEnum

from bioattn._core.errors import InputError
from bioattn._core.output_manifest import OUTPUT_FILE_NAMES

FORMAT_VERSION = 2
DIMENSIONS = ("attention", "layer", "beta", "seed", "category", "trial")
"""The leading dimensions of `score`, in the order that the statistics require."""
REQUIRED_VARIABLES = ("score", "swept", "truth", "half", "source", "depth")
MECHANISM_COORDINATES = ("attention_source", "attention_rule", "attention_control", "attention_kind")
REFERENCE_NOT_RUN = "(not run)"
"""The `attention_reference` of a cue control that was saved without its reference mechanism."""
UNTRAINED_PREFIX = "untrained "  # starts the `model` attribute of a network with random weights
BASELINE = "none"  # the `attention` label of the network without a module, in a result of `compare_training`
BETA_COLUMNS = ["beta_half0", "beta_half1"]  # the β selected on each half


class Training(StrEnum):
    """The `training` attribute: whether the network was trained jointly with its gains."""

    FROZEN = "frozen"
    JOINT = "together"
    JOINT_OTHER_SPEAKERS = "together on other speakers"


_VARIABLE_PATTERN = (
    "attention(_source|_rule|_control|_kind|_reference)?|layer|depth|beta|seed|category|label|trial|choice|item|check"
    "|score|swept|added|truth|half|(cue_)?source|source_(category|report|place)|stimulus|validation|threshold"
)
_COLUMN_PATTERN = (
    "task|data|builtin|(at_)?chance|baseline|(clean_)?accuracy|auc|dprime|criterion|hits|false_alarms"
    "|(distractor|other)_errors|(auc_|no_)?gain|gain_over_threshold|threshold_only|slope"
    "|((first|second)_)?beta_(half[01]|source)|grid_may_start_too_high"
    "|difference|(first|second)(_attention|_layer)?|at_least|at_most|equivalent|way|training|parameters|macs"
    "|fit_seconds|still_improving|n_(categories|trials|seeds|layers)"
)
_SUFFIX_PATTERN = "_low|_high|_p|_holm|_baseline|_features|_refit|_strongest|_by_auc|_beta_chosen_on_test"


def check_reserved_names(tasks: Iterable[str], factors: Iterable[str]) -> None:
    """Raise an InputError if a task or factor name is invalid or collides with a file, variable or column."""
    file_names = {name for names in OUTPUT_FILE_NAMES.values() for name in names}
    for task in tasks:
        if not re.fullmatch(r"\w+", task):
            raise InputError(f"a task's name may have only letters, digits and _; got {task!r}")
        if (file_name := f"{task.lower()}.nc") in file_names:  # Some file systems are case-insensitive.
            raise InputError(f"a task cannot be called {task!r}: {file_name} is another file; rename it")
        file_names.add(file_name)
    for factor in factors:
        if not re.fullmatch(r"[^/\s]([^/\n]*[^/\s])?", factor):
            raise InputError(
                f"a factor's name cannot be empty, contain /, or start or end with a space; got {factor!r}"
            )
        if re.fullmatch(f"({_VARIABLE_PATTERN}|{_COLUMN_PATTERN})({_SUFFIX_PATTERN})*", factor):
            raise InputError(f"a factor cannot be called {factor!r}, since results use that name; rename it")
