"""Remove from a table what is no data: rows of units and totals, missing-value markers and thousands separators."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import filterfalse, islice, takewhile

from ..errors import Refused
from ..formatting import format_list
from .layouts import Columns
from .listing import has_image_extension
from .numbers import ERROR_VALUE, Quantity, get_other_mark, infer_mark_from_magnitudes, parse_quantity

FILE_COLUMNS = ("path", "mask")
MARK_NAMES = {".": "point", ",": "comma"}
SAMPLE_SIZE = 1000
_DIGIT, _THREE_DECIMALS = re.compile(r"\d"), re.compile(r"[.,]\d{3}(?![\d.,])")
_SUMMARY_WORD = re.compile(
    r"(?i)\b((sub|grand)?tota(ls?|le|al|ux)|sum|summe|somme|suma|soma|somma|gesamt\w*|\w*ergebnis|mean|average|avg"
    r"|mittelwert|moyenne|m[eé]dia|promedio|median|std|stdev|sd|min|max|count|итого|всего)\b|合計|合计|总计|小計|平均"
)
_FILE_NAME = re.compile(r".*[/\\].*|.*\.[A-Za-z]\w{1,3}|\w*\d\S*|\w\S*\d\S*")
_MISSING_MARKER = re.compile(rf"N/A|n/a|NaN|nan|<NA>|\\N|{ERROR_VALUE.pattern}")  # none of these is ever a class
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)([.,]\d+)?")


def find_non_data_rows(columns: Columns, is_file: Callable[[str], bool]) -> list[int]:
    """Return the indices of the rows of units, totals or remarks. `is_file` tests whether a path names an image.

    Such a row names no image, and either has a word such as "total", or precedes or follows all the data. A row
    with a label of the data, or with what looks like a file name, stays, so that its path is reported as missing.
    """
    paths, labels = columns["path"], columns.get("label") or [""] * len(columns["path"])
    candidates = [row for row, path in enumerate(paths) if not has_image_extension(path)]
    has_extensions, label_counts = 2 * len(candidates) <= len(paths), Counter(labels)

    def is_summary(row: int) -> bool:
        text = paths[row] or " ".join(cells[row] for cells in columns.values())
        return bool(_SUMMARY_WORD.search(text)) and "/" not in paths[row] and not is_file(paths[row])

    def is_remark(row: int) -> bool:
        path = paths[row]
        if row in summary_rows:
            return True
        if path[:1].isalnum() and (_FILE_NAME.fullmatch(path) or not has_extensions):
            return False
        has_data_label = labels[row].strip("-") and label_counts[labels[row]] > 1
        return not has_data_label and not has_image_extension(path) and not is_file(path)

    summary_rows, rows = set(filter(is_summary, candidates)), range(len(paths))
    non_data_rows = summary_rows.union(takewhile(is_remark, rows), takewhile(is_remark, reversed(rows)))
    return sorted(non_data_rows) if len(non_data_rows) < len(paths) else []


def clear_missing_markers(columns: Columns, line_numbers: Sequence[int], notes: list[str]) -> Columns:
    """Return `columns` with empty cells in place of error values and of markers such as N/A.

    NA can be a class, such as North America, so it is a marker only among numbers.
    """
    cleared = dict(columns)
    for name in (name for name in columns if name not in FILE_COLUMNS):
        values = {*columns[name]} - {""}
        markers = set(filter(_MISSING_MARKER.fullmatch, values))
        if "NA" in values and all(map(_PLAIN_NUMBER.fullmatch, values - markers - {"NA"})):
            markers.add("NA")
        if markers:
            lines = [line for line, cell in zip(line_numbers, columns[name], strict=True) if cell in markers]
            cleared[name] = ["" if cell in markers else cell for cell in columns[name]]
            notes.append(f'Read {format_list(sorted(markers))} in "{name}" as missing, on {format_lines(lines)}.')
    return cleared


def format_lines(line_numbers: Sequence[int]) -> str:
    """Return "line 2" or "lines 2, 5"."""
    return f"{'lines' if line_numbers[1:] else 'line'} {format_list(line_numbers)}"


def resolve_ambiguous_numbers(columns: Columns, separator: str, decimal_mark: str | None, notes: list[str]) -> Columns:
    """Return `columns` with numbers such as "1.250" and "1,250" rewritten to have at most a decimal point.

    A store keeps only text, so this is the last step that knows the table's `separator`, which is "" unless it is
    delimited text. `decimal_mark` overrides the evidence. An unresolved comma stays, and is refused by whatever
    needs that number. An unresolved point is refused here, since it would later be read as a decimal point.
    """
    names = [name for name in columns if name not in (*FILE_COLUMNS, "group", "split")]

    sample_column = cache(lambda name: _sample_quantities(columns[name]))
    resolved = dict(columns)
    for name in names:
        for mark in _list_ambiguous_marks(columns[name], separator):
            quantities = sample_column(name)
            if not (example := next((text for text in quantities if quantities[text].is_ambiguous(mark)), None)):
                continue
            inferred_mark = decimal_mark or _infer_decimal_mark(quantities, map(sample_column, names), mark, separator)
            if not inferred_mark and mark == ".":
                raise Refused(
                    f'In the column "{name}", the point in {example} can be a decimal point or a thousands separator. '
                    "Pass --decimal point or --decimal comma to name the table's decimal mark."
                )
            if inferred_mark and not inferred_mark == mark == ".":
                replacement, meaning = (
                    (".", "a decimal mark") if inferred_mark == mark else ("", "a thousands separator")
                )
                texts = {text: _replace_ambiguous_mark(text, mark, replacement) for text in {*resolved[name], example}}
                resolved[name] = [texts[cell] for cell in resolved[name]]
                notes.append(
                    f'Read the {MARK_NAMES[mark]} in "{name}" as {meaning}, so {example} is {texts[example]}. '
                    f"If it is not, pass --decimal {MARK_NAMES[get_other_mark(inferred_mark)]}."
                )
    return resolved


def _sample_quantities(cells: list[str]) -> dict[str, Quantity]:
    """Parse up to `SAMPLE_SIZE` distinct `cells` that look ambiguous, and as many others with digits.

    Return the quantities by their text, or none if most of those cells are no numbers.
    """
    distinct_cells = dict.fromkeys(cells)
    other_texts = filter(_DIGIT.search, filterfalse(_THREE_DECIMALS.search, distinct_cells))
    texts = [*islice(filter(_THREE_DECIMALS.search, distinct_cells), SAMPLE_SIZE), *islice(other_texts, SAMPLE_SIZE)]
    quantities = {text: quantity for text in texts if (quantity := parse_quantity(text))}
    return quantities if 2 * len(quantities) > len(texts) else {}


def _replace_ambiguous_mark(text: str, mark: str, replacement: str) -> str:
    quantity = parse_quantity(text)
    return text.replace(mark, replacement, 1) if quantity and quantity.is_ambiguous(mark) else text


def _list_ambiguous_marks(cells: list[str], separator: str) -> list[str]:
    """Return the marks that precede three digits in `cells`, unless another cell proves that mark to be decimal."""
    text, marks = "\n".join(cells), []
    for mark in MARK_NAMES:
        # A typed number, as in a workbook, is printed with a decimal point and no trailing zero.
        last_digit = "0" if mark == "." and not separator else r"\d"
        if re.search(rf"[{mark}]\d\d{last_digit}(?![\d.,])", text):
            proof = rf"(?m)^-?(0[{mark}]\d+|\d+[{mark}](\d\d?|\d{{4,}}))(?![\d.,])"
            marks += [] if re.search(proof, text) else [mark]
    return marks


def _infer_decimal_mark(
    quantities: Mapping[str, Quantity], table: Iterable[Mapping[str, Quantity]], mark: str, separator: str
) -> str:
    """Return the decimal mark of a column of `table` whose `quantities` have an ambiguous `mark`, or "" if unknown."""
    if mark in (votes := {quantity.decimal_mark for quantity in quantities.values()} - {""}):
        return mark
    if not votes:
        table_marks = {quantity.decimal_mark for column in table for quantity in column.values()} - {""}
        votes = table_marks if len(table_marks) == 1 else set()
    if votes := (votes | {infer_mark_from_magnitudes(quantities.values(), mark)}) - {""}:
        return votes.pop() if len(votes) == 1 else ""
    customary_mark = "," if separator == ";" else "."
    return mark if mark == customary_mark else ""
