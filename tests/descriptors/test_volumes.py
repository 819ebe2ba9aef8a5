"""The descriptors of volumes: their definitions, and what they separate."""

import dask.array as da
import numpy as np
import pytest
import volumes
import xarray as xr
from reference import volumes as reference
from sklearn.model_selection import StratifiedKFold, cross_val_score

import daskgraphtex as dgt
from daskgraphtex.descriptors import planes

SMALL = "micrograph:neurons=9"


def to_data_array(voxels, spacing=(1, 1, 1)):
    coordinates = {
        dim: side * np.arange(length) for dim, side, length in zip("zyx", spacing, voxels.shape, strict=False)
    }
    return xr.DataArray(voxels, coordinates, ("z", "y", "x", "channel")[: voxels.ndim])


@pytest.mark.parametrize(("spacing", "is_masked"), [((1, 1, 1), False), ((2.6, 1, 1), True)])
def test_features_equal_the_reference_for_any_blocks(monkeypatch, spacing, is_masked):
    colours = np.stack([volumes.make_phase((11, 26, 29), 1, seed) for seed in range(3)], axis=-1)
    mask = np.indices(colours.shape[:3]).sum(axis=0) > 10 if is_masked else None
    cases = [
        (SMALL, colours[..., 0], reference.compute_micrograph(colours[..., 0], mask, spacing, [9])),
        ("multiscale", colours, reference.compute_multiscale(colours, mask, spacing)),
    ]
    for max_block_voxels in (planes.MAX_BLOCK_VOXELS, 7000):
        monkeypatch.setattr(planes, "MAX_BLOCK_VOXELS", max_block_voxels)
        for descriptor, voxels, expected in cases:
            actual = dgt.describe(to_data_array(voxels, spacing), descriptor, masks=mask)
            np.testing.assert_allclose(actual, expected, atol=3e-4, rtol=1e-4)


def test_invariant_features_survive_any_rotation_of_the_volume():
    voxels = volumes.make_fibres((7, 9, 10), (1, 2, 0))
    pair = [to_data_array(array) for array in (voxels, voxels.transpose(1, 2, 0)[::-1])]
    np.testing.assert_allclose(*dgt.Multiscale(invariant=True).transform(pair), atol=1e-4)
    assert not np.allclose(*dgt.Multiscale().transform(pair), atol=0.01)


def measure_accuracy(features, class_count):
    """Return the cross-validated accuracy of LDA on `features`, whose rows are in order of class."""
    labels = np.arange(len(features)) * class_count // len(features)
    return cross_val_score(dgt.LDA(), features.values, labels, cv=StratifiedKFold(3)).mean()


@pytest.mark.parametrize("descriptor", [SMALL, "multiscale"])
def test_phases_that_differ_only_along_z_and_fibres_are_separated(descriptor):
    phases = np.stack(
        [volumes.make_phase((12, 16, 16), sigma, seed) for seed, sigma in enumerate([0] * 16 + [1.5] * 16)]
    )
    assert measure_accuracy(dgt.describe(phases, descriptor, volumes=True), 2) == 1
    assert measure_accuracy(dgt.describe(phases[:, 6], descriptor), 2) < 0.8
    directions = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1)]
    fibres = [volumes.make_fibres((16,) * 3, axis, seed) for seed, axis in enumerate(np.repeat(directions, 6, axis=0))]
    assert measure_accuracy(dgt.describe(np.stack(fibres), descriptor, volumes=True), 5) >= 0.95


def test_windows_of_a_lazy_volume_are_on_one_scale():
    voxels = 40.0 * volumes.make_phase((12, 12, 20), 1)
    voxels[..., 10:] /= 4
    eager, lazy = (to_data_array(array, (2, 1, 1)) for array in (voxels, da.from_array(voxels, (5, 7, 6))))
    windows = dgt.describe_windows(lazy, "multiscale", size=(6, 10, 10), step=5).compute(scheduler="synchronous")
    assert windows.dims == ("z", "y", "x", "feature")
    assert windows["front"].values.tolist() == [0, 5]
    assert np.array_equal(windows, dgt.describe_windows(eager, "multiscale", size=(6, 10, 10), step=5))
    bright, _, dark = windows.sel(feature="colour.mean.light")[0, 0].values
    assert bright / dark == pytest.approx(4, rel=0.1)


def test_a_descriptor_with_no_volume_form_is_refused():
    class Modified(dgt.Micrograph):
        def describe(self, picture):
            return -super().describe(picture)

    for descriptor in ("lbp", Modified()):
        with pytest.raises(dgt.Refused, match="no 3-D form"):
            dgt.describe(to_data_array(da.zeros((4, 8, 8))), descriptor)
