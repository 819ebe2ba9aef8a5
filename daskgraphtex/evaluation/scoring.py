"""Turn held-out predictions into an `Evaluation`, with the baseline and the notes that qualify its score.

A confounder is metadata of the image files that predicts the target without any texture.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ..datasets.collection import sort_naturally
from ..errors import Refused
from ..estimators.auto import AutoChoice
from ..estimators.base import MAX_SCORE_VALUES, ScoredPredictions, Split, assign_folds, subsample_mask
from ..features.selection import Selection
from ..features.table import FILE_PROPERTY_COLUMNS, FeatureTable
from ..features.targets import Target, get_regression_hint
from ..formatting import format_count, format_list
from .answers import Answers, HeldOutScores, Rule
from .metrics import (
    Evaluation,
    compute_classification_metrics,
    compute_positive_metrics,
    compute_regression_metrics,
    find_rare_classes,
)
from .pooling import build_specimen_columns
from .ranking import compute_ranking_metrics
from .rules import OperatingPoint
from .sample import Sample
from .splitters import SplitPlan
from .units import find_leaking_rows

ALL_METADATA = "file metadata"
MIN_CELL_ROWS, FOLD_COUNT, MAX_SPLITS, MAX_TRAINING_ROWS = 5, 10, 20, 10_000
MIN_STANDARD_ERRORS, DECISIVE_ERROR_REDUCTION = 3, 0.5
MIN_HIDDEN_RECALL_GAP = 0.25  # below the accuracy, for a rare class to be named


@dataclass(eq=False)
class Scorer:
    """Scores the predictions of any number of methods on the same rows and splits."""

    table: FeatureTable
    sample: Sample
    plan: SplitPlan
    target: Target
    where: str | None
    operating_point: OperatingPoint | None = None

    @cached_property
    def answer_plan(self) -> SplitPlan:
        """The plan that tests one row for each answer."""
        return self.plan.group_by_specimen(self.sample)[1]

    @cached_property
    def notes(self) -> list[str]:
        table, sample, splits = self.table, self.sample, self.plan.splits
        notes = [
            *self.target.describe_reading(table),
            *_iter_link_notes(sample, splits),
            *_iter_class_notes(sample, splits),
        ]
        hint = "" if self.target.is_number else get_regression_hint(self.target.name, sample.classes)
        return list(filter(None, [*notes, *describe_confounders(table, sample), hint, *table.get_duplicate_notes()]))

    @cached_property
    def baseline(self) -> tuple[float, str | None]:
        """The best confounder's held-out score and its name, or else the majority class's or the mean's, and None."""
        sample, test_indices = self.sample.pool_truth(), self.answer_plan.test_indices
        majority_fraction = float(np.bincount(sample.y[test_indices]).max() / len(test_indices))
        baselines: list[tuple[float, str | None]] = [(0.0 if self.target.is_number else majority_fraction, None)]
        for name, metadata in _read_metadata(self.table, sample).items():
            if (score := _score_metadata(metadata, sample, self.answer_plan.splits, test_indices)) is not None:
                baselines.append((score, name))
        return max(baselines, key=lambda baseline: baseline[0])

    def score_predictions(
        self, predictions: ScoredPredictions, features: str, classifier: str, rule: Rule | None = None
    ) -> Evaluation:
        """Return the evaluation of `predictions` for `plan.test_indices`. `rule` comes from the training rows."""
        sample, plan = self.sample, self.plan
        answers = HeldOutScores(sample, plan, predictions, self.operating_point).cross_fit_answers(rule)
        is_cross_validated = bool(plan.split_indices.any()) or len(plan.test_indices) == len(sample.y)
        fields = measure_answers(self.table, sample, plan, answers, is_cross_validated)
        fields["notes"] = self.notes + fields["notes"]
        return Evaluation(
            features=features,
            classifier=classifier,
            protocol=plan.protocol.spec(),
            where=self.where,
            target=self.target.name,
            baseline=self.baseline[0],
            confounder=self.baseline[1],
            **fields,
        )


def check_score_limit(sample: Sample, augmented_count: int = 0) -> None:
    """Refuse `by` or `positive` for a sample whose class scores are too many to keep."""
    row_count = len(sample.y) + augmented_count
    if (sample.by or sample.positive is not None) and row_count * len(sample.classes) > MAX_SCORE_VALUES:
        raise Refused(
            f"--by and --positive take up to {MAX_SCORE_VALUES:,} rows × classes, not {row_count:,} × "
            f"{len(sample.classes):,}. Select fewer with --where."
        )


