"""Georasters, through rasterio: their metadata and pixels, and the encoding of their georeference for a map."""

import io
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import affine
import numpy as np
import rasterio
import rasterio.warp
import tifffile
from rasterio.crs import CRS

from ...errors import BadImage
from ..geometry import Georeference, Orientation, PixelSize
from ..image import Image, ImageHeader, split_rows
from ..sidecars import PAM_SUFFIX, PROJECTION_SUFFIX, RPC_SUFFIX, WORLD_FILE_SUFFIX, Sidecars
from .gdal import IMAGE_NAME, SharedFile, call_with_dataset, create_blank_tiff, ignore_georeference_warning
from .tiff_tags import GEOTIFF_TAGS, fit_nodata

GDAL_SIDECAR_NAMES = {PAM_SUFFIX: IMAGE_NAME + PAM_SUFFIX, RPC_SUFFIX: Path(IMAGE_NAME).stem + RPC_SUFFIX}
MAX_DATASET_BYTES = 2**25  # decoded by one dataset, whose blocks GDAL caches until it is closed
EARTH_RADIUS, EARTH_ECCENTRICITY_SQUARED = 6_378_137, 0.00669437999  # of WGS 84
MAX_DEGREES_PER_PIXEL = 1e-3  # without a CRS, a smaller pixel at a valid longitude and latitude is in degrees
DISTORTING_PROJECTIONS = ("merc", "webmerc", "eqc", "cea", "mill")  # their unit is true only at one latitude


class RasterMetadata(NamedTuple):
    """What GDAL reads from a file and its sidecars. `geocoding` is as in `Image`, before any orientation."""

    geocoding: dict[str, Any]
    nodata: float | None
    scales: tuple[float, ...]
    offsets: tuple[float, ...]


class GeoTiff:
    """An open TIFF `file` that GDAL decodes. Its pages are identified by the offsets of their IFDs."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = SharedFile(file)
        self.files = {IMAGE_NAME: self.file}

    def read_metadata(self, ifd_offset: int = 0) -> RasterMetadata:
        return call_with_dataset(_get_metadata, self.files, "GTiff", ifd_offset)

    def read_window(self, page: Any, rows: slice, columns: slice) -> np.ndarray:
        """Return the stored samples in a window of tifffile's `page`, with shape (rows, columns, channels)."""
        stored = np.empty((rows.stop - rows.start, columns.stop - columns.start, page.samplesperpixel), page.dtype)
        decoded_width = stored.shape[1] + page.tilewidth if page.is_tiled else page.imagewidth
        row_bytes = decoded_width * page.samplesperpixel * stored.itemsize
        segment_height = page.tilelength or page.rowsperstrip or 1

        def read_rows(span: slice, dataset: Any) -> None:
            window = (rows.start + span.start, rows.start + span.stop), (columns.start, columns.stop)
            stored[span] = dataset.read(window=window).transpose(1, 2, 0)

        for span in split_rows(range(len(stored)), row_bytes, MAX_DATASET_BYTES, segment_height):
            call_with_dataset(partial(read_rows, span), self.files, "GTiff", page.offset, GEOREF_SOURCES="NONE")
        return stored


def _get_metadata(dataset: Any) -> RasterMetadata:
    control_points, control_point_crs = dataset.gcps
    crs, geocoding = dataset.crs or control_point_crs, dict[str, Any]()
    if not dataset.transform.is_identity and not dataset.transform.is_degenerate:
        geocoding["transform"] = dataset.transform
    elif control_points:
        geocoding["gcps"] = control_points
    if rpcs := dataset.tags(ns="RPC"):
        geocoding["rpcs"] = rpcs
    if crs:
        geocoding["crs"] = crs.to_wkt(version="WKT2_2019")
    return RasterMetadata(geocoding, dataset.nodata, dataset.scales, dataset.offsets)


