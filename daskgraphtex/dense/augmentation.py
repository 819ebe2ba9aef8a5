"""Augmentation of training patches: orientation, scale, resolution, exposure and CutMix."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
from PIL import Image

from ..images.geometry import Orientation
from ..kernels.grids import blur_grid
from .differences import NEIGHBOUR_DISTANCES, split_planes
from .features import CELL_SIZE, MAX_CELL_SIZE, TARGET_STD, pad_to_multiple
from .training_set import TrainingPatch

FLAG_COUNT = 3  # extra inputs for an augmented patch: both flips, and transposition
CUTMIX_RADIUS, PIXELS_PER_CUTMIX_BLOB = 56, 6500
MAX_BOUNDARY_TILT = 1.5  # radians, between the side of a blob in a volume and z
LOG_GAIN_STD, OFFSET_STD = 0.25, 0.6 * TARGET_STD
MAX_LOG_ZOOM, MAX_BLUR_WEIGHT, MAX_NOISE_STD = 0.3, 0.9, 0.45 * TARGET_STD
COARSE_FACTOR_RANGE = 1.5, 2.5
DOWNSAMPLING_FILTERS = Image.Resampling.BILINEAR, Image.Resampling.LANCZOS, Image.Resampling.BOX
JITTER_SPACING = 128  # pixels between independent exposures


def augment_patches(
    patches: Sequence[TrainingPatch],
    augmentation_count: int,
    cutmix_count: int,
    coarse_count: int,
    seed: int,
    jitter_count: int = 0,
) -> Iterator[tuple[TrainingPatch, np.ndarray]]:
    """Yield each patch, and its CutMix, augmented and coarse versions, with their flags. `seed` fixes the sequence.

    With the flags, the perceptrons can ignore orientation where it is irrelevant, and still learn classes that differ
    in nothing else. `jitter_count` more versions differ only in their exposure, for where no CutMix varies it.
    """
    cutmix, no_flags = _CutMix(patches) if cutmix_count else None, np.zeros(FLAG_COUNT, np.float32)
    filters = cycle(DOWNSAMPLING_FILTERS)
    for patch in patches:
        rng = np.random.default_rng([patch.image_index, *patch.origin, seed])
        yield patch, no_flags
        if cutmix and cutmix.seeds_by_class:
            for mixed_patch in (cutmix.paste_blobs(patch, rng) for _ in range(cutmix_count)):
                if has_several_images(patches):
                    _apply_photometric_jitter(mixed_patch.planes, rng)
                yield mixed_patch, no_flags
        for orientation in map(Orientation.from_exif, rng.permutation(np.arange(1, 9))[:augmentation_count]):
            flags = [0 in orientation.flipped_axes, 1 in orientation.flipped_axes, orientation.is_transposed]
            planes, classes = np.stack(list(map(orientation.apply, patch.planes))), orientation.apply(patch.classes)
            planes, classes = _rescale_patch(planes, classes, np.exp(rng.uniform(-MAX_LOG_ZOOM, MAX_LOG_ZOOM)))
            if classes.any():
                _apply_photometric_jitter(planes, rng)
                yield replace(patch, planes=planes, classes=classes), np.array(flags, np.float32)
        for _ in range(jitter_count):
            _apply_photometric_jitter(planes := patch.planes.copy(), rng)
            yield replace(patch, planes=planes), no_flags
        for factor in rng.uniform(*COARSE_FACTOR_RANGE, coarse_count):
            _apply_photometric_jitter(planes := patch.planes.copy(), rng)
            planes = reduce_resolution(planes, factor, next(filters))
            yield replace(patch, planes=planes, classes=patch.classes * ~np.isnan(planes[0])), no_flags


def has_several_images(patches: Sequence[TrainingPatch]) -> bool:
    """Return whether `patches` are from several images or a volume. A model of one image is mostly applied to it."""
    return patches[0].image_index != patches[-1].image_index or len(split_planes(patches[0].planes)[1]) > 0


def _rescale_patch(planes: np.ndarray, classes: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    size = round(factor * classes.shape[1]), round(factor * classes.shape[0])
    planes = np.stack([np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR)) for plane in planes])
    classes = np.asarray(Image.fromarray(classes).resize(size, Image.Resampling.NEAREST)) * ~np.isnan(planes[0])
    return pad_to_multiple(planes, MAX_CELL_SIZE, np.nan), pad_to_multiple(classes, MAX_CELL_SIZE, 0)


def reduce_resolution(planes: np.ndarray, factor: float, method: Image.Resampling) -> np.ndarray:
    """Return `planes` as a model gets them from a copy that was downsampled by `factor` with `method`."""
    height, width = planes.shape[1:]
    coarse_size, lanczos = (round(width / factor), round(height / factor)), Image.Resampling.LANCZOS
    images = (Image.fromarray(plane).resize(coarse_size, method).resize((width, height), lanczos) for plane in planes)
    return np.stack(list(map(np.asarray, images)))


def _apply_photometric_jitter(planes: np.ndarray, rng: np.random.Generator) -> None:
    """Randomize the sharpness, contrast, brightness and noise of `planes` in place.

    Each varies smoothly across the patch, so that one patch shows many exposures.
    """
    height, width = planes.shape[1:]
    knot_shape = height // JITTER_SPACING + 2, width // JITTER_SPACING + 2

    def interpolate(knots: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(knots.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))

    mean, gain = np.nanmean(planes[0], dtype=np.float64), np.exp(rng.normal(0, LOG_GAIN_STD, knot_shape))
    blur_weights = interpolate(rng.uniform(-MAX_BLUR_WEIGHT, MAX_BLUR_WEIGHT, knot_shape))
    planes += blur_weights * np.nan_to_num(blur_grid(planes) - planes)
    planes *= interpolate(gain)
    planes[0] += interpolate(mean * (1 - gain) + rng.normal(0, OFFSET_STD, knot_shape))
    noise_stds = interpolate(MAX_NOISE_STD * rng.uniform(size=knot_shape) ** 2)
    noise = noise_stds * rng.standard_normal((height, width), np.float32)
    planes[0] += noise
    for difference in split_planes(planes)[1]:  # each slice has noise of its own
        difference += noise_stds * rng.standard_normal((height, width), np.float32) - noise


class _CutMix:
    """Copies blobs of one class each from any of the patches into another.

    Strokes avoid class boundaries. A pasted blob's boundary is known to the pixel, so the perceptrons learn where one
    texture ends, and that a mixture of two is not a third.
    """

    def __init__(self, patches: Sequence[TrainingPatch]) -> None:
        self.patches, parts = patches, []
        for index, patch in enumerate(patches):
            rows, columns = np.multiply(np.nonzero(patch.classes[::CELL_SIZE, ::CELL_SIZE]), CELL_SIZE)
            parts.append(np.column_stack([np.full(len(rows), index), rows, columns, patch.classes[rows, columns]]))
        seeds = np.concatenate(parts)  # the patch, y, x and class of each possible centre of a blob
        self.seeds_by_class = [seeds[seeds[:, 3] == class_index] for class_index in np.unique(seeds[:, 3])]
        y, x = np.mgrid[-CUTMIX_RADIUS:CUTMIX_RADIUS, -CUTMIX_RADIUS:CUTMIX_RADIUS].astype(np.float32)
        self.radius, self.angle = np.hypot(y, x) / CUTMIX_RADIUS, np.arctan2(y, x)

    def paste_blobs(self, patch: TrainingPatch, rng: np.random.Generator) -> TrainingPatch:
        """Return a copy of `patch` with blobs of the classes in turn at random positions."""
        planes, classes, start = patch.planes.copy(), patch.classes.copy(), rng.integers(len(self.seeds_by_class))
        for turn in range(start, start + classes.size // PIXELS_PER_CUTMIX_BLOB + 1):
            source_index, *seed, class_index = rng.choice(self.seeds_by_class[turn % len(self.seeds_by_class)])
            source, target = self.patches[source_index], rng.integers(classes.shape)
            before = np.minimum(seed, target).clip(max=CUTMIX_RADIUS)
            after = np.minimum(np.subtract(source.classes.shape, seed), classes.shape - target).clip(max=CUTMIX_RADIUS)
            source_box, target_box, blob_box = (
                tuple(map(slice, centre - before, centre + after, strict=True))
                for centre in (seed, target, (CUTMIX_RADIUS, CUTMIX_RADIUS))
            )
            outline = 0.8 + 0.2 * np.sin(int(rng.integers(2, 7)) * self.angle[blob_box] + rng.uniform(0, 2 * np.pi))
            is_member = source.classes[source_box] == class_index
            depths = np.where(is_member, CUTMIX_RADIUS * (outline - self.radius[blob_box]), -np.inf)
            _paste_blob(source.planes[:, *source_box], planes[:, *target_box], depths, rng)
            classes[target_box][depths > 0] = class_index
        return replace(patch, planes=planes, classes=classes)


def _paste_blob(source: np.ndarray, target: np.ndarray, depths: np.ndarray, rng: np.random.Generator) -> None:
    """Copy the planes `source` to `target` where `depths`, the pixels' distances into the blob, are positive.

    In a volume the blob is a cone, which is larger or smaller in each neighbouring slice. That teaches the boundaries
    that are oblique to z.
    """
    (source, source_differences), (target, differences) = split_planes(source), split_planes(target)
    source_neighbours, neighbours = source_differences + source[0], differences + target[0]
    np.copyto(target, source, where=depths > 0)
    if len(differences):
        slope = np.tan(rng.uniform(-MAX_BOUNDARY_TILT, MAX_BOUNDARY_TILT))
        shifts = slope * np.outer(NEIGHBOUR_DISTANCES, (-1, 1)).reshape(-1, 1, 1)
        differences[:] = np.where(depths + shifts > 0, source_neighbours, neighbours) - target[0]
