"""Measure the time and memory of the statistics and the sweep's figure on a large simulated result.

Prints the table of docs/statistics.md. Memory is the peak, excluding the result itself.
"""

import argparse
import io
import time
import tracemalloc
from collections.abc import Callable

import xarray as xr
from simulation import simulate_task

import bioattn
from bioattn._core.registry import TASKS
from bioattn.plots import gain_by_layer

CATEGORIES = 20
ANALYSES: dict[str, Callable[[xr.Dataset], object]] = {
    "summarize": bioattn.summarize,
    "compare": lambda task: bioattn.compare(task, layer=(2, 1)),
    "bound_gain": bioattn.bound_gain,
    "measure_by_beta": bioattn.measure_by_beta,
    "gain_by_layer": lambda task: gain_by_layer(task).savefig(io.BytesIO()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000, help="summed over categories")
    trials = parser.parse_args().trials // CATEGORIES
    print(f"{'':28}{'CPU s':>8}{'peak MB':>10}{'bytes/trial':>15}")
    for name in TASKS:
        task = simulate_task(name, effects={"tuning": [0.1, 0.5]}, categories=CATEGORIES, trials=trials)
        task["score"] = task["score"].astype("float32")
        for analysis, analyze in ANALYSES.items():
            start = time.process_time()
            analyze(task)
            seconds = time.process_time() - start
            tracemalloc.start()  # a separate run, since tracing is slow
            analyze(task)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"{name:10}{analysis:18}{seconds:8.1f}{peak / 1e6:10.0f}{peak / trials / CATEGORIES:15.0f}")


if __name__ == "__main__":
    main()
