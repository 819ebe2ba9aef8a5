"""Expand a collection's files into one row per tile or mask region. Here "tile" covers both."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from itertools import compress
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from ..config.options import ReadOptions
from ..errors import BadImage, EmptyMaskError, Refused
from ..images.image import Picture
from ..images.masks import Mask
from ..images.source import (
    FileMapper,
    ImageSource,
    SourceFiles,
    attach_sidecars,
    open_file,
    open_picture,
    read_image_header,
)
from ..images.tiling import Tiling
from ..images.tissue import detect_tissue
from ..images.volume_picture import VolumePicture
from ..images.volume_tiling import find_regions, has_valid_window
from ..io.storage import call_with_retry
from .collection import GEOREFERENCE_COLUMNS, build_row_ids, iter_sources

MAX_ROWS = 20_000_000
FILE_VERSION_COLUMNS = ["parent", "bytes", "modified", "mask", "_stamp"]  # a file that keeps these keeps its tiles


class TooManyTilesError(Refused):
    """A collection would have more than `MAX_ROWS` rows."""


class FileTiles(NamedTuple):
    """The tiles of one file. A file without any keeps one row, which fails with the reason."""

    names: Sequence[str] = ("",)
    origins: np.ndarray = np.zeros((1, 2), np.int64)  # the top and left of each tile
    bounds: np.ndarray | None = None  # text of shape (tiles, GEOREFERENCE_COLUMNS)


def expand_tiles(
    root: str,
    files: pd.DataFrame,
    tiling: Tiling,
    options: ReadOptions,
    stored_rows: pd.DataFrame | None,
    file_mapper: FileMapper,
    has_slides: bool = False,
) -> pd.DataFrame:
    """Return one row per tile of each of `files`. A file that is unchanged in `stored_rows` is not read again.

    With `has_slides`, each file's tiles are in Z-order, so that any run of rows is a compact area of a slide.
    """
    if tiling.tiles:
        _check_row_count(len(files) * tiling.tiles[0] * tiling.tiles[1])
    sources = attach_sidecars([source for source, _ in iter_sources(root, files)])
    tiles_by_file = {} if stored_rows is None else _reuse_stored_tiles(files, stored_rows[stored_rows["tile"] != ""])
    if tiling.tiles:  # a file that was unreadable has tiles without positions
        tiles_by_file = {index: tiles for index, tiles in tiles_by_file.items() if tiles.origins.any()}
    # A store does not record the versions of sidecars, so a file that has any is always read.
    new_indices = [index for index, source in enumerate(sources) if index not in tiles_by_file or source.sidecars]
    new_tiles = file_mapper(partial(list_tiles, tiling=tiling, options=options), [sources[i] for i in new_indices])
    tiles_by_file |= zip(new_indices, new_tiles, strict=True)
    file_tiles = [tiles_by_file[index] for index in range(len(files))]
    _check_row_count(sum(counts := [len(tiles.names) for tiles in file_tiles]))

    # A file's tiles form a group, unless each file is its own class, whose tiles must then be split. A slide is none.
    labels = files["label"][files["label"] != ""]
    if tiling.regions or has_slides or labels.empty or not labels.is_unique:
        files = files.assign(group=files["group"].where(files["group"] != "", files["image"]))
    rows = files.loc[files.index.repeat(counts)].reset_index(drop=True)
    rows["tile"] = [name for tiles in file_tiles for name in tiles.names]
    rows[["top", "left"]] = np.vstack([tiles.origins for tiles in file_tiles])
    rows["image"] = build_row_ids(rows)
    if any(tiles.bounds is not None for tiles in file_tiles):
        blank = np.full((1, len(GEOREFERENCE_COLUMNS)), "", object)
        blocks = [blank.repeat(len(names), axis=0) if bounds is None else bounds for names, _, bounds in file_tiles]
        rows[list(GEOREFERENCE_COLUMNS)] = np.vstack(blocks)
    if has_slides and tiling.tile_size:
        codes = _compute_z_order(rows[["top", "left"]].to_numpy() // tiling.tile_size)
        rows = rows.iloc[np.lexsort((codes, np.repeat(np.arange(len(files)), counts)))].reset_index(drop=True)
    return rows


def _compute_z_order(positions: np.ndarray) -> np.ndarray:
    """Interleave the bits of each of `positions`, which are (row, column)."""
    codes = np.zeros(len(positions), np.int64)
    for bit in range(int(positions.max()).bit_length()):
        codes |= ((positions >> bit & 1) @ (2, 1)) << 2 * bit
    return codes


def _check_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS:
        cause = f"That gives {row_count:,} tiles or regions, and the limit is {MAX_ROWS:,}."
        raise TooManyTilesError(f"{cause} Use larger ones.")


def _reuse_stored_tiles(files: pd.DataFrame, stored_tiles: pd.DataFrame) -> dict[int, FileTiles]:
    """Return the `stored_tiles` of each unchanged file, by its index in `files`."""
    if stored_tiles.empty:
        return {}
    tiles = files[FILE_VERSION_COLUMNS].reset_index(names="row").merge(stored_tiles, on=FILE_VERSION_COLUMNS)
    # A store keeps rows in order of arrival, so sort them by the numbers in their names, as `list_tiles` does.
    sorted_names = sorted(tiles["tile"].unique(), key=lambda name: list(map(float, re.findall(r"[\d.]+", name))))
    tiles = tiles.iloc[np.argsort(pd.Index(sorted_names).get_indexer(pd.Index(tiles["tile"])), kind="stable")]
    names, origins = tiles["tile"].to_numpy(object), tiles[["top", "left"]].to_numpy(np.int64)
    bounds = tiles[list(GEOREFERENCE_COLUMNS)].to_numpy(object) if GEOREFERENCE_COLUMNS[0] in tiles else None
    return {
        row: FileTiles(names[indices].tolist(), origins[indices], None if bounds is None else bounds[indices])
        for row, indices in tiles.groupby("row").indices.items()
    }


def list_tiles(source: ImageSource, tiling: Tiling, options: ReadOptions) -> FileTiles:
    """Return the tiles of `source` from its header. Pixels are read only for a mask, or for a slide's tissue."""
    try:
        if options.volumes:
            return _read_volume_tiles(source, tiling, options)
        with call_with_retry(open_file, source.file, source.size) as file:
            return _read_tiles(file, source, tiling, options)
    except TooManyTilesError:
        raise
    except Exception:  # a worker will record the error
        names = _list_tile_names(tiling.tiles) if tiling.tiles else ("",)
        names = tuple(f"0,{name}" for name in names) if tiling.tiles and options.volumes else names
        return FileTiles(names, np.zeros((len(names), 2), np.int64))


