"""Generate the methods section of a paper from the attributes, options and coordinates of a result."""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bioattn._core.plugins import is_reference
from bioattn._core.presets import MODALITIES
from bioattn._core.registry import TASKS
from bioattn._core.validation import as_list
from bioattn.analysis.conditions import get_factor_labels, get_trial_conditions, list_varied_factors
from bioattn.analysis.results import Result, is_yes_no, read_run_config, split_tasks
from bioattn.analysis.schema import BETA_COLUMNS, UNTRAINED_PREFIX, Training
from bioattn.analysis.seeds import count_distinct_seeds
from bioattn.analysis.summary import describe_betas, summarize
from bioattn.experiments.config.toml import OBJECT_MARKER
from bioattn.nn.registry import MODULES
from bioattn.paradigms.audio_displays import BABBLE_VOICE_COUNT, BUILTIN_MASKERS

PLACEHOLDER = "**[describe your own]**"  # marks a component or data set that only the user can describe
_LIBRARIES = {"bioattn": "bioattn", "torch": "PyTorch", "transformers": "transformers"}
DESCRIPTIONS = tomllib.loads(files(__package__).joinpath("components.toml").read_text("utf-8"))
REFERENCES = tomllib.loads(files(__package__).joinpath("references.toml").read_text("utf-8"))


class _Bibliography:
    """The entries of `REFERENCES` that a text has cited so far."""

    def __init__(self) -> None:
        self._entries: dict[str, dict[str, Any]] = {}

    def add_citation(self, name: str) -> str:
        """Record the references for component, corpus or model `name`; return " (Warden, 2018)" or ""."""
        entries = {
            citation: entry
            for citation, entry in REFERENCES.items()
            if any(name.startswith(key) if "/" in key else name == key for key in entry["for"])
        }
        self._entries |= entries
        return f" ({'; '.join(entries)})" if entries else ""

    def to_markdown(self) -> str:
        """Return the cited entries as a sorted Markdown list."""
        entries = sorted(self._entries.items())
        lines = ([citation, entry["title"], entry.get("source")] for citation, entry in entries)
        return "\n".join(f"- {'. '.join(filter(None, fields))}." for fields in lines)


def describe_methods(result: Result) -> str:
    """Draft the methods of a sweep, with its numbers and its citations. Check it before you publish it.

    Args:
        result: A sweep's result, or one task of it.

    Returns:
        Markdown: the methods, a table of each mechanism's largest gain, any caveats, and the references.
        Whatever only you can describe is marked in bold.

    Examples:
        >>> import bioattn
        >>> small = {"untrained": True, "fit_items": 20, "trials": 8, "quiet": True}
        >>> text = describe_methods(bioattn.run_sweep("audio", task="detection", layers=6, **small))
        >>> "64 test trials" in text
        True
    """
    tasks, bibliography = list(split_tasks(result).values()), _Bibliography()
    sentences = [*_describe_network(tasks[0], bibliography), *_describe_data(tasks[0], bibliography)]
    sentences += [sentence for task in tasks for sentence in _describe_task(task)]
    sentences += [*_describe_attention(tasks[0], bibliography), *_describe_statistics(tasks)]
    versions, precision = json.loads(tasks[0].attrs["versions"]), tasks[0].attrs["precision"]
    libraries = [f"{name} {versions[package]}" for package, name in _LIBRARIES.items() if package in versions]
    sentences.append(f"The experiment was run with {_join_values(libraries, 'and')}, in {precision}.")
    notes = dict.fromkeys(line for task in tasks for line in task.attrs.get("notes", "").splitlines())
    sections = {
        "# Methods": " ".join(sentences),
        "## Largest gain of each mechanism": "\n\n".join(map(_format_largest_gains, tasks)),
        "## Caveats": "\n".join(f"- {_escape_markdown(note)}" for note in notes),
        "## References": bibliography.to_markdown(),
    }
    return "\n".join(f"{heading}\n\n{body}\n" for heading, body in sections.items() if body)


