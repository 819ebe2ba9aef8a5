"""A table's units, totals, missing values, hidden sheets, formulas and unpadded ids are read as its author meant."""

import zipfile

import openpyxl
import pandas as pd
import pytest
import xlwt
from helpers import make_texture, run_cli, save_image

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.discovery import discover_collection

PATHS = ["001.png", "002.png", "003.png", "010.png"]
LABELS = ["slate", "slate", "shale", "shale"]
ODS_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "style", "table", "text")
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rocks")
    for seed, path in enumerate(PATHS):
        save_image(directory / path, make_texture(seed, shape=(8, 8)))
    return directory


@pytest.fixture
def discover(root):
    return lambda file, **options: discover_collection(file, DiscoveryOptions.parse({"root": root, **options}))


def write_text(directory, *lines):
    (file := directory / "list.csv").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return file


def write_column(directory, cells, name="value", separator=";"):
    return write_text(directory, f"file{separator}{name}", *map(separator.join, zip(PATHS, cells, strict=True)))


def format_ods_cell(value):
    if value.startswith("="):
        return f'<table:table-cell table:formula="of:{value}"/>'
    value_type = "error" if value.startswith("#") else "string"
    return f'<table:table-cell office:value-type="{value_type}"><text:p>{value}</text:p></table:table-cell>'


def write_workbook(file, rows, hidden_rows=(), state="hidden"):
    """Write a hidden sheet and a visible one. A text with "=" is an uncomputed formula, and one with "#" an error."""
    sheets = {"draft": hidden_rows, "final": rows}
    if file.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for name, sheet_rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in sheet_rows:
                sheet.append(row)
        workbook["draft"].sheet_state = state
        workbook.save(file)
    elif file.suffix == ".xls":
        workbook = xlwt.Workbook()
        for name, sheet_rows in sheets.items():
            sheet = workbook.add_sheet(name)
            sheet.visibility = {"hidden": 1, "veryHidden": 2}[state] if name == "draft" else 0
            for y, row in enumerate(sheet_rows):
                for x, value in enumerate(row):
                    if value.startswith("#"):
                        sheet.row(y).set_cell_error(x, value)
                    else:
                        sheet.write(y, x, xlwt.Formula(value[1:]) if value.startswith("=") else value)
        workbook.save(file)
    else:
        xml = '<style:style style:name="draft"><style:table-properties table:display="false"/></style:style>'
        for name, sheet_rows in sheets.items():
            lines = (f"<table:table-row>{''.join(map(format_ods_cell, row))}</table:table-row>" for row in sheet_rows)
            xml += f'<table:table table:name="{name}" table:style-name="{name}">{"".join(lines)}</table:table>'
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(
                "content.xml", f"<office:document-content {ODS_NAMESPACES}>{xml}</office:document-content>"
            )
    return file


def replace_in_xlsx(file, old, new):
    with zipfile.ZipFile(file) as archive:
        parts = {
            name: archive.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            for name in archive.namelist()
        }
    assert any(old in xml for xml in parts.values())
    with zipfile.ZipFile(file, "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml.replace(old, new))


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        ("720 990 1.040 2.500", ";", "720 990 1040 2500"),
        ("720 990 1.040 2.500", ",", "720 990 1040 2500"),
        ("720 990 1,040 2,500", "\t", "720 990 1040 2500"),
        ("720,5 990 1.040 -2.500€", ";", "720,5 990 1040 -2500€"),
        ("1.040 2.500 1.200.000 3.100", ";", "1040 2500 1.200.000 3100"),
        ("1,040 2,500 2,650 3,100", ";", "1.040 2.500 2.650 3.100"),
        ("1,040 2,500 2,650 3,100", "\t", "1,040 2,500 2,650 3,100"),
        ("1.040 2.500 2.650 3.100", ",", "1.040 2.500 2.650 3.100"),
        ("1.040 2.500 2.650 -999", ",", "1.040 2.500 2.650 -999"),
        ("1.040 2.500 2 3", ";", "1.040 2.500 2 3"),
        ("1.040 2.500 0.125 900", ";", "1.040 2.500 0.125 900"),
    ],
)
def test_column_decides_what_a_mark_before_three_digits_means(cells, separator, expected, discover, tmp_path):
    collection = discover(write_column(tmp_path, cells.split(), separator=separator))
    assert collection.rows["value"].tolist() == expected.split()
    assert any("--decimal" in note for note in collection.notes) == (cells != expected)


