"""A detector as a pixel classifier, with which `map` measures the defective fraction of an area."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...descriptors.base import Descriptor
from ...execution.session import ClusterSession
from ...images.chunk_grid import ChunkGrid
from ...images.image import Picture, Strip
from ..annotations import Legend
from ..predictor import CLASS_LAYERS, DensePredictor

# A map has the values 0 and 1. A truth may have those, or 0 and 255.
DEFECT_LEGEND = Legend(["good", "defect"], [0, 1], [[0, 114, 178], [213, 94, 0]], [0, 255], None)
ODDS_EXPONENT = 8  # the odds of a defect are taken as this power of the score; they are not calibrated


@dataclass(frozen=True)
class DefectMapper:
    """A `DensePredictor` of the classes of DEFECT_LEGEND, from a `scorer` of ANOMALY_LAYERS."""

    scorer: DensePredictor
    layer_dtype = CLASS_LAYERS

    @property
    def chunk_grid(self) -> ChunkGrid:
        return self.scorer.chunk_grid

    @property
    def descriptors(self) -> Sequence[Descriptor]:
        return self.scorer.descriptors

    def estimate_seconds(self, pixel_count: int) -> float:
        return self.scorer.estimate_seconds(pixel_count)

    def assign_devices(self, session: ClusterSession, pixel_count: int, in_process: bool) -> Self:
        return type(self)(self.scorer.assign_devices(session, pixel_count, in_process))

    def bind_image(self, picture: Picture) -> Self:
        return type(self)(self.scorer.bind_image(picture))

    def predict(self, strip: Strip, origin: tuple[int, int]) -> np.ndarray:
        scores = self.scorer.predict(strip, origin)["score"]
        layers, is_valid = np.zeros(scores.shape, CLASS_LAYERS), scores > 0
        error_odds = np.minimum(scores, 1 / np.maximum(scores, 1)) ** ODDS_EXPONENT
        layers["classes"] = is_valid.astype(np.uint8) + (scores > 1)
        layers["confidence"] = np.rint(100 / (1 + error_odds)) * is_valid
        return layers
