"""The files in which annotation tools name their labels, such as labelmap.txt and label_names.txt."""

import re

from ...errors import Refused
from ...images.masks import is_ignore_name
from ...io.archives import read_bytes
from .labels import encode_colours

NAMES_FILE_NAMES = (
    "label_names.txt",  # LabelMe, for one image
    "class_names.txt",  # LabelMe, for a VOC export
    "labelmap.txt",  # CVAT
    "label_colors.txt",  # CamVid
    "_classes.csv",  # Roboflow
    "class_dict.csv",
    "classes.csv",
    "classes.txt",
)

type LabelNames = tuple[tuple[int, str], ...]


def is_background_name(name: str) -> bool:
    """Return whether `name` is what tools call the pixels outside every shape. In a material, void is a class too."""
    return name.lower() in ("background", "void")


def read_label_names(location: str) -> tuple[LabelNames, bool]:
    """Return the name of each label in the file `location`, and whether its lines might count from 1 instead.

    A line has one class. Its numbers are its value, its RGB colour, or both in that order. Lines without a value count
    from 0, which is certain if the first is a background.
    """
    try:
        lines = read_bytes(location).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise Refused(f"The class names in {location} are not UTF-8. Save the file in that encoding.") from None
    rows = [_parse_line(line) for line in lines if line.strip() and not line.startswith("#")]
    rows = [(name, numbers) for name, numbers in rows if numbers] or rows  # a header has no numbers
    if rows and rows[0] == ("ignore", []):  # LabelMe's __ignore__ has the value -1
        del rows[0]
    names: dict[int, str] = {}
    for line_index, (name, numbers) in enumerate(rows):
        names.setdefault(line_index if len(numbers) in (0, 3) else numbers[0], name)
        if len(numbers) >= 3:
            names[int(encode_colours(numbers if len(numbers) == 3 else numbers[1:4]))] = name
    is_plain_list = bool(rows) and not any(numbers for _, numbers in rows)
    may_count_from_one = is_plain_list and not is_background_name(names[0]) and not is_ignore_name(names[0])
    return tuple((label, name) for label, name in names.items() if name), may_count_from_one


def _parse_line(line: str) -> tuple[str, list[int]]:
    """Return the first text field of `line`, and its integer fields. Spaces separate only leading numbers."""
    fields = [field.strip(' "_') for field in re.split(r"[,;:=\t]", line)]
    if leading := re.fullmatch(r"((?:-?\d{1,9} +)+)(.*)", fields[0]):
        fields[:1] = [*leading[1].split(), leading[2].strip('"')]
    numbers = [field for field in fields if re.fullmatch(r"-?\d{1,9}", field)]
    names = [field for field in fields if field and field not in numbers]
    if not names and len(numbers) in (2, 4):  # the classes of a model without names are called 1, 2, 3
        names = [numbers.pop(0 if len(numbers) == 4 else 1)]
    return next(iter(names), ""), list(map(int, numbers))
