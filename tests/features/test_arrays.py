"""`describe` and `describe_windows`."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_texture, save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import daskgraphtex as dgt

COLOUR = np.array([make_texture(seed, seed, (24, 28), colour=True) for seed in range(6)])
GREY, MICROGRAPH = COLOUR[..., 0], dgt.Micrograph((4, 9))


def forbid_computing():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed a lazy array"))


@pytest.mark.parametrize(
    ("images", "chunks"), [(COLOUR, (1, 24, 28, 3)), (COLOUR, (4, 9, 13, 2)), (GREY, (6, 8, 28)), (GREY, (5, 24, 11))]
)
def test_features_are_bit_identical_for_any_chunks(images, chunks):
    with forbid_computing():
        lazy = dgt.describe(da.from_array(images, chunks), "multiscale")
    actual = lazy.compute()
    xr.testing.assert_identical(actual, dgt.describe(images, "multiscale"))
    np.testing.assert_array_equal(actual, dgt.Multiscale().transform(list(images)))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_dimensions_are_matched_by_name_and_coordinates_are_kept(is_lazy):
    coords = {"time": pd.date_range("2020", periods=2), "site": [*"abc"], "soil": ("site", [3, 1, 2]), "x": range(28)}
    images = xr.DataArray(COLOUR.reshape(2, 3, 24, 28, 3), coords, ("time", "site", "y", "x", "band"))
    shuffled = images.transpose("band", "x", "time", "y", "site").assign_coords(band=[*"rgb"], camera="A")
    features = dgt.describe(shuffled.chunk(site=2, band=1) if is_lazy else shuffled, SMALL_SPEC)
    assert (features.dims, bool(features.chunks)) == (("time", "site", "feature"), is_lazy)
    public_coordinates = {name for name in features.coords if not name.startswith("_")}
    assert public_coordinates == {"time", "site", "soil", "camera", "feature", "block"}
    np.testing.assert_array_equal(features.sel(time="2020-01-02", site="b"), MICROGRAPH.transform([COLOUR[4]])[0])
    np.testing.assert_array_equal(MICROGRAPH.transform(shuffled), features.values.reshape(6, -1))


@pytest.mark.parametrize("image", [COLOUR[0], GREY[0], da.from_array(COLOUR[0], 10)], ids=["colour", "grey", "lazy"])
def test_single_image_gives_one_vector(image):
    features = dgt.describe(image, SMALL_SPEC)
    assert features.dims == ("feature",)
    np.testing.assert_array_equal(MICROGRAPH.transform(image), [features])


def test_empty_stack_gives_no_rows():
    assert dgt.describe(GREY[:0], SMALL_SPEC).shape == (0, len(MICROGRAPH.feature_names()))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_terabyte_is_described_without_computing(dtype):
    with forbid_computing():
        stack = dgt.describe(da.zeros((10**6, 1024, 1024), dtype=dtype, chunks=(1024, -1, -1)), "multiscale")
        slide = dgt.describe_windows(da.zeros((10**6, 10**6), dtype=dtype, chunks=2**15), "multiscale", step=32)
    assert (stack.shape, slide.shape) == ((10**6, 1130), (31249, 31249, 1130))


@pytest.mark.slow
def test_range_channel_and_masks_act_as_for_files(tmp_path):
    pixels, masks = COLOUR.astype(np.uint16) * 16, np.ones((6, 24, 28), bool)
    masks[:, :8], masks[5] = False, False
    for index in range(6):
        save_image(tmp_path / f"images/{index}.png", pixels[index, ..., 1])
        save_image(tmp_path / f"masks/{index}.png", masks[index])
    dgt.extract(tmp_path / "images", tmp_path / "store", "glcm", range="0:4095", masks=tmp_path / "masks")
    expected = dgt.open_store(tmp_path / "store").glcm.values
    assert np.isnan(expected).all(axis=1).tolist() == [False] * 5 + [True]
    for images in (pixels, da.from_array(pixels, (4, 12, 14, 3))):
        np.testing.assert_array_equal(dgt.describe(images, "glcm", range=(0, 4095), channel=1, masks=masks), expected)
        for mask in (masks[0], xr.DataArray(masks[0].T, dims=("x", "y")), da.from_array(masks[0], 9)):
            actual = dgt.describe(images, "glcm", range="0:4095", channel=1, masks=mask)
            np.testing.assert_array_equal(actual[:5], expected[:5])


def test_masked_values_and_nan_act_as_masks():
    is_masked = np.zeros(GREY.shape, bool)
    is_masked[:, :5] = True
    expected = dgt.describe(GREY, SMALL_SPEC, masks=~is_masked)
    for images in (np.ma.array(GREY, mask=is_masked), np.where(is_masked, np.nan, GREY)):
        np.testing.assert_array_equal(dgt.describe(images, SMALL_SPEC), expected)


@pytest.mark.parametrize("chunk_size", [None, 1, 6])
def test_all_images_share_one_white_level(chunk_size):
    images = GREY * np.float32([1, 1, 1, 1, 1, 1 / 600])[:, None, None]
    actual = dgt.describe(da.from_array(images, (chunk_size, -1, -1)) if chunk_size else images, "glcm").values
    np.testing.assert_array_equal(actual, dgt.describe(images, "glcm", float_white=255))
    assert actual[5, 0] == 0


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(4, 14), st.integers(3, 17), st.tuples(st.integers(5, 35), st.integers(5, 40)), st.booleans())
def test_each_window_is_described_as_a_separate_image(size, step, chunks, has_mask):
    image, mask = make_texture(0, 4, (31, 38), colour=True), np.ones((31, 38), bool)
    mask[:, :2] = not has_mask
    tops, lefts = (range(0, side - size + 1, step) for side in mask.shape)
    masked = np.ma.array(image, mask=np.dstack([~mask] * 3))
    expected = [MICROGRAPH.transform([masked[y : y + size, x : x + size] for x in lefts]) for y in tops]
    options = {"size": size, "step": step, "masks": mask if has_mask else None}
    with forbid_computing():
        lazy = dgt.describe_windows(da.from_array(image, (*chunks, 2)), SMALL_SPEC, **options)
    actual = lazy.compute()
    assert (actual.dims, actual.top.values.tolist()) == (("y", "x", "feature"), list(tops))
    np.testing.assert_array_equal(actual, expected)
    xr.testing.assert_identical(actual, dgt.describe_windows(image, SMALL_SPEC, **options))


@pytest.mark.slow
def test_windows_are_located_at_their_centres_and_compute_on_a_cluster(client):
    coords = {"y": 5000 - 10.0 * np.arange(24), "x": ("x", 10.0 * np.arange(28), {"units": "m"}), "day": range(6)}
    images = xr.DataArray(GREY / 255, coords, ("day", "y", "x"))
    windows = dgt.describe_windows(images.chunk(day=4, x=10), "glcm", size=12, step=8)
    assert (windows.y.values.tolist(), windows.x.values.tolist()) == ([4945, 4865], [55, 135, 215])
    assert windows.x.units == "m"
    actual = client.compute(windows.data).result()[3, 1, 2]
    np.testing.assert_array_equal(actual, dgt.GLCM().transform(GREY[3, 8:20, 16:28])[0])


def test_fourth_band_must_be_alpha_or_selected():
    with_infrared = np.concatenate([COLOUR, GREY[..., None]], axis=3)
    for function in (dgt.describe, MICROGRAPH.transform):
        with pytest.raises(dgt.BadImage, match="channel="):
            function(with_infrared)
    np.testing.assert_array_equal(dgt.describe(with_infrared, SMALL_SPEC, channel=3), dgt.describe(GREY, SMALL_SPEC))


@pytest.mark.parametrize(
    ("function", "images", "options", "message"),
    [
        (dgt.describe, xr.DataArray(GREY), {}, "should include y and x"),
        (dgt.describe, np.zeros((2, 9, 9, 12)), {}, "12 channels"),
        (dgt.describe, GREY, {"masks": np.ones((3, 3))}, "masks' shape"),
        (dgt.describe, [GREY[0], GREY[0, 1:]], {}, "differ in shape"),
        (dgt.describe_windows, GREY[0], {}, "shorter side, 24"),
        (dgt.extract, da.from_array(GREY), {"store": "unused.zarr"}, "use describe"),
    ],
)
def test_invalid_input_is_refused(function, images, options, message):
    with pytest.raises(dgt.Refused, match=message):
        function(images, **options)


def test_transform_reads_tables_and_pillow_images_as_their_files(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    paths = [save_image(tmp_path / f"{seed}.png", COLOUR[seed], exif=exif) for seed in range(2)]
    expected = MICROGRAPH.transform(paths)
    for images in (pd.DataFrame({"file": paths}), pd.Series(paths), np.array(paths)[:, None], map(Image.open, paths)):
        np.testing.assert_array_equal(MICROGRAPH.transform(images), expected)
