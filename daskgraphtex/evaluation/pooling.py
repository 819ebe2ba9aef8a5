"""Pooling the scores of a specimen's rows into one. A specimen is the rows that share a value of the `by` column."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from ..io.stored_fields import Finite, Index, Key

POOLED_FRACTIONS = (0.25, 0.1, 0.01)  # besides all rows
MAX_BACKGROUNDS = 5  # with more classes, only the most frequent is tried as the background
DECIDING_ROW_COUNT = 3
DECIDING_COLUMNS = tuple(f"deciding_image_{rank + 1}" for rank in range(DECIDING_ROW_COUNT))


@dataclass(frozen=True)
class Pooling:
    """The mean of the scores of the `fraction` of a specimen's rows that least favour the class `background`.

    A small fraction finds a condition that few rows show. For a number, the background 0 pools the lowest values and
    1 the highest.
    """

    fraction: Annotated[Finite, Field(gt=0, le=1), Key("fraction")] = 1.0
    background: Annotated[Index, Key("background")] = 0

    def describe(self, classes: list[str]) -> str:
        """Return a phrase for messages. `classes` is empty for a number."""
        if self.fraction == 1:
            return "the mean of all rows"
        if classes:
            return f'the mean of the {self.fraction:.0%} of rows least like "{classes[self.background]}"'
        return f"the mean of the {'highest' if self.background else 'lowest'} {self.fraction:.0%} of rows"


@dataclass(eq=False)
class SpecimenScores:
    """Rows × classes of finite `scores`, or one column of numbers, and the index of each row's specimen."""

    scores: np.ndarray
    specimens: np.ndarray

    @cached_property
    def row_counts(self) -> np.ndarray:
        return np.bincount(self.specimens)

    def list_poolings(self, truth: np.ndarray) -> list[Pooling]:
        """Return the candidates for specimens with the class indices or numbers `truth`, the mean first."""
        column_count = max(self.scores.shape[1], 2)
        backgrounds = range(column_count) if column_count <= MAX_BACKGROUNDS else [np.bincount(truth).argmax()]
        fractions = POOLED_FRACTIONS if self.row_counts.max() > 1 else ()
        return [Pooling(), *(Pooling(fraction, int(index)) for index in backgrounds for fraction in fractions)]

    def pool(self, pooling: Pooling) -> np.ndarray:
        """Return specimens × columns of pooled scores."""
        counts = np.ceil(pooling.fraction * self.row_counts - 1e-9)
        is_pooled = self._rank_by_background(pooling.background) < counts[self.specimens] if pooling.fraction < 1 else 1
        return np.column_stack([np.bincount(self.specimens, column * is_pooled) / counts for column in self.scores.T])

    def find_deciding_rows(self, pooling: Pooling, predicted: np.ndarray) -> np.ndarray:
        """Return specimens × `DECIDING_ROW_COUNT` of row indices, padded with −1.

        They are the first rows that `pooling` selects. If it takes all, they are those that most favour the specimen's
        `predicted` class, or that are nearest to its number.
        """
        if pooling.fraction < 1:
            ranks = self._rank_by_background(pooling.background)
        elif self.scores.shape[1] == 1:
            ranks = self._rank_rows(np.abs(self.scores[:, 0] - predicted[self.specimens]))
        else:
            ranks = self._rank_rows(-compute_margins(self.scores, predicted[self.specimens]))
        rows = np.flatnonzero(ranks < DECIDING_ROW_COUNT)
        deciding_rows = np.full((len(self.row_counts), DECIDING_ROW_COUNT), -1)
        deciding_rows[self.specimens[rows], ranks[rows]] = rows
        return deciding_rows

    @cached_property
    def _background_ranks(self) -> dict[int, np.ndarray]:
        return {}

    def _rank_by_background(self, background: int) -> np.ndarray:
        if background not in self._background_ranks:
            is_number = self.scores.shape[1] == 1
            keys = (
                self.scores[:, 0] * (-1 if background else 1) if is_number else compute_margins(self.scores, background)
            )
            self._background_ranks[background] = self._rank_rows(keys)
        return self._background_ranks[background]

    def _rank_rows(self, keys: np.ndarray) -> np.ndarray:
        """Return each row's rank within its specimen, by ascending `keys`."""
        ranks = np.empty(len(keys), np.int32)
        ranks[np.lexsort((keys, self.specimens))] = np.arange(len(keys))
        return ranks - (np.cumsum(self.row_counts) - self.row_counts)[self.specimens]


def compute_margins(scores: np.ndarray, class_indices: np.ndarray | int) -> np.ndarray:
    """Return how far each row's score for its entry of `class_indices` exceeds its best other score."""
    cells, other_scores = (np.arange(len(scores)), class_indices), scores.copy()
    other_scores[cells] = -np.inf
    return scores[cells] - other_scores.max(axis=1)


def build_specimen_columns(row_counts: np.ndarray, deciding_rows: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns `rows` and `DECIDING_COLUMNS` of a table of specimens. `ids` names each row's image."""
    names = np.append(ids.astype(object), [None])[deciding_rows]  # −1 gives None
    return {"rows": row_counts, **dict(zip(DECIDING_COLUMNS, names.T, strict=True))}
