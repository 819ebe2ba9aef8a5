"""`run` and the report lead with the most conservative valid score of the model that is saved."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_SPEC, make_texture, save_image, write_manifest

import daskgraphtex as dgt

pytestmark = pytest.mark.slow


def read_headline(report):
    """Return the text of the report's first score."""
    return re.search(r"<dt>(?:Accuracy|R² of)[^<]*</dt><dd>([^<]*)", report.read_text())[1]


def format_score(evaluation):
    return f"{evaluation.accuracy:.1%}" if evaluation.classes else f"{evaluation.r2:.3f}"


def run_job(directory, evaluation=""):
    settings = f'descriptors = "{SMALL_SPEC}"\nthumbnails = false\nmodel = "m.npz"\ncollection.images = "list.csv"'
    (directory / "job.toml").write_text(f"{settings}\n[[evaluations]]\n{evaluation}")
    return dgt.run(directory / "job.toml")


def write_patients(directory):
    """Write 8 patients with a texture each and random targets. The split has every patient on both sides."""
    patients, indices = np.divmod(np.arange(40), 5)
    return write_manifest(
        directory / "list.csv",
        path=[save_image(directory / f"{row}.png", make_texture(row, patient)) for row, patient in enumerate(patients)],
        label=np.array(["a", "b"])[patients % 2],
        mass=patients % 2 + patients / 100,
        group=patients,
        split=np.where(indices < 4, "train", "test"),
    )


@pytest.mark.parametrize(("target", "classifier"), [("label", "auto"), ("mass", "knn")])
def test_run_holds_out_patients_that_the_split_shares(target, classifier, tmp_path):
    write_patients(tmp_path)
    outcome = run_job(tmp_path, f'target = "{target}"\nclassifier = "{classifier}"')
    grouped, published = outcome.evaluations
    assert [evaluation.protocol.partition(":")[0] for evaluation in outcome.evaluations] == ["kfold", "fixed"]
    assert grouped.score < published.score - 0.2
    assert outcome.headline is grouped
    assert format_score(grouped) in outcome.lines()[0]
    assert format_score(grouped) == format_score(dgt.load_model(outcome.model_file)) == read_headline(outcome.report)
    assert read_headline(dgt.write_report(outcome.store, tmp_path / "later.html", thumbnails=False)) == format_score(
        grouped
    )


@pytest.mark.parametrize(("target", "classifier"), [("label", "lda"), ("mass", "knn")])
def test_report_leads_with_lowest_valid_evaluation(target, classifier, tmp_path):
    store, report = tmp_path / "store.zarr", tmp_path / "report.html"
    dgt.extract(write_patients(tmp_path), store, SMALL_SPEC)

    def evaluate(protocol, **options):
        return dgt.evaluate(store, None, classifier, protocol, target=target, **options)[-1]

    leaky = evaluate("fixed")
    assert read_headline(dgt.write_report(store, report, thumbnails=False)) == format_score(leaky)
    assert "too high for new specimens" in report.read_text()
    evaluate("loo")
    subset = evaluate("kfold", where="group in ('0', '1', '2', '3')")
    valid = [evaluate(protocol) for protocol in ("leave-group-out", "holdout:repeats=3", "kfold:folds=4")]
    evaluate("kfold:folds=4", alter="noise:sigma=60")
    expected = min(valid, key=lambda evaluation: evaluation.score)
    assert len({format_score(evaluation) for evaluation in (leaky, subset, expected)}) == 3
    assert read_headline(dgt.write_report(store, report, thumbnails=False)) == format_score(expected)
    assert "too high for new specimens" not in report.read_text()


def write_similar_textures(directory, **columns):
    """Write 48 small images of two similar classes, on which augmentation changes some predictions."""
    kinds = np.arange(48) % 2
    paths = [
        save_image(directory / f"{row}.png", make_texture(row, 4 + kind, (14, 14))) for row, kind in enumerate(kinds)
    ]
    mass = (kinds + np.random.default_rng(0).normal(size=48) / 4).clip(0, 1)
    return write_manifest(directory / "list.csv", path=paths, label=np.array(["a", "b"])[kinds], mass=mass, **columns)


def test_score_on_test_split_is_that_of_saved_model(tmp_path):
    write_similar_textures(tmp_path, split=["train"] * 32 + ["test"] * 16)
    outcome = run_job(tmp_path, 'target = "mass"\nclassifier = "ridge"')
    (evaluation,), model = outcome.evaluations, dgt.load_model(outcome.model_file)
    predictions = model.predict(outcome.store).set_index("image").value[evaluation.predictions.image]
    assert (evaluation.augmentations, bool(model.alterations), model.r2) == (model.alterations, True, evaluation.r2)
    np.testing.assert_allclose(evaluation.predictions.predicted, predictions, atol=1e-5)
    assert format_score(evaluation) in outcome.lines()[0]


def test_cross_validation_includes_augmentation(tmp_path):
    write_similar_textures(tmp_path)
    outcome = run_job(tmp_path, 'target = "mass"\nclassifier = "ridge:alpha=0.1"')
    (evaluation,) = outcome.evaluations
    (unaugmented,) = dgt.evaluate(outcome.store, None, "ridge:alpha=0.1", evaluation.protocol, target="mass")
    trained = dgt.train(outcome.store, None, None, "ridge:alpha=0.1", target="mass")
    assert outcome.model.r2 == evaluation.r2 == pytest.approx(trained.r2)
    assert abs(evaluation.r2 - unaugmented.r2) > 0.01
    assert sorted(dgt.compare(outcome.store).methods.classifier) == ["ridge:alpha=0.1", "ridge:alpha=0.1 (saved model)"]


def test_leaky_protocol_of_job_is_evaluated_but_does_not_lead(tmp_path):
    manifest = write_patients(tmp_path)
    pd.read_csv(manifest).drop(columns="split").to_csv(manifest, index=False)
    outcome = run_job(tmp_path, 'classifier = "lda"\nprotocol = "loo"')
    assert (outcome.evaluations[0].protocol, outcome.headline.protocol.partition(":")[0]) == ("loo", "kfold")
    assert outcome.model.accuracy == outcome.headline.accuracy < outcome.evaluations[0].accuracy - 0.2
    assert read_headline(outcome.report) == format_score(outcome.headline)
