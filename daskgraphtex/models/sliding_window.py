"""`SlidingWindow`, which maps images with a model from `train`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from ..config.options import ReadOptions
from ..dense.annotations import UNKNOWN_CLASS
from ..dense.features import compute_cell_mask, compute_planes, pad_to_multiple
from ..dense.predictor import CLASS_LAYERS, check_picture, classify_pixels
from ..descriptors.base import Descriptor
from ..errors import Refused
from ..formatting import format_count
from ..images.arrays import to_picture
from ..images.chunk_grid import ChunkGrid
from ..images.image import Picture, Strip
from ..progress import log_info
lazy from ..execution.session import ClusterSession
lazy from ..features.pipeline import FeaturePipeline
lazy from .image_model import Model

DEFAULT_WINDOW_SIZE, MIN_WINDOW_SIZE, MAX_WINDOW_SIZE = 96, 8, 1024
STRIDES_PER_WINDOW, MIN_STRIDE, MAX_STRIDE = 5, 4, 64
MAX_CLASSES, OVERHEAD_SECONDS = 254, 5e-4  # the latter for each window and descriptor
MIN_NOVELTY_THRESHOLD, ASSUMED_TRAINING_SIDE = 1.1, 128


@dataclass(frozen=True)
class SlidingWindow:
    """A `DensePredictor` that classifies a window around each cell of a grid, as `Model.predict` would an image."""

    model: Model
    pipeline: FeaturePipeline
    window_size: int
    layer_dtype = CLASS_LAYERS

    @classmethod
    def from_model(cls, model: Model, window_size: int | None, trusted_paths: Sequence[str]) -> Self:
        """Refuse a `model` that cannot map. `window_size` defaults to the size of its training tiles.

        `trusted_paths` are as for `FeaturePipeline.from_selection`.
        """
        requirements, class_count = model.input_requirements, len(model.classes)
        if not 1 < class_count <= MAX_CLASSES:
            problem = f"has {format_count(class_count, 'class')}" if class_count else "predicts a number"
            raise Refused(f"A map has 2 to {MAX_CLASSES} classes, and this model {problem}. Use predict --tile-size.")
        if not all(part.record for part in model.parts):
            raise Refused("This model's features did not come from a descriptor, so it cannot map images.")
        if window_size is None:
            window_size = int(np.mean(requirements.sides or DEFAULT_WINDOW_SIZE).clip(MIN_WINDOW_SIZE, MAX_WINDOW_SIZE))
            if not requirements.sides:
                log_info(f"Sliding a window of {window_size} pixels. For the training images' size, pass --window.")
        elif window_size not in range(MIN_WINDOW_SIZE, MAX_WINDOW_SIZE + 1):
            raise Refused(f"--window should be from {MIN_WINDOW_SIZE} to {MAX_WINDOW_SIZE} pixels, not {window_size}.")
        pipeline = FeaturePipeline.from_selection(model.parts, trusted_paths, requirements.float_white)
        return cls(replace(model, training_images=None), pipeline, window_size)

    @property
    def stride(self) -> int:
        """The distance between windows in pixels, a power of two."""
        return int(np.clip(2 ** round(np.log2(self.window_size / STRIDES_PER_WINDOW)), MIN_STRIDE, MAX_STRIDE))

    @property
    def novelty_threshold(self) -> float:
        """The novelty above which a window is out of distribution.

        The features of a window that is smaller than the training images are noisier, and so farther from any class.
        """
        requirements = self.model.input_requirements
        training_side = np.exp(np.log(requirements.sides or requirements.image_sides or ASSUMED_TRAINING_SIDE).mean())
        return MIN_NOVELTY_THRESHOLD * math.sqrt(max(training_side / self.window_size, 1))

    @property
    def unknown_radii(self) -> tuple[int, int]:
        """The radii, in cells, by which novel regions are eroded and then dilated to give the unknown ones.

        A window across two classes is novel too, and the erosion removes the bands that boundaries cause. The dilation
        is smaller, since a novel window reaches into the known texture beside it.
        """
        return round(4 / 3 * self.window_size / self.stride), round(self.window_size / self.stride)

    @property
    def chunk_grid(self) -> ChunkGrid:
        reach = math.ceil(self.window_size / self.stride)  # in cells, of a window that is shifted at the image's edge
        halo = (reach + max(sum(self.unknown_radii), 2)) * self.stride
        return ChunkGrid(min(128 * self.stride, 2048), halo, self.stride)

    @property
    def descriptors(self) -> list[Descriptor]:
        return [recorded.descriptor for recorded in self.pipeline.descriptors.values()]

    def estimate_seconds(self, pixel_count: int) -> float:
        costs = (descriptor.estimate_seconds(self.window_size**2) + OVERHEAD_SECONDS for descriptor in self.descriptors)
        return float(sum(costs)) * pixel_count / self.stride**2

    def assign_devices(self, session: ClusterSession, pixel_count: int, in_process: bool) -> Self:
        pipeline = self.pipeline.assign_devices(session, self.window_size**2, pixel_count / self.stride**2, in_process)
        return replace(self, pipeline=pipeline)

    def bind_image(self, picture: Picture) -> Self:
        check_picture(self.check_input, picture)
        return self

    def check_input(self, picture: Picture) -> None:
        replace(self.model.input_requirements, masked=False, bits=()).convert_to_match(picture, False)

    def predict(self, strip: Strip, origin: tuple[int, int]) -> np.ndarray:
        planes = pad_to_multiple(compute_planes(strip), self.stride, np.nan)
        if self.model.input_requirements.colour is False:
            strip = Strip(strip.grey()[..., None], strip.inside)
        cell_mask = compute_cell_mask(planes, self.stride)
        cells, probabilities = np.argwhere(cell_mask), np.zeros((len(self.model.classes), *cell_mask.shape), np.float32)
        is_familiar = np.zeros_like(cell_mask)
        vectors = self.pipeline.iter_features(self._crop_window(strip, cell) for cell in cells)
        # One row at a time, since a matrix product's last bits depend on its row count, and so on the chunks.
        for (row, column), vector in zip(cells, vectors, strict=True):
            if not np.isnan(vector).any():  # a window with too few unmasked pixels has no vote
                columns = self.model.predict_features(vector[None], True)
                probabilities[:, row, column] = [columns[f"probability_{name}"][0] for name in self.model.classes]
                is_familiar[row, column] = columns["novelty"][0] <= self.novelty_threshold
        layers = classify_pixels(probabilities, planes, strip.pixels.shape)
        erosion_size, dilation_size = (2 * radius + 1 for radius in self.unknown_radii)
        is_novel = ndimage.maximum_filter(ndimage.minimum_filter(~is_familiar, erosion_size), dilation_size)
        is_unknown = is_novel.repeat(self.stride, 0).repeat(self.stride, 1)[: len(layers), : layers.shape[1]]
        layers[is_unknown & (layers["classes"] > 0)] = UNKNOWN_CLASS, 0
        return layers

    def _crop_window(self, strip: Strip, cell: np.ndarray) -> Picture:
        """Return the window that is centred on `cell`, which is (row, column), or the nearest one inside `strip`."""
        centred_origin = cell * self.stride + (self.stride - self.window_size) // 2
        origin = np.minimum(centred_origin, np.subtract(strip.pixels.shape[:2], self.window_size)).clip(0)
        index = tuple(slice(start, start + self.window_size) for start in origin)
        mask = None if strip.inside is None else strip.inside[index]
        return to_picture(strip.pixels[index], ReadOptions(float_white=255), mask)
