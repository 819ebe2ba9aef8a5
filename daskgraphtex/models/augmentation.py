"""Cross-validation with transformed images: augmentations in training, and perturbations in testing."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from ..estimators.auto import AutoChoice, AutoValidator, ColumnSubsetModel
from ..estimators.base import (
    CrossValidator,
    Estimator,
    ScoredPredictions,
    Split,
    concatenate_scored,
    locate_chunks,
    predict_masked_rows,
)
from ..estimators.novelty import MahalanobisNovelty
from ..evaluation.sample import Sample
from ..evaluation.splitters import SplitPlan
from ..execution.executor import Executor
from ..features.selection import Selection
from ..features.table import FeatureTable
from ..images.transforms import AUGMENTATIONS
from .augmented_features import AugmentedFeatures

# The augmentations of one group are kept or dropped together. The keys appear in messages.
AUGMENTATION_GROUPS = {
    "JPEG": ("jpeg90", "jpeg75"),
    "noise": ("noise1.5", "noise4"),
    "blur": ("blur0.6",),
    "downscaling": ("size75", "size55"),
    "cropping": ("crop75",),
    "180° rotation": ("turn180",),
    "90° rotations": ("turn90", "turn270"),
}
MAX_SCORE_LOSS = 0.01  # in accuracy or R², beyond one standard error

type Augmentations = tuple[str, ...]


def format_augmentations(augmentations: Sequence[str]) -> str:
    """Return the names of the groups that `augmentations` belong to, for a message."""
    return ", ".join(name for name, group in AUGMENTATION_GROUPS.items() if set(group) & set(augmentations))


class AugmentationValidator:
    """Cross-validates an estimator and the novelty model on a sample, for any choice of augmentations.

    An augmented row follows its original into each split, and only originals are tested. All results are in the order
    of `truth`, which holds the targets of each split's test rows in turn.
    """

    def __init__(
        self,
        estimator: Estimator,
        executor: Executor,
        table: FeatureTable,
        selection: Selection,
        sample: Sample,
        augmented: AugmentedFeatures,
        split_plan: SplitPlan,
    ) -> None:
        # For each row of the matrix: its row in `sample`, and its 1-based index in AUGMENTATIONS, or 0 for an original.
        self.source_rows = np.append(np.arange(len(sample.y)), augmented.source_rows)
        self.variants = np.append(np.zeros(len(sample.y), int), augmented.variants)
        self.splits, self.truth = split_plan.splits or [], sample.truth[split_plan.test_indices]
        self.available = tuple(augmented.list_augmentations())
        self._prediction_cache: dict[Augmentations, ScoredPredictions] = {}

        chunks = [*table.get_chunks(selection, sample.rows), *augmented.chunks]
        origins, units = selection.get_origins(), sample.units[self.source_rows]
        variant_y = sample.y[self.source_rows] + len(sample.classes) * self.variants
        variant_estimator = estimator.create_variant_estimator(len(sample.classes), origins)
        y = variant_y if variant_estimator else sample.truth[self.source_rows]
        self.target_validator = (variant_estimator or estimator).create_validator(executor, chunks, y, origins, units)
        self.novelty_validator = MahalanobisNovelty().create_validator(executor, chunks, variant_y, origins, units)

    def select_rows(self, augmentations: Augmentations) -> np.ndarray:
        """Return a mask of the original rows and those of `augmentations`."""
        return np.isin(self.variants, [0, *(1 + AUGMENTATIONS.index(name) for name in augmentations)])

    def predict_held_out(self, augmentations: Augmentations) -> ScoredPredictions:
        """Return the held-out predictions after training with `augmentations`."""
        if augmentations not in self._prediction_cache:
            splits = self._expand_splits(augmentations)
            self._prediction_cache[augmentations] = self.target_validator.predict_held_out(splits)
        return self._prediction_cache[augmentations]

    def compute_distances(self, augmentations: Augmentations) -> np.ndarray:
        """Return each held-out row's squared distance from the nearest class, after training with `augmentations`."""
        return self.novelty_validator.predict_held_out(self._expand_splits(augmentations)).margin

    def choose_augmentations(self, result_mask: np.ndarray | slice = slice(None)) -> Augmentations:
        """Return the augmentations that do not lower the score of the held-out results in `result_mask`.

        Rotations do lower it where classes differ by orientation.
        """

        def is_harmless(augmentations: Augmentations) -> bool:
            augmented, plain = (
                self._score_rows(self.predict_held_out(names).predicted) for names in (augmentations, ())
            )
            gains = (augmented - plain)[result_mask]
            return bool(-gains.sum() <= MAX_SCORE_LOSS * len(gains) + np.linalg.norm(gains))

        if not self.available or is_harmless(self.available):
            return self.available
        kept: Augmentations = ()
        for group in AUGMENTATION_GROUPS.values():
            if is_harmless(candidate := tuple(name for name in self.available if name in kept + group)):
                kept = candidate
        return kept

    def predict_nested(self, augmentations: Augmentations) -> ScoredPredictions:
        """Return held-out predictions that gain nothing from `augmentations` having been chosen on the same rows.

        Each split chooses again, from the held-out results of its training rows alone.
        """
        split_indices, test_rows = np.nonzero([split.test for split in self.splits])
        predictions = self.predict_held_out(augmentations)
        for index, split in enumerate(self.splits):
            if (is_trained := split.train[test_rows]).any():
                nested = self.predict_held_out(self.choose_augmentations(is_trained))
                predictions = predictions.replace_rows(split_indices == index, nested)
        return predictions

    def adjust_for_search(
        self, predictions: ScoredPredictions, search: AutoValidator, choice: AutoChoice
    ) -> ScoredPredictions:
        """Remove from `predictions` any gain from `auto` having made `choice` on all rows. `search` must be unused.

        Splits whose training rows lead to another choice count with the worse of two results: `predictions`, or their
        own choice's without augmentation, which would need features that the model does not.
        """
        nested = search.predict_held_out(self.splits)
        is_other_choice = [split_choice.key != choice.key for split_choice in search.choices]
        row_mask = np.repeat(is_other_choice, [split.test.sum() for split in self.splits])
        if nested.scores.shape != predictions.scores.shape:  # augmented rows count towards MAX_SCORE_VALUES
            nested = ScoredPredictions.from_predictions((nested.predicted, nested.margin))
        nested = predictions.normalize_scores().replace_rows(row_mask, nested.normalize_scores())
        return min(predictions, nested, key=lambda candidate: self._score_rows(candidate.predicted).sum())

    def _score_rows(self, predicted: np.ndarray) -> np.ndarray:
        """Return a score for each held-out row, whose mean is the accuracy or R²."""
        if self.truth.dtype.kind == "f":
            return 1 - (predicted - self.truth) ** 2 / (self.truth.var() or 1)
        return (predicted == self.truth).astype(float)

    def _expand_splits(self, augmentations: Augmentations) -> list[Split]:
        rows, is_used, is_original = self.source_rows, self.select_rows(augmentations), self.variants == 0
        return [Split(train[rows] & is_used, test[rows] & is_original) for train, test in self.splits]


