"""Annotations as users save them."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from helpers import save_image
from PIL import Image
from scenes import make_scene, make_strokes
from scipy.ndimage import gaussian_filter

import daskgraphtex as dgt
from daskgraphtex.config.options import ReadOptions
from daskgraphtex.dense.training_set import TrainingExample, TrainingSet

IMAGE, TRUTH = make_scene()
STROKES = make_strokes(TRUTH)
COLOURS = np.array([[0, 0, 0], [0, 0, 255], [0, 200, 0], [255, 0, 0]], np.uint8)


def read_training_set(annotation, ignore_label="auto"):
    return TrainingSet.from_examples([TrainingExample("a", IMAGE, annotation)], ReadOptions(), ignore_label, {})


def make_palette_image(values, colours):
    image = Image.fromarray(values)
    image.putpalette(colours.tobytes())
    return image


def get_test_id(parameter):
    return parameter if isinstance(parameter, str) else ""


@pytest.mark.parametrize(
    ("name", "pixels", "values"),
    [
        ("grey.png", STROKES * 80, [80, 160, 240]),
        ("grey as colour.png", np.dstack([STROKES * 80] * 3), [80, 160, 240]),
        ("16-bit.png", STROKES.astype(np.uint16) * 1000, [1000, 2000, 3000]),
        ("floats.tif", STROKES.astype(np.float32), [1, 2, 3]),
        ("palette.png", make_palette_image(STROKES, COLOURS), [1, 2, 3]),
        ("palette.tif", make_palette_image(STROKES, COLOURS), [1, 2, 3]),
        ("colour.png", COLOURS[STROKES], [1, 2, 3]),
        ("layer.png", np.dstack([COLOURS[TRUTH], np.uint8(255) * (STROKES > 0)]), [1, 2, 3]),
    ],
    ids=get_test_id,
)
def test_every_file_format_gives_the_same_classes(tmp_path, name, pixels, values):
    data = read_training_set(save_image(tmp_path / name, pixels))
    np.testing.assert_array_equal(data.patches[0].classes, STROKES)
    assert data.legend.values == values
    assert (data.legend.colours == COLOURS[1:].tolist()) == name.startswith(("palette", "colour", "layer"))
    assert not data.notes


@pytest.mark.parametrize(
    "annotation",
    [make_palette_image(STROKES, COLOURS), np.ma.array(TRUTH, mask=STROKES == 0)],
    ids=["Pillow", "masked"],
)
def test_annotation_in_memory_gives_the_same_classes(annotation):
    np.testing.assert_array_equal(read_training_set(annotation).patches[0].classes, STROKES)


@pytest.mark.parametrize("lookup", [COLOURS, np.array([0, 2, 300, 40000], np.uint16)], ids=["RGB", "16-bit"])
def test_map_has_the_colours_or_values_of_the_annotation(model, lookup, tmp_path):
    model = replace(model, legend=read_training_set(lookup[STROKES]).legend)
    images = [save_image(tmp_path / name, IMAGE) for name in ("a.png", "b.tif")]
    maps = dgt.map_images(model, images, tmp_path / "out", truth=save_image(tmp_path / "truth.png", lookup[TRUTH]))
    assert maps.scores.accuracy > 0.96
    png = Image.open(tmp_path / "out/a.png")
    np.testing.assert_array_equal(png, tifffile.imread(tmp_path / "out/b.tif"))
    assert (np.array(png.convert("RGB") if lookup is COLOURS else png) == lookup[TRUTH]).mean() > 0.96


def test_zero_can_be_a_class():
    legend = read_training_set(TRUTH - 1, None).legend
    assert (legend.values, legend.nodata) == ([0, 1, 2], 255)


def test_dominant_value_that_may_be_the_canvas_gets_a_warning():
    strokes_on_grey = np.where(STROKES > 0, STROKES * (STROKES < 3), np.uint8(200))
    strokes_on_grey[-8:] = 200
    assert "--unpainted '200'" in read_training_set(strokes_on_grey, None).notes[0]
    assert not read_training_set(strokes_on_grey, 200).notes


def test_blended_values_make_no_classes():
    upsampled = (80 * TRUTH).repeat(2, axis=0).repeat(2, axis=1)
    blended = np.roll(upsampled, (1, 1), (0, 1)).reshape(160, 2, 224, 2).mean(axis=(1, 3))
    assert read_training_set(blended).legend.values == [80, 160, 240]
    assert read_training_set(gaussian_filter(COLOURS[TRUTH], (4, 4, 0))).legend.colours == COLOURS[1:].tolist()


@pytest.mark.parametrize(
    ("annotation", "options", "message"),
    [
        (STROKES[:-1], {}, "wrong size: 224×159 for an image of 224×160"),
        (STROKES * 0, {}, "Nothing is annotated"),
        (STROKES == 1, {}, "Only one class, 1, is annotated.*--unpainted none"),
        (IMAGE, {}, "blended.*hard brush"),
        (np.arange(140).reshape(10, 14).repeat(16, axis=0).repeat(16, axis=1), {}, "If they number objects"),
        (STROKES, {"exif_orientation": "up"}, "--exif-orientation takes"),
        (np.where(np.eye(160, 224), np.arange(224) // 8 + 4, STROKES), {}, "only a few pixels each"),
        pytest.param(STROKES, {"unpainted": None}, "far worse.*canvas, pass --unpainted '0'", marks=pytest.mark.slow),
        (STROKES / 2, {}, "not integers"),
        (TRUTH.astype(int) - 2, {}, "--unpainted=-1"),
        (STROKES, {"names": {7: "x"}}, "no class 7 to name"),
        (STROKES, {"names": {1: "x", 2: "x"}}, "must be unique"),
        (STROKES, {"unpainted": "blank"}, "--unpainted takes"),
        (STROKES, {"crop": (0, 0, 120, 160)}, "Class 3 is annotated only where"),
        (STROKES, {"weights": "weights.pt"}, "Name it with --backbone"),
        (STROKES, {"include": "*.png"}, "do not apply here"),
        ([STROKES, STROKES], {}, "not 2 for 1"),
    ],
    ids=get_test_id,
)
def test_unusable_annotation_is_refused_with_the_reason(annotation, options, message):
    with pytest.raises(dgt.Refused, match=message):
        dgt.train_map(IMAGE, annotation, **options)


@pytest.mark.parametrize(
    ("images", "annotations", "message"),
    [
        ("images", "labels", "b.png: the annotation's value . has another colour"),
        ("images", "labels/a.png", "one annotation, and there are 2 images"),
        ("images", "absent", "There is no annotation at"),
        ("images", "images", "No annotation in .* is named like an image"),
        ("images/a.png", "lossy.jpg", "a.png: the annotation is a JPEG file"),
    ],
)
def test_error_in_a_file_names_the_file(images, annotations, message, tmp_path):
    for name, colours in (("a.png", COLOURS), ("b.png", COLOURS // 2)):
        save_image(tmp_path / "images" / name, IMAGE)
        save_image(tmp_path / "labels" / name, make_palette_image(STROKES, colours))
    save_image(tmp_path / "lossy.jpg", STROKES)
    with pytest.raises(dgt.Refused, match=message):
        dgt.train_map(tmp_path / images, tmp_path / annotations)
