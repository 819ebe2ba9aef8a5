"""Masking the glass of a slide, which is then neither read nor predicted."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..images.image import Picture, Strip, get_full_mask
from ..images.resampling import find_nearest_indices
from ..images.tissue import detect_tissue


def mask_glass(picture: Picture) -> Picture:
    """Return `picture` with only its tissue unmasked if it is a slide, and otherwise as it is."""
    if not picture.image or not picture.image.is_slide:
        return picture
    tissue = detect_tissue(picture.image)
    cell_mask, cells_per_pixel = tissue.mask, tissue.scale

    def find_cells(span: slice, axis: int) -> np.ndarray:
        pixels, cells = range(span.start, span.stop), range(cell_mask.shape[axis])
        return find_nearest_indices(pixels, cells, cells_per_pixel[axis])

    def read_window(rows: slice, columns: slice) -> Iterator[Strip]:
        y, x = find_cells(rows, 0), find_cells(columns, 1)
        cells = cell_mask[y[0] : y[-1] + 1, x[0] : x[-1] + 1]
        if cells.all():
            yield from picture.read_window(rows, columns)
        elif not cells.any():
            yield Strip(np.zeros((len(y), len(x), 1), np.uint8), np.zeros((len(y), len(x)), bool))
        else:
            is_tissue = cells.take(x - x[0], axis=1)[y - y[0]]
            for strip in picture.read_window(rows, columns):
                mask, is_tissue = get_full_mask(strip) & is_tissue[: len(strip.pixels)], is_tissue[len(strip.pixels) :]
                yield Strip(strip.pixels * mask[..., None], mask)

    return replace(picture, read_window=read_window)
