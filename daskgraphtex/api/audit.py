"""`audit`: duplicates, suspect labels, outliers and clusters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..config.options import ClusterOptions, SlurmOptions, parse_arguments
from ..evaluation.audit import AuditFindings
from ..evaluation.source import FeatureInput, FeatureSource
from ..execution.session import DaskClient, open_session
from ..features.selection import Selection
from ..features.targets import Target
from ..formatting import format_count
from ..io.storage import PathLike
from ..io.tables import to_records


@dataclass(kw_only=True, repr=False)
class Audit:
    """The result of `audit`, by image id.

    Attributes
    ----------
    duplicates : each set of files that hold the same image.
    conflicting_duplicates : those of the sets whose labels disagree.
    suspect_labels : `image`, `label`, `suggested` and `score`, most suspect first. The score is the estimated
        probability that the label is wrong, and labels are listed from 0.25.
        `strong` marks a score of 0.99 or more for an image that is also a typical one of the suggested class.
    outliers : `image` and `score`, farthest first. The score is the neighbour distance divided by the median one.
    clusters : largest first, each with its most typical image first.
    to_label : unlabelled images, ordered so that any prefix is representative of the rest.
    """

    features: str
    rows: int
    left_out: dict[str, int]
    duplicates: list[list[str]]
    conflicting_duplicates: list[list[str]]
    suspect_labels: pd.DataFrame
    outliers: pd.DataFrame
    clusters: list[list[str]]
    to_label: list[str]
    notes: list[str]

    @classmethod
    def from_findings(cls, findings: AuditFindings, ids: np.ndarray) -> Audit:
        """Replace the row indices in `findings` by their image `ids`."""
        duplicates = [ids[rows].tolist() for rows in findings.duplicate_sets]
        suspect_labels, outliers = (
            frame.assign(row=ids[frame["row"].to_numpy(int)]).rename(columns={"row": "image"}).reset_index(drop=True)
            for frame in (findings.suspect_labels, findings.outliers)
        )
        return cls(
            features=findings.features,
            rows=len(findings.sample.rows),
            left_out=findings.sample.exclusion_counts,
            duplicates=duplicates,
            conflicting_duplicates=duplicates[: findings.conflict_count],
            suspect_labels=suspect_labels,
            outliers=outliers,
            clusters=[ids[rows].tolist() for rows in findings.clusters],
            to_label=ids[findings.rows_to_label].tolist(),
            notes=findings.notes,
        )

    def summary(self) -> dict[str, Any]:
        """Return every attribute as JSON values."""
        return vars(self) | {"suspect_labels": to_records(self.suspect_labels), "outliers": to_records(self.outliers)}

    def problems(self) -> list[str]:
        """Return a phrase for each kind of problem that was found."""
        conflict_count, strong_count = len(self.conflicting_duplicates), int(self.suspect_labels["strong"].sum())
        conflicts = f" ({conflict_count} with labels that disagree)" if conflict_count else ""
        kinds = (
            (len(self.duplicates), "set", f" of duplicates{conflicts}"),
            (len(self.suspect_labels), "suspect label", f" ({strong_count or 'none'} strongly)"),
            (len(self.outliers), "outlier", ""),
        )
        return [format_count(count, noun) + suffix for count, noun, suffix in kinds if count]

    def __repr__(self) -> str:
        counts = [format_count(self.rows, "row"), *self.problems(), format_count(len(self.clusters), "cluster")]
        return f"Audit({', '.join(counts)})"


def audit(
    store: FeatureInput,
    features: str | None = None,
    *,
    where: str | None = None,
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
) -> Audit:
    """Find duplicates, suspect labels, outliers and clusters. Labels are not needed, and nothing is changed.

    Parameters
    ----------
    store, where : as for `evaluate`.
    features : one selection. By default every descriptor, concatenated.
    client, workers, scheduler, slurm, wait : where to run, as for `extract`.
    """
    (cluster_options,) = parse_arguments(locals(), ClusterOptions)
    source = FeatureSource(store)
    selection = Selection.parse_or_all(source.table, features)
    with open_session(cluster_options, client) as session, source.open_executor([selection], session) as executor:
        findings = AuditFindings.from_table(source.table, selection, where, executor, Target())
    return Audit.from_findings(findings, source.table.read_column("image"))
