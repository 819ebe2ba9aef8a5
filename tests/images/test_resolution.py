"""`--pixel-size` and `--resolution`."""

import numpy as np
import pytest
import rasterio
import tifffile
from helpers import make_texture, save_image
from reference.resampling import resample_lanczos

from daskgraphtex.api.open_image import open_image
from daskgraphtex.config.options import ReadOptions, format_flags
from daskgraphtex.errors import Refused
from daskgraphtex.images import resampling
from daskgraphtex.images.arrays import to_picture
from daskgraphtex.images.source import ImageSource, open_picture, read_source_header

TEXTURE = make_texture(0, shape=(60, 84))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.25um", "0.25um"),
        ("0.25 µm", "0.25um"),
        ("250nm", "0.25um"),
        ("10m", "10m"),
        ("1cm", "1cm"),
        ("2e0 NM", "2nm"),
    ],
)
def test_length_has_one_text(text, expected):
    options = ReadOptions.parse({"resolution": text})
    assert format_flags({"resolution": options.resolution}) == [f"--resolution={expected}"]


@pytest.mark.parametrize("value", [0.25, "0.25", "um", "0um", "-1um", "20x", "1e999m"])
def test_length_without_a_positive_number_and_a_unit_is_refused(value):
    with pytest.raises(Refused, match="with its unit"):
        ReadOptions.parse({"pixel_size": value})


@pytest.mark.parametrize("microns", [0.9, 2, 3.3])
def test_resampling_equals_the_definition_in_any_window(microns, tmp_path, monkeypatch):
    save_image(path := tmp_path / "a.png", TEXTURE)
    options = ReadOptions.parse({"pixel_size": "1um", "resolution": f"{microns}um"})
    with open_picture(ImageSource(str(path)), options) as picture:
        whole = picture.whole().pixels
        monkeypatch.setattr(resampling, "SOURCE_BLOCK_SHAPE", (1, 1))
        np.testing.assert_array_equal(picture.crop(3, 5, 14, 19).whole().pixels, whole[3:17, 5:24])
    assert np.abs(whole[..., 0] - resample_lanczos(TEXTURE, 1 / microns).clip(0, 255)).max() < 0.501
    assert read_source_header(ImageSource(str(path)), options=options)[:2] == whole.shape[:2]
    np.testing.assert_array_equal(to_picture(TEXTURE, options).whole().pixels, whole)


def test_stripes_above_the_new_nyquist_frequency_vanish(tmp_path):
    stripes = np.tile(128 + 100 * np.cos(np.arange(120) * 2 * np.pi / 3), (30, 1)).round().astype(np.uint8)
    save_image(path := tmp_path / "a.png", stripes)
    assert open_image(path, pixel_size="1um", resolution="2um")[:, 3:-3].values.std() < 5


def test_stated_size_overrides_pixel_size_and_a_close_one_is_not_resampled(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", TEXTURE, imagej=True, resolution=(2.01, 2.01), metadata={"unit": "um"})
    np.testing.assert_array_equal(open_image(path, pixel_size="9um", resolution="0.5um"), TEXTURE)


def test_default_dpi_is_no_pixel_size(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", TEXTURE, resolution=(96, 96), resolutionunit="inch")
    with pytest.raises(Refused, match=r"states no pixel size.*--pixel-size"):
        open_image(path, resolution="1mm")


def test_nodata_has_no_weight_and_the_transform_is_scaled(tmp_path):
    values = TEXTURE.astype(np.int16) + 1000
    values[:20, :30] = -9999
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000), "nodata": -9999}
    with rasterio.open(path := tmp_path / "a.tif", "w", "GTiff", 84, 60, 1, dtype="int16", **profile) as dataset:
        dataset.write(values, 1)
    image = open_image(path, resolution="20m").compute()
    is_valid = values[::2, ::2] != -9999
    np.testing.assert_array_equal(image.is_valid, is_valid)
    assert np.abs(image.values - resample_lanczos(values, 0.5, values != -9999))[is_valid].max() < 0.51
    assert (image.x[0], image.y[1], image.attrs["crs"]) == (500_010, 3_999_970, "EPSG:32633")
    header = read_source_header(ImageSource(str(path)), options=ReadOptions(resolution="20m"))
    assert header.geocoding["transform"] == rasterio.Affine(20, 0, 500_000, 0, -20, 4_000_000)


def test_mask_and_crop_count_the_files_own_pixels(tmp_path):
    mask = np.zeros(TEXTURE.shape, np.uint8)
    mask[10:40, 20:60] = 255
    save_image(tmp_path / "a.png", TEXTURE)
    save_image(tmp_path / "mask.png", mask)
    options = ReadOptions.parse({"pixel_size": "1um", "resolution": "2um", "crop": "8,4,-4,-10"})
    with open_picture(ImageSource(str(tmp_path / "a.png"), str(tmp_path / "mask.png")), options) as picture:
        assert (picture.rows, picture.columns) == (range(2, 25), range(4, 40))
        np.testing.assert_array_equal(picture.whole().inside, mask[4:-10:2, 8:-4:2] > 0)
