"""Read a column of text as numbers, with the separators, units and missing values that people write."""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

# A spreadsheet's error value in any language, such as #DIV/0!, #WERT! or #N/D. "#1" and "#ff0000" are none.
ERROR_VALUE = re.compile(
    r"#[¡¿]?[^\W\d][\w/. ]*[!?]|#[^\W\d]/[^\W\d]|#(NV|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI)|(Err|Fehler) ?: ?5\d\d|#{6,}"
)
MISSING_VALUE = re.compile(
    rf"(?i:|n[./]?[ad]\.?|#n/a|<na>|nan|null|none|missing|unknown|[-–—?.]+)|{ERROR_VALUE.pattern}"
)
# The codes that instruments and statistics packages write for a missing number, as the format "g" prints them.
SENTINEL = re.compile(r"-99|-?(9{3,}(\.9+)?|8{3,}|7{3,})|-3276[78]|32767|65535|-?[\d.]+e\+(3\d|\d{3})")
SI_EXPONENTS = {"n": -9, "μ": -6, "u": -6, "m": -3, "c": -2, "d": -1, "": 0, "k": 3, "M": 6, "G": 9}
MAX_CODE_COUNT = 10  # up to this many values such as 40X or 316L are classes, and not numbers with a unit
MAGNITUDE_FACTOR = 10  # numbers within this factor of each other are taken to be on one scale
MIN_THOUSANDS_FACTOR = 30  # about the square root of 1000

_AMBIGUOUS_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_PLAIN_COMMA_NUMBER = re.compile(r"-?[0-9]+,[0-9]+")
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|CNY"
_QUANTITY = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<currency>{_CURRENCY}) ?(?P<inner_sign>-?))?"
    r"(?P<digits>\d{1,3}(?:[ ']\d{3})+(?:[.,]\d+)?|\d*(?:[.,]\d+)+|\d+\.?)(?P<exponent>[eE][+-]?\d+)?"
    r"(?:(?P<trailing_sign>-)|(?P<space> ?)(?P<unit>(?:[^\W\d_]|[%‰°$€£¥₹₩₽/])(?:[\w%°/^·$ ]|-(?=\d$)|\.(?!\d))*))?"
)
_SI_UNIT = re.compile(rf"([{''.join(SI_EXPONENTS)}]?)(m|g|s|l|N|Pa|Hz|V)\^?([23]?)")
_OTHER_UNIT = re.compile(rf"px|h|min|HV|HB|HRC|ppm|.*[%‰°/].*|{_CURRENCY}")
_PUNCTUATION = str.maketrans("−–’ʼ", "--''")  # noqa: RUF001


class Quantity(NamedTuple):
    """The parts of a number's text."""

    sign: int
    digits: str  # with its points and commas
    exponent: str
    unit: str
    is_code: bool  # a whole number with attached letters that are no known unit, such as 316L

    @property
    def decimal_mark(self) -> str:
        """The decimal mark that `digits` prove, or "" if they prove none."""
        marks = re.findall("[.,]", self.digits)
        if not marks or self.is_ambiguous(marks[0]):
            return ""
        if marks.count(marks[-1]) == 1:
            return marks[-1]
        return get_other_mark(marks[-1]) if self.has_valid_groups(get_other_mark(marks[-1])) else ""

    def is_ambiguous(self, mark: str) -> bool:
        """Return whether `digits` have one `mark`, which can be decimal or separate thousands."""
        return mark in self.digits and not self.exponent and bool(_AMBIGUOUS_DIGITS.fullmatch(self.digits))

    def has_valid_groups(self, decimal_mark: str) -> bool:
        """Return whether the other mark than `decimal_mark` only separates thousands, or Indian lakhs."""
        separator = re.escape(get_other_mark(decimal_mark))
        pattern = rf"(\d*|[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}})({re.escape(decimal_mark)}\d*)?"
        return bool(re.fullmatch(pattern, self.digits))

    def to_float(self, default_mark: str) -> float:
        """Return the value, or NaN if it is malformed. `default_mark` is the decimal mark if `digits` prove none."""
        mark = self.decimal_mark or default_mark
        if not self.has_valid_groups(mark):
            return np.nan
        return self.sign * float(self.digits.replace(get_other_mark(mark), "").replace(mark, ".") + self.exponent)


class NumberColumn(NamedTuple):
    """The result of `parse_number_column`."""

    numbers: np.ndarray  # NaN for no number
    unparsed: list[str]  # the distinct texts that are neither numbers nor missing values
    unit: str = ""
    converted_units: tuple[str, ...] = ()  # those that were converted to `unit`


def get_other_mark(mark: str) -> str:
    """Return the comma for the point, and the point for the comma."""
    return "," if mark == "." else "."


def parse_quantity(text: str) -> Quantity | None:
    """Split a `text` such as "-1 250,5 µm", "$5" or an accountant's "(3.5)". Return None if it is no number."""
    text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION).strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    if not (match := _QUANTITY.fullmatch(text)) or (match["currency"] and match["unit"]):
        return None
    digits, unit = re.sub("[ ']", "", match["digits"]), match["currency"] or match["unit"] or ""
    if digits != match["digits"]:
        digits = f"0{digits}"  # so that the mark in "1 250,125" is not ambiguous
    unit = re.sub(r"^microns?$|^um", "μm", unit)
    is_negative = "-" in (match["sign"], match["inner_sign"], match["trailing_sign"])
    is_code = bool(unit and not match["space"] and digits.isdecimal() and not _is_known_unit(unit))
    return Quantity(-1 if is_negative else 1, digits, match["exponent"] or "", unit, is_code)


