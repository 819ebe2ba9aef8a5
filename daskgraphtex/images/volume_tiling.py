"""Splitting a volume into tiles, or into the regions of its mask."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
lazy from scipy import ndimage

from ..errors import EmptyMaskError
from .image import BLOCK_PIXELS, ROW_MULTIPLE
from .masks import format_region_name
from .volume import Volume
from .volume_geometry import VoxelBox, compute_cell_alignment, list_families
from .volume_picture import VolumePicture, read_label_box


def get_tile_box(extent: VoxelBox, index: tuple[int, ...], tile_shape: tuple[int, ...]) -> VoxelBox:
    """Return the tile of `extent` at `index`, which is (layer, row, column)."""
    return VoxelBox(*(span[i * side :][:side] for span, i, side in zip(extent, index, tile_shape, strict=True)))


def split_slabs(box: VoxelBox) -> Iterator[VoxelBox]:
    """Split `box` along z into slabs of about `BLOCK_PIXELS` voxels."""
    step = max(BLOCK_PIXELS // (len(box.rows) * len(box.columns)), 1)
    return (box._replace(slices=box.slices[start : start + step]) for start in range(0, len(box.slices), step))


def has_valid_window(picture: VolumePicture) -> bool:
    """Return whether a 3×3 window of any xy slice of `picture` lies inside its mask."""
    masks = (picture.read_box(slab).mask for slab in split_slabs(picture.box))
    return any(mask is None or ndimage.minimum_filter(mask, (1, 3, 3), mode="nearest").any() for mask in masks)


def find_regions(labels: Volume, extent: VoxelBox) -> dict[str, tuple[float, VoxelBox]]:
    """Return each positive value in `extent` of `labels` with its bounding box, by names such as "region2"."""
    if (key := ("regions", extent)) not in labels.cache:
        bounds = []
        for slab in split_slabs(extent):
            values = read_label_box(labels, slab)
            codes, distinct_values = pd.factorize(values.ravel())
            for value, spans in zip(distinct_values, ndimage.find_objects(codes.reshape(slab.shape) + 1), strict=True):
                box = [span[part] for span, part in zip(slab, spans, strict=True)]
                bounds.append((value, *(span.start for span in box), *(span.stop for span in box)))
        by_value = pd.DataFrame(bounds).groupby(0).agg({1: "min", 2: "min", 3: "min", 4: "max", 5: "max", 6: "max"})
        labels.cache[key] = {
            format_region_name(value): (value, VoxelBox(*map(range, limits[:3], limits[3:], strict=True)))
            for value, *limits in by_value.itertuples()
            if value > 0
        }
    return labels.cache[key]


def extract_region(picture: VolumePicture, name: str) -> VolumePicture:
    """Mask `picture` by the region `name`. Only masked-out voxels are cropped away, so the crop changes no feature."""
    regions = find_regions(picture.mask_volume, picture.box) if picture.mask_volume else {}
    if name not in regions:
        raise EmptyMaskError(f"empty mask: it has no {name or 'region'}")
    value, box = regions[name]
    alignments = (ROW_MULTIPLE * side for side in compute_cell_alignment(list_families(picture.spacing)))
    cropped_box = VoxelBox(*map(add_margin, box, picture.box, alignments, strict=True))
    return replace(picture, region_value=value).select_box(cropped_box)


def add_margin(span: range, extent: range, alignment: int = ROW_MULTIPLE) -> range:
    """Grow `span` by a pixel within `extent`, and align it to the grid of the whole picture's coarser scales."""
    start, stop = max(span.start - extent.start - 1, 0), span.stop - extent.start + 1
    return extent[start - start % alignment : stop + -stop % alignment]
