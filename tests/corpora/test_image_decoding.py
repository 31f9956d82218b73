import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from timm.data import create_transform

from bioattn import Pixels
from bioattn._core.errors import InputError
from bioattn.corpora import ImageFormat
from bioattn.corpora.decoding.images import read_image, resize_and_crop


def make_noise_image(width, height):
    """Return mid-range noise, so that bicubic overshoot is not clipped."""
    return Image.fromarray(np.random.default_rng(0).integers(64, 192, (height, width, 3), dtype=np.uint8))


def make_uniform_image(mode, value):
    return Image.new(mode, (8, 8), value)


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.png", make_uniform_image("L", 77), {}, (77, 77, 77)),
        ("bilevel.png", make_uniform_image("1", 1), {}, (255, 255, 255)),
        ("deep.png", make_uniform_image("I;16", 77 * 257), {}, (77, 77, 77)),
        ("deep.tif", make_uniform_image("I;16", 77 * 257), {}, (77, 77, 77)),
        ("deep.pgm", make_uniform_image("I;16", 77 * 257), {}, (77, 77, 77)),
        ("float.tif", make_uniform_image("F", 0.2), {}, (51, 51, 51)),
        ("print.jpg", make_uniform_image("CMYK", (0, 255, 255, 0)), {"quality": 100}, (255, 0, 0)),
        ("palette.gif", make_uniform_image("P", (10, 20, 30)), {}, (10, 20, 30)),
        ("clear.png", make_uniform_image("RGBA", (9, 9, 9, 0)), {}, (255, 255, 255)),
        ("faint.png", make_uniform_image("LA", (0, 51)), {}, (204, 204, 204)),
        ("keyed.png", make_uniform_image("P", (10, 20, 30)), {"transparency": 0}, (255, 255, 255)),
        ("misnamed.jpg", make_uniform_image("RGB", (1, 2, 3)), {"format": "PNG"}, (1, 2, 3)),
    ],
)
def test_read_image_converts_modes_to_rgb(tmp_path, name, image, options, expected):
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_image(str(tmp_path / name)), np.broadcast_to(expected, (8, 8, 3)))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *((suffix, "RGB") for suffix in (".jpg", ".png", ".webp", ".avif")),
        *((".tif", mode) for mode in ("RGB", "RGBA", "L", "I;16")),
    ],
)
def test_read_image_applies_orientation(tmp_path, suffix, mode, orientation):
    stored = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((16, 16))).astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = (
        Image.fromarray(stored * np.uint16(257)) if mode == "I;16" else Image.fromarray(stored).convert(mode)
    )
    image.save(tmp_path / f"a{suffix}", exif=exif)
    upright = stored.T if orientation > 4 else stored
    expected = np.flip(upright, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])
    np.testing.assert_allclose(
        np.asarray(read_image(str(tmp_path / f"a{suffix}")), int)[..., 0], expected, atol=20
    )


def test_read_image_applies_16_bit_grey_transparency_key(tmp_path):
    Image.fromarray(np.array([[256, 257, 100 * 257]], np.uint16)).save(tmp_path / "a.png", transparency=256)
    assert np.asarray(read_image(str(tmp_path / "a.png")))[0, :, 0].tolist() == [255, 1, 100]


def test_read_image_applies_16_bit_rgb_transparency_key(tmp_path):
    key, opaque = struct.pack(">3H", 0x1020, 0x3040, 0x5060), struct.pack(">3H", 0x2000, 0x4000, 0x6000)
    chunks = [b"IHDR" + struct.pack(">2I5B", 2, 1, 16, 2, 0, 0, 0), b"tRNS" + key]
    chunks += [b"IDAT" + zlib.compress(b"\0" + key + opaque), b"IEND"]
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert np.asarray(read_image(str(tmp_path / "a.png")))[0].tolist() == [[255] * 3, [0x20, 0x40, 0x60]]


@pytest.mark.parametrize(("mode", "colour"), [("RGBA", "white"), ("LA", (250, 255)), ("RGBA", (99, 0, 0, 0))])
def test_read_image_rejects_cutout_that_turns_blank(tmp_path, mode, colour):
    image = Image.new(mode, (8, 8))
    image.paste(colour, (2, 2, 6, 6))
    image.save(tmp_path / "a.png")
    with pytest.raises(InputError, match="blank when its transparency"):
        read_image(str(tmp_path / "a.png"))


