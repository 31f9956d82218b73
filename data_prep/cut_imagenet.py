"""Copy Lindsay and Miller's 20 categories out of the flat ILSVRC 2012 validation set.

python data_prep/cut_imagenet.py ILSVRC2012_img_val LOC_val_solution.csv imagenet20
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from bioattn._core.errors import InputError, format_names
from bioattn.corpora import PAPER_CATEGORIES


def read_labels(path: Path) -> dict[str, str]:
    """Return each image's WordNet id, from lines with a name and an id, or with only ids in file order."""
    labels = {}
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1):
        if wnid := re.search(r"\bn\d{8}\b", line):
            name = re.search(r"ILSVRC2012_val_\d{8}", line)
            labels[name[0] if name else f"ILSVRC2012_val_{line_number:08d}"] = wnid[0]
    return labels


def copy_categories(image_directory: Path, label_file: Path, output_directory: Path) -> int:
    """Create `output_directory` atomically, with one directory per category, and return the image count."""
    if output_directory.exists():
        raise InputError(f"{output_directory} already exists")
    labels = {name: wnid for name, wnid in read_labels(label_file).items() if wnid in PAPER_CATEGORIES}
    if missing_categories := sorted(set(PAPER_CATEGORIES) - set(labels.values())):
        names = format_names(missing_categories)
        raise InputError(f"{label_file} must contain WordNet ids, not class numbers; it lacks {names}")
    files = {file.stem: file for file in image_directory.iterdir()}
    if missing_files := sorted(labels.keys() - files.keys()):
        raise InputError(f"{image_directory} lacks {format_names(missing_files)}")

    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".") as temporary_directory:
        staging_directory = Path(temporary_directory, output_directory.name)
        for name, wnid in labels.items():
            (staging_directory / wnid).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files[name], staging_directory / wnid / files[name].name)
        staging_directory.rename(output_directory)
    return len(labels)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Copy the paper's 20 categories from ILSVRC2012_img_val.")
    parser.add_argument("images", type=Path, help="the directory of ILSVRC2012_val_*.JPEG")
    parser.add_argument(
        "labels", type=Path, help="LOC_val_solution.csv, or a list of one WordNet id per line"
    )
    parser.add_argument("out", type=Path, help="the directory to create")
    args = parser.parse_args(argv)
    try:
        print(f"Copied {copy_categories(args.images, args.labels, args.out)} photographs to {args.out}")
    except (InputError, OSError, UnicodeDecodeError) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
