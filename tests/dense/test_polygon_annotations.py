"""Polygons as the annotations of `train_map`, and as a truth."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from helpers import run_cli, save_image
from label_files import SHAPE, assert_classes_equal, read_training_set, render_labels
from polygon_files import make_feature, make_qupath_feature, write_coco, write_features, write_labelme, write_qupath
from scenes import make_scene

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions, ReadOptions
from daskgraphtex.datasets.discovery import discover_collection
from daskgraphtex.dense.annotations import (
    AnnotationSource,
    Legend,
    match_annotations,
    open_annotation,
    open_binary_annotation,
)
from daskgraphtex.dense.truth import resolve_truths
from daskgraphtex.images.chunk_grid import PixelBox

LEFT, RIGHT = (8, 16, 44, 80), (84, 16, 120, 80)


def make_labels(left, right, outside=0):
    labels = np.full(SHAPE, outside, np.uint8)
    labels[16:80, 8:44], labels[16:80, 84:120] = left, right
    return labels


def make_rectangle(name, box):
    return name, "rectangle", [box[:2], box[2:]]


def test_classes_are_matched_by_name_across_files_and_keep_their_colours(tmp_path):
    for seed, name in enumerate("abc"):
        save_image(tmp_path / f"{name}.png", render_labels(make_labels(1, 2), seed))
    features = [
        make_qupath_feature(shapely.box(*LEFT), "Tumor", (200, 0, 0)),
        make_qupath_feature(shapely.box(*RIGHT), "stroma", (0, 90, 0)),
        make_qupath_feature(shapely.box(8, 16, 44, 20), "Ignore*"),
    ]
    write_qupath(tmp_path / "a.png.geojson", tumor=LEFT)
    write_features(tmp_path / "b.geojson", features)
    data = read_training_set(tmp_path, tmp_path)
    assert (data.legend.names, data.legend.values) == (["stroma", "Tumor"], [1, 2])
    assert data.legend.colours == [[0, 90, 0], [200, 0, 0]]
    second = make_labels(2, 1)
    second[16:20, 8:44] = 0
    assert_classes_equal(data, [make_labels(2, 0), second])


def test_single_class_implies_a_background_and_an_empty_image_is_all_background(tmp_path):
    paths = [save_image(tmp_path / f"{n}.png", render_labels(make_labels(n, 0), n)) for n in range(2)]
    path = write_coco(tmp_path / "all.json", SHAPE, {"0.png": [], "1.png": [("pit", {"bbox": [8, 16, 36, 64]})]})
    data = read_training_set(paths, path)
    assert (data.legend.names, data.legend.values) == (["background", "pit"], [0, 1])
    assert_classes_equal(data, [make_labels(1, 1, 1), make_labels(2, 1, 1)])


def test_outside_of_labelme_objects_is_a_class_unless_it_looks_like_them(tmp_path):
    path = write_labelme(tmp_path / "a.json", SHAPE, make_rectangle("a", LEFT), make_rectangle("b", RIGHT))
    assert read_training_set(render_labels(make_labels(1, 2)), path).legend.names == ["background", "a", "b"]
    halves = render_labels(np.where(np.indices(SHAPE)[1] < 64, 1, 2))
    assert read_training_set(halves, path).legend.names == ["a", "b"]
    assert read_training_set(halves, path, unpainted=None).legend.names == ["background", "a", "b"]


def test_class_codes_are_the_values_of_the_map(tmp_path):
    features = [make_feature(shapely.box(*box), code=code) for code, box in ((0, LEFT), (12, RIGHT))]
    data = read_training_set(render_labels(make_labels(1, 2)), write_features(tmp_path / "a.geojson", features))
    assert (data.legend.names, data.legend.values) == (["0", "12"], [0, 12])
    assert_classes_equal(data, [make_labels(1, 2)])


def test_polygons_of_one_image_are_refused_for_several(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"images/{name}.png", render_labels(make_labels(1, 2)))
    with pytest.raises(dgt.Refused, match="is one annotation, and there are 2 images"):
        dgt.train_map(tmp_path / "images", write_qupath(tmp_path / "shapes.geojson", a=LEFT, b=RIGHT))


def read_truth(path, legend):
    """Return the class indices that the polygons at `path` give to an image, and the notes."""
    image = save_image(path.with_suffix(".png"), render_labels(make_labels(1, 2)))
    collection = discover_collection(image, DiscoveryOptions(), infer_labels=False)
    (source,), notes = resolve_truths(*match_annotations(collection, path, "truth"), legend, ReadOptions())
    with open_annotation(source, None, "truth") as truth:
        return legend.read_classes(truth, PixelBox.from_shape(SHAPE))[0], " ".join(notes)


@pytest.mark.parametrize(
    ("names", "boxes", "expected", "note"),
    [
        ({1: "oak", 2: "elm", 3: "ash"}, {"Oak": LEFT, "ash": RIGHT}, (1, 3, 0), ""),
        ({1: "oak", 2: "elm"}, {"elm": LEFT}, (2, 0, 0), ""),
        ({1: "oak", 2: "elm"}, {"elm": LEFT, "ash": RIGHT}, (2, 3, 0), "count as wrong: ash"),
        ({0: "background", 1: "pit"}, {"pit": LEFT}, (2, 1, 1), "scored as background"),
        ({0: "background", 1: "pit"}, {"pit": LEFT, "background": RIGHT}, (2, 1, 0), ""),
        ({0: "0", 255: "255"}, {"pit": LEFT}, (2, 1, 1), "pit is scored as 255"),
    ],
)
def test_truth_is_matched_to_the_legend_by_name(names, boxes, expected, note, tmp_path):
    legend = Legend.from_labels(list(names), None, names, {})
    classes, notes = read_truth(write_qupath(tmp_path / "a.geojson", **boxes), legend)
    assert (classes == make_labels(*expected)).all()
    assert note in notes if note else not notes


def test_truth_without_a_class_of_the_model_is_refused(tmp_path):
    with pytest.raises(dgt.Refused, match="The truth has the classes a, b, and the model has oak, elm"):
        read_truth(write_qupath(tmp_path / "a.geojson", a=LEFT, b=RIGHT), Legend.from_names(["oak", "elm"]))


def test_map_scores_polygons_as_it_does_their_label_image(model, tmp_path):
    model.save(tmp_path / "model")
    save_image(tmp_path / "images/a.png", make_scene(1, SHAPE)[0])
    scores = []
    for name, (left, right) in {"true": ("fine", "wide"), "exchanged": ("wide", "fine")}.items():
        write_qupath(tmp_path / name / "a.geojson", **{left: LEFT, right: RIGHT})
    save_image(tmp_path / "labels/a.png", np.dstack([make_labels(1, 3), make_labels(255, 255)]))
    for truth in ("true", "labels", "exchanged"):
        result = run_cli("map", "model", "images", f"{truth}-maps", "--truth", truth, "--json", cwd=tmp_path)
        scores.append(json.loads(result.stdout)["accuracy"])
    assert scores[0] == scores[1] > 0.7
    assert scores[2] < 0.1


def test_defect_truth_has_every_class_but_the_background(tmp_path):
    image = save_image(tmp_path / "a.png", render_labels(make_labels(1, 2)))
    path = write_qupath(tmp_path / "a.geojson", scratch=LEFT, dent=RIGHT, background=(8, 16, 44, 20))
    with open_binary_annotation(AnnotationSource((str(path),), image=str(image)), None, "truth") as truth:
        is_defective = truth.read_labels(PixelBox.from_shape(SHAPE)) > 0
    expected = make_labels(1, 1)
    expected[16:20, 8:44] = 0
    assert (is_defective == expected).all()


def test_slices_of_a_stack_get_the_polygons_of_their_planes(tmp_path):
    stack = np.array([render_labels(make_labels(1, 2), seed) for seed in range(3)])
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(dgt.Refused, match="state no slice; select the annotated slice with --page"):
        dgt.train_map(tmp_path / "a.tif", write_qupath(tmp_path / "a.geojson", a=LEFT, b=RIGHT))
    features = [make_qupath_feature(shapely.box(*LEFT), "a"), make_qupath_feature(shapely.box(*RIGHT), "b")]
    features[1]["geometry"]["plane"] = {"c": -1, "z": 2, "t": 0}
    data = read_training_set(tmp_path / "a.tif", write_features(tmp_path / "a.geojson", features))
    assert_classes_equal(data, [make_labels(1, 0), make_labels(0, 2)])
