"""Annotations whose geometry differs from that of their images."""

import numpy as np
import pytest
import tifffile
from helpers import run_cli, save_image
from image_files import make_exif
from label_files import COLUMNS, ROWS, assert_classes_equal, make_halves, read_training_set, render_labels
from PIL import Image, ImageOps

import daskgraphtex as dgt
from daskgraphtex.images.source import ImageSource, read_source_header

LABELS = make_halves()
IMAGE = render_labels(LABELS)


def save_geotiff(path, pixels, x=0, y=0, x_step=2, y_step=-2, epsg=25832):
    """Write a raster whose first corner lies (`x`, `y`) metres from a fixed point."""
    matrix = np.diag([x_step, y_step, 0, 1]).astype(float)
    matrix[:2, 3] = 400_000 + x, 5_600_000 + y
    keys = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, epsg)
    tifffile.imwrite(path, pixels, extratags=[(34264, "d", 16, matrix.ravel()), (34735, "H", len(keys), keys)])
    return path


def save_micrograph(path, pixels, microns):
    tifffile.imwrite(path, pixels, imagej=True, resolution=(1 / microns, 1 / microns), metadata={"unit": "um"})
    return path


def apply_orientation(pixels, orientation):
    image = Image.fromarray(pixels)
    image.info["exif"] = make_exif(orientation).tobytes()
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("is_displayed", [False, True])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_annotation_fits_with_or_without_the_exif_orientation(orientation, is_displayed, tmp_path):
    labels = np.where((ROWS < 40) & (COLUMNS < 45), 1, 2).astype(np.uint8)[:, : 96 if orientation in (6, 7) else 128]
    pixels = render_labels(np.pad(labels, ((0, 0), (0, 128 - labels.shape[1]))))[:, : labels.shape[1]]
    path, expected = (
        save_image(tmp_path / "a.png", pixels, exif=make_exif(orientation)),
        apply_orientation(labels, orientation),
    )
    assert_classes_equal(read_training_set([path], [expected if is_displayed else labels]), [expected])


def test_symmetric_annotation_needs_the_option_or_another_image(tmp_path):
    symmetric = np.where(COLUMNS < 64, 1, 2).astype(np.uint8)
    image = save_image(tmp_path / "images/a.png", render_labels(symmetric), exif=make_exif(3))
    annotation = save_image(tmp_path / "labels/a.png", symmetric)
    result = run_cli("train-map", image, annotation, tmp_path / "model", exit_code=2)
    assert "EXIF orientation 3" in result.stderr
    assert "--exif-orientation" in result.stderr
    assert_classes_equal(read_training_set(image, annotation, exif_orientation="stored"), [3 - symmetric])
    assert_classes_equal(read_training_set(image, annotation, exif_orientation="displayed"), [symmetric])

    save_image(tmp_path / "images/b.png", IMAGE, exif=make_exif(6))
    save_image(tmp_path / "labels/b.png", LABELS)
    data = read_training_set(tmp_path / "images", tmp_path / "labels")
    assert_classes_equal(data, [3 - symmetric, apply_orientation(LABELS, 6)])


@pytest.mark.parametrize(
    ("pixels", "geometry", "expected"),
    [
        (np.roll(LABELS, -20, axis=1), {"x": 40}, LABELS * (COLUMNS >= 20)),
        (LABELS[10:50, 5:], {"x": 10, "y": -20}, LABELS * (ROWS >= 10) * (ROWS < 50) * (COLUMNS >= 5)),
        (np.pad(LABELS, 7, "wrap"), {"x": -14, "y": 14}, LABELS),
        (LABELS[::-1], {"y": -192, "y_step": 2}, LABELS),
        (LABELS[::2, ::2], {"x_step": 4, "y_step": -4}, LABELS[::2, ::2].repeat(2, axis=0).repeat(2, axis=1)),
    ],
    ids=["origin", "smaller", "larger", "south up", "coarser"],
)
def test_label_raster_is_aligned_by_its_georeference(pixels, geometry, expected, tmp_path):
    image, labels = save_geotiff(tmp_path / "a.tif", IMAGE), save_geotiff(tmp_path / "b.tif", pixels, **geometry)
    assert_classes_equal(read_training_set(image, labels), [expected])


@pytest.mark.parametrize(("geometry", "message"), [({"x": 900}, "outside its image"), ({"epsg": 25833}, "EPSG:25833")])
def test_label_raster_elsewhere_is_refused(geometry, message, tmp_path):
    with pytest.raises(dgt.Refused, match=message):
        dgt.train_map(save_geotiff(tmp_path / "a.tif", IMAGE), save_geotiff(tmp_path / "b.tif", LABELS, **geometry))


def test_label_image_of_another_stated_pixel_size_is_aligned(tmp_path):
    image = save_micrograph(tmp_path / "a.tif", IMAGE, 0.5)
    data = read_training_set(image, save_micrograph(tmp_path / "b.tif", LABELS[::2, ::2], 1))
    assert_classes_equal(data, [LABELS[::2, ::2].repeat(2, axis=0).repeat(2, axis=1)])


def test_images_are_resampled_to_the_median_pixel_size_without_aliasing(tmp_path):
    fine_labels, fine_image = (array.repeat(3, axis=0).repeat(3, axis=1) for array in (LABELS, IMAGE // 2 + 64))
    fine_image = (fine_image + 40 * (-1) ** np.arange(fine_image.shape[1])).astype(np.uint8)  # above the Nyquist limit
    paths = [save_micrograph(tmp_path / f"{name}.tif", IMAGE // 2 + 64, 0.6) for name in "ab"]
    paths.append(save_micrograph(tmp_path / "c.tif", fine_image, 0.2))
    data = read_training_set(paths, [LABELS, LABELS, fine_labels])
    assert data.pixel_size == pytest.approx(read_source_header(ImageSource(str(paths[0]))).pixel_size.x)
    assert_classes_equal(data, [LABELS] * 3)
    assert np.abs(data.patches[2].planes - data.patches[0].planes).mean() / data.scaling.gain < 3
