"""Rendering a page that shows thumbnails of rows. Only the rows that the page shows are read."""

import io
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import PIL.Image

from ..datasets.collection import iter_sources
from ..images.image import Picture
from ..images.source import ImageSource, open_hashed
from ..images.transforms import crop_centre, resize_picture
from ..store.row_images import RowImages
from .charts import to_data_uri

THUMBNAIL_SIDE, LARGE_THUMBNAIL_SIDE, MAX_THUMBNAIL_SOURCE_SIDE = 112, 320, 2048


def render_with_thumbnails(render: Callable[..., str], images: RowImages | None) -> str:
    """Call a template's `render` with the variables of `thumbnails.html`. Without `images`, it shows none."""
    requests = set[tuple[int, bool]]()
    render = partial(render, request_thumbnail=requests.add)
    uris = {}
    if images:  # a dry run of the template collects the rows that it shows
        render(has_thumbnails=True, thumbnails={}, are_images_missing=False)
        uris = _create_thumbnails(images, requests)
    return render(has_thumbnails=bool(uris), thumbnails=uris, are_images_missing=bool(requests) and not uris)


def _create_thumbnails(images: RowImages, requests: set[tuple[int, bool]]) -> dict[int, str]:
    """Return a data URI by row for `requests` of (row, is_large).

    An image that was removed or has changed since it was described gets none.
    """
    is_large_by_row, tiles_by_source = dict(sorted(requests)), defaultdict[ImageSource, dict[int, str]](dict)
    tiling, read_options, rows = images.tiling, images.read_options, list(is_large_by_row)
    for row, (source, tile) in zip(rows, iter_sources(images.root, images.read_rows(rows)), strict=True):
        tiles_by_source[source][row] = tile

    def encode_source(source: ImageSource, tiles: dict[int, str]) -> dict[int, str]:
        with suppress(Exception), open_hashed(source) as files:
            if files.hash == source.hash:
                files.sidecars = source.read_sidecars() if read_options.resolution else {}
                extract_tile = partial(tiling.extract_tile, files.read_picture(read_options, tiling.regions))
                return {row: _encode_thumbnail(extract_tile(tile), is_large_by_row[row]) for row, tile in tiles.items()}
        return {}

    with ThreadPoolExecutor(4) as executor:
        uris_by_source = executor.map(encode_source, tiles_by_source, tiles_by_source.values())
        return {row: uri for uris in uris_by_source for row, uri in uris.items()}


def _encode_thumbnail(picture: Picture, is_large: bool) -> str:
    """Encode the central square as a JPEG without camera metadata. A large one keeps an aspect ratio of up to 2."""
    max_side = min((1 + is_large) * min(picture.height, picture.width), MAX_THUMBNAIL_SOURCE_SIDE)
    centre, buffer = crop_centre(picture, max_side, max_side), io.BytesIO()
    factor = min((LARGE_THUMBNAIL_SIDE if is_large else THUMBNAIL_SIDE) / max(centre.height, centre.width), 1)
    pixels = resize_picture(centre, round(factor * centre.height), round(factor * centre.width))
    PIL.Image.fromarray(pixels.astype("uint8")).save(buffer, "JPEG", quality=80)
    return to_data_uri(buffer.getvalue(), "jpeg")
