"""The options of `bioattn sweep`."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bioattn._core.components import is_built_in
from bioattn._core.errors import InputError, format_option, make_unknown_choice_error
from bioattn._core.plugins import is_reference
from bioattn._core.presets import DEFAULT_CUE_CLIPS, MAX_CUE_CLIPS, PRESETS
from bioattn._core.registry import CONTROLS, DISPLAYS, RULES, SOURCES, TASKS
from bioattn._core.validation import read_list
from bioattn.attention.mechanisms.name_parser import ComponentRegistry
from bioattn.experiments.config.common import TuningOptions, resolve_data
from bioattn.experiments.config.fields import MAX_COUNT, MultiValue, get_option_specs, option
from bioattn.experiments.config.object_state import parse_literals
from bioattn.experiments.config.toml import resolve_path
from bioattn.nn.registry import MODULES
from bioattn.paradigms.audio_displays import BUILTIN_MASKERS, Mixture
from bioattn.paradigms.conditions import RestoredDisplay, choose_display
from bioattn.paradigms.display import Display
from bioattn.paradigms.image_displays import Array

if TYPE_CHECKING:
    from bioattn.corpora import Corpus

MAX_TRIALS = 1_000_000


def _make_factor_option(display_class: Any, factor: str, metavar: str | None = None) -> Any:
    """Declare an option that lists values of the field `factor` of `display_class`, within its limits."""
    metadata = next(field.metadata for field in fields(display_class) if field.name == factor)
    minimum, maximum = metadata["limits"] or (0, 0)
    return option((), metavar, factor=factor, minimum=minimum, maximum=maximum, choices=metadata["choices"])


def resolve_masker(masker: str, base: Path = Path()) -> str:
    """Make a `masker` directory absolute against the directory `base`. A built-in name is unchanged."""
    return masker if masker in BUILTIN_MASKERS else resolve_path(masker, base)


def check_component_names(kind: str, values: Iterable[object], builtin_names: Collection[str]) -> None:
    """Raise an InputError, naming `kind` ("task"), for a string neither built in nor `module:name`."""
    for value in values:
        if isinstance(value, str) and value not in builtin_names and not is_reference(value):
            raise make_unknown_choice_error(kind, value, [*builtin_names, "module:name"])


class MechanismOptions(TuningOptions):
    """The options that sweeps and signatures share: mechanisms, layers, β values and trial counts."""

    attention: MultiValue[Any] = option(("tuning",), "NAME", help_names=[SOURCES, RULES, CONTROLS, MODULES])
    """Mechanisms: `source[-freq|-time][-rule][:control]`, two sources joined by +, or `module[:control]`; in
    Python also a Mechanism. Sources: {}. Rules: {}. Controls: {}. Modules: {}."""
    sources: MultiValue[Any] = option((), "NAME=MODULE:FUNCTION")
    """Your own sources of f, each a function of responses and categories or a Source. In Python, a dict by
    name."""
    modules: MultiValue[Any] = option((), "NAME=MODULE:CLASS")
    """Your own attention modules, each constructed from a number of channels. In Python, a dict by name."""
    rules: MultiValue[Any] = option((), "NAME=MODULE:CLASS")
    """Your own rules, each a Rule. In Python, a dict by name."""
    controls: MultiValue[Any] = option((), "NAME=MODULE:CLASS")
    """Your own controls, each a Control. In Python, a dict by name."""
    layers: MultiValue[str] = option(("all",), "L", max_count=MAX_COUNT)
    """Depths from 1, or names. all is each layer in turn, together is all at once, and 10+13 is those two at
    once. middle is the layer halfway, and late the one a sixth from the end. 'area#*' is every call of a
    module."""
    betas: MultiValue[float] = option((), "B", minimum=-1e4, maximum=1e4, max_count=10_000)
    """Strengths of attention; 0 is always added. By default, the preset's grid, which is extended if the best
    β lies at one of its ends."""
    categories: MultiValue[str] = option((), "C")
    """The cued categories, by name, part of a name or ImageNet's English name. All categories still serve as
    distractors. By default, as many as the preset allows."""
    trials: int | None = option(None, "N", minimum=4, maximum=MAX_TRIALS)
    """Test trials per cued category, task and condition. By default, the preset's."""
    preset: str = option("quick", choices=PRESETS)
    """The default trial counts and β grids. Other options override it."""
    fit_trials: int | None = option(None, "N", minimum=16, maximum=MAX_TRIALS)
    """Cluttered trials per category, for gradients and all other fits. By default, the preset's."""
    object_state: MultiValue[Any] = option((), has_flag=False)
    """The attributes of an earlier run's Python objects, from its config.toml. A display's fields are
    restored, and any other object that has lost its state is rejected. In Python, {{}} ignores them."""

    def finalize(self) -> None:
        """Validate `object_state`, and add a mechanism for each user's component that `attention` omits."""
        super().finalize()
        # Options that may hold a mapping, not a tuple, are accessed through `vars` for the type checker.
        states = vars(self)["object_state"] = vars(self)["object_state"] or {}
        if not isinstance(states, Mapping) or not all(isinstance(item, Mapping) for item in states.values()):
            raise InputError("object_state must have a table for each object, as bioattn writes it")
        self.attention = (*self.attention, *self.registry.find_unused_names(list(self.attention)))

    @property
    def registry(self) -> ComponentRegistry:
        """The built-in and the user's sources, modules, rules and controls."""
        return ComponentRegistry.build(self.sources, self.modules, self.rules, self.controls)


