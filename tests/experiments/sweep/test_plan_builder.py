"""`build_plan` applies presets, and skips a gain over patches that cannot reach the features."""

import numpy as np
import pytest
import zoo
from PIL import Image
from timm.models import VisionTransformer

import bioattn
from bioattn.corpora import PAPER_CATEGORIES
from bioattn.experiments.config import SweepOptions
from bioattn.experiments.sweep.plan_builder import build_plan


@pytest.fixture(scope="module")
def sweep_vit(sweep):
    model = zoo.seeded(lambda: VisionTransformer(32, 8, num_classes=5, embed_dim=16, depth=2, num_heads=2))
    backbone = bioattn.Backbone(model, zoo.SMALL, patches=(4, 4))
    options = {"display": "array", "task": "detection", "fit_items": 8, "fit_trials": 16, "categories": "a"}
    return lambda **overrides: sweep(model=backbone, **options | overrides)


def test_sweep_skips_last_block_only_for_patch_gain(sweep_vit):
    result = sweep_vit(attention=["tuning", "spatial"])
    assert bioattn.summarize(result)[["attention", "layer"]].values.tolist() == [
        ["tuning", "blocks.0"],
        ["tuning", "blocks.1"],
        ["spatial", "blocks.0"],
    ]
    assert "spatial skips blocks.1" in result["detection"].notes


def test_sweep_omits_layer_that_every_mechanism_skips(sweep_vit):
    result = sweep_vit(attention="spatial", layers=["all", "together"])
    assert result["detection"]["layer"].values.tolist() == ["blocks.0", "together"]


def test_sweep_rejects_patch_gain_at_named_last_block(sweep_vit):
    with pytest.raises(bioattn.InputError, match=r"cannot change the features from blocks\.1"):
        sweep_vit(attention="spatial", layers=[1, 2])


def test_paper_preset_selects_its_categories_from_larger_imagenet_directory(tmp_path):
    rng = np.random.default_rng(0)
    for wnid in [*PAPER_CATEGORIES, "n01440764"]:
        (tmp_path / wnid).mkdir()
        for number in range(7):
            Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(tmp_path / wnid / f"{number}.png")
    plan = build_plan(SweepOptions("vision", data=tmp_path, model="zoo:chain", preset="paper"))
    betas = plan.grids.get_axis(plan.paradigms[0].name)
    assert (set(plan.corpus.categories), plan.trial_count) == (set(PAPER_CATEGORIES), 150)
    assert (len(betas), betas[1], betas[-1]) == (80, 0.15, 11.85)
