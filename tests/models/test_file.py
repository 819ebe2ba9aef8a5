"""The model file: its stored names, its migrations, and the refusal of damaged files on loading."""

import copy
import hashlib
import io
import json
import random
import warnings
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import RELEASE_DIRECTORY, ROOT, make_texture, save_image
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.tree import DecisionTreeRegressor

import daskgraphtex as dgt
from daskgraphtex.io.stored_fields import Array, Key, PositiveFloat
from daskgraphtex.models.file import StoredModel
from daskgraphtex.models.registry import MODEL_CLASSES

MODEL_PATHS = {
    **{path.stem: path for path in sorted((RELEASE_DIRECTORY / "models").iterdir())},
    "format-1": ROOT / "tests/store/model-1.npz",
    "map": RELEASE_DIRECTORY / "map-model.npz",
}
FUZZED_MODELS = [name for name in MODEL_PATHS if name not in ("augmented", "auto", "logistic", "ridge")]  # as "lda"
JSON_SCALARS = (None, True, -1, 0, 1, 3, 10**30, 0.5, 1e308, np.nan, np.inf, "", "x")
JSON_VALUES = (*JSON_SCALARS, [], [0], [[]], [1, 2], {}, {"x": 1})

# The stored names of the current format. Changing one needs a new format version and a migration.
IMAGE_MODEL_KEYS = """daskgraphtex_model kind features classifier target classes protocol accuracy balanced_accuracy
    chance r2 rmse mae baseline confounder alterations interval bounds familiar_within parts rule
    by positive auc average_precision sensitivity specificity row_rule specimen_class_rule specimen_number_rule
    calibration.slope calibration.intercept calibration.unit calibration.usual_distance calibration.least
    expected.tiles expected.tile_size expected.sides expected.masked expected.colour expected.bits expected.levels
    expected.needs_brightness expected.ranged expected.float_white expected.regions expected.image_sides
    expected.resolution"""
NOVELTY_ARRAYS = "centre scale axes damping means classes"
# By fixture: the key "rule", and the arrays with the prefix "rule.".
FITTED_MODEL_ARRAYS = {
    "lda": ("linear", "centre weights offsets classes"),
    "ridge-regression": ("number", "centre weights offset"),
    "svm": ("svm", "classes supports coefficients intercepts vectors low span descriptor normalised"),
    "knn": ("knn", "centre spread points y k"),
    "forest": ("trees", "roots children feature threshold values columns starts classes"),
    "kernel": ("kernel", "centre scale axes damping points usual weights"),
}
PIXEL_MODEL_KEYS = """daskgraphtex_model kind held_out notes bits scaling.centre scaling.gain
    pools_units distribution confidence pixel_size fraction_errors slice_spacing
    scores.accuracy scores.chance scores.iou scores.mean_iou scores.pixels
    legend.names legend.values legend.colours legend.paints legend.unpainted
    backbone.model backbone.weights backbone.weights_hash
    reading.range reading.page reading.channel reading.crop reading.mask_value reading.float_white
    reading.pixel_size reading.resolution reading.volumes"""
PIXEL_MODEL_ARRAYS = """projection first.inner first.inner_bias first.outer first.outer_bias
    second.inner second.inner_bias second.outer second.outer_bias"""


def read_archive(file):
    with np.load(file) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("model").tobytes()), arrays


def read_model(name):
    return read_archive(MODEL_PATHS[name])


def write_model(path, keys, arrays):
    np.savez(path, model=np.frombuffer(json.dumps(keys).encode(), np.uint8), **arrays)
    return path


def assert_is_refused(path, cause):
    with pytest.raises(dgt.Refused, match=cause) as error:
        dgt.load_model(path)
    assert str(path) in str(error.value)


def predict_one_image(model):
    if isinstance(model, dgt.MapModel):
        return model.map(make_texture(0), confidence=True).to_pandas()
    return model.predict(make_texture(0), probabilities=True)


def list_key_paths(keys):
    """Return the JSON keys, with those of each nested object as `outer.inner`."""
    nested = {f"{key}.{inner}" for key, value in keys.items() if isinstance(value, dict) for inner in value}
    return nested | {key for key, value in keys.items() if not isinstance(value, dict)}


