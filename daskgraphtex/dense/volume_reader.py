"""Opening a volume, which is a file or an array, together with its annotation or truth."""

import os
import posixpath
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, cast

import numpy as np

from ..config.options import ReadOptions
from ..errors import BadImage, Refused
from ..images.arrays import CHANNEL_DIMS, VALIDITY_COORDINATE, split_images
from ..images.formats import FILE_EXTENSIONS
from ..images.image import Image, wrap_array
from ..images.source import ImageSource, open_image, open_picture
from ..images.volume import Volume, wrap_volume_array
from ..images.volume_arrays import describe_array_volume, has_volume_dims, name_volume_dims
from ..images.volume_formats import list_volume_directory, may_be_scan
from ..images.volume_geometry import VolumeOrientation
from ..images.volume_picture import VolumePicture
from ..images.volume_resampling import apply_volume_scale
from ..images.volume_samples import VolumeWindow
from ..images.volume_source import is_declared_volume, open_volume
from ..io.storage import resolve_location
from .annotations import Annotation, AnnotationSource, has_planes, open_annotation
from .volume_slices import SlicedVolume
lazy from ..datasets.collection import Collection, iter_sources  # workers need no pandas


def resolve_model_options(options: ReadOptions, slice_spacing: float | None, image: Any = None) -> ReadOptions:
    """Return `options` with `volumes` if a model with `slice_spacing` reads any `image` as a volume.

    A model of volumes always does. A 2-D model does so unasked only for scans and videos; it takes the slices of a
    TIFF, an OME-Zarr or an array as separate images.
    """
    if slice_spacing and options.page is not None:
        raise Refused("This model compares each slice of a volume with its neighbours, so it takes no --page.")
    if slice_spacing:
        return replace(options, volumes=True)
    is_scan = isinstance(image, str | os.PathLike) and may_be_scan(os.fspath(image))
    return infer_volumes([image], options) if is_scan else options


def discover_model_inputs(
    discover: Callable[[ReadOptions], Collection], options: ReadOptions, slice_spacing: float | None
) -> tuple[Collection, ReadOptions]:
    """Return the collection that `discover` lists for a model, and its options, as in `resolve_model_options`."""
    collection = discover(options := resolve_model_options(options, slice_spacing))
    scans = [source.file for source, _ in iter_sources(collection.root, collection.rows) if may_be_scan(source.file)]
    if options.volumes or not scans or 2 * len(scans) < len(collection.rows):
        return collection, options
    options = infer_volumes(scans[:1], options)
    return discover(options) if options.volumes else collection, options


def infer_volumes(images: Sequence[Any], options: ReadOptions) -> ReadOptions:
    """Return `options` with `volumes` if they select no page, and all `images`, files or arrays, declare a z axis."""

    def has_z_axis(image: Any) -> bool:
        is_file = isinstance(image, str | os.PathLike)
        return is_declared_volume(ImageSource(resolve_location(image))) if is_file else has_volume_dims(image)

    return replace(options, volumes=True) if options.page is None and all(map(has_z_axis, images)) else options


def list_inputs(images: Any, options: ReadOptions) -> list[Any]:
    """Return the items of `split_images`. With `options.volumes`, the last axes of an array are one volume."""
    return list(split_images(name_volume_dims(images) if options.volumes else images))


def split_volume_array(array: Any, masks: Any = None) -> list[Any]:
    """Return the voxels of `array` as (z, y, x, channel), and a mask of one channel if it has or is given one."""
    masks = getattr(array, "coords", {}).get(VALIDITY_COORDINATE) if masks is None else masks
    voxels = _get_voxels(array)
    all_masks = [] if masks is None else [_get_voxels(masks) > 0]
    if np.ma.isMaskedArray(array):
        all_masks.append(~np.ma.getmaskarray(array).reshape(voxels.shape).any(axis=3, keepdims=True))
    return [voxels, reduce(np.logical_and, all_masks)] if all_masks else [voxels]


def _get_voxels(array: Any) -> Any:
    if hasattr(array, "dims"):
        array = array.transpose(..., "z", "y", "x", *CHANNEL_DIMS, missing_dims="ignore").data
    array = array if hasattr(array, "dask") else np.asarray(array)
    if array.ndim not in (3, 4) or not array.size:
        raise BadImage(f"a volume should have the shape (z, y, x) or (z, y, x, channel), not {array.shape}")
    return array[..., None] if array.ndim == 3 else array


class _ArraySamples:
    """The `VolumeSamples` of an `array` that may be lazy."""

    def __init__(self, array: Any, dtype: np.dtype[Any]) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype

    def __getitem__(self, window: VolumeWindow) -> np.ndarray:
        return np.asarray(self.array[window], self.dtype)


