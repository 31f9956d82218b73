"""Record activity at any sites, for any stimuli, under any mechanism."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn._core.logging import logger
from bioattn._core.validation import as_list
from bioattn.attention.mechanisms.bias import add_bias, is_bias
from bioattn.attention.observer import Layer, Observer
from bioattn.attention.physiology.attention_context import validate_beta
from bioattn.attention.physiology.layer_dataset import LayerDataset
from bioattn.attention.physiology.stimuli import validate_stimulus_batch
from bioattn.corpora.stimulus_table import load_stimulus_table
from bioattn.models.engine.eager_executor import EagerExecutor, PassState
from bioattn.models.engine.recorder import BEFORE_EDIT_SUFFIX, Recorder
from bioattn.models.loading import Model, load_backbone
from bioattn.models.sites import Site
from bioattn.paradigms.prerendered import build_array_trials, build_table_trials, get_place_box
from bioattn.paradigms.trials import Trials

_SCORES_KEY = ""
"""The recorder's key for readout scores. It is empty so that it cannot collide with a site's point."""


class _DirectExecutor(EagerExecutor):
    """Runs the backbone's own model, on its device and in its dtype, with any hooks from `attend`."""

    def start(self, stimuli: Any) -> PassState:
        """Return the initial state of a pass, with `stimuli` converted by `Backbone.as_input`."""
        return PassState(0, {"inputs": self.backbone.as_input(stimuli)})