@pytest.mark.parametrize("name", FITTED_MODEL_ARRAYS)
def test_stored_names_of_image_models_are_pinned(name):
    scores = dict.fromkeys(["accuracy", "balanced_accuracy", "chance", "r2", "rmse", "mae", "baseline"], 0.5)
    scores |= dict.fromkeys(["auc", "average_precision", "sensitivity", "specificity"], 0.5)
    keys, arrays = read_archive(io.BytesIO(replace(dgt.load_model(MODEL_PATHS[name]), **scores).to_bytes()))
    model_name, array_names = FITTED_MODEL_ARRAYS[name]
    assert list_key_paths(keys) == set(IMAGE_MODEL_KEYS.split())
    assert (keys["daskgraphtex_model"], keys["kind"], keys["rule"]) == (3, "image", model_name)
    expected = [f"rule.{key}" for key in array_names.split()] + [f"distances.{key}" for key in NOVELTY_ARRAYS.split()]
    assert set(arrays) == set(expected)


def test_stored_names_of_pixel_models_are_pinned(tmp_path):
    keys, arrays = read_model("map")
    keys["backbone"] = {"model": "resnet18", "weights": None, "weights_hash": "0"}
    arrays |= {"projection": np.ones((2, 5)), "first.inner": np.pad(arrays["first.inner"], ((0, 2), (0, 0)))}
    model = dgt.load_model(write_model(tmp_path / "model.npz", keys, arrays))
    keys, arrays = read_archive(io.BytesIO(model.to_bytes()))
    assert list_key_paths(keys) == set(PIXEL_MODEL_KEYS.split())
    assert (keys["daskgraphtex_model"], keys["kind"]) == (3, "pixel")
    assert set(arrays) == set(PIXEL_MODEL_ARRAYS.split())


@pytest.mark.parametrize("name", [name for name in MODEL_PATHS if name != "format-1"])
def test_migration_keeps_every_value(name, tmp_path):
    old_keys, old_arrays = read_model(name)
    model, path = dgt.load_model(MODEL_PATHS[name]), tmp_path / "model.npz"
    model.save(path)
    keys, arrays = read_archive(path)
    del old_keys["daskgraphtex_map" if name == "map" else "daskgraphtex_model"]
    for key, value in old_keys.items():
        assert (keys[key] | value if isinstance(value, dict) else value) == keys[key], key
    for key, array in old_arrays.items():
        np.testing.assert_array_equal(arrays[key], array, key, strict=True)
    assert dgt.load_model(path).to_bytes() == path.read_bytes()
    assert model.file_hash == hashlib.sha256(MODEL_PATHS[name].read_bytes()).hexdigest()


def test_new_kind_needs_only_declared_fields_and_a_registry_entry(tmp_path, monkeypatch):
    @dataclass
    class MemoryBank(StoredModel):
        kind = "bank"
        threshold: Annotated[PositiveFloat, Key("limit")]
        memory_bank: Annotated[np.ndarray, Array("bank", "f", ("entry", 2))]

    MemoryBank(0.5, np.eye(2)).save(path := tmp_path / "model.npz")
    assert_is_refused(path, "kind 'bank' is unknown")
    monkeypatch.setitem(MODEL_CLASSES, "bank", lambda: MemoryBank)
    model = dgt.load_model(path)
    assert (model.threshold, model.memory_bank.tolist()) == (0.5, [[1, 0], [0, 1]])
    MemoryBank(0.5, np.eye(3)).save(path)
    assert_is_refused(path, r'array "bank" has shape \(3, 3\), not \(3, 2\)')


