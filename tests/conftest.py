import os
import shutil
from collections import Counter
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster
from helpers import SMALL_SPEC, make_collection
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits
lazy from playwright.sync_api import sync_playwright

import daskgraphtex as dgt
from daskgraphtex.execution.local import LOCAL_CLUSTER_CONFIG

# Hugging Face's HTTP client overflows if it is allowed more than 24 days to connect.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Run the files with the most slow tests first, so that no process is left with a long one at the end."""
    slow_counts = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow_counts[item.path], item.path))


@pytest.fixture(scope="session", autouse=True)
def limited_threads():
    """Each core has a process of tests already, and BLAS's spare threads would spin."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def client():
    """Two real worker processes, with longer monitoring intervals than Dask's defaults."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with dask.config.set(
        {key: value for key, value in LOCAL_CLUSTER_CONFIG.items() if "interval" in key or "profile" in key}
    ):
        cluster = LocalCluster(n_workers=2, **options)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    """Chromium. Without it the test is skipped, or fails if DASKGRAPHTEX_REQUIRE_BROWSER is set.

    The scope is not the session, because Playwright keeps an event loop running in the main thread.
    """
    if not (chromium := shutil.which("chromium")):
        stop_test = pytest.fail if os.environ.get("DASKGRAPHTEX_REQUIRE_BROWSER") else pytest.skip
        stop_test("chromium is not on the PATH; install it to run the browser tests")
    with sync_playwright() as playwright:
        arguments = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def browser_page(browser):
    with browser.new_page() as page:
        yield page


@pytest.fixture(scope="session")
def datasets():
    if "DASKGRAPHTEX_DATASETS" not in os.environ:
        pytest.skip("DASKGRAPHTEX_DATASETS does not name a directory of public data sets")
    return Path(os.environ["DASKGRAPHTEX_DATASETS"])


@pytest.fixture(scope="session")
def extracted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("extracted")
    dgt.extract(make_collection(directory / "images"), directory / "store.zarr", SMALL_SPEC)
    return directory


@pytest.fixture
def images(extracted, tmp_path):
    """Three classes of eight images."""
    return shutil.copytree(extracted / "images", tmp_path / "images")


@pytest.fixture
def store(extracted, images, tmp_path):
    """The store of `images`, with the descriptor SMALL_SPEC."""
    copy = shutil.copytree(extracted / "store.zarr", tmp_path / "store.zarr")
    dgt.extract(images, copy, SMALL_SPEC)
    return copy
