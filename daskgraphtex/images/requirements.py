"""What a model requires of new images, and checking images against that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, StrictBool

from ..errors import IncompatibleImageError
from ..formatting import format_count
from ..io.stored_fields import Byte, Index, Key, PositiveFloat, Size
from .fingerprint import compute_sketch
from .image import Picture, Strip
from .tiling import SLIDE_TILE_SIZE, Tiling
from .volume_picture import VolumePicture

GREY_IMAGE_REASON = "it is grey, and the model was trained on colour; train one on grey images"
DETECTOR_REMEDY = "locate defects with train-detector and detect"
RANGE_REMEDY = "set its black and white values with --range LOW:HIGH"
MAX_SLIDE_TILE_SIZE = 4096


@dataclass(frozen=True)
class InputRequirements:
    """How a model's training images were tiled and read. A field that is None, False or empty imposes nothing.

    Attributes
    ----------
    tiles, tile_size, regions : the tiling.
    sides : the minimum and maximum height of the tiles, and then their width.
    image_sides : the same for untiled images, which novelty depends on. Version 0.2.0 recorded none.
    masked, colour : whether the images had masks, and whether they were in colour.
    bits : the bit depths that the model's `--range` applies to.
    levels : the minimum and maximum of the images' mean levels.
    needs_brightness : whether a descriptor depends on absolute levels.
    ranged, float_white : whether the images were read with `--range`, and the value of white in floats.
    resolution : the pixel size in metres at which the images were read.
    size_tolerance : a tile may be smaller or larger than `sides` by less than this factor. It is not saved.
    """

    tiles: Annotated[tuple[Size, Size] | None, Key("tiles")] = None
    tile_size: Annotated[Size | None, Key("tile_size")] = None
    sides: Annotated[tuple[tuple[Size, Size], ...], Field(max_length=2), Key("sides")] = ()
    masked: Annotated[StrictBool, Key("masked")] = False
    colour: Annotated[StrictBool | None, Key("colour")] = None
    bits: Annotated[tuple[Index, ...], Key("bits")] = ()
    levels: Annotated[tuple[Byte, Byte] | None, Key("levels")] = None
    needs_brightness: Annotated[StrictBool, Key("needs_brightness")] = False
    ranged: Annotated[StrictBool, Key("ranged")] = False
    float_white: Annotated[PositiveFloat | None, Key("float_white")] = None
    regions: Annotated[StrictBool, Key("regions")] = False
    image_sides: Annotated[tuple[tuple[Size, Size], ...], Field(max_length=2), Key("image_sides")] = ()
    resolution: Annotated[PositiveFloat | None, Key("resolution")] = None
    size_tolerance: float = 2

    @property
    def slide_tile_size(self) -> int:
        """The side of a slide's tiles if the model's images were not tiled: the side of those images."""
        sides = [side for side_range in self.image_sides for side in side_range]
        return min(sum(sides) // len(sides), MAX_SLIDE_TILE_SIZE) if sides else SLIDE_TILE_SIZE

    def get_tiling(self) -> Tiling:
        """Return the tiling of new images. If a grid gave tiles of one size, that size replaces the grid."""
        if self.tiles and all(maximum <= 1.25 * minimum for minimum, maximum in self.sides):
            height, width = (sum(side_range) // 2 for side_range in self.sides)
            return Tiling(target_shape=(height, width))
        return Tiling.from_options(self)

    def convert_to_match(self, picture: Picture, has_mask_file: bool) -> Picture:
        """Return the untiled `picture`, in grey if the model needs that, or raise `IncompatibleImageError`."""

        def read_grey_window(rows: slice, columns: slice) -> Iterator[Strip]:
            return (Strip(strip.grey()[..., None], strip.inside) for strip in picture.read_window(rows, columns))

        if not (self.masked or self.bits or self.colour is not None or self._should_check_level(picture.bits)):
            return picture
        _, _, has_colour, is_masked, mean_level = compute_sketch(picture)
        if reason := self.get_mismatch_reason(picture.bits, has_mask_file or is_masked, has_colour, mean_level):
            raise IncompatibleImageError(reason)
        if self.colour is not False or not has_colour:
            return picture
        if isinstance(picture, VolumePicture):
            return replace(picture, is_grey=True).select_box(picture.box)
        return replace(picture, read_window=read_grey_window)

    def get_mismatch_reason(self, bits: int, is_masked: bool, has_colour: bool, mean_level: float) -> str:
        """Return why the model cannot label an image with these properties, or "".

        A descriptor that is invariant to gain is affected only by levels that a range has clipped.
        """
        if self.masked and not is_masked:
            return "it has no mask, and the model was trained under masks; give them with --masks"
        if self.bits and bits not in self.bits:
            return f"it has {format_count(bits, 'bit')}, and the model's --range is for {self.bits[0]}; {RANGE_REMEDY}"
        if self.levels and self._should_check_level(bits):
            min_level, max_level = self.levels
            is_clipped = self.ranged and mean_level == 0 < min_level
            is_black = mean_level < min(min_level / 4, 16) if self.needs_brightness else is_clipped
            if is_black or (self.ranged and 255 - mean_level < (255 - max_level) / 16):
                return f"it comes out {'black' if is_black else 'white'}, unlike the model's images; {RANGE_REMEDY}"
        return GREY_IMAGE_REASON if self.colour and not has_colour else ""

    def _should_check_level(self, bits: int) -> bool:
        return bool(self.levels) and (self.ranged or bits > 8)

    def get_size_mismatch_reason(self, height: int, width: int) -> str:
        """Return why the model cannot label a tile of `height` × `width` pixels, or ""."""
        tolerance, pairs = self.size_tolerance, zip((height, width), self.sides, strict=False)
        if all(low / tolerance < side < tolerance * high for side, (low, high) in pairs):
            return ""
        mismatch, size = (
            f"it is {width}×{height}, and the model was trained on",
            f"{self.sides[1][0]}×{self.sides[0][0]}",
        )
        if self.tiles or self.tile_size:
            return f"{mismatch} tiles of {size}; cut tiles of that size, as predict does to images by default"
        return f"{mismatch} images of {size}; cut tiles of that size, or {DETECTOR_REMEDY}"
