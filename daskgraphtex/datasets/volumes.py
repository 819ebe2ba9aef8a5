"""Which of a collection's files are volumes, and whether it is a collection of volumes."""

from collections.abc import Sequence

from ..errors import require_extra
from ..formatting import format_count
from ..images import volume_formats
from ..images.source import ImageSource, map_in_threads
from ..images.volume_source import is_declared_volume
from .collection import resolve_path, sample_indices
from .listing import BITMAP_PATTERN, FileEntry

SAMPLE_SIZE = 15


def _to_source(root: str, file: FileEntry) -> ImageSource:
    return ImageSource(resolve_path(root, file.path), size=file.size, sidecars=())


def has_mostly_volumes(root: str, files: Sequence[FileEntry]) -> bool:
    """Return whether at least half of `files` declare a z axis, judging by a sample of those that can."""
    candidates = [file for file in files if not BITMAP_PATTERN.search(file.path[-5:])]
    if 2 * len(candidates) < len(files):
        return False
    sample = (candidates[index] for index in sample_indices(len(candidates), SAMPLE_SIZE))
    votes = map_in_threads(is_declared_volume, [_to_source(root, file) for file in sample])
    return 2 * sum(votes) * len(candidates) >= len(votes) * len(files)


def drop_other_dimensions(root: str, files: list[FileEntry], has_volumes: bool, notes: list[str]) -> list[FileEntry]:
    """Return a directory's `files` without 2-D images that lie among volumes, or without scans among 2-D images."""
    if has_volumes:
        dropped_paths = {file.path for file in files if BITMAP_PATTERN.search(file.path[-5:])}
        subject, remedy = "2-D image", "the other files are volumes"
    else:
        scans = [file for file in files if volume_formats.may_be_scan(file.path)]
        is_minority = scans and not has_mostly_volumes(root, files)
        dropped_paths = {file.path for file in scans if is_minority and is_declared_volume(_to_source(root, file))}
        subject, remedy = "volume", "--volumes reads them in place of the 2-D images"
    if not dropped_paths or len(dropped_paths) == len(files):
        return files
    notes.append(f"Skipped {format_count(len(dropped_paths), subject)}, such as {min(dropped_paths)}; {remedy}.")
    return [file for file in files if file.path not in dropped_paths]


def check_volume_support(paths: Sequence[str]) -> None:
    """Raise `Refused` if one of `paths` is NIfTI or a video, and the extra that reads it is not installed."""
    for extra, has_format in (("volumes", volume_formats.is_nifti), ("video", volume_formats.is_video)):
        if path := next(filter(has_format, paths), None):
            require_extra(extra, f"Reading {path}")
