"""`FeatureTable`: labelled rows of features, whether they are in a store or in an xarray object."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import Refused
from ..images.fingerprint import Scenes
from .selection import Selection

FILE_PROPERTY_COLUMNS = ("width", "height", "format", "bits")


class FeatureReader(Protocol):
    """Rows of features that any worker can read for itself."""

    def read(self) -> np.ndarray: ...


class FeatureChunk(NamedTuple):
    """Some rows of a selection's features."""

    features: Any  # an array, a `FeatureReader`, or the future of an array
    row_count: int


def read_chunk(features: np.ndarray | FeatureReader) -> np.ndarray:
    """Return `FeatureChunk.features` as an array. Call it within a task, where a future has been resolved."""
    return features if isinstance(features, np.ndarray) else features.read()


class FeatureLabels(NamedTuple):
    """The metadata of one descriptor's features. The arrays have one entry for each feature."""

    record: dict[str, Any]  # the settings that computed them; empty if unknown
    names: np.ndarray
    blocks: np.ndarray
    is_summary: np.ndarray


class FeatureTable(ABC):
    """The input of evaluation, training and prediction."""

    name: str  # for messages
    row_count: int
    descriptors: list[str]
    columns: list[str]  # those that `where` and `target` can name

    @property
    def has_files(self) -> bool:
        """Whether its rows were extracted from image files."""
        return {*FILE_PROPERTY_COLUMNS} <= {*self.columns}

    def require_descriptors(self) -> list[str]:
        """Return `descriptors`, or raise `Refused` if there are none."""
        if not self.descriptors:
            raise Refused(f"{self.name} holds no features yet. Run extract.")
        return self.descriptors

    @abstractmethod
    def read_column(self, name: str) -> np.ndarray:
        """Return one value for each row. `label`, `group` and `split` always exist, and "" means no value."""

    @abstractmethod
    def read_feature_labels(self, descriptor: str) -> FeatureLabels:
        """Return the metadata of the features of `descriptor`."""

    @abstractmethod
    def get_chunks(self, selection: Selection, rows: np.ndarray) -> Sequence[FeatureChunk]:
        """Return the features of `selection` for `rows`, which must be sorted, without reading them."""

    def read_rows(self, selection: Selection, rows: np.ndarray) -> np.ndarray:
        """Read the features of `selection` for a few sorted `rows` into this process."""
        return np.concatenate([read_chunk(chunk.features) for chunk in self.get_chunks(selection, rows)])

    @abstractmethod
    def find_excluded_rows(self, descriptors: Iterable[str]) -> dict[str, np.ndarray]:
        """Return masks of the rows that cannot be used with `descriptors`, by reason."""

    def find_overlapping_rows(self) -> np.ndarray:
        """Return a mask of the rows to exclude from training and testing, as they would leak pixels of other rows."""
        return np.zeros(self.row_count, bool)

    def get_window_sources(self) -> dict[str, np.ndarray]:
        """Return, by dimension, the index of the image that each row is a window of."""
        return {}

    @abstractmethod
    def get_duplicate_ids(self, descriptors: Iterable[str]) -> np.ndarray:
        """Return an integer for each row that its duplicates share."""

    @abstractmethod
    def get_duplicate_notes(self) -> list[str]:
        """Return notes for the user on the limits of the search for duplicates."""

    @abstractmethod
    def get_lookalike_ids(self) -> np.ndarray:
        """Return an integer for each row that its lookalikes share."""

    @abstractmethod
    def find_scenes(self) -> Scenes:
        """Return the scene that each row's image shows a part of."""

    @abstractmethod
    def can_infer_specimens(self) -> bool:
        """Return False if the user has given groups, or has asked for none."""

    def read_colour_profiles(self) -> np.ndarray:
        """Return an integer for each row that is equal for files with the same ICC profile. 0 means unknown."""
        return np.zeros(self.row_count, np.uint32)
