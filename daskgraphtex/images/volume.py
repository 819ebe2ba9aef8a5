"""`Volume`, a file's stored voxels with their meaning and geometry. Each of its slices is an `Image`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import BadImage
from .geometry import PixelSize, build_tiff_geometry
from .image import Image, wrap_array
from .volume_geometry import METRES_PER_MILLIMETRE, Spacing, VolumeOrientation, VoxelBox, VoxelSize
from .volume_samples import OrientedVolumeSamples, SliceRows, VolumeSamples

MEDICAL_FORMATS = ("NIfTI", "DICOM")  # their sample type is a storage detail, which says nothing of black and white


@dataclass(frozen=True)
class Volume:
    """The voxels of a file, a directory of slices or an array, as (z, y, x, channel).

    A scan with patient coordinates is turned to the order of an axial DICOM series, so that its format does not
    matter. `orientation` converts arrays and boxes back to the stored order, for outputs.

    Attributes
    ----------
    stored : the values in the file's order of axes, slowest first, with any rescaling applied.
    template : an image with the format, bits, channels, nodata and palette of every slice. Its samples are not read.
    stored_spacing : the distance between voxels along each stored axis, in the file's unit.
    unit_length : that unit in metres, or None if the file states none.
    affine : 4×4, from a stored index with the fastest axis first to RAS millimetres, as in NIfTI; None if unknown.
    declares_z : whether the file says that its third axis is depth or a video's time, and not merely pages.
    stored_chunk_shape : the box in which the file is decoded, or None if any window costs about its own size.
    nifti_header : nibabel's header of a NIfTI file.
    tiff_metadata : the keywords of `tifffile.imwrite` that give a ZYX stack the same flavour and spacing.
    slice_names : the file of each stored slice, for a directory of slices or a DICOM series.
    frame_rate : a video's frames per second.
    native : if it is resampled, the volume before resampling.
    version : a token that changes with the content of the files; "" unless they were hashed.
    """

    axes = ("z", "y", "x", "channel")

    stored: VolumeSamples
    template: Image
    stored_spacing: Spacing = (1, 1, 1)
    unit_length: float | None = None
    affine: np.ndarray | None = None
    declares_z: bool = True
    stored_chunk_shape: tuple[int, int, int] | None = None
    nifti_header: Any = None
    tiff_metadata: Mapping[str, Any] = frozendict()
    slice_names: tuple[str, ...] = ()
    frame_rate: float | None = None
    native: Volume | None = None
    version: str = ""
    cache: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_affine(cls, stored: VolumeSamples, template: Image, affine: np.ndarray, **fields: Any) -> Volume:
        """Return the volume whose spacing and orientation `affine` gives. Raise `BadImage` if that is singular."""
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise BadImage("its orientation or voxel size is invalid: the affine is singular")
        z, y, x = (float(f"{length:.6g}") for length in np.linalg.norm(affine[:3, 2::-1], axis=0))
        return cls(stored, template, (z, y, x), METRES_PER_MILLIMETRE, affine, **fields)

    @cached_property
    def orientation(self) -> VolumeOrientation:
        return VolumeOrientation() if self.affine is None else VolumeOrientation.from_affine(self.affine)

    @cached_property
    def samples(self) -> VolumeSamples:
        """The voxels in the order of `axes`."""
        return self.stored if self.affine is None else OrientedVolumeSamples(self.stored, self.orientation)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    @property
    def format(self) -> str:
        return self.template.format

    @property
    def spacing(self) -> Spacing:
        """The sides of a voxel along z, y and x, in any one unit."""
        return self.orientation.reorder(self.stored_spacing)

    @property
    def voxel_size(self) -> VoxelSize | None:
        if not self.unit_length:
            return None
        return VoxelSize(*(float(f"{side * self.unit_length:.9g}") for side in self.spacing))

    @property
    def chunk_shape(self) -> tuple[int, int, int] | None:
        return self.stored_chunk_shape and self.orientation.reorder(self.stored_chunk_shape)

    def read_box(self, box: VoxelBox) -> np.ndarray:
        """Return the values in `box`, with shape (z, y, x, channels). The array may be a read-only view."""
        return self.samples[box.to_slices()]

    def get_slice(self, index: int) -> Image:
        """Return the slice at `index` along z. No voxels are read."""
        return self.stack_slices(range(index, index + 1))

    def stack_slices(self, slices: range | None = None) -> Image:
        """Return `slices`, by default all, as one lazy image in which each is below the previous one."""
        size = self.voxel_size
        pixel_size = PixelSize(size.y, size.x) if size else self.template.pixel_size
        return replace(
            self.template,
            samples=SliceRows(self.samples, slices or range(self.shape[0])),
            pixel_size=pixel_size,
            tiff_geometry=build_tiff_geometry(pixel_size) if pixel_size else {},
            version=self.version,
        )

    def read_box_image(self, box: VoxelBox) -> Image:
        """Read `box`, and return it as one image in which each slice is below the previous one."""
        values = self.read_box(box)
        return replace(self.template, samples=values.reshape(-1, *values.shape[2:]))


def create_template(samples: VolumeSamples, format: str, is_rgb: bool = False) -> Image:
    """Return the `Volume.template` of `samples` that have no alpha, nodata or palette."""
    pixel = np.zeros((1, 1, samples.shape[3]), samples.dtype)
    return Image(pixel, format, 8 * samples.dtype.itemsize, has_alpha=False, is_rgb=is_rgb)


def convert_to_template(image: Image) -> Image:
    """Return the `Volume.template` of slices like `image`, without what belongs to that one slice."""
    names = ("is_rgb", "default_bands", "nodata", "palette", "colour_profile", "is_lossless", "pixel_size")
    pixel = np.zeros((1, 1, image.shape[2]), image.samples.dtype)
    return Image(pixel, image.format, image.bits, image.has_alpha, **{name: getattr(image, name) for name in names})


def describe_spacing(sides: tuple[float, ...], unit_lengths: tuple[float, ...]) -> dict[str, Any]:
    """Return `Volume.stored_spacing` and `Volume.unit_length`, from each axis's side and its unit in metres.

    A unit that is not stated is NaN. Sides without any unit still give the voxel's proportions.
    """
    if not all(0 < side < math.inf for side in sides):
        return {}
    if all(map(math.isnan, unit_lengths)):
        return {"stored_spacing": sides}
    if any(map(math.isnan, unit_lengths)):
        return {}
    spacing = tuple(side * (unit / unit_lengths[2]) for side, unit in zip(sides, unit_lengths, strict=True))
    return {"stored_spacing": spacing, "unit_length": unit_lengths[2]}


def wrap_volume_array(array: np.ndarray, voxel_size: VoxelSize | None = None) -> Volume:
    """Return the `Volume` of an `array` of shape (z, y, x) or (z, y, x, channels). No channel is alpha."""
    if array.ndim not in (3, 4) or not array.size or array.dtype.kind not in "buif":
        actual = f"{array.dtype} of shape {array.shape}"
        raise BadImage(f"a volume should be a depth × height × width (× channels) array of numbers, not {actual}")
    template = replace(convert_to_template(wrap_array(array[0, :1, :1])), has_alpha=False)
    samples = array.view(np.uint8) if array.dtype == bool else array
    return Volume(
        samples[..., None] if array.ndim == 3 else samples, template, voxel_size or (1, 1, 1), voxel_size and 1
    )
