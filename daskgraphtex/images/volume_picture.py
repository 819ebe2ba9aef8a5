"""`VolumePicture`, the view of a volume in levels of 0 to 255, and the values that are black and white in it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..config.options import ReadOptions
from ..errors import BadImage
from .header import scale_span
from .image import MAX_OVERSHOOT, MAX_UNIT_FLOAT, Picture, Strip, concatenate_strips, wrap_array
from .masks import Mask
from .volume import MEDICAL_FORMATS, Volume
from .volume_geometry import Spacing, VoxelBox

HOUNSFIELD_RANGE = (-1024.0, 3071.0)
MAX_HOUNSFIELD_LOW, MAX_HOUNSFIELD_MAGNITUDE = -10, 4096  # of the quantiles of a CT scan
TAIL_FRACTION, HEADROOM = 0.005, 2  # a scale in arbitrary units ends at this multiple of the quantiles
SAMPLED_SLICE_COUNT, SAMPLED_SIDE, MAX_SAMPLED_VALUES = 16, 1024, 2**14
MAX_PLANE_SIDE = 1024  # of the centre that `read_central_planes` shows
SAMPLE_STEP_FRACTION = 0.6180339887  # the golden ratio spreads a sample over any periodic texture


class VoxelBlock(NamedTuple):
    """The voxels of a box of a `VolumePicture`.

    Attributes
    ----------
    voxels : shape (z, y, x, 1 or 3); uint8 for an 8-bit volume, and otherwise float64. Masked-out voxels are 0.
    mask : which voxels are inside the mask, with shape (z, y, x), or None if all are.
    """

    voxels: np.ndarray
    mask: np.ndarray | None


@dataclass(eq=False, kw_only=True)
class VolumePicture(Picture):
    """A grey or RGB view of a box of a volume. As a `Picture`, it is the central slice of that box.

    Attributes
    ----------
    volume, slices : what it is a view of, and its extent along z. `rows` and `columns` are its extent in a slice.
    level_options : how each box is converted to levels, with black and white decided for the whole volume.
    mask_volume : the labels that mask it, which have the shape of `volume`; `mask` is then their `Mask`.
    region_value : the only label that is inside the mask, in place of `options.mask_value`.
    is_grey : whether colours are read as their luma.
    """

    volume: Volume
    slices: range
    level_options: ReadOptions
    mask_volume: Volume | None = None
    region_value: float | None = None
    is_grey: bool = False

    @classmethod
    def from_volume(cls, volume: Volume, options: ReadOptions, mask_volume: Volume | None = None) -> VolumePicture:
        """Return the view of `volume` with the crop, bands and range of `options`, under `mask_volume`."""
        if mask_volume and mask_volume.shape[:3] != volume.shape[:3]:
            sizes = ["×".join(map(str, shape[2::-1])) for shape in (mask_volume.shape, volume.shape)]
            raise BadImage(f"the mask is the wrong size: {sizes[0]} for a volume of {sizes[1]}")
        native = volume.native or volume  # `options.crop` counts the file's own voxels
        window, lengths = native.get_slice(0).header.compute_crop_window(options), volume.shape[1:3]
        zoom = np.divide(lengths, native.shape[1:3]).tolist()
        rows, columns = map(scale_span, window, zoom, lengths, native.shape[1:3], strict=True)
        level_options = replace(decide_levels(volume, options), crop=None)
        picture = cls(
            lambda rows, columns: iter(()),
            rows,
            columns,
            volume.format,
            32 if volume.format in MEDICAL_FORMATS else volume.template.bits,
            (volume.shape[1], volume.shape[2]),
            get_volume_mask(mask_volume) if mask_volume else None,
            options=options,
            volume=volume,
            slices=range(volume.shape[0]),
            level_options=level_options,
            mask_volume=mask_volume,
        )
        return picture.select_box(picture.box)

    @property
    def box(self) -> VoxelBox:
        return VoxelBox(self.slices, self.rows, self.columns)

    @property
    def depth(self) -> int:
        return len(self.slices)

    @property
    def size(self) -> int:
        """The number of pixels in the three families of planes, which determines a descriptor's time."""
        return 3 * self.box.voxel_count

    @property
    def spacing(self) -> Spacing:
        return self.volume.spacing

    def select_box(self, box: VoxelBox) -> VolumePicture:
        """Return the view of `box`, which is in the coordinates of the volume. No voxels are read."""
        central_slice = self.get_slice(box.slices[len(box.slices) // 2])
        return replace(self, read_window=central_slice.read_window, **box._asdict())

    def get_slice(self, index: int) -> Picture:
        """Return the 2-D view of the slice at `index` of the volume. It may be masked out entirely."""

        def read_window(rows: slice, columns: slice) -> Iterator[Strip]:
            box = VoxelBox(range(index, index + 1), range(rows.start, rows.stop), range(columns.start, columns.stop))
            return self._read_strips(box)

        return Picture(read_window, self.rows, self.columns, self.format, self.bits, self.image_shape)

    def read_box(self, box: VoxelBox) -> VoxelBlock:
        """Return the levels of `box`, which is in the coordinates of the volume."""
        pixels, mask = concatenate_strips(list(self._read_strips(box)))
        return VoxelBlock(pixels.reshape(*box.shape, -1), None if mask is None else mask.reshape(box.shape))

    def read_central_planes(self, side: int) -> VoxelBlock:
        """Return the central xy, xz and yz planes side by side, as one slice. Each is sampled to `side` × `side`."""
        centre = VoxelBox(*(span[max(len(span) - MAX_PLANE_SIDE, 0) // 2 :][:MAX_PLANE_SIDE] for span in self.box))
        planes, masks = [], []
        for axis, name in enumerate(VoxelBox._fields):
            voxels, mask = self.read_box(centre._replace(**{name: centre[axis][len(centre[axis]) // 2 :][:1]}))
            mask = np.ones(voxels.shape[:3], bool) if mask is None else mask
            grid = np.ix_(*((2 * np.arange(side) + 1) * length // (2 * side) for length in np.delete(mask.shape, axis)))
            planes.append(voxels.squeeze(axis)[grid])
            masks.append(mask.squeeze(axis)[grid])
        return VoxelBlock(np.hstack(planes)[None], None if np.all(masks) else np.hstack(masks)[None])

    def _read_strips(self, box: VoxelBox) -> Iterator[Strip]:
        """Yield the strips of the slices of `box`, each below the previous one."""
        image, mask, options = self.volume.read_box_image(box), None, self.level_options
        if self.mask_volume:
            mask = get_volume_mask(self.mask_volume).wrap_part(self.mask_volume.read_box_image(box))
        if self.region_value is not None:
            options = replace(options, mask_value=self.region_value)  # type: ignore[arg-type]
        is_eight_bit = image.samples.dtype == np.uint8 and options.range in (None, (0, 255))
        picture = Picture.from_image(image, options, mask)
        for pixels, strip_mask in picture.read_window(slice(0, picture.height), slice(0, picture.width)):
            strip = Strip(pixels if is_eight_bit else pixels.astype(np.float64, copy=False), strip_mask)
            yield Strip(strip.grey()[..., None], strip_mask) if self.is_grey else strip


def get_volume_mask(labels: Volume) -> Mask:
    """Return the `Mask` of all slices of `labels`, each below the previous one."""
    if Mask not in labels.cache:
        labels.cache[Mask] = Mask(labels.stack_slices())
    return labels.cache[Mask]


def to_preview(picture: Picture, side: int = 128) -> Picture:
    """Return `picture`, or for a volume the image of its three central planes. An empty mask is not applied."""
    if not isinstance(picture, VolumePicture):
        return picture
    voxels, mask = picture.read_central_planes(side)
    preview_mask = Mask(wrap_array(mask[0])) if mask is not None and mask.any() else None
    return Picture.from_image(wrap_array(voxels[0]), ReadOptions(range=(0, 255)), preview_mask)


def read_label_box(labels: Volume, box: VoxelBox) -> np.ndarray:
    """Return the numbers in `box` of a volume that was opened raw, as `Mask.read_values` gives them."""
    mask = get_volume_mask(labels).wrap_part(labels.read_box_image(box))
    return mask.read_values(slice(0, mask.shape[0]), slice(0, mask.shape[1])).reshape(box.shape)


def decide_levels(volume: Volume, options: ReadOptions) -> ReadOptions:
    """Return `options` with the black and white of all of `volume`, so that every box has the same scale.

    Unsigned integers span their type, as in an image, except in `MEDICAL_FORMATS`. Otherwise the values decide: they
    lie within 0 to 1 or 0 to 255, are Hounsfield units, or are in arbitrary units, as in MRI, and set their own scale.
    """
    kind, is_medical = volume.samples.dtype.kind, volume.format in MEDICAL_FORMATS
    if options.range or (kind == "u" and (not is_medical or volume.shape[3] > 1)):
        return options
    low, high = measure_quantiles(volume, options)
    white = options.float_white or (1 if high <= MAX_UNIT_FLOAT else 255)
    margin = white * MAX_OVERSHOOT / 255
    if low > max(-margin, MAX_HOUNSFIELD_LOW) and high <= white + margin:
        return replace(options, float_white=white, range=(0, white) if is_medical or kind != "f" else None)
    if -MAX_HOUNSFIELD_MAGNITUDE < low <= MAX_HOUNSFIELD_LOW and high < MAX_HOUNSFIELD_MAGNITUDE:
        return replace(options, range=HOUNSFIELD_RANGE)
    return replace(options, range=(HEADROOM * min(low, 0), HEADROOM * max(high, 0)))


def measure_quantiles(volume: Volume, options: ReadOptions) -> tuple[float, float]:
    """Return the `TAIL_FRACTION` quantiles of a sample of the measured, non-zero values in the bands of `options`."""
    bands = tuple(band for band in options.get_bands() if band < volume.shape[3]) or tuple(range(volume.shape[3]))
    if (key := ("quantiles", bands)) not in volume.cache:
        depth, height, width, _ = (native := volume.native or volume).shape
        rows, columns = (range(side)[max(side - SAMPLED_SIDE, 0) // 2 :][:SAMPLED_SIDE] for side in (height, width))
        if depth * height * width <= SAMPLED_SIDE**2 * 2:
            spans = [range(depth)]
        else:
            count = min(depth, SAMPLED_SLICE_COUNT)
            spans = [range(z, z + 1) for z in ((2 * index + 1) * depth // (2 * count) for index in range(count))]
        blocks = (native.read_box(VoxelBox(span, rows, columns)) for span in spans)
        values = np.concatenate([_sample_voxels(block, MAX_SAMPLED_VALUES // len(spans))[:, bands] for block in blocks])
        values = np.sort(values[np.isfinite(values) & (values != 0) & (values != volume.template.nodata)])
        tail_count = int(TAIL_FRACTION * len(values))
        volume.cache[key] = (float(values[tail_count]), float(values[-1 - tail_count])) if len(values) else (0.0, 0.0)
    return volume.cache[key]


def _sample_voxels(block: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` voxels from all over `block`, with shape (count, channels)."""
    voxels = block.reshape(-1, block.shape[3])
    if len(voxels) <= count:
        return voxels
    return voxels[np.arange(count) * (int(SAMPLE_STEP_FRACTION * len(voxels)) | 1) % len(voxels)]
