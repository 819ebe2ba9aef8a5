"""Fitting an `AnomalyScorer`: cross-validation gives every good image a held-out score, and those set the threshold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from ...datasets.collection import sample_indices
from ...images.chunk_grid import PixelBox
from ..features import FeatureGrid
from . import heads, threshold
from .cells import CONTEXT_LEVEL, PATCH_LEVEL, REGION_LEVEL, compute_border_features
from .grids import convert_to_grid, gather_cells, pool_weights
from .heads import CellRows, DefectClassifier, Prototypes, Templates, fit_whitening
from .scorer import SCORE_NAMES, AnomalyScorer, SurfaceModel, combine_scores, compute_local_distances, has_similar_shape
from .training_set import GoodImageSet, TrainingWindow

FOLD_COUNT = 4
MAX_CANDIDATE_COUNT, MAX_TYPICAL_COUNT = 120_000, 32_000  # cells
MAX_COARSE_ROW_COUNT, MAX_PATCH_ROW_COUNT = 8000, 24_000
RARE_FRACTION = 0.04  # of the candidates; these cells set the maxima of good images
PATCH_SHRINKAGE = 10
LOCAL_PROTOTYPE_COUNT, COARSE_PROTOTYPE_COUNT, PATCH_PROTOTYPE_COUNT = 256, 128, 2048
MIN_SPREAD = 0.05
MAX_TEMPLATE_CELLS = 2**13  # larger images have templates of a higher level
# For each of SCORE_NAMES: its share of the false-alarm rate, and a factor on its threshold. The coarse scores get a
# margin because drift between batches moves them most. The scores are correlated, so their rates hardly add up.
RATE_SHARES = (1, 0.1, 0.1, 0.5)
MARGINS = (1, 1.2, 1.5, 1)


class TrainedScorer(NamedTuple):
    """A scorer, and what cross-validation found."""

    scorer: AnomalyScorer
    held_out_scores: list[float]  # of the good windows, in ascending order
    outlier_names: list[str]  # the images that were excluded as defective, the highest score first
    group_count: int


def train_scorer(data: GoodImageSet, false_alarm_rate: float) -> TrainedScorer:
    """Fit a scorer to `data` without its outliers, with thresholds for `false_alarm_rate`."""
    template_shape = _get_common_shape(data.shapes)
    is_aligned = _find_aligned_windows(data, template_shape)
    scores = _cross_validate(data, is_aligned)
    is_good = np.ones(len(scores), bool)
    for column, is_scored, margin in zip(scores.T, ~np.isnan(scores.T), MARGINS, strict=True):
        is_good[is_scored] &= ~threshold.find_outliers(column[is_scored], margin)
    thresholds, exponents = _calibrate_scores(scores[is_good], data.copies[is_good], false_alarm_rate)

    model, extractor = fit_surface_model(data.windows, is_good, is_aligned), data.extractor
    if extractor.backbone:
        extractor = replace(extractor, backbone=replace(extractor.backbone, gpu_client=None))
    pixel_count = max(window.box.pixel_count for window in data.windows)
    appearance = data.bit_depths, data.is_masked, len(set(data.shapes)) == 1
    scorer = AnomalyScorer(extractor, model, thresholds, exponents, pixel_count, template_shape, *appearance)

    combined = combine_scores((np.nan_to_num(scores) / thresholds).T)
    outlier_windows = [data.windows[index] for index in np.argsort(-combined) if not is_good[index]]
    outlier_names = list(dict.fromkeys(data.names[window.image_index] for window in outlier_windows))
    return TrainedScorer(scorer, sorted(combined[is_good].tolist()), outlier_names, len({*data.groups[is_good]}))


def _calibrate_scores(scores: np.ndarray, copies: np.ndarray, rate: float) -> tuple[np.ndarray, list[float]]:
    """Return the threshold and the tail exponent of each column of the good windows' `scores`, for the given `rate`."""
    thresholds, exponents = np.ones(len(SCORE_NAMES)), [0.0] * len(SCORE_NAMES)
    for index, is_scored in enumerate(~np.isnan(scores.T)):
        if is_scored.any():
            maxima = _merge_copies(scores[is_scored, index], copies[is_scored])
            thresholds[index] = MARGINS[index] * threshold.estimate_threshold(maxima, rate * RATE_SHARES[index])
            exponents[index] = threshold.estimate_tail_exponent(maxima)
    return thresholds, exponents


