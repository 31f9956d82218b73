"""The options of `bioattn train` and `trained_backbone`, which train networks from scratch."""

from collections.abc import Collection
from typing import Any, NamedTuple

from bioattn._core.errors import InputError, format_option
from bioattn.analysis.schema import BASELINE
from bioattn.experiments.config import common
from bioattn.experiments.config.fields import MAX_COUNT, MultiValue, option
from bioattn.nn.registry import MODULES

DATASETS = (*common.TORCHVISION_DATASETS, "wine")


class TrainingDefaults(NamedTuple):
    """A model's default hyperparameters, named as the options are, and the modules that it supports."""

    epochs: int
    batch: int
    rate: float
    modules: Collection[str] = MODULES


MODEL_DEFAULTS = {
    "mlp": TrainingDefaults(200, 128, 3e-3, ("gam",)),
    "audio-cnn": TrainingDefaults(12, 32, 3e-3),
    "swin": TrainingDefaults(50, 32, 1e-3, ("gam", "da")),
} | dict.fromkeys(("resnet18", "resnet34", "resnet50", "vgg11", "vgg19"), TrainingDefaults(200, 128, 3e-3))


class _HyperparameterOptions(common.HardwareOptions, common.CorpusOptions):
    data: Any = option("voices", "NAME|PATH", help_names=[DATASETS], resolver=common.resolve_data)
    """{} (all but wine are downloaded once); an unpacked CIFAR directory; a directory of MNIST's four IDX
    files; or any corpus that a sweep accepts."""
    model: str | None = option(None, "NAME", choices=MODEL_DEFAULTS)
    """The architecture. By default, audio-cnn for sounds, resnet18 for images and mlp for wine."""
    sites: MultiValue[str] = option((), "MODULE")
    """The submodules after which a module is inserted, as named_modules() names them. By default, the end of
    each stage; for cam, only of the last."""
    epochs: int | None = option(None, "N", minimum=1, maximum=1_000_000)
    """Passes over the training items. By default, the model's, with at least 200 steps."""
    batch: int | None = option(None, "N", minimum=2)
    """The batch size. By default, the model's, with at least 8 batches per epoch."""
    rate: float | None = option(None, minimum=1e-12)
    """AdamW's peak learning rate. By default, the model's."""
    augment: str | None = option(None, choices=("none", "shift", "shift-flip"))
    """The data augmentation. By default, none for mlp; shift for sounds, greyscale data sets and gratings;
    and otherwise shift-flip."""
    fit_items: int | None = option(None, "N", minimum=3)
    """Items per category, for training and validation together. By default, all."""
    size: int | None = option(None, "PIXELS", minimum=16, maximum=4096)
    """The side length for a corpus of images, which are all held on the device as bytes. By default, 32."""


class TrainingOptions(common.OutputOptions, _HyperparameterOptions):
    """Train a network from scratch with and without an attention module, and compare them."""

    attention: MultiValue[str] = option(("gam",), "NAME", choices=(*MODULES, BASELINE))
    """The modules to compare with the baseline, none, which is always added. The command requires it."""
    seeds: MultiValue[int] = option((0, 1, 2), "N", max_count=MAX_COUNT)
    """The random seeds. Each module is trained once per seed."""

    def finalize(self) -> None:
        """Put the baseline first in `attention`, reject multiple devices, and validate any `model`."""
        self.attention = tuple(dict.fromkeys([BASELINE, *self.attention]))
        if len(self.device) > 1:
            raise InputError(
                f"a comparison trains on one {format_option('device')}; got {len(self.device)}. "
                f"Give each device its own run and {format_option('seeds')}"
            )
        if self.model:
            self.validate_model(self.model)

    @property
    def module_names(self) -> tuple[str, ...]:
        """The compared modules: `attention` without the baseline, which comes first."""
        return self.attention[1:]

    def validate_model(self, model: str) -> None:
        """Raise an InputError if the architecture `model` does not support `attention` or `sites`."""
        supported = MODEL_DEFAULTS[model].modules
        if names := [name for name in self.module_names if name not in supported]:
            raise InputError(
                f"{model} has no convolutional maps for {names[0]}; it takes {', '.join(supported)}"
            )
        if self.sites and (supported != MODULES or set(self.module_names) <= {"gam"}):
            raise InputError(
                f"{format_option('sites')} is for modules other than gam, in a convolutional network"
            )


class NetworkOptions(_HyperparameterOptions, kw_only=False):
    """The options of one network of a comparison. They can be read from the comparison's config file."""

    attention: str = option(None, choices=(*MODULES, BASELINE))
    """The network's module, or none for the baseline. Required."""
    seed: int = 0
    """The network's random seed."""

    ignored_config_keys = ("seeds", "out", "overwrite")
