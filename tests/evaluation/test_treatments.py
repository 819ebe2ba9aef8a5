"""Treatments are compared over specimens, and those that do not differ are rarely called different."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from daskgraphtex.datasets.treatments import TreatmentDesign
from daskgraphtex.evaluation import treatments
from daskgraphtex.evaluation.treatments import _test_difference


def compare_treatments(by, rows, is_composition=False):
    design = TreatmentDesign(by, rows.loc[~rows.index.duplicated(), ["treatment", "specimen"]], [])
    measurements = rows[["quantity", "value", "weight"]].reset_index(names="image")
    return treatments.compare_treatments(design, measurements, is_composition)


def make_measurements(generator, specimen_counts, image_count=4, shift=0.0):
    """Return images that vary little within a specimen, so that counting them as independent would be wrong."""
    indices = np.repeat(range(len(specimen_counts)), specimen_counts)
    values = generator.normal(shift * indices).repeat(image_count)
    return pd.DataFrame(
        {
            "quantity": "mass",
            "treatment": indices.repeat(image_count),
            "specimen": np.arange(len(indices)).repeat(image_count),
            "value": values + generator.normal(0, 0.1, len(values)),
            "weight": generator.uniform(1, 3, len(values)),
        }
    )


def test_means_and_difference_equal_scipys_on_weighted_specimen_means():
    rows = make_measurements(np.random.default_rng(0), (6, 6), shift=3)
    values = [np.average(part.value, weights=part.weight) for _, part in rows.groupby("specimen")]
    comparison, expected = compare_treatments("heat", rows), stats.ttest_ind(values[6:], values[:6], equal_var=False)
    (difference,) = comparison.differences.itertuples()
    assert (difference.low, difference.high) == pytest.approx(expected.confidence_interval())
    assert (difference.p, difference.is_different) == (pytest.approx(expected.pvalue), True)
    first = comparison.means.iloc[0]
    assert (first.low, first.high) == pytest.approx(stats.ttest_1samp(values[:6], 0).confidence_interval())


def test_specimens_under_both_treatments_are_paired():
    rows = make_measurements(np.random.default_rng(1), (5, 5), image_count=1).assign(specimen=[*range(5)] * 2)
    comparison = compare_treatments("day", rows)
    assert comparison.differences.p[0] == pytest.approx(stats.ttest_rel(rows.value[5:], rows.value[:5]).pvalue)
    assert "paired" in comparison.notes[0]


@pytest.mark.parametrize(
    ("first", "second"), [(range(3), range(3, 6)), (range(2), range(2, 12)), (range(6), range(3, 9))]
)
def test_equal_treatments_are_rarely_called_different(first, second):
    generator = np.random.default_rng(2)
    effects = generator.normal(size=(400, 12))
    samples = (
        [pd.Series(row[span] + generator.normal(0, 0.3, len(span)), span) for span in (first, second)]
        for row in effects
    )
    assert np.mean([_test_difference(*pair)[-1] < 0.05 for pair in samples]) <= 0.06


def test_all_tests_share_one_correction_and_complementary_fractions_count_once():
    rows = make_measurements(np.random.default_rng(3), (4, 4, 4), shift=2)
    rows["value"] = 0.5 + rows.value / 20
    both = pd.concat([rows, rows.assign(quantity="rest", value=1 - rows.value)])
    for is_composition, test_count in ((True, 3), (False, 6)):
        differences = compare_treatments("heat", both, is_composition).differences
        assert differences.adjusted_p.min() == pytest.approx(test_count * differences.p.min())


def test_one_specimen_gives_no_interval_and_no_verdict():
    comparison = compare_treatments("heat", make_measurements(np.random.default_rng(4), (1, 3), shift=100))
    assert comparison.means.low.isna().tolist() == [True, False]
    assert comparison.summary()["differences"][0]["p"] is None
    assert not comparison.differences.is_different.any()
    assert "One specimen" in comparison.notes[0]