def test_file_that_is_no_model_is_neither_loaded_nor_overwritten(extracted, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(tmp_path / "pickled.npz", model=np.array([{}], object))
    for path in (tmp_path / "pickled.npz", save_image(tmp_path / "a.png", make_texture(0)), "~/a.png"):
        assert_is_refused(path, "not a daskgraphtex model")
        with pytest.raises(dgt.Refused, match="left as it is"):
            dgt.train(extracted / "store.zarr", path)


@pytest.mark.parametrize(
    ("name", "array_name", "index", "value", "cause"),
    [
        ("forest", "rule.columns", 0, 10**9, 'rule.columns" holds 1000000000, outside the range 0 to 2'),
        ("forest-regression", "rule.columns", 0, 1, "outside the range 0 to 0"),
        ("forest", "rule.starts", 3, 10**9, 'rule.starts" does not rise'),
        ("forest", "rule.feature", 0, 75, "outside the range 0 to 74"),
        ("forest", "rule.roots", 0, -1, 'rule.roots" holds -1'),
        ("forest", "rule.roots", 1, 0, "exactly once"),
        ("forest", "rule.children", (slice(None), 1), 0, "cycle"),
        ("forest", "rule.classes", (), 10**9, "not 3"),
        ("knn", "rule.y", 0, 3, "outside the range 0 to 2"),
        ("knn", "rule.k", (), 0, "not positive"),
        ("svm", "rule.supports", 0, 99, "support vectors"),
        ("lda", "rule.classes", (), 2, "scores 2 classes, not 3"),
        ("lda", "rule.offsets", 0, np.inf, "not finite"),
        ("kernel", "rule.weights", (0, 0), np.nan, 'rule.weights" holds nan'),
        ("one-class", "distances.scale", 0, 0, "not positive"),
        ("format-1", "distances.means", (0, 0), np.inf, "not finite"),
        ("map", "second.outer", (0, 0), np.nan, 'second.outer" holds nan'),
    ],
)
def test_invalid_array_value_is_refused(name, array_name, index, value, cause, tmp_path):
    keys, arrays = read_model(name)
    arrays[array_name][index] = value
    assert_is_refused(write_model(tmp_path / "model.npz", keys, arrays), cause)


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("lda", {"surprise": 1}, 'key "surprise" is unknown'),
        ("format-1", {"surprise": 1}, 'key "surprise" is unknown'),
        ("map", {"surprise": 1}, 'key "surprise" is unknown'),
        ("lda", {"calibration": {"slope": 1}}, 'key "calibration.intercept" is missing'),
        ("lda", {"calibration": {"slope": 1, "intercept": 0, "surprise": 1}}, '"calibration.surprise" is unknown'),
        ("lda", {"calibration": None}, 'key "calibration" is invalid'),
        ("knn", {"classes": []}, 'rule.y" holds'),
        ("knn-regression", {"classes": ["ash"]}, "does not hold 1 classes"),
        ("lda", {"familiar_within": "far"}, 'key "familiar_within" is invalid'),
        ("lda", {"classes": ["ash", "ash", "oak"]}, "duplicates"),
        ("lda", {"classes": []}, "cannot predict 0 classes"),
        ("lda", {"expected": {"tiles": [2, 2]}}, "expected.sides"),
        ("lda", {"daskgraphtex_model": 99}, "Upgrade daskgraphtex"),
        ("map", {"daskgraphtex_map": 99}, "Upgrade daskgraphtex"),
        ("map", {"scaling": {"centre": [0, 0, 0], "gain": 1}}, r"\(594, 32\), not \(730, 32\)"),
    ],
)
def test_invalid_key_is_refused(name, overrides, cause, tmp_path):
    keys, arrays = read_model(name)
    assert_is_refused(write_model(tmp_path / "model.npz", keys | overrides, arrays), cause)


@pytest.mark.parametrize("name", FUZZED_MODELS)
@pytest.mark.slow
def test_every_array_has_its_shape_checked(name, tmp_path):
    keys, arrays = read_model(name)
    path = tmp_path / "model.npz"
    assert_is_refused(write_model(path, keys, arrays | {"surprise": np.zeros(1)}), '"surprise" is unknown')
    for array_name, array in arrays.items():
        if array_name != "rule.roots":  # no other array has its dimension
            for axis in range(array.ndim):
                write_model(path, keys, arrays | {array_name: np.delete(array, 0, axis)})
                assert_is_refused(path, "has shape|sums to")


@pytest.mark.slow
def test_declared_sizes_are_not_trusted(tmp_path):
    path, header = write_model(tmp_path / "model.npz", *read_model("lda")), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("huge.npy", header.getvalue())
    assert_is_refused(path, r"claims shape \(1000000000000,\) of float64, but holds 0 bytes")
    np.savez_compressed(path, model=np.zeros(2**26, np.uint8))
    assert_is_refused(path, "over this file's limit")
    np.savez(path, model=np.frombuffer(b"[" * 10**6, np.uint8))
    assert_is_refused(path, "is damaged")


def test_training_replaces_a_damaged_model(extracted, tmp_path):
    keys, arrays = read_model("lda")
    path = write_model(tmp_path / "model.npz", keys, arrays | {"rule.weights": np.zeros(1)})
    dgt.train(extracted / "store.zarr", path, augment=False)
    assert dgt.load_model(path).classes == ["ash", "elm", "oak"]


