"""Time bioattn's engine against baseline implementations of a sweep, on the same workload.

    python benchmarks/speed.py [--model NAME ...] [--pictures PATH] [--sounds PATH] [--device cuda]

The workload is every site × 8 values of β, with real tuning, on cluttered trials. Loading and fitting are
not timed. The methods alternate, and the baselines use their fastest batch size. Their cost is the same at
every β, so `--quick` runs them at only the smallest and the largest, and multiplies that time by four.
"""

import argparse
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import torch
from baselines import Workload, compute_stage_inputs, score_sliced, score_with_hook, score_with_nnsight
from common import FIT_ITEMS, parse_model_options, print_table, time_call
from stages import split_into_stages
from torch import Tensor

import bioattn
from bioattn._core.logging import suppress_output
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.models.engine.batch_scoring import Branch, score_branches
from bioattn.models.engine.eager_executor import EagerExecutor

BETAS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0)
MAX_ERROR = {"float32": 1e-3, "bfloat16": 0.05}
"""The largest relative error from the forward hook that is accepted in each precision."""


def time_methods(methods: Mapping[str, Callable[[], Tensor]], repeats: int) -> pd.DataFrame:
    """Time `methods` in turn, and tabulate each one's median seconds, speed-up and error against the first.

    Each method returns (site, β, trial) scores, at all of `BETAS` or at only the first and the last.
    """
    rounds = [[time_call(method) for method in methods.values()] for _ in range(repeats)]
    seconds = np.array([[t * len(BETAS) / scores.shape[1] for t, scores in timings] for timings in rounds])
    common_betas = slice(None) if rounds[0][0][1].shape[1] == len(BETAS) else [0, -1]
    ratios, scores = seconds[:, :1] / seconds, [x[:, common_betas] for _, x in rounds[0]]
    columns = {
        "seconds": np.median(seconds, 0),
        "speed-up": np.median(ratios, 0),
        "min": ratios.min(0),
        "max": ratios.max(0),
        "error": [((x - scores[0]).norm() / scores[0].norm()).item() for x in scores],
        "same decision": [((x > 0) == (scores[0] > 0)).float().mean().item() for x in scores],
    }
    return pd.DataFrame(columns, list(methods))


class Sweep:
    """The stimuli, gains and readout of the timed sweep, for one cue."""

    def __init__(self, observer: bioattn.Observer, trials: int | None) -> None:
        self.observer, cue = observer, observer.corpus.categories[0]
        cpu_trial_count = int(np.clip(2e10 // observer.backbone.macs, 4, 256))
        trials = trials or cpu_trial_count * (1 if observer.network.device.type == "cpu" else 16)
        sampled_trials = observer.trials(trials, cue)
        self.stimuli, self.readout = sampled_trials.render(), observer.readouts(cue)["score"]
        self.gains: Any = observer.attention(sampled_trials, "together").modulations

    def run_engine(self, executor: EagerExecutor) -> Tensor:
        """Return (site, β, trial) scores from bioattn's engine."""
        branches = [Branch([gain], BETAS) for gain in self.gains]
        scores = score_branches(executor, self.stimuli, branches, self.readout)
        return torch.from_numpy(np.array([[scores[b, beta][:, 0] for beta in BETAS] for b in branches]))

    def build_baselines(self, betas: Sequence[float]) -> dict[str, Callable[[], Tensor]]:
        """Return, by name, a function for each baseline that computes the scores at `betas`."""
        backbone, device = self.observer.backbone, self.observer.network.device
        stages, sites = split_into_stages(backbone)
        slopes = [gain.slope for gain in self.gains]
        workload = Workload(copy.deepcopy(stages).to(device), sites, slopes, betas, self._read_scores)
        inputs = backbone.preprocess(self.stimuli).contiguous().to(device)

        @enforce_strict_arithmetic()
        def time_per_item(batch_size: int) -> float:
            return (
                min(time_call(lambda: workload.stages(inputs[:batch_size]))[0] for _ in range(3)) / batch_size
            )

        batch_size = min((2**power for power in range(9) if 2**power <= len(inputs)), key=time_per_item)

        with enforce_strict_arithmetic():
            batches = [compute_stage_inputs(workload, x) for x in inputs.split(batch_size)]

        def bind_batches(method: Callable[[list[Tensor]], Tensor]) -> Callable[[], Tensor]:
            return enforce_strict_arithmetic()(
                lambda: torch.cat([method(stage_inputs) for stage_inputs in batches], dim=-1)
            )

        methods = {
            "forward hook": bind_batches(partial(score_with_hook, workload)),
            "sliced by hand": bind_batches(partial(score_sliced, workload)),
        }
        if find_spec("nnsight"):
            from nnsight import NNsight

            nnsight_workload = replace(workload, stages=copy.deepcopy(workload.stages))
            traced = NNsight(nnsight_workload.stages)
            score_with_nnsight(replace(nnsight_workload, betas=BETAS[:1]), traced, True, batches[0])
            methods["nnsight"] = bind_batches(partial(score_with_nnsight, nnsight_workload, traced, False))
            methods["nnsight, with skip"] = bind_batches(
                partial(score_with_nnsight, nnsight_workload, traced, True)
            )
        return methods

    def _read_scores(self, features: Tensor) -> Tensor:
        return self.readout({"features": features})[:, 0]


def build_observer(model: Any, data: str, device: str | None, precision: str = "auto") -> bioattn.Observer:
    """Build an observer that uses tuning gains on cluttered trials of the corpus `data`."""
    corpus = bioattn.load_corpus(data)
    display = "merged" if corpus.modality == "vision" else None
    backbone = bioattn.load_backbone(model, corpus, device=device)
    return bioattn.Observer(
        backbone, corpus, display=display, fit_items=FIT_ITEMS, device=device, precision=precision
    )


@torch.no_grad()
def compare_sweeps(
    model: Any, data: str, device: str | None, trials: int | None, repeats: int, quick: bool = False
) -> pd.DataFrame:
    """Return the table of `time_methods` per trial, with `precision`. The last row is bioattn's default."""
    observer = build_observer(model, data, device)
    executors = [observer.network]
    if observer.network.precision != "float32" and not quick:
        executors.insert(0, build_observer(observer.backbone, data, device, "float32").network)
    sweep = Sweep(observer, trials)
    methods = sweep.build_baselines([BETAS[0], BETAS[-1]] if quick else BETAS)
    precisions = ["float32"] * len(methods) + [executor.precision for executor in executors]
    for executor in executors:
        # Warm up, so that packing the weights is not timed.
        score_branches(executor, sweep.stimuli, [Branch(sweep.gains[:1], BETAS[:1])], sweep.readout)
        methods[f"bioattn, {executor.precision}"] = partial(sweep.run_engine, executor)
    table = time_methods(methods, repeats).assign(precision=precisions, trials=len(sweep.stimuli))
    return table.assign(seconds=table["seconds"] / len(sweep.stimuli))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--quick", action="store_true", help="see above; also skips bioattn in float32")
    options = parse_model_options(parser)
    for model, data in options.data.items():
        table = compare_sweeps(model, data, options.device, options.trials, options.repeats, options.quick)
        print_table(f"{model}: seconds per trial, for every site × {len(BETAS)} strengths", table)
        if not (table["error"] <= table["precision"].map(MAX_ERROR)).all():
            raise SystemExit("A method disagrees with the forward hook")


if __name__ == "__main__":
    with suppress_output():
        main()
