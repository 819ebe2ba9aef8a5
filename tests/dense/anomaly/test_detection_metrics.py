"""AUROC and AUPRO, against their definitions and on labels that mean nothing."""

import json
import math

import numpy as np
import pytest
from reference import detection as reference
from scipy.ndimage import gaussian_filter

from daskgraphtex.dense.anomaly.metrics import ScoreHistograms, compute_image_auroc, compute_region_weights


def make_examples(signal, shape=(3, 24, 24)):
    """Return heat maps, and truths with regions of many sizes. The first image is good."""
    rng = np.random.default_rng(0)
    truths = gaussian_filter(rng.normal(size=shape), (0, 1, 1)) > 0.3
    truths[0] = False
    return np.exp(rng.normal(size=shape) + signal * truths), truths


def sum_histograms(heat_maps, truths):
    weights = [compute_region_weights(truth) if truth.any() else None for truth in truths]
    return sum(map(ScoreHistograms.from_heat_map, heat_maps, weights, strict=True), ScoreHistograms())


def test_image_auroc_counts_ties_as_half():
    rng = np.random.default_rng(0)
    is_defective = rng.random(60) < 0.3
    scores = rng.integers(4, size=60) + is_defective
    assert compute_image_auroc(scores, is_defective) == pytest.approx(reference.compute_auroc(scores, is_defective))


def test_pixel_metrics_match_their_definitions():
    heat_maps, truths = make_examples(signal=1.5)
    histograms = sum_histograms(heat_maps, truths)
    assert histograms.pixel_auroc == pytest.approx(reference.compute_auroc(heat_maps, truths), abs=1e-3)
    assert histograms.aupro == pytest.approx(reference.compute_aupro(heat_maps, truths), abs=3e-3)


def test_meaningless_labels_score_at_chance():
    heat_maps, truths = make_examples(signal=0, shape=(400, 24, 24))
    histograms = sum_histograms(heat_maps, truths)
    assert histograms.pixel_auroc == pytest.approx(0.5, abs=0.01)
    assert histograms.aupro == pytest.approx(0.15, abs=0.02)
    assert compute_image_auroc(heat_maps.max(axis=(1, 2)), np.arange(400) % 2) == pytest.approx(0.5, abs=0.06)


def test_histograms_of_chunks_survive_json_and_add_up_without_masked_pixels():
    (_, heat_map, _), (_, truth, _) = make_examples(signal=1)
    heat_map[:2], weights = 0, compute_region_weights(truth)
    chunks = [ScoreHistograms.from_heat_map(heat_map[rows], weights[rows]) for rows in (np.s_[:11], np.s_[11:])]
    first, second = (ScoreHistograms.from_json(json.loads(json.dumps(chunk.to_json()))) for chunk in chunks)
    np.testing.assert_allclose((first + second).counts, ScoreHistograms.from_heat_map(heat_map, weights).counts)
    assert (first + second).counts[:2].sum() == 22 * 24


def test_metrics_are_nan_without_both_classes():
    histograms = ScoreHistograms.from_heat_map(np.ones((4, 4)))
    values = histograms.pixel_auroc, histograms.aupro, compute_image_auroc([1, 2], [0, 0]), compute_image_auroc([], [])
    assert all(map(math.isnan, values))
