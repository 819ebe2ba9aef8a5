"""What a TIFF's tags say of its origin: whether it is a georaster or a slide, its pixel size and its data bar."""

import re
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, PLANARCONFIG, RESUNIT

from ...config.lengths import METRES_PER_UNIT, get_unit_length
from ..geometry import PixelSize, build_tiff_geometry, is_default_resolution
from .tiff_pyramids import is_scanner_file

GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)  # the last holds RPC coefficients
GDAL_METADATA_TAG, GDAL_NODATA_TAG, PHENOM_TAG, TESCAN_TAG = 42112, 42113, 34683, 50431
DATA_BAR_PATTERNS = {PHENOM_TAG: rb"<databarHeight>(\d+)", TESCAN_TAG: rb"ImageStripSize=(\d+)"}
PIXEL_LENGTH_PATTERNS = {  # for y and x; a length with no unit is in metres
    PHENOM_TAG: [rb'<pixel%b unit="(?P<unit>[^"]+)">(?P<length>[^<]+)' % side for side in (b"Height", b"Width")],
    TESCAN_TAG: [rb"PixelSize%b=(?P<length>[\d.eE+-]+)" % axis for axis in (b"Y", b"X")],
}
TAG_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
ZEISS_REFERENCE_WIDTH = 1024  # to which its "Pixel Size" refers, unlike its "Image Pixel Size"


def has_geotiff_tags(page: Any) -> bool:
    """Return whether `page` has a georeference of its own."""
    return any(code in page.tags for code in GEOTIFF_TAGS)


def is_georaster(page: Any) -> bool:
    """Return whether `page` has GeoTIFF's or GDAL's tags, or a compression that only GDAL decodes correctly."""
    is_planar_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.SEPARATE
    has_gdal_tags = GDAL_METADATA_TAG in page.tags or GDAL_NODATA_TAG in page.tags
    return has_geotiff_tags(page) or has_gdal_tags or is_planar_jpeg or page.compression == COMPRESSION.LERC


def is_sparse(page: Any) -> bool:
    """Return whether `page` omits any strip or tile."""
    return not (all(page.databytecounts) and all(page.dataoffsets))


def has_unscanned_tiles(page: Any) -> bool:
    """Return whether `page` is of a slide, and omits tiles that the scanner skipped."""
    return is_scanner_file(page.parent) and is_sparse(page)


def fit_nodata(value: float | None, dtype: np.dtype[Any]) -> float | None:
    """Return the nodata `value` as a sample of `dtype` holds it, or None if none can."""
    if value is None:
        return None
    if dtype.kind != "f":
        limits = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        return int(value) if float(value).is_integer() and limits.min <= value <= limits.max else None
    lowest = float(np.finfo(dtype).min)  # often written with too few digits
    return lowest if abs(value / lowest - 1) < 1e-5 else float(np.asarray(np.clip(value, lowest, -lowest), dtype))


def read_pixel_size(page: Any) -> PixelSize | None:
    """Return the size of the stored pixels of `page`, from an instrument's metadata or else the resolution tags.

    Metadata that gives another image size is stale, or belongs to another page, and yields None.
    """
    tiff = page.parent
    with suppress(LookupError, TypeError, ValueError, ElementTree.ParseError):  # the metadata is incomplete
        if tiff.is_ome:
            return _read_ome_pixel_size(page)
        if tiff.pages.first.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*([\d.]+)", tiff.pages.first.description)):
            size = float(match[1]) * 1e-6
            return PixelSize.from_lengths(size, size) if page.index == 0 else None
        if page.is_fei:
            scan, is_current = tiff.fei_metadata["Scan"], tiff.fei_metadata["Image"]["ResolutionX"] == page.imagewidth
            return PixelSize.from_lengths(scan["PixelHeight"], scan["PixelWidth"]) if is_current else None
        if page.is_sem:
            return _read_zeiss_pixel_size(page)
        for code, patterns in PIXEL_LENGTH_PATTERNS.items():
            if code in page.tags:
                return PixelSize.from_lengths(*(_find_length(_read_tag_bytes(page, code), item) for item in patterns))
    return _read_tagged_pixel_size(page)


def _read_tag_bytes(page: Any, code: int) -> bytes:
    value = page.tags.valueof(code, "")
    return value.encode() if isinstance(value, str) else bytes(value)


