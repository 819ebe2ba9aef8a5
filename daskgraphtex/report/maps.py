"""The report of `map`: the area fractions, the objects' sizes, and each image beside its overlay."""

import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import PurePath
from typing import IO, NamedTuple

import numpy as np

from .. import __version__
from ..dense.annotations import UNKNOWN_COLOUR, Legend
from ..dense.fractions import Maps
from ..dense.intervals import normalize_counts
from ..dense.measurement import MapRecord, score_pair_counts
from ..dense.objects import BINS_PER_OCTAVE, DistributionKey, SizeDistribution
from ..io.outputs import Output
from ..io.tables import to_records
from .rendering import MAX_LISTED, load_template
from .scale_bars import build_scale_bar, format_rounded_length
lazy from .treatments import build_treatment_section  # it loads matplotlib

MIN_BAR_COUNT, MAX_BAR_COUNT = 8, 24
MAX_PROFILE_STEPS = 256


class SizeChart(NamedTuple):
    """The histogram of one class. Lengths are text with their unit.

    Attributes
    ----------
    quantiles : the diameters that 10%, 50% and 90% of the objects do not exceed.
    bars : the range of diameters of each bin, and its fractions of the objects and of their area.
    ticks : the diameters at the start, the middle and the end of the axis, which is logarithmic.
    """

    class_index: int
    object_count: int
    edge_count: int
    quantiles: list[str]
    bars: list[tuple[str, float, float]]
    ticks: list[str]


def create_map_report_output(output_directory: str) -> Output:
    """Return the report's output in `output_directory`, which may replace only a previous report of maps."""

    def is_map_report(file: IO[bytes], extension: str) -> bool:
        return bool(re.search(rb'href="data:,">\s<title>[^<]*: texture maps</title>', file.read(4096)))

    return Output.from_path(f"{output_directory}/report.html", "a report of maps", None, is_map_report)


def write_map_report(
    output: Output,
    maps: Maps,
    records: Mapping[str, MapRecord],
    legend: Legend,
    about: list[str],
    thumbnails: bool,
    distributions: Mapping[DistributionKey, SizeDistribution],
) -> None:
    """Write one HTML file that needs no network. `records` are by image id, and `about` describes the model.

    Images that have a preview are listed first.
    """
    listed = sorted(records.items(), key=lambda item: not (thumbnails and item[1].preview))[:MAX_LISTED]
    images = [
        (name, record, np.sum(record.pixel_counts, 0).tolist(), score_pair_counts(record.pair_counts, legend.names))
        for name, record in listed
    ]
    page = load_template("maps.html").render(
        name=PurePath(maps.folder).name,
        version=__version__,
        maps=maps,
        about=about,
        treatments=maps.comparison and build_treatment_section(maps.comparison, as_percent=True),
        legend=legend,
        classes=to_records(maps.totals()),
        unknown_colour=UNKNOWN_COLOUR,
        images=images,
        has_thumbnails=thumbnails,
        size_charts=[_build_size_chart(*item) for item in distributions.items()],
        profiles={name: _build_profile(record, legend) for name, record in listed if record.profile_counts},
        build_scale_bar=build_scale_bar,
    )
    with output.open() as file:
        file.write(page.encode())


def _build_profile(record: MapRecord, legend: Legend) -> list[tuple[list[int], str]]:
    """Return the colour and the SVG points of each class's part of a stacked chart along z, in the order of drawing."""
    depth = len(record.profile_counts)
    edges = np.unique(np.linspace(0, depth, MAX_PROFILE_STEPS + 1).round().astype(int))
    fractions = np.nan_to_num(normalize_counts(np.add.reduceat(np.array(record.profile_counts), edges[:-1])))
    polygons = []
    for colour, tops in zip(legend.colours, 100 * (1 - fractions.cumsum(axis=1).T), strict=True):
        steps = (
            f"{start},{top:.1f} {stop},{top:.1f}" for (start, stop), top in zip(pairwise(edges), tops, strict=True)
        )
        polygons.append((colour, f"0,100 {' '.join(steps)} {depth},100"))
    return polygons[::-1]


def _build_size_chart(key: DistributionKey, distribution: SizeDistribution) -> SizeChart:
    if not (bins := sorted(distribution.counts)):
        return SizeChart(key.class_index, 0, distribution.edge_count, [], [], [])
    step = max((bins[-1] - bins[0]) // MAX_BAR_COUNT + 1, BINS_PER_OCTAVE // 4)
    indices = (np.array(bins) - bins[0]) // step
    counts = np.bincount(indices, [distribution.counts[item] for item in bins], MIN_BAR_COUNT)
    areas = np.bincount(indices, [distribution.areas[item] for item in bins], MIN_BAR_COUNT)

    def format_edge(position: float) -> str:
        return format_rounded_length(2 ** ((bins[0] - 0.5 + position * step) / BINS_PER_OCTAVE), key.unit)

    ranges = (f"{format_edge(index)} to {format_edge(index + 1)}" for index in range(len(counts)))
    return SizeChart(
        key.class_index,
        distribution.counts.total(),
        distribution.edge_count,
        [format_rounded_length(distribution.compute_quantile(fraction), key.unit) for fraction in (0.1, 0.5, 0.9)],
        list(zip(ranges, counts / counts.sum(), areas / areas.sum(), strict=True)),
        [format_edge(fraction * len(counts)) for fraction in (0, 0.5, 1)],
    )
