"""The report's section on slides: each slide's thumbnail, with the tiles that are rows."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import PIL.Image
import PIL.ImageColor

from ..config.options import ReadOptions
from ..datasets.collection import COLLECTION_COLUMNS, iter_sources, sort_naturally
from ..images.image import Picture, get_full_mask
from ..images.source import ImageSource, open_hashed
from ..images.tiling import Tiling
from ..images.transforms import resize_array
from ..store.reader import Store
from .charts import to_data_uri
from .rendering import MAX_LISTED

THUMBNAIL_SIDE = 560
MIN_OUTLINED_SIDE = 10  # in the thumbnail's pixels; smaller tiles are outlined together
TINT_OPACITY = 0.2
UNLABELLED_COLOUR = "#1c2430"
CLASS_COLOURS = ("#009e73", "#e69f00", "#0072b2", "#d55e00", "#56b4e9", "#b8b800", "#7a4b00", "#00c800")  # unlike H&E


class SlideFigure(NamedTuple):
    """One slide. `uri` is "" if it has no thumbnail."""

    image_id: str
    tile_count: int
    pixel_size_um: float
    uri: str


class SlideSection(NamedTuple):
    """The first `MAX_LISTED` of `slide_count` slides, and the colour of each label."""

    figures: list[SlideFigure]
    slide_count: int
    colours: dict[str, str]


def build_slide_section(store: Store, options: ReadOptions, thumbnails: bool) -> SlideSection | None:
    """Return the section on the slides of `store`, which were read with `options`, or None if it has none."""
    tiling = Tiling.from_options(store.header)
    if not store.header.has_slides or not tiling.has_tiles:
        return None
    rows = store.read_columns([*COLLECTION_COLUMNS, "hash", "pixel_size_um"])[store.read_column("present")]
    labels = sort_naturally(rows["label"][rows["label"] != ""].unique())
    colours = dict(zip(labels, cycle(CLASS_COLOURS), strict=False))
    colours |= {"": UNLABELLED_COLOUR} if (rows["label"] == "").any() else {}

    def build_figure(slide_rows: pd.DataFrame) -> SlideFigure:
        tiles, uri = slide_rows[slide_rows["tile"] != ""], ""
        source, _ = next(iter_sources(store.header.source, slide_rows.nlargest(1, "pixel_size_um")))
        if thumbnails:
            with suppress(Exception):  # the file has gone, or is listed among the failures
                uri = _encode_slide(source, options, tiling, tiles, colours)
        return SlideFigure(slide_rows["parent"].iloc[0], len(tiles), slide_rows["pixel_size_um"].max(), uri)

    slides = rows.groupby("parent")
    with ThreadPoolExecutor(2) as threads:
        figures = list(threads.map(build_figure, (slide_rows for _, slide_rows in islice(slides, MAX_LISTED))))
    return SlideSection(figures, len(slides), colours)


def _encode_slide(
    source: ImageSource, options: ReadOptions, tiling: Tiling, tiles: pd.DataFrame, colours: dict[str, str]
) -> str:
    """Return the data URI of the thumbnail of `source` with its `tiles`, or "" if the file has changed."""
    with open_hashed(source) as files:
        if source.hash not in ("", files.hash):
            return ""
        picture = files.read_picture(options)
        tile_shape = tiling.get_tile_shape(picture.height, picture.width)
        pixels = _read_thumbnail(files.read_picture(replace(options, crop=None)))
    scale, origins = np.divide(pixels.shape[:2], picture.image_shape), tiles[["top", "left"]].to_numpy()
    boxes = np.rint(np.hstack([origins * scale, (origins + tile_shape) * scale])).astype(int)
    palette = np.array([PIL.ImageColor.getrgb(colour) for colour in colours.values()])
    pixels = _draw_tiles(pixels, boxes, pd.Index(list(colours)).get_indexer(pd.Index(tiles["label"])), palette)
    buffer = io.BytesIO()
    PIL.Image.fromarray(pixels).save(buffer, "JPEG", quality=80, subsampling=0)
    return to_data_uri(buffer.getvalue(), "jpeg")


def _read_thumbnail(picture: Picture) -> np.ndarray:
    """Return `picture` in RGB with a longer side of `THUMBNAIL_SIDE`. Unscanned areas are white."""
    overview, zoom = picture.read_overview(THUMBNAIL_SIDE), THUMBNAIL_SIDE / max(picture.image_shape)
    height, width = (max(round(zoom * side), 1) for side in picture.image_shape)
    strips = (np.where(get_full_mask(strip)[..., None], strip.pixels, 255) for strip in overview.strips())
    narrow = np.concatenate([resize_array(pixels, len(pixels), width) for pixels in strips])
    return np.broadcast_to(resize_array(narrow, height, width), (height, width, 3)).clip(0, 255).astype(np.uint8)


def _draw_tiles(pixels: np.ndarray, boxes: np.ndarray, classes: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Return `pixels` with each of `boxes` tinted and outlined in the colour of its class, an index into `palette`."""
    class_map, tile_map = np.full((2, *pixels.shape[:2]), -1)
    for index, (top, left, bottom, right) in enumerate(boxes.tolist()):
        window = slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))
        class_map[window], tile_map[window] = classes[index], index
    regions = tile_map if (boxes[:, 2:] - boxes[:, :2] >= MIN_OUTLINED_SIDE).all() else class_map
    padded = np.pad(regions, 1, constant_values=-1)
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    is_outline = np.any([regions > neighbour for neighbour in neighbours], axis=0)
    opacity = np.where(is_outline, 1, TINT_OPACITY * (class_map >= 0))[..., None]
    return np.rint(opacity * palette[class_map] + (1 - opacity) * pixels).astype(np.uint8)
