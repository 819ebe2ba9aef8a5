"""Writing compressed tiles as a pyramidal TIFF: cloud-optimised for a georaster, and otherwise OME-TIFF.

Both have all their directories first, and then the tiles from the smallest level to the largest. tifffile writes the
directories, with empty tiles, and the real offsets are filled in, so no tile is compressed again.
"""

import io
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import tifffile

from ..images.image import ImageHeader
from .raster_output import MAX_CLASSIC_TIFF_BYTES, TiledRasterWriter
lazy from ..images.readers.georaster import encode_geotiff_tags

# GDAL's description of the layout, by which it recognizes a cloud-optimised GeoTIFF.
COG_LAYOUT = (
    "LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\nBLOCK_TRAILER=LAST_4_BYTES_REPEATED\n"
    "KNOWN_INCOMPATIBLE_EDITION=NO\n "
)
LEADER_BYTES = TRAILER_BYTES = 4
OME_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"


def write_pyramid_tiff(file: IO[bytes], levels: Sequence[TiledRasterWriter], header: ImageHeader) -> None:
    """Write `levels`, the largest first, with the georeference and pixel size in `header`, which is their image's."""
    is_cog = bool(header.geocoding) and levels[0].page_count == 1
    sizes = [np.reshape(level.list_tile_sizes(), (level.page_count, -1)) for level in levels]
    directories = _write_directories(levels, sizes, header, is_cog)
    with tifffile.TiffFile(directories, is_ome=False) as tiff:
        if not is_cog:  # only now, so that it follows the Software tag, which must be near the start of the file
            tiff.pages.first.tags["ImageDescription"].overwrite(_build_ome_xml(levels[0], header))
        position, pages = directories.seek(0, io.SEEK_END), list[Any](tiff.pages)
        pyramids = [pages] if is_cog else [[page, *(page.pages or ())] for page in pages]
        for level_index in reversed(range(len(levels))):
            for pyramid, tile_sizes in zip(pyramids, sizes[level_index], strict=True):
                ends = position + np.cumsum(LEADER_BYTES + tile_sizes + TRAILER_BYTES)
                tags, position = pyramid[level_index].tags, int(ends[-1])
                tags["TileOffsets"].overwrite((ends - TRAILER_BYTES - tile_sizes).tolist())
                tags["TileByteCounts"].overwrite(tile_sizes.tolist())
    file.write(directories.getvalue())
    for level in reversed(levels):
        for data in level.iter_tiles():
            file.write(len(data).to_bytes(LEADER_BYTES, "little") + data + data[-TRAILER_BYTES:])


def _write_directories(
    levels: Sequence[TiledRasterWriter], sizes: Sequence[np.ndarray], header: ImageHeader, is_cog: bool
) -> io.BytesIO:
    """Return a TIFF of `levels` without their tiles, which have `sizes`. OME-TIFF has its overviews in SubIFDs."""
    byte_count = sum(int((LEADER_BYTES + level_sizes + TRAILER_BYTES).sum()) for level_sizes in sizes)
    with tifffile.TiffWriter(buffer := io.BytesIO(), bigtiff=byte_count > MAX_CLASSIC_TIFF_BYTES, ome=False) as tiff:
        if is_cog:
            tiff.filehandle.write(f"GDAL_STRUCTURAL_METADATA_SIZE={len(COG_LAYOUT):06} bytes\n{COG_LAYOUT}".encode())
        for index, level in enumerate(levels):
            options: dict[str, Any] = level.get_tiff_options() | {"subfiletype": int(index > 0)}
            if size := header.pixel_size:
                options |= {"resolution": 0.01 / 2**index / np.array([size.x, size.y]), "resolutionunit": "centimeter"}
            if not index and header.geocoding:
                options["extratags"] += encode_geotiff_tags(header.geocoding)
            if not index and not is_cog:
                options |= {"description": "OME-XML", "subifds": len(levels) - 1}
            tiff.write(iter([b""] * sizes[index].size), **options)
    buffer.seek(0)
    return buffer


def _build_ome_xml(level: TiledRasterWriter, header: ImageHeader) -> str:
    (height, width), pixel_type = level.shape, "float" if level.dtype.kind == "f" else level.dtype.name
    sizes = f'SizeX="{width}" SizeY="{height}" SizeZ="{level.page_count}" SizeC="1" SizeT="1"'
    if size := header.pixel_size:  # in OME's default unit, µm
        sizes += f' PhysicalSizeX="{size.x * 1e6:.12g}" PhysicalSizeY="{size.y * 1e6:.12g}"'
    return (
        f'<?xml version="1.0" encoding="UTF-8"?><OME xmlns="{OME_NAMESPACE}"><Image ID="Image:0">'
        f'<Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="{pixel_type}" {sizes}>'
        f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/><TiffData IFD="0" PlaneCount="{level.page_count}"/>'
        "</Pixels></Image></OME>"
    )
