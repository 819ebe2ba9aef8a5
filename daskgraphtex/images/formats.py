"""Which names are images, and the layout of the images that consist of several files. No decoder is imported.

An OME-Zarr is a directory. An MRXS has a data directory of its own name, and a DICOM slide has one file per level.
"""

import json
import os
import posixpath
import re
from contextlib import suppress
from typing import IO, Any, NamedTuple

lazy import pydicom

from ..io.files import get_object_version
from ..io.storage import call_with_retry, is_http, is_url, open_filesystem

ZARR_EXTENSION, MRXS_EXTENSION, DICOM_EXTENSIONS = ".zarr", ".mrxs", (".dcm", ".dicom")
TIFF_EXTENSIONS = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".svs", ".qptiff")
NDPI_EXTENSION = ".ndpi"
OPENSLIDE_EXTENSIONS = (NDPI_EXTENSION, ".scn", ".bif", MRXS_EXTENSION)
TILED_EXTENSIONS = (*TIFF_EXTENSIONS, *OPENSLIDE_EXTENSIONS, *DICOM_EXTENSIONS)
FILE_EXTENSIONS = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".dib", ".gif", ".webp"}
    | {".jp2", ".j2k", ".jpx", ".jpf", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".ras", ".sun", ".tga"}
    | {".avif", ".heic", ".heif", ".hif"}
    | set(TILED_EXTENSIONS)
)
ZARR_METADATA_NAMES = ("zarr.json", ".zattrs")  # of OME-Zarr 0.5 and 0.4
OME_ZARR_KEYS = {"multiscales", "bioformats2raw.layout", "plate", "well"}
DICOM_SLIDE_SIGNATURE = rb".{128}DICM.*" + re.escape(b"1.2.840.10008.5.1.4.1.1.77.1.6")  # the SOP class of slides
ASSOCIATED_IMAGE_PATTERN = re.compile(r"(?i)\b(label|macro|overview|thumbnail|preview)\b")  # in an OME image's name


class MemberFile(NamedTuple):
    """One of the files of an image."""

    name: str  # relative to the directory that was listed
    size: int
    modified: str  # nanoseconds, or an object's ETag


def read_metadata_file(location: str) -> bytes:
    """Return the content of a file in a Zarr directory, or b"" if there is none.

    Without permission to list a bucket, S3 reports a missing object as forbidden.
    """
    filesystem, path = open_filesystem(location)
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return bytes(filesystem.cat_file(path))
    return b""


def read_zarr_attributes(location: str) -> dict[str, Any]:
    """Return the attributes of the Zarr group at `location`, with those under `ome` at the top; {} if it is none."""
    for name in ZARR_METADATA_NAMES:
        content = read_metadata_file(f"{location}/{name}")
        with suppress(ValueError, AttributeError, TypeError):  # it is absent, or is no JSON object
            document = json.loads(content)
            attributes = document.get("attributes", {}) if name == "zarr.json" else document
            return {**attributes, **attributes.get("ome", {})}
    return {}


def is_ome_zarr(location: str) -> bool:
    """Return whether `location` is an OME-Zarr directory, which is an image, and neither a store nor a collection."""
    if is_url(location):
        is_candidate = posixpath.splitext(location)[1].lower() not in FILE_EXTENSIONS and ".zip" not in location.lower()
    else:
        is_candidate = os.path.isdir(location)
    return is_candidate and not OME_ZARR_KEYS.isdisjoint(read_zarr_attributes(location))


def list_member_files(directory: str) -> list[MemberFile]:
    """Return all files under `directory`, sorted by name. A web server gives only the Zarr metadata at the top."""
    if not is_url(directory):
        paths = [os.path.join(parent, name) for parent, _, names in os.walk(directory) for name in names]
        statuses = {path[len(directory) + 1 :].replace(os.sep, "/"): call_with_retry(os.stat, path) for path in paths}
        return sorted(MemberFile(name, status.st_size, str(status.st_mtime_ns)) for name, status in statuses.items())
    filesystem, base = open_filesystem(directory)
    if is_http(directory):
        paths = [f"{base}/{name}" for name in ZARR_METADATA_NAMES]
        return to_member_files({path: filesystem.info(path) for path in filter(filesystem.exists, paths)}, f"{base}/")
    return to_member_files(filesystem.find(base), f"{base}/")


def to_member_files(infos: dict[str, dict[str, Any]], prefix: str) -> list[MemberFile]:
    """Convert fsspec's `infos` of paths that start with `prefix`."""
    files = (
        MemberFile(path[len(prefix) :], info["size"] or 0, get_object_version(info)) for path, info in infos.items()
    )
    return sorted(files)


def needs_openslide(location: str) -> bool:
    """Return whether the name of `location` selects OpenSlide. It cannot open a URL, so a remote NDPI is a TIFF."""
    name = location.lower()
    return name.endswith(OPENSLIDE_EXTENSIONS) and not (is_url(name) and name.endswith(NDPI_EXTENSION))


def is_dicom_slide(header: bytes) -> bool:
    """Return whether a file that starts with `header` is one file of a DICOM whole-slide image."""
    return bool(re.match(DICOM_SLIDE_SIGNATURE, header, re.DOTALL))


class DicomInstance(NamedTuple):
    """The identity of one file of a DICOM slide."""

    series: str
    pixel_count: int  # 0 for a label, an overview or a thumbnail


def read_dicom_instance(file: IO[bytes]) -> DicomInstance:
    """Parse the header of one `file` of a DICOM slide."""
    keywords = ["SeriesInstanceUID", "ImageType", "TotalPixelMatrixRows", "TotalPixelMatrixColumns"]
    dataset = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=keywords)
    pixel_count = dataset.TotalPixelMatrixRows * dataset.TotalPixelMatrixColumns if "VOLUME" in dataset.ImageType else 0
    return DicomInstance(str(dataset.SeriesInstanceUID), pixel_count)
