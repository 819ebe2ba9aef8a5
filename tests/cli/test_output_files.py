"""An output replaces only an unedited output of its kind, atomically."""

import io
import json
import os
import resource
import shutil
import stat
import threading

import numpy as np
import pandas as pd
import pytest
from helpers import (
    RELEASE_DIRECTORY,
    SMALL_SPEC,
    run_cli,
    run_cli_process,
    snapshot_directory,
    write_manifest,
)
from locking import lock_file

import daskgraphtex as dgt

pytestmark = pytest.mark.slow


@pytest.fixture
def model(store, tmp_path):
    dgt.train(store, tmp_path / "model.npz", augment=False)
    return tmp_path / "model.npz"


def test_no_command_replaces_input_or_another_kind_of_file(store, images, model, tmp_path):
    files = sorted(file.relative_to(images) for file in images.glob("*/*"))
    manifest = write_manifest(images / "list.csv", image=files, label=[file.parent for file in files], group="")
    dgt.extract(manifest, store, SMALL_SPEC)
    notes = write_manifest(tmp_path / "notes.csv", image=["a"], label=["b"], group=["c"], site=["d"])
    (report_path := tmp_path / "mine/report.html").parent.mkdir()
    report_path.write_text("<title>My thesis</title>")
    (tmp_path / "link.csv").symlink_to(manifest)
    labels = images / "labels.csv"
    run_cli("predict", model, images, "-o", labels)
    (tmp_path / "job.toml").write_text('collection.images = "images"\nreport = "mine/report.html"')
    snapshot = snapshot_directory(tmp_path)
    for command in (
        *(("predict", model, manifest, "-o", name) for name in (manifest, model, images / "oak/000.png", "link.csv")),
        ("predict", model, labels, "-o", labels),
        *(("export", store, name) for name in (manifest, notes, model, labels)),
        *(("evaluate", store, "--predictions", name) for name in (manifest, labels, store / "zarr.json")),
        ("report", store, "-o", report_path),
        ("demo", report_path.parent),
        ("run", "job.toml"),
        ("train", store, "model.pkl"),
        ("predict", model, images, "-o", "labels.xlsx"),
        *(("predict", model, images, "-o", name) for name in ("/", "new/")),
    ):
        assert "Error: " in run_cli(*command, cwd=tmp_path, exit_code=2).stderr
    assert snapshot_directory(tmp_path) == snapshot
    with pytest.raises(dgt.Refused, match="left as it is"):
        dgt.load_model(model).save(images / "oak/000.png")
    report_path.unlink()
    dgt.write_report(store, report_path)
    with pytest.raises(dgt.Refused, match="not a report of demo"):
        dgt.demo(report_path.parent)


def test_extension_decides_format_and_previous_output_is_replaced(store, images, model, tmp_path):
    readers = {"tsv": lambda file: pd.read_csv(file, sep="\t"), "JSON": pd.read_json, "parquet": pd.read_parquet}
    for extension, read in readers.items():
        for directory, count in ((images / "oak", 8), (images, 24)):
            run_cli("predict", model, directory, "-o", tmp_path / f"out.{extension}")
            assert read(tmp_path / f"out.{extension}").shape == (count, 8)
    for extension in ("csv", "npz", "parquet"):
        assert [dgt.export(store, tmp_path / f"all.{extension}", name) for name in (None, "micrograph/Q4")] == [24, 24]


def test_dash_is_standard_output_and_holds_nothing_else(store, images, model, tmp_path):
    for command in (
        ("predict", model, images, "-o", "-"),
        ("predict", model, images, "-o", "/dev/stdout", "--json"),
        ("export", store, "-"),
        ("evaluate", store, "--predictions", "-"),
    ):
        assert len(pd.read_csv(io.StringIO(run_cli(*command, cwd=tmp_path).stdout))) == 24
    assert run_cli_process("report", store, "-o", "-", cwd=tmp_path).stdout.endswith("</html>")
    assert not (tmp_path / "-").exists()


