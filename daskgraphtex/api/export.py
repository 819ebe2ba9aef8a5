"""`export`: stored features as CSV, Parquet or NumPy files."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO

import numpy as np
import pandas as pd
lazy import pyarrow
lazy import pyarrow.parquet

from ..errors import require_extra
from ..features.queries import find_usable_rows
from ..features.selection import Selection
from ..images.tiling import Tiling
from ..io.outputs import Output
from ..io.storage import PathLike
from ..io.tables import check_no_added_columns, format_csv_line, read_column_names
from ..store.schema import DERIVED_COLUMNS, PIXEL_SIZE, POSITION_COLUMNS
from ..store.table import StoreTable

Batches = Iterator[tuple[pd.DataFrame, np.ndarray]]  # the metadata and the features of each chunk's rows
LEADING_COLUMNS = ["image", "label", "group"]
NPZ_ARRAYS = ("features", "feature_names")


def export(store: PathLike, file: PathLike, features: str | None = None, where: str | None = None) -> int:
    """Write the extracted rows of `store` to a .csv, .parquet or .npz `file`, chunk by chunk. Return the row count.

    `features` is one selection, by default every descriptor, and `where` a condition on the rows.
    """
    header = (table := StoreTable.open(store)).store.header
    output = Output.from_path(file, "an export", WRITERS, partial(_is_export, table, file), [header.manifest])
    selection = Selection.parse_or_all(table, features)
    rows, _ = find_usable_rows(table, selection.descriptor_names, where)
    positions = POSITION_COLUMNS if any(Tiling.from_options(header)) else ()
    columns = [*LEADING_COLUMNS, *header.user_columns, *positions, *table.store.list_volume_columns()]
    metadata, parts = table.store.read_columns(columns), selection.parts
    if (pixel_sizes := table.store.read_pixel_sizes()) is not None:
        metadata[PIXEL_SIZE] = pixel_sizes
    names = [f"{part.name}/{name}" if len(parts) > 1 else name for part in parts for name in part.names]
    batches = ((metadata.iloc[chunk.rows], chunk.read()) for chunk, _ in table.get_chunks(selection, rows))
    with output.open() as stream:
        WRITERS[output.extension](stream, names, batches, len(rows))
    return len(rows)


def _is_export(table: StoreTable, path: PathLike, file: IO[bytes], extension: str) -> bool:
    """Return whether `file`, at `path`, is an export. Refuse one with columns that `table` cannot have supplied.

    A manifest can start with the same columns, but has no feature, such as "Q39.mean.0".
    """
    known_names = {*LEADING_COLUMNS, *DERIVED_COLUMNS, *table.store.header.user_columns}
    if extension == ".npz":
        names = list(np.load(file, allow_pickle=False))
        if not {*NPZ_ARRAYS, *LEADING_COLUMNS} <= {*names}:
            return False
        known_names |= {*NPZ_ARRAYS, "manifest_features"}
    else:
        names = read_column_names(file, extension)
        if not (feature_names := _find_feature_names(table, names)) or names[: len(LEADING_COLUMNS)] != LEADING_COLUMNS:
            return False
        known_names |= feature_names
    check_no_added_columns(path, [name for name in names if name not in known_names])
    return True


def _find_feature_names(table: StoreTable, names: list[str]) -> set[str]:
    """Return the `names` that are features of `table`, or that share a block prefix, as other stores' features do."""
    stored_names = {
        f"{prefix}{name}"
        for descriptor in table.store.header.descriptors
        for name in table.read_feature_labels(descriptor).names
        for prefix in ("", f"{descriptor}/")
    }
    blocks = {name: name.partition(".")[0] for name in names if re.fullmatch(r"\S+\.\w+", name)}
    block_sizes = Counter(blocks.values())
    return stored_names.intersection(names) | {name for name, block in blocks.items() if block_sizes[block] > 1}


def _write_csv(stream: IO[bytes], feature_names: list[str], batches: Batches, row_count: int) -> None:
    value_format = ",%.9g" * len(feature_names) + "\r\n"  # nine digits round-trip a float32
    for index, (metadata, features) in enumerate(batches):
        if index == 0:
            stream.write(f"{format_csv_line([*metadata, *feature_names])}\r\n".encode())
        for cells, values in zip(metadata.itertuples(index=False), features, strict=True):
            stream.write((format_csv_line(cells) + value_format % tuple(values.tolist())).encode())


def _write_parquet(stream: IO[bytes], feature_names: list[str], batches: Batches, row_count: int) -> None:
    require_extra("parquet", "Writing Parquet")
    writer = None
    for metadata, features in batches:
        columns = [pyarrow.array(values.tolist()) for _, values in metadata.items()]
        table = pyarrow.table([*columns, *np.ascontiguousarray(features.T)], names=[*metadata, *feature_names])
        writer = writer or pyarrow.parquet.ParquetWriter(stream, table.schema, use_dictionary=list(metadata))
        writer.write_table(table)
    if writer:
        writer.close()


def _write_npz(stream: IO[bytes], feature_names: list[str], batches: Batches, row_count: int) -> None:
    """Write the archive member by member, as `np.savez` would need all features in memory."""
    frames = []
    with zipfile.ZipFile(stream, "w") as archive:
        with archive.open("features.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, len(feature_names))}
            np.lib.format.write_array_header_2_0(member, header)
            for metadata, features in batches:
                member.write(np.ascontiguousarray(features, "<f4").data.cast("B"))
                frames.append(metadata)
        metadata = pd.concat(frames).rename(columns={"features": "manifest_features"})
        for name, values in (metadata.to_dict("list") | {"feature_names": feature_names}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(values))


WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".npz": _write_npz}
