"""How a slice of a volume differs from its neighbours along z, and the dense features of those differences.

A slice has DIFFERENCE_COUNT more channels or planes than its image: for each of NEIGHBOUR_DISTANCES, the lightness of
the slice before it minus its own, and the same for the slice after it. So whatever crops, resamples or augments an
image does the same for a slice with its neighbours.
"""

from collections.abc import Iterator

import numpy as np

from ..kernels.cpu import downsample_planes
from ..kernels.dense import downsample_masked

NEIGHBOUR_DISTANCES = (1, 2, 4)  # in pixels of the slice; each is compared in pixels that are as large
DIFFERENCE_COUNT = 2 * len(NEIGHBOUR_DISTANCES)
DIFFERENCE_FEATURE_COUNT = 9  # in one grid


def split_planes(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 1 or 3 `planes` of the image itself, and its differences, of which a 2-D image has none."""
    image_plane_count = len(planes) - DIFFERENCE_COUNT * (len(planes) > DIFFERENCE_COUNT)
    return planes[:image_plane_count], planes[image_plane_count:]


def select_planes(planes: np.ndarray, image_plane_count: int) -> np.ndarray:
    """Return the first `image_plane_count` planes of the image itself, followed by any differences."""
    image_planes, differences = split_planes(planes)
    if len(image_planes) == image_plane_count:
        return planes
    return np.concatenate([image_planes[:image_plane_count], differences])


def iter_difference_sums(lightness: np.ndarray, differences: np.ndarray, cell_size: int) -> Iterator[np.ndarray]:
    """Yield for each of NEIGHBOUR_DISTANCES the means of `_compute_products` in cells of `cell_size` pixels."""
    for distance, pair in zip(NEIGHBOUR_DISTANCES, np.split(differences, len(NEIGHBOUR_DISTANCES)), strict=True):
        lightness = downsample_masked(lightness) if distance > 1 else lightness
        while pair.shape[1:] != lightness.shape:
            pair = np.stack([downsample_masked(plane) for plane in pair])
        sums = _compute_products(lightness, pair)
        for _ in range((cell_size // distance).bit_length() - 1):
            sums = downsample_planes(sums)
        yield sums


def _compute_products(lightness: np.ndarray, pair: np.ndarray) -> np.ndarray:
    """Return the terms of the structure tensor towards each neighbour, or 0 at and beside a masked pixel.

    They are 1, the square of the gradient in the slice, and for both differences in `pair`: the difference, its square,
    and its products with the gradient's y and x.
    """
    products = np.zeros((10, *lightness.shape), np.float32)
    dy, dx = lightness[2:, 1:-1] - lightness[:-2, 1:-1], lightness[1:-1, 2:] - lightness[1:-1, :-2]
    dz, interior = pair[:, 1:-1, 1:-1], products[:, 1:-1, 1:-1]
    interior[0], interior[1], interior[2:4] = 1, dy * dy + dx * dx, dz
    for index, factor in zip((4, 6, 8), (dz, dy, dx), strict=True):
        np.multiply(dz, factor, out=interior[index : index + 2])
    if (is_masked := np.isnan(interior[1] + dz[0] + dz[1])).any():
        np.copyto(interior, 0, where=is_masked)
    return products


def compute_difference_features(sums: np.ndarray) -> np.ndarray:
    """Return (feature, row, column) from the `sums` of cells: the change along z, and the tilt of the texture.

    The two sides are sorted by value. Beside a boundary along z, one of them then still describes a single class.
    """
    means = sums[1:] / (sums[0] + np.float32(1e-12))
    planar_energy = means[0] / 4 + 1
    differences, energies, products_y, products_x = means[1:3], means[3:5], means[5:7], means[7:9]
    traces = energies + planar_energy
    tilt_y, tilt_x = np.subtract(*(products_y / traces)), np.subtract(*(products_x / traces))
    energies = np.stack([np.minimum(*energies), np.maximum(*energies)]) + 1
    # The eighth root stands for a logarithm. It is correctly rounded, and so is the same in any chunk.
    roots = 8 * np.sqrt(np.sqrt(np.sqrt(np.concatenate([energies, energies / planar_energy]))))
    tilt = np.sqrt(tilt_y * tilt_y + tilt_x * tilt_x)
    return np.stack([np.minimum(*differences), np.maximum(*differences), *roots, tilt_y, tilt_x, tilt])