def _describe_network(task: xr.Dataset, bibliography: _Bibliography) -> Iterator[str]:
    """Yield sentences on the network and its training."""
    attrs, config = task.attrs, read_run_config(task)
    name = attrs["model"].removeprefix(UNTRAINED_PREFIX)
    label, has_other_speakers = _escape_markdown(name), attrs["training"] == Training.JOINT_OTHER_SPEAKERS
    if _is_user_defined(config.get("model")):
        yield f"The network was {label} {PLACEHOLDER}."
    elif name.startswith("audio-cnn"):
        yield f"The network, {label}, had six convolutional layers and heard log-mel spectrograms."
        if not config.get("untrained"):
            clips = "other speakers' clips" if has_other_speakers else "the fit clips"
            # Results that lack the option `window` predate training in noise.
            is_noisy = name == "audio-cnn" and "window" in config
            background = "most of them in synthetic noise" if is_noisy else "in silence"
            yield f"It was trained to name the labels of {clips}, one at a time, {background}."
    else:
        citation = bibliography.add_citation(str(config.get("model", name)).partition("@")[0])
        yield f"The network was {label}{citation or f' {PLACEHOLDER}'}."
    if revision := attrs.get("model_revision"):
        yield f"It was loaded at revision {_escape_markdown(revision)}."
    if config.get("untrained"):
        yield "As a control, it was given random weights."
    if attrs["training"] == Training.FROZEN:
        if attrs.get("carries_gains"):
            yield "It had been trained on two-voice mixtures together with a set of gains and its readouts."
            if attrs.get("baseline_has_no_cue"):
                yield "The baseline of those gains was a copy, trained on the same mixtures with no cue."
            yield "Any other mechanism, and its baseline, ran with those gains off."
        yield "Its weights were frozen."
    else:
        yield "A copy was trained on two-voice mixtures together with each set of gains and the readouts."
        yield "The baseline was a copy that was trained on the same mixtures with no cue."
    if has_other_speakers:
        yield "No clip of a tested speaker was used in that training."
    if config.get("hold_out"):
        yield f"{config['hold_out']} speakers were drawn at random and held out for the test."


def _is_user_defined(option: object) -> bool:
    """Return whether `option`, a run's config value, has a Python object or a `module:name` reference."""
    return any(OBJECT_MARKER in str(value) or is_reference(value) for value in as_list(option))


def _is_builtin(task: xr.Dataset, option: str, builtin_names: Iterable[str]) -> bool:
    """Return whether `task`'s `option` ("task" or "display") is in `builtin_names` and not a user's class."""
    name, values = task.attrs[option], as_list(read_run_config(task).get(option))
    may_be_user_defined = task.attrs.get("own_code") and name not in values and _is_user_defined(values)
    return name in builtin_names and not may_be_user_defined


def _describe_data(task: xr.Dataset, bibliography: _Bibliography) -> Iterator[str]:
    """Yield sentences on the corpus, its split, and what was fitted on it."""
    attrs, label = task.attrs, _escape_markdown(task.attrs["data"])
    if attrs.get("builtin"):
        corpus = f"bioattn's built-in synthetic {label}"
    else:
        citation = bibliography.add_citation(attrs["data"].casefold())
        corpus = f"the data set *{label}*{citation or f' {PLACEHOLDER}'}"
    if "stimulus" in task:
        yield f"Everything was fitted on the fit items of {corpus}."
    else:
        yield f"The items were taken from {corpus}."
        yield "They were split into fit and test items before any stimulus was made."
    if attrs["training"] == Training.FROZEN:
        count = read_run_config(task).get("fit_items") or MODALITIES[attrs["modality"]].fit_items
        yield f"Unattended responses were measured on up to {count} fit items a category."
        readouts = "Any other linear readouts" if attrs.get("carries_gains") else "Linear readouts"
        yield f"{readouts} were fitted on fit items, with no attention."


def _describe_task(task: xr.Dataset) -> Iterator[str]:
    """Yield sentences on a task's trials, conditions and accuracy on clean items."""
    attrs, is_trial = task.attrs, task["half"].values >= 0
    is_builtin_display = "stimulus" not in task and _is_builtin(task, "display", DESCRIPTIONS["displays"])
    if is_builtin_display:
        display = DESCRIPTIONS["displays"][attrs["display"]]
    elif "stimulus" in task:
        display = f"a ready-made stimulus {PLACEHOLDER}"
    else:
        display = f"the display *{_escape_markdown(attrs['display'])}* {PLACEHOLDER}"
    answer = "yes or no" if is_yes_no(task) else f"one of {task.sizes['choice']} choices"
    clean_items = "test items alone"
    if not _is_builtin(task, "task", TASKS):
        answer, clean_items = f"{answer} {PLACEHOLDER}", f"test items {PLACEHOLDER}"
    question, cue_count = _escape_markdown(attrs.get("question", attrs["task"])), is_trial.any(axis=1).sum()
    yield (
        f"In {question}, each of {is_trial.sum():,} test trials "
        f"({cue_count} cue{'s' if cue_count > 1 else ''}) presented {display}, and the answer was {answer}."
    )
    yield from _describe_conditions(task, is_builtin_display)
    # `preprocessing` is the repr of the front end, and the only record of its `seconds` field.
    if seconds := re.search(r"\bseconds=([\d.]+)", attrs.get("preprocessing", "")):
        yield f"The network heard {float(seconds[1]):g} s in each trial."
    has_uncued_baseline = attrs["training"] != Training.FROZEN or attrs.get("baseline_has_no_cue")
    subject = "the baseline, which had no cue," if has_uncued_baseline else "the readout"
    accuracy, chance = attrs["clean_accuracy"], attrs["chance"]
    yield f"With no attention, {subject} scored {accuracy:.1%} on {clean_items} (chance {chance:.1%})."


