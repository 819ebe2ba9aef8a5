"""The opening of a report, the report of `score`, decisions in job files, and comparisons of predicted numbers."""

import html
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_SPEC, make_texture, run_cli, save_image, write_manifest
from scipy import stats
from synthetic_features import make_specimens

import daskgraphtex as dgt

pytestmark = pytest.mark.slow
JOB = f'descriptors = "{SMALL_SPEC}"\ncollection.images = "train.csv"\n'
DECISION_STEP = '[[evaluations]]\nclassifier = "lda:weigh=false"\nby = "patient"\npositive = "ill"\nsensitivity = 0.9'


def read_sentences(path):
    overview = re.search(r'<div class="overview">(.*?)</div>', path.read_text())[1]
    return [html.unescape(sentence) for sentence in re.findall("<p>(.*?)</p>", overview)]


def write_patients(directory, name, patients):
    """Write two images for each of `patients`. Every fifth is ill, with a coarser texture and a larger `grain`."""
    patients = np.repeat(patients, 2)
    is_ill = patients % 5 == 0
    paths = [
        f"{name}/{'ill' if ill else 'well'}/p{patient}/{row % 2}.png"
        for row, (patient, ill) in enumerate(zip(patients, is_ill, strict=True))
    ]
    for row, path in enumerate(paths):
        save_image(directory / path, make_texture(2 * patients[row] + row % 2, 4 * is_ill[row], (20, 20)))
    columns = {"label": np.where(is_ill, "ill", "well"), "patient": patients, "grain": 1.0 + 2 * is_ill}
    return write_manifest(directory / f"{name}.csv", path=paths, **columns)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overview")
    write_patients(directory, "train", range(20))
    write_patients(directory, "new", range(19, 36))  # patient 19 was in training
    return directory


@pytest.fixture(scope="module")
def outcome(directory):
    (directory / "job.toml").write_text(f'model = "m.npz"\n{JOB}{DECISION_STEP}')
    return dgt.run(directory / "job.toml")


@pytest.fixture(scope="module")
def regressor(outcome, directory):
    return dgt.train(outcome.store, directory / "grain.npz", target="grain", augment=False)


def test_job_saves_a_threshold_and_prints_auc_and_rare_classes(outcome):
    model, lines = dgt.load_model(outcome.model_file), dict(line.split(":", 1) for line in outcome.lines())
    assert (model.by, model.positive, outcome.headline.rows) == ("patient", "ill", 20)
    assert f"at a threshold of {model.specimen_threshold:.3g}" in lines["Positive"]
    assert lines["AUC"].strip().startswith(f"{model.auc:.3f}")
    assert f"{model.sensitivity:.0%} for ill (4 tested)" in lines["Rare"]


def test_report_opens_with_sentences_curves_and_specimens(outcome):
    score, baseline, caveat = read_sentences(outcome.report)
    assert score.startswith("On 20 specimens that it was not trained on, with one answer for each patient")
    assert f"finds {outcome.headline.sensitivity:.1%} of those that are “ill”" in score
    assert baseline.startswith("Always answering “well” is right 80.0% of the time")
    assert "rare class" in caveat
    page, commands = outcome.report.read_text().replace("<wbr>", "").split("<pre>")
    assert re.findall(r'alt="([\w-]+) curve"', page) == ["ROC", "Precision-recall", "Calibration"]
    tiles = re.findall(r'<div class="deciding">(.*?)</div>', page, re.DOTALL)
    patients = [re.findall(r'title="train/\w+/(p\d+)/', cell) for cell in tiles]
    assert sorted(patients) == sorted([f"p{patient}"] * 2 for patient in range(20))
    assert "weigh=false" not in page
    assert "lda:weigh=false --by patient --positive ill --sensitivity=0.9" in commands


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (JOB + DECISION_STEP, "sets the threshold of the saved model"),
        (JOB + "[[evaluations]]\nspecificity = 95", "above 0 and below 1"),
        (JOB + '[[evaluations]]\nby = "patiemt"', 'did you mean "patient"'),
        (JOB + '[[evaluations]]\npositive = "il"', 'did you mean "ill"'),
    ],
)
def test_wrong_decision_keys_are_refused_before_extraction(job, message, directory):
    (directory / "wrong.toml").write_text(job)
    with pytest.raises(dgt.Refused, match=message):
        dgt.run(directory / "wrong.toml")
    assert not (directory / "wrong.zarr").exists()


