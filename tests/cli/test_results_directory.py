"""`run` replaces only its own unedited outputs, and special characters in paths survive in its job file."""

import hashlib
import shutil
from dataclasses import replace

import pytest
from helpers import RELEASE_DIRECTORY, SPECIAL_NAME, make_collection, make_texture, save_image, snapshot_directory

import daskgraphtex as dgt

pytestmark = pytest.mark.slow

SIGNATURE = "# Written by daskgraphtex run, which leaves this file alone once it is edited. Checksum: {}\n"


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The images have a name that TOML and shells treat specially."""
    directory = tmp_path_factory.mktemp("run")
    dgt.run(make_collection(directory / SPECIAL_NAME, "xy", images_per_class=3), output=directory / "results")
    return directory


@pytest.fixture
def results(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy") / "results"


def assert_run_is_refused(results, name):
    snapshot = snapshot_directory(results)
    with pytest.raises(dgt.Refused, match=f"{name} was not written by run"):
        dgt.run(results.parent / SPECIAL_NAME, output=results)
    assert snapshot_directory(results) == snapshot


def test_run_keeps_model_written_by_train(results):
    dgt.train(results / "features.zarr", results / "model.npz", augment=False)
    assert_run_is_refused(results, "model.npz")
    with pytest.raises(dgt.Refused, match="was not written by run"):
        dgt.run(results / "job.toml")
    (results / "job.toml").unlink()
    assert_run_is_refused(results, "model.npz")


def test_run_distinguishes_its_released_model_from_trained_one(tmp_path):
    """Version 0.2.0 recorded no checksums, and gave its model the protocol and score of the stored evaluation."""
    results = tmp_path / "results"
    store = shutil.copytree(RELEASE_DIRECTORY / "store.zarr", results / "features.zarr")
    text = 'store = "features.zarr"\n'
    (results / "job.toml").write_text(SIGNATURE.format(hashlib.sha256(text.encode()).hexdigest()[:8]) + text)
    shutil.copy(RELEASE_DIRECTORY / "models/auto.npz", results / "model.npz")
    assert_run_is_refused(results, "model.npz")
    evaluation = dgt.results(store).set_index("classifier").loc["auto"]
    model = dgt.load_model(results / "model.npz")
    replace(model, protocol=evaluation["protocol"], accuracy=evaluation["accuracy"]).save(results / "model.npz")
    assert dgt.run(RELEASE_DIRECTORY / "images", output=results, dry_run=True).extraction.rows == 24


def test_run_keeps_edited_report(results):
    with open(results / "report.html", "a") as file:
        file.write("<p>Checked on Monday")
    assert_run_is_refused(results, "report.html")


def test_run_replaces_its_own_outputs_after_move_and_job_file(results):
    for seed, job in enumerate([results.parent / SPECIAL_NAME, results / "job.toml"], 10):
        save_image(results.parent / SPECIAL_NAME / f"x/{seed}.png", make_texture(seed))
        previous_model = (results / "model.npz").read_bytes()
        outcome = dgt.run(job, output=None if job.is_file() else results)
        assert outcome.extraction.computed == 1
        assert (results / "model.npz").read_bytes() != previous_model
    assert dgt.run(results.parent / SPECIAL_NAME, output=results, dry_run=True).extraction.rows == 8


def test_manifest_to_label_works_under_special_directory_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = tmp_path / SPECIAL_NAME / SPECIAL_NAME.replace("\n", "")
    for seed in range(4):
        save_image(images / f"IMG_{seed}.png", make_texture(seed))
    outcome = dgt.run(images)
    assert dgt.run(outcome.to_label, dry_run=True).extraction.rows == 4
    assert dgt.run(images, dry_run=True).extraction.rows == 4
