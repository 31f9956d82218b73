"""VGG16 with torchvision's ImageNet weights."""

import torch
from torch import nn

from bioattn.models.backbone import Backbone
from bioattn.models.frontends import Pixels
from bioattn.models.hub_downloads import fetch_file, get_commit_hash, translate_load_errors

REPOSITORY = "timm/vgg16.tv_in1k"
CONVOLUTIONS_PER_BLOCK = (2, 2, 3, 3, 3)
DENSE_PATHS = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}
"""From timm's convolutions to torchvision's dense layers, which the engine can batch across passes."""


def load_vgg16() -> Backbone:
    """Load timm's copy of the weights into torchvision's VGG16, with sites `conv1_1` to `conv5_3`."""
    from safetensors.torch import load_file
    from torchvision.models import vgg16

    with torch.device("meta"):
        model = vgg16(init_weights=False)
    with translate_load_errors("the weights", REPOSITORY):
        path = fetch_file(REPOSITORY, ["model.safetensors"])
        checkpoint = load_file(path)
    state = {}
    for key, tensor in checkpoint.items():
        layer, _, parameter = key.rpartition(".")
        is_dense = layer in DENSE_PATHS and parameter == "weight"
        state[f"{DENSE_PATHS.get(layer, layer)}.{parameter}"] = tensor.flatten(1) if is_dense else tensor
    model.load_state_dict(state, assign=True)
    model.eval().requires_grad_(False)

    blocks = enumerate(CONVOLUTIONS_PER_BLOCK, 1)
    names = [f"conv{block}_{index + 1}" for block, size in blocks for index in range(size)]
    paths = [f"features.{index}" for index, layer in enumerate(model.features) if isinstance(layer, nn.ReLU)]
    sites, revision = dict(zip(names, paths, strict=True)), get_commit_hash(path)
    return Backbone(model, Pixels(), sites=sites, last_map="features.30", name="vgg16", revision=revision)
