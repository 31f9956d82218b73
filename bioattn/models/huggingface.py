"""Load pretrained audio and image encoders with Hugging Face's transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from bioattn._core.errors import InputError
from bioattn.models.backbone import Backbone
from bioattn.models.cloning import copy_model
from bioattn.models.hub_downloads import fetch_file, get_commit_hash, split_revision, translate_load_errors
from bioattn.models.huggingface_families import FAMILIES, Family
from bioattn.models.tracing.site_discovery import is_transformer_block

WRAPPING_REMEDY = (
    "wrap it yourself, as bioattn.Backbone(model, frontend) with Pixels, LogMel or Waveform, or with "
    "StandardWaveform from bioattn.models.huggingface_frontends if its feature extractor has do_normalize"
)


def is_from_transformers(model: object) -> bool:
    """Return whether `model` is a transformers model, other than a wrapper around a timm model."""
    if not isinstance(model, nn.Module) or not hasattr(model, "name_or_path"):
        return False
    return not any(hasattr(module, "pretrained_cfg") for module in model.modules())


class _Repository(NamedTuple):
    """A repository on the Hub, or a local directory from `save_pretrained`."""

    name: str
    directory: Path
    """For a repository on the Hub, its cached snapshot, which may be incomplete."""
    commit: str = ""  # empty for a local directory

    def load(self, subject: str, filename: str, from_pretrained: Callable[..., Any]) -> Any:
        """Return what `from_pretrained` loads from the local files, or from the Hub if one is missing.

        `subject` names the result in errors. Its default file, `filename`, is fetched first, because
        transformers reports a gated or unreachable repository as one that has no weights.
        """
        from huggingface_hub.errors import RemoteEntryNotFoundError

        with translate_load_errors(subject, self.name):
            try:
                return from_pretrained(str(self.directory))
            except OSError:
                if not self.commit:
                    raise
            with suppress(RemoteEntryNotFoundError):
                fetch_file(self.name, [filename], self.commit)
            return from_pretrained(self.name, revision=self.commit)


def load_transformers_backbone(source: Any, seconds: float) -> Backbone:
    """Wrap the encoder of `source` (`repository@revision`, directory or model) for `seconds` of audio."""
    if find_spec("transformers") is None:
        raise InputError("models from Hugging Face need the extra [hf]: pip install transformers")
    is_name = isinstance(source, str)
    if not (location := source if is_name else source.name_or_path):
        raise InputError(
            f"the model names no repository for its preprocessing; use hf/<repository>, or {WRAPPING_REMEDY}"
        )
    with _suppress_transformers_output():
        repository = _locate_repository(location)
        model = _load_encoder(repository) if is_name else _copy_encoder(source)
        family, processor = _get_family(model.config.model_type, location), _load_processor(repository, model)
        options = family.prepare(model, processor, seconds)
    blocks = [path for path, module in model.named_modules() if is_transformer_block(module)]
    return Backbone(
        model.eval().requires_grad_(False),
        sites={**family.stem_sites, **{f"block{depth}": path for depth, path in enumerate(blocks, 1)}},
        name=f"hf/{location if repository.commit else repository.directory.resolve().name}",
        revision=repository.commit if is_name else "",  # a model in memory may have any weights
        **options._asdict(),
    )


def _get_family(model_type: str | None, name: str) -> Family:
    """Return the family of a configuration's `model_type`, or raise an InputError about the model `name`."""
    if family := FAMILIES.get(str(model_type).removesuffix("_vision_model")):  # CLIP's tower, saved alone
        return family
    raise InputError(f"{name} has type {model_type}, not one of {', '.join(FAMILIES)}; {WRAPPING_REMEDY}")


def _locate_repository(name: str) -> _Repository:
    """Resolve a directory, or `repository@revision` on the Hub, whose config.json is fetched if needed."""
    if (directory := Path(name).expanduser()).is_dir():
        return _Repository(str(directory), directory)
    repository, revision = split_revision(name)
    with translate_load_errors("the configuration", repository):
        path = fetch_file(repository, ["config.json"], revision)
    return _Repository(repository, path.parent, get_commit_hash(path))


def _load_encoder(repository: _Repository) -> Any:
    """Load a repository's encoder in float32, without its heads or decoder."""
    from transformers import PreTrainedConfig

    config, _ = repository.load("the configuration", "config.json", PreTrainedConfig.get_config_dict)
    if not config:
        raise InputError(f"{repository.name} has no config.json; save the model with save_pretrained")
    family = _get_family(config.get("model_type"), repository.name)
    # By default, transformers downloads compiled kernels from the Hub and runs them.
    options = {"dtype": "float32", "use_kernels": False, "output_loading_info": True, **family.load_options}
    load_model = partial(family.encoder_class.from_pretrained, **options)
    model, loading_info = repository.load("the weights", "model.safetensors", load_model)
    if missing := sorted(set(loading_info["missing_keys"]) - {"masked_spec_embed"}):
        raise InputError(f"{repository.name} lacks {len(missing)} encoder weights, such as {missing[0]}")
    model.name_or_path = model.config.name_or_path = repository.name  # the same whether cached or downloaded
    return model


def _copy_encoder(model: Any) -> Any:
    """Copy the encoder inside a transformers model, in float32."""
    encoder_class = _get_family(model.config.model_type, type(model).__name__).encoder_class
    for module in model.modules():
        if isinstance(module, encoder_class):
            encoder: Any = copy_model(module).float()
            encoder.reset_kernels()  # only the outermost model records that its layers were replaced
            return encoder
    raise InputError(f"{type(model).__name__} contains no {encoder_class.__name__}; {WRAPPING_REMEDY}")


def _load_processor(repository: _Repository, model: Any) -> Any:
    """Load the image processor or audio feature extractor of `model`, without running remote code."""
    from transformers import AutoFeatureExtractor, AutoImageProcessor

    auto_class: Any = AutoImageProcessor if model.main_input_name == "pixel_values" else AutoFeatureExtractor
    load_processor = partial(auto_class.from_pretrained, trust_remote_code=False)
    return repository.load("the processor", "preprocessor_config.json", load_processor)


@contextmanager
def _suppress_transformers_output() -> Iterator[None]:
    """Hide transformers' progress bars, and its warnings about each unused weight of heads and decoders."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    old_hook = logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(old_hook)
