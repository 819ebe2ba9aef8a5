"""The legend of a map: its classes, and which labels of an annotation stand for them."""

import colorsys
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, StrictInt, StrictStr

from ...errors import Refused
from ...formatting import format_list
from ...images.chunk_grid import PixelBox
from ...images.masks import UNKNOWN_COLOUR, is_ignore_name
from ...io.stored_fields import UNIQUE, Byte, Int64, Key
from .labels import (
    BLACK,
    RGB_OFFSET,
    TRANSPARENT,
    decode_colour,
    encode_colours,
    format_label,
    format_labels,
    resolve_blended_label,
)
from .polygons import OUTSIDE
from .reader import Annotation

UNKNOWN_CLASS = 255  # the class index of out-of-distribution pixels
OKABE_ITO_COLOURS = ("0072b2", "e69f00", "009e73", "cc79a7", "56b4e9", "d55e00", "f0e442")  # safe for colour blindness


@dataclass(frozen=True)
class Legend:
    """The classes of a map, in the order of their class indices."""

    names: Annotated[list[StrictStr], Field(min_length=2, max_length=254), UNIQUE, Key("names")]  # indices are uint8
    values: Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**16)]], UNIQUE, Key("values")]  # in a map
    colours: Annotated[list[Annotated[list[Byte], Field(min_length=3, max_length=3)]], Key("colours")]
    labels: Annotated[list[Int64], UNIQUE, Key("paints")]  # in an annotation
    ignore_label: Annotated[Int64 | None, Key("unpainted")]  # marks the pixels that are not annotated

    @classmethod
    def from_labels(
        cls, labels: list[int], ignore_label: int | None, names: Mapping[int, str], palette: Mapping[int, list[int]]
    ) -> Self:
        """Build a legend in which grey and palette `labels` are their own values, and colours are numbered from 1."""
        if unknown_labels := [format_label(label) for label in names if label not in labels]:
            raise Refused(f"There is no class {unknown_labels[0]} to name. The classes are {format_labels(labels)}.")
        class_names = [names.get(label, format_label(label)) for label in labels]
        if len(set(class_names)) < len(labels) or not all(class_names):
            raise Refused(f"Class names must be unique and not empty: {format_list(map(repr, class_names), 20)}.")
        if max(labels) >= RGB_OFFSET:
            values = list(range(1, len(labels) + 1))
            return cls(class_names, values, list(map(decode_colour, labels)), labels, ignore_label)
        if invalid_labels := [label for label in labels if not 0 <= label < 2**16]:
            remedy = f"If it marks the pixels that are not annotated, pass --unpainted={invalid_labels[0]}."
            raise Refused(f"A class's value must be from 0 to 65535, not {invalid_labels[0]}. {remedy}")
        colours = [palette.get(label) or _generate_colour(index) for index, label in enumerate(labels)]
        if len(set(map(tuple, colours))) < len(colours) or all(len(set(colour)) == 1 for colour in colours):
            colours = list(map(_generate_colour, range(len(labels))))  # a grey lookup table would hide the classes
        return cls(class_names, labels, colours, labels, ignore_label)

    @classmethod
    def from_names(cls, names: Sequence[str]) -> Self:
        """Build a legend whose values are `names`, if all are integers from 0 to 254, and otherwise count from 1."""
        is_numeric = all(re.fullmatch("0|[1-9][0-9]{0,2}", name) and int(name) < 255 for name in names)
        values = list(map(int, names)) if is_numeric else list(range(1, len(names) + 1))
        colours = list(map(_generate_colour, range(len(names))))
        return cls(list(names), values, colours, values, None if 0 in values else 0)

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        return np.uint8 if max(self.values) < 256 else np.uint16

    @property
    def nodata(self) -> int:
        """The map value of unclassified pixels: the first free one of `ignore_label`, 0, and 255 downwards."""
        candidates = (value for value in (self.ignore_label, 0, *range(255, 0, -1)) if value is not None)
        max_value = np.iinfo(self.dtype).max
        return next((value for value in candidates if value not in self.values and 0 <= value <= max_value), 256)

    @property
    def unknown_value(self) -> int:
        """The map value of UNKNOWN_CLASS: the highest free one up to 255."""
        return next(value for value in range(255, -1, -1) if value not in (*self.values, self.nodata))

    def encode_classes(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the map values of `class_indices`."""
        lookup = np.full(UNKNOWN_CLASS + 1, self.unknown_value, self.dtype)
        lookup[: len(self.values) + 1] = [self.nodata, *self.values]
        return lookup[class_indices]

    def build_palette(self) -> np.ndarray:
        """Return the RGB colour of every value of `dtype`. Values of no class are black."""
        palette = np.zeros((np.iinfo(self.dtype).max + 1, 3), np.uint8)
        palette[self.values], palette[self.unknown_value] = self.colours, UNKNOWN_COLOUR
        return palette

    @property
    def missing_index(self) -> int:
        """The class index of the labels that belong to no class."""
        return len(self.names) + 1

    def read_classes(self, annotation: Annotation, box: PixelBox) -> tuple[np.ndarray, list[int]]:
        """Return the class index of each pixel in `box`, and the labels that have `missing_index`."""
        class_indices, lookup = annotation.read_indices(box, lambda labels: self.match_labels(annotation, labels))
        missing_labels = [label for label, index in lookup.items() if index == self.missing_index]
        if annotation.polygons:  # whose labels differ between files; `resolve_truths` names the missing classes
            return class_indices, []
        has_colours = self._is_matched_by_colour(annotation)
        return class_indices, list(map(annotation.get_colour, missing_labels)) if has_colours else missing_labels

    def match_labels(self, annotation: Annotation, labels: Sequence[int]) -> list[int]:
        """Return the class index of each of `annotation`'s `labels`, by its name, else its colour, else its value.

        Like a map, `annotation` may use `values` or `colours`. Its source's `class_indices` take precedence.
        """
        if annotation.polygons:
            return [self._match_polygon_label(annotation, label) for label in labels]
        source, has_colours = annotation.source, self._is_matched_by_colour(annotation)
        overrides, source_names = dict(source.class_indices), {name for _, name in source.names}
        indices: dict[int | None, int] = {}
        for aliases in (self.values, encode_colours(self.colours).tolist()):
            indices |= {label: index for index, label in enumerate(aliases, 1)}
        if not has_colours or self.ignore_label not in encode_colours(self.colours):
            indices[self.ignore_label] = 0
        indices |= {label: index for index, label in enumerate(self.labels, 1)}

        def match_label(label: int) -> int:
            if source.pure_labels and annotation.palette is None:
                label = resolve_blended_label(label, source.pure_labels)
            if label == TRANSPARENT:
                return 0
            colour, name = annotation.get_colour(label), annotation.get_name(label)
            if name in self.names:
                return self.names.index(name) + 1
            if colour in overrides or is_ignore_name(name):
                return overrides.get(colour, 0)
            default_index = 0 if label == self.ignore_label and self.labels == self.values else self.missing_index
            index = indices.get(colour if has_colours else label, default_index)
            has_other_label = 0 < index < self.missing_index and self.names[index - 1] in source_names
            return self.missing_index if has_other_label else index

        return list(map(match_label, labels))

    def find_class(self, name: str) -> int | None:
        """Return the index of the class that has `name`, else that name in another case, else that value."""
        folded_names = [class_name.casefold() for class_name in self.names]
        for key, keys in ((name, self.names), (name.casefold(), folded_names), (name, [*map(str, self.values)])):
            if key in keys:
                return keys.index(key) + 1
        return None

    def _match_polygon_label(self, annotation: Annotation, label: int) -> int:
        if label in (TRANSPARENT, OUTSIDE):
            return annotation.source.outside_index if label == OUTSIDE else 0
        return self.find_class(annotation.get_name(label)) or annotation.source.default_index or self.missing_index

    def _is_matched_by_colour(self, annotation: Annotation) -> bool:
        """Return whether `annotation` has a palette whose colours, and not its indices, identify these classes."""
        if annotation.palette is None or self.labels != self.values:
            return annotation.palette is not None
        if annotation.is_map and self.colours == list(map(_generate_colour, range(len(self.colours)))):
            return False  # generated colours depend only on the order of a model's classes
        palette = set(encode_colours(annotation.palette).tolist()) - {BLACK}  # which pads palettes
        classes = zip(self.values, encode_colours(self.colours).tolist(), strict=True)
        return any(colour in palette and annotation.get_colour(value) != colour for value, colour in classes)


def _generate_colour(index: int) -> list[int]:
    if index < len(OKABE_ITO_COLOURS):
        return list(bytes.fromhex(OKABE_ITO_COLOURS[index]))
    rgb = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.45 + 0.25 * (index % 3), 0.95 - 0.35 * (index % 2))
    return [round(255 * component) for component in rgb]
