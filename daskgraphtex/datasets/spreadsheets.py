"""Read a table file as numbered lines of text cells. `manifest` decides which line is the header.

Workbooks are read as sparse cells, so that memory grows with the number of values and not with their coordinates.
"""

import csv
import io
import json
import math
import posixpath
import re
import unicodedata
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import IO, Any, NamedTuple
from zipfile import ZipFile
lazy from xml.etree import ElementTree

import pandas as pd
lazy import xlrd
lazy from pyarrow.parquet import read_metadata
lazy from python_calamine import CellError, SheetTypeEnum, SheetVisibleEnum, load_workbook

from ..errors import Refused, require_extra
from ..io import limits
from ..io.archives import read_bytes
from ..io.limits import MAX_TABLE_CELLS, MAX_TABLE_LINES, LimitExceededError, check_limit, check_table_expansion
from .listing import has_image_extension

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".jsonl", ".ndjson", ".json", ".parquet", *WORKBOOK_SUFFIXES)
SEPARATORS = ",;\t| "
HEAD_LINE_COUNT = 21  # the lines that are searched for the header
MIN_STRAY_GAP = 100  # empty rows or columns around a stray cell
MAX_SPACE_RUN = 255  # the longest file name
XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
# The texts that stand for any error value of a workbook, for R's NA, and for a formula with no result.
ERROR_CELL, MISSING_CELL, UNCOMPUTED_FORMULA = "#ERROR!", "<NA>", "(uncomputed formula)"
FORMULA_REMEDY = "Open the workbook in a spreadsheet program, recalculate it and save it, or write the values."
OFFICE, STYLE, TABLE, TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "style", "table", "text")
)
LIBREOFFICE_VALUE_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
ODS_WHITESPACE = {f"{TEXT}s": " ", f"{TEXT}tab": "\t", f"{TEXT}line-break": "\n"}
PACKED_COLUMNS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ"
XLSX_TAG = re.compile(rb"<((?:\w+:)?(row|c))(?=[\s/>])([^<>]*)>")
XLSX_REFERENCE = re.compile(rb"""\sr\s*=\s*["']([A-Z]*)(\d+)["']""", re.IGNORECASE)
XLSX_FORMULA_CELL = re.compile(
    rb"<(?P<prefix>(?:\w+:)?)c(?P<attributes>(?:\s[^<>]*)?)(?<!/)>\s*"
    rb"<(?P=prefix)f\b(?:[^<>]*/>|[^<]*</(?P=prefix)f>)\s*"
    rb"(?P<result><(?P=prefix)v\s*/>|<(?P=prefix)v>(?P<value>[^<]*)</(?P=prefix)v>)?\s*</(?P=prefix)c>"
)
XLSX_TYPE = re.compile(rb"""\st\s*=\s*["'](\w+)["']""")
XLSX_RECALCULATION_FLAG = re.compile(rb"""fullCalcOnLoad\s*=\s*["'](1|true)""")
type Line = tuple[int, list[str]]  # its number, and its cells


class Sheet(NamedTuple):
    """A worksheet, or a text file parsed with one candidate `separator`."""

    head: list[Line]  # the first lines, each parsed on its own
    parse_lines: Callable[[int], Iterable[Line]]  # at least the lines from the given number on
    name: str = ""  # of a worksheet
    separator: str = ""
    stray_cells: Sequence[str] = ()  # the positions of a worksheet's ignored values
    is_hidden: bool = False

    def read_lines(self, first_number: int) -> list[Line]:
        """Return the non-empty lines from the line `first_number` on."""
        return [line for line in self.parse_lines(first_number) if line[0] >= first_number and any(line[1])]


@dataclass
class Worksheet:
    """A worksheet's values as `rows[row_index][column_index]`, counting from 0."""

    name: str
    is_hidden: bool = False
    rows: dict[int, dict[int, object]] = field(default_factory=lambda: defaultdict(dict))
    merged_ranges: list[tuple[int, int, int]] = field(default_factory=list)  # first row, last row and first column


