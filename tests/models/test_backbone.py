"""`Backbone` and `load_backbone`: calls, edits, site lookup and hashes."""

import copy

import numpy as np
import pytest
import timm
import torch
import zoo
from configurable_models import STIMULI, Encoder, build_encoder, compute_engine_features, run_unwrapped
from torch import nn

import bioattn
from bioattn import Backbone, InputError, Pixels


@pytest.mark.parametrize("build_model", [zoo.chain_model, zoo.Branching])
def test_sweep_uses_eval_mode_and_restores_model(build_model, sweep):
    model = zoo.seeded(build_model).train()
    weights = copy.deepcopy(model.state_dict())
    options = {"task": "detection", "attention": ["tuning", "gradient"], "categories": "a", "fit_trials": 16}
    actual = sweep(model=Backbone(model, zoo.SMALL), **options)
    expected = sweep(model=Backbone(zoo.seeded(build_model).eval(), zoo.SMALL), **options)
    assert actual["detection"]["score"].equals(expected["detection"]["score"])
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())


def test_sweep_exports_bfloat16_model_and_restores_torch_settings(sweep):
    model = zoo.seeded(zoo.Residual).bfloat16()
    assert not sweep(model=Backbone(model, zoo.SMALL), task="detection")["detection"].attrs["notes"]
    assert model.head.weight.dtype == torch.bfloat16
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cudnn.deterministic


def test_backbone_protects_input_from_in_place_model():
    def build_backbone(transform):
        return Backbone(zoo.seeded(lambda: nn.Sequential(Encoder(transform), nn.Linear(8, 3))), zoo.SMALL)

    in_place, pure = build_backbone(lambda x: x.mul_(3).add_(1)), build_backbone(lambda x: 3 * x + 1)
    inputs = pure.preprocess(zoo.SMALL.noise(3))
    original = inputs.clone()
    assert bioattn.record(in_place, inputs).equals(bioattn.record(pure, original))
    assert bioattn.grad_cam(in_place, inputs, 1).equals(bioattn.grad_cam(pure, original, 1))
    assert torch.equal(inputs, original)
    torch.testing.assert_close(compute_engine_features(in_place), compute_engine_features(pure))


def test_backbone_call_rejects_unit_scale_images():
    with pytest.raises(InputError, match="255"):
        zoo.chain()(STIMULI / 255)


def test_editing_excludes_rectifier_of_edit_from_call_count():
    backbone = Backbone(build_encoder(), zoo.SMALL, sites=["conv1", "relu#2"])
    with backbone.editing({"conv1": torch.relu}):
        actual = backbone.outputs(backbone.preprocess(STIMULI), {":relu#2": lambda x: x + 1})["features"]
    torch.testing.assert_close(actual, run_unwrapped(backbone) + 1)


@pytest.mark.parametrize(
    ("layers", "depths"),
    [([3, 1], [1, 3]), (np.array([2]), [2]), (np.int64(2), [2]), (["1+3", 2], [1, 2, 3]), ("all", [1, 2, 3])],
)
def test_site_set_accepts_each_layer_notation(layers, depths):
    backbone = zoo.chain()
    expected = [backbone.sites[depth - 1] for depth in depths]
    assert backbone.site_set(layers) == backbone.find_sites(layers) == expected


def test_digest_depends_on_weights_layers_and_frontend():
    def hash_modified_model(modify):
        model = zoo.seeded(zoo.chain_model)
        with torch.no_grad():
            modify(model)
        return Backbone(model, zoo.SMALL).digest()

    hashes = [
        hash_modified_model(lambda model: None),
        hash_modified_model(lambda model: model[0].weight[0, 0, 0, 0].add_(1e-4)),
        hash_modified_model(lambda model: model[3].running_var.mul_(2)),
        hash_modified_model(lambda model: model.__setitem__(1, nn.LeakyReLU())),
        zoo.chain().changed(frontend=Pixels(32, 1.0, std=(1, 1, 1))).digest(),
    ]
    assert len(set(hashes)) == len(hashes)
    assert zoo.chain().digest() == hashes[0]


def test_digest_depends_on_forward_calls():
    def hash_model(transform):
        class Transformed(zoo.Residual):
            def forward(self, x):
                return super().forward(transform(x))

        return Backbone(zoo.seeded(Transformed), zoo.SMALL).digest()

    transforms = [
        lambda x: x[:, :, :16],
        lambda x: x[:, :, 16:],
        lambda x: x * torch.tensor([2.0]),
        lambda x: x * torch.tensor([3.0]),
        lambda x: x.flip((2,)) - x,
        lambda x: x - x.flip((2,)),
        lambda x: x - x.flip((3,)),
    ]
    assert len(set(map(hash_model, transforms))) == len(transforms)
    assert hash_model(transforms[2]) == hash_model(transforms[2])


def test_digest_depends_on_frontend_subclass():
    def hash_backbone(factor):
        class Scaled(Pixels):
            def __call__(self, images):
                return factor * super().__call__(images)

        return Backbone(build_encoder(), Scaled(32)).digest()

    assert hash_backbone(1) == hash_backbone(1) != hash_backbone(2)


def test_digest_revalidates_modified_model():
    backbone = Backbone(build_encoder(), zoo.SMALL)
    backbone.model.transform = lambda x: x / x.max()
    with pytest.raises(InputError, match="batch"):
        backbone.digest()
    backbone.model.transform = torch.relu
    with pytest.raises(InputError, match="wrap it again"):
        backbone.digest()


@pytest.mark.pretrained
def test_load_backbone_vgg16_matches_timm(gratings):
    backbone = bioattn.load_backbone("vgg16")
    images = gratings.read([3], backbone.frontend.form)
    reference = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    normalize = timm.data.create_transform(**timm.data.resolve_model_data_config(reference)).transforms[-1]
    with torch.no_grad():
        expected = reference(normalize(torch.tensor(images[0]).permute(2, 0, 1) / 255)[None])
        torch.testing.assert_close(backbone(images), expected, atol=1e-3, rtol=1e-3)


def test_load_backbone_sets_window(voices):
    assert bioattn.load_backbone("audio-cnn", voices, window=0.5, untrained=True).sites[0].extent == (64, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: zoo.chain().site_set([]), "at least one layer"),
        (lambda: Backbone("vgg16"), "load_backbone takes names"),
        (lambda: Backbone(zoo.chain_model(), zoo.SMALL, channel_axis=0), "channel_axis must be .*; got 0"),
        (lambda: Backbone(zoo.chain_model(), zoo.SMALL, channel_axis=4), "channel_axis must be .*; got 4"),
        (lambda: bioattn.load_backbone("audio-cnn", "gratings"), "needs audio data"),
        (lambda: bioattn.load_backbone("audio-cnn", ["voices"]), "a Corpus, .*name or a path"),
        (lambda: bioattn.load_backbone("audio-cnn", "voices", window=0, untrained=True), "from 0.25 to 30"),
        (lambda: bioattn.load_backbone(zoo.chain(), window=2, untrained=True), "cannot be set to 2 s"),
    ],
)
def test_backbone_rejects_invalid_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