def test_pipes_and_links_are_written_through(store, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    dgt.export(store, pipe)
    reader.join()
    assert stat.S_ISFIFO(pipe.stat().st_mode)

    (target := tmp_path / "target.csv").touch(mode=0o600)
    (tmp_path / "soft.csv").symlink_to(target)
    dgt.export(store, tmp_path / "soft.csv")
    assert (tmp_path / "soft.csv").is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (received[0], 0o600)


def test_name_is_never_a_glob(store, images, tmp_path):
    snapshot = snapshot_directory(store)
    glob_directory = shutil.copytree(images, tmp_path / "image[s]")
    for spec in ("micrograph:neurons=3", SMALL_SPEC):
        dgt.extract(glob_directory, tmp_path / "stor[e].zarr", spec, replace=True)
    dgt.export(tmp_path / "stor[e].zarr", tmp_path / "*.csv")
    assert (snapshot_directory(store), len(pd.read_csv(tmp_path / "*.csv"))) == (snapshot, 24)


def test_full_disk_leaves_hard_linked_output_and_backup(store, tmp_path):
    dgt.export(store, path := tmp_path / "features.npz")
    (backup := tmp_path / "backup.npz").hardlink_to(path)
    expected, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(dgt.Refused, match="too large"):
            dgt.export(store, path, where="label == 'oak'")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == expected
    dgt.export(store, path, where="label == 'oak'")
    assert (len(np.load(path)["image"]), backup.read_bytes()) == (8, expected)


def add_column(path, name):
    if path.suffix == ".npz":
        np.savez(path, **dict(np.load(path)), **{name: [1]})
    elif path.suffix == ".json":
        *records, last_record = json.loads(path.read_text())
        path.write_text(json.dumps([*records, last_record | {name: 1}]))
    else:
        table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
        table.insert(len(table.columns) - 1, name, 1)
        (table.to_parquet if path.suffix == ".parquet" else table.to_csv)(path, index=False)


PREDICT = ("predict", RELEASE_DIRECTORY / "models/lda.npz", RELEASE_DIRECTORY / "new")


@pytest.mark.parametrize(
    ("command", "file_name", "column"),
    [
        ((*PREDICT, "--probabilities", "--tiles", "1x2", "-o"), "out.csv", "notes"),
        ((*PREDICT, "-o"), "out.json", "value"),
        (("predict", RELEASE_DIRECTORY / "models/ridge-regression.npz", PREDICT[2], "-o"), "out.parquet", "label"),
        (("evaluate", "store.zarr", "--predictions"), "out.csv", ""),
        (("export", "store.zarr"), "out.csv", "mass.kg"),
        (("export", "store.zarr"), "out.npz", "notes"),
    ],
)
def test_table_with_added_column_is_not_replaced(command, file_name, column, store, tmp_path):
    for _ in range(2):
        run_cli(*command, file_name, cwd=tmp_path)
    add_column(path := tmp_path / file_name, column)
    expected = path.read_bytes()
    assert f'added columns ("{column}")' in run_cli(*command, file_name, cwd=tmp_path, exit_code=2).stderr
    assert path.read_bytes() == expected


def test_export_replaces_export_of_other_descriptors(store, tmp_path):
    released_store = shutil.copytree(RELEASE_DIRECTORY / "store.zarr", tmp_path / "released.zarr")
    dgt.extract(tmp_path / "images", tmp_path / "glcm.zarr", "glcm")
    for source in (tmp_path / "glcm.zarr", store, released_store, released_store):
        assert dgt.export(source, tmp_path / "out.csv") == 24


def test_locked_output_is_kept_and_result_is_saved_beside_it(store, tmp_path, monkeypatch, caplog):
    dgt.export(store, path := tmp_path / "out.csv")
    lock_file(monkeypatch, path)
    for label in ("oak", "elm"):
        dgt.export(store, path, where=f"label == '{label}'")
    labels = [{*pd.read_csv(tmp_path / f"out{suffix}.csv")["label"]} for suffix in ("", "-1", "-2")]
    assert labels == [{"ash", "elm", "oak"}, {"oak"}, {"elm"}]
    assert f"The new version is {tmp_path}/out-1.csv" in caplog.text