def record(
    backbone: Observer | Model,
    stimuli: Trials | Tensor | ArrayLike,
    layers: Layer | None = None,
    *,
    attend: Layer | None = None,
    beta: float = 1.0,
    cue: str | Sequence[str] | None = None,
    place: Any = None,
    mean_over: str | Sequence[str] = (),
    within: Sequence[float] | None = None,
    before_attention: bool = False,
    most_gigabytes: float = 4.0,
) -> xr.Dataset:
    """Record activity, with or without attention. Stimuli are run and averaged in batches, to save memory.

    Args:
        backbone: An `Observer`, which can attend and also scores its task. Or a `Backbone` or its name, which
            runs unchanged, and attends only inside `attend`.
        stimuli: `Trials`, or one or more arrays as from `sample_trials` or `make_stimuli`. A `Backbone` also
            takes a preprocessed tensor; an observer, the path of a stimulus table, recorded in row order.
        layers: Where to record: a depth from 1, a name, or a list of them. By default, every layer.
        attend: Where an observer attends: a layer, or several as `together`, `10+13` or a list. Default none.
        beta: The strength of attention; 1 by default.
        cue: A category, or one per stimulus. By default, the stimuli's own cues.
        place: For spatial attention to arrays: a place of the observer's display, or one per stimulus. By
            default, the target's place, if the stimuli were sampled in that display.
        mean_over: Axes to average in each batch, such as `("row", "column")`. By default, none.
        within: (top, bottom, left, right) as fractions, such as one of a display's `places`. Each map is then
            averaged over that region, which models units with their receptive fields there.
        before_attention: Whether to also record each attended layer before its own modulation, as
            `conv6_before`, which shows what it inherits from earlier layers. False by default.
        most_gigabytes: The maximum size of the recording; 4 by default.

    Returns:
        A dataset in which `recording[layer]`, by name or depth, is (stimulus, channel, row, column). In
        spectrograms, rows are frequencies and columns are times. A sequence has `time` instead or, for
        images, `token`. With an observer and cues, each stimulus's `cue` and readout `score` are coordinates.

    Examples:
        >>> import bioattn
        >>> voices = bioattn.load_corpus("voices")
        >>> network = bioattn.load_backbone("audio-cnn", voices, untrained=True)
        >>> observer = bioattn.Observer(network, voices, "spatial-time", fit_items=4)
        >>> recording = record(observer, observer.trials(2), [4, 6], attend=4, beta=0.5)
        >>> dict(recording["conv6"].mean(("row", "column")).sizes)
        {'stimulus': 16, 'channel': 128}
    """
    observer = backbone if isinstance(backbone, Observer) else None
    backbone = backbone.backbone if isinstance(backbone, Observer) else load_backbone(backbone)
    if observer and isinstance(stimuli, str | os.PathLike):
        table = load_stimulus_table(stimuli, observer.corpus)
        stimuli = build_table_trials(table, observer.paradigm, table.assign_halves([]))
        for note in table.stimuli.notes:
            logger.info(f"Note: {note}")
    if not isinstance(stimuli, Trials | Tensor):
        stimuli = validate_stimulus_batch(stimuli, backbone)
    sites, count = backbone.find_sites(layers), len(stimuli)
    if within is not None:
        _validate_box(within)
        mean_over = [axis for site in sites for axis in site.axis_names]
    sizes = _compute_recorded_sizes(sites, as_list(mean_over), count, most_gigabytes)

    def reduce_activity(site: Site, activity: Tensor) -> Tensor:
        """Move the channels to axis 1, and average as `within` or `mean_over` specifies."""
        if within is not None:
            return site.average_within_box(activity, within)
        maps = activity.movedim(site.channel_axis, 1)
        dims = [dim for dim, axis in enumerate(("channel", *site.axis_names), 1) if axis not in sizes[site]]
        return maps.mean(dims, dtype=torch.float32) if dims else maps

    if observer:
        if before_attention and observer.mechanism.rule.before_rectifier:
            name = observer.mechanism.name
            raise InputError(f"before_attention must be False for {name}, which acts before the rectifier")
        recorder = Recorder(observer.network, count, sites, reduce_activity)
        recorder.records_before_edit, recorder.activation_cache = before_attention, observer.activation_cache
        coords = _run_trials(observer, _build_trials(observer, stimuli, cue, place), recorder, attend, beta)
    elif attend is not None or cue is not None or place is not None:
        raise InputError("attend=, cue= and place= need an Observer as the backbone; or record inside attend")
    else:
        device = next(backbone.model.parameters(), torch.empty(0)).device
        recorder = Recorder(_DirectExecutor(backbone, device, torch.float32), count, sites, reduce_activity)
        coords = {}
        for rows in recorder.split_chunks(np.arange(count)):
            chunk: Any = stimuli[rows]
            recorder.run(rows, chunk.render() if isinstance(chunk, Trials) else chunk)

    variables = {}
    for site, suffix in product(sites, (BEFORE_EDIT_SUFFIX, "")):
        if (values := recorder.arrays.get(site.point + suffix)) is not None:
            dims = ("stimulus", *(f"{site.name}{suffix}_{axis}" for axis in sizes[site]))
            variables[site.name + suffix] = dims, values, {} if suffix else {"depth": backbone.depth(site)}
    frontend = backbone.frontend
    attrs = {"model": backbone.name, "preprocessing": repr(frontend), "modality": frontend.modality}
    recording = LayerDataset(variables, coords, attrs)
    if observer and attend is not None and is_bias(observer):
        return add_bias(observer, recording, recording["cue"].values, attend, beta)
    return recording


def _validate_box(box: Any) -> None:
    """Raise an `InputError` unless `box` is a non-empty (top, bottom, left, right) region in fractions."""
    edges = np.asarray(box)
    is_numeric = edges.shape == (4,) and edges.dtype.kind in "iuf"
    if not (is_numeric and 0 <= edges[0] < edges[1] <= 1 and 0 <= edges[2] < edges[3] <= 1):
        raise InputError(f"within must be (top, bottom, left, right), each from 0 to 1; got {box!r}")