def fit_surface_model(
    windows: Sequence[TrainingWindow], is_training: np.ndarray, is_aligned: np.ndarray
) -> SurfaceModel:
    """Fit to the `windows` in the mask `is_training`. Those that are also in `is_aligned` give the templates."""
    aligned_windows, windows = list(compress(windows, is_training & is_aligned)), list(compress(windows, is_training))
    candidates = _sample_rows(windows, MAX_CANDIDATE_COUNT)
    rows = candidates.select(np.random.default_rng(0).permutation(len(candidates.residual))[:MAX_TYPICAL_COUNT])
    local = Prototypes.fit(rows.residual, LOCAL_PROTOTYPE_COUNT)
    distances = compute_local_distances(local, convert_to_grid(candidates.residual), convert_to_grid(candidates.border))
    rare_rows = candidates.select(np.argsort(-distances, axis=None)[: int(RARE_FRACTION * distances.size)])
    synthetic_rows = [rows.select(slice(0)), *(window.synthetic_rows for window in windows if window.synthetic_rows)]
    classifier = DefectClassifier.fit(rows, rare_rows, CellRows.concatenate(synthetic_rows))
    residual, context_grid, border = map(convert_to_grid, rows)
    terms, patches = [distances, classifier.compute_logits(residual, border, FeatureGrid(0, context_grid))], None
    if (patch_rows := _sample_patch_rows(windows)) is not None:
        patches = Prototypes.fit(patch_rows, PATCH_PROTOTYPE_COUNT, fit_whitening(patch_rows, PATCH_SHRINKAGE))
        terms.append(patches.compute_distances(convert_to_grid(patch_rows[::8])))
    medians, percentiles = np.transpose([np.quantile(term, [0.5, 0.99]) for term in terms])
    statistics = np.column_stack([medians, np.maximum(percentiles - medians, MIN_SPREAD)]).astype(np.float32)

    region_rows = np.concatenate([window.region_rows for window in windows])
    region_rows = region_rows[sample_indices(len(region_rows), MAX_COARSE_ROW_COUNT)]
    regional = Prototypes.fit(region_rows, COARSE_PROTOTYPE_COUNT)
    # A few images cannot show how contexts vary, so the variation of single cells sets their metric.
    cell_whitening = fit_whitening(rows.context + rows.residual, heads.SHRINKAGE, heads.COMPONENT_COUNT)
    context = Prototypes.fit(rows.context[:MAX_COARSE_ROW_COUNT], COARSE_PROTOTYPE_COUNT, cell_whitening)
    templates = _fit_templates(aligned_windows, rows) if aligned_windows else None
    return SurfaceModel(local, classifier, regional, context, patches, templates, statistics)


def _cross_validate(data: GoodImageSet, is_aligned: np.ndarray) -> np.ndarray:
    """Return (window, score) for SCORE_NAMES: the maxima under models that never saw the window's group; or NaN."""
    scores, folds = np.full((len(data.windows), len(SCORE_NAMES)), np.nan), _assign_folds(data)
    for fold in np.unique(folds):
        model = fit_surface_model(data.windows, folds != fold, is_aligned)
        for index in np.flatnonzero(folds == fold):
            features, has_position = data.windows[index].load_features(), is_aligned[index] and model.templates
            grids = model.compute_scores(features, (0, 0) if has_position else None)
            score_count = len(SCORE_NAMES) if has_position else len(SCORE_NAMES) - 1
            scores[index, :score_count] = grids[:score_count, features.weights[0] > 0].max(axis=1)
    return scores


