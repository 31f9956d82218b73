import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from corpus_files import get_column, write_categories, write_media
from PIL import Image

from bioattn._core.errors import InputError
from bioattn.corpora import ImageFormat, describe, load_corpus
from bioattn.corpora.decoding import validation


@pytest.fixture
def decoded_files(monkeypatch):
    """The names of the images that validation decodes."""
    names, decode_image = [], validation.decode_image

    def record_decode(path):
        names.append("/".join(Path(path).parts[-2:]))
        return decode_image(path)

    monkeypatch.setattr(validation, "decode_image", record_decode)
    return names


def backdate_files(root):
    for path in root.rglob("*.*"):
        os.utime(path, (1e9, 1e9))
    return root


def test_load_corpus_reports_or_skips_unreadable_images(tmp_path):
    clean = load_corpus(write_categories(tmp_path))
    Image.effect_noise((200, 200), 60).save(half := tmp_path / "cat/half.jpg")
    half.write_bytes(half.read_bytes()[:8000])
    (tmp_path / "dog/empty.png").touch()
    (tmp_path / "dog/page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "dog/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")

    with pytest.raises(InputError, match=r"4 files .* skip_unreadable=True") as exc_info:
        load_corpus(tmp_path)
    problems = dict(line.strip().split(": ", 1) for line in str(exc_info.value).splitlines()[1:])
    assert list(problems) == ["cat/half.jpg", "dog/empty.png", "dog/page.jpg", "dog/phone.HEIC"]
    assert "truncated" in problems["cat/half.jpg"]

    corpus = load_corpus(tmp_path, skip_unreadable=True)
    assert corpus.items.equals(clean.items)
    assert corpus.left_out == problems
    assert corpus.notes == ("Unusable files left out: 4.",)
    assert "empty file: dog/empty.png" in describe(corpus)


def test_load_corpus_reports_silent_and_unreadable_clips(tmp_path):
    write_categories(tmp_path, suffix=".wav")
    soundfile.write(tmp_path / "cat/quiet.wav", np.zeros(800), 8000)
    (tmp_path / "dog/memo.m4a").write_bytes(b"\0\0\0\x18ftypM4A ")
    with pytest.raises(InputError, match=r"cat/quiet.wav: silent\n  dog/memo.m4a: cannot be decoded"):
        load_corpus(tmp_path)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_load_corpus_rejects_oversized_image_by_header(tmp_path, side):
    path = write_categories(tmp_path) / "cat/0.png"
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(InputError, match=r"cat/0.png: larger than the limit of 80 megapixels"):
        load_corpus(tmp_path)


def test_validation_decodes_only_new_and_changed_files(tmp_path, decoded_files):
    first = load_corpus(backdate_files(write_categories(tmp_path, suffix=".bmp")))
    decoded_files.clear()
    assert load_corpus(tmp_path).items.equals(first.items)
    assert decoded_files == []

    write_media(tmp_path, "cat/0.bmp", content="another picture of the same size")
    os.utime(tmp_path / "cat/0.bmp", (1e9 + 1, 1e9 + 1))
    write_media(tmp_path, "cat/new.bmp")
    (tmp_path / "dog/0.bmp").unlink()
    before, after = get_column(first, "digest"), get_column(load_corpus(tmp_path), "digest")
    assert sorted(decoded_files) == ["cat/0.bmp", "cat/new.bmp"]
    assert {name for name, _ in before.items() ^ after.items()} == {"cat/0.bmp", "cat/new.bmp", "dog/0.bmp"}


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of last change")
def test_validation_detects_change_with_same_size_and_mtime(tmp_path):
    before = get_column(load_corpus(backdate_files(write_categories(tmp_path, suffix=".bmp"))), "digest")
    write_media(tmp_path, "cat/0.bmp", content="another picture of the same size")
    os.utime(tmp_path / "cat/0.bmp", (1e9, 1e9))
    assert get_column(load_corpus(tmp_path), "digest")["cat/0.bmp"] != before["cat/0.bmp"]


def test_validation_does_not_cache_recent_files(tmp_path, decoded_files, monkeypatch):
    monkeypatch.setattr(validation, "TIMESTAMP_RESOLUTION_SECONDS", 600)
    load_corpus(write_categories(tmp_path))
    load_corpus(tmp_path)
    assert len(decoded_files) == 40


def test_validation_rebuilds_corrupt_cache_entry(tmp_path, empty_cache, decoded_files):
    root = backdate_files(write_categories(tmp_path / "photos"))
    first = load_corpus(root)
    truncated, corrupted = empty_cache.rglob("*.safetensors")
    truncated.write_bytes(truncated.read_bytes()[:50])
    corrupted.write_bytes(corrupted.read_bytes()[:-8] + b"damaged!")
    assert load_corpus(root).items.equals(first.items)
    load_corpus(root)
    assert len(decoded_files) == 40


def test_load_corpus_only_decodes_selected_categories(tmp_path, decoded_files):
    write_categories(tmp_path, ["n04442312", "n03874599", "n03777754"])
    corpus = load_corpus(tmp_path, only=["Toaster", "n03874599"])
    assert (
        {name.split("/")[0] for name in decoded_files} == set(corpus.categories) == {"n03874599", "n04442312"}
    )
    assert get_column(corpus, "half").items() <= get_column(load_corpus(tmp_path), "half").items()


def test_read_reports_file_deleted_after_loading(tmp_path):
    corpus = load_corpus(write_categories(tmp_path))
    (tmp_path / "dog/3.png").unlink()
    with pytest.raises(InputError, match=r"3\.png has changed since it was checked"):
        corpus.read(corpus.items.index, ImageFormat(8))


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".tif"])
def test_load_corpus_reports_dropped_frames(tmp_path, suffix):
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    frames[0].save(write_categories(tmp_path) / f"cat/movie{suffix}", save_all=True, append_images=frames[1:])
    backdate_files(tmp_path)
    expected = (
        f"Files with several frames or pages, of which only the first is used: 1 (cat/movie{suffix}).",
    )
    assert load_corpus(tmp_path).notes == expected
    assert load_corpus(tmp_path).notes == expected  # from the cache


def test_load_corpus_reports_stereo_files(tmp_path):
    stereo = np.random.default_rng(0).normal(0, 0.1, (400, 2))
    soundfile.write(write_categories(tmp_path, suffix=".wav") / "cat/stereo.wav", stereo, 8000)
    assert "mixed to mono: 1 (cat/stereo.wav)" in describe(tmp_path)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("exif", [b"not a directory", b"II*\0", b"II*\0\x08\0\0\0\x09\0\x12\x01"])
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
def test_load_corpus_ignores_corrupt_exif(tmp_path, suffix, exif, recwarn):
    image = Image.effect_noise((8, 8), 60)
    image.save(write_categories(tmp_path) / f"cat/valid{suffix}")
    image.save(tmp_path / f"cat/corrupt{suffix}", exif=b"Exif\0\0" + exif)
    digests = get_column(load_corpus(tmp_path), "digest")
    assert digests[f"cat/corrupt{suffix}"] == digests[f"cat/valid{suffix}"]
    assert not recwarn.list
