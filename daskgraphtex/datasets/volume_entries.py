"""The volumes in a listing that consist of several files: DICOM series, and directories of slices."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..errors import BadImage
from ..images import volume_formats
from ..images.formats import FILE_EXTENSIONS
from ..images.readers.dicom import DicomFrame
from ..images.readers.volumes import scan_dicom_directory
from ..images.source import ImageSource, open_file, read_source_header

ROOT_ENTRY = "."  # the path of a volume whose files lie directly in the root


def find_volume_entries(
    root: str, image_paths: Sequence[str], other_paths: Sequence[str], has_volumes: bool
) -> tuple[list[str], set[str]]:
    """Return the paths to add to the images under `root`, and the listed paths that those replace.

    A DICOM series is named by its directory, unless it shares that. A DICOM file that is no slice, such as a
    radiograph or a multi-frame file, stays a file. With `has_volumes`, a directory of 2-D images is a volume.
    """
    entries, members = list[str](), set[str]()
    for directory in _group_by_directory(filter(volume_formats.may_be_dicom, other_paths)):
        location = f"{root}/{directory}".removesuffix("/")
        series, errors = scan_dicom_directory(location, tuple(volume_formats.list_directory(location)), open_file)
        names = [] if any(_is_stack(frames, has_volumes) for frames in series.values()) else [*errors]
        for uid, frames in series.items():
            if not _is_stack(frames, has_volumes):
                names += {frame.name for frame in frames}
            else:
                names.append(uid + volume_formats.SERIES_EXTENSION if len(series) > 1 else "")
        entries += [posixpath.join(directory, name).removesuffix("/") or ROOT_ENTRY for name in names]
        file_names = [*errors, *(frame.name for frames in series.values() for frame in frames)]
        members |= {posixpath.join(directory, name) for name in file_names}
    dicom_directories = set(map(posixpath.dirname, members))
    for directory, paths in _group_by_directory(image_paths if has_volumes else ()).items():
        if len(paths) > 1 and directory not in dicom_directories and _are_slices(root, paths):
            entries.append(directory or ROOT_ENTRY)
            members.update(paths)
    return entries, members


def _group_by_directory(paths: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[posixpath.dirname(path)].append(path)
    return groups


def _is_stack(frames: Sequence[DicomFrame], has_volumes: bool) -> bool:
    """Return whether the `frames` of a series are one to a file, and have positions or are said to be a volume."""
    has_file_per_frame = len({frame.name for frame in frames}) == len(frames) > 1
    return has_file_per_frame and (has_volumes or all(frame.position for frame in frames))


def _are_slices(root: str, paths: Sequence[str]) -> bool:
    """Return whether a directory's images are 2-D, judging by their names and by the headers of the first and last."""
    if not all(posixpath.splitext(path)[1].lower() in FILE_EXTENSIONS for path in paths):
        return False
    headers = []
    for path in (paths[0], paths[-1]):
        with suppress(BadImage, OSError):
            headers.append(read_source_header(ImageSource(f"{root}/{path}", sidecars=())))
    return len(headers) == 2
