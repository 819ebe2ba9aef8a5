"""An undeclared grouping is used by default if its rows are more similar than others of their class."""

import numpy as np
import pytest
import xarray as xr
from helpers import SMALL_SPEC, make_texture, save_image, write_manifest

import daskgraphtex as dgt
from daskgraphtex.evaluation.sample import Sample
from daskgraphtex.evaluation.source import FeatureSource
from daskgraphtex.features.targets import Target

SPECIMENS = np.repeat(range(24), 8)
VIEWS = np.tile(range(8), 24)
LABELS = np.array(["benign", "malignant"])[SPECIMENS % 2]
KINDS = np.array(["A", "DC", "F", "LC"])[SPECIMENS % 4]


def draw_features(seed=0, specimen_effect=1.0, **coordinates):
    """Return features that identify the specimen, the kind and the magnification, and say nothing of the label."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(len(SPECIMENS), 60)) + specimen_effect * random.normal(size=(24, 60))[SPECIMENS]
    values += random.normal(size=(2, 60))[VIEWS // 4]
    coordinates = {name: ("image", column) for name, column in ({"label": LABELS} | coordinates).items()}
    return xr.DataArray(values, coordinates, ("image", "feature"))


def count_folds_per_specimen(evaluation, features):
    specimens = SPECIMENS[features.get_index("image").get_indexer(evaluation.predictions.image)]
    return set(evaluation.predictions.split.groupby(specimens).nunique())


@pytest.mark.parametrize(
    "template",
    [
        "{label}/c{label_number:02d}_{counter:03d}_a_w{view:02d}.png",
        "SOB_{label_number}x_{kind}-14-{specimen}549AB-{magnification}-{view:03d}.png",
        "{label}/{magnification}x_Slide{specimen}_{view}.tif",
        "{label}/P{specimen:02d}T{view}.jpg",
        "{label}/stem{specimen} ({view}).jpg",
        "{label}/{label}_{letter}_{view}.jpg",
    ],
)
def test_specimens_are_found_in_file_names(template):
    names = [
        template.format(
            label=label,
            label_number=specimen % 2,
            specimen=specimen,
            counter=specimen // 2,
            letter=chr(ord("a") + specimen),
            kind=kind,
            view=view,
            magnification=(100, 400)[view // 4],
        )
        for label, specimen, kind, view in zip(LABELS, SPECIMENS, KINDS, VIEWS, strict=True)
    ]
    features = draw_features(image=names)
    (evaluation,) = dgt.evaluate(features)
    assert count_folds_per_specimen(evaluation, features) == {1}
    assert "Found 24 specimens in the file names" in " ".join(evaluation.notes)


@pytest.mark.parametrize("column", ["patient", "Wafer ID"])
@pytest.mark.slow
def test_random_labels_of_a_specimen_column_score_the_majority_baseline(column):
    factors = {"magnification": (VIEWS // 4 + 1) * 100, "kind": KINDS, column: SPECIMENS}
    accuracies = []
    for seed in range(12):
        features = draw_features(seed, **factors)
        (evaluation,) = dgt.evaluate(features)
        assert f'Found 24 specimens in the column "{column}"' in " ".join(evaluation.notes)
        accuracies.append([evaluation.accuracy, dgt.train(features).accuracy])
    assert (np.mean(accuracies, axis=0) < 0.57).all()
    assert dgt.evaluate(features, protocol="loo")[0].accuracy > 0.75


def test_specimens_are_held_out_for_a_numeric_target():
    features = draw_features(patient=SPECIMENS, age=np.random.default_rng(1).normal(size=24)[SPECIMENS])
    (evaluation,) = dgt.evaluate(features, target="age")
    assert count_folds_per_specimen(evaluation, features) == {1}
    assert evaluation.r2 < 0.3


@pytest.mark.slow
def test_grouping_of_dissimilar_rows_is_not_used():
    protocols = [dgt.evaluate(draw_features(seed, 0, patient=SPECIMENS))[0].protocol for seed in range(5)]
    assert protocols == ["loo"] * 5


def test_declared_groups_are_not_overridden():
    (evaluation,) = dgt.evaluate(draw_features(patient=SPECIMENS, group=2 * SPECIMENS + VIEWS // 4))
    assert evaluation.protocol == "kfold"


def test_windows_of_one_image_stay_together():
    images = np.array([make_texture(seed, seed % 9, (64, 64)) for seed in range(9)])
    windows = dgt.describe_windows(images, SMALL_SPEC, size=32).assign_coords(label=("image", [*"ababababa"]))
    predictions = dgt.evaluate(windows)[0].predictions
    assert set(predictions.split.groupby(predictions.image.str[0]).nunique()) == {1}


@pytest.mark.parametrize("tiles", [None, "1x2"])
@pytest.mark.slow
def test_no_groups_disables_inference_in_a_store(tiles, tmp_path):
    patients = np.repeat(range(8), 4)
    paths = [
        save_image(tmp_path / f"{index}.png", make_texture(index, patient)) for index, patient in enumerate(patients)
    ]
    manifest = write_manifest(tmp_path / "a.csv", path=paths, label=np.array([*"ab"])[patients % 2], patient=patients)
    for no_groups in (False, True):
        dgt.extract(manifest, tmp_path / "store.zarr", SMALL_SPEC, tiles=tiles, no_groups=no_groups)
        for source in (tmp_path / "store.zarr", dgt.open_store(tmp_path / "store.zarr")):
            (evaluation,) = dgt.evaluate(source)
            assert ('8 specimens in the column "patient"' in " ".join(evaluation.notes)) != no_groups
            assert (evaluation.protocol == "kfold:apart=all") != no_groups


@pytest.mark.slow
def test_specimens_are_inferred_once_for_the_same_rows_of_a_table(store):
    table = FeatureSource(store).table
    first, repeated, subset = (
        Sample.from_table(table, ["micrograph"], where, Target()) for where in (None, None, "label != oak")
    )
    assert first.specimens is repeated.specimens
    assert (len(first.specimens), len(subset.specimens)) == (24, 16)
