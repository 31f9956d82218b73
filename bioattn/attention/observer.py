"""The observer: a network, a corpus, a task and an attention mechanism, with everything fitted for them."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bioattn._core.cache import Arrays, load_or_compute
from bioattn._core.cache_keys import build_cache_key, build_portable_key, hash_values
from bioattn._core.components import is_built_in
from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn._core.logging import make_progress_bar
from bioattn._core.presets import DEFAULT_CUE_CLIPS
from bioattn._core.validation import as_list, validate_integer
from bioattn.attention.mechanisms.code_inspector import CodeInspector, render_sample
from bioattn.attention.mechanisms.fitting import FitTrials
from bioattn.attention.mechanisms.mechanism import check_mechanism, resolve_mechanism
from bioattn.attention.mechanisms.name_parser import ComponentRegistry, UserComponents
from bioattn.attention.mechanisms.preparation import Attention, prepare_attention
from bioattn.attention.mechanisms.rules import get_rule_point
from bioattn.attention.memo import CueKey, ObserverMemo
from bioattn.corpora import Corpus, load_corpus
from bioattn.models.backbone import Backbone
from bioattn.models.engine.executor_selection import get_executor
from bioattn.models.engine.recorder import ActivationCache, Recorder
from bioattn.models.leakage import check_training_leakage
from bioattn.models.loading import Model, load_backbone
from bioattn.models.model_hash import ModelHash
from bioattn.models.sites import Site
from bioattn.paradigms.item_sampler import HALF_CYCLES, Split
from bioattn.paradigms.paradigm import Paradigm, resolve_conditions
from bioattn.paradigms.readouts import Readout, fit_logistic_readout
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import Trials, build_clean_trials, concatenate_trials

POSITION_ITEM_COUNT = 200
"""The approximate maximum number of single objects on which a readout of positions is fitted."""

Layer = int | str | Sequence[int | str]
Chunk = tuple[np.ndarray, Sequence[Any]]


class Observer:
    """A network with a task and an attention mechanism, set up as in a sweep.

    Tuning values, readouts and gains are fitted on the corpus's fit split on first use, and cached. Pass the
    observer to `record`, `attend` or `explore`. It holds a copy of the network, so create a new one after
    changing the model.

    Args:
        backbone: A `Backbone`, or a name that `load_backbone` takes.
        corpus: A `Corpus`, or a name or path that `load_corpus` takes.
        attention: A mechanism or name; `tuning` by default. Of a list, the first is active (see `using`).
        task: `detection` (the default), `readout` or a `Task`.
        display: `merged`, `array`, `mixture` or a `Display`. By default, the one that a sweep would use.
        layers: The layers to be attended; all by default. Only a rule that acts before a rectifier needs it.
        sources: Your own sources, by the names that `attention` uses for them.
        modules: Your own modules, by name.
        rules: Your own rules, by name.
        controls: Your own controls, by name.
        seed: The seed for trials and fits; 0 by default.
        fit_items: Clean items per category for tuning and readouts; by default 35 pictures or 150 clips.
        fit_trials: Cluttered trials per category for fitted mechanisms; by default 64, or 1,024 for audio.
        cue_clips: The number of clean clips that present the cue to a `cue` mechanism; 3 by default.
        device: `cpu`, `cuda`, `cuda:1` or `mps`; by default the best available.
        precision: `float32`, or `auto` (the default): bfloat16 where that is faster and accurate enough.

    Examples:
        >>> voices = load_corpus("voices")
        >>> observer = Observer(load_backbone("audio-cnn", voices, untrained=True), voices, fit_items=4)
        >>> observer.responses("conv6").shape
        (32, 128)
    """

    def __init__(
        self,
        backbone: Model,
        corpus: Corpus | str,
        attention: Any = "tuning",
        *,
        task: Any = "detection",
        display: Any = None,
        layers: Layer | None = None,
        sources: UserComponents = None,
        modules: UserComponents = None,
        rules: UserComponents = None,
        controls: UserComponents = None,
        seed: int = 0,
        fit_items: int | None = None,
        fit_trials: int | None = None,
        cue_clips: int = DEFAULT_CUE_CLIPS,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        self._registry = ComponentRegistry.build(sources, modules, rules, controls)
        self.seed = validate_integer("seed", seed, 0)
        mechanisms = [resolve_mechanism(value, self._registry) for value in as_list(attention) or ["tuning"]]
        self.mechanism, self.corpus = mechanisms[0], load_corpus(corpus)
        self.backbone: Backbone = load_backbone(backbone, self.corpus, seed=seed, device=device)
        if not isinstance(task, Paradigm):
            cue_clips = validate_integer("cue_clips", cue_clips, 1)
            renderer = StimulusRenderer(self.corpus, self.backbone.frontend, cue_clip_count=cue_clips)
            task = Paradigm(renderer, task, display)
        self.paradigm: Paradigm = task
        self._display, defaults = display, task.renderer.defaults
        self.fit_trials = validate_integer("fit_trials", fit_trials or defaults.fit_trials, 4)
        fit_items = validate_integer("fit_items", fit_items or defaults.fit_items, 1)
        self.clean_fit = build_clean_trials(task.renderer, self.corpus.fit_items(fit_items), seed)
        """The trials on which tuning is measured. Each shows one fit item alone."""

        attended_sites = self.backbone.find_sites(layers)
        self._points = {get_rule_point(m.rule, site) for m in mechanisms for site in attended_sites}
        self._points |= {site.point for site in self.backbone.sites}
        self._prepare_network(device, precision)
        self.memo = ObserverMemo(self.network.cache_budget_bytes)
        self.activation_cache: ActivationCache | None = None
        """If set, `record` reuses the forward passes up to the attended layer from it."""

    def _prepare_network(self, device: str | None, precision: str) -> None:
        """Set the executor, code inspector and keys. `device` and `precision` are as in `Observer`."""
        backbone, items_key = self.backbone, self.clean_fit.key
        self.weights_hash, backbone_key = backbone.digests()
        sample = render_sample(self.clean_fit, backbone)
        self.model_hash = ModelHash(backbone, sample)
        model_key = hash_values(self.weights_hash, self.model_hash.cache_key)
        stimuli = self.clean_fit[np.linspace(0, len(self.clean_fit) - 1, 4).astype(int)].render()
        self.network = get_executor(backbone, model_key, self._points, stimuli, device, precision)
        self.inspector = CodeInspector(self.network, sample, self._points)
        arithmetic = self.network.arithmetic_settings
        self.cache_key = build_cache_key("observer", model=model_key, arithmetic=arithmetic)
        """Covers the network and the code that computes its outputs from trials."""
        self.experiment_hash = hash_values(self.weights_hash, items_key, precision)
        """Hash of the backbone, the clean fit trials and `precision`. Independent of the device."""
        self.portable_key = build_portable_key(model=backbone_key, items=items_key, precision=precision)
        """Like `experiment_hash`, but also independent of library versions, for saved weights."""

    def __repr__(self) -> str:
        return f"<Observer: {self.mechanism.name} in {self.backbone.name}, for {self.paradigm.question}>"

    def using(self, attention: Any = None, *, task: Any = None) -> "Observer":
        """Copy the observer with another mechanism or task. The two share everything that is fitted.

        Args:
            attention: A mechanism or its name. By default, the current one.
            task: A task or its name; by default the current one. It uses this observer's `display`, if any.

        Returns:
            The copy.
        """
        observer = copy.copy(self)
        if attention is not None:
            observer.mechanism = resolve_mechanism(attention, self._registry)
        if isinstance(task, Paradigm):
            observer.paradigm = task
        elif task is not None:
            observer.paradigm = Paradigm(self.paradigm.renderer, task, self._display)
        return observer

    def trials(
        self,
        count: int,
        cue: str | Sequence[str] | None = None,
        *,
        split: Split = "test",
        condition: Mapping[str, Any] | None = None,
        display: Any = None,
    ) -> Trials:
        """Sample the same trials as a sweep with this seed.

        Args:
            count: Trials per cue. In detection, the second half lack the target.
            cue: A category or a list of them; by default all.
            split: `test` (the default) or `fit`.
            condition: Values of the display's factors, as in `{"set_size": 2}`; by default the standard ones.
            display: Another display or its name. Mechanisms are still fitted in the observer's display.

        Returns:
            Trials for `record`, whose stimuli are rendered on demand.
        """
        if split not in HALF_CYCLES:
            raise make_unknown_choice_error("split", split, HALF_CYCLES)
        if split == "test":
            check_training_leakage(self.backbone.model, self.backbone.name, self.corpus)
        paradigm = self.paradigm
        conditions = paradigm.conditions if display is None else resolve_conditions(self.corpus, display)
        display = conditions.build_display(condition or {})
        cues, count = self.corpus.find_categories(cue), validate_integer("count", count, 1)
        by_cue = [paradigm.sample_trials(split, category, count, self.seed, display) for category in cues]
        return concatenate_trials(by_cue)

    def respond(self, stimuli: Trials | ArrayLike, cue: str | None, layer: Layer, beta: float) -> xr.Dataset:
        """Perform the task on some stimuli. This is shorthand for `record` at the attended layer.

        Args:
            stimuli: As for `record`.
            cue: A category, or None to use the cues that the stimuli carry.
            layer: A depth from 1 or a name; or `together`, `10+13` or a list, for several at once.
            beta: The strength of attention.

        Returns:
            The readout's `score` for each stimulus and choice, and the `activity` at the layer's last site.
        """
        from bioattn.attention.physiology.recording import record  # which imports this module

        name = self.backbone.site_set(layer)[-1].name
        recording = record(self, stimuli, name, attend=layer, beta=beta, cue=cue)
        variables = {"score": recording["score"].variable, "activity": recording[name].variable}
        return xr.Dataset(variables, {"choice": recording["choice"].values}, {"layer": name})

    def responses(self, layer: int | str, axes: str | None = None) -> pd.DataFrame:
        """Return a layer's unattended responses to the clean fit items.

        Args:
            layer: A depth from 1, or a name.
            axes: `freq` or `time`, to keep that axis. By default each map is averaged over all its axes.

        Returns:
            A table with one row per item, indexed by category, and one column per unit.
        """
        site = self.backbone.site(layer)
        if axes and axes not in site.axes:
            raise InputError(f"{site.name} has no axis {axes!r}")
        return pd.DataFrame(self._measure_clean_fit(axes)[site.point], self.clean_fit.cues, copy=True)

    def _measure_clean_fit(self, axes: str | None = None) -> Arrays:
        """Return the memoized result of `measure` for `clean_fit` at every site; `axes` is as there."""
        return self.remember(axes, lambda: self.measure(self.clean_fit, self.backbone.sites, axes))

    def mean_activity(self, site: Site) -> float:
        """Return a site's mean activity μ, which scales the offset of the additive rule.

        Args:
            site: One of the backbone's sites.

        Returns:
            The mean magnitude of the site's responses to the clean fit items.
        """
        responses = self._measure_clean_fit()[site.point]
        return self.remember(site, lambda: float(np.abs(responses).mean(dtype=float)))

    def remember[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Memoize a computation for this observer and for all its copies from `using`.

        Args:
            key: Everything that the result depends on, besides the network, corpus and code of `compute`.
            compute: Computes the result.

        Returns:
            The result of the first call of `compute` with this key.
        """
        return self.memo.values.get_or_compute((key, getattr(compute, "__code__", None)), compute)

    def _clear_memo_if_edited(self) -> None:
        """Discard the memoized results if the user's display or task has changed since its last use."""
        components = filterfalse(is_built_in, (self.paradigm.display, self.paradigm.task))
        hashes = [self.inspector.hash_component(component, component.name) for component in components]
        self.memo.clear_if_edited(self.paradigm, [code.cache_key for code in hashes])

    def clutter(self, cue: str, count: int | None = None) -> Trials:
        """Sample cluttered trials of fit items, on which mechanisms are fitted.

        Args:
            cue: A category.
            count: The number of trials; by default `fit_trials`.

        Returns:
            Trials in the standard condition.
        """
        self._clear_memo_if_edited()
        return self.memo.sample_trials(self.paradigm, "fit", cue, count or self.fit_trials, self.seed)

    def fitting(self, cue: str | None) -> FitTrials:
        """Return the batched trials on which a mechanism is fitted.

        Args:
            cue: A category, or None for all of them, which together get at most ten times `fit_trials`.

        Returns:
            The training and validation batches, with their loss function.
        """
        self._clear_memo_if_edited()
        return self.memo.fit_trials.get_or_compute(CueKey(self.paradigm, cue), lambda: FitTrials(self, cue))

    def readouts(self, cue: str, *, refit: bool = False) -> dict[str, Readout]:
        """Return the task's linear readouts, which are fitted on unattended fit items.

        Args:
            cue: A category.
            refit: Whether to add `score_refit`, a ceiling that is fitted on clutter. False by default.

        Returns:
            A readout for each score variable of a result, by name.
        """
        self._clear_memo_if_edited()
        key = CueKey(self.paradigm, cue)
        readouts = self.remember(key, lambda: self._fit_task_readouts(cue))
        if not refit:
            return readouts
        ceiling = self.remember(key, lambda: self._fit_readout(self.clutter(cue), cue, "features"))
        return readouts | {"score_refit": ceiling}

    def _fit_task_readouts(self, cue: str) -> dict[str, Readout]:
        """Return the readouts for category `cue` by score name: fitted now, or from joint training."""
        task, trials, trained = self.paradigm.task, self.clean_fit, self.backbone.trained
        if trained and (readout := trained.find_readout(self.paradigm, cue)):
            return {"score": readout}
        if task.fitted_on == "clutter":
            trials = self.clutter(cue)
        elif task.fitted_on == "places":
            items = self.corpus.fit_items(math.ceil(POSITION_ITEM_COUNT / len(self.corpus.categories)))
            trials = build_clean_trials(self.paradigm.renderer, items, self.seed, self.paradigm.display)
        return {name: self._fit_readout(trials, cue, output_name) for name, output_name in task.reads.items()}

    def _fit_readout(self, trials: Trials, cue: str, output_name: str) -> Readout:
        """Fit or load a logistic readout of the answers for `cue` from the unattended `output_name`."""
        answers, choices = self.paradigm.encode_answers(trials.with_cues(cue)), self.paradigm.choices
        if len(np.unique(answers)) < 2:
            raise InputError(f"too few fit items for {self.paradigm.question}: they all have the same answer")

        def fit_weights() -> Arrays:
            outputs = self._measure_clean_fit() if trials is self.clean_fit else self.measure(trials)
            return fit_logistic_readout(outputs[output_name], answers, len(choices))

        inputs = {"network": self.cache_key, "trials": trials.key, "output": output_name}
        key = build_cache_key("observer", **inputs, answers=answers, choices=choices)
        return self.remember(
            key, lambda: Readout(output_name, **load_or_compute("readouts", key, fit_weights))
        )

    def clean_test(self) -> pd.DataFrame:
        """Select the items on which clean accuracy is measured.

        Returns:
            A balanced sample of the test rows of `corpus.items`.
        """
        check_training_leakage(self.backbone.model, self.backbone.name, self.corpus)
        max_count = math.ceil(self.paradigm.renderer.defaults.clean_items / len(self.corpus.categories))
        return self.corpus.items[self.corpus.items["split"] == "test"].groupby("category").head(max_count)

    def attention(self, trials: Trials, layer: Layer) -> Attention:
        """Compute the mechanism's modulations for some trials, fitting it first if necessary.

        Args:
            trials: Trials that all have the same cue.
            layer: A depth from 1 or a name; or `together`, `10+13` or a list, for several at once.

        Returns:
            An object with `modulations`, one per site, and a summary of the `fit`.
        """
        self._clear_memo_if_edited()
        sites = self.backbone.site_set(layer)
        if not {get_rule_point(self.mechanism.rule, site) for site in sites} <= self._points:
            raise InputError(
                f"the rule of {self.mechanism.name} acts before the rectifier, where this Observer was not "
                "prepared to attend; make a new one with that mechanism and layer"
            )
        check_mechanism(self.mechanism, self.backbone, sites, self.paradigm, trials)
        return prepare_attention(self, sites, trials)

    def passes(self, trials: Trials, recorder: Recorder, layer: Layer | None) -> Iterator[Chunk]:
        """Split trials into chunks that pass through the network together. An attended chunk has one cue.

        Args:
            trials: The trials to split.
            recorder: The recorder that will run the chunks, which sets their size.
            layer: The attended layer, or None for no attention.

        Yields:
            For each chunk, its indices in `trials`, and its modulation at each attended site.
        """
        if layer is None:
            yield from ((rows, []) for rows in recorder.split_chunks(np.arange(len(trials))))
            return
        observer = copy.copy(self)
        observer.inspector = self.inspector.freeze()
        for cue in dict.fromkeys(trials.cues):
            for rows in recorder.split_chunks(np.flatnonzero(trials.cues == cue)):
                yield rows, observer.attention(trials[rows], layer).modulations

    def measure(
        self,
        trials: Trials,
        sites: Sequence[Site] = (),
        axes: str | None = None,
        layer: Layer | None = None,
        beta: float = 1.0,
    ) -> Arrays:
        """Measure the mean response of each feature map, through the disk cache.

        Args:
            trials: The trials to present.
            sites: The sites to record. By default none, so that only the network's outputs are returned.
            axes: `freq` or `time`, to keep that axis. By default each map is averaged over all its axes.
            layer: The attended layer. By default there is no attention.
            beta: The strength of attention; 1 by default.

        Returns:
            (trial, unit) arrays: `features`, for pictures `map`, and one for each site under its `point`.
        """
        recorder = Recorder(self.network, len(trials), sites, lambda site, x: site.mean(x, axes))
        chunks = list(self.passes(trials, recorder, layer))

        def run_chunks() -> Arrays:
            with make_progress_bar("Measuring responses", len(trials), "item") as bar:
                for rows, modulations in chunks:
                    for name, output in recorder.run(rows, trials[rows].render(), modulations, beta).items():
                        recorder.store(name, rows, output)
                    bar.update(len(rows))
            return recorder.arrays

        attention = [
            [rows, modulation.compute_cache_key([beta]), beta]
            for rows, modulations in chunks
            for modulation in modulations
        ]
        inputs = {"network": self.cache_key, "trials": trials.key, "points": [site.point for site in sites]}
        key = build_cache_key("observer", **inputs, axes=axes, attention=attention)
        return load_or_compute("responses", key, run_chunks)
