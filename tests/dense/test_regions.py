"""Regions that are found block by block equal scikit-image's on the whole raster."""

import numpy as np
import pytest
from skimage.measure import label, regionprops

from daskgraphtex.dense import regions


def find_regions(classes, values):
    batches = regions.iter_regions(lambda index: (classes + values)[index], classes.shape, lambda x: x.astype(np.uint8))
    return np.sort(np.concatenate([batch.regions for batch in batches]), order="first_pixel")


@pytest.mark.parametrize(
    ("shape", "block_side", "background"),
    [((17, 29), 2, 0.3), ((17, 29), 8, 0.1), ((17, 29), 64, 0.5), ((23, 9), 4, 0.95), ((7, 9, 10), 4, 0.8)],
)
def test_regions_equal_regionprops_for_any_blocks(shape, block_side, background, monkeypatch):
    monkeypatch.setattr(regions, "BLOCK_PIXELS", block_side ** len(shape))
    rng, spacing = np.random.default_rng(block_side), (2.0, 0.5, 0.25)[-len(shape) :]
    classes, values = rng.integers(1, 3, shape) * (rng.random(shape) > background), rng.random(shape)
    actual, expected = find_regions(classes, values), regionprops(label(classes), classes + values, spacing=spacing)
    assert np.hstack([actual["start"], actual["stop"]]).tolist() == [list(region.bbox) for region in expected]
    assert actual["maximum"].tolist() == [region.intensity_max for region in expected]
    assert actual["class_index"].tolist() == [int(region.intensity_max) for region in expected]
    shapes = regions.compute_shapes(actual, spacing)
    properties = {"area": shapes.sizes, "equivalent_diameter_area": shapes.equivalent_diameters}
    properties |= {"centroid": shapes.centroids, "axis_major_length": shapes.axis_lengths[:, 0]}
    if len(shape) == 2:
        properties["axis_minor_length"] = shapes.axis_lengths[:, 1]
        angles = shapes.orientations - [region.orientation for region in expected]
        np.testing.assert_allclose(np.sin(angles), 0, atol=1e-6)  # π/2 and −π/2 are one direction
    for name, column in properties.items():
        np.testing.assert_allclose(column, [region[name] for region in expected], atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("shape", "value"), [((9,), 1), ((5, 5), 0), ((3, 3, 3, 3), 1)])
def test_uniform_raster_has_one_region_or_none(shape, value, monkeypatch):
    monkeypatch.setattr(regions, "BLOCK_PIXELS", 2 ** len(shape))
    assert find_regions(np.full(shape, value), 0)["pixel_count"].tolist() == [np.prod(shape)] * value


def test_regions_are_yielded_before_later_slabs_are_read(monkeypatch):
    monkeypatch.setattr(regions, "BLOCK_PIXELS", 16)
    values, read_rows = np.zeros((40, 4), bool), []
    values[1, 1] = True

    def read_block(index):
        read_rows.append(index[0].stop)
        return values[index]

    assert len(next(regions.iter_regions(read_block, values.shape, lambda x: x)).regions) == 1
    assert read_rows == [4]
