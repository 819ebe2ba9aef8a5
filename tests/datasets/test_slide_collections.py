"""Collections of slides: their tiles, labels, groups and report."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
import shapely
import zarr
from helpers import SMALL_SPEC, run_cli
from PIL import Image
from slides import COARSE, FINE, GLASS, GeneratedSlide

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions, ReadOptions
from daskgraphtex.datasets.discovery import discover_collection
from daskgraphtex.features import sources
from daskgraphtex.features.partitions import split_partitions

KINDS = [[GLASS] * 5, [GLASS, FINE, FINE, COARSE, GLASS], [GLASS, FINE, FINE, COARSE, GLASS]]
TISSUE_ORIGINS = {(top, left) for top in (256, 512) for left in (256, 512, 768)}
SLIDE = GeneratedSlide((768, 1280), kinds=KINDS)


def write_polygons(path, **boxes):
    """Write QuPath's GeoJSON, with a class for each keyword and its (left, top, right, bottom)."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.box(*box)),
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, box in boxes.items()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def read_rows(store):
    rows = dgt.open_store(store)[["label"]].to_dataframe()
    return rows[rows["present"]]


def discover_slides(directory, **options):
    return discover_collection(directory, DiscoveryOptions.parse(options), slide_tile_size=256)


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    SLIDE.write_svs(directory / "a.svs")
    SLIDE.write_ome_tiff(directory / "b.ome.tif")
    GeneratedSlide((1280, 1792), kinds=np.pad(KINDS, (0, 2), constant_values=GLASS)).write_ome_zarr(
        directory / "c.ome.zarr"
    )
    GeneratedSlide((768, 1280), kinds=np.full((3, 5), GLASS)).write_svs(directory / "glass.svs")
    (directory / "broken.svs").write_bytes((directory / "a.svs").read_bytes()[:3000])
    write_polygons(directory / "a.geojson", stroma=(256, 256, 768, 768), tumour=(768, 256, 1024, 600))
    return directory