def read_sheets(location: str) -> list[Sheet]:
    """Return each worksheet of the file at `location`, or for delimited text one `Sheet` per separator."""
    data, suffix = read_bytes(location), posixpath.splitext(location)[1].lower()
    if suffix == ".parquet":
        require_extra("parquet", f"Reading {location}")
    try:
        if suffix in WORKBOOK_SUFFIXES:
            return [_convert_worksheet(worksheet) for worksheet in _read_worksheets(data)]
        if suffix == ".parquet":
            return [convert_frame(_read_parquet(data))]
        check_limit(data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n"), MAX_TABLE_LINES, "lines")
        check_limit(max(map(data.count, SEPARATORS.encode())), MAX_TABLE_CELLS, "cells")
        text = unicodedata.normalize("NFC", data.decode("utf-8-sig"))
        if "json" in suffix:
            records = json.loads(text) if suffix == ".json" else map(json.loads, filter(str.strip, text.split("\n")))
            return [convert_frame(pd.DataFrame(records))]
    except LimitExceededError as error:
        raise Refused(f"{location} {error}. {limits.TABLE_LIMIT_REMEDY}") from None
    except Exception as error:  # each reader has its own exception types
        if isinstance(error, UnicodeDecodeError) and suffix not in WORKBOOK_SUFFIXES:
            cause = f"{location}, line {data.count(b'\n', 0, error.start) + 1}: not UTF-8 text."
            raise Refused(f'{cause} Save it with that encoding, as "CSV UTF-8".') from None
        raise Refused(f"{location} is not a readable {suffix} table: {error}. Save it again, or as CSV.") from None
    text_lines = io.StringIO(text, newline="").readlines()
    return [_parse_delimited_text(location, text_lines, separator) for separator in SEPARATORS]


def _parse_delimited_text(location: str, text_lines: list[str], separator: str) -> Sheet:
    def create_reader(lines: Iterable[str], strict: bool) -> Any:
        lines = (line.replace("\t", " ").strip() for line in lines) if separator == " " else lines
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    def parse_lines(first_number: int) -> Iterator[Line]:
        try:
            lines = _mark_unquoted_na(text_lines[first_number - 1 :], separator)
            for cells in (reader := create_reader(lines, strict=True)):
                yield reader.line_num + first_number - 1, [cell.replace("\0", "").strip() for cell in cells]
        except csv.Error as error:
            raise Refused(f"{location} is not a readable table: {error}. Check its quotation marks.") from None

    head_lines = text_lines[:HEAD_LINE_COUNT]
    rows: Iterator[list[str]] = (next(create_reader([line[:100_000]], strict=False), []) for line in head_lines)
    head = [(number, [cell.strip() for cell in cells]) for number, cells in enumerate(rows, 1)]
    return Sheet(head, parse_lines, separator=separator)


def _mark_unquoted_na(lines: list[str], separator: str) -> list[str]:
    """Replace NA by `MISSING_CELL` in each column whose other values are all quoted, which is how R writes text."""
    text = "".join(lines)
    if '"' not in text or not re.search(r'NA(?![\w"])', text):
        return lines
    cell_pattern = rf' *("(?:[^"]+|"")*+"|)([^{separator}\r\n]*)([{separator}]|[\r\n]+|$)'
    quoted_columns, unquoted_columns, na_offsets, column = set[int](), set[int](), dict[int, int](), 0
    for cell in re.finditer(cell_pattern, text):
        if cell[1]:
            quoted_columns.add(column)
        elif cell[2] == "NA":
            na_offsets[cell.start(2)] = column
        elif cell[2]:
            unquoted_columns.add(column)
        column = column + 1 if cell[3] == separator else 0
    marked_columns = quoted_columns - unquoted_columns
    text = re.sub("NA", lambda match: MISSING_CELL if na_offsets.get(match.start()) in marked_columns else "NA", text)
    return io.StringIO(text, newline="").readlines()


def _read_parquet(data: bytes) -> pd.DataFrame:
    """Read the Parquet file in `data`. Check the limits against its footer before any column is decompressed."""
    metadata = read_metadata(io.BytesIO(data))
    check_limit(metadata.num_rows, MAX_TABLE_LINES, "lines")
    check_limit(metadata.num_rows * metadata.num_columns, MAX_TABLE_CELLS, "cells")
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    check_table_expansion(sum(row_group.total_byte_size for row_group in row_groups), len(data))
    frame = pd.read_parquet(io.BytesIO(data))
    return frame.reset_index() if frame.index.name else frame


def convert_frame(frame: pd.DataFrame) -> Sheet:
    """Return `frame` as a `Sheet`, with its column names as line 0."""
    rows = [list(frame.columns), *frame.convert_dtypes().itertuples(index=False)]
    lines = [(number, [_format_cell(cell) for cell in cells]) for number, cells in enumerate(rows)]
    return Sheet(lines[:HEAD_LINE_COUNT], lambda _: lines)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, bytes) or (isinstance(cell, dict) and cell.get("bytes")):
        return ""  # an embedded image, which has no path
    if pd.api.types.is_list_like(cell) and not isinstance(cell, dict):
        return "+".join(map(_format_cell, cell))
    return "" if pd.isna(cell) else unicodedata.normalize("NFC", str(cell)).strip()


