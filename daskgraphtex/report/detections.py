"""The report of `detect`: the verdict, the trade-off between misses and false alarms, and images with overlays."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import IO, NamedTuple

import numpy as np
import PIL.Image
lazy from scipy import ndimage

from .. import __version__
from ..dense.detection.measurement import BlockReader, HeatMapMeasurer, InspectedImage
from ..dense.detection.results import Detections
from ..dense.predictor import read_box
from ..dense.raster_output import encode_jpeg, stretch_levels
from ..dense.volume_reader import VolumeReader
from ..images.chunk_grid import PixelBox
from ..images.image import get_full_mask
from ..images.source import open_picture
from ..images.volume_geometry import VoxelBox
from ..io.outputs import Output
from ..io.tables import to_records
from ..models.detector import Detector
from .rendering import load_template
from .scale_bars import ScaleBar, build_scale_bar
lazy from .charts import FigureSet, plot_trade_off  # only a truth needs Matplotlib

GALLERY_SIZE, MAX_WINDOW_SIZE, PREVIEW_SIZE = 12, 1280, 400
ANOMALY_COLOUR, TRUTH_COLOUR = (255, 48, 0), (0, 230, 255)
MIN_TINTED_RATIO, MAX_OPACITY = 0.6, 0.35  # the tint starts at this fraction of the threshold
TABULATED_RATES = (0, 0.01, 0.02, 0.05, 0.1, 0.2)


class Preview(NamedTuple):
    """An image and its overlay as base64 JPEG, and the `window` that they show, unless that is the whole image."""

    image: str
    overlay: str
    shape: tuple[int, int]
    scale_bar: ScaleBar | None
    window: PixelBox | None  # in the pixels of the image's file


class OperatingPoint(NamedTuple):
    """What a threshold gives on the test images."""

    threshold: float
    detected_count: int
    false_alarm_count: int


def create_detection_report_output(output_directory: str) -> Output:
    """Return the report's output in `output_directory`, which may replace only a previous report of detections."""

    def is_detection_report(file: IO[bytes], extension: str) -> bool:
        return bool(re.search(rb'href="data:,">\s<title>[^<]*: defect report</title>', file.read(4096)))

    return Output.from_path(f"{output_directory}/report.html", "a report of detections", None, is_detection_report)


def write_detection_report(
    output: Output,
    detections: Detections,
    detector: Detector,
    shown_images: Mapping[str, InspectedImage],
    measurer: HeatMapMeasurer,
) -> None:
    """Write one HTML file that needs no network. Only `shown_images`, which are by id, can get a preview."""

    @cache
    def get_preview(image_id: str) -> Preview | None:
        with suppress(Exception):  # the workers may see files that the client cannot
            return render_preview(shown_images[image_id], measurer)
        return None

    ranked = detections.images.dropna(subset="score").sort_values("score", ascending=False, kind="stable")
    galleries, chart, points = {"highest": ranked}, None, []
    if scores := detections.scores:
        is_defective, is_anomalous = ranked["is_defective"], ranked["is_anomalous"]
        galleries["misses"] = ranked[is_defective & ~is_anomalous][::-1]
        galleries["false_alarms"] = ranked[~is_defective & is_anomalous]
    if scores and scores.good_count and scores.defective_count:
        good, defective = (ranked["score"][mask].to_numpy() for mask in (~is_defective, is_defective))
        chart = FigureSet().add_inline("trade-off", plot_trade_off(good, defective, detections.threshold))
        points = _list_operating_points(good, defective, detections.threshold)
    page = load_template("detections.html").render(
        name=PurePath(detections.output_directory).name,
        version=__version__,
        detections=detections,
        detector=detector,
        scores=scores and scores.summary(),
        chart=chart,
        operating_points=points,
        galleries={name: (len(rows), to_records(rows[:GALLERY_SIZE])) for name, rows in galleries.items()},
        get_preview=get_preview,
        has_previews=bool(shown_images),
        has_masks=measurer.has_masks,
    )
    with output.open() as file:
        file.write(page.encode())


