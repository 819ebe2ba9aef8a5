"""Small files that describe huge contents are read sparsely or refused, in bounded memory."""

import subprocess
import sys
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
import python_calamine
import xlwt
from helpers import SMALL_SPEC, make_environment, make_texture, read_column_by_id, save_image
from image_files import encode_with_pillow

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.discovery import discover_collection

ROWS = [["path", "label"], ["a.png", "ash"], ["b.png", "elm"]]
LABELS = {"a.png": "ash", "b.png": "elm"}
LAST_CELLS = {"xlsx": (2**20 - 1, 2**14 - 1), "ods": (2**20 - 1, 2**14 - 1), "xls": (2**16 - 1, 2**8 - 1)}
ODS_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
)


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate(LABELS):
        save_image(tmp_path / name, make_texture(seed))
    return tmp_path


def discover(file):
    return discover_collection(file, DiscoveryOptions())


def read_labels(file):
    return discover(file).rows.set_index("image")["label"].to_dict()


def index_cells(rows):
    return {(y, x): value for y, row in enumerate(rows) for x, value in enumerate(row)}


def format_ods_cell(value):
    match value:
        case bool():
            attributes = f'office:value-type="boolean" office:boolean-value="{str(value).lower()}"'
        case int() | float():
            attributes = f'office:value-type="float" office:value="{value}"'
        case datetime():
            attributes = f'office:value-type="date" office:date-value="{value.isoformat()}"'
        case _:
            text = value.replace("  ", '<text:s text:c="2"/>').replace("\t", "<text:tab/>")
            return f'<table:table-cell office:value-type="string"><text:p>{text}</text:p></table:table-cell>'
    return f"<table:table-cell {attributes}><text:p>formatted</text:p></table:table-cell>"


def write_ods(file, rows_xml):
    table = f'<table:table table:name="list">{rows_xml}</table:table>'
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f"<office:document-content {ODS_NAMESPACES}>{table}</office:document-content>")


def write_workbook(file, cells):
    """Write `cells`, by row and column index, in the format of `file`'s suffix."""
    if file.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for (y, x), value in cells.items():
            workbook.active.cell(y + 1, x + 1, value)
        workbook.save(file)
    elif file.suffix == ".xls":
        sheet = (workbook := xlwt.Workbook()).add_sheet("list")
        for (y, x), value in cells.items():
            number_format = "yyyy-mm-dd" if isinstance(value, datetime) else "General"
            sheet.write(y, x, value, xlwt.easyxf(num_format_str=number_format))
        workbook.save(file)
    else:
        xml, next_y = "", 0
        for y in sorted({y for y, _ in cells}):
            xml += f'<table:table-row table:number-rows-repeated="{y - next_y}"></table:table-row>' * (y > next_y)
            xml, next_x, next_y = xml + "<table:table-row>", 0, y + 1
            for x in sorted(x for row, x in cells if row == y):
                xml += f'<table:table-cell table:number-columns-repeated="{x - next_x}"/>' * (x > next_x)
                xml, next_x = xml + format_ods_cell(cells[y, x]), x + 1
            xml += "</table:table-row>"
        write_ods(file, xml)
    return file


def write_repeated(archive, name, byte, mebibytes, header=b""):
    with archive.open(name, "w") as member:
        member.write(header)
        for _ in range(mebibytes):
            member.write(byte * 2**20)


