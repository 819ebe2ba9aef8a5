"""Generated volumes with their classes, and generated strokes on their slices."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

type LabelledVolume = tuple[np.ndarray, np.ndarray]  # uint8 voxels, and classes from 1

FIBRE_DIRECTIONS = ((1, 0, 1), (1, 0, -1), (1, 1, 0), (1, 0, 0))  # (z, y, x); the first two look alike in xy
STROKE_MARGIN, STROKE_WIDTH = 5, 4


def generate_regions(shape: tuple[int, ...], class_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the classes of Voronoi cells, two for each class, whose boundaries lie at any angle."""
    centres = rng.uniform(0.1, 0.9, (2 * class_count, 3)) * shape
    axes = np.ogrid[tuple(map(slice, shape))]
    distances = [sum((axis - value) ** 2 for axis, value in zip(axes, centre, strict=True)) for centre in centres]
    return (np.argmin(distances, axis=0) % class_count + 1).astype(np.uint8)


def mix_textures(textures: Sequence[np.ndarray], rng: np.random.Generator) -> LabelledVolume:
    """Give `textures` one mean and contrast, fill a class's regions with each, and add a sensor's noise."""
    truth = generate_regions(textures[0].shape, len(textures), rng)
    voxels = np.choose(truth - 1, [(texture - texture.mean()) / texture.std() for texture in textures])
    return (120 + 30 * voxels + rng.normal(0, 4, truth.shape)).clip(0, 255).astype(np.uint8), truth


def generate_phases(shape: tuple[int, ...], seed: int) -> LabelledVolume:
    """Return two Gaussian fields that have the same distribution in any xy slice, and differ along z."""
    rng = np.random.default_rng(seed)
    sigmas = (1, 1.5, 1.5), (4, 1.5, 1.5)
    return mix_textures([ndimage.gaussian_filter(rng.normal(size=shape), sigma, mode="wrap") for sigma in sigmas], rng)


def generate_fibres(shape: tuple[int, ...], seed: int) -> LabelledVolume:
    """Return regions of straight fibres, with one of FIBRE_DIRECTIONS in each class."""
    rng, textures = np.random.default_rng(seed), []
    for direction in FIBRE_DIRECTIONS:
        seeds, length = rng.random(shape) < 0.001, round(30 / np.linalg.norm(direction))
        lines = np.any([np.roll(seeds, np.multiply(direction, step), (0, 1, 2)) for step in range(length)], axis=0)
        textures.append(ndimage.gaussian_filter(lines * 1.0, 1.1, mode="wrap"))
    return mix_textures(textures, rng)


def draw_strokes(truth: np.ndarray, indices: Sequence[int], axis: int = 0) -> np.ndarray:
    """Return diagonal strokes that avoid the class boundaries, on the slices at `indices` along `axis`."""
    strokes = np.zeros_like(truth)
    for index in indices:
        classes, size = truth.take(index, axis), 2 * STROKE_MARGIN + 1
        is_interior = ndimage.minimum_filter(classes, size) == ndimage.maximum_filter(classes, size)
        is_stroke = np.indices(classes.shape).sum(axis=0) % (8 * STROKE_WIDTH) < STROKE_WIDTH
        np.moveaxis(strokes, axis, 0)[index] = classes * (is_interior & is_stroke)
    return strokes


def draw_membrane_strokes(truth: np.ndarray, indices: Sequence[int], seed: int) -> np.ndarray:
    """Return strokes on the slices at `indices`: in random squares, the pixels at least 2 deep in their class."""
    rng, strokes = np.random.default_rng(seed), np.zeros_like(truth)
    for index in indices:
        classes = truth[index]
        is_interior = ndimage.minimum_filter(classes, 3) == ndimage.maximum_filter(classes, 3)
        is_selected = np.kron(rng.random(np.floor_divide(classes.shape, 32)) < 0.2, np.ones((32, 32), bool))
        is_stroke = (classes == 1) | (np.indices(classes.shape).sum(axis=0) % 16 < 5)
        strokes[index] = classes * (is_interior & is_selected & is_stroke)
    return strokes
