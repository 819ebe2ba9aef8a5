"""Discovery lists the right files, and reads labels from their names and from CSV manifests."""

import sys
import unicodedata
from pathlib import Path

import pytest
from helpers import make_texture, save_image

from daskgraphtex import Refused
from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.collection import sort_naturally
from daskgraphtex.datasets.discovery import discover_collection


def create_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"x")
    return root


def discover_values(root, *columns, **options):
    rows = discover_collection(root, DiscoveryOptions.parse(options)).rows
    return [tuple(row) if len(columns) > 1 else row[0] for row in rows[list(columns)].to_numpy()]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("c001_001 c001_002 c002_001", "c001 c001 c002"),
        ("c01_001_a_w01 c01_002_a_w01 c02_001_a_w01", "c01 c01 c02"),
        ("red_elm_1 red_elm_2 red_oak_1", "red_elm red_elm red_oak"),
        ("1_01 1_02 2_01", "1 1 2"),
        ("elm_a elm_b oak_a", "elm elm oak"),
        ("DSC_0001 DSC_0002 IMG_0001 IMG_0002", ""),
        ("20240101_1200 20240101_1300 20240102_0900", ""),
        ("2024-01-01_a 2024-01-01_b 2025-01-02_a", ""),
        ("PXL_20240101_1 PXL_20240101_2 scan-1 scan-2", ""),
        ("D1 D2 D3", ""),
    ],
)
def test_file_name_prefix_is_a_class_unless_it_is_a_camera_or_a_date(names, labels, tmp_path):
    create_files(tmp_path, *(f"{name}.png" for name in names.split()))
    assert " ".join(discover_values(tmp_path, "label")).strip() == labels


def test_directories_give_labels_and_groups_and_other_files_are_skipped(tmp_path):
    create_files(
        tmp_path,
        "wool/sample_a/1.PNG",
        "cork/sample_a/1.jpeg",
        "wool/sample_b/1.png",
        "cork/Thumbs.db",
        "cork/._1.png",
        ".trash/1.png",
    )
    create_files(tmp_path, "out.zarr/zarr.json", "out.zarr/1.png", "report.html", "__MACOSX/1.png")
    assert discover_values(tmp_path, "image", "label", "group") == [
        ("cork/sample_a/1.jpeg", "cork", "sample_a"),
        ("wool/sample_a/1.PNG", "wool", "sample_a"),
        ("wool/sample_b/1.png", "wool", "sample_b"),
    ]
    assert "1 .db" in discover_collection(tmp_path, DiscoveryOptions()).format_summary()[-2]


def test_symlinks_are_followed_once(tmp_path):
    root = create_files(tmp_path / "images", "oak/1.png")
    (root / "elm").symlink_to(create_files(tmp_path / "elsewhere", "1.png"))
    (root / "alias").symlink_to(root / "oak")
    (root / "oak/up").symlink_to(tmp_path)
    (root / "oak/self.png").symlink_to(root / "oak/self.png")
    assert discover_values(root, "image") == ["elm/1.png", "oak/1.png", "oak/self.png"]


def test_train_and_test_directories_are_a_split(tmp_path):
    create_files(tmp_path, "Train/oak/1.png", "Train/elm/1.png", "test/oak/1.png")
    assert discover_values(tmp_path, "label", "group", "split") == [
        ("elm", "", "train"),
        ("oak", "", "train"),
        ("oak", "", "test"),
    ]


def test_mask_directory_is_excluded_and_applied_on_request(tmp_path):
    create_files(tmp_path, "image/glass/1.jpg", "image/wood/2.jpg", "mask/glass/1.png")
    assert discover_values(tmp_path, "label", "mask") == [("glass", ""), ("wood", "")]
    assert discover_values(tmp_path, "mask", masks=tmp_path / "mask") == ["mask/glass/1.png", "?"]


def test_outex_suite_gives_labels_and_split(tmp_path):
    create_files(tmp_path, "images/000000.ras", "images/000001.ras", "000/x", "001/x")
    for problem, first, second in (("000", "train", "test"), ("001", "test", "train")):
        (tmp_path / problem / "classes.txt").write_text("2\r\ncanvas 0 1\r\ntile 1 1\r\n")
        (tmp_path / problem / f"{first}.txt").write_text("1\n000000.ras 0\n")
        (tmp_path / problem / f"{second}.txt").write_text("1\n000001.ras 1\n")
    assert discover_values(tmp_path, "label", "split") == [("canvas", "train"), ("tile", "test")]
    assert discover_values(tmp_path, "split", problem="001") == ["test", "train"]
    with pytest.raises(Refused, match='unknown problem "7"'):
        discover_values(tmp_path, "split", problem="7")


