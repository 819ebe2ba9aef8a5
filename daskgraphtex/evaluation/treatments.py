"""Compare a measurement between treatments or sites: means over specimens, and their differences with a test.

The specimen is the unit. Images or tiles of one specimen are averaged first, since counting them as independent would
call equal treatments different.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from ..datasets.treatments import TreatmentDesign
from ..formatting import format_count, format_list
from ..io.tables import to_records
from .metrics import apply_holm_correction

SIGNIFICANCE_LEVEL = 0.05
DIFFERENCE_COLUMNS = ["quantity", "first", "second", "difference", "low", "high", "p"]


@dataclass
class TreatmentComparison:
    """A comparison of the values of one column, such as treatments or sites.

    Attributes
    ----------
    by : the column's name.
    specimens : the `value` of each `quantity`, `treatment` and `specimen`. A quantity is a class's area fraction, or a
        predicted number.
    means : for each `quantity` and `treatment`, the number of `specimens`, and their `mean` with a 95% interval from
        `low` to `high`. One specimen has no interval.
    differences : for each `quantity` and pair of treatments, the mean of the `second` minus that of the `first`, with
        its own 95% interval, `p`, Holm's `adjusted_p` for the whole table, and `is_different` if that is below 0.05.
    notes : what the comparison could not do, or had to assume.
    """

    by: str
    specimens: pd.DataFrame
    means: pd.DataFrame
    differences: pd.DataFrame
    notes: list[str]

    def describe_differences(self, as_percent: bool) -> list[str]:
        """Return a sentence for each significant difference, or one that says that none was found."""
        factor, unit = (100, " points") if as_percent else (1, "")
        sentences = []
        for row in self.differences[self.differences["is_different"]].to_dict("records"):
            size, *bounds = (abs(factor * row[key]) for key in ("difference", "low", "high"))
            higher, lower = (row["second"], row["first"]) if row["difference"] > 0 else (row["first"], row["second"])
            sentences.append(
                f"{row['quantity']}: {higher} is {size:.3g}{unit} higher than {lower} "
                f"(95% interval: {min(bounds):.3g} to {max(bounds):.3g}; adjusted p = {row['adjusted_p']:.2g})."
            )
        if sentences or self.differences["p"].isna().all():
            return sentences
        return [f"No difference by {self.by} is significant. The intervals show how large one could still be."]

    def format_tables(self, as_percent: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return `means` and `differences` as text. With `as_percent`, the quantities are classes' fractions."""
        factor, pattern, subject = (100, "{:.2f}", "class") if as_percent else (1, "{:.4g}", "target")

        def format_estimates(table: pd.DataFrame, column: str) -> list[pd.Series]:
            value, low, high = (
                (factor * table[name]).map(pattern.format).astype(str) for name in (column, "low", "high")
            )
            return [value, (low + " to " + high).where(table["low"].notna(), "")]

        means, differences = self.means, self.differences
        mean_columns = [means["quantity"], means["treatment"], means["specimens"], *format_estimates(means, "mean")]
        mean_titles = [subject, self.by, "specimens", "mean %" if as_percent else "mean", "95% interval"]
        pairs = differences["second"].astype(str) + " − " + differences["first"].astype(str)
        p_values = [
            differences[name].map("{:.2g}".format, na_action="ignore").fillna("") for name in ("p", "adjusted_p")
        ]
        difference_columns = [differences["quantity"], pairs, *format_estimates(differences, "difference"), *p_values]
        difference_titles = [subject, self.by, "difference", "95% interval", "p", "p, Holm"]
        return (
            pd.concat(mean_columns, axis=1).set_axis(mean_titles, axis=1),
            pd.concat(difference_columns, axis=1).set_axis(difference_titles, axis=1),
        )

    def summary(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        tables = {"means": to_records(self.means), "differences": to_records(self.differences)}
        return {"by": self.by, **tables, "notes": self.notes}


def compare_treatments(
    design: TreatmentDesign, measurements: pd.DataFrame, is_composition: bool = False
) -> TreatmentComparison:
    """Compare the treatments of `design` by `measurements`, which has the columns image, quantity, value and weight.

    A specimen's value is the weighted mean of its rows; those without a value are ignored. With `is_composition`, a
    specimen's quantities sum to 1, so the tests of two quantities are the same test, which counts once.
    """
    measurements = design.table.reset_index(names="image").merge(measurements, on="image")
    rows = measurements[measurements["value"].notna() & (measurements["weight"] > 0)]
    sums = rows.assign(value=rows["value"] * rows["weight"]).groupby(["quantity", "treatment", "specimen"], sort=False)
    specimens = (sums["value"].sum() / sums["weight"].sum()).reset_index(name="value")

    by_treatment = specimens.groupby(["quantity", "treatment"], sort=False)["value"]
    means = by_treatment.agg(specimens="size", mean="mean", error="sem").reset_index()
    means = means.iloc[np.argsort(pd.factorize(means["quantity"])[0], stable=True)].reset_index(drop=True)
    margins = _compute_margin(means.pop("error"), means["specimens"] - 1.0)
    lower, upper = (0, 1) if is_composition else (None, None)
    means["low"], means["high"] = ((means["mean"] + sign * margins).clip(lower, upper) for sign in (-1, 1))

    tests = []
    for quantity, table in specimens.groupby("quantity", sort=False):
        samples = {name: part.set_index("specimen")["value"] for name, part in table.groupby("treatment", sort=False)}
        tests += [(quantity, a, b, *_test_difference(samples[a], samples[b])) for a, b in combinations(samples, 2)]
    differences = pd.DataFrame(tests, columns=DIFFERENCE_COLUMNS).astype(dict.fromkeys(DIFFERENCE_COLUMNS[3:], float))
    is_mirrored = is_composition and specimens["quantity"].nunique() == 2
    differences["adjusted_p"] = np.nan
    for _, family in differences.dropna(subset="p").groupby("quantity" if is_mirrored else lambda _: 0):
        differences.loc[family.index, "adjusted_p"] = apply_holm_correction(family["p"].to_numpy())
    differences["is_different"] = differences["adjusted_p"] < SIGNIFICANCE_LEVEL
    notes = design.notes + _list_notes(design.by, specimens, means)
    return TreatmentComparison(design.by, specimens, means, differences, notes)


def _compute_margin(standard_error: Any, degrees_of_freedom: Any) -> Any:
    return standard_error * stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2)


