"""Split each benchmarked network, up to its features, into sequential stages for the baselines."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchvision.models import VGG

from bioattn import Backbone
from bioattn.models.audio_cnn import AudioCNN


class StageSite(NamedTuple):
    """The index of the stage that contains a site, and the path of the site's module within the stages."""

    stage: int
    path: str


class Stage(nn.Module):
    """A module that computes `function(submodule, x)`."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor], submodule: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.submodule = function, submodule

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.submodule, x)


def split_into_stages(backbone: Backbone) -> tuple[nn.Sequential, list[StageSite]]:
    """Return the feature extractor of `backbone` as an `nn.Sequential`, and the location of each site."""
    model: Any = backbone.model
    if split_transformer := TRANSFORMER_SPLITTERS.get(type(model).__name__):
        modules, attended = split_transformer(model)
    else:
        modules = _split_cnn(model)
        attended = [model.get_submodule(site.point.partition(":")[0]) for site in backbone.sites]
    stages = nn.Sequential(*modules)
    paths = {module: path for path, module in stages.named_modules()}
    return stages, [StageSite(int(paths[m].partition(".")[0]), paths[m]) for m in attended]


def _split_cnn(model: Any) -> list[nn.Module]:
    """Return the stages of a Sequential, a VGG, the audio CNN or timm's ResNet, without the classifier."""
    if isinstance(model, nn.Sequential):
        return list(model)[:-1]
    if isinstance(model, VGG):
        return [*model.features, model.avgpool, nn.Flatten(), model.classifier[:-1]]
    if isinstance(model, AudioCNN):
        return [*model.features, Stage(lambda _, x: x.mean(-1).flatten(1)), model.dense]
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return [model.conv1, model.bn1, model.act1, model.maxpool, *blocks, model.global_pool]


def _split_vit(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    blocks = [Stage(lambda block, x: block(x), block) for block in model.layers]
    return [model.embeddings, *blocks, Stage(lambda norm, x: norm(x[:, 0]), model.layernorm)], [*blocks]


def _split_whisper(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    first, second = nn.GELU(), nn.GELU()
    positions = Stage(lambda table, x: x.mT + table.weight, model.embed_positions)
    blocks = [Stage(lambda block, x: block(x, None), block) for block in model.layers]
    end = Stage(lambda norm, x: norm(x).mean(1), model.layer_norm)
    return [model.conv1, first, model.conv2, second, positions, *blocks, end], [first, second, *blocks]


def _split_wav2vec2(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    projection = Stage(lambda project, x: project(x.mT)[0], model.feature_projection)
    positions = Stage(lambda embed, x: x + embed(x), model.encoder.pos_conv_embed)
    start, blocks = [model.feature_extractor, projection, positions], model.encoder.layers
    return [*start, model.encoder.layer_norm, *blocks, Stage(lambda _, x: x.mean(1))], [*blocks]


TRANSFORMER_SPLITTERS = {
    "ViTModel": _split_vit,
    "WhisperEncoder": _split_whisper,
    "Wav2Vec2Model": _split_wav2vec2,
}
"""By model class, a function that returns the model's stages and its attended modules."""
