"""The supported transformers architectures, and how each encoder is adapted to serve as a backbone."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from bioattn.models import huggingface_frontends
from bioattn.models.frontends import Frontend, Waveform


class EncoderOptions(NamedTuple):
    """The arguments of `Backbone` that depend on an encoder's architecture and processor."""

    frontend: Frontend
    patches: tuple[int, int] | None = None
    features: str = "output[pooler_output]"


class Family(NamedTuple):
    """How to load and wrap one architecture."""

    encoder_path: str
    prepare: Callable[[Any, Any, float], EncoderOptions]
    """Takes (encoder, processor, window in seconds), and modifies the encoder in place."""
    stem_sites: Mapping[str, str] = MappingProxyType({})
    """By name, the paths of any sites before the transformer blocks."""
    load_options: Mapping[str, Any] = MappingProxyType({})  # for `from_pretrained`

    @property
    def encoder_class(self) -> Any:
        return resolve_name(f"transformers.models.{self.encoder_path}")


class ClassToken(nn.Module):
    """Replaces ViT's pooler, a dense layer for which most checkpoints have no weights."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


def _prepare_whisper(model: Any, processor: Any, seconds: float) -> EncoderOptions:
    """Truncate `model`'s position embeddings to `seconds`, and return the front end of its `processor`."""
    rate, hop = processor.sampling_rate, processor.hop_length
    seconds = min(seconds, 2 * model.config.max_source_positions * hop / rate)
    frontend = huggingface_frontends.WhisperMel(rate, seconds, processor.feature_size, processor.n_fft, hop)
    model.config.max_source_positions = length = frontend.frames // 2
    model.embed_positions = nn.Embedding.from_pretrained(model.embed_positions.weight[:length].clone())
    return EncoderOptions(frontend, features="output[last_hidden_state]")


def _prepare_wav2vec2(model: Any, processor: Any, seconds: float) -> EncoderOptions:
    """Fold `model`'s weight norm, which cannot be pickled for workers; then `_prepare_waveform_encoder`."""
    embedding = model.encoder.pos_conv_embed
    conv = embedding.conv
    options = {"kernel_size": conv.kernel_size, "padding": conv.padding, "groups": conv.groups}
    embedding.conv = nn.Conv1d(conv.in_channels, conv.out_channels, **options)
    embedding.conv.weight, embedding.conv.bias = nn.Parameter(conv.weight.detach()), conv.bias
    return _prepare_waveform_encoder(model, processor, seconds)


def _prepare_waveform_encoder(model: Any, processor: Any, seconds: float) -> EncoderOptions:
    """Turn off `model`'s SpecAugment and LayerDrop, and return a `seconds`-long front end for `processor`."""
    # Many checkpoints lack the vector that masks frames in pretraining, which would then be random.
    model.masked_spec_embed, model.config.apply_spec_augment = None, False
    model.config.layerdrop = 0.0  # joint training must run every site
    # In bfloat16, wav2vec2-base-960h has errors of 4% from its convolutions and 30% from its last attention.
    for module in (model.feature_extractor, model.encoder.pos_conv_embed, model.encoder.layers[-1].attention):
        module.needs_float32 = True
    standard_class: type[Waveform] = huggingface_frontends.StandardWaveform
    features = "output[last_hidden_state]"
    if processor.return_attention_mask:  # mask the padding, as the processor does
        model.register_forward_pre_hook(_add_attention_mask, with_kwargs=True)
        model.register_forward_hook(_add_masked_mean, with_kwargs=True)
        standard_class, features = huggingface_frontends.MaskedStandardWaveform, "output[pooler_output]"
    frontend_class = standard_class if processor.do_normalize else Waveform
    return EncoderOptions(frontend_class(processor.sampling_rate, seconds), features=features)


def _prepare_ast(model: Any, processor: Any, seconds: float) -> EncoderOptions:
    """Truncate `model`'s position embeddings to `seconds`, and return its front end and patch grid."""
    config, embeddings, rate = model.config, model.embeddings, processor.sampling_rate
    scaling = (processor.mean, processor.std) if processor.do_normalize else ()
    seconds = min(seconds, config.max_length / huggingface_frontends.KaldiBank.frame_rate)
    frontend = huggingface_frontends.KaldiBank(rate, seconds, processor.num_mel_bins, *scaling)
    _, full_width = embeddings.get_shape(config)
    config.max_length = frontend.depict(frontend.noise(1)).shape[-1]
    rows, columns = embeddings.get_shape(config)
    # Keep the two special tokens, and truncate each row of patches.
    indices = [0, 1, *(2 + row * full_width + column for row in range(rows) for column in range(columns))]
    embeddings.position_embeddings = nn.Parameter(embeddings.position_embeddings[:, indices].detach())
    return EncoderOptions(frontend, (rows, columns))


def _prepare_image_encoder(model: Any, processor: Any, seconds: float) -> EncoderOptions:
    """Return the front end of `processor` and the patch grid of `model`. `seconds` is unused."""
    pixels = huggingface_frontends.convert_image_processor(processor)
    rows, columns = np.floor_divide(pixels.form.shape, model.config.patch_size).tolist()
    return EncoderOptions(pixels, (rows, columns))


def _prepare_vit(model: Any, processor: Any, seconds: float) -> EncoderOptions:
    """Make `model` pool by its class token, and return its front end and patch grid. `seconds` is unused."""
    model.pooler = ClassToken()
    return _prepare_image_encoder(model, processor, seconds)


def _add_attention_mask(encoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Forward pre-hook: mask the trailing zeros of each waveform, unless the caller passes a mask."""
    sounds = args[0] if args else kwargs["input_values"]
    return args, {"attention_mask": huggingface_frontends.compute_sample_mask(sounds).long()} | kwargs


def _add_masked_mean(encoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Forward hook: set `output["pooler_output"]` to the mean unmasked frame, as transformers' heads do."""
    frames = output.last_hidden_state  # (item, frame, channel)
    mask = encoder._get_feature_vector_attention_mask(frames.shape[1], kwargs["attention_mask"]).unsqueeze(-1)
    output["pooler_output"] = (frames * mask).sum(1) / mask.sum(1)


FAMILIES = {
    "whisper": Family(
        "whisper.modeling_whisper.WhisperEncoder",
        _prepare_whisper,
        stem_sites={"conv1": "gelu", "conv2": "gelu#2"},
        load_options={"key_mapping": {r"^(model\.)?encoder\.": ""}},
    ),
    "wav2vec2": Family("wav2vec2.Wav2Vec2Model", _prepare_wav2vec2),
    "hubert": Family("hubert.HubertModel", _prepare_wav2vec2),
    "wavlm": Family("wavlm.WavLMModel", _prepare_wav2vec2),
    "data2vec-audio": Family("data2vec.Data2VecAudioModel", _prepare_waveform_encoder),
    "audio-spectrogram-transformer": Family("audio_spectrogram_transformer.ASTModel", _prepare_ast),
    "vit": Family("vit.ViTModel", _prepare_vit, load_options={"add_pooling_layer": False}),
    "dinov2": Family("dinov2.Dinov2Model", _prepare_image_encoder),
    "clip": Family("clip.CLIPVisionModel", _prepare_image_encoder),
}
