"""Insert an attention module after named submodules of any model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from .registry import make_module
from .validation import find_submodule, run_in_eval_mode


class Inserted(nn.Module):
    """The wrapper with which `insert` replaces a submodule.

    Args:
        site: The original submodule.
        attention: The module that is applied to its output.
    """

    def __init__(self, site: nn.Module, attention: nn.Module) -> None:
        super().__init__()
        self.site, self.attention = site, attention
        self.training = site.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call `site`, and then `attention`.

        Args:
            *args: For `site`.
            **kwargs: For `site`.

        Returns:
            What `attention` returns.
        """
        return self.attention(self.site(*args, **kwargs))


class _Probe(nn.Module):
    """An identity that records its inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Any] = []

    def forward(self, output: Any) -> Any:
        self.outputs.append(output)
        return output


def insert[Model: nn.Module](
    model: Model, sites: str | Iterable[str], make: Callable[[int], nn.Module] | str, example: Any
) -> Model:
    """Insert a module after each named submodule, in place. On failure the model is left unchanged.

    Args:
        model: Any torch model.
        sites: A name from `model.named_modules()`, or several. Each must run once in a pass.
        make: A function from a number of channels to a module, or a name for `make_module`.
        example: An example input. One pass determines each site's channels (axis 1), device and dtype.

    Returns:
        The same model.

    Examples:
        >>> import torch
        >>> model = insert(nn.Sequential(nn.Conv2d(3, 8, 3)), "0", "cam", torch.ones(1, 3, 5, 5))
        >>> model[0].attention.channels
        8
    """
    make = partial(make_module, make) if isinstance(make, str) else make
    names = [sites] if isinstance(sites, str) else list(sites)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"sites must name at least one site, and each only once; got {names}")
    wrappers = {name: Inserted(find_submodule(model, name), _Probe()) for name in names}
    # Resolve the parents before wrapping anything, since one site may be nested in another.
    paths = {name: name.rpartition(".") for name in names}
    slots = {name: (model.get_submodule(parent), child) for name, (parent, _, child) in paths.items()}
    try:
        for name, wrapper in wrappers.items():
            setattr(*slots[name], wrapper)
        run_in_eval_mode(model, example)
        for name, wrapper in wrappers.items():
            output = _get_single_output(name, wrapper.attention.outputs)
            wrapper.attention = make(output.shape[1]).to(output.device, output.dtype).train(wrapper.training)
    except BaseException:
        for name, wrapper in wrappers.items():
            setattr(*slots[name], wrapper.site)
        raise
    return model


def _get_single_output(name: str, outputs: Any) -> Tensor:
    """Return the one tensor in `outputs`, recorded per call of site `name`; raise ValueError otherwise."""
    if len(outputs) != 1:
        raise ValueError(
            f"{name!r} runs {len(outputs)} times in a pass, and a site must run once. "
            "Name the block that contains it, or the layer before it"
        )
    if not isinstance(outputs[0], Tensor) or outputs[0].ndim < 2:
        raise ValueError(f"{name!r} does not return one (batch, channel, ...) tensor")
    return outputs[0]
