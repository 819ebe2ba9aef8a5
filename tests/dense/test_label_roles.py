"""What each label of an annotation is taken for, with default options."""

import numpy as np
import pytest
from helpers import run_cli, save_image
from label_files import (
    COLUMNS,
    PALETTE,
    ROWS,
    SHAPE,
    assert_classes_equal,
    make_discs,
    make_halves,
    make_palette_image,
    read_training_set,
    render_labels,
    save_halves,
)
from PIL import Image
from scipy import ndimage

import daskgraphtex as dgt

HALVES, DISCS = make_halves(), make_discs()
HALVES_IMAGE, DISCS_IMAGE = render_labels(HALVES), render_labels(DISCS)
IS_CRACK = np.abs(ROWS - 40 - 20 * np.sin(COLUMNS / 15)) < 1.2


def find_borders(labels, size):
    return ndimage.maximum_filter(labels, size) != ndimage.minimum_filter(labels, size)


def test_same_discs_are_objects_or_strokes_as_the_image_shows():
    objects, strokes = read_training_set(DISCS_IMAGE, DISCS), read_training_set(HALVES_IMAGE, DISCS)
    assert_classes_equal(objects, [DISCS + 1])
    assert "The value 0 covers 85.5% of the pixels, and counts as a class" in objects.notes[0]
    assert_classes_equal(strokes, [DISCS])
    assert not strokes.notes


def test_explicit_unpainted_value_overrides_the_evidence():
    assert read_training_set(DISCS_IMAGE, DISCS, unpainted=0).legend.values == [1, 2]
    assert read_training_set(HALVES_IMAGE, DISCS, unpainted=None).legend.values == [0, 1, 2]
    assert read_training_set(HALVES_IMAGE, DISCS, names={0: "matrix"}).legend.names == ["matrix", "1", "2"]


def test_thin_black_stroke_on_a_white_canvas_is_a_class():
    strokes = np.where(DISCS == 1, DISCS, 2 * ((np.abs(COLUMNS - 104) < 2) & (ROWS % 48 > 8)))
    data = read_training_set(HALVES_IMAGE, np.array([[255] * 3, [255, 0, 0], [0] * 3], np.uint8)[strokes])
    assert data.legend.names == ["0", "#ff0000"]
    assert_classes_equal(data, [np.array([0, 2, 1])[strokes]])


@pytest.mark.parametrize(
    "is_annotated",
    [
        ROWS < 60,
        (np.abs(ROWS - 48) < 20) & (np.abs(COLUMNS - 44) < 20),
        *(~find_borders(HALVES, size) for size in (3, 9)),
    ],
    ids=["upper part", "window", "gaps", "margins"],
)
def test_blank_part_of_dense_labels_is_not_annotated(is_annotated):
    assert_classes_equal(read_training_set(HALVES_IMAGE, HALVES * is_annotated), [HALVES * is_annotated])


def test_phase_of_value_zero_is_a_class_even_along_borders():
    labels = HALVES * ~find_borders(HALVES, 9)
    data = read_training_set(render_labels(np.where(labels, labels, 3)), labels * 85)
    assert data.legend.values == [0, 85, 170]


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 255), (np.uint16, 65535), (np.int16, -1)])
def test_ignore_index_along_borders_is_no_class(dtype, value):
    is_border = find_borders(DISCS, 5)
    data = read_training_set(DISCS_IMAGE, np.where(is_border, dtype(value), DISCS))
    assert_classes_equal(data, [(DISCS + 1) * ~is_border])
    assert f"The value {value} covers" in data.notes[0]


def test_ignore_index_over_an_area_is_no_class():
    assert_classes_equal(read_training_set(HALVES_IMAGE, np.where(ROWS < 30, 255, HALVES)), [HALVES * (ROWS >= 30)])


