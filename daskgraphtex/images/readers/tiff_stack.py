"""The reader of TIFF stacks as volumes: ImageJ hyperstacks, OME-TIFF, and plain pages of one size."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
from tifffile import PHOTOMETRIC

from ...config.lengths import get_unit_length
from ...errors import BadImage
from ..geometry import Window
from ..image import translate_decoder_errors
from ..samples import PlanarSamples, Samples, TiledSamples
from ..volume import Volume, convert_to_template, describe_spacing
from ..volume_samples import StackedSamples, UncompressedSamples
from . import tiff as tiff_reader
from . import tiff_tags
from .tiff_samples import PageSamples

IMAGEJ_KEYS = ("spacing", "unit", "yunit", "zunit", "xorigin", "yorigin", "zorigin", "finterval")


class _SegmentedPage(PageSamples):
    """A page that is decoded by strip or tile, since a volume's pages cannot all stay in memory."""

    def __getitem__(self, window: Window) -> np.ndarray:
        return TiledSamples.__getitem__(self, window)


def read_tiff_stack(file: IO[bytes], raw: bool) -> Volume:
    """Parse the headers of `file`, which must stay open. Pages are decoded when they are sliced."""
    file.seek(0)
    with translate_decoder_errors("TIFF"):
        tiff = tiff_reader._TiffFile(file)
        if not (pages := tiff_reader._Pages(tiff)):
            raise BadImage("truncated: the TIFF has no pages")
        raw = raw or tiff.is_imagej
        get_page, indices, depth_axis = _arrange_pages(tiff, pages)
        first = get_page(0)
        template = convert_to_template(tiff_reader.wrap_page(first, pages, raw, is_only_image=False))
    if first.imagedepth > 1:
        raise BadImage("its pages have a depth of their own; save it as an ImageJ or OME-TIFF stack")
    block_offset = tiff.series[0].dataoffset if len(tiff.series) == 1 and _is_stored_plainly(first, raw) else None
    if block_offset and block_offset + indices.size * first.nbytes > tiff.filehandle.size:
        raise BadImage("truncated: the TIFF header declares more data than the file holds")

    def open_page(index: int) -> Samples:
        shape, dtype = first.shaped[2:], first.dtype.newbyteorder(tiff.byteorder)
        if block_offset:  # ImageJ writes no page headers beyond 4 GB
            return UncompressedSamples(file, block_offset + index * first.nbytes, shape, dtype)
        with translate_decoder_errors("TIFF"):
            page = get_page(index)
        if _is_stored_plainly(page, raw):
            return UncompressedSamples(file, page.dataoffsets[0], shape, dtype)
        return _SegmentedPage(page, raw)

    @cache
    def open_slice(index: int) -> Samples:
        planes = [open_page(page_index) for page_index in indices[index].tolist()]
        return planes[0] if len(planes) == 1 else PlanarSamples(planes)

    samples = StackedSamples(open_slice, len(indices))
    if indices.shape[1] > 1:
        template = replace(template, samples=np.zeros((1, 1, indices.shape[1]), samples.dtype), is_rgb=False)
    template = replace(template, pixel_size=tiff_tags.read_pixel_size(first))
    chunk_shape = None if first.is_final else (1, first.tilelength or first.rowsperstrip, first.chunks[1])
    geometry = _read_ome_geometry(tiff) if tiff.is_ome else _read_imagej_geometry(tiff) if tiff.is_imagej else {}
    if depth_axis == "T":
        geometry = {"tiff_metadata": geometry.get("tiff_metadata", {})}
    return Volume(samples, template, declares_z=depth_axis == "Z", stored_chunk_shape=chunk_shape, **geometry)


def _is_stored_plainly(page: Any, raw: bool) -> bool:
    """Return whether the bytes of `page` are its samples, row by row."""
    is_display_setting = page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE)
    needs_no_conversion = raw if is_display_setting else page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    return bool(page.is_final and page.shaped[0] == 1 and not page.extrasamples and needs_no_conversion)


def _arrange_pages(tiff: Any, pages: Any) -> tuple[Callable[[int], Any], np.ndarray, str]:
    """Return a function from an index to its page, the indices by slice and channel, and tifffile's name of z."""
    series, *others = sorted(tiff.series, key=lambda series: -series.size)
    axes, lengths = series.axes[: -len(series.keyframe.axes)], series.shape[: -len(series.keyframe.axes)]
    if math.prod(lengths) == 1 or not (tiff.is_ome or tiff.is_imagej or len(lengths) > 1 or "Z" in axes):
        slices = [page for page in pages if not page.is_reduced and not page.is_mask] or [pages[0]]
        for page in slices:
            if (page.shaped, page.dtype) != (slices[0].shaped, slices[0].dtype):
                raise BadImage(f"its pages {slices[0].index} and {page.index} differ in size or type")
        if len(slices) > 1 or not series.is_truncated:
            return slices.__getitem__, np.arange(len(slices))[:, None], "I"
    if any(other.ndim > other.keyframe.ndim for other in others):
        raise BadImage(f"it holds {1 + len(others)} series; save each as a file of its own")
    indices = np.arange(math.prod(lengths)).reshape(lengths)
    if "C" in axes and len(axes) > 1:
        indices, axes = np.moveaxis(indices, axes.index("C"), -1), axes.replace("C", "")
    if len(axes) > 1:
        raise BadImage(
            f"it has the axes {series.axes}, as a time series of volumes does; save each volume as a file of its own, "
            "or pick one slice with --page"
        )

    def get_page(index: int) -> Any:
        page = series[index]
        if page is None or page.parent is not tiff:
            raise BadImage(f"its plane {index} is missing, or is in another file")
        return page.aspage()

    return get_page, indices.reshape(len(indices), -1), axes


def _read_imagej_geometry(tiff: Any) -> dict[str, Any]:
    """Return the geometric fields of `Volume`. ImageJ omits a spacing of one unit."""
    metadata, page = tiff.imagej_metadata, tiff.pages.first
    x_resolution, y_resolution = resolution = [page.tags.valueof(f"{axis}Resolution") or (1, 1) for axis in "XY"]
    unit = str(metadata.get("unit", ""))
    unit_lengths = tuple(get_unit_length(str(metadata.get(f"{axis}unit", unit))) for axis in ("z", "y", ""))
    height, width = (denominator / (numerator or math.nan) for numerator, denominator in (y_resolution, x_resolution))
    depth = metadata.get("spacing", width if math.isnan(unit_lengths[0]) else 1)
    kept_metadata = {key: metadata[key] for key in IMAGEJ_KEYS if key in metadata} | {"axes": "ZYX"}
    options = {"imagej": True, "resolution": tuple(resolution), "metadata": kept_metadata}
    return {"tiff_metadata": options, **describe_spacing((abs(float(depth)), height, width), unit_lengths)}


def _read_ome_geometry(tiff: Any) -> dict[str, Any]:
    """Return the geometric fields of `Volume`, from the OME image that has the most planes."""
    images = ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}Pixels")
    attributes = max(images, key=lambda pixels: int(pixels.get("SizeZ", 1))).attrib
    sides = tuple(float(attributes.get(f"PhysicalSize{axis}", "nan")) for axis in "ZYX")
    unit_lengths = tuple(get_unit_length(attributes.get(f"PhysicalSize{axis}Unit", "um")) for axis in "ZYX")
    metadata = {key: value for key, value in attributes.items() if key.startswith("PhysicalSize")} | {"axes": "ZYX"}
    return {"tiff_metadata": {"ome": True, "metadata": metadata}, **describe_spacing(sides, unit_lengths)}
