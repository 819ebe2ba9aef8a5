"""The column to be predicted, read as classes or as numbers."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..config.settings import describe_unknown_name
from ..datasets.collection import COLLECTION_COLUMNS, GEOREFERENCE_COLUMNS, find_column_name
from ..datasets.numbers import MISSING_VALUE, NumberColumn, is_sentinel, parse_number_column, parse_quantity
from ..datasets.spreadsheets import FORMULA_REMEDY, UNCOMPUTED_FORMULA
from ..errors import Refused
from ..formatting import format_count, format_list
from .table import FILE_PROPERTY_COLUMNS, FeatureTable

LABEL = "label"
# Gaps between an extreme value and all others, as multiples of their range. Beyond the first, a customary sentinel is
# dropped. Beyond the second it gets a note, and beyond the third so does any whole number.
SENTINEL_GAP, SUSPECT_SENTINEL_GAP, SUSPECT_GAP = 1, 0.25, 3
MIN_REFERENCE_COUNT = 5  # of distinct other values, for one that is no customary sentinel to be suspected
MAX_SENTINEL_COUNT = 4  # at each end of a column's range
DATE_FORMATS = ("ISO8601", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y")
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?([-/.])(\d\d?|[A-Z][a-z]{2})\2(\d\d){1,2})([ T]\d.*)?")
# Such as "1,250", "<5", "12 mm or more", or the formula "=B2/10".
_FORMATTED_NUMBER = re.compile(r"[<>~$€£]?[+-]?\d+([.,]\d|\s*%|\s+\S)|=.*[A-Z]\$?\d")
_RESULT_COLUMNS = "label|value|predicted|split|rows|low|high|error|novelty|unfamiliar|features|probability(_.*)?"


class Target(NamedTuple):
    """The name of a table's column, and whether it is predicted by regression."""

    name: str = LABEL
    is_number: bool = False

    @classmethod
    def from_column(cls, table: FeatureTable, name: str | None, can_classify: bool, can_regress: bool) -> Target:
        """Choose regression if the estimator cannot classify, or if it can do both and `name` is a numeric column."""
        column = resolve_column_name(table.columns, name, "--target") if name else LABEL
        if can_classify and not name:
            return cls(column)
        if UNCOMPUTED_FORMULA in (values := table.read_column(column)).tolist():
            raise Refused(f'"{column}" has formulas with no computed values. {FORMULA_REMEDY} Then run extract again.')
        if not can_regress:
            return cls(column)
        numbers, unparsed, unit, _ = _parse_dates(values) or parse_number_column(values)
        if not unparsed and np.isfinite(numbers).any() and values.dtype != bool:
            return cls(column, True)
        number_count = len(np.unique(numbers[np.isfinite(numbers)]))
        if can_classify and len(unparsed) >= max(number_count, 2 * sum(map(_is_number_like, unparsed))):
            return cls(column)
        raise Refused(
            f'"{column}" should hold numbers, but has {format_list(map(repr, unparsed)) or "none"}. '
            f"{_format_remedy(unparsed, unit)} For classes, name a classifier such as lda."
        )

    def read_values(self, table: FeatureTable) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class or number, and a mask of the rows that have none."""
        values = table.read_column(self.name)
        if self.is_number:
            numbers = (_parse_dates(values) or parse_number_column(values)).numbers
            numbers = np.where(np.isin(numbers, _find_sentinels(numbers)), np.nan, numbers)
            return numbers, np.isnan(numbers)
        return values, find_missing_values(values)

    def describe_reading(self, table: FeatureTable) -> list[str]:
        """Return notes on the unit of a numeric target, and on its values that were dropped or look like sentinels."""
        if not self.is_number:
            return []
        values, notes = table.read_column(self.name), []
        numbers, _, unit, converted_units = _parse_dates(values) or parse_number_column(values)
        if unit:
            conversion = f" Values in {format_list(converted_units)} were converted." if converted_units else ""
            notes.append(f'"{self.name}" was read as numbers in {unit}.{conversion}')
        for sentinel in (sentinels := _find_sentinels(numbers)):
            row_count = format_count(int((numbers == sentinel).sum()), "row")
            notes.append(f'"{self.name}" is {sentinel:.10g} in {row_count}, which was read as a missing value.')
        for suspect in _find_suspect_values(numbers[~np.isin(numbers, sentinels)]):
            notes.append(
                f'"{self.name}" has the value {suspect:.10g}, unlike its others. If that marks a missing value, empty '
                f'those cells, or pass --where "{self.name} != {suspect:.10g}".'
            )
        return notes


def _is_number_like(text: str) -> bool:
    quantity = parse_quantity(text)
    return bool((quantity and not quantity.is_code) or _FORMATTED_NUMBER.match(text) or _DATE.fullmatch(text))


def _format_remedy(unparsed: list[str], unit: str) -> str:
    if any(map(_DATE.fullmatch, unparsed)):
        return "Write all dates as YYYY-MM-DD, so that days and months cannot be confused."
    if any(quantity.is_ambiguous(",") for quantity in map(parse_quantity, unparsed) if quantity):
        return "If the comma is a thousands separator, extract with --decimal point, and if not, with --decimal comma."
    example = f", such as {unit}" if unit else ""
    return f"Write numbers that all have one unit{example}, and leave missing values empty."


def _parse_dates(values: np.ndarray) -> NumberColumn | None:
    """Return `values` as days since 1970, if all are dates or missing, and have one reading by `DATE_FORMATS`."""
    if values.dtype.kind in "biuf":
        return None
    codes, distinct_values = pd.factorize(values, use_na_sentinel=False)
    texts = pd.Series(list(map(str, distinct_values)), dtype=object)
    if not all(_DATE.fullmatch(text) or MISSING_VALUE.fullmatch(text) for text in texts):
        return None
    is_date = texts.map(_DATE.fullmatch).notna()
    readings = (pd.to_datetime(texts.where(is_date), format=form, errors="coerce", utc=True) for form in DATE_FORMATS)
    dates = [reading for reading in readings if is_date.any() and reading.notna().equals(is_date)]
    if not dates or not all(reading.equals(dates[0]) for reading in dates):
        return None
    days = (dates[0] - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    return NumberColumn(days.to_numpy(float)[codes], [], "days since 1970-01-01, as it holds dates")


def _find_sentinels(numbers: np.ndarray) -> list[float]:
    """Return the customary codes for a missing value among `numbers` that are implausible as measurements."""
    values = np.unique(numbers[np.isfinite(numbers)])
    extremes = np.union1d(values[:MAX_SENTINEL_COUNT], values[-MAX_SENTINEL_COUNT:])
    candidates = [value for value in extremes.tolist() if is_sentinel(value)]
    others = np.setdiff1d(values, candidates)
    return [value for value in candidates if len(others) > 1 and _is_implausible(value, others, SENTINEL_GAP)]


def _find_suspect_values(numbers: np.ndarray) -> list[float]:
    """Return the extremes of `numbers` that may mark missing values but are kept, such as −1 among positive values."""
    values = np.unique(numbers[np.isfinite(numbers)])
    if len(values) <= MIN_REFERENCE_COUNT:
        return []
    suspects = []
    for value, others in ((values[0], values[1:]), (values[-1], values[:-1])):
        max_gap_in_ranges = SUSPECT_SENTINEL_GAP if value == 99 or is_sentinel(value) else SUSPECT_GAP
        if value.is_integer() and _is_implausible(value, others, max_gap_in_ranges):
            suspects.append(value)
    return suspects


def _is_implausible(value: float, others: np.ndarray, max_gap_in_ranges: float) -> bool:
    """Return whether `value` is the only negative one, or is far outside the range of the sorted `others`."""
    gap = max(others[0] - value, value - others[-1])
    return bool(value < 0 <= others[0] or gap > max_gap_in_ranges * (others[-1] - others[0]))


def parse_numbers(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return `values` as floats, sentinels included, and the distinct texts that are neither numbers nor missing."""
    column = parse_number_column(values)
    return column.numbers, column.unparsed


