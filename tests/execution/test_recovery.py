"""Runs recover from killed processes, crashes, hangs and full disks, and leave no process behind."""

import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from helpers import (
    COMMAND,
    SMALL_SPEC,
    count_done_rows,
    make_collection,
    make_environment,
    make_texture,
    read_features_by_id,
    run_cli,
    run_cli_process,
    save_image,
    start_cli,
    wait_until,
)
from system.kills import NEW_SPEC, KillSeries
from zarr.storage import _local

import daskgraphtex as dgt
from daskgraphtex.execution import executor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def series(tmp_path_factory, client):
    return KillSeries(tmp_path_factory.mktemp("kills"), 120, client)


@pytest.mark.parametrize("seed", range(3))
def test_killed_run_resumes_bit_identical(series, seed):
    series.run(seed)  # asserts that the kill hit, and compares the stores


def test_features_are_bit_identical_in_process_and_on_workers(series, tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "MAX_IN_PROCESS_SECONDS", 1000)
    for workers in (None, 1):
        dgt.extract(series.images, tmp_path / f"{workers}.zarr", NEW_SPEC, workers=workers)
        assert read_features_by_id(tmp_path / f"{workers}.zarr") == series.expected


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("crash", "crashed its worker"),
        ("hang", "timed out"),
        ("memory", "crashed its worker, or took all of its memory"),
    ],
)
def test_image_that_kills_or_hangs_its_worker_fails_alone(fault, reason, tmp_path):
    images = make_collection(tmp_path / "images", images_per_class=2)
    save_image(images / "elm/001.png", np.zeros((9, 9), np.uint8))
    timeout = "1" if fault == "hang" else "60"
    command = [*COMMAND, "extract", images, tmp_path / "s", "-d", f"faulty.Mean:fault={fault}", "--timeout", timeout]
    limited_command = ["bash", "-c", 'ulimit -m 700000; exec "$@"', "bash", *command]  # Dask reads this limit
    result = subprocess.run(limited_command, capture_output=True, text=True, env=make_environment())
    assert f"elm/001.png: {reason}" in result.stderr
    assert (result.returncode, count_done_rows(tmp_path / "s", "mean")) == (3, 5)


def test_image_that_hangs_in_process_fails_alone(images, tmp_path, monkeypatch):
    def describe_slowly(self, picture):
        time.sleep(0 if picture.whole().grey().any() else 3)
        return describe(self, picture)

    describe = dgt.GLCM.describe
    monkeypatch.setattr(dgt.GLCM, "describe", describe_slowly)  # a worker process would not see this
    save_image(images / "elm/004.png", np.zeros((9, 9), np.uint8))
    extraction = dgt.extract(images, tmp_path / "s", "glcm", timeout=1)
    assert (extraction.computed, extraction.failures) == (23, {"elm/004.png": "timed out: it hung for over 1 s"})


def test_run_that_crashed_in_process_finishes_on_workers(images, tmp_path):
    code = (
        "import os, daskgraphtex as dgt\n"
        "dgt.GLCM.describe = lambda *_: os._exit(9)\n"  # only in the client's process
        "print(dgt.extract('images', 's', 'glcm').computed)"
    )
    results = [
        subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, env=make_environment()
        )
        for _ in range(2)
    ]
    assert [(result.returncode, result.stdout) for result in results] == [(9, ""), (0, "24\n")]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_promptly_and_leaves_no_process(signal_number, tmp_path):
    images, store = make_collection(tmp_path / "images", images_per_class=100, shape=(8, 8)), tmp_path / "s"
    process = start_cli("extract", images, store, "-d", "faulty.Mean:pause=0.2", "--workers", 2)
    done_count = wait_until(lambda: time.sleep(0.2) or count_done_rows(store, "mean"))
    assert "is being written by process" in run_cli("extract", images, store, exit_code=2).stderr
    children, signal_time = psutil.Process(process.pid).children(recursive=True), time.monotonic()
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)  # Ctrl-C reaches the group
    errors = process.communicate(timeout=60)[1]
    assert time.monotonic() - signal_time < 15
    assert (process.returncode, "Traceback" in errors) == (2, False), errors
    assert len(children) > 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=2)[1])
    assert done_count <= count_done_rows(store, "mean") < 300


def test_full_disk_stops_run_and_fails_no_image(images, tmp_path, monkeypatch, client):
    def put_metadata_only(path, *arguments, **keywords):
        if path.parent.name == "micrograph" and path.name != "zarr.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return put(path, *arguments, **keywords)

    put = _local._put
    monkeypatch.setattr(_local, "_put", put_metadata_only)
    with pytest.raises(dgt.Refused, match="No space left"):
        dgt.extract(images, tmp_path / "s", SMALL_SPEC)
    monkeypatch.undo()
    assert dgt.info(tmp_path / "s")["descriptors"]["micrograph"]["pending"] == 24
    assert dgt.extract(images, tmp_path / "s", SMALL_SPEC, client=client).computed == 24


def test_script_needs_no_main_guard_and_keeps_dask_defaults_for_its_next_cluster(images, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import dask, daskgraphtex as dgt\n"
        "print(dgt.extract('images', 's.zarr', workers=1).computed)\n"
        "assert dask.config.get('distributed.comm')\n"
    )
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, env=make_environment()
    )
    assert (result.stdout, result.stderr) == ("24\n", "")


def test_edited_custom_descriptor_never_returns_old_features(images, tmp_path, client):
    code = (
        "import daskgraphtex as dgt\nclass Custom(dgt.Descriptor):\n"
        "    def feature_names(self): return ['a.0']\n    def describe(self, picture): return [{}]\n"
    )
    arguments = ("extract", images, "s", "-d", "mine.Custom", "--scheduler", client.scheduler.address)
    (tmp_path / "mine.py").write_text(code.format(1))
    run_cli_process(*arguments, cwd=tmp_path)  # the workers cannot import it
    (tmp_path / "mine.py").write_text(code.format(22))
    assert "version=" in run_cli_process(*arguments, cwd=tmp_path, exit_code=2).stderr
    run_cli_process(*arguments, "--replace", cwd=tmp_path)
    assert (dgt.open_store(tmp_path / "s").custom == 22).all()
    with pytest.raises(dgt.Refused, match="If you trust it"):
        dgt.similar(tmp_path / "s", save_image(tmp_path / "query.png", make_texture(0)))
