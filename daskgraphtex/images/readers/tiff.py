"""The reader of TIFF: which pages form the image, and what their samples mean.

GDAL reads a georaster's metadata. `tiff_samples` decodes the pages.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile
from typing import IO, Any

import numpy as np
import PIL.Image
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ...errors import BadImage
from ...io.files import RemoteFile
from ..geometry import PixelSize
from ..image import Image, select_page
from ..samples import OrientedSamples, PlanarSamples, Samples, is_opacity, sample_pixels
from . import tiff_pyramids, tiff_tags
from .brightfield import is_brightfield_slide
from .tiff_pyramids import TIFF_SIGNATURES, has_reduced_shape, is_associated_image, is_scanner_file
from .tiff_samples import GDAL_CODECS, PageSamples, ScannedTileMask, read_palette
from .unsupported import CAMERA_RAW
lazy from .georaster import GeoTiff, describe_geometry

SIGNATURE = rb"(?!.{8}CR\x02)(%b)" % b"|".join(map(re.escape, TIFF_SIGNATURES))  # Canon's RAW starts as a TIFF does
MAX_COMPARED_PAGE_BYTES = 64 * 2**20
MIN_THUMBNAIL_CORRELATION = 0.2  # of fine detail, which is near 0 for unrelated images


def read_tiff(file: IO[bytes], page_index: int | None, raw: bool) -> Image:
    """Parse the header of `file`. Samples are decoded when they are sliced, so `file` must stay open."""
    tiff = _TiffFile(file)
    if not (pages := _Pages(tiff)):
        raise BadImage("truncated: the TIFF has no pages")
    main_pages = pages if page_index is None else [pages[0], pages[min(page_index, len(pages) - 1)]]
    photometrics = {page.photometric for page in (*main_pages, *(pages[0].pages or ()))}
    if pages[0].is_dng or photometrics & {PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW}:
        raise BadImage(CAMERA_RAW.format_reason())
    channel_pages = _group_channel_pages(tiff) if len(pages) > 1 and _may_have_channel_pages(tiff) else {}
    page = _find_main_page(pages, channel_pages) if page_index is None else pages[select_page(len(pages), page_index)]
    if page.imagedepth > 1 or (tiff.imagej_metadata or {}).get("images", 1) > len(pages):
        raise BadImage("several pages in one block, which --page cannot select from; save the slices separately")

    if indices := channel_pages.get(page.index):
        default_bands = () if page_index is None else (indices.index(page.index),)
        image = _stack_channel_pages([pages[index] for index in indices], pages, _get_orientation(page), default_bands)
    else:
        image = wrap_page(page, pages, raw or tiff.is_imagej, is_only_image=page_index is None or tiff.is_svs)
    image = _add_geometry(replace(image, orientation=_get_orientation(page)), page, pages)
    image = _add_georaster_metadata(image, page, pages) if tiff.geotiff else image
    return _classify_tiled_image(image, page) if page.is_tiled else image


def _classify_tiled_image(image: Image, page: Any) -> Image:
    """Return `image` with the tile shape of `page`, and with whether it is a pyramid and a slide."""
    tiff, tile_shape = page.parent, (page.tilelength, page.tilewidth)
    image = replace(image, is_pyramid=tiff.is_pyramid, tile_shape=tile_shape[:: -1 if image.orientation > 4 else 1])
    if is_scanner_file(tiff):
        return replace(image, is_slide=image.is_rgb, format="NDPI" if page.is_ndpi else image.format)
    if not image.default_bands and is_brightfield_slide(image, is_microscopy=tiff.is_ome):
        return replace(image, is_slide=True, is_rgb=True)  # Bio-Formats writes a slide's colours as three channels
    return image


class _TiffFile(tifffile.TiffFile):
    """A TIFF `file`. If it is a georaster, `geotiff` opens it in GDAL, and `metadata` is that of its first page."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, **tiff_pyramids.get_open_options(file))
        self.file = file
        self.geotiff = GeoTiff(file) if self.pages and tiff_tags.is_georaster(self.pages.first) else None
        self.metadata = self.geotiff.read_metadata() if self.geotiff else None

    @cached_property
    def is_pyramid(self) -> bool:
        return tiff_pyramids.is_pyramid(self)


class _Pages(Sequence[Any]):
    """The pages of `tiff`, each parsed on first use. Parsing them all would make reading a stack by slice quadratic."""

    def __init__(self, tiff: Any) -> None:
        self.count_pages, self.read_page = tiff.pages.__len__, cache(lambda index: tiff.pages[index].aspage())

    def __len__(self) -> int:
        return self.count_pages()

    def __getitem__(self, index: Any) -> Any:
        return self.read_page(index)


