"""Responses and tuning values of every feature map, as datasets with one variable per layer."""

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from bioattn._core.cache import Arrays
from bioattn._core.errors import InputError, make_unknown_choice_error, make_unknown_option_error
from bioattn._core.validation import as_list, as_unique_tuple
from bioattn.attention.mechanisms.name_parser import DEFAULT_RULE
from bioattn.attention.observer import Layer, Observer
from bioattn.attention.physiology.attention_context import compute_patterns
from bioattn.attention.physiology.layer_dataset import LayerDataset
from bioattn.attention.physiology.tuning_metrics import correlate_tuning
from bioattn.corpora import Corpus
from bioattn.models.loading import Model
from bioattn.models.sites import Site
from bioattn.paradigms.trials import Trials, build_clean_trials

_NON_OPTIONS = ("backbone", "corpus", "attention", "layers")


def _expand_observer_options[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Replace `**observer_options` in a function's signature and help by the parameters of `Observer`."""
    parameters = inspect.signature(Observer).parameters
    options = [parameters[name] for name in parameters if name not in _NON_OPTIONS]
    signature = inspect.signature(function)
    signature = signature.replace(parameters=[*signature.parameters.values()][:-1] + options)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Result:
        for name in kwargs.keys() - signature.parameters.keys():
            raise make_unknown_option_error(name, signature.parameters)
        return function(*args, **kwargs)

    entry = "    {}: As for `Observer`.\n".format
    entries = "".join(entry(option.name) for option in options)
    wrapper.__doc__ = (inspect.getdoc(function) or "").replace(entry("**observer_options"), entries)
    vars(wrapper)["__signature__"] = signature
    return wrapper


@_expand_observer_options
def compute_tuning(
    backbone: Model,
    corpus: Corpus | str,
    source: Any = "tuning",
    *,
    layers: Layer | None = None,
    categories: str | Sequence[str] | None = None,
    **observer_options: Any,
) -> xr.Dataset:
    """Compute f for every category and feature map, from the fit split.

    Args:
        backbone: A `Backbone`, or a name that `load_backbone` takes.
        corpus: A `Corpus`, or a name or path that `load_corpus` takes.
        source: `tuning` (the default) or `uncentred`; `gradient`, `mapgrad`, `gaingrad`, `learned` or a
            module, which are fitted for the task; or your own. The suffix `-freq` or `-time` adds an axis.
        layers: Depths or names, each fitted separately; by default all. `together` or `10+13` is one fit.
        categories: The categories to include. By default, all.
        **observer_options: As for `Observer`.

    Returns:
        One (category, channel) variable per layer. For a module, f is each map's mean gain minus 1.

    Examples:
        >>> import bioattn
        >>> network = bioattn.load_backbone("audio-cnn", "voices", untrained=True)
        >>> compute_tuning(network, "voices", fit_items=4)["conv6"].shape
        (8, 128)
    """
    observer = Observer(backbone, corpus, **observer_options).using(source)
    if len(observer.mechanism.sources) > 1 or observer.mechanism.rule.name != DEFAULT_RULE:
        raise InputError(f"source must be one source of f, with no rule; got {source}. Pass a rule to attend")
    return compute_observer_tuning(observer, layers, categories)


@_expand_observer_options
def correlate_gains(
    backbone: Model,
    corpus: Corpus | str,
    attention: Any,
    references: Any = ("tuning", "gradient"),
    *,
    layers: Layer | None = None,
    categories: str | Sequence[str] | None = None,
    **observer_options: Any,
) -> xr.DataArray:
    """Correlate fitted gains with the f of other sources, over channels.

    Args:
        backbone: A `Backbone`, or a name that `load_backbone` takes.
        corpus: A `Corpus`, or a name or path that `load_corpus` takes.
        attention: One or more mechanisms, such as modules.
        references: The sources to compare them with; by default `tuning` and `gradient`.
        layers: Depths or names; by default all.
        categories: The categories to include. By default, all.
        **observer_options: As for `Observer`.

    Returns:
        (attention, reference, layer, category) correlations, which are NaN where a fit kept the identity.
    """
    observer = Observer(backbone, corpus, attention, **observer_options)
    gains, tunings = (
        [compute_observer_tuning(observer.using(source), layers, categories) for source in as_list(sources)]
        for sources in (attention, references)
    )
    rows = [xr.concat([correlate_tuning(gain, tuning) for tuning in tunings], "reference") for gain in gains]
    correlations = xr.concat(rows, "attention").assign_coords(
        attention=[gain.attrs["source"] for gain in gains],
        reference=[tuning.attrs["source"] for tuning in tunings],
    )
    return correlations.assign_attrs(tunings[0].attrs, question=observer.paradigm.question)


@_expand_observer_options
def measure_responses(
    backbone: Model,
    corpus: Corpus | str,
    *,
    split: str = "fit",
    attention: Any = "tuning",
    layer: Layer | None = None,
    beta: float = 0.5,
    cue: str | None = None,
    **observer_options: Any,
) -> xr.Dataset:
    """Record each feature map's mean for each clean item of a split. For other trials, use `record`.

    Args:
        backbone: A `Backbone`, or a name that `load_backbone` takes.
        corpus: A `Corpus`, or a name or path that `load_corpus` takes.
        split: `fit` (the default) or `test`.
        attention: A mechanism or its name; `tuning` by default.
        layer: The attended layer, or several at once. By default there is no attention.
        beta: The strength of attention; 0.5 by default.
        cue: The cued category. By default each item is cued with its own category.
        **observer_options: As for `Observer`.

    Returns:
        One (item, channel) variable per layer.
    """
    if split not in ("fit", "test"):
        raise make_unknown_choice_error("split", split, ("fit", "test"))
    observer = Observer(backbone, corpus, attention, **observer_options)
    trials = observer.clean_fit
    if split == "test":
        trials = build_clean_trials(trials.materials, observer.clean_test(), observer.seed)
    if cue is not None:
        trials = trials.with_cues(observer.corpus.find_category(str(cue)))
    responses = measure_trial_responses(observer, trials, layer, beta)
    if layer is None:
        return responses
    attended_layer = "+".join(site.name for site in observer.backbone.site_set(layer))
    return responses.assign_attrs(attention=observer.mechanism.name, attended_layer=attended_layer, beta=beta)


def measure_trial_responses(
    observer: Observer, trials: Trials, layer: Layer | None = None, beta: float = 0.0
) -> xr.Dataset:
    """Return each layer's (item, channel) mean responses to single-item `trials`, attending at `layer`."""
    arrays = observer.measure(trials, observer.backbone.sites, None, layer, beta)
    coords = {"item": trials.labels("id")[:, 0], "category": ("item", trials.labels("category")[:, 0])}
    return _build_dataset(observer, "item", arrays).assign_coords(coords)


def compute_observer_tuning(observer: Observer, layers: Any = None, categories: Any = None) -> xr.Dataset:
    """Return the mechanism's f as a (category, channel) variable per layer. By default, all of each."""
    corpus, layers = observer.corpus, as_unique_tuple(layers)
    if layers in ((), ("all",)):
        layers = [site.name for site in observer.backbone.sites]
    cues = corpus.find_categories(categories)
    patterns: dict[Site, list[np.ndarray]] = {}
    for cue, layer in product(cues, layers):
        for site, pattern in compute_patterns(observer, cue, layer).items():
            patterns.setdefault(site, []).append(pattern.reshape(len(pattern), -1).squeeze(1).numpy())
    if any(len(rows) > len(cues) for rows in patterns.values()):
        raise InputError(f"layers must not overlap; got {', '.join(map(str, layers))}")
    arrays = {site.point: np.stack(rows) for site, rows in patterns.items()}
    tuning = _build_dataset(observer, "category", arrays, observer.mechanism.sources[0].axes)
    for site in patterns:
        tuning.variables[site.name].attrs["mean_activity"] = observer.mean_activity(site)
    tuning = tuning.assign_coords(category=cues, label=("category", [corpus.label(cue) for cue in cues]))
    return tuning.assign_attrs(source=observer.mechanism.name)


def _build_dataset(observer: Observer, row_dim: str, arrays: Arrays, axis: str | None = None) -> xr.Dataset:
    """Return a dataset with a layer per entry of `arrays`: (`row_dim`, channel[, `axis`]) by site point."""
    layers, backbone = {}, observer.backbone
    for depth, site in enumerate(backbone.sites, 1):
        if (values := arrays.get(site.point)) is not None:
            dims = (row_dim, f"{site.name}_channel", f"{site.name}_{axis}")
            layers[site.name] = (dims[: values.ndim], values, {"depth": depth})
    attrs = {
        "model": backbone.name,
        "preprocessing": repr(backbone.frontend),
        "data": observer.corpus.name,
        "builtin": int(observer.corpus.builtin),
        "precision": observer.network.precision,
        "weights_digest": observer.weights_hash,
        "fingerprint": backbone.fingerprint(),
        "experiment": observer.experiment_hash,
    }
    return LayerDataset(layers, attrs=attrs)
