"""The choice of a volume's reader, and the reader of volumes that are directories: DICOM series and numbered slices."""

import posixpath
import re
from collections.abc import Callable
from functools import lru_cache
from typing import IO, NamedTuple

import numpy as np

from ...errors import BadImage, require_extra
from ...formatting import format_list
from ...io.files import get_location
from ...io.storage import call_with_retry
from .. import volume_formats
from ..formats import DICOM_EXTENSIONS, MemberFile, is_dicom_slide
from ..image import SIGNATURE_BYTES, Image
from ..volume import Volume, convert_to_template
from ..volume_formats import DICOM_SIGNATURE, SERIES_EXTENSION, DirectoryListing
from ..volume_samples import SliceSpool
from . import dicom, nifti, ome_zarr, ome_zarr_volume, tiff, tiff_stack, video

type FileOpener = Callable[[str, int, int | None], IO[bytes]]  # as `source.open_file`
type ImageReader = Callable[[IO[bytes], int | None, bool], Image]  # as `source.read_image`


class DicomDirectory(NamedTuple):
    """The DICOM files directly in a directory."""

    series: dict[str, list[dicom.DicomFrame]]  # by UID
    errors: dict[str, str]  # by the name of an unreadable file


def has_volume_format(file: IO[bytes], signature: bytes) -> bool:
    """Return whether `file`, which starts with `signature`, is in a format that only `read_volume` reads."""
    location = get_location(file)
    if isinstance(file, DirectoryListing) or volume_formats.is_nifti(location) or volume_formats.is_video(location):
        return True
    return bool(re.match(DICOM_SIGNATURE, signature, re.DOTALL)) and not is_dicom_slide(signature)


def read_volume(file: IO[bytes], signature: bytes, raw: bool, open_file: FileOpener, read_image: ImageReader) -> Volume:
    """Return the volume in `file`, which starts with `signature`. A directory's files are read with the functions."""
    location = get_location(file)
    if isinstance(file, DirectoryListing):
        frames = find_series_frames(file, open_file)
        if not frames:
            return _read_slices(file, raw, open_file, read_image)
        return dicom.read_dicom_series(frames, lambda name: _open_member(file, name, open_file))
    if volume_formats.is_nifti(location):
        require_extra("volumes", f"Reading {location}")
        return nifti.read_nifti(file)
    if volume_formats.is_video(location):
        require_extra("video", f"Reading {location}")
        return video.read_video(file)
    if has_volume_format(file, signature):
        require_extra("volumes", f"Reading {location}")
        if not (frames := dicom.read_frames(file, posixpath.basename(location))):
            raise BadImage("this DICOM file has no pixels")
        return dicom.read_dicom_series(frames, lambda name: call_with_retry(open_file, location, 0, 0))
    if re.match(ome_zarr.SIGNATURE, signature):
        return ome_zarr_volume.read_ome_zarr_volume(file, raw)
    if re.match(tiff.SIGNATURE, signature, re.DOTALL):
        return tiff_stack.read_tiff_stack(file, raw)
    raise BadImage("it is no volume: a TIFF stack, OME-Zarr, NIfTI, DICOM series, video or directory of slices")


@lru_cache(maxsize=32)
def scan_dicom_directory(directory: str, members: tuple[MemberFile, ...], open_file: FileOpener) -> DicomDirectory:
    """Parse the header of each of the `members` of `directory` that is DICOM."""
    result = DicomDirectory({}, {})
    for name, size, _ in (member for member in members if volume_formats.may_be_dicom(member.name)):
        with call_with_retry(open_file, f"{directory}/{name}", size, 0) as file:
            try:
                if re.match(DICOM_SIGNATURE, file.read(SIGNATURE_BYTES), re.DOTALL):
                    require_extra("volumes", f"Reading {directory}/{name}")
                    for frame in dicom.read_frames(file, name):
                        result.series.setdefault(frame.series, []).append(frame)
                elif name.lower().endswith(DICOM_EXTENSIONS):
                    raise BadImage(f"truncated or corrupt DICOM file {name}")
            except BadImage as error:
                result.errors[name] = str(error)
    return result


def find_series_frames(listing: DirectoryListing, open_file: FileOpener) -> list[dicom.DicomFrame]:
    """Return the frames of the DICOM series at the location of `listing`, or [] if its directory has none."""
    series, errors = scan_dicom_directory(listing.directory, listing.members, open_file)
    if series and errors:  # the file could be any slice
        raise BadImage(min(errors.values()))
    if (name := posixpath.basename(get_location(listing))).endswith(SERIES_EXTENSION):
        if not (frames := series.get(name.removesuffix(SERIES_EXTENSION))):
            raise BadImage("its directory has no such DICOM series")
        return frames
    if len(series) > 1:
        names = format_list(uid + SERIES_EXTENSION for uid in series)
        raise BadImage(f"it holds {len(series)} DICOM series; append the name of one to its path: {names}")
    return next(iter(series.values()), [])


def list_slice_files(listing: DirectoryListing, open_file: FileOpener) -> list[str]:
    """Return the names of the files that hold the volume at the location of `listing`."""
    frames = find_series_frames(listing, open_file)
    return sorted({frame.name for frame in frames}) or volume_formats.select_slice_names(listing.sizes)


def _open_member(listing: DirectoryListing, name: str, open_file: FileOpener) -> IO[bytes]:
    return call_with_retry(open_file, f"{listing.directory}/{name}", listing.sizes[name], 0)


def _read_slices(listing: DirectoryListing, raw: bool, open_file: FileOpener, read_image: ImageReader) -> Volume:
    def read_slice(name: str) -> tuple[Image, np.ndarray]:
        with _open_member(listing, name, open_file) as file:
            try:
                image = read_image(file, None, raw)
                height, width = image.shape[0] - image.data_bar_height, image.shape[1]
                return convert_to_template(image), image.read_region(slice(0, height), slice(0, width))
            except BadImage as error:
                raise BadImage(f"the slice {name} is unreadable: {error}") from None

    names = volume_formats.select_slice_names(listing.sizes)
    template, first_values = read_slice(names[0])
    shape, dtype = first_values.shape, first_values.dtype

    def decode_slice(index: int) -> np.ndarray:
        _, values = read_slice(names[index])
        if (values.shape, values.dtype) != (shape, dtype):
            raise BadImage(f"the slices {names[0]} and {names[index]} differ in size, channels or bits")
        return values

    samples = SliceSpool(decode_slice, shape, dtype).stack(len(names))
    return Volume(samples, template, declares_z=False, slice_names=tuple(names))
