"""A manifest gives the same rows in every format, and metadata files beside the images are used."""

import ntpath
from types import SimpleNamespace
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest
from helpers import SMALL_SPEC, make_disc_mask, make_texture, read_column_by_id, save_image

import daskgraphtex as dgt
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets import collection, manifest
from daskgraphtex.datasets.discovery import discover_collection
from daskgraphtex.datasets.listing import FileEntry
from daskgraphtex.datasets.manifest import PathResolver

PATHS, LABELS = ["im/a1.png", "im/a2.png", "im/a3.png"], ["007", "NA", "007"]
TABLE = pd.DataFrame({"file_name": PATHS, "label": LABELS})


@pytest.fixture
def root(tmp_path):
    for seed, path in enumerate(PATHS):
        save_image(tmp_path / path, make_texture(seed))
    return tmp_path


def discover_columns(location, *names, **options):
    rows = discover_collection(location, DiscoveryOptions.parse(options)).rows
    return [rows[name].tolist() for name in names or ("image", "label")]


def make_text_writer(header, line):
    lines = [line.format(i=i, path=path, id=path[3:-4], label=LABELS[i]) for i, path in enumerate(PATHS)]
    return lambda file: file.write_text(header + "\n".join(lines) + "\n")


def write_workbook(file):
    with pd.ExcelWriter(file) as workbook:
        pd.DataFrame({"About": ["Collected in May"]}).to_excel(workbook, sheet_name="notes")
        TABLE.to_excel(workbook, sheet_name="list", startrow=3, startcol=1, index=False)
        workbook.sheets["list"]["A1"] = "Image list"


