"""`Detector.predict`: the table of a one-class model, with a row for each image or tile, and no heat maps."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..config.options import DiscoveryOptions
from ..datasets.collection import iter_sources
from ..datasets.discovery import discover_collection
from ..dense.detection.heat_maps import MASKED_SCORE, check_score
from ..dense.file_inference import ChunkResult, ChunkTask, MapInput, map_files
from ..dense.predictor import predict_image
from ..dense.raster_output import RasterLayer
from ..dense.resampling import match_image
from ..dense.volume_prediction import predict_volume
from ..dense.volume_reader import discover_model_inputs, list_inputs, resolve_model_options
from ..errors import BadImage, Refused
from ..execution.session import ClusterSession
from ..execution.tasks import DEFAULT_TIMEOUT
from ..images.chunk_grid import ImageChunk, PixelBox
from ..images.source import attach_sidecars
from ..images.tiling import Tiling
from ..io.storage import resolve_location
from ..store.reader import is_store

GOOD_LABEL = "good"

type TileScores = dict[tuple[int, int], float]  # by the tile's row and column
type Row = dict[str, object]


@dataclass(frozen=True, kw_only=True)
class TileScoreTask(ChunkTask[TileScores, list[Row]]):
    """Finds the highest score in each tile of `tiling`. Without tiles, the whole image is one."""

    tiling: Tiling

    def list_layers(self) -> list[RasterLayer]:
        return []

    def process_chunk(self, map_input: MapInput, chunk: ImageChunk) -> ChunkResult[TileScores]:
        scores = self.compute_layers(map_input, chunk)["score"]
        return ChunkResult([], self._find_maxima(scores, chunk.core, map_input.header[:2]))

    def combine_chunks(self, slices: Sequence[MapInput], chunks: Sequence[TileScores]) -> list[Row] | BadImage:
        return self._build_rows(slices[0].image_id, slices[0].header[:2], chunks)

    def score_image(self, name: str, image: object) -> list[Row] | BadImage:
        """Return the rows of an array, a Pillow image or a file, which is scored in this process."""
        try:
            if resolve_model_options(self.read_options, self.slice_spacing, image).volumes:
                layers = predict_volume(
                    self.predictor, self.pixel_size, self.slice_spacing, image, self.read_options, None
                )
                scores = layers["score"].max("z", skipna=False).to_numpy()
            else:
                predictor, read_options = match_image(self.predictor, self.pixel_size, image, self.read_options)
                scores = predict_image(predictor, image, read_options, None)["score"].to_numpy()
        except BadImage as error:
            return error
        if scores.ndim > 2:
            raise Refused(f"Item {name} holds several images, of shape {scores.shape}. List each one separately.")
        return self._build_rows(
            name, scores.shape, [self._find_maxima(scores, PixelBox.from_shape(scores.shape), scores.shape)]
        )

    def _get_tile_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(max(side, 1) for side in self.tiling.get_tile_shape(*shape)) if self.tiling.has_tiles else shape

    def _find_maxima(self, scores: np.ndarray, box: PixelBox, image_shape: tuple[int, ...]) -> TileScores:
        """Return the maximum of `scores`, which cover `box`, in each tile that they reach.

        The remainder at the right and the bottom belongs to the last tile, so that no pixel goes uninspected.
        """
        tile_indices = []
        for axis, (span, size) in enumerate(zip(box, self._get_tile_shape(image_shape), strict=True)):
            last_index = max(image_shape[axis] // size - 1, 0)
            indices, starts = np.unique(np.minimum(np.array(span) // size, last_index), return_index=True)
            scores = np.maximum.reduceat(scores, starts, axis)
            tile_indices.append(indices.tolist())
        rows, columns = tile_indices
        return {(rows[y], columns[x]): float(score) for (y, x), score in np.ndenumerate(scores)}

    def _build_rows(self, name: str, shape: tuple[int, ...], chunks: Sequence[TileScores]) -> list[Row] | BadImage:
        maxima: TileScores = {}
        for tile, score in (item for chunk in chunks for item in chunk.items()):
            maxima[tile] = float(np.maximum(score, maxima.get(tile, MASKED_SCORE)))
        if error := check_score(np.max(list(maxima.values()))):
            return error
        if not self.tiling.has_tiles:
            return [{"image": name, "novelty": maxima[0, 0]}]
        height, width = np.minimum(self._get_tile_shape(shape), shape).tolist()
        return [
            {"image": f"{name}#{y},{x}", "novelty": score, "top": y * height, "left": x * width}
            | {"height": height, "width": width}
            for (y, x), score in sorted(maxima.items())
            if score != MASKED_SCORE
        ]


def predict_anomalies(
    task: TileScoreTask, images: Any, options: DiscoveryOptions, session: ClusterSession
) -> pd.DataFrame:
    """Return the table of `Detector.predict`. A list's items are scored in this process, and named as given."""
    if options.regions:
        raise Refused("A detector scores whole images or tiles, and not --regions. detect finds the defect regions.")
    if isinstance(images, str | os.PathLike) and is_store(resolve_location(images)):
        raise Refused(f"A detector scores images, and {images} is a store of features. Name the images.")
    if isinstance(images, str | os.PathLike | pd.DataFrame):
        results = list(_score_collection(task, images, options, session))
    elif options.root or options.include or options.exclude or options.masks:
        raise Refused("root, include, exclude and masks need a directory or a manifest, and not a list of images.")
    else:
        items = list_inputs(images, task.read_options)
        names = [os.fspath(item) if isinstance(item, str | os.PathLike) else str(i) for i, item in enumerate(items)]
        results = [(name, task.score_image(name, item)) for name, item in zip(names, items, strict=True)]
    if not results:
        raise Refused("There are no images to label.")
    rows = list[Row]()
    for name, result in results:
        rows += [{"image": name, "novelty": np.nan, "error": str(result)}] if isinstance(result, BadImage) else result
    table = pd.DataFrame(rows)
    scores, errors = table.pop("novelty"), table.pop("error").fillna("") if "error" in table else ""
    predictions = {"image": table.pop("image"), "label": np.where(scores <= 1, GOOD_LABEL, ""), "probability": np.nan}
    predictions |= {"unfamiliar": ~(scores <= 1), "error": errors, "novelty": scores}
    return pd.DataFrame(predictions).join(table.astype("Int64"))


def _score_collection(
    task: TileScoreTask, images: Any, options: DiscoveryOptions, session: ClusterSession
) -> Iterator[tuple[str, list[Row] | BadImage]]:
    options = replace(options, tiles=None, tile_size=None)
    discover = partial(discover_collection, images, options, infer_labels=False)
    collection, read_options = discover_model_inputs(discover, task.read_options, task.slice_spacing)
    task = replace(task, read_options=read_options)
    sources = attach_sidecars([source for source, _ in iter_sources(collection.root, collection.rows)])
    pairs = zip(collection.rows["image"], sources, strict=True)
    inputs = {image: task.list_slices(MapInput(image, source)) for image, source in pairs}
    with closing(map_files(task, inputs, session, collection, DEFAULT_TIMEOUT)) as results:
        for image, result in results:
            yield image, result if isinstance(result, BadImage) else result[1]
