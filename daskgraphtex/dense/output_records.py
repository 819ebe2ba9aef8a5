"""The records of an output directory: which files belong to each finished image, and whether they are unchanged."""

import hashlib
import json
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, replace

from ..datasets import listing
from ..errors import Refused
from ..io.storage import open_atomic, open_filesystem, translate_storage_errors
from ..io.stored_fields import StoredFields
from .measurement import RasterRecord
from .ome_zarr_output import ZARR_EXTENSION
from .output_layout import SIDECAR_EXTENSIONS, DirectoryLayout

RECORD_DIRECTORY = ".records"
PENDING_HASH = "?"  # stands for the hashes of the model and the files, while those files are being replaced


@dataclass(frozen=True)
class RecordedFiles[Record: RasterRecord]:
    """The files under `location`, by relative name. A record is written after its files."""

    location: str
    layout: DirectoryLayout[Record]

    def get_path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def get_private_name(self, map_name: str, extension: str = ".json") -> str:
        """Return the name of the record of `map_name`, or of the hidden file with `extension` beside that record."""
        return f"{RECORD_DIRECTORY}/{hashlib.sha256(map_name.encode()).hexdigest()[:32]}{extension}"

    def list_record_names(self) -> set[str]:
        filesystem, path = open_filesystem(location := self.get_path(RECORD_DIRECTORY))
        with translate_storage_errors(location), suppress(FileNotFoundError):
            names = map(posixpath.basename, filesystem.ls(path, detail=False))
            return {f"{RECORD_DIRECTORY}/{name}" for name in names if name.endswith(".json")}
        return set()

    def write_record(self, record: Record) -> None:
        """Save `record`, under the name of its raster."""
        (stored := StoredFields()).add(record)
        with open_atomic(self.get_path(self.get_private_name(record.raster_name))) as file:
            file.write(json.dumps(stored.keys).encode())

    def read_record(self, record_name: str) -> Record | None:
        (filesystem, path), record_class = open_filesystem(self.get_path(record_name)), self.layout.record_class
        with suppress(OSError, ValueError, TypeError):
            return record_class(**StoredFields(dict(json.loads(filesystem.cat_file(path)))).pop(record_class))
        return None

    def read_verified_record(self, map_name: str) -> Record | None:
        """Return the record of `map_name`, if any, without its missing files. Refuse if one was edited.

        A GIS adds statistics to any .aux.xml file, so sidecars may change. A missing one makes the map out of date.
        """
        if not (record := self.read_record(self.get_private_name(map_name))):
            return None
        file_hashes = {name: file_hash for name in record.file_hashes if (file_hash := self.hash_file(name))}
        edited_names = [name for name in file_hashes if file_hashes[name] != record.file_hashes[name]]
        edited_names = [name for name in edited_names if not name.endswith(SIDECAR_EXTENSIONS)]
        if edited_names and record.model_hash != PENDING_HASH:
            path = self.get_path(edited_names[0])
            raise Refused(
                f"{path} was changed after {self.layout.command} wrote it, so it is left as it is. Move it away."
            )
        lacks_sidecar = any(
            name.endswith(SIDECAR_EXTENSIONS) for name in record.file_hashes.keys() - file_hashes.keys()
        )
        return replace(record, file_hashes=file_hashes, input_hash="" if lacks_sidecar else record.input_hash)

    def has_file(self, name: str) -> bool:
        with translate_storage_errors(self.location):
            path = self.get_path(f"{name}/zarr.json" if name.endswith(ZARR_EXTENSION) else name)
            return listing.stat_file(path) is not None

    def hash_file(self, name: str) -> str:
        """Return the SHA-256 of the file `name`, or "" if it is missing or empty.

        That of a Zarr group covers only the names and sizes of its visible files, which are too many to read.
        """
        filesystem, path = open_filesystem(location := self.get_path(name))
        with translate_storage_errors(location), suppress(FileNotFoundError):
            if name.endswith(ZARR_EXTENSION):
                sizes = {key.removeprefix(path): info["size"] for key, info in filesystem.find(f"{path}/").items()}
                entries = sorted((key, size) for key, size in sizes.items() if "/." not in key)
                return hashlib.sha256(ascii(entries).encode()).hexdigest() if entries else ""
            with filesystem.open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256")
                return digest.hexdigest() if file.seek(0, os.SEEK_END) else ""
        return ""

    def remove_file(self, name: str) -> None:
        filesystem, path = open_filesystem(location := self.get_path(name))
        with translate_storage_errors(location), suppress(FileNotFoundError):
            filesystem.rm_file(path)
