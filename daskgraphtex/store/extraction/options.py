"""Options that a store keeps between runs: labels, groups, tiling and reading persist until the user changes them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ...config.lengths import format_length
from ...config.options import EACH_BAND, DiscoveryOptions, ReadOptions, UpdateOptions, format_flags
from ...datasets.collection import COLLECTION_COLUMNS, GEOREFERENCE_COLUMNS, Collection, iter_sources, sample_indices
from ...datasets.discovery import Images, StoredOptions, discover_collection
from ...datasets.tiles import FILE_VERSION_COLUMNS
from ...descriptors.base import Descriptor, RecordedDescriptor
from ...descriptors.record import ASSUMED_SIZE_KEY, is_pretrained, parse_read_options
from ...errors import Refused
from ...formatting import format_count
from ...images.resampling import is_same_size
from ...images.source import FileMapper, open_image
from ...images.tiling import SLIDE_TILE_SIZE, Tiling
from ...io.storage import resolve_location
from ...progress import log_info
from ..reader import Store, StoreHeader
from ..schema import PIXEL_SIZE, STAMP

MAX_BAND_COUNT = 512
# The keys of `StoreHeader.discovery_options`, which are part of the store format, with the column that they fill.
# Giving one option of a set clears the stored values of the others.
DISCOVERY_KEYS = (
    ("label", ("label_pattern", "label_column", "annotations")),
    ("group", ("group_pattern", "group_column", "no_groups")),
    *(("", (key,)) for key in ("problem", "decimal", "include", "exclude")),
)


def format_band_name(name: str, band: object) -> str:
    """Return the name under which the descriptor `name` is stored for one `band`."""
    return f"{name}_band{band}"


def record_descriptors(
    descriptors: Mapping[str, Descriptor],
    read_options: Mapping[str, ReadOptions],
    collection: Collection,
    is_size_assumed: bool = False,
) -> dict[str, RecordedDescriptor]:
    """Return the descriptors to store, by name. One with `channel="each"` becomes one descriptor for each band."""
    recorded = {}
    for name, descriptor in descriptors.items():
        options = read_options[name]
        bands = (
            range(_count_bands(collection, 0 if options.volumes else options.page))
            if options.channel == EACH_BAND
            else ()
        )
        band_options = {format_band_name(name, band): replace(options, channel=band) for band in bands}
        for stored_name, stored_options in (band_options or {name: options}).items():
            recorded[stored_name] = RecordedDescriptor.from_descriptor(descriptor, stored_options)
            if is_size_assumed and stored_options.pixel_size:
                recorded[stored_name].record[ASSUMED_SIZE_KEY] = True
    return recorded


def should_infer_resolution(store: Store | None, options: UpdateOptions) -> bool:
    """Return whether this run chooses the resolution. A store chooses once, and one that has none keeps its meaning."""
    if not store or not store.header.descriptors:
        return True
    has_resolution = any("reading_resolution" in store.read_record(name) for name in store.header.descriptors)
    return options.forget_reading and (options.replace or has_resolution)


def is_pixel_size_assumed(store: Store | None, read_options: ReadOptions, collection: Collection) -> bool:
    """Return whether the pixel size of this run was inferred, now or earlier, and was never the user's."""
    if not read_options.pixel_size:
        return "pixel_size" in collection.inferred_scale
    records = map(store.read_record, store.header.descriptors) if store else ()
    assumed_sizes = [record["reading_pixel_size"] for record in records if ASSUMED_SIZE_KEY in record]
    return read_options.pixel_size in assumed_sizes


def describe_mixed_pixel_sizes(store: Store) -> list[str]:
    """Return a warning if the present rows of `store`, which were not resampled, have different pixel sizes."""
    sizes = store.read_column(PIXEL_SIZE)
    if sizes.any():
        sizes = sizes[(sizes > 0) & store.read_column("present")] * 1e-6
    if not sizes.any() or is_same_size(sizes.min(), sizes.max()):
        return []
    finest, coarsest = format_length(sizes.min()), format_length(sizes.max())
    remedy = f"To compare them at one scale, pass --resolution {coarsest} --replace."
    return [f"This store has no resolution, and its pixel sizes range from {finest} to {coarsest}. {remedy}"]


def _count_bands(collection: Collection, page: int | None) -> int:
    """Return the largest number of bands, without alpha, in a sample of the images."""
    band_count = 1
    for source, _ in iter_sources(collection.root, collection.rows.iloc[sample_indices(len(collection.rows), 5)]):
        with suppress(Exception), open_image(source, page) as image:  # the task that reads the file records the error
            band_count = max(band_count, image.samples.shape[2] - image.has_alpha)
    if band_count > MAX_BAND_COUNT:
        raise Refused(
            f"These images have {band_count} bands, and the limit is {MAX_BAND_COUNT}. Pick some with --channel."
        )
    return band_count