def test_patterns_match_the_id_or_the_file_name(tmp_path):
    create_files(tmp_path, "1/c01_001_w1.png", "2/c02_007_w1.png")
    assert discover_values(tmp_path, "label", "group", label_pattern=r"c\d+", group_pattern=r"^(c\d+_\d+)") == [
        ("c01", "c01_001"),
        ("c02", "c02_007"),
    ]
    with pytest.raises(Refused, match="matches none"):
        discover_values(tmp_path, "label", label_pattern="leaf")


def test_tiles_are_grouped_by_file_unless_each_file_is_a_class(tmp_path):
    for name in ("plates/D1.gif", "plates/D2.gif", "photos/oak/a.png", "photos/oak/b.png"):
        save_image(tmp_path / name, make_texture(0))
    columns = ("image", "label", "group")
    assert discover_values(tmp_path / "plates", *columns, tiles="1x2")[1:3] == [
        ("D1.gif#0,1", "D1", ""),
        ("D2.gif#0,0", "D2", ""),
    ]
    assert discover_values(tmp_path / "photos", *columns, tile_size=24)[1] == ("oak/a.png#0,1", "oak", "oak/a.png")
    with pytest.raises(Refused, match="limit"):
        discover_values(tmp_path / "plates", "image", tiles="100000x100000")


def test_ids_are_nfc(tmp_path):
    assert discover_values(create_files(tmp_path, unicodedata.normalize("NFD", "ipê/1.png")), "image") == ["ipê/1.png"]


PLAIN_MANIFEST = 'path,label,site\na/1.png,007,"x, y"\na/2.png,NA,\n'


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_MANIFEST,
        "\ufeff" + PLAIN_MANIFEST.replace("\n", "\r\n"),
        PLAIN_MANIFEST.replace("\n", "\r"),
        "sep=;\n Path ; LABEL ;Site;\n;;\na\\1.png;007;x, y;\n\n.\\a\\2.png;NA;;\n;;;\n",
        "Leaf image list, 2026\t\t\n\nsite\tFile name\tClass\nx, y\ta/1.png\t007\n\ta/2.png\tNA\n",
        'Image,,\n,path,label,site\n0,a/1.png,007,"x, y"\n1,a/2.png,NA\n',
    ],
)
def test_csv_dialects_give_the_same_rows(text, tmp_path):
    (create_files(tmp_path, "a/1.png", "a/2.png") / "list.CSV").write_bytes(text.encode())
    assert discover_values(tmp_path / "list.CSV", "image", "label", "site") == [
        ("a/1.png", "007", "x, y"),
        ("a/2.png", "NA", ""),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"path\n1.png\n\n./1.png\n", "line 4: ./1.png is a duplicate of line 2"),
        (b"Title\npath,label\n2.png,a\n", "line 3: 2.png is missing"),
        (b"path,label\n1.png,a,b\n", "line 2: a value has no column header"),
        (b"path,label\n1.png,ip\xea\n", "line 2: not UTF-8"),
        (b'path,label\n1.png,"a\n', "quotation marks"),
        (b"one,a\n", 'no column named "path"'),
    ],
)
def test_invalid_manifest_is_refused_with_its_line_number(data, message, tmp_path):
    (create_files(tmp_path, "1.png") / "list.csv").write_bytes(data)
    with pytest.raises(Refused, match=message):
        discover_values(tmp_path / "list.csv", "image")


def test_natural_sort_compares_numbers_by_value_and_text_by_code_point():
    assert sort_naturally(["ébano", "b10", "fir", "b002", "b9"]) == ["b002", "b9", "b10", "fir", "ébano"]


def test_plain_directory_calls_no_module_for_masks_tables_or_tiles(tmp_path):
    create_files(tmp_path, "oak/1.png", "elm/1.png")
    called_files = set()
    sys.setprofile(lambda frame, *_: called_files.add(Path(frame.f_code.co_filename)))
    try:
        discover_collection(tmp_path, DiscoveryOptions()).format_summary()
    finally:
        sys.setprofile(None)
    package_directory = Path(sys.modules["daskgraphtex.datasets"].__file__).parent
    called_modules = {path.stem for path in called_files if path.parent == package_directory}
    assert called_modules == {"collection", "discovery", "layouts", "listing", "volume_entries", "volumes"}
