"""Spellings of a class, system directories, plate wells and the names in a zip give the intended classes."""

import struct
import unicodedata
import zipfile
import zlib

import pytest
from helpers import make_texture, run_cli, write_manifest
from image_files import encode_with_pillow

from daskgraphtex.config.options import DiscoveryOptions
from daskgraphtex.datasets.discovery import discover_collection

PNG = encode_with_pillow(make_texture(0, shape=(8, 8)), "PNG")


def write_files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(PNG)
    return root


def read_labels(location):
    return discover_collection(location, DiscoveryOptions()).rows["label"].tolist()


def write_unflagged_zip(file, encoded_name, extra=b""):
    """Write one member whose name has these bytes and no UTF-8 flag, which zipfile does only for ASCII."""
    info = zipfile.ZipInfo("x" * len(encoded_name))
    info.extra = extra
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(info, PNG)
    file.write_bytes(file.read_bytes().replace(info.filename.encode(), encoded_name))
    return file


@pytest.mark.parametrize("spelling", ["fir.", "fir. ", "\uff46\uff49\uff52", "\ufb01r", "fir\u200b", "fir\uf029"])
def test_spellings_of_a_class_are_merged(spelling, tmp_path):
    paths = ["fir/1.png", f"{spelling}/2.png", f"{spelling}/3.png", "yew/4.png"]
    assert sorted(read_labels(write_files(tmp_path, paths))) == ["fir", "fir", "fir", "yew"]
    manifest = write_manifest(tmp_path / "list.csv", path=paths, label=[spelling, spelling, "fir", "..."])
    assert read_labels(manifest) == ["fir", "fir", "fir", "..."]


def test_recycle_bins_and_snapshots_are_skipped(tmp_path):
    names = ["#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "$Recycle.Bin", "RECYCLER", ".Trash-1000"]
    paths = [f"{directory}/{index}.png" for directory in ("recycled", "trash") for index in (1, 2)]
    paths += [path for name in names for path in (f"{name}/trash/3.png", f"trash/{name}/4.png")]
    with zipfile.ZipFile(tmp_path / "share.zip", "w") as archive:
        for path in paths:
            archive.writestr(path, PNG)
    for location in (write_files(tmp_path / "share", paths), tmp_path / "share.zip"):
        assert "4 images, 2 classes and no groups" in run_cli("extract", location, tmp_path / "s", "--dry-run").stderr


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{row} - {column:02}(fld {field} wv Blue - FITC)", ""),
        ("{row}{column:02}_s{field}", ""),
        ("{row}{column}_{field}_GFP", ""),
        ("Plate{column}_{row}{column:02}_s{field}_w1", ""),
        ("Well{row}{column:02}_Seq{field}", ""),
        ("r{row_number:02}c{column:02}f01p01-ch{field}sk1", ""),
        ("drug{row}_{row}{column:02}_s{field}", "drugA drugB drugC"),
        ("{row}_{column}{field}", "A B C"),
        ("{row} - {column}{field}", "A B C"),
        ("{row}/{row}{column:02}_s{field}", "A B C"),
        ("T{column:02}_{row_number}{field}", "T04 T05"),
        ("{row}1_{column}{field}", "A1 B1 C1"),
    ],
)
def test_plate_positions_are_no_classes(pattern, expected, tmp_path):
    paths = [
        pattern.format(row=row, row_number=row_number, column=column, field=field) + ".png"
        for row_number, row in enumerate("ABC", 1)
        for column in (4, 5)
        for field in (1, 2)
    ]
    assert sorted({*read_labels(write_files(tmp_path, paths))} - {""}) == expected.split()


def test_unflagged_zip_name_is_utf8(tmp_path):
    file = write_unflagged_zip(tmp_path / "a.zip", unicodedata.normalize("NFD", "mélèze/1.png").encode())
    assert "Classes: mélèze (1)" in run_cli("extract", file, tmp_path / "s", "--dry-run").stderr
    assert read_labels(file) == ["mélèze"]


def test_legacy_zip_name_is_refused_unless_an_extra_field_gives_it_in_utf8(tmp_path):
    name = "lärche/1.png"
    file = write_unflagged_zip(tmp_path / "a.zip", name.encode("cp850"))
    assert r"not UTF-8: l\x84rche/1.png" in run_cli("extract", file, tmp_path / "s", exit_code=2).stderr
    field = struct.pack("<BL", 1, zlib.crc32(name.encode("cp850"))) + name.encode()
    file = write_unflagged_zip(tmp_path / "b.zip", name.encode("cp850"), struct.pack("<2H", 0x7075, len(field)) + field)
    assert read_labels(file) == ["lärche"]


def test_deflate64_is_refused_before_any_work(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("fir/1.png", PNG)
        archive.getinfo("fir/1.png").compress_type = 9  # the central directory is written on closing
    stderr = run_cli("extract", tmp_path / "a.zip", tmp_path / "s", exit_code=2).stderr
    assert "Deflate64, which cannot be read in place. Unpack it" in stderr
    assert not (tmp_path / "s").exists()
