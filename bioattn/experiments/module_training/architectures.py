"""Build the networks of a training comparison, with or without an attention module."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from bioattn._core.errors import InputError, summarize_error
from bioattn.analysis.schema import BASELINE
from bioattn.models.audio_cnn import AudioCNN
from bioattn.models.training.loop import use_seed
from bioattn.nn import add_gam, da_swin, insert, make_module, swin
from bioattn.nn.validation import run_in_eval_mode

MLP_HIDDEN_LAYERS = 5


def build_network(
    model: str,
    attention: str,
    shape: Sequence[int],
    class_count: int,
    seed: int,
    *,
    sites: Sequence[str] = (),
    wrap: bool = True,
) -> nn.Module:
    """Build `model` with the module `attention`, for inputs of `shape` (channel, row, column).

    A given `seed` initializes the base network identically for every module. GAM is added to every layer.
    Other modules are inserted after `sites`: by default after each stage, or only the last stage for `cam`.
    `wrap` makes Double Attention (`da`) wrap around the edges of a map.
    """
    with use_seed(seed):
        if model == "swin" and attention == "da":
            return _build_swin(partial(da_swin, wrap=wrap), shape, class_count)
        network, stages = _build_baseline(model, shape, class_count)
        if attention == BASELINE:
            return network
        if attention == "gam":
            # The paper's counts include the classifier of an MLP, but not that of a ResNet or VGG.
            return add_gam(network, fresh=True, classifier=model == "mlp")
        if attention == "cam":  # the parameter counts of Geng et al. (2024) imply one module per network
            stages = stages[-1:]
        example = torch.zeros(2, *shape)
        try:
            insert(network, sites or stages, partial(make_module, attention, wrap=wrap), example)
            run_in_eval_mode(network, example)
        except (ValueError, RuntimeError, IndexError) as error:
            raise InputError(f"cannot insert {attention} in {model}: {summarize_error(error)}") from error
        return network


def _build_baseline(model: str, shape: Sequence[int], class_count: int) -> tuple[nn.Module, list[str]]:
    """Return `model` for (channel, row, column) `shape`, and the name of each stage's last submodule."""
    channels, rows, _ = shape
    if model == "mlp":
        return _build_mlp(torch.Size(shape).numel(), class_count), []
    if model == "swin":
        return _build_swin(swin, shape, class_count), []
    if model.startswith("resnet"):
        return _build_resnet(model, channels, class_count), [f"layer{stage}" for stage in range(1, 5)]
    is_vgg = model.startswith("vgg")
    network = _build_vgg(model, channels, class_count) if is_vgg else AudioCNN(rows, class_count)
    return network, [path for path, module in network.named_modules() if isinstance(module, nn.MaxPool2d)]


def _build_mlp(features: int, class_count: int) -> nn.Module:
    """Build the MLP in Table 1 of Jiang et al. (2024), for inputs that flatten to `features` values."""
    network, width = nn.Sequential(nn.Flatten()), (features + class_count) // 2
    for input_width in (features, *[width] * (MLP_HIDDEN_LAYERS - 1)):
        network.extend([nn.Linear(input_width, width), nn.ReLU()])
    return network.append(nn.Linear(width, class_count))


def _build_swin(build: Callable[..., nn.Module], shape: Sequence[int], class_count: int) -> nn.Module:
    """Call `build` (`swin` or `da_swin`) to build a small Swin for (channel, row, column) `shape`."""
    # Stochastic depth is off, since the device's generator is not seeded.
    sizes = {"width": 48, "depths": (2, 2, 2), "heads": (2, 4, 8), "window": 4, "drop_path": 0}
    return build(class_count, in_chans=shape[0], img_size=tuple(shape[1:]), **sizes)


def _build_resnet(name: str, channels: int, class_count: int) -> nn.Module:
    """Build torchvision's ResNet `name` for small images of `channels` channels: a 3 × 3, stride-1 stem."""
    from torchvision.models import get_model

    network = get_model(name, num_classes=class_count)
    network.conv1, network.maxpool = nn.Conv2d(channels, 64, 3, padding=1, bias=False), nn.Identity()
    return network


def _build_vgg(name: str, channels: int, class_count: int) -> nn.Module:
    """Build torchvision's VGG `name` for `channels` input channels, with batch norm and a linear head."""
    from torchvision.models import get_model

    with torch.device("meta"):  # ImageNet's head, which is dropped, has 120 million weights
        network = get_model(f"{name}_bn", init_weights=False)
    network.features[0] = nn.Conv2d(channels, 64, 3, padding=1)
    network.avgpool, network.classifier = nn.AdaptiveAvgPool2d(1), nn.Linear(512, class_count)
    for module in network.to_empty(device="cpu").modules():
        if isinstance(module, nn.MaxPool2d):
            module.ceil_mode = True  # so that five poolings do not reduce MNIST's 28 pixels to 0
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return network
