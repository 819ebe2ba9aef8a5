"""Training dense models at a pixel size, and on a slide."""

import numpy as np
import pytest
import tifffile
from helpers import make_texture, save_image
from label_files import assert_classes_equal, make_halves, read_training_set, render_labels
from polygon_files import write_qupath
from slides import GeneratedSlide

import daskgraphtex as dgt
from daskgraphtex.images.polygons import Polygons


def save_with_pixel_size(path, pixels, microns):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, pixels, resolution=(1e4 / microns,) * 2, resolutionunit="CENTIMETER")
    return path


def test_label_image_and_polygons_are_scaled_to_the_resolution(tmp_path):
    labels = make_halves()
    image = save_image(tmp_path / "image.png", render_labels(labels))
    options = {"pixel_size": "0.5um", "resolution": "1um"}
    data = read_training_set(image, save_image(tmp_path / "labels.png", labels), **options)
    assert (data.pixel_size, data.notes) == (pytest.approx(1e-6), [])
    assert_classes_equal(data, [labels[1::2, 1::2]])

    expected = np.zeros((48, 64), np.uint8)
    expected[5:40, 2:15], expected[5:40, 40:60] = 1, 2
    polygons = write_qupath(tmp_path / "a.geojson", a=(4, 10, 30, 80), b=(80, 10, 120, 80))
    assert_classes_equal(read_training_set(image, polygons, **options), [expected])
    with pytest.raises(dgt.Refused, match="wrong size: 100×96 for an image of 128×96"):
        dgt.train_map(image, labels[:, :100], **options)


def test_arrays_take_a_pixel_size_and_a_resolution():
    image, labels = render_labels(make_halves()), make_halves()
    assert read_training_set(image, labels, pixel_size="2um").pixel_size == pytest.approx(2e-6)
    assert_classes_equal(read_training_set(image, labels, pixel_size="2um", resolution="4um"), [labels[1::2, 1::2]])


def test_detector_reads_mixed_pixel_sizes_at_one_resolution(tmp_path):
    for seed in range(6):
        fine = make_texture(seed, 4, (128, 128))
        coarse = fine.reshape(64, 2, 64, 2).mean(axis=(1, 3)).astype(np.uint8)
        save_with_pixel_size(tmp_path / f"good/{seed}.tif", *((fine, 0.5) if seed % 2 else (coarse, 1)))
    dgt.train_detector(tmp_path / "good", tmp_path / "model")
    detector = dgt.load_model(tmp_path / "model")
    assert (detector.pixel_size, detector.read_options.resolution) == (pytest.approx(1e-6), "1um")
    assert not detector.outliers


def test_slide_is_rasterised_and_read_only_around_its_polygons(tmp_path, monkeypatch):
    slide = GeneratedSlide((20_480, 30_720), tile_side=512).write_svs(tmp_path / "slide.svs")
    write_qupath(tmp_path / "slide.geojson", fine=(9000, 9000, 9200, 9100), coarse=(20_000, 12_000, 20_100, 12_200))
    boxes, rasterize = [], Polygons.rasterize
    monkeypatch.setattr(Polygons, "rasterize", lambda self, box: boxes.append(box) or rasterize(self, box))
    data = read_training_set(slide, tmp_path)
    assert sum(box.pixel_count for box in boxes) < 0.01 * 20_480 * 30_720
    assert (data.legend.names, data.pixel_size) == (["coarse", "fine"], pytest.approx(0.5e-6))
    assert sum(patch.classes.size for patch in data.patches) < 2**20
    assert {index for patch in data.patches for index in np.unique(patch.classes)} == {0, 1, 2}