def _test_difference(first: pd.Series, second: pd.Series) -> tuple[float, float, float, float]:
    """Return the mean of `second` minus that of `first`, its bounds, and p. Both are indexed by specimen.

    Each specimen contributes one term to the variance. That is Welch's test if the samples share no specimen, and the
    paired test if they share all.
    """
    difference, min_size = second.mean() - first.mean(), min(len(first), len(second))
    if min_size < 2:
        return difference, np.nan, np.nan, np.nan
    terms = [(sample - sample.mean()) / np.sqrt(len(sample) * (len(sample) - 1)) for sample in (first, second)]
    standard_error = np.sqrt(np.square(terms[1].sub(terms[0], fill_value=0)).sum())
    if not standard_error:  # identical specimens say nothing about the spread
        return difference, np.nan, np.nan, np.nan
    degrees_of_freedom = min_size - 1.0
    if first.index.intersection(second.index).empty:
        variances = np.array([np.square(term).sum() for term in terms])
        welch_degrees = variances.sum() ** 2 / (variances**2 / (len(first) - 1, len(second) - 1)).sum()
        # Welch's formula overstates them where a small sample happens to have a small spread beside a large sample.
        degrees_of_freedom = min(welch_degrees, (min_size - 1) * (1 + min_size / max(len(first), len(second))))
    margin = _compute_margin(standard_error, degrees_of_freedom)
    p_value = 2 * stdtr(degrees_of_freedom, -abs(difference) / standard_error)
    return difference, difference - margin, difference + margin, p_value


def _list_notes(by: str, specimens: pd.DataFrame, means: pd.DataFrame) -> list[str]:
    notes = []
    if means["treatment"].nunique() < 2:
        notes.append(f"There is only one {by}, so nothing is compared.")
    if len(names := means.loc[means["specimens"] < 2, "treatment"].unique()):
        notes.append(f"One specimen gives no interval and no test: {format_list(names)}.")
    if shared_count := int((specimens.groupby("specimen")["treatment"].nunique() > 1).sum()):
        subject = format_count(shared_count, "specimen occurs", "specimens occur")
        notes.append(f"{subject} under more than one {by}, so those measurements are paired.")
    return notes
