"""The fraction of each class in each stored slice of a saved map of a volume: its profile along z."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ..images.volume_source import open_volume
from .annotations import Legend
from .intervals import normalize_counts
from .measurement import MapRecord
from .output_records import RecordedFiles

PROFILE_FILE_NAME = "profile.csv"
PROFILE_COLUMNS = ["image", "z", "position", "unit", "class", "value", "pixels", "fraction"]


def update_profile(directory: RecordedFiles[MapRecord], record: MapRecord, legend: Legend) -> None:
    """Count the classes in each slice of the map of `record`, unless it has these counts or is of no volume."""
    if not record.geometry.volume or record.profile_counts:
        return
    (depth, height, width), counts = record.geometry.volume.shape, []
    with open_volume(directory.get_path(record.raster_name), raw=True) as class_map:
        for index in range(depth):
            values = class_map.stored[slice(index, index + 1), slice(0, height), slice(0, width)]
            counts.append(np.bincount(values.ravel(), minlength=max(legend.values) + 1)[legend.values].tolist())
    record.profile_counts = counts
    directory.write_record(record)


def build_profile(records: Mapping[str, MapRecord], legend: Legend) -> pd.DataFrame:
    """Return PROFILE_COLUMNS for each class in each slice of the volumes among `records`, which are by image."""
    tables = []
    for image, record in records.items():
        if volume := record.geometry.volume:
            counts = np.array(record.profile_counts)
            z = np.arange(len(counts)).repeat(len(legend.names))
            columns = {"image": image, "z": z, "position": z * volume.spacing[0], "unit": volume.length_unit}
            columns |= {"class": legend.names * len(counts), "value": legend.values * len(counts)}
            tables.append(
                pd.DataFrame(columns | {"pixels": counts.ravel(), "fraction": normalize_counts(counts).ravel()})
            )
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=PROFILE_COLUMNS)