def measure_answers(
    table: FeatureTable, sample: Sample, plan: SplitPlan, answers: Answers, is_cross_validated: bool
) -> dict[str, Any]:
    """Return the `Evaluation` fields that follow from `answers` for the test rows of `plan`.

    `answers.probabilities` may lack the last classes of `sample`, which the model does not know.
    """
    is_number, pooled_sample = sample.numeric_targets is not None, sample.pool_truth()
    answer_plan = plan.group_by_specimen(sample)[1]
    test_indices, split_indices, truth = answer_plan.test_indices, answer_plan.split_indices, pooled_sample.truth
    ids = table.read_column("image")[sample.rows]
    names = ids if sample.by_values is None else sample.by_values
    columns = {sample.by or "image": names[test_indices], "split": split_indices}
    fields: dict[str, Any] = {
        "by": sample.by,
        "rows": len(sample.y) - sum(plan.exclusion_counts.values()),
        "duplicates": sample.duplicate_count,
        "left_out": sample.exclusion_counts | plan.exclusion_counts,
        "notes": [],
    }
    if is_number:
        columns |= {"value": truth[test_indices], "predicted": answers.predicted}
        fields |= compute_regression_metrics(pooled_sample, test_indices, split_indices, answers.predicted)
    else:
        columns |= {"label": sample.classes[truth[test_indices]], "predicted": sample.classes[answers.predicted]}
        fields |= _measure_classes(pooled_sample, answer_plan, answers, is_cross_validated)
    for name, column in zip(
        sample.classes, () if answers.probabilities is None else answers.probabilities.T, strict=False
    ):
        columns[f"probability_{name}"] = column
    if sample.by:
        columns |= build_specimen_columns(answers.row_counts, answers.deciding_rows, ids[plan.test_indices])
        is_used = np.any([train | test for train, test in plan.splits], axis=0) if plan.splits else slice(None)
        classes = [] if is_number else sample.classes.tolist()
        fields["rows"] = len(pd.unique(names[is_used]))
        fields["pooling"] = {pooling.describe(classes): count for pooling, count in answers.poolings.most_common()}
    return fields | {"predictions": pd.DataFrame(columns).infer_objects()}


def _measure_classes(sample: Sample, plan: SplitPlan, answers: Answers, is_cross_validated: bool) -> dict[str, Any]:
    """Return the metrics of classes, and the notes on them. `plan` tests one row of `sample` for each answer."""
    rows, predicted = plan.test_indices, answers.predicted
    fields = compute_classification_metrics(sample, rows, plan.split_indices, predicted, is_cross_validated)
    fields["notes"] = list(_iter_rare_class_notes(fields["per_class"], fields["accuracy"]))
    if sample.positive is not None:
        fields |= compute_positive_metrics(sample, rows, predicted, is_cross_validated)
    if answers.probabilities is None:
        fields["notes"].append(f"There are no probabilities, as rows × classes exceed {MAX_SCORE_VALUES:,}.")
        return fields
    ranking_fields, per_class = compute_ranking_metrics(sample, rows, answers.probabilities, is_cross_validated)
    for name, metrics in per_class.items():
        fields["per_class"][name] |= metrics
    return fields | ranking_fields


def _iter_rare_class_notes(per_class: dict[str, dict[str, Any]], accuracy: float) -> Iterator[str]:
    """Yield a note on the rare classes whose recall is far below the `accuracy`."""
    recalls = {name: per_class[name]["recall"] for name in find_rare_classes(per_class)}
    if hidden := [name for name, recall in recalls.items() if recall < accuracy - MIN_HIDDEN_RECALL_GAP]:
        listing = format_list(f"{name} {recalls[name]:.0%} of {per_class[name]['tested']}" for name in hidden)
        yield f"The accuracy hides the low recall of rare classes: {listing}."


def count_choices(choices: Iterable[AutoChoice], selection: Selection, table: FeatureTable) -> dict[str, int]:
    """Return `Evaluation.chosen` for the `choices` that `auto` made within `selection`, most frequent first."""
    names = (f"{estimator.spec()} on {selection.select_columns(table, mask).text}" for mask, estimator in choices)
    return dict(Counter(names).most_common())


