import runpy
from pathlib import Path

import pytest
from corpus_files import get_column, write_media

from bioattn.corpora import PAPER_CATEGORIES, load_corpus

main = runpy.run_path(str(Path(__file__).parents[2] / "data_prep" / "cut_imagenet.py"))["main"]
LABELS = {f"ILSVRC2012_val_{n:08d}": wnid for n, wnid in enumerate(["n01440764", *PAPER_CATEGORIES], start=1)}
SOLUTION = "ImageId,PredictionString\n" + "".join(
    f"{name},{LABELS[name]} 1 2 3 4\n" for name in reversed(LABELS)
)


def run_script(directory, labels):
    (directory / "labels.txt").write_text(labels)
    main([str(directory / name) for name in ("val", "labels.txt", "out")])


@pytest.fixture
def directory(tmp_path):
    return write_media(tmp_path, *(f"val/{name}.JPEG" for name in LABELS))


@pytest.mark.parametrize("labels", [SOLUTION, "\n".join(LABELS.values())], ids=["named", "in order"])
def test_cut_imagenet_copies_paper_categories(directory, labels):
    run_script(directory, labels)
    expected = {f"{wnid}/{name}.JPEG": wnid for name, wnid in list(LABELS.items())[1:]}
    assert get_column(load_corpus(directory / "out"), "category") == expected
    with pytest.raises(SystemExit, match="already exists"):
        run_script(directory, labels)


def test_cut_imagenet_writes_nothing_on_error(directory):
    with pytest.raises(SystemExit, match="WordNet ids, not class numbers"):
        run_script(directory, "490\n361\n")
    (directory / "val/ILSVRC2012_val_00000021.JPEG").unlink()
    with pytest.raises(SystemExit, match="lacks ILSVRC2012_val_00000021"):
        run_script(directory, SOLUTION)
    assert not (directory / "out").exists()


def test_paper_categories_match_real_subset(real_data):
    assert sorted(directory.name for directory in (real_data / "imagenet20").iterdir()) == list(
        PAPER_CATEGORIES
    )