@pytest.mark.parametrize("suffix", LAST_CELLS)
def test_stray_cells_are_ignored_and_reported(suffix, root):
    last_row, last_column = LAST_CELLS[suffix]
    positions = [(last_row, 0), (last_row - 500, 25), (1, last_column)]
    file = write_workbook(root / f"list.{suffix}", index_cells(ROWS) | dict.fromkeys(positions, "x"))
    assert read_labels(file) == LABELS
    notes = " ".join(discover(file).notes)
    assert [f"row {y + 1} column {x + 1}" in notes for y, x in positions] == [True] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_stray_cells_take_little_memory(root):
    files = [
        write_workbook(root / f"{x}.{suffix}", index_cells(ROWS) | {(last_row, x): "x"})
        for suffix, (last_row, last_column) in LAST_CELLS.items()
        for x in (25, last_column)
    ]
    script = (
        "import sys, daskgraphtex as dgt\n"
        "for file in sys.argv[1:]: dgt.extract(file, file + '.zarr', dry_run=True)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *files], env=make_environment(), text=True)
    assert int(output.split()[-1]) < 450 * 1024  # KiB


@pytest.mark.parametrize("suffix", LAST_CELLS)
def test_image_in_the_last_row_is_not_a_stray_cell(suffix, root):
    last_row = LAST_CELLS[suffix][0]
    file = write_workbook(root / f"list.{suffix}", index_cells(ROWS[:2]) | {(last_row, 0): "b.png"})
    assert read_labels(file) == {"a.png": "ash", "b.png": ""}
    write_workbook(file, index_cells(ROWS) | {(last_row, 0): "c.png"})
    with pytest.raises(dgt.Refused, match=rf"line {last_row + 1}: c\.png is missing"):
        discover(file)


@pytest.mark.parametrize("suffix", LAST_CELLS)
def test_values_equal_those_of_a_dense_reader(suffix, root):
    values = [7, 2.5, True, "007", "red  oak", "a\tb", datetime(2024, 5, 6, 7, 8, 9)] * 5
    names = [f"value_{index}" for index in range(len(values))]
    file = write_workbook(root / f"list.{suffix}", index_cells([["path", *names], ["a.png", *values]]))
    dense = python_calamine.load_workbook(file).get_sheet_by_index(0, load_merged_cells=False).to_python()[1][1:]
    assert discover(file).rows.loc[0, names].tolist() == [str(value).removesuffix(".0") for value in dense]


def test_xlsx_cells_without_references_are_consecutive(root):
    source = write_workbook(root / "source.xlsx", index_cells(ROWS))
    rows = [
        "<x:c/>" + "".join(f'<x:c t="inlineStr"><x:is><x:t>{text}</x:t></x:is></x:c>' for text in row) for row in ROWS
    ]
    xml = (
        '<x:worksheet xmlns:x="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><x:sheetData>'
        f"<x:row r='3'>{'</x:row><x:row>'.join(rows)}</x:row></x:sheetData></x:worksheet>"
    )
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(root / "list.xlsx", "w") as archive:
        for name in original.namelist():
            archive.writestr(name, xml if name.endswith("sheet1.xml") else original.read(name))
    assert read_labels(root / "list.xlsx") == LABELS


def test_merged_xls_cell_fills_its_rows(root):
    sheet = (workbook := xlwt.Workbook()).add_sheet("list")
    for (y, x), value in index_cells([ROWS[0], ["a.png"], ["b.png"]]).items():
        sheet.write(y, x, value)
    sheet.write_merge(1, 2, 1, 1, "oak")
    workbook.save(root / "list.xls")
    assert read_labels(root / "list.xls") == {"a.png": "oak", "b.png": "oak"}


def write_zipped_table(file):
    with zipfile.ZipFile(file.parent, "w", zipfile.ZIP_DEFLATED) as archive:
        write_repeated(archive, file.name, b"\n", 65)


def write_padded_workbook(file):
    with zipfile.ZipFile(write_workbook(file, index_cells(ROWS)), "a", zipfile.ZIP_DEFLATED) as archive:
        write_repeated(archive, "xl/worksheets/sheet2.xml", b"\n", 65)


def write_filled_ods(file):
    cell = '<table:table-cell table:number-columns-repeated="16384" office:value="1"/>'
    write_ods(file, f'<table:table-row table:number-rows-repeated="1048576">{cell}</table:table-row>')


def write_sparse_file(file):
    with file.open("wb") as stream:
        stream.truncate(2**30 + 1)


OVERSIZED_TABLES = {
    "newlines.csv": (lambda file: file.write_bytes(b"\n" * 20_000_001), "20,000,000 lines"),
    "returns.jsonl": (lambda file: file.write_bytes(b"\r" * 20_000_001), "20,000,000 lines"),
    "ragged.csv": (lambda file: file.write_text("path" + "," * 20_000 + "\na.png" * 6000), "100,000,000 cells"),
    "zeros.csv": (write_sparse_file, "1,073,741,824 bytes"),
    "tables.zip/list.csv": (write_zipped_table, "200 times"),
    "padded.xlsx": (write_padded_workbook, "200 times"),
    "filled.ods": (write_filled_ods, "20,000,000 cells"),
    "long.parquet": (lambda file: pd.DataFrame({"path": np.zeros(20_000_001, bool)}).to_parquet(file), "000 lines"),
}


@pytest.mark.parametrize("name", OVERSIZED_TABLES)
@pytest.mark.slow
def test_oversized_table_is_refused_with_its_limit(name, root):
    write_table, message = OVERSIZED_TABLES[name]
    write_table(root / name)
    with pytest.raises(dgt.Refused, match=message):
        discover(root / name)


@pytest.mark.slow
def test_oversized_zip_member_fails_its_row_and_compressible_images_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr("daskgraphtex.io.limits.UNCHECKED_BYTES", 2**20)
    png, blank = encode_with_pillow(make_texture(0), "PNG"), np.zeros((640, 640, 3), np.uint8)
    blank[:40, :48] = make_texture(0, colour=True)
    with zipfile.ZipFile(tmp_path / "images.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("valid.png", png)
        archive.writestr("blank.bmp", encode_with_pillow(blank, "BMP"))
        archive.writestr("sparse.tif", encode_with_pillow(blank, "TIFF"))
        write_repeated(archive, "zeros.png", b"\0", 4)
        write_repeated(archive, "padded.png", b"\0", 4, header=png)
    dgt.extract(tmp_path / "images.zip", tmp_path / "store.zarr", SMALL_SPEC)
    errors = read_column_by_id(tmp_path / "store.zarr", "micrograph_error")
    assert {name for name, error in errors.items() if error} == {"zeros.png", "padded.png"}
    assert all("limit of 50 times" in errors[name] for name in ("zeros.png", "padded.png"))
