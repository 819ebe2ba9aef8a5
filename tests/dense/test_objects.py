"""Areas, objects and polygons, against scikit-image and GDAL on the whole map."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.features
import shapely
import tifffile
from affine import Affine
from helpers import run_cli, save_image
from skimage.measure import label, regionprops

import daskgraphtex as dgt

TRANSFORM = Affine(10, 0, 500_000, 0, -20, 4_600_000)


@pytest.fixture(scope="module")
def image(patchwork):
    return patchwork[:150, :200]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("daskgraphtex.dense.regions.BLOCK_PIXELS", 32**2)


def read_features(path):
    return json.loads(path.read_text())["features"]


def check_polygons(features, classes, transform):
    """Check that `features` are valid, one for each region of `classes`, and cover exactly its pixels."""
    outlines = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert shapely.is_valid(outlines).all()
    assert len(outlines) == label(classes).max()
    pairs = zip(outlines, (feature["properties"]["value"] for feature in features), strict=True)
    np.testing.assert_array_equal(rasterio.features.rasterize(pairs, classes.shape, transform=transform), classes)


def test_objects_equal_regionprops_and_cost_no_second_mapping(model, image, tmp_path):
    path, spacing = tmp_path / "a.tif", (0.5, 0.25)
    tifffile.imwrite(path, image, imagej=True, resolution=(4, 2), metadata={"unit": "um"})
    dgt.map_images(model, path, tmp_path / "out", crop=(0, 0, 0, -10))
    maps = dgt.map_images(model, path, tmp_path / "out", crop=(0, 0, 0, -10), objects=True)
    assert (maps.computed, maps.kept) == (0, 1)
    classes = tifffile.imread(tmp_path / "out/a.tif")[:-10]
    assert maps.fractions["area"].tolist() == (np.bincount(classes.ravel())[1:] / 8).tolist()
    assert {*maps.fractions["unit"], *maps.totals()["unit"]} == {"µm²"}

    objects = maps.read_objects().sort_values(["top", "left", "pixels"])
    regions = sorted(regionprops(label(classes), classes, spacing=spacing), key=lambda item: (item.bbox[:2], item.area))
    assert len(objects) == len(regions) > 10
    for row, region in zip(objects.to_dict("records"), regions, strict=True):
        assert row["class"] == model.classes[int(region.intensity_max) - 1]
        assert row["equivalent_diameter"] == pytest.approx(region.equivalent_diameter_area)
        assert (row["centroid_y"], row["centroid_x"]) == pytest.approx(region.centroid)
        assert np.sin(row["orientation"] - region.orientation) == pytest.approx(0, abs=1e-6)
        for name in ("area", "axis_major_length", "axis_minor_length"):
            assert row[name] == pytest.approx(region[name], abs=1e-6)
        assert row["touches_edge"] == (0 in region.bbox or region.bbox[2] == 140 or region.bbox[3] == 200)

    report, inner = (tmp_path / "out/report.html").read_text(), objects.query("~touches_edge")
    assert re.search(r'class="scale quiet" style="width: 20.00%[^>]*>10 µm<', report)
    medians = inner.groupby("class")["equivalent_diameter"].quantile(0.5, interpolation="lower")
    reported = [float(size) / (1000 if unit == "nm" else 1) for size, unit in re.findall(r"Median (\S+) (\w+)", report)]
    assert reported == pytest.approx(medians.tolist(), rel=0.012)


def test_polygons_of_a_georaster_are_in_its_crs(model, image, tmp_path):
    profile = {"width": 200, "height": 150, "count": 1, "dtype": "uint8", "nodata": 0}
    pixels = image.clip(1)
    pixels[30:34, 30:34] = 0
    with rasterio.open(tmp_path / "a.tif", "w", crs="EPSG:32633", transform=TRANSFORM, **profile) as dataset:
        dataset.write(pixels, 1)
    model.save(tmp_path / "model")
    result = run_cli("map", "model", "a.tif", "out", "--polygons", "--objects", cwd=tmp_path)
    assert re.search(r"pixels +m² +area %", result.stdout)
    collection, objects = (
        json.loads((tmp_path / "out/a.geojson").read_text()),
        pd.read_csv(tmp_path / "out/objects.csv"),
    )
    assert rasterio.CRS.from_user_input(collection["crs"]["properties"]["name"]).to_epsg() == 32633
    check_polygons(collection["features"], tifffile.imread(tmp_path / "out/a.tif"), TRANSFORM)
    scores = dgt.map_images(model, tmp_path / "a.tif", tmp_path / "again", truth=tmp_path / "out/a.geojson").scores
    assert scores.mean_iou == 1
    for feature, row in zip(collection["features"], objects.to_dict("records"), strict=True):
        outline, properties = shapely.geometry.shape(feature["geometry"]), feature["properties"]
        colour = model.legend.colours[model.classes.index(row["class"])]
        assert properties["classification"] == {"name": row["class"], "color": colour}
        assert (properties["class"], properties["object"], row["unit"]) == (row["class"], row["object"], "m²")
        assert (outline.area, outline.centroid.x, outline.centroid.y) == pytest.approx(
            (row["area"], row["map_x"], row["map_y"]), abs=1e-3
        )


def test_polygons_of_noise_are_valid_and_have_holes(model, tmp_path, monkeypatch):
    classes = np.random.default_rng(0).choice(np.uint8([0, 1, 2]), (40, 70), p=[0.1, 0.7, 0.2])
    layers = np.rec.fromarrays([classes, classes], model.segmenter.layer_dtype)
    monkeypatch.setattr(type(model.segmenter), "predict", lambda *_: layers)
    maps = dgt.map_images(model, save_image(tmp_path / "a.png", classes), tmp_path / "out", polygons=True)
    features = read_features(tmp_path / "out/a.geojson")
    check_polygons(features, classes, Affine.identity())
    parts = shapely.get_parts([shapely.geometry.shape(feature["geometry"]) for feature in features])
    assert shapely.get_num_interior_rings(parts).max() > 10
    assert {*maps.fractions["unit"]} == {"px"}


def test_objects_and_polygons_follow_their_map_and_replace_no_other_file(model, image, tmp_path):
    path, output_directory = save_image(tmp_path / "a.png", image), tmp_path / "out"
    polygon_path = output_directory / "a.geojson"
    output_directory.mkdir()
    polygon_path.write_text('{"type": "FeatureCollection", "features": []}')
    with pytest.raises(dgt.Refused, match="is not the polygons of a map"):
        dgt.map_images(model, path, output_directory, polygons=True)
    assert not (output_directory / "a.png").exists()
    polygon_path.unlink()
    dgt.map_images(model, path, output_directory, polygons=True, objects=True)

    save_image(path, image[:50])
    maps = dgt.map_images(model, path, output_directory)
    areas = [feature["properties"]["area"] for feature in read_features(polygon_path)]
    assert sum(areas) == maps.read_objects()["area"].sum() == maps.fractions["area"].sum() <= 50 * 200

    polygon_path.write_text(polygon_path.read_text().replace("fine", "corrected"))
    with pytest.raises(dgt.Refused, match="was changed after map wrote it"):
        dgt.map_images(model, path, output_directory)
    polygon_path.unlink()
    assert dgt.map_images(model, path, output_directory, polygons=True).kept == 1
    assert len(read_features(polygon_path)) == len(areas)


def test_each_slice_of_a_stack_has_its_own_objects(model, image, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([image[:60], image[60:120]]), photometric="minisblack")
    objects = dgt.map_images(model, tmp_path / "a.tif", tmp_path / "out", objects=True, polygons=True).read_objects()
    features = read_features(tmp_path / "out/a.geojson")
    assert objects["object"].is_unique
    for page, classes in enumerate(tifffile.imread(tmp_path / "out/a.tif")):
        assert (objects["page"] == page).sum() == label(classes).max()
        check_polygons([item for item in features if item["properties"]["page"] == page], classes, Affine.identity())
