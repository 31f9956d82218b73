"""Shared options, and those of the small commands. Base classes fix the order of parameters and help."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from bioattn._core.errors import InputError, format_option
from bioattn._core.logging import suppress_output
from bioattn._core.plugins import use_code_directory
from bioattn._core.presets import MODALITIES, WINDOW_RANGE
from bioattn.experiments.config.fields import MAX_COUNT, MultiValue, Options, get_option_specs, option
from bioattn.experiments.config.toml import resolve_path, to_json_value
from bioattn.models.names import TRAINS_IN_NOISE, is_model_name

if TYPE_CHECKING:
    from bioattn.corpora import Corpus

TORCHVISION_DATASETS = ("cifar10", "cifar100", "mnist", "fashion-mnist")


def resolve_data(data: Any, base: Path) -> Any:
    """Make a `data` path absolute against `base`. A directory shadows a download's name, not a built-in's."""
    from bioattn.corpora.loading import BUILTIN, DOWNLOADS

    if not isinstance(data, str | os.PathLike) or data in (*BUILTIN, "wine"):
        return data
    path = resolve_path(data, base)
    return data if data in (*DOWNLOADS, *TORCHVISION_DATASETS) and not Path(path).is_dir() else path


def resolve_model(model: Any, base: Path) -> Any:
    """Resolve a PathLike or `save_pretrained` directory `model` against `base`; return others as is."""
    if isinstance(model, os.PathLike):
        return resolve_path(model, base)
    if not isinstance(model, str) or is_model_name(model):
        return model
    path = resolve_path(model, base)
    return path if Path(path, "config.json").is_file() else model


class CommonOptions(Options):
    """The options of every command."""

    config: str | os.PathLike[str] | None = option(None, "FILE", is_recorded=False)
    """A TOML file of options, such as the config.toml of an earlier run. Other arguments override it."""
    quiet: bool = option(False, is_recorded=False)
    """Print no plans and no progress bars."""

    ignored_config_keys: ClassVar[tuple[str, ...]] = ()

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Apply the options `quiet`, `code` and `weights` for the duration of a `with` block."""
        from bioattn._core.weight_store import track_trained_weights

        code, weights = getattr(self, "code", None), getattr(self, "weights", None)
        with suppress_output(self.quiet), use_code_directory(code), track_trained_weights(weights):
            yield

    def as_json(self) -> dict[str, Any]:
        """Return the options that a result records, with absolute paths and placeholders for objects."""
        return {
            name: to_json_value(spec.resolve_paths(getattr(self, name), Path()))
            for name, spec in get_option_specs(type(self)).items()
            if spec.is_recorded
        }


class DirectoryOptions(CommonOptions):
    """The option that chooses the output directory."""

    out: str | os.PathLike[str] | None = option(None, "DIR", resolver=resolve_path, is_recorded=False)
    """The output directory. By default, a command creates one in results/, and Python writes no files."""

    @property
    def output_directory(self) -> Path | None:
        return None if self.out is None else Path(self.out).expanduser()


class OutputOptions(DirectoryOptions):
    """The options of a command that can replace an earlier result."""

    overwrite: bool = option(False, is_recorded=False)
    """Replace a different result in the output directory. Your own files are never replaced."""


class CorpusOptions(CommonOptions):
    """The options that select and read a corpus."""

    modality: str | None = option(None, choices=MODALITIES)
    """The modality of the data. By default, it is inferred from the files."""
    data: Any = option(None, "NAME|PATH", resolver=resolve_data)
    """audiomnist, fsdd or imagenette (downloaded once), a directory, a manifest or, in Python, a Corpus. By
    default, the built-in voices or gratings."""
    cue_column: str | None = option(None, "NAME")
    """The manifest column that is cued. By default, it is inferred from the column names."""
    report_column: str | None = option(None, "NAME")
    """The manifest column that the readout task reports. By default, it is inferred from the column names."""
    skip_unreadable: bool = False
    """Skip files that cannot be read."""

    def load_corpus(self, only: list[str] | None = None) -> "Corpus":
        """Load and split the data, restricted to the categories in `only` if it is given."""
        from bioattn.corpora import Corpus, load_corpus

        if not isinstance(self.data, Corpus):
            names = {"modality", "seed", "cue_column", "report_column", "skip_unreadable"} & vars(self).keys()
            return load_corpus(self.data, only=only, **{name: getattr(self, name) for name in names})
        if self.modality not in (None, self.data.modality):
            raise InputError(f"{self.data.name} is {self.data.modality} data, not {self.modality}")
        return self.data


class _SeedOptions(CorpusOptions):
    seed: int = option(0, "N")
    """The random seed of the split, the trials and any training."""