def predict_perturbed(
    validator: CrossValidator, splits: Sequence[Split], perturbed: AugmentedFeatures, columns: slice
) -> list[ScoredPredictions]:
    """Train on the original rows, and return the held-out predictions for them and then for each perturbation.

    `columns` are the columns of `perturbed` that the matrix of `validator` has.
    """
    executor, perturbed_chunks = validator.executor, locate_chunks(perturbed.chunks)
    score_count = validator.context.score_count
    by_variant: list[list[ScoredPredictions]] = [[] for _ in range(perturbed.variants.max() + 1)]
    for batch in batched(splits, validator.get_split_batch_size(), strict=False):
        models = validator.submit_fits([split.train for split in batch])
        test_masks = np.array([split.test for split in batch])
        by_variant[0] += predict_masked_rows(executor, models, validator.chunks, test_masks, score_count)
        models = [executor.submit(ColumnSubsetModel, np.arange(columns.start, columns.stop), model) for model in models]
        for variant in range(1, len(by_variant)):
            masks = test_masks[:, perturbed.source_rows] & (perturbed.variants == variant)
            results = predict_masked_rows(executor, models, perturbed_chunks, masks, score_count)
            for mask, result in zip(masks, results, strict=True):
                by_variant[variant].append(result.select_rows(np.argsort(perturbed.source_rows[mask])))
    return list(map(concatenate_scored, by_variant))
