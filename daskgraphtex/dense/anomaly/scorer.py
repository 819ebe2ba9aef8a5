"""`AnomalyScorer`, the `DensePredictor` that gives each pixel an anomaly score, on which 1 is the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, StrictBool
lazy from scipy import ndimage

from ...descriptors.networks.patches import WINDOW_STRIDE
from ...errors import IncompatibleImageError
from ...formatting import format_count
from ...images.chunk_grid import ChunkGrid
from ...images.image import Picture, Strip, get_full_mask
from ...images.requirements import GREY_IMAGE_REASON, RANGE_REMEDY
from ...images.volume_picture import VolumePicture
from ...io.stored_fields import Array, Fraction, Index, Key, Size, StoredFields, require
from ..differences import split_planes
from ..features import FeatureGrid, pad_to_multiple
from ..predictor import check_picture
from . import cells
from .cells import CELL_SIZE, CONTEXT_LEVEL, PATCH_LEVEL, REGION_LEVEL, CellFeatures, FeatureExtractor
from .grids import blur_cells, interpolate_pixels, pool_cells, pool_weights, smooth_cells, upsample_cells
from .heads import DefectClassifier, Prototypes, Templates
lazy from ...descriptors.backbone import Backbone
lazy from ...descriptors.gpu import Workload
lazy from ...execution.session import ClusterSession

ANOMALY_LAYERS: np.dtype[np.void] = np.dtype([("score", np.float32)])  # positive, or 0 where a pixel is masked
SCORE_NAMES = ("local", "regional", "context", "position")
CHUNK_SIZE, HALO = 1280, 320  # in pixels, and in working pixels
SECONDS_PER_PIXEL, BACKBONE_SECONDS_PER_PIXEL = 1.5e-7, 4e-6  # for a working pixel
SURROUND_SATURATION, MAX_FAINT_ENERGY = 1.5, 8
RAMP_SLOPE, EDGE_DISCOUNT = 10, 4
PEAK_RADIUS = 4  # in cells
MAX_LEVEL_RATIO = 4  # between the training images and an image of another bit depth
SHAPE_TOLERANCE = 0.05  # an image's sides may differ by this fraction from those of the templates


@dataclass(frozen=True)
class SurfaceModel:
    """What good cells look like, at three scales and perhaps by position.

    The local score has three terms: the distance to `local`, the logit of `classifier`, and the distance to `patches`
    if there is a backbone. `term_statistics` has each one's median on good cells, and its 99th percentile minus that.
    """

    local: Prototypes
    classifier: DefectClassifier
    regional: Prototypes
    context: Prototypes
    patches: Prototypes | None
    templates: Templates | None
    term_statistics: Annotated[np.ndarray, Array("term_statistics", "f", ("term", 2), cast_to=np.float32)]

    def compute_scores(self, features: CellFeatures, origin: tuple[int, int] | None) -> np.ndarray:
        """Return a channel of level 0 for each of SCORE_NAMES, before calibration.

        `origin` is the first cell's (row, column) in an image that has the shape of the templates, and otherwise None.
        """
        energy, weights = self._compute_energy(features), features.weights
        surround = upsample_cells(smooth_cells(*pool_cells(energy, weights, REGION_LEVEL), 1), REGION_LEVEL)
        scores = np.zeros((len(SCORE_NAMES), *weights.shape[1:]), np.float32)
        scores[0] = np.sqrt(1 + smooth_cells(energy, weights, 2) + surround / (surround + SURROUND_SATURATION))
        # A cell that stands out by itself is left out of the regions, which would spread it far beyond its defect.
        faint_residual = features.residual / (1 + (energy / MAX_FAINT_ENERGY) ** 2)
        regions, support = cells.compute_regions(faint_residual, weights)
        scores[1] = upsample_cells(self.regional.compute_distances(regions) * np.sqrt(support), REGION_LEVEL)
        scores[2] = upsample_cells(self.context.compute_distances(features.context), CONTEXT_LEVEL)
        if self.templates and origin:
            scores[3] = self.templates.compute_distances(features, origin)
        return scores

    def _compute_energy(self, features: CellFeatures) -> np.ndarray:
        """Return the square of the rectified sum of each cell's standardized terms."""

        def standardize(term: np.ndarray, index: int) -> np.ndarray:
            return (term - self.term_statistics[index, 0]) / self.term_statistics[index, 1]

        border = cells.compute_border_features(features.weights)
        logits = self.classifier.compute_logits(features.residual, border, FeatureGrid(CONTEXT_LEVEL, features.context))
        total = standardize(compute_local_distances(self.local, features.residual, border), 0)
        total += _rectify(standardize(logits, 1))  # a low logit is no evidence for a good cell
        if self.patches and features.patches is not None:
            distances = self.patches.compute_distances(features.patches)
            is_valid = (pool_weights(features.weights, PATCH_LEVEL) > 0).astype(np.float32)
            distances = np.where(is_valid, distances, smooth_cells(distances, is_valid, 1))
            total += standardize(upsample_cells(distances, PATCH_LEVEL), 2)
        return _rectify(total) ** 2

    def add_to(self, stored: StoredFields) -> None:
        """Add the arrays of this model to `stored`."""
        stored.add(self)
        for name in ("local", "classifier", "regional", "context", "patches", "templates"):
            if head := getattr(self, name):
                stored.add(head, f"{name}.")

    @classmethod
    def from_stored(cls, stored: StoredFields, extractor: FeatureExtractor) -> Self:
        """Pop the model's arrays from `stored`, and check their shapes against the features of `extractor`."""
        sizes = {"feature": len(cells.build_energy_mask(extractor.plane_count)), "level": REGION_LEVEL + 1}
        local, regional, context = (
            Prototypes(**stored.pop(Prototypes, prefix, sizes)) for prefix in ("local.", "regional.", "context.")
        )
        classifier = DefectClassifier(**stored.pop(DefectClassifier, "classifier.", sizes))
        patches = templates = None
        if extractor.backbone:
            patches = Prototypes(**stored.pop(Prototypes, "patches.", {"feature": len(extractor.backbone.projection)}))
        if "templates.grids" in stored.arrays:
            templates = Templates(**stored.pop(Templates, "templates.", sizes))
        statistics = stored.pop(cls, sizes={"term": 2 + bool(patches)})["term_statistics"]
        require((statistics[:, 1] > 0).all(), 'array "term_statistics" holds a spread that is not positive')
        return cls(local, classifier, regional, context, patches, templates, statistics)


