"""Audit the rows of a table for duplicates, suspect labels, outliers and clusters."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ..datasets.collection import sort_naturally
from ..estimators.base import locate_chunks, submit_masked_rows, subsample_mask
from ..estimators.lda import MAX_CLASSES
from ..execution.executor import Executor
from ..features.selection import Selection
from ..features.table import FeatureTable
from ..features.targets import Target, get_regression_hint
from ..formatting import format_count, format_list
from .clustering import ReferenceSample, normalize_rows, score_outliers, select_representatives
from .label_noise import LabelChecks, check_labels
from .sample import Sample
from .scoring import describe_confounders

MAX_REFERENCE_ROWS, MAX_ROWS_TO_LABEL = 2048, 60
MIN_SUSPECT_SCORE, MIN_STRONG_SCORE = 0.25, 0.99  # probabilities that the label is wrong
TYPICAL_MARGIN_QUANTILE = 0.1  # of the suggested class's margins, which a strong suspect must reach
MIN_AGREEMENT = 0.8  # of labels with their held-out predictions, below which a note warns
SUSPECT_COLUMNS = ["row", "label", "suggested", "score", "strong"]
DUPLICATES_NOTE = "By default duplicates stay on one side of every split, so none needs deleting."


@dataclass
class AuditFindings:
    """The result of an audit. Rows are indices into the table."""

    features: str
    sample: Sample
    duplicate_sets: list[np.ndarray]  # the first `conflict_count` have labels that disagree
    conflict_count: int
    outliers: pd.DataFrame  # row and score
    clusters: list[np.ndarray]  # largest first, and each with its most typical row first
    rows_to_label: np.ndarray
    sampled_rows: np.ndarray
    sampled_points: np.ndarray  # their coordinates on the principal axes
    notes: list[str]
    suspect_labels: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=SUSPECT_COLUMNS))
    class_exemplars: dict[object, int] = field(default_factory=dict)  # a typical row of each class

    @classmethod
    def from_table(
        cls, table: FeatureTable, selection: Selection, where: str | None, executor: Executor, target: Target
    ) -> AuditFindings:
        """Audit the rows that satisfy `where`, with the column `target` as their labels."""
        sample = Sample.from_all_rows(table, selection.descriptor_names, where, target)
        rows, ids, is_labelled = sample.rows, sample.duplicate_ids, (sample.classes != "")[sample.y]
        chunks = locate_chunks(table.get_chunks(selection, rows))
        is_sampled = subsample_mask(~pd.Series(ids).duplicated().to_numpy(), MAX_REFERENCE_ROWS)
        sampled_features = submit_masked_rows(executor, chunks, is_sampled)
        reference = executor.submit(ReferenceSample.fit, sampled_features, ids[is_sampled])
        futures = [executor.submit(ReferenceSample.measure_rows, reference, chunk, ids[span]) for chunk, span in chunks]
        points = executor.gather([reference])[0].points
        distances, clusters, similarities = map(np.concatenate, zip(*executor.gather(futures), strict=True))

        is_outlier, scores = score_outliers(distances)
        outliers = pd.DataFrame({"row": rows, "score": scores.astype(float)})[is_outlier]
        order = np.lexsort((-similarities, clusters))
        is_candidate = ~(is_labelled | is_outlier)[is_sampled]
        representatives = select_representatives(normalize_rows(points[is_candidate]), MAX_ROWS_TO_LABEL)
        duplicate_sets, conflict_count = _find_duplicate_sets(sample, is_labelled)
        findings = cls(
            features=selection.text,
            sample=sample,
            duplicate_sets=duplicate_sets,
            conflict_count=conflict_count,
            outliers=outliers.sort_values("score", ascending=False, kind="stable"),
            clusters=sorted(np.split(rows[order], np.flatnonzero(np.diff(clusters[order])) + 1), key=len, reverse=True),
            rows_to_label=rows[is_sampled][is_candidate][representatives],
            sampled_rows=rows[is_sampled],
            sampled_points=points,
            notes=table.get_duplicate_notes() + ([DUPLICATES_NOTE] if duplicate_sets else []),
        )
        if (sample.classes != "").sum() < 2:
            return findings
        labelled = sample.select_rows(is_labelled)
        if len(classes := labelled.classes) > min(MAX_CLASSES, len(labelled.y) / 2):
            note = f"Labels were not checked: {len(labelled.y)} rows fall into {len(classes)} classes."
            findings.notes.append(f"{note} {get_regression_hint(target.name, classes)}".strip())
            return findings
        labelled_chunks = table.get_chunks(selection, labelled.rows)
        checks = check_labels(executor, labelled_chunks, labelled.y, selection.get_origins(), labelled.units)
        findings.notes += describe_confounders(table, labelled)
        findings._add_label_checks(labelled, checks)
        return findings

    @property
    def is_unlabelled(self) -> bool:
        """Whether most rows have no label."""
        return bool((self.sample.classes == "")[self.sample.y].mean() > 0.5)

    def _add_label_checks(self, sample: Sample, checks: LabelChecks) -> None:
        """Set `suspect_labels` and `class_exemplars` from the `checks` of the labelled `sample`, and add notes."""
        classes, y, scores = sample.classes, sample.y, checks.error_probability
        is_checked = np.isfinite(scores)
        is_agreed = is_checked & (checks.predicted == y)
        class_margins = pd.Series(checks.margin, sample.rows)[is_agreed].groupby(y[is_agreed])
        # A mislabelled image is a typical one of another class. An outlier is merely unlike its own.
        typical_margins = class_margins.quantile(TYPICAL_MARGIN_QUANTILE).reindex(checks.alternative).to_numpy()
        is_strong = (scores >= MIN_STRONG_SCORE) & (checks.margin >= typical_margins)
        order = np.lexsort((-checks.margin, -scores))  # the margin orders the scores that round to 1
        order = order[scores[order] >= MIN_SUSPECT_SCORE]
        columns = (array[order] for array in (sample.rows, classes[y], classes[checks.alternative], scores, is_strong))
        self.suspect_labels = pd.DataFrame(dict(zip(SUSPECT_COLUMNS, columns, strict=True)))
        median_rows = class_margins.agg(lambda margins: margins.sort_values().index[len(margins) // 2])
        self.class_exemplars = dict(zip(classes[median_rows.index], map(int, median_rows), strict=True))
        if not is_checked.all():
            self.notes.append(
                f"{format_count(int((~is_checked).sum()), 'label')} could not be checked, in "
                f"{format_list(sort_naturally(classes[np.unique(y[~is_checked])]))}. "
                "A class needs two or more images, in different groups."
            )
        if is_agreed.sum() < MIN_AGREEMENT * is_checked.sum():
            self.notes.append(
                f"Only {is_agreed.sum() / is_checked.sum():.0%} of the labels agree with their held-out predictions, "
                "so the classes are hard to tell apart, and wrong labels can go unnoticed."
            )


def _find_duplicate_sets(sample: Sample, is_labelled: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Return the rows of each set of duplicates, first those whose labels disagree, and the number of those."""
    ids = sample.duplicate_ids
    label_counts = pd.Series(sample.y[is_labelled]).groupby(ids[is_labelled]).nunique()
    conflicting_ids, is_repeated = set(label_counts.index[label_counts > 1]), np.bincount(ids)[ids] > 1
    sets = pd.Series(rows := sample.rows[is_repeated]).groupby(ids[is_repeated]).indices
    return [rows[sets[key]] for key in sorted(sets, key=lambda key: key not in conflicting_ids)], len(conflicting_ids)
