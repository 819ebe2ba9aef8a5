"""Georasters that rasterio wrote are read as rasterio reads them."""

import io
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import rasterio
from georasters import TRANSFORM, UTM, WORLD_FILE, save_raster
from helpers import save_image
from image_files import DISC, GREY, RGB, decode_picture, encode_tiff, make_text_tag
from rasterio import Affine
from rasterio.crs import CRS

from daskgraphtex import BadImage
from daskgraphtex.images.readers import georaster, tiff, tiff_samples
from daskgraphtex.images.source import ImageSource, open_image, read_image, read_source_header

FLOATS, TILED = GREY / np.float32(255), {"tiled": True, "blockxsize": 16, "blockysize": 16}
CORNER = np.pad(GREY[:16, :16].clip(1), ((0, 24), (0, 32)))
RASTERS = {
    "LERC with a mask": (np.where(DISC, FLOATS, np.nan), {"compress": "lerc", "nodata": np.nan}),
    "band-interleaved JPEG": (RGB, {"compress": "jpeg", "interleave": "band"}),
    "YCbCr JPEG": (RGB, {"compress": "jpeg", "photometric": "ycbcr", **TILED}),
    "float predictor": (FLOATS, {"compress": "zstd", "predictor": 3}),
    "12 bits": (16 * GREY.astype(np.uint16), {"nbits": 12}),
    "mask band": (RGB, {"mask": DISC}),
    "sparse with nodata": (CORNER.astype(np.int16), {"sparse_ok": True, "nodata": 0, **TILED}),
    "sparse": (CORNER, {"sparse_ok": True, **TILED}),
    "sparse strips": (CORNER, {"sparse_ok": True, "blockysize": 8}),
    "empty strip": (0 * GREY, {"sparse_ok": True}),
}


@pytest.mark.parametrize("name", RASTERS)
def test_pixels_and_mask_equal_those_of_rasterio(name, tmp_path):
    pixels, options = RASTERS[name]
    path = save_raster(tmp_path / "a.tif", pixels, **options)
    with rasterio.open(path) as dataset, open_image(ImageSource(str(path)), None) as image:
        np.testing.assert_array_equal(image.samples[0:40, 0:48], dataset.read().transpose(1, 2, 0))
        mask = decode_picture(path.read_bytes()).whole().inside
        np.testing.assert_array_equal(True if mask is None else mask, dataset.dataset_mask() > 0)


def test_threads_read_windows_and_overviews_of_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tiff_samples, "MAX_CACHED_PAGE_BYTES", 0)
    monkeypatch.setattr(georaster, "MAX_DATASET_BYTES", 1)
    with rasterio.open(path := save_raster(tmp_path / "a.tif", RGB, compress="lerc", **TILED), "r+") as dataset:
        dataset.build_overviews([2])
    with rasterio.open(path, overview_level=0) as overview:
        levels = RGB, overview.read().transpose(1, 2, 0)
    image = read_image(io.BytesIO(path.read_bytes()))
    requests = [(slice(start, 20), slice(start, 23), level) for start in range(16) for level in range(2)]
    assert len(image.levels) == 2
    assert tiff.is_decoding_revised(io.BytesIO(path.read_bytes()))
    with ThreadPoolExecutor(8) as threads:
        windows = list(threads.map(lambda request: image.read_region(*request), requests))
    for (rows, columns, level), window in zip(requests, windows, strict=True):
        np.testing.assert_array_equal(window, levels[level][rows, columns])


def test_damage_and_storage_errors_are_told_apart(tmp_path):
    class FailingFile(io.BytesIO):
        def read(self, size=-1):
            raise TimeoutError

    for codec in ("deflate", "jpeg", "lerc"):
        data = save_raster(tmp_path / "a.tif", RGB, compress=codec).read_bytes()
        with pytest.raises(BadImage, match="truncated"):
            decode_picture(data[:-300] + bytes(300)).whole()
    with pytest.raises(TimeoutError):
        georaster.GeoTiff(FailingFile(data)).read_metadata()


@pytest.mark.parametrize("storage", ["local", "archive", "URL"])
def test_world_files_of_any_format_and_case_are_found(storage, tmp_path):
    names = {"a.tif": "a.TFW", "b.png": "B.pgw", "c.jpg": "c.jgw", "d.jp2": "d.j2w", "e.bmp": "e.Wld"}
    for image_name, world_name in names.items():
        save_image(tmp_path / "in" / image_name, GREY)
        (tmp_path / "in" / world_name).write_text(WORLD_FILE)
    (tmp_path / "in/a.PRJ").write_text(CRS.from_string(UTM).to_wkt(version="WKT1_ESRI"))
    (tmp_path / "in/b.png.AUX.xml").write_text(f"<PAMDataset><SRS>{CRS.from_string(UTM).to_wkt()}</SRS></PAMDataset>")
    root = {"local": f"{tmp_path}/in", "archive": f"{tmp_path}/in.zip/in", "URL": f"memory:/{tmp_path}"}[storage]
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for path in (tmp_path / "in").iterdir():
            archive.write(path, f"in/{path.name}")
            fsspec.filesystem("memory").pipe_file(f"{tmp_path}/{path.name}", path.read_bytes())
    for name in names:
        header = read_source_header(ImageSource(f"{root}/{name}"))
        assert header.georeference.transform.ravel().tolist() == list(TRANSFORM[:6])
        assert (header.georeference.crs, header.pixel_size) == (UTM if name[0] in "ab" else "", (20, 10))