def _describe_conditions(task: xr.Dataset, is_builtin_display: bool) -> Iterator[str]:
    """Yield a sentence per factor and display setting, from built-in templates if `is_builtin_display`."""
    labels = get_factor_labels(task)
    fields = {str(name): column.unique().tolist() for name, column in get_trial_conditions(task).items()}
    if "stimulus" not in task:
        settings = json.loads(task.attrs.get("display_settings", "{}"))
        fields |= {name: [value] for name, value in settings.items() if value is not None}
    if is_builtin_display and task.attrs["display"] == "mixture":
        yield from _describe_mixture(task, fields)
        return
    for name, values in fields.items():
        if is_builtin_display and name in DESCRIPTIONS["display_fields"]:
            yield _describe_field(name, values)
        else:
            kind = "factor" if name in labels else "setting"
            yield f"The {kind} *{_escape_markdown(labels.get(name, name))}* was {_join_values(values, 'or')}."


def _describe_field(name: str, values: Iterable[object]) -> str:
    """Return the sentence that states the `values` of a built-in display's field `name`."""
    return DESCRIPTIONS["display_fields"][name].format(_join_values(values, "or"))


def _describe_mixture(task: xr.Dataset, fields: dict[str, list[Any]]) -> Iterator[str]:
    """Yield sentences on the maskers, from `Mixture`'s values by field (in format 1, only varied fields)."""
    if fields.get("distractors") == [0]:
        yield "There was no masker."
        return
    maskers = fields.get("masker", ["voice"])
    builtin = {name for name in maskers if name in BUILTIN_MASKERS and not _has_recordings(task, name)}
    recording = "an excerpt of a recording in the directory *{}* " + PLACEHOLDER
    descriptions = [
        DESCRIPTIONS["maskers"][name].format(BABBLE_VOICE_COUNT)
        if name in builtin
        else recording.format(_escape_markdown(PureWindowsPath(name).name))
        for name in maskers
    ]
    yield f"The masker was {', or '.join(descriptions)}."
    if "level" in fields:
        yield _describe_field("level", fields["level"])
    for name in ("distractors", "onset"):
        if name in fields and "voice" in builtin:  # any other masker counts as one, and fills the stimulus
            sentence = _describe_field(name, fields[name])
            yield f"With the voice masker, {_to_lower_initial(sentence)}" if len(maskers) > 1 else sentence
    if builtin != {"voice"} and 0 in fields.get("distractors", ()):
        yield "Some conditions had no masker."
    if "sex" in fields and builtin & {"voice", "babble"}:
        yield _describe_field("sex", [DESCRIPTIONS["sexes"][name] for name in fields["sex"]])


def _has_recordings(task: xr.Dataset, masker: str) -> bool:
    """Return whether the condition `masker` is a directory, which may have a built-in masker's name."""
    if "masker" not in task.coords or "source_category" not in task:
        return False
    trials = task.isel(trial=task["masker"].values == masker)
    return bool(((trials["source"] != "") & (trials["source_category"] == "")).any())


