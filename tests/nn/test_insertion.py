import copy
import pickle
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision import models

from bioattn.nn import CentralAttention, Inserted, count_parameters, insert, make_module


def build_chain():
    layers = OrderedDict(conv=nn.Conv2d(1, 8, 3), norm=nn.BatchNorm2d(8), relu4=nn.ReLU(inplace=True))
    return nn.Sequential(OrderedDict(features=nn.Sequential(layers), head=nn.Conv2d(8, 4, 1)))


@pytest.mark.parametrize(
    ("name", "sites", "channels"),
    [
        ("resnet34", ["maxpool", "layer4", "layer4.2.bn2"], [64, 512, 512]),
        ("resnet50", ["layer1.0", "layer4"], [256, 2048]),
    ],
)
def test_insert_infers_channels_in_resnets(name, sites, channels):
    with torch.device("meta"):
        model, x = models.get_model(name), torch.empty(2, 3, 32, 32)
    before = count_parameters(model)
    insert(model, sites, CentralAttention, x)
    assert count_parameters(model) - before == sum(2 * c + 3 for c in channels)
    assert all(p.is_meta for p in model.parameters())


def test_insert_in_ssd300_affects_every_output():
    with torch.device("meta"):
        ssd, x = models.detection.ssd300_vgg16(weights_backbone=None), torch.empty(2, 3, 300, 300)
    insert(ssd.backbone, "features.22", CentralAttention, x)  # after conv4_3's rectifier
    cam = ssd.backbone.features[22].attention
    assert cam.channels == 512
    for maps in ssd.backbone(x).values():
        assert torch.autograd.grad(maps.sum(), cam.mix.weight, retain_graph=True)[0].shape == (1, 2)


def test_insert_applies_modules_at_sites_and_keeps_model_frozen():
    baseline, x = build_chain().double().eval().requires_grad_(False), torch.randn(2, 1, 9, 12).double()
    model = insert(copy.deepcopy(baseline), ["features", "features.conv"], CentralAttention, x)
    inner, outer = model.features.site.conv.attention, model.features.attention
    assert not any(module.training for module in model.modules())
    assert_close(model(x), baseline.head(outer(baseline.features[1:](inner(baseline.features.conv(x))))))
    model(x).square().sum().backward()
    trainable = {p for p in (*inner.parameters(), *outer.parameters()) if p.requires_grad}
    assert {p for p in model.parameters() if p.grad is not None} == trainable != set()


def test_insert_preserves_statistics_and_modes():
    model, x = build_chain(), torch.randn(2, 1, 9, 12)
    baseline = copy.deepcopy(model)
    insert(model, "features.relu4", partial(make_module, "cbam", identity=True), x)
    assert all(module.training for module in model.modules())
    assert_close(model.features.norm.state_dict(), baseline.features.norm.state_dict())
    assert torch.equal(model(x), baseline(x))


@pytest.mark.parametrize("name", ["cam", "da"])
def test_inserted_model_can_be_copied_pickled_and_exported(name):
    x = torch.randn(2, 1, 9, 12)
    model, other = (
        insert(build_chain().eval(), "features.relu4", partial(make_module, name), x) for _ in range(2)
    )
    other.load_state_dict(model.state_dict())
    exported = torch.export.export(copy.deepcopy(model), (x,)).module()
    copies, expected = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other, exported], model(x)
    for parameter in model.parameters():
        parameter.data.zero_()
    for model_copy in copies:
        assert_close(model_copy(x), expected)


def test_insert_wraps_shared_module_only_under_requested_name():
    relu, x = nn.ReLU(), torch.randn(2, 4)
    model = insert(nn.Sequential(relu, nn.Linear(4, 6), relu), "2", lambda c: nn.Linear(c, 1), x)
    assert_close(model(x), model[2].attention(model[1](x.relu()).relu()))


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        (["bn1", "relu"], "'relu' runs 2 times"),
        (["bn1", "unused"], "'unused' runs 0 times"),
        (["bn1", "bn3"], "no submodule 'bn3'"),
        (["bn1", "bn1"], "each only once"),
        ([], "at least one site"),
    ],
)
def test_insert_leaves_model_unchanged_on_error(sites, message):
    block = models.resnet.BasicBlock(4, 4)
    block.unused = nn.ReLU()
    with pytest.raises(ValueError, match=message):
        insert(block, sites, CentralAttention, torch.randn(2, 4, 5, 5))
    assert not any(isinstance(module, Inserted) for module in block.modules())


def test_insert_rejects_site_that_returns_tuple():
    with pytest.raises(ValueError, match="does not return one"):
        insert(nn.Sequential(nn.GRU(4, 4)), "0", CentralAttention, torch.randn(3, 2, 4))
