"""Rasterisation by definition: a pixel is inside if a ray from its centre crosses an odd number of edges."""

import numpy as np


def find_inside_pixels(rings, shape):
    """Return which pixels of an image of `shape` lie inside the polygon with `rings` of (x, y) vertices."""
    y, x = np.indices(shape) + 0.5
    is_inside = np.zeros(shape, bool)
    for ring in rings:
        for (x0, y0), (x1, y1) in zip(ring, np.roll(ring, 1, axis=0), strict=True):
            if y0 != y1:
                is_inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
    return is_inside
