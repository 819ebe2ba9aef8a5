"""Recognising TIFF pyramids and slides from their tags, before any pixel is read."""

import re
from contextlib import suppress
from typing import IO, Any
from xml.etree import ElementTree

import tifffile

from ...io.files import get_location
from ...io.storage import is_storage_error
from ..formats import ASSOCIATED_IMAGE_PATTERN, NDPI_EXTENSION

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_PAGES_TO_OVERVIEW = 8  # masks, channels or a thumbnail can precede the first overview


def get_open_options(file: IO[bytes]) -> dict[str, Any]:
    """Return the keywords of `TiffFile` for `file`. Only its extension tells tifffile that an NDPI has 64-bit offsets.

    The private `_multifile` keeps it from opening the other files that OME metadata names. It has no public equivalent.
    """
    is_ndpi = get_location(file).lower().endswith(NDPI_EXTENSION)
    return {"name": f"image{NDPI_EXTENSION}" if is_ndpi else "image.tif", "_multifile": False}


def open_tiff(file: IO[bytes]) -> Any:
    """Parse the header of `file`."""
    file.seek(0)
    return tifffile.TiffFile(file, **get_open_options(file))


def is_scanner_file(tiff: Any) -> bool:
    """Return whether a slide scanner wrote `tiff`."""
    first = tiff.pages.first
    return bool(first.is_svs or first.is_philips or first.is_scn or first.is_bif or first.is_qpi or first.is_ndpi)


def has_reduced_shape(page: Any, full_page: Any) -> bool:
    """Return whether `page` has the aspect ratio of `full_page`, at about half its size or less."""
    scale = page.imagewidth / full_page.imagewidth
    tolerance = max(full_page.tilelength * 2 * full_page.parent.pages.first.is_philips, 2)  # Philips pads each level
    return scale <= 0.55 and abs(page.imagelength - scale * full_page.imagelength) <= tolerance


def is_pyramid(tiff: Any) -> bool:
    """Return whether the first page of `tiff` is tiled, and has overviews or is a slide."""
    first = tiff.pages.first
    if not first.is_tiled or first.subifds or is_scanner_file(tiff):
        return bool(first.is_tiled)
    with suppress(IndexError, tifffile.TiffFileError):
        for index in range(1, MAX_PAGES_TO_OVERVIEW):
            page = tiff.pages[index].aspage()
            if page.is_tiled and has_reduced_shape(page, first):
                return True
    return False


def is_pyramid_file(file: IO[bytes]) -> bool:
    """Return whether `file` is a TIFF for which `is_pyramid` holds, and rewind it."""
    file.seek(0)
    try:
        return file.read(4) in TIFF_SIGNATURES and is_pyramid(open_tiff(file))
    except Exception as error:  # the reader reports a damaged header
        if is_storage_error(error):
            raise
        return False
    finally:
        file.seek(0)


def list_tag_ranges(file: IO[bytes]) -> tuple[list[tuple[int, int]], bool]:
    """Return the offset and size of each tag value in `file`, and whether a full-size tile is stored uncompressed."""
    file.seek(0)
    if file.read(4) not in TIFF_SIGNATURES:
        return [], False
    ranges, has_raw_tiles = [], False
    with suppress(tifffile.TiffFileError):  # the reader reports a damaged header
        for page in (page.aspage() for page in open_tiff(file).pages):
            ranges += [(tag.valueoffset, tag.valuebytecount) for tag in page.tags]
            tile_bytes = page.nbytes * page.tilelength * page.tilewidth // max(page.imagelength * page.imagewidth, 1)
            tile_bytes //= page.shaped[0]
            has_raw_tiles |= not page.is_reduced and 0 < tile_bytes <= max(page.databytecounts, default=0)
    return ranges, has_raw_tiles


def is_associated_image(page: Any, full_page: Any) -> bool:
    """Return whether `page` is the label, the macro image or the thumbnail of the slide in `full_page`."""
    tiff = page.parent
    if page.shaped[2:4] == full_page.shaped[2:4] or not full_page.is_tiled:
        return False
    if is_scanner_file(tiff):
        return not page.is_tiled or has_reduced_shape(page, full_page)
    if not tiff.is_ome:
        return bool(re.match(ASSOCIATED_IMAGE_PATTERN, page.description))
    with suppress(ElementTree.ParseError):
        for image in ElementTree.fromstring(tiff.ome_metadata).iterfind("{*}Image"):
            widths = [pixels.get("SizeX") for pixels in image.iterfind("{*}Pixels")]
            if widths == [str(page.imagewidth)] and ASSOCIATED_IMAGE_PATTERN.search(image.get("Name", "")):
                return True
    return bool(full_page.subifds and not page.subifds and not page.is_tiled)
