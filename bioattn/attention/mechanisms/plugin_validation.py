"""Detect user code in a mechanism, and validate it before any network runs."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from bioattn._core.components import is_built_in
from bioattn.attention.mechanisms.mechanism import Mechanism
from bioattn.attention.mechanisms.module_adapter import ModuleSource
from bioattn.attention.mechanisms.rules import RuleModulation, validate_rule
from bioattn.attention.mechanisms.tuning_sources import Formula
from bioattn.models.sites import Site
from bioattn.models.training.loop import use_seed


def has_user_components(mechanism: Mechanism) -> bool:
    """Return whether any source, module, rule or control of `mechanism` runs code from outside bioattn."""
    return any(
        isinstance(part, Formula) or getattr(part, "user_factory", None) or not is_built_in(part)
        for part in filter(None, (*mechanism.sources, mechanism.rule, mechanism.control))
    )


def validate_user_components(mechanism: Mechanism, sites: Sequence[Site], categories: list[str]) -> None:
    """Run the user's rule, modules and formulas on random input, so that their errors are raised early."""
    if not is_built_in(mechanism.rule):
        f = sites[-1].reshape_to_pattern(torch.linspace(-1, 2, sites[-1].channels)[None], None)
        validate_rule(RuleModulation(sites[-1], mechanism.rule, f), [1.0])
    for source, site in product(mechanism.sources, sites):
        with use_seed(0):
            if isinstance(source, ModuleSource) and source.user_factory:
                source.build_module(site)
            elif isinstance(source, Formula):
                rng, unit_count = np.random.default_rng(0), site.count_units(source.axes)
                means = rng.exponential(size=(len(categories), unit_count)).repeat(8, axis=0) ** 2
                responses = (means + rng.exponential(size=means.shape)).astype(np.float32)
                source.compute_table(responses, np.repeat(categories, 8))
