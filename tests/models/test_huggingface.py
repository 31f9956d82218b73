"""Encoders from transformers, each compared with its own processor and with a forward hook."""

import copy
import functools
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from reference import compute_relative_error, make_gain_edit

import bioattn
from bioattn import InputError
from bioattn.attention.mechanisms.rules import Multiplicative, RuleModulation
from bioattn.corpora.decoding.images import resize_and_crop
from bioattn.models import huggingface
from bioattn.models.cloning import copy_model
from bioattn.models.engine.batch_scoring import Branch, score_branches
from bioattn.models.engine.executor_selection import select_executor
from bioattn.models.engine.graph_executor import GraphExecutor

CPU = torch.device("cpu")
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
BLOCKS |= {"initializer_range": 0.2}
PATCHES = BLOCKS | {"image_size": 32, "patch_size": 8}
STEM = BLOCKS | {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (40, 16)}
STEM |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "vocab_size": 4}
STABLE_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
WHISPER = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "num_mel_bins": 20, "init_std": 0.2}
WHISPER |= {f"{part}_attention_heads": 2 for part in ("encoder", "decoder")}
WHISPER |= {f"{part}_ffn_dim": 16 for part in ("encoder", "decoder")}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}

# Builders of (model, processor), as typically published: with a head, a decoder or a text tower.
TINY_MODELS = {
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)),
        hf.WhisperFeatureExtractor(feature_size=20),
    ),
    "wav2vec2": lambda: (hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**STEM)), hf.Wav2Vec2FeatureExtractor()),
    "hubert": lambda: (hf.HubertModel(hf.HubertConfig(**STEM, **STABLE_NORM)), hf.Wav2Vec2FeatureExtractor()),
    "wavlm": lambda: (hf.WavLMModel(hf.WavLMConfig(**STEM)), hf.Wav2Vec2FeatureExtractor(do_normalize=False)),
    "xls-r": lambda: (
        hf.Wav2Vec2ForPreTraining(hf.Wav2Vec2Config(**STEM, **STABLE_NORM)),
        hf.Wav2Vec2FeatureExtractor(return_attention_mask=True),
    ),
    "data2vec": lambda: (
        hf.Data2VecAudioModel(hf.Data2VecAudioConfig(**STEM, conv_pos_kernel_size=3)),
        hf.Wav2Vec2FeatureExtractor(return_attention_mask=True),
    ),
    "ast": lambda: (
        hf.ASTForAudioClassification(hf.ASTConfig(**BLOCKS, num_mel_bins=48, max_length=200)),
        hf.ASTFeatureExtractor(num_mel_bins=48, max_length=200),
    ),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**PATCHES)),
        hf.ViTImageProcessor(size={"height": 32, "width": 32}),
    ),
    "dinov2": lambda: (
        hf.Dinov2Model(hf.Dinov2Config(**PATCHES | {"image_size": 64})),
        hf.BitImageProcessor(**CROPPED, image_mean=[0.2, 0.4, 0.6], image_std=[0.3, 0.2, 0.1]),
    ),
    "clip": lambda: (
        hf.CLIPModel(hf.CLIPConfig(vision_config=PATCHES, text_config=BLOCKS, projection_dim=4)),
        hf.CLIPImageProcessor(**CROPPED),
    ),
}


class SavedModel(NamedTuple):
    directory: Path
    model: Any
    processor: Any
    backbone: bioattn.Backbone


@pytest.fixture(scope="module")
def get_saved(tmp_path_factory):
    """Return a memoized function that saves a family's tiny model and loads it as a backbone."""

    @functools.cache
    def save_and_load(family):
        directory = tmp_path_factory.mktemp(family)
        torch.manual_seed(0)
        model, processor = TINY_MODELS[family]()
        model.eval().save_pretrained(directory)
        processor.save_pretrained(directory)
        return SavedModel(directory, model, processor, bioattn.load_backbone(directory))

    return save_and_load


def make_stimuli(backbone):
    """Return three stimuli. Sounds differ greatly in level, and one is half silence."""
    stimuli = backbone.frontend.noise(3).astype(np.float32)
    if backbone.frontend.modality == "audio":
        stimuli *= np.array([[0.01], [1], [10]], np.float32)
        stimuli[1, :8000] = 0
    return stimuli