def _iter_link_notes(sample: Sample, splits: list[Split] | None) -> Iterator[str]:
    """Yield notes on overlaps, specimens, leaks and duplicates. `splits` is None for leave-one-out."""
    leak_count = int(find_leaking_rows(sample.units, splits).sum())
    guarantee = "" if leak_count else " Each stays on one side of every split."
    scene_sizes = np.bincount(sample.scenes[sample.is_overlapping])
    if sample.is_gap.any():
        yield (
            "One scene of overlapping images holds a whole class, so by default it is cut into cells, with "
            f"{format_count(int(sample.is_gap.sum()), 'row')} left out between them. The score is then for new areas "
            "of the same scene, and new scenes can score far lower."
        )
    elif len(sizes := scene_sizes[scene_sizes > 1]):
        yield f"{sizes.sum()} images overlap another, in {format_count(len(sizes), 'scene')}.{guarantee}"
    if sample.specimen_source:
        specimens = f"{format_count(len({*sample.specimens} - {''}), 'specimen')} in {sample.specimen_source}"
        evidence = "the images of each are more alike than others of their class"
        yield f"Found {specimens}: {evidence}.{guarantee} If they are not specimens, pass --no-groups."
    elif not sample.has_groups and not sample.by and not len(scene_sizes):
        yield "There are no groups, so every image is taken for a separate specimen."
    if leak_count:
        link, setting = ("group, scene or specimen", ":apart=all") if sample.has_inferred_links else ("group", "")
        yield (
            f"{format_count(leak_count, 'tested row has', 'tested rows have')} a duplicate or a row of the same "
            f"{link} among the training rows, which inflates the score. kfold{setting} keeps them on one side."
        )
    if count := sample.duplicate_count:
        duplicates = format_count(count, "image is a duplicate of another", "images are duplicates of others")
        guarantee = "" if leak_count else " No image is both trained on and tested."
        yield f"{duplicates}.{guarantee} The report lists the duplicates."


def _iter_class_notes(sample: Sample, splits: list[Split] | None) -> Iterator[str]:
    """Yield notes on the classes that a split tests without training on them, and on those that none tests."""
    is_untrained, is_untested = np.bincount(sample.y) == 1, np.zeros(len(sample.classes), bool)
    if splits is not None:
        counts = [[np.bincount(sample.y[side], minlength=len(sample.classes)) for side in split] for split in splits]
        is_trained, is_tested = np.swapaxes(counts, 0, 1) > 0  # splits × classes
        is_untrained, is_untested = (is_tested & ~is_trained).any(axis=0), ~is_tested.any(axis=0)
    if is_untrained.any():
        classes = format_list(sort_naturally(sample.classes[is_untrained]))
        advice = "A class needs two or more images, in different groups and scenes."
        yield f"Tested with no training row of their class, and so counted wrong: {classes}. {advice}"
    if is_untested.any():
        yield f"Never tested: {format_list(sort_naturally(sample.classes[is_untested]))}."


def describe_confounders(table: FeatureTable, sample: Sample) -> list[str]:
    """Return a note for each kind of file metadata that predicts the target, or identifies some of its classes."""
    notes: list[str] = []
    consequence = "so the score may measure how the files were saved, and not their texture."
    for name, metadata in _read_metadata(table, sample).items():
        if name == ALL_METADATA and notes:
            continue
        subject = f"{name.capitalize()} alone predicts"
        if _score_metadata(metadata, sample, None, np.arange(len(sample.y))) is not None:
            target = "the labels" if sample.numeric_targets is None else sample.classes[0]
            notes.append(f"{subject} {target}, {consequence}")
        elif len(classes := _find_identified_classes(metadata, sample)):
            notes.append(f"{subject} the label of {format_list(sort_naturally(classes))}, {consequence}")
    return notes


