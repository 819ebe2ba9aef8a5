"""ImageJ's regions of interest: a .roi file, or the RoiSet.zip of its ROI Manager."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import shapely
from roifile import ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from .drawing import Colour, Drawing, Shape, build_ellipse, build_line, build_polygon

LINE_TYPES = (ROI_TYPE.LINE, ROI_TYPE.FREELINE, ROI_TYPE.POLYLINE, ROI_TYPE.ANGLE)
OVERLAY_SUBTYPES = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)
NUMBERED_CLASS_WORDS = {"class", "label", "phase", "grade", "type", "group"}
AUTOMATIC_NAME = re.compile(r"\d{4,}(-\d+)+|[0-9a-f]{8}(-[0-9a-f]+){4}")  # ImageJ's position, or roifile's UUID


def parse_rois(files: Mapping[str, bytes]) -> Drawing:
    """Return the shapes of the ROI `files`, which are keyed by the name of a ROI that states none."""
    rois = {name: ImagejRoi.frombytes(data) for name, data in files.items()}
    rois = {name: roi for name, roi in rois.items() if roi.subtype not in OVERLAY_SUBTYPES}
    names = _strip_counters([roi.name or name for name, roi in rois.items()])
    if not any(names):
        names = [f"group {roi.group}" if roi.group else "" for roi in rois.values()]
    colours = list(map(_get_colour, rois.values()))
    if not any(names) and len({*colours}) > 1:
        names = [f"#{bytes(colour or (255, 255, 0)).hex()}" for colour in colours]  # ImageJ's default is yellow
    # A hyperstack's ROIs state the first slice even if it has only channels, which all share them.
    is_single_slice = all(roi.c_position and not _get_plane(roi) for roi in rois.values())
    planes = [None if is_single_slice else _get_plane(roi) for roi in rois.values()]
    shapes = [
        Shape(_build_geometry(roi), name, colour, plane, roi.stroke_width * (roi.roitype in LINE_TYPES))
        for roi, name, colour, plane in zip(rois.values(), names, colours, planes, strict=True)
    ]
    return Drawing(shapes, orientation="stored")


def _strip_counters(names: Sequence[str]) -> list[str]:
    """Return the class of each of the ROIs' `names`, such as "pore" for "pore-2", or "" for an automatic name.

    A number counts ROIs if a hyphen precedes it, as the ROI Manager writes, or if its series includes 0 or 1.
    """
    matches = [re.fullmatch(r"(.*?)([-_ ]?)(\d{0,9})", name.strip(), re.DOTALL) for name in names]
    parts = [match.groups() for match in matches if match]
    counted_stems = {stem for stem, _, number in parts if number and int(number) <= 1}
    classes = []
    for name, (stem, separator, _) in zip(names, parts, strict=True):
        is_counter = (separator == "-" or stem in counted_stems) and stem.lower() not in NUMBERED_CLASS_WORDS
        classes.append("" if AUTOMATIC_NAME.fullmatch(name) else stem if is_counter else name.strip())
    return classes


def _get_colour(roi: ImagejRoi) -> Colour | None:
    if not (text := roi.hexcolor(roi.stroke_color) or roi.hexcolor(roi.fill_color)):
        return None
    red, green, blue = bytes.fromhex(text[1:])
    return red, green, blue


def _get_plane(roi: ImagejRoi) -> int | None:
    position = max(roi.z_position, roi.t_position) or roi.position
    return position - 1 if position > 0 else None


def _build_geometry(roi: ImagejRoi) -> shapely.Geometry:
    """Return the shape of `roi`. ImageJ's points and lines index pixels, whereas its outlines follow their corners."""
    paths = [np.asarray(path, float) for path in roi.coordinates(multi=True)]
    if roi.composite:  # filled by the even-odd rule
        return reduce(shapely.symmetric_difference, (shapely.make_valid(build_polygon(path)) for path in paths))
    if roi.roitype == ROI_TYPE.POINT:
        return shapely.MultiPoint(paths[0] + 0.5)
    if roi.roitype in LINE_TYPES:
        return build_line(paths[0] + 0.5)
    if roi.roitype == ROI_TYPE.OVAL and roi.subpixelrect:
        return build_ellipse(roi.xd, roi.yd, roi.xd + roi.widthd, roi.yd + roi.heightd)
    if roi.roitype == ROI_TYPE.OVAL:
        return build_ellipse(roi.left, roi.top, roi.right, roi.bottom)
    return build_polygon(paths[0])
