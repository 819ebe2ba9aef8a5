"""The commands that read a store: export, results and similar."""

import csv
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_SPEC, run_cli

import daskgraphtex as dgt
from daskgraphtex.evaluation.similarity import DistanceMetric
from daskgraphtex.io import tables
from daskgraphtex.store.reader import Store


@pytest.fixture
def small_batches(monkeypatch):
    batches = [slice(start, min(start + 5, 24)) for start in range(0, 24, 5)]
    monkeypatch.setattr(Store, "list_read_batches", lambda *_: batches)


@pytest.mark.parametrize("extension", ["csv", "parquet", "NPZ"])
def test_export_writes_the_exact_features(extension, extracted, tmp_path, small_batches):
    store, path = extracted / "store.zarr", tmp_path / f"features.{extension}"
    assert dgt.export(store, path, "micrograph/Q9", where="label != 'elm'") == 16
    if extension == "NPZ":
        with np.load(path) as archive:
            table = pd.DataFrame(archive["features"], archive["image"], archive["feature_names"])
    else:
        table = getattr(pd, f"read_{extension}")(path).set_index("image").drop(columns=["label", "group"])
    expected = dgt.open_store(store).micrograph.sel(image=list(table.index), micrograph_feature=list(table.columns))
    assert table.shape == (16, 50)
    np.testing.assert_array_equal(table.to_numpy(np.float32), expected)


@pytest.mark.slow
def test_formulas_and_markup_in_labels_are_escaped(images, tmp_path):
    (images / "oak").rename(images / "=1+1")
    (images / "elm").rename(images / "[red]\x1b[2J")
    dgt.extract(images, store := tmp_path / "store.zarr", SMALL_SPEC)
    dgt.export(store, tmp_path / "features.csv")
    with open(tmp_path / "features.csv", newline="") as file:
        assert ["'=1+1/007.png", "'=1+1"] in [row[:2] for row in csv.reader(file)]
    assert "[red]\\x1b[2J/" in run_cli("similar", store, "ash/000.png", "-k", 30).stdout
    table = pd.DataFrame({"a_b": ["<i>|50%\\input{x}"]})
    assert r"\<i\>\|50%\\input{x}" in tables.format_markdown(table)
    assert r"50\%\textbackslash{}input\{x\}" in tables.format_latex(table)


@pytest.mark.slow
def test_results_joins_several_stores(store, tmp_path):
    dgt.evaluate(store, ["micrograph/Q4", "micrograph/Q9"])
    other_store = shutil.copytree(store, tmp_path / "other.zarr")
    rows = list(csv.DictReader(run_cli("results", store, other_store, "--format", "csv").stdout.splitlines()))
    expected = [(name, f"micrograph/{block}") for name in ("store", "other") for block in ("Q4", "Q9")]
    assert [(row["store"], row["features"]) for row in rows] == expected
    assert float(rows[0]["accuracy %"]) == pytest.approx(100 * dgt.results(store).accuracy[0], abs=0.01)


@pytest.mark.slow
def test_similar_is_exact_over_batches_and_on_a_cluster(extracted, client, small_batches):
    store = extracted / "store.zarr"
    ranking = dgt.similar(store, extracted / "images/oak/003.png", k=99)
    assert (len(ranking), ranking.image[0], ranking.distance[0]) == (24, "oak/003.png", 0)
    assert ranking.distance.is_monotonic_increasing
    for options in ({}, {"client": client}):
        nearest = dgt.similar(store, "oak/003.png", **options)
        assert nearest.image.tolist() == ranking.image[1:6].tolist()
        assert set(nearest.label) == {"oak"}
    assert set(dgt.similar(store, "oak/003.png", where="label == 'ash'").label) == {"ash"}
    with pytest.raises(dgt.Refused, match="satisfies --where"):
        dgt.similar(store, "oak/003.png", where="label == 'yew'")
    with pytest.raises(dgt.Refused, match="neither a file nor an id"):
        dgt.similar(store, "oak/nothing.png")


def test_distances_equal_their_definition():
    rng = np.random.default_rng(0)
    x, std, axes = rng.normal(size=(700, 9)).astype(np.float32), rng.uniform(1, 2, 9), rng.normal(size=(9, 3))
    expected = np.sqrt((((x - x[0]) / std) ** 2).mean(axis=1) + (((x - x[0]) @ axes) ** 2).sum(axis=1))
    np.testing.assert_allclose(DistanceMetric(std, axes).compute_distances(x, x[0]), expected, rtol=1e-5)
