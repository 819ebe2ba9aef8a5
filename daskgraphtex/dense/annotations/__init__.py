"""Annotations, which are label images or polygons that give some pixels their classes, and the legend of those classes.

A *label* is one integer for an annotated pixel: its value if it is grey or a palette index, and otherwise
`RGB_OFFSET + 0xRRGGBB`. A *class index* numbers the classes from 1, with 0 for none. Model files store labels.
"""

from ...images.masks import UNKNOWN_COLOUR
from .labels import TRANSPARENT, format_labels, parse_label
from .legend import OKABE_ITO_COLOURS, UNKNOWN_CLASS, Legend
from .matching import check_orientation, has_planes, is_single_file, locate_annotation, match_annotations, pair_slices
from .reader import Alignment, Annotation, AnnotationSource, open_annotation, open_binary_annotation

__all__ = [
    "OKABE_ITO_COLOURS",
    "TRANSPARENT",
    "UNKNOWN_CLASS",
    "UNKNOWN_COLOUR",
    "Alignment",
    "Annotation",
    "AnnotationSource",
    "Legend",
    "check_orientation",
    "format_labels",
    "has_planes",
    "is_single_file",
    "locate_annotation",
    "match_annotations",
    "open_annotation",
    "open_binary_annotation",
    "pair_slices",
    "parse_label",
]
