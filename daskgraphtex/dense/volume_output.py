"""A layer of a volume as NIfTI, a TIFF stack or OME-Zarr, with the stored order and the geometry of its input."""

import gzip
import posixpath
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import IO, Any

import numpy as np
import tifffile
lazy import nibabel

from ..images import formats, volume_formats
from ..images.chunk_grid import ChunkGrid, PixelBox
from ..images.image import ImageHeader
from ..images.readers.volumes import find_series_frames
from ..images.source import MAP_SOFTWARE, open_file
from ..images.volume_geometry import METRES_PER_MILLIMETRE, VoxelBox
from ..io.outputs import Output, OutputConflictError
from .map_geometry import MICROMETRE
from .ome_zarr_output import ZARR_EXTENSION, ZarrOutput
from .raster_output import MAX_CLASSIC_TIFF_BYTES, RasterLayer, TiledRasterWriter
from .volume_slices import VolumeHeader

MAX_SLAB_BYTES, ROWS_PER_STRIP = 2**26, 64


def select_volume_extension(location: str) -> str:
    """Return the extension of the rasters of the volume at `location`. Only NIfTI can hold a DICOM series' geometry."""
    name = location.lower()
    if volume_formats.is_nifti(name):
        return name[name.rindex(".nii") :]
    if formats.is_ome_zarr(location):
        return ZARR_EXTENSION
    if name.endswith((*formats.TIFF_EXTENSIONS, *volume_formats.VIDEO_EXTENSIONS)):
        return ".tif"
    is_dicom = True
    with suppress(Exception), open_file(location, 0, 0) as file:  # mapping it fails with the reason
        is_dicom = not isinstance(file, volume_formats.DirectoryListing) or bool(find_series_frames(file, open_file))
    return ".nii.gz" if is_dicom else ".tif"


def strip_volume_extension(path: str) -> str:
    """Return `path` without the extension of a volume's file. A dot in a directory's name is none."""
    extensions = *volume_formats.NIFTI_EXTENSIONS, *volume_formats.VIDEO_EXTENSIONS, volume_formats.SERIES_EXTENSION
    if path.lower().endswith(".nii.gz"):
        return path[: -len(".nii.gz")]
    return posixpath.splitext(path)[0] if path.lower().endswith((*extensions, *formats.FILE_EXTENSIONS)) else path


def save_volume(
    writer: TiledRasterWriter, layer: RasterLayer, header: VolumeHeader, output: Output | ZarrOutput, _: ImageHeader
) -> None:
    """Write the slices in `writer` to `output`, in the format of its extension. This is a `RasterSaver`."""
    slices = _iter_stored_slices(writer, header)
    if isinstance(output, ZarrOutput):
        _write_zarr(output, slices, layer, header)
        return
    with output.open(allow_other_name=False) as file:
        if output.extension == ".tif":
            _write_tiff(file, slices, writer, header)
        else:
            with gzip.GzipFile("", "wb", 1, file, 0) if output.extension == ".gz" else nullcontext(file) as stream:
                nifti_header = _build_nifti_header(layer, header)
                nifti_header.write_to(stream)
                stream.writelines(values.astype(nifti_header.get_data_dtype()).tobytes() for values in slices)


def _iter_stored_slices(writer: TiledRasterWriter, header: VolumeHeader) -> Iterator[np.ndarray]:
    """Yield each stored slice. They are decompressed in slabs, since they may lie across the pages of `writer`."""
    depth, height, width = header.stored_shape
    slab_depth = max(MAX_SLAB_BYTES // (height * width * writer.dtype.itemsize), 1)
    for span in ChunkGrid(slab_depth).split_axis(range(depth)):
        box = header.orientation.from_stored_box(VoxelBox(span, range(height), range(width)), header.shape)
        slab = np.empty(box.shape, writer.dtype)
        for page, target in zip(box.slices, slab, strict=True):
            target[:] = writer.read_box(page, PixelBox(box.rows, box.columns))
        yield from map(np.ascontiguousarray, header.orientation.to_stored(slab))


def _write_zarr(output: ZarrOutput, slices: Iterator[np.ndarray], layer: RasterLayer, header: VolumeHeader) -> None:
    depth, height, width = header.stored_shape
    if not output.remove():
        raise OutputConflictError(f"{output.location} was changed during this command, so it is left as it is")
    output.create_levels([(height, width)], depth, layer)
    for index, values in enumerate(slices):
        output.write_block(0, index, PixelBox.from_shape(values.shape), values)
    output.finalize(1, depth, header.stored_header, layer.legend)


def _write_tiff(file: IO[bytes], slices: Iterator[np.ndarray], writer: TiledRasterWriter, header: VolumeHeader) -> None:
    """Write strips, since ImageJ reads no tiles. A stack of ImageJ or OME keeps that flavour."""
    options: dict[str, Any] = {"metadata": {"axes": "ZYX"}, **header.stored_header.tiff_geometry}
    if header.tiff_metadata:
        options = {**header.tiff_metadata, "metadata": dict(header.tiff_metadata["metadata"])}
    elif header.unit_length:
        z, y, x = (side * header.unit_length / MICROMETRE for side in header.stored_spacing)
        options = {
            "imagej": True,
            "resolution": (1 / x, 1 / y),
            "metadata": {"axes": "ZYX", "spacing": z, "unit": "um"},
        }
    palette = writer.palette if writer.dtype == np.uint8 else None
    tifffile.imwrite(
        file,
        slices,
        shape=header.stored_shape,
        dtype=writer.dtype,
        bigtiff=sum(writer.list_tile_sizes()) > MAX_CLASSIC_TIFF_BYTES,
        photometric="minisblack" if palette is None else "palette",
        colormap=None if palette is None else 257 * palette.T.astype(np.uint16),
        compression="zlib",
        compressionargs={"level": 3},
        rowsperstrip=ROWS_PER_STRIP,
        software=MAP_SOFTWARE,
        **options,
    )


def _build_nifti_header(layer: RasterLayer, header: VolumeHeader) -> Any:
    """Return a copy of the input's header for the values of `layer`, or a new one with the input's affine."""
    if header.nifti_header is not None:
        nifti_header = header.nifti_header.copy()
    else:
        nifti_header = nibabel.Nifti1Header()
        nifti_header.set_xyzt_units("mm" if header.unit_length else "unknown")
    nifti_header.set_data_shape(header.stored_shape[::-1])
    if header.nifti_header is None and header.affine is not None:
        nifti_header.set_qform(header.affine, "scanner")
        nifti_header.set_sform(header.affine, "scanner")
    elif header.nifti_header is None:
        millimetres = header.unit_length / METRES_PER_MILLIMETRE if header.unit_length else 1
        nifti_header.set_zooms([side * millimetres for side in header.stored_spacing[::-1]])
    nifti_header.set_data_dtype(layer.dtype)
    nifti_header.set_slope_inter(1, 0)
    nifti_header.set_intent("label" if layer.legend else "none")
    nifti_header.set_data_offset(nifti_header.single_vox_offset)
    nifti_header["cal_min"] = nifti_header["cal_max"] = 0
    nifti_header["descrip"] = MAP_SOFTWARE
    return nifti_header