@pytest.mark.parametrize(("other_cell", "expected"), [("0,5", "1040"), ("0.5", "1.040")])
def test_other_columns_decide_an_ambiguous_column(other_cell, expected, discover, tmp_path):
    file = write_text(tmp_path, "file;value;depth", *(f"{path};1.040;{other_cell}" for path in PATHS))
    assert {*discover(file).rows["value"]} == {expected}


def test_typed_numbers_have_no_thousands_separator(discover, root, tmp_path):
    frame = pd.DataFrame({"path": PATHS, "typed": [720, 990, 1.125, 2.375], "text": ["720", "990", "1.125", "2.370"]})
    frame.to_excel(tmp_path / "list.xlsx", index=False)
    rows = discover(tmp_path / "list.xlsx").rows
    assert (rows["typed"][2], rows["text"][2]) == ("1.125", "1125")


def test_ambiguous_point_is_refused_until_the_decimal_mark_is_given(discover, root, tmp_path):
    file = write_column(tmp_path, ["1.040", "2.500", "2.650", "3.100"])
    arguments = ("extract", file, tmp_path / "s", "--root", root, "--dry-run")
    assert "--decimal point or --decimal comma" in run_cli(*arguments, exit_code=2).stderr
    assert "1.040 is 1040" in run_cli(*arguments, "--decimal", "comma").stderr
    assert discover(file, decimal="point").rows["value"][0] == "1.040"
    assert len(discover_collection(file, DiscoveryOptions(root=str(root)), infer_labels=False).rows) == 4


@pytest.mark.parametrize("marker", ["#N/A", "#NV", "#WERT!", "#¡VALOR!", "#NOM?", "#Н/Д", "Err:502", "n/a", "NaN"])  # noqa: RUF001
def test_error_value_is_no_class(marker, discover, tmp_path):
    collection = discover(write_column(tmp_path, ["#1", marker, "#ff0000", "None"], "label"))
    assert collection.rows["label"].tolist() == ["#1", "", "#ff0000", "None"]
    assert f'Read {marker} in "label" as missing, on line 3.' in collection.notes


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"EU"', "NA", '"NA"', '"a;""NA"";NA"'], ["EU", "", "NA", 'a;"NA";NA']),
        (["EU", "NA", "NA", '"AS; east"'], ["EU", "NA", "NA", "AS; east"]),
        (["1", "NA", "2", "2"], ["1", "", "2", "2"]),
    ],
)
def test_na_is_missing_only_among_quoted_text_or_numbers(cells, expected, discover, tmp_path):
    collection = discover(write_column(tmp_path, cells, "label"))
    assert collection.rows["label"].tolist() == expected
    assert any("Read NA as a class" in note for note in collection.notes) == ("NA" in expected)


@pytest.mark.parametrize("extension", [".png", ""])
@pytest.mark.parametrize(
    ("index", "line"),
    [(0, ",,g/cm3"), (0, "-,-,[%]"), (4, "Total,,12"), (4, ",,3"), (4, "Mittelwert (n=4),,3"), (2, ",slate total,6")],
)
def test_row_of_units_or_totals_is_ignored(index, line, extension, discover, tmp_path):
    lines = [f"{path[:3]}{extension},{label},3" for path, label in zip(PATHS, LABELS, strict=True)]
    collection = discover(write_text(tmp_path, "file,label,density", *lines[:index], line, *lines[index:]))
    assert collection.rows[["image", "label", "density"]].to_numpy().T.tolist() == [PATHS, LABELS, ["3"] * 4]
    assert any(note.startswith(f"Ignored line {index + 2} ") for note in collection.notes)


