"""The interface of estimators, and fitting one to many splits of a chunked feature matrix.

Throughout this package `x` is rows × features. `y` holds floats for regression, or class indices, of which some may
have no rows. Rows with the same value in `units` stay on one side of every split.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..config.settings import Settings
from ..errors import Refused
from ..execution.broadcast import submit_shared_value
from ..execution.executor import Executor
from ..features.origins import FeatureOrigins
from ..features.table import FeatureChunk, read_chunk

SMOOTHING = 0.01  # added to a class's share of the votes, so that its logarithm is finite
MAX_SCORE_VALUES = 2**25  # rows × classes; a larger cross-validation keeps no scores
SCORE_BATCH_SIZE = 2048

# Each row's class index and its margin over the next class, or its predicted number and 0.
type Predictions = tuple[np.ndarray, np.ndarray]
type Units = np.ndarray | None  # None makes each row its own unit
# The features of each chunk, and the slice of its rows in the whole matrix.
type LocatedChunks = list[tuple[Any, slice]]


class ScoredPredictions(NamedTuple):
    """`Predictions`, with rows × classes of scores. Those have no columns in regression, or past `MAX_SCORE_VALUES`."""

    predicted: np.ndarray
    margin: np.ndarray
    scores: np.ndarray
    mean_scores: np.ndarray  # `FittedModel.compute_mean_scores` of the model that predicted each row

    @classmethod
    def from_predictions(cls, predictions: Predictions) -> ScoredPredictions:
        no_scores = np.empty((len(predictions[0]), 0), np.float32)
        return cls(*predictions, no_scores, no_scores)

    @classmethod
    def from_scores(cls, scores: np.ndarray, mean_scores: np.ndarray | float, score_count: int) -> ScoredPredictions:
        """Keep `score_count` columns. `scores` lacks the last classes if they had no training rows."""
        padded = np.full((2, len(scores), score_count), -np.inf, np.float32)
        if score_count:
            padded[0, :, : scores.shape[1]] = scores.clip(-1e30, 1e30)
            padded[1, :, : scores.shape[1]] = np.clip(mean_scores, -1e30, 1e30)
        return cls(*select_top_class(scores), *padded)

    def select_rows(self, rows: np.ndarray) -> ScoredPredictions:
        return ScoredPredictions(*(array[rows] for array in self))

    def replace_rows(self, row_mask: np.ndarray, other: ScoredPredictions) -> ScoredPredictions:
        """Return these predictions, with those of `other` in `row_mask`."""
        return ScoredPredictions(*(np.where(row_mask, new.T, old.T).T for old, new in zip(self, other, strict=True)))

    def normalize_scores(self, row_mask: np.ndarray | slice = slice(None)) -> ScoredPredictions:
        """Scale the scores to a median margin of 1 in `row_mask`, so that different estimators' can be mixed."""
        scale = float(np.median(self.margin[row_mask].clip(0, 1e12))) or 1.0
        mean_scores = self.mean_scores.clip(-1e30) - np.median(self.mean_scores[row_mask].clip(-1e30), axis=0)
        return self._replace(scores=self.scores / scale, mean_scores=mean_scores / scale)


class FittedModel:
    """A fitted estimator. A dataclass whose fields all declare an `Array` can be saved in a model file."""

    def predict(self, x: np.ndarray) -> Predictions:
        scores = self.compute_scores(x)
        return select_top_class(scores) if scores.ndim == 2 else (scores, np.zeros(len(x)))

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """Return rows × classes of scores, in the units of the margin; in regression, each row's prediction."""
        raise NotImplementedError

    def compute_mean_scores(self) -> np.ndarray | float:
        """Return each class's score for an average row: the part of the scores that depends on the class sizes."""
        return 0.0

    def predict_scored(self, score_count: int, x: np.ndarray) -> ScoredPredictions:
        """Predict, and keep the scores of `score_count` classes."""
        if not score_count:
            return ScoredPredictions.from_predictions(self.predict(x))
        mean_scores = self.compute_mean_scores()
        batches = (self.compute_scores(x[rows]) for rows in list_batches(len(x), SCORE_BATCH_SIZE))
        return concatenate_scored([ScoredPredictions.from_scores(batch, mean_scores, score_count) for batch in batches])

    def validate(self, class_count: int) -> None:
        """Raise `ValueError` if the arrays of a loaded model are inconsistent. `class_count` is 0 for regression."""


