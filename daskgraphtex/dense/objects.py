"""The objects of saved maps: each connected region of a class, as a row of `objects.csv` or as a polygon.

A map's regions are kept beside its record, so they are found once, and never need the model.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..datasets.collection import GEOREFERENCE_COLUMNS
from ..images.volume_source import open_volume
from ..io.outputs import Output
from ..io.storage import open_atomic, open_filesystem, translate_storage_errors
from ..io.tables import format_csv_line
from .annotations import Legend
from .map_geometry import MapGeometry
from .measurement import MapRecord
from .output_records import RecordedFiles
from .polygon_output import open_polygon_writer, prepare_polygon_output, trace_parts
from .raster_output import open_saved_raster
from .regions import BlockIndex, RegionBatch, compute_shapes, iter_regions

OBJECT_COLUMNS = [
    *("image", "class", "object", "area", "unit", "equivalent_diameter", "axis_major_length", "axis_minor_length"),
    *("orientation", "centroid_y", "centroid_x", "touches_edge", "pixels", "top", "left", "height", "width"),
]
VOLUME_COLUMNS = ["volume", "axis_middle_length", "centroid_z", "front", "depth"]
POLYGON_COLUMNS = ("object", "area", "unit", "equivalent_diameter", "touches_edge")
REGIONS_EXTENSION = ".regions"  # .npy arrays in sequence: each batch's slice index, and its regions
BINS_PER_OCTAVE = 64


@dataclass
class SizeDistribution:
    """The equivalent diameters of the objects of one class, without the `edge_count` that the image's edge cuts.

    The keys of `counts` and `areas` are the logarithms of diameters to base 2, times BINS_PER_OCTAVE and rounded.
    """

    counts: Counter[int] = field(default_factory=Counter)
    areas: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    edge_count: int = 0

    def add_objects(self, table: pd.DataFrame) -> None:
        """Add the rows of `table`, which has OBJECT_COLUMNS."""
        self.edge_count += int(table["touches_edge"].sum())
        inner = table[~table["touches_edge"]]
        bins = np.rint(BINS_PER_OCTAVE * np.log2(inner["equivalent_diameter"].to_numpy())).astype(int)
        for key, count, area in inner["area"].groupby(bins).agg(["size", "sum"]).itertuples():
            self.counts[key] += count
            self.areas[key] += area

    def compute_quantile(self, fraction: float) -> float:
        """Return the diameter that `fraction` of the objects do not exceed, to within 0.6%."""
        keys, counts = zip(*sorted(self.counts.items()), strict=True)
        return float(2 ** (keys[np.searchsorted(np.cumsum(counts), fraction * sum(counts))] / BINS_PER_OCTAVE))


class DistributionKey(NamedTuple):
    """The index of a class from 0, and the unit of its diameters. Images in other units are counted separately."""

    class_index: int
    unit: str


@dataclass(frozen=True)
class ObjectMeasurer:
    """Measures the maps in `directory`, whose classes are those of `legend`."""

    directory: RecordedFiles[MapRecord]
    legend: Legend

    def update_regions(self, record: MapRecord, polygon_name: str | None) -> None:
        """Save the regions of the map of `record`, and its polygons if they have a name, unless it lists them."""
        names = [name for name in (self._get_regions_name(record), polygon_name) if name]
        if {*names} <= record.file_hashes.keys():
            return
        with ExitStack() as files:
            regions_file, writer = files.enter_context(open_atomic(self.directory.get_path(names[0]))), None
            if polygon_name:
                output = prepare_polygon_output(self.directory.get_path(polygon_name))
                writer = files.enter_context(open_polygon_writer(output, record.geometry, self.legend))
            object_count = 0
            for slice_index, batch in self._find_regions(record, with_outlines=bool(writer)):
                np.save(regions_file, slice_index)
                np.save(regions_file, batch.regions)
                if writer:
                    table = self._build_table(record, slice_index, batch.regions, object_count)
                    columns = {name: table[name].tolist() for name in (*POLYGON_COLUMNS, "page") if name in table}
                    writer.write_regions(batch, columns, slice_index)
                object_count += len(batch.regions)
        record.file_hashes = {**record.file_hashes, **{name: self.directory.hash_file(name) for name in names}}
        self.directory.write_record(record)

    def write_table(self, output: Output, records: Mapping[str, MapRecord]) -> dict[DistributionKey, SizeDistribution]:
        """Write the objects of `records`, which are by image and have their regions. Return their distributions."""
        columns = OBJECT_COLUMNS + ["page"] * any(record.pages for record in records.values())
        columns += VOLUME_COLUMNS * any(record.geometry.volume is not None for record in records.values())
        if any(record.geometry.transform for record in records.values()):
            columns += ["map_x", "map_y", *GEOREFERENCE_COLUMNS]
        distributions = defaultdict[DistributionKey, SizeDistribution](SizeDistribution)
        with output.open() as file:
            file.write(f"{format_csv_line(columns)}\n".encode())
            for image, record in records.items():
                object_count = 0
                for slice_index, regions in self._read_regions(record):
                    table = self._build_table(record, slice_index, regions, object_count).assign(image=image)
                    rows = table.reindex(columns=columns, fill_value="").itertuples(index=False, name=None)
                    file.writelines(f"{format_csv_line(row)}\n".encode() for row in rows)
                    for class_index in np.unique(regions["class_index"]).tolist():
                        key = DistributionKey(class_index - 1, (record.geometry.volume or record.geometry).length_unit)
                        distributions[key].add_objects(table[regions["class_index"] == class_index])
                    object_count += len(regions)
        return dict(sorted(distributions.items()))

    def _get_regions_name(self, record: MapRecord) -> str:
        return self.directory.get_private_name(record.raster_name, REGIONS_EXTENSION)

    def _find_regions(self, record: MapRecord, with_outlines: bool) -> Iterator[tuple[int, RegionBatch]]:
        """Yield the slice index and each batch of regions of a map. Masked and unknown pixels form none."""
        class_indices = np.zeros(np.iinfo(self.legend.dtype).max + 1, np.uint8)
        class_indices[self.legend.values] = range(1, len(self.legend.values) + 1)
        if volume := record.geometry.volume:
            with open_volume(self.directory.get_path(record.raster_name), raw=True) as labels:
                batches = iter_regions(lambda index: labels.stored[index][..., 0], volume.shape, class_indices.take)
                yield from ((0, batch) for batch in batches)
            return
        for slice_index in range(len(record.pages) or 1):
            with open_saved_raster(self.directory.get_path(record.raster_name), slice_index) as class_map:

                def read_block(index: BlockIndex) -> np.ndarray:
                    return class_map.read_region(index[0], index[1])[..., 0]

                describe_parts = trace_parts if with_outlines else None
                batches = iter_regions(read_block, record.geometry.shape, class_indices.take, describe_parts)
                yield from ((slice_index, batch) for batch in batches)

    def _read_regions(self, record: MapRecord) -> Iterator[tuple[int, np.ndarray]]:
        filesystem, path = open_filesystem(location := self.directory.get_path(self._get_regions_name(record)))
        with translate_storage_errors(location), filesystem.open(path, "rb") as file:
            while file.tell() < file.size:
                yield int(np.load(file)), np.load(file)

    def _build_table(self, record: MapRecord, slice_index: int, regions: np.ndarray, object_count: int) -> pd.DataFrame:
        """Return the columns of `regions` but for `image`. Their numbers follow the `object_count` earlier ones."""
        names = np.array(self.legend.names, object)[regions["class_index"] - 1]
        columns = {"class": names, "object": object_count + 1 + np.arange(len(regions))}
        table = pd.DataFrame(columns | _measure_regions(regions, record.geometry))
        return table.assign(page=record.pages[slice_index]) if record.pages else table


def _measure_regions(regions: np.ndarray, geometry: MapGeometry) -> dict[str, Any]:
    grid = geometry.volume or geometry
    shapes, starts, stops = compute_shapes(regions, grid.spacing), regions["start"], regions["stop"]
    columns = {
        "area": shapes.sizes,
        "unit": geometry.area_unit,
        "equivalent_diameter": shapes.equivalent_diameters,
        "axis_major_length": shapes.axis_lengths[:, 0],
        "axis_minor_length": shapes.axis_lengths[:, -1],
        "orientation": shapes.orientations,
        "centroid_y": shapes.centroids[:, -2],
        "centroid_x": shapes.centroids[:, -1],
        "touches_edge": (np.hstack([starts, stops]) == grid.visible_box).any(axis=1),
        "pixels": regions["pixel_count"],
    }
    if geometry.volume:
        columns |= {
            "volume": shapes.sizes,
            "axis_middle_length": shapes.axis_lengths[:, 1],
            "centroid_z": shapes.centroids[:, 0],
        }
    if georeference := geometry.georeference:
        y, x = (shapes.centroids / geometry.spacing + 0.5).T
        columns["map_x"], columns["map_y"] = georeference.transform @ np.stack([x, y, np.ones_like(x)])
    return columns | geometry.build_box_columns(starts, stops) | geometry.build_ground_columns(starts, stops)
