"""The reader of DICOM series and multi-frame files, through pydicom. Slices are ordered by their position."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import IO, Any, BinaryIO, NamedTuple, cast

import numpy as np
lazy import pydicom

from ...errors import BadImage
from ...io.storage import is_storage_error
from ..formats import is_dicom_slide
from ..image import SIGNATURE_BYTES, check_pixel_count
from ..volume import Volume, create_template, describe_spacing
from ..volume_formats import DICOM_SIGNATURE
from ..volume_geometry import METRES_PER_MILLIMETRE, RAS_TO_LPS
from ..volume_samples import SliceSpool, rescale_samples

FORMAT = "DICOM"
MAX_SPACING_DEVIATION = 0.25  # of the median distance between slices; positions are often rounded
FUNCTIONAL_GROUPS = {  # where a multi-frame file has each attribute
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
}


class DicomFrame(NamedTuple):
    """One slice of a DICOM file. Lengths are in millimetres, and a tuple is empty if the file lacks the attribute."""

    name: str  # of its file
    frame_index: int
    series: str
    instance_number: int
    shape: tuple[int, int, int]
    dtype: str
    position: tuple[float, ...]
    directions: tuple[float, ...]  # of a row and of a column
    pixel_spacing: tuple[float, ...]  # between rows and between columns
    slice_spacing: float  # or 0
    scaling: tuple[float, float]  # the slope and the intercept
    is_localizer: bool
    has_palette: bool


def read_frames(file: IO[bytes], name: str) -> list[DicomFrame]:
    """Parse the header of `file`. Return [] if it is no DICOM, is part of a slide, or has no pixels, as a report."""
    file.seek(0)
    signature = file.read(SIGNATURE_BYTES)
    if not re.match(DICOM_SIGNATURE, signature, re.DOTALL) or is_dicom_slide(signature):
        return []
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # scanners break the standard in attributes that are not used
            dataset = pydicom.dcmread(file, stop_before_pixels=True)
            frame_count = int(dataset.get("NumberOfFrames") or 1) if "Rows" in dataset else 0
            return [_parse_frame(dataset, name, index) for index in range(frame_count)]
    except Exception as error:  # pydicom raises many types
        if is_storage_error(error) and getattr(error, "errno", True):
            raise
        raise BadImage(f"truncated or corrupt DICOM file {name} ({error})") from None


def _parse_frame(dataset: Any, name: str, index: int) -> DicomFrame:
    groups = [*dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1]]
    groups += dataset.get("SharedFunctionalGroupsSequence", [])

    def get_numbers(keyword: str) -> tuple[float, ...]:
        owners = [item for group in groups for item in group.get(FUNCTIONAL_GROUPS[keyword], [])] + [dataset]
        values = [value for owner in owners if (value := owner.get(keyword)) not in (None, "")]
        return tuple(np.array(values[0], float).ravel().tolist()) if values else ()

    kind = {0: "u", 1: "i"}.get(dataset.get("PixelRepresentation"), "f")
    return DicomFrame(
        name,
        index,
        str(dataset.get("SeriesInstanceUID", "")),
        int(dataset.get("InstanceNumber") or 0),
        (dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel", 1)),
        f"{kind}{max(dataset.BitsAllocated // 8, 1)}",
        get_numbers("ImagePositionPatient"),
        get_numbers("ImageOrientationPatient"),
        get_numbers("PixelSpacing"),
        abs((*get_numbers("SpacingBetweenSlices"), *get_numbers("SliceThickness"), 0)[0]),
        ((*get_numbers("RescaleSlope"), 1)[0], (*get_numbers("RescaleIntercept"), 0)[0]),
        "LOCALIZER" in (dataset.get("ImageType") or ()),
        dataset.get("PhotometricInterpretation") == "PALETTE COLOR",
    )


def read_dicom_series(frames: Sequence[DicomFrame], open_member: Callable[[str], IO[bytes]]) -> Volume:
    """Return the volume of the `frames` of one series. `open_member` opens the file that a frame names."""
    frames = [frame for frame in frames if not frame.is_localizer] or frames
    first = frames[0]
    for frame in frames:
        if frame.shape != first.shape or len(frame.directions) != len(first.directions):
            raise BadImage(f"the slices {first.name} and {frame.name} of one DICOM series differ in size")
        if not np.allclose(frame.directions, first.directions, atol=1e-3):
            raise BadImage(f"the slices {first.name} and {frame.name} of one DICOM series differ in orientation")
    if first.has_palette:
        raise BadImage("DICOM with palette colours is not read; save it as RGB")
    check_pixel_count(*first.shape[:2])
    frames, affine = _locate_frames(frames)

    def decode_slice(index: int) -> np.ndarray:
        frame = frames[index]
        with open_member(frame.name) as file:
            try:
                return pydicom.pixels.pixel_array(cast("BinaryIO", file), index=frame.frame_index).reshape(frame.shape)
            except Exception as error:  # each decoder has its own types, and its message names a missing plugin
                raise BadImage(f"cannot decode the DICOM file {frame.name} ({' '.join(str(error).split())})") from None

    dtype = np.result_type(*{frame.dtype for frame in frames})
    stored = SliceSpool(decode_slice, first.shape, dtype).stack(len(frames))
    samples = rescale_samples(stored, [frame.scaling for frame in frames])
    template, names = create_template(samples, FORMAT, first.shape[2] == 3), tuple(frame.name for frame in frames)
    if affine is not None:
        return Volume.from_affine(samples, template, affine, slice_names=names)
    sides = (first.slice_spacing, *first.pixel_spacing) if len(first.pixel_spacing) == 2 else (0, 0, 0)
    return Volume(samples, template, slice_names=names, **describe_spacing(sides, (METRES_PER_MILLIMETRE,) * 3))


def _locate_frames(frames: Sequence[DicomFrame]) -> tuple[list[DicomFrame], np.ndarray | None]:
    """Return `frames` in the order of their positions, and `Volume.affine`. Without positions, numbers order them."""
    first = frames[0]
    if len(first.directions) != 6 or len(first.pixel_spacing) != 2 or any(len(frame.position) != 3 for frame in frames):
        return sorted(frames, key=lambda frame: (frame.instance_number, frame.name, frame.frame_index)), None
    row_direction, column_direction = np.reshape(first.directions, (2, 3))
    normal = np.cross(row_direction, column_direction)
    ordered = sorted(frames, key=lambda frame: normal @ frame.position)
    if len({(frame.name, frame.position) for frame in frames}) == 1:  # one file that locates only its first frame
        step = normal * (first.slice_spacing or min(first.pixel_spacing))
    else:
        _check_spacing(ordered, np.diff([normal @ frame.position for frame in ordered]))
        step = np.subtract(ordered[-1].position, ordered[0].position) / (len(ordered) - 1)
    affine = np.eye(4)
    columns = row_direction * first.pixel_spacing[1], column_direction * first.pixel_spacing[0], step
    affine[:3] = np.column_stack([*columns, ordered[0].position])
    return ordered, RAS_TO_LPS @ affine


def _check_spacing(frames: Sequence[DicomFrame], distances: np.ndarray) -> None:
    """Raise `BadImage` unless the `distances` between consecutive `frames` are about equal."""
    index = int(distances.argmin())
    if distances[index] <= 1e-3 * distances.max():
        raise BadImage(
            f"the slices {frames[index].name} and {frames[index + 1].name} have the same position, as echoes, time "
            "points or copies do; give each volume its own directory"
        )
    median = np.quantile(distances, 0.5, method="lower")
    index = int(np.abs(distances - median).argmax())
    if abs(distances[index] - median) > MAX_SPACING_DEVIATION * median:
        raise BadImage(
            f"a slice is missing, or the spacing varies: {frames[index].name} and {frames[index + 1].name} are "
            f"{distances[index]:.4g} mm apart, and most slices {median:.4g} mm"
        )