class Estimator(Settings):
    """A classifier or regressor with its settings. A fast path is an override of `get_validator_class`."""

    supports_regression: ClassVar[bool] = False
    is_costly: ClassVar[bool] = False  # whether a large collection gets fewer splits by default

    def fit_model(self, x: np.ndarray, y: np.ndarray, origins: FeatureOrigins, units: Units = None) -> FittedModel:
        """Fit to `x` and `y`. Any inner cross-validation keeps `units` together."""
        raise NotImplementedError

    def get_supported_tasks(self) -> tuple[bool, bool]:
        """Return whether the estimator supports classification, and whether regression."""
        return True, self.supports_regression

    def check_size(self, row_count: int, feature_count: int, class_count: int) -> None:
        """Raise `Refused` if the problem exceeds the estimator's limits."""

    def check_savable(self) -> None:
        """Raise `Refused`, before any fitting, if a model file cannot hold the fitted model."""

    def bind_classes(self, classes: np.ndarray | None) -> Estimator:
        """Return the estimator to fit to the labels `classes`, or to numbers if that is None."""
        return self

    def create_variant_estimator(self, class_count: int, origins: FeatureOrigins) -> Estimator | None:
        """Return an estimator that models each augmentation of a class separately, or None to pool them."""
        return None

    def count_scores(self, y: np.ndarray) -> int:
        """Return the number of scores that a model of `y` gives each row."""
        return count_classes(y)

    def is_loo_fast(self, row_count: int, feature_count: int, class_count: int) -> bool:
        """Return whether leave-one-out is fast enough to be the default protocol."""
        return False

    def has_closed_form_loo(self, row_count: int, feature_count: int, class_count: int) -> bool:
        """Return whether the estimator's validator implements `predict_leave_one_out`."""
        return False

    def get_validator_class(self, row_count: int, origins: FeatureOrigins) -> type[CrossValidator]:
        """Return the fastest validator for a matrix of this size."""
        return CrossValidator

    def create_validator(
        self,
        executor: Executor,
        chunks: Sequence[FeatureChunk],
        y: np.ndarray,
        origins: FeatureOrigins,
        units: np.ndarray,
    ) -> CrossValidator:
        """Return a validator that fits the estimator to splits of the matrix in `chunks`."""
        return self.get_validator_class(len(y), origins)(FitContext(self, origins, y, units), executor, chunks)


