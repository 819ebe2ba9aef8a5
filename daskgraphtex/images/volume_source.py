"""Opening a volume by its location: a file, an OME-Zarr, a DICOM series or a directory of slices."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..config.options import ReadOptions
from ..errors import BadImage, Refused
from ..io.storage import call_with_retry
from . import volume_formats
from .formats import DICOM_EXTENSIONS
from .image import ImageHeader
from .source import ImageSource, open_file, read_source_header, read_volume
from .volume import Volume
from .volume_resampling import apply_volume_scale, get_in_plane_size


@contextmanager
def open_volume(location: str, raw: bool = False, options: ReadOptions | None = None) -> Iterator[Volume]:
    """Yield the volume at `location` while its file is open, with the `pixel_size` and `resolution` of `options`.

    With `raw`, as for labels and masks, palettes are not applied; `align_labels` puts those on a volume's grid.
    Where a format has no random access, a volume decodes each slice once, so keep it open between reads.
    """
    with call_with_retry(open_file, location, 0, 0) as file:
        yield apply_volume_scale(read_volume(file, raw), options or ReadOptions())


def is_declared_volume(source: ImageSource) -> bool:
    """Return whether `source` has several slices, and says that they are depth or a video's frames.

    An unreadable NIfTI file or series counts as one, so that its error is reported as a volume's.
    """
    if volume_formats.is_video(source.file):
        return True
    try:
        return not read_source_header(source)
    except Refused:
        raise
    except Exception:  # it has several pages, or is damaged
        with suppress(BadImage, OSError), open_volume(source.file) as volume:
            return volume.declares_z
    return volume_formats.may_be_scan(source.file) and not source.file.lower().endswith(DICOM_EXTENSIONS)


def read_volume_header(source: ImageSource) -> ImageHeader:
    """Return the size of a slice of `source`, with the pixel size that decides whether the volume is resampled."""
    if volume_formats.is_video(source.file):  # it has no pixel size, and opening decodes it
        return ImageHeader(0, 0)
    with open_volume(source.file) as volume:
        return ImageHeader(volume.shape[1], volume.shape[2], pixel_size=get_in_plane_size(volume))


def count_voxels(source: ImageSource, options: ReadOptions) -> int:
    """Return the number of voxels of `source`, or 0 if it is unreadable; a worker then records the reason."""
    with suppress(Exception), open_volume(source.file, options=options) as volume:
        return math.prod(volume.shape[:3])
    return 0