def apply_metadata[T: (Image, ImageHeader)](image: T, file: IO[bytes], driver: str | None, sidecars: Sidecars) -> T:
    """Return `image` with the geometry that GDAL's `driver` reads from `file` and `sidecars`, and any nodata value.

    Without a driver, a blank TIFF stands in for the file, so that an image of any format can have sidecars.
    """
    files = {IMAGE_NAME: SharedFile(file) if driver else create_blank_tiff()}
    for suffix, name in GDAL_SIDECAR_NAMES.items():
        if suffix in sidecars:
            files[name] = SharedFile(io.BytesIO(sidecars[suffix]))
    geocoding, nodata, _, _ = call_with_dataset(_get_metadata, files, driver or "GTiff")
    if WORLD_FILE_SUFFIX in sidecars and not geocoding.keys() & {"transform", "gcps"}:
        geocoding["transform"] = _parse_world_file(sidecars[WORLD_FILE_SUFFIX])
    if "crs" not in geocoding and PROJECTION_SUFFIX in sidecars:  # GDAL ignores a .prj beside these formats
        with suppress(rasterio.errors.CRSError), rasterio.Env():
            crs = CRS.from_wkt(sidecars[PROJECTION_SUFFIX].decode("utf-8-sig", "replace").strip())
            geocoding["crs"] = crs.to_wkt(version="WKT2_2019")
    if isinstance(image, ImageHeader):
        masked_header = image._replace(may_be_masked=image.may_be_masked or nodata is not None)
        return masked_header._replace(**describe_geometry(geocoding, image[:2], image.orientation))
    if image.nodata is None:
        image = replace(image, nodata=fit_nodata(nodata, image.samples.dtype))
    return replace(image, **describe_geometry(geocoding, image.shape[:2], image.orientation))


def _parse_world_file(content: bytes) -> affine.Affine:
    """Return the transform in a world file. GDAL reads none through an `opener`, whose end-of-file test is inverted."""
    with suppress(ValueError):
        transform = affine.loadsw(" ".join(content.decode("utf-8-sig", "replace").replace(",", ".").split()[:6]))
        if not transform.is_degenerate:
            return transform
    raise BadImage("its world file does not hold the six numbers of a transform; correct or remove that file")


def describe_geometry(geocoding: dict[str, Any], shape: tuple[int, ...], orientation: int) -> dict[str, Any]:
    """Return the `Image` fields for the `geocoding` of stored pixels, which have `shape` after their `orientation`."""
    if "transform" not in geocoding:
        has_control_points = geocoding.keys() & {"gcps", "rpcs"}
        return {"geocoding": geocoding, "pixel_size": None} if has_control_points and orientation == 1 else {}
    transform = np.reshape(geocoding["transform"], (3, 3))[:2]
    transform = Orientation.from_exif(orientation).adjust_transform(transform, shape)
    geocoding = geocoding | {"transform": affine.Affine(*transform.ravel().tolist())}
    if orientation != 1:
        geocoding.pop("rpcs", None)
    crs = _describe_crs(geocoding["crs"]) if "crs" in geocoding else None
    if crs:
        geocoding["crs"] = crs.name
    georeference = Georeference(transform, crs.name if crs else "")
    return {"geocoding": geocoding, "georeference": georeference, "pixel_size": _measure_pixel(transform, shape, crs)}


class _CrsDescription(NamedTuple):
    name: str  # as in `Georeference.crs`
    unit: float  # in radians if `is_geographic`, and otherwise in metres
    is_geographic: bool
    is_distorting: bool


@lru_cache(maxsize=64)  # identifying a CRS searches PROJ's database
def _describe_crs(wkt: str) -> _CrsDescription:
    with rasterio.Env():
        crs = CRS.from_wkt(wkt)
        code, is_distorting = crs.to_epsg(), crs.to_dict().get("proj") in DISTORTING_PROJECTIONS
        return _CrsDescription(f"EPSG:{code}" if code else wkt, crs.units_factor[1], crs.is_geographic, is_distorting)


