"""`audit` finds the duplicates, outliers and clusters that were planted, and no others."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_texture, run_cli, save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score, silhouette_score

import daskgraphtex as dgt
from daskgraphtex.evaluation import audit
from daskgraphtex.evaluation.clustering import ReferenceSample, compute_silhouette

Y, X = np.mgrid[:96, :96] - 47.5


def make_blobs(row_count):
    """Return 30 features of six well separated classes, and each row's class."""
    classes = np.arange(row_count) % 6
    features = np.random.default_rng(0).normal(size=(row_count, 30)) + 6 * np.eye(6).repeat(5, 1)[classes]
    return xr.DataArray(features, dims=("image", "feature")), classes


@pytest.mark.parametrize("sample_size", [2048, pytest.param(150, marks=pytest.mark.slow)])
def test_outliers_and_clusters_need_no_labels(sample_size, request, monkeypatch):
    monkeypatch.setattr(audit, "MAX_REFERENCE_ROWS", sample_size)
    features, classes = make_blobs(600)
    features[[7, 300, 599]] += 9 * np.random.default_rng(2).normal(size=(3, 30))
    client = request.getfixturevalue("client") if sample_size < len(classes) else None
    result = dgt.audit(features.chunk(image=170), client=client)
    assert sorted(result.outliers.image) == [7, 300, 599]
    clusters = np.repeat(range(len(result.clusters)), list(map(len, result.clusters)))
    assert sorted(np.concatenate(result.clusters)) == list(range(600))
    assert adjusted_rand_score(classes[np.concatenate(result.clusters)], clusters) > 0.95
    assert (len({*classes[result.to_label[:6]]}), len(result.suspect_labels)) == (6, 0)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(20, 150))
def test_neighbour_distances_and_silhouettes_equal_their_references(seed, row_count):
    x = np.random.default_rng(seed).normal(size=(row_count, 8)) * np.arange(1, 9) + 50
    distances, ids = cdist(x / x.std(axis=0), x / x.std(axis=0)), np.arange(row_count)
    expected = np.sort(distances, axis=1)[:, min(row_count // 10, 10)]
    np.testing.assert_allclose(ReferenceSample.fit(x, ids).measure_rows(x, ids)[0], expected, rtol=1e-3)
    labels = np.append(np.arange(row_count - 1) % 3, 3)
    expected_silhouette = silhouette_score(distances, labels, metric="precomputed")
    assert compute_silhouette(distances, labels) == pytest.approx(expected_silhouette)


@pytest.mark.parametrize("labels", ["a", "ab", "aab", "aaaa", "aabb", "abcde"])
@pytest.mark.parametrize("scale", [0, 1])
def test_tiny_and_constant_collections_are_audited(labels, scale):
    result = dgt.audit((scale * make_blobs(len(labels))[0]).assign_coords(label=("image", [*labels])))
    assert sum(map(len, result.clusters)) == len(labels)
    assert json.loads(json.dumps(result.summary(), allow_nan=False))["rows"] == len(labels)


@pytest.mark.slow
def test_command_lists_duplicates_with_conflicting_labels_first(images, store):
    shutil.copy(images / "ash/001.png", images / "ash/same.png")
    shutil.copy(images / "elm/000.png", images / "oak/wrong.png")
    save_image(images / "oak/stripes.png", np.tile(np.uint8([0, 255]), (40, 24)))
    (images / "oak/empty.png").touch()
    dgt.extract(images, store, SMALL_SPEC)
    result = json.loads(run_cli("audit", store, "--json").stdout)
    assert result["duplicates"] == [["elm/000.png", "oak/wrong.png"], ["ash/001.png", "ash/same.png"]]
    assert (result["conflicting_duplicates"], result["left_out"]) == (result["duplicates"][:1], {"failed": 1})
    suspects = [(suspect["image"], suspect["label"], suspect["suggested"]) for suspect in result["suspect_labels"]]
    assert ("oak/wrong.png", "oak", "elm") in suspects[:2]
    assert result["outliers"][0]["image"] == "oak/stripes.png"
    assert "oak/wrong.png (labels disagree)" in run_cli("audit", store).stdout


def extract_images(images, directory):
    """Save `images`, by file name, in two alternating classes. Return their store."""
    for index, (name, pixels) in enumerate(images.items()):
        save_image(directory / f"images/k{index % 2}/{name}", np.clip(pixels, 0, 255).astype(np.uint8))
    dgt.extract(directory / "images", directory / "store", "lbp:points=4")
    return directory / "store"


def list_duplicate_names(store):
    return sorted(sorted(image.partition("/")[2] for image in ids) for ids in dgt.audit(store).duplicates)


def get_folds_by_name(store):
    (evaluation,) = dgt.evaluate(store, protocol="kfold")
    return {row.image.partition("/")[2]: row.split for row in evaluation.predictions.itertuples()}


@pytest.mark.slow
@pytest.mark.parametrize("background", [235, 235 - (X**2 + Y**2) / 100], ids=["flat", "vignetted"])
def test_different_specimens_on_a_plain_background_are_not_linked(background, tmp_path):
    is_specimen = np.hypot(X, 1.4 * Y) < 11
    surfaces = (make_texture(seed, 4, (96, 96)) / 3 + 60 for seed in range(60))
    images = {f"{seed}.png": np.where(is_specimen, surface, background) for seed, surface in enumerate(surfaces)}
    store = extract_images(images | {"copy.png": images["0.png"][:, ::-1]}, tmp_path)
    assert list_duplicate_names(store) == [["0.png", "copy.png"]]
    assert np.bincount(list(get_folds_by_name(store).values())).max() <= 8


@pytest.mark.slow
def test_parts_that_share_their_grain_stay_together_but_are_not_duplicates(tmp_path):
    images = {}
    for block, part in np.ndindex(16, 3):
        grain, surface = (make_texture(seed, 8, (96, 96)) - 128.0 for seed in (block, 100 + 3 * block + part))
        images[f"{block}-{part}.png"] = 128 + 0.7 * grain + 0.7 * (0.3 + 0.02 * block) * surface
    images["0-copy.jpg"] = np.rot90(images["0-0.png"])
    store = extract_images(images, tmp_path)
    for _ in range(2):  # the second pass reads the sets from the store's cache
        assert list_duplicate_names(store) == [["0-0.png", "0-copy.jpg"]]
        assert len({(name.partition("-")[0], fold) for name, fold in get_folds_by_name(store).items()}) == 16


@pytest.mark.slow
def test_many_lossy_copies_of_one_image_form_one_set(tmp_path):
    image = Image.fromarray(make_texture(0, 4, (96, 96)))
    for quality in range(76, 96):
        save_image(tmp_path / f"images/k0/copy{quality}.jpg", image, quality=quality)
    store = extract_images({f"{seed}.png": make_texture(seed, 4, (96, 96)) for seed in range(1, 9)}, tmp_path)
    assert list_duplicate_names(store) == [[f"copy{quality}.jpg" for quality in range(76, 96)]]
