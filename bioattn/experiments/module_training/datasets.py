"""Load Wine, MNIST, Fashion-MNIST and CIFAR, by name or from a directory of their published files."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from bioattn._core.cache import get_cache_directory
from bioattn._core.errors import InputError, format_option, is_disk_full_error, summarize_error
from bioattn.corpora.discovery.file_index import expand_path
from bioattn.experiments.config.common import TORCHVISION_DATASETS

CIFAR_DIRECTORIES = {"cifar-10-batches-py": "cifar10", "cifar-100-python": "cifar100"}


class ArrayDataset(NamedTuple):
    """A labeled dataset that is held entirely in memory."""

    name: str
    values: np.ndarray
    """(item, row, column, channel). Wine's measurements are the channels of a single pixel."""
    labels: np.ndarray
    is_test: np.ndarray  # (item,): whether the item is in the published test set


def load_array_dataset(data: object) -> ArrayDataset | None:
    """Load the dataset that `data` names, downloading it if necessary. Return None for any other `data`."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = expand_path(data).resolve()
    if data == "wine":
        from sklearn.datasets import load_wine

        values, labels = load_wine(return_X_y=True)
        is_test = np.zeros(len(labels), bool)
        return ArrayDataset("wine", values[:, None, None].astype(np.float32), labels, is_test)
    if any(path.glob("train-images-idx3-ubyte*")):
        return _load_idx(path)
    for directory in (path, *(path / name for name in CIFAR_DIRECTORIES)):
        if directory.name in CIFAR_DIRECTORIES and directory.is_dir():
            return _load_torchvision(CIFAR_DIRECTORIES[directory.name], directory.parent, download=False)
    if isinstance(data, str) and data in TORCHVISION_DATASETS and not path.is_dir():
        root = get_cache_directory() / "data" / "torchvision"
        with suppress(InputError):  # reading takes no lock, since another account may own the cache
            return _load_torchvision(data, root, download=False)
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{data}.lock"):
            return _load_torchvision(data, root, download=True)
    return None


def _load_torchvision(name: str, root: Path, download: bool) -> ArrayDataset:
    """Load both splits of the torchvision dataset `name` from `root`, fetching it first if `download`."""
    from torchvision import datasets

    reader = datasets.FashionMNIST if name == "fashion-mnist" else getattr(datasets, name.upper())
    try:
        parts = [reader(root, is_train, download=download) for is_train in (True, False)]
    except (OSError, RuntimeError) as error:
        if is_disk_full_error(error):
            raise
        if not download:
            raise InputError(f"the files of {name} in {root} are incomplete or damaged") from error
        remedy = f"download it separately and pass its directory as {format_option('data')}"
        raise InputError(f"cannot download {name} ({summarize_error(error)}); {remedy}") from error
    return _concatenate_splits(name, [(part.data, part.targets) for part in parts])


def _load_idx(directory: Path) -> ArrayDataset:
    """Load the four IDX files of an MNIST-style dataset, each optionally gzipped."""
    from torchvision.datasets.mnist import read_image_file, read_label_file
    from torchvision.datasets.utils import extract_archive

    def read_file(name: str) -> Any:
        """Return the images or labels of the IDX file `name`, or of `<name>.gz`, as a tensor."""
        reader = read_image_file if "images" in name else read_label_file
        with tempfile.TemporaryDirectory() as temporary_directory:
            try:
                if (directory / name).exists():
                    return reader(str(directory / name))
                extract_archive(directory / f"{name}.gz", temporary_directory)
                return reader(str(Path(temporary_directory, name)))
            except Exception as error:  # gzip, zlib and torchvision's assertions share no other base
                if is_disk_full_error(error):
                    raise
                raise InputError(f"{name} in {directory} is missing or damaged") from error

    kinds = ("images-idx3-ubyte", "labels-idx1-ubyte")
    parts = [[read_file(f"{split}-{kind}") for kind in kinds] for split in ("train", "t10k")]
    return _concatenate_splits(directory.name, parts)


def _concatenate_splits(name: str, parts: list[Any]) -> ArrayDataset:
    """Build a dataset from `parts`: the (images, labels) of the training set, then those of the test set."""
    if any(len(images) != len(labels) for images, labels in parts):
        raise InputError(f"{name} must have one label per image")
    values, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
    is_test = np.arange(len(labels)) >= len(parts[0][1])
    return ArrayDataset(name, values.reshape(*values.shape[:3], -1), labels, is_test)
