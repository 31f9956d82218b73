"""Generalized Attention (Jiang et al., 2024): a learned gain on each input of a layer."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .validation import check_positive, find_submodule

SUPPORTED_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class GAM(nn.Module):
    """α ⊙ x, where α = N · softmax(sigmoid(u)) and u is learned.

    Args:
        channels: The number of input channels.
        axis: The channel axis: 1 (the default) before a convolution, and −1 before a Linear.
        fresh: Whether u starts from Normal(0, 1). By default it starts at zero, where α = 1.
    """

    def __init__(self, channels: int, *, axis: int = 1, fresh: bool = False) -> None:
        super().__init__()
        check_positive(channels=channels)
        self.axis = axis
        self.u = nn.Parameter(torch.randn(channels) if fresh else torch.zeros(channels))

    def gains(self) -> Tensor:
        """Compute α.

        Returns:
            (channel,), with a mean of 1.
        """
        # The softmax is written out so that u = 0 gives exactly 1, whatever N is.
        weights = (self.u.sigmoid() - 0.5).exp()
        return len(weights) * weights / weights.sum()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the module.

        Args:
            x: Any tensor with the channels on `axis`.

        Returns:
            A tensor of the same shape.
        """
        if not -x.ndim <= self.axis < x.ndim or x.shape[self.axis] != len(self.u):
            raise ValueError(f"expected {len(self.u)} channels on axis {self.axis}, not {tuple(x.shape)}")
        shape = [1] * x.ndim
        shape[self.axis] = -1
        return x * self.gains().view(shape).to(x.dtype)


class WeightGAM(GAM):
    """A GAM that scales a layer's weight, so it also applies where a model reads `layer.weight` directly."""

    def __init__(self, layer: Any, fresh: bool) -> None:
        """Create a gain per input channel of the linear or conv `layer`: random if `fresh`, else 1."""
        groups = getattr(layer, "groups", 1)
        super().__init__(layer.weight.shape[1] * groups, fresh=fresh)
        self.groups = groups
        self.to(layer.weight.device, layer.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """x is the weight: (output, input of its group, kernel...)."""
        gains = self.gains().view(self.groups, 1, -1, *[1] * (x.ndim - 2))
        return (x.unflatten(0, (self.groups, -1)) * gains).flatten(0, 1)


def add_gam[Model: nn.Module](
    model: Model, *, fresh: bool = False, classifier: bool = True, skip: Iterable[str] = ()
) -> Model:
    """Add a GAM to every linear and convolutional layer, in place.

    Args:
        model: Any torch model.
        fresh: Whether the gains start at random. By default they start at 1, and the output stays the same.
        classifier: False excludes the layers that `model.get_classifier()` returns or, without that method,
            the last registered linear or convolutional layer. Default True.
        skip: The name of a submodule, or several, to exclude with their descendants. By default, none.

    Returns:
        The same model.

    Examples:
        >>> layer = add_gam(nn.Linear(4, 2))
        >>> layer.parametrizations.weight[0].gains().tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    layers = {layer: name for name, layer in model.named_modules() if isinstance(layer, SUPPORTED_LAYERS)}
    excluded = [find_submodule(model, name) for name in ([skip] if isinstance(skip, str) else skip)]
    if not classifier:
        heads: Any = getattr(model, "get_classifier", lambda: list(layers)[-1:])()
        excluded += heads if isinstance(heads, list | tuple) else [heads]
    descendants = {descendant for module in excluded for descendant in module.modules()}
    layers = {layer: name for layer, name in layers.items() if layer not in descendants}
    if not layers:
        raise ValueError("the model has no Linear or convolution layer outside skip and the classifier")
    owner_counts = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for layer, name in layers.items():
        if reason := _build_incompatibility_message(layer, owner_counts):
            raise ValueError(f"layer {name!r} {reason}; exclude it with skip=[{name!r}]")
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", WeightGAM(layer, fresh))
    return model


def fold_gam[Model: nn.Module](model: Model) -> Model:
    """Multiply the gains into the weights, which removes their run-time cost.

    Args:
        model: A model returned by `add_gam`. It is not changed.

    Returns:
        A copy with the original classes and state-dict keys, and the same outputs.
    """
    folded = copy.deepcopy(model)
    for name, layer in find_gam_layers(folded).items():
        if len(layer.parametrizations) > 1 or len(layer.parametrizations.weight) > 1:
            raise ValueError(f"layer {name!r} has another parametrization beside its GAM; remove that first")
        original = layer.parametrizations.weight.original
        weight = torch.empty_like(original).copy_(layer.weight.detach())
        # torch's remove_parametrizations edits a class that copies share, which would break `model`.
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        layer._parameters = {"weight": nn.Parameter(weight, original.requires_grad), **layer._parameters}
    return folded


def find_gam_layers(model: nn.Module) -> dict[str, Any]:
    """Return the layers that `add_gam` changed, by name. Raise ValueError if there are none."""
    layers = {name: layer for name, layer in model.named_modules() if _has_gam(layer)}
    if not layers:
        raise ValueError("no layer of the model has a GAM from add_gam")
    return layers


def _has_gam(layer: Any) -> bool:
    return parametrize.is_parametrized(layer, "weight") and any(
        isinstance(parametrization, WeightGAM) for parametrization in layer.parametrizations.weight
    )


def _build_incompatibility_message(layer: nn.Module, owner_counts: Counter[int]) -> str:
    """Return why `layer` cannot take a GAM, or "". `owner_counts` counts the modules per parameter id."""
    if _has_gam(layer):
        return "already has a GAM"
    if parametrize.is_parametrized(layer) or not isinstance(layer.weight, nn.Parameter):
        return "computes its weight, as with weight normalization or pruning"
    if nn.parameter.is_lazy(layer.weight):
        return "is lazy, and has no weight until the model has run once"
    if owner_counts[id(layer.weight)] > 1:
        return "shares its weight with another module, which folding would change too"
    return ""