def _list_operating_points(good: np.ndarray, defective: np.ndarray, threshold: float) -> list[OperatingPoint]:
    """Return `threshold`, and for each of TABULATED_RATES the lowest in hundredths that keeps to it, if that gains.

    `good` and `defective` are the test images' scores, in descending order.
    """

    def evaluate_threshold(value: float) -> OperatingPoint:
        return OperatingPoint(value, int((defective > value).sum()), int((good > value).sum()))

    points = dict[int, OperatingPoint]()
    for rate in TABULATED_RATES:
        point = evaluate_threshold(float(np.ceil(100 * good[int(rate * len(good))]) / 100))
        points.setdefault(point.detected_count, point)
    return sorted({*points.values(), evaluate_threshold(threshold)}, reverse=True)


def render_preview(image: InspectedImage, measurer: HeatMapMeasurer) -> Preview:
    """Draw `image`, or a large one's window around its highest score, with its anomalies and its truth outlined."""
    slice_index, *peak = image.record.peak
    shape = image.record.geometry.shape
    starts = np.clip(np.subtract(peak, MAX_WINDOW_SIZE // 2), 0, np.maximum(np.subtract(shape, MAX_WINDOW_SIZE), 0))
    window = PixelBox(
        *(range(side)[start : start + MAX_WINDOW_SIZE] for side, start in zip(shape, starts, strict=True))
    )
    volume = VolumeReader(image.source, measurer.read_options) if image.record.geometry.volume else None

    def read_window(read_block: BlockReader) -> np.ndarray:
        if not volume:
            return read_block(window.to_slices())
        orientation, box = volume.header.orientation, VoxelBox(range(slice_index, slice_index + 1), *window)
        return orientation.apply(read_block(orientation.to_stored_box(box, volume.header.shape).to_slices()))[0]

    with image.open_heat_map(slice_index) as read_scores:
        ratios = read_window(read_scores) / measurer.threshold
    if volume:
        strip = read_box(volume.slices.get_slice(slice_index), window)
    else:
        with open_picture(image.source, measurer.get_slice_options(image, slice_index)) as picture:
            strip = read_box(picture, window)
    is_marked = np.zeros(window.shape, bool)
    with suppress(Exception), measurer.open_defect_mask(image, slice_index) as read_mask:  # a note gives the reason
        is_marked = read_window(read_mask)

    levels = strip.pixels if strip.pixels.dtype == np.uint8 else stretch_levels(strip.pixels, get_full_mask(strip))
    height, width = (max(round(side * PREVIEW_SIZE / max(window.shape)), 1) for side in window.shape)
    rgb = np.broadcast_to(levels, (*window.shape, 3)).astype(np.uint8)
    pixels = np.asarray(PIL.Image.fromarray(rgb).resize((width, height)))
    ratios, is_marked = (_resize_by_maximum(values, height, width) for values in (ratios, is_marked))
    opacity = MAX_OPACITY * np.clip((ratios - MIN_TINTED_RATIO) / (1 - MIN_TINTED_RATIO), 0, 1)[..., None] ** 2
    overlay = pixels + opacity * (np.array(ANOMALY_COLOUR) - pixels)
    for region, colour in ((ratios > 1, ANOMALY_COLOUR), (is_marked, TRUTH_COLOUR)):
        is_outline = ndimage.binary_dilation(region) & ~ndimage.binary_erosion(region, np.ones((3, 3)))
        overlay[is_outline] = colour
    geometry = image.record.geometry
    spans = zip(window, geometry.file_scale, strict=True)
    file_window = PixelBox(*(range(round(span.start * scale), round(span.stop * scale)) for span, scale in spans))
    scale_bar, caption_window = (
        build_scale_bar(geometry, len(window.columns)),
        None if window.shape == shape else file_window,
    )
    return Preview(encode_jpeg(pixels), encode_jpeg(overlay), (height, width), scale_bar, caption_window)


def _resize_by_maximum(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (y, x) `values` to the maximum of the pixels that each result covers, so that a small defect survives."""
    for axis, size in enumerate((height, width)):
        values = np.maximum.reduceat(values, np.arange(size) * values.shape[axis] // size, axis)
    return values
