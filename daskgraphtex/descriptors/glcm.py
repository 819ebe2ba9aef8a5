"""Grey-level co-occurrence, a classic baseline."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field
lazy from skimage.feature import graycomatrix, graycoprops

from ..config.settings import DistinctValues
from ..images.image import Picture, clip_levels
from .base import Descriptor

PROPERTIES = ("contrast", "correlation", "energy", "homogeneity")
ANGLES = (0, 45, 90, 135)


class GLCM(Descriptor):
    """Four of Haralick's properties of scikit-image's symmetric co-occurrence matrices, at four angles.

    Haralick, Proceedings of the IEEE 67(5), 1979. A pair counts if both of its pixels are inside the mask.

    Parameters
    ----------
    distances : the offsets between the pixels of a pair, in pixels; each gives a block of 16 features.
    levels : the number of grey levels after quantisation.

    >>> GLCM().transform([np.eye(8, dtype=np.uint8)]).shape
    (1, 32)
    """

    kind = "glcm"
    sees_colour = False
    needs_brightness = True

    distances: DistinctValues[Annotated[int, Field(ge=1, le=64)]] = (1, 2)
    levels: Annotated[int, Field(ge=2, le=256)] = 64

    def feature_names(self) -> list[str]:
        return [f"D{d}.{name}.{angle}" for d in self.distances for name in PROPERTIES for angle in ANGLES]

    def estimate_seconds(self, pixel_count: Any) -> Any:
        return 2e-3 + 2e-8 * pixel_count * len(self.distances)

    def describe(self, picture: Picture) -> np.ndarray:
        def count_pairs(rows: np.ndarray) -> np.ndarray:
            pairs = graycomatrix(rows, self.distances, np.radians(ANGLES), self.levels + 1, symmetric=True)
            return pairs[:-1, :-1].astype(np.float64)  # the extra level marks masked-out pixels

        total: Any = 0
        halo: np.ndarray = np.empty((0, picture.width), np.uint16)
        for strip in map(clip_levels, picture.strips()):
            levels = np.rint(strip.grey(), dtype=np.float32).astype(np.uint16) * self.levels >> 8
            if strip.inside is not None:
                levels[~strip.inside] = self.levels
            rows = np.concatenate([halo, levels])  # a pair that crosses two strips is counted once
            total = total + count_pairs(rows) - (count_pairs(halo) if len(halo) else 0)
            halo = rows[-max(self.distances) :]
        return np.stack([graycoprops(total, name) for name in PROPERTIES], axis=1).ravel()
