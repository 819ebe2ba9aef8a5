"""Transforms of pictures: resizing, the augmentations of `train`, and the perturbations of `evaluate --alter`."""

import io
import math
import zlib
from collections.abc import Iterable
from typing import Annotated

import numpy as np
import PIL.Image
from pydantic import Field
lazy from scipy.ndimage import affine_transform, gaussian_filter

from ..config.options import ReadOptions
from ..config.settings import Settings, Spec, is_spec, parse_spec
from ..errors import BadImage
from .arrays import to_picture
from .image import Picture, Strip, clip_levels, get_full_mask
from .volume_arrays import to_volume_picture
from .volume_geometry import VoxelBox
from .volume_picture import VolumePicture

MAX_BUFFERED_PIXELS = 2**24  # a larger picture is resized strip by strip
MAX_TRANSFORMED_SIDE = 2048  # only the centre of a larger picture is augmented or perturbed
MAX_TRANSFORMED_VOXELS = 2**23  # and likewise of a volume


def resize_array(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize `pixels`, of shape (rows, columns, 1 or 3), with Pillow's bicubic filter.

    The filter overshoots at edges. Deep values are clipped, as 8-bit ones are by their type.
    """
    if pixels.dtype == np.uint8:
        planes = [pixels if pixels.shape[2] == 3 else pixels[..., 0]]
    else:
        planes = list(pixels.astype(np.float32).transpose(2, 0, 1))
    images = (PIL.Image.fromarray(plane).resize((width, height), PIL.Image.Resampling.BICUBIC) for plane in planes)
    resized = np.dstack([np.asarray(image) for image in images])
    return resized if pixels.dtype == np.uint8 else _clip_to_range(resized, pixels)


def resize_picture(picture: Picture, height: int, width: int) -> np.ndarray:
    """Return `picture` as an RGB array of shape (`height`, `width`, 3), for networks and thumbnails.

    A masked picture is cropped to the mask's bounding box, and the outside is filled with the mean colour.
    A volume is shown as its three central slices.
    """
    if isinstance(picture, VolumePicture):
        return np.broadcast_to(
            resize_array(_arrange_central_planes(picture, max(height, width)), height, width), (height, width, 3)
        )

    def resize_width(pixels: np.ndarray, picture_size: int) -> np.ndarray:
        """Resize one strip of a large picture. The filter is separable, so only the rounding can differ."""
        return resize_array(pixels, len(pixels), width) if picture_size > MAX_BUFFERED_PIXELS else pixels

    parts = []
    for strip in picture.strips():
        if strip.inside is not None:
            box, mean_colour = _crop_to_mask(picture)
            filled = (np.where(get_full_mask(part)[..., None], part.pixels, mean_colour) for part in box.strips())
            parts = [resize_width(pixels, box.size) for pixels in filled]
            break
        parts.append(resize_width(clip_levels(strip).pixels, picture.size))
    return np.broadcast_to(resize_array(np.concatenate(parts), height, width), (height, width, 3))


def _arrange_central_planes(picture: VolumePicture, side: int) -> np.ndarray:
    """Return the xy plane, with xz below it and zy to its right, on white. Deep values are stretched to be visible."""
    planes = picture.read_central_planes(side // 2).voxels[0]
    if planes.dtype != np.uint8:
        low, high = np.quantile(planes, (0.005, 0.995))
        planes = (255 * (planes - low) / max(high - low, 1e-9)).clip(0, 255).astype(np.uint8)
    xy, xz, yz = (np.pad(plane, ((0, 2), (0, 2), (0, 0)), constant_values=255) for plane in np.hsplit(planes, 3))
    return np.vstack([np.hstack([xy, yz.swapaxes(0, 1)]), np.hstack([xz, np.full_like(xz, 255)])])[:-2, :-2]


def _crop_to_mask(picture: Picture) -> tuple[Picture, np.ndarray]:
    """Return the bounding box of the mask of `picture`, and the mean colour inside the mask."""
    used_rows, used_columns, total, count = list[bool](), np.zeros(picture.width, bool), np.zeros(1), 0
    for strip in picture.strips():
        mask, values = get_full_mask(strip), clip_levels(strip).values()
        used_rows.extend(mask.any(axis=1))
        used_columns |= mask.any(axis=0)
        total, count = total + values.sum(axis=0, dtype=np.float64), count + len(values)
    (top, bottom), (left, right) = np.flatnonzero(used_rows)[[0, -1]], np.flatnonzero(used_columns)[[0, -1]]
    mean_colour = np.rint(total / count).astype(np.uint8) if values.dtype == np.uint8 else total / count
    return picture.crop(top, left, bottom + 1 - top, right + 1 - left), mean_colour


def crop_centre(picture: Picture, height: int, width: int) -> Picture:
    """Return the central `height` × `width` pixels of `picture`, or as many as it has."""
    return picture.crop(max(picture.height - height, 0) // 2, max(picture.width - width, 0) // 2, height, width)


def _clip_to_range(pixels: np.ndarray, original: np.ndarray) -> np.ndarray:
    return pixels.clip(min(original.min(), 0), max(original.max(), 255))


def _quantize_like(pixels: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Clip and round `pixels` to the range and type of `original`, as a camera would."""
    pixels = _clip_to_range(pixels, original)
    return np.rint(pixels).astype(np.uint8) if original.dtype == np.uint8 else pixels


class Perturbation(Settings):
    """A change to an image's pixels. Each kind has exactly one setting, its magnitude."""

    def apply(self, image: Strip) -> Strip:
        """Return a perturbed copy of `image`, which is a whole picture."""
        raise NotImplementedError

    def spec(self) -> str:
        """Return the SPEC, with the magnitude even if it is the default, so that tables of results show it."""
        ((key, magnitude),) = self.to_dict().items()
        return f"{self.kind}:{key}={magnitude:.10g}"


class Noise(Perturbation):
    """Gaussian noise, with `sigma` in levels of 0 to 255. It is seeded by the pixels, and so is deterministic."""

    kind = "noise"
    sigma: Annotated[float, Field(ge=0, le=255)] = 5

    def apply(self, image: Strip) -> Strip:
        noise = np.random.RandomState(zlib.crc32(image.pixels.tobytes())).normal(0, self.sigma, image.pixels.shape)
        return Strip(_quantize_like(image.pixels + noise, image.pixels), image.inside)


class Blur(Perturbation):
    """Gaussian blur, with `sigma` in pixels. Masked-out pixels have no weight."""

    kind = "blur"
    sigma: Annotated[float, Field(ge=0, le=100)] = 1

    def apply(self, image: Strip) -> Strip:
        blurred = gaussian_filter(image.pixels.astype(float), (self.sigma, self.sigma, 0))
        if image.inside is not None:
            blurred /= gaussian_filter(image.inside.astype(float), self.sigma).clip(1e-9)[..., None]
        return Strip(_quantize_like(blurred, image.pixels), image.inside)


class Rotation(Perturbation):
    """Anticlockwise rotation, cropped to the largest rectangle of the same aspect ratio that has no empty corners."""

    kind = "rotation"
    degrees: Annotated[float, Field(ge=-360, le=360)] = 30

    def apply(self, image: Strip) -> Strip:
        quarter_turns = round(self.degrees / 90)
        pixels = np.rot90(image.pixels, quarter_turns)
        mask = None if image.inside is None else np.rot90(image.inside, quarter_turns).copy()
        if not (angle := np.radians(self.degrees - 90 * quarter_turns)):
            return Strip(np.ascontiguousarray(pixels), mask)
        sides, cosine, sine = np.array(pixels.shape[:2]), np.cos(angle), np.sin(angle)
        shape = np.maximum(sides / (cosine + abs(sine) * sides.max() / sides.min()), 1).astype(int)
        matrix = np.array([[cosine, sine], [-sine, cosine]])
        offset = (sides - 1) / 2 - matrix @ (shape - 1) / 2

        def rotate_plane(plane: np.ndarray, order: int) -> np.ndarray:
            return affine_transform(plane.astype(float), matrix, offset, tuple(shape), order=order, mode="nearest")

        rotated = np.dstack([rotate_plane(plane, 3 if mask is None else 1) for plane in pixels.transpose(2, 0, 1)])
        return Strip(_quantize_like(rotated, pixels), None if mask is None else rotate_plane(mask, 1) > 0.999)


class Scale(Perturbation):
    """Bicubic resizing by `factor`."""

    kind = "scale"
    factor: Annotated[float, Field(gt=0, le=4)] = 0.75

    def apply(self, image: Strip) -> Strip:
        pixels, mask = image
        height, width = (max(round(side * self.factor), 1) for side in pixels.shape[:2])
        if mask is not None:
            mask = resize_array(255 * mask[..., None].astype(np.uint8), height, width)[..., 0] == 255
        return Strip(resize_array(pixels, height, width), mask)


class Jpeg(Perturbation):
    """JPEG compression at `quality`."""

    kind = "jpeg"
    quality: Annotated[int, Field(ge=1, le=100)] = 75

    def apply(self, image: Strip) -> Strip:
        if image.pixels.dtype != np.uint8:
            raise BadImage("images of more than 8 bits are never saved as JPEG")
        pixels, buffer = image.pixels if image.pixels.shape[2] == 3 else image.pixels[..., 0], io.BytesIO()
        PIL.Image.fromarray(pixels).save(buffer, "JPEG", quality=self.quality)
        return Strip(np.atleast_3d(np.asarray(PIL.Image.open(buffer))), image.inside)


PERTURBATIONS: dict[str, type[Perturbation]] = {cls.kind: cls for cls in (Noise, Blur, Rotation, Scale, Jpeg)}
# Stores and models hold the names of the augmentations.
ROTATION_AUGMENTATIONS = {"turn90": 8, "turn180": 3, "turn270": 6}  # as EXIF orientations
RESAMPLING_AUGMENTATIONS = {"jpeg90": Jpeg(90), "jpeg75": Jpeg(75), "size75": Scale(0.75), "size55": Scale(0.55)}
FILTER_AUGMENTATIONS = {"noise1.5": Noise(1.5), "noise4": Noise(4), "blur0.6": Blur(0.6)}
AUGMENTATIONS = (*ROTATION_AUGMENTATIONS, *RESAMPLING_AUGMENTATIONS, "crop75", *FILTER_AUGMENTATIONS)


def resolve_perturbation(spec: Spec) -> Perturbation:
    """Return the validated perturbation of `spec`. `noise:5` is short for `noise:sigma=5`."""
    if isinstance(spec, str) and "=" not in spec:
        kind, _, magnitude = (part.strip().lower() for part in spec.partition(":"))
        if magnitude:
            keys = PERTURBATIONS[kind].get_fields() if kind in PERTURBATIONS else ()
            spec = {"kind": kind, **dict.fromkeys(keys, magnitude)}
    return parse_spec(spec, PERTURBATIONS, "alteration")


def resolve_perturbations(specs: Iterable[Spec] | Spec) -> list[str]:
    """Return the distinct, canonical SPECs of one or several `specs`."""
    return list(dict.fromkeys(resolve_perturbation(spec).spec() for spec in ([specs] if is_spec(specs) else specs)))


def transform_picture(picture: Picture, name: str) -> Picture:
    """Apply `name`, which is one of `AUGMENTATIONS` or a perturbation's SPEC. For "", return `picture` itself."""
    if not name:
        return picture
    if isinstance(picture, VolumePicture):
        return _transform_volume(picture, name)
    picture = crop_centre(picture, MAX_TRANSFORMED_SIDE, MAX_TRANSFORMED_SIDE)
    if name in ROTATION_AUGMENTATIONS:
        return picture.oriented(ROTATION_AUGMENTATIONS[name])
    if name == "crop75":
        return crop_centre(picture, round(0.75 * picture.height), round(0.75 * picture.width))
    pixels, mask = _find_perturbation(name).apply(picture.whole())
    return to_picture(pixels, mask=mask)


def _find_perturbation(name: str) -> Perturbation:
    return RESAMPLING_AUGMENTATIONS.get(name) or FILTER_AUGMENTATIONS.get(name) or resolve_perturbation(name)


def _transform_volume(picture: VolumePicture, name: str) -> VolumePicture:
    """Apply `name` to each xy slice, so that rotations are about z. Crops and resizing apply along z too."""
    shape = list(picture.box.shape)
    while math.prod(shape) > MAX_TRANSFORMED_VOXELS:
        shape[shape.index(max(shape))] = max(shape) * 3 // 4
    shape = [round(0.75 * side) for side in shape] if name == "crop75" else shape
    box = VoxelBox(*(span[(len(span) - side) // 2 :][:side] for span, side in zip(picture.box, shape, strict=True)))
    if name == "crop75":
        return picture.select_box(box)
    perturbation = (
        Rotation(int(name.removeprefix("turn"))) if name in ROTATION_AUGMENTATIONS else _find_perturbation(name)
    )
    (voxels, mask), (z, y, x) = picture.read_box(box), picture.spacing
    slices = [perturbation.apply(Strip(pixels, None if mask is None else mask[i])) for i, pixels in enumerate(voxels)]
    voxels = np.stack([part.pixels for part in slices])
    mask = None if mask is None else np.stack(list(map(get_full_mask, slices)))
    if isinstance(perturbation, Rotation) and round(perturbation.degrees / 90) % 2:
        y, x = x, y
    if isinstance(perturbation, Scale):
        depth, *slice_shape = voxels.shape
        new_depth = max(round(depth * perturbation.factor), 1)
        voxels = resize_array(voxels.reshape(depth, -1, 1), new_depth, math.prod(slice_shape)).reshape(-1, *slice_shape)
        mask = None if mask is None else mask[(2 * np.arange(new_depth) + 1) * depth // (2 * new_depth)]
    return to_volume_picture(voxels, ReadOptions(range=(0, 255)), mask, stored_spacing=(z, y, x))
