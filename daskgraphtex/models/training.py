"""Training an image model: its augmentation, its held-out scores and its calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

import numpy as np
import pandas as pd

from ..errors import Refused
from ..estimators.auto import Auto, AutoChoice, AutoValidator
from ..estimators.base import (
    MAX_SCORE_VALUES,
    Estimator,
    FitContext,
    ScoredPredictions,
    Split,
    locate_chunks,
    predict_masked_rows,
)
from ..estimators.lda import LDA
from ..estimators.linear import LinearClassifier
from ..estimators.novelty import MahalanobisNovelty
from ..evaluation import calibration
from ..evaluation.answers import HeldOutScores, Rule
from ..evaluation.calibration import Calibration, clip_to_bounds, infer_bounds
from ..evaluation.display_names import describe_choice
from ..evaluation.metrics import Evaluation
from ..evaluation.rules import ClassRule, NumberRule, OperatingPoint
from ..evaluation.sample import Sample
from ..evaluation.scoring import Scorer, check_score_limit, count_choices
from ..evaluation.source import FeatureSource
from ..evaluation.splitters import FixedSplit, SplitPlan, SplitProtocol, choose_default_protocol
from ..evaluation.units import has_leak
from ..execution.executor import Executor
from ..execution.session import ClusterSession
from ..features.pipeline import FeaturePipeline
from ..features.selection import Selection
from ..features.targets import Target
from ..formatting import format_list
from ..images.transforms import AUGMENTATIONS
from ..progress import log_info
from .augmentation import Augmentations, AugmentationValidator, format_augmentations
from .augmented_features import (
    NO_AUGMENTED_FEATURES,
    AugmentedFeatures,
    compute_augmented_features,
    select_rows_to_augment,
)
from .image_model import Model
from .input_requirements import infer_input_requirements
from .training_images import TrainingImages

FOLD_COUNT = 5
SCORE_FIELDS = (
    "protocol",
    "accuracy",
    "balanced_accuracy",
    "chance",
    "r2",
    "rmse",
    "mae",
    "baseline",
    "confounder",
    "by",
    "positive",
    "auc",
    "average_precision",
    "sensitivity",
    "specificity",
)
MIN_THRESHOLD_UNITS = 3
MAX_EXTRA_SPLITS = 20  # each split of a job's own protocol takes several fits to the augmented rows

# A split plan, the predictions for its test rows, and the choice of `auto` in each split.
type HeldOut = tuple[SplitPlan, ScoredPredictions, list[AutoChoice]]


@dataclass
class TrainingRequest:
    """The validated arguments of `train`."""

    source: FeatureSource
    selection: Selection
    estimator: Estimator
    target: Target
    augment: bool = True
    ignore_split: bool = False
    where: str | None = None
    descriptors: Sequence[str] = ()
    protocol: SplitProtocol | None = None  # a job's own, by which the model is also evaluated
    by: str | None = None
    positive: object = None
    operating_point: OperatingPoint | None = None

    def train_model(self, session: ClusterSession) -> tuple[Model, list[Evaluation]]:
        """Return the model and its evaluations. The first is the most conservative valid one, and gives its scores."""
        selection = self.source.clear_stale_records(self.selection)
        augment = self.augment and bool(self.source.origin) and all(part.record for part in selection.parts)
        request = replace(self, selection=selection, augment=augment)
        row_factor = 1 + augment * len(AUGMENTATIONS)
        with self.source.open_executor([selection], session, row_factor=row_factor) as executor:
            if sample := self.find_one_class_sample():
                if self.by or self.positive is not None:
                    raise Refused("--by and --positive need two or more classes, and the training rows have fewer.")
                # Augmentation may produce the very defect that the model should detect.
                return _Trainer(replace(request, augment=False), sample, executor).train_one_class(), []
            names = selection.descriptor_names
            sample = Sample.from_table(self.source.table, names, self.where, self.target, self.by, self.positive)
            return _Trainer(request, sample, executor).train_supervised(session)

    def find_one_class_sample(self) -> Sample | None:
        """Return the training rows if they are all of one class, or all unlabelled."""
        names = self.selection.descriptor_names
        return Sample.from_single_class(self.source.table, names, self.where, self.target, self.ignore_split)

    def build_plan(self, full_sample: Sample) -> tuple[Sample, SplitPlan, SplitPlan | None]:
        """Return the training rows of `full_sample`, their cross-validation, and the collection's own split, if any.

        Raise `Refused` for too few or too many rows.
        """
        sample, fixed_split = full_sample, None
        if not self.ignore_split and (protocol := FixedSplit.from_sample(full_sample)):
            fixed_split = self.plan_splits(full_sample, protocol)
            sample = full_sample.select_rows(cast(list[Split], fixed_split.splits)[0].train)
        self._check_positive_rows(sample)
        if len(sample.classes) == 1 and sample.numeric_targets is None and sample.units.max() < 1:
            raise Refused(
                "A model of one class needs two or more images that are not duplicates or of one group, to learn how "
                f"far a new one may differ. {sample.format_specimen_advice()}"
            )
        cross_validation = self.plan_splits(sample, choose_default_protocol(sample, self.estimator, FOLD_COUNT))
        augmented_count = len(select_rows_to_augment(len(sample.y), self.estimator)) * len(AUGMENTATIONS) * self.augment
        for estimator in (self.estimator.bind_classes(sample.classes), MahalanobisNovelty()):
            estimator.check_size(len(sample.y) + augmented_count, self.selection.feature_count, len(sample.classes))
        check_score_limit(sample, augmented_count)
        return sample, cross_validation, fixed_split

    def _check_positive_rows(self, sample: Sample) -> None:
        """Refuse a positive class that `sample` lacks, or too few units to choose the threshold on."""
        if sample.positive is not None and sample.positive not in sample.classes.tolist():
            raise Refused(f'--positive: no training row is of the class "{sample.positive}". Try --ignore-split.')
        if point := self.operating_point:
            unit_count = len(np.unique(sample.units[(sample.y == sample.positive_index) == point.is_sensitivity]))
            if unit_count < MIN_THRESHOLD_UNITS:
                side = "positive" if point.is_sensitivity else "negative"
                raise Refused(
                    f"--{point.name} needs {MIN_THRESHOLD_UNITS} or more {side} specimens "
                    f"to choose a threshold on, not {unit_count}. {sample.format_specimen_advice()}"
                )

    def plan_splits(self, sample: Sample, protocol: SplitProtocol) -> SplitPlan:
        feature_count = self.selection.feature_count
        return SplitPlan.from_protocol(sample, self.estimator, protocol, feature_count, requires_refit=True)


class _Trainer:
    """Carries out a request. `sample` holds the training rows of `full_sample`."""

    def __init__(self, request: TrainingRequest, full_sample: Sample, executor: Executor) -> None:
        self.request, self.full_sample, self.executor, self.table = request, full_sample, executor, request.source.table
        self.sample, self.cross_validation, self.fixed_split = request.build_plan(full_sample)
        self.is_regression = request.target.is_number
        self.selection, self.estimator = request.selection, request.estimator  # `auto` replaces them by its choice
        self.choice: AutoChoice | None = None
        self.augmentations: Augmentations = ()
        self.bounds = infer_bounds(self.sample.truth, self.sample.units) if self.is_regression else (None, None)

    def train_one_class(self) -> Model:
        """Return a model that only measures novelty."""
        sample, feature_count, self.estimator = self.sample, self.selection.feature_count, LDA()
        labelling = f'are of one class, "{sample.classes[0]}"' if sample.classes[0] != "" else "have no label"
        log_info(f"The {len(sample.y)} training rows {labelling}, so the model only measures novelty.")
        validator = self._create_validator(sample, NO_AUGMENTED_FEATURES, self.cross_validation)
        distances = validator.compute_distances(())
        if (is_outlier := calibration.find_outliers(distances)).any():
            ids = self.table.read_column("image")[sample.rows[self.cross_validation.test_indices[is_outlier]]]
            log_info(f"Outliers that do not count towards the novelty threshold: {format_list(ids)}.")
        constant_model = LinearClassifier(np.zeros(feature_count), np.zeros((1, feature_count)), np.zeros(1))
        model = self._build_model(validator, constant_model, distances[~is_outlier])
        return replace(model, classifier="none")

    def train_supervised(self, session: ClusterSession) -> tuple[Model, list[Evaluation]]:
        sample, fixed_split = self.sample, self.fixed_split
        if fixed_split:
            test_count = len(fixed_split.test_indices)
            log_info(f"Training on {len(sample.y)} rows and testing on {test_count}, by the collection's split.")
        extra_split_plans = self._list_extra_split_plans()
        if isinstance(self.estimator, Auto):
            (choice,) = self._create_search(sample).search([np.ones(len(sample.y), bool)])
            self.choice, self.estimator = choice, choice.estimator
            self.selection = self.selection.select_columns(self.table, choice.column_mask)
            log_info(f"Chose {describe_choice(self.estimator.spec(), self.selection.text)}.")

        augmented = self._compute_augmented_features(session)
        validator = self._create_validator(sample, augmented, self.cross_validation)
        self.augmentations = validator.choose_augmentations()
        fitted_model = validator.target_validator.submit_fit(validator.select_rows(self.augmentations))
        predictions = self._clip(validator.predict_held_out(self.augmentations))
        distances = validator.compute_distances(self.augmentations)
        if self.request.augment:
            log_info(f"Augmentations: {format_augmentations(self.augmentations) or 'none'}.")
        if dropped := format_augmentations([name for name in validator.available if name not in self.augmentations]):
            log_info(f"Augmentations left out, as they lower the score on the original images: {dropped}.")

        if fixed_split:
            held_out = [self._predict_test_rows(fixed_split, fitted_model)]
        else:
            held_out = [self._cross_validate(self.cross_validation, validator)]
        full_indices = np.searchsorted(self.full_sample.rows, sample.rows)
        augmented = augmented._replace(source_rows=full_indices[augmented.source_rows])
        for plan in extra_split_plans:
            held_out.append(self._cross_validate(plan, self._create_validator(self.full_sample, augmented, plan)))

        model = self._build_model(validator, fitted_model, distances)
        row_sample, plan = replace(sample, by=None, by_values=None), self.cross_validation
        specimen_rule = self._fit_specimen_rule(predictions)
        if self.is_regression:
            residuals = validator.truth - (predictions if fixed_split else self._clip(held_out[0][1])).predicted
            model.interval = calibration.compute_interval_offsets(residuals, sample.units[plan.test_indices])
            model.specimen_number_rule = cast(NumberRule | None, specimen_rule)
        else:
            is_correct = predictions.predicted == validator.truth
            model.calibration = Calibration.fit(predictions.margin, distances, is_correct, len(sample.classes))
            model.specimen_class_rule = cast(ClassRule | None, specimen_rule)
            if point := self.request.operating_point:
                model.row_rule = cast(ClassRule, HeldOutScores(row_sample, plan, predictions, point).fit_rule())
        rule = specimen_rule if sample.by else model.row_rule
        # The lowest score comes first, but any with a leak come last.
        scored = sorted((self._score(item, rule) for item in held_out), key=lambda item: item[:2])
        evaluations = [evaluation for *_, evaluation in scored]
        return replace(model, **{name: getattr(evaluations[0], name) for name in SCORE_FIELDS}), evaluations

    def _fit_specimen_rule(self, predictions: ScoredPredictions) -> Rule | None:
        """Return the rule for the values of `by`, or else for the groups or the inferred specimens.

        Without `by`, return None if there are none of those, or if one has several classes.
        """
        sample = self.sample
        if not sample.by:
            has_scores = self.is_regression or predictions.scores.shape[1]
            if not has_scores or not (sample.has_groups or sample.specimen_source):
                return None
            names = sample.specimens if sample.specimen_source else sample.groups
            keys = np.where(names == "", -1 - np.arange(len(names)), pd.factorize(names)[0])
            sample = replace(sample, by="group", by_values=keys)
            try:
                sample.pool_truth()
            except Refused:
                return None
        scores = HeldOutScores(sample, self.cross_validation, predictions, self.request.operating_point)
        rule = scores.fit_rule()
        if isinstance(rule, NumberRule):
            residuals = scores.truth - clip_to_bounds(scores.cross_fit_answers().predicted, self.bounds)
            rule = replace(rule, interval=calibration.compute_interval_offsets(residuals, scores.units))
        return rule

    def _clip(self, predictions: ScoredPredictions) -> ScoredPredictions:
        return predictions._replace(predicted=clip_to_bounds(predictions.predicted, self.bounds))

    def _build_model(self, validator: AugmentationValidator, fitted_model: Any, distances: np.ndarray) -> Model:
        """Return the model without scores or calibration. `fitted_model` may be a future; `distances` are held out."""
        sample, selection, source = self.sample, self.selection, self.request.source
        novelty_model = validator.novelty_validator.submit_fit(validator.select_rows(self.augmentations))
        fitted_model, novelty_model = self.executor.gather([fitted_model, novelty_model])
        is_scorable = self.is_regression or len(sample.classes) > 1
        training_images = (
            TrainingImages.from_rows(source, selection, sample.rows, self.executor) if is_scorable else None
        )
        return Model(
            features=selection.text,
            classifier=self.estimator.spec(),
            target=self.request.target.name,
            classes=[] if self.is_regression else sample.classes.tolist(),
            protocol=(self.fixed_split or self.cross_validation).protocol.spec(),
            alterations=list(self.augmentations),
            calibration=Calibration(0, 0),
            interval=(0, 0),
            bounds=self.bounds,
            novelty_threshold=calibration.compute_novelty_threshold(distances, sample.units.max() + 1),
            input_requirements=infer_input_requirements(source, selection, sample.rows),
            parts=selection.parts,
            fitted_model=fitted_model,
            novelty_model=novelty_model,
            training_images=training_images,
        )

    def _predict_test_rows(self, plan: SplitPlan, fitted_model: Any) -> HeldOut:
        """Return the predictions of the final model for the test rows of the collection's split."""
        chunks = self.table.get_chunks(self.selection, self.full_sample.rows[plan.test_indices])
        all_rows = np.ones((1, len(plan.test_indices)), bool)
        classes, all_classes = self.sample.classes, self.full_sample.classes
        can_keep_scores = not self.is_regression and len(plan.test_indices) * len(all_classes) <= MAX_SCORE_VALUES
        score_count = len(classes) if can_keep_scores else 0
        (predictions,) = predict_masked_rows(
            self.executor, [fitted_model], locate_chunks(chunks), all_rows, score_count
        )
        if len(classes) < len(all_classes):
            class_indices = pd.Index(all_classes).get_indexer(pd.Index(classes))
            predictions = predictions._replace(predicted=class_indices[predictions.predicted])
            if score_count:
                scores = np.full((len(plan.test_indices), len(all_classes)), -np.inf)
                scores[:, class_indices] = predictions.scores
                predictions = ScoredPredictions.from_scores(scores, 0.0, len(all_classes))
        return plan, predictions, [self.choice] if self.choice else []

    def _cross_validate(self, plan: SplitPlan, validator: AugmentationValidator) -> HeldOut:
        predicted = validator.predict_nested(self.augmentations)
        if not self.choice:
            return plan, predicted, []
        search = self._create_search(self.full_sample)
        return plan, validator.adjust_for_search(predicted, search, self.choice), search.choices

    def _score(self, held_out: HeldOut, rule: Rule | None) -> tuple[bool, float, Evaluation]:
        """Return whether the splits of `held_out` leak, its score and its evaluation. `rule` is the saved model's."""
        (plan, predictions, choices), request = held_out, self.request
        scorer = Scorer(self.table, self.full_sample, plan, request.target, request.where, request.operating_point)
        can_use_rule = plan is self.fixed_split and len(self.sample.classes) == len(self.full_sample.classes)
        names = request.selection.text, request.estimator.spec()
        evaluation = scorer.score_predictions(self._clip(predictions), *names, rule if can_use_rule else None)
        evaluation.threshold = rule.threshold if isinstance(rule, ClassRule) else None
        if point := request.operating_point:
            evaluation.operating_point = {point.name: point.rate}
        evaluation.augmentations = list(self.augmentations)
        evaluation.chosen = count_choices(choices, request.selection, self.table)
        return has_leak(self.full_sample.units, plan.splits), evaluation.score, evaluation

    def _list_extra_split_plans(self) -> list[SplitPlan]:
        """Return the split plans of the full sample that the model is evaluated on, besides its default one.

        If the collection's split has a unit on both sides, whole units are held out too. What is left of that split
        without those units may be a small or an easy part.
        """
        sample, default, protocols = self.full_sample, (self.fixed_split or self.cross_validation).protocol, []
        if isinstance(default, FixedSplit) and has_leak(sample.units, FixedSplit().iter_splits(sample)):
            log_info("The collection's split has specimens on both sides, so whole specimens are held out too.")
            protocols.append(choose_default_protocol(sample, self.estimator, FOLD_COUNT))
        if (extra := self.request.protocol) and not any(islice(extra.iter_splits(sample), MAX_EXTRA_SPLITS, None)):
            protocols.append(extra)
        by_spec = {protocol.spec(): protocol for protocol in protocols if protocol.spec() != default.spec()}
        return [self.request.plan_splits(sample, protocol) for protocol in by_spec.values()]

    def _compute_augmented_features(self, session: ClusterSession) -> AugmentedFeatures:
        if not self.request.augment or not (origin := self.request.source.origin):
            return NO_AUGMENTED_FEATURES
        store, selected_rows = origin.table.store, select_rows_to_augment(len(self.sample.y), self.request.estimator)
        trusted_paths, float_white = self.request.descriptors, store.header.float_white
        pipeline = FeaturePipeline.from_selection(self.selection.parts, trusted_paths, float_white)
        store_rows, on_dask = origin.rows[self.sample.rows], not self.executor.is_in_process
        return compute_augmented_features(store, pipeline, store_rows, selected_rows, session, keep_on_workers=on_dask)

    def _create_search(self, sample: Sample) -> AutoValidator:
        context = FitContext(Auto(), self.request.selection.get_origins(), sample.truth, sample.units)
        return AutoValidator(context, self.executor, self.table.get_chunks(self.request.selection, sample.rows))

    def _create_validator(self, sample: Sample, augmented: AugmentedFeatures, plan: SplitPlan) -> AugmentationValidator:
        estimator = self.estimator.bind_classes(None if self.is_regression else sample.classes)
        return AugmentationValidator(estimator, self.executor, self.table, self.selection, sample, augmented, plan)
