"""`DensePredictor`, and chunked inference with one for pictures and for NumPy or Dask arrays."""

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import PIL.Image
lazy import dask.array as da  # the commands need neither Dask arrays nor xarray
lazy import xarray as xr

from ..config.options import ReadOptions
from ..errors import EmptyMaskError, Refused
from ..images.arrays import VALIDITY_COORDINATE, get_array_pixel_size, to_picture
from ..images.chunk_grid import ChunkGrid, ImageChunk, PixelBox
from ..images.image import Picture, Strip, concatenate_strips
from ..images.source import ImageSource, open_picture
from ..images.transforms import crop_centre
from ..io.storage import resolve_location
from ..kernels.grids import upsample_classes
from .glass import mask_glass
lazy from ..descriptors.base import Descriptor
lazy from ..execution.session import ClusterSession
lazy from ..features.arrays import ImageStack

# A class index from 1, and its probability in percent.
CLASS_LAYERS: np.dtype[np.void] = np.dtype([("classes", np.uint8), ("confidence", np.uint8)])
MAX_CHECKED_SIZE = 4096
IN_PROCESS_CHUNK_SIZE = 2048  # a predictor's own chunk size suits small workers


class DensePredictor(Protocol):
    """Predicts values for every pixel from its neighbourhood alone, so that chunks join without seams."""

    @property
    def layer_dtype(self) -> np.dtype[np.void]:
        """A structured dtype with one field for each output layer, such as CLASS_LAYERS."""

    @property
    def chunk_grid(self) -> ChunkGrid:
        """The halo and alignment that keep the result independent of chunking, and a chunk size for one task.

        The halo is a multiple of the alignment, and the chunk size a multiple of `raster_output.TILE_SIZE`.
        """

    @property
    def descriptors(self) -> Sequence[Descriptor]:
        """The descriptors whose memory and extras the workers need."""

    def estimate_seconds(self, pixel_count: int) -> float:
        """Return the approximate CPU time for `pixel_count` pixels."""

    def assign_devices(self, session: ClusterSession, pixel_count: int, in_process: bool) -> Self:
        """Return a predictor that uses a GPU of `session`, if `pixel_count` pixels justify one."""

    def bind_image(self, picture: Picture) -> Self:
        """Return the predictor for the chunks of `picture`, of which it reads a bounded part at most.

        Raise `IncompatibleImageError` if `picture` differs from the training images in colour or scale.
        """

    def predict(self, strip: Strip, origin: tuple[int, int]) -> np.ndarray:
        """Return (y, x) of `layer_dtype` for an image, or a chunk with its halo. Masked pixels are 0 in all layers.

        `origin` is the (y, x) of `strip` in its image.
        """