class _DeviceOptions(CommonOptions):
    device: MultiValue[str] = option((), keeps_duplicates=True, max_count=MAX_COUNT)
    """cpu, cuda, cuda:1 or mps. A sweep starts one process per device. By default, the first that works."""

    @property
    def first_device(self) -> str | None:
        """The device of a single process, or None to select the best available."""
        return next(iter(self.device), None)


class HardwareOptions(_DeviceOptions):
    """The options that choose a network's device and floating-point format."""

    precision: str = option("auto", choices=("auto", "float32"))
    """auto uses bfloat16 where that is faster and accurate enough."""


class DataOptions(DirectoryOptions, _SeedOptions):
    """Validate a corpus, summarize it and draw example trials."""


class _WindowOptions(CommonOptions):
    window: float | None = option(None, "SECONDS", minimum=WINDOW_RANGE[0], maximum=WINDOW_RANGE[1])
    """The input duration of the audio CNN or of a speech model from Hugging Face. A longer clip is cropped to
    its loudest segment. By default, long enough for 95% of the fit clips, from 1 to 10 s."""


class PretrainOptions(_WindowOptions, _DeviceOptions, _SeedOptions):
    """Train the audio CNN that sweeps use, ahead of time."""

    model: str = option("audio-cnn", choices=TRAINS_IN_NOISE)
    """audio-cnn is trained in noise, and audio-cnn-clean in silence."""

    def finalize(self) -> None:
        """Default `modality` to audio, and `data` to the built-in audio corpus."""
        self.modality = self.modality or "audio"
        self.data = self.data or MODALITIES["audio"].data


class FigureOptions(OutputOptions):
    """Draw every panel that saved results allow, and an A0 poster."""

    results: MultiValue[str] = option((), resolver=resolve_path)
    """Result files or directories. By default, the results in a source checkout."""
    layout: str | os.PathLike[str] | None = option(None, "FILE", resolver=resolve_path)
    """A TOML file with the poster's title, sections, panels and conclusions. By default, the panels are
    selected automatically, and written to poster.toml for editing."""


class ExportOptions(OutputOptions):
    """Write a sweep's trials as a tidy table, and a draft of its methods."""

    result: str | os.PathLike[str] | None = option(None, "RESULT", resolver=resolve_path)
    """The directory of a sweep, or one task's .nc file. Required."""

    def finalize(self) -> None:
        """Raise an InputError if the option `result` is missing."""
        if self.result is None:
            raise InputError("name the result to export: the directory of a sweep, or one task's .nc file")


class _RequiredModalityOptions(_SeedOptions, kw_only=False):
    modality: str = option(None, choices=MODALITIES)
    """The modality of the data. Required, unless the config file sets it."""


class TuningOptions(OutputOptions, HardwareOptions, _WindowOptions, _RequiredModalityOptions):
    """Measure the tuning of every feature map."""

    model: Any = option(None, "NAME", resolver=resolve_model)
    """vgg16, audio-cnn, audio-cnn-clean (trained with no noise), `timm/<name>`, `hf/<repository>`, a
    directory from save_pretrained, module:function or, in Python, a Backbone or a timm or transformers model.
    By default, audio-cnn for audio and vgg16 for vision. A timm or hf name may end in `@<revision>`."""
    sites: MultiValue[str] = option((), "MODULE")
    """The submodules at which attention acts; 'area#*' makes a site of each call. By default, they are
    discovered in the model."""
    untrained: bool = False
    """Give the model random weights, as a control."""
    fit_items: int | None = option(None, "N", minimum=2)
    """Clean items per category, for tuning and readouts. By default, 35 in vision and 150 in audio."""
    code: str | os.PathLike[str] | None = option(None, "DIR", resolver=resolve_path)
    """The directory from which module:function references are imported. By default, the working directory."""
    weights: str | os.PathLike[str] | None = option(None, "FILE", resolver=resolve_path, is_recorded=False)
    """The weights.safetensors of an earlier run, which its config.toml names. The networks and fits that it
    holds are not trained again. By default, they are loaded from the cache or trained."""

    def finalize(self) -> None:
        """Require `modality`, and default `data` and `model` to those of that modality."""
        if self.modality is None:
            raise InputError(f"give {format_option('modality')} (audio or vision)")
        defaults = MODALITIES[self.modality]
        self.data = defaults.data if self.data is None else self.data
        self.model = defaults.model if self.model is None else self.model

    def as_json(self) -> dict[str, Any]:
        """Return the recorded options. `code` defaults to the working directory if it has a named module."""
        values = super().as_json()
        modules = re.findall(r"(\w+)[\w.]*:\w", str(values))
        if not self.code and any(Path(f"{name}.py").is_file() or Path(name).is_dir() for name in modules):
            values["code"] = str(Path.cwd())
        return values
