"""The model file: an .npz archive of one JSON object and numeric arrays, for every kind of model."""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any, ClassVar, Self

import numpy as np
from numpy.lib import format as npy
from pydantic import StrictStr
lazy import cloudpickle

from ..errors import Refused
from ..formatting import escape_control_characters
from ..io.outputs import Output
from ..io.storage import PathLike, is_storage_error, open_filesystem, resolve_location, translate_storage_errors
from ..io.stored_fields import StoredFields, require
from .migrations import FORMAT_KEY, FORMAT_VERSION, NewerFormatError, get_format, migrate_fields

# `save` does not compress, but an archive that was repacked may expand to the larger of these limits.
MAX_EXPANSION_RATIO, MIN_SIZE_LIMIT = 16, 2**26
# A model file may have any extension but that of another format.
RESERVED_EXTENSIONS = (
    *(".csv", ".tsv", ".txt", ".json", ".toml", ".html", ".parquet", ".xlsx", ".zarr", ".npy"),
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".pdf"),
    *(".pkl", ".pickle", ".joblib", ".pt", ".pth", ".onnx", ".h5", ".keras", ".safetensors"),
)


class StoredModel:
    """The base of each kind of model: a dataclass whose saved fields declare a `Key` or an `Array`.

    To add a kind, subclass this and add it to `MODEL_CLASSES` in `registry.py`.
    """

    kind: ClassVar[str]
    file_hash: str = ""  # the SHA-256 of the file that it was loaded from, which may have an older format

    def to_stored(self) -> StoredFields:
        """Return the keys and arrays of the model's file."""
        stored = StoredFields()
        stored.add(self)
        return stored

    @classmethod
    def from_stored(cls, stored: StoredFields) -> Self:
        """Pop the model's keys and arrays from `stored`, and build it. Raise `ValueError` if they are invalid."""
        return cls(**stored.pop(cls))

    def save(self, path: PathLike) -> None:
        """Write one .npz archive of JSON and numeric arrays to `path`, which may exist only if it is a model file."""
        content = self.to_bytes()
        with prepare_model_output(path).open(durable=True) as file:
            file.write(content)

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        stored, buffer = self.to_stored(), io.BytesIO()
        keys = {FORMAT_KEY: FORMAT_VERSION, "kind": self.kind, **stored.keys}
        text = json.dumps(keys, default=lambda value: np.asarray(value).tolist())
        np.savez(buffer, allow_pickle=False, model=np.frombuffer(text.encode(), np.uint8), **stored.arrays)
        return buffer.getvalue()

    def compute_hashes(self) -> list[str]:
        """Return the SHA-256 of the model as it would be saved, and of the file that it was loaded from, if any.

        The two differ for a file of an older format, whose existing maps must stay up to date.
        """
        try:
            content = self.to_bytes()
        except Refused:  # some scikit-learn estimators cannot be saved
            content = cloudpickle.dumps(self)
        return list(filter(None, [hashlib.sha256(content).hexdigest(), self.file_hash]))


def prepare_model_output(path: PathLike) -> Output:
    """Return the output for a model at `path`. Refuse a reserved extension, or an existing file that is no model."""

    def is_model_file(file: IO[bytes], _: object) -> bool:
        return bool(get_format(_read_archive(file, "model.npy").keys, path))

    output = Output.from_path(path, "a model", None, is_model_file)
    if output.extension in RESERVED_EXTENSIONS:
        raise Refused(f"A model is no {output.extension} file. End its name in .model or .npz.")
    return output


def read_model(path: PathLike, model_classes: Mapping[str, Callable[[], Any]]) -> Any:
    """Read, migrate and validate the model at `path`. `model_classes` gives the `StoredModel` class of each kind."""
    location = resolve_location(path)
    filesystem, filesystem_path = open_filesystem(location)
    with translate_storage_errors(location), filesystem.open(filesystem_path, "rb") as file:
        try:
            stored = _read_archive(file)
            migrate_fields(stored, path)
            kind = stored.pop_key("kind", StrictStr)
            require(kind in model_classes, f"kind {kind!r:.60} is unknown to this release")
            model = model_classes[kind]().from_stored(stored)
            stored.check_empty()
        except NewerFormatError:
            raise
        except (ValueError, RecursionError) as error:
            raise Refused(
                f"{path} is not a daskgraphtex model, or is damaged: "
                f"{escape_control_characters(error).rstrip('.'):.300}. "
                "Restore it from a backup, or make one with train, train-map or train-detector."
            ) from None
        file.seek(0)
        object.__setattr__(model, "file_hash", hashlib.file_digest(file, "sha256").hexdigest())  # it may be frozen
    return model


def _read_archive(file: IO[bytes], member_name: str | None = None) -> StoredFields:
    """Read all members of `file`, or only `member_name`, without trusting the sizes that they declare.

    Raise `ValueError` if the archive is invalid.
    """
    try:
        size_limit = max(MAX_EXPANSION_RATIO * file.seek(0, 2), MIN_SIZE_LIMIT)
        with zipfile.ZipFile(file) as archive:
            members = [archive.getinfo(member_name)] if member_name else archive.infolist()
            if (total_size := sum(member.file_size for member in members)) > size_limit:
                raise ValueError(f"its arrays claim {total_size:,} bytes, over this file's limit of {size_limit:,}")
            arrays = {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise a dozen types between them
        if isinstance(error, ValueError) or is_storage_error(error):
            raise
        raise ValueError(f"{type(error).__name__}: {error}") from None
    require("model" in arrays, 'array "model" is missing')
    keys = json.loads(arrays.pop("model").tobytes())
    require(isinstance(keys, dict), 'array "model" does not hold a JSON object')
    return StoredFields(keys, arrays)


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.header_offset < 0 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} has an invalid offset or compression method")
    with archive.open(member) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        require(dtype.kind in "biuf", f"{member.filename} has dtype {dtype}, which is not numeric")
        # An exact match also makes the read reach the member's end, which is where zipfile checks its CRC.
        if math.prod(shape) * dtype.itemsize != (data_size := member.file_size - stream.tell()):
            raise ValueError(f"{member.filename} claims shape {shape} of {dtype}, but holds {data_size:,} bytes")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
