"""Decode image files as an image viewer displays them, and resize and crop them."""

import math
import struct
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from bioattn._core.errors import InputError
from bioattn.corpora.corpus import ImageFormat
from bioattn.corpora.decoding.conversions import Conversion

MAX_PIXELS = 80_000_000
MIN_CONTRAST_RATIO = 0.05
"""A cut-out is blank if its contrast on white is less than this fraction of its contrast on black."""

# Pillow cannot read HEIC. It is listed so that such files are reported instead of ignored.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".pbm", ".pgm", ".ppm", ".heic"),
)
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, TypeError, IndexError, EOFError, struct.error)


def read_image(path: str) -> Image.Image:
    """Decode the first frame of the image file at `path`, upright, as 8-bit RGB."""
    return decode_image(path)[0]


def decode_image(path: str) -> tuple[Image.Image, Conversion]:
    """Return (first frame as upright 8-bit RGB, lossy conversions applied). An InputError omits `path`."""
    too_large_error = InputError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large_error
            # The further frames of a camera's MPO file are previews and depth maps.
            has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            rgb, conversions = _composite_on_white(_convert_to_8_bit(image))
            _apply_orientation(rgb, image)
            return rgb, conversions | (Conversion.FIRST_FRAME if has_more_frames else Conversion.NONE)
    except Image.DecompressionBombError as error:
        raise too_large_error from error
    except UnidentifiedImageError as error:
        raise InputError("not an image in a format that can be read, such as JPEG or PNG") from error
    except InputError:
        raise
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot be decoded: {error}") from error


def _apply_orientation(rgb: Image.Image, source: Image.Image) -> None:
    """Transpose `rgb` in place by the EXIF orientation of the loaded `source`. Pillow applies a TIFF's."""
    rgb.info.clear()  # `exif_transpose` fails on any invalid tag, so it receives only the orientation.
    with suppress(*_DECODING_ERRORS):  # Corrupt EXIF data is ignored, as viewers do.
        rgb.getexif()[ExifTags.Base.Orientation] = source.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(rgb, in_place=True)


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Load `image`, and return it with 16-bit or float samples and transparency key scaled to 8 bits."""
    is_deep_rgb = any(tile.args == "RGB;16B" for tile in getattr(image, "tile", ()))
    image.load()
    key = image.info.get("transparency")
    if is_deep_rgb and key is not None:  # Pillow keeps the high byte of each sample, but the whole key.
        image.info["transparency"] = tuple(level >> 8 for level in key)
    if not image.mode.startswith(("I", "F")):
        return image
    # Pillow's own conversion clips deep greyscale at 255, which turns it white.
    full_scale, samples = 1 if image.mode == "F" else 65535, np.asarray(image)
    grey = samples / full_scale
    if not (grey.min() >= 0 and grey.max() <= 1):
        raise InputError(f"has grey levels outside 0 to {full_scale}")
    converted = Image.fromarray(np.rint(255 * grey).astype(np.uint8))
    if key is not None:
        converted.putalpha(Image.fromarray(samples != key).convert("L"))
    return converted


def _composite_on_white(image: Image.Image) -> tuple[Image.Image, Conversion]:
    """Return (`image` as RGB on white, conversion applied). Raise an InputError if that hides the content."""
    if not image.has_transparency_data:
        return image.convert("RGB"), Conversion.NONE
    rgba = image.convert("RGBA")
    min_alpha, max_alpha = rgba.getchannel("A").getextrema()
    if min_alpha == 255:
        return rgba.convert("RGB"), Conversion.NONE
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", rgba.size, colour), rgba).convert("RGB")
        for colour in ("white", "black")
    )
    content = on_black if max_alpha else rgba.convert("RGB")
    if _measure_contrast(on_white) < MIN_CONTRAST_RATIO * _measure_contrast(content):
        raise InputError("blank when its transparency is composited on white; use an opaque background")
    return on_white, Conversion.COMPOSITED


def _measure_contrast(rgb: Image.Image) -> int:
    """Return the largest range of pixel values, from 0 to 255, in any colour channel of `rgb`."""
    return int(np.ptp(rgb.getextrema(), axis=1).max())


def resize_and_crop(image: Image.Image, image_format: ImageFormat) -> np.ndarray:
    """Scale and crop to uint8 (row, column, RGB), as torchvision's and timm's evaluation transforms do."""
    resample = Image.Resampling[image_format.interpolation.upper()]
    height, width = image_format.shape
    if image.size != (width, height):
        scaled_width, scaled_height = _compute_scaled_size(image, image_format)
        left, right = _compute_crop_range(image.width, scaled_width, width)
        top, bottom = _compute_crop_range(image.height, scaled_height, height)
        # Only the cropped region is scaled, so that an extreme aspect ratio needs no extra memory.
        crop_size = min(scaled_width, width), min(scaled_height, height)
        cropped = image.resize(crop_size, resample, box=(left, top, right, bottom))
        image = Image.new("RGB", (width, height), image_format.border)
        image.paste(cropped, ((width - cropped.width) // 2, (height - cropped.height) // 2))
    return np.array(image.resize(image_format.item_shape[::-1], resample))


def _compute_scaled_size(image: Image.Image, image_format: ImageFormat) -> tuple[int, int]:
    """Return the width and height to which the whole image is scaled before it is cropped."""
    height, width = (math.floor(side / image_format.crop) for side in image_format.shape)
    if image_format.crop_mode == "squash":
        return width, height
    if image_format.crop_mode == "center" and width == height:
        short_side = min(image.size)
        return int(width * image.width / short_side), int(height * image.height / short_side)
    ratios = image.width / width, image.height / height
    ratio = max(ratios) if image_format.crop_mode == "border" else min(ratios)
    return max(1, round(image.width / ratio)), max(1, round(image.height / ratio))


def _compute_crop_range(source: int, scaled: int, cropped: int) -> tuple[float, float]:
    """Return (start, stop) in source pixels of a centre crop. The arguments are lengths along one axis."""
    start = round((scaled - cropped) / 2)
    return max(0, start * source / scaled), min(source, (start + cropped) * source / scaled)
