"""Rules: how a pattern f and a strength β change a site's activity. Every rule is the identity at β = 0."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from bioattn._core.cache_keys import hash_values
from bioattn._core.components import Component, is_built_in, wrap_component_errors
from bioattn._core.errors import ActivityOverflowError, InputError
from bioattn.attention.mechanisms.probes import is_batch_independent, make_random_maps
from bioattn.attention.tuning import compute_gain
from bioattn.models.sites import Site
from bioattn.models.tracing.hooks import get_input_point
from bioattn.models.tracing.validation import are_outputs_close


class Rule(Component):
    """Defines how f and β change activity. Subclass it and write `apply`.

    Attributes:
        beta_factor: Multiplies the default grid of β; 1 by default.
        before_rectifier: Whether it acts on the rectifier's input instead of its output. False by default.

    Examples:
        >>> class Exponential(Rule):
        ...     def apply(self, activity, f, beta, mean_activity):
        ...         return activity * torch.exp(beta * f)
    """

    beta_factor = 1.0
    before_rectifier = False

    @abstractmethod
    def apply(self, activity: Tensor, f: Tensor, beta: float, mean_activity: float) -> Tensor:
        """Apply attention. The rule must treat each trial independently, and be the identity at β = 0.

        Args:
            activity: (trial, channel, row, column), or whichever axes follow the channels at this site.
            f: The pattern, which broadcasts against `activity`. Move any tensor of your own to its device.
            beta: The strength of attention.
            mean_activity: μ, the mean magnitude of the site's responses to the clean fit items.

        Returns:
            The attended activity, in the same shape.
        """


class Multiplicative(Rule):
    """x = (1 + βf) · relu(I), where I is the rectifier's input (Lindsay and Miller, 2018)."""

    def apply(self, activity: Tensor, f: Tensor, beta: float, mean_activity: float) -> Tensor:
        """Return `activity` times the gain max(0, 1 + βs), where s is `compute_slope(f)`."""
        return activity * compute_gain(self.compute_slope(f), beta).to(activity)

    def compute_slope(self, f: Tensor) -> Tensor:
        """Return s, the derivative of the gain 1 + βs with respect to β: here, the pattern `f` itself."""
        return f


class Positive(Multiplicative):
    """The multiplicative rule with negative f set to 0, so that no map is suppressed."""

    def compute_slope(self, f: Tensor) -> Tensor:
        """Return the derivative of the gain with respect to β: `f` with its negative values set to 0."""
        return f.clamp(min=0)


class Additive(Rule):
    """x = relu(I + μβf), where μ is the site's mean activity. μ is small, so the default βs are larger."""

    beta_factor = 8.0
    before_rectifier = True

    def apply(self, activity: Tensor, f: Tensor, beta: float, mean_activity: float) -> Tensor:
        """Return `activity`, which is the rectifier's input, plus `mean_activity` · β · f."""
        return activity + (mean_activity * beta * f).to(activity)


class Normalized(Rule):
    """The gain, divided by the rise that it causes in the suppressive pool (Reynolds and Heeger, 2009)."""

    def apply(self, activity: Tensor, f: Tensor, beta: float, mean_activity: float) -> Tensor:
        """Apply the gain, and divide by the rise in the site's mean magnitude plus σ."""
        # The semi-saturation constant σ is a tenth of μ.
        attended = activity * compute_gain(f, beta).to(activity)
        axes, sigma = tuple(range(1, activity.ndim)), 0.1 * mean_activity + 1e-12
        unattended_pool = activity.abs().mean(axes, keepdim=True, dtype=torch.float32)
        attended_pool = attended.abs().mean(axes, keepdim=True, dtype=torch.float32)
        return attended * ((sigma + unattended_pool) / (sigma + attended_pool)).to(activity)


def get_rule_point(rule: Rule, site: Site) -> str:
    """Return the point of the forward pass at which `rule` acts: the site, or its rectifier's input."""
    if not rule.before_rectifier:
        return site.point
    if not site.is_rectifier_output:
        raise InputError(f"the rule {rule.name} acts on a rectifier's input, but {site.name} is no rectifier")
    return get_input_point(site.point)


