"""Time the engine with each optimization disabled in turn, on the workload of speed.py.

    python benchmarks/tricks.py [--model NAME ...] [--pictures PATH] [--sounds PATH]

`slowdown` is the relative increase in time without that optimization. Disabling the fused kernels also
disables Winograd's method.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from common import parse_model_options, print_table
from speed import Sweep, build_observer, time_methods
from torch import Tensor

from bioattn._core.logging import suppress_output
from bioattn.models.engine.executor_selection import select_executor

ABLATIONS: dict[str, tuple[str, Any]] = {
    "Winograd's method": ("winograd.is_faster", lambda *_: False),
    "fused kernels": ("fusion.can_fuse", lambda *_: False),
    "linearity in β": ("graph_executor.GraphExecutor.find_next_convolution", lambda *_: None),
    "pooling with no indices": ("fusion.pool_max_2x2", partial(torch.max_pool2d, kernel_size=2)),
    "dense layers for many passes": ("batch_scoring.DENSE_BATCH_SIZE", 1),
}
"""By optimization, the name to patch within `bioattn.models.engine`, and its replacement."""


def build_ablated_sweep(optimization: str, sweep: Sweep, precision: str) -> Callable[[], Tensor]:
    """Return a function that runs `sweep` on a new executor, with `optimization` disabled."""
    observer, (target, replacement) = sweep.observer, ABLATIONS[optimization]
    patch = mock.patch(f"bioattn.models.engine.{target}", replacement)
    points, stimuli = [site.point for site in observer.backbone.sites], sweep.stimuli[:4]
    with patch:
        executor = select_executor(observer.backbone, points, stimuli, observer.network.device, precision)
    return patch(lambda: sweep.run_engine(executor))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--precision", choices=("auto", "float32"), default="auto")
    parser.add_argument(
        "--only", nargs="+", choices=ABLATIONS, default=list(ABLATIONS), metavar="OPTIMIZATION"
    )
    options = parse_model_options(parser)
    for model, data in options.data.items():
        sweep = Sweep(build_observer(model, data, options.device, options.precision), options.trials)
        methods: dict[str, Callable[[], Tensor]] = {
            "with all": partial(sweep.run_engine, sweep.observer.network)
        }
        methods |= {name: build_ablated_sweep(name, sweep, options.precision) for name in options.only}
        table = time_methods(methods, options.repeats)
        slowdown = (1 / table[["speed-up", "max", "min"]] - 1).set_axis(["slowdown", "min", "max"], axis=1)
        print_table(model, slowdown.assign(seconds=table["seconds"]))


if __name__ == "__main__":
    with suppress_output(), torch.no_grad():
        main()
