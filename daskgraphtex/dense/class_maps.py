"""The task of `map`: each chunk's classes as raster tiles, and the pixel counts that give the area fractions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..images.chunk_grid import ImageChunk, PixelBox
from ..images.image import Strip
from .annotations import UNKNOWN_CLASS, Legend
from .differences import split_planes
from .file_inference import ChunkResult, ChunkTask, MapInput
from .measurement import MapRecord, count_class_pairs
from .predictor import DensePredictor, predict_core, read_box
from .raster_output import RasterLayer, compress_tiles, downsample_chunk, render_preview

CONFIDENCE_NODATA, MAX_MISSING_LABELS = 255, 20


class ChunkCounts(NamedTuple):
    """The measurements of one chunk. The counts are as in `MapRecord`."""

    pixel_counts: np.ndarray
    error_percents: np.ndarray  # 100 times the error counts
    missing_labels: np.ndarray
    pair_counts: np.ndarray | None = None
    preview_pixels: np.ndarray | None = None
    preview_classes: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class ClassMapTask(ChunkTask[ChunkCounts, MapRecord]):
    """Writes the classes, and perhaps the confidence, of a `predictor` of CLASS_LAYERS."""

    summary_class = ChunkCounts

    legend: Legend

    def list_layers(self) -> list[RasterLayer]:
        return [
            RasterLayer(self.legend.dtype, self.legend.nodata, self.legend),
            RasterLayer(np.uint8, CONFIDENCE_NODATA),
        ]

    def process_chunk(self, map_input: MapInput, chunk: ImageChunk) -> ChunkResult[ChunkCounts]:
        legend, class_count, origin = self.legend, len(self.legend.names), chunk.core.origin
        predictor, strip, true_classes, missing_labels = self._read_chunk(map_input, chunk)
        layers = predict_core(predictor, strip, chunk)
        classes = np.ascontiguousarray(layers["classes"])
        rasters = [compress_tiles(legend.encode_classes(classes), origin, legend.nodata)]
        if map_input.with_all_layers:
            confidence = np.where(classes, layers["confidence"], np.uint8(CONFIDENCE_NODATA))
            rasters.append(compress_tiles(confidence, origin, CONFIDENCE_NODATA))
        # Integer sums, so that the counts do not depend on the chunks. Most pixels of a slide are masked.
        unmasked_classes, confidences = classes[is_unmasked := classes > 0], layers["confidence"][is_unmasked]
        pixel_counts = np.bincount(unmasked_classes, minlength=UNKNOWN_CLASS + 1)
        confidence_sums = np.bincount(unmasked_classes, confidences, UNKNOWN_CLASS + 1).astype(np.int64)
        counts = ChunkCounts(
            pixel_counts=pixel_counts[[*range(1, class_count + 1), UNKNOWN_CLASS]],
            error_percents=(100 * pixel_counts - confidence_sums)[1 : class_count + 1],
            missing_labels=np.array(missing_labels[:MAX_MISSING_LABELS], np.int64),
        )
        if map_input.truth:
            counts = counts._replace(
                pair_counts=count_class_pairs(true_classes, classes[: len(true_classes)], class_count)
            )
        if map_input.with_preview:
            channel_count = len(split_planes(strip.pixels.T)[0])
            pixels = chunk.trim_halo(strip.pixels)[..., :channel_count]
            pixels, classes = downsample_chunk(pixels, classes, max(map_input.header[:2]))
            counts = counts._replace(preview_pixels=pixels, preview_classes=classes)
        return ChunkResult(rasters, counts)

    def combine_chunks(self, slices: Sequence[MapInput], chunks: Sequence[ChunkCounts]) -> MapRecord:
        chunk_count = len(chunks) if slices[0].volume else len(chunks) // len(slices)  # a volume is one field

        def sum_by_slice(counts: Sequence[np.ndarray | None]) -> np.ndarray:
            return np.add.reduceat(np.array(counts), range(0, len(chunks), chunk_count))

        previews = [
            (chunk.preview_pixels, chunk.preview_classes)
            for chunk in chunks
            if chunk.preview_pixels is not None and chunk.preview_classes is not None
        ]
        column_count = len({chunk.core.columns for chunk in self.split_image(slices[0])})
        return MapRecord(
            missing_labels=sorted({label for chunk in chunks for label in chunk.missing_labels.tolist()}),
            preview=render_preview(previews, column_count, self.legend) if previews else [],
            pixel_counts=sum_by_slice([chunk.pixel_counts for chunk in chunks]).tolist(),
            error_counts=(sum_by_slice([chunk.error_percents for chunk in chunks]) / 100).tolist(),
            pair_counts=sum_by_slice([chunk.pair_counts for chunk in chunks]).tolist() if slices[0].truth else [],
        )

    def _read_chunk(
        self, map_input: MapInput, chunk: ImageChunk
    ) -> tuple[DensePredictor, Strip, np.ndarray, list[int]]:
        """Return the image's predictor, the padded pixels, and what `Legend.read_classes` gives for the core."""
        with self.open_input(map_input, chunk) as (predictor, picture, truth):
            strip = read_box(picture, chunk.padded)
            truth_box = chunk.core.intersect(PixelBox.from_shape((picture.rows.stop, picture.image_shape[1])))
            if truth and truth_box.pixel_count:  # a truth may end above a data bar
                return predictor, strip, *self.legend.read_classes(truth, truth_box)
        return predictor, strip, np.zeros((0, len(chunk.core.columns)), np.uint8), []
