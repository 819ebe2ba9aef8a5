"""Collections whose files state pixel sizes: one resolution for a store, its later additions and its model."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import SMALL_SPEC, make_texture, read_column_by_id, run_cli, save_image
from slides import FINE, GLASS, GeneratedSlide

import daskgraphtex as dgt


def save_micrograph(path, microns, seed=0, kind=0):
    """Save a field of 8×8 µm with pixels of `microns`, which is 0.05, 0.1 or 0.2."""
    field = make_texture(seed, kind, (40, 40)).repeat(factor := round(0.2 / microns), 0).repeat(factor, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, field, imagej=True, resolution=(1 / microns,) * 2, metadata={"unit": "um"})
    return path


@pytest.fixture(scope="module")
def mixed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    for kind, label in ((0, "fine"), (8, "coarse")):
        for seed, microns in enumerate((0.05, 0.1, 0.2) * 2):
            save_micrograph(directory / f"images/{label}/{seed}.tif", microns, seed, kind)
    save_image(directory / "images/fine/plain.png", make_texture(9, shape=(80, 80)))
    result = run_cli("extract", directory / "images", directory / "store.zarr", "-d", SMALL_SPEC)
    assert "from 0.05um to 0.2um, so all images are read at 0.2um" in result.stderr
    return directory


def test_mixed_pixel_sizes_are_read_at_the_coarsest_and_kept_with_each_row(mixed_directory, tmp_path):
    store = mixed_directory / "store.zarr"
    widths = read_column_by_id(store, "width")
    assert (widths.pop("fine/plain.png"), set(widths.values())) == (80, {40})
    assert dgt.info(store)["descriptors"]["micrograph"]["settings"]["reading_resolution"] == "0.2um"
    expected = [0.05, 0.1, 0.2] * 4 + [np.nan]
    np.testing.assert_array_equal(dgt.open_store(store).pixel_size_um, expected)
    dgt.export(store, tmp_path / "rows.csv")
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "rows.csv")["pixel_size_um"], expected)
    nearest = dgt.similar(store, save_micrograph(tmp_path / "query.tif", 0.05, seed=1), k=1)
    assert nearest[["image", "pixel_size_um"]].values.tolist() == [["fine/1.tif", 0.1]]


def test_a_first_pixel_size_recomputes_only_the_files_that_state_none_and_persists(mixed_directory, tmp_path):
    directory = shutil.copytree(mixed_directory, tmp_path / "copy")
    images, store = directory / "images", directory / "store.zarr"
    assert dgt.extract(images, store, SMALL_SPEC, pixel_size="0.1um").computed == 1
    save_image(images / "fine/later.png", make_texture(10, shape=(80, 80)))
    save_micrograph(images / "fine/added.tif", 0.05, seed=11)
    assert dgt.extract(images, store, SMALL_SPEC).computed == 2
    assert set(read_column_by_id(store, "width").values()) == {40}
    assert read_column_by_id(store, "pixel_size_um")["fine/later.png"] == 0.1


def test_a_store_without_a_resolution_keeps_its_meaning_and_reports_mixed_sizes(tmp_path):
    save_image(tmp_path / "images/plain.png", make_texture(0))
    dgt.extract(tmp_path / "images", store := tmp_path / "store.zarr", SMALL_SPEC)
    for name, microns in (("a", 0.1), ("b", 0.2)):
        save_micrograph(tmp_path / f"images/{name}.tif", microns)
    assert "--resolution 0.2um --replace" in run_cli("extract", tmp_path / "images", store, "-d", SMALL_SPEC).stderr
    assert read_column_by_id(store, "width") == {"plain.png": 48, "a.tif": 80, "b.tif": 40}


def test_new_images_are_read_at_the_models_resolution(mixed_directory, tmp_path):
    dgt.train(mixed_directory / "store.zarr", classifier="lda", augment=False).save(tmp_path / "model.npz")
    model = dgt.load_model(tmp_path / "model.npz")
    path = save_micrograph(tmp_path / "new/a.tif", 0.05, seed=20)
    expected = model.predict(path)
    assert expected[["label", "pixel_size_um"]].values.tolist() == [["fine", 0.05]]
    assert model.predict(mixed_directory / "store.zarr")["pixel_size_um"].tolist()[:3] == [0.05, 0.1, 0.2]
    slide = GeneratedSlide((256, 768), kinds=[[GLASS, FINE, GLASS]], microns=0.2).write_svs(tmp_path / "a.svs")
    tiles = model.predict(slide)  # of the mean of the smallest and the largest training image
    assert (set(tiles["width"]), set(tiles["left"])) == ({60}, {240, 300, 360, 420, 480})
    assert model.predict(tifffile.imread(path), pixel_size="0.05um")["novelty"][0] == expected["novelty"][0]
    assert model.predict(tifffile.imread(path))["novelty"][0] > 3 * expected["novelty"][0]


def test_descriptors_that_share_tiles_cannot_have_different_resolutions(tmp_path):
    path, store = save_micrograph(tmp_path / "a.tif", 0.1), tmp_path / "store.zarr"
    dgt.extract(path, store, SMALL_SPEC, tile_size=40)
    with pytest.raises(dgt.Refused, match="share their tiles"):
        dgt.extract(path, store, "lbp", resolution="0.2um")
