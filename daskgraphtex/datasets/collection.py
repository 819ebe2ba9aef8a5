"""A collection: its rows, and the conversions between their ids and the paths of their files."""

import os
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd

from ..config.options import DiscoveryOptions
from ..formatting import format_count, format_list
from ..io.storage import is_url, resolve_location
lazy from ..images.source import MISSING_MASK, ImageSource  # evaluation uses this module without the decoders
lazy from ..images.tiling import Tiling

# `parent` is the id of a row's whole image, and `file` its path where that differs. `top` and `left` are a tile's first
# pixel, and 0 for a whole image or a region. `bytes` and `modified` cover the mask too.
COLLECTION_COLUMNS = ("image", "label", "group", "file", "mask", "tile", "bytes", "modified", "parent", "top", "left")
GEOREFERENCE_COLUMNS = ("map_left", "map_top", "map_right", "map_bottom", "map_crs")  # of a GeoTIFF's tiles or regions
FLOAT_FORMAT_PATTERN = (
    r"(?i)\.(?:tiff?|btf|tf[28]|qptiff|zarr|pfm)$"  # matches the paths of files that can have floating-point pixels
)
MAX_SORTED_NAMES = 10_000


@dataclass
class Collection:
    """The rows that `discover_collection` found under `root`, and how they were tiled and labelled."""

    root: str
    rows: pd.DataFrame  # COLLECTION_COLUMNS, the split, a manifest's extra columns, `_stamp`, any GEOREFERENCE_COLUMNS
    options: DiscoveryOptions
    tiling: Tiling
    notes: list[str] = field(default_factory=list)
    manifest: str = ""
    manifest_columns: tuple[str, ...] | None = None  # of a manifest or a DataFrame, without the paths
    has_slides: bool = False
    inferred_scale: dict[str, Any] = field(default_factory=dict)  # the values of `ReadOptions` that discovery chose
    has_volumes: bool = False

    @property
    def may_have_floats(self) -> bool:
        return not self.has_volumes and bool(
            match_paths(self.rows[mark_first_rows(self.rows)], FLOAT_FORMAT_PATTERN).any()
        )

    def format_summary(self) -> list[str]:
        """Return lines with the counts of rows, classes, groups and splits, and the notes."""
        counts, details = {}, []
        for title, column, limit in (("Classes", "label", 20), ("Groups", "group", 4), ("Split", "split", 4)):
            if column in self.rows:
                sizes = self.rows[column].value_counts(sort=False)
                named_sizes = sizes.drop("", errors="ignore")
                names = sort_naturally(named_sizes.index.sort_values()[:MAX_SORTED_NAMES])[:limit]
                counts[column] = count = len(named_sizes)
                text = format_list((f"{name} ({sizes[name]})" for name in names), limit)
                text += f" and {count - limit} more" if count > limit else ""
                text += f"; {sizes['']} with no {column}" if "" in sizes else ""
                details += [f"{title}: {text}"] if count else []
        unit = (
            "region"
            if self.tiling.regions
            else "tile"
            if any(self.tiling)
            else "volume"
            if self.has_volumes
            else "image"
        )
        classes = format_count(counts["label"], "class") if counts["label"] else "no labels"
        groups = format_count(counts["group"], "group") if counts["group"] else "no groups"
        heading = f"Found {format_count(len(self.rows), unit)}, {classes} and {groups} in {self.root}"
        return [heading, *(f"  {line}" for line in (*details, *dict.fromkeys(self.notes)))]


def find_column_name(columns: Container[str], name: str) -> str | None:
    """Return the one of `columns` that a user calls `name`, which may be a manifest's header before normalization."""
    normalized = "_".join(re.findall(r"[^\W_]+", name.lower()))
    return next((candidate for candidate in (f"manifest_{normalized}", name, normalized) if candidate in columns), None)


def mark_first_rows(rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of the `rows` that are whole images, or the first tile or region of one."""
    if not (is_tile := (rows["tile"] != "").to_numpy()).any():
        return ~is_tile
    return ~(is_tile & rows["parent"].duplicated().to_numpy())


def build_row_ids(rows: pd.DataFrame) -> pd.Series:
    """Return the id of each of `rows`, from its `parent` and `tile`."""
    return rows["parent"].where(rows["tile"] == "", rows["parent"] + "#" + rows["tile"])


def match_paths(rows: pd.DataFrame, pattern: str) -> np.ndarray:
    """Return a mask of the `rows` in whose file's path the regular expression `pattern` is found."""
    return rows["file"].where(rows["file"] != "", rows["parent"]).str.contains(pattern).to_numpy(bool)


def iter_sources(root: str, rows: pd.DataFrame) -> Iterator[tuple[ImageSource, str]]:
    """Yield the source and the tile name of each of `rows`, which are a collection's or a store's."""

    def resolve(path: str) -> str:
        return path if path in ("", MISSING_MASK) else resolve_path(root, path)

    hashes = rows["hash"].tolist() if "hash" in rows else [""] * len(rows)
    columns = (rows[name].tolist() for name in ("parent", "file", "mask", "tile", "bytes"))
    for parent, file, mask, tile, size, content_hash in zip(*columns, hashes, strict=True):
        yield ImageSource(resolve(decode_path(file) or parent), resolve(decode_path(mask)), size, content_hash), tile


def resolve_path(root: str, path: str) -> str:
    """Return the location of `path`, which is relative to `root`, absolute, or a URL."""
    return resolve_location(path) if is_url(path) or os.path.isabs(path) else f"{root.removesuffix('/')}/{path}"


def find_common_prefix(paths: list[list[str]]) -> list[str]:
    """Return the leading components that all `paths` share. `posixpath.commonpath` would collapse a URL's "//"."""
    pairs = zip(min(paths, default=[]), max(paths, default=[]), strict=False)
    return [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def to_image_id(path: str) -> str:
    """Return `path` in Unicode NFC, with backslash escapes for bytes that are not valid UTF-8."""
    if path.isascii():
        return path
    return unicodedata.normalize("NFC", os.fsencode(path).decode("utf-8", "backslashreplace"))


def encode_path(path: str) -> str:
    """Percent-encode `path`, so that it can be stored as text whatever its bytes."""
    return quote(path, safe=f"/: {MISSING_MASK}", errors="surrogateescape")


def decode_path(path: str) -> str:
    """Invert `encode_path`."""
    return unquote(path, errors="surrogateescape")


def sample_indices(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(int)


def sort_naturally[T](names: Iterable[T]) -> list[T]:
    """Sort `names` with their numbers compared by value, so that 2 precedes 10.

    natsort always decomposes accents, so it would order such names differently from the classes of an evaluation and
    of a model, which are sorted by code point.
    """

    def build_key(name: T) -> list[tuple[int, str]]:
        parts = re.split("0*([0-9]+)", str(name))
        return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]

    return sorted(names, key=build_key)
