"""The `DensePredictor` that is trained on annotations: small perceptrons on the dense features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, StrictBool, StrictInt

from ..descriptors.networks.patches import WINDOW_STRIDE, PatchFeatures
from ..errors import IncompatibleImageError
from ..formatting import format_count
from ..images.chunk_grid import ChunkGrid
from ..images.fingerprint import compute_sketch
from ..images.image import Picture, Strip
from ..images.requirements import GREY_IMAGE_REASON
from ..io.stored_fields import Array, Index, Key
from ..kernels.cpu import downsample_planes
from ..kernels.grids import apply_adam_step
from . import features
from .annotations import UNKNOWN_CLASS
from .differences import select_planes, split_planes
from .feature_distribution import FeatureDistribution, collect_contrasts, compute_descriptors
from .features import CELL_SIZE, LEVEL_COUNT, FeatureGrid, IntensityScaling, compute_softmax, project_features
from .pixel_features import PixelFeatures, find_ambiguous_pixels
from .predictor import CLASS_LAYERS, check_picture, classify_pixels
lazy from ..descriptors.backbone import Backbone
lazy from ..descriptors.gpu import Workload
lazy from ..execution.session import ClusterSession

HALO = 224  # pixels: the combined reach of the features, the context and the upsampling
SECONDS_PER_PIXEL, BACKBONE_SECONDS_PER_PIXEL = 1.5e-7, 3e-6
BATCH_SIZE, LEARNING_RATE, WARMUP_STEPS, WEIGHT_DECAY = 128, 0.004, 20, 0.1
NOISE_STD, NOISE_ROW_COUNT = 0.25, 512  # added to the standardized features, so that no single one is relied on
PIXEL_BATCH_SIZE = 8192

Percent = Annotated[StrictInt, Field(ge=0, le=100)]
ConfidenceTable = Annotated[list[Percent], Field(min_length=101, max_length=101)]


@dataclass(frozen=True)
class Perceptron:
    """A classifier of cells, with one hidden layer of ReLU units and a softmax output."""

    hidden_weights: Annotated[np.ndarray, Array("inner", "f", ("input", "unit"), cast_to=np.float32)]
    hidden_bias: Annotated[np.ndarray, Array("inner_bias", "f", ("unit",), cast_to=np.float32)]
    output_weights: Annotated[np.ndarray, Array("outer", "f", ("unit", "class"), cast_to=np.float32)]
    output_bias: Annotated[np.ndarray, Array("outer_bias", "f", ("class",), cast_to=np.float32)]

    def predict(self, grids: Iterable[FeatureGrid]) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden activations and the class probabilities of every cell, each as (channel, row, column)."""
        hidden = project_features(grids, self.hidden_weights, self.hidden_bias)
        np.maximum(hidden, 0, out=hidden)
        logits = project_features([FeatureGrid(0, hidden)], self.output_weights, self.output_bias)
        return hidden, compute_softmax(logits)

    @classmethod
    def fit(
        cls,
        samples: np.ndarray,
        targets: np.ndarray,
        unit_count: int,
        step_count: int,
        flag_count: int,
        feature_scales: np.ndarray | float = 1,
        feature_noise: np.ndarray | None = None,
    ) -> Self:
        """Minimize the cross-entropy with Adam.

        Parameters
        ----------
        samples : (row, feature). It is overwritten.
        targets : (row, class), the fraction of each row's pixels that has each class.
        flag_count : how many of the last columns of `samples` are known only in training, and are 0 in inference.
        feature_scales : the standard deviations that the features are scaled to. A smaller one regularizes more.
        feature_noise : (row, feature), in the units of `samples`. Random rows of it are added to each batch.
        """
        rng, (row_count, input_count), class_count = np.random.default_rng(0), samples.shape, targets.shape[1]
        feature_count = input_count - flag_count
        mean, std = compute_column_statistics(samples)
        mean[feature_count:], std[feature_count:] = 0, 0.25
        std[:feature_count] /= feature_scales
        samples -= mean
        samples /= std

        shapes = [(input_count, unit_count), (unit_count,), (unit_count, class_count), (class_count,)]
        parameters, gradient, *_ = state = np.zeros((4, sum(map(np.prod, shapes))), np.float32)  # and Adam's moments
        hidden_weights, hidden_bias, output_weights, output_bias = _split_parameters(parameters, shapes)
        gradients = _split_parameters(gradient, shapes)
        hidden_weights[:] = rng.normal(0, 0.5 / np.sqrt(input_count), hidden_weights.shape)
        output_weights[:] = rng.normal(0, 1 / np.sqrt(unit_count), output_weights.shape)
        noise = NOISE_STD * rng.standard_normal((NOISE_ROW_COUNT, input_count), np.float32)
        if feature_noise is not None:
            noise = np.resize(noise, (len(feature_noise), input_count))
            noise[:, :feature_count] += feature_noise / std[:feature_count]
        for step, noise_start in enumerate(rng.integers(len(noise) - BATCH_SIZE, size=step_count)):
            rows = rng.integers(row_count, size=BATCH_SIZE)
            batch = samples[rows]
            batch += noise[noise_start : noise_start + BATCH_SIZE]
            hidden = np.maximum(batch @ hidden_weights + hidden_bias, 0)
            logits = output_weights.T @ hidden.T + output_bias[:, None]
            output_error = (compute_softmax(logits[:, None])[:, 0].T - targets[rows]) / BATCH_SIZE
            hidden_error = (output_error @ output_weights.T) * (hidden > 0)
            np.matmul(batch.T, hidden_error, out=gradients[0])
            gradients[1][:] = hidden_error.sum(axis=0)
            gradients[2][:], gradients[3][:] = hidden.T @ output_error, output_error.sum(axis=0)
            rate = LEARNING_RATE * min(1 - step / step_count, (step + 1) / WARMUP_STEPS)
            corrected_rate = rate * np.sqrt(1 - 0.99 ** (step + 1))
            apply_adam_step(parameters, gradient, state[2:], corrected_rate, rate * WEIGHT_DECAY)

        hidden_weights = hidden_weights[:feature_count] / std[:feature_count, None]  # folds in the standardization
        hidden_bias = hidden_bias - mean[:feature_count] @ hidden_weights
        return cls(hidden_weights, hidden_bias, output_weights.copy(), output_bias.copy())


