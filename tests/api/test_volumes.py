"""Collections of volumes, from discovery to prediction."""

import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import volumes

import daskgraphtex as dgt

SMALL = "micrograph:neurons=9"
SHAPE, SPACING = (10, 16, 18), (2, 1, 1)
VOXELS = volumes.make_phase(SHAPE, 1)


def extract(images, store, descriptor=SMALL, **options):
    result = dgt.extract(images, store, descriptor, **options)
    assert not result.failures
    return dgt.open_store(store)


def test_one_scan_has_the_same_features_as_dicom_and_as_nifti(tmp_path):
    hounsfield = 6 * VOXELS.astype(np.int16) - 900
    stored = (hounsfield + 1024).astype(np.uint16)
    series = volumes.save_dicom(tmp_path / "in/a", stored, SPACING, (1, -1024), "IM{}")
    nifti = volumes.save_nifti(tmp_path / "in/b.nii.gz", hounsfield, SPACING, "AIR")
    volumes.save_nifti(tmp_path / "in/c.nii", VOXELS, SPACING, scaling=(6, -900))
    volumes.save_nifti(tmp_path / "in/soft_tissue.nii", VOXELS, SPACING)
    store = extract(tmp_path / "in", tmp_path / "s.zarr", "multiscale")
    assert store["image"].values.tolist() == ["a", "b.nii.gz", "c.nii", "soft_tissue.nii"]
    assert store["voxel_size"].values.tolist() == ["1x1x2mm"] * 4
    features = store["multiscale"].load()
    assert (features[:3].values == dgt.describe(dgt.open_image(nifti), "multiscale").values).all()
    expected_levels = (np.array([hounsfield.mean(), VOXELS.mean()]) + 1024) * 255 / 4095
    np.testing.assert_allclose(features[2:].sel(multiscale_feature="colour.mean.light"), expected_levels, rtol=1e-3)
    first, second = (dgt.open_image(path, resolution="1.3mm") for path in (series, nifti))
    assert first.shape == (10, 12, 14)  # the thick slices are not interpolated
    assert np.array_equal(first, second)


def test_open_image_has_physical_coordinates_and_a_page_is_one_slice(tmp_path):
    path = volumes.save_nifti(tmp_path / "a.nii", VOXELS, SPACING, "AIR")
    array = dgt.open_image(path)
    assert array.dims == ("z", "y", "x")
    assert np.array_equal(array, VOXELS)
    assert array["z"].values[:2].tolist() == [1000, 3000]
    assert np.allclose(np.reshape(array.attrs["affine"], (4, 4)), np.diag([-1, -1, 2, 1]))
    assert np.array_equal(dgt.open_image(path, page=3), VOXELS[3])


def test_plain_pages_need_the_option_and_a_changed_slice_is_noticed(tmp_path):
    images, location = tmp_path / "in", tmp_path / "s.zarr"
    volumes.save_pages(images / "pages.tif", VOXELS)
    (reason,) = dgt.extract(images, location, SMALL).failures.values()
    assert "--volumes" in reason
    volumes.save_slices(images / "slices", VOXELS)
    store = extract(images, location, volumes=True, pixel_size="4x4x8nm")
    assert store["image"].values.tolist() == ["pages.tif", "slices"]
    assert store["voxel_size"].values.tolist() == ["4x4x8nm"] * 2
    expected = dgt.describe(dgt.open_image(volumes.save_imagej(tmp_path / "a.tif", VOXELS, SPACING)), SMALL).values
    assert (store["micrograph"].values == expected).all()
    PIL.Image.fromarray(255 - VOXELS[4]).save(images / "slices/slice_4.png")
    assert dgt.extract(images, location, SMALL).computed == 1
    with pytest.raises(dgt.Refused, match="no 3-D form"):
        dgt.extract(images, location, "lbp")
    with pytest.raises(dgt.Refused, match="of volumes, and these are 2-D"):
        dgt.extract(images, location, "lbp", page=0)


def test_a_series_is_one_row_in_a_shared_directory_a_manifest_and_an_archive(tmp_path):
    volumes.save_dicom(tmp_path / "in/both", VOXELS, pattern="a{}.dcm", series="1.1")
    volumes.save_dicom(tmp_path / "in/both", 255 - VOXELS, pattern="b{}.dcm", series="1.2")
    volumes.save_dicom(tmp_path / "in/one", VOXELS)
    store = extract(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "in"), tmp_path / "a.zarr")
    assert store["image"].values.tolist() == ["both/1.1.dicom-series", "both/1.2.dicom-series", "one"]
    first, second, third = store["micrograph"].values
    assert np.array_equal(first, third)
    assert not np.array_equal(first, second)
    flat_archive = shutil.make_archive(tmp_path / "flat", "zip", tmp_path / "in/one")
    assert np.array_equal(extract(flat_archive, tmp_path / "flat.zarr")["micrograph"], [third])
    manifest = pd.DataFrame({"path": ["one", "both/1.2.dicom-series"], "label": ["a", "b"]})
    assert dgt.extract(manifest, tmp_path / "b.zarr", root=tmp_path / "in", dry_run=True).rows == 2
    assert dgt.extract(tmp_path / "in/one", tmp_path / "b.zarr", dry_run=True).rows == 1


def test_regions_and_tiles_equal_their_masked_and_cropped_volumes(tmp_path):
    voxels, labels = volumes.make_phase((20, 20, 40), 1), np.zeros((20, 20, 40), np.uint8)
    labels[2:9, 3:, :12], labels[12:, :15, 22:] = 1, 2
    volumes.save_nifti(tmp_path / "in/images/a.nii.gz", voxels)
    volumes.save_nifti(tmp_path / "in/labels/a.nii.gz", labels, axis_codes="SLP")
    masks = tmp_path / "in/labels"
    store = extract(tmp_path / "in", tmp_path / "r.zarr", "multiscale", masks=masks, regions=True)
    assert store["tile"].values.tolist() == ["region1", "region2"]
    expected = dgt.describe(voxels, "multiscale", masks=labels == 2, volumes=True)
    np.testing.assert_allclose(store["multiscale"][1], expected, atol=1e-4)
    store = extract(tmp_path / "in", tmp_path / "t.zarr", tile_size=10)
    assert store.sizes["image"] == 16
    tile = store["micrograph"].sel(image="images/a.nii.gz#1,0,3")
    np.testing.assert_allclose(tile, dgt.describe(voxels[10:, :10, 30:], SMALL, volumes=True), atol=1e-6)


def test_run_trains_a_model_that_takes_volumes_and_no_images(tmp_path):
    def make_12_bit_phase(sigma, seed):
        return 16 * volumes.make_phase((8, 12, 12), sigma, seed).astype(np.uint16)

    for seed, sigma in enumerate([0, 2] * 6):
        volumes.save_imagej(tmp_path / f"in/sigma{sigma}/{seed}.tif", make_12_bit_phase(sigma, seed))
    outcome = dgt.run(tmp_path / "in", output=tmp_path / "out")
    assert outcome.headline.accuracy == 1
    assert "data:image/jpeg" in (tmp_path / "out/report.html").read_text()
    new = make_12_bit_phase(2, 99)
    path, image = volumes.save_pages(tmp_path / "new.tif", new), tmp_path / "new.png"
    assert outcome.model.predict([path, new])["label"].tolist() == ["sigma2"] * 2
    assert dgt.similar(outcome.store, path, 1)["label"].tolist() == ["sigma2"]
    PIL.Image.fromarray(new[0]).save(image)
    assert "no volume" in outcome.model.predict(image)["error"][0]