def _read_metadata(table: FeatureTable, sample: Sample) -> dict[str, np.ndarray]:
    """Return a rows × columns matrix for each kind of metadata that varies, and last one for all kinds together."""
    if not table.has_files:
        return {}
    width, height, formats, bits = (table.read_column(name)[sample.rows] for name in FILE_PROPERTY_COLUMNS)
    columns = {
        "image size": [width, height, width.astype(float) * height, width / np.maximum(height, 1)],
        "file format": [pd.factorize(formats, sort=True)[0]],
        "bit depth": [bits],
    }
    # 0 is an unknown profile, which depends on when a row was extracted and not on its file.
    if (profiles := table.read_colour_profiles()[sample.rows]).all():
        columns["colour profile"] = [pd.factorize(profiles, sort=True)[0]]
    matrices = {name: np.column_stack(values).astype(np.float32) for name, values in columns.items()}
    matrices = {name: matrix for name, matrix in matrices.items() if np.ptp(matrix, axis=0).any()}
    return matrices | ({ALL_METADATA: np.hstack(list(matrices.values()))} if len(matrices) > 1 else {})


def _score_metadata(
    metadata: np.ndarray, sample: Sample, splits: list[Split] | None, test_indices: np.ndarray
) -> float | None:
    """Return the held-out accuracy or R² of a decision tree on `metadata`. None means no better than a constant.

    The gain must exceed `MIN_STANDARD_ERRORS` between units, or be decisive: few units cannot reach significance.
    """
    truth, is_number = sample.truth[test_indices], sample.numeric_targets is not None

    def compute_losses(predicted: np.ndarray) -> np.ndarray:
        return (predicted - truth) ** 2 if is_number else (predicted != truth).astype(float)

    # Small leaves suit exact values, and large leaves a noisy trend in the size.
    leaf_sizes = (1, max(min(len(metadata), MAX_TRAINING_ROWS) // 20, MIN_CELL_ROWS))
    predictions = (_cross_validate_tree(metadata, sample, splits, test_indices, size) for size in leaf_sizes)
    losses = min(map(compute_losses, predictions), key=np.sum)
    constant_losses = compute_losses(np.full_like(truth, truth.mean() if is_number else np.bincount(truth).argmax()))
    gains = np.bincount(sample.units[test_indices], constant_losses - losses)
    threshold = min(MIN_STANDARD_ERRORS * np.linalg.norm(gains), DECISIVE_ERROR_REDUCTION * constant_losses.sum())
    return None if gains.sum() <= threshold else float(1 - losses.mean() / (truth.var() if is_number else 1))


def _cross_validate_tree(
    metadata: np.ndarray, sample: Sample, splits: list[Split] | None, test_indices: np.ndarray, leaf_size: int
) -> np.ndarray:
    """Return the prediction for each of `test_indices`. Folds by unit replace more than `MAX_SPLITS` splits."""
    tree_class = DecisionTreeClassifier if sample.numeric_targets is None else DecisionTreeRegressor

    def predict_test_rows(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        train = subsample_mask(train, MAX_TRAINING_ROWS)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            tree = tree_class(min_samples_leaf=leaf_size, random_state=0).fit(metadata[train], sample.truth[train])
        return tree.predict(metadata[test])

    if splits is not None and len(splits) <= MAX_SPLITS:
        return np.concatenate([predict_test_rows(train, test) for train, test in splits if test.any()])
    folds, predicted = assign_folds(sample.truth, sample.units, FOLD_COUNT), np.zeros_like(sample.truth)
    if not folds.any():  # a single unit cannot be held out
        folds = np.arange(len(folds)) % FOLD_COUNT
    for fold in np.unique(folds):
        predicted[folds == fold] = predict_test_rows(folds != fold, folds == fold)
    return predicted[test_indices]


def _find_identified_classes(metadata: np.ndarray, sample: Sample) -> np.ndarray:
    """Return the classes with 80% of their rows in values of `metadata` that are 90% specific to that class."""
    class_sizes, codes = np.bincount(sample.y), np.unique(metadata, axis=0, return_inverse=True)[1]
    cells = pd.DataFrame({"value": codes, "y": sample.y}).value_counts().reset_index()
    purity = cells["count"] / cells.groupby("value")["count"].transform("sum")
    is_specific = (purity >= 0.9) & (purity > class_sizes[cells["y"]] / class_sizes.sum() + 0.05)
    cells = cells[is_specific & (cells["count"] >= MIN_CELL_ROWS)]
    return sample.classes[np.bincount(cells["y"], cells["count"], len(class_sizes)) >= 0.8 * class_sizes]
