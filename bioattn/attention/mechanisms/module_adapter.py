"""Use an attention module, such as squeeze-and-excitation, as a mechanism in a frozen network."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from bioattn._core.cache_keys import build_portable_key, hash_values
from bioattn._core.errors import InputError
from bioattn._core.plugins import import_reference, is_reference, wrap_user_errors
from bioattn._core.precision import can_train_in_bfloat16
from bioattn.attention.mechanisms.fitting import FAN_IN_POWER, PEAK_LEARNING_RATE, fit_parameters
from bioattn.attention.mechanisms.probes import is_batch_independent, make_random_maps, trace_calls
from bioattn.attention.mechanisms.source import FitSummary, Source
from bioattn.attention.memo import FitKey
from bioattn.models.backbone import Backbone
from bioattn.models.cloning import copy_model
from bioattn.models.code_hash import CodeHash
from bioattn.models.frontends import LogMel
from bioattn.models.sites import Site
from bioattn.models.tracing.hooks import use_eval_mode
from bioattn.models.training.loop import get_state_arrays, use_seed
from bioattn.nn import MODULES, count_macs, make_module
from bioattn.nn.identity import Blend
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer


@dataclass(frozen=True, eq=False)
class ModuleModulation:
    """Applies a fitted attention module at one site. It implements the engine's `Modulation` protocol."""

    site: Site
    module: nn.Module
    scale: float
    """The module sees activity divided by this."""
    code_key: str
    """Identifies what the module computes, apart from its weights."""
    _last_call: list[Tensor] = field(default_factory=list, init=False, repr=False)
    """The latest x and m(x), so that one pass through the module serves every β."""
    slope = None

    @property
    def point(self) -> str:
        return self.site.point

    def __call__(self, activity: Tensor, beta: float) -> Tensor:
        """Return x + β(m(x) − x), where x is `activity` in the site's own layout and m is the module."""
        if not self._last_call or self._last_call[0] is not activity:
            maps = activity.movedim(self.site.channel_axis, 1)
            output = self._run_module(maps.reshape(-1, *self.site.map_shape) / self.scale) * self.scale
            output = output.reshape(maps.shape).movedim(1, self.site.channel_axis)
            self._last_call[:] = activity, output.to(activity)
        return self._last_call[1].clone() if beta == 1 else torch.lerp(activity, self._last_call[1], beta)

    def __getitem__(self, rows: Any) -> Self:
        """Return a copy with no memoized call. The module serves any trials, so `rows` is unused."""
        return replace(self)

    def _run_module(self, maps: Tensor) -> Tensor:
        """Run the module on (item, channel, row, column) maps, in float32 unless it can train in bfloat16."""
        maps = maps.to(next(self.module.parameters()).device)
        if can_train_in_bfloat16(maps.device, min(maps.shape[2:])):
            return self.module(maps)
        with torch.autocast(maps.device.type, enabled=False):
            return self.module(maps.float())

    def compute_cache_key(self, betas: Sequence[float]) -> str:
        """Hash the module, its weights and its site, which determine its output at any of `betas`."""
        return hash_values(self.code_key, self.point, get_state_arrays(self.module))

    def count_macs(self) -> int:
        """Return the multiply-accumulates that the module and the interpolation add for one item."""
        maps = next(self.module.parameters()).new_zeros(2, *self.site.map_shape)
        return math.prod(self.site.shape) + count_macs(self.module, maps)


FittedModules = tuple[list[ModuleModulation], FitSummary]


