"""Georasters that rasterio writes."""

import numpy as np
import rasterio

UTM, TRANSFORM = "EPSG:32633", rasterio.Affine(10, 0, 500_000, 0, -20, 4_000_000)
WORLD_FILE = "10\n0\n0\n-20\n500005\n3999990\n"  # TRANSFORM, which it gives for the centre of a pixel


def save_raster(path, pixels, mask=None, scaling=None, **options):
    """Write `pixels` in UTM with TRANSFORM, unless `options` differ. `scaling` is every band's scale and offset."""
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    profile = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", **profile | {"crs": UTM, "transform": TRANSFORM} | options) as dataset:
        dataset.write(bands)
        if mask is not None:
            dataset.write_mask(mask)
        if scaling:
            dataset.scales, dataset.offsets = ([value] * len(bands) for value in scaling)
    return path