def is_decoding_revised(file: IO[bytes]) -> bool:
    """Return whether decoder revision 2 gave other pixels for the TIFF `file`, or may have refused it."""
    pages = [page.aspage() for page in tiff_pyramids.open_tiff(file).pages]
    if tiff_tags.is_georaster(pages[0]):
        return any(page.compression in GDAL_CODECS for page in pages)
    return any(map(tiff_tags.has_unscanned_tiles, pages))


def _add_geometry(image: Image, page: Any, pages: Sequence[Any]) -> Image:
    """Return `image` with the pixel size of `page`. Some writers tag only the first page of a stack."""
    first = next(other for other in pages if other.shaped[2:4] == page.shaped[2:4])
    if not (size := tiff_tags.read_pixel_size(page)) and page is not first:
        page, size = first, tiff_tags.read_pixel_size(first)
    options = tiff_tags.build_resolution_options(page, size)
    if image.orientation > 4:
        size = size and PixelSize(size.x, size.y)
        options |= {"resolution": options["resolution"][::-1]} if options else {}
    return replace(image, pixel_size=size, tiff_geometry=options)


def _add_georaster_metadata(image: Image, page: Any, pages: Sequence[Any]) -> Image:
    """Return `image` with the band scaling and the georeference of `page`, or of a first page of the same shape."""
    tiff = page.parent
    if page.index and tiff_tags.has_geotiff_tags(page):
        metadata = tiff.geotiff.read_metadata(page.offset)
    elif page.shaped == pages[0].shaped:
        metadata = tiff.metadata
    else:
        return image
    scaling = np.array([metadata.scales, metadata.offsets])
    if scaling.shape[1] == image.shape[2] and scaling[0].all() and (scaling != [[1], [0]]).any():
        image = replace(image, band_scaling=scaling)
    return replace(image, **describe_geometry(metadata.geocoding, image.shape[:2], image.orientation))


def wrap_page(page: Any, pages: Sequence[Any], raw: bool, is_only_image: bool) -> Image:
    """Return the image in `page`. If `is_only_image`, the other `pages` belong to it even if they are untagged."""
    samples, orientation, companions = PageSamples(page, raw), _get_orientation(page), _find_companions(page, pages)
    is_rgb = samples.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
    has_alpha = samples.last_extra_sample == EXTRASAMPLE.ASSOCALPHA or (
        samples.last_extra_sample == EXTRASAMPLE.UNASSALPHA and is_opacity(samples, samples.bits)
    )
    is_padded = is_rgb and not has_alpha and samples.shape[2] == 4 and not np.ptp(sample_pixels(samples)[:, 3])
    candidates = pages if is_only_image else companions
    find_levels = cache(lambda: [page, *_find_overview_pages(page, candidates)])

    def open_mask(level_page: Any, mask_candidates: Sequence[Any]) -> Samples | None:
        for other in mask_candidates:
            if other.is_mask and other.shaped[2:4] == level_page.shaped[2:4]:
                return OrientedSamples(PageSamples(other, raw=True), orientation)
        sparse_pages = [other for other in {page, level_page} if tiff_tags.has_unscanned_tiles(other)]
        if not sparse_pages:
            return None
        return OrientedSamples(ScannedTileMask(sparse_pages, level_page.shaped[2:4]), orientation)

    return Image(
        OrientedSamples(samples, orientation),
        "TIFF",
        samples.bits,
        has_alpha,
        is_rgb,
        default_bands=(0, 1, 2) if is_padded else (),
        nodata=samples.nodata,
        validity_mask=open_mask(page, companions),
        data_bar_height=tiff_tags.read_data_bar_height(page) if orientation == 1 else 0,
        palette=read_palette(page) if raw and page.photometric == PHOTOMETRIC.PALETTE else None,
        colour_profile=page.iccprofile or b"",
        open_overviews=lambda: [OrientedSamples(PageSamples(level, raw), orientation) for level in find_levels()[1:]],
        open_overview_mask=lambda index: open_mask(find_levels()[index], candidates),
    )


def _stack_channel_pages(planes: list[Any], pages: Sequence[Any], orientation: int, bands: tuple[int, ...]) -> Image:
    """Return the image that has one of `planes` for each channel, and `bands` as its default."""

    def stack_planes(level_planes: Sequence[Any]) -> Samples:
        return PlanarSamples([OrientedSamples(PageSamples(plane, raw=True), orientation) for plane in level_planes])

    def open_overviews() -> list[Samples]:
        pyramids = (_find_overview_pages(plane, _find_companions(plane, pages)) for plane in planes)
        return [stack_planes(level) for level in zip(*pyramids, strict=False)]

    bits = PageSamples(planes[0], raw=True).bits
    return Image(stack_planes(planes), "TIFF", bits, False, False, bands, open_overviews=open_overviews)