WRITERS = {
    "book.xlsx": write_workbook,
    "bare.xlsx": lambda file: TABLE.to_excel(file, header=False, index=False),
    "list.jsonl": lambda file: TABLE.to_json(file, orient="records", lines=True),
    "list.json": lambda file: TABLE.to_json(file, orient="records"),
    "list.parquet": TABLE.to_parquet,
    "indexed.parquet": TABLE.set_index("file_name").to_parquet,
    "bare.csv": make_text_writer("", "{path},{label}"),
    "numbered.csv": make_text_writer("", "{i};{path};{label}"),
    "label-first.txt": make_text_writer("", "{label} {path}"),
    "aligned.txt": make_text_writer("3\n", "{path}    {label} \t mono "),
    "headed.txt": make_text_writer("path label\n", "{path} {label}"),
    "titled.csv": make_text_writer("Bilder,\n\nDatei,Class\n", "{path},{label}"),
    "no-extension.csv": make_text_writer("image,category\n", "im/{id},{label}"),
    "no-extension.txt": make_text_writer("", "im/{id} {label}"),
    "other-case.csv": make_text_writer("path,label\n", "IM/{id}.PNG,{label}"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_all_table_formats_give_the_same_rows(name, root):
    WRITERS[name](root / name)
    assert discover_columns(root / name) == [PATHS, LABELS]


def test_spaces_in_names_are_allowed_unless_spaces_separate_columns(tmp_path):
    save_image(tmp_path / "red oak.png", make_texture(0))
    save_image(tmp_path / "elm.png", make_texture(1))
    (file := tmp_path / "list.txt").write_text("red oak.png\nelm.png\n")
    assert discover_columns(file, "image") == [["red oak.png", "elm.png"]]
    file.write_text("elm.png elm\nred oak.png red oak\n")
    with pytest.raises(dgt.Refused, match=r"line 2.*commas or tabs"):
        discover_columns(file)


def test_integers_beside_empty_cells_have_no_decimal_point(root):
    table = TABLE.assign(label=[1, None, 3])
    table.to_excel(root / "a.xlsx", index=False)
    table.to_json(root / "a.jsonl", orient="records", lines=True)
    table.to_parquet(root / "a.parquet")
    assert [discover_columns(root / f"a.{kind}", "label") for kind in ("xlsx", "jsonl", "parquet")] == [
        [["1", "", "3"]]
    ] * 3


@pytest.mark.slow
def test_ids_resolve_under_the_root_and_options_persist(root):
    save_image(root / "im/a1_mask.png", make_disc_mask())
    make_text_writer("n,id,Wood Species,tree\n", "{i},{id},{label},t{i}")(file := root / "list.csv")
    with pytest.raises(dgt.Refused, match=f"--root {root}/im"):
        discover_columns(file)
    with pytest.raises(dgt.Refused, match='did you mean "wood_species"'):
        discover_columns(file, root=root / "im", label_column="wood specis")
    options = {"root": root / "im", "label_column": "Wood Species", "group_column": "tree"}
    dgt.extract(file, root / "s", SMALL_SPEC, **options)
    assert dgt.extract(root / "im", root / "s", SMALL_SPEC).kept == 3
    file.write_text(file.read_text().replace("NA", "new"))
    assert dgt.extract(file, root / "s", SMALL_SPEC).kept == 3
    assert read_column_by_id(root / "s", "label") == {"a1.png": "007", "a2.png": "new", "a3.png": "007"}
    assert read_column_by_id(root / "s", "group")["a3.png"] == "t2"


@pytest.mark.parametrize("header", ["tall", "in two rows"])
def test_merged_xlsx_cell_fills_its_rows(header, root):
    sheet = (workbook := openpyxl.Workbook()).active
    second_header = [] if header == "tall" else [None, None, None, None, "width", "height"]
    for cells in ([], [None, "Leaves"], [None, "file", "label", "group", "size"], second_header):
        sheet.append(cells)
    for path, cells in zip(PATHS, (["ash", 7], [None, None], [None, "b"]), strict=True):
        sheet.append([None, path, *cells, 1])
    for cells in ("B2:E2", "B3:B4", "C3:C4", "D3:D4", "E3:E4" if header == "tall" else "E3:F3", "C5:C9", "D5:D6"):
        sheet.merge_cells(cells)
    workbook.save(root / "merged.xlsx")
    assert discover_columns(root / "merged.xlsx", "image", "label", "group") == [PATHS, ["ash"] * 3, ["7", "7", "b"]]


@pytest.mark.parametrize("span", [1, 9])
def test_merged_ods_cell_fills_its_rows_and_overwrites_no_value(span, root):
    def format_cell(value, rows=1):
        return f'<table:table-cell office:value-type="string" office:string-value="{value}" {span_attribute}="{rows}"/>'

    span_attribute, covered = "table:number-rows-spanned", "<table:covered-table-cell/>"
    margin = '<table:table-cell table:number-columns-repeated="2"/>'
    labels = [format_cell("label"), format_cell("oak", span), format_cell("ash", 2), covered]
    rows = (margin + format_cell(path) + label for path, label in zip(["file", *PATHS], labels, strict=True))
    namespaces = (f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table"))
    with ZipFile(root / "merged.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {" ".join(namespaces)}><table:table table:name="list">'
            f'<table:table-row table:number-rows-repeated="3">{margin}</table:table-row>'
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:document-content>",
        )
    assert discover_columns(root / "merged.ods") == [PATHS, ["oak", "ash", "ash"]]


def test_ambiguous_id_and_workbook_with_two_lists_are_refused(root):
    save_image(root / "im/a1.jpg", make_texture(9))
    WRITERS["no-extension.csv"](root / "list.csv")
    with pytest.raises(dgt.Refused, match=r"could be im/a1\.jpg or im/a1\.png"):
        discover_columns(root / "list.csv")
    with pd.ExcelWriter(root / "two.xlsx") as workbook:
        TABLE[:1].to_excel(workbook, sheet_name="train")
        TABLE[1:].to_excel(workbook, sheet_name="test")
    with pytest.raises(dgt.Refused, match=r"Several sheets.*train, test"):
        discover_columns(root / "two.xlsx")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.jsonl"])
def test_corrupt_table_is_refused(name, root):
    (root / name).write_text("path,label\n")
    with pytest.raises(dgt.Refused, match="not a readable"):
        discover_columns(root / name)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("metadata.csv", WRITERS["bare.csv"]),
        ("metadata.jsonl", WRITERS["list.jsonl"]),
        ("im/Metadata.csv", make_text_writer("file_name,label\ngone.png,x\n", "{id}.png,{label}")),
        ("labels.csv", WRITERS["no-extension.csv"]),
        (
            "im/_classes.csv",
            lambda file: file.write_text("filename, 007, NA\na1.png, 1, 0\na2.png, 0, 1\na3.png, 1, 0"),
        ),
    ],
)
def test_metadata_files_give_labels(name, write, root):
    write(root / name)
    save_image(root / "im/unlisted.png", make_texture(9))
    assert discover_columns(root) == [[*PATHS, "im/unlisted.png"], [*LABELS, ""]]


def test_metadata_files_add_columns_and_conflicting_labels_are_refused(root):
    save_image(root / "other/b.png", make_texture(9))
    make_text_writer("file_name,site\n", "{path},s{i}")(root / "metadata.csv")
    (root / "labels.csv").write_text("number,name\n0,oak\n")
    assert discover_columns(root, "label", "site") == [["im", "im", "im", "other"], ["s0", "s1", "s2", ""]]
    assert discover_columns(root, "label", label_column="site") == [["s0", "s1", "s2", ""]]
    WRITERS["list.jsonl"](root / "metadata.jsonl")
    make_text_writer("path,label\n", "{path},x")(root / "labels.csv")
    with pytest.raises(dgt.Refused, match='has the label "x" and also "007"'):
        discover_columns(root)
    assert discover_columns(root, "label", exclude="labels.csv") == [[*LABELS, ""]]
    make_text_writer("image,label,probability,unfamiliar\n", "{path},guess,1,False")(root / "labels.csv")
    assert discover_columns(root, "label") == [[*LABELS, ""]]


def test_id_resolves_under_a_top_level_root():
    file = FileEntry("a1.png", 1, "")
    assert PathResolver("/data", [file]).find_files("a1") == [file]


def test_wrong_case_or_missing_path_does_not_list_the_root(root, monkeypatch):
    monkeypatch.setattr("daskgraphtex.datasets.manifest.list_files", None)
    (file := root / "list.csv").write_text("path,label\nIM/A1.PNG,x\nim/a2.png,y\n")
    assert discover_columns(file) == [PATHS[:2], ["x", "y"]]
    file.write_text(file.read_text() + "im/gone.png,z\n")
    with pytest.raises(dgt.Refused, match=r"line 4: im/gone\.png is missing"):
        discover_columns(file)


@pytest.mark.parametrize(
    ("root", "path", "expected_id"),
    [
        ("C:/data", "D:/scans/a.png", "D:/scans/a.png"),
        ("C:/data", "//server/share/a.png", "//server/share/a.png"),
        ("//server/share", "D:/scans/a.png", "D:/scans/a.png"),
        ("C:/data", "C:/data/oak/a.png", "oak/a.png"),
        ("C:", "C:/oak/a.png", "oak/a.png"),
    ],
)
def test_windows_path_resolves_on_any_drive(root, path, expected_id, monkeypatch):
    """Simulate Windows with `ntpath`, on a file system that contains only `path`."""
    for module in (manifest, collection):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=ntpath, sep=ntpath.sep))
    monkeypatch.setattr(collection, "resolve_location", str)
    monkeypatch.setattr(manifest, "stat_file", {path: (1, "", 0)}.get)
    assert PathResolver(root).find_files(path) == [FileEntry(expected_id, 1, "", 0)]
    assert collection.resolve_path(root, expected_id) == path


def test_a_bare_id_in_a_zip_names_the_image_and_not_a_directory_of_that_name(tmp_path):
    with ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("list.csv", "id,label\na,oak\n")
        archive.writestr("a.png", b"x")
        archive.writestr("a/notes.txt", b"x")
    rows = discover_collection(tmp_path / "set.zip/list.csv", DiscoveryOptions()).rows
    assert rows["image"].tolist() == ["a.png"]