@pytest.mark.parametrize(
    ("labels", "is_thin"),
    [(0 * HALVES, IS_CRACK), (HALVES, IS_CRACK), (HALVES, find_borders(HALVES, 3)), (HALVES, find_borders(HALVES, 2))],
    ids=["binary crack", "crack across phases", "grain boundary", "grain boundary of one pixel"],
)
def test_thin_visible_class_is_neither_ignored_nor_blended(labels, is_thin):
    image = np.where(is_thin, np.uint8(5), render_labels(labels) // 2 + 100)
    data = read_training_set(image, np.where(is_thin, np.uint8(255), labels))
    assert data.legend.values == [*np.unique(labels), 255]


@pytest.mark.parametrize("resampling", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
def test_blended_borders_of_a_binary_mask_go_to_the_nearest_class(resampling):
    mask = np.asarray(Image.fromarray(np.uint8(255) * (DISCS[::2, ::2] > 0)).resize(SHAPE[::-1], resampling))
    data = read_training_set(render_labels(DISCS.clip(max=1)), mask)
    assert_classes_equal(data, [1 + (mask > 127)])
    assert "blended borders" in data.notes[-1]


def test_soft_brush_makes_no_classes():
    data = read_training_set(HALVES_IMAGE, ndimage.gaussian_filter(PALETTE[DISCS], (0.8, 0.8, 0)))
    assert len(data.legend.names) == 2
    assert 0.5 < np.count_nonzero(data.patches[0].classes) / np.count_nonzero(DISCS) < 1


def test_palette_colours_identify_classes_across_files():
    images = [render_labels(HALVES, seed) for seed in range(3)]
    swapped = make_palette_image(2 - HALVES, PALETTE[[2, 1]])
    data = read_training_set(images, [make_palette_image(HALVES, PALETTE), swapped, PALETTE[HALVES]])
    assert data.legend.colours == PALETTE[[2, 1]].tolist()
    assert_classes_equal(data, [3 - HALVES] * 3)


def test_image_with_exchanged_labels_is_named(tmp_path):
    for seed, labels in enumerate(save_halves(tmp_path, count=4)):
        save_image(tmp_path / f"labels/s{seed}.png", 3 - labels if seed == 2 else labels)
    (note,) = read_training_set(tmp_path / "images", tmp_path / "labels").notes
    assert note.startswith("The labels of s2.png contradict")


def test_random_labels_contradict_nothing():
    labels = np.random.default_rng(0).integers(1, 3, (6, 4, 4)).repeat(24, axis=1).repeat(32, axis=2)
    assert not read_training_set([render_labels(0 * HALVES, seed) for seed in range(6)], list(labels)).notes


def test_lossless_webp_keeps_its_values_and_lossy_webp_is_refused(tmp_path):
    lossless = save_image(tmp_path / "a.webp", HALVES, lossless=True)
    assert_classes_equal(read_training_set(HALVES_IMAGE, lossless), [HALVES])
    with pytest.raises(dgt.Refused, match="WEBP file, whose compression blends"):
        dgt.train_map(HALVES_IMAGE, save_image(tmp_path / "b.webp", 100 * HALVES))


@pytest.mark.slow
@pytest.mark.usefixtures("no_cross_validation")
def test_voc_export_gives_the_fractions_of_its_background_and_objects(tmp_path):
    save_image(tmp_path / "JPEGImages/a.jpg", DISCS_IMAGE, quality=95)
    save_image(tmp_path / "SegmentationClass/a.png", make_palette_image(DISCS, PALETTE))
    (tmp_path / "class_names.txt").write_text("_background_\npit\nscale\n")
    result = run_cli("train-map", "JPEGImages", "SegmentationClass", "model", cwd=tmp_path)
    assert "counts as a class" in result.stderr
    totals = dgt.map_images(tmp_path / "model", tmp_path / "JPEGImages", tmp_path / "maps").totals()
    assert totals["class"].tolist() == ["background", "pit", "scale"]
    np.testing.assert_allclose(totals["fraction"], np.bincount(DISCS.ravel()) / DISCS.size, atol=0.03)