def restore_read_options(
    store: Store | None, descriptors: Mapping[str, Descriptor], overrides: ReadOptions, forget_reading: bool
) -> dict[str, ReadOptions]:
    """Return the read options of each of `descriptors`: `overrides`, with stored values where it has none.

    A descriptor that is not stored yet takes the values of the first one that is, or else of the newest.
    """
    if not store or not (header := store.header).descriptors:
        return dict.fromkeys(descriptors, overrides)
    variants = ((name, variant) for name in descriptors for variant in (format_band_name(name, 0), name))
    stored_names = {name: variant for name, variant in variants if variant in header.descriptors}
    default_name = next(iter(stored_names.values()), header.descriptors[-1])
    read_options, flags = {}, []
    for name in descriptors:
        stored_name = stored_names.get(name, default_name)
        stored = parse_read_options(store.read_record(stored_name)).to_descriptor_record()
        is_size_assumed = ASSUMED_SIZE_KEY in store.read_record(stored_name)
        if stored_name != name and stored_name.endswith(format_band_name("", stored["channel"])):
            stored["channel"] = EACH_BAND
        keys = [] if forget_reading else [key for key in stored if getattr(overrides, key) is None]
        restored = {key: stored[key] for key in keys if stored[key] is not None}
        restored.pop("page" if overrides.volumes else "volumes" if overrides.page is not None else "", None)
        if header.is_float_white_explicit and not overrides.float_white:
            restored["float_white"] = header.float_white
        if is_size_assumed and overrides.resolution not in (None, stored.get("resolution")):
            restored.pop("pixel_size", None)  # it stood for the inferred resolution
        read_options[name] = replace(overrides, **restored)
        if is_size_assumed:
            restored.pop("pixel_size", None)
        flags += format_flags(restored)
    if flags:
        log_info(f"Reading with {' '.join(dict.fromkeys(flags))}, as before.")
    return read_options


def restore_precision(store: Store, descriptors: Mapping[str, Descriptor]) -> dict[str, Descriptor]:
    """Return `descriptors`, with `precision=float32` in place of "auto" for each network that `store` holds so."""
    restored = dict(descriptors)
    for name, descriptor in descriptors.items():
        records = map(store.read_record, {name, format_band_name(name, 0)} & {*store.header.descriptors})
        is_float32 = any(is_pretrained(record) and record.get("precision") == "float32" for record in records)
        if is_float32 and (settings := descriptor.to_dict()).get("precision") == "auto":
            restored[name] = descriptor.parse(settings | {"precision": "float32"})
    return restored


def format_tiling_flags(read_options: ReadOptions) -> str:
    """Return the flags of the read options that determine which tiles and regions a file has."""
    values = {key: value for key, value in read_options.to_descriptor_record().items() if key != "range"}
    return " ".join(format_flags(values))


def rediscover_collection(
    images: Images,
    overrides: DiscoveryOptions,
    read_options: ReadOptions,
    store: Store | None,
    file_mapper: FileMapper,
    infer_resolution: bool = False,
) -> Collection:
    """Discover the collection, with the options of `store` wherever `overrides` has none."""
    infer_volumes = infer_resolution or not store or not store.read_column("width").any()  # else a store keeps its kind
    discover = partial(
        discover_collection, file_mapper=file_mapper, infer_resolution=infer_resolution, infer_volumes=infer_volumes
    )
    if not store or not store.header.row_count:
        return discover(images, overrides, read_options, slide_tile_size=SLIDE_TILE_SIZE)
    header, restored, overridable_columns = store.header, dict[str, Any](), set[str]()
    for column, keys in DISCOVERY_KEYS:
        if all(getattr(overrides, key) in (None, False) for key in keys):
            restored |= {key: header.discovery_options[key] for key in keys if key in header.discovery_options}
            overridable_columns |= {column} - {*header.manifest_columns}  # a manifest's new column takes precedence
    if not any(Tiling.from_options(overrides)):
        restored |= {"tiles": header.tiles, "tile_size": header.tile_size, "regions": header.regions}
    is_same_manifest = isinstance(images, str | os.PathLike) and resolve_location(images) == header.manifest
    if is_same_manifest and header.manifest_root and overrides.root is None:
        restored["root"] = header.manifest_root
    options, tile_rows = DiscoveryOptions.parse(overrides.to_dict() | restored), None
    tiling = Tiling.from_options(options)
    tiling = tiling._replace(keeps_glass=tiling.has_tiles and header.keeps_glass)
    is_same_tiling = tiling == Tiling.from_options(header) and not infer_resolution
    if is_same_tiling and header.has_positions and header.tiling_flags == format_tiling_flags(read_options):
        columns = [*FILE_VERSION_COLUMNS, "tile", "top", "left"]
        columns += [name for name in GEOREFERENCE_COLUMNS if name in header.columns]
        tile_rows = store.read_columns(columns)[store.read_column("present")]
    stored = StoredOptions(
        header.source, header.mask_location, overridable_columns, restored, tile_rows, header.has_slides
    )
    slide_tile_size = None if header.keeps_glass else SLIDE_TILE_SIZE
    collection = discover(
        images, options, read_options, tiling=tiling, stored_options=stored, slide_tile_size=slide_tile_size
    )
    if overrides.masks is None:
        restored["masks"] = collection.options.masks
    if applied := {key: value for key, value in restored.items() if value and getattr(collection.options, key)}:
        collection.notes.append(f"Used {' '.join(format_flags(applied))}, as before.")
    return collection


