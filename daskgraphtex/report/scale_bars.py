"""Scale bars for the images in a report, and lengths as text."""

import math
from typing import NamedTuple

from ..config.lengths import get_unit_length
from ..dense.map_geometry import MapGeometry

MAX_BAR_FRACTION = 0.3  # of the image's width
DISPLAY_UNITS = {unit: get_unit_length(unit) for unit in ("km", "m", "mm", "µm", "nm")}  # in metres


class ScaleBar(NamedTuple):
    """A round length, and the `fraction` of its image's width that it spans."""

    label: str
    fraction: float


def build_scale_bar(geometry: MapGeometry, column_count: int) -> ScaleBar | None:
    """Return the bar for an image of `column_count` pixels of a map with `geometry`, or None without a pixel size."""
    if not geometry.pixel_size:
        return None
    width = column_count * geometry.spacing[1]
    power = 10 ** math.floor(math.log10(MAX_BAR_FRACTION * width))
    length = max((step * power for step in (2, 5) if step * power <= MAX_BAR_FRACTION * width), default=power)
    return ScaleBar(format_rounded_length(length, geometry.length_unit), length / width)


def format_rounded_length(length: float, unit: str) -> str:
    """Return `length`, which is in `unit`, to three digits. A metric one gets the largest unit that it fills."""
    if unit in DISPLAY_UNITS:
        metres = float(f"{length * DISPLAY_UNITS[unit]:.3g}")
        unit = next((name for name, size in DISPLAY_UNITS.items() if metres >= size), "nm")
        length = metres / DISPLAY_UNITS[unit]
    return f"{float(f'{length:.3g}'):,g} {unit}"
