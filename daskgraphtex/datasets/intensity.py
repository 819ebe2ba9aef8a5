"""Infer and check the intensity scale of a collection's high-bit-depth images, from a sample of its files."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..config.options import ReadOptions
from ..errors import Refused
from ..images.image import MAX_UNIT_FLOAT, Image
from ..images.source import ImageSource, open_image, open_picture
from ..images.volume import MEDICAL_FORMATS
from ..images.volume_formats import is_video
from ..images.volume_picture import HOUNSFIELD_RANGE, decide_levels, measure_quantiles
from ..images.volume_source import open_volume
from .collection import FLOAT_FORMAT_PATTERN, Collection, iter_sources, mark_first_rows, match_paths, sample_indices

SAMPLE_SIZE, MAX_SAMPLE_BYTES, WINDOW_SIDE = 24, 2**28, 1024
VOLUME_SAMPLE_SIZE, TWELVE_BIT_RANGE = 8, (0.0, 4095.0)


class FloatStatistics(NamedTuple):
    """The bit depths and scales of a sample of floating-point images."""

    bit_depths: set[int]
    unit_scale_count: int  # images whose values stay near 0 to 1
    wide_scale_count: int

    @classmethod
    def from_peaks(cls, bit_depths: set[int], peaks: list[float]) -> FloatStatistics:
        """Classify each image by its `estimate_peak`."""
        wide_scale_count = sum(peak > MAX_UNIT_FLOAT for peak in peaks)
        return cls(bit_depths, sum(0 < peak <= MAX_UNIT_FLOAT for peak in peaks), wide_scale_count)

    def infer_white_level(self, needs_brightness: bool) -> float | None:
        """Return the value of white: 1 or 255, or None if there are no floats or both scales are common.

        The thresholds are asymmetric, because a dark image can stay below 1 on a scale of 0 to 255.
        """
        if 10 * self.wide_scale_count <= self.unit_scale_count:
            return 1 if self.unit_scale_count else None
        if 3 * self.unit_scale_count < self.wide_scale_count:
            return 255
        if needs_brightness:
            raise Refused(
                "Some images of floats lie within 0 to 1, and others reach far beyond. Save them on one scale. "
                "If the first are really that dark, say which value is white, such as --float-white 255."
            )
        return None


def sample_float_statistics(
    root: str, rows: pd.DataFrame, page: int | None, include_scaled: bool = False
) -> FloatStatistics:
    """Read the centres of a sample of `rows`, spread over row order and over file size, since float files are large.

    With `include_scaled`, integer bands that have a scale or an offset count as floats.
    """
    rows = rows[mark_first_rows(rows) & match_paths(rows, FLOAT_FORMAT_PATTERN)]
    indices = sample_indices(len(rows), SAMPLE_SIZE)
    indices_by_size = np.argsort(rows["bytes"].to_numpy(), kind="stable")[indices[::-1]]
    bit_depths, peaks, remaining_bytes = set(), [], MAX_SAMPLE_BYTES
    for source, _ in iter_sources(root, rows.iloc[list(dict.fromkeys([*indices_by_size, *indices]))]):
        with suppress(Exception), open_image(source._replace(sidecars=()), page) as image:  # a worker records errors
            if image.samples.dtype.kind == "f" or (include_scaled and image.band_scaling is not None):
                bit_depths.add(image.bits)
                peaks.append(_estimate_central_peak(image))
        if (remaining_bytes := remaining_bytes - min(source.size, MAX_SAMPLE_BYTES // 8)) < 0:
            break
    return FloatStatistics.from_peaks(bit_depths, peaks)


def enable_band_scaling(sources: Sequence[ImageSource], options: ReadOptions) -> ReadOptions:
    """Return `options` with a `float_white`, which applies scales and offsets, if a sample of `sources` has any."""
    sources, peaks = [source for source in sources if re.search(FLOAT_FORMAT_PATTERN, source.file)], []
    for source in (sources[index] for index in sample_indices(len(sources), SAMPLE_SIZE)):
        with suppress(Exception), open_image(source._replace(sidecars=()), options.page) as image:  # as above
            peaks += [] if image.band_scaling is None else [_estimate_central_peak(image)]
    white = FloatStatistics.from_peaks(set(), peaks).infer_white_level(needs_brightness=True)
    return replace(options, float_white=options.float_white or white)


def _estimate_central_peak(image: Image) -> float:
    """Return the `estimate_peak` of the scaled values at the centre of `image`, without alpha and nodata."""
    y, x = (slice(max(side - WINDOW_SIDE, 0) // 2, min((side + WINDOW_SIDE) // 2, side)) for side in image.shape[:2])
    stored, scaling = image.samples[y, x], image.band_scaling
    values = stored if scaling is None else stored * scaling[0] + scaling[1]
    values = values if image.nodata is None else np.where(stored == image.nodata, 0, values)
    return estimate_peak(values[..., : -1 if image.has_alpha else None])


def estimate_peak(values: np.ndarray) -> float:
    """Return the 99th percentile of the non-zero magnitudes, which ignores hot pixels; 0 for a blank image."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.quantile(magnitudes, 0.99, method="lower")) if magnitudes.size else 0


