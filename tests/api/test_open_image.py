import numpy as np
import pytest
from helpers import SMALL_SPEC, make_texture, save_image
from slides import GeneratedSlide

import daskgraphtex as dgt
from daskgraphtex.api.open_image import open_image
from daskgraphtex.images.arrays import get_array_pixel_size


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    return GeneratedSlide((512, 2560)).write_ome_tiff(tmp_path_factory.mktemp("slide") / "a.ome.tif")


def test_array_is_lazy_with_micrometre_coordinates(slide_path):
    image, expected = open_image(slide_path), GeneratedSlide((512, 2560)).render()
    assert (image.dims, image.chunks[1]) == (("y", "x", "channel"), (2048, 512))
    assert (list(image.x.values[:2]), image.x.attrs["units"]) == ([0.25, 0.75], "µm")
    for index in (np.s_[100:200:3, ::-7], np.s_[5, 1000:2300, 1], np.s_[9:9], np.s_[[7, 300, 2], :50]):
        np.testing.assert_array_equal(image[index], expected[index])
    assert get_array_pixel_size(image[::2, ::4]) == (1e-6, 2e-6)


def test_workers_describe_its_windows(slide_path, client):
    image = open_image(slide_path, resolution="4um")
    features = client.compute(dgt.describe_windows(image, SMALL_SPEC, size=32)).result()
    np.testing.assert_array_equal(features, dgt.describe_windows(image.values, SMALL_SPEC, size=32))
    assert list(features.y.values) == [64, 192]


def test_transparency_becomes_a_coordinate_and_a_changed_file_is_read_again(tmp_path):
    for seed in range(2):
        grey, alpha = make_texture(seed), make_texture(seed + 2) // 128 * 200
        save_image(path := tmp_path / "a.png", np.dstack([grey, alpha]))
        image = open_image(path)
        np.testing.assert_array_equal(image, grey)
        np.testing.assert_array_equal(image.is_valid, alpha > 0)
    assert "pixel_size" not in image.attrs


def test_missing_file_is_refused(tmp_path):
    with pytest.raises(dgt.Refused, match="no such file"):
        open_image(tmp_path / "a.svs")
