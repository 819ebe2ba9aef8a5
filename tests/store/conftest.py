import shutil

import pytest
from distributed import Client
from helpers import ROOT


@pytest.fixture(scope="module")
def threaded_client():
    """A cluster in this process. Without a client, an extraction that finds pending rows starts worker processes."""
    with Client(processes=False, n_workers=1, dashboard_address=None, set_as_default=False) as client:
        yield client


@pytest.fixture
def copied_store(extracted, tmp_path):
    """A copy of the store of `extracted / "images"`. It is cheaper than `store` if the test changes no image."""
    return shutil.copytree(extracted / "store.zarr", tmp_path / "store.zarr")


@pytest.fixture
def release_directory(tmp_path):
    """A copy of the images and the store of format 2 that version 0.2.0 wrote."""
    for name in ("images", "store.zarr"):
        shutil.copytree(ROOT / "tests/released/0.2.0" / name, tmp_path / "release" / name)
    return tmp_path / "release"