def compute_local_distances(prototypes: Prototypes, residual: np.ndarray, border: np.ndarray) -> np.ndarray:
    """Return each cell's distance to `prototypes`, discounted where a border leaves it fewer pixels and more noise."""
    return prototypes.compute_distances(residual) * np.sqrt(border[:1])


def _rectify(values: np.ndarray) -> np.ndarray:
    """Return a smooth maximum of `values` and 0, which keeps the order of negative ones."""
    return (values + np.sqrt(values * values + 0.25)) / 2


def has_similar_shape(shape: Sequence[int], reference: Sequence[int]) -> bool:
    """Return whether the height and the width in `shape` are within SHAPE_TOLERANCE of those in `reference`."""
    return bool(np.allclose(shape, reference, rtol=SHAPE_TOLERANCE, atol=0))


def narrow_peaks(ratios: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Lower the flanks of each peak in (row, column) `ratios`, so that they cross 1 at half of its height.

    A strong defect would otherwise exceed 1 as far as its features reach. Peaks keep their height.
    """
    peaks = np.maximum(ndimage.maximum_filter(ratios * is_valid, 2 * PEAK_RADIUS + 1, mode="constant"), 2)
    half = peaks / 2
    lower = ratios / np.sqrt(np.sqrt(1 + np.square(ratios**2) - np.square((ratios / half) ** 2)))
    upper = 1 + (ratios - half) / half * (peaks - 1)
    return np.where(ratios < half, lower, upper)


def combine_scores(ratios: np.ndarray) -> np.ndarray:
    """Return the maximum of `ratios`, which has each of SCORE_NAMES over its threshold on its first axis.

    The other scores fall steeply below 1. That changes no verdict, and leaves the ranking there to the local score.
    """
    other = ratios[1:].max(axis=0)
    return np.maximum(ratios[0], np.minimum(other, 1 + RAMP_SLOPE * (other - 1)))


@dataclass(frozen=True)
class AnomalyScorer:
    """Scores each pixel against a `SurfaceModel`. An image's score is the maximum of its pixels' scores.

    Attributes
    ----------
    thresholds : for each of SCORE_NAMES, on an image of up to `pixel_count` pixels.
    tail_exponents : each threshold grows with this power of a larger image's area, which has more chances to exceed it.
    template_shape : the height and width of the images that the templates apply to.
    bit_depths : those of the training images.
    was_masked, had_one_size : whether any of those had a mask, and whether all had one size.
    image_shape : that of the image to score, which `bind_image` or `bind_shape` sets.
    slice_count : that of a volume to score, whose threshold is that of an image with as many pixels.
    """

    extractor: FeatureExtractor
    model: SurfaceModel
    thresholds: Annotated[np.ndarray, Array("thresholds", "f", (len(SCORE_NAMES),), is_positive=True)]
    tail_exponents: Annotated[list[Fraction], Field(min_length=4, max_length=4), Key("tail_exponents")]
    pixel_count: Annotated[Size, Key("pixel_count")]
    template_shape: Annotated[tuple[Size, Size], Key("template_shape")]
    bit_depths: Annotated[list[Index], Field(min_length=1), Key("bits")]
    was_masked: Annotated[StrictBool, Key("masked")]
    had_one_size: Annotated[StrictBool, Key("one_size")]
    image_shape: tuple[int, int] = (0, 0)
    slice_count: int = 1
    layer_dtype = ANOMALY_LAYERS

    @property
    def chunk_grid(self) -> ChunkGrid:
        """Without a backbone, a chunk fits a worker of 1 GB at any bit depth."""
        reduction = self.extractor.reduction
        if self.extractor.backbone:
            return ChunkGrid(*(count * WINDOW_STRIDE * reduction for count in (6, 2, 1)))
        return ChunkGrid(CHUNK_SIZE, HALO * reduction, cells.CONTEXT_CELL_SIZE * reduction)

    @property
    def descriptors(self) -> list[Backbone]:
        return [Backbone(model=self.extractor.backbone.model)] if self.extractor.backbone else []

    def estimate_seconds(self, pixel_count: int) -> float:
        seconds_per_pixel = BACKBONE_SECONDS_PER_PIXEL if self.extractor.backbone else SECONDS_PER_PIXEL
        return seconds_per_pixel * pixel_count / self.extractor.reduction**2

    def assign_devices(self, session: ClusterSession, pixel_count: int, in_process: bool) -> Self:
        if not (backbone := self.extractor.backbone):
            return self
        workload = Workload(self.descriptors[0], 0, pixel_count / (WINDOW_STRIDE * self.extractor.reduction) ** 2)
        (gpu_client,) = session.gpus.select_gpu_clients([workload], in_process) or [None]
        return replace(self, extractor=replace(self.extractor, backbone=replace(backbone, gpu_client=gpu_client)))

    def verify_weights(self) -> None:
        """Refuse a backbone whose weights are missing, or differ from those used in training."""
        if self.extractor.backbone:
            self.extractor.backbone.verify_weights()

    def bind_image(self, picture: Picture) -> Self:
        if picture.bits not in self.bit_depths:
            check_picture(self._check_range, picture)
        slice_count = picture.depth if isinstance(picture, VolumePicture) else 1
        return replace(self, image_shape=picture.image_shape, slice_count=slice_count)

    def bind_shape(self, image_shape: tuple[int, int]) -> Self:
        """Return the predictor for an image of `image_shape` whose pixels cannot be read yet, such as a lazy array."""
        return replace(self, image_shape=image_shape)

    def predict(self, strip: Strip, origin: tuple[int, int]) -> np.ndarray:
        (height, width, _), cell_size = strip.pixels.shape, CELL_SIZE * self.extractor.reduction
        if len(split_planes(strip.pixels.T)[0]) < self.extractor.image_plane_count:
            raise IncompatibleImageError(GREY_IMAGE_REASON)
        features = self.extractor.compute_features(self.extractor.compute_working_planes(strip))
        is_aligned = has_similar_shape(self.image_shape, self.template_shape)
        cell_origin = (origin[0] // cell_size, origin[1] // cell_size) if is_aligned else None
        ratios = self.model.compute_scores(features, cell_origin) / self._compute_thresholds()[:, None, None]
        ratios[0] /= self._compute_edge_discount(strip, cell_size)
        ratios[0] = narrow_peaks(ratios[0], features.weights[0] > 0)
        scores = interpolate_pixels(combine_scores(ratios), cell_size)[:height, :width]
        return (scores if strip.inside is None else scores * strip.inside).view(ANOMALY_LAYERS)

    def _compute_edge_discount(self, strip: Strip, cell_size: int) -> np.ndarray | float:
        """Return the divisor of each cell's local score near edges that cut cells as no training image's did.

        Those are a mask's edges after training without masks, and the far edges of an image of a new size.
        """
        is_new_mask = strip.inside is not None and not self.was_masked
        is_new_size = self.had_one_size and self.image_shape != self.template_shape
        if not is_new_mask and not is_new_size:
            return 1
        outside = ~get_full_mask(strip)[None] & is_new_mask
        padded = pad_to_multiple(outside.astype(np.float32), cell_size << CONTEXT_LEVEL, is_new_size)
        return 1 + EDGE_DISCOUNT * blur_cells(pool_weights(padded, cell_size.bit_length() - 1), 2)[0]

    def _compute_thresholds(self) -> np.ndarray:
        """Return the thresholds for the bound image. The context of a tiny one is noisier than any in training."""
        area = self.image_shape[0] * self.image_shape[1] or self.pixel_count
        thresholds = self.thresholds * max(area * self.slice_count / self.pixel_count, 1) ** np.array(
            self.tail_exponents
        )
        context_area = min(self.pixel_count, (2 * cells.CONTEXT_CELL_SIZE * self.extractor.reduction) ** 2)
        thresholds[SCORE_NAMES.index("context")] *= max(context_area / area, 1) ** 0.5
        return thresholds.astype(np.float32)

    def _check_range(self, picture: Picture) -> None:
        level = np.abs(np.concatenate([strip.sample() for strip in picture.strips()]), dtype=float).mean()
        if not 1 / MAX_LEVEL_RATIO < level / self.extractor.mean_level < MAX_LEVEL_RATIO:
            raise IncompatibleImageError(
                f"it has {format_count(picture.bits, 'bit')}, and its levels are far from those of the model's "
                f"{self.bit_depths[0]}-bit images; {RANGE_REMEDY}"
            )
