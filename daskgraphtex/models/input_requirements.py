"""Inferring a model's input requirements from its training rows, and checking stored rows against them."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..config.lengths import format_length
from ..descriptors.base import BUILT_IN_DESCRIPTORS, find_descriptor_class, get_loaded_class
from ..descriptors.record import parse_read_options
from ..evaluation.source import FeatureSource
from ..features.selection import Selection
from ..images.requirements import InputRequirements
from ..images.resampling import TOLERANCE
from ..images.tiling import Tiling
from ..store.reader import Store
from ..store.schema import PIXEL_SIZE

MIN_FRACTION = 0.05  # a model does not support a type of image that is rarer than this in training


def infer_input_requirements(source: FeatureSource, selection: Selection, rows: np.ndarray) -> InputRequirements:
    """Return the requirements of a model that is trained on `selection` in these `rows` of `source`."""
    records = [part.record for part in selection.parts if part.record]
    kinds = [record["descriptor"] for record in records]
    # A custom descriptor that is not imported has no class, and may use anything.
    classes = [(find_descriptor_class if kind in BUILT_IN_DESCRIPTORS else get_loaded_class)(kind) for kind in kinds]
    uses_colour = any(cls is None or cls.sees_colour for cls in classes)
    requirements = InputRequirements(
        needs_brightness=any(cls is None or cls.needs_brightness for cls in classes),
        ranged=any(record["reading_range"] for record in records),
        resolution=parse_read_options(records[0]).resolution_metres if records else None,
    )
    if source.origin:
        return _add_store_requirements(requirements, source.origin.table.store, source.origin.rows[rows], uses_colour)
    attributes = source.array_table.get_image_attributes(selection.descriptor_names) if source.array_table else {}
    colour = False if uses_colour and attributes.get("grey") else None
    return replace(requirements, colour=colour, float_white=attributes.get("float_white") or None)


def _add_store_requirements(
    requirements: InputRequirements, store: Store, rows: np.ndarray, uses_colour: bool
) -> InputRequirements:
    header, tiling = store.header, Tiling.from_options(store.header)
    hashes, appearances = pd.Series(store.read_column("hash")), store.read_appearances()
    appearances = appearances[hashes.isin(hashes.iloc[rows]).to_numpy() & (appearances["side"] > 1)]
    if len({repr(parse_read_options(store.read_record(name)).to_dict()) for name in header.descriptors}) > 1:
        appearances = appearances[:0]  # they were measured under only one of the read options
    masked_fraction = header.has_masks * (store.read_column("mask")[rows] != "").mean()
    # Missing pixels in a georaster, or in a tiled image, do not mean that its rows are cut-outs.
    if len(appearances) and not tiling.has_tiles and (store.read_column("format")[rows] != "TIFF").any():
        masked_fraction = max(masked_fraction, appearances["masked"].mean())
    colour_fraction = appearances["colour"].mean() if len(appearances) and uses_colour else 0.5
    sides = tuple(_get_range(store.read_column(name)[rows]) for name in ("height", "width"))
    needs_same_depth = requirements.ranged and requirements.needs_brightness
    return replace(
        requirements,
        tiles=tiling.tiles,
        tile_size=tiling.tile_size,
        sides=sides if tiling.has_tiles else (),
        image_sides=() if any(tiling) else sides,
        masked=bool(masked_fraction > 1 - MIN_FRACTION),
        colour=None if MIN_FRACTION <= colour_fraction <= 1 - MIN_FRACTION else bool(colour_fraction > MIN_FRACTION),
        bits=tuple(np.unique(store.read_column("bits")[rows]).tolist()) if needs_same_depth else (),
        levels=_get_range(appearances["level"]) if len(appearances) else None,
        float_white=header.float_white,
        regions=tiling.regions,
    )


def _get_range(values: np.ndarray) -> tuple[int, int]:
    return int(values.min()), int(values.max())


def list_mismatch_reasons(requirements: InputRequirements, store: Store) -> np.ndarray:
    """Return why each row of `store` fails `requirements`, or "" where it meets them."""
    table = store.read_columns(["hash", "mask", "bits", "height", "width"])
    appearances = pd.DataFrame(store.read_appearances()).assign(hash=table["hash"]).query("side > 1")
    table = table.merge(appearances.drop_duplicates("hash"), "left", on="hash").assign(has_mask=table["mask"] != "")
    properties = table[["bits", "height", "width", "has_mask", "masked", "colour", "level"]].fillna(-1)
    indices, distinct_properties = pd.MultiIndex.from_frame(properties.astype(int)).factorize()

    def get_reason(bits: int, height: int, width: int, has_mask: int, masked: int, colour: int, level: int) -> str:
        if colour < 0:  # the row has no fingerprint, so its colour and level are unknown
            reason = replace(requirements, colour=None, levels=None).get_mismatch_reason(bits, bool(has_mask), False, 0)
        elif requirements.colour is False and colour:
            reason = "it is in colour, and the model was trained on grey; predict from the images, which converts them"
        else:
            reason = requirements.get_mismatch_reason(bits, bool(has_mask or masked), bool(colour), level)
        return reason or requirements.get_size_mismatch_reason(height, width)

    reasons = np.array([get_reason(*values) for values in distinct_properties], object)[indices]
    records = map(store.read_record, store.header.descriptors)
    if requirements.resolution and not any(record.get("reading_resolution") for record in records):
        sizes = store.read_column(PIXEL_SIZE) * 1e-6
        remedy = "predict from the images, which resamples them"
        is_mismatch = (sizes > 0) & ~np.isclose(sizes, requirements.resolution, TOLERANCE, atol=0)
        reasons[is_mismatch] = f"its pixel size is not the model's {format_length(requirements.resolution)}; {remedy}"
    return reasons
