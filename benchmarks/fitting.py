"""Time the fit of a module against plain autograd through a forward hook, on the same trials and steps.

    python benchmarks/fitting.py [--model NAME ...] [--layers 4 8 13] [--attention se] [--fit-trials 64]

bioattn's time is for a whole fit from an empty cache, including stimuli and the passes up to the site. Every
baseline step costs the same, so a few are timed and scaled to the steps and validations of bioattn's fit.
"""

import argparse
import copy
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from common import FIT_ITEMS, parse_model_options, print_table, time_call, use_empty_cache
from stages import split_into_stages
from torch import Tensor

import bioattn
from bioattn._core.logging import suppress_output
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.attention.mechanisms.module_adapter import ModuleModulation


def time_baseline(observer: bioattn.Observer, cue: str, adapter: ModuleModulation, validations: int) -> float:
    """Estimate the seconds of the same fit by full float32 passes, with frozen weights and ready stimuli."""
    backbone, device, fitting = observer.backbone, observer.network.device, observer.fitting(cue)
    stages, sites = split_into_stages(backbone)
    stages, module = copy.deepcopy(stages).to(device).requires_grad_(False), adapter.module.requires_grad_()
    site = stages.get_submodule(sites[backbone.depth(adapter.site) - 1].path)
    site.register_forward_hook(lambda _, __, activity: adapter[:](activity, 1.0))
    optimizer = torch.optim.AdamW(module.parameters())

    def build_loss_function(batch: int) -> Callable[[], Tensor]:
        rows = fitting.batches[batch]
        inputs = backbone.preprocess(fitting.trials[rows].render()).contiguous().to(device)
        readout, answers = fitting.readouts[cue], fitting.answers[rows]
        return lambda: readout.compute_loss({"features": stages(inputs)}, answers).mean()

    def run_step() -> Tensor:
        optimizer.zero_grad()
        (loss := training_loss()).backward()
        optimizer.step()
        return loss

    training_loss, validation_losses = (
        build_loss_function(0),
        [build_loss_function(batch) for batch in fitting.validation_batches],
    )
    with enforce_strict_arithmetic():
        step_seconds = min(time_call(run_step)[0] for _ in range(2))
        with torch.no_grad():
            validation_seconds = sum(time_call(loss)[0] for loss in validation_losses)
    return (
        validations - 1
    ) * fitting.schedule.validation_interval * step_seconds + validations * validation_seconds


def time_fits(backbone: bioattn.Backbone, data: str, depth: int, options: argparse.Namespace) -> pd.Series:
    """Time one fit per repeat at layer `depth`, each for a different cue, and summarize the speed-up."""
    rows = []
    for cue in bioattn.load_corpus(data).categories[: options.repeats]:
        settings = {"fit_items": FIT_ITEMS, "fit_trials": options.fit_trials, "device": options.device}
        observer = bioattn.Observer(backbone, data, options.attention, **settings)
        trials = observer.trials(2, cue)
        # Select the executor and fit the readouts before timing.
        observer.using("tuning").attention(trials, depth), observer.readouts(cue)
        with use_empty_cache():
            start = time.perf_counter()
            attention = observer.attention(trials, depth)
            fit_seconds = time.perf_counter() - start
        (adapter,) = attention.modulations
        assert isinstance(adapter, ModuleModulation), "--attention takes a module"
        rows.append((fit_seconds, time_baseline(observer, cue, adapter, len(attention.fit.validation))))
    seconds = np.array(rows)
    ratios = seconds[:, 1] / seconds[:, 0]
    values = [*seconds.mean(0), np.median(ratios), ratios.min(), ratios.max()]
    return pd.Series(values, ["bioattn", "plain autograd", "speed-up", "min", "max"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", help="by default an early, a middle and the last")
    parser.add_argument("--attention", default="se", help="a module (default: %(default)s)")
    parser.add_argument("--fit-trials", type=int, default=64, help="(default: %(default)s)")
    options = parse_model_options(parser)
    for model, data in options.data.items():
        backbone = bioattn.load_backbone(model, data, device=options.device)
        depths = options.layers or [round(len(backbone.sites) * third / 3) for third in (1, 2, 3)]
        table = pd.DataFrame({depth: time_fits(backbone, data, depth, options) for depth in depths}).T
        print_table(f"{model}: seconds per fit of {options.attention}, by layer", table)
        print(f"Over these layers: {table['plain autograd'].sum() / table['bioattn'].sum():.1f}×")


if __name__ == "__main__":
    with suppress_output():
        main()