@dataclass(frozen=True, eq=False)
class RuleModulation:
    """A rule with its pattern f at one site. It implements the engine's `Modulation` protocol."""

    site: Site
    rule: Rule
    f: Tensor
    """(trial, channel, ...). The first axis has length 1 if all trials have the same f."""
    mean_activity: float = 1.0
    code_key: str = ""
    """For a user's rule, its `CodeHash.cache_key`."""
    sample_activity: Tensor | None = None
    """For a user's rule, the activity of real items at `point`, as (item, channel, ...)."""

    @property
    def point(self) -> str:
        return get_rule_point(self.rule, self.site)

    @property
    def slope(self) -> Tensor | None:
        """The s for which the rule only multiplies activity by max(0, 1 + βs), or None if there is none."""
        if not (isinstance(self.rule, Multiplicative) and is_built_in(self.rule)):
            return None
        return self.rule.compute_slope(self.site.expand_to_extent(self.f)).movedim(1, self.site.channel_axis)

    def __call__(self, activity: Tensor, beta: float) -> Tensor:
        """Return `activity`, in the site's own layout, after the rule is applied at strength `beta`."""
        maps, f = activity.movedim(self.site.channel_axis, 1), self.site.expand_to_extent(self.f)
        return self.apply_rule(maps, f, beta).movedim(1, self.site.channel_axis)

    def __getitem__(self, rows: Any) -> Self:
        """Restrict the modulation to the trials that `rows` indexes."""
        return self if len(self.f) == 1 else replace(self, f=self.f[rows])

    def apply_rule(self, maps: Tensor, f: Tensor, beta: float) -> Tensor:
        """Apply the rule to (trial, channel, ...) `maps`, and validate the output if it is a user's rule."""
        rule = self.rule
        if is_built_in(rule):
            return rule.apply(maps, f, beta, self.mean_activity)
        with wrap_component_errors(rule):
            # The rule gets copies, since it may work in place and other passes share this activity.
            float_maps = maps.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            attended = rule.apply(float_maps, f.clone(), beta, self.mean_activity)
        if not isinstance(attended, Tensor) or attended.shape != maps.shape:
            raise InputError(f"the rule {rule.name} must give a tensor in the shape of the activity")
        # A fused ReLU turns NaN into 0, so a broken rule would look like one that does not help.
        if not attended.isfinite().all():
            raise ActivityOverflowError(f"the rule {rule.name} gives NaN or infinity at β = {beta:g}")
        return torch.empty_like(maps).copy_(attended)

    def compute_cache_key(self, betas: Sequence[float]) -> str:
        """Hash the rule, its inputs and, for a user's rule, its output at each of `betas`."""
        rule_hashes = [type(self.rule).__name__, self.code_key, *map(self.hash_output, betas)]
        return hash_values(rule_hashes, self.point, self.f.cpu().numpy(), self.mean_activity)

    def hash_output(self, beta: float) -> str:
        """Hash a user rule's output on `sample_activity`, which reveals inputs that `code_key` misses."""
        if self.sample_activity is None:
            return ""
        output = self.apply_rule(self.sample_activity, self.site.expand_to_extent(self.f[:1]), beta)
        output = output.reshape(*output.shape[:2], -1)
        return hash_values(output.sum(1).cpu().numpy(), output.sum(2).cpu().numpy())

    def count_macs(self) -> int:
        """Return the multiply-accumulates that the rule adds for one item, counted as one per unit."""
        return math.prod(self.site.shape)


def validate_rule(modulation: RuleModulation, betas: Sequence[float]) -> None:
    """Raise an InputError unless a user's rule is the identity at β = 0 and treats trials independently."""
    name, site, apply_rule = modulation.rule.name, modulation.site, modulation.apply_rule
    f, maps = site.expand_to_extent(modulation.f[:1]), modulation.sample_activity
    if maps is None:  # the network has not run yet
        maps = modulation.mean_activity * make_random_maps((site.channels, *site.extent)).to(f.device)
    if not torch.allclose(apply_rule(maps, f, 0.0), maps, rtol=1e-4, atol=1e-5 * modulation.mean_activity):
        raise InputError(f"the rule {name} must leave activity unchanged at β = 0, which is the baseline")
    beta = max(betas, key=abs)
    is_independent = is_batch_independent(lambda activity: apply_rule(activity, f, beta), maps)
    if len(modulation.f) > 1:  # f varies by trial, so the rule must not read another trial's f
        batch_output = apply_rule(torch.cat([maps[:1]] * 3), torch.cat([f / 2, f, f / 4]), beta)
        is_independent &= are_outputs_close(batch_output[1], apply_rule(maps[:1], f, beta)[0])
    if not is_independent:
        raise InputError(f"under the rule {name}, a trial depends on the others of its batch, or is random")