def test_read_image_keeps_low_contrast_cutout(tmp_path):
    image = Image.new("LA", (8, 8))
    image.paste((128, 4), (2, 2, 6, 6))
    image.save(tmp_path / "a.png")
    assert read_image(str(tmp_path / "a.png")).getextrema()[0] == (253, 255)


def test_read_image_rejects_out_of_range_grey_levels(tmp_path):
    make_uniform_image("F", 900.0).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="grey levels outside 0 to 1"):
        read_image(str(tmp_path / "a.tif"))


@pytest.mark.parametrize(
    ("size", "interpolation", "scaled", "corner"),
    [
        ((500, 375), "bilinear", (341, 256), (58, 16)),
        ((333, 500), "bicubic", (256, 384), (16, 80)),
        ((100, 100), "bilinear", (256, 256), (16, 16)),
    ],
)
def test_resize_and_crop_matches_pillow(size, interpolation, scaled, corner):
    image, (left, top) = make_noise_image(*size), corner
    reference = np.asarray(image.resize(scaled, Image.Resampling[interpolation.upper()]), dtype=int)
    actual = resize_and_crop(image, ImageFormat(224, 0.875, interpolation))
    error = np.abs(actual - reference[top : top + 224, left : left + 224])
    assert error.max() <= 2


def test_resize_and_crop_keeps_image_of_target_size():
    actual = resize_and_crop(make_noise_image(224, 224), ImageFormat(224, 0.875))
    np.testing.assert_array_equal(actual, make_noise_image(224, 224))
    assert actual.flags.writeable


def test_resize_and_crop_shrinks_tile():
    reference = Image.fromarray(resize_and_crop(make_noise_image(90, 70), ImageFormat(64, 0.875)))
    tile = resize_and_crop(make_noise_image(90, 70), ImageFormat(64, 0.875, shrink=2))
    np.testing.assert_array_equal(tile, reference.resize((32, 32), Image.Resampling.BILINEAR), strict=True)


def test_resize_and_crop_handles_extreme_aspect_ratio():
    assert resize_and_crop(Image.new("RGB", (1, 500_000), "red"), ImageFormat())[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("image_size", [(90, 61), (47, 120), (20, 20)])
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize(
    ("mode", "crop"), [("center", 0.9), ("center", 1.15), ("squash", 0.9), ("border", 1.0), ("border", 0.9)]
)
def test_pixels_preprocessing_matches_timm(image_size, size, mode, crop):
    mean, std, image = (0.2, 0.5, 0.7), (0.5, 0.4, 0.3), make_noise_image(*image_size)
    expected = create_transform((3, *size), crop_pct=crop, crop_mode=mode, mean=mean, std=std)(image)
    pixels = Pixels(size, crop, mean=mean, std=std, crop_mode=mode)
    actual = pixels(torch.tensor(resize_and_crop(image, pixels.form)[None]).float())[0]
    np.testing.assert_allclose(actual, expected, atol=2.1 / 255 / min(std))


def test_pixels_greyscale_matches_pillow():
    actual = Pixels(8, mean=0, std=1, grey=True)(torch.tensor(np.array(make_noise_image(8, 8))[None]).float())
    np.testing.assert_allclose(
        255 * actual[0], np.array(make_noise_image(8, 8).convert("L"))[None], atol=0.51
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": (3, 32, 32)}, "height, width"),
        ({"crop": 224}, "crop .* 0.875"),
        ({"crop_mode": "centre"}, "center, squash, border"),
        ({"interpolation": "linear"}, "bilinear"),
        ({"mean": (123.7, 116.3, 103.5)}, "divide both by 255"),
        ({"grey": True}, "one number"),
    ],
)
def test_pixels_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        Pixels(**settings)


def test_read_image_rejects_gif_truncated_in_later_frame_header(tmp_path):
    path = tmp_path / "a.gif"
    make_noise_image(16, 16).save(path, save_all=True, append_images=[make_noise_image(16, 16).rotate(90)])
    content = path.read_bytes()
    image_descriptor = b",\0\0\0\0\x10\0\x10\0"
    path.write_bytes(content[: content.rindex(image_descriptor) + len(image_descriptor)])
    with pytest.raises(InputError, match="cannot be decoded"):
        read_image(str(path))