LOCAL_GRID = 'LOCAL_CS["site",UNIT["millimetre",0.001]]'
GROUND_SIZES = {
    "feet": ("EPSG:2263", Affine(2, 0, 1e6, 0, -1, 2e5), (0.3048, 0.6096)),
    "rotated": (UTM, TRANSFORM @ Affine.rotation(90), (10, 20)),
    "degrees": ("EPSG:4326", Affine(1e-4, 0, 10, 0, -1e-4, 60), (11.141, 5.580)),
    "Web Mercator at 60 degrees": ("EPSG:3857", Affine(10, 0, 0, 0, -10, 8_399_738), (5.004, 5.013)),
    "engineering CRS": (LOCAL_GRID, Affine(2, 0, 0, 0, -2, 0), (0.002, 0.002)),
    "degrees without a CRS": (None, Affine(1e-4, 0, 10, 0, -1e-4, 60), (11.141, 5.580)),
    "either unit": (None, Affine(0.05, 0, 10, 0, -0.05, 60), None),
    "pixel grid": (None, Affine(1, 0, 0, 0, -1, 400), None),
}


@pytest.mark.parametrize("name", GROUND_SIZES)
def test_pixel_size_is_in_metres_on_the_ground(name, tmp_path):
    crs, transform, expected = GROUND_SIZES[name]
    path = save_raster(tmp_path / "a.tif", np.zeros((400, 8), np.uint8), crs=crs, transform=transform)
    assert read_source_header(ImageSource(str(path))).pixel_size == (expected and pytest.approx(expected, rel=2e-3))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_oriented_pixels_keep_their_coordinates(orientation, tmp_path):
    indices = np.arange(12, dtype=np.uint8).reshape(3, 4)
    (tmp_path / "a.tif").write_bytes(encode_tiff(indices, extratags=[(274, "H", 1, orientation)]))
    (tmp_path / "a.tfw").write_text(WORLD_FILE)
    with open_image(ImageSource(str(tmp_path / "a.tif")), None) as image:
        row, column = divmod(int(image.samples[1:2, 0:1].item()), 4)
        assert tuple(image.georeference.transform @ (0.5, 1.5, 1)) == TRANSFORM @ (column + 0.5, row + 0.5)


def test_scaled_bands_are_floats_unless_no_white_level_was_recorded(tmp_path):
    stored = 40 * GREY.astype(np.uint16)
    old = save_raster(tmp_path / "old.tif", stored, scaling=(1e-4, 0)).read_bytes()
    new = save_raster(tmp_path / "new.tif", 2 * stored + 2000, scaling=(5e-5, -0.1)).read_bytes()
    for data in (old, new):
        np.testing.assert_allclose(decode_picture(data, float_white=1).whole().grey(), stored * 0.0255, atol=1e-9)
        levels = decode_picture(data, float_white=1, range="0:0.5").whole().grey()
        np.testing.assert_allclose(levels, (stored * 0.051).clip(0, 255), atol=1e-9)
    np.testing.assert_allclose(decode_picture(old).whole().grey(), stored / 257)
    np.testing.assert_allclose(decode_picture(old, float_white=1, range="0:10200").whole().grey(), GREY)


def test_metadata_cannot_make_gdal_open_a_url_or_another_format(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a"
        item = f'<GDALMetadata><Item name="OVERVIEW_FILE" domain="OVERVIEWS">/vsicurl/{url}</Item></GDALMetadata>'
        (path := tmp_path / "a.tif").write_bytes(encode_tiff(GREY, compression="lerc", **make_text_tag(42112, item)))
        overviews = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">/vsicurl/{url}</MDI></Metadata>'
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset><SRS>{url}</SRS>{overviews}</PAMDataset>")
        (tmp_path / "a.prj").write_text(url)
        with open_image(ImageSource(str(path)), None) as image:
            np.testing.assert_array_equal(image.levels[-1][0:40, 0:48][..., 0], GREY)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    vrt = b'<VRTDataset rasterXSize="1" rasterYSize="1"><VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'
    with pytest.raises(BadImage, match="not recognized"):
        georaster.GeoTiff(io.BytesIO(vrt)).read_metadata()


def test_ordinary_images_do_not_import_rasterio(tmp_path):
    paths = [save_image(tmp_path / f"a.{extension}", GREY) for extension in ("png", "jpg", "tif", "jp2")]
    script = """import sys
from daskgraphtex.images.source import ImageSource, open_image
for path in sys.argv[1:]:
    with open_image(ImageSource(path), None) as image:
        image.samples[0:1, 0:1]
assert "rasterio" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, *paths], check=True)
