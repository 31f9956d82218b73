"""The names of built-in models. The command line uses them, so this module must not import torch."""

TRAINS_IN_NOISE = {"audio-cnn": True, "audio-cnn-clean": False}
"""By the name of each audio CNN: whether noise is added to its training clips."""
BUILT_IN_NAMES = ("vgg16", *TRAINS_IN_NOISE)


def is_model_name(text: str) -> bool:
    """Return whether `text` names a built-in, timm or Hub model. Such a name takes precedence over a path."""
    return text in BUILT_IN_NAMES or text.startswith(("timm/", "hf/"))
