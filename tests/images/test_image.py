"""`Picture`, the view of an image: orientation, crops, bands and strips."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_SPEC, compute_relative_error, make_texture, read_features_by_id
from image_files import GREY, RGB, assert_decodes_to, decode_picture, encode_tiff, encode_with_pillow, make_exif
from PIL import Image, ImageOps

import daskgraphtex as dgt
from daskgraphtex.config.options import ReadOptions
from daskgraphtex.images import image as image_module
from daskgraphtex.images.readers import tiff_samples
from daskgraphtex.images.source import read_image_header


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_applied(format, orientation):
    untagged = decode_picture(encode_with_pillow(RGB, format))
    reference = Image.fromarray(untagged.whole().pixels)
    reference.getexif()[0x0112] = orientation
    expected, data = (
        np.asarray(ImageOps.exif_transpose(reference)),
        encode_with_pillow(RGB, format, exif=make_exif(orientation)),
    )
    assert_decodes_to(data, expected)
    assert read_image_header(io.BytesIO(data))[:2] == expected.shape[:2]
    np.testing.assert_array_equal(untagged.oriented(orientation).whole().pixels, expected)


def test_crop_counts_from_either_edge():
    data = encode_with_pillow(GREY)
    assert_decodes_to(data, GREY[5:, 3:40], crop="3,5,40,99")
    assert_decodes_to(data, GREY[2:-8], crop=(0, 2, 0, -8))
    with pytest.raises(dgt.BadImage, match="--crop leaves nothing"):
        decode_picture(data, crop="0,40,0,0")


@pytest.mark.parametrize("options", [{"crop": "0,0,0,60"}, {"crop": "9,9,5,20"}, {"crop": "1,2"}, {"channel": "1+2"}])
def test_ambiguous_read_options_are_refused(options):
    with pytest.raises(dgt.Refused, match="should"):
        ReadOptions.parse(options)


def test_derived_picture_has_its_own_cache():
    picture = decode_picture(encode_with_pillow(GREY))
    picture.cache["features"] = 1
    assert picture.crop(0, 0, 9, 9).cache == picture.oriented(3).cache == {}


@pytest.mark.slow
@pytest.mark.parametrize("descriptor", [dgt.Micrograph(9), dgt.Multiscale()], ids=repr)
def test_streamed_tiff_has_the_features_of_one_strip(descriptor, monkeypatch):
    pixels = make_texture(0, 4, (600, 300))
    monkeypatch.setattr(image_module, "STRIP_PIXELS", 2**30)
    expected = descriptor.transform([pixels])
    for module, name in (
        (image_module, "STRIP_PIXELS"),
        (image_module, "BLOCK_PIXELS"),
        (tiff_samples, "MAX_CACHED_PAGE_BYTES"),
    ):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr("daskgraphtex.descriptors.sections.MAX_CACHED_PIXELS", 0)
    picture = decode_picture(encode_tiff(pixels, tile=(96, 128)))
    assert len(list(picture.strips())) == 38
    assert compute_relative_error(descriptor.transform([picture]), expected) < 1e-5


@pytest.mark.slow
def test_each_band_is_stored_updated_and_used_by_one_model(tmp_path):
    images, store = tmp_path / "images", tmp_path / "store.zarr"

    def write_scene(seed, class_index):
        """Write five bands, of which only the last separates the classes."""
        bands = [make_texture(100 * band + 10 * class_index + seed, 4 * class_index * (band == 4)) for band in range(5)]
        (path := images / f"{'ab'[class_index]}x/{seed}.tif").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_tiff(np.dstack(bands), photometric="minisblack", planarconfig="contig"))
        return bands

    for seed, class_index in np.ndindex(6, 2):
        write_scene(seed, class_index)
    dgt.extract(images, store, SMALL_SPEC, channel="each")
    dgt.extract(images, store, "lbp:name=colour", channel="4+1+0")
    bands = write_scene(9, 1)
    assert dgt.extract(images, store, SMALL_SPEC).computed == 1
    assert list(dgt.info(store)["descriptors"]) == [*(f"micrograph_band{i}" for i in range(5)), "colour"]
    for band, expected in enumerate(dgt.Micrograph((4, 9)).transform(bands)):
        assert read_features_by_id(store, f"micrograph_band{band}")["bx/9.tif"] == expected.tobytes()
    expected = dgt.LBP().transform([np.dstack([bands[4], bands[1], bands[0]])])
    assert read_features_by_id(store, "colour")["bx/9.tif"] == expected.tobytes()
    model = dgt.train(store, augment=False)
    predictions = model.predict(images)
    pd.testing.assert_frame_equal(predictions, model.predict(store), rtol=1e-9)
    assert (predictions["label"] == predictions["image"].str[:2]).all()
    with pytest.raises(dgt.Refused, match="--channel"):
        model.predict(images, channel=1)
