"""Stimuli for interactive use: composed from named items, or sampled as in a sweep."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn._core.validation import as_list, validate_integer
from bioattn.corpora import Corpus, load_corpus
from bioattn.models.backbone import Backbone
from bioattn.models.leakage import check_training_leakage
from bioattn.models.loading import Model, build_backbone
from bioattn.paradigms.display import Display, place_to_position, sample_positions
from bioattn.paradigms.paradigm import resolve_conditions
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import Trials, concatenate_trials, sample_cluttered_trials
from bioattn.paradigms.value_range import check_stimulus_scale


def sample_trials(
    backbone: Model,
    corpus: Corpus | str,
    count: int = 6,
    *,
    cue: str | None = None,
    display: Any = None,
    clutter: bool = True,
    seed: int = 0,
) -> xr.DataArray:
    """Sample test stimuli that contain their cued category, as a sweep does.

    Args:
        backbone: A `Backbone` or its name, which determines the stimulus size.
        corpus: A `Corpus`, or a name or path that `load_corpus` takes.
        count: The number of stimuli; 6 by default.
        cue: The cued category. By default the cues cycle through all categories.
        display: `merged`, `array`, `mixture` or a `Display`. By default, that of a sweep's detection task.
        clutter: With False, the same targets appear alone, in the same places. True by default.
        seed: As in a sweep; 0 by default.

    Returns:
        Images (stimulus, row, column, colour) or sounds (stimulus, sample). Each has its `cue`, a `caption`,
        the target's `place` and, if the corpus has a second label, its `report`.

    Examples:
        >>> sounds = sample_trials("audio-cnn", "voices", 2)
        >>> dict(sounds.sizes)
        {'stimulus': 2, 'sample': 16000}
    """
    corpus = load_corpus(corpus)
    backbone = build_backbone(backbone, corpus, seed=seed)
    check_training_leakage(backbone.model, backbone.name, corpus)
    categories = corpus.categories if cue is None else [corpus.find_category(str(cue))]
    cues = np.resize(categories, validate_integer("count", count, 1)).tolist()
    return sample_stimuli(StimulusRenderer(corpus, backbone.frontend), cues, display, clutter, seed)


def sample_target_trials(
    renderer: StimulusRenderer, cues: Sequence[str], display: Display, seed: int
) -> Trials:
    """Sample one target-present test trial for each of `cues`, in their order."""
    counts = sorted(Counter(map(str, cues)).items())
    trials = [sample_cluttered_trials(renderer, display, "test", cue, n, True, seed) for cue, n in counts]
    return concatenate_trials(trials)[np.argsort(np.argsort(cues, kind="stable"))]


def sample_stimuli(
    renderer: StimulusRenderer, cues: Sequence[str], display: Any, clutter: bool, seed: int
) -> xr.DataArray:
    """Render a labelled test stimulus that contains each of `cues`; without `clutter`, the target alone."""
    corpus, display = renderer.corpus, _resolve_single_display(renderer.corpus, display)
    trials = sample_target_trials(renderer, cues, display, seed)
    if not clutter:
        trials = trials.only(0)
    labels = {"cue": list(cues), "caption": trials.captions, "place": trials.places[:, 0].tolist()}
    if corpus.report_word:
        labels["report"] = trials.labels("report")[:, 0].tolist()
    coords = {name: ("stimulus", values) for name, values in labels.items()}
    dims = ("stimulus", "sample") if renderer.sample_rate else ("stimulus", "row", "column", "colour")
    attrs = {"data": corpus.name, "builtin": int(corpus.builtin)}
    attrs |= {"display": display.name, "places": str(display.places)}
    return xr.DataArray(trials.render(), coords, dims, attrs=attrs)


def make_stimuli(
    backbone: Model,
    corpus: Corpus | str,
    items: Sequence[str | Sequence[str]],
    display: Any = None,
    seed: int = 0,
    *,
    places: Any = None,
) -> np.ndarray:
    """Compose stimuli from the corpus items that you name.

    Args:
        backbone: A `Backbone` or its name, which determines the stimulus size.
        corpus: A `Corpus`, or a name or path that `load_corpus` takes.
        items: For each stimulus, an id from `corpus.items`, or a list of ids to present together.
        display: `array` or a `Display`. By default items are full size, as in `merged` or `mixture`.
        seed: For sampling the places if `places` is None; 0 by default.
        places: A place for each item, in order; or one such list per stimulus. A place is a name, such as
            `top left`, or in a mixture an onset from 0 to 1. By default they are sampled as in a sweep.

    Returns:
        Images (stimulus, row, column, RGB) or sounds (stimulus, sample).

    Examples:
        >>> first, second = load_corpus("voices").items["id"][:2]
        >>> alone, pair = make_stimuli("audio-cnn", "voices", [first, [first, second]], places=[0, 1])
        >>> bool((alone[:1000] == pair[:1000]).all())
        True
    """
    corpus = load_corpus(corpus)
    renderer = StimulusRenderer(corpus, build_backbone(backbone, corpus, seed=seed).frontend)
    display = _resolve_single_display(corpus, display or renderer.clean_display)
    rows_by_id = dict(zip(corpus.items["id"], corpus.items.index, strict=True))
    id_lists = [[str(item_id) for item_id in np.ravel(ids)] for ids in as_list(items)]
    if not id_lists or not all(id_lists):
        raise InputError("items must list at least one stimulus, and each stimulus at least one item")
    place_lists = as_list(places)
    if not any(map(np.ndim, place_lists)):
        place_lists = [place_lists] * len(id_lists)
    if len(place_lists) != len(id_lists):
        raise InputError(f"places must be one list, or one for each of {len(id_lists)} stimuli; got {places}")

    rng, stimuli = np.random.default_rng(seed), []
    for index, (ids, item_places) in enumerate(zip(id_lists, place_lists, strict=True)):
        if unknown_ids := [item_id for item_id in ids if item_id not in rows_by_id]:
            raise make_unknown_choice_error("item", unknown_ids[0], rows_by_id, max_count=3)
        positions = sample_positions(display, rng, len(ids), index)
        if places is not None:
            item_places = as_list(item_places)[: len(ids)]
            positions = np.array([place_to_position(display, place) for place in item_places])
        if len(set(positions) if display.places else positions) < len(ids):
            raise InputError(f"the {len(ids)} items of a stimulus need a place each; got {item_places}")
        rows = np.array([rows_by_id[item_id] for item_id in ids])
        stimuli.append(renderer.render(display, rows[None], positions[None]))
    return np.concatenate(stimuli)


def validate_stimulus_batch(stimuli: Any, backbone: Backbone) -> Any:
    """Check the dtype, rank and scale of `stimuli`; return them with a stimulus axis and any labels."""
    array = stimuli if isinstance(stimuli, xr.DataArray) else np.asarray(stimuli)
    shape = backbone.frontend.noise(1).shape[1:]
    if array.dtype.kind not in "iuf" or array.ndim not in (len(shape), len(shape) + 1):
        raise InputError(f"stimuli must be numbers of shape (n, *{shape}); got {array.dtype} {array.shape}")
    check_stimulus_scale(np.asarray(array), backbone.frontend.form)
    if array.ndim > len(shape):
        return array
    return array.expand_dims("stimulus") if isinstance(array, xr.DataArray) else array[None]


def _resolve_single_display(corpus: Corpus, display: Any) -> Display:
    """Resolve a display or its name, and raise an `InputError` if it has more than one condition."""
    conditions = resolve_conditions(corpus, display)
    if len(conditions.displays) > 1:
        factors = " and ".join(conditions.factor_labels)
        raise InputError(f"{factors} must have one value here; only a sweep takes a list")
    return conditions.displays[0]