def get_regression_hint(name: str, classes: np.ndarray) -> str:
    """Return advice if the `classes` of the column `name` are numbers with fractions or a unit, and otherwise ""."""
    numbers, unparsed, unit, _ = parse_number_column(classes)
    if unparsed or not (unit or (np.nan_to_num(numbers) % 1).any()):
        return ""
    content = f"numbers in {unit}" if unit else "fractions"
    advice = f"To predict it as a number, pass --target {name} and no classifier."
    return f'"{name}" holds {content}, and each value was treated as a class. {advice}'


def list_target_columns(table: FeatureTable) -> list[str]:
    """Return the user's own columns of `table`, any of which could be predicted."""
    built_in = {*COLLECTION_COLUMNS, *GEOREFERENCE_COLUMNS, *FILE_PROPERTY_COLUMNS, "split", "present", "hash"}
    return [name for name in table.columns if name not in {*built_in, "bottom", "right", "pixel_size_um"}]


def resolve_column_name(columns: list[str], name: str, flag: str) -> str:
    """Return `find_column_name`, or refuse the `name` that was given for `flag`."""
    if column := find_column_name(columns, name):
        return column
    raise Refused(f"{flag}: {describe_unknown_name('column', name, columns)}.")


def resolve_by_column(columns: list[str], name: str) -> str:
    """Return the one of `columns` that `--by` names. `group` always exists, and a result's own columns are refused."""
    column = name if name in ("group", "parent") else resolve_column_name(columns, name, "--by")
    if re.fullmatch(_RESULT_COLUMNS, column):
        raise Refused(f'--by {name}: the results have a column "{column}" of their own. Name a column of specimens.')
    return column


def find_missing_values(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` of a column that are empty or NaN."""
    return pd.isna(values) | (values.astype(object, copy=False) == "")
