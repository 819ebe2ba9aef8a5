"""A map is georeferenced as its image is."""

import numpy as np
import rasterio
from georasters import TRANSFORM, UTM, WORLD_FILE, save_raster
from helpers import save_image
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from scenes import make_scene

import daskgraphtex as dgt

IMAGE = make_scene(shape=(96, 160))[0]
CONTROL_POINTS = [GroundControlPoint(row, column, *TRANSFORM @ (column, row)) for row, column in np.ndindex(2, 2)]
POLYNOMIALS = {f"{axis}_{part}_coeff": [1.0] * 20 for axis in ("line", "samp") for part in ("num", "den")}
NORMALIZATION = {
    f"{axis}_{part}": 2.0 for axis in ("height", "lat", "long", "line", "samp") for part in ("off", "scale")
}
ACCENTED_WKT = CRS.from_proj4("+proj=tmerc +lon_0=4.5 +ellps=GRS80").to_wkt().replace("unknown", "Réseau géodésique", 1)


def read_geocoding(path):
    with rasterio.open(path) as dataset:
        points, point_crs = dataset.gcps
        return (
            dataset.transform,
            dataset.crs,
            [(p.row, p.col, p.x, p.y) for p in points],
            points and point_crs,
            dataset.rpcs,
        )


def test_maps_of_every_format_are_georeferenced_alike_and_reproducibly(model, tmp_path):
    rasters = {
        "accent.tif": {"crs": ACCENTED_WKT},
        "gcps.tif": {"transform": None, "gcps": CONTROL_POINTS},
        "rpcs.tif": {"transform": None, "crs": None, "rpcs": RPC(**POLYNOMIALS, **NORMALIZATION)},
        "rpb.tif": {"transform": None, "crs": None, "rpcs": RPC(**POLYNOMIALS, **NORMALIZATION), "profile": "BASELINE"},
        "geojp2.jp2": {"gmljp2": False},
        "gmljp2.jp2": {"geojp2": False},
        "pam.jpg": {},
        "pam_gcps.png": {"transform": None, "gcps": CONTROL_POINTS},
    }
    paths = [save_raster(tmp_path / "in" / name, IMAGE, **options) for name, options in rasters.items()]
    for name in ("first", "second"):
        assert not dgt.map_images(model, tmp_path / "in", tmp_path / name).failures
    for path in paths:
        map_name = path.name if path.suffix == ".tif" else f"{path.stem}.png"
        assert read_geocoding(tmp_path / "first" / map_name) == read_geocoding(path)
        for output in (tmp_path / "first").glob(f"{path.stem}.*"):
            assert output.read_bytes() == (tmp_path / "second" / output.name).read_bytes()
    assert "Réseau géodésique" in read_geocoding(tmp_path / "first/accent.tif")[1].to_wkt()


def test_map_follows_the_sidecars_of_its_image(model, tmp_path):
    def map_image():
        return dgt.map_images(model, tmp_path / "in", tmp_path / "out")

    save_image(tmp_path / "in/a.png", np.where(np.arange(160) < 40, 0, IMAGE.clip(1)))
    (world_path := tmp_path / "in/a.pgw").write_text(WORLD_FILE)
    band = '<PAMRasterBand band="1"><NoDataValue>0</NoDataValue></PAMRasterBand>'
    (pam_path := tmp_path / "in/a.png.aux.xml").write_text(f"<PAMDataset><SRS>{UTM}</SRS>{band}</PAMDataset>")
    assert map_image().fractions["pixels"].sum() <= 96 * 120
    assert read_geocoding(tmp_path / "out/a.png")[:2] == (TRANSFORM, CRS.from_string(UTM))
    with rasterio.open(tmp_path / "out/a.png") as dataset:
        dataset.stats()  # which GDAL adds to the map's .aux.xml
    assert map_image().kept == 1

    world_path.write_text(WORLD_FILE.replace("500005", "7005"))
    map_image()
    (tmp_path / "out/a.pgw").unlink()
    map_image()
    assert (tmp_path / "out/a.pgw").read_text().split()[4].startswith("7005.")

    world_path.unlink()
    pam_path.unlink()
    map_image()
    assert [path.name for path in tmp_path.glob("out/a.*")] == ["a.png"]
