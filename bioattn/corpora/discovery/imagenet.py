"""Interpret the directory and file names of ImageNet and its subsets."""

import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from bioattn.corpora.discovery.file_index import FileIndex, read_metadata_text
from bioattn.corpora.labels import Aliases

PAPER_CATEGORIES = (
    "n01773797",  # garden spider
    "n02168699",  # long-horned beetle
    "n02280649",  # cabbage butterfly
    "n02776631",  # bakery
    "n02808440",  # bathtub
    "n03379051",  # football helmet
    "n03457902",  # greenhouse
    "n03777754",  # modem
    "n03786901",  # mortar
    "n03874293",  # paddlewheel
    "n03874599",  # padlock
    "n03876231",  # paintbrush
    "n04296562",  # stage
    "n04326547",  # stone wall
    "n04442312",  # toaster
    "n04548280",  # wall clock
    "n07584110",  # consomme
    "n07718747",  # artichoke
    "n07860988",  # dough
    "n09428293",  # seashore
)
"""The 20 categories of Lindsay and Miller (2018)."""

_TRAINING_FILE_PATTERN = r"(?i)(?:^|/)n\d{8}_\d+\.\w+$"
_VALIDATION_FILE_PATTERN = r"(?i)(?:^|/)ILSVRC2012_val_\d{8}[^/]*$"


def read_english_names(categories: Iterable[str]) -> Aliases:
    """Return {category: English names}, from timm's table, for the `categories` that are WordNet ids."""
    wnids = {category for category in categories if re.fullmatch(r"n\d{8}", category)}
    timm = importlib.util.find_spec("timm")  # Importing it would take seconds.
    if not wnids or timm is None or timm.origin is None:
        return {}
    table = Path(timm.origin).parent / "data" / "_info" / "imagenet_synset_to_lemma.txt"
    rows = (line.split("\t") for line in table.read_text(encoding="utf-8").splitlines())
    return {wnid: tuple(names.split(", ")) for wnid, names in rows if wnid in wnids}


def label_tiny_imagenet(images: FileIndex, all_files: FileIndex) -> FileIndex:
    """Return `images` with Tiny ImageNet's val/ labelled from `all_files`, less its unlabelled test/."""
    labelled = dict(images)
    for table, (*val_parts, name) in all_files.items():
        if name != "val_annotations.txt":
            continue
        lines = read_metadata_text(Path(table)).splitlines()
        wnids = {Path(cells[0]).stem: cells[1] for cells in map(str.split, lines) if len(cells) > 1}
        val_images, test_images = (*val_parts, "images"), (*val_parts[:-1], "test", "images")
        for path, parts in images.items():
            if parts[:-1] in (val_images, tuple(val_parts)) and (wnid := wnids.get(Path(path).stem)):
                labelled[path] = (*val_parts, wnid, parts[-1])
            elif parts[:-1] in (val_images, test_images):
                del labelled[path]
    return labelled


def infer_original_split(files: pd.DataFrame) -> pd.Series | None:
    """Return fit or test for each of `files` by its ImageNet name, or None unless each category has both."""
    # Imagenette's train/ and val/ each mix ImageNet's training and validation images, and only the latter are
    # new to a pretrained network.
    is_validation = files["id"].str.contains(_VALIDATION_FILE_PATTERN)
    is_imagenet = is_validation | files["id"].str.contains(_TRAINING_FILE_PATTERN)
    if is_imagenet.all() and (is_validation.groupby(files["category"]).nunique() == 2).all():
        return is_validation.map({True: "test", False: "fit"})
    return None


def describe_training_overlap(items: pd.DataFrame) -> list[str]:
    """Return a note if any test images are named like ImageNet's training files."""
    is_training = items.loc[items["split"] == "test", "id"].str.contains(_TRAINING_FILE_PATTERN)
    note = (
        f"{is_training.sum()} of the {len(is_training)} test photographs are named like ImageNet training "
        "files: networks trained on ImageNet have seen them."
    )
    return [note] if is_training.any() else []