class Split(NamedTuple):
    """Masks of the rows to train on and to test."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class FitContext:
    """The arguments that all tasks of one `CrossValidator` share."""

    estimator: Any
    origins: FeatureOrigins
    y: np.ndarray
    units: np.ndarray

    @cached_property
    def score_count(self) -> int:
        """The number of scores to keep for each tested row."""
        count = self.estimator.count_scores(self.y)
        return count if count * len(self.y) <= MAX_SCORE_VALUES else 0

    def fit_model(self, x_train: np.ndarray, train_mask: np.ndarray) -> FittedModel:
        """Fit the estimator to `x_train`, which holds only the rows in `train_mask`."""
        return self.estimator.fit_model(x_train, self.y[train_mask], self.origins, self.units[train_mask])

    def fit_split(self, x: np.ndarray, train_mask: np.ndarray) -> FittedModel:
        return self.fit_model(x[train_mask], train_mask)

    def predict_split(self, x: np.ndarray, split: Split) -> ScoredPredictions:
        return self.fit_split(x, split.train).predict_scored(self.score_count, x[split.test])


class CrossValidator:
    """Fits one estimator to splits of one matrix. Features go from chunks to tasks, and never through the client.

    This base class gathers the matrix on one worker, and fits each split in its own task.
    """

    def __init__(self, context: FitContext, executor: Executor, chunks: Sequence[FeatureChunk]) -> None:
        self.context, self.executor, self.chunks = context, executor, locate_chunks(chunks)

    @cached_property
    def matrix(self) -> Any:
        """The future of the whole matrix."""
        return self.executor.submit(stack_chunks, *(chunk for chunk, _ in self.chunks))

    @cached_property
    def shared_context(self) -> Any:
        """`context` as an argument for tasks. It holds arrays over all rows, so it is sent once."""
        return submit_shared_value(self.executor, self.context)

    def submit_rows(self, row_mask: np.ndarray) -> Any:
        """Return the future of the rows in `row_mask`."""
        return submit_masked_rows(self.executor, self.chunks, row_mask)

    def submit_fit(self, train_mask: np.ndarray) -> Any:
        """Return the future of the model fitted to the rows in `train_mask`."""
        return self.submit_fits([train_mask])[0]

    def submit_fits(self, train_masks: Sequence[np.ndarray]) -> list[Any]:
        """Return the future of a fitted model for each of `train_masks`. The fits may share work."""
        return [
            self.executor.submit(FitContext.fit_split, self.shared_context, self.matrix, mask) for mask in train_masks
        ]

    def get_split_batch_size(self) -> int:
        """Return how many splits are in flight at a time."""
        return 16 * self.executor.count_threads()

    def predict_held_out(self, splits: Sequence[Split]) -> ScoredPredictions:
        """Return the predictions for the test rows of all `splits`, concatenated in order."""
        batches = batched(splits, self.get_split_batch_size(), strict=False)
        return concatenate_scored([result for batch in batches for result in self.predict_splits(batch)])

    def predict_splits(self, splits: Sequence[Split]) -> list[ScoredPredictions]:
        """Return the predictions for the test rows of each split in one batch."""
        return self.map_splits(FitContext.predict_split, self.matrix, splits)

    def map_splits(
        self, task: Callable[..., ScoredPredictions], data: Any, splits: Iterable[Split]
    ) -> list[ScoredPredictions]:
        """Return `task(context, data, split)` for each of `splits`, run in parallel. `data` may be a future."""
        return self.executor.gather([self.executor.submit(task, self.shared_context, data, split) for split in splits])

    def predict_leave_one_out(self, test_masks: Sequence[np.ndarray] | None = None) -> ScoredPredictions:
        """Predict each row from all other rows, in closed form.

        With `test_masks`, only their rows are predicted, and hyperparameters are fitted without the row's mask.
        """
        raise NotImplementedError


class StreamingValidator(CrossValidator):
    """The base of validators that never gather the matrix. They override `submit_fits`, and predict chunk by chunk."""

    def get_split_batch_size(self) -> int:
        return self.executor.count_threads()

    def predict_splits(self, splits: Sequence[Split]) -> list[ScoredPredictions]:
        models = self.submit_fits([split.train for split in splits])
        test_masks = np.array([split.test for split in splits])
        return predict_masked_rows(self.executor, models, self.chunks, test_masks, self.context.score_count)


def locate_chunks(chunks: Sequence[FeatureChunk]) -> LocatedChunks:
    """Pair the features of each chunk with the slice of its rows in the whole matrix."""
    stops = np.cumsum([chunk.row_count for chunk in chunks])
    return [(chunk.features, slice(stop - chunk.row_count, stop)) for chunk, stop in zip(chunks, stops, strict=True)]


def submit_masked_rows(executor: Executor, chunks: LocatedChunks, row_mask: np.ndarray) -> Any:
    """Return the future of one matrix of the rows in `row_mask`."""
    parts = [executor.submit(_select_rows, chunk, row_mask[rows]) for chunk, rows in chunks if row_mask[rows].any()]
    return executor.submit(stack_chunks, *parts)


def predict_masked_rows(
    executor: Executor,
    models: Sequence[Any],
    chunks: LocatedChunks,
    test_masks: np.ndarray,
    score_count: int,
    *extras: np.ndarray,
) -> list[ScoredPredictions]:
    """Return each model's predictions for its row of `test_masks` (models × rows), in one pass over `chunks`.

    `extras` are further arguments of the models' `predict_scored`, with one value for each row.
    """
    inputs = [(chunk, test_masks[:, rows], [extra[rows] for extra in extras]) for chunk, rows in chunks]
    futures = [executor.submit(_predict_chunk, score_count, *item, *models) for item in inputs if item[1].any()]
    return [concatenate_scored(by_model) for by_model in zip(*executor.gather(futures), strict=True)]


def concatenate_scored(parts: Sequence[ScoredPredictions]) -> ScoredPredictions:
    """Join the predictions and scores for consecutive sets of rows."""
    return ScoredPredictions(*map(np.concatenate, zip(*parts, strict=True)))


def concatenate_predictions(parts: Sequence[Predictions]) -> Predictions:
    """Join the predictions for consecutive sets of rows."""
    predicted, margin = map(np.concatenate, zip(*parts, strict=True))
    return predicted, margin


def stack_chunks(*chunks: Any) -> np.ndarray:
    """Read `chunks` into one matrix, within a task."""
    return read_chunk(chunks[0]) if len(chunks) == 1 else np.concatenate([read_chunk(chunk) for chunk in chunks])


def _select_rows(chunk: Any, row_mask: np.ndarray) -> np.ndarray:
    return read_chunk(chunk)[row_mask]


def _predict_chunk(
    score_count: int, chunk: Any, test_masks: np.ndarray, extras: list[np.ndarray], *models: Any
) -> list[ScoredPredictions]:
    arrays, pairs = (read_chunk(chunk), *extras), zip(models, test_masks, strict=True)
    return [model.predict_scored(score_count, *(array[mask] for array in arrays)) for model, mask in pairs]


def restore_row_order(parts: Sequence[ScoredPredictions], test_masks: Sequence[np.ndarray]) -> ScoredPredictions:
    """Join `parts`, which predict the rows of the disjoint `test_masks`, in the order of the rows."""
    return concatenate_scored(parts).select_rows(np.argsort(np.nonzero(test_masks)[1]))


def check_limit(name: str, count: int, limit: int, quantity: str, remedy: str = "") -> None:
    """Raise `Refused` if `count` of `quantity` exceeds the `limit` of the estimator `name`."""
    if count > limit:
        remedy = remedy or "Use lda or ridge, or select rows with --where."
        raise Refused(f"{name} takes up to {limit:,} {quantity}, not {count:,}. {remedy}")


def count_classes(y: np.ndarray) -> int:
    """Return the highest class index in `y` plus one, or 0 if `y` holds regression targets."""
    return 0 if y.dtype.kind == "f" else int(y.max()) + 1


def select_top_class(scores: np.ndarray) -> Predictions:
    """Return each row's best class and its margin over the next. `scores` is overwritten."""
    predicted, row_indices = scores.argmax(axis=1), np.arange(len(scores))
    top_scores = scores[row_indices, predicted]
    scores[row_indices, predicted] = -np.inf
    return predicted, top_scores - scores.max(axis=1)


