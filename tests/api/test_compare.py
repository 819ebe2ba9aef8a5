"""A job over several collections gives a paper's tables, paired tests and figures."""

import numpy as np
import pytest
from helpers import make_collection, run_cli
from scipy import stats

import daskgraphtex as dgt

pytestmark = pytest.mark.slow

JOB = """
descriptors = ["glcm", "lbp:points=4"]
thumbnails = false
collections = [{images = "easy"}, {images = "hard", name = "hard_1", protocol = "holdout:repeats=6"}]
evaluations = [{protocol = "kfold:folds=3"}]
"""


def test_job_over_two_collections_gives_ranks_and_paired_tests(tmp_path):
    make_collection(tmp_path / "easy", images_per_class=6)
    make_collection(tmp_path / "hard", "abcdef", images_per_class=6, shape=(9, 9))
    (tmp_path / "paper.toml").write_text(JOB)
    outcome = dgt.run(tmp_path / "paper.toml")
    assert (outcome.extraction.computed, list(outcome.collections)) == (54, ["easy", "hard_1"])
    stores = [collection.store for collection in outcome.collections.values()]
    hard_evaluations = outcome.collections["hard_1"].evaluations

    comparison = dgt.compare(stores)
    accuracies = np.reshape([evaluation.accuracy for evaluation in outcome.evaluations], (2, 2))
    assert comparison.methods.mean_rank.tolist() == stats.rankdata(-accuracies, axis=1).mean(axis=0).tolist()
    assert comparison.methods.width.tolist() == [32, 16]
    assert (comparison.methods.milliseconds > 0).all()
    differences = np.subtract(*(evaluation.split_accuracies for evaluation in hard_evaluations))
    t_statistic = abs(differences.mean()) / np.sqrt(differences.var(ddof=1) * (1 / 6 + 1))
    assert comparison.tests.p.iloc[-1] == pytest.approx(2 * stats.t.sf(t_statistic, 5))

    best = max(hard_evaluations, key=lambda evaluation: evaluation.accuracy)
    latex = run_cli("results", *stores, "--compare", "--tests", "--format", "latex").stdout
    for expected in (rf"\textbf{{{100 * best.accuracy:.2f} $\pm$ {100 * best.spread:.2f}}}", r"hard\_1", "corrected t"):
        assert expected in latex
    (tmp_path / "hard").rename(tmp_path / "moved")
    assert dgt.compare(stores[1]).methods.milliseconds.isna().tolist() == [True, True]


@pytest.mark.parametrize(("extension", "signature"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_figures_are_saved_and_replace_only_earlier_figures(extension, signature, store, tmp_path):
    dgt.evaluate(store)
    options = {"thumbnails": False, "figures": tmp_path / "figures", "figure_format": extension}
    dgt.write_report(store, tmp_path / "r.html", **options)
    files = {file.stem: file for file in (tmp_path / "figures").iterdir()}
    curves = {"roc", "precision-recall", "calibration"}
    assert set(files) == {"accuracy-loo", "confusion-micrograph-lda-loo", "map", *curves}
    assert all(file.read_bytes().startswith(signature) for file in files.values())
    files["map"].write_text("user data")
    with pytest.raises(dgt.Refused, match=rf"map\.{extension} exists"):
        dgt.write_report(store, tmp_path / "r.html", **options)