def test_score_report_lists_unknown_classes_and_excluded_images(outcome, directory, tmp_path):
    images, report = shutil.copytree(directory / "new", tmp_path / "new"), tmp_path / "test.html"
    save_image(images / "<u>odd/p99/0.png", np.tile(np.uint8([0, 250]), (20, 10)))
    arguments = "--by", "group", "--report", report, "--json"
    summary = json.loads(run_cli("score", outcome.model_file, images, *arguments).stdout)
    score, _, caveat = read_sentences(report)
    assert score.startswith("On 17 specimens that it was not trained on")
    assert f"is right {summary['accuracy']:.1%} of the time" in score
    assert "no class for “<u>odd”" in caveat
    page = report.read_text()
    assert f"{summary['unfamiliar']} of 33 images" in page
    assert re.findall(r'title="(well/p19/.\.png)"', page.partition("Used in training: 2 images")[2]) == [
        "well/p19/0.png",
        "well/p19/1.png",
    ]
    assert page.count("data:image/jpeg") == 33
    assert "<u>" not in page


def test_score_report_of_a_store_has_thumbnails_and_spares_other_files(regressor, directory, tmp_path):
    dgt.extract(directory / "new.csv", tmp_path / "new.zarr", SMALL_SPEC)
    evaluation = dgt.score(regressor, tmp_path / "new.zarr", report=tmp_path / "test.html")
    assert f"predicts grain with an average error of {evaluation.mae:.3g}" in read_sentences(tmp_path / "test.html")[0]
    assert "data:image/jpeg" in (tmp_path / "test.html").read_text()
    with pytest.raises(dgt.Refused, match="a report of score"):
        dgt.score(regressor, tmp_path / "new.zarr", report=directory / "job.html")


def test_meaningless_labels_do_not_beat_the_baseline(tmp_path):
    model = dgt.train(make_specimens(0, 40, 3, 0))
    dgt.score(model, make_specimens(1, 40, 3, 0), report=tmp_path / "test.html")
    _, baseline, caveat = read_sentences(tmp_path / "test.html")
    assert "clearly beats" not in baseline
    assert "no evidence that the model is useful" in caveat


@pytest.mark.parametrize(
    ("options", "expected"), [({}, "has no labels"), ({"label": "good"}, "only one class, “good”")]
)
def test_collection_without_two_classes_claims_no_score(options, expected, directory, tmp_path):
    images = pd.DataFrame({"path": sorted(map(str, directory.glob("train/ill/p0/*"))), **options})
    dgt.extract(images, tmp_path / "store.zarr", SMALL_SPEC)
    sentences = read_sentences(dgt.write_report(tmp_path / "store.zarr", tmp_path / "report.html", thumbnails=False))
    assert len(sentences) == 3
    assert expected in sentences[0]


def test_predicted_numbers_are_compared_over_specimens(regressor, directory, tmp_path):
    rows = regressor.predict(directory / "new")
    specimens = rows.value.groupby(rows.image.str.rpartition("/")[0]).mean()
    ill = specimens[specimens.index.str.startswith("ill")]
    comparison = dgt.compare_predictions(regressor, directory / "new", "state")
    means = comparison.means.set_index("treatment")
    assert means.specimens.to_dict() == {"ill": 4, "well": 13}
    assert means.loc["ill", ["low", "high"]].tolist() == pytest.approx(stats.ttest_1samp(ill, 0).confidence_interval())
    assert comparison.differences.is_different.item()

    table = pd.read_csv(directory / "new.csv").rename(columns={"label": "state", "patient": "bar"})
    table.to_csv(directory / "bars.csv", index=False)
    arguments = "--by", "state", "--group-column", "bar", "--report", tmp_path / "states.html", "--json"
    result = run_cli("predict", "grain.npz", "bars.csv", *arguments, cwd=directory)
    assert [answer["state"] for answer in json.loads(result.stdout)] == ["well", "ill"]
    (finding,) = comparison.describe_differences(as_percent=False)
    assert finding in result.stderr
    assert finding in (tmp_path / "states.html").read_text()


def test_subdirectories_are_the_column_of_a_classifier(outcome, directory):
    table = outcome.model.predict(directory / "new/well", by="patient")
    assert (set(table.patient), set(table.rows)) == ({f"p{index}" for index in range(19, 36) if index % 5}, {2})
    assert len(outcome.model.predict(directory / "new", by="patient")) == 17
    with pytest.raises(dgt.Refused, match="unknown column"):
        outcome.model.predict(directory / "new.csv", by="site")
