"""`verify`: report a store's corrupt chunks, stale rows and changed files."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ..errors import DamagedStore, Refused
from ..io.storage import PathLike
from .reader import Store
from .recovery import RowRange, find_corrupt_chunks, inspect_stripes, list_stripes, open_writer, repair_damage
lazy from ..datasets.collection import COLLECTION_COLUMNS, iter_sources
lazy from ..images.source import compute_content_hash, map_in_threads  # it loads the decoders


@dataclass
class Damage:
    """Rows of one array that `verify` found missing, corrupted or stale, and their ids."""

    array: str
    rows: range
    images: list[str]  # empty if the ids themselves are lost


def verify(store: PathLike, repair: bool = False, *, hashes: bool = False) -> list[Damage]:
    """Read every chunk of `store`, and return the damage.

    Parameters
    ----------
    repair : reset the damaged rows, so that the next `extract` recomputes them.
    hashes : also read every image file. A row whose file has changed is reported as damage to the array "hash".
    """
    reader = Store.open(store)
    if not repair:
        return _list_damage(reader, _inspect_store(reader)) or (_find_changed_files(reader) if hashes else [])
    with open_writer(reader.location) as writer:
        damages = _list_damage(writer, damaged_ranges := _inspect_store(writer))
        repair_damage(writer, damaged_ranges)
        changed_files = _find_changed_files(writer) if hashes else []
        writer.reset_rows(np.array([row for damage in changed_files for row in damage.rows], int))
        writer.commit()
    return damages + changed_files


def _inspect_store(store: Store) -> set[RowRange]:
    for name in store.header.descriptors:  # a repair needs the descriptor's metadata and feature names
        try:
            store.read_feature_labels(name, "feature")
            store.read_feature_labels(name, "block")
        except DamagedStore:
            cause = f'The feature names of "{name}" in {store.location} are damaged.'
            raise DamagedStore(f"{cause} Extract again with --replace.") from None
    corrupt_chunks = find_corrupt_chunks(store, store.header.get_row_columns() if store.header.row_count else ())
    return corrupt_chunks.union(*inspect_stripes(store, list_stripes(store), include_unfinished=False).values())


def _list_damage(store: Store, damaged_ranges: set[RowRange]) -> list[Damage]:
    damages = [Damage(path, range(start, stop), []) for path, start, stop in sorted(damaged_ranges)]
    for damage in damages:
        with suppress(DamagedStore):
            damage.images = store.read_column("image", slice(damage.rows.start, damage.rows.stop)).tolist()
    return damages


def _find_changed_files(store: Store) -> list[Damage]:
    """Hash the file of each present row, and return each run of consecutive rows whose stored hash differs."""
    table, root = store.read_columns([*COLLECTION_COLUMNS, "hash", "present"]), store.header.source
    table = table[table["present"].astype(bool) & (table["hash"] != "")]
    hashes = np.array(map_in_threads(compute_content_hash, [source for source, _ in iter_sources(root, table)]), object)
    if len(unreadable_ids := table["image"][hashes == ""]):
        raise Refused(
            f"{len(unreadable_ids)} of the files in {root} cannot be read, such as {unreadable_ids.iloc[0]}. "
            "Run extract with the directory that holds the images now, then verify again."
        )
    rows = table.index[hashes != table["hash"]].to_numpy()
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else []
    return [Damage("hash", range(run[0], run[-1] + 1), table["image"][run].tolist()) for run in runs]