def _compute_recorded_sizes(
    sites: Sequence[Site], mean_over: list[str], stimulus_count: int, max_gigabytes: float
) -> dict[Site, dict[str, int]]:
    """Return each site's axis sizes by name, without `mean_over`; raise if they exceed `max_gigabytes`."""
    valid_axes = dict.fromkeys(axis for site in sites for axis in ("channel", *site.axis_names))
    for axis in set(mean_over).difference(valid_axes):
        raise make_unknown_choice_error("axis", axis, valid_axes)
    if not stimulus_count or not sites:
        raise InputError(
            f"record needs stimuli and layers; got {stimulus_count} stimuli, {len(sites)} layers"
        )
    sizes = {}
    for site in sites:
        axes = zip(("channel", *site.axis_names), (site.channels, *site.extent), strict=True)
        sizes[site] = {axis: size for axis, size in axes if axis not in mean_over}
    gigabytes = 4 * stimulus_count * sum(math.prod(sizes[site].values()) for site in sizes) / 1e9
    if gigabytes > max_gigabytes:
        raise InputError(
            f"this recording would take {gigabytes:,.1f} GB; record fewer layers, average each map with "
            f'mean_over=("row", "column"), or raise most_gigabytes from {max_gigabytes}'
        )
    return sizes


def _build_trials(observer: Observer, stimuli: Any, cue: Any, place: Any) -> Trials:
    """Combine `record`'s `stimuli`, `cue` and `place` into trials. A missing cue becomes the empty string."""
    if isinstance(stimuli, Tensor):
        raise InputError("with an Observer, stimuli must be arrays before any preprocessing; got a tensor")
    coords, count = getattr(stimuli, "coords", {}), len(stimuli)
    if cue is None and "cue" in coords:
        cue = np.ravel(coords["cue"])
    cue_names = [str(name) for name in _broadcast_argument("cue", cue, count)]
    categories = {name: observer.corpus.find_category(name) for name in set(cue_names)}
    cues = np.array([categories[name] for name in cue_names] or [""] * count)
    if isinstance(stimuli, Trials):
        renderer = stimuli.materials.cue_renderer or stimuli.materials
        if place is not None:
            raise InputError("place= cannot be set with Trials, which have their own places")
        if renderer.corpus is not observer.corpus or renderer.frontend != observer.backbone.frontend:
            raise InputError("these trials have another corpus or front end; draw them from this Observer")
        return stimuli.with_cues(cues, stimuli.cued_item) if cue_names else stimuli

    display, boxes = observer.paradigm.display, np.full((count, 4), np.nan)
    layout = {"display": display.name, "places": str(display.places)}
    if place is not None:
        boxes[:] = [get_place_box(display, name) for name in _broadcast_argument("place", place, count)]
    elif "place" in coords and layout.items() <= stimuli.attrs.items():
        with suppress(InputError):  # only spatial attention needs boxes, and it raises its own error
            boxes[:] = [get_place_box(display, name) for name in np.ravel(coords["place"]).tolist()]
    return build_array_trials(np.asarray(stimuli), observer.paradigm.renderer, cues, boxes)


def _broadcast_argument(name: str, value: Any, count: int) -> list[Any]:
    """Broadcast `value` to a list of `count`, one per stimulus, or [] for None. `name` labels any error."""
    values = np.ravel(as_list(value)).tolist()
    if len(values) not in (0, 1, count):
        raise InputError(f"pass one {name}, or one for each of the {count} stimuli; got {len(values)}")
    return values * count if len(values) == 1 else values


def _run_trials(
    observer: Observer, trials: Trials, recorder: Recorder, attend: Layer | None, beta: float
) -> dict[str, Any]:
    """Record `trials` with attention at `attend`; return coordinates `cue`, `choice` and `score` if cued."""
    observer.backbone.refuse_attention()
    validate_beta(beta)
    if attend is not None and not trials.cue:
        raise InputError("attention needs a cue, and these stimuli have none; pass cue=")
    for rows, modulations in observer.passes(trials, recorder, attend):
        outputs = recorder.run(rows, trials[rows].render(), modulations, beta)
        for cue in filter(None, np.unique(trials.cues[rows]).tolist()):
            is_cued = trials.cues[rows] == cue
            recorder.store(_SCORES_KEY, rows[is_cued], observer.readouts(cue)["score"](outputs)[is_cued])
    if not trials.cue:
        return {}
    return {
        "cue": ("stimulus", np.array(trials.cues)),
        "choice": list(observer.paradigm.choices or ["present"]),
        "score": (("stimulus", "choice"), recorder.arrays[_SCORES_KEY]),
    }
