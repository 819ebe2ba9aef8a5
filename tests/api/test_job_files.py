"""Job files are validated before any work, and the shipped ones and the demo run."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, make_texture, read_features_by_id, run_cli, save_image

import daskgraphtex as dgt
from daskgraphtex.api.job_file import JobFile, format_toml, parse_toml


@pytest.mark.slow
def test_demo_runs_and_is_not_trivial(tmp_path):
    result, store = run_cli("demo", cwd=tmp_path), tmp_path / "daskgraphtex-demo/demo.zarr"
    assert "report.html" in result.stderr
    (evaluation,) = dgt.results(store).itertuples()
    assert (evaluation.features, evaluation.classifier, evaluation.protocol) == ("micrograph", "lda", "loo")
    assert 0.7 < evaluation.accuracy < 0.99
    assert f"{100 * evaluation.accuracy:.2f}" in result.stdout
    assert dgt.info(store)["last_run"]["computed"] == 588
    assert "3 of 3 defective images detected" in result.stderr


@pytest.mark.slow
def test_help_loads_no_heavy_library():
    code = "import sys, daskgraphtex.cli.commands; print({'numpy', 'dask', 'pandas'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert "--group-pattern" in run_cli("extract", "--help").stdout


def test_dry_run_describes_the_collection_and_writes_nothing(images, tmp_path):
    (images / "notes.txt").touch()
    messages = run_cli("extract", images, tmp_path / "s", "--dry-run").stderr
    assert "24 images, 3 classes and no groups" in messages
    assert "1 .txt" in messages
    assert not (tmp_path / "s").exists()


@pytest.mark.slow
def test_job_saved_on_windows_runs_from_any_directory(images, store, tmp_path):
    text = (
        "store = 'out\\s.zarr'\n[collection]\nimages = '..\\images'\n"
        "[[descriptors]]\nkind = 'micrograph'\nneurons = [4, 9]\n"
        "[[evaluations]]\nclassifier = { kind = 'svm', C = 10 }\nprotocol = 'holdout:repeats=2'\n"
    )
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (evaluation,) = dgt.run(tmp_path / "jobs/a.toml").evaluations
    assert (evaluation.classifier, evaluation.protocol) == ("svm:C=10", "holdout:repeats=2")
    assert read_features_by_id(tmp_path / "jobs/out/s.zarr") == read_features_by_id(store)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stor = 'a'", 'unknown key "stor"'),
        ("[collection]\nimages = 'images'\ntile = '4x4'", r'\[collection\]: "tile" \(did you mean "tiles"'),
        ("[collection]\nimages = 'images'\ntiles = 4", '"tiles" should look like 4x4'),
        ('[collection]\nimages = "images\\train"', "single quotes"),
        ('[collection]\nimages = "C:\\Users"', "line 2.*single quotes"),
        ("[collection]", '"images" is missing'),
        ("collection.images = 'images'\n[cluster]\nworkers = 0", '"workers"'),
        ("collection.images = 'images'\n[[evaluations]]\nfeatures = 'micrograph/Q5'", 'unknown block "Q5"'),
        ("collection.images = 'images'\n[[evaluations]]\nprotocol = 'holdout:train=50'", '"train" should be less'),
    ],
)
def test_invalid_job_is_refused_by_key_before_any_work(text, message, images, tmp_path):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(dgt.Refused, match=f"job.toml: .*{message}"):
        dgt.run(tmp_path / "job.toml")
    assert not (tmp_path / "job.zarr").exists()


def test_formatted_job_keeps_its_values_and_accepts_more_evaluations(tmp_path):
    name = 'a "b"\x7f\udce9'  # the last character stands for a byte that is not UTF-8
    (tmp_path / name).mkdir()
    descriptors = ["glcm", {"kind": "backbone", "weights": "/a,b.pt"}]
    content = {"descriptors": descriptors, "collection": {"images": name}, "evaluations": [{"classifier": "auto"}]}
    parsed = parse_toml(f"{format_toml(content)}[[evaluations]]\ntarget = 'mass'".encode())
    assert (parsed["descriptors"], parsed["evaluations"]) == (descriptors, [{"classifier": "auto"}, {"target": "mass"}])
    job_file = JobFile(parsed, tmp_path / "job.toml", {})
    assert job_file.resolve_path("images", parsed["collection"]["images"]) == (tmp_path / name).as_posix()


@pytest.mark.parametrize("job", sorted((ROOT / "jobs").glob("*.toml")), ids=lambda path: path.stem)
def test_every_shipped_job_is_valid(job, tmp_path):
    save_image(tmp_path / "images/1/c01_001_w01.png", make_texture(0))
    assert dgt.run(job, tmp_path / "images", tmp_path / "s", dry_run=True).extraction.rows in (1, 16)


@pytest.mark.parametrize(("job", "row_count"), [("mbt", 48), ("usptex", 36), ("umd", 6)])
@pytest.mark.slow
def test_jobs_of_unavailable_data_sets_run_on_their_layouts(job, row_count, tmp_path, client):
    for kind, index in np.ndindex(3, {"mbt": 1, "usptex": 12, "umd": 2}[job]):
        name = {"mbt": f"Dz{kind}.tif", "usptex": f"c00{kind}_{index:03d}.png", "umd": f"{kind}/{index}.png"}[job]
        save_image(
            tmp_path / "images" / name, make_texture(index, 4 * kind, (640, 640) if job == "mbt" else (128, 128), True)
        )
    (tmp_path / "images/Thumbs.db").touch()
    first = dgt.run(ROOT / f"jobs/{job}.toml", tmp_path / "images", tmp_path / "s", client=client).evaluations[0]
    assert (first.rows, len(first.classes)) == (row_count, 3)
    assert first.accuracy > 0.8
