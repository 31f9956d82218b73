"""Run a signature, and convert its values and curves to the tables of a scorecard."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from bioattn._core.components import wrap_component_errors
from bioattn._core.errors import InputError
from bioattn.analysis.confidence_intervals import adjust_holm
from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import NAN_INTERVAL, Interval, compute_p_value, subtract_paired
from bioattn.experiments.signatures.modulation import MODULATION_MEASURE, Modulation
from bioattn.experiments.signatures.verdicts import DOES_NOT_APPLY, DoesNotApply, Value
from bioattn.models.engine.recorder import BEFORE_EDIT_SUFFIX

CURVE_COLUMNS = ["signature", "attention", "layer", "curve", "x", "y", "x_label", "y_label"]
BIAS_BETAS = (0.25, 1.0, 4.0)
"""The bias control's strengths. No task can choose one, since the control adds no sensitivity."""
NOT_INHERITED_NOTE = "no later layer inherits the modulation, and an attended one agrees by construction"
UNMATCHED_NOTE = "no β gives the matched modulation at a layer that inherits it"
MATCHED_NOTE = "β was chosen to give this value"


class SignatureTables(NamedTuple):
    """The result of one experiment. `values` has an extra column, `interval`, for `tabulate_differences`."""

    values: pd.DataFrame
    curves: pd.DataFrame


def tabulate_signature(signature: Signature, setup: Setup, layer: str) -> SignatureTables:
    """Run `signature` in `setup`; return its values and curves, labelled with the attended `layer`."""
    note = NOT_INHERITED_NOTE if setup.judged is None else "the signature yields no Value with decides=True"
    try:
        with wrap_component_errors(signature):
            results = list(signature.measure(setup) or ())
    except DoesNotApply as error:
        results, note = [], str(error)
    values, points = [], []
    for result in results:
        if isinstance(result, Value) and isinstance(result.found, Interval):
            values.append(result)
        elif isinstance(result, Curve) and np.shape(result.x) == np.shape(result.y):
            labels = signature.name, setup.observer.mechanism.name, layer, result.name
            for x, y in zip(np.ravel(result.x), np.ravel(result.y), strict=True):
                points.append((*labels, x, y, *signature.axis_labels))
        else:
            raise InputError(
                f"the signature {signature.name} must yield each Value with an Interval, and each Curve with "
                f"as many x as y; got {result!r:.200}"
            )
    if not any(value.decides for value in values):
        values.append(Value("", NAN_INTERVAL, decides=True, note=note))
    curves = pd.DataFrame(points, columns=CURVE_COLUMNS).astype({"x": float, "y": float})
    return SignatureTables(_tabulate_values(values, signature, setup, layer), curves)


def tabulate_matched(signature: Signature, setup: Setup, layer: str, beta: float) -> pd.DataFrame:
    """Return the values table of `signature` at `layer`, for a `beta` (or NaN) from `match_modulation`."""
    if math.isnan(beta):
        placeholder = Value("", NAN_INTERVAL, decides=True, note=UNMATCHED_NOTE)
        return _tabulate_values([placeholder], signature, setup, layer).assign(beta=beta)
    values = tabulate_signature(signature, setup.copy_with_beta(beta), layer).values
    if isinstance(signature, Modulation):
        is_matched = (values["measure"] == MODULATION_MEASURE) & values["decides"]
        values.loc[is_matched, ["expected_low", "expected_high", "size_low", "size_high"]] = np.nan
        values.loc[is_matched, ["verdict", "size_verdict"]] = DOES_NOT_APPLY
        values.loc[is_matched, ["decides", "note"]] = False, MATCHED_NOTE
    return values


def tabulate_bias(signature: Signature, setup: Setup, layer: str) -> pd.DataFrame:
    """Return the values table of `signature` with the bias control at `layer`, for each of `BIAS_BETAS`."""
    control = Setup(setup.observer.using("bias"), setup.layer, 0, setup.cues, setup.targets)
    results = [tabulate_signature(signature, control.copy_with_beta(beta), layer) for beta in BIAS_BETAS]
    return pd.concat([result.values for result in results], ignore_index=True).drop(columns="interval")


def tabulate_differences(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return a row per paired difference of two mechanisms' deciding values, Holm-corrected over all rows.

    `tables` maps "task" and "matched" (how β was chosen) to values. Equal verdicts do not imply equal values.
    """
    rows, keys = [], ["signature", "layer", "measure"]
    for beta_choice, values in tables.items():
        if values.empty:
            continue
        deciding = values[values["decides"] & (values["verdict"] != DOES_NOT_APPLY)]
        for _, group in deciding.groupby([*keys, "recorded_layer"], sort=False):
            for first, second in combinations(group.to_dict("records"), 2):
                if interval := subtract_paired(first["interval"], second["interval"]):
                    row = {"beta_choice": beta_choice} | {key: first[key] for key in (*keys, "attention")}
                    row |= {"versus": second["attention"], "difference": interval.value}
                    row |= {"low": interval.low, "high": interval.high, "p": compute_p_value(interval)}
                    rows.append(row)
    table = pd.DataFrame(rows)
    return table.assign(p_holm=adjust_holm(table["p"].to_numpy())) if rows else table


def _tabulate_values(values: Sequence[Value], signature: Signature, setup: Setup, layer: str) -> pd.DataFrame:
    """Return a row per value at the attended `layer`, with `interval` and the `Scorecard.values` columns."""
    depths = {site.name: float(depth) for depth, site in enumerate(setup.observer.backbone.sites, 1)}
    depths = {name + BEFORE_EDIT_SUFFIX: depth - 0.5 for name, depth in depths.items()} | depths
    labels = {"signature": signature.name, "attention": setup.observer.mechanism.name, "layer": layer}
    rows = []
    for value in values:
        expected_low, expected_high = value.expected or (np.nan, np.nan)
        size_low, size_high = value.size or (np.nan, np.nan)
        row = {
            "recorded_layer": value.recorded_layer,
            "depth": depths.get(value.recorded_layer, np.nan),
            "beta": float(setup.beta),
            "measure": value.measure,
            **{name: float(getattr(value.found, name)) for name in ("value", "low", "high")},
            "expected_low": float(expected_low),
            "expected_high": float(expected_high),
            "verdict": value.verdict,
            "decides": bool(value.decides),
            "size_low": float(size_low),
            "size_high": float(size_high),
            "size_verdict": value.size_verdict,
            "note": value.note,
            "interval": value.found,
        }
        rows.append(labels | row)
    return pd.DataFrame(rows)