def _convert_worksheet(worksheet: Worksheet) -> Sheet:
    """Return the non-empty rows of `worksheet` as lines of equal width, without its stray cells."""
    rows = {}
    for row in sorted(worksheet.rows):
        if texts := {index: text for index, value in worksheet.rows.pop(row).items() if (text := _format_cell(value))}:
            rows[row] = texts
    stray_cells = _remove_stray_cells(rows)
    width = 1 + max(map(max, rows.values()), default=-1)
    check_limit(len(rows) * width, MAX_TABLE_CELLS, "cells")
    lines = [(row + 1, [texts.get(column, "") for column in range(width)]) for row, texts in rows.items()]
    for top, bottom, column in worksheet.merged_ranges:  # a label or a group is often merged down its rows
        if value := rows.get(top, {}).get(column):
            for index in range(*(bisect_right(lines, row + 1, key=itemgetter(0)) for row in (top, bottom))):
                if (cells := lines[index][1])[column]:  # pandas writes spans into .ods that reach over later values
                    break
                cells[column] = value
    head = [line for line in lines[:HEAD_LINE_COUNT] if line[0] <= HEAD_LINE_COUNT]
    return Sheet(head, lambda _: lines, worksheet.name, stray_cells=stray_cells, is_hidden=worksheet.is_hidden)


def _remove_stray_cells(rows: dict[int, dict[int, str]]) -> list[str]:
    """Remove each value that is alone in an isolated row or column and is no image's name. Return their positions."""
    stray_rows = _find_isolated_indices({row: len(texts) for row, texts in rows.items()})
    stray_columns, positions = _find_isolated_indices(Counter(chain.from_iterable(rows.values()))), []
    for row in list(rows) if stray_rows or stray_columns else ():
        for column, text in list(rows[row].items()):
            if (row in stray_rows or column in stray_columns) and not has_image_extension(text):
                positions.append(f"row {row + 1} column {column + 1}")
                del rows[row][column]
        if not rows[row]:
            del rows[row]
    return positions


def _find_isolated_indices(value_counts: dict[int, int]) -> set[int]:
    """Return the indices, except the first, that have one value and no neighbour within `MIN_STRAY_GAP`."""
    indices = sorted(value_counts)
    return {
        index
        for previous, index, following in zip(indices, indices[1:], [*indices[2:], math.inf], strict=False)
        if value_counts[index] == 1 and min(index - previous, following - index) > MIN_STRAY_GAP
    }


def _read_worksheets(data: bytes) -> list[Worksheet]:
    """Read the .xlsx, .ods or .xls file in `data`. The content selects the reader."""
    if data.startswith(XLS_SIGNATURE):
        return list(_read_xls(data))
    with ZipFile(io.BytesIO(data)) as archive:
        parts = [info for info in archive.infolist() if info.filename.lower().endswith((".xml", ".rels"))]
        check_table_expansion(sum(info.file_size for info in parts), len(data))
        if "content.xml" in archive.namelist():
            return list(_read_ods(archive.open("content.xml")))
        # An unbounded read would ignore the declared size.
        return list(_read_xlsx({info.filename: archive.open(info).read(info.file_size) for info in parts}))


