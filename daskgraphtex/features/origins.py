"""The descriptor, family and block of each column of a feature matrix."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

MULTISCALE_SUMMARY_BLOCKS = ("contrast", "covariance", "colour")
MULTISCALE_SUMMARY_COUNT, MULTISCALE_FEATURE_COUNT = 310, 1130


class FeatureOrigins(NamedTuple):
    """Where each column of a matrix comes from. A descriptor's columns are adjacent."""

    descriptor: np.ndarray  # the index of each column's descriptor
    family: np.ndarray  # the index of each column's family: similar features, which LDA shrinks together
    primary_descriptor: int = 0  # is preferred when the training rows do not favour another
    block: np.ndarray = np.empty(0, object)  # the name of each column's block; empty if unknown

    @classmethod
    def from_feature_count(cls, feature_count: int) -> FeatureOrigins:
        """Return the origins of one descriptor with one family."""
        return cls(np.zeros(feature_count, np.intp), np.zeros(feature_count, np.intp))

    @property
    def feature_count(self) -> int:
        return len(self.family)

    def select_columns(self, column_mask: np.ndarray) -> FeatureOrigins:
        """Return the origins of the columns in `column_mask`, with descriptors and families renumbered from 0."""
        kept_descriptors, descriptor = np.unique(self.descriptor[column_mask], return_inverse=True)
        family = np.unique(self.family[column_mask], return_inverse=True)[1]
        block = self.block[column_mask] if len(self.block) else self.block
        return FeatureOrigins(descriptor, family, int(np.argmax(kept_descriptors == self.primary_descriptor)), block)


def find_summary_features(names: Collection[object] | None, feature_count: int) -> np.ndarray:
    """Return a mask of `multiscale`'s summary statistics in a plain matrix. LDA shrinks them as a separate family.

    Stores and `describe` record this mask themselves. A matrix without `names` is recognised by `feature_count` alone.
    A false match is harmless, since each of the two families is shrunk according to its own data.
    """
    if names is not None and all(isinstance(name, str) for name in names):
        return np.array([str(name).partition(".")[0] in MULTISCALE_SUMMARY_BLOCKS for name in names])
    return np.arange(feature_count) < (MULTISCALE_SUMMARY_COUNT if feature_count == MULTISCALE_FEATURE_COUNT else 0)
