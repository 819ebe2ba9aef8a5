"""Formats that have no reader, recognised so that an error can name them and give a remedy."""

import zlib
from contextlib import suppress
from typing import NamedTuple

from ..image import SIGNATURE_BYTES


class UnsupportedFormat(NamedTuple):
    """A format that has no reader."""

    name: str
    remedy: str
    extensions: str  # separated by spaces
    signatures: tuple[tuple[int, bytes], ...] = ()  # offsets and magic bytes

    def format_reason(self) -> str:
        return f"{self.name} is not read; {self.remedy}"


CAMERA_RAW = UnsupportedFormat(
    "camera RAW",
    "develop it to 16-bit TIFF first",
    ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .srf .orf .rw2 .raf .pef .srw .x3f .3fr .iiq .erf .mrw .kdc .dcr .rwl",
    ((8, b"CR\x02"), (4, b"ftypcrx"), (0, b"IIRO"), (0, b"IIRS"), (0, b"MMOR"), (0, b"IIU\0"), (0, b"FUJIFILM")),
)
NIFTI_SIGNATURES = (344, b"n+1\0"), (344, b"ni1\0"), (4, b"n+2\0")
FORMATS = (
    CAMERA_RAW,
    UnsupportedFormat("NIfTI under another name", "save it as one .nii or .nii.gz file", "", NIFTI_SIGNATURES),
    UnsupportedFormat("JPEG XL", "save it as PNG or TIFF", ".jxl", ((0, b"\xff\x0a"), (4, b"JXL "))),
    UnsupportedFormat("an archive other than zip", "unpack it first", ".tar .tgz .gz .bz2 .xz .zst .7z .rar"),
)
_BY_EXTENSION = {extension: format for format in FORMATS for extension in format.extensions.split()}


def find_unsupported_by_extension(path: str) -> UnsupportedFormat | None:
    """Return the format that the last two extensions of `path` name, or else its last one."""
    extensions = path.lower().rsplit(".", 2)[1:]
    return _BY_EXTENSION.get("." + ".".join(extensions)) or _BY_EXTENSION.get("." + "".join(extensions[-1:]))


def find_unsupported_by_signature(header: bytes) -> UnsupportedFormat | None:
    """Return the format of a file that starts with `header`. A gzip stream is decompressed, as NIfTI usually is one."""
    if header.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            header = zlib.decompressobj(wbits=31).decompress(header, SIGNATURE_BYTES)
    matches = (format for format in FORMATS for offset, magic in format.signatures if header.startswith(magic, offset))
    return next(matches, None)