def _read_xlsx(parts: dict[str, bytes]) -> Iterator[Worksheet]:
    """Read the XML `parts` with calamine. It allocates a sheet's bounding box, so the cells are packed first."""
    row_indices, column_indices, packed_file = array("L"), array("L"), io.BytesIO()
    requests_recalculation = bool(XLSX_RECALCULATION_FLAG.search(parts.get("xl/workbook.xml", b"")))
    with ZipFile(packed_file, "w") as archive:
        for name in list(parts):
            if b"sheetData" in (xml := parts.pop(name)):
                xml = _pack_cells(_mark_uncomputed_formulas(xml, requests_recalculation), row_indices, column_indices)
            archive.writestr(name, xml)
    packed_file.seek(0)
    with load_workbook(packed_file) as workbook:
        for metadata in (sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet):
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            worksheet = Worksheet(metadata.name, is_hidden=metadata.visible != SheetVisibleEnum.Visible)
            top, left = sheet.start or (0, 0)
            packed_rows: Sequence[Sequence[object]] = sheet.to_python(skip_empty_area=True, preserve_errors=True)
            for packed_row, values in enumerate(packed_rows, top):
                for index, value in enumerate(values, packed_row * len(PACKED_COLUMNS) + left):
                    if value != "":
                        cell = ERROR_CELL if isinstance(value, CellError) else _normalize_value(value)
                        worksheet.rows[row_indices[index]][column_indices[index]] = cell
            worksheet.merged_ranges += ((y0, y1, x0) for (y0, x0), (y1, _) in sheet.merged_cell_ranges)
            yield worksheet


def _mark_uncomputed_formulas(xml: bytes, requests_recalculation: bool) -> bytes:
    """Return the worksheet `xml` with the text `UNCOMPUTED_FORMULA` in each formula cell that has no result.

    openpyxl writes no result. XlsxWriter writes 0 for every result, in a workbook that `requests_recalculation`.
    """
    if b"f>" not in xml:
        return xml
    has_placeholders = requests_recalculation and all(cell["value"] == b"0" for cell in XLSX_FORMULA_CELL.finditer(xml))

    def rewrite_cell(cell: re.Match[bytes]) -> bytes:
        is_text_result = cell["result"] and XLSX_TYPE.findall(cell["attributes"]) == [b"str"]  # which can be empty
        if (cell["value"] or is_text_result) and not has_placeholders:
            return cell[0]
        prefix, attributes = cell["prefix"], XLSX_TYPE.sub(b"", cell["attributes"])
        value = b"<%bv>%b</%bv>" % (prefix, UNCOMPUTED_FORMULA.encode(), prefix)
        return b'<%bc%b t="str">%b</%bc>' % (prefix, attributes, value, prefix)

    return XLSX_FORMULA_CELL.sub(rewrite_cell, xml)


def _pack_cells(xml: bytes, row_indices: array[int], column_indices: array[int]) -> bytes:
    """Return the worksheet `xml` with the workbook's i-th cell moved to position i of a grid of `PACKED_COLUMNS`.

    Append each cell's original position to `row_indices` and `column_indices`.
    """
    row_number = column_number = 0

    def rewrite_tag(tag: re.Match[bytes]) -> bytes:
        nonlocal row_number, column_number  # a row or cell without a reference follows the previous one
        qualified_name, local_name, attributes = tag.groups()
        reference = XLSX_REFERENCE.search(attributes)
        if local_name == b"row":
            row_number, column_number = int(reference[2]) if reference else row_number + 1, 0
            return tag[0]
        column_number = _parse_column_letters(reference[1]) if reference else column_number + 1
        if attributes.endswith(b"/"):  # formatted, but empty
            return b""
        y, x = divmod(len(row_indices), len(PACKED_COLUMNS))
        row_indices.append((int(reference[2]) if reference else row_number) - 1)
        column_indices.append(column_number - 1)
        check_limit(len(row_indices), limits.MAX_WORKBOOK_CELLS, "cells")
        return b'<%b r="%c%d"%b>' % (qualified_name, PACKED_COLUMNS[x], y + 1, XLSX_REFERENCE.sub(b"", attributes))

    return XLSX_TAG.sub(rewrite_tag, xml)


@lru_cache(maxsize=2**14)
def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based column number: 1 for A, 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters.upper())))


