"""Measurements of one map: its pixel counts, and its agreement with a ground truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from ..io.stored_fields import Fraction, Int64, Key
from .map_geometry import NO_GEOMETRY, MapGeometry

MIN_LABELLED_FRACTION = 0.8  # of the pixels of a fully labelled image, whose borders may be ignored


def count_class_pairs(truth: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return the pixel counts by true and by predicted class index, with `class_count` + 2 rows and columns.

    The first row is for pixels that are not annotated, and the first column for masked ones. The last row is for true
    classes that the model lacks, and the last column for unknown pixels.
    """
    size = class_count + 2
    bins = truth.astype(np.uint16) * size + np.minimum(prediction, size - 1)
    return np.bincount(bins.ravel(), minlength=size**2).reshape(size, size)


def compute_confusion(truth: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return `count_class_pairs` for the annotated pixels that have a predicted class."""
    return count_class_pairs(truth, prediction, class_count)[1:, 1:-1]


@dataclass(frozen=True)
class MapScores:
    """The agreement of maps with annotated pixels.

    Attributes
    ----------
    accuracy, chance : the fraction of pixels that are correct, and the same for the majority baseline.
    iou : each class's intersection over union, or None if no pixel of it was tested.
    mean_iou : the mean over the classes that were tested.
    pixels : the number of tested pixels.
    """

    accuracy: Annotated[Fraction, Key("accuracy")]
    chance: Annotated[Fraction, Key("chance")]
    iou: Annotated[dict[str, Fraction | None], Key("iou")]
    mean_iou: Annotated[Fraction, Key("mean_iou")]
    pixels: Annotated[Int64, Key("pixels")]

    @classmethod
    def from_confusion(cls, confusion: np.ndarray, names: Sequence[str]) -> MapScores | None:
        """Score pixel counts of (true class, predicted class). Return None if no true pixel is of the classes `names`.

        Any rows and columns after those of `names` count as wrong.
        """
        size, total = len(names), int(confusion.sum())
        correct, support = confusion.diagonal()[:size], confusion.sum(axis=1)[:size]
        if not support.any():
            return None
        iou = correct / np.maximum(support + confusion.sum(axis=0)[:size] - correct, 1)
        iou_by_name = dict(zip(names, np.where(support, iou, np.array(None)).tolist(), strict=True))
        accuracy, chance = float(correct.sum() / total), float(support.max() / total)
        return cls(accuracy, chance, iou_by_name, float(iou[support > 0].mean()), total)

    def __str__(self) -> str:
        accuracy = f"{self.accuracy:.1%} of {self.pixels:,} pixels correct"
        return f"{accuracy} (majority baseline: {self.chance:.1%}), mean IoU {self.mean_iou:.1%}"


@dataclass
class RasterRecord:
    """The result for one image, which the output directory stores as JSON. Each command adds its measurements.

    Attributes
    ----------
    input_hash : the hash of the model, the image, its truth and the read options.
    file_hashes, model_hash : those of the files that were written, by name, and that of the model.
    pages : the page of each slice of a stack.
    """

    input_hash: Annotated[str, Key("key")] = ""
    file_hashes: Annotated[Mapping[str, str], Key("hashes")] = field(default_factory=dict)
    model_hash: Annotated[str, Key("model_hash")] = ""  # version 0.2.0 records none
    pages: Annotated[Sequence[int], Key("pages")] = ()
    geometry: Annotated[MapGeometry, Key("geometry")] = NO_GEOMETRY

    @property
    def raster_name(self) -> str:
        """The file name of its first layer."""
        return next(iter(self.file_hashes))

    @property
    def is_complete(self) -> bool:
        """Whether it has all that this release measures. Version 0.2.0 recorded no geometry."""
        return all(self.geometry.shape)


@dataclass
class MapRecord(RasterRecord):
    """The record of a map.

    The counts have an item for each slice of a stack, and otherwise one.

    Attributes
    ----------
    missing_labels : the labels of the truth that belong to no class.
    preview : the image and its overlay as base64 JPEG, or nothing.
    pixel_counts : by class, and last for the unknown pixels.
    error_counts : by class, the sum of 1 − confidence over its pixels.
    pair_counts : the results of `count_class_pairs`, if the image has a truth.
    profile_counts : for a volume, which has one item in the other counts, the pixels of each class in each slice.
    """

    missing_labels: Annotated[Sequence[int], Key("unknown")] = ()
    preview: Annotated[Sequence[str], Key("preview")] = ()
    pixel_counts: Annotated[Sequence[list[int]], Key("pixel_counts")] = ()
    error_counts: Annotated[Sequence[list[float]], Key("error_counts")] = ()
    pair_counts: Annotated[Sequence[list[list[int]]], Key("pair_counts")] = ()
    profile_counts: Annotated[Sequence[list[int]], Key("profile_counts")] = ()


def score_pair_counts(pair_counts: Sequence[list[list[int]]], names: Sequence[str]) -> MapScores | None:
    """Score the sum of some results of `count_class_pairs`, if there are any. Unknown pixels count as wrong."""
    return MapScores.from_confusion(np.sum(pair_counts, axis=0)[1:, 1:], names) if pair_counts else None
