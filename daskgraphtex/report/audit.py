"""The report's section on the audit, and the manifests that list which images to label first."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
lazy from scipy.optimize import linear_sum_assignment
lazy from scipy.spatial.distance import cdist
lazy from sklearn.manifold import TSNE

from ..datasets.collection import COLLECTION_COLUMNS, iter_sources, sample_indices
from ..estimators.base import subsample_mask
from ..evaluation.audit import AuditFindings
from ..evaluation.clustering import normalize_rows
from ..formatting import escape_control_characters
from ..images.source import MISSING_MASK
from ..io.storage import open_atomic
from ..io.tables import format_csv
from ..store.reader import Store
from .rendering import redact_id

LABELLING_MANIFEST_NAME = "to-label.csv"
MAX_MOSAIC_IMAGES, CLUSTER_EXAMPLE_COUNT = 216, 8


def build_audit_section(store: Store, findings: AuditFindings, has_thumbnails: bool) -> dict[str, Any]:
    """Return the variables of `audit.html`.

    An unlabelled collection gets twice as many examples of each cluster, a mosaic, and the images to label first.
    """
    sample, is_unlabelled = findings.sample, findings.is_unlabelled
    labels = pd.Series(sample.classes[sample.y] if (sample.classes != "").sum() > 1 else "", sample.rows)
    clusters = [
        {
            "size": len(rows),
            "examples": rows[sample_indices(len(rows), CLUSTER_EXAMPLE_COUNT * (1 + is_unlabelled))].tolist(),
            "label_fractions": labels[rows].value_counts(normalize=True).drop("", errors="ignore").head(3).to_dict(),
        }
        for rows in findings.clusters
    ]
    mosaic = _build_mosaic(findings) if has_thumbnails and is_unlabelled else None
    manifest_uri = _format_manifest_uri(store, findings.rows_to_label) if is_unlabelled else None
    return {"findings": findings, "labels": labels, "clusters": clusters, "mosaic": mosaic, "manifest": manifest_uri}


def _build_mosaic(findings: AuditFindings) -> dict[str, Any]:
    """Arrange sampled rows on a grid by similarity: t-SNE, and then the assignment to cells of least displacement."""
    is_shown = subsample_mask(np.ones(len(findings.sampled_rows), bool), MAX_MOSAIC_IMAGES)
    rows, points = findings.sampled_rows[is_shown], normalize_rows(findings.sampled_points[is_shown])
    column_count = int(np.ceil(np.sqrt(1.5 * len(rows))))
    cells = np.column_stack(np.divmod(np.arange(len(rows)), column_count))[:, ::-1]
    if len(rows) > 4 and points.shape[1] > 1 and np.ptp(points, axis=0).any():
        embedding = TSNE(perplexity=min(20, len(rows) / 4), method="exact", random_state=0).fit_transform(points)
        embedding = (embedding - embedding.min(axis=0)) / np.ptp(embedding, axis=0).clip(1e-9) * cells.max(axis=0)
        rows = rows[linear_sum_assignment(cdist(cells, embedding, "sqeuclidean"))[1]]
    return {"column_count": column_count, "rows": rows.tolist()}


def _format_manifest_uri(store: Store, rows: np.ndarray) -> str:
    """Return a manifest of `rows` for the images' directory. Files outside it are omitted, to hide their location."""
    root, table = store.header.source, store.read_columns(COLLECTION_COLUMNS).iloc[rows]
    paths = [source.file.removeprefix(f"{root.rstrip('/')}/") for source, _ in iter_sources(root, table)]
    manifest = pd.DataFrame({"path": [path for path in paths if redact_id(path) == path], "label": ""})
    return "data:text/csv;charset=utf-8," + quote(_format_manifest(manifest))


def write_labelling_manifest(store: Store, first_rows: np.ndarray, output_directory: Path) -> str:
    """Write a manifest of every image with its label, group and mask, `first_rows` first, and return its path.

    An existing manifest is kept, since the user may have added labels to it.
    """
    if os.path.lexists(path := output_directory / LABELLING_MANIFEST_NAME):
        return path.as_posix()
    order = pd.unique(np.append(first_rows, np.flatnonzero(store.read_column("present"))).astype(int))
    table, header = store.read_columns(COLLECTION_COLUMNS).iloc[order], store.header
    sources, root = [source for source, _ in iter_sources(header.source, table)], f"{header.source}/"
    # A manifest's paths cannot hold these characters. `run` resolves relative paths against the store's source.
    prefix = root if "\\" in root or escape_control_characters(root) != root else ""
    masks = ("" if header.mask_location or source.mask == MISSING_MASK else source.mask for source in sources)
    columns = {"path": [source.file.removeprefix(prefix) for source in sources], "label": table["label"].tolist()}
    optional_columns = {"group": table["group"].tolist(), "mask": [mask.removeprefix(prefix) for mask in masks]}
    columns |= {name: values for name, values in optional_columns.items() if any(values)}
    with open_atomic(path) as file:
        file.write(_format_manifest(pd.DataFrame(columns)).encode())
    return path.as_posix()


def _format_manifest(table: pd.DataFrame) -> str:
    """Return `table` as CSV for a spreadsheet: with a byte order mark, and "./" before paths that resemble formulas."""
    table = table.drop_duplicates([name for name in ("path", "mask") if name in table])
    table = table.loc[np.array([escape_control_characters(path) == path for path in table["path"]], bool)]
    paths = [f"./{path}" if path[0] in "=@+-" or path[0].isspace() else path for path in table["path"]]
    return "\ufeff" + format_csv(table.assign(path=paths))
