"""Finding each image's polygons."""

import numpy as np
import pytest
import rasterio
import shapely
from polygon_files import make_feature, write_coco, write_features, write_json, write_qupath

import daskgraphtex as dgt
from daskgraphtex.datasets.polygons import match_polygons


def match_names(root, location, ids):
    return [path.removeprefix(f"{root}/") for path in match_polygons(str(root), str(location), ids)]


def test_files_are_matched_by_name(tmp_path):
    expected = {
        "one.svs": "one.svs.geojson",
        "one_2.svs": "one_2.geojson",
        "two.ome.tif": "two.geojson",
        "three.png": "three_annotations.json",
        "four.png": "",
        "x/five.png": "x/five.json",
        "y/five.png": "",
    }
    for name in [*filter(None, expected.values()), "four_2.json", "four.tif.geojson"]:
        write_qupath(tmp_path / name, a=(0, 0, 5, 5))
    write_json(tmp_path / "settings.json", {"version": 1})
    assert match_names(tmp_path, tmp_path, list(expected)) == list(expected.values())
    assert match_names(tmp_path, tmp_path / "two.geojson", ["one.svs", "two.ome.tif"]) == ["", "two.geojson"]


def test_several_files_for_one_image_are_refused(tmp_path):
    for name in ("a_amy.geojson", "a_bob.geojson"):
        write_qupath(tmp_path / name, a=(0, 0, 5, 5))
    with pytest.raises(dgt.Refused, match=r"several polygon files for a\.png"):
        match_names(tmp_path, tmp_path, ["a.png"])


def test_coco_files_serve_the_images_that_they_list(tmp_path):
    write_coco(tmp_path / "train/_annotations.coco.json", (9, 9), {"1.jpg": [], "2.jpg": []})
    write_coco(tmp_path / "test/_annotations.coco.json", (9, 9), {"1.jpg": []})
    matches = match_names(tmp_path, tmp_path, ["test/1.jpg", "test/2.jpg", "train/1.jpg", "train/2.jpg"])
    assert [path.partition("/")[0] for path in matches] == ["test", "", "train", "train"]


def test_gis_layer_serves_the_scenes_that_it_overlaps(tmp_path):
    for index in range(3):
        profile = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 5e5 + 1000 * index, 0, -10, 5e6)}
        with rasterio.open(tmp_path / f"{index}.tif", "w", "GTiff", 8, 8, 1, dtype="uint8", **profile) as scene:
            scene.write(np.ones((1, 8, 8), np.uint8))
    crs = {"type": "name", "properties": {"name": "EPSG:32632"}}
    path = write_features(tmp_path / "fields.geojson", [make_feature(shapely.box(5e5, 4e6, 501_500, 5e6))], crs=crs)
    assert match_names(tmp_path, path, ["0.tif", "1.tif", "2.tif"]) == ["fields.geojson", "fields.geojson", ""]