def _read_xls(data: bytes) -> Iterator[Worksheet]:
    """Read with xlrd, whose rows can be ragged. calamine takes 1 GiB for each sheet with a value in the last cell."""
    if "EncryptedPackage".encode("utf-16-le") in data:  # an encrypted .xlsx has the container format of .xls
        raise ValueError("it is protected by a password")
    workbook = xlrd.open_workbook(file_contents=data, ragged_rows=True, formatting_info=True, logfile=io.StringIO())
    for sheet in workbook.sheets():
        worksheet = Worksheet(sheet.name, is_hidden=bool(sheet.visibility))
        empty_results = defaultdict[int, list[int]](list)  # by column, the rows whose formula gives ""
        for row in range(sheet.nrows):
            for column, (cell_type, value) in enumerate(zip(sheet.row_types(row), sheet.row_values(row), strict=True)):
                if cell_type == xlrd.XL_CELL_DATE:
                    timestamp = xlrd.xldate_as_datetime(value, workbook.datemode)
                    value = timestamp if value >= 1 else timestamp.time()
                elif cell_type == xlrd.XL_CELL_BOOLEAN:
                    value = bool(value)
                elif cell_type == xlrd.XL_CELL_ERROR:
                    value = ERROR_CELL
                if value != "":
                    worksheet.rows[row][column] = _normalize_value(value)
                elif cell_type == xlrd.XL_CELL_TEXT:
                    empty_results[column].append(row)
        for column, rows in empty_results.items():
            is_filled = (column in worksheet.rows[row] for row in range(rows[0], sheet.nrows))
            if 2 * len(rows) >= sheet.nrows and not any(is_filled):  # xlwt gives every formula the result ""
                for row in rows:
                    worksheet.rows[row][column] = UNCOMPUTED_FORMULA
        worksheet.merged_ranges += ((top, end - 1, left) for top, end, left, _ in sheet.merged_cells)
        yield worksheet


def _read_ods(content: IO[bytes]) -> Iterator[Worksheet]:
    """Read `content.xml`, which run-length encodes rows and cells. calamine expands the empty runs too."""
    worksheet, top, cell_count, hidden_styles = Worksheet(""), 0, 0, set()
    for _, element in ElementTree.iterparse(content):
        if element.tag == f"{STYLE}style" and any(child.get(f"{TABLE}display") == "false" for child in element):
            hidden_styles.add(element.get(f"{STYLE}name"))
        elif element.tag == f"{TABLE}table":
            worksheet.name = element.get(f"{TABLE}name", "")
            worksheet.is_hidden = element.get(f"{TABLE}style-name") in hidden_styles
            yield worksheet
            worksheet, top = Worksheet(""), 0
        elif element.tag == f"{TABLE}table-row":
            row_indices, left = range(top, top + int(element.get(f"{TABLE}number-rows-repeated", 1))), 0
            for cell in element:
                column_indices = range(left, left + int(cell.get(f"{TABLE}number-columns-repeated", 1)))
                if (value := _parse_ods_value(cell)) != "":
                    cell_count += len(row_indices) * len(column_indices)
                    check_limit(row_indices.stop, limits.MAX_WORKSHEET_ROWS, "rows")
                    check_limit(cell_count, limits.MAX_WORKBOOK_CELLS, "cells")
                    for row in row_indices:
                        worksheet.rows[row].update(dict.fromkeys(column_indices, value))
                    if (span := int(cell.get(f"{TABLE}number-rows-spanned", 1))) > 1:
                        worksheet.merged_ranges += ((top, top + span - 1, x) for x in column_indices)
                left = column_indices.stop
            top = row_indices.stop
            element.clear()


def _parse_ods_value(cell: ElementTree.Element) -> object:
    """Return the stored value of `cell`, or else its text."""
    if "error" in (cell.get(LIBREOFFICE_VALUE_TYPE), cell.get(f"{OFFICE}value-type")):
        return ERROR_CELL
    if number := cell.get(f"{OFFICE}value"):
        return _normalize_value(float(number))
    if timestamp := cell.get(f"{OFFICE}date-value"):
        return datetime.fromisoformat(timestamp)
    if boolean := cell.get(f"{OFFICE}boolean-value"):
        return boolean.lower() == "true"
    if cell.get(f"{TABLE}formula") and cell.get(f"{OFFICE}string-value") is None and not len(cell):
        return UNCOMPUTED_FORMULA
    for element in cell.iter():
        if character := ODS_WHITESPACE.get(element.tag):
            element.text = character * min(int(element.get(f"{TEXT}c", 1)), MAX_SPACE_RUN)
    return cell.get(f"{OFFICE}string-value") or "\n".join("".join(p.itertext()) for p in cell.findall(f"{TEXT}p"))


def _normalize_value(value: object) -> object:
    """Return a whole float as an int, and a date as a datetime, so that all formats give the same text."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return datetime.combine(value, time()) if type(value) is date else value
