"""A TIFF's pixel size is physical, or absent, and its map has the same."""

import io
from contextlib import closing

import numpy as np
import pytest
import tifffile
from image_files import GREY, encode_tiff, make_text_tag

from daskgraphtex.dense.raster_output import TiledRasterWriter, compress_tiles
from daskgraphtex.images.source import is_map_header, read_image_header

FEI = "[Scan]\r\nPixelWidth=4e-09\r\nPixelHeight=4e-09\r\n[Image]\r\nResolutionX={}\r\nResolutionY=40\r\n"
ZEISS = "0\r\nDP_IMAGE_STORE\r\nStore resolution = {} * 40\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 2.5 nm\r\n"
PHENOM = '<FeiImage><pixelWidth unit="nm">20</pixelWidth><pixelHeight unit="um">0.03</pixelHeight></FeiImage>'
OME = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm"}


def make_imagej_options(unit, resolution=(4, 2)):
    return {"description": f"ImageJ=1.54f\nunit={unit}\n".encode(), "metadata": None, "resolution": resolution}


PIXEL_SIZES = {
    **{unit: (make_imagej_options(unit), (0.5e-6, 0.25e-6)) for unit in ("micron", "microns", "µm", r"\u00B5m")},
    "nm": (make_imagej_options("nm"), (0.5e-9, 0.25e-9)),
    "pixels": (make_imagej_options("pixel"), None),
    "a default that ImageJ kept": (make_imagej_options("inch", (300, 300)), None),
    "OME": ({"ome": True, "metadata": OME}, (0.5e-6, 0.25e-6)),
    "Aperio": (
        {"description": "Aperio Image Library v1\n48x40|AppMag = 20|MPP = 0.499", "metadata": None},
        (0.499e-6, 0.499e-6),
    ),
    "FEI": (make_text_tag(34682, FEI.format(48)), (4e-9, 4e-9)),
    "FEI, resized": (make_text_tag(34682, FEI.format(96)), None),
    "Zeiss": (make_text_tag(34118, ZEISS.format(48)), (2.5e-9, 2.5e-9)),
    "Zeiss, resized": (make_text_tag(34118, ZEISS.format(96)), None),
    "Tescan": (make_text_tag(50431, "PixelSizeX=2.0e-08\r\nPixelSizeY=3.0e-08\r\n"), (3e-8, 2e-8)),
    "Phenom": (make_text_tag(34683, PHENOM), (3e-8, 2e-8)),
    "per cm": ({"resolution": (400, 200), "resolutionunit": "centimeter"}, (5e-5, 2.5e-5)),
    "rotated": ({"resolution": (2540, 5080), "extratags": [(274, "H", 1, 6)]}, (1e-5, 5e-6)),
    **{f"{dpi} dpi": ({"resolution": (dpi, dpi)}, None) for dpi in (1, 72, 314, 600, 1200)},
    **{f"{count} per cm": ({"resolution": (count, count), "resolutionunit": 3}, None) for count in (28, 37.8, 118)},
    "no unit": ({}, None),
}


@pytest.mark.parametrize("name", PIXEL_SIZES)
def test_pixel_size_is_read_and_written_to_every_page_of_a_map(name):
    options, expected = PIXEL_SIZES[name]
    header, pages = read_image_header(io.BytesIO(encode_tiff(GREY, **options))), np.stack([GREY, ~GREY])
    assert header.pixel_size == (expected and pytest.approx(expected, rel=1e-6, abs=0))
    with closing(TiledRasterWriter(GREY.shape, np.uint8, np.zeros((256, 3), np.uint8), 0)) as writer:
        for page in (1, 0):
            writer.add_tiles(compress_tiles(pages[page], (0, 0), 0), page)
        writer.write_tiff(file := io.BytesIO(), header)
    assert is_map_header(file.getvalue()[:1024])
    assert read_image_header(file, page=1).pixel_size == (expected and pytest.approx(expected, rel=1e-6, abs=0))
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(file.getvalue())), pages)
