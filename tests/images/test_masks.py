import numpy as np
import pytest
from image_files import (
    DISC,
    GREY,
    GREY_PALETTE,
    decode_picture,
    encode_tiff,
    encode_with_pillow,
    make_exif,
    make_text_tag,
)
from PIL import Image

from daskgraphtex import BadImage
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.discovery import discover_collection

GREY_PNG, RECTANGLE = encode_with_pillow(GREY), np.pad(np.ones((24, 32), np.uint8), 8)
MASKED_FILES = {
    "alpha": (encode_with_pillow(np.dstack([GREY, 255 * RECTANGLE])), None),
    "transparent index": (encode_with_pillow(GREY * RECTANGLE, "GIF", transparency=0), None),
    "NaN": (encode_tiff(np.where(RECTANGLE, GREY / 255, np.nan)), None),
    "mask file": (GREY_PNG, encode_with_pillow(255 * RECTANGLE)),
    "mask file of ones": (GREY_PNG, encode_with_pillow(RECTANGLE)),
    "lossy mask file": (GREY_PNG, encode_with_pillow(255 * RECTANGLE, "JPEG")),
}


@pytest.mark.parametrize("name", MASKED_FILES)
def test_mask_comes_from_transparency_nan_or_a_file(name):
    strip = decode_picture(*MASKED_FILES[name]).whole()
    np.testing.assert_array_equal(strip.inside, RECTANGLE)
    np.testing.assert_array_equal(strip.grey(), GREY * RECTANGLE)


def encode_indexed(indices, colours, format="PNG"):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette([level for colour in colours for level in colour])
    return encode_with_pillow(image, format)


THREE_VALUES = np.where(DISC, 2, np.arange(48) % 2).astype(np.uint8)
MASKS = {
    "white is zero": (encode_tiff(DISC * np.uint8(255), photometric="miniswhite"), None),
    "1-bit": (encode_tiff(DISC), None),
    "TIFF palette": (encode_tiff(DISC.astype(np.uint8), colormap=GREY_PALETTE[:, ::-1].copy()), None),
    "white background": (encode_indexed(DISC, [(255, 255, 255), (0, 0, 0)]), None),
    "coloured background": (encode_indexed(DISC, [(68, 1, 84), (253, 231, 36)], "BMP"), None),
    "index": (encode_indexed(THREE_VALUES, [(9, 9, 9), (0, 0, 0), (1, 2, 3)]), 2),
    "zero": (encode_with_pillow(~DISC), 0),
    "colour": (encode_with_pillow(np.uint8([(255, 255, 255), (255, 0, 0), (0, 0, 255)])[THREE_VALUES]), "#0000ff"),
    "grey saved as RGB": (encode_with_pillow(np.dstack([THREE_VALUES] * 3)), 2),
    "nodata": (encode_tiff(np.where(DISC, 1, 255).astype(np.uint8), **make_text_tag(42113, "255")), None),
}


@pytest.mark.parametrize("name", MASKS)
def test_mask_is_defined_by_its_stored_values(name):
    mask_data, mask_value = MASKS[name]
    np.testing.assert_array_equal(decode_picture(GREY_PNG, mask_data, mask_value=mask_value).whole().inside, DISC)


def test_mask_of_wrong_size_fails():
    with pytest.raises(BadImage, match="wrong size: 40×48 for an image of 48×40"):
        decode_picture(GREY_PNG, encode_with_pillow(GREY.T > 128))


def test_gdal_sidecar_mask_is_found(tmp_path):
    (tmp_path / "a.tif").write_bytes(encode_tiff(GREY))
    (tmp_path / "a.tif.msk").write_bytes(encode_tiff(DISC * np.uint8(255)))
    for images in (tmp_path, tmp_path / "a.tif", [tmp_path / "a.tif"]):
        assert discover_collection(images, DiscoveryOptions()).rows["mask"].tolist() == ["a.tif.msk"]


def test_lossless_webp_mask_of_zero_and_one_is_not_empty():
    mask_data = encode_with_pillow(DISC.astype(np.uint8), "WEBP", lossless=True, exif=make_exif(1))
    np.testing.assert_array_equal(decode_picture(GREY_PNG, mask_data).whole().inside, DISC)
