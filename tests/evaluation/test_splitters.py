"""Protocols keep units on one side, the default follows the collection, and impossible splits are refused."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given
from hypothesis import strategies as st

import daskgraphtex as dgt
from daskgraphtex.evaluation.sample import Sample
from daskgraphtex.evaluation.splitters import Holdout, KFold
from daskgraphtex.evaluation.units import count_units_per_class, has_leak, merge_units

LABELS = np.repeat(["ash", "elm", "oak"], 8)


def make_features(labels=LABELS, **columns):
    """Return separable features with the coordinates `label` and `columns`."""
    classes = np.unique(labels, return_inverse=True)[1]
    values = np.random.default_rng(0).normal(size=(len(labels), 8)) + 8 * np.eye(8)[classes]
    coordinates = {name: ("image", column) for name, column in {"label": labels, **columns}.items()}
    return xr.DataArray(values, coordinates, ("image", "feature"))


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40), st.sampled_from(["", "", *"abcdefg"])), min_size=8),
    st.integers(0, 9),
)
def test_groups_and_duplicates_stay_on_one_side(rows, seed):
    y, duplicate_ids, groups = (np.array(column) for column in zip(*rows, strict=True))
    y, duplicate_ids = (np.unique(column, return_inverse=True)[1] for column in (y, duplicate_ids))
    units = merge_units(duplicate_ids, groups)
    assume(units.max() > 0)
    no_rows, blanks = np.zeros(len(y), bool), np.full(len(y), "")
    links = {"duplicate_ids": duplicate_ids, "explicit_units": units, "scenes": duplicate_ids, "units": units}
    inferred = {"is_overlapping": no_rows, "is_gap": no_rows, "specimens": blanks, "specimen_source": ""}
    classes = np.arange(y.max() + 1)
    sample = Sample(np.arange(len(y)), classes, y, groups, **links, **inferred, split=blanks, exclusion_counts={})
    folds = list(KFold(seed=seed).iter_splits(sample))
    assert (sum(split.test for split in folds) == np.ones(len(y))).all()
    for train, test in [*folds, *Holdout(repeats=2, seed=seed).iter_splits(sample)]:
        assert not set(duplicate_ids[train]) & set(duplicate_ids[test])
        assert not set(groups[train]) & set(groups[test]) - {""}
    assert (has_leak(units, folds), has_leak(units, None)) == (False, len(set(units)) < len(y))
    assert count_units_per_class(units, y).tolist() == [len(set(units[y == index])) for index in classes]


def test_holdout_is_stratified_and_seeded():
    first, repeated, other = (
        dgt.evaluate(make_features(), protocol=f"holdout:train=0.75,seed={seed}")[0].predictions for seed in (1, 1, 2)
    )
    assert set(first.value_counts(["split", "label"])) == {2}
    assert first.equals(repeated)
    assert not first.image.equals(other.image)


def test_default_protocol_follows_duplicates_groups_and_split():
    (evaluation,) = dgt.evaluate(features := make_features())
    assert evaluation.protocol == "loo"
    assert "separate specimen" in evaluation.notes[0]
    features[1] = features[0]
    assert dgt.evaluate(features)[0].protocol == "kfold"
    features = make_features(group=np.arange(24) // 2, split=np.where(np.arange(24) % 8 < 6, "train", "test"))
    assert [dgt.evaluate(features, where=where)[0].protocol for where in (None, "split=train")] == ["fixed", "kfold"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"where": "label == 'oak'"}, 'one class, "oak"'),
        ({}, {"protocol": "leave-group-out"}, "leave-group-out needs .* 24 rows have none"),
        ({"group": ["a"] * 24}, {"protocol": "train-on-group"}, 'train-on-group needs .* all are in "a"'),
        ({}, {"protocol": "fixed"}, "fixed needs"),
        ({}, {"protocol": "kfold:repeats=600"}, "more fits than the limit for these rows, 5,000"),
        ({"group": LABELS}, {}, "each of ash, elm, oak come from one image or one group"),
    ],
)
def test_impossible_split_is_refused_with_its_cause(columns, options, message):
    with pytest.raises(dgt.Refused, match=message):
        dgt.evaluate(make_features(**columns), **options)


@pytest.mark.parametrize("protocol", ["loo", "kfold", "holdout"])
def test_class_of_one_image_is_named_in_a_note(protocol):
    (evaluation,) = dgt.evaluate(make_features([*LABELS, "fir"]), protocol=protocol)
    assert ": fir." in " ".join(evaluation.notes)
    assert not evaluation.per_class["fir"]["recall"]