@pytest.fixture(scope="module")
def slide_store(slide_directory, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "slides.zarr"
    return store, dgt.extract(slide_directory, store, SMALL_SPEC)


def test_slides_become_groups_of_tissue_tiles_without_labels(slide_store):
    store, extraction = slide_store
    rows = read_rows(store)
    for parent in ("a.svs", "b.ome.tif", "c.ome.zarr"):
        tiles = rows[rows["parent"] == parent]
        assert set(zip(tiles["top"], tiles["left"], strict=True)) == TISSUE_ORIGINS
        assert (tiles["pixel_size_um"] == 0.5).all()
    assert (rows["group"] == rows["parent"]).all()
    assert (rows["label"] == "").all()
    assert extraction.failures.keys() == {"broken.svs", "glass.svs"}
    assert "bare glass" in extraction.failures["glass.svs"]
    assert "truncated" in extraction.failures["broken.svs"]
    expected = dgt.Micrograph(neurons=(4, 9)).transform([SLIDE.render()[256:512, 768:1024]])[0]
    np.testing.assert_allclose(dgt.open_store(store).micrograph.sel(image="b.ome.tif#1,3"), expected, rtol=1e-5)
    assert not sources._idle_files


@pytest.mark.parametrize(
    ("paths", "labels", "groups"),
    [
        ("tumour/a tumour/b normal/c normal/d", ["normal", "tumour"], None),
        ("tumour/a normal/b", ["normal", "tumour"], None),
        ("grade1/a grade2/b", ["grade1", "grade2"], None),
        ("tumor_001 tumor_002 normal_001 normal_002", ["normal", "tumor"], None),
        ("patient1_a patient1_b patient2_a patient2_b", [""], None),
        ("TCGA-AA-0001 TCGA-AA-0002 TCGA-BB-0001 TCGA-BB-0002", [""], None),
        ("3fa9/a b7c1/b", [""], None),
        ("case_1/a case_1/b case_2/a case_2/b", [""], ["case_1", "case_2"]),
    ],
)
def test_a_slide_is_a_group_and_never_a_class(tmp_path, paths, labels, groups):
    files = sorted(f"{path}.svs" for path in paths.split())
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(b"unreadable")
    rows = discover_slides(tmp_path).rows
    assert sorted(set(rows["label"])) == labels
    assert sorted(set(rows["group"])) == (groups or files)


def test_polygons_label_tiles_and_a_changed_file_relabels_without_recomputing(slide_directory, tmp_path):
    directory, store = tmp_path / "slides", tmp_path / "store.zarr"
    directory.mkdir()
    for name in ("a.svs", "a.geojson"):
        shutil.copy(slide_directory / name, directory)
    notes = run_cli("extract", directory, store, "--dry-run").stderr
    assert "--annotations" in notes
    assert "Skipped" not in notes

    run_cli("extract", directory, store, "-d", SMALL_SPEC, "--annotations", directory)
    stroma = {f"a.svs#{row},{column}": "stroma" for row in (1, 2) for column in (1, 2)}
    assert read_rows(store)["label"].to_dict() == stroma | {"a.svs#1,3": "tumour", "a.svs#2,3": ""}

    directory = directory.rename(tmp_path / "moved")
    write_polygons(directory / "a.geojson", stroma=(256, 256, 650, 768), tumour=(650, 256, 1024, 768))
    assert dgt.extract(directory, store, SMALL_SPEC).kept == 6
    assert read_rows(store).groupby("left")["label"].agg(set).to_dict() == {256: {"stroma"}, 512: {""}, 768: {"tumour"}}

    (directory / "a.geojson").write_text("{")
    with pytest.raises(dgt.Refused, match=r"a\.geojson is malformed"):
        dgt.extract(directory, store, SMALL_SPEC)


def test_polygons_follow_the_resolution(slide_directory):
    options = DiscoveryOptions.parse({"tile_size": 128, "annotations": slide_directory / "a.geojson"})
    rows = discover_collection(slide_directory / "a.svs", options, ReadOptions.parse({"resolution": "1um"})).rows
    labels = rows.set_index(["top", "left"])["label"]
    assert (len(labels), labels[128, 256], labels[128, 384], labels[256, 384]) == (6, "stroma", "tumour", "")


def test_predict_tiles_a_new_slide_as_the_models_were(slide_store, slide_directory):
    data = dgt.open_store(slide_store[0])
    data = data.assign_coords(label=("image", np.where(data.left < 768, "fine", "coarse")))
    model = dgt.train(data, classifier="knn", augment=False)
    table = model.predict(slide_directory / "c.ome.zarr")
    assert set(zip(table["top"], table["left"], strict=True)) == TISSUE_ORIGINS
    assert (table["label"] == np.where(table["left"] < 768, "fine", "coarse")).all()


def test_a_store_of_an_earlier_release_keeps_its_glass_tiles(slide_store, slide_directory, tmp_path):
    store = shutil.copytree(slide_store[0], tmp_path / "store.zarr")
    attributes = zarr.open_group(store, use_consolidated=False).attrs
    attributes.put({key: attributes[key] for key in attributes.keys() - {"keeps_glass", "slides", "cut_with"}})
    assert dgt.extract(slide_directory / "a.svs", store, SMALL_SPEC, dry_run=True).rows == 15


def test_a_slides_partitions_are_equal_blocks_of_neighbouring_tiles(tmp_path):
    GeneratedSlide((2048, 2048), kinds=np.full((8, 8), FINE)).write_svs(tmp_path / "a.svs")
    collection = discover_slides(tmp_path, tile_size=32)
    row_count = len(collection.rows)
    partitions = list(split_partitions(collection, np.full(row_count, 0.001), {"a": np.ones(row_count, bool)}))
    assert len(partitions) == 16
    for (file,) in partitions:
        origins = collection.rows.loc[[row.row_index for row in file.rows], ["top", "left"]]
        assert (origins.max() - origins.min()).tolist() == [15 * 32] * 2


def test_report_shows_each_slide_with_its_tiles(slide_store, tmp_path):
    page = dgt.write_report(slide_store[0], tmp_path / "report.html").read_text()
    thumbnails = {name: data for data, name in re.findall(r'base64,([^"]+)" alt="([^"]+), with its tiles', page)}
    assert thumbnails.keys() == {"a.svs", "b.ome.tif", "c.ome.zarr", "glass.svs"}
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(thumbnails["a.svs"]))).convert("L"))
    assert pixels[170, 336] < 80  # the border between two tiles
    assert pixels[50, 336] > 230  # glass
