"""A run of signatures: a sweep chooses each mechanism's β, and then every experiment runs at that β."""

import json
from itertools import product
from typing import Any

import pandas as pd
import xarray as xr

from bioattn._core.cache_keys import build_portable_key
from bioattn._core.logging import make_progress_bar, suppress_output
from bioattn.analysis.cell import UNATTENDED, Cell, iter_cells
from bioattn.analysis.results import find_task
from bioattn.analysis.schema import FORMAT_VERSION
from bioattn.corpora import Corpus
from bioattn.experiments.config import SignatureOptions
from bioattn.experiments.signatures import tables
from bioattn.experiments.signatures.context import MEASUREMENT_HALF, Setup
from bioattn.experiments.signatures.masking import Masking
from bioattn.experiments.signatures.modulation import SEARCH_PASSES, match_modulation
from bioattn.experiments.signatures.scorecard import RULES_VERSION, Scorecard, resolve_signatures
from bioattn.experiments.sweep.beta_grids import CellKey
from bioattn.experiments.sweep.observer_pool import ObserverPool
from bioattn.experiments.sweep.plan_builder import build_plan
from bioattn.models.engine.recorder import ActivationCache
from bioattn.paradigms.chance_test import AT_CHANCE_NOTE


class SignatureRunner:
    """Validate the options of a run, plan the sweep that chooses β, and measure the signatures after it."""

    def __init__(self, options: SignatureOptions, corpus: Corpus | None = None) -> None:
        self.options, corpus = options, corpus or options.load_corpus()
        self.signatures = [
            Masking(options.scenes) if options.scenes and type(signature) is Masking else signature
            for signature in resolve_signatures(options.only, options.modality)
        ]
        task, display = "detection", "array"  # in an array, both feature and spatial cues can select
        if options.modality == "audio":
            task, display = "readout" if corpus.report_word else "detection", "mixture"
        self.plan = plan = build_plan(options.build_sweep_options(task, display), corpus, with_rivals=False)
        self.observer_pool = ObserverPool(plan)
        self.target_count = max(2, plan.trial_count // 4)
        design_key = build_portable_key(
            sweep=plan.portable_key,
            names=[[component.name for component in group] for group in (self.signatures, plan.mechanisms)],
            layers=list(plan.layers),
            betas=plan.grids.get_axis(plan.paradigms[0].name),
            scenes=plan.renderer.get_masker(str(options.scenes)).content_hash if options.scenes else None,
            rules=[RULES_VERSION, options.matched_modulation],
        )
        self.attrs: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "experiment": build_portable_key(design=design_key, user_code=plan.user_code_hashes),
            "design": design_key,
            "rules_version": RULES_VERSION,
            "matched_modulation": options.matched_modulation,
            "modality": options.modality,
            "model": plan.backbone.name,
            "data": plan.corpus.name,
            "data_digest": plan.data_digest,
            "builtin": int(plan.corpus.builtin),
            "question": plan.paradigms[0].question,
            "cues": len(plan.cues),
            "targets": self.target_count,
            "config": json.dumps(options.as_json()),
        }

    @property
    def stimulus_count(self) -> float:
        """The approximate number of stimuli presented per mechanism and layer."""
        passes = sum(signature.passes for signature in self.signatures)
        if self.options.matched_modulation:
            passes = 2 * passes + SEARCH_PASSES
        return passes * self.target_count * len(self.plan.cues)

    def measure_signatures(self, sweep_result: xr.DataTree) -> Scorecard:
        """Measure every signature at the β values chosen in `sweep_result`, the result of `self.plan`."""
        task, modulation = find_task(sweep_result), self.options.matched_modulation
        task_table = pd.DataFrame(map(_summarize_cell, iter_cells(task)))
        task_betas = task_table.set_index(["attention", "layer"])["beta"]
        observers = self.observer_pool.get_observers(self.plan.seeds[0]).attended
        task_results, matched_results, bias_results = [], [], []
        matched_betas: dict[CellKey, float] = {}
        # Stimuli repeat across mechanisms and β values, which justifies the whole memory budget for a cache.
        stimuli_repeat = len(self.plan.mechanisms) > 1 or modulation
        experiment_count = len(self.signatures) * len(observers)
        with make_progress_bar("Signatures", experiment_count, "experiment") as bar, suppress_output():
            for signature, layer in product(self.signatures, self.plan.layers):
                activation_cache = ActivationCache(budget_fraction=1) if stimuli_repeat else ActivationCache()
                for cell in (cell for cell in observers if cell.layer == layer):
                    setup = Setup(observers[cell], layer, task_betas[cell], self.plan.cues, self.target_count)
                    setup.observer.activation_cache = activation_cache
                    task_results.append(tables.tabulate_signature(signature, setup, layer))
                    if modulation:
                        if cell not in matched_betas:
                            matched_betas[cell] = match_modulation(setup, modulation)
                        beta = matched_betas[cell]
                        matched_results.append(tables.tabulate_matched(signature, setup, layer, beta))
                    bar.update()
                bias_results.append(tables.tabulate_bias(signature, setup, layer))
        values, curves, matched, bias = (
            pd.concat(frames or [pd.DataFrame()], ignore_index=True)
            for frames in (*zip(*task_results, strict=True), matched_results, bias_results)
        )
        differences = tables.tabulate_differences({"task": values, "matched": matched})
        values, matched = (table.drop(columns="interval", errors="ignore") for table in (values, matched))
        if task["at_chance"].any():
            values["note"] = (f"The readout that chose β {AT_CHANCE_NOTE}. " + values["note"]).str.strip()
        sweep_attrs = {key: task.attrs[key] for key in ("weights_digest", "precision", "versions", "notes")}
        return Scorecard(values, curves, task_table, self.attrs | sweep_attrs, matched, bias, differences)


def _summarize_cell(cell: Cell) -> dict[str, Any]:
    """Return the `Scorecard.task` row of a sweep's `cell`: the unmeasured half's β and cross-fitted gains."""
    row: dict[str, Any] = {"attention": cell.attention, "layer": cell.layer}
    row["beta"] = cell.betas[cell.best_selection.beta_indices[1 - MEASUREMENT_HALF]]
    row["baseline"] = cell.estimate("accuracy", UNATTENDED).value
    row |= cell.estimate_gain("accuracy", cell.best_selection).to_columns("gain", is_proportion=True)
    if cell.design.is_yes_no:
        row |= cell.estimate_gain("auc", cell.best_selection).to_columns("auc_gain", is_proportion=True)
    return {name: value for name, value in row.items() if not name.endswith("_p")}
