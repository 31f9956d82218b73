"""Load pretrained models from timm."""

from collections.abc import Sequence
from difflib import get_close_matches

from bioattn._core.errors import InputError, make_unknown_choice_error, summarize_error
from bioattn.models.backbone import Backbone
from bioattn.models.hub_downloads import fetch_file, get_commit_hash, split_revision, translate_load_errors

DEFAULT_FILENAME = "pytorch_model.bin"


def load_timm_backbone(name: str, sites: Sequence[str] | str | None) -> Backbone:
    """Load `timm/<name>[@<revision>]`, frozen. `sites` are module paths, or None for the default sites."""
    import timm

    model_name, revision = split_revision(name.removeprefix("timm/"))
    if not timm.is_model(model_name):
        names = get_close_matches(model_name, timm.list_pretrained(), n=5, cutoff=0)
        raise make_unknown_choice_error("timm model", model_name, [*names, "or see timm.list_pretrained()"])
    current_name = timm.models.get_deprecated_models().get(model_name) or model_name
    try:
        config = timm.get_pretrained_cfg(current_name) or timm.models.PretrainedCfg()
    except RuntimeError as error:  # an unknown tag
        raise InputError(f"cannot get the weights of {name}: {summarize_error(error)}") from error
    if revision and not config.hf_hub_id:
        raise InputError(f"timm/{model_name} has no repository on the Hub, so it takes no @{revision}")

    overlay, commit = {}, ""
    repository, default_revision = split_revision(config.hf_hub_id or f"timm/{model_name}")
    with translate_load_errors("the weights", repository):
        if config.hf_hub_id:  # given a file, timm makes no request of its own
            filename = config.hf_hub_filename or DEFAULT_FILENAME
            path = fetch_file(repository, _list_filenames(filename), revision or default_revision)
            # `custom_load=True` describes the file at the original URL, and "hf" the one on the Hub.
            overlay = {"file": str(path), "custom_load": str(config.custom_load) == "hf"}
            commit = get_commit_hash(path)
        model = timm.create_model(model_name, pretrained=True, pretrained_cfg_overlay=overlay)
    return Backbone(model.eval().requires_grad_(False), sites=sites, name=name, revision=commit)


def _list_filenames(filename: str) -> list[str]:
    """List the files to try for the checkpoint `filename`: as in timm, safetensors before a `.bin` file."""
    if not filename.endswith(".bin"):
        return [filename]
    stem = filename.removesuffix(".bin")
    if filename in (DEFAULT_FILENAME, f"open_clip_{DEFAULT_FILENAME}"):
        stem = stem.replace("pytorch_", "")
    return [f"{stem}.safetensors", filename]