def infer_volume_range(collection: Collection, options: ReadOptions) -> tuple[float, float] | None:
    """Return one range for all volumes of `collection` if a sample shows CT or 12-bit data, and otherwise None.

    By itself, a CT scan that is cropped to soft tissue cannot be told from other data, and would get another scale.
    """
    rows, quantiles, remaining_bytes = collection.rows[mark_first_rows(collection.rows)], [], MAX_SAMPLE_BYTES
    ranges = list[tuple[float, float] | None]()
    for source, _ in iter_sources(collection.root, rows.iloc[sample_indices(len(rows), VOLUME_SAMPLE_SIZE)]):
        if is_video(source.file) or remaining_bytes < 0:
            continue
        remaining_bytes -= source.size
        with suppress(Exception), open_volume(source.file) as volume:  # a worker will record any error
            if volume.template.bits > 8 or volume.format in MEDICAL_FORMATS:
                quantiles.append(measure_quantiles(volume, options))
                is_unsigned = volume.samples.dtype.kind == "u" and volume.format not in MEDICAL_FORMATS
                ranges.append(TWELVE_BIT_RANGE if is_unsigned else decide_levels(volume, options).range)
    if not ranges or np.abs(quantiles).max() > TWELVE_BIT_RANGE[1]:
        return None
    if 4 * ranges.count(HOUNSFIELD_RANGE) >= len(ranges):
        return HOUNSFIELD_RANGE
    return TWELVE_BIT_RANGE if set(ranges) == {TWELVE_BIT_RANGE} else None


def check_brightness(collection: Collection, options: ReadOptions) -> None:
    """Refuse high-bit-depth images that would be nearly black to a descriptor that needs absolute intensities."""
    root, rows, regions = collection.root, collection.rows, collection.tiling.regions
    if not options.float_white and not options.volumes:
        statistics = sample_float_statistics(root, rows, options.page)
        options = replace(options, float_white=statistics.infer_white_level(needs_brightness=True))
    rows = rows[~match_paths(rows, r"(?i)\.(?:jpe?g|gif|webp|bmp)$") & mark_first_rows(rows)]
    max_level, remaining_bytes = 0, MAX_SAMPLE_BYTES
    for source, _ in iter_sources(root, rows.iloc[sample_indices(len(rows), SAMPLE_SIZE)]):
        with suppress(Exception), open_picture(source, options, regions) as picture:
            if picture.bits > 8:  # a worker will record any error
                centre = picture.crop(max(picture.height - 2048, 0) // 2, 0, 2048, picture.width)
                max_level = max(max_level, max(strip.pixels.max() for strip in centre.strips()))
        if (remaining_bytes := remaining_bytes - source.size) < 0 or max_level >= 16:
            break
    if 0 < max_level < 16:
        raise Refused(
            f"The high-bit-depth images in {root} use only the lowest sixteenth of their type's range, so they would "
            "look black. Say which values are black and white, such as --range 0:4095 for 12 bits."
        )
