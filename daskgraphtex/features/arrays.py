"""`describe` and `describe_windows`: from arrays of pixels to labelled arrays of features, lazily if they are lazy."""

import os
import zlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.system import CPU_COUNT
from numpy.typing import ArrayLike

from ..config.options import Channel, Device, Range, ReadOptions, parse_arguments
from ..config.settings import Spec
from ..datasets.collection import sample_indices
from ..datasets.intensity import FloatStatistics, estimate_peak
from ..descriptors.base import Descriptor, RecordedDescriptor, resolve_descriptors
from ..descriptors.gpu import MAX_GROUP_PIXELS, Workload, parse_device, select_gpu_descriptors, select_local_gpu
from ..errors import BadImage, Refused
from ..gpu.client import SESSION_KEY, GpuClient
from ..gpu.selection import list_visible_gpus
from ..images.arrays import CHANNEL_DIMS, VALIDITY_COORDINATE, count_image_axes, to_picture, transpose_image_dims
from ..images.chunk_grid import ChunkGrid
from ..images.fingerprint import compute_landmarks
from ..images.image import Picture
from ..images.volume_arrays import (
    VOLUME_DIMS,
    describe_array_volume,
    has_volume_dims,
    name_volume_dims,
    to_volume_picture,
)
from .pipeline import FeaturePipeline
from .provenance import LANDMARKS_PREFIX, PROBE_PREFIX, TEXT_DTYPE, compute_probes, encode_landmarks

PATCH_COUNT, PATCH_SIZE = 10, 256  # of the sample that gives the white level of floats
MIN_GPU_BLOCK_IMAGES = 256
EDGE_NAMES = {"z": ("front", "back"), "y": ("top", "bottom"), "x": ("left", "right")}
type Pixels = ArrayLike | xr.DataArray
type Shape = tuple[int, ...]


def describe(
    images: Pixels,
    descriptor: Spec | Descriptor = "micrograph",
    *,
    range: Range | None = None,
    channel: Channel | None = None,
    float_white: float | None = None,
    masks: Pixels | None = None,
    volumes: bool | None = None,
    device: Device = "auto",
) -> xr.DataArray:
    """Compute the features of each image in an array. The result is lazy if the images are.

    Parameters
    ----------
    images : a NumPy or Dask array of (image, y, x[, channel]), or one image. A DataArray has the dimensions `y`, `x`
        and optionally `channel` or `band`, in any order, beside any others. With a dimension `z`, it holds volumes,
        whose voxel size is the step of its coordinates.
    descriptor : a SPEC such as "micrograph:neurons=19+69", or a descriptor.
    range : the sample values of black and white, such as (0, 4095).
    channel : one channel to read as grey, or three to read as red, green and blue.
    float_white : the white level of floats. By default 1 or 255, inferred from a sample of the pixels.
    masks : the pixels to use, for each image or once for all. NaN and masked values are never used.
    volumes : whether a NumPy or Dask array is ([image,] z, y, x[, channel]).
    device : "cpu", "cuda", or "auto", which uses this machine's GPU if that saves more than its start-up time.

    Returns
    -------
    A DataArray of float32 with the other dimensions and their coordinates, and then `feature`. An image with an empty
    mask has NaN.

    Examples
    --------
    >>> images = np.random.default_rng(0).integers(0, 256, (5, 64, 64), dtype=np.uint8)
    >>> dict(describe(images, "multiscale").sizes)
    {'image': 5, 'feature': 1130}
    """
    (read_options,) = parse_arguments(locals(), ReadOptions)
    stack = ImageStack.from_array(images, masks, read_options)
    describer = _WindowDescriber(descriptor, stack, device, stack.image_shape, stack.image_shape)
    features = describer.describe_stack(stack)[..., *[0] * len(stack.image_dims), :]
    if stack.read_options.volumes:
        return describer.label_features(features, stack, {})
    if stack.is_lazy:
        meta, image_axes = np.empty((0,) * len(stack.batch_dims), TEXT_DTYPE), [-3, -2, -1]
        landmarks = da.map_blocks(_encode_block_landmarks, read_options, *stack.arrays, drop_axis=image_axes, meta=meta)
    else:
        landmarks = _encode_block_landmarks(read_options, *stack.arrays)
    landmarks_name = f"{LANDMARKS_PREFIX}{_hash_settings(read_options.to_dict())}"
    return describer.label_features(features, stack, {landmarks_name: (stack.batch_dims, landmarks)})