def _describe_attention(task: xr.Dataset, bibliography: _Bibliography) -> Iterator[str]:
    """Yield sentences on the attended layers, each mechanism, and the fitting of parameters."""
    config = read_run_config(task)
    layers = ["all layers together" if name == "together" else name for name in task["layer"].values.tolist()]
    yield f"Attention acted at {_join_values(layers, 'and')}{', each in turn' if len(layers) > 1 else ''}."
    for mechanism in task["attention"]:
        name, (description, is_builtin) = mechanism.item(), _describe_mechanism(mechanism, bibliography)
        # A Mechanism object may hold the user's class under a built-in name.
        is_object = f"{OBJECT_MARKER}: {name}>" in as_list(config.get("attention"))
        suffix = f" {PLACEHOLDER}" if is_builtin and is_object and task.attrs.get("own_code") else ""
        yield f"The mechanism *{_escape_markdown(name)}* {description}{suffix}."
    sources = "+".join(task["attention_source"].values).split("+")
    if "cue_source" in task and any(source.partition("-")[0] == "cue" for source in sources):
        yield f"The number of clean examples in each trial was {config.get('cue_clips', 1)}."
    is_frozen = task.attrs["training"] == Training.FROZEN
    if is_frozen and "validation" in task and task["validation"].notnull().any():
        yield from _describe_fitting(task)


def _describe_mechanism(mechanism: xr.DataArray, bibliography: _Bibliography) -> tuple[str, bool]:
    """Return (verb phrase, whether it is entirely built in) for one entry of the `attention` coordinate."""
    source, rule, control = (mechanism[f"attention_{name}"].item() for name in ("source", "rule", "control"))
    if mechanism["attention_kind"] == "module":
        is_builtin = source in MODULES
        module = source.upper() + bibliography.add_citation(source) if is_builtin else f"one {PLACEHOLDER}"
        text = f"inserted a module m, {module}, which started as the identity and acted as x + β(m(x) − x)"
    else:
        terms, is_builtin = [], rule in DESCRIPTIONS["rules"]
        for name in source.split("+"):
            stem, _, axis = name.partition("-")  # as in `learned-freq`
            if stem in DESCRIPTIONS["sources"] and axis in ("", *DESCRIPTIONS["axes"]):
                term = DESCRIPTIONS["sources"][stem] + DESCRIPTIONS["axes"].get(axis, "")
                terms.append(term + bibliography.add_citation(stem))
            else:
                terms.append(f"{_escape_markdown(name)} {PLACEHOLDER}")
                is_builtin = False
        f = " plus ".join(terms)
        if source == "bias":
            text = f"added βf to the readout's input, whatever the stimulus; f was {f}"
        else:
            action = DESCRIPTIONS["rules"].get(rule, f"applied a rule {PLACEHOLDER}")
            text = f"{action}{bibliography.add_citation(rule)}; f was {f}"
    if control:
        text += f"; as a control, {DESCRIPTIONS['controls'].get(control, PLACEHOLDER)}"
    return text, is_builtin and control in ("", *DESCRIPTIONS["controls"])


def _describe_fitting(task: xr.Dataset) -> Iterator[str]:
    """Yield sentences on how, and in which conditions, the mechanisms' parameters were fitted."""
    config, presets = read_run_config(task), MODALITIES[task.attrs["modality"]].presets
    count = config.get("fit_trials") or presets[config["preset"]].fit_trials
    yield (
        f"Parameters were fitted with Adam on the readout's loss in up to {count:,} cluttered trials of "
        "fit items a category, a quarter of which was held out to choose the best parameters."
    )
    if "stimulus" in task:  # the conditions come from a stimulus table, and none of them was fitted on
        return
    labels = {name: _to_lower_initial(label) for name, label in get_factor_labels(task).items()}
    if refitted := [label for name, label in labels.items() if name in config.get("fit_in", ())]:
        yield f"They were fitted anew for each value of {_join_values(refitted, 'and')}."
    if fixed := [label for name, label in labels.items() if name not in config.get("fit_in", ())]:
        factors = _join_values(fixed, "and")
        yield f"They were fitted at the standard value of {factors}, whatever value was tested."