def get_discovery_fields(header: StoreHeader, collection: Collection) -> dict[str, Any]:
    """Return the fields of `StoreHeader` that record how `collection` was discovered."""
    options, root, stored = collection.options, collection.root, dict[str, Any]()
    for column, keys in DISCOVERY_KEYS:
        values = {key: getattr(options, key) for key in keys}
        if all(value in (None, False) for value in values.values()):  # as when a directory follows its manifest
            values = {key: header.discovery_options.get(key) for key in keys if key == f"{column}_column"}
        stored |= {key: list(value) if isinstance(value, tuple) else value for key, value in values.items() if value}
    return {
        "source": root,
        "has_slides": collection.has_slides,
        "keeps_glass": header.keeps_glass and bool(header.row_count),
        "discovery_options": stored,
        "mask_location": "." if options.masks == root else (options.masks or "").removeprefix(f"{root}/"),
        "manifest": collection.manifest or header.manifest,
        "manifest_root": (root if options.root else "") if collection.manifest else header.manifest_root,
    }


def restore_manifest_values(
    header: StoreHeader, collection: Collection, stored: pd.DataFrame, store_rows: np.ndarray, notes: list[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows of `collection` as they are to be stored, and the columns whose values come from a manifest.

    A manifest does not change a column that it lacks. Values that are inferred from paths never replace a manifest's.

    Parameters
    ----------
    stored : the listing and the user's columns of the store.
    store_rows : the index in `stored` of each row of `collection`, or −1 for a new row.
    notes : receives a message for each column that keeps its stored values.
    """
    renamed = {name: f"manifest_{name}" for name in header.get_reserved_names() - {*COLLECTION_COLUMNS, STAMP}}
    table = collection.rows.rename(columns=renamed).assign(present=True)
    options, is_known, is_manifest = collection.options, store_rows >= 0, collection.manifest_columns is not None
    listed_columns = {renamed.get(name, name) for name in collection.manifest_columns or ()}
    manifest_columns = listed_columns - {"mask"} | ({"group"} if is_manifest and any(collection.tiling) else set())
    candidates = {"label", "group", *header.columns} - listed_columns - {*GEOREFERENCE_COLUMNS}
    if options.label_pattern is not None or options.label_column or options.annotations:
        candidates.discard("label")
    if options.group_pattern is not None or options.group_column or options.no_groups:
        candidates.discard("group")
    for name in sorted(candidates if is_manifest else candidates & {*header.manifest_columns}):
        old_values = stored[name].to_numpy()[store_rows[is_known]]
        values = np.array(table[name] if name in table else [""] * len(table), object)
        is_equal = old_values == values[is_known]
        if not old_values.any() or is_equal.all():
            continue
        is_renamed = table["image"].to_numpy()[is_known] != stored["image"].to_numpy()[store_rows[is_known]]
        if (is_equal | (old_values == "") | is_renamed).all() and values.any():
            old_values = np.where(is_renamed, values[is_known], old_values)  # consistent paths extend the manifest
        elif not is_manifest:
            is_grouped_tile = (table["tile"] != "") & (name == "group")
            values = np.array(table["parent"].where(is_grouped_tile, ""), object)
        values[is_known] = old_values
        table[name] = values
        manifest_columns |= {name} & {*header.manifest_columns}
        blank_count = int((values[~is_known] == "").sum())
        suffix = f"; {format_count(blank_count, 'new row has', 'new rows have')} none" if blank_count else ""
        notes.append(f"Kept each row's {name} from before{suffix}.")
    return table, sorted(manifest_columns)