def _wrap_voxels(voxels: Any, format: str = "", **spacing: Any) -> Volume:
    volume = wrap_volume_array(np.zeros((1, 1, 1, voxels.shape[3]), voxels.dtype))
    samples, template = _ArraySamples(voxels, volume.stored.dtype), replace(volume.template, format=format)
    return replace(volume, stored=samples, template=template, **spacing)


class VolumeReader:
    """The `slices` of `image`, an `ImageSource` or an array, and any `annotation`, which error messages call `noun`.

    The files stay open until this object is released, since opening one can mean decoding all of it.
    """

    def __init__(
        self, image: Any, options: ReadOptions, annotation: Any = None, noun: str = "annotation", masks: Any = None
    ) -> None:
        self.files, self.annotation, self.noun = ExitStack(), annotation, noun
        self.close = weakref.finalize(self, self.files.close)
        options = replace(options, volumes=True, resolution=None)  # a predictor resamples each slice
        if isinstance(image, ImageSource):
            picture = cast(VolumePicture, self.files.enter_context(open_picture(image, options)))
        else:
            voxels, *mask = split_volume_array(image, masks)
            volume = apply_volume_scale(_wrap_voxels(voxels, **describe_array_volume(image)), options)
            picture = VolumePicture.from_volume(volume, replace(options, mask_value=None), *map(_wrap_voxels, mask))
        self.slices, self.slice_names = SlicedVolume(picture), picture.volume.slice_names
        self.header = self.slices.header

    def open_labels(self, location: str, noun: str) -> Volume:
        """Open the raw volume at `location`, which has the voxels of this one, in the order of the slices."""
        try:
            labels = self.files.enter_context(open_volume(location, raw=True))
        except (BadImage, OSError) as error:
            raise BadImage(f"the {noun} is unreadable: {getattr(error, 'strerror', None) or error}") from None
        return self.header.align_labels(labels, noun)

    @contextmanager
    def open_annotation(self, index: int) -> Iterator[Annotation]:
        """Yield the annotation of the slice at `index`."""
        source = self.annotation if isinstance(self.annotation, AnnotationSource) else AnnotationSource()
        with ExitStack() as files:
            if source.has_polygons:
                yield files.enter_context(self._open_polygons(source, index))
            elif self._slice_files is None:
                yield Annotation.from_images([labels.get_slice(index) for labels in self._labels], source, self.noun)
            else:
                yield Annotation.from_images([self._open_slice_file(index, files)], source, self.noun)

    def _open_polygons(self, source: AnnotationSource, index: int) -> AbstractContextManager[Annotation]:
        if not has_planes(source):
            raise BadImage(f"the polygons of its {self.noun} state no slice; select the annotated slice with --page")
        if self.header.orientation != VolumeOrientation():
            raise BadImage(f"it is not mapped in its stored slices, so its {self.noun} should be a label volume")
        return open_annotation(source, index, self.noun, self.header.slice_header)

    @cached_property
    def _labels(self) -> list[Volume]:
        if isinstance(self.annotation, AnnotationSource):
            return [self.open_labels(location, self.noun) for location in self.annotation.rasters]
        labels = self.annotation
        labels = np.ma.filled(labels.astype(np.float32), np.nan) if np.ma.isMaskedArray(labels) else labels
        return [self.header.align_labels(_wrap_voxels(_get_voxels(labels)), self.noun)]

    @cached_property
    def _slice_files(self) -> dict[int, str] | None:
        """The label image of each slice, if a directory has them for only some files of a directory of slices."""
        if not isinstance(self.annotation, AnnotationSource) or self.header.orientation != VolumeOrientation():
            return None
        listing = list_volume_directory(directory := self.annotation.rasters[0])
        names = [name for name in (listing.sizes if listing else ()) if name.lower().endswith(tuple(FILE_EXTENSIONS))]
        if not 0 < len(names) < len(self.slice_names):
            return None
        indices = {_parse_numbers(name): index for index, name in enumerate(self.slice_names)}
        for name in (name for name in names if _parse_numbers(name) not in indices):
            raise BadImage(f"{name} of the {self.noun} has the number of no slice, such as {self.slice_names[0]}")
        return {indices[_parse_numbers(name)]: f"{directory}/{name}" for name in names}

    def _open_slice_file(self, index: int, files: ExitStack) -> Image:
        if location := (self._slice_files or {}).get(index):
            return files.enter_context(open_image(ImageSource(location), None, raw=True))
        return wrap_array(np.broadcast_to(np.float32(np.nan), self.header.shape[1:]))  # transparent


def _parse_numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", posixpath.splitext(name)[0])))
