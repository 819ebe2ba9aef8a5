"""Slow reference implementations of the descriptors of volumes: the 2-D definitions, on the windows of every plane."""

from collections import defaultdict

import numpy as np

from . import descriptors


def iter_planes(voxels, mask, spacing):
    """Yield every xy, xz and yz plane of (z, y, x, channel) `voxels` with square pixels, and the mask of each.

    A pixel is the sum of some voxels. Their count is yielded too, and the plane is yielded that many times.
    """
    for normal in range(3):
        sides = np.delete(spacing, normal)
        cell = np.floor(sides.max() / sides + 0.5).astype(int)
        for plane, plane_mask in zip(np.moveaxis(voxels, normal, 0), np.moveaxis(mask, normal, 0), strict=True):
            padding = [(0, -length % side) for length, side in zip(plane_mask.shape, cell, strict=True)]
            plane, plane_mask = np.pad(plane, [*padding, (0, 0)], "edge"), np.pad(plane_mask, padding, "edge")
            shape = len(plane) // cell[0], cell[0], plane.shape[1] // cell[1], cell[1]
            pixels = plane.reshape(*shape, -1).sum(axis=(1, 3))
            yield from [(pixels, plane_mask.reshape(shape).all(axis=(1, 3)), cell.prod())] * cell.prod()


def list_planes(voxels, mask, spacing):
    mask = np.ones(voxels.shape[:3], bool) if mask is None else mask
    return list(iter_planes(voxels.reshape(*mask.shape, -1).astype(float), mask, np.array(spacing)))


def compute_micrograph(voxels, mask=None, spacing=(1, 1, 1), neurons=(39, 49)):
    """Return the features of `Micrograph()` for grey `voxels`."""
    planes = list_planes(voxels, mask, spacing)
    x = np.hstack(
        [descriptors.extract_valid_windows(sums[..., 0], plane_mask) / count for sums, plane_mask, count in planes]
    )
    weights = descriptors.fit_output_weights(x, map(descriptors.generate_hidden_weights, neurons))
    return np.concatenate([descriptors.summarize_weights(m) for m in weights])


def compute_multiscale(voxels, mask=None, spacing=(1, 1, 1)):
    """Return the features of `Multiscale()`."""
    windows = defaultdict(list)
    for sums, plane_mask, count in list_planes(voxels, mask, spacing):
        for key, x in descriptors.extract_pyramid_windows(sums, plane_mask).items():
            windows[key].append(x / count)
    return descriptors.summarize_pyramid({key: np.hstack(parts) for key, parts in windows.items()})