def parse_number_column(values: np.ndarray) -> NumberColumn:
    """Return `values` as floats in their most frequent unit.

    "1.250" has a decimal point. "1,250" is parsed only if another value proves a decimal comma. Discovery has
    already rewritten such numbers wherever their table shows what they mean.
    """
    if values.dtype.kind in "biuf":
        return NumberColumn(np.where(np.isfinite(values), values, np.nan).astype(float), [])
    codes, distinct_values = pd.factorize(values, use_na_sentinel=False)
    texts = [str(value).strip() for value in distinct_values]
    comma_quantities = (parse_quantity(text) for text in texts if "," in text)
    has_decimal_comma = any(quantity.decimal_mark == "," for quantity in filter(None, comma_quantities))
    if has_decimal_comma:  # pandas parses these many times faster than `parse_quantity`
        texts = [text.replace(",", ".") if _PLAIN_COMMA_NUMBER.fullmatch(text) else text for text in texts]
    numbers = pd.to_numeric(np.array(texts, object), errors="coerce").astype(float)
    candidates = {index: parse_quantity(texts[index]) for index in np.flatnonzero(np.isnan(numbers)).tolist()}
    quantities = {index: quantity for index, quantity in candidates.items() if quantity}
    unit = _choose_unit(quantities.values(), int(np.isfinite(numbers).sum()) + len(quantities))
    has_unit = np.zeros(len(texts), bool)
    for index, quantity in quantities.items():
        if "," not in quantity.digits or quantity.decimal_mark or has_decimal_comma:
            factor = _compute_conversion_factor(quantity.unit, unit) if quantity.unit else 1
            numbers[index] = factor * quantity.to_float("," if "," in quantity.digits else ".")
            has_unit[index] = bool(quantity.unit)
    numbers[~np.isfinite(numbers)] = np.nan
    numbers[_find_other_scale(numbers, has_unit)] = np.nan
    unparsed = [texts[index] for index in np.flatnonzero(np.isnan(numbers))]
    units = {quantity.unit for index, quantity in quantities.items() if np.isfinite(numbers[index])}
    unparsed = [text for text in unparsed if not MISSING_VALUE.fullmatch(text)]
    return NumberColumn(numbers[codes], unparsed, unit, tuple(sorted(units - {unit, ""})))


def _is_known_unit(unit: str) -> bool:
    return bool(_SI_UNIT.fullmatch(unit) or _OTHER_UNIT.fullmatch(unit))


def _choose_unit(quantities: Collection[Quantity], number_count: int) -> str:
    """Return the most frequent unit. One that is not known must follow most of the `number_count` distinct numbers."""
    counts = Counter(quantity.unit for quantity in quantities if quantity.unit)
    for unit, count in counts.most_common(1):
        is_code = count <= MAX_CODE_COUNT and all(other.is_code for other in quantities if other.unit == unit)
        if _is_known_unit(unit) or (2 * count > number_count and not is_code):
            return unit
    return ""


def _compute_conversion_factor(source_unit: str, target_unit: str) -> float:
    """Return the size of `source_unit` in `target_unit`, or NaN unless they differ at most in their SI prefix."""
    source, target = _SI_UNIT.fullmatch(source_unit), _SI_UNIT.fullmatch(target_unit)
    if source and target and source.group(2, 3) == target.group(2, 3):
        return 10.0 ** ((SI_EXPONENTS[source[1]] - SI_EXPONENTS[target[1]]) * int(source[3] or 1))
    return 1 if source_unit.casefold() == target_unit.casefold() else np.nan


def _find_other_scale(numbers: np.ndarray, has_unit: np.ndarray) -> list[int]:
    """Return the indices of `numbers` that lack the unit and are not on its scale, such as 0.12 among 11% to 30%."""
    magnitudes = np.abs(numbers)
    if not len(reference := magnitudes[has_unit & (magnitudes > 0)]):
        return []
    is_outside = (magnitudes < reference.min() / MAGNITUDE_FACTOR) | (magnitudes > reference.max() * MAGNITUDE_FACTOR)
    indices = np.flatnonzero(is_outside & (magnitudes > 0)).tolist()
    return [index for index in indices if not is_sentinel(numbers[index])]


def is_sentinel(number: float) -> bool:
    """Return whether `number` is a customary code for a missing value. It can still be a measurement."""
    return bool(SENTINEL.fullmatch(f"{number:.10g}"))


def infer_mark_from_magnitudes(quantities: Iterable[Quantity], mark: str) -> str:
    """Return the decimal mark that puts the ambiguous numbers with `mark` on the scale of the others, or else "".

    Among 850 and 975, "1.250" is 1250. Among 2 and 3, it is 1.25.
    """
    ambiguous_values, other_values = [], []
    for quantity in quantities:
        if quantity.is_ambiguous(mark):
            ambiguous_values.append(float(quantity.digits.replace(",", ".")))
        elif abs(value := quantity.to_float(mark)) > 0 and not is_sentinel(value):
            other_values.append(abs(value))
    if not other_values:
        return ""
    if max(other_values) < MAGNITUDE_FACTOR * min(ambiguous_values):
        return mark
    is_thousands = max(other_values) > MIN_THOUSANDS_FACTOR * statistics.median(ambiguous_values)
    return get_other_mark(mark) if is_thousands else ""
