"""Jobs on separately started services: a Dask scheduler with mutual TLS, and S3."""

import json
import subprocess
import sys
from contextlib import contextmanager

import dask
import psutil
import pytest
import yaml
from helpers import (
    ROOT,
    SMALL_SPEC,
    make_environment,
    make_texture,
    read_features_by_id,
    run_cli,
    save_image,
    wait_until,
)
lazy import s3fs
lazy from moto.server import ThreadedMotoServer

LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
SECRET_KEY = "not-a-real-secret"


@contextmanager
def run_dask(*arguments, cwd=None, **variables):
    command = [sys.executable, "-m", "dask", *map(str, arguments)]
    process = psutil.Popen(command, env=make_environment(**variables), cwd=cwd, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_job_runs_over_mutual_tls_and_client_without_certificate_is_refused(images, store, tmp_path):
    subprocess.run([ROOT / "deploy/make-certificates.sh", tmp_path / "tls"], check=True, capture_output=True)
    config_path, scheduler_file = tmp_path / "tls/dask.yaml", tmp_path / "scheduler.json"
    tls_config = dask.config.merge(dask.config.config, yaml.safe_load(config_path.read_text()))["distributed"]["comm"]
    (tmp_path / "job.toml").write_text(
        f'descriptors = "{SMALL_SPEC}"\n[collection]\nimages = "images"\n[cluster]\nscheduler = "scheduler.json"\n'
    )
    flags = ["--protocol", "tls", "--scheduler-file", scheduler_file, *LOOPBACK_FLAGS]
    with run_dask("scheduler", "--port", 0, *flags, DASK_CONFIG=str(config_path)):
        wait_until(scheduler_file.exists)
        with dask.config.set({"distributed.comm": tls_config}):
            assert "No worker joined" in run_cli("run", "job.toml", "--wait", 1, cwd=tmp_path, exit_code=2).stderr
            with run_dask("worker", "--nthreads", 2, "--no-nanny", *flags, cwd="/", DASK_CONFIG=str(config_path)):
                assert "micrograph" in run_cli("run", "job.toml", cwd=tmp_path).stdout
        address = json.loads(scheduler_file.read_text())["address"]
        with dask.config.set({"distributed.comm.tls.ca-file": str(tmp_path / "tls/authority.pem")}):
            for scheme in ("tls", "tcp"):
                arguments = ("evaluate", store, "--scheduler", address.replace("tls", scheme), "--wait", 0.5)
                assert "Cannot connect" in run_cli(*arguments, exit_code=2).stderr
    assert read_features_by_id(tmp_path / "job.zarr") == read_features_by_id(store)


@pytest.fixture
def s3(monkeypatch):
    """The file system of a mock S3 on loopback, which the environment points to."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": SECRET_KEY,
        "ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "EC2_METADATA_DISABLED": "true",
        "DEFAULT_REGION": "us-east-1",
        "MAX_ATTEMPTS": "1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield s3fs.S3FileSystem(use_listings_cache=False)
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.mark.slow
def test_job_runs_with_images_and_store_on_s3(images, store, tmp_path, s3):
    (tmp_path / "job.toml").write_text(
        f'store = "s3://bucket/s.zarr"\ndescriptors = "{SMALL_SPEC}"\n[collection]\nimages = "s3://bucket/images"\n'
    )
    s3.mkdir("bucket")
    s3.put(str(images), "bucket/images", recursive=True)
    first_run = run_cli("run", tmp_path / "job.toml", "--workers", 1)
    s3.put(str(save_image(tmp_path / "new.png", make_texture(70))), "bucket/images/oak/new.png")
    extract = ("extract", "s3://bucket/images", "s3://bucket/s.zarr", "-d")
    assert "24 kept, 1 computed" in run_cli(*extract, SMALL_SPEC).stderr
    run_cli(*extract, "micrograph:neurons=9+4", "--replace")
    run_cli(*extract, SMALL_SPEC, "--replace")
    run_cli("train", "s3://bucket/s.zarr", "s3://bucket/model", "--no-augment")
    run_cli("predict", "s3://bucket/model", "s3://bucket/images/ash", "-o", "s3://bucket/labels.csv")
    assert s3.cat("bucket/labels.csv").count(b".png,ash,") == 8
    assert run_cli("report", "s3://bucket/s.zarr", "-o", "s3://bucket/r.html").stdout == "s3://bucket/r.html\n"
    assert b"<html" in s3.cat("bucket/r.html")

    listing = s3.find("bucket/s.zarr", detail=True)
    glob_name = "bucket/[s]*.zarr"  # as a glob, it would match s.zarr
    run_cli("extract", "s3://bucket/images/ash", f"s3://{glob_name}", "-d", "micrograph:neurons=3")
    run_cli("extract", "s3://bucket/images/ash", f"s3://{glob_name}", "-d", SMALL_SPEC, "--replace")
    assert run_cli("verify", f"s3://{glob_name}").stdout == "No damage.\n"
    assert not s3.find(f"{glob_name}/staging/micrograph")
    assert s3.find("bucket/s.zarr", detail=True) == listing
    s3.get("bucket/s.zarr", str(tmp_path / "copy"), recursive=True)
    assert read_features_by_id(store).items() < read_features_by_id(tmp_path / "copy").items()

    lease = {"token": "x", "machine": ["node7", 0], "pid": 1, "since": "now", "expires": 1e12}
    s3.pipe("bucket/s.zarr/records/lock/0000000099.json", json.dumps(lease).encode())
    assert "node7" in run_cli(*extract, SMALL_SPEC, exit_code=2).stderr

    texts = [path.read_text() for path in (tmp_path / "s.html", *tmp_path.glob("copy/**/*.json"))]
    texts += [first_run.stderr, run_cli("info", f"s3://key:{SECRET_KEY}@bucket/s.zarr", exit_code=2).stderr]
    assert len(texts) > 3
    assert not any(SECRET_KEY in text for text in texts)


def test_deployed_workers_have_memory_limit_and_one_service_builds_image():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    assert [name for name, service in services.items() if "build" in service] == ["scheduler"]
    assert "--memory-limit" in services["worker"]["command"]
    job = yaml.safe_load((ROOT / "deploy/kubernetes.yaml").read_text())
    (worker,) = job["spec"]["cluster"]["spec"]["worker"]["spec"]["containers"]
    assert worker["args"][worker["args"].index("--memory-limit") + 1] == worker["resources"]["limits"]["memory"] + "B"