def assert_matches_processor(backbone, processor):
    """Assert that the backbone's front end reproduces the output of the transformers processor."""
    if backbone.frontend.modality == "vision":
        coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8))
        image = coarse.resize((450, 300), Image.Resampling.BICUBIC)
        actual = backbone.preprocess([resize_and_crop(image, backbone.frontend.form)])
        expected = processor(image, return_tensors="pt").pixel_values
        assert (actual - expected).abs().max() < 2.1 / 255 / min(backbone.frontend.std)
        return
    sounds = make_stimuli(backbone)
    for actual, sound in zip(backbone.preprocess(sounds), sounds, strict=True):
        expected = next(iter(processor(sound, sampling_rate=16000, return_tensors="pt").values()))[0]
        torch.testing.assert_close(actual, expected[tuple(map(slice, actual.shape))], atol=1e-3, rtol=1e-4)


def register_edit_hook(model, site, edit):
    """Apply `edit` with a torch hook. Whisper's rectifiers are functions, so the next layer is hooked."""

    def apply_before_positions(module, args):
        positions = model.embed_positions.weight
        return edit((args[0] - positions).mT).mT + positions, *args[1:]

    def apply_to_output(module, args, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    if site.name == "conv1":
        return model.conv2.register_forward_pre_hook(lambda module, args: edit(args[0]))
    if site.name == "conv2":
        return model.layers[0].register_forward_pre_hook(apply_before_positions)
    return model.get_submodule(site.point).register_forward_hook(apply_to_output)


@torch.no_grad()
def compute_reference_features(model, inputs):
    output = model(inputs)
    return output.pooler_output if "pooler_output" in output else output.last_hidden_state.mean(1)


def assert_matches_hooks(backbone, stimuli, tolerance=1e-4):
    """Assert that a gain at each site gives the same features in the graph executor as with a torch hook."""
    sites, model, inputs = backbone.sites, backbone.model, backbone.preprocess(stimuli)
    executor = select_executor(backbone, [site.point for site in sites], stimuli, CPU, "float32")
    assert isinstance(executor, GraphExecutor)
    f = torch.linspace(-1, 0.6, sites[0].channels)
    modulations = [RuleModulation(site, Multiplicative(), site.reshape_to_pattern(f[None])) for site in sites]
    branches = [Branch([modulation], [0.5]) for modulation in modulations]
    actual = score_branches(executor, stimuli, branches, lambda outputs: outputs["features"])
    baseline = compute_reference_features(model, inputs)
    for site, branch in zip(sites, branches, strict=True):
        with register_edit_hook(model, site, make_gain_edit(f, 0.5, channels_last="block" in site.name)):
            expected = compute_reference_features(model, inputs)
        assert compute_relative_error(baseline, expected) > 2 * tolerance, "the gain has no effect"
        assert compute_relative_error(actual[branch, 0.5], expected) < tolerance


@pytest.mark.parametrize("family", TINY_MODELS)
def test_family_matches_processor_hooks_and_checkpoint(family, get_saved):
    _, model, processor, backbone = get_saved(family)
    stem = ["conv1", "conv2"] if family == "whisper" else []
    assert [site.name for site in backbone.sites] == [*stem, "block1", "block2"]
    assert_matches_processor(backbone, processor)
    assert_matches_hooks(backbone, make_stimuli(backbone))

    checkpoint = model.state_dict()
    for name, weight in backbone.model.named_parameters():
        matches = (torch.equal(weight, tensor) for key, tensor in checkpoint.items() if key.endswith(name))
        assert any(matches) or "pos" in name, f"{name} is not from the checkpoint"


@torch.no_grad()
def test_short_window_truncates_position_embeddings(get_saved):
    _, model, _, backbone = get_saved("whisper")
    assert torch.equal(backbone.model.embed_positions.weight, model.model.encoder.embed_positions.weight[:50])
    _, model, processor, backbone = get_saved("ast")
    sounds = make_stimuli(backbone)
    padded = processor(list(sounds), sampling_rate=16000, return_tensors="pt").input_values
    full, truncated = (
        model.base_model.embeddings(padded),
        backbone.model.embeddings(backbone.preprocess(sounds)),
    )
    assert backbone.sites[0].grid == (4, 9)
    torch.testing.assert_close(truncated[:, :2], full[:, :2])
    expected = full[:, 2:].unflatten(1, (4, 19))[:, :, :9].flatten(1, 2)
    torch.testing.assert_close(truncated[:, 2:], expected, atol=1e-3, rtol=1e-3)


def build_padded_clips(backbone):
    """Return clips of three lengths, and the same in windows that end in zeros."""
    clips = [
        sound[:length] for sound, length in zip(backbone.frontend.noise(3), (5000, 9999, 16000), strict=True)
    ]
    return clips, np.stack([np.pad(clip, (0, 16000 - len(clip))) for clip in clips])


def test_kaldi_bank_pads_like_processor(get_saved):
    _, _, processor, backbone = get_saved("ast")
    clips, windows = build_padded_clips(backbone)
    expected = processor(clips, sampling_rate=16000, return_tensors="pt").input_values[:, :98]
    torch.testing.assert_close(backbone.preprocess(windows), expected, atol=1e-3, rtol=1e-4)
    assert expected[0, -1, 0].item() == pytest.approx(0.467, abs=1e-3)


@pytest.mark.parametrize("family", ["xls-r", "data2vec"])
@torch.no_grad()
def test_masked_encoder_matches_processor_on_padded_clips(family, get_saved):
    _, model, processor, backbone = get_saved(family)
    clips, windows = build_padded_clips(backbone)
    batch = processor(clips, sampling_rate=16000, padding=True, return_tensors="pt")
    inputs = backbone.preprocess(windows)
    torch.testing.assert_close(inputs, batch.input_values)
    expected = model.base_model(**batch).last_hidden_state
    torch.testing.assert_close(pickle.loads(pickle.dumps(backbone))(inputs).last_hidden_state, expected)
    features = backbone.outputs(inputs, {})["features"]
    torch.testing.assert_close(features[0], expected[0, :15].mean(0))  # 5,000 samples give 15 frames
    assert backbone.outputs(torch.zeros(1, 16000), {})["features"].isfinite().all()


@pytest.mark.slow
def test_masked_encoder_keeps_mask_in_graph_executor(get_saved):
    backbone = get_saved("xls-r").backbone
    assert_matches_hooks(backbone, build_padded_clips(backbone)[1])


def test_load_backbone_accepts_rectangular_patch_size(tmp_path):
    hf.ViTModel(hf.ViTConfig(**PATCHES | {"patch_size": [8, 16]})).save_pretrained(tmp_path)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    assert bioattn.load_backbone(tmp_path).sites[0].grid == (4, 2)


def test_load_backbone_disables_hub_kernels(get_saved):
    directory, _, _, backbone = get_saved("dinov2")
    assert not backbone.model.use_kernels
    model = hf.AutoModel.from_pretrained(directory)
    model._use_kernels = True  # the default where the `kernels` package is installed
    assert not bioattn.load_backbone(model).model.use_kernels
    assert not copy_model(model).use_kernels


@torch.no_grad()
def test_vit_features_equal_classifier_input(get_saved):
    _, model, _, backbone = get_saved("vit")
    inputs = backbone.preprocess(make_stimuli(backbone))
    torch.testing.assert_close(
        model.classifier(backbone.outputs(inputs, {})["features"]), model(inputs).logits
    )


def test_load_backbone_takes_window_from_corpus_and_preserves_model(get_saved, voices):
    directory, _, _, backbone = get_saved("whisper")
    model, long_corpus = hf.AutoModel.from_pretrained(directory), copy.copy(voices)
    object.__setattr__(long_corpus, "items", voices.items.assign(seconds=1.3))
    loaded = bioattn.load_backbone(model, long_corpus)
    assert (loaded.frontend.seconds, loaded.sites[-1].grid) == (1.5, (75,))
    assert model.config.max_source_positions == len(model.encoder.embed_positions.weight) == 1500
    assert torch.equal(loaded.model.conv1.weight, backbone.model.conv1.weight)
    assert "WhisperMel(rate=16000, seconds=1.0, bands=20" in repr(backbone)


@torch.no_grad()
def test_wav2vec2_output_survives_pickling(get_saved):
    _, model, _, backbone = get_saved("wav2vec2")
    inputs = backbone.preprocess(make_stimuli(backbone))
    actual = pickle.loads(pickle.dumps(backbone))(inputs).last_hidden_state
    torch.testing.assert_close(actual, model.base_model(inputs).last_hidden_state)


def test_digest_depends_on_frontend_and_not_on_seed(get_saved):
    directory, _, _, backbone = get_saved("wav2vec2")
    assert bioattn.load_backbone(f"hf/{directory}", seed=1).digest() == backbone.digest()
    assert backbone.changed(frontend=bioattn.Waveform()).digest() != backbone.digest()


def test_load_backbone_rejects_incomplete_or_unsupported_repository(get_saved, tmp_path, monkeypatch):
    directory, model, processor, _ = get_saved("dinov2")
    with pytest.raises(InputError, match="names no repository"):
        bioattn.load_backbone(hf.Dinov2Model(hf.Dinov2Config(**PATCHES)))
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cannot get the processor"):
        bioattn.load_backbone(tmp_path)
    type(processor)(do_center_crop=False).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="to one size"):
        bioattn.load_backbone(tmp_path)
    config = json.loads((directory / "config.json").read_text("utf-8"))
    for overrides, message in [
        (
            {"num_hidden_layers": 3, "stage_names": None, "out_features": None, "out_indices": None},
            "lacks 18",
        ),
        ({"model_type": "bert"}, r"type bert, not one of whisper, .*, clip; wrap it yourself"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | overrides), "utf-8")
        with pytest.raises(InputError, match=message):
            bioattn.load_backbone(tmp_path)
    monkeypatch.setattr(huggingface, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install transformers"):
        bioattn.load_backbone("hf/openai/whisper-tiny")


@pytest.fixture(scope="module")
def get_observer(get_saved, hums):
    """Return a memoized function from a family's name to an observer of `hums`."""
    options = {"task": "readout", "fit_items": 10, "fit_trials": 8, "precision": "float32"}
    return functools.cache(lambda family: bioattn.Observer(get_saved(family).backbone, hums, **options))


def compute_gains(observer, mechanism, trials, layer="block1"):
    """Return the (trial, token, channel) gains that the engine applies at β = 0.25."""
    (modulation,) = observer.using(mechanism).attention(trials, layer).modulations
    return modulation(torch.ones(len(trials), *modulation.site.shape), 0.25)


@pytest.mark.parametrize(("axis", "averaged_axis"), [("freq", 2), ("time", 1)])
def test_tuning_gain_varies_over_one_patch_axis(axis, averaged_axis, get_observer):
    observer = get_observer("ast")
    backbone, activity = observer.backbone, []
    with register_edit_hook(backbone.model, backbone.sites[0], activity.append):
        compute_reference_features(backbone.model, backbone.preprocess(observer.clean_fit.render()))
    means = activity[0][:, 2:].unflatten(1, (4, 9)).mean(averaged_axis).numpy()
    f = bioattn.tuning_values(means.reshape(len(means), -1), observer.clean_fit.cues).loc["low"].to_numpy()
    expected = torch.tensor(1 + 0.25 * f).float().view(1, -1, 16).unsqueeze(averaged_axis).expand(1, 4, 9, 16)
    gains = compute_gains(observer, f"tuning-{axis}", observer.trials(1, "low"))
    torch.testing.assert_close(gains[:, 2:], expected.flatten(1, 2).clamp(min=0), atol=1e-3, rtol=0)
    assert (gains[:, :2] == 1).all()


@pytest.mark.parametrize(("family", "mechanism"), [("wav2vec2", "spatial-time"), ("ast", "spatial")])
def test_spatial_gain_matches_target_interval(family, mechanism, get_observer):
    observer = get_observer(family)
    trials, site = observer.trials(4, "low"), observer.backbone.sites[0]
    gains = compute_gains(observer, mechanism, trials)[..., 0]
    if site.patches:  # the low voice is in the first of four rows
        assert (gains[:, 2 + 9 :] == 0.75).all()
        gains = gains[:, 2 : 2 + 9]
    edges = np.linspace(0, 1, site.grid[-1] + 1)
    left, right = trials.boxes[:, 2:3], trials.boxes[:, 3:]
    assert np.array_equal(gains == 1.25, (edges[:-1] >= left) & (edges[1:] <= right))
    assert np.array_equal(gains == 0.75, (edges[1:] <= left) | (edges[:-1] >= right))


@pytest.mark.parametrize(
    ("family", "mechanism"),
    [("wav2vec2", "learned-time"), ("wav2vec2", "tuning-time"), ("ast", "gradient-freq")],
)
def test_axis_gain_varies_over_tokens(family, mechanism, get_observer):
    observer = get_observer(family)
    # Validate on the training batch: on other trials, a random network's best state may be its initial one.
    observer.fitting("low").validation_batches = range(1)
    assert compute_gains(observer, mechanism, observer.trials(1, "low"))[0, 2:].std(0).min() > 0


@pytest.mark.parametrize("mechanism", ["tuning-freq", "spatial"])
def test_attention_reports_missing_frequency_axis(mechanism, get_observer):
    observer = get_observer("wav2vec2")
    with pytest.raises(InputError, match=r"needs a frequency axis, .* block1 has only time"):
        compute_gains(observer, mechanism, observer.trials(1, "low"))


def test_spatial_gain_on_patches_skips_class_token(get_saved, pictures):
    observer = bioattn.Observer(
        get_saved("vit").backbone, pictures, display="array", fit_items=2, precision="float32"
    )
    trials = observer.trials(4, "a")
    gains = compute_gains(observer, "spatial", trials)
    assert (gains[:, 0] == 1).all()
    for box, actual in zip((4 * trials.boxes).astype(int), gains[:, 1:].unflatten(1, (4, 4)), strict=True):
        expected = torch.full((4, 4, 16), 0.75)
        expected[box[0] : box[1], box[2] : box[3]] = 1.25
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("family", ["vit", "dinov2", "clip", "ast"])
def test_backbone_marks_unread_patches_at_last_block(family, get_saved):
    backbone = get_saved(family).backbone
    assert [site.patches_reach_features for site in backbone.sites] == [True, False]


def test_backbone_keeps_patches_that_features_average(get_saved):
    vit = get_saved("vit").backbone
    backbone = bioattn.Backbone(vit.model, vit.frontend, features="output[last_hidden_state]", patches=(4, 4))
    assert [site.patches_reach_features for site in backbone.sites] == [True, True]


class LeftHalf(bioattn.Source):
    def values(self, observer, site, trials):
        return np.array([1, 1, -1, -1]).reshape(1, 1, 1, 4)


@pytest.mark.parametrize("mechanism", ["spatial", "tuning+spatial", LeftHalf()])
def test_attention_rejects_patch_gain_at_last_block(mechanism, get_saved, pictures):
    options = {"display": "array", "fit_items": 2, "precision": "float32"}
    observer = bioattn.Observer(get_saved("vit").backbone, pictures, mechanism, **options)
    trials = observer.trials(4, "a")
    with pytest.raises(InputError, match="cannot change the features from block2"):
        observer.attention(trials, "block2")
    assert len(observer.attention(trials, "together").modulations) == 2


def test_attention_rejects_frequency_gain_at_last_block(get_observer):
    observer = get_observer("ast")
    with pytest.raises(InputError, match="tuning-freq acts only on patches"):
        compute_gains(observer, "tuning-freq", observer.trials(1, "low"), "block2")


def test_sequence_axis_is_time_unless_tokens_are_patches(get_saved):
    layers = torch.nn.Unflatten(1, (1, -1)), torch.nn.Conv1d(1, 4, 64, 64), torch.nn.ReLU()
    assert bioattn.Backbone(torch.nn.Sequential(*layers), bioattn.Waveform()).sites[0].axes == ("time",)
    ast = get_saved("ast").backbone
    assert bioattn.Backbone(ast.model, ast.frontend).sites[0].axes == ()
    for patches, message in [((9, 9), "too few"), (4, r"\(rows, columns\)")]:
        with pytest.raises(InputError, match=message):
            bioattn.Backbone(ast.model, ast.frontend, patches=patches)


@torch.no_grad()
def test_wav2vec2_convolutions_stay_float32_in_bfloat16_executor(get_saved):
    backbone = get_saved("wav2vec2").backbone.changed(sites=["feature_extractor", "encoder.layers.0"])
    points, stimuli = [site.point for site in backbone.sites], make_stimuli(backbone)
    actual, expected = {}, {}

    def make_recording_edits(activity):
        return {point: functools.partial(activity.setdefault, point) for point in points}

    backbone.outputs(backbone.preprocess(stimuli), make_recording_edits(expected))
    GraphExecutor(backbone, CPU, torch.bfloat16, points)(stimuli, make_recording_edits(actual))
    stem_error, block_error = (compute_relative_error(actual[point], expected[point]) for point in points)
    assert stem_error < 1e-5 < 1e-3 < block_error


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("repository", "site_count"),
    [("openai/whisper-tiny", 6), ("facebook/wav2vec2-base-960h", 12), ("facebook/dinov2-small", 12)],
)
def test_pretrained_encoder_matches_processor_and_hooks(repository, site_count, voices, gratings, capfd):
    backbone = bioattn.load_backbone(f"hf/{repository}")
    assert len(backbone.sites) == site_count
    assert "UNEXPECTED" not in capfd.readouterr().err
    is_audio = backbone.frontend.modality == "audio"
    processor = (hf.AutoFeatureExtractor if is_audio else hf.AutoImageProcessor).from_pretrained(repository)
    assert_matches_processor(backbone, processor)
    stimuli = bioattn.sample_trials(backbone, voices if is_audio else gratings, 2)
    assert_matches_hooks(backbone, np.asarray(stimuli, np.float32)[:2], tolerance=1e-3)
