import pytest
from slides import UNSCANNED, GeneratedSlide


@pytest.fixture(scope="package")
def slide():
    """1024×1536 pixels of 0.5 µm, with tissue in the middle and one unscanned tile."""
    generated = GeneratedSlide()
    generated.kinds[0, 0] = UNSCANNED
    return generated


@pytest.fixture(scope="package")
def slide_paths(slide, tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    return {
        "svs": slide.write_svs(directory / "a.svs"),
        "ome-tiff": slide.write_ome_tiff(directory / "b.ome.tif"),
        "ome-zarr-0.4": slide.write_ome_zarr(directory / "c.ome.zarr", "0.4"),
        "ome-zarr-0.5": slide.write_ome_zarr(directory / "d.ome.zarr"),
    }
