"""Maps and detectors of volumes: what they learn along z, their scores, and the formats and geometry of outputs."""

import json

import dask.array as da
import nibabel
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
import volumes
import xarray as xr
import zarr
from helpers import ROOT, run_cli
from reference.differences import compute_cell_features
from scipy import ndimage

import daskgraphtex as dgt
from daskgraphtex.dense import volume_slices
from daskgraphtex.dense.differences import NEIGHBOUR_DISTANCES, compute_difference_features, iter_difference_sums
from daskgraphtex.dense.training import split_patches
from daskgraphtex.dense.training_set import TrainingPatch

SHAPE = (32, 48, 64)
TRUTH = np.broadcast_to(np.where(np.arange(64) < 32, 1, 2).astype(np.uint8), SHAPE)
VOXELS = np.where(TRUTH == 1, volumes.make_phase(SHAPE, 0.5), volumes.make_phase(SHAPE, 4, seed=1))
SMALL = VOXELS[:10, :24, 12:]
SMALL_SPACING = (1.125, 1, 1)


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("daskgraphtex.dense.training.MIN_VOLUME_SAMPLES", 10_000)
        yield


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model from strokes on one xy slice and one xz slice."""
    directory, strokes = tmp_path_factory.mktemp("volume"), np.zeros(SHAPE, np.uint8)
    strokes[5, 20:26], strokes[:, 8] = TRUTH[5, 20:26], TRUTH[:, 8]
    strokes[..., 26:38] = 0
    image = volumes.save_imagej(directory / "scan.tif", VOXELS, (1000, 1000, 1000))
    labels = volumes.save_pages(directory / "strokes.tif", strokes)
    summary = json.loads(run_cli("train-map", image, labels, directory / "model", "--json").stdout)
    assert (summary["held_out"], summary["classes"]) == ("slices", ["1", "2"])
    assert summary["accuracy"] > 0.95
    return directory / "model"


@pytest.fixture(scope="module")
def model(model_path):
    return dgt.load_model(model_path)


@pytest.fixture(scope="module")
def small_map(model):
    return model.map(SMALL).values


def test_difference_features_match_their_definition():
    slices = 30 * np.random.default_rng(0).normal(size=(7, 32, 32)).astype(np.float32)
    all_sums = iter_difference_sums(slices[0], slices[1:] - slices[0], 4)
    for index, (distance, sums) in enumerate(zip(NEIGHBOUR_DISTANCES, all_sums, strict=True)):
        reduced = slices.reshape(7, -1, distance, 32 // distance, distance).mean(axis=(2, 4), dtype=float)
        size = 4 // distance
        expected = compute_cell_features(
            reduced[2 * index + 1], reduced[0], reduced[2 * index + 2], 3 * size, 2 * size, size
        )
        np.testing.assert_allclose(compute_difference_features(sums)[:, 3, 2], expected, rtol=1e-4, atol=1e-4)


def test_phases_that_differ_only_along_z_are_mapped_in_a_new_volume(model):
    truth = np.broadcast_to(np.where(np.arange(32) < 16, 2, 1)[:, None, None], SHAPE)
    result = model.map(np.where(truth == 1, volumes.make_phase(SHAPE, 0.5, 2), volumes.make_phase(SHAPE, 4, 3)))
    assert result.dims == ("z", "y", "x")
    assert np.mean(result.values == truth) > 0.93


def test_a_lazy_map_is_identical_for_any_chunks(model, monkeypatch):
    voxels = np.ma.masked_array(np.tile(VOXELS[:9, :8], (1, 1, 9)) * np.float32(1.003))
    voxels[2:4, :3, 250:270] = np.ma.masked
    expected = model.map(voxels, confidence=True)
    assert ((expected == 0) == voxels.mask).all()
    monkeypatch.setattr("daskgraphtex.dense.volume_prediction.SLAB_DEPTH", 2)
    monkeypatch.setattr(volume_slices, "MAX_UNSPLIT_SIZE", 256)
    monkeypatch.setattr(volume_slices, "MAX_CHUNK_SIZE", 256)
    result = model.map(da.from_array(voxels.filled(np.nan), (3, 5, 100)), confidence=True)
    assert result.data.numblocks == (5, 1, 3)
    xr.testing.assert_equal(result.compute(scheduler="synchronous"), expected)


def test_each_format_gets_the_same_map_with_its_own_geometry(model_path, small_map, tmp_path):
    microns, scans = tuple(1000 * side for side in SMALL_SPACING), tmp_path / "scans"
    volumes.save_imagej(scans / "fiji.tif", SMALL, microns)
    volumes.save_ome_tiff(scans / "bio.ome.tif", SMALL, microns)
    volumes.save_ome_zarr(scans / "chunks.ome.zarr", SMALL, microns, (4, 16, 16))
    volumes.save_nifti(scans / "turned.nii.gz", SMALL, SMALL_SPACING, "SAR")
    volumes.save_dicom(scans / "series", SMALL.astype(np.uint16), SMALL_SPACING)
    volumes.save_slices(scans / "slices", SMALL)
    volumes.save_video(scans / "clip.mkv", SMALL)
    maps = dgt.map_images(model_path, scans, output := scans / "maps", objects=True)
    assert (maps.computed, maps.failures) == (7, {})

    for name in ("fiji.tif", "bio.ome.tif", "slices.tif", "clip.tif"):
        np.testing.assert_array_equal(tifffile.imread(output / name), small_map, name)
    with tifffile.TiffFile(output / "fiji.tif") as tiff:
        assert (tiff.imagej_metadata["spacing"], tiff.imagej_metadata["unit"]) == (1125, "um")
        assert tiff.pages.first.resolution == pytest.approx((1e-3, 1e-3))
    with tifffile.TiffFile(output / "bio.ome.tif") as tiff:
        assert tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]["PhysicalSizeZ"] == 1125
    group = zarr.open_group(output / "chunks.ome.zarr", mode="r")
    np.testing.assert_array_equal(group["0"], small_map)
    assert group.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"] == [*microns]
    for name, axis_codes in (("turned", "SAR"), ("series", "LPS")):
        expected = nibabel.load(volumes.save_nifti(tmp_path / f"{name}.nii", small_map, SMALL_SPACING, axis_codes))
        actual = nibabel.load(output / f"{name}.nii.gz")
        np.testing.assert_allclose(actual.affine, expected.affine)
        np.testing.assert_array_equal(actual.get_fdata(), expected.get_fdata())
    assert dgt.map_images(model_path, scans, output).kept == 7


def test_fractions_profile_and_objects_are_those_of_the_saved_volume(model_path, tmp_path):
    scan = volumes.save_nifti(tmp_path / "scan.nii", VOXELS[:14, :24], SMALL_SPACING, "SAR")
    truth = volumes.save_nifti(tmp_path / "truth.nii", TRUTH[:14, :24], SMALL_SPACING, "LPS")
    result = run_cli("map", model_path, scan, tmp_path / "maps", "--objects", "--truth", truth, "--json")
    assert json.loads(result.stdout)["accuracy"] > 0.9
    labels, voxel_volume = np.asarray(nibabel.load(tmp_path / "maps/scan.nii").dataobj).T, 1.125e9
    fractions, profile, objects = (
        pd.read_csv(tmp_path / f"maps/{name}.csv") for name in ("fractions", "profile", "objects")
    )
    counts = np.stack([(labels == value).sum(axis=(1, 2)) for value in (1, 2)], axis=1)
    assert fractions["volume"].tolist() == pytest.approx(counts.sum(axis=0) * voxel_volume)
    assert fractions["unit"].tolist() == ["µm³"] * 2
    assert profile["pixels"].tolist() == counts.ravel().tolist()
    assert profile["position"].tolist() == (1000 * np.arange(64).repeat(2)).tolist()
    regions, count = ndimage.label(labels == 2, np.ones((3, 3, 3)))
    rows = objects[objects["class"] == 2]
    assert rows["volume"].tolist() == pytest.approx(np.bincount(regions.ravel())[1:] * voxel_volume)
    centroids = np.multiply(ndimage.center_of_mass(regions > 0, regions, range(1, count + 1)), (1000, 1000, 1125))
    np.testing.assert_allclose(rows[["centroid_z", "centroid_y", "centroid_x"]], centroids)
    assert "Fractions along z" in (tmp_path / "maps/report.html").read_text()


def test_neighbours_are_whole_slices_at_the_distances_of_training(model):
    def map_with_spacing(voxels, spacing):
        axes = zip("zyx", voxels.shape, spacing, strict=True)
        coordinates = {dim: (dim, side * np.arange(length), {"units": "mm"}) for dim, length, side in axes}
        return model.map(xr.DataArray(voxels, coordinates, [*"zyx"]), confidence=True)["confidence"].values

    voxels = SMALL[:8]
    expected = map_with_spacing(voxels, (1, 1, 1))
    np.testing.assert_array_equal(map_with_spacing(voxels.repeat(2, axis=0), (0.5, 1, 1))[::2], expected)
    thick = map_with_spacing(voxels, (5, 1, 1))
    np.testing.assert_array_equal(map_with_spacing(voxels.transpose(1, 2, 0), (1, 1, 5)), thick.transpose(1, 2, 0))


@pytest.mark.parametrize(("slice_spacing", "gap"), [(1, 9), (12.5, 5)])
def test_held_out_slices_are_far_from_the_training_ones(slice_spacing, gap):
    patches = [TrainingPatch(np.zeros((7, 48, 64), np.float32), TRUTH[0], slice_index=index) for index in range(30)]
    held_out, splits = split_patches(patches, 2, slice_spacing)
    assert (held_out, len(splits)) == ("slices", 2)
    for train, test in splits:
        assert min(abs(first.slice_index - second.slice_index) for first in train for second in test) == gap


def test_labels_that_mean_nothing_score_as_chance(tmp_path):
    """Adjacent slices are near duplicates with the same labels, so holding out single slices would score high."""
    voxels, rng = volumes.make_phase((24, 64, 64), 2), np.random.default_rng(0)
    volumes.save_slices(tmp_path / "scan", voxels)
    (tmp_path / "strokes").mkdir()
    for start in (2, 20):
        labels = np.kron(rng.permutation(np.arange(64) % 2 + 1).reshape(8, 8), np.ones((8, 8))).astype(np.uint8)
        for index in (start, start + 1):
            PIL.Image.fromarray(labels).save(tmp_path / f"strokes/{index}.png")
    model = dgt.train_map(tmp_path / "scan", tmp_path / "strokes", volumes=True)
    assert (model.held_out, model.scores.pixels) == ("slices", 4 * 64 * 64)
    assert model.accuracy < 0.62
    assert (model.map(voxels[8:12, :16]) <= 2).all()  # so few slices cannot show which voxels are unknown


def test_a_2d_model_maps_a_scan_slice_by_slice(tmp_path):
    model = dgt.load_model(ROOT / "tests/released/0.2.0/map-model.npz")
    voxels = np.stack([VOXELS[0], VOXELS[9], VOXELS[20]])
    expected = np.stack([model.map(pixels) for pixels in voxels])
    np.testing.assert_array_equal(model.map(xr.DataArray(voxels, dims=[*"zyx"])), expected)
    dgt.map_images(model, volumes.save_nifti(tmp_path / "scan.nii", voxels, axis_codes="LPS"), tmp_path / "maps")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "maps/scan.nii").get_fdata().T, expected)


def test_unsuitable_inputs_are_refused_with_their_cause(model, model_path, tmp_path):
    scan = volumes.save_imagej(tmp_path / "scan.tif", SMALL)
    with pytest.raises(dgt.Refused, match=r"should have the shape \(z, y, x\)"):
        model.map(SMALL[0])
    with pytest.raises(dgt.Refused, match="takes no --page"):
        model.map(scan, page=1)
    with pytest.raises(dgt.Refused, match="Polygons and points are for 2-D maps"):
        dgt.map_images(model_path, scan, tmp_path / "maps", polygons=True)
    with pytest.raises(dgt.Refused, match="wrong size: 52×24×3 for a volume of 52×24×10"):
        dgt.train_map(scan, volumes.save_pages(tmp_path / "strokes.tif", SMALL[:3]))


def test_a_detector_finds_a_region_that_differs_only_along_z(tmp_path):
    shape, defect = (16, 64, 64), np.s_[5:11, 16:48, 24:56]
    for seed in range(3):
        volumes.save_nifti(tmp_path / f"train/{seed}.nii", volumes.make_phase(shape, 3, seed))
    dgt.train_detector(tmp_path / "train", tmp_path / "model")
    good, faulty, mask = volumes.make_phase(shape, 3, 8), volumes.make_phase(shape, 3, 9), np.zeros(shape, np.uint8)
    faulty[defect], mask[defect] = volumes.make_phase(shape, 0, 10)[defect], 1
    for name, voxels in (("scans/a", good), ("scans/b", faulty), ("truth/b", mask)):
        volumes.save_nifti(tmp_path / f"{name}.nii", voxels, axis_codes="LPS")
    detections = dgt.detect(tmp_path / "model", tmp_path / "scans", tmp_path / "out", truth=tmp_path / "truth")
    assert detections.images["is_anomalous"].tolist() == [False, True]
    assert detections.scores.pixel_auroc > 0.95
    region = detections.regions.iloc[0]
    assert region["front"] in (4, 5)
    assert region["depth"] in (6, 7, 8)
    heat_map = nibabel.load(tmp_path / "out/b.heatmap.nii").get_fdata().T
    np.testing.assert_array_equal(dgt.load_model(tmp_path / "model").heat_map(tmp_path / "scans/b.nii"), heat_map)
    assert 'alt="' in (tmp_path / "out/report.html").read_text()
