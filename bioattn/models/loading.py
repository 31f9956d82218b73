"""Load a backbone from a model's name, directory, factory function or instance."""

import os
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from bioattn._core import devices, plugins
from bioattn._core.errors import InputError, format_option, make_unknown_choice_error
from bioattn._core.presets import WINDOW_RANGE
from bioattn.corpora import Corpus, load_corpus
from bioattn.models.audio_cnn import build_audio_cnn, build_log_mel, train_audio_cnn
from bioattn.models.backbone import Backbone
from bioattn.models.cloning import make_untrained_copy
from bioattn.models.huggingface import is_from_transformers, load_transformers_backbone
from bioattn.models.names import BUILT_IN_NAMES, TRAINS_IN_NOISE
from bioattn.models.timm_models import load_timm_backbone
from bioattn.models.tracing.validation import unwrap_model
from bioattn.models.training.loop import use_seed
from bioattn.models.vgg16 import load_vgg16

Model = str | os.PathLike[str] | nn.Module | Backbone

PRETRAINED: dict[str, Callable[[], Backbone]] = {"vgg16": load_vgg16}


def load_backbone(
    model: Model,
    corpus: Corpus | str | os.PathLike[str] | None = None,
    *,
    sites: Sequence[str] | str | None = None,
    window: float | None = None,
    untrained: bool = False,
    seed: int = 0,
    device: str | None = None,
) -> Backbone:
    """Load a network with its front end and its sites.

    Args:
        model: "vgg16", "audio-cnn", "timm/<name>", "hf/<repository>", a directory from `save_pretrained`,
            "module:function", a timm or transformers model, or a `Backbone`. "audio-cnn" is trained in
            noise, and "audio-cnn-clean" is the same network trained in silence. A timm name or a repository
            may end in "@<revision>": a branch, a tag or a commit hash.
        corpus: A `Corpus`, or the name or path of one. Required for "audio-cnn", which is trained on its fit
            split at first use and then cached. It also sets the default `window`, which is otherwise 1 s.
        sites: The paths of the modules whose outputs attention modulates. By default, the model's own sites.
        window: The input length in seconds, from 0.25 to 30, of the audio CNN or a speech model from Hugging
            Face. A longer clip is cropped to its loudest segment. By default, enough for 95% of fit clips.
        untrained: Whether to give the same architecture random weights, as a control. Default False.
        seed: The seed of those weights, and of the training of "audio-cnn". Default 0.
        device: Where "audio-cnn" is trained: "cpu", "cuda", "cuda:1" or "mps". By default, the fastest.

    Returns:
        The frozen network.

    Examples:
        >>> backbone = load_backbone("audio-cnn", "voices", untrained=True)
        >>> [site.name for site in backbone.sites]
        ['conv1', 'conv2', 'conv3', 'conv4', 'conv5', 'conv6']
    """
    corpus = None if corpus is None else load_corpus(corpus)
    backbone = build_backbone(model, corpus, sites=sites, window=window, untrained=untrained, seed=seed)
    if corpus is not None and needs_training(model, untrained):
        train_audio_cnn(backbone, corpus, seed, devices.find_device(device))
    return backbone


def is_audio_cnn_name(model: Model) -> bool:
    return isinstance(model, str) and model in TRAINS_IN_NOISE


def needs_training(model: Model, untrained: bool) -> bool:
    """Return whether `model` names an audio CNN that `train_audio_cnn` must train: never if `untrained`."""
    return is_audio_cnn_name(model) and not untrained


def build_backbone(
    model: Model,
    corpus: Corpus | None,
    *,
    sites: Sequence[str] | str | None = None,
    window: float | None = None,
    untrained: bool = False,
    seed: int = 0,
) -> Backbone:
    """Build a backbone from the arguments that `load_backbone` documents, but train no audio CNN."""
    (minimum, maximum), option = WINDOW_RANGE, format_option("window")
    if window is not None and not (isinstance(window, Real) and minimum <= float(window) <= maximum):
        raise InputError(f"{option} must be from {minimum:g} to {maximum:g} seconds; got {window!r}")
    with use_seed(seed):
        loaded: object = model
        if isinstance(model, str) and model.startswith("timm/"):
            # The sites are passed now, since some architectures have no default sites.
            loaded, sites = load_timm_backbone(model, sites), None
        elif isinstance(model, str | os.PathLike):
            loaded = _load_by_name(os.fspath(model), corpus, window, seed)
        if is_from_transformers(loaded):
            loaded = load_transformers_backbone(loaded, window or _get_default_window(corpus))
    if isinstance(loaded, nn.Module | ExportedProgram):
        backbone = Backbone(unwrap_model(loaded), sites=sites, name=model if isinstance(model, str) else None)
    elif isinstance(loaded, Backbone):
        backbone = loaded.changed(sites=sites) if sites else loaded
    else:
        raise InputError(f"model must be an nn.Module or a bioattn.Backbone; got {type(loaded).__name__}")
    name, frontend = backbone.name, backbone.frontend
    if window and getattr(frontend, "seconds", None) != window:
        raise InputError(f"{option} cannot be set to {window:g} s: {name} takes {frontend}")
    if untrained:
        return backbone.changed(model=make_untrained_copy(backbone.model, seed), name=f"untrained {name}")
    return backbone


def _load_by_name(name: str, corpus: Corpus | None, window: float | None, seed: int) -> object:
    """Load a built-in, Hugging Face or `module:function` `name`. Other arguments are `load_backbone`'s."""
    if name in PRETRAINED:
        return PRETRAINED[name]()
    if name in TRAINS_IN_NOISE:
        return build_audio_cnn(name, corpus, window, seed)
    if name.startswith("hf/") or Path(name, "config.json").expanduser().exists():
        return load_transformers_backbone(name.removeprefix("hf/"), window or _get_default_window(corpus))
    if ":" not in name:
        choices = [*BUILT_IN_NAMES, "timm/<name>", "hf/<repository>", "module:function"]
        raise make_unknown_choice_error("model", name, choices)
    if name.startswith("torchvision.models"):
        raise InputError(f"{name} has random weights; use timm/<name>, or your own function with weights=")
    with plugins.wrap_user_errors(f"cannot build the model {name}"):
        return plugins.import_reference(name)()


def _get_default_window(corpus: Corpus | None) -> float:
    """Return the default input length in seconds: that of the audio CNN, or 1 without an audio corpus."""
    return build_log_mel(corpus).seconds if corpus is not None and corpus.modality == "audio" else 1.0