def list_batches(row_count: int, batch_size: int) -> list[slice]:
    """Return slices of `batch_size` rows. Zero rows give one empty slice, so that results can be concatenated."""
    return [slice(start, start + batch_size) for start in range(0, max(row_count, 1), batch_size)]


def iter_row_batches(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield slices of so few rows that an intermediate array of `column_count` columns stays in cache."""
    return iter(list_batches(row_count, max(1, 2**18 // column_count, 32 if column_count < 2**15 else 1)))


def subsample_mask(row_mask: np.ndarray, max_count: int) -> np.ndarray:
    """Return a mask of at most `max_count` of the rows in `row_mask`, drawn with a fixed seed."""
    if row_mask.sum() <= max_count:
        return row_mask
    subsample = np.zeros_like(row_mask)
    subsample[np.random.RandomState(0).permutation(np.flatnonzero(row_mask))[:max_count]] = True
    return subsample


def assign_folds(y: np.ndarray, units: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each row's fold index. Whole units are assigned round-robin in the order of `y`, which stratifies them."""
    _, first_rows, unit_indices = np.unique(units, return_index=True, return_inverse=True)
    return (np.argsort(np.argsort(y[first_rows], kind="stable")) % fold_count)[unit_indices]


def list_test_masks(folds: np.ndarray) -> list[np.ndarray]:
    """Return a row mask for each fold index in `folds`, or none if all rows are in one fold."""
    return [folds == fold for fold in range(folds.max() + 1)] if folds.any() else []


def compute_standardization(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and standard deviation, which is infinite for a constant feature."""
    mean = x.mean(axis=0, dtype=np.float64)
    return mean, mask_constant_features(mean, x.std(axis=0, dtype=np.float64))


def mask_constant_features(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return `std` with infinity for features that vary only by rounding, so that dividing by it gives 0."""
    return np.where(std > 1e-13 * np.abs(mean), std, np.inf)
