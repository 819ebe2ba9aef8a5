"""The reader of NIfTI-1 and NIfTI-2 files. nibabel parses the header, and the voxels are read by window."""

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
lazy import nibabel

from ...errors import BadImage
from ..image import check_pixel_count
from ..volume import Volume, create_template, describe_spacing
from ..volume_samples import SliceSpool, StackedSamples, UncompressedSamples, VolumeSamples, rescale_samples

FORMAT = "NIfTI"
GZIP_SIGNATURE, NIFTI2_HEADER_BYTES = b"\x1f\x8b", 540
MILLIMETRES_PER_UNIT = {1: 1e3, 3: 1e-3}  # by the code in `xyzt_units`; millimetres are the convention otherwise


def read_nifti(file: IO[bytes]) -> Volume:
    """Parse the header of `file`, which must stay open. `scl_slope` and `scl_inter` are applied."""
    file.seek(0)
    is_compressed = file.read(2) == GZIP_SIGNATURE
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file, mode="rb") if is_compressed else file
    with _translate_errors():
        header = _read_header(stream)
        slope, intercept = header.get_slope_inter()
        stored = _open_samples(stream, header, is_compressed)
        affine = header.get_best_affine()
    samples = rescale_samples(stored, [(slope or 1, intercept or 0)] * stored.shape[0])
    template = create_template(samples, FORMAT, is_rgb=samples.shape[3] > 1)
    unit_code, sides = int(header["xyzt_units"]) % 8, tuple(map(float, header["pixdim"][3:0:-1]))
    millimetres = MILLIMETRES_PER_UNIT.get(unit_code, 1)
    if not header["sform_code"] and not header["qform_code"]:  # it states no orientation
        unit_length = math.nan if sides == (1, 1, 1) and not unit_code else 1e-3 * millimetres
        return Volume(samples, template, nifti_header=header, **describe_spacing(sides, (unit_length,) * 3))
    return Volume.from_affine(samples, template, np.diag([*[millimetres] * 3, 1]) @ affine, nifti_header=header)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except (EOFError, gzip.BadGzipFile, zlib.error, ValueError, nibabel.spatialimages.HeaderDataError) as error:
        raise BadImage(f"truncated or corrupt NIfTI file ({error})") from None


def _read_header(stream: IO[bytes]) -> Any:
    start = stream.read(NIFTI2_HEADER_BYTES)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(start):
            return header_class(start[: header_class.sizeof_hdr])
    raise BadImage("not a NIfTI file")


def _open_samples(stream: IO[bytes], header: Any, is_compressed: bool) -> VolumeSamples:
    width, height, depth, *other_lengths = [*map(int, header.get_data_shape()), 1, 1]
    if (volume_count := math.prod(other_lengths)) > 1:
        raise BadImage(f"it holds {volume_count} volumes, as a time series does; save each as a file of its own")
    dtype, offset = header.get_data_dtype(), max(header.get_data_offset(), header.single_vox_offset)
    shape, dtype = (height, width, len(dtype.names or "L")), np.dtype(np.uint8) if dtype.names else dtype
    if dtype.kind not in "uif" or min(width, height, depth) < 1:
        raise BadImage(f"unsupported NIfTI: {width}×{height}×{depth} voxels of type {dtype}")
    check_pixel_count(height, width)
    slice_bytes = math.prod(shape) * dtype.itemsize

    def open_slice(index: int) -> UncompressedSamples:
        return UncompressedSamples(stream, offset + index * slice_bytes, shape, dtype)

    def decompress_slice(index: int) -> np.ndarray:
        with _translate_errors():
            values = open_slice(index)[0:height, 0:width]
            if index == depth - 1:
                stream.read(1)  # verifies the checksum
        return values

    if is_compressed:
        return SliceSpool(decompress_slice, shape, dtype.newbyteorder("="), is_sequential=True).stack(depth)
    if stream.seek(0, io.SEEK_END) < offset + depth * slice_bytes:
        raise BadImage("truncated: the NIfTI header declares more data than the file holds")
    return StackedSamples(open_slice, depth)
