"""Test images, and their encoding as files in memory."""

import io

import numpy as np
import tifffile
from helpers import make_disc_mask, make_texture
from PIL import Image

from daskgraphtex.config.options import ReadOptions
from daskgraphtex.images.source import SourceFiles

BANDS = np.stack([make_texture(seed, seed).clip(1, 254) for seed in range(6)])
GREY, RGB, RGBN = BANDS[0], BANDS[:3].transpose(1, 2, 0).copy(), BANDS[:4].transpose(1, 2, 0).copy()
RGB16 = RGB.astype(np.uint16) * 256 + make_texture(3, colour=True)
RGB12 = RGB.astype(np.uint16) * 16 + 5
BINARY, DISC, PALETTE_IMAGE = GREY > 128, make_disc_mask(), Image.fromarray(RGB).quantize(40)
GREY_PALETTE = np.stack([np.arange(256, dtype=np.uint16) * 257] * 3)


def encode_with_pillow(image, format="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encode_tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def encode_tiff_pages(*pages):
    """Encode `pages` of (pixels, options), without tifffile's own metadata."""
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for pixels, options in pages:
            writer.write(pixels, metadata=None, **options)
    return file.getvalue()


def make_text_tag(code, text):
    return {"extratags": [(code, "s", 0, text)]}


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def decode_picture(data, mask_data=None, **read_options):
    files = [io.BytesIO(content) for content in (data, mask_data) if content is not None]
    return SourceFiles(files, "").read_picture(ReadOptions.parse(read_options))


def assert_decodes_to(data, expected, **read_options):
    """Assert that `data` gives the levels `expected` with no mask, as uint8 unless they are floats."""
    pixels, mask = decode_picture(data, **read_options).whole()
    np.testing.assert_allclose(pixels, np.atleast_3d(expected), rtol=1e-12)
    assert mask is None
    assert (pixels.dtype == np.uint8) == (np.asarray(expected).dtype.kind != "f")
