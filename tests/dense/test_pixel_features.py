"""The stages that only larger training sets get: pooled hidden units, and the perceptron for single pixels."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import jaccard_score

import daskgraphtex as dgt
from daskgraphtex.dense import training

pytestmark = pytest.mark.slow


def make_lines(seed, shape):
    """Return a noisy image of curved lines that are 2 pixels wide, and its classes."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 7)
    truth = 1 + (np.abs(field) < np.hypot(*np.gradient(field))).astype(np.uint8)
    return (80 + 30 * truth + rng.normal(0, 12, shape)).astype(np.uint8), truth


@pytest.fixture(scope="module")
def line_model():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(training, "cross_validate", lambda *_: ("", None))
        monkeypatch.setattr(training, "MIN_SAMPLES", 4000)
        monkeypatch.setattr(training, "LARGE_MODEL_SAMPLES", 4000)
        monkeypatch.setattr(training, "SAMPLES_PER_STEP", 16)
        return dgt.train_map(*make_lines(0, (256, 288)))


def test_full_labels_resolve_lines_thinner_than_a_cell(line_model):
    image, truth = make_lines(1, (160, 160))
    cell_model = replace(line_model, segmenter=replace(line_model.segmenter, pixel_stage=None))
    iou, cell_iou = (
        jaccard_score(truth.ravel() == 2, model.map(image).values.ravel() == 2) for model in (line_model, cell_model)
    )
    assert iou > max(0.7, cell_iou + 0.1)


def test_saved_model_gives_the_same_map_in_any_chunks(line_model, tmp_path):
    image = make_lines(2, (70, 1400))[0].astype(np.float32) / 255
    image[20:33, 440:455] = np.nan
    assert line_model.segmenter.pools_units
    line_model.save(tmp_path / "model")
    lazy_map = dgt.load_model(tmp_path / "model").map(da.from_array(image, 100), confidence=True)
    assert lazy_map.data.npartitions > 1
    assert lazy_map.compute(scheduler="sync").identical(line_model.map(image, confidence=True))
