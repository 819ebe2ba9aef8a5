"""`evaluate`: how well features predict classes or a number."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..config.options import ClusterOptions, Device, SlurmOptions, parse_arguments
from ..config.settings import Spec
from ..errors import Refused
from ..estimators.auto import AutoValidator
from ..estimators.base import Estimator
from ..estimators.registry import list_default_selections, resolve_estimator_and_target
from ..estimators.scikit import ScikitEstimator
from ..evaluation.answers import fit_rule_in_training_split
from ..evaluation.metrics import Evaluation
from ..evaluation.sample import Sample
from ..evaluation.scoring import Scorer, check_score_limit, count_choices
from ..evaluation.source import FeatureInput, FeatureSource
from ..evaluation.splitters import SplitPlan, SplitProtocol, Splitter, resolve_protocol
from ..evaluation.stored import compute_input_digest, save_evaluation
from ..execution.session import DaskClient, open_session
from ..features.pipeline import FeaturePipeline
from ..features.selection import Selection
from ..images.transforms import resolve_perturbations
from ..io.storage import PathLike
from ..models.augmentation import predict_perturbed
from ..models.augmented_features import compute_augmented_features


def evaluate(
    store: FeatureInput,
    features: Iterable[str] | str | None = None,
    classifier: Spec | Estimator | ScikitEstimator | None = None,
    protocol: Spec | SplitProtocol | Splitter | None = None,
    *,
    target: str | None = None,
    where: str | None = None,
    positive: str | int | None = None,
    by: str | None = None,
    alter: Iterable[Spec] | Spec = (),
    descriptors: Sequence[str] = (),
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
    device: Device | None = None,
) -> list[Evaluation]:
    """Cross-validate each selection of features, on the same rows and splits.

    Parameters
    ----------
    store : a store's path, in which the results are then saved. Or any part of `open_store`'s Dataset, or a DataArray
        of features with the coordinate `label`, and optionally `group` and `split`.
    features : selections such as "micrograph/Q39". By default each descriptor alone, or for "auto" all of them.
    classifier : a SPEC or any scikit-learn estimator. By default "lda", or "ridge" for a numeric target. "auto" chooses
        an estimator and a part of the selection within each split's training rows.
    protocol : a SPEC or any scikit-learn splitter. By default the collection's own split if it has one, else "loo"
        for LDA on independent images, and otherwise "kfold".
    target : the column to predict, in place of `label`. Numbers are predicted as numbers, if the classifier can.
    where : a condition on the rows, such as "group != 'site 2'".
    positive : the class to detect. It adds sensitivity and specificity, and AUC and average precision are its own.
    by : give one answer for each value of this column, such as "group", "parent" or "patient".
    alter : also test under each of these perturbations, such as "noise:sigma=5". It needs the store's images.
    descriptors : the import path of any descriptor of your own that the perturbed images need.
    client, workers, scheduler, slurm, wait, device : where to run, as for `extract`.

    Returns
    -------
    One `Evaluation` for each selection, followed by one for each of `alter`.
    """
    (cluster_options,) = parse_arguments(locals(), ClusterOptions)
    protocol, perturbations, source = resolve_protocol(protocol), resolve_perturbations(alter), FeatureSource(store)
    table, origin = source.table, source.origin
    requested_estimator, target_column = resolve_estimator_and_target(classifier, table, target)
    texts = [features] if isinstance(features, str) else list(features or ())
    texts = texts or list_default_selections(classifier, table.require_descriptors())
    selections = [Selection.parse(table, text) for text in texts]
    names = sorted({name for selection in selections for name in selection.descriptor_names})
    widths = [selection.feature_count for selection in selections]
    input_digest = compute_input_digest(source.store, names) if source.store else ""
    pipeline = _build_pipeline(source, selections, descriptors) if perturbations else None

    evaluations = []
    with (
        open_session(cluster_options, client) as session,
        source.open_executor(selections, session, row_factor=1 + len(perturbations)) as executor,
    ):
        sample = Sample.from_table(table, names, where, target_column, by, positive)
        check_score_limit(sample)
        estimator = requested_estimator.bind_classes(None if target_column.is_number else sample.classes)
        estimator.check_size(len(sample.y), max(widths), len(sample.classes))
        plan = SplitPlan.from_protocol(sample, estimator, protocol, max(widths), requires_refit=bool(perturbations))
        scorer = Scorer(table, sample, plan, target_column, where)
        if pipeline and origin:
            rows, tested, is_remote = origin.rows[sample.rows], np.unique(plan.test_indices), not executor.is_in_process
            perturbed = compute_augmented_features(
                origin.table.store, pipeline, rows, tested, session, perturbations, keep_on_workers=is_remote
            )

        for selection, start, stop in zip(selections, np.cumsum(widths) - widths, np.cumsum(widths), strict=True):
            chunks, origins = table.get_chunks(selection, sample.rows), selection.get_origins()
            validator = estimator.create_validator(executor, chunks, sample.truth, origins, sample.units)
            if plan.splits is None:
                predictions = [validator.predict_leave_one_out()]
            elif perturbations:
                predictions = predict_perturbed(validator, plan.splits, perturbed, slice(start, stop))
            else:
                predictions = [validator.predict_held_out(plan.splits)]
            choices = count_choices(validator.choices, selection, table) if isinstance(validator, AutoValidator) else {}
            rule = fit_rule_in_training_split(validator, sample, plan)
            for perturbation, predicted in zip([None, *perturbations], predictions, strict=True):
                evaluation = scorer.score_predictions(predicted, selection.text, requested_estimator.spec(), rule)
                evaluation.alter, evaluation.chosen = perturbation, choices
                evaluations.append(evaluation)
                if source.store:
                    is_repeatable = requested_estimator.has_spec and plan.protocol.has_spec
                    save_evaluation(source.store, evaluation, names, input_digest, is_repeatable)
    return evaluations


def _build_pipeline(source: FeatureSource, selections: list[Selection], descriptors: Sequence[str]) -> FeaturePipeline:
    """Return the pipeline that computes the features of all `selections`, concatenated, for a perturbed image."""
    parts = [part for selection in selections for part in source.clear_stale_records(selection).parts]
    if not source.origin or not all(part.record for part in parts):
        raise Refused("alter needs the images. Give a store, or a part of open_store's Dataset with its own values.")
    return FeaturePipeline.from_selection(parts, descriptors, source.origin.table.store.header.float_white)
