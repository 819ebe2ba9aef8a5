"""Linear models, and fitting them from scatter statistics so that no process holds the whole matrix."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import batched, compress
from operator import add
from typing import Annotated, Any, ClassVar

import numpy as np

from ..features.origins import FeatureOrigins
from ..features.table import read_chunk
from ..io.stored_fields import Array, require
from . import base
from .base import CrossValidator, Estimator, FitContext, FittedModel, Predictions, StreamingValidator
from .gaussian import GaussianModel, ScatterStatistics, compute_log_prior

MAX_RANK = 16_384
MAX_GATHERED_VALUES = 2**24  # a larger matrix is streamed chunk by chunk
MAX_PASS_VALUES, MAX_PASS_SPLITS = 2**23, 16  # in the statistics of the splits that share one pass over the chunks


@dataclass
class LinearClassifier(FittedModel):
    """Class scores that are linear in the features.

    A class may have a score for each augmentation: variant v of class k has the index v · class_count + k.
    """

    centre: Annotated[np.ndarray, Array("centre", "f", ("feature",))]
    weights: Annotated[np.ndarray, Array("weights", "f", ("score", "feature"))]
    intercepts: Annotated[np.ndarray, Array("offsets", "f", ("score",), infinity=-np.inf)]
    class_count: Annotated[int, Array("classes", "i")] = 0  # 0 if there are no variants

    @classmethod
    def from_gaussian_model(cls, model: GaussianModel) -> LinearClassifier:
        means = model.compute_scaled_means()
        solved = model.solve(means)
        intercepts = compute_log_prior(model.counts) - (solved * means).sum(axis=1) / 2
        return cls(model.centre, solved / model.scale, intercepts)

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """Return the score of each class's best variant."""
        scores = (x - self.centre) @ self.weights.T + self.intercepts
        if self.class_count in (0, len(self.intercepts)):
            return scores
        scores = np.pad(scores, ((0, 0), (0, -len(self.intercepts) % self.class_count)), constant_values=-np.inf)
        return scores.reshape(len(scores), scores.shape[1] // self.class_count, self.class_count).max(axis=1)

    def compute_mean_scores(self) -> np.ndarray:
        return self.compute_scores(self.centre[None])[0]

    def predict(self, x: np.ndarray) -> Predictions:
        predicted, margin = np.empty(len(x), np.int32), np.empty(len(x))
        for rows in base.iter_row_batches(len(x), max(self.weights.shape)):
            predicted[rows], margin[rows] = base.select_top_class(self.compute_scores(x[rows]))
        return predicted, margin

    def validate(self, class_count: int) -> None:
        score_count = self.class_count or len(self.intercepts)
        require(score_count == class_count, f"its classifier scores {score_count} classes, not {class_count}")
        require(np.isfinite(self.intercepts).any(), 'array "rule.offsets" has no finite value')


@dataclass
class LinearRegressor(FittedModel):
    """A prediction that is a weighted sum of the features."""

    centre: Annotated[np.ndarray, Array("centre", "f", ("feature",))]
    weights: Annotated[np.ndarray, Array("weights", "f", ("feature",))]
    intercept: Annotated[float, Array("offset", "f")]

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        sums = [(x[rows] - self.centre) @ self.weights for rows in base.iter_row_batches(len(x), len(self.weights))]
        return np.concatenate(sums) + self.intercept


class ScatterEstimator(Estimator):
    """An estimator that can be fitted from `ScatterStatistics`."""

    max_classes: ClassVar[int]

    def compute_scatter(self, x: np.ndarray, y: np.ndarray, class_count: int) -> ScatterStatistics:
        return ScatterStatistics.from_rows(x, y, class_count)

    def fit_scatter(self, scatter: ScatterStatistics, origins: FeatureOrigins) -> FittedModel:
        raise NotImplementedError

    def needs_rows(self, row_count: int, origins: FeatureOrigins) -> bool:
        """Return whether `row_count` training rows are too few to fit from their statistics."""
        raise NotImplementedError

    def check_size(self, row_count: int, feature_count: int, class_count: int) -> None:
        remedy = "Select fewer with --where or --features."
        base.check_limit(self.kind, class_count, self.max_classes, "classes", remedy)
        base.check_limit(self.kind, min(row_count, feature_count), MAX_RANK, "of either rows or features", remedy)

    def get_validator_class(self, row_count: int, origins: FeatureOrigins) -> type[CrossValidator]:
        return ScatterValidator if should_stream(row_count, origins) else CrossValidator


def should_stream(row_count: int, origins: FeatureOrigins) -> bool:
    """Return whether summing the matrix chunk by chunk is better than gathering it."""
    return row_count >= origins.feature_count and row_count * origins.feature_count > MAX_GATHERED_VALUES


class ScatterValidator(StreamingValidator):
    """Shares two passes over the chunks among a batch of splits: one to sum the training rows, and one to predict."""

    def get_split_batch_size(self) -> int:
        feature_count = self.context.origins.feature_count
        scatter_size = feature_count * (feature_count + base.count_classes(self.context.y))
        return min(MAX_PASS_VALUES // scatter_size + 1, MAX_PASS_SPLITS)

    def submit_scatters(self, train_masks: list[np.ndarray]) -> list[Any]:
        """Return the future of the statistics of each of `train_masks`, from one pass over the chunks."""
        submit, y, class_count = self.executor.submit, self.context.y, base.count_classes(self.context.y)
        subsets, membership = _split_into_subsets(np.array(train_masks))
        inputs = [(chunk, y[rows], subsets[:, rows]) for chunk, rows in self.chunks if subsets[:, rows].any()]
        # Each task sums several chunks, so that few scatter matrices exist at once.
        chunks_per_task, sums = math.ceil(len(inputs) / (2 * self.executor.count_threads())), []
        for task_inputs in batched(inputs, chunks_per_task, strict=False):
            chunks, targets, masks = zip(*task_inputs, strict=True)
            sums.append(submit(_compute_scatters, self.context.estimator, class_count, targets, masks, *chunks))
        while len(sums) > 1:
            sums = [submit(_add_scatters, *group) for group in batched(sums, 4, strict=False)]
        return [submit(_add_subsets, sums[0], is_member) for is_member in membership]

    def submit_fits(self, train_masks: Sequence[np.ndarray]) -> list[Any]:
        context, submit = self.context, self.executor.submit
        needs_rows = [context.estimator.needs_rows(mask.sum(), context.origins) for mask in train_masks]
        summed_masks = list(compress(train_masks, np.logical_not(needs_rows)))
        scatters = iter(self.submit_scatters(summed_masks) if summed_masks else ())
        return [
            submit(FitContext.fit_model, self.shared_context, self.submit_rows(mask), mask)
            if uses_rows
            else submit(context.estimator.fit_scatter, next(scatters), context.origins)
            for mask, uses_rows in zip(train_masks, needs_rows, strict=True)
        ]


def _split_into_subsets(train_masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return row masks whose unions give `train_masks`, and which of them each train mask consists of.

    The training rows of ten folds consist of ten subsets, so each row is multiplied once and not nine times.
    """
    bits = 1 << np.arange(len(train_masks))
    row_patterns = bits @ train_masks
    patterns = np.setdiff1d(row_patterns, 0)
    if len(patterns) > len(train_masks) + 1:  # random splits share no subsets
        return train_masks, np.eye(len(train_masks), dtype=bool)
    return row_patterns == patterns[:, None], (bits[:, None] & patterns) > 0


def _compute_scatters(
    estimator: ScatterEstimator, class_count: int, targets: Any, subsets: Any, *chunks: Any
) -> list[ScatterStatistics]:
    """Return the statistics of each subset of `chunks`. `targets` and `subsets` have one item for each chunk."""
    by_batch = (
        [estimator.compute_scatter(x[mask], y[mask], class_count) for mask in masks]
        for x, y, masks in _merge_small_chunks(chunks, targets, subsets)
    )
    return reduce(_add_scatters, by_batch)


def _merge_small_chunks(chunks: Any, targets: Any, subsets: Any) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches with at least as many rows as features: adding a scatter matrix costs hundreds of rows' time."""
    pending, start = [], 0
    for stop, chunk in enumerate(chunks, 1):
        pending.append(read_chunk(chunk))
        if stop == len(chunks) or sum(map(len, pending)) >= pending[0].shape[1]:
            yield base.stack_chunks(*pending), np.concatenate(targets[start:stop]), np.hstack(subsets[start:stop])
            pending, start = [], stop


def _add_scatters(*by_task: list[ScatterStatistics]) -> list[ScatterStatistics]:
    return [reduce(add, same_subset) for same_subset in zip(*by_task, strict=True)]


def _add_subsets(by_subset: list[ScatterStatistics], is_member: np.ndarray) -> ScatterStatistics:
    return reduce(add, compress(by_subset, is_member))