class SweepOptions(MechanismOptions):
    """Score detection and readout in clutter, with attention at each layer."""

    task: MultiValue[Any] = option((), "NAME", help_names=[TASKS])
    """The tasks: {}, or your own as module:name or, in Python, as a Task. By default, both built-in tasks, or
    only detection if there is no label or position to report."""
    display: Any = option(None, "NAME", help_names=[DISPLAYS])
    """How items are composed into a stimulus: {}, or your own as module:name or, in Python, as a Display. By
    default, merged for detection in photographs, mixture for sounds, and otherwise array."""
    seeds: MultiValue[int] = option((), "N", max_count=MAX_COUNT)
    """Train and fit once per seed; intervals include the seeds that change a score. By default, only the seed
    of the split."""
    set_sizes: MultiValue[int] = _make_factor_option(Array, "set_size", "N")
    """For vision: the number of items in an array, all at one size in a run. By default, 4, or 2 gratings."""
    levels: MultiValue[float] = _make_factor_option(Mixture, "level", "DB")
    """For audio: the target's level relative to each distractor's. By default, 0 dB."""
    distractors: MultiValue[int] = _make_factor_option(Mixture, "distractors", "N")
    """For audio: the number of distractor voices. By default, 1."""
    sex: MultiValue[str] = _make_factor_option(Mixture, "sex")
    """For audio: the distractors' sex, relative to the target's. By default, any."""
    onsets: MultiValue[float] = _make_factor_option(Mixture, "onset", "S")
    """For audio: the distractors' delay in seconds. By default, each sound starts at a random time."""
    maskers: MultiValue[str] = option((), "M", factor="masker", resolver=resolve_masker)
    """For audio: what competes with the cued voice: voice, noise (speech-shaped), babble, or a directory of
    sounds. With the last three, a level is the signal-to-noise ratio. By default, voice."""
    fit_in: MultiValue[str] = option((), "FACTOR")
    """Fit mechanisms separately in each condition of these factors, such as masker. By default, they are
    fitted once, in the standard condition."""
    factors: MultiValue[Any] = option((), "NAME=VALUE,VALUE")
    """One or more values of any field of the display, as conditions: contrast=0.2,0.5. In Python, a dict of
    lists."""
    stimuli: str | os.PathLike[str] | None = option(None, "TABLE", resolver=resolve_path)
    """A table of prerendered stimuli with their cues and answers, to use as the test trials. Tuning and
    readouts are still fitted on the data. By default, trials are drawn from the data."""
    conditions: MultiValue[str] = option((), "COLUMN")
    """The columns of the stimulus table whose values are conditions. By default, none."""
    train_together: bool = False
    """For audio: train the network with its learned or cue gains. The baseline is trained with no cue."""
    train_data: MultiValue[Any] = option((), "NAME|PATH", resolver=resolve_data)
    """Train together on these corpora, so that the tested speakers are new. By default, on the data."""
    hold_out: int | None = option(None, "N", minimum=3)
    """Test on this many of the data's speakers, drawn by the seed, and train together on the others. By
    default, none are held out."""
    train_steps: int | None = option(None, "N", minimum=10, maximum=10_000_000)
    """Steps of training together, each of 12 mixtures. By default, 1,000, or 8,000 for new speakers."""
    cue_clips: int = option(DEFAULT_CUE_CLIPS, "N", minimum=1, maximum=MAX_CUE_CLIPS)
    """The number of clean clips of the voice that a cue mechanism receives in each trial."""
    refit: bool = False
    """Also score a readout that is refitted on clutter, as a ceiling."""
    slurm: int | None = option(None, "JOBS", minimum=1, maximum=10_000)
    """Run as a SLURM array of this many jobs. By default, on this machine."""
    slurm_options: MultiValue[str] = option((), "NAME=VALUE")
    """Options for sbatch, such as gres=gpu:1."""

    def finalize(self) -> None:
        """Validate the options as far as possible without running the user's code."""
        super().finalize()
        check_component_names("task", self.task, TASKS)
        check_component_names("display", [self.display], DISPLAYS)
        vars(self)["factors"] = _parse_factors(vars(self)["factors"])
        if self.display is None or self.display in list(DISPLAYS):
            choose_display(self.display, [], self.modality, self.factor_values)  # raises on a mismatch
        saved_fields = {  # restored into a display that is given by its name or class
            label.removeprefix("display "): parse_literals(state)
            for label, state in vars(self)["object_state"].items()
            if label.startswith("display ")
        }
        if saved_fields and isinstance(self.display, str | type):
            self.display = RestoredDisplay(self.display, saved_fields)
        self._check_combinations()

    def _check_combinations(self) -> None:
        """Raise an InputError for an option that requires another, or conflicts with another."""
        if invalid := [text for text in self.slurm_options if "=" not in text]:
            raise InputError(f"{format_option('slurm_options')} takes name=value; got {invalid[0]!r}")
        if self.slurm_options and not self.slurm:
            raise InputError(f"{format_option('slurm_options')} needs {format_option('slurm')}")
        stimuli, train_together = format_option("stimuli"), format_option("train_together", True)
        if self.conditions and not self.stimuli:
            remedy = f"for a display's conditions, use {format_option('factors')}"
            raise InputError(f"{format_option('conditions')} names columns of a table of {stimuli}; {remedy}")
        if self.stimuli and (self.trials or self.factor_values or len(self.task) > 1):
            raise InputError(f"the table of {stimuli} decides the trials and conditions, and serves one task")
        if self.train_together and self.modality != "audio":
            raise InputError(f"{train_together} is for audio; got {self.modality} data")
        for name in ("train_data", "hold_out", "train_steps"):
            if getattr(self, name) and not self.train_together:
                raise InputError(f"{format_option(name)} needs {train_together}")
        for name in ("refit", "fit_trials", "fit_in"):
            if getattr(self, name) and self.train_together:
                raise InputError(f"{format_option(name)} cannot be combined with {train_together}")

    def as_json(self) -> dict[str, Any]:
        """Return the recorded options, with a display by its name wherever `object_state` has its fields."""
        options, display = copy.copy(self), self.display
        if isinstance(display, RestoredDisplay):
            options.display = display.display
        elif isinstance(display, Display) and is_built_in(display) and display.name in DISPLAYS:
            has_state = f"display {display.name}" in vars(self)["object_state"] or not fields(display)
            options.display = display.name if has_state else display
        values = MechanismOptions.as_json(options)
        if "masker" in values["factors"] and values["display"] in (None, Mixture.name):
            values["factors"]["masker"] = [resolve_masker(str(name)) for name in values["factors"]["masker"]]
        return values

    @property
    def factor_values(self) -> dict[str, list[Any]]:
        """The values of each varied factor, from `factors` and from dedicated options such as `levels`."""
        specs = (spec for spec in get_option_specs(type(self)).values() if spec.factor)
        dedicated = {spec.factor: list(values) for spec in specs if (values := getattr(self, spec.name))}
        if duplicates := dedicated.keys() & vars(self)["factors"].keys():
            raise InputError(f"the factor {min(duplicates)} is given twice")
        return dedicated | vars(self)["factors"]

    def load_corpus(self, only: list[str] | None = None) -> "Corpus":
        """Load the categories in `only`, or all. The paper preset loads its 20 if a directory has them."""
        from bioattn.corpora import PAPER_CATEGORIES

        if self.preset == "paper" and isinstance(self.data, str | os.PathLike):
            roots = [Path(self.data, split).expanduser() for split in ("", "train", "val")]
            if any(all((root / wnid).is_dir() for wnid in PAPER_CATEGORIES) for root in roots):
                only = list(PAPER_CATEGORIES)
        return super().load_corpus(only)


def _parse_factors(factors: Mapping[str, Any] | Iterable[Any]) -> dict[str, list[Any]]:
    """Convert a mapping, or `name=value,value` strings, to a list of values for each factor."""
    if not isinstance(factors, Mapping):
        entries, factors = factors, dict[str, list[str]]()
        for entry in entries:
            name, _, values = str(entry).partition("=")
            if not (name and values):
                formats = "name=value,value or, in Python, {name: [value, value]}"
                raise InputError(f"{format_option('factors')} takes {formats}; got {entry!r}")
            factors[name] = [value.strip() for value in values.split(",")]
    return {name: read_list(f"the factor {name}", values) for name, values in factors.items()}
