"""Physical lengths: their units, and their text form in options, such as 0.25um."""

import math
import re
from collections.abc import Sequence

UNIT_NAMES = {  # by their length in metres; `str.casefold` makes the micro sign a Greek mu
    1e-12: ("pm", "picometer", "picometre"),
    1e-10: ("å", "\\u00c5", "angstrom"),
    1e-9: ("nm", "nanometer", "nanometre"),
    1e-6: ("um", "μm", "\\u00b5m", "\\u03bcm", "micron", "micrometer", "micrometre"),
    1e-3: ("mm", "millimeter", "millimetre"),
    1e-2: ("cm", "centimeter", "centimetre"),
    0.0254: ("in", "inch", "inche"),
    0.3048: ("ft", "foot"),
    1: ("m", "meter", "metre"),
    1e3: ("km", "kilometer", "kilometre"),
}
METRES_PER_UNIT = {name: metres for metres, names in UNIT_NAMES.items() for name in names}
NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
MIN_METRES_BY_UNIT = {"m": 1, "cm": 1e-2, "mm": 1e-3, "um": 1e-8, "nm": 0}  # from which `format_length` uses each


def get_unit_length(unit: str) -> float:
    """Return the metres in `unit`, or NaN if it is no length, as "pixel" is not."""
    return METRES_PER_UNIT.get(unit.strip().casefold().removesuffix("s"), math.nan)


def parse_length(text: str) -> float:
    """Return the metres in `text`, such as "0.25 µm". Raise `ValueError` unless it is a positive number with a unit."""
    match = re.fullmatch(rf"\s*({NUMBER_PATTERN})(.*)", text)
    metres = float(match[1]) * get_unit_length(match[2]) if match else math.nan
    if not 0 < metres < math.inf:
        raise ValueError("should be a positive length with its unit, such as 0.25um, 250nm, 1cm or 10m")
    return metres


def parse_sides(text: str) -> tuple[float, ...]:
    """Return the metres in one length, or in the three of a voxel such as "4x4x50nm", which are along x, y and z."""
    parts = [part.strip() for part in re.split("[xX×]", text)]
    if len(parts) not in (1, 3):
        raise ValueError("should be a length with its unit, such as 0.25um, or a voxel's x, y and z, such as 4x4x50nm")
    unit = re.sub(NUMBER_PATTERN, "", parts[-1], count=1)
    return tuple(parse_length(part + unit if re.fullmatch(NUMBER_PATTERN, part) else part) for part in parts)


def format_sides(sides: Sequence[float]) -> str:
    """Return the canonical text of `parse_sides`, in the unit of the shortest side. Equal sides give one length."""
    texts = [format_length(side) for side in sides]
    if len(set(texts)) == 1:
        return texts[0]
    unit = re.sub(NUMBER_PATTERN, "", format_length(min(sides)), count=1)
    return "x".join(f"{side / METRES_PER_UNIT[unit]:.9g}" for side in sides) + unit


def format_length(metres: float) -> str:
    """Return the canonical text of a length, which `parse_length` accepts. Equal lengths give equal text."""
    rounded = float(f"{metres:.9g}")
    unit = next(unit for unit, min_metres in MIN_METRES_BY_UNIT.items() if rounded >= min_metres)
    return f"{rounded / METRES_PER_UNIT[unit]:.9g}{unit}"
