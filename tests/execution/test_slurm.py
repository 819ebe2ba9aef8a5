"""Slurm jobs are replaced before their walltime, cancelled at the end, and explained when they fail."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_collection, make_environment, read_features_by_id, run_cli

import daskgraphtex as dgt
from daskgraphtex.config.options import ClusterOptions
from daskgraphtex.execution import slurm
from daskgraphtex.execution.session import open_session
from daskgraphtex.execution.slurm import SlurmJobManager, parse_walltime, start_slurm_cluster
from daskgraphtex.execution.snapshot import ClusterSnapshot, WorkerSnapshot

SLURM_SPEC = "cores=1,memory=1GB,interface=lo"
SLEEP_SCRIPT = "#SBATCH -e log\n#SBATCH -t 00:01:00\nsleep 60"


@pytest.fixture
def mock_slurm(tmp_path, monkeypatch):
    """Mock Slurm commands on the PATH, and a working directory with a space in its name."""
    (state_directory := tmp_path / "slurm").mkdir()
    script = Path(__file__).with_name("mock_slurm.py")
    for name in ("sbatch", "squeue", "scancel"):
        (state_directory / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" {name} "$@"')
        (state_directory / name).chmod(0o755)
    monkeypatch.setenv("MOCK_SLURM", str(state_directory))
    monkeypatch.setenv("PATH", f"{state_directory}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", make_environment()["PYTHONPATH"])
    (tmp_path / "my work").mkdir()
    monkeypatch.chdir(tmp_path / "my work")


def list_jobs(*options):
    return sorted(subprocess.check_output(["squeue", *options], text=True).split())


@pytest.mark.slow
def test_run_outlasts_its_jobs_and_leaves_none(mock_slurm, tmp_path, client):
    images = make_collection(tmp_path / "images", images_per_class=24)
    result = run_cli(
        "extract", images, "s", "-d", "faulty.Mean:pause=0.25", "--slurm", f"{SLURM_SPEC},walltime=00:00:18"
    )
    assert "72 computed, 0 failed" in result.stderr
    assert len(list(tmp_path.glob("slurm/*.pid"))) > 1
    assert any("worker-lifetime-reached" in log.read_text() for log in tmp_path.glob("my work/dask-logs/*.err"))
    assert not list_jobs()
    dgt.extract(images, "local", "faulty.Mean", client=client)
    assert read_features_by_id("s", "mean") == read_features_by_id("local", "mean")


@pytest.mark.slow
def test_job_requests_its_gpus(mock_slurm):
    with start_slurm_cluster(f"{SLURM_SPEC},gpus=a100:2,prologue=exit", 0) as (_, manager):
        assert "#SBATCH --gres=gpu:a100:2\n" in manager.script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (f"{SLURM_SPEC},queue=nope", "invalid partition specified: nope"),
        (f"{SLURM_SPEC},prologue=module load nothing || exit", "end before their workers join.*module"),
        (f"{SLURM_SPEC},walltime=1h", "should look like 01:30:00"),
        ("cores=16,memory=2GB", "of its cores needs"),
    ],
)
def test_failing_job_is_refused_with_its_reason(spec, reason, mock_slurm, monkeypatch, capfd):
    monkeypatch.setattr(slurm, "QUEUE_POLL_INTERVAL", 0.2)
    with pytest.raises(dgt.Refused, match=reason), open_session(ClusterOptions(slurm=spec)) as session:
        session.wait_for_workers()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_idle_jobs_are_cancelled_and_resubmitted_for_new_tasks(mock_slurm, monkeypatch):
    def make_snapshot(unassigned_count, **assigned_counts):
        workers = [WorkerSnapshot("", name, "running", 1, 0, 0, 0, count, 0) for name, count in assigned_counts.items()]
        return ClusterSnapshot(workers, unassigned_count)

    manager = SlurmJobManager(SLEEP_SCRIPT, 3, math.inf, "")
    monkeypatch.setattr(slurm, "IDLE_TIMEOUT", 0)
    try:
        manager.submit_jobs(3)
        manager.reconcile_jobs(make_snapshot(0, job0=0, job1=1))
        assert list_jobs() == ["2"]
        manager.reconcile_jobs(make_snapshot(9, job1=1))
        assert list_jobs() == ["2", "4", "5"]
    finally:
        manager.close()


@pytest.mark.slow
@pytest.mark.parametrize("directives", [["--clusters=a,b"], ["-M a,b", "--parsable"]])
def test_jobs_are_polled_and_cancelled_on_cluster_that_accepted_them(directives, mock_slurm, monkeypatch):
    Path("unrelated.sh").write_text(SLEEP_SCRIPT)
    subprocess.run(["sbatch", "unrelated.sh"], check=True)
    monkeypatch.setattr(slurm, "QUEUE_POLL_INTERVAL", 0)
    settings = {"cores": 1, "memory": "1GB", "interface": "lo", "jobs": 3, "prologue": ["exec sleep 60"]}
    try:
        with start_slurm_cluster(settings | {"directives": directives}, 0) as (_, manager):
            manager.reconcile_jobs(ClusterSnapshot([], 9))
            assert [list_jobs(f"--clusters={name}") for name in "ab"] == [["1", "2"], ["1"]]
            subprocess.run(["scancel", "--clusters=b", "1"], check=True)
            manager.reconcile_jobs(ClusterSnapshot([], 9))
            assert [list_jobs(f"--clusters={name}") for name in "ab"] == [["1", "2"], ["2"]]
        assert list_jobs("--clusters=a") == list_jobs("--clusters=b") == []
        assert list_jobs() == ["1"]
    finally:
        subprocess.run(["scancel", "1"], check=True)


def test_walltime_is_parsed_as_slurm_does():
    expected = {"90": 5400, "2:30": 150, "1:02:03": 3723, "1-2": 93600, "1-0:30": 88200, "0": math.inf}
    assert {text: parse_walltime(text) for text in expected} == expected
