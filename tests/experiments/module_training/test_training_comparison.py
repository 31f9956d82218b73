"""Training comparisons: architectures, datasets, splits, caching and saved results."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats
from torchvision import datasets

from bioattn import compare_training
from bioattn._core.errors import InputError
from bioattn._core.output_manifest import OUTPUT_FILE_NAMES
from bioattn.analysis.training_summary import summarize_training
from bioattn.cli import commands
from bioattn.experiments.config.training import TrainingOptions
from bioattn.experiments.module_training.architectures import build_network
from bioattn.experiments.module_training.comparison import TrainingComparison, trained_backbone
from bioattn.experiments.module_training.datasets import load_array_dataset
from bioattn.models.training import classifier
from bioattn.models.training.checkpoints import Checkpoint
from bioattn.models.training.loop import TrainingHistory
from bioattn.nn import Inserted, count_parameters
from bioattn.nn.registry import MODULES
from bioattn.output.training import save_training
from bioattn.plots.training import training_gains

CPU_OPTIONS = {"precision": "float32", "device": "cpu"}
WINE_OPTIONS = CPU_OPTIONS | {"data": "wine", "epochs": 8, "rate": 0.03, "seeds": [2, 0, 1]}


def build_comparison(**options):
    return TrainingComparison(TrainingOptions(**CPU_OPTIONS | options))


@pytest.fixture(scope="module")
def wine():
    return compare_training(**WINE_OPTIONS, quiet=True)


@pytest.fixture
def cifar(tmp_path, monkeypatch):
    """Write CIFAR-10's files with 10 images in each, and disable torchvision's checksum test."""
    directory, rng = tmp_path / "cifar-10-batches-py", np.random.default_rng(0)
    directory.mkdir()
    for name, _ in datasets.CIFAR10.train_list + datasets.CIFAR10.test_list:
        batch = {"data": rng.integers(1, 256, (10, 3072), dtype=np.uint8), "labels": list(range(10))}
        (directory / name).write_bytes(pickle.dumps(batch))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda path, md5: True)
    return directory


@pytest.mark.parametrize(
    ("model", "shape", "classes", "baseline", "added"),
    [
        ("mlp", (13, 1, 1), 3, 427, 53),
        ("mlp", (1, 28, 28), 10, 947_649, 2_769),
        ("vgg11", (3, 32, 32), 10, 9_231_114, 2_243),
        ("vgg19", (3, 32, 32), 10, 20_040_522, 4_995),
        ("resnet18", (3, 32, 32), 10, 11_173_962, 3_843),
        ("resnet50", (3, 32, 32), 10, 23_520_842, 22_531),
    ],
)
def test_build_network_parameter_counts_match_gam_paper(model, shape, classes, baseline, added):
    weights = dict(build_network(model, "gam", shape, classes, 0).named_parameters())
    gains = sum(weight.numel() for name, weight in weights.items() if name.endswith(".u"))
    assert (sum(weight.numel() for weight in weights.values()) - gains, gains) == (baseline, added)


@pytest.mark.parametrize(
    ("attention", "sites", "expected"),
    [
        ("cam", (), ["features.pool6"]),
        ("cam", ["features.pool2"], ["features.pool2"]),
        ("se", (), ["features.pool2", "features.pool4", "features.pool6"]),
    ],
)
def test_build_network_inserts_module_at_expected_sites(attention, sites, expected):
    network = build_network("audio-cnn", attention, (1, 16, 32), 4, 0, sites=sites)
    assert [path for path, module in network.named_modules() if isinstance(module, Inserted)] == expected


@pytest.mark.parametrize(("model", "attention"), [*(("audio-cnn", name) for name in MODULES), ("swin", "da")])
def test_build_network_base_weights_do_not_depend_on_module(model, attention):
    baseline, with_module, other_seed = (
        build_network(model, name, (1, 16, 32), 4, seed)
        for name, seed in (("none", 1), (attention, 1), ("none", 2))
    )
    baseline_weights, module_weights, other_seed_weights = (
        {weight.detach().numpy().tobytes() for weight in network.parameters()}
        for network in (baseline, with_module, other_seed)
    )
    assert baseline_weights <= module_weights
    assert not other_seed_weights <= module_weights
    assert count_parameters(with_module) > count_parameters(baseline)
    assert with_module(torch.rand(2, 1, 16, 32)).shape == (2, 4)


def test_comparison_seed_determines_batches_and_augmentation(voices, monkeypatch, empty_cache):
    last_batches = []

    def record_last_batch(model, make_inputs, labels, class_counts, batches, **kwargs):
        last_batches.append(make_inputs(batches[-1]))
        return TrainingHistory(validations=[[0.0, 0.0]])

    monkeypatch.setattr(classifier, "train_classifier", record_last_batch)
    monkeypatch.setattr(
        classifier, "compute_logits", lambda model, x, dtype: torch.zeros(len(x), output_count)
    )
    comparison = build_comparison(data=voices, attention="se", seeds=[0, 1], epochs=1)
    output_count = sum(comparison.examples.class_counts)
    for attention, seed in (("none", 0), ("se", 0), ("none", 1)):
        comparison.load_or_train(attention, seed)
    assert torch.equal(last_batches[0], last_batches[1])
    assert not torch.equal(last_batches[0], last_batches[2])


def test_splits_are_disjoint_and_balanced(voices):
    splits = build_comparison(data="wine").splits
    assert sorted(np.concatenate(splits[0])) == list(range(178))
    assert list(map(len, splits[0])) == [107, 36, 35]
    assert set(splits[0].test) != set(splits[1].test)

    train, validation, test = (
        voices.items.loc[rows] for rows in build_comparison(data=voices, fit_items=10).splits[0]
    )
    assert set(train["category"].value_counts()) == {8}
    assert set(validation["category"].value_counts()) == {2}
    assert not set(train["id"]) & set(validation["id"])
    assert {*train["split"], *validation["split"]} == {"fit"}
    assert set(test["split"]) == {"test"}


def test_compare_training_learns_and_selects_best_step(wine):
    assert wine["accuracy"].dims == ("attention", "seed")
    assert wine["seed"].values.tolist() == WINE_OPTIONS["seeds"]
    assert wine["accuracy"].mean() > 0.8
    assert (wine["best_step"] == wine["validation_loss"].idxmin("step")).all()
    assert wine["step"].max() == wine.attrs["steps"] == 8 * 107 // 13


def test_training_does_not_depend_on_test_items(wine, tmp_path):
    comparison = build_comparison(**WINE_OPTIONS)
    comparison.examples.values[comparison.splits[0].test] *= -5
    original, corrupted = (
        comparison.load_or_train("gam", 0),
        comparison._train("gam", 0, Checkpoint(tmp_path / "state")),
    )
    changed = {name for name in original if not np.array_equal(original[name], corrupted[name])}
    assert changed == {"label_accuracy", "seconds"}


def test_compare_training_reuses_cache_only_for_same_settings(wine, monkeypatch):
    monkeypatch.delattr(classifier, "minimize_loss")
    xr.testing.assert_equal(compare_training(**WINE_OPTIONS | {"seeds": 1}, quiet=True), wine.sel(seed=[1]))
    for change in ({"rate": 0.02}, {"epochs": 9}, {"fit_items": 60}, {"seeds": 3}):
        with pytest.raises(NameError):
            compare_training(**WINE_OPTIONS | change, quiet=True)


def test_summarize_training_gives_paired_t_interval(wine):
    baseline, with_module = [0.5, 0.7, 0.9], [0.52, 0.73, 0.91]
    result = wine.assign(accuracy=(("attention", "seed"), [baseline, with_module])).assign_attrs(
        test_items=1000
    )
    row, expected = summarize_training(result).iloc[1], stats.ttest_rel(with_module, baseline)
    assert (row["gain_low"], row["gain_high"]) == pytest.approx(tuple(expected.confidence_interval()))
    assert (row["gain"], row["p_holm"], row["added_parameters"]) == pytest.approx((0.02, expected.pvalue, 53))
    assert training_gains(result).lines[-1].get_ydata() == pytest.approx([2, 3, 1])
    assert summarize_training(result.isel(seed=[0]))[["gain_low", "p_holm"]].isna().all(axis=None)
    with pytest.raises(InputError, match="baseline"):
        summarize_training(result.sel(attention=["gam"]))


def test_train_command_saves_result_and_protects_existing_one(wine, tmp_path, capsys, monkeypatch):
    commands.run_train_command(TrainingOptions(**WINE_OPTIONS, out=tmp_path))
    assert "gain_low" in capsys.readouterr().out
    assert {file.name for file in tmp_path.glob("[!.]*")} == {*OUTPUT_FILE_NAMES["train"], "config.toml"}
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "training.nc"), wine)

    monkeypatch.delattr(classifier, "minimize_loss")
    monkeypatch.setattr("bioattn.output.training.render_figure_files", lambda *args: {})
    for change in ({"rate": 0.1}, {"seeds": [0]}):
        with pytest.raises(InputError, match="different experiment"):
            compare_training(**WINE_OPTIONS | change, out=tmp_path)
    save_training(wine.sel(seed=[0]), tmp_path, overwrite=True)
    assert xr.load_dataset(tmp_path / "training.nc").sizes["seed"] == 1
    save_training(wine, tmp_path)  # more seeds of the same experiment


def test_cifar_augmentation_covers_all_shifts_and_flips(cifar):
    comparison = build_comparison(data=cifar)
    assert (comparison.hyperparameters.model, comparison.hyperparameters.augment) == (
        "resnet18",
        "shift-flip",
    )
    assert list(comparison.split_sizes.values()) == [40, 10, 10]
    image = comparison.examples.values[3].numpy()
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0)))
    crops = {
        padded[y : y + 32, x : x + 32][:, ::direction].tobytes(): (y, x, direction)
        for y, x in np.ndindex(9, 9)
        for direction in (1, -1)
    }
    for augment, directions in (("shift-flip", {1, -1}), ("shift", {1})):
        augmented = comparison.examples.get_stimuli(np.full(200, 3), augment, np.random.default_rng(0))
        crop_parameters = zip(*(crops[crop.numpy().tobytes()] for crop in augmented), strict=True)
        assert list(map(set, crop_parameters)) == [set(range(9)), set(range(9)), directions]


def test_trained_backbone_reproduces_test_accuracy(cifar):
    options = CPU_OPTIONS | {"data": cifar.parent, "model": "swin", "epochs": 1, "batch": 2, "fit_items": 3}
    backbone, comparison = trained_backbone("da", **options), build_comparison(**options, attention="da")
    test = comparison.splits[0].test
    predictions = backbone(comparison.examples.values[test].numpy()).argmax(1).numpy()
    run = comparison.load_or_train("da", 0)
    assert np.mean(predictions == np.arange(10)) == run["label_accuracy"].item()
    assert np.array_equal(backbone.model.head.fc.weight, run["head.fc.weight"])


def test_comparison_uses_float32_for_tiny_maps_on_cpu(cifar, monkeypatch):
    monkeypatch.setattr(
        "bioattn.experiments.module_training.comparison.select_fastest_dtype", lambda *_: torch.bfloat16
    )
    dtypes = [
        build_comparison(data=cifar, model=model, precision="auto").dtype for model in ("resnet18", "vgg11")
    ]
    assert dtypes == [torch.bfloat16, torch.float32]


def test_load_array_dataset_reads_cached_data_without_lock(cifar, empty_cache, monkeypatch):
    shutil.copytree(cifar, empty_cache / "data" / "torchvision" / cifar.name)
    monkeypatch.setattr(
        "bioattn.experiments.module_training.datasets.FileLock", lambda path: pytest.fail("acquired a lock")
    )
    assert len(load_array_dataset("cifar10").labels) == 60


def test_load_array_dataset_reports_failed_download(monkeypatch):
    def fail_download(self):
        raise OSError("no route")

    monkeypatch.setattr(datasets.CIFAR100, "download", fail_download)
    with pytest.raises(InputError, match=r"cannot download cifar100 \(no route\)"):
        load_array_dataset("cifar100")


def test_load_array_dataset_reads_idx_files_with_or_without_gzip(tmp_path):
    images, labels = np.random.default_rng(0).integers(256, size=(30, 28, 28)), np.arange(30) % 2

    def encode_idx(array):
        return (
            bytes([0, 0, 8, array.ndim])
            + np.array(array.shape, ">i4").tobytes()
            + array.astype("u1").tobytes()
        )

    for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
        (tmp_path / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(encode_idx(array[:20])))
        (tmp_path / f"t10k-{kind}-ubyte").write_bytes(encode_idx(array[20:]))
    examples = build_comparison(data=tmp_path).examples
    assert np.array_equal(examples.values[..., 0], images)
    assert np.array_equal(examples.labels[:, 0], labels)
    assert (examples.is_test.sum(), examples.default_augment) == (10, "shift")
    options = CPU_OPTIONS | {"data": tmp_path, "model": "swin", "epochs": 1, "fit_items": 3}
    backbone, comparison = trained_backbone("none", **options), build_comparison(**options)
    grayscale = comparison.examples.build_frontend(comparison.splits[0].train)(examples.values)
    torch.testing.assert_close(
        backbone(examples.values.expand(-1, -1, -1, 3).numpy()), backbone.model(grayscale)
    )
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(encode_idx(images[20:])[:-1])
    with pytest.raises(InputError, match=r"t10k-images.*damaged"):
        load_array_dataset(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "tuning"}, "unknown attention 'tuning'"),
        ({"model": "alexnet"}, "unknown model"),
        ({"model": "swin", "attention": "se"}, "it takes gam, da"),
        ({"seeds": []}, "at least one value"),
        ({"seeds": [-1]}, "seeds= must"),
        ({"epochs": 0.5}, "epochs= must"),
        ({"rate": float("nan")}, "rate= must"),
        ({"attention": "se"}, "mlp has no convolutional maps"),
        ({"sites": "1"}, "sites= is for"),
        ({"model": "resnet18"}, 'try model="mlp"'),
        ({"batch": 200}, "107 training items"),
        ({"size": 32}, "size= is for"),
        ({"data": "cifar"}, "does not exist.*cifar10"),
        ({"data": "voices", "attention": "se", "sites": "conv9"}, "no submodule 'conv9'"),
        ({"data": "voices", "attention": "cam", "sites": "dense"}, "cannot insert cam"),
    ],
)
def test_comparison_rejects_invalid_options_before_training(options, message):
    with pytest.raises(InputError, match=message):
        build_comparison(**{"data": "wine"} | options)