def _assign_folds(data: GoodImageSet) -> np.ndarray:
    """Return each window's fold. Groups are assigned round-robin along a chain of nearest neighbours by context.

    Every kind of surface that has two groups is then in the training set of every fold.
    """
    groups = np.unique(data.groups, return_inverse=True)[1]
    contexts = np.array([_sample_rows([window], 16).context.mean(axis=0) for window in data.windows])
    points = contexts[np.unique(groups, return_index=True)[1]] / np.maximum(contexts.std(axis=0), heads.MIN_STD)
    folds, current = np.full(len(points), -1), 0
    for position in range(len(points)):
        folds[current] = position % FOLD_COUNT
        current = int(np.where(folds < 0, ((points - points[current]) ** 2).sum(axis=1), np.inf).argmin())
    return folds[groups]


def _sample_rows(windows: Sequence[TrainingWindow], max_count: int) -> CellRows:
    """Return about `max_count` of the unmasked cells of `windows` at random, or all if they are fewer."""
    parts = []
    all_indices = _sample_cells((window.features.weights for window in windows), max_count)
    for window, indices in zip(windows, all_indices, strict=True):
        residual, context, weights, _ = window.features
        rows, columns = np.divmod(indices, weights.shape[2])
        context_rows = context[:, rows >> CONTEXT_LEVEL, columns >> CONTEXT_LEVEL].T
        border_rows = gather_cells(compute_border_features(weights), indices)
        parts.append(CellRows(gather_cells(residual, indices), context_rows, border_rows))
    return CellRows.concatenate(parts)


def _sample_cells(all_weights: Iterable[np.ndarray], max_count: int) -> list[np.ndarray]:
    """Return sorted indices into each of `all_weights`: the same fraction of its unmasked cells, and at least one."""
    rng, candidates = np.random.default_rng(0), list(map(np.flatnonzero, all_weights))
    fraction = min(max_count / sum(map(len, candidates)), 1)
    return [np.sort(rng.choice(indices, max(int(fraction * len(indices)), 1), replace=False)) for indices in candidates]


def _sample_patch_rows(windows: Sequence[TrainingWindow]) -> np.ndarray | None:
    """Return a sample of the backbone's features as (cell, feature), or None without a backbone."""
    grids = [window.features.patches for window in windows if window.features.patches is not None]
    if not grids:
        return None
    all_weights = [pool_weights(window.features.weights, PATCH_LEVEL) for window in windows]
    return np.concatenate(list(map(gather_cells, grids, _sample_cells(all_weights, MAX_PATCH_ROW_COUNT), strict=True)))


def _get_common_shape(shapes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the height and width of the image that has the median area."""
    return sorted(shapes, key=np.prod)[len(shapes) // 2]


def _find_aligned_windows(data: GoodImageSet, shape: tuple[int, int]) -> np.ndarray:
    """Return a mask of the windows that are whole images of about `shape`, if they show an aligned part."""
    shapes = [data.shapes[window.image_index] for window in data.windows]
    is_whole = [window.box == PixelBox.from_shape(size) for window, size in zip(data.windows, shapes, strict=True)]
    is_candidate = np.array([has_similar_shape(size, shape) for size in shapes]) & is_whole
    first_indices = np.unique(data.copies[is_candidate], return_index=True)[1]  # copies would agree on any surface
    distinct = [data.windows[index] for index in np.flatnonzero(is_candidate)[first_indices]]
    if len(distinct) < 2 or 2 * is_candidate.sum() < len(is_candidate):
        return np.zeros_like(is_candidate)
    return is_candidate & _fit_templates(distinct, _sample_rows(distinct, MAX_COARSE_ROW_COUNT)).is_aligned


def _fit_templates(windows: Sequence[TrainingWindow], rows: CellRows) -> Templates:
    level = 0
    while level < REGION_LEVEL and windows[0].features.weights.size > MAX_TEMPLATE_CELLS * 4**level:
        level += 1
    indices = sample_indices(len(windows), heads.MAX_TEMPLATE_COUNT)
    return Templates.fit([windows[index].load_features() for index in indices], rows, level)


def _merge_copies(scores: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Return the highest of `scores` in each set of `copies`, since a copy adds no evidence."""
    maxima = np.full(copies.max() + 1, -np.inf)
    np.maximum.at(maxima, copies, scores)
    return maxima[np.isfinite(maxima)]
