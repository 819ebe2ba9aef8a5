"""`similar`: the stored rows nearest to an image, by an exact search of each chunk."""

import os
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..config.options import ClusterOptions, Device, DiscoveryOptions, SlurmOptions, parse_arguments
from ..errors import Refused
from ..evaluation.similarity import DistanceMetric, fit_metric, read_row_sample
from ..execution.executor import open_executor
from ..execution.requirements import WorkerRequirements
from ..execution.session import ClusterSession, DaskClient, open_session
from ..features.queries import find_usable_rows, match_rows
from ..features.selection import Selection
from ..images.tiling import SLIDE_TILE_SIZE
from ..io.storage import PathLike, is_url
from ..store.probe import StoreProbe
from ..store.schema import PIXEL_SIZE
from ..store.table import StoredRows, StoreTable
lazy from ..datasets.discovery import discover_collection
lazy from ..features.pipeline import FeaturePipeline  # a stored id needs no decoders and no kernels


def similar(
    store: PathLike,
    image: PathLike,
    k: int = 5,
    *,
    features: str | None = None,
    where: str | None = None,
    descriptors: Sequence[str] = (),
    client: DaskClient | None = None,
    workers: int | None = None,
    scheduler: PathLike | None = None,
    slurm: SlurmOptions | None = None,
    wait: float | None = None,
    device: Device | None = None,
) -> pd.DataFrame:
    """Find the `k` rows of `store` that are nearest to `image`.

    Parameters
    ----------
    image : a stored id, which is then excluded from the result, or a file, which is read at the store's resolution.
    features : one selection. By default every descriptor, concatenated.
    where : a condition on the rows that may be returned.
    descriptors : the import path of any descriptor of your own that a new file needs.
    client, workers, scheduler, slurm, wait : a cluster to read on, as for `extract`. By default, local threads read.
    device : the device that describes an image file, as for `extract`.

    Returns
    -------
    The `image`, `label` and `distance` of each row, nearest first, and `pixel_size_um` if the store has any.
    """
    (cluster_options,) = parse_arguments(locals(), ClusterOptions)
    if k < 1:
        raise Refused(f"k should be 1 or more, not {k}.")
    selection = Selection.parse_or_all(table := StoreTable.open(store), features)
    usable_rows, _ = find_usable_rows(table, selection.descriptor_names)
    rows = usable_rows[match_rows(table, where)[usable_rows]] if where else usable_rows
    if not len(rows):
        raise Refused(f"No finished row of {table.name} satisfies --where {where}.")
    ids, labels = table.read_column("image"), table.read_column("label")
    query_rows = np.flatnonzero(ids == unicodedata.normalize("NFC", os.fspath(image)).replace("\\", "/"))
    with open_session(cluster_options, client) as session:
        if len(query_rows) and query_rows[0] in usable_rows:
            query, rows = table.read_rows(selection, query_rows)[0], rows[rows != query_rows[0]]
        elif os.path.exists(image) or is_url(os.fspath(image)):
            pipeline = FeaturePipeline.from_selection(selection.parts, descriptors, table.store.header.float_white)
            query = _describe_file(pipeline, image, session)
        elif len(query_rows):
            raise Refused(f"{image} has no current features in {table.name}.")
        else:
            raise Refused(f"{image} is neither a file nor an id, such as {ids[usable_rows[0]]}, in {table.name}.")
        sampled_rows, x = read_row_sample(table, selection, usable_rows)
        metric, chunks = fit_metric(x, labels[sampled_rows], selection.get_origins()), table.get_chunks(selection, rows)
        with open_executor(session, 0, WorkerRequirements(store=StoreProbe.from_store(table.store))) as executor:
            results = executor.gather([executor.submit(_find_nearest, metric, query, k, chunk) for chunk, _ in chunks])
    rows, distances = map(np.concatenate, zip(*results, (rows[:0], np.empty(0)), strict=True))
    order = np.argsort(distances, kind="stable")[:k]
    nearest = pd.DataFrame({"image": ids[rows[order]], "label": labels[rows[order]], "distance": distances[order]})
    if (pixel_sizes := table.store.read_pixel_sizes()) is not None:
        nearest[PIXEL_SIZE] = pixel_sizes[rows[order]]
    return nearest


def _find_nearest(metric: DistanceMetric, query: np.ndarray, k: int, chunk: StoredRows) -> tuple[np.ndarray, ...]:
    """Return the `k` rows of `chunk` that are nearest to `query`, and their distances."""
    distances = metric.compute_distances(chunk.read(), query)
    order = np.argsort(distances, kind="stable")[:k]
    return chunk.rows[order], distances[order]


def _describe_file(pipeline: FeaturePipeline, image: PathLike, session: ClusterSession) -> np.ndarray:
    collection = discover_collection(
        image, DiscoveryOptions(), pipeline.read_options, slide_tile_size=SLIDE_TILE_SIZE, infer_labels=False
    )
    if collection.has_slides:
        raise Refused(f"{image} is a slide. Extract it, and name one of its tiles by its id.")
    if len(collection.rows) > 1:
        raise Refused(f"{image} holds {len(collection.rows)} images. Name one.")
    ((_, matrix, failures),) = pipeline.map_collection(pipeline.build_matrix, collection, session)
    if failures:
        raise Refused(f"Cannot describe {image}: {failures[0]}.")
    return matrix[0]
