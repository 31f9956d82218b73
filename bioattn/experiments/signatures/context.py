"""The context in which a signature runs: an observer that attends at a fixed layer and β."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bioattn._core.components import is_built_in, resolve_component
from bioattn._core.errors import InputError
from bioattn._core.registry import DISPLAYS
from bioattn._core.validation import validate_integer
from bioattn.attention.mechanisms.bias import add_bias, is_bias
from bioattn.attention.mechanisms.mechanism import check_mechanism
from bioattn.attention.observer import Layer, Observer
from bioattn.attention.physiology.attention_context import validate_beta
from bioattn.attention.physiology.recording import record
from bioattn.attention.tuning import tuning_values
from bioattn.experiments.signatures.jackknife import NAN_INTERVAL, Interval, estimate_mean
from bioattn.experiments.signatures.verdicts import DoesNotApply, Value, suppress_verdict
from bioattn.models.engine.recorder import BEFORE_EDIT_SUFFIX, ActivationCache
from bioattn.paradigms.display import Box, Display, NoPlacesError
from bioattn.paradigms.prerendered import build_array_trials
from bioattn.paradigms.trials import Trials, concatenate_trials

FULL_BOX = (0.0, 1.0, 0.0, 1.0)
MEASUREMENT_HALF = 1
"""The half of the test items that signatures are measured on. β is chosen on the other half."""
NO_GROWTH_NOTE = "growth needs two layers after the last attended one; attend at an earlier layer"

LayerArrays = dict[str, np.ndarray]


class Setup:
    """The argument of `Signature.measure`, which samples trials and records from an attending observer.

    No item of its trials was used to fit anything or to choose β.

    Args:
        observer: Holds the network, the corpus and the mechanism.
        layer: The attended layer: a depth or a name; or `together`, `10+13` or a list, for several at once.
        beta: The strength of attention.
        categories: The categories to cue. By default, all.
        targets: The number of target items per category and condition; 8 by default.

    Attributes:
        cues: The cued categories, in the order of the corpus.
        attended: The attended sites.
        layers: The names of the layers that attention can change: the first attended one and all later ones.
        recorded: The same names. If the last layer is attended together with earlier ones, it is listed again
            with the suffix `_before`, for its activity before its own modulation.
        judged: The deepest recorded layer that attention does not modulate directly, where verdicts are
            computed. It is the last of `recorded`, or None if that layer is modulated directly.
        half: The half of the test items that trials are sampled from.
    """

    def __init__(
        self,
        observer: Observer,
        layer: Layer,
        beta: float,
        categories: Sequence[str] | None = None,
        targets: int = 8,
    ) -> None:
        if not isinstance(observer, Observer):
            raise InputError(f"observer must be an Observer; got a {type(observer).__name__}")
        validate_beta(beta)
        self.observer, self.layer, self.beta = copy.copy(observer), layer, beta
        self.observer.activation_cache = observer.activation_cache or ActivationCache()
        corpus, backbone = observer.corpus, observer.backbone
        self.cues = sorted(corpus.find_categories(categories), key=corpus.categories.index)
        self.half = MEASUREMENT_HALF
        self.targets = validate_integer("targets", targets, 1)
        self.attended = backbone.site_set(layer)
        self._attended_names = [site.name for site in self.attended]
        self.layers = [site.name for site in backbone.sites[backbone.depth(self.attended[0]) - 1 :]]
        self.recorded = list(self.layers)
        if self.layers[-1] in self._attended_names[1:] and not observer.mechanism.rule.before_rectifier:
            self.recorded.append(self.layers[-1] + BEFORE_EDIT_SUFFIX)
        self.judged = None if self.recorded[-1] in self._attended_names else self.recorded[-1]

    def copy_with_beta(self, beta: float) -> "Setup":
        """Copy the setup with another strength of attention.

        Args:
            beta: The new strength.

        Returns:
            A setup that shares this one's observer and trials.
        """
        validate_beta(beta)
        setup = copy.copy(self)
        setup.beta = beta
        return setup

    def trials(
        self, display: Any = None, *, times: int = 1, absent: bool = False, pairs: bool = False
    ) -> Trials:
        """Sample test trials for every cue. Displays of the same class get the same targets.

        Args:
            display: A `Display` or its name. By default items are full size, as in `merged` or `mixture`.
            times: Multiplies `targets`, the number of trials per cue; 1 by default.
            absent: Whether to add an equal number of target-absent trials. False by default.
            pairs: Whether the first distractor must also be of a cued category. False by default.

        Returns:
            The trials, ordered by cue.
        """
        if pairs:
            self.need_three_cues()
        display = display or self.observer.paradigm.renderer.clean_display
        display = resolve_component(Display, display, DISPLAYS)
        design = display, times * self.targets, absent, pairs
        if not is_built_in(display):
            return self._sample_trials(*design)
        # Memoized, because every mechanism and layer of a run requests the same trials.
        key = repr(design), self.half, *self.cues, self.observer.seed
        return self.observer.remember(key, lambda: self._sample_trials(*design))

    def _sample_trials(self, display: Display, count: int, absent: bool, pairs: bool) -> Trials:
        """Sample `count` detection trials per cue in `display`. `absent` and `pairs` are as for `trials`."""
        observer, selections = self._get_task_observer("detection"), []
        oversampling = math.ceil(3 * len(observer.corpus.categories) / len(self.cues)) if pairs else 1
        for cue in self.cues:
            candidates = observer.trials(4 * count * oversampling, cue, display=display)
            is_usable = candidates.half == self.half
            if pairs:
                is_usable &= np.isin(candidates.labels("category")[:, 1], self.cues)
            selections.append(candidates[is_usable & candidates.present][:count])
            if absent:
                selections.append(candidates[is_usable & ~candidates.present][:count])
        return concatenate_trials(selections)

    def need_three_cues(self) -> None:
        """Raise `DoesNotApply` if fewer than 3 categories are cued, since leaving one out leaves no pair."""
        if len(self.cues) < 3:
            raise DoesNotApply(f"the signature needs at least 3 cued categories; got {len(self.cues)}")

    def made(self, stimuli: np.ndarray, cue: str, box: Box = FULL_BOX) -> Trials:
        """Build trials from your own stimuli.

        Args:
            stimuli: Images (stimulus, row, column, RGB) from 0 to 255, or sounds (stimulus, sample).
            cue: The cued category.
            box: The region of a spatial cue, as (top, bottom, left, right). By default, the whole stimulus.

        Returns:
            One trial per stimulus.
        """
        cues, boxes = np.full(len(stimuli), cue), np.tile(np.array(box, float), (len(stimuli), 1))
        return build_array_trials(stimuli, self.observer.paradigm.renderer, cues, boxes)

    def responses(self, trials: Trials, *, attended: bool = True, within: Box = FULL_BOX) -> LayerArrays:
        """Record the mean of each feature map, which models a neuron's firing rate.

        Args:
            trials: The trials to present.
            attended: False for no attention. True by default.
            within: The region of each map to average, as for `record`. By default, the whole map.

        Returns:
            A (trial, channel) array for each layer in `recorded`.
        """
        observer = self.observer
        if attended and not is_bias(observer):
            return self._extract_arrays(self._record_attended(observer, trials, self.layers, within))
        key = "unattended", observer.paradigm, trials.key, within
        recording = observer.remember(key, lambda: record(observer, trials, within=within))
        if attended:  # the bias control needs no forward pass of its own
            recording = add_bias(observer, recording, trials.cues, self.layer, self.beta)
        return self._extract_arrays(recording)

    def activity(self, trials: Trials, *, attended: bool = True) -> LayerArrays:
        """Record every unit. This takes much memory, so pass a few trials at a time.

        Args:
            trials: The trials to present.
            attended: False for no attention. True by default.

        Returns:
            A (trial, channel, ...) array for each layer in `recorded`.
        """
        if attended:
            return self._extract_arrays(self._record_attended(self.observer, trials, self.layers, None))
        return self._extract_arrays(record(self.observer, trials, self.layers))

    def scores(self, trials: Trials, task: str, beta: float | None = None) -> pd.DataFrame:
        """Score trials with the observer's readout for a task.

        Args:
            trials: The trials to present.
            task: `detection` or `readout`.
            beta: Overrides the setup's strength; 0 for no attention.

        Returns:
            The scores, with one row per trial and one column per choice. Detection's only one is `present`.
        """
        observer, layers = self._get_task_observer(task), self.layers[-1:]
        beta = self.beta if beta is None else beta
        if beta and not is_bias(observer):
            recording = self.copy_with_beta(beta)._record_attended(observer, trials, layers, FULL_BOX)
        else:
            key = "scores", task, trials.key, tuple(trials.cues)
            recording = observer.remember(key, lambda: record(observer, trials, layers, within=FULL_BOX))
            if beta:
                recording = add_bias(observer, recording, trials.cues, self.layer, beta)
        return pd.DataFrame(recording["score"].values, columns=recording["choice"].values)

    def tuning(self, layer: str) -> pd.DataFrame:
        """Compute a layer's tuning values from the fit items.

        Args:
            layer: One of `recorded`.

        Returns:
            A table with one row per category and one column per channel.
        """
        site_name = self._get_site_name(layer)

        def compute_tuning() -> pd.DataFrame:
            responses = self.observer.responses(site_name)
            return tuning_values(responses, responses.index)

        return self.observer.remember(site_name, compute_tuning)

    def follows_place(self, trials: Trials) -> bool:
        """Test whether the mechanism responds to a spatial cue.

        Args:
            trials: Trials in a display that has places.

        Returns:
            Whether the modulation changes when the cue moves from the target to a distractor.
        """
        cache_keys = []
        for trial in (trials[0], trials[0].with_cues(trials.cue, item=1)):
            self._check_applicable(self.observer, trial)
            modulations = self.observer.attention(trial, self.layer).modulations
            cache_keys.append([modulation.compute_cache_key([self.beta]) for modulation in modulations])
        return cache_keys[0] != cache_keys[1]

    def by_layer(
        self,
        measure: str,
        estimate: Callable[[str], Interval],
        expected: tuple[float, float],
        *,
        size: tuple[float, float] | None = None,
        withheld: Mapping[str, str] | None = None,
    ) -> Iterator[Value]:
        """Estimate a measure at each recorded layer. It decides at `judged`; attended layers get no verdict.

        Args:
            measure: The name of the measure.
            estimate: Takes the name of a layer, and returns the estimate there.
            expected: As for `Value`.
            size: As for `Value`, at `judged` only. By default the size is not judged.
            withheld: Maps each layer whose verdict is withheld to the reason. By default there is none.

        Yields:
            One value per layer in `recorded`.
        """
        for layer in self.recorded:
            direction, decides = None if layer in self._attended_names else expected, layer == self.judged
            value = Value(measure, estimate(layer), direction, layer, decides, size if decides else None)
            yield suppress_verdict(value, (withheld or {}).get(layer, ""))

    def measure_growth(
        self,
        measure: str,
        by_layer: Mapping[str, np.ndarray],
        over: Sequence[np.ndarray],
        expected: tuple[float, float],
        withheld: Mapping[str, str] | None = None,
    ) -> Iterator[Value]:
        """Estimate how much a measure grows from the first layer after every attended one to `judged`.

        An attended layer's value is set by the mechanism, and gains at several layers compound, so growth
        from or across an attended layer would hold or fail by construction.

        Args:
            measure: The name of the growth.
            by_layer: A (trial,) array for each layer in `recorded`.
            over: As for `jackknife`.
            expected: As for `Value`.
            withheld: As for `by_layer`. A reason at the first layer withholds the verdict.

        Yields:
            One deciding value, unless `judged` is None.
        """
        if self.judged is None:
            return
        later_layers = self.layers[self.layers.index(self._attended_names[-1]) + 1 :]
        if len(later_layers) < 2:
            growth, reason = NAN_INTERVAL, NO_GROWTH_NOTE
        else:
            growth = estimate_mean(by_layer[self.judged] - by_layer[later_layers[0]], over)
            reason = (withheld or {}).get(later_layers[0], "")
        yield suppress_verdict(Value(measure, growth, expected, self.judged, decides=True), reason)

    def _get_task_observer(self, task: str) -> Observer:
        """Return an observer for the named `task`: the setup's own, with its fits, if it has that task."""
        observer = self.observer
        if observer.paradigm.name == task:
            return observer
        paradigm = observer.remember((observer.paradigm, task), lambda: observer.using(task=task).paradigm)
        return observer.using(task=paradigm)

    def _check_applicable(self, observer: Observer, trials: Trials) -> None:
        """Raise `DoesNotApply` if the mechanism of `observer` rejects the attended sites or `trials`."""
        try:
            check_mechanism(observer.mechanism, observer.backbone, self.attended, observer.paradigm, trials)
        except NoPlacesError as error:  # its remedy is another display, which the signature does not allow
            raise DoesNotApply(f"the display {trials.display.name} has no places to attend") from error
        except InputError as error:
            raise DoesNotApply(str(error)) from error

    def _record_attended(
        self, observer: Observer, trials: Trials, layers: list[str], within: Box | None
    ) -> xr.Dataset:
        """Record `layers` with attention, averaged over any region `within`, or raise `DoesNotApply`."""
        self._check_applicable(observer, trials)
        options: dict[str, Any] = {"within": within, "before_attention": self.recorded != self.layers}
        return record(observer, trials, layers, attend=self.layer, beta=self.beta, **options)

    def _extract_arrays(self, recording: xr.Dataset) -> LayerArrays:
        """Return an array per `recorded` layer. Without attention, a `_before` layer equals the layer."""
        names = [layer if layer in recording else self._get_site_name(layer) for layer in self.recorded]
        return dict(zip(self.recorded, (recording.variables[name].values for name in names), strict=True))

    def _get_site_name(self, layer: str) -> str:
        """Return the name of a recorded layer without the suffix `_before`."""
        return layer if layer in self.layers else layer.removesuffix(BEFORE_EDIT_SUFFIX)
