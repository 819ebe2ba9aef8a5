"""Splitting a picture into tiles, or into the regions of its mask."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import BadImage, EmptyMaskError
from . import volume_tiling
from .image import Picture, Strip
from .masks import Mask
from .volume_geometry import VoxelBox
from .volume_picture import VolumePicture
from .volume_tiling import add_margin
lazy from .tissue import detect_tissue

SLIDE_TILE_SIZE = 256
MIN_TISSUE_FRACTION, MIN_GRID_TISSUE_FRACTION = 0.25, 0.01  # of a slide's tile; those of --tiles are far larger


class Tiling(NamedTuple):
    """How images are split into rows. With no field set, they are not split."""

    tiles: tuple[int, int] | None = None  # the rows and columns of a grid
    tile_size: int | None = None
    target_shape: tuple[int, int] | None = None  # equal tiles of about this height and width; overrides `tiles`
    regions: bool = False
    keeps_glass: bool = False  # whether a slide's tiles without tissue are rows, as in stores of version 0.2.0

    @classmethod
    def from_options(cls, options: Any) -> Tiling:
        """Copy `tiles`, `tile_size` and `regions` from discovery options, a store's header or input requirements."""
        tiling = cls(options.tiles and tuple(options.tiles), options.tile_size, regions=options.regions)
        return tiling._replace(keeps_glass=tiling.has_tiles and getattr(options, "keeps_glass", False))

    @property
    def min_tissue_fraction(self) -> float:
        return MIN_GRID_TISSUE_FRACTION if self.tiles else MIN_TISSUE_FRACTION

    @property
    def has_tiles(self) -> bool:
        return any(self) and not self.regions

    def get_grid_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the number of rows and columns of tiles in an image of `height` × `width` pixels."""
        if self.target_shape:
            return max(round(height / self.target_shape[0]), 1), max(round(width / self.target_shape[1]), 1)
        return self.tiles or (height // (self.tile_size or 1), width // (self.tile_size or 1))

    def get_tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return a tile's height and width. Tiles are equal, so a remainder at the right and bottom is dropped."""
        row_count, column_count = self.get_grid_shape(height, width)
        return self.tile_size or height // row_count, self.tile_size or width // column_count

    def _get_box_shape(self, picture: VolumePicture) -> tuple[int, int, int]:
        """Return the shape of a volume's tiles: cubes of `tile_size` if it is that deep, or else all its depth."""
        return min(self.tile_size or picture.depth, picture.depth), *self.get_tile_shape(picture.height, picture.width)

    def list_boxes(self, picture: VolumePicture) -> dict[str, VoxelBox]:
        """Return the tiles of a volume by their names, "layer,row,column"."""
        shape = self._get_box_shape(picture)
        indices = np.ndindex(picture.depth // shape[0], *self.get_grid_shape(picture.height, picture.width))
        return {",".join(map(str, index)): volume_tiling.get_tile_box(picture.box, index, shape) for index in indices}

    def extract_tile(self, picture: Picture, tile: str) -> Picture:
        """Return the view of `picture` that `tile` names: "row,column", or a region such as "region2"."""
        if not self.has_tiles:
            return _extract_region(picture, tile) if self.regions else picture
        row_count, column_count = self.get_grid_shape(picture.height, picture.width)
        if not 0 < row_count <= picture.height or not 0 < column_count <= picture.width:
            raise BadImage(f"too small for these tiles: {picture.width}×{picture.height} pixels")
        if not tile and picture.image and picture.image.is_slide and not self.keeps_glass:
            if not detect_tissue(picture.image).mask.any():  # it raises the error that kept tiles from being listed
                raise EmptyMaskError("no tissue: the whole slide is bare glass")
            scope = " inside its mask" if picture.mask else ""
            raise EmptyMaskError(
                f"no tissue: no tile{scope} is {self.min_tissue_fraction:.0%} tissue; use smaller tiles"
            )
        if not tile:
            raise EmptyMaskError("empty mask: no tile has a whole 3×3 window inside it")
        if isinstance(picture, VolumePicture):
            index = tuple(map(int, tile.split(",")))
            return picture.select_box(volume_tiling.get_tile_box(picture.box, index, self._get_box_shape(picture)))
        (row, column), (height, width) = map(int, tile.split(",")), self.get_tile_shape(picture.height, picture.width)
        return picture.crop(row * height, column * width, height, width)


def _extract_region(picture: Picture, name: str) -> Picture:
    """Mask `picture` by the region `name`. Only masked-out pixels are cropped away, so the crop changes no feature."""
    if isinstance(picture, VolumePicture):
        return volume_tiling.extract_region(picture, name)
    mask = picture.mask
    if not isinstance(mask, Mask) or not (region := mask.find_regions(picture.rows, picture.columns).get(name)):
        raise EmptyMaskError(f"empty mask: it has no {name or 'region'}")

    def read_window(rows: slice, columns: slice) -> Iterator[Strip]:
        region_mask, top = mask.select_pixels(rows, columns, region.value), 0
        for pixels, picture_mask in picture.read_window(rows, columns):
            strip_mask, top = region_mask[top : top + len(pixels)], top + len(pixels)
            strip_mask = strip_mask if picture_mask is None else strip_mask & picture_mask
            yield Strip(pixels * strip_mask[..., None], None if np.all(strip_mask) else strip_mask)

    rows, columns = add_margin(region.rows, picture.rows), add_margin(region.columns, picture.columns)
    return replace(picture, read_window=read_window, rows=rows, columns=columns)
