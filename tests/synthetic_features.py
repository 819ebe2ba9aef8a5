"""Feature matrices with known structure, for the tests of estimators and models."""

import numpy as np
import xarray as xr


def make_classification(seed, row_count, feature_count, class_count=4, separation=0.6):
    """Return `x` and `y` for Gaussian classes, on features of different scales and far from 0."""
    rng = np.random.default_rng(seed)
    y = np.concatenate([np.arange(class_count), rng.integers(0, class_count, row_count - class_count)])
    x = rng.normal(size=(row_count, feature_count)) + separation * rng.normal(size=(class_count, feature_count))[y]
    return x * rng.uniform(0.1, 10, feature_count) + 50, y


def make_regression(seed, row_count, feature_count):
    """Return `x`, and a `y` that is linear in its first three features, with noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, feature_count))
    return x * rng.uniform(0.1, 10, feature_count) + 50, x[:, :3].sum(axis=1) + rng.normal(size=row_count)


def make_feature_array(blocks, **columns):
    """Return the descriptor "d", from a matrix for each named block, with `columns` as its coordinates."""
    names = [f"{block}.{index}" for block, x in blocks.items() for index in range(x.shape[1])]
    coordinates = {name: ("image", values) for name, values in columns.items()} | {"feature": names}
    return xr.DataArray(np.hstack([*blocks.values()]), coordinates, ("image", "feature"), name="d")


def make_rings(row_count, seed=0):
    """Return points in a plane whose `label` and `radius` are not linear in them."""
    x = np.random.default_rng(seed).normal(size=(row_count, 2))
    radius = np.hypot(*x.T)
    return make_feature_array({"plane": x}, label=np.where(radius < 1.18, "in", "out"), radius=radius)


def make_specimens(seed, specimen_count, tile_count, separation=0.0, affected_fraction=1.0, specimen_effect=0.5):
    """Return tiles of patients, of whom every second is "ill" and has `separation` added to some of its tiles."""
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(specimen_count), tile_count)
    x = rng.normal(size=(len(patients), 12)) + specimen_effect * rng.normal(size=(specimen_count, 12))[patients]
    is_affected = (patients % 2 == 1) & (np.arange(len(patients)) % tile_count < affected_fraction * tile_count)
    x[:, 0] += separation * is_affected
    names = np.char.add(f"s{seed}p", patients.astype(str))
    labels = np.where(patients % 2, "ill", "well")
    return make_feature_array({"x": x}, label=labels, group=names, patient=names, is_affected=is_affected)