def _get_orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _find_companions(page: Any, pages: Sequence[Any]) -> list[Any]:
    """Return the masks and reduced-resolution pages that directly follow `page`."""
    later_pages = (pages[index] for index in range(page.index + 1, len(pages)))
    return list(takewhile(lambda other: other.is_mask or other.is_reduced, later_pages))


def _find_overview_pages(page: Any, candidates: Sequence[Any]) -> list[Any]:
    """Return the pyramid levels of `page` among its SubIFDs and `candidates`, largest first.

    A slide's thumbnail, label and macro image are not levels. Unlike those, its levels are tiled.
    """
    overviews = [
        other
        for other in (*(subifd.aspage() for subifd in page.pages or ()), *candidates)
        if has_reduced_shape(other, page) and not other.is_mask and other.is_tiled == page.is_tiled
    ]
    return sorted(overviews, key=lambda overview: -overview.imagewidth)


def _may_have_channel_pages(tiff: Any) -> bool:
    """Return whether OME, ImageJ or tifffile metadata names several channels. Finding their pages parses all."""
    pattern = r"""SizeC=["'](?!1["'])|^channels=(?!1$)|"axes":\s*"\w*C"""
    return bool(re.search(pattern, tiff.pages.first.description, re.MULTILINE))


def _group_channel_pages(tiff: Any) -> dict[int, list[int]]:
    """Map each page that OME, ImageJ or tifffile metadata calls a channel to all pages of its image, by index."""
    groups: dict[int, list[int]] = {}
    for series in tiff.series if tiff.is_ome or tiff.is_imagej or tiff.is_shaped else ():
        axes = series.axes[: -len(series.keyframe.axes)]
        if "C" in axes and series.keyframe.samplesperpixel == 1:
            with suppress(AttributeError, ValueError):  # some of its pages are in other files
                indices = np.reshape([page.index for page in series.pages], series.shape[: len(axes)])
                by_image = np.moveaxis(indices, axes.index("C"), -1).reshape(-1, series.shape[axes.index("C")])
                groups |= {index: group for group in by_image.tolist() for index in group if len(group) > 1}
    return groups


def _find_main_page(pages: Sequence[Any], channel_pages: dict[int, list[int]]) -> Any:
    """Return the page whose masks, channels, thumbnails or levels all other `pages` are. A stack raises `BadImage`."""
    candidates = [page for page in pages if not page.is_reduced and not page.is_mask] or [pages[0]]
    candidates = [page for page in candidates if channel_pages.get(page.index, [page.index])[0] == page.index]
    largest = max(candidates, key=lambda page: page.imagelength * page.imagewidth)
    candidates = [page for page in candidates if not is_associated_image(page, largest)]
    if not largest.parent.is_svs and not all(page is largest or _is_thumbnail(page, largest) for page in candidates):
        is_stack = all(page.shaped == largest.shaped for page in candidates)
        select_page(len(pages), None, [page.index for page in candidates] if is_stack else ())
    return largest


def _is_thumbnail(page: Any, full_page: Any) -> bool:
    """Return whether an untagged `page` is a reduced copy of `full_page`. If that is large, the shape alone decides."""
    if not (is_reduced := has_reduced_shape(page, full_page)) or full_page.nbytes > MAX_COMPARED_PAGE_BYTES:
        return is_reduced
    if page.is_tiled and full_page.is_tiled and isinstance(page.parent.file, RemoteFile):  # it is never fetched whole
        return True
    size = min(page.imagewidth, 256), min(page.imagelength, 256)
    small, large = _compute_gradients(page, size), _compute_gradients(full_page, size)
    return bool(small @ large >= MIN_THUMBNAIL_CORRELATION * np.linalg.norm(small) * np.linalg.norm(large))


def _compute_gradients(page: Any, size: tuple[int, int]) -> np.ndarray:
    """Return the differences between adjacent pixels of `page`, in grey and resized to `size`, as one vector."""
    pixels = PageSamples(page)[0 : page.imagelength, 0 : page.imagewidth]
    grey = np.nan_to_num(pixels[..., :3].mean(axis=2, dtype=np.float32))
    resized = np.asarray(PIL.Image.fromarray(grey).resize(size, PIL.Image.Resampling.BOX), float)
    return np.concatenate([np.diff(resized, axis=axis).ravel() for axis in (0, 1)])
