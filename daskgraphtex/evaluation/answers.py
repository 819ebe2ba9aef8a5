"""Held-out answers: one for each tested row, or with `by` for each tested specimen.

No answer is calibrated or pooled by a rule that was fitted to its own unit.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..estimators.base import CrossValidator, ScoredPredictions, Split, assign_folds
from .pooling import DECIDING_ROW_COUNT, Pooling, SpecimenScores
from .rules import ClassRule, NumberRule, OperatingPoint, prepare_scores
from .sample import Sample
from .splitters import SplitPlan

RULE_FOLD_COUNT = 5
type Rule = ClassRule | NumberRule


@dataclass
class Answers:
    """Predictions for rows or specimens. Each array has one entry, or one row, for each answer."""

    predicted: np.ndarray  # class indices or numbers
    probabilities: np.ndarray | None = None  # answers × classes
    row_counts: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # only of specimens, as are the next
    # Answers × `DECIDING_ROW_COUNT` of indices into the tested rows, or −1.
    deciding_rows: np.ndarray = field(default_factory=lambda: np.zeros((0, DECIDING_ROW_COUNT), int))
    poolings: Counter[Pooling] = field(default_factory=Counter)  # how many answers each gave


@dataclass(eq=False)
class HeldOutScores:
    """The cross-validated `predictions` for the test rows of `plan`, and the rules that can be fitted to them."""

    sample: Sample
    plan: SplitPlan
    predictions: ScoredPredictions
    operating_point: OperatingPoint | None = None

    @cached_property
    def specimen_scores(self) -> SpecimenScores:
        """The scores of the tested rows. Without `by`, each is a specimen of its own."""
        if self.sample.numeric_targets is None:
            scores = prepare_scores(self.predictions, self.sample.y[self.plan.test_indices])
        else:
            scores = self.predictions.predicted[:, None]
        return SpecimenScores(scores, self._answer_layout[0])

    @cached_property
    def truth(self) -> np.ndarray:
        """The class index or number of each answer."""
        return self.sample.pool_truth().truth[self._answer_layout[1].test_indices]

    @cached_property
    def units(self) -> np.ndarray:
        """The unit of each answer."""
        return self.sample.units[self._answer_layout[1].test_indices]

    @cached_property
    def candidates(self) -> dict[Pooling, np.ndarray]:
        """The scores of each answer, by each pooling that is worth trying."""
        scores = self.specimen_scores
        if not self.sample.by:
            return {Pooling(): scores.scores}
        return {pooling: scores.pool(pooling) for pooling in scores.list_poolings(self.truth)}

    @cached_property
    def _answer_layout(self) -> tuple[np.ndarray, SplitPlan]:
        return self.plan.group_by_specimen(self.sample)

    def fit_rule(self, is_fitted: np.ndarray | None = None) -> Rule:
        """Return the rule that best predicts the truth of the answers in the mask `is_fitted`, by default all."""
        is_fitted = np.ones(len(self.truth), bool) if is_fitted is None else is_fitted
        if self.sample.numeric_targets is not None:
            candidates = {pooling: scores[is_fitted] for pooling, scores in self.candidates.items()}
            return NumberRule.fit(candidates, self.truth[is_fitted])
        rule = ClassRule.fit(self.candidates, self.truth, self.units, is_fitted)
        point, positive = self.operating_point, self.sample.positive_index
        if not point or positive is None:
            return rule
        is_counted = (self.truth[is_fitted] == positive) == point.is_sensitivity
        scores, units = self.candidates[rule.pooling][is_fitted], self.units[is_fitted]
        return rule.fit_threshold(scores, units, is_counted, positive, point) if is_counted.any() else rule

    def cross_fit_answers(self, rule: Rule | None = None) -> Answers:
        """Return the answers, each by a rule that was fitted to other folds, or else by the given `rule`."""
        if not self.sample.by and not self.predictions.scores.shape[1]:
            return Answers(self.predictions.predicted)
        folds = np.zeros(len(self.truth), int) if rule else self._assign_rule_folds()
        rules = {fold: rule or self.fit_rule(folds != fold) for fold in np.unique(folds)}
        answers = Answers(np.empty_like(self.truth))
        probabilities = np.empty((len(folds), len(self.sample.classes)))
        for fold, fold_rule in rules.items():
            pooled, mask = self.candidates.get(fold_rule.pooling), folds == fold
            outputs = fold_rule.predict(
                (self.specimen_scores.pool(fold_rule.pooling) if pooled is None else pooled)[mask]
            )
            if isinstance(fold_rule, ClassRule):
                probabilities[mask], answers.probabilities = outputs, probabilities
                outputs = fold_rule.decide(outputs, self.sample.positive_index)
            answers.predicted[mask] = outputs
        if not self.sample.by:  # without a threshold, a row keeps the classifier's own prediction
            return answers if self.operating_point else Answers(self.predictions.predicted, probabilities)

        answers.row_counts = self.specimen_scores.row_counts
        answers.deciding_rows = np.empty((len(folds), DECIDING_ROW_COUNT), int)
        for pooling in dict.fromkeys(fold_rule.pooling for fold_rule in rules.values()):
            mask = np.isin(folds, [fold for fold, fold_rule in rules.items() if fold_rule.pooling == pooling])
            answers.deciding_rows[mask] = self.specimen_scores.find_deciding_rows(pooling, answers.predicted)[mask]
            answers.poolings[pooling] = int(mask.sum())
        return answers

    def _assign_rule_folds(self) -> np.ndarray:
        """Return a fold for each answer. Those of k-fold splits are unions of splits, so rules use training rows."""
        splits = self._answer_layout[1].split_indices
        unit_splits = np.zeros(self.units.max() + 1, int)
        unit_splits[self.units] = splits
        if splits.any() and np.array_equal(unit_splits[self.units], splits):
            return splits % RULE_FOLD_COUNT
        return assign_folds(self.truth, self.units, RULE_FOLD_COUNT)


def fit_rule_in_training_split(validator: CrossValidator, sample: Sample, plan: SplitPlan) -> Rule | None:
    """Return the specimens' rule from inner folds, if `plan` has one split, whose training rows it never tests."""
    if not sample.by or not plan.splits or len(plan.splits) > 1:
        return None
    train, folds = plan.splits[0].train, np.full(len(sample.y), -1)
    folds[train] = assign_folds(sample.pool_truth().truth[train], sample.units[train], RULE_FOLD_COUNT)
    splits = [Split(train & (folds != fold), folds == fold) for fold in range(folds.max() + 1)]
    if not all(np.isin(sample.y[test], sample.y[inner_train]).all() for inner_train, test in splits):
        return None  # a class has a single unit
    split_indices, test_indices = np.nonzero([split.test for split in splits])
    inner_plan = SplitPlan(plan.protocol, splits, test_indices, split_indices, {})
    return HeldOutScores(sample, inner_plan, validator.predict_held_out(splits)).fit_rule()