class ModuleSource(Source):
    """Inserts a module at each site, initialized as the identity. It replaces both a source and a rule."""

    needs_gradients = True
    is_fitted = True
    full_at_one = True
    per_cue = True
    second_key = True

    def __init__(self, name: str, factory: Any) -> None:
        """Unless `name` is built in, `factory` maps a channel count to a module, or is its `module:name`."""
        self.name = name
        self.user_factory = None if name in MODULES else factory
        if is_reference(self.user_factory):
            with wrap_user_errors(f"the module {name} fails"):
                self.user_factory = import_reference(factory)

    def check(self, backbone: Backbone, sites: Sequence[Site], paradigm: Paradigm, trials: Trials) -> None:
        """Raise an InputError if `Source.check` fails, or if a built-in module does not suit a site."""
        super().check(backbone, sites, paradigm, trials)
        for site in sites:
            self.count_macs(site)  # builds the module

    def count_macs(self, site: Site) -> int:
        """Return the multiply-accumulates per item of a built-in module, or 0 for a user's module."""
        if self.user_factory:
            return 0
        return _count_built_in_macs(self.name, self.second_key, site.channels, site.map_shape)

    def build_module(self, site: Site, wrap: bool = True) -> tuple[nn.Module, str]:
        """Return the initial module and its portable key. `wrap` lets shifted windows wrap around the map."""
        if self.user_factory:
            return _build_user_module(self.name, self.user_factory, site)
        module = _build_built_in_module(self.name, self.second_key, site.channels, wrap)
        return module, build_portable_key(name=self.name, wrap=wrap, second_key=self.second_key)

    def build_modulations(self, observer: "Observer", sites: Sequence[Site], cue: str) -> FittedModules:
        """Return a modulation per site, with modules fitted together for `cue`, and the fit's summary."""
        code = observer.inspector.hash_component(self.user_factory, self.name)
        source_hash = hash_values(self.name, self.second_key, code.cache_key)
        key = FitKey(source_hash, tuple(sites), observer.paradigm, cue if self.per_cue else None)
        modulations, fit = observer.memo.fits.get_or_compute(key, lambda: self._fit(observer, key, code))
        return list(map(replace, modulations)), fit  # copies, so that the memo holds no activity

    def _fit(self, observer: "Observer", key: FitKey, code: CodeHash) -> FittedModules:
        """Fit a module at each of `key.sites` together; return their modulations and the fit's summary."""
        sites = key.sites
        # A power of 2 near a site's mean activity scales it without rounding error.
        scales = [2.0 ** round(math.log2(4 * observer.mean_activity(site) or 1)) for site in sites]
        # In a spectrogram, the highest frequencies are not adjacent to the lowest.
        wrap = not isinstance(observer.backbone.frontend, LogMel)
        with use_seed(observer.seed):
            modules, module_keys = zip(*(self.build_module(site, wrap) for site in sites), strict=True)
        points = [site.point for site in sites]
        portable_key = build_portable_key(modules=module_keys, scales=scales, points=points)
        placements = list(zip(sites, modules, scales, strict=True))
        for site, module, scale in placements if self.user_factory else ():
            activity = observer.inspector.get_activity(site, site.point)
            maps = activity.reshape(-1, *site.map_shape).cpu() / scale
            with wrap_user_errors(f"the module {self.name} fails on maps of shape {tuple(maps.shape)}"):
                _validate_batch_independence(self.name, module, maps)
                code = code.with_trace(trace_calls(module, maps).hash_trace())
        code_key = hash_values(portable_key, code.cache_key)

        def modulate_sites(_: Trials | None = None) -> list[ModuleModulation]:
            return [ModuleModulation(*placement, code_key) for placement in placements]

        model, trials = nn.ModuleList(modules), observer.fitting(key.cue)
        fan_ins = (parameter[0].numel() if parameter.ndim > 1 else 1 for parameter in model.parameters())
        rates = [PEAK_LEARNING_RATE / len(sites) ** 0.5 / fan_in**FAN_IN_POWER for fan_in in fan_ins]
        fit = fit_parameters(model, modulate_sites, trials, sites[0], rates, portable_key, code)
        return modulate_sites(), fit


def _build_built_in_module(name: str, second_key: bool, channels: int, wrap: bool) -> nn.Module:
    """Return `make_module(...)` as the identity, or raise an InputError if `channels` is unsupported."""
    try:
        return make_module(name, channels, identity=True, wrap=wrap, second_key=second_key)
    except ValueError as error:
        raise InputError(f"{name} does not suit these sites: {error}") from error


@functools.cache  # a sweep checks every site again for each cue and condition
def _count_built_in_macs(name: str, second_key: bool, channels: int, map_shape: tuple[int, ...]) -> int:
    """Return a built-in module's multiply-accumulates per item. `second_key` is as in `make_module`."""
    with torch.device("meta"):
        module = _build_built_in_module(name, second_key, channels, wrap=True)
        return count_macs(module, torch.zeros(2, *map_shape))


def _build_user_module(name: str, factory: Any, site: Site) -> tuple[nn.Module, str]:
    """Return the validated module `factory(site.channels)` and its portable key. `name` labels errors."""
    maps = make_random_maps(site.map_shape)
    with wrap_user_errors(f"the module {name} fails on maps of shape {tuple(maps.shape)}"), torch.no_grad():
        if isinstance(factory, nn.Module):
            raise InputError(f"the module {name} must be given as a class or function; got an instance")
        module = factory(site.channels)
        if not isinstance(module, nn.Module):
            raise InputError(f"the module {name} must be an nn.Module; got {type(module).__name__}")
        module = _Guarded(copy_model(module), name)  # a factory may return one instance for every cue
        with use_eval_mode(module):
            output = module(maps)
        if output.shape != maps.shape:
            message = f"it turns {tuple(maps.shape)} into {tuple(output.shape)}"
            raise InputError(f"the module {name} must keep the shape of its input; {message}")
        _validate_batch_independence(name, module.module, maps)
        if not (torch.equal(output, maps) and any(weight.requires_grad for weight in module.parameters())):
            module = Blend(module)
        calls = trace_calls(module, maps).hash_with_modules()
        trainable = [weight.requires_grad for weight in module.parameters()]
        return module, build_portable_key(calls=calls, weights=get_state_arrays(module), trainable=trainable)


@torch.no_grad()
def _validate_batch_independence(name: str, module: nn.Module, maps: Tensor) -> None:
    """Raise an InputError for `name` if, in eval mode, an item's output depends on the rest of `maps`."""
    module = copy_model(module).eval()
    with use_seed(0):
        for parameter in module.parameters():  # a module that starts as the identity would always pass
            parameter.add_(0.1 * torch.randn_like(parameter))
    if not is_batch_independent(module, maps):
        raise InputError(
            f"what the module {name} gives an item depends on the other items of its batch, or is random; "
            "in eval mode it must treat each item independently"
        )


# The keys of saved weights hash this class's name, attributes and `forward`, including its message.
class _Guarded(nn.Module):
    """Gives a user's module a contiguous copy of its input, and rejects non-finite output."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name

    def forward(self, x: Tensor) -> Tensor:
        # The module may work in place, or take views that channels-last activity does not allow.
        output = self.module(x.clone(memory_format=torch.contiguous_format))
        # A fused ReLU turns NaN into 0, so a broken module would look like one that does not help.
        if not output.isfinite().all():
            raise InputError(
                f"the module {self.name} gives NaN or infinity; it and its gradient must be finite "
                "where units or whole maps are 0"
            )
        return output
