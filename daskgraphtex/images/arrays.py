"""Images in memory: NumPy arrays, DataArrays and Pillow images."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

from ..config.options import ReadOptions
from ..errors import BadImage, IncompatibleImageError, Refused
from .geometry import PixelSize
from .image import Image, Picture, wrap_array
from .masks import Mask
from .resampling import apply_scale, resample_labels
from .volume_arrays import MAX_CHANNELS, VOLUME_DIMS, describe_array_volume, has_volume_dims, to_volume_picture

CHANNEL_DIMS = ("channel", "band")
VALIDITY_COORDINATE = "is_valid"  # of a DataArray from `open_image`


def to_picture(image: Any, read_options: ReadOptions | None = None, mask: np.ndarray | None = None) -> Picture:
    """Return the picture of an array or a Pillow image. An array's masked elements and zeros of `mask` are outside.

    It is resampled to `read_options.resolution` if it has a pixel size: from `open_image`, or in `read_options`.
    """
    read_options = read_options or ReadOptions()
    if isinstance(image, Picture):
        return image
    if read_options.volumes or has_volume_dims(image):
        voxels = np.asanyarray(transpose_image_dims(image))
        return to_volume_picture(voxels, read_options, mask, **describe_array_volume(image))
    if isinstance(image, PIL.Image.Image):
        oriented = PIL.ImageOps.exif_transpose(image)
        if oriented.mode in ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa"):
            oriented = oriented.convert("RGBA" if oriented.has_transparency_data else "RGB")
        return Picture.from_image(_scale_array(wrap_array(np.asarray(oriented)), read_options), read_options)
    if np.ma.isMaskedArray(image):
        unmasked = np.asarray(~np.atleast_3d(np.ma.getmaskarray(image)).any(axis=2))
        mask = unmasked if mask is None else unmasked & (mask > 0)
    if mask is None and VALIDITY_COORDINATE in getattr(image, "coords", ()):
        mask = transpose_image_dims(image.coords[VALIDITY_COORDINATE]).values
    wrapped = _wrap_untagged_array(np.asarray(transpose_image_dims(image)), read_options)
    if wrapped_mask := None if mask is None else Mask(wrap_array(np.asarray(mask) > 0)):
        wrapped_mask.check_size(wrapped.shape[0], wrapped.shape[1], 0)
    wrapped = _scale_array(replace(wrapped, pixel_size=get_array_pixel_size(image)), read_options)
    if wrapped_mask and wrapped.native:
        wrapped_mask = Mask(resample_labels(wrapped_mask.image, wrapped.header))
    return Picture.from_image(wrapped, replace(read_options, mask_value=None), wrapped_mask)


def _scale_array(image: Image, read_options: ReadOptions) -> Image:
    """Return `apply_scale`. An array of no known pixel size is taken to have the resolution already."""
    return apply_scale(image, read_options) if image.pixel_size or read_options.pixel_size else image


def _wrap_untagged_array(array: np.ndarray, read_options: ReadOptions) -> Image:
    """Wrap `array`. No metadata identifies a second or fourth channel, so it counts as alpha only if it is binary."""
    image = wrap_array(array)
    if not image.has_alpha or read_options.channel is not None:
        return replace(image, has_alpha=False)
    alpha = array[..., -1]
    if (opaque := alpha.max()) not in (1, 255, 65535) or not ((alpha == 0) | (alpha == opaque)).all():
        raise BadImage(
            f"it has {array.shape[2]} bands, and band {array.shape[2] - 1} is not a binary alpha channel. "
            "Pick one band with channel=, pass the first three, or give opacity as a mask"
        )
    return image


def get_array_pixel_size(image: Any) -> PixelSize | None:
    """Return the pixel size of a DataArray from `open_image`, also after slicing or coarsening; otherwise None."""
    sizes = getattr(image, "attrs", {}).get("pixel_size")
    if not isinstance(sizes, tuple | list | np.ndarray) or len(sizes) != 2:
        return None
    lengths = []
    for dim, size in zip("yx", sizes, strict=True):
        coordinate = image.coords.get(dim)
        has_step = coordinate is not None and coordinate.size > 1 and "step" in coordinate.attrs
        step_count = abs(float(coordinate[1] - coordinate[0]) / coordinate.attrs["step"]) if has_step else 1
        lengths.append(size * round(step_count, 4))
    return PixelSize.from_lengths(*lengths)


def transpose_image_dims(images: Any) -> Any:
    """Move the dimensions `z`, `y`, `x` and channels of a DataArray to the end. Return other `images` unchanged."""
    if not {"y", "x"} <= set(dims := getattr(images, "dims", ())):
        return images
    return images.transpose(..., *(dim for dim in (*VOLUME_DIMS, *CHANNEL_DIMS) if dim in dims))


def count_image_axes(images: Any) -> int:
    """Return how many trailing axes of the array `images` form one image: 2, or 3 with channels."""
    if {"y", "x"} <= set(dims := getattr(images, "dims", ())):
        return 2 + any(dim in dims for dim in CHANNEL_DIMS)
    return 3 if images.ndim > 3 or (images.ndim == 3 and images.shape[2] <= MAX_CHANNELS) else 2


def split_images(images: Any) -> Iterable[Any]:
    """Return the single images in `images`: one image or path, a stack, an iterable, or a table of one column."""
    if isinstance(images, str | os.PathLike | PIL.Image.Image | Picture):
        return [images]
    if hasattr(images, "columns") or getattr(getattr(images, "dtype", None), "kind", "f") in "OUT":
        cells = np.asarray(images, object)
        if cells.ndim > 1 and cells.shape[1:] != (1,):
            raise Refused(f"A table of images should have one column, not {cells.shape[1]}. Select that of the paths.")
        return list(cells.ravel())
    if not hasattr(images, "ndim"):
        return images
    transposed = transpose_image_dims(images)
    if has_volume_dims(transposed):
        return [transposed[index] for index in np.ndindex(transposed.shape[: transposed.dims.index("z")])]
    array = transposed.values if hasattr(transposed, "dims") else np.asanyarray(transposed)
    return array.reshape(-1, *array.shape[-count_image_axes(transposed) :])


@dataclass
class InMemorySource(AbstractContextManager["InMemorySource", None]):
    """An image in memory, with the interface of `SourceFiles`."""

    image: Any
    hash: str = ""

    def read_picture(self, read_options: ReadOptions, regions: bool = False) -> Picture:
        if has_volume_dims(self.image) and not read_options.volumes:
            raise IncompatibleImageError("it has a dimension z, and the model is for 2-D images; select or rename z")
        return to_picture(self.image, read_options)

    def __exit__(self, *error: object) -> None: ...