def _measure_pixel(transform: np.ndarray, shape: tuple[int, ...], crs: _CrsDescription | None) -> PixelSize | None:
    """Return the ground size of the central pixel of an image of `shape`, or None if its unit is in doubt."""
    centre, steps = transform @ (shape[1] / 2, shape[0] / 2, 1), transform[:, 1::-1]  # to the next row and column
    if not crs:
        if abs(centre[0]) > 360 or abs(centre[1]) > 90:
            is_pixel_grid = np.abs(transform[:, 2]).max() <= max(shape) and np.abs(steps).max() == 1
            return None if is_pixel_grid else PixelSize.from_lengths(*np.hypot(*steps))
        is_degrees = np.abs(steps).max() < MAX_DEGREES_PER_PIXEL and np.abs(transform[:, 2]).max() > 1
        return _measure_angles(np.radians(steps), math.radians(centre[1])) if is_degrees else None
    if crs.is_geographic:
        return _measure_angles(steps * crs.unit, centre[1] * crs.unit)
    if crs.is_distorting:
        points = centre[:, None] + np.column_stack([(0, 0), steps])
        with suppress(Exception):  # GDAL's errors, as for another planet, have no public base class
            angles = np.radians(rasterio.warp.transform(crs.name, "EPSG:4326", *points))
            return _measure_angles(angles[:, 1:] - angles[:, :1], angles[1, 0])
        return None
    return PixelSize.from_lengths(*np.hypot(*steps) * crs.unit)


def _measure_angles(steps: np.ndarray, latitude: float) -> PixelSize | None:
    """Convert `steps`, whose rows are longitude and latitude and whose columns are y and x, from radians to metres."""
    if not abs(latitude) < math.pi / 2:
        return None
    curvature = 1 - EARTH_ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
    parallel_radius = EARTH_RADIUS * math.cos(latitude) / curvature**0.5
    meridian_radius = EARTH_RADIUS * (1 - EARTH_ECCENTRICITY_SQUARED) / curvature**1.5
    return PixelSize.from_lengths(*np.hypot(steps[0] * parallel_radius, steps[1] * meridian_radius))


def _write_blank_raster(path: Path, driver: str, geocoding: Mapping[str, Any], **options: str) -> None:
    ignore_georeference_warning()
    profile = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "crs": CRS(), **geocoding, **options}
    with rasterio.Env(GDAL_PAM_ENABLED="YES"):
        rasterio.open(path, "w", driver=driver, **profile).close()


def encode_geotiff_tags(geocoding: Mapping[str, Any]) -> list[tuple[int, int, int, object, bool]]:
    """Return the tags in which GDAL writes `geocoding`, as tifffile's `extratags`."""
    with TemporaryDirectory() as directory:
        _write_blank_raster(path := Path(directory, "map.tif"), "GTiff", geocoding)
        content = path.read_bytes()
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        tags = [tag for tag in tiff.pages.first.tags if tag.code in GEOTIFF_TAGS]
        # Text is copied as bytes: GDAL writes UTF-8, and tifffile encodes only ASCII.
        texts = {tag.code: content[tag.valueoffset :][: tag.count] for tag in tags if isinstance(tag.value, str)}
        return [(tag.code, tag.dtype, tag.count, texts.get(tag.code, tag.value), True) for tag in tags]


def encode_png_sidecars(geocoding: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the sidecars in which GDAL writes `geocoding` for a PNG, by what replaces the extension of its name."""
    with TemporaryDirectory() as directory:
        options = {"WORLDFILE": "YES"} if "transform" in geocoding else {}
        _write_blank_raster(Path(directory, "map.png"), "PNG", geocoding, **options)
        suffixes = {".pgw": WORLD_FILE_SUFFIX, f".png{PAM_SUFFIX}": f".png{PAM_SUFFIX}"}
        paths = {suffix: Path(directory, f"map{gdal_suffix}") for suffix, gdal_suffix in suffixes.items()}
        return {suffix: path.read_bytes() for suffix, path in paths.items() if path.exists()}
