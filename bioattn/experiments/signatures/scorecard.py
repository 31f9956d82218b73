"""The scorecard, which holds the results of signatures, and the function that measures one signature."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from bioattn._core.components import resolve_component
from bioattn._core.errors import InputError
from bioattn._core.registry import SIGNATURES
from bioattn.attention.observer import Layer, Observer
from bioattn.experiments.signatures.base import Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.tables import tabulate_bias, tabulate_signature
from bioattn.experiments.signatures.verdicts import AGREES, DOES_NOT_APPLY, VERDICTS, combine_verdicts

RULES_VERSION = 2
"""The version of the verdict rules. A scorecard without `rules_version` has version 1."""
CELL_COLUMNS = ["attention", "layer"]
TASK_COLUMNS = [*CELL_COLUMNS, "beta", "baseline", "gain", "gain_low", "gain_high"]
SIZE_SUFFIX = "_size"
BIAS_COLUMN = "passed_by_bias"
OUTDATED_NOTE = "These verdicts follow the rules of an earlier release, which had faults. Compute them again."


@dataclass(frozen=True, eq=False, repr=False)
class Scorecard:
    """The results of signatures, as tables. docs/signatures.md describes the columns.

    Args:
        values: One row per measured value, with its interval and its verdicts.
        curves: One row per point of a curve.
        task: One row per mechanism and layer: its β and, if a task chose β, its gain in that task.
        attrs: The model, the data and the settings.
        matched: As `values`, with every mechanism at the β that gives the same modulation. Empty by default.
        bias: As `values`, for the bias control at each of its strengths. Empty by default.
        differences: One row per paired difference between two mechanisms. Empty by default.
    """

    values: pd.DataFrame
    curves: pd.DataFrame
    task: pd.DataFrame
    attrs: dict[str, Any] = field(default_factory=dict)
    matched: pd.DataFrame = field(default_factory=pd.DataFrame)
    bias: pd.DataFrame = field(default_factory=pd.DataFrame)
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def verdicts(self) -> pd.DataFrame:
        """One row per mechanism and layer: its gain in the task, and each signature's verdicts."""
        return self._join_verdicts(self.task, self.values)

    @property
    def matched_verdicts(self) -> pd.DataFrame:
        """The verdicts at matched modulation, with the β that gives it. Empty if that was not measured."""
        if self.matched.empty:
            return pd.DataFrame()
        betas = self.matched.groupby(CELL_COLUMNS)["beta"].first()
        return self._join_verdicts(self.task[CELL_COLUMNS].join(betas, on=CELL_COLUMNS), self.matched)

    @property
    def bias_verdicts(self) -> pd.DataFrame:
        """One row per layer, with the bias control's best verdict on each signature at any strength."""
        if self.bias.empty:
            return pd.DataFrame()
        verdicts = _tabulate_verdicts(self.bias, [*CELL_COLUMNS, "beta"])[self.bias["signature"].unique()]
        by_layer = verdicts.groupby(CELL_COLUMNS, sort=False)
        return by_layer.agg(lambda column: min(column, key=VERDICTS.index)).reset_index()

    @property
    def is_outdated(self) -> bool:
        """Whether the verdicts follow an earlier release's rules, under which some held by construction."""
        return bool(self.attrs.get("rules_version", 1) < RULES_VERSION)

    def _join_verdicts(self, cells: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
        """Return `cells` (mechanism and layer rows) with the verdicts on `values` and `passed_by_bias`."""
        table = cells.join(_tabulate_verdicts(values, CELL_COLUMNS), on=CELL_COLUMNS)
        if not self.bias.empty:
            passes = self.bias_verdicts.set_index("layer").drop(columns="attention") == AGREES
            table[BIAS_COLUMN] = [" ".join(passes.columns[passes.loc[layer]]) for layer in table["layer"]]
        return table

    def __repr__(self) -> str:
        table = self.verdicts.to_string(index=False, float_format="{:.3g}".format, na_rep="")
        return f"{table}\n{OUTDATED_NOTE}" if self.is_outdated else table


def _tabulate_verdicts(values: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Group a `values` table by the columns `keys`; return a verdict column per signature and judged size."""
    columns, index = {}, pd.MultiIndex.from_frame(values[keys].drop_duplicates())
    for name, rows in values.groupby("signature", sort=False):
        columns[name] = rows[rows["decides"]].groupby(keys)["verdict"].agg(combine_verdicts)
        if "size_low" in rows and len(size_rows := rows.dropna(subset="size_low")):
            columns[f"{name}{SIZE_SUFFIX}"] = size_rows.groupby(keys)["size_verdict"].agg(combine_verdicts)
    return pd.DataFrame(columns, index).fillna(DOES_NOT_APPLY)


def measure_signature(
    signature: Any,
    observer: Observer,
    layer: Layer,
    beta: float,
    *,
    categories: Sequence[str] | None = None,
    targets: int = 8,
) -> Scorecard:
    """Measure one signature of one mechanism at a fixed β. In `run_signatures`, a task chooses β instead.

    Args:
        signature: `modulation`, `competition`, `scaling`, `feature-similarity`, `selection`, `cueing`,
            `set-size`, `masking`, or a `Signature`.
        observer: Holds the network, the corpus and the mechanism.
        layer: The attended layer: a depth or a name; or `together`, `10+13` or a list, for several at once.
        beta: The strength of attention.
        categories: The categories to cue. By default, all.
        targets: The number of target items per category and condition; 8 by default.

    Returns:
        A scorecard with `values`, `curves` and `verdicts`, which `plots.signature` draws.

    Examples:
        >>> import bioattn
        >>> network = bioattn.load_backbone("audio-cnn", "voices", untrained=True)
        >>> observer = bioattn.Observer(network, "voices", "uniform", fit_items=4)
        >>> measure_signature("selection", observer, 4, 0.5, targets=2).verdicts["selection"].item()
        'disagrees'
    """
    setup, corpus = Setup(observer, layer, beta, categories, targets), observer.corpus
    (signature,) = resolve_signatures([signature], corpus.modality)
    layer_name = "together" if layer == "together" else "+".join(site.name for site in setup.attended)
    task = pd.DataFrame([{"attention": observer.mechanism.name, "layer": layer_name, "beta": beta}])
    attrs = {"model": observer.backbone.name, "data": corpus.name, "builtin": corpus.builtin}
    attrs |= {"cues": len(setup.cues), "targets": targets, "rules_version": RULES_VERSION}
    values, curves = tabulate_signature(signature, setup, layer_name)
    bias = tabulate_bias(signature, setup, layer_name)
    return Scorecard(values.drop(columns="interval"), curves, task, attrs, bias=bias)


def resolve_signatures(requested: Sequence[Any], modality: str) -> list[Signature]:
    """Instantiate and validate the `requested` signatures, or else every built-in one of `modality`."""
    signatures = []
    for reference in requested or SIGNATURES:
        signature = resolve_component(Signature, reference, SIGNATURES)
        if signature.modality in (None, modality):
            signatures.append(signature)
        elif requested:
            raise InputError(f"the signature {signature.name} is for {signature.modality}, not {modality}")
    names = [signature.name for signature in signatures]
    reserved = {*TASK_COLUMNS, "scorecard", BIAS_COLUMN, *(name + SIZE_SUFFIX for name in names)}
    for name in names:
        if names.count(name) > 1 or name in reserved or name.startswith("auc_"):
            raise InputError(f"the name {name} is taken by another signature or a column; choose another")
    return signatures
