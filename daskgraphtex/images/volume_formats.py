"""Which names are volumes, and the files of the volumes that are directories. No decoder is imported."""

import io
import os
import posixpath
import re
from collections.abc import Iterable
from itertools import pairwise

from ..errors import BadImage
from ..io.archives import find_archive
from ..io.storage import call_with_retry, is_http, is_url, open_filesystem
from .formats import DICOM_EXTENSIONS, FILE_EXTENSIONS, ZARR_EXTENSION, MemberFile, to_member_files

NIFTI_EXTENSIONS = (".nii", ".nii.gz")
VIDEO_EXTENSIONS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
SERIES_EXTENSION = ".dicom-series"  # DIRECTORY/UID.dicom-series names one of several series in a directory
VOLUME_EXTENSIONS = (*NIFTI_EXTENSIONS, *VIDEO_EXTENSIONS, SERIES_EXTENSION)
DICOM_NAME_PATTERN = re.compile(r"(?i)[^.]*|.*\.(dcm|dicom|ima|img|\d+)")  # scanners use no extension, or a UID
DICOM_SIGNATURE = rb".{128}DICM"


class DirectoryListing(io.BytesIO):
    """The open "file" of a volume that consists of the `members` of `directory`."""

    def __init__(self, directory: str, members: Iterable[MemberFile]) -> None:
        super().__init__(b"directory")
        self.directory, self.members = directory, tuple(members)
        self.sizes = {member.name: member.size for member in self.members}


def is_nifti(location: str) -> bool:
    """Return whether `location` has the name of a NIfTI file."""
    return location.lower().endswith(NIFTI_EXTENSIONS)


def is_video(location: str) -> bool:
    """Return whether `location` has the name of a video."""
    return location.lower().endswith(VIDEO_EXTENSIONS)


def may_be_dicom(path: str) -> bool:
    """Return whether the last part of `path` is a name that DICOM files have."""
    name = posixpath.basename(path)
    return name.upper() != "DICOMDIR" and bool(DICOM_NAME_PATTERN.fullmatch(name))


def may_be_scan(path: str) -> bool:
    """Return whether `path` names NIfTI, DICOM or a directory, and no format that is usually a 2-D image."""
    extension = path[path.rfind(".") :].lower()
    return extension in DICOM_EXTENSIONS or not (extension in FILE_EXTENSIONS or extension == ZARR_EXTENSION)


def list_volume_directory(location: str) -> DirectoryListing | None:
    """Return the files of the directory or the DICOM series at `location`, or None if it is neither."""
    directory = posixpath.dirname(location) if location.endswith(SERIES_EXTENSION) else location
    is_file_name = directory.lower().endswith((*FILE_EXTENSIONS, *VOLUME_EXTENSIONS))
    members = [] if is_file_name or is_http(directory) else list_directory(directory)
    return DirectoryListing(directory, members) if members else None


def list_directory(location: str) -> list[MemberFile]:
    """Return the visible files directly in the directory `location`, sorted by name; [] if it is no directory."""
    if member := find_archive(location):
        if member[1] in member[0].members:
            return []
        prefix = member[1] and f"{member[1]}/"
        infos = {path[len(prefix) :]: info for path, info in member[0].members.items() if path.startswith(prefix)}
        files = [MemberFile(name, info.file_size, f"{info.CRC:08x}") for name, info in infos.items()]
    elif is_url(location):
        filesystem, base = open_filesystem(location)
        files = to_member_files(filesystem.find(base), f"{base}/")
    elif os.path.isdir(location):
        entries = call_with_retry(
            lambda: [(entry.name, entry.stat()) for entry in os.scandir(location) if entry.is_file()]
        )
        files = [MemberFile(name, status.st_size, str(status.st_mtime_ns)) for name, status in entries]
    else:
        return []
    return sorted(file for file in files if file.name and "/" not in file.name and not file.name.startswith("."))


def select_slice_names(names: Iterable[str]) -> list[str]:
    """Return the numbered slices among a directory's file `names`, in order. Raise `BadImage` if one is missing.

    The slices are the images whose names differ only in their digits. A few other images, such as a scanner's
    preview, are left out.
    """
    sequences: dict[str, list[str]] = {}
    for name in names:
        stem, extension = posixpath.splitext(name.lower())
        if extension in FILE_EXTENSIONS and extension not in DICOM_EXTENSIONS:
            sequences.setdefault(re.sub(r"\d+", "#", stem) + extension, []).append(name)
    slices, *others = sorted(sequences.values(), key=len, reverse=True) or [[]]
    if len(slices) < 2 or not re.search(r"\d", slices[0]):
        raise BadImage("it has no numbered slices, such as slice_000.png and slice_001.png")
    if others and 4 * len(others[0]) > max(len(slices), 4):
        raise BadImage(_describe_several_sequences(slices[0], others[0][0]))
    numbered = sorted((tuple(map(int, re.findall(r"\d+", name))), name) for name in slices)
    (first_numbers, _), (last_numbers, _) = numbered[0], numbered[-1]
    position = next((i for i, number in enumerate(first_numbers) if number != last_numbers[i]), -1)  # of the counter
    steps = {(first, second): b[position] - a[position] for (a, first), (b, second) in pairwise(numbered)}
    min_step = min(steps.values())
    for (first, second), step in steps.items():
        if not step:
            raise BadImage(_describe_several_sequences(first, second))
        if min_step and step > min_step:
            raise BadImage(f"a slice is missing between {first} and {second}")
    return [name for _, name in numbered]


def _describe_several_sequences(first_name: str, second_name: str) -> str:
    return f"it has several sequences of slices, such as {first_name} and {second_name}; give each its own directory"