def _read_volume_tiles(source: ImageSource, tiling: Tiling, options: ReadOptions) -> FileTiles:
    with open_picture(source, options, tiling.regions) as picture:
        assert isinstance(picture, VolumePicture)
        if tiling.regions:
            names = tuple(find_regions(picture.mask_volume, picture.box)) if picture.mask_volume else ()
            return FileTiles(names, np.zeros((len(names), 2), np.int64)) if names else FileTiles()
        _check_row_count(picture.box.voxel_count // (tiling.tile_size or picture.size) ** 3)
        boxes = tiling.list_boxes(picture)
        if picture.mask:
            boxes = {name: box for name, box in boxes.items() if has_valid_window(picture.select_box(box))}
    return FileTiles(tuple(boxes), np.array([box.origin[1:] for box in boxes.values()])) if boxes else FileTiles()


def _read_tiles(file: IO[bytes], source: ImageSource, tiling: Tiling, options: ReadOptions) -> FileTiles:
    sidecars = source.read_sidecars()
    header, mask_location = read_image_header(file, options.page, sidecars, options), source.mask
    y_range, x_range = header.compute_crop_window(options)
    if tiling.regions:
        with open_picture(source, options, regions=True) as picture:
            assert isinstance(picture.mask, Mask)
            regions = picture.mask.find_regions(y_range, x_range)
        names, boxes = tuple(regions), np.array([(y.start, x.start, y.stop, x.stop) for _, y, x in regions.values()])
    else:
        grid_shape = tiling.get_grid_shape(len(y_range), len(x_range))
        _check_row_count(grid_shape[0] * grid_shape[1])
        positions = np.argwhere(np.ones(grid_shape, bool))
        shape = np.array(tiling.get_tile_shape(len(y_range), len(x_range)))
        boxes = np.tile(positions * shape + (y_range.start, x_range.start), 2) + np.append([0, 0], shape)
        names, needs_tissue = _list_tile_names(grid_shape), header.is_slide and not tiling.keeps_glass
        if needs_tissue or mask_location or header.may_be_masked:
            with nullcontext() if needs_tissue else suppress(Exception), SourceFiles([file], "", sidecars) as content:
                content.files += [call_with_retry(open_file, mask_location, 0)] if mask_location else []
                picture = content.read_picture(options)
                if needs_tissue:
                    is_kept = _find_tissue_tiles(picture, boxes, tiling.min_tissue_fraction, options.mask_value)
                else:
                    is_kept = find_describable_tiles(picture, tiling).ravel()
                names, boxes = tuple(compress(names, is_kept)), boxes[is_kept]
    if not names:
        return FileTiles()
    origins = np.zeros((len(names), 2), np.int64) if tiling.regions else boxes[:, :2]
    if not header.georeference:
        return FileTiles(names, origins)
    bounds = np.char.mod("%.12g", header.georeference.compute_bounds(boxes)).astype(object)
    return FileTiles(names, origins, np.column_stack([bounds, np.full(len(bounds), header.georeference.crs, object)]))


@lru_cache(maxsize=8)
def _list_tile_names(grid_shape: tuple[int, int]) -> tuple[str, ...]:
    return tuple(f"{i},{j}" for i, j in np.ndindex(grid_shape))


def _find_tissue_tiles(slide: Picture, boxes: np.ndarray, min_fraction: float, mask_value: int | None) -> np.ndarray:
    """Return a mask of the `boxes` of which `min_fraction` is tissue, and as much lies inside any mask."""
    assert slide.image
    is_kept = detect_tissue(slide.image).compute_fractions(boxes) >= min_fraction
    if slide.mask:
        for index in np.flatnonzero(is_kept):
            top, left, bottom, right = boxes[index].tolist()
            is_inside = slide.mask.select_pixels(slice(top, bottom), slice(left, right), mask_value)
            is_kept[index] = is_inside.mean() >= min_fraction
    return is_kept


def find_describable_tiles(picture: Picture, tiling: Tiling) -> np.ndarray:
    """Return a grid that marks each tile with a 3×3 window inside the mask. Tile edges repeat, as in descriptors."""
    row_count, column_count = tiling.get_grid_shape(picture.height, picture.width)
    height, width = tiling.get_tile_shape(picture.height, picture.width)
    if not height or not width:
        raise BadImage("too small for these tiles")
    has_window = np.zeros((row_count, column_count), bool)
    for row in range(row_count):
        eroded = np.empty((0, column_count, width), bool)  # horizontally: the current strip and the two lines above it
        with suppress(EmptyMaskError):
            for pixels, mask in picture.crop(row * height, 0, height, column_count * width).strips():
                mask = (np.ones(pixels.shape[:2], bool) if mask is None else mask).reshape(-1, column_count, width)
                mask = np.pad(mask, ((0 if len(eroded) else 1, 0), (0, 0), (1, 1)), "edge")
                eroded = np.concatenate([eroded[-2:], mask[..., :-2] & mask[..., 1:-1] & mask[..., 2:]])
                has_window[row] |= (eroded[:-2] & eroded[1:-1] & eroded[2:]).any(axis=(0, 2))
        has_window[row] |= (eroded[-2] & eroded[-1]).any(axis=1)
    return has_window
