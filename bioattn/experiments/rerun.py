"""Check a run's Python objects against the config file that it repeats, and record their state."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from bioattn._core.cache_keys import hash_values
from bioattn._core.components import Component, is_built_in
from bioattn.experiments.config.object_state import State, check_state, format_state, format_value
from bioattn.experiments.config.sweep import MechanismOptions, resolve_masker
from bioattn.experiments.config.toml import OBJECT_MARKER
from bioattn.experiments.sweep.sweep_plan import SweepPlan
from bioattn.models.loading import needs_training
from bioattn.paradigms.audio_displays import Mixture
from bioattn.paradigms.conditions import RestoredDisplay
from bioattn.paradigms.display import Display, list_factor_values

MECHANISM_OPTIONS = ("attention", "sources", "modules", "rules", "controls")


class RecordedObject(NamedTuple):
    """An object of a run, with its label in the `object_state` table of a config file."""

    label: str
    instance: Any
    state: State
    is_recorded: bool
    """False if the names in the config file suffice to recreate it."""


def update_object_state(
    options: MechanismOptions, plan: SweepPlan, signatures: Iterable[Component] = ()
) -> None:
    """Check the objects of `plan` and `signatures` against `options.object_state`, then overwrite it."""
    saved, recorded = dict(vars(options)["object_state"]), {}
    object_options = {name for name, value in options.as_json().items() if OBJECT_MARKER in str(value)}
    objects = [
        *_iter_display(plan),
        *_iter_components(plan, signatures, object_options),
        *_iter_inputs(plan, saved, object_options),
    ]
    for label, instance, state, is_recorded in objects:
        check_state(label, saved.get(label, {}), state, instance)
        if is_recorded and state:
            recorded[label] = state
    vars(options)["object_state"] = recorded


def _iter_display(plan: SweepPlan) -> Iterator[RecordedObject]:
    """Yield the display, if it was given as an object or restored from a config file."""
    option = plan.options.display
    display = option.build() if isinstance(option, RestoredDisplay) else option
    if isinstance(display, Display):
        values: dict[str, Any] = list_factor_values(display, {})  # arrays and ranges become lists
        if isinstance(display, Mixture):
            maskers = values.get("masker", display.masker)
            is_single = isinstance(maskers, str)
            values["masker"] = resolve_masker(maskers) if is_single else [*map(resolve_masker, maskers)]
        state = format_state(display) | {name: format_value(value) for name, value in values.items()}
        yield RecordedObject(f"display {display.name}", display, state, True)


def _iter_components(
    plan: SweepPlan, signatures: Iterable[Component], object_options: set[str]
) -> Iterator[RecordedObject]:
    """Yield `signatures` and user tasks and mechanism parts. `object_options` names object-valued options."""
    tasks = (paradigm.task for paradigm in plan.paradigms if not is_built_in(paradigm.task))
    # Tasks and signatures are labelled by name, because one class may serve several names.
    entries: list[tuple[str, Any, bool]] = [
        *((f"task {task.name}", task, "task" in object_options) for task in tasks),
        *((f"signature {signature.name}", signature, "only" in object_options) for signature in signatures),
    ]
    for mechanism in plan.mechanisms:
        parts: list[Any] = [*mechanism.sources, mechanism.rule, mechanism.control]
        # A built-in source may wrap the user's function or module factory.
        wrappers = filter(is_built_in, mechanism.sources)
        parts += [value for source in wrappers for value in vars(source).values() if callable(value)]
        for part in parts:
            if part is not None and not (isinstance(part, Component) and is_built_in(part)):
                code = part.func if isinstance(part, partial) else part
                label = f"{mechanism.name} part {getattr(code, '__name__', type(code).__name__)}"
                entries.append((label, part, not object_options.isdisjoint(MECHANISM_OPTIONS)))
    for label, component, is_recorded in entries:
        state = format_state(component)
        if isinstance(component, Component):
            state.pop("name", None)
        yield RecordedObject(label, component, state, is_recorded)


def _iter_inputs(
    plan: SweepPlan, saved: dict[str, State], object_options: set[str]
) -> Iterator[RecordedObject]:
    """Yield the model and corpus to check. One named in `object_options` is removed from `saved` states."""

    def hash_items() -> str:
        return hash_values(plan.corpus.items.filter(["id", "category", "report", "split", "half"]).to_json())

    inputs = {"data": (plan.corpus.name, hash_items)}
    if not needs_training(plan.options.model, plan.options.untrained):
        inputs["model"] = plan.backbone.name, lambda: plan.backbone.digests().portable_key
    for option, (name, compute_hash) in inputs.items():
        label, is_object = f"{option} {name}", option in object_options
        if is_object:
            saved.pop(label, None)
        if is_object or label in saved:
            yield RecordedObject(label, None, {"hash": f"<{compute_hash()[:12]}>"}, is_object)
