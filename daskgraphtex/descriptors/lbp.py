"""Local binary patterns, a classic baseline."""

import warnings
from typing import Annotated

import numpy as np
from pydantic import Field
lazy from skimage.feature import local_binary_pattern

from ..images.image import Picture
from .base import Descriptor
from .sections import ALL_WINDOWS_VALID, pad_strips, require_windows


class LBP(Descriptor):
    """The normalised histogram of scikit-image's local binary patterns, on a circle of radius 1.

    Ojala, Pietikäinen and Mäenpää, IEEE TPAMI 24(7), 2002. The border is replicated, so image size is no feature.

    Parameters
    ----------
    points : the number of points on the circle; there are 2 ** points features.

    >>> LBP().transform([np.eye(8, dtype=np.uint8)]).shape
    (1, 256)
    """

    kind = "lbp"
    sees_colour = False

    points: Annotated[int, Field(ge=2, le=12)] = 8

    def feature_names(self) -> list[str]:
        return [f"lbp.{code}" for code in range(2**self.points)]

    def describe(self, picture: Picture) -> np.ndarray:
        counts = np.zeros(2**self.points)
        for padded, valid in pad_strips(((strip.grey()[None], strip.inside) for strip in picture.strips()), np.float64):
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns of floats; these are exact
                codes = local_binary_pattern(padded[0], self.points, 1)[1:-1, 1:-1].astype(np.intp)
            counts += np.bincount(codes.ravel() if valid is ALL_WINDOWS_VALID else codes[valid], minlength=len(counts))
        require_windows(counts.sum())
        return counts / counts.sum()
