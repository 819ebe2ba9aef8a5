"""Features of transformed copies of a store's images: augmentations for training, and perturbations for testing."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ..config.options import DiscoveryOptions
from ..datasets.collection import COLLECTION_COLUMNS, Collection
from ..errors import Refused
from ..estimators.base import Estimator, subsample_mask
from ..execution.session import ClusterSession
from ..features.partitions import TRANSFORM_COLUMN
from ..features.pipeline import FeaturePipeline
from ..features.table import FeatureChunk
from ..formatting import format_count
from ..images.tiling import Tiling
from ..images.transforms import AUGMENTATIONS
from ..store.reader import Store

MAX_AUGMENTED_ROWS = 10_000  # augmenting more rows does not improve a model
MAX_AUGMENTED_ROWS_IF_COSTLY = 600


class AugmentedFeatures(NamedTuple):
    """The features of transformed copies of some rows of a sample. The arrays have one entry for each copy."""

    chunks: list[FeatureChunk]
    source_rows: np.ndarray  # the row of the sample that was transformed
    variants: np.ndarray  # the 1-based index of the transform

    def list_augmentations(self) -> list[str]:
        """Return the members of `AUGMENTATIONS` that at least one copy has."""
        return [AUGMENTATIONS[variant - 1] for variant in np.unique(self.variants)]


NO_AUGMENTED_FEATURES = AugmentedFeatures([], np.empty(0, int), np.empty(0, int))


def select_rows_to_augment(row_count: int, estimator: Estimator) -> np.ndarray:
    """Return the indices of the rows to augment when `estimator` is trained on `row_count` rows."""
    max_rows = MAX_AUGMENTED_ROWS_IF_COSTLY if estimator.is_costly else MAX_AUGMENTED_ROWS
    return np.flatnonzero(subsample_mask(np.ones(row_count, bool), max_rows))


def load_stored_collection(store: Store, rows: np.ndarray) -> Collection:
    """Return the images of the `rows` of `store`, at the locations of the last extraction."""
    table = store.read_columns([*COLLECTION_COLUMNS, "hash"]).iloc[rows].reset_index(drop=True)
    return Collection(store.header.source, table, DiscoveryOptions(), Tiling.from_options(store.header))


def compute_augmented_features(
    store: Store,
    pipeline: FeaturePipeline,
    store_rows: np.ndarray,
    selected_rows: np.ndarray,
    session: ClusterSession,
    perturbations: Sequence[str] = (),
    *,
    keep_on_workers: bool = True,
) -> AugmentedFeatures:
    """Describe the `selected_rows` of a sample under each of `perturbations`, or by default of `AUGMENTATIONS`.

    Parameters
    ----------
    store_rows : the row in `store` of each row of the sample.
    keep_on_workers : leave features that a cluster computed there, so that the chunks hold futures.
    """
    transform_count = len(transforms := tuple(perturbations) or AUGMENTATIONS)
    collection = load_stored_collection(store, np.repeat(store_rows[selected_rows], transform_count))
    collection.rows[TRANSFORM_COLUMN] = transforms * len(selected_rows)
    with pipeline.open_job(collection, session, needs_isolation=pipeline.has_custom_descriptor) as job:
        executor, results = job.executor, job.map(pipeline.build_matrix, keep_on_workers=True)
        rows, matrices, errors = ([executor.submit(itemgetter(i), result) for result in results] for i in range(3))
        rows, errors = executor.gather(rows), executor.gather(errors)
        if executor.is_in_process or not keep_on_workers:
            matrices = executor.gather(matrices)
    # Training can skip a copy that cannot be resized or saved as JPEG. The first, a rotation, works for any image.
    failures = {row: reason for batch in errors for row, reason in batch.items()}
    if failed_rows := sorted(row for row in failures if perturbations or row % transform_count == 0):
        image_count = format_count(len({row // transform_count for row in failed_rows}), "image")
        remedy = "leave out that --alter, or such images with --where" if perturbations else "pass --no-augment"
        raise Refused(
            f"Cannot {'perturb' if perturbations else 'augment'} {image_count}. "
            f"{collection.rows['image'][failed_rows[0]]}: {failures[failed_rows[0]]}. "
            f"If the images have moved or changed, run extract with their directory first. Otherwise {remedy}."
        )
    chunks = [FeatureChunk(matrix, len(batch)) for matrix, batch in zip(matrices, rows, strict=True) if len(batch)]
    positions, variants = np.divmod(np.concatenate(rows), transform_count)
    return AugmentedFeatures(chunks, selected_rows[positions], variants + 1)
