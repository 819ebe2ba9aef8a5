"""The columns that formats 1 and 2 lack, derived from their ids. `migrations` stores them, and readers call this."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from .schema import DERIVED_COLUMNS, PIXEL_SIZE, VOLUME_COLUMNS


def rename_user_columns(names: Iterable[str]) -> dict[str, str]:
    """Return `{current_name: stored_name}` for a manifest's columns, which could have names that are now reserved."""
    names = list(names)
    renamed = {}
    for stored_name in names:
        name = stored_name
        while stored_name in DERIVED_COLUMNS and name in names:
            name = f"manifest_{name}"
        renamed[name] = stored_name
    return renamed


def derive_column(
    name: str, read_array: Callable[[str], np.ndarray], tile_size: int | None, crop: Sequence[int] | None
) -> np.ndarray:
    """Return the column `name` of `DERIVED_COLUMNS`. `read_array` reads a stored array, and `crop` is `--crop`."""
    tiles = read_array("tile")
    if name == PIXEL_SIZE:
        return np.zeros(len(tiles))
    if spec := VOLUME_COLUMNS.get(name):
        return np.full(len(tiles), spec.fill_value, object if spec.dtype is str else spec.dtype)
    pairs = zip(read_array("image"), tiles, strict=True)
    parents = np.array([image.removesuffix(f"#{tile}") if tile else image for image, tile in pairs], object)
    if name == "parent":
        return parents
    axis = ("top", "left").index(name)
    grid_indices = pd.Series(tiles, dtype=object).str.extract(r"^(\d+),(\d+)$")[axis].astype(float)
    sides = pd.Series(read_array(("height", "width")[axis])).groupby(parents).transform("max")  # 0 in a failed row
    offset = crop[1 - axis] if crop else 0
    return (offset + grid_indices * (tile_size or sides)).fillna(0).to_numpy(np.int64)