@pytest.mark.parametrize(("index", "line"), [(4, ",shale,3"), (4, "011,flint,3"), (0, "total.png,,3"), (2, ",,3")])
def test_data_row_with_no_image_is_still_refused(index, line, discover, tmp_path):
    lines = [f"{path},{label},3" for path, label in zip(PATHS, LABELS, strict=True)]
    with pytest.raises(dgt.Refused, match=f"line {index + 2}: .*(is missing|is empty)"):
        discover(write_text(tmp_path, "file,label,density", *lines[:index], line, *lines[index:]))


@pytest.mark.parametrize("header", ["n,image,label", "n,id,label"])
def test_ids_without_their_zeros_find_their_files(header, discover, tmp_path):
    collection = discover(write_text(tmp_path, header, "1,10,d", "2,3,c", "3,1,a"))
    assert collection.rows[["image", "label"]].to_numpy().tolist() == [
        ["010.png", "d"],
        ["003.png", "c"],
        ["001.png", "a"],
    ]
    assert "Matched 3 ids by number, such as 10 to 010.png." in collection.notes


def test_id_with_two_paddings_is_refused(tmp_path):
    for name in ("07.png", "007.png"):
        save_image(tmp_path / name, make_texture(0))
    with pytest.raises(dgt.Refused, match=r"7 could be 007\.png or 07\.png"):
        dgt.extract(write_text(tmp_path, "image,label", "7,a"), tmp_path / "s", dry_run=True)


@pytest.mark.parametrize(
    ("suffix", "state"), [("xlsx", "hidden"), ("xlsx", "veryHidden"), ("xls", "veryHidden"), ("ods", "hidden")]
)
def test_hidden_sheet_supplies_no_labels(suffix, state, discover, tmp_path):
    hidden_rows = [("path", "label"), *((path, "unsorted") for path in PATHS)]
    rows = [("Thin section", "label"), *zip(PATHS, LABELS, strict=True)]
    collection = discover(write_workbook(file := tmp_path / f"list.{suffix}", rows, hidden_rows, state))
    assert collection.rows["label"].tolist() == LABELS
    assert f"Ignored hidden sheets in {file}: draft." in collection.notes
    with pytest.raises(dgt.Refused, match=r"hidden sheets.*draft"):
        discover(write_workbook(file, [("remarks",)], hidden_rows, state))


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_workbook_error_cell_and_units_row_are_reported(suffix, discover, tmp_path):
    rows = [("file", "mass"), ("", "kg"), *zip(PATHS, ["1", "#DIV/0!", "3", "4"], strict=True)]
    collection = discover(write_workbook(tmp_path / f"list.{suffix}", rows))
    assert collection.rows["mass"].tolist() == ["1", "", "3", "4"]
    assert 'Read #ERROR! in "mass" as missing, on line 4.' in collection.notes


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_uncomputed_formulas_are_refused_in_the_columns_that_are_used(suffix, discover, tmp_path):
    file = tmp_path / f"list.{suffix}"
    for name in ("label", "category", "group", "split", "mask", "core"):
        write_workbook(file, [("file", name), *((path, "=LEFT(A2,2)") for path in PATHS)])
        with pytest.raises(dgt.Refused, match=f'line 2: the column "{name}" has formulas with no computed values'):
            discover(file, group_column="core" if name == "core" else None)
    assert any("formulas with no computed values in core" in note for note in discover(file).notes)
    for name in ("file", "Thin section"):
        with pytest.raises(dgt.Refused, match="formulas with no computed values"):
            discover(write_workbook(file, [(name, "label"), *(("=LEFT(B2,2)", label) for label in LABELS)]))


@pytest.mark.parametrize(("result", "expected"), [(b"<v>0</v>", None), (b"<v>7</v>", "7"), (b"<v></v>", "")])
def test_cached_result_is_used_unless_it_is_a_placeholder(result, expected, discover, tmp_path):
    file = write_workbook(tmp_path / "list.xlsx", [("file", "group"), *((path, "=A1") for path in PATHS)])
    replace_in_xlsx(file, b"><f>A1</f><v></v>", b' t="str"><f>A1</f>' + result)
    if expected is None:
        with pytest.raises(dgt.Refused, match="formulas"):
            discover(file)
    else:
        assert {*discover(file).rows["group"]} == {expected}
