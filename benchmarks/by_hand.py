"""Time the calls that a notebook makes, and the explorer's response time, in both default networks.

    pip install -e ".[notebooks]" && python benchmarks/by_hand.py

Each call is made twice. The first computes whatever is not cached; the second is like rerunning a cell.
"""

import time
from collections.abc import Callable
from functools import partial

import bioattn
from bioattn._core.logging import suppress_output


def measure_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_calls(model: str, data: str) -> None:
    """Print the time of each interactive call, then of the slowest update of each explorer control."""
    corpus = bioattn.load_corpus(data)
    backbone, cue = bioattn.load_backbone(model, corpus), corpus.categories[0]
    last_layer = len(backbone.sites)
    trials_4, trials_40 = (bioattn.sample_trials(backbone, corpus, count) for count in (4, 40))
    calls: dict[str, Callable[[], object]] = {
        "compute_tuning": lambda: bioattn.compute_tuning(backbone, corpus),
        "measure_responses": lambda: bioattn.measure_responses(backbone, corpus),
        "measure_responses, attended": lambda: bioattn.measure_responses(backbone, corpus, layer=last_layer),
        "record, 4 stimuli": lambda: bioattn.record(backbone, trials_4, [last_layer]),
        "record, 40 stimuli": lambda: bioattn.record(backbone, trials_40, [last_layer]),
        "grad_cam, 4 stimuli": lambda: bioattn.grad_cam(backbone, trials_4, 0),
        "grad_cam, 40 stimuli": lambda: bioattn.grad_cam(backbone, trials_40, 0),
        "fit se for one cue": lambda: bioattn.Observer(backbone, corpus, "se").respond(
            trials_4, cue, last_layer, 1
        ),
        "explore": lambda: bioattn.explore(bioattn.Observer(backbone, corpus)),
    }
    print(f"\n{model:36}{'first':>8}{'again':>8}")
    for name, call in calls.items():
        print(f"{name:36}{measure_seconds(call):8.2f}{measure_seconds(call):8.2f}", flush=True)

    for control in bioattn.explore(bioattn.Observer(backbone, corpus)).children[0].children:
        values = [value for _, value in control.options] if hasattr(control, "options") else [0.25, 1, 2]
        slowest = max(measure_seconds(partial(setattr, control, "value", value)) for value in values)
        print(f"{'explorer, slowest ' + control.description:36}{slowest:8.2f}")


if __name__ == "__main__":
    with suppress_output():
        time_calls("vgg16", "gratings")
        time_calls("audio-cnn", "voices")