@dataclass(frozen=True)
class Segmenter:
    """Perceptrons in sequence. The second takes the first's hidden units and its predictions around each cell.

    Attributes
    ----------
    pools_units : whether the second also takes the mean of each hidden unit around the cell.
    pixel_stage : a third perceptron, which classifies ambiguous pixels singly. Only full labels can train one.
    distribution : what the training images are like. Without one, as in map format 1, no pixel is unknown.
    confidence_table : the calibrated confidence for each uncalibrated one, in percent.
    """

    scaling: Annotated[IntensityScaling, Key("scaling")]
    bit_depths: Annotated[list[Index], Field(min_length=1), Key("bits")]  # of the training images
    backbone: Annotated[PatchFeatures | None, Key("backbone")]
    local_stage: Perceptron
    context_stage: Perceptron
    pools_units: Annotated[StrictBool, Key("pools_units")] = False
    pixel_stage: Perceptron | None = None
    distribution: Annotated[FeatureDistribution | None, Key("distribution")] = None
    confidence_table: Annotated[ConfidenceTable | None, Key("confidence")] = None
    layer_dtype = CLASS_LAYERS

    @property
    def uses_colour(self) -> bool:
        return len(self.scaling.means) == 3

    @property
    def chunk_grid(self) -> ChunkGrid:
        """Without a backbone, a chunk fits a worker of 1 GB at any bit depth."""
        if self.backbone:
            return ChunkGrid(1536, 2 * WINDOW_STRIDE, WINDOW_STRIDE)
        unit_count, class_count = self.local_stage.output_weights.shape
        is_large = self.uses_colour or unit_count > 32 or class_count > 16
        return ChunkGrid(1024 if is_large else 1536, HALO, features.MAX_CELL_SIZE)

    @property
    def descriptors(self) -> list[Backbone]:
        return [Backbone(model=self.backbone.model)] if self.backbone else []

    def estimate_seconds(self, pixel_count: int) -> float:
        return pixel_count * (BACKBONE_SECONDS_PER_PIXEL if self.backbone else SECONDS_PER_PIXEL)

    def assign_devices(self, session: ClusterSession, pixel_count: int, in_process: bool) -> Self:
        workloads = [Workload(descriptor, 0, pixel_count / WINDOW_STRIDE**2) for descriptor in self.descriptors]
        (gpu_client,) = session.gpus.select_gpu_clients(workloads, in_process) or [None]
        return replace(self, backbone=self.backbone and replace(self.backbone, gpu_client=gpu_client))

    def verify_weights(self) -> None:
        """Refuse a backbone whose weights are missing, or differ from those used in training."""
        if self.backbone:
            self.backbone.verify_weights()

    def bind_image(self, picture: Picture) -> Self:
        check_picture(self.check_input, picture)
        return self

    def check_input(self, picture: Picture) -> None:
        """Fail a `picture` that is grey although the model uses colour, or whose values are on another scale."""
        has_known_depth = picture.bits in self.bit_depths
        if has_known_depth and not self.uses_colour:
            return
        sketch = compute_sketch(picture)
        if self.uses_colour and not sketch.has_colour and np.ptp(sketch.cells) > 0.01:
            raise IncompatibleImageError(GREY_IMAGE_REASON)
        if not has_known_depth and self.scaling.is_out_of_range(sketch.mean_level):
            comparison = "darker" if sketch.mean_level < self.scaling.means[0] else "brighter"
            raise IncompatibleImageError(
                f"it has {format_count(picture.bits, 'bit')} and is far {comparison} than the model's "
                f"{self.bit_depths[0]}-bit images; give the values of black and white with --range LOW:HIGH"
            )

    def predict(self, strip: Strip, origin: tuple[int, int]) -> np.ndarray:
        planes = features.compute_planes(strip)
        if len(split_planes(planes)[0]) < len(self.scaling.means):
            raise IncompatibleImageError(GREY_IMAGE_REASON)
        planes = self.scaling.transform(select_planes(planes, len(self.scaling.means)))
        probabilities, is_unknown = self.predict_cells(planes)
        layers = self.predict_pixels(probabilities, planes, strip.pixels.shape)
        if self.confidence_table:
            layers["confidence"] = np.array(self.confidence_table, np.uint8).take(layers["confidence"], mode="clip")
        if is_unknown.any():
            is_unknown = is_unknown.repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1)[: layers.shape[0], : layers.shape[1]]
            is_unknown &= layers["classes"] > 0
            layers["classes"][is_unknown], layers["confidence"][is_unknown] = UNKNOWN_CLASS, 0
        return layers

    def predict_cells(self, planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (class, row, column) probabilities of the cells of scaled `planes`, and which are unknown."""
        contrasts = list[np.ndarray]()
        grids = collect_contrasts(features.compute_dense_features(planes, self.backbone), contrasts)
        context = compute_context_features(self.local_stage, grids, planes, self.pools_units)
        probabilities = self.context_stage.predict(context)[1]
        if not self.distribution:
            return probabilities, np.zeros(probabilities.shape[1:], bool)
        return probabilities, self.distribution.find_unknown_cells(compute_descriptors(contrasts), planes)

    def predict_pixels(self, probabilities: np.ndarray, planes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return uncalibrated CLASS_LAYERS, as `classify_pixels` does, corrected by any `pixel_stage`."""
        planes, _ = split_planes(planes)
        layers = classify_pixels(probabilities, planes, shape)
        if not self.pixel_stage:
            return layers
        pixel_features, indices = PixelFeatures(probabilities, planes), np.flatnonzero(find_ambiguous_pixels(layers))
        for start in range(0, len(indices), PIXEL_BATCH_SIZE):
            pixels = np.divmod(indices[start : start + PIXEL_BATCH_SIZE], layers.shape[1])
            _, predictions = self.pixel_stage.predict([FeatureGrid(0, pixel_features.sample(*pixels)[:, None])])
            layers["classes"][pixels] = predictions[:, 0].argmax(axis=0) + 1
            layers["confidence"][pixels] = np.fmin(100 * predictions[:, 0].max(axis=0) + 0.5, 100)
        return layers


def compute_context_features(
    local_stage: Perceptron, grids: Iterable[FeatureGrid], planes: np.ndarray, pools_units: bool
) -> Iterator[FeatureGrid]:
    """Yield the input of the second perceptron, from the dense features `grids` of `planes`."""
    hidden, probabilities = local_stage.predict(grids)
    mask = features.compute_cell_mask(planes)[None].astype(np.float32)
    yield FeatureGrid(0, hidden)
    if pools_units:
        yield from _compute_local_means(downsample_planes(hidden * mask), downsample_planes(mask), 1)
    del hidden
    yield FeatureGrid(0, probabilities)
    yield from _compute_local_means(probabilities * mask, mask, 0)


def _compute_local_means(sums: np.ndarray, weights: np.ndarray, first_level: int) -> Iterator[FeatureGrid]:
    """Yield the ratio of the smoothed `sums` to the smoothed `weights`, at each level from their own."""
    pyramids = (features.build_gaussian_pyramid(values, first_level, LEVEL_COUNT - 1) for values in (sums, weights))
    for (level, numerator), (_, denominator) in zip(*pyramids, strict=True):
        yield FeatureGrid(level, numerator / (denominator + np.float32(1e-12)))


def count_context_features(unit_count: int, class_count: int, pools_units: bool) -> int:
    """Return the number of features that `compute_context_features` yields for a first perceptron of this size."""
    return (LEVEL_COUNT if pools_units else 1) * unit_count + (1 + LEVEL_COUNT) * class_count


def compute_column_statistics(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation. The latter has a floor, as new images may vary more."""
    subsample = samples[:: len(samples) // 4096 + 1]
    return subsample.mean(axis=0), np.maximum(subsample.std(axis=0), np.float32(0.02))


def _split_parameters(vector: np.ndarray, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Return views of consecutive parts of `vector`, with `shapes`."""
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(np.split(vector, ends[:-1]), shapes, strict=True)]