def describe_windows(
    image: Pixels,
    descriptor: Spec | Descriptor = "micrograph",
    *,
    size: int | tuple[int, ...] = 64,
    step: int | tuple[int, ...] | None = None,
    range: Range | None = None,
    channel: Channel | None = None,
    float_white: float | None = None,
    masks: Pixels | None = None,
    volumes: bool | None = None,
    device: Device = "auto",
) -> xr.DataArray:
    """Compute the features of a grid of windows over an image or a volume. The result is lazy if the image is.

    Each window is described as a separate image. Windows that would cross the edge are omitted.

    Parameters
    ----------
    image : an array of (y, x[, channel]), or several as `describe` takes them.
    size : the side of a window in pixels, or one for each axis, such as (8, 64, 64) for thick slices.
    step : the distance between windows, in pixels. By default `size`, so that they do not overlap.
    descriptor, range, channel, float_white, masks, volumes, device : as for `describe`.

    Returns
    -------
    A DataArray of (..., y, x, feature). `y` and `x` are the windows' centres, in the image's own coordinates if it has
    any; `top` and `left` are their first pixels, and `bottom` and `right` the first past them. A window with an empty
    mask has NaN. A volume's windows also have `z`, `front` and `back`.

    Examples
    --------
    >>> image = np.random.default_rng(0).integers(0, 256, (128, 192), dtype=np.uint8)
    >>> describe_windows(image, size=64, step=32).shape
    (3, 5, 450)
    """
    (read_options,) = parse_arguments(locals(), ReadOptions)
    stack = ImageStack.from_array(image, masks, read_options)
    shape, coordinates = stack.image_shape, dict[Hashable, Any]()
    sizes, steps = (_expand_to_axes(value, len(shape)) for value in (size, size if step is None else step))
    if not sizes or not steps or np.greater(sizes, shape).any():
        raise Refused(f"size should be from 1 to the image's shorter side, {min(shape)}, and step 1 or more.")
    for dim, side, stride in zip(stack.image_dims, sizes, steps, strict=True):
        axis, (start_name, stop_name) = stack.data_array[dim], EDGE_NAMES[dim]
        starts = np.arange(0, len(axis) - side + 1, stride)
        first, last = axis.values[starts], axis.values[starts + side - 1]
        centres = first + (last - first) / 2 if axis.dtype.kind in "iufmM" else first
        coordinates |= {dim: (dim, centres, axis.attrs), start_name: (dim, starts), stop_name: (dim, starts + side)}
    describer = _WindowDescriber(descriptor, stack, device, sizes, steps)
    return describer.label_features(describer.describe_stack(stack), stack, coordinates)