@pytest.mark.parametrize(
    ("classifier", "labels"),
    [
        *((spec, [3, 7]) for spec in ("lda", "svm", "svm:scale=true", "svm:scale=false", "ridge", "knn", "kernel")),
        (RidgeClassifier(), [False, True]),
        (ExtraTreesClassifier(3, max_leaf_nodes=5, random_state=0), ["a", "b", "c"]),
        (DecisionTreeRegressor(random_state=0), np.linspace(-1, 1, 30)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_model_of_constant_features_and_unusual_labels_loads(classifier, labels, tmp_path):
    values = np.random.default_rng(0).normal(size=(30, 4)) * [1, 1e3, 1e-3, 0]
    features = xr.DataArray(values, dims=("image", "feature"), coords={"label": ("image", np.resize(labels, 30))})
    model = dgt.train(features, tmp_path / "model.npz", classifier=classifier)
    pd.testing.assert_frame_equal(dgt.load_model(tmp_path / "model.npz").predict(features), model.predict(features))


@pytest.mark.parametrize("name", ["forest", "format-1", "map"])
@pytest.mark.slow
def test_flipped_bits_and_truncation_are_refused_or_harmless(name, tmp_path):
    content, path, generator = MODEL_PATHS[name].read_bytes(), tmp_path / "model.npz", random.Random(0)
    expected_predictions = predict_one_image(dgt.load_model(MODEL_PATHS[name]))
    directory_offset = content.index(b"PK\x01\x02")
    for _ in range(100):
        damaged_content = bytearray(content)
        start, stop = generator.choice([(0, 200), (0, len(content)), (directory_offset, len(content))])
        damaged_content[generator.randrange(start, stop)] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged_content)
        if model := load_unless_refused(path):
            pd.testing.assert_frame_equal(predict_one_image(model), expected_predictions)
    for size in (0, 1, *generator.sample(range(len(content)), 10), len(content) - 1):
        path.write_bytes(content[:size])
        assert_is_refused(path, "is damaged")


def load_unless_refused(path):
    try:
        return dgt.load_model(path)
    except dgt.Refused as error:
        message = str(error)
    assert str(path) in message
    return None


def list_json_entries(container):
    """Return `(container, key)` for every value at any depth, but for only the first three items of a list."""
    keys = list(container) if isinstance(container, dict) else range(min(len(container), 3))
    entries = [(container, key) for key in keys]
    for key in keys:
        if isinstance(container[key], dict | list):
            entries += list_json_entries(container[key])
    return entries


def corrupt_keys(keys, generator):
    container, key = generator.choice(list_json_entries(keys := copy.deepcopy(keys)))
    if generator.random() < 0.2:
        del container[key]
    else:
        container[key] = generator.choice(JSON_VALUES)
    return keys


def corrupt_arrays(arrays, generator):
    name = generator.choice(list(arrays))
    array = arrays[name].copy()
    with np.errstate(all="ignore"):
        if generator.random() < 0.6:
            value = generator.choice([-1, 0, 1, 2, array.size, 2**31 - 1, 1e38, 1e300, 1e-300, np.nan, -np.inf])
            index = generator.choice([slice(None), generator.randrange(array.size)])
            array.flat[index] = np.array(value).astype(array.dtype)
        else:
            dtype = generator.choice(["?", "i1", "u8", ">i4", "f2", "f4", ">f8", "c8", "U3"])
            array = generator.choice(
                [array.astype(dtype), array.T, array[None], array.ravel()[:0], np.flip(array), None]
            )
    return {key: value for key, value in (arrays | {name: array}).items() if value is not None}


@pytest.mark.parametrize("name", FUZZED_MODELS)
@pytest.mark.slow
def test_mutated_model_is_refused_or_predicts(name, tmp_path):
    (keys, arrays), path, generator = read_model(name), tmp_path / "model.npz", random.Random(name)
    prediction_count = 0
    for _ in range(40):
        for mutant in (
            (corrupt_keys(keys, generator), arrays),
            (keys, corrupt_arrays(arrays, generator)),
        ):
            if model := load_unless_refused(write_model(path, *mutant)):
                # A finite value can still overflow, and valid settings can be unsuitable for the image.
                with suppress(dgt.Refused), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                    prediction_count += len(predict_one_image(model)) > 0
    assert prediction_count