def _find_length(text: bytes, pattern: bytes) -> float:
    """Return the metres that `pattern` matches in `text`. Raise `LookupError` if it matches nothing."""
    fields = match.groupdict() if (match := re.search(pattern, text)) else {}
    return float(fields["length"]) * get_unit_length(fields.get("unit", b"m").decode())


def _read_ome_pixel_size(page: Any) -> PixelSize | None:
    """Return the size that all OME images with the shape of `page` share. Raise `KeyError` if one states none."""
    sizes = set()
    for pixels in ElementTree.fromstring(page.parent.ome_metadata).iterfind(".//{*}Pixels"):
        if (int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"])) == (page.imagelength, page.imagewidth):
            units = (get_unit_length(pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "YX")
            y, x = (float(pixels.attrib[f"PhysicalSize{axis}"]) * unit for axis, unit in zip("YX", units, strict=True))
            sizes.add(PixelSize.from_lengths(y, x))
    return sizes.pop() if len(sizes) == 1 else None


def _read_zeiss_pixel_size(page: Any) -> PixelSize | None:
    metadata = page.parent.sem_metadata
    stored_width = int(str(metadata.get("dp_image_store", ("", page.imagewidth))[1]).partition("*")[0])
    if "ap_image_pixel_size" in metadata:
        _, value, unit = metadata["ap_image_pixel_size"]
    elif stored_width == ZEISS_REFERENCE_WIDTH:
        _, value, unit = metadata["ap_pixel_size"]
    else:
        return None
    size = value * get_unit_length(unit)
    return PixelSize.from_lengths(size, size) if stored_width == page.imagewidth else None


def _read_resolution(page: Any) -> list[tuple[int, int]]:
    """Return the pixels per unit along x and y as rationals, or [] unless both tags are well formed and not 0."""
    rationals = [page.tags.valueof(f"{axis}Resolution") for axis in "XY"]
    return rationals if all(np.shape(rational) == (2,) and all(rational) for rational in rationals) else []


def _get_imagej_unit(page: Any) -> str:
    return str((page.parent.imagej_metadata or {}).get("unit", ""))


def _read_tagged_pixel_size(page: Any) -> PixelSize | None:
    """Return the size in the resolution tags, whose unit ImageJ can override, unless it is a default."""
    if not (resolution := _read_resolution(page)):
        return None
    unit = get_unit_length(_get_imagej_unit(page) or TAG_UNITS.get(page.resolutionunit, ""))
    y_unit = get_unit_length(str(name)) if (name := (page.parent.imagej_metadata or {}).get("yunit")) else unit
    x, y = (denominator / numerator for numerator, denominator in resolution)
    size = PixelSize.from_lengths(y * y_unit, x * unit)
    if size and unit in (METRES_PER_UNIT["inch"], METRES_PER_UNIT["cm"]):
        return None if is_default_resolution(size, is_per_inch=unit == METRES_PER_UNIT["inch"]) else size
    return size


def build_resolution_options(page: Any, size: PixelSize | None) -> dict[str, Any]:
    """Return the keywords of `TiffWriter.write` for the pixel `size` of `page`: its own tags, if they state that."""
    are_tags_true, unit = size == _read_tagged_pixel_size(page), _get_imagej_unit(page)
    if size and not (are_tags_true and unit.isascii()):
        return build_tiff_geometry(size)
    if not are_tags_true or not (resolution := _read_resolution(page)):
        return {}
    description = {"description": f"ImageJ=1.11a\nunit={unit}\n"} if unit and unit.isascii() else {}
    return {"resolution": resolution, "resolutionunit": page.resolutionunit, **description}


def read_data_bar_height(page: Any) -> int:
    """Return the height of an electron microscope's data bar, or 0. A cropped or resized file keeps stale tags."""
    scan = (page.parent.fei_metadata or {}).get("Image", {})
    if scan.get("ResolutionX") == page.imagewidth and isinstance(scan.get("ResolutionY"), int):
        heights = [page.imagelength - scan["ResolutionY"]]
    else:
        texts = (_read_tag_bytes(page, code) for code in DATA_BAR_PATTERNS)
        heights = [int(match[1]) for match in map(re.search, DATA_BAR_PATTERNS.values(), texts, strict=True) if match]
    return next((height for height in heights if 0 < height < page.imagelength / 2), 0)
