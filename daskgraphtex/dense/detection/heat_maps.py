"""The task of `detect`, which writes each chunk's anomaly scores, and the record of a heat map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ...errors import BadImage, EmptyMaskError
from ...images.chunk_grid import ImageChunk
from ...io.stored_fields import Key
from ..file_inference import ChunkResult, ChunkTask, MapInput
from ..measurement import RasterRecord
from ..raster_output import RasterLayer, compress_tiles

MASKED_SCORE = 0
ALL_MASKED_REASON = "every pixel is masked out, transparent or NaN"


class Peak(NamedTuple):
    """The highest score of a chunk, and its position in the image."""

    score: float
    y: int
    x: int


class Region(NamedTuple):
    """A connected region above the threshold. Its box is in the pixels of the heat map, and its sizes in its unit.

    The box has the axes of an image, or the stored axes of a volume. `axis_lengths` are the longest and the shortest.
    """

    slice_index: int
    start: tuple[int, ...]
    stop: tuple[int, ...]
    pixel_count: int
    score: float
    equivalent_diameter: float
    axis_lengths: tuple[float, float]


@dataclass(frozen=True)
class Measurement:
    """What a saved heat map gives for one threshold and one truth.

    Attributes
    ----------
    input_hash : the hash of the threshold and the truth.
    regions : those above the threshold, the highest score first.
    histograms : the result of `ScoreHistograms.to_json`, if pixels are scored against masks.
    has_marked_defect, mask_error : whether the truth's mask marks a pixel; or None, and why it is unusable.
    is_training_image : whether the detector was trained on this file. It is checked only for an image with a truth.
    """

    input_hash: Annotated[str, Key("key")]
    regions: Annotated[list[Region], Key("regions")]
    histograms: Annotated[list[list[float]], Key("histograms")]
    has_marked_defect: Annotated[bool | None, Key("has_marked_defect")]
    mask_error: Annotated[str, Key("mask_error")]
    is_training_image: Annotated[bool, Key("is_training_image")]


@dataclass
class HeatMapRecord(RasterRecord):
    """The record of a heat map: its highest `score`, the slice index, y and x of that `peak`, and its `measurement`."""

    score: Annotated[float, Key("score")] = MASKED_SCORE
    peak: Annotated[tuple[int, int, int], Key("peak")] = (0, 0, 0)
    measurement: Annotated[Measurement | None, Key("measurement")] = None


@dataclass(frozen=True)
class HeatMapTask(ChunkTask[Peak, HeatMapRecord]):
    """Writes the scores of a `predictor` of ANOMALY_LAYERS. They depend on neither the threshold nor the truth."""

    summary_class = Peak

    def list_layers(self) -> list[RasterLayer]:
        return [RasterLayer(np.float32, MASKED_SCORE)]

    def process_chunk(self, map_input: MapInput, chunk: ImageChunk) -> ChunkResult[Peak]:
        scores, (rows, columns) = self.compute_layers(map_input, chunk)["score"], chunk.core
        y, x = np.unravel_index(scores.argmax(), scores.shape)
        peak = Peak(float(scores[y, x]), rows[y], columns[x])
        return ChunkResult([compress_tiles(scores, chunk.core.origin, MASKED_SCORE)], peak)

    def combine_chunks(self, slices: Sequence[MapInput], chunks: Sequence[Peak]) -> HeatMapRecord | BadImage:
        index = int(np.argmax([score for score, _, _ in chunks]))
        score, y, x = float(chunks[index].score), int(chunks[index].y), int(chunks[index].x)
        return check_score(score) or HeatMapRecord(score=score, peak=(index * len(slices) // len(chunks), y, x))


def check_score(score: float) -> BadImage | None:
    """Return the error of an image whose highest `score` supports no verdict."""
    if not np.isfinite(score):
        return BadImage(f"its score is {score}; check its values, or set them with --range LOW:HIGH")
    return EmptyMaskError(ALL_MASKED_REASON) if score == MASKED_SCORE else None