def _expand_to_axes(value: Any, axis_count: int) -> Shape:
    """Return a positive integer for each axis, from one or from as many as there are axes; () for any other `value`."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * axis_count
    is_valid = len(values) == axis_count and all(isinstance(n, int | np.integer) and n > 0 for n in values)
    return values if is_valid else ()


class ImageStack(NamedTuple):
    """A caller's images, with their dimensions in a fixed order."""

    data_array: xr.DataArray  # for the coordinates
    pixels: Any  # a NumPy or Dask array of (..., y, x, channel), or for volumes of (..., z, y, x, channel)
    mask: Any  # the same kind of array, of (..., y, x, 1), or None
    read_options: ReadOptions

    @classmethod
    def from_array(cls, images: Any, masks: Any, read_options: ReadOptions) -> ImageStack:
        """Validate `images` and `masks`, as `describe` takes them."""
        data_array, pixels = _to_data_array(name_volume_dims(images) if read_options.volumes else images)
        if read_options.volumes and not has_volume_dims(data_array):
            raise Refused(f"A volume needs the dimensions z, y and x, and these are {data_array.dims}.")
        read_options = replace(read_options, volumes=has_volume_dims(data_array) or None)
        has_channels = data_array.dims[-1] != "x"
        pixels = pixels if has_channels else pixels[..., None]
        if pixels.dtype.kind not in "buif" or not all(pixels.shape[-3:]) or np.isnan(pixels.shape).any():
            raise Refused(f"Images should be numbers of a known shape, not {pixels.dtype} of shape {data_array.shape}.")
        count, bands = pixels.shape[-1], read_options.get_bands()
        if (count > 4 and not bands) or (count > 1 and max(bands, default=0) >= count):
            raise Refused(f"The images have {count} channels. Pick one or three with channel=, from 0 to {count - 1}.")
        masks = data_array.coords.get(VALIDITY_COORDINATE) if masks is None else masks
        if masks is None:
            return cls(data_array, pixels, None, read_options)
        plane = data_array.isel({data_array.dims[-1]: 0}, drop=True) if has_channels else data_array
        try:
            if isinstance(masks, xr.DataArray):
                masks = masks.variable.set_dims(dict(plane.sizes)).transpose(*plane.dims).data
            masks = masks if dask.is_dask_collection(masks) else np.asarray(masks)
            mask = np.broadcast_to(masks[..., None], (*plane.shape, 1))
        except ValueError:
            raise Refused(f"The masks' shape, {np.shape(masks)}, does not fit the images', {plane.shape}.") from None
        if dask.is_dask_collection(mask) or dask.is_dask_collection(pixels):
            pixels = da.asarray(pixels)
            mask = da.broadcast_to(da.asarray(masks)[..., None], mask.shape).rechunk((*pixels.chunks[:-1], (1,)))
        return cls(data_array, pixels, mask, read_options)

    @property
    def is_lazy(self) -> bool:
        return bool(dask.is_dask_collection(self.pixels))

    @property
    def arrays(self) -> list[Any]:
        """`pixels`, and `mask` if there is one."""
        return [self.pixels] if self.mask is None else [self.pixels, self.mask]

    @property
    def image_dims(self) -> tuple[str, ...]:
        return VOLUME_DIMS if self.read_options.volumes else VOLUME_DIMS[1:]

    @property
    def image_shape(self) -> Shape:
        return tuple(self.pixels.shape[len(self.batch_dims) : -1])

    @property
    def batch_dims(self) -> tuple[Any, ...]:
        """The dimensions along which there are several images."""
        return self.data_array.dims[: self.pixels.ndim - len(self.image_dims) - 1]

    def estimate_float_white(self) -> Any:
        """Infer the white level of floats. The result is delayed if the array is lazy."""
        return self.apply_to_patches(_infer_white_level)

    def apply_to_patches(self, function: Callable[..., object]) -> Any:
        """Call `function` with 2-D patches from all over the array. The result is delayed if the array is lazy."""
        *batch_shape, height, width, _ = self.pixels.shape
        indices = np.unravel_index(sample_indices(prod(batch_shape), PATCH_COUNT), batch_shape) if batch_shape else ()
        tops, lefts = (np.linspace(0, max(side - PATCH_SIZE, 0), PATCH_COUNT).astype(int) for side in (height, width))
        patches = [
            self.pixels[*(axis[i % len(axis)] for axis in indices), top : top + PATCH_SIZE, left : left + PATCH_SIZE]
            for i, (top, left) in enumerate(zip(tops, np.roll(lefts, PATCH_COUNT // 3), strict=True))
        ]
        return dask.delayed(function, pure=True)(*patches) if self.is_lazy else function(*patches)


def _decide_volume_levels(options: ReadOptions, format: str, *patches: np.ndarray) -> ReadOptions:
    return to_volume_picture(np.ma.stack(patches), replace(options, volumes=True), format=format).level_options


def _decide_image_levels(options: ReadOptions, *patches: np.ndarray) -> ReadOptions:
    return replace(options, float_white=_infer_white_level(*patches))


def _infer_white_level(*patches: np.ndarray) -> float | None:
    peaks = [estimate_peak(np.ma.filled(patch, 0)) for patch in patches]
    return FloatStatistics.from_peaks(set(), peaks).infer_white_level(needs_brightness=True)


def _to_data_array(images: Any) -> tuple[xr.DataArray, Any]:
    """Return `images` as a DataArray, and their data apart, since xarray would convert a masked array to floats."""
    if isinstance(images, xr.DataArray):
        if not {"y", "x"} <= {*images.dims} or {*CHANNEL_DIMS} <= {*images.dims}:
            raise Refused(
                f"The dimensions {images.dims} should include y and x, and for colour one of channel and band. "
                "Use rename to name them so."
            )
        return (transposed := transpose_image_dims(images)), transposed.data
    if isinstance(images, xr.Dataset | str | os.PathLike):
        raise Refused("Give an array of pixels: one variable of a Dataset, or for files, use extract.")
    try:
        array = images if dask.is_dask_collection(images) else np.asanyarray(images)
    except ValueError:
        raise Refused("These images differ in shape. Pass the list to a descriptor's transform.") from None
    if not 2 <= array.ndim <= 4:
        raise Refused(f"An array of images is (image, y, x[, channel]), not {array.shape}. For more, use a DataArray.")
    dims = ("image", "y", "x", "channel")[: 1 + count_image_axes(array)][-array.ndim :]
    return xr.DataArray(array if dask.is_dask_collection(array) else np.ma.getdata(array), dims=dims), array


class _WindowDescriber:
    """Describes the windows of one `ImageStack`, block by block. A whole image is a single window of its own shape."""

    def __init__(self, spec: Spec | Descriptor, stack: ImageStack, device: Device, shape: Shape, steps: Shape) -> None:
        if isinstance(spec, list | tuple):
            raise Refused("Give one descriptor. To join several, put their arrays in a Dataset.")
        ((self.name, descriptor),) = resolve_descriptors([spec]).items()
        self.read_options, self.window_shape, self.steps = stack.read_options, shape, steps
        self.volume_properties = describe_array_volume(stack.data_array) if self.read_options.volumes else {}
        window_count = prod(map(len, self.list_keys(stack.pixels.shape)))
        workload, requested_device = Workload(descriptor, prod(shape), window_count), parse_device(device)
        if self.read_options.volumes:
            descriptor.check_volume_form()
            gpus = None
        elif stack.is_lazy:  # the workers share one GPU server, and may have a GPU where this process has none
            uses_gpu = select_gpu_descriptors([workload], requested_device, CPU_COUNT)
            gpus = GpuClient(SESSION_KEY) if uses_gpu and (requested_device == "cuda" or list_visible_gpus()) else None
        else:
            gpus = select_local_gpu(workload, requested_device)
        self.recorded = RecordedDescriptor.from_descriptor(descriptor, self.read_options)._replace(gpus=gpus)

    def __dask_tokenize__(self) -> str:
        return repr(
            (
                self.recorded.record,
                self.read_options.to_dict(),
                self.window_shape,
                self.steps,
                self.volume_properties,
                bool(self.recorded.gpus),
            )
        )

    def list_keys(self, shape: Shape) -> list[Sequence[int | slice]]:
        """Return, for each axis of `shape` but the channels, the indices of its images or the slices of its windows."""
        batch_axis_count = len(shape) - len(self.steps) - 1
        windows = (
            [slice(start, start + size) for start in range(0, side - size + 1, step)]
            for side, size, step in zip(shape[batch_axis_count:-1], self.window_shape, self.steps, strict=True)
        )
        return [*map(range, shape[:batch_axis_count]), *windows]

    def decide_levels(self, stack: ImageStack) -> Any:
        """Return the read options that put all blocks on one scale. They are delayed if that needs lazy pixels."""
        options, pixels = self.read_options, stack.pixels
        if options.range or not pixels.size:
            return options
        if options.volumes:
            if self.window_shape == stack.image_shape:  # each volume has its own scale, as in `extract`
                return options
            return stack.apply_to_patches(partial(_decide_volume_levels, options, self.volume_properties["format"]))
        needs_white = self.recorded.descriptor.needs_brightness and pixels.dtype.kind == "f" and not options.float_white
        return stack.apply_to_patches(partial(_decide_image_levels, options)) if needs_white else options

    def to_picture(self, pixels: np.ndarray, options: ReadOptions, mask: np.ndarray | None) -> Picture:
        if options.volumes:
            return to_volume_picture(pixels, options, mask, **self.volume_properties)
        return to_picture(pixels, options, mask)

    def describe_stack(self, stack: ImageStack) -> Any:
        """Return the features of every window, as an array of (..., y, x, feature) that is lazy if `stack` is."""
        read_options, pixels = self.decide_levels(stack), stack.pixels
        if not stack.is_lazy:
            return _describe_block(*stack.arrays, describer=self, read_options=read_options)
        if self.recorded.gpus and stack.batch_dims:  # the CPU verifies one row of each block, so merge small blocks
            image_count = min(MIN_GPU_BLOCK_IMAGES, MAX_GROUP_PIXELS // prod(pixels.chunksize[1:-1]))
            pixels = pixels.rechunk({0: max(image_count, pixels.chunksize[0])})
        # Each chunk starts at a window, and takes from the next chunk the pixels that its last windows need.
        pixel_chunks, window_chunks, depths = {0: pixels.chunks[0]}, [], dict[int, Any]()
        for axis, (size, step) in enumerate(zip(self.window_shape, self.steps, strict=True), len(stack.batch_dims)):
            grid = ChunkGrid(max(*pixels.chunks[axis], size), halo=size, alignment=step)
            *full_chunks, last_chunk = pixel_chunks[axis] = grid.compute_dask_chunks(pixels.shape[axis])
            window_chunks.append((*(chunk // step for chunk in full_chunks), (last_chunk - size) // step + 1))
            depths[axis] = (0, size - step) if size > step else 0
        return da.map_overlap(
            _describe_block,
            *(array.rechunk(pixel_chunks | {pixels.ndim - 1: -1}) for array in stack.arrays),
            depth=depths,
            boundary="none",
            trim=False,
            align_arrays=False,
            allow_rechunk=False,
            chunks=(*pixels.chunks[: len(stack.batch_dims)], *window_chunks, (self.recorded.feature_count,)),
            meta=np.empty((0,) * pixels.ndim, np.float32),
            describer=self,
            read_options=read_options,
        )

    def label_features(self, features: Any, stack: ImageStack, extra_coordinates: dict[Hashable, Any]) -> xr.DataArray:
        """Wrap `features` in a DataArray, with the coordinates of the images, of the features and of provenance."""
        descriptor, record = self.recorded.descriptor, self.recorded.record
        dims, names = (*stack.batch_dims, *stack.image_dims)[: features.ndim - 1], descriptor.feature_names()
        is_grey = stack.pixels.shape[-1] < 3 or len(self.read_options.get_bands()) == 1
        image_attributes = {"grey": int(is_grey), "float_white": self.read_options.float_white or 0}
        batch_dims, image_coordinates = {*stack.batch_dims}, stack.data_array.coords
        blocks, summary_blocks = np.array(descriptor.feature_blocks(), object), [*descriptor.summary_blocks]
        coordinates = {
            **{key: axis.variable for key, axis in image_coordinates.items() if {*axis.dims} <= batch_dims},
            **extra_coordinates,
            "feature": ("feature", np.array(names, object), image_attributes),
            "block": ("feature", blocks, {"summary_blocks": summary_blocks}),
            f"{PROBE_PREFIX}{_hash_settings(record)}": (dims, compute_probes(features, names)),
        }
        return xr.DataArray(features, coordinates, (*dims, "feature"), self.name, record)


def _describe_block(
    pixels: np.ndarray, mask: np.ndarray | None = None, *, describer: _WindowDescriber, read_options: ReadOptions
) -> np.ndarray:
    """Return the features of each window in `pixels`, which is (..., y, x, channel)."""
    axes = describer.list_keys(pixels.shape)
    shape, feature_count = tuple(map(len, axes)), describer.recorded.feature_count
    pictures = (
        describer.to_picture(pixels[key], read_options, None if mask is None else mask[key]) for key in product(*axes)
    )
    vectors = FeaturePipeline({describer.name: describer.recorded}, read_options).iter_features(pictures)
    try:
        return np.fromiter(vectors, (np.float32, (feature_count,)), prod(shape)).reshape(*shape, feature_count)
    except BadImage as error:
        raise BadImage(f"Cannot describe an image: {str(error).replace('--range LOW:HIGH', 'range=')}.") from None


def _encode_block_landmarks(options: ReadOptions, pixels: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Return the encoded landmarks of each image in `pixels`, which is (..., y, x, channel)."""
    texts = np.full(pixels.shape[:-3], "", TEXT_DTYPE)
    for index in np.ndindex(texts.shape):
        with suppress(BadImage):  # the descriptor reports it
            picture = to_picture(pixels[index], options, None if mask is None else mask[index])
            texts[index] = encode_landmarks(compute_landmarks(picture))
    return texts


def _hash_settings(settings: dict[str, Any]) -> str:
    return f"{zlib.crc32(repr(settings).encode()):08x}"
