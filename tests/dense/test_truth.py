"""How the labels of a truth are related to the classes of a model."""

import pickle
import shutil

import numpy as np
import pytest
from helpers import save_image
from image_files import decode_picture, encode_with_pillow
from label_files import (
    PALETTE,
    ROWS,
    SHAPE,
    assert_classes_equal,
    make_discs,
    make_halves,
    make_palette_image,
    read_training_set,
    render_labels,
)
from scipy import ndimage

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions, ReadOptions
from daskgraphtex.datasets.discovery import discover_collection
from daskgraphtex.dense.annotations import UNKNOWN_CLASS, Legend, match_annotations, open_annotation
from daskgraphtex.dense.truth import resolve_truths
from daskgraphtex.images.chunk_grid import ChunkGrid

HALVES, DISCS = make_halves(), make_discs()
IS_BORDER = ndimage.maximum_filter(HALVES, 5) != ndimage.minimum_filter(HALVES, 5)
LEGEND = Legend.from_labels([1, 2], 0, {1: "ash", 2: "elm"}, {1: PALETTE[1].tolist(), 2: PALETTE[2].tolist()})
MISSING = 3


def read_truth(directory, textures, files, legend=LEGEND, is_zipped=False):
    """Write an image of `textures` and its truth's `files`. Return the class indices, read in chunks, and the notes."""
    save_image(directory / "images/a.png", render_labels(textures))
    (path := directory / "truth").mkdir()
    for name, content in files.items():
        (path / name).write_text(content) if isinstance(content, str) else save_image(path / name, content)
    collection = discover_collection(directory / "images", DiscoveryOptions(), infer_labels=False)
    collection, truths = match_annotations(
        collection, shutil.make_archive(path, "zip", path) if is_zipped else path, "truth"
    )
    (source,), notes = resolve_truths(collection, truths, legend, ReadOptions())
    assert len(source.files) == len(files)
    assert pickle.loads(pickle.dumps(source)) in {source}
    classes = np.zeros(SHAPE, np.uint8)
    with open_annotation(source, None, "truth") as truth:
        for box, _ in ChunkGrid(40).split_image(SHAPE):
            classes[box.to_slices()] = legend.read_classes(truth, box)[0]
    return classes, notes


@pytest.mark.parametrize(
    "files",
    [
        {"a_all_objects.png": HALVES},
        {"a.png": make_palette_image(3 - HALVES, PALETTE[[0, 2, 1]])},
        {"a.png": make_palette_image(HALVES - 1, PALETTE[1:])},
        {"a.png": make_palette_image(HALVES, PALETTE // 2)},
        {"a.png": PALETTE[HALVES]},
        {"a.png": 3 - HALVES, "label_names.txt": "_background_\nelm\nash"},
        {"a.png": 2 - HALVES, "classes.csv": "0,elm\n1,ash"},
        {"ash/a.png": HALVES == 1, "elm/a.png": HALVES == 2},
    ],
    ids=["suffix", "palette order", "palette from 0", "other palette", "RGB", "names", "names from 0", "masks"],
)
def test_every_form_of_a_truth_gives_the_same_classes(files, tmp_path):
    classes, notes = read_truth(tmp_path, HALVES, files, is_zipped=len(files) > 1)
    np.testing.assert_array_equal(classes, HALVES)
    assert not notes


@pytest.mark.parametrize(
    ("textures", "truth", "expected", "note"),
    [
        (HALVES, DISCS, DISCS, ""),
        (DISCS, DISCS, np.where(DISCS, DISCS, MISSING), ""),
        (HALVES, np.where(IS_BORDER, np.uint8(255), HALVES), HALVES * ~IS_BORDER, "is not scored"),
        (HALVES, np.uint8(200) * (HALVES - 1), HALVES, "0 as ash, 200 as elm"),
        (HALVES, ndimage.uniform_filter(100 * HALVES, 3), HALVES, "blended borders"),
    ],
    ids=["strokes", "missing background", "ignore index", "other values", "blended"],
)
def test_roles_of_the_labels_hold_in_every_chunk(textures, truth, expected, note, tmp_path):
    classes, notes = read_truth(tmp_path, textures, {"a.png": truth})
    np.testing.assert_array_equal(classes, expected)
    assert note in notes[0] if note else not notes


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"a.png": HALVES - 1}, "classes.csv"),
        ({"a.png": PALETTE[HALVES] // 2}, "classes.csv"),
        ({"oak/a.png": HALVES == 1, "yew/a.png": HALVES == 2}, "Name each mask"),
    ],
    ids=["shifted", "other colours", "other names"],
)
def test_truth_that_cannot_be_related_to_the_model_is_refused(files, remedy, tmp_path):
    with pytest.raises(dgt.Refused, match=f"and the model has ash, elm.*{remedy}"):
        read_truth(tmp_path, HALVES, files)


@pytest.mark.parametrize("values", [[1, 2], [0, 1], [0, 255]])
def test_map_keeps_its_classes_and_its_unclassified_pixels_are_not_annotated(values, tmp_path):
    legend = Legend.from_labels(values, None, {}, {values[0]: [0, 0, 0], values[1]: [200, 0, 0]})
    expected = HALVES * (ROWS >= 20)
    map_values = legend.encode_classes(np.where(ROWS < 10, UNKNOWN_CLASS, expected))
    map_image = make_palette_image(map_values, legend.build_palette())
    np.testing.assert_array_equal(read_truth(tmp_path, HALVES, {"a.png": map_image}, legend)[0], expected)
    assert_classes_equal(read_training_set(render_labels(HALVES), tmp_path / "truth/a.png"), [expected])
    image_data, mask_data = encode_with_pillow(render_labels(HALVES)), encode_with_pillow(map_image)
    mask = decode_picture(image_data, mask_data, mask_value=values[0]).whole().inside
    np.testing.assert_array_equal(mask, expected == 1)
    np.testing.assert_array_equal(decode_picture(image_data, mask_data).whole().inside, expected > (values[0] == 0))
