"""Labels: the integers that stand for an annotation's values and colours."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...errors import Refused
from ...formatting import format_list

RGB_OFFSET, TRANSPARENT = 2**40, -(2**40)
BLACK, WHITE = 0, 255


def encode_colours(colours: ArrayLike) -> np.ndarray:
    """Return the labels of (..., 3) RGB `colours`. The label of a grey is its level."""
    red, green, blue = np.moveaxis(np.asarray(colours, np.int64), -1, 0)
    return np.where((red == green) & (green == blue), red, RGB_OFFSET + (red << 16) + (green << 8) + blue)


def decode_colour(label: int) -> list[int]:
    """Return the red, green and blue of `label`."""
    return list((label - RGB_OFFSET).to_bytes(3)) if label >= RGB_OFFSET else [min(max(label, 0), 255)] * 3


def parse_label(text: object, option: str) -> int:
    """Parse an integer or a colour such as "#ff0000". `option` is the flag that an error names."""
    if match := re.fullmatch("#([0-9a-fA-F]{6})", str(text).strip()):
        return int(encode_colours(list(bytes.fromhex(match[1]))))
    if not re.fullmatch(r"-?\d{1,10}", str(text).strip()):
        raise Refused(f"{option} takes a label value, such as 2, or a colour, such as '#ff0000'; not {text!r}.")
    return int(str(text))


def format_label(label: int) -> str:
    """Format `label` as `parse_label` reads it."""
    return f"#{label - RGB_OFFSET:06x}" if label >= RGB_OFFSET else str(label)


def format_labels(labels: Sequence[int]) -> str:
    """Format up to 20 of `labels` for a message."""
    return format_list(map(format_label, labels), 20)


def get_label_vector(label: int) -> list[int]:
    """Return `label` as a point in the space in which resampling blends it: its colour, or its value three times."""
    return decode_colour(label) if label >= RGB_OFFSET else [label] * 3


def resolve_blended_label(label: int, pure_labels: Sequence[int]) -> int:
    """Return the one of `pure_labels` that `label` stands for, or TRANSPARENT if its value cannot determine that.

    Between two labels the nearer one is taken. Among more, a blend of two can be nearest to a third.
    """
    if label in pure_labels:
        return label
    if len(pure_labels) != 2 or label == TRANSPARENT:
        return TRANSPARENT
    return min(pure_labels, key=lambda pure: math.dist(get_label_vector(pure), get_label_vector(label)))