def _describe_statistics(tasks: list[xr.Dataset]) -> Iterator[str]:
    """Yield sentences on the choice of β, the baselines, the intervals and the p values."""
    swept = [task["beta"].values[task["swept"].values.any(axis=(0, 1))] for task in tasks]
    betas = np.setdiff1d(np.concatenate(swept), [0])
    if len(betas) > 1:
        yield f"The strength β ranged from {betas[0]:g} to {betas[-1]:g}."
        yield (
            "The test trials fell in two halves that shared no item, and each half was scored at the β, "
            "other than 0, that gave the best accuracy in the other."
        )
        if any(task["attention_reference"].isin(task["attention"].values).any() for task in tasks):
            yield "A control that changed the cue was scored at the β chosen for its mechanism."
    elif len(betas):
        yield f"The strength β was {betas[0]:g}."
    if any("added" in task and task["added"].any() for task in tasks):
        yield "Where the best β lay at an end of the grid, the grid was extended for that half and condition."
    if any(map(is_yes_no, tasks)):
        yield (
            "Since a shift of criterion can raise accuracy, sensitivity was measured as the area under the "
            "ROC (AUC) within each category and half. The threshold-only baseline had a threshold for each "
            "category, fitted on the other half of the unattended trials, unless the readout's own threshold "
            "did better."
        )
    yield "Gains over no attention were paired by trial."
    if (tasks[0]["half"].values >= 0).any(axis=1).sum() > 1:
        yield "Each 95% interval is the wider of two t intervals, over items and over cues."
    else:
        yield "Each 95% interval is a t interval over items."
    if len(betas) > 1:
        yield "It allows for the choice of β."
    if any(max(count_distinct_seeds(task)) > 1 for task in tasks):
        yield (
            f"Training and fitting were repeated with {tasks[0].sizes['seed']} seeds, and intervals include "
            "the variance over those that changed a score."
        )
    if any(task["swept"].any("beta").sum() > 1 or list_varied_factors(task) for task in tasks):
        yield "The p values have Holm's correction over the mechanisms, layers and conditions of each task."


def _format_largest_gains(task: xr.Dataset) -> str:
    """Return a captioned Markdown table of each mechanism's best layer in each condition."""
    table, factors = summarize(task), list(get_factor_labels(task))
    best = table.loc[table.groupby([*factors, "attention"], sort=False, dropna=False)["gain"].idxmax()]
    # A list of pairs instead of a dict, since a factor may have the name of any other column.
    columns = [(name, best[name].map(_format_value)) for name in (*factors, "attention", "layer")]
    betas = best[BETA_COLUMNS].to_numpy().tolist()
    columns += [
        ("β", [" / ".join(map(_format_value, dict.fromkeys(pair))) for pair in betas]),
        ("no attention (%)", (100 * best["baseline"]).map("{:.1f}".format)),
        ("gain (points)", _format_estimates(best, "gain", scale=100, digits=1)),
        ("p", best["gain_p_holm"].map("{:.2g}".format)),
    ]
    if is_yes_no(task):
        threshold_gains = 100 * (best["threshold_only"] - best["baseline"])
        columns.append(("by moving thresholds alone", threshold_gains.map("{:.1f}".format)))
        columns.append(("gain in AUC", _format_estimates(best, "auc_gain", scale=1, digits=3)))
    names, values = zip(*columns, strict=True)
    rows = [map(_escape_markdown, names), ["---"] * len(names), *zip(*values, strict=True)]
    caption = _escape_markdown(task.attrs.get("question", task.attrs["task"]))
    if task.sizes["layer"] > 1:
        caption += ", at the best layer. The intervals do not allow for that choice, but p does"
    markdown, notes = "\n".join(f"| {' | '.join(row)} |" for row in rows), describe_betas(best)
    return "\n\n".join([f"{caption[:1].upper()}{caption[1:]}.", markdown, *map(_escape_markdown, notes)])


def _format_estimates(table: pd.DataFrame, column: str, scale: float, digits: int) -> pd.Series:
    """Format `column` of a summary `table`, times `scale`, as "value [low, high]" to `digits` decimals."""
    texts = (scale * table[[column, f"{column}_low", f"{column}_high"]]).map(lambda x: f"{x:.{digits}f}")
    estimates = texts.apply(lambda row: "{} [{}, {}]".format(*row), axis=1)
    return estimates.mask(table["at_chance"], "at chance: no finding")


def _to_lower_initial(text: str) -> str:
    """Lowercase only the first character, so that a unit such as dB is preserved."""
    return text[:1].lower() + text[1:]


def _join_values(values: Iterable[object], conjunction: str) -> str:
    """Format values as "a, b and c", with `conjunction` before the last."""
    *others, last = map(_format_value, values)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _format_value(value: object) -> str:
    """Format `value` as escaped Markdown, with up to 12 significant digits for a float."""
    return _escape_markdown(f"{value:.12g}" if isinstance(value, float) else value)


def _escape_markdown(text: object) -> str:
    """Collapse whitespace and escape Markdown syntax. An underscore within a word needs no escape."""
    return re.sub(r"[\\`*<>\[\]|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))
