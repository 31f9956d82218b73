"""Build a sweep's observers on demand, and keep them so that their fits stay in memory."""

from functools import cache
from typing import NamedTuple

from bioattn.attention.observer import Observer
from bioattn.experiments.sweep.beta_grids import CellKey
from bioattn.experiments.sweep.sweep_plan import SweepPlan
from bioattn.models.backbone import Backbone


class SeedObservers(NamedTuple):
    """The observers of one seed. Those with the same network share everything that is fitted in it."""

    baseline: Observer  # gives the scores at β = 0
    attended: dict[CellKey, Observer]


class ObserverPool:
    """Holds the observers of the most recently requested seed, on `device` or else the plan's first."""

    def __init__(self, plan: SweepPlan, device: str | None = None) -> None:
        self._plan, self._device = plan, device or plan.options.first_device
        self._observers: dict[int, SeedObservers] = {}

    def get_observers(self, seed: int) -> SeedObservers:
        """Return the observers of `seed`, training their networks if necessary."""
        if seed in self._observers:
            return self._observers[seed]
        self._observers.clear()  # free the previous seed's memory first
        plan = self._plan

        @cache
        def build_observer(backbone: Backbone) -> Observer:
            observer = Observer(
                backbone,
                plan.corpus,
                plan.mechanisms,
                task=plan.paradigms[0],
                layers=[site.name for site in plan.sites],
                seed=seed,
                fit_items=plan.options.fit_items,
                fit_trials=plan.fit_trials,
                device=self._device,
                precision=plan.options.precision,
            )
            observer.inspector = observer.inspector.freeze()
            return observer

        select_backbone = plan.backbone_provider.train_backbones(plan.get_backbone(seed), seed, self._device)
        observers = SeedObservers(build_observer(select_backbone(None, [])), {})
        for cell, (mechanism_index, _) in plan.cells.items():
            mechanism = plan.mechanisms[mechanism_index]
            backbone = select_backbone(mechanism, plan.layers[cell.layer])
            observers.attended[cell] = build_observer(backbone).using(mechanism)
        self._observers[seed] = observers
        return observers