def classify_pixels(probabilities: np.ndarray, planes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Upsample (class, row, column) `probabilities` along the edges in `planes`, and return CLASS_LAYERS.

    `planes` is padded to whole cells, and the result is cropped to the height and width in `shape`.
    """
    classes, confidence = np.empty((2, *planes.shape[1:]), np.uint8)
    top_classes = probabilities.argmax(axis=0).astype(np.uint8)
    upsample_classes(probabilities, top_classes, planes, planes.shape[1] // len(top_classes), classes, confidence)
    layers = np.empty(classes.shape, CLASS_LAYERS)
    layers["classes"], layers["confidence"] = classes, confidence
    return layers[: shape[0], : shape[1]]


def check_picture(check_input: Callable[[Picture], object], picture: Picture) -> None:
    """Call `check_input` on `picture`, or on the centre of a large one, unless that is entirely masked."""
    with suppress(EmptyMaskError):
        check_input(crop_centre(picture, MAX_CHECKED_SIZE, MAX_CHECKED_SIZE))


def read_box(picture: Picture, box: PixelBox) -> Strip:
    """Read `box`, in the coordinates of `picture`'s file. Pixels that a crop or a data bar excludes are masked."""
    visible_box = box.intersect(PixelBox(picture.rows, picture.columns))
    if not visible_box.pixel_count:
        return Strip(np.zeros((*box.shape, 1), np.uint8), np.zeros(box.shape, bool))
    strip = concatenate_strips(list(picture.read_window(*visible_box.to_slices())))
    if visible_box == box:
        return strip
    pixels, mask = np.zeros((*box.shape, strip.pixels.shape[2]), strip.pixels.dtype), np.zeros(box.shape, bool)
    index = visible_box.to_slices(box.origin)
    pixels[index], mask[index] = strip.pixels, True if strip.inside is None else strip.inside
    return Strip(pixels, mask)


def predict_chunk(predictor: DensePredictor, strip: Strip, origin: tuple[int, int]) -> np.ndarray:
    """Return `predictor.predict`'s result, without computing anything if `strip` is entirely masked."""
    if strip.inside is not None and not strip.inside.any():
        return np.zeros(strip.inside.shape, predictor.layer_dtype)
    return predictor.predict(strip, origin)


def predict_core(predictor: DensePredictor, strip: Strip, chunk: ImageChunk) -> np.ndarray:
    """Return the layers of the core of `chunk`, from the `strip` of its padded box. A masked core costs nothing."""
    if strip.inside is not None and not chunk.trim_halo(strip.inside).any():
        return np.zeros(chunk.core.shape, predictor.layer_dtype)
    return chunk.trim_halo(predictor.predict(strip, chunk.padded.origin))


def predict_image(predictor: DensePredictor, image: Any, read_options: ReadOptions, masks: Any) -> xr.Dataset:
    """Return a variable for each layer of a file, a Pillow image, or an array as `describe` takes it, lazy or not."""
    is_file, dims, coordinates = isinstance(image, str | os.PathLike), list[Hashable](["y", "x"]), {}
    if masks is not None and isinstance(masks, str | os.PathLike) != is_file:
        raise Refused("masks must be a file if image is a file, and an array if image is an array.")
    pixel_size = get_array_pixel_size(image)
    if is_file:
        source = ImageSource(resolve_location(image), resolve_location(masks) if masks else "")
        with open_picture(source, read_options) as picture:
            layers = _predict_picture(predictor, mask_glass(picture))
            pixel_size = picture.image.pixel_size if picture.image else None
    elif isinstance(image, PIL.Image.Image):
        layers = _predict_picture(predictor, to_picture(image, read_options, masks))
    else:
        masks = getattr(image, "coords", {}).get(VALIDITY_COORDINATE) if masks is None else masks
        stack = ImageStack.from_array(image, masks, read_options)
        layers = _predict_stack(predictor, stack, read_options)
        dims = list(stack.data_array.dims[: layers.ndim])  # any z is one more dimension of separate images
        coordinates = {name: axis.variable for name, axis in stack.data_array.coords.items() if {*axis.dims} <= {*dims}}
    # The attribute of a DataArray goes with the step of its coordinates, which slicing may have changed since.
    attributes = {"pixel_size": tuple(pixel_size if is_file else image.attrs["pixel_size"])} if pixel_size else {}
    names = predictor.layer_dtype.names or ()
    return xr.Dataset({name: (dims, layers[name].copy(), attributes) for name in names}, coordinates)


def _predict_picture(predictor: DensePredictor, picture: Picture) -> np.ndarray:
    predictor = predictor.bind_image(picture)
    layers = np.empty(picture.image_shape, predictor.layer_dtype)
    for chunk in replace(predictor.chunk_grid, chunk_size=IN_PROCESS_CHUNK_SIZE).split_image(picture.image_shape):
        layers[chunk.core.to_slices()] = predict_core(predictor, read_box(picture, chunk.padded), chunk)
    return layers


def _predict_stack(predictor: DensePredictor, stack: ImageStack, read_options: ReadOptions) -> Any:
    """Return the layers of each image in `stack`, as a NumPy or Dask array of (..., y, x)."""
    needs_white = stack.pixels.dtype.kind == "f" and not read_options.range and not read_options.float_white
    float_white = stack.estimate_float_white() if needs_white else read_options.float_white
    predict_block = partial(_predict_block, predictor=predictor, read_options=read_options)
    if not stack.is_lazy:
        return predict_block(*stack.arrays, float_white=float_white)
    if any(read_options.crop or ()):
        raise Refused("The model's crop cannot apply to a lazy array. Slice the array, and pass crop=(0, 0, 0, 0).")
    *image_axes, channel_axis = range(stack.pixels.ndim)[-3:]
    chunks = {axis: _align_chunks(stack.pixels.chunks[axis], predictor.chunk_grid) for axis in image_axes}
    halo = predictor.chunk_grid.halo
    starts = [np.maximum(np.cumsum((0, *sizes[:-1])) - halo, 0).tolist() for sizes in chunks.values()]
    return da.map_overlap(
        partial(predict_block, chunk_starts=starts),
        *(array.rechunk(chunks | {channel_axis: -1}) for array in stack.arrays),
        depth={axis: halo * (len(sizes) > 1) for axis, sizes in chunks.items()},
        boundary="none",
        align_arrays=False,
        allow_rechunk=False,
        drop_axis=channel_axis,
        meta=np.empty((0,) * channel_axis, predictor.layer_dtype),
        float_white=float_white,  # which may be lazy
    )


def _align_chunks(chunks: tuple[int, ...], grid: ChunkGrid) -> tuple[int, ...]:
    """Return aligned sizes near `chunks`, which are neither dominated by their halos nor larger than `grid`'s."""
    chunk_size = min(max(*chunks, 2 * grid.halo), max(grid.chunk_size, grid.halo))
    return replace(grid, chunk_size=chunk_size).compute_dask_chunks(sum(chunks))


def _predict_block(
    *arrays: np.ndarray,
    predictor: DensePredictor,
    read_options: ReadOptions,
    float_white: float | None,
    chunk_starts: Sequence[list[int]] = (),
    block_id: tuple[int, ...] = (),
) -> np.ndarray:
    """Return the layers of `arrays`: pixels of (..., y, x, channel), and perhaps their mask.

    Complete images are checked and split into chunks. Neither is needed for a chunk of a Dask array, which has its
    `block_id` from Dask. `chunk_starts` are then the first row of each row of chunks, and likewise for columns.
    """
    (pixels, *masks), read_options = arrays, replace(read_options, float_white=float_white)
    layers = np.zeros(pixels.shape[:-1], predictor.layer_dtype)
    for index in np.ndindex(pixels.shape[:-3]):
        if pixels.shape[-1] in (2, 4) and read_options.channel is None and not pixels[index][..., -1].any():
            continue  # entirely transparent
        picture = to_picture(pixels[index], read_options, masks[0][index] if masks else None)
        if chunk_starts:
            origin = chunk_starts[0][block_id[-2]], chunk_starts[1][block_id[-1]]
            layers[index] = predict_chunk(predictor, read_box(picture, PixelBox(picture.rows, picture.columns)), origin)
        else:
            layers[index] = _predict_picture(predictor, picture)
    return layers
